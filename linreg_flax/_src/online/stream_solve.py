"""The solvers that fit, score and summarize `StoredMoments`."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.inference.statistics import compute_statistics
from linreg_flax._src.inference.summarize import build_summary
from linreg_flax._src.inference.summary import Summary
from linreg_flax._src.linalg.factorization import scale_penalty
from linreg_flax._src.linalg.implicit import invert_penalty
from linreg_flax._src.linalg.merge import remove_centering
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.ridge import (
    Solution,
    accept_empty,
    build_ridge_model,
    convert_to_ridge,
    solve_ridge,
)
from linreg_flax._src.linalg.root import ROUNDING_EPS, get_max_inflation
from linreg_flax._src.online.deferred_root import restore_root
from linreg_flax._src.online.stored_moments import StoredMoments
from linreg_flax._src.result import Fit, build_fit, convert_kernel
from linreg_flax._src.runtime.control import invalidate_derivative
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.driver import Static
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    adapt_tolerance,
    divide_or_zero,
    get_eps,
    get_tiny,
    keep_derivative,
)
from linreg_flax._src.runtime.status import Status, fill_failed, first_failure, flag_status

# The estimate of a kernel's relative error is about three times too high, and this is its limit.
MAX_COARSE_ERROR = 3e-3
# A derivative in the weights is NaN if its estimated relative error is above this.
MAX_WEIGHT_DERIVATIVE_ERROR = 1e-3
# The rounding error of a covariance that was stored as two float32 arrays.
STORED_ROUNDING = 1e-14
# A residual this small beside the terms of a prediction is the rounding of stored moments.
EXACT_RESIDUAL = 1e-12


def solve_stats(
    dataset: Dataset, stats: StoredMoments, penalty: dict[str, Array], y_dtype: Static | None = None
) -> Solution:
    moments = restore_root(stats._to_moments(dataset.config))
    dtype = dataset.config.result_dtype
    # Below this, chunks that matter beside the others may have been flushed to 0.
    moments = moments.with_failure(
        moments.status,
        flag_status(moments.weight < get_tiny(dtype) / get_eps(dtype), Status.OUT_OF_RANGE),
    )
    moments = moments if dataset.config.use_bias else remove_centering(moments)[0]
    # The root keeps its digits through any number of merges, and the covariance does not.
    matrix = moments.root.matrix
    moments = moments.replace(covariance=matrix[:, : moments.feature_count].T @ matrix)
    ridge = convert_to_ridge(penalty, moments.sum_weights)
    max_inflation = get_max_inflation(y_dtype.value) if y_dtype else None
    solution = solve_ridge(moments, ridge, None, max_inflation)
    # No refinement corrects the rounding that float32 has accumulated in the root.
    eps = get_eps(FLOAT32)
    rounding = moments.is_coarse * jnp.maximum(
        moments.root.resolution - ROUNDING_EPS * eps, eps / 3 * (ridge > 0).all()
    )
    error = rounding * jnp.sqrt(solution.factorization.inflation.max())
    status = flag_status(error > MAX_COARSE_ERROR, Status.OUT_OF_RANGE)
    return solution._replace(moments=solution.moments.with_failure(solution.moments.status, status))


def _build_model(
    dataset: Dataset, solution: Solution, stats: StoredMoments, penalty: dict[str, Array]
) -> tuple[Moments, Array, Array, Array]:
    """Return the differentiable moments, and then the kernel, the level and the status."""
    source = restore_root(stats._to_moments(dataset.config))
    ridge = convert_to_ridge(penalty, source.sum_weights)
    source = source if dataset.config.use_bias else remove_centering(source)[1]
    if not dataset.config.is_differentiable or ridge.shape[1:] > (1,):
        return source, *build_ridge_model(source, solution, ridge)
    # A derivative in the ridge divides the kernel's error along null directions by the ridge, so
    # refine it.
    factorization = solution.factorization
    moments = solution.moments
    X, y = jnp.split(moments.root.matrix, [moments.feature_count], 1)
    kernel = factorization.kernel
    kernel += factorization.apply_inverse(
        X.T @ (y - X @ kernel) - scale_penalty(factorization.penalty, moments) * kernel
    )
    solution = solution._replace(factorization=factorization._replace(kernel=kernel))
    kernel, level, status = build_ridge_model(source, solution, ridge)
    for error, carrier in zip(
        _estimate_weight_derivative_errors(solution), (source.count, source.weight), strict=True
    ):
        kernel += invalidate_derivative(
            jnp.broadcast_to(error > MAX_WEIGHT_DERIVATIVE_ERROR, kernel.shape), carrier
        )
    return source, kernel, level, status


def _estimate_weight_derivative_errors(
    solution: Solution,
) -> tuple[Float[Array, "k"], Float[Array, "k"]]:
    """Estimate the relative errors of derivatives through a covariance: in row weights, and in a
    decay.

    For the loss `g @ kernel`, a row's derivative is its residual times `x @ u`, where
    `u = inverse(C + p) @ g`. Through a covariance that product is a quadratic form in the row, and
    the cancellations in its two factors multiply. A fixed vector stands in for g.
    """
    moments, factorization, *_ = solution
    kernel = factorization.kernel
    d = moments.feature_count
    X, y = jnp.split(moments.root.matrix, [d], 1)
    x_deviation, y_deviation = jnp.split(jnp.sqrt(moments.variance)[:, None], [d])
    probe = jnp.cos(jnp.arange(d, dtype=float) ** 2)[:, None] * x_deviation
    u = factorization.apply_inverse(probe) + factorization.null_projector @ (
        invert_penalty(factorization, moments) * probe
    )
    norm = partial(jnp.linalg.norm, axis=0)
    error = max(STORED_ROUNDING, get_eps(float)) * divide_or_zero(
        norm(x_deviation * u), norm(X @ u)
    )
    residual = norm(y - X @ kernel)
    terms = norm(jnp.vstack([x_deviation * kernel, y_deviation.T]))
    # An exact fit without a penalty has derivative 0, and its error is absolute.
    is_exact = (residual <= adapt_tolerance(EXACT_RESIDUAL) * terms) & (
        factorization.penalty == 0
    ).all()
    return error * jnp.where(is_exact | (terms == 0), 1, terms / residual), error * divide_or_zero(
        terms, y_deviation[:, 0]
    )


def build_stats_fit(
    dataset: Dataset, solution: Solution, stats: StoredMoments, penalty: dict[str, Array]
) -> Fit:
    _, kernel, level, status = _build_model(dataset, solution, stats, penalty)
    moments, status = accept_empty(penalty, solution.moments, status)
    return build_fit(moments, kernel, level, status, rank=solution.rank)


def build_stats_summary(
    dataset: Dataset,
    solution: Solution,
    stats: StoredMoments,
    penalty: dict[str, Array],
    y_dtype: Static,
) -> Summary:
    source, kernel, level, status = _build_model(dataset, solution, stats, penalty)
    status = first_failure(status, flag_status(jnp.isnan(stats.residual), Status.OUT_OF_RANGE))
    statistics = compute_statistics(source, solution, (kernel, level), source.root.cutoffs[0].max())
    return build_summary(
        solution, statistics, status, source.weight, stats.y_magnitude, get_eps(y_dtype.value)
    )


class Score(NamedTuple):
    value: Float[Array, ""]
    status: Int[Array, ""]


def compute_stats_mse(dataset: Dataset, _: None, stats: StoredMoments, fit: Fit) -> Score:
    moments = restore_root(stats._to_moments(dataset.config))
    origin, kernel, level = fill_failed(fit.status, fit.get_parameters(), 0)
    d = len(kernel)
    unit = moments.unit
    origin = jnp.append(origin, lax.stop_gradient(level))
    sums = moments.shift_origin(DoubleFloat(origin, 0.0)).sum_residuals(
        convert_kernel(kernel, 1 / unit), keep_derivative(level) / unit[d:]
    )
    errors = jnp.where(
        jnp.isnan(stats.residual),
        jnp.nan,
        divide_or_zero(sums.squares, sums.weight) * unit[d:] * unit[d:],
    )
    status = first_failure(moments.status, fit.status)
    return Score(fill_failed(status, errors.mean()).astype(dataset.config.result_dtype), status)
