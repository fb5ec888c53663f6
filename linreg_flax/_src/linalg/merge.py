"""Merging the moments of disjoint sets of rows.

With s the share of a set in the total weight, and g the gap from the overall mean to its own mean,
the merged covariance is the sum of `s * (covariance + outer(g, g))`. Nothing is subtracted.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.root import (
    NEGLIGIBLE_WEIGHT,
    Root,
    get_step_error,
    triangularize_rows,
)
from linreg_flax._src.runtime.control import select_tree, stack_trees
from linreg_flax._src.runtime.numerics import (
    divide_or_zero,
    get_eps,
    get_tiny,
    has_spare_digits,
    keep_derivative,
    replace_zeros,
    round_to_power_of_two,
)
from linreg_flax._src.runtime.status import Status, fill_failed, first_failure, flag_status

# QR takes `sqrt(1 + s)` for the lighter rows' share s. Once s² is under float32's eps, that rounds
# down more often than up, and the errors of successive merges add up.
MIN_UNBIASED_SHARE = 1e-3


def merge_moments(stack: Moments) -> Moments:
    """Merge `stack` along its leading axis, differentiably.

    The result is `NO_DATA` only if all are.
    """
    _, d, width = stack.covariance.shape
    weights = lax.stop_gradient(stack.weight)
    total = replace_zeros(weights.sum())
    shares = weights[:, None] / total
    # The mean moves least from the heaviest set. If all are empty, take one that has an origin.
    first = jnp.where(weights.any(), weights, jnp.abs(stack.origin.high).max(1)).argmax()
    origin = stack.origin[first].add_offset(
        jnp.where(shares > 0, shares * (stack.origin - stack.origin[first]), 0).sum(0)
    )
    unit = round_to_power_of_two(
        (jnp.sqrt(shares) * jnp.maximum(stack.deviation, jnp.abs(stack.origin - origin))).max(0)
    )
    # A mean that decays towards a constant would stall at this distance, where its steps underflow.
    # The remaining gap would look like data once the column's variance had decayed too.
    min_gap = jnp.minimum(get_tiny(float) / get_eps(float), get_eps(float) * unit)
    origin = jax.tree.map(lambda part: jnp.where(jnp.abs(part) < min_gap, 0, part), origin)
    gaps = (stack.origin - origin) / unit
    parts = jax.vmap(Moments.convert_units, (0, None, 0))(
        stack, unit, replace_zeros(weights) / total
    )
    # Moving the origin by g adds `outer(g, h) + outer(h, g)` to raw products, for this h.
    halves = parts.mean + (stack.weight / total)[:, None] * gaps / 2
    is_empty = stack.status == Status.NO_DATA
    status = first_failure(
        jnp.where(is_empty, 0, stack.status).max(),
        flag_status(is_empty.all(), Status.NO_DATA),
        flag_status(~jnp.isfinite(gaps), Status.OUT_OF_RANGE),
    )
    root = parts.root
    if root is not None:
        # The rounding of a set counts by its share of a column, and so fades with its weight.
        squares = lax.stop_gradient(parts.variance[:, :d])
        inherited = divide_or_zero(root.resolution**2 @ squares, squares.sum(0)).max()
        # QR keeps the digits of light rows only if the heaviest rows come first.
        rows = jnp.roll(root.matrix * (shares > 0)[..., None], -first, 0).reshape(-1, width)
        matrix = triangularize_rows(
            fill_failed(status, jnp.vstack([rows, jnp.sqrt(shares) * gaps]), 0), d
        )
        step_count = (weights > 0).sum() - (inherited > 0)
        resolution = jnp.sqrt(inherited + get_step_error() ** 2 * step_count)
        if not has_spare_digits():
            resolution += (
                get_eps(float) * (step_count > 0) * (1 - shares.max() < MIN_UNBIASED_SHARE)
            )
        root = Root(
            matrix,
            jnp.where(shares[:, 0] > NEGLIGIBLE_WEIGHT, root.min_rank, 0).max(),
            root.cutoffs.max(0),
            resolution,
        )
    return Moments(
        stack.config,
        origin,
        unit,
        (parts.variance + 2 * gaps * halves).sum(0),
        status,
        stack.count.sum(),
        stack.weight.sum(),
        keep_derivative((2 * halves - parts.mean).sum(0)),
        parts.covariance.sum(0) + jnp.vstack([gaps, halves])[:, :d].T @ jnp.vstack([halves, gaps]),
        root,
        jnp.ones(width),
    )


def merge_pair(first: Moments, second: Moments) -> Moments:
    return merge_moments(stack_trees(first, second))


def merge_preceding[T](merge: Callable[[T, T], T], stack: T, length: int) -> T:
    """For each element of a cyclic `stack`, merge the `length` elements before it.

    Each step doubles the ranges that are known, so there are `log2(length)` steps. `merge` takes
    stacks.
    """

    def rotate_stack(stack: T, shift: Any) -> T:
        return jax.tree.map(lambda leaf: jnp.roll(leaf, shift, 0), stack)

    def extend_ranges(ranges: T, step: Int[Array, "2"]) -> tuple[T, None]:
        return merge(ranges, rotate_stack(select_tree(step[0] > 0, ranges, stack), step[1])), None

    # Each further bit of `length` doubles the ranges, and then adds one element if it is set.
    steps = []
    for size in (length >> shift for shift in reversed(range(length.bit_length() - 1))):
        steps += [(1, size // 2)] + [(0, size)] * (size % 2)
    return lax.scan(extend_ranges, rotate_stack(stack, 1), jnp.array(steps, int).reshape(-1, 2))[0]


def remove_centering(moments: Moments) -> tuple[Moments, Moments]:
    """Return the moments about 0 in two forms: to factorize, and for `sum_residuals`."""
    d = moments.feature_count
    moments = moments.convert_units(
        round_to_power_of_two(jnp.maximum(moments.deviation, jnp.abs(moments.origin.high)))
    )
    source = moments.shift_origin(jax.tree.map(jnp.zeros_like, moments.origin))
    moments = lax.stop_gradient(source)
    root = moments.root._replace(
        matrix=triangularize_rows(jnp.vstack([moments.mean, moments.root.matrix]), d)
    )
    return moments.replace(
        variance=moments.variance + moments.mean**2,
        covariance=moments.covariance + jnp.outer(moments.mean[:d], moments.mean),
        root=root,
    ), source
