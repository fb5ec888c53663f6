"""Minimize `||y - X @ w||² / 2 + sum(ridge * w² / 2 + threshold * |w|)` by an active-set method.

Once it is known which coefficients are not 0, and their signs, the objective is quadratic and one
linear solve minimises it. Each round admits the columns whose gradient most exceeds their
threshold, and then descends to that minimum, dropping each coefficient that reaches 0 on the way.
Every round lowers the objective, so no set comes twice. Unlike coordinate descent, this does not
slow down on correlated columns. It is Lawson and Hanson's method for NNLS, with signs, and many
columns a round.

X's columns and y have length 1 or 0, so all tolerances are relative.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.runtime.numerics import (
    adapt_tolerance,
    divide_or_zero,
    get_eps,
    has_spare_digits,
)
from linreg_flax._src.solvers.lasso.newton import (
    QR_DAMPING,
    Columns,
    compute_newton_step,
    find_largest,
    is_system_exact,
    run_on_active_columns,
)

# A gradient below this may be the rounding of a root and of the products with it.
GRADIENT_NOISE = 1e-13
# A result whose gradients are off by more than this, a tenth of the promise, has not converged.
OPTIMALITY = 1e-6
# Float32's gradients resolve a threshold of this size to 1%.
MIN_COARSE_THRESHOLD = 2e-5
# A pivot below the first means dependent columns. Above the second, one solve keeps twelve digits.
DEPENDENT = 100 * QR_DAMPING
WELL_CONDITIONED = 1e-2
# Solving again on the same set is iterative refinement, and gains four digits or more each time.
MAX_FULL_STEPS = 3
# Fractions of a step to try, with whatever changes sign set to 0. Each is raised to the fraction at
# which the first coefficient does, where the objective is sure to be lower.
STEP_LENGTHS = (0.0, 1 / 16, 1 / 4, 1.0)
FIRST_BATCH = 16
# Wide data soon fills the active set, and then can only swap columns one by one. It needs far fewer
# swaps if the thresholds start high and fall by this factor at a time.
CONTINUATION = 8.0
# Only a guard against cycling by rounding. Hard problems take a few rounds for each column.
MAX_ROUNDS_PER_COLUMN = 50


class ActiveSet(NamedTuple):
    """`sign` is 0 for a coefficient that may have either, since it has no L1 penalty."""

    kernel: Float[Array, "d"]
    active: Bool[Array, "d"]
    sign: Float[Array, "d"]


class LassoMinimum(NamedTuple):
    """`is_uncertain` says that rounding alone decided to leave some column out."""

    point: ActiveSet
    converged: Bool[Array, ""]
    is_uncertain: Bool[Array, ""]


class _Round(NamedTuple):
    point: ActiveSet
    residual: Float[Array, "m"]
    descent: Float[Array, "d"]
    batch: Int[Array, ""]  # How many columns to admit next, and 0 at the end.
    number: Int[Array, ""]


def minimize_lasso(
    columns: Columns,
    y: Float[Array, "m"],
    threshold: Float[Array, "d"],
    nonnegative: bool,
    start: ActiveSet | None = None,
    is_predicted: Bool[Array, ""] | bool = False,
) -> LassoMinimum:
    """The minimum, from `start` if a nearby one is known.

    A start that `is_predicted` has the digits of a solve, and needs none if its gradients are
    right.
    """
    d = len(threshold)
    has_ridge = (columns.ridge > 0).any()
    rank = jnp.where(has_ridge, d, ((columns.X * columns.X).sum(1) > 0).sum())  # At most.
    if nonnegative and len(y) < d:
        # Wide NNLS has many minima. One column a round finds the same one whatever the number of
        # rows, so that a weight of 2 is as a repeated row.
        rank = jnp.where(has_ridge | (threshold > 0).any(), rank, 0)
    # Free columns have a derivative, and so belong in the set even at gradient 0.
    if start is None:
        assert columns.varies is not None
        free = (threshold == 0) & (not nonnegative) & (columns.varies | (columns.ridge > 0))
        start = ActiveSet(jnp.zeros(d), free & (free.sum() <= rank), jnp.zeros(d))
        residual = y
    else:
        start = start._replace(sign=jnp.sign(start.kernel))
        residual = y - columns.multiply_kernel(start.kernel)
    descent = _compute_descent(columns, start.kernel, residual)
    excess, error = _compute_violation(start, descent, threshold, nonnegative)
    is_settled = (
        is_predicted
        & (error <= adapt_tolerance(GRADIENT_NOISE) / 4)
        & (excess.max() <= adapt_tolerance(GRADIENT_NOISE))
    )
    first_batch = jnp.where(is_settled, 0, jnp.array(FIRST_BATCH, int))

    def run_stage(carry: tuple[_Round, Array]) -> tuple[_Round, Array]:
        state = carry[0]
        factor = jnp.maximum(carry[1] / CONTINUATION, 1)
        state = state._replace(batch=first_batch, number=jnp.zeros((), int))
        run_round = partial(_run_round, columns, factor * threshold, nonnegative, rank)
        max_rounds = MAX_ROUNDS_PER_COLUMN * (min(d, len(y)) + 2)
        return lax.while_loop(
            lambda s: (s.batch > 0) & (s.number < max_rounds), run_round, state
        ), factor

    first = _Round(start, residual, descent, jnp.zeros((), int), jnp.zeros((), int))
    if columns.gram is None:
        factor = divide_or_zero(jnp.abs(descent), threshold).max()
        factor = jnp.clip(
            jnp.where(has_ridge, 0, factor), CONTINUATION, 1 / adapt_tolerance(GRADIENT_NOISE)
        )
        state, _ = lax.while_loop(lambda carry: carry[1] > 1, run_stage, (first, factor))
    else:
        state, _ = run_stage((first, jnp.ones(())))

    # The residual was updated, not computed again, and so stands for a y that is off by `drift`.
    point, residual, descent, *_ = state
    drift = jnp.linalg.norm(y - columns.multiply_kernel(point.kernel) - residual)
    excess, error = _compute_violation(point, descent, threshold, nonnegative)
    allowed = (
        max(OPTIMALITY, 8 * adapt_tolerance(GRADIENT_NOISE))
        + 4 * get_eps(float) * jnp.abs(point.kernel).sum()
    )
    converged = jnp.maximum(excess.max(), error) + drift <= allowed
    noise = adapt_tolerance(GRADIENT_NOISE)
    is_close = (excess > -noise) & (descent != 0)
    if not has_spare_digits():  # Rounding outweighs these thresholds, and so chose the columns.
        converged &= ~(is_close & (threshold < MIN_COARSE_THRESHOLD)).any()
    is_close &= threshold * adapt_tolerance(OPTIMALITY) < noise
    is_uncertain = is_close.any() & (jnp.linalg.norm(residual) > adapt_tolerance(OPTIMALITY))
    return LassoMinimum(point, converged & is_system_exact(columns, point.active), is_uncertain)


def _compute_descent(columns: Columns, kernel: Array, residual: Array) -> Float[Array, "d"]:
    """Return the negative gradient of the objective's smooth part."""
    return columns.correlate_residual(residual) - columns.ridge * kernel


def _compute_violation(
    point: ActiveSet, descent: Array, threshold: Array, nonnegative: bool
) -> tuple[Array, Array]:
    """Of each inactive gradient over its threshold, and the largest error in an active one."""
    error = jnp.where(point.active, jnp.abs(descent - threshold * point.sign), 0).max()
    pull = descent if nonnegative else jnp.abs(descent)
    return jnp.where(point.active, -1, pull - threshold), error


def _run_round(
    columns: Columns, threshold: Array, nonnegative: bool, rank: Int[Array, ""], state: _Round
) -> _Round:
    point, residual, descent, batch, number = state
    d = len(descent)
    is_first = number == 0
    count = point.active.sum()
    is_free = (threshold == 0) & (not nonnegative)
    max_ranked = min(d, len(residual) + 1)
    excess, _ = _compute_violation(point, descent, threshold, nonnegative)
    # Columns past the rank depend on the others, and must enter one at a time.
    batch = jnp.minimum(jnp.clip(rank - count, 1, batch), columns.widths[-1] - count)
    ranked = jnp.zeros(d, bool).at[find_largest(excess, max_ranked)]
    chosen = ranked.set(jnp.arange(max_ranked) < batch) | (batch > 2 * max_ranked)
    entering = chosen & (excess > adapt_tolerance(GRADIENT_NOISE))
    sign = jnp.where(is_free, 0, jnp.where(entering, jnp.sign(descent), point.sign))
    point = ActiveSet(point.kernel, point.active | entering, sign)
    (point, _), residual = run_on_active_columns(
        _descend_active_set, columns, point.active, (point, threshold), residual
    )

    descent = _compute_descent(columns, point.kernel, residual)
    tried = entering.sum()
    stayed = (entering & point.active).sum()
    # From a minimum, a column that enters alone and does not stay was chosen by rounding.
    batch = jnp.where(stayed > 0, 2 * stayed, jnp.minimum(tried, max_ranked) // 2)
    batch = jnp.where(is_first, jnp.maximum(batch, 2), batch)
    # The error on the active set measures the rounding of all gradients.
    excess, error = _compute_violation(point, descent, threshold, nonnegative)
    batch = jnp.where(
        excess.max() > jnp.maximum(adapt_tolerance(GRADIENT_NOISE), 4 * error), batch, 0
    )
    return _Round(point, residual, descent, batch, number + 1)


def _descend_active_set(
    columns: Columns, start: tuple[ActiveSet, Float[Array, "d"]], residual: Float[Array, "m"]
) -> tuple[tuple[ActiveSet, Float[Array, "d"]], Float[Array, "m"]]:
    """To the minimum on a subset of the active columns, with no change of sign.

    Computing the residual afresh would add the rounding of a large kernel to every gradient, and
    hide the small ones of nearly dependent columns. So it is updated along with the kernel.
    """
    (kernel, active, sign), threshold = start

    def get_descent(kernel: Array, active: Array, residual: Array) -> Float[Array, "d"]:
        return jnp.where(active, _compute_descent(columns, kernel, residual) - threshold * sign, 0)

    def advance_step(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        kernel, active, residual, descent, full_steps, _ = carry
        step, pivot = compute_newton_step(columns, active, descent)
        is_new = active & (kernel == 0)
        # One new column that depends on the others replaces one of them. Several are refused, and
        # so is one whose step takes no coefficient to 0, as among columns without a penalty.
        can_replace = (sign * (kernel + step) < 0).any()
        refused = (pivot < adapt_tolerance(DEPENDENT)) & (is_new.sum() > can_replace.astype(int))
        refused |= ~jnp.isfinite(step).all()
        step = jnp.where(refused, 0, step)
        reach = jnp.where(sign * step < 0, -kernel / step, jnp.inf)
        lengths = jnp.minimum(jnp.maximum(jnp.array(STEP_LENGTHS), reach.min()), 1)
        stops = reach[:, None] <= lengths
        moves = jnp.where(stops, -kernel[:, None], step[:, None] * lengths)
        fitted = columns.X @ moves
        gains = ((descent[:, None] - columns.ridge[:, None] * moves / 2) * moves).sum(0)
        best = jnp.argmax(gains - (fitted**2).sum(0) / 2)
        leaving = stops[:, best] | (refused & is_new)
        kernel = kernel + moves[:, best]
        active = active & ~leaving
        residual -= fitted[:, best]
        descent = get_descent(kernel, active, residual)
        full_steps = jnp.where(leaving.any(), 0, full_steps + 1)
        needed = jnp.where(pivot > adapt_tolerance(WELL_CONDITIONED), 1, 2)
        needed = jnp.where(
            jnp.abs(descent).max() <= adapt_tolerance(GRADIENT_NOISE) / 4, needed, MAX_FULL_STEPS
        )
        return kernel, active, residual, descent, full_steps, full_steps < needed

    descent = get_descent(kernel, active, residual)
    first: tuple[Array, ...] = kernel, active, residual, descent, jnp.zeros((), int), active.any()
    kernel, active, residual, *_ = lax.while_loop(lambda carry: carry[-1], advance_step, first)
    return (ActiveSet(kernel, active, sign), threshold), residual
