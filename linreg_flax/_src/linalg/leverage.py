"""Rows in whitened coordinates, from which leverages and standard errors are read.

A row's terms are `t = [1, x] @ basis`. With s its share of the weight, its leverage is
`h = s * t @ t`, and its leave-one-out error is its residual over `1 - h`. Near h = 1, both are tiny
differences that lose all their digits. The hat matrix is a projection, so sums over the other rows
j give them with no subtraction:

    h * (1 - h) = s * sum(s[j] * (t @ t[j])**2)        h * residual = -sum(s[j] * (t @ t[j]) *
    residual[j])

A penalty counts as one more row for each feature.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.linalg.factorization import Factorization
from linreg_flax._src.linalg.implicit import Model, Source
from linreg_flax._src.runtime.dataset import Block, Dataset
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    adapt_tolerance,
    invert_upper,
    keep_derivative,
    replace_zeros,
)

# Subtracting a leverage from 1 leaves four digits or more down to this difference.
# Two passes apply this test and must agree, so it is no fraction that a designed X could hit
# exactly.
MIN_COMPLEMENT = 1e-3 * math.pi / 3
# Up to this inflation, a Cholesky factor is accurate enough to resolve a complement of 1e-16.
MAX_LEVERAGE_INFLATION = 1e4


class Projection(NamedTuple):
    """A basis and a fit, for scaled rows with a leading 1. Row 0 of each multiplies that 1.

    Attributes:
        weight, mean: The total weight and the mean of the scaled X. They are 1 and 0, with
            derivatives.
        penalty: Each parameter's scaled penalty.
    """

    basis: Float[Array, "1+d r"]
    params: Float[Array, "1+d k"]
    penalty: Float[Array, "1+d 1"]
    weight: Any
    mean: Float[Array, "d"]

    def project_block(
        self, block: Block
    ) -> tuple[Float[Array, "b r"], Float[Array, "b k"], Float[Array, "b 1"], Float[Array, "b 1"]]:
        """Return the rows' terms, residuals and shares, and 1 less their leverages."""
        both = jnp.hstack([self.basis, self.params])
        terms, fitted = jnp.split(both[0] + block.X @ both[1:], [self.basis.shape[1]], 1)
        shares = block.weights / self.weight
        return terms, block.y - fitted, shares, 1 - shares * (terms**2).sum(1, keepdims=True)


def build_projection(
    source: Source, whitener: Float[Array, "d r"], model: Model, penalty: Float[Array, "d 1"]
) -> Projection:
    """Under differentiation, center and whiten the basis again as `source` and `penalty` change."""
    use_bias = source.config.use_bias
    weight = jnp.ones(())
    mean = jnp.zeros(len(whitener))
    if source.config.is_differentiable:
        # The first column is a residual of 1, and the others are the negated terms.
        sums = source.sum_residuals(
            jnp.pad(whitener, ((0, 0), (1, 0))),
            -jnp.eye(1 + whitener.shape[1])[0],
            lambda y: jnp.zeros_like(y[..., :1]).repeat(1 + whitener.shape[1], -1),
        )
        weight = replace_zeros(sums.weight)
        mean = keep_derivative(sums.cross[:, 0] / weight) * use_bias
        covariance = whitener.T @ (
            penalty * whitener - sums.cross[:, 1:] / weight - jnp.outer(mean, mean @ whitener)
        )
        whitener @= invert_upper(
            jnp.linalg.cholesky(jnp.eye(len(covariance)) + keep_derivative(covariance), upper=True)
        )
    basis = (
        jnp.pad(jnp.vstack([-mean @ whitener, whitener]), ((0, 0), (1, 0))).at[0, 0].set(use_bias)
    )
    return Projection(
        basis, jnp.vstack(model[::-1]), jnp.pad(penalty, ((1, 0), (0, 0))), weight, mean
    )


class HighLeverageRows(NamedTuple):
    """The rows whose leverage is near 1, padded with rows whose share is 0.

    Attributes:
        indices: Among the rows of all devices.
        complement: 1 less the leverage.
    """

    indices: Int[Array, "j"]
    terms: Float[Array, "j r"]
    shares: Float[Array, "j 1"]
    residual: Float[Array, "j k"]
    complement: Float[Array, "j 1"]


def flag_high_leverage(dataset: Dataset, projection: Projection) -> Bool[Array, "n"]:
    projection = lax.stop_gradient(projection)

    def flag_block(flags: Bool[Array, "n"], block: Block) -> Bool[Array, "n"]:
        return flags.at[block.indices].max(
            projection.project_block(block)[3][:, 0] < adapt_tolerance(MIN_COMPLEMENT)
        )

    return dataset.detach_derivatives().reduce_blocks(flag_block, jnp.zeros(len(dataset.X), bool))


def get_global_indices(dataset: Dataset, indices: Int[Array, "b"]) -> Int[Array, "b"]:
    return indices + dataset.device_index * len(dataset.X)


def resolve_high_leverage(
    dataset: Dataset, projection: Projection, flags: Bool[Array, "n"]
) -> HighLeverageRows:
    """Compute the residuals and complements of the flagged rows, in one more pass."""
    # Leverages sum to at most the rank of the basis.
    size = min(int(len(projection.basis) / (1 - adapt_tolerance(MIN_COMPLEMENT))) + 1, len(flags))
    is_flagged, indices = lax.top_k(flags.astype(FLOAT32), size)
    indices = jnp.where(is_flagged > 0, indices, -1)
    terms, _, shares, _ = projection.project_block(
        dataset.take_rows(indices).mask_rows(indices >= 0).read_block()
    )
    indices = jnp.where(indices >= 0, get_global_indices(dataset, indices), -1)
    indices, terms, shares = (
        dataset.stack_devices(part) for part in (indices[:, None], terms, shares)
    )

    def sum_block(block: Block) -> tuple[Array, Array]:
        other_terms, residual, other_shares, _ = projection.project_block(block)
        products = jnp.where(
            indices == get_global_indices(dataset, block.indices), 0, terms @ other_terms.T
        )
        return products**2 @ other_shares, products @ (other_shares * residual)

    squares, cross = dataset.sum_blocks(sum_block, size=dataset.get_block_size(4 * len(terms)))
    influence = terms @ projection.basis.T
    leverage = replace_zeros(shares * (terms**2).sum(1, keepdims=True))
    residual = (influence @ (projection.penalty * projection.params) - cross) / leverage
    return HighLeverageRows(
        indices[:, 0],
        terms,
        shares,
        residual,
        shares * (squares + influence**2 @ projection.penalty) / leverage,
    )


def is_resolved(square: Array, factorization: Factorization) -> Bool[Array, "..."]:
    """Return whether a sum of squared terms is so far above their error that it is right to 1%."""
    return square > (adapt_tolerance(50) * factorization.error) ** 2


def classify_leverage(complement: Array, factorization: Factorization) -> tuple[Array, Array]:
    """Return whether each `1 - h` stands clear of rounding, and whether it is exactly 0.

    An extreme row makes `1 - h` as small as the inverse of the inflation. Where even that is
    rounding, 0 cannot be told from it, unless the fit is known to interpolate.
    """
    noise = (factorization.error / 2) ** 2
    are_all_one = factorization.interpolates & (factorization.penalty == 0).all()
    is_one = (complement <= noise) & (noise * factorization.inflation < 1)
    return is_resolved(complement, factorization) & ~are_all_one, is_one | are_all_one
