"""The sums of squares and the classical covariance of a least-squares fit, from rows or moments."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from linreg_flax._src.linalg.implicit import Model, Source
from linreg_flax._src.linalg.leverage import Projection, build_projection
from linreg_flax._src.linalg.ridge import Solution
from linreg_flax._src.runtime.dataset import ResidualSums
from linreg_flax._src.runtime.numerics import divide_or_zero, sqrt_or_zero


class Statistics(NamedTuple):
    """In the units of the moments.

    Attributes:
        constant: The coordinates of a column of ones, or zeros if the fit cannot make one.
        unexplained, explained: The mean squares of the residual, and of the fit about its constant.
        wald: The statistic that all slopes are 0.
        df_inference: The degrees of freedom of t, and of the denominator of F.
        spread, min_spread, spread_change: See `Uncertainty`.
    """

    projection: Projection
    constant: Float[Array, "1+d"]
    unexplained: Float[Array, "k"]
    explained: Float[Array, "k"]
    wald: Float[Array, "k"]
    df_resid: Float[Array, ""]
    df_inference: Float[Array, ""]
    spread: Float[Array, "k"] | Float[Array, "k j 1+d"]
    min_spread: Float[Array, "k"] | None = None
    spread_change: Float[Array, "k 1+d 1+d"] | None = None


def compute_statistics(
    source: Source, solution: Solution, model: Model, x_cutoff: Array | float
) -> Statistics:
    """Classically, the coordinates are uncorrelated and have variance `unexplained / df_resid`."""
    moments, factorization, _, rank = solution
    kernel, level = model
    d, k = kernel.shape
    projection = build_projection(source, factorization.whitener, model, jnp.zeros((d, 1)))
    basis = projection.basis[1:]
    one = jnp.ones(1)

    def sum_fitted(kernel: Array, level: Array) -> ResidualSums:
        return source.sum_residuals(
            kernel, level, lambda y: jnp.zeros_like(y[..., :1]).repeat(len(level), -1)
        )

    constant = jnp.eye(1 + d)[0]
    # A sum of columns may be constant. Regress ones on X to find out.
    if not moments.config.use_bias:
        constant = sum_fitted(jnp.zeros((d, 1)), -one).cross[:, 0] @ basis / projection.weight
        misfit = sum_fitted(basis @ constant[:, None], -one).squares[0]
        constant = jnp.where(misfit <= (x_cutoff + factorization.error) ** 2, constant, 0)
    fitted = (
        sum_fitted(kernel, jnp.zeros(k))
        if source.config.is_differentiable or not moments.config.use_bias
        else None
    )
    if fitted is None:
        explained = (factorization.coordinates**2).sum(0)
    else:
        explained = (
            sum_fitted(
                kernel, jnp.where(constant.any(), fitted.total / projection.weight, 0)
            ).squares
            / projection.weight
        )
    unexplained = source.sum_residuals(kernel, level).squares / projection.weight
    df_resid = moments.count - rank - moments.config.use_bias
    variance = unexplained / jnp.maximum(df_resid, 1)
    return Statistics(
        projection,
        constant,
        unexplained,
        explained,
        divide_or_zero(explained, variance),
        df_resid,
        df_resid,
        sqrt_or_zero(variance),
    )
