"""Turn a failed status into an error that names the cause, when values are there to look at."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from linreg_flax._src.inputs.arrays import Table, check_hyperparameter
from linreg_flax._src.runtime.status import Status

# An entry this many times its column's typical size is named when a result cannot be resolved.
EXTREME_RATIO = 1e4

_MESSAGES = {
    Status.NON_FINITE: "The data holds NaN or infinity. Remove it, or give its rows weight 0.",
    Status.NO_DATA: "There is no data: all weights are zero or underflow, or no row was given. "
    "A fit needs one row of positive weight. Cross-validation needs two rows, in two folds.",
    Status.NEGATIVE_WEIGHT: "weights must not be negative.",
    Status.INVALID_SETTING: "A setting is out of range. Penalties, learning_rate and decay must be "
    "finite and not negative, and ids must run from 0 to one less than their number.",
    Status.OUT_OF_RANGE: "The result is beyond what this floating type can hold or resolve. "
    "Remove extreme rows, raise the penalty, rescale X, y or the weights, or use more digits: "
    "use_compute_dtype('float64') in place of the float32 compute dtype, which a TPU has, or "
    "float64 data with jax_enable_x64.",
}


def raise_on_failure(
    status: Status,
    tables: Sequence[Table] = (),
    dtype: np.dtype | None = None,
    settings: Mapping[str, Any] | None = None,
) -> None:
    """Raise `ValueError` for a status that bad input causes. `tables` locate the fault."""
    if status not in _MESSAGES:
        return
    for argument, value in (settings or {}).items():
        check_hyperparameter(value, argument)
    if status == Status.NON_FINITE and dtype is not None:
        raise_on_non_finite(tables, dtype)
    weights = _validate_weights(tables)
    if status == Status.OUT_OF_RANGE and tables and dtype is not None:
        _raise_on_extremes(tables[0], weights, dtype)
    raise ValueError(_MESSAGES[status])


def _validate_weights(tables: Sequence[Table]) -> Table | None:
    weights = next((table for table in tables if table.argument == "weights"), None)
    if weights and (found := _find_entry(weights, lambda w, _: ~(np.isfinite(w) & (w >= 0)))):
        raise ValueError(f"weights must be finite and not negative, but {found[0]} is {found[1]}.")
    return weights


def raise_on_non_finite(tables: Sequence[Table], dtype: np.dtype) -> None:
    """Name the first entry of a weighted row that `dtype` cannot hold, if there is one."""
    if not tables:
        return
    live = _find_weighted_rows(tables[0], _validate_weights(tables))

    def is_bad(shard: np.ndarray, start: int) -> np.ndarray:
        beyond = ~(np.abs(shard) <= float(np.finfo(dtype).max))
        return (beyond.T & live[start : start + len(shard)]).T

    for table in tables[:2]:
        if (found := _find_entry(table, is_bad)) is None:
            continue
        location, value = found
        if np.isfinite(value):
            raise ValueError(
                f"{table.argument} holds {value} at {location}, which overflows {dtype}. "
                "Rescale it, or turn on jax_enable_x64."
            )
        what = "NaN (a missing value or empty cell)" if np.isnan(value) else value
        raise ValueError(
            f"{table.argument} holds {what} at {location}, but values must be finite. "
            "Fill it, drop the row, or give the row weight 0."
        )


def _raise_on_extremes(X: Table, weights: Table | None, dtype: np.dtype) -> None:
    """Name what put a result out of range, if it is in X or in the weights."""
    info = np.finfo(dtype)
    live = _find_weighted_rows(X, weights)
    if weights and sum(shard.sum() for _, shard in _get_local_shards(weights)) > float(info.max):
        raise ValueError(f"weights add up to more than {dtype} can hold. Rescale them.")

    def is_extreme(shard: np.ndarray, start: int) -> np.ndarray:
        size = np.where(live[start : start + len(shard)], np.abs(shard).T, 0).T
        return size > EXTREME_RATIO * np.ma.median(np.ma.masked_equal(size, 0), axis=0).filled(
            np.inf
        )

    def is_subnormal(shard: np.ndarray, _: int) -> np.ndarray:
        spread = np.ptp(shard, axis=0, keepdims=True)
        return (spread > 0) & (spread < float(info.tiny)) & np.isfinite(shard)

    if X.values.ndim == 2 and (found := _find_entry(X, is_extreme)):
        raise ValueError(
            f"X holds {found[1]:.3g} at {found[0]}, so far from the other rows that the result "
            "cannot be resolved. Correct it, drop the row, or give the row weight 0."
        )
    if found := _find_entry(X, is_subnormal):
        raise ValueError(
            f"X's {found[0].partition(', ')[2]} varies by less than {dtype} can hold. Rescale it, "
            "or turn on jax_enable_x64."
        )


def _find_weighted_rows(table: Table, weights: Table | None) -> np.ndarray:
    live = np.ones(len(table.values), bool)
    for start, shard in _get_local_shards(weights) if weights else ():
        live[start : start + len(shard)] = shard > 0
    return live


def _get_local_shards(table: Table) -> list[tuple[int, np.ndarray]]:
    """The rows that this process can see, each run with the number of its first row."""
    values = table.values
    if isinstance(values, np.ndarray) or values.is_fully_addressable:
        return [(0, np.asarray(values, np.float64))]
    shards = values.addressable_shards
    return [(shard.index[0].start or 0, np.asarray(shard.data, np.float64)) for shard in shards]


def _find_entry(
    table: Table, predicate: Callable[[np.ndarray, int], np.ndarray]
) -> tuple[str, float] | None:
    """The place and value of the first entry that `predicate` picks."""
    for start, shard in _get_local_shards(table):
        if (picked := predicate(shard, start)).any():
            index = np.unravel_index(picked.argmax(), shard.shape)
            column = f", column {table.format_column(int(index[1]))}" if shard.ndim == 2 else ""
            return f"row {start + index[0]}{column}", float(shard[index])
    return None
