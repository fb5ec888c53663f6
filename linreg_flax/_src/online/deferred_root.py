"""Streams of many float32 columns add covariances, and take a square root only to solve.

A root takes d³ steps, for each chunk and each merge. A float64 covariance blurs singular values by
√eps, which is less than rounding the rows to float32 did, unless some rows or columns dwarf the
others. Such rows get a root at once, and so does everything that they are merged with.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from linreg_flax._src.linalg.merge import merge_moments
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.root import (
    Root,
    attach_qr_root,
    build_root,
    compute_mean_logarithms,
    count_clear_directions,
    get_resolution,
)
from linreg_flax._src.runtime.control import apply_fallback
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.numerics import (
    compute_cholesky,
    divide_or_zero,
    exceeds_float32,
    get_diagonal,
    get_eps,
    has_spare_digits,
    is_narrow,
    sqrt_or_zero,
)
from linreg_flax._src.runtime.status import NEEDS_FALLBACK, flag_status
from linreg_flax._src.runtime.tuning import RUN_LENGTH

MIN_DEFERRED_COLUMNS = 128
# The `min_rank` of a root that has not been computed.
DEFERRED = -1
# Rounding in columns of this many times the median deviation is 1e-5 of the least ridge that the
# accuracy contract covers. The same ratio to a column's ordinary rows leaves those nine digits.
MAX_DEVIATION_RATIO = 3e3
# Among fewer rows, an extreme one cannot be told from the ordinary ones.
MIN_DEFERRED_ROWS = 16


def can_defer_root(dataset: Dataset) -> bool:
    is_float32 = not (exceeds_float32(dataset.X) or exceeds_float32(dataset.y))
    return dataset.X.shape[1] >= MIN_DEFERRED_COLUMNS and is_float32 and has_spare_digits()


def _has_extremes(moments: Moments, sizes: Float[Array, "... d"]) -> Bool[Array, ""]:
    """Return whether two columns' deviations dwarf their ordinary `sizes`, or the median column's.

    One such column is harmless, since it hides no difference between columns.
    """
    deviation = moments.deviation[: moments.feature_count]
    median = jnp.nanmedian(jnp.where(deviation > 0, deviation, jnp.nan))
    limit = MAX_DEVIATION_RATIO * jnp.where(sizes > 0, jnp.minimum(sizes, median), median)
    return ((deviation > limit).sum(-1) > 1).any()


def defer_root(dataset: Dataset, moments: Moments) -> Moments:
    """Like `attach_root`, but leave the root `DEFERRED` unless some rows are extreme."""
    ordinary = jnp.exp(compute_mean_logarithms(dataset.sample_rows(RUN_LENGTH)))
    d, width = moments.covariance.shape
    root = build_root(dataset, moments, jnp.zeros((d + 1, width)), DEFERRED)
    needs_root = _has_extremes(moments, ordinary) | (
        (moments.count < MIN_DEFERRED_ROWS) & (moments.status == 0)
    )
    if dataset.config.omits_fallbacks:
        return moments.with_failure(
            moments.status, flag_status(needs_root, NEEDS_FALLBACK)
        ).replace(root=root)
    return moments.replace(
        root=apply_fallback(needs_root, lambda: attach_qr_root(dataset, moments).root, root)
    )


def merge_deferred(stack: Moments) -> Moments:
    """Like `merge_moments`, for a stack whose roots may be `DEFERRED`."""
    d = stack.covariance.shape[1]
    if d < MIN_DEFERRED_COLUMNS:
        return merge_moments(stack)
    merged = merge_moments(stack.replace(root=None))
    stack = lax.stop_gradient(stack)
    has_weight = stack.weight > 0
    needs_root = (has_weight & (stack.root.min_rank != DEFERRED)).any()
    needs_root |= not is_narrow(stack.config.result_dtype)
    needs_root |= _has_extremes(merged, stack.deviation[:, :d] * has_weight[:, None])
    root = Root(
        jnp.zeros(stack.root.matrix.shape[1:]),
        jnp.int32(DEFERRED),
        stack.root.cutoffs.max(0),
        stack.root.resolution.max(),
    )

    def restore_part(part: Moments) -> Moments:
        return part.replace(
            root=apply_fallback(
                part.root.min_rank == DEFERRED, partial(_compute_eigen_root, part), part.root
            )
        )

    def merge_roots() -> Root:
        return merge_moments(lax.map(restore_part, stack)).root

    return merged.replace(root=apply_fallback(needs_root, merge_roots, root))


def restore_root(moments: Moments) -> Moments:
    """Compute a `DEFERRED` root from the covariance."""
    d = moments.feature_count
    constants = lax.stop_gradient(moments)
    if d < MIN_DEFERRED_COLUMNS:
        return moments

    def compute_root() -> Root:
        if not has_spare_digits():
            return _compute_eigen_root(constants)
        triangle = compute_cholesky(constants.covariance[:, :d])
        explained = jax.scipy.linalg.solve_triangular(
            triangle, constants.covariance[:, d:], trans=1
        )
        is_accurate = (
            get_diagonal(triangle) ** 2 > get_resolution() * constants.variance[:d]
        ).all()
        root = _complete_root(constants, triangle * (constants.variance[:d] > 0), explained, 0)
        return apply_fallback(~is_accurate, partial(_compute_eigen_root, constants), root)

    return moments.replace(
        root=apply_fallback(moments.root.min_rank == DEFERRED, compute_root, moments.root)
    )


def _compute_eigen_root(moments: Moments) -> Root:
    d = moments.feature_count
    scale = jnp.sqrt(moments.variance[:d])
    inverse = divide_or_zero(1.0, scale)[:, None]
    axes, values = lax.linalg.eigh(
        moments.covariance[:, :d] * inverse * inverse.T, symmetrize_input=False
    )
    singular = jnp.sqrt(jnp.maximum(values, get_eps(float) * values[-1]))[:, None]
    explained = divide_or_zero(axes.T @ (inverse * moments.covariance[:, d:]), singular)
    min_rank = count_clear_directions(values, values[-1])
    root = _complete_root(moments, singular * axes.T * scale, explained, min_rank)
    if has_spare_digits():
        return root
    # These moments were summed in float64, and reading them in float32 blurred the covariance.
    blur = get_eps(float) * singular[-1, 0] / singular[(scale == 0).sum().clip(max=d - 1), 0]
    return root._replace(resolution=jnp.fmax(root.resolution, blur))


def _complete_root(
    moments: Moments, X: Float[Array, "d d"], y: Float[Array, "d k"], min_rank: Any
) -> Root:
    residual = sqrt_or_zero(jnp.maximum(moments.variance[len(X) :] - (y**2).sum(0), 0))
    return moments.root._replace(
        matrix=jnp.block([[X, y], [jnp.zeros(len(X)), residual]]), min_rank=jnp.int32(min_rank)
    )
