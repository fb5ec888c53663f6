"""The one derivative rule, by the implicit function theorem.

A solution x is defined by `F(x, data) = 0`, so its tangent solves `dF/dx @ dx = -dF/ddata @ ddata`.
The factorization is never differentiated: an SVD's derivative is NaN at tied singular values. It
only solves that linear system. JAX differentiates F, to any order.

For ridge regression, F is the Newton step that the constant factorization gives, so `dF/dx = -I`.
The kernel is then unique if the penalty is positive. Without one, the shortest kernel is the one in
the span of the rows, which adds a multiplier to the unknowns and holds while the rank is constant.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from linreg_flax._src.linalg.factorization import Factorization, get_dual_penalty, scale_penalty
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.numerics import (
    adapt_tolerance,
    divide_or_zero,
    has_spare_digits,
    keep_derivative,
    replace_zeros,
)

# A penalty this small beside every variance is within float64's rounding of them, and counts as 0.
NEGLIGIBLE_PENALTY = 1e-13
# If the rank cannot rise, the derivative is continuous at a penalty of 0. Below this, the formula
# for 0 is more accurate than a division by the penalty.
NEGLIGIBLE_INTERPOLATING_PENALTY = 1e-7
# Dividing by the root of a smaller share of the weight would cost float32 over two digits.
MIN_DUAL_SHARE = 1e-4

# A kernel, and the prediction at the origin. Both are in the units of the `Moments`.
type Model = tuple[Float[Array, "d k"], Float[Array, "k"]]
# Differentiable rows or moments, which have `sum_residuals`.
type Source = Any


def solve_implicit[T](
    optimality_fn: Callable[[T], T], solve_fn: Callable[[T], T], solution: T
) -> T:
    """Return the known `solution` of `optimality_fn(x) = 0`, as a function of what that closes
    over.

    `solve_fn` applies the inverse of the Jacobian at `solution`, which must be symmetric there.
    """

    def solve_tangent(jacobian: Callable[[T], T], tangent: T) -> T:
        # jax 0.11.2 fails to differentiate a linear solve of a pytree with a constant leaf.
        vector, unravel = ravel_pytree(tangent)

        def solve_vector(multiply: Callable[[Array], Array], vector: Array) -> Array:
            estimate = ravel_pytree(solve_fn(unravel(vector)))[0]
            if has_spare_digits():
                return estimate
            return estimate + ravel_pytree(solve_fn(unravel(vector - multiply(estimate))))[0]

        def multiply_vector(vector: Array) -> Array:
            return ravel_pytree(jacobian(unravel(vector)))[0]

        return unravel(lax.custom_linear_solve(multiply_vector, vector, solve_vector, solve_vector))

    return lax.custom_root(
        optimality_fn, lax.stop_gradient(solution), lambda _, known: known, solve_tangent
    )


def invert_penalty(factorization: Factorization, moments: Moments) -> Float[Array, "d #k"]:
    """Return the inverse of the scaled penalty, or 0 where it is too small to count in a
    derivative."""
    penalty = scale_penalty(factorization.penalty, moments)
    threshold = jnp.where(
        factorization.interpolates,
        adapt_tolerance(NEGLIGIBLE_INTERPOLATING_PENALTY),
        NEGLIGIBLE_PENALTY,
    )
    whitener = factorization.whitener
    ratio = (penalty[: len(whitener)] * (whitener**2).sum(1, keepdims=True)).sum(0)
    # No positive penalty is negligible beside a constant column.
    is_constant = moments.variance[: len(penalty)] == 0
    has_constant = is_constant.any() if moments.shares is None else is_constant.all()
    return jnp.where((ratio > threshold) | has_constant, divide_or_zero(1.0, penalty), 0)


def get_ridge_model(
    source: Source,
    moments: Moments,
    factorization: Factorization,
    penalty: Float[Array, "#d #k"],
    get_targets: Callable[[Array], Array] = lambda y: y,
) -> Model:
    """Return the solution in `factorization`, with its derivatives in `source` and `penalty`."""
    if not source.config.is_differentiable:
        return factorization.kernel, jnp.zeros(factorization.kernel.shape[1])
    moments = lax.stop_gradient(moments)
    if moments.shares is not None:
        kernel, level, *_ = solve_dual_implicit(
            source, moments, factorization, penalty, get_targets
        )
        return kernel, level
    kernel = factorization.kernel
    d, k = kernel.shape
    inverse_penalty = invert_penalty(factorization, moments)
    is_shortest = (inverse_penalty == 0) & factorization.null_projector.any()
    scaled_penalty = scale_penalty(penalty, moments)
    # By feature, what a penalty has above the least one counts as part of C.
    extra = (
        scale_penalty(factorization.penalty - factorization.penalty.min(0), moments)
        if len(penalty) > 1
        else 0
    )
    metric = (moments.unit[:d, None] / moments.unit[:d].max()) ** 2

    def get_multiplier(vectors: Float[Array, "d k"]) -> Float[Array, "d k"]:
        return factorization.apply_inverse(jnp.where(is_shortest, vectors / metric, 0))

    def compute_step(unknowns: Model) -> Model:
        kernel, multiplier = jnp.hsplit(unknowns[0], 2)
        sums = source.sum_residuals(
            *unknowns,
            lambda y: jnp.concatenate([get_targets(y), jnp.zeros_like(get_targets(y))], -1),
        )
        gradient = sums.cross[:, :k] - sums.weight * scaled_penalty * kernel
        mismatch = metric * (extra * multiplier - sums.cross[:, k:]) - kernel
        step = factorization.apply_inverse(gradient) + factorization.null_projector @ jnp.where(
            is_shortest, mismatch, inverse_penalty * gradient
        )
        level_step = sums.total if moments.config.use_bias else -unknowns[1]
        return jnp.hstack([step, get_multiplier(step - mismatch)]), level_step

    known = jnp.hstack([kernel, get_multiplier(kernel)]), jnp.zeros(2 * k)
    kernels, levels = solve_implicit(compute_step, partial(jax.tree.map, jnp.negative), known)
    return kernels[:, :k], levels[:k]


def get_dual_operators(
    moments: Moments, factorization: Factorization
) -> tuple[Array, Array, Array]:
    """Return the whitener times and over the root of each row's share, and the weighted null
    projector."""
    roots = jnp.sqrt(moments.shares)
    inverse = divide_or_zero(1.0, roots)
    projector = roots * factorization.null_projector * inverse.T + jnp.diag(roots[:, 0] == 0)
    return roots * factorization.whitener, inverse * factorization.whitener, projector


def solve_dual_implicit(
    dataset: Dataset,
    moments: Moments,
    factorization: Factorization,
    penalty: Float[Array, "#d #k"],
    get_targets: Callable[[Array], Array],
) -> tuple[Array, ...]:
    """Return the kernel and level of wide data, the dual coefficients, and the unexplainable
    residual.

    With s the rows' shares and r the residual, the dual coefficients a satisfy `kernel = X.T @ a`
    and `s * r = p * a`. Nothing is divided by p, except along dependent rows. At p = 0, those leave
    a weighted residual u instead, with `X.T @ u = 0`.
    """
    X, y, weights, *_ = dataset.gather_rows().read_block()
    y = get_targets(y)
    shares = weights / replace_zeros(weights.sum())
    weighted, unweighted, projector = get_dual_operators(moments, factorization)
    basis = factorization.basis
    metric = factorization.metric
    scaled = scale_penalty(penalty, moments)
    if len(penalty) > 1:  # The metric holds the penalties' values, and `extra` their derivatives.
        base = get_dual_penalty(moments, factorization.penalty)[0]
        inverse_penalty = divide_or_zero(1.0, base)
        dual_penalty = base + jnp.where(base == 0, keep_derivative(scaled).mean(), 0)
        extra = keep_derivative(scaled) * inverse_penalty
    else:
        dual_penalty = scaled[0]
        extra = jnp.zeros(())
        inverse_penalty = jnp.where(
            invert_penalty(factorization, moments)[0] > 0, divide_or_zero(1.0, dual_penalty), 0
        )

    def compute_mean(values: Array) -> Array:
        return shares[:, 0] @ values if moments.config.use_bias else jnp.zeros_like(values[0])

    def center_coefficients(values: Array) -> Array:
        return values - shares * values.sum(0) if moments.config.use_bias else values

    # However small the penalty, it alone limits the effect of a row of weight 0.
    row_inverse = jnp.where(
        moments.shares > 0, inverse_penalty, divide_or_zero(1.0, lax.stop_gradient(dual_penalty))
    )

    def split_residual(kernel: Array, dual: Array, remainder: Array) -> tuple[Array, Array]:
        """Return the weighted residual, and `hstack([a, u])`."""
        residual = y - X @ kernel
        residual = shares * (residual - compute_mean(residual))
        dependent = projector @ residual
        unexplained = jnp.where(row_inverse > 0, 0, weighted @ remainder + dependent)
        return residual, center_coefficients(
            jnp.hstack([weighted @ dual + row_inverse * dependent, unexplained])
        )

    def solve_steps(mismatch: Array, errors: Array) -> tuple[Array, Array]:
        dual_step = factorization.scale_coordinates(unweighted.T @ errors - basis.T @ mismatch)
        return metric * mismatch + basis @ dual_step, dual_step

    def compute_step(unknowns: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        kernel, _, remainder = unknowns
        residual, coefficients = split_residual(*unknowns)
        combined, unexplained = jnp.hsplit(X.T @ coefficients, 2)
        remainder_step = -jnp.where(inverse_penalty > 0, remainder, basis.T @ unexplained)
        mismatch = combined - divide_or_zero(kernel, metric) - extra * kernel
        errors = residual - weighted @ (dual_penalty * unknowns[1] + remainder + remainder_step)
        kernel_step, dual_step = solve_steps(mismatch, errors)
        if not has_spare_digits():  # The same step, without dividing by a light row's share.
            is_light = (moments.shares > 0) & (moments.shares < MIN_DUAL_SHARE)
            is_light &= inverse_penalty > 0
            mismatch += X.T @ center_coefficients(jnp.where(is_light, inverse_penalty * errors, 0))
            kernel_step = solve_steps(mismatch, jnp.where(is_light, 0, errors))[0]
        return kernel_step, dual_step, remainder_step

    dual = factorization.scale_coordinates(weighted.T @ lax.stop_gradient(y))
    kernel, *others = solve_implicit(
        compute_step,
        partial(jax.tree.map, jnp.negative),
        (basis @ dual, dual, jnp.zeros_like(dual)),
    )
    level = compute_mean(y) - compute_mean(X) @ kernel
    return kernel, level, *jnp.hsplit(split_residual(kernel, *others)[1], 2)
