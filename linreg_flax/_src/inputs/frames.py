"""pandas and Polars frames, through narwhals. Imported only when one may have been passed."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dtypes import DType
from narwhals.exceptions import DuplicateError

# Half precision is read as float32, which holds it exactly.
NARROW_FLOATS = nw.Float16, nw.Float32


def read_table(
    value: Any, argument: str, expected_columns: Sequence[str] | None
) -> tuple[np.ndarray | list[np.ndarray], tuple[str, ...] | None] | None:
    """The numbers and column names of a frame or series, or `None` if `value` is neither.

    With `expected_columns`, exactly those columns in that order. Empty cells are NaN or masked.
    """
    try:
        table = nw.from_native(densify_columns(value), allow_series=True, pass_through=True)
    except DuplicateError as error:
        raise ValueError(f"{argument} has columns of the same name. Rename them. {error}") from None
    if isinstance(table, nw.LazyFrame):
        raise TypeError(f"{argument} is a lazy frame. Call .collect() on it first.")
    if isinstance(table, nw.Series):
        name = "" if table.name is None else str(table.name)
        values = _read_series_numbers(table, argument)
        index = nw.maybe_get_index(table)
        if (
            expected_columns is not None
            and index is not None
            and _indexes_columns(index, expected_columns)
        ):
            values = values[_find_columns(index, expected_columns, argument)]
        return values, (name,) if name else None
    if not isinstance(table, nw.DataFrame):
        return None
    names = tuple(map(str, table.columns))
    if expected_columns is not None and tuple(expected_columns) != names:
        table = table[:, _find_columns(names, expected_columns, argument)]
        names = tuple(expected_columns)
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise ValueError(f"{argument} has several columns named {repeated}. Rename them.")
    return _read_frame_numbers(table, argument), names


def densify_columns(value: Any) -> Any:
    """Convert the sparse columns of a pandas frame or series. Return any other value as it is."""
    if not hasattr(value, "iloc"):
        return value
    dtypes = [value.dtype] if value.ndim == 1 else value.dtypes.tolist()
    sparse_indices = [index for index, dtype in enumerate(dtypes) if hasattr(dtype, "fill_value")]
    if sparse_indices and value.ndim == 1:
        return value.sparse.to_dense()
    dense = value.copy(deep=False) if sparse_indices else value
    for index in sparse_indices:
        dense.isetitem(index, value.iloc[:, index].sparse.to_dense())
    return dense


def find_float32_columns(value: Any) -> tuple[bool, ...] | None:
    """Mark the columns of a frame that have only float32's precision, or return `None` if none."""
    table = nw.from_native(value, pass_through=True)
    if not isinstance(table, nw.DataFrame):
        return None
    mask = tuple(dtype in NARROW_FLOATS for dtype in table.schema.values())
    return mask if any(mask) else None


def read_labels(value: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the non-null entries of a series or a one-column frame, and the mask of its nulls."""
    labels = nw.from_native(densify_columns(value), allow_series=True, pass_through=True)
    if isinstance(labels, nw.DataFrame) and labels.shape[1] == 1:
        labels = labels[:, 0]
    if not isinstance(labels, nw.Series):
        return None
    if labels.dtype in (nw.Struct, nw.Int128, nw.UInt128):  # NumPy has no vector of these.
        labels = labels.rank("dense") - 1
    return labels.drop_nulls().to_numpy(), labels.is_null().to_numpy()


def _indexes_columns(index: Sequence[Any], expected_columns: Sequence[str]) -> bool:
    """Whether a series with this index is one row of a pandas frame."""
    return any(isinstance(label, str) for label in index) or set(map(str, index)) == set(
        expected_columns
    )


def _find_columns(
    present: Sequence[Any], expected_columns: Sequence[str], argument: str
) -> list[int]:
    position = {str(name): i for i, name in enumerate(present)}
    if missing := [name for name in expected_columns if name not in position]:
        raise ValueError(f"{argument} lacks the columns {missing}, which the fit was made with.")
    return [position[name] for name in expected_columns]


def _require_numbers(dtype: DType, name: Any, argument: str) -> None:
    if dtype.is_temporal():
        start = "" if dtype == nw.Duration else " - column.min()"
        raise TypeError(
            f"{argument}'s column {name!r} holds {dtype}, but numbers are needed. Convert it, "
            f"as with (column{start}).dt.total_seconds()."
        )
    if not (dtype.is_numeric() or dtype == nw.Boolean):
        raise TypeError(
            f"{argument}'s column {name!r} holds {dtype}, but numbers are needed. Convert it, "
            "encode it (as dummy columns, if it is text), or drop it."
        )


def _read_series_numbers(series: Any, argument: str) -> np.ndarray:
    """Empty cells are NaN, or masked among 64-bit integers, which float64 would round."""
    dtype = series.dtype
    if dtype == nw.Object:  # As a row of a pandas frame is, if its columns differ.
        return series.to_numpy()
    _require_numbers(dtype, series.name or 0, argument)
    if dtype in (nw.Int64, nw.UInt64) and series.null_count():
        return np.ma.array(series.fill_null(0).to_numpy(), mask=series.is_null().to_numpy())
    if dtype in (nw.Int128, nw.UInt128) or (values := series.to_numpy()).dtype == object:
        return series.cast(nw.Float64).to_numpy()
    return values


def _read_frame_numbers(table: nw.DataFrame[Any], argument: str) -> np.ndarray | list[np.ndarray]:
    """One array if the columns have one type, and else a list of them."""
    schema = table.schema
    types = set()
    if not schema:
        return np.empty((len(table), 0))
    for name, dtype in schema.items():
        if dtype not in types:
            _require_numbers(dtype, name, argument)
            types.add(dtype)
    if len(types) == 1 and dtype not in (nw.Int128, nw.UInt128):
        values = table.to_numpy()
        if values.dtype.kind in ("iu" if dtype.is_integer() else "bf"):  # Empty cells change it.
            return values
    columns = [_read_series_numbers(column, argument) for column in table.iter_columns()]
    is_narrow = [dtype in NARROW_FLOATS for dtype in schema.values()]
    if any(is_narrow) and all(dtype in (*NARROW_FLOATS, nw.Boolean) for dtype in types):
        return [column.astype(np.float32, copy=False) for column in columns]
    # Float64 would round 64-bit integers, and hide that float32 columns are coarser.
    return [
        column
        if column.dtype in (np.int64, np.uint64)
        else column.astype(np.float32 if is_float32 else np.float64, copy=False)
        for column, is_float32 in zip(columns, is_narrow, strict=True)
    ]
