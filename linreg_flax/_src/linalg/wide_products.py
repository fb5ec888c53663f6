"""Products with Z, the centered and weighted rows of wide data.

Large data is read in blocks of columns. If nothing else uses the root of the `Moments`, which is Z,
XLA then never computes it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.numerics import FLOAT32
from linreg_flax._src.runtime.products import multiply_rows
from linreg_flax._src.runtime.tuning import ceil_divide, choose_block_size


def _reduce_columns[T](
    step: Callable[[T, Float[Array, "n b"], Any], T],
    initial: T,
    moments: Moments,
    dataset: Dataset | None,
) -> T:
    """Carry a value through `step(carry, Z[:, columns], columns)`.

    Small data, or the root of `moments` if there is no `dataset`, is one step with `columns=...`.
    """
    d = moments.feature_count
    if dataset is None or not dataset.has_column_blocks:
        return step(initial, moments.root.matrix[:, :d], ...)
    rows = dataset.gather_rows().scale_like(moments)
    size = choose_block_size(d, len(rows.X) * FLOAT32.itemsize)

    def visit_block(number: Array, carry: T) -> T:
        start = jnp.minimum(number * size, d - size)  # The last block overlaps the one before.
        columns = jax.ds(start, size)
        X = rows.read_columns(columns)
        is_used = (moments.shares > 0) & (start + jnp.arange(size) >= number * size)
        return step(
            carry, jnp.where(is_used, jnp.sqrt(moments.shares).astype(X.dtype) * X, 0), columns
        )

    return lax.fori_loop(0, ceil_divide(d, size), visit_block, initial)


def compute_row_gram(
    moments: Moments, dataset: Dataset | None, metric: Float[Array, "d 1"] | None
) -> Float[Array, "n n"]:
    """Return `Z @ (metric * Z.T)`, from products in the `block_dtype` of `dataset`."""

    def add_block(gram: Array, Z: Array, columns: Any) -> Array:
        Z = Z if metric is None else Z * jnp.sqrt(metric[columns]).T
        is_block = columns is not ...
        return gram + (multiply_rows(Z) if is_block else Z @ Z.T)

    return _reduce_columns(add_block, jnp.zeros((len(moments.shares),) * 2), moments, dataset)


def combine_rows(
    moments: Moments, dataset: Dataset | None, dual: Float[Array, "n k"]
) -> tuple[Float[Array, "d k"], Float[Array, "n k"]]:
    """Return `Z.T @ dual`, and Z times that."""

    def add_block(carry: tuple[Array, Array], Z: Array, columns: Any) -> tuple[Array, Array]:
        part = (dual.T @ Z).T
        return carry[0].at[columns].add(part), carry[1] + Z @ part

    initial = jnp.zeros((moments.feature_count, dual.shape[1])), jnp.zeros_like(dual)
    return _reduce_columns(add_block, initial, moments, dataset)
