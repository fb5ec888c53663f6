"""Read the ids that put rows into groups, clusters or folds."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from linreg_flax._src.inputs.arrays import (
    HostOrDevice,
    is_traced,
    read_array,
    validate_positive_int,
)
from linreg_flax._src.inputs.data import Data, require_same_order
lazy from linreg_flax._src.inputs.frames import read_labels

MAX_ID_COUNT = 2**31 - 1
_NUMBER_THEM = "Number the labels from 0, as numpy.unique(labels, return_inverse=True)[1] does."


def read_ids(
    value: Any, argument: str, shape: tuple[int, ...], count: int | None, weights: Any = None
) -> tuple[HostOrDevice, int | None]:
    """Ids as int32, and how many they may number. That is `None` if only a trace could tell.

    Concrete ids out of range raise, unless their row has weight 0. Others are left to a status.
    """
    try:
        ids = read_array(value, argument).values
    except TypeError as error:
        raise TypeError(f"{argument} must be integer ids. {_NUMBER_THEM} ({error})") from None
    ids = ids[..., 0] if ids.shape == (*shape, 1) else ids
    if ids.shape != shape:
        raise ValueError(f"{argument} has shape {ids.shape}, but one id a row, {shape}, is needed.")
    if not is_concrete(ids):
        if ids.dtype.kind not in "biu":
            raise TypeError(f"{argument} holds {ids.dtype}, but integer ids are needed.")
        if ids.dtype.itemsize > 4:  # A cast alone would wrap an id back into range.
            ids = jnp.where(
                ids > MAX_ID_COUNT, MAX_ID_COUNT, ids.clip(-1 if ids.dtype.kind == "i" else 0)
            )
        return ids.astype(jnp.int32), count
    host = np.asarray(jax.device_get(ids))
    valid = (host >= 0) & (host < (count or MAX_ID_COUNT))
    if host.dtype.kind == "f":
        valid &= host == np.floor(host)
    if not valid.all():
        is_invalid_id = ~valid
        if weights is not None:
            is_invalid_id &= (
                np.asarray(jax.device_get(weights)) > 0 if is_concrete(weights) else False
            )
        for index in np.argwhere(is_invalid_id)[:1]:
            raise ValueError(
                f"{argument} holds {host[tuple(index)]} at row {', '.join(map(str, index))}, but "
                f"ids must be whole numbers from 0 to {(count or MAX_ID_COUNT) - 1}. {_NUMBER_THEM}"
            )
        ids = host = np.where(valid, host.astype(np.float64), -1)
    return ids if ids.dtype == np.int32 else ids.astype(np.int32), count or int(
        host.max(initial=0)
    ) + 1


def with_ids(
    data: Data, value: Any, argument: str, count: Any, are_labels: bool = False, **given: Any
) -> Data:
    """Add the rows' ids and their number. `given` has X and y as the caller passed them.

    With `are_labels`, the ids only partition the rows, so concrete ones may have any type.
    """
    require_same_order(**given, **{argument: value})
    if are_labels and is_concrete(value):
        value = _encode_labels(value, argument, count is None, data)
    count = None if count is None else validate_positive_int(count, f"num_{argument}")
    ids, count = read_ids(value, argument, data.shape[:1], count, data.arrays.weights)
    if count is None:
        raise ValueError(
            f"{argument} is traced or spread over hosts, so its largest id is unknown. "
            f"Pass num_{argument}, which fixes array shapes."
        )
    return data._replace(
        arrays=data.arrays._replace(ids=ids), config=data.config._replace(group_count=count)
    )


def _encode_labels(value: Any, argument: str, should_renumber: bool, data: Data) -> np.ndarray:
    """Number the distinct labels from 0. A missing label in a row of weight 0 becomes -1.

    Unless `should_renumber`, numbers are returned as they are, to be checked against their count.
    """
    labels, is_null = _read_labels(value)
    if is_null.shape not in ((row_count := data.shape[0],), (row_count, 1)):
        raise ValueError(
            f"{argument} has shape {is_null.shape}, but one id a row, ({row_count},), is needed."
        )
    is_numeric = labels.dtype.kind in "biuf"
    is_invalid = labels != labels  # NaN and NaT.
    if is_numeric:
        is_invalid |= labels < 0
    elif labels.dtype == object:
        is_invalid |= np.array([isinstance(x, numbers.Real) and x < 0 for x in labels], bool)
    rows = np.flatnonzero(~is_null)
    is_used = np.zeros(row_count, bool)
    is_used[rows[~is_invalid]] = True
    weights = data.arrays.weights
    has_weight = weights is None or (is_concrete(weights) and jax.device_get(weights) > 0)
    for row in np.flatnonzero(~is_used & has_weight)[:1]:
        label = "an empty cell" if is_null.flat[row] else labels[np.searchsorted(rows, row)]
        raise ValueError(
            f"{argument} holds {label} at row {row}, but a label must be neither missing nor "
            "negative. Give the row a label, or weight 0."
        )
    labels = labels[~is_invalid]
    codes = labels if is_numeric and not should_renumber else _number_labels(labels)
    ids = np.full(row_count, -1, np.result_type(codes, np.int32))
    ids[is_used] = codes
    return ids


def _read_labels(value: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the non-null labels as a vector, and the mask of nulls in the shape of `value`."""
    is_array = isinstance(value, np.ndarray | jax.Array | list | tuple | range)
    if not is_array and (found := read_labels(value)) is not None:
        return found
    labels = np.ma.asarray(jax.device_get(value) if isinstance(value, jax.Array) else value)
    is_flat = labels.ndim == 1 and labels.dtype.kind in "fUS"
    has_tuples = isinstance(value, list) and all(isinstance(label, tuple) for label in value)
    if has_tuples or (is_flat and not isinstance(value, np.ndarray | jax.Array)):
        # NumPy rounds large integers beside a NaN, turns a NaN among strings into "nan", and makes
        # columns of tuples. Objects keep their identity.
        objects = value.tolist() if hasattr(value, "tolist") else value
        labels = np.ma.asarray(np.fromiter(objects, object))
    is_null = np.ma.getmaskarray(labels)
    if labels.dtype == object:
        is_null = is_null | np.vectorize(_is_null, otypes=[bool])(labels.data)
    return labels.data[~is_null], is_null


def _is_null(label: Any) -> bool:
    """Whether `label` is None or pandas' NA, whose comparisons give no boolean."""
    return label is None or not isinstance(label == label, bool | np.bool_)


def _number_labels(labels: np.ndarray) -> np.ndarray:
    """Return each label's index among the distinct labels."""
    if labels.dtype == object:  # Objects may have no order, so they are hashed.
        indices: dict[Any, int] = {}
        return np.array([indices.setdefault(label, len(indices)) for label in labels], np.int32)
    if labels.dtype.kind == "i" and labels.max(initial=0) <= len(labels):  # Faster than a sort.
        return (np.cumsum(np.bincount(labels) > 0, dtype=np.int32) - 1)[labels]
    return np.unique_inverse(labels).inverse_indices


def with_folds(data: Data, folds: Any, count: Any, **given: Any) -> Data:
    """Add fold ids from labels, or from a count of contiguous folds as `KFold` cuts them."""
    n = data.shape[0]
    if folds is None or hasattr(folds, "get_n_splits"):
        raise TypeError(f"folds must be a count, or each row's label, but it is {folds!r}.")
    if isinstance(folds, numbers.Number):
        if count not in (None, folds):
            raise ValueError(f"folds is {folds}, but num_folds is {count}. Leave num_folds out.")
        count = validate_positive_int(folds, "folds")
        if count > n:
            raise ValueError(f"folds is {count}, but X has only {n} rows.")
        numbered = np.arange(count, dtype=np.int32)
        folds = np.repeat(numbered, n // count + (numbered < n % count))
    data = with_ids(data, folds, "folds", count, True, **given)
    if data.config.group_count < 2:
        raise ValueError("There is one fold, but cross-validation needs two or more.")
    return data


def is_concrete(values: Any) -> bool:
    return not is_traced(values) and getattr(values, "is_fully_addressable", True)
