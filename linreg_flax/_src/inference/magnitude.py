"""How large a typical y is, which sets the residual that its rounding leaves in an exact fit.

An outlier that the fit explains leaves no residual, and so must not set that size. It would set
y's deviation. But even one of 1e9 among twelve rows raises the power mean of order 1/16 only
25-fold. That mean is taken both by count and by weight, since an outlier may be heavy, and light
rows may be many.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from linreg_flax._src.runtime.dataset import Block, Dataset
from linreg_flax._src.runtime.numerics import divide_or_zero

SQUARE_ROOT_COUNT = 4


def compute_y_magnitude(dataset: Dataset) -> Float[Array, "*groups 2 k"]:
    """Return the mean of `|y| ** (1 / 16)` by count and by weight, for all rows or for each
    group."""

    def sum_block(block: Block) -> tuple[Array, Array]:
        roots = jnp.abs(block.y).astype(dataset.config.result_dtype)
        for _ in range(SQUARE_ROOT_COUNT):
            roots = jnp.sqrt(roots)
        weights = jnp.hstack([jnp.sign(block.weights), block.weights]).T
        return weights @ roots.astype(float), weights.sum(1, keepdims=True)

    return divide_or_zero(*dataset.detach_derivatives().replace(scaling=None).sum_blocks(sum_block))


def get_typical_size(y_magnitude: Float[Array, "2 k"]) -> Float[Array, "k"]:
    return lax.stop_gradient(y_magnitude).astype(float).min(0) ** 2**SQUARE_ROOT_COUNT
