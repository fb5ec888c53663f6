"""Polynomial features."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Int

from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.arrays import (
    HostOrDevice,
    get_result_dtype,
    is_host_float64,
    read_array,
    validate_positive_int,
)
from linreg_flax._src.inputs.data import require_rows_of_features
from linreg_flax._src.inputs.transfers import allow_constant_transfers
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.row_maps import map_table
from linreg_flax._src.runtime.tuning import ceil_divide

# An expansion past any of these is refused before anything is allocated. The entries take 8 GB in
# float32, and any number from 4 on overflows float32 at the degree.
MAX_COLUMNS = 100_000
MAX_ENTRIES = 2**31
MAX_DEGREE = 64


def polynomial_features(X: ArrayOrFrame, degree: int) -> HostOrDevice:
    """Expand X to all products of up to `degree` columns, without the constant.

    Args:
        X: Features of shape (..., d).
        degree: The largest number of factors in a product.

    Returns:
        The `comb(d + degree, degree) - 1` products on the last axis, in scikit-learn's order. With
        x64 off, host float64 or integers give NumPy float64, since powers of numbers such as years
        differ only in their last digits.

    Raises:
        ValueError: If `degree` is below 1, or the result would pass the size limits.

    Examples:
        >>> polynomial_features([[2, 3]], 2).tolist()
        [[2.0, 3.0, 4.0, 6.0, 9.0]]
    """
    table = read_array(X, "X")
    require_rows_of_features(table.values)
    row_count = math.prod(table.values.shape[:-1])
    d = table.values.shape[-1]
    factors = _tabulate_factors(
        d, _validate_degree(degree, d, 1 if jax.export.is_symbolic_dim(row_count) else row_count)
    )
    with allow_constant_transfers():
        return map_table(
            _expand_rows,
            factors,
            table,
            get_result_dtype(table.values),
            width=ceil_divide(factors.size, d),
            backend="host" if is_host_float64(table.values) else "auto",
        )


def polynomial_names(names: Iterable[str], degree: int) -> list[str]:
    """Name the columns that `polynomial_features` makes.

    Args:
        names: The names of the input columns.
        degree: The largest number of factors in a product.

    Returns:
        One name for each output column.

    Raises:
        TypeError: If `names` is a single string.

    Examples:
        >>> polynomial_names(["a", "b"], 2)
        ['a', 'b', 'a^2', 'a*b', 'b^2']
    """
    if isinstance(names, str):
        raise TypeError(f"names must be a list of names, but it is the one string {names!r}.")
    listed = [str(name) for name in names]
    return [
        "*".join(listed[j] + (f"^{n}" if n > 1 else "") for j, n in Counter(term).items())
        for term in _list_terms(len(listed), _validate_degree(degree, len(listed), 1))
    ]


def _validate_degree(degree: int, d: int, rows: int) -> int:
    degree = validate_positive_int(degree, "degree")
    # Past 1,000 of each, even counting the columns takes too long.
    columns = math.comb(d + degree, degree) - 1 if min(d, degree) <= 1000 else None
    if columns is None or columns >= 10**100:
        raise ValueError(f"Degree {degree} on {d} features would make over 1e100 columns.")
    if columns > max(MAX_COLUMNS, d) or columns * rows > MAX_ENTRIES or degree > MAX_DEGREE:
        raise ValueError(
            f"Degree {degree} on {d} features would make {columns} columns of {rows} rows. The "
            f"limits are degree {MAX_DEGREE}, {MAX_COLUMNS} columns and {MAX_ENTRIES} "
            "entries. Lower the degree, or expand fewer features or rows at a time."
        )
    return degree


def _list_terms(d: int, degree: int) -> list[tuple[int, ...]]:
    """The columns that each product multiplies."""
    powers = range(1, degree + 1)
    return [t for n in powers for t in itertools.combinations_with_replacement(range(d), n)]


@functools.lru_cache(maxsize=8)
def _tabulate_factors(d: int, degree: int) -> np.ndarray:
    """The same as a table. Column d is all ones, and fills the terms that have fewer factors."""
    return np.array(
        [term + (d,) * (degree - len(term)) for term in _list_terms(d, degree)], np.int32
    )


def _expand_rows(factors: Int[Array, "terms degree"], rows: DoubleFloat) -> Any:
    xp = rows.high.__array_namespace__()
    padded = xp.concatenate([rows.high + rows.low, xp.ones_like(rows.high[..., :1])], axis=-1)
    return math.prod(padded[..., columns] for columns in factors.T)
