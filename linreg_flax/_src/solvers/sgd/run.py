"""A whole run of `fit_sgd`: its start, when it stops, and its derivatives."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.linalg.moments import Moments, compute_moments
from linreg_flax._src.linalg.ridge import convert_to_penalty
from linreg_flax._src.runtime.control import reduce_any_over_batch, run_if, select_tree
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.numerics import adapt_tolerance, divide_or_zero, get_eps
from linreg_flax._src.runtime.status import Status, first_failure, flag_status
from linreg_flax._src.solvers.sgd.descent import MIN_EXCESS, Descent, Plan, Point, find_stable_rate
from linreg_flax._src.solvers.sgd.objective import ByTarget, Objective, Params, dot_columns
from linreg_flax._src.solvers.sgd.progress import show_progress
from linreg_flax._src.solvers.sgd.whitening import Whitener, build_whitener, differentiate_whitener

# In variances of y. Descent stops at a tenth of the 1e-6 that it promises, since the sketch may
# underestimate the excess. A caller who chose the rate or the epochs is promised only the second.
STOP_EXCESS = 1e-7
WARN_EXCESS = 1e-3
# A near-exact fit goes on until the excess is also this small a part of its own loss.
STOP_LOSS_FRACTION = 1e-4
# Noise alone leaves a stable run near the best objective. Ending at this many times the worse of
# the start and of predicting the mean is divergence.
DIVERGED_FACTOR = 4.0
# Conjugate gradients go on until they would have seen a whitened curvature this flat. These steps
# allow for a condition number of 1,600 among the other directions.
MIN_CURVATURE = 1e-8
MAX_CG_STEPS = 200
# With a partial whitener, a run that still goes on after this many epochs is crawling along flat
# directions. From then on, conjugate gradients follow every epoch.
MAX_UNASSISTED_EPOCHS = 15


class Run(NamedTuple):
    """All that a run needs to go on, but the rows. `variance` is that of each scaled target."""

    moments: Moments
    whitener: Whitener
    stable_rate: Float[Array, ""] | None  # It takes a pass, and so is found only if it is used.
    variance: ByTarget
    reference_value: ByTarget
    losses: Float[Array, "cap"]
    point: Point
    epochs: Int[Array, ""]
    status: Int[Array, ""]
    active: Bool[Array, ""]


def start_run(
    dataset: Dataset, ridge: Array, init: optax.Params | None, status: Array, plan: Plan
) -> Run:
    moments = compute_moments(dataset.replace(block_dtype=float), False).standardize_units()
    moments = moments.with_failure(
        status, moments.status, flag_status(~jnp.isfinite(optax.tree.sum(init)), Status.NON_FINITE)
    )
    objective = Objective.from_moments(dataset, moments, ridge)
    whitener = build_whitener(objective, convert_to_penalty(ridge))
    point = Point.from_init(objective, init)
    variance = jnp.ones_like(point.value)
    if not dataset.config.use_bias:  # Then y was divided by more than its deviation.
        targets = dataset.replace(
            block_dtype=float,
            X=dataset.y,
            low_bits=dataset.low_bits[1:] * 2,
            config=dataset.config._replace(use_bias=True),
        )
        deviation = compute_moments(targets, False).deviation[: variance.size]
        variance = jnp.where(deviation > 0, deviation / objective.units[1], 1)[None] ** 2
    rate = find_stable_rate(objective, whitener, plan) if plan.whitened else None
    losses = jnp.full(plan.epochs, jnp.nan, float)
    return Run(
        moments,
        whitener,
        rate,
        variance,
        jnp.maximum(point.value, 1),
        losses,
        point,
        jnp.int32(0),
        moments.status,
        moments.status == 0,
    )


def advance_run(descent: Descent, run: Run, first: Int[Array, ""]) -> Run:
    """Run up to `epochs_per_call` more epochs.

    Under `vmap`, a finished element keeps its result.
    """
    plan = descent.plan
    objective = descent.objective

    def run_epoch(carry: tuple[Array, Run]) -> tuple[Array, Run]:
        number, run = carry
        point, reached = descent.run_epoch(run.point, number)
        is_last = number + 1 == plan.epochs
        point, is_done, converged = _check_convergence(descent, point, run.variance, number + 1)
        # Plain descent may recover as its rate decays, and so is judged at its end.
        is_judged = (is_last | plan.uses_svrg) & (not plan.whitened)
        is_stable = reached < jnp.where(is_judged, DIVERGED_FACTOR * run.reference_value, jnp.inf)
        causes = (
            flag_status(~is_stable, Status.DIVERGED),
            flag_status(~converged, Status.NOT_CONVERGED),
        )
        changed = point, number + 1, first_failure(*causes), ~is_done & ~is_last & is_stable.all()
        run = Run(*run[:-4], *select_tree(run.active, changed, run[-4:]))
        loss = objective.convert_loss(run.point.value)
        if plan.progress:
            show_progress(
                number + 1, plan.epochs, loss, reduce_any_over_batch(run.active), objective.dataset
            )
        return number + 1, run._replace(losses=run.losses.at[number].set(loss))

    def is_active(carry: tuple[Array, Run]) -> Array:
        return reduce_any_over_batch(carry[1].active) & (carry[0] < first + plan.epochs_per_call)

    return lax.while_loop(is_active, run_epoch, (first, run))[1]


def _check_convergence(
    descent: Descent, point: Point, variance: Array, epochs: Int[Array, ""]
) -> tuple[Point, Array, Array]:
    """Return the point, whether more epochs would gain nothing, and whether it is the minimum.

    The last two differ when rounding the kernel to the data's type would undo the fit. A line
    search only extrapolates the gradient, so a point that looks converged is evaluated again.
    """
    plan = descent.plan
    size = dot_columns(point.params, point.params)
    is_last = epochs == plan.epochs
    estimate = jnp.clip(STOP_LOSS_FRACTION * point.value / variance, MIN_EXCESS, STOP_EXCESS)
    promised = STOP_EXCESS if plan.whitened and plan.stop_early else WARN_EXCESS
    allowed = (
        jnp.where(is_last, promised, estimate) * variance
        + get_eps(descent.objective.dataset.block_dtype) ** 2 * size
    )
    allowed = jnp.where(is_last | plan.stop_early, allowed, -1)
    if plan.uses_svrg:
        is_candidate = (point.excess <= allowed).all()
        point = run_if(is_candidate, lambda: descent.evaluate_point(point), point)
    # H scaled to a unit diagonal has trace p. So this bound on the excess needs no sketch.
    lower_bound = dot_columns(point.gradient, point.gradient / descent.objective.diagonal) / len(
        point.gradient
    )
    excess = jnp.maximum(point.excess, lower_bound)
    if descent.whitener.rest is not None:  # It overlooks flat directions.
        may_move = plan.whitened and plan.stop_early  # Then the steps are not differentiated.
        is_due = (excess <= allowed).all() | (may_move & (epochs >= MAX_UNASSISTED_EPOCHS))
        step = _solve_by_cg(
            descent,
            point.gradient,
            jnp.where(is_due, adapt_tolerance(MIN_CURVATURE) * allowed, jnp.inf),
        )
        # This is `step @ H @ step`, to which directions that are only rounding add almost nothing.
        excess = jnp.maximum(
            excess, dot_columns(step, point.gradient - descent.whitener.damping * step)
        )
        if may_move:
            moved = point._replace(params=point.params - step, move=jnp.zeros_like(point.move))
            is_short = is_due & (excess > allowed).any()
            point = run_if(is_short, lambda: descent.evaluate_point(moved), point)
    rounding = descent.objective.column_eps / 2 * point.params
    is_held = dot_columns(rounding, rounding) <= WARN_EXCESS * variance
    is_done = (excess <= allowed).all()
    return point, is_done, is_done & is_held.all() & ~descent.whitener.is_unresolved


def _solve_by_cg(descent: Descent, right_side: Params, tolerance: ByTarget) -> Params:
    """`H⁻¹ @ rhs` by conjugate gradients, until the whitened residual's square is `tolerance`."""
    objective = descent.objective
    whitener = descent.whitener

    def run_iteration(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        count, active, x, residual, direction, square = carry
        product = objective.evaluate_at(x, direction)[2] + whitener.damping * direction
        length = jnp.where(active, divide_or_zero(square, dot_columns(direction, product)), 0)
        x = x + length * direction
        residual = residual - length * product
        whitened = whitener(residual)
        next_square = dot_columns(residual, whitened)
        direction = whitened + jnp.where(active, next_square / square, 0) * direction
        active &= next_square > tolerance
        return count + 1, active, x, residual, direction, next_square

    def is_active(carry: tuple[Array, ...]) -> Array:
        return (carry[0] < MAX_CG_STEPS) & reduce_any_over_batch(carry[1].any())

    square = dot_columns(right_side, whitener(right_side))
    active = square > tolerance
    first: tuple[Array, ...] = (
        jnp.int32(0),
        active,
        0 * right_side,
        right_side,
        whitener(right_side),
        square,
    )
    return lax.while_loop(is_active, run_iteration, first)[2]


def differentiate_minimum(descent: Descent, estimate: Params) -> tuple[Params, Float[Array, "cap"]]:
    """The minimum and its loss, with their derivatives by the implicit function theorem."""
    objective = descent.objective
    fixed = descent._replace(
        objective=lax.stop_gradient(objective)._replace(
            dataset=objective.dataset.detach_derivatives()
        )
    )

    def solve_newton(_: object, right_side: Params) -> Params:
        return _solve_by_cg(
            fixed,
            right_side,
            adapt_tolerance(MIN_CURVATURE) ** 2
            * dot_columns(right_side, fixed.whitener(right_side)),
        )

    params = lax.custom_root(
        lambda params: objective.evaluate_at(params)[1],
        estimate,
        solve=lambda gradient, params: params - solve_newton(gradient, gradient(params)),
        tangent_solve=partial(lax.custom_linear_solve, solve=solve_newton, symmetric=True),
    )
    loss = objective.convert_loss(objective.evaluate_at(params)[0])
    return params, jnp.full(descent.plan.epochs, loss)


def replay_epochs(
    descent: Descent, init: optax.Params | None
) -> tuple[Params, Float[Array, "cap"]]:
    """All the epochs as a `scan`, which unlike a `while_loop` has a reverse derivative."""
    whitener = differentiate_whitener(descent.whitener, descent.objective)
    descent = descent._replace(whitener=whitener)

    @jax.checkpoint  # Keeps one epoch's intermediate values at a time.
    def run_epoch(point: Point, number: Int[Array, ""]) -> tuple[Point, Array]:
        point = descent.run_epoch(point, number)[0]
        return point, descent.objective.convert_loss(point.value)

    numbers = jnp.arange(descent.plan.epochs, dtype=jnp.int32)
    point, losses = lax.scan(run_epoch, Point.from_init(descent.objective, init), numbers)
    return point.params, losses
