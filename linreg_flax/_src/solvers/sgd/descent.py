"""One epoch of `fit_sgd`: `train_epoch` over an Optax chain, and then a line search."""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from linreg_flax._src.runtime.control import reduce_any_over_batch, select_tree
from linreg_flax._src.runtime.dataset import Block
from linreg_flax._src.runtime.numerics import divide_or_zero
from linreg_flax._src.runtime.tuning import ceil_divide, choose_chunk_size, is_tuned_for_cpu
from linreg_flax._src.solvers.sgd.batches import count_slots, take_batches
from linreg_flax._src.solvers.sgd.objective import ByTarget, Objective, Params, dot_columns
from linreg_flax._src.solvers.sgd.shuffle import fold_in
from linreg_flax._src.solvers.sgd.whitening import Whitener, is_complete
from linreg_flax.model import LinearRegression
from linreg_flax.optimizer import make_optimizer
from linreg_flax.training import Batch, train_epoch

# A step is stable while the rate times the batch's curvature is under 1. Taking this part of that
# allows for the sketch's error, and keeps the noise of extreme rows small.
RATE_FRACTION = 0.25
# A sketch of uncorrelated columns shows a condition number of up to 1.35 / 0.65 = 2.1. Near that,
# whitening would only add the sketch's error.
WHITE_CONDITION = 2.5
# An excess this small is a hundred times the square of float32's eps.
MIN_EXCESS = 1e-12
# Whitened steps that end this many times above the objective at their start, and above y's
# variance, are discarded. A line search would undo them by a subtraction that cancels its digits.
MAX_GROWTH = 100.0

# XLA's CPU backend runs a scan of small steps as one kernel, which is 6 times faster, only while
# the targets and weights that it scans take under 256 KiB.
MAX_SCANNED_BYTES = 200_000

# A change v of the parameters, and the change `H @ v` of the gradient.
type Move = Float[Array, "2 p k"]


def add_anchor_gradient(gradient: optax.Updates) -> optax.GradientTransformation:
    """Add the exact `gradient` at an epoch's starting point to each batch's gradient.

    Train a correction to that point, from 0 and against y = 0. A batch then supplies only the
    change in the gradient since, so its noise vanishes at the minimum. This is known as SVRG.
    """
    return optax.stateless(lambda grads, _: optax.tree.add(grads, gradient))


def whiten_updates(inverse: Whitener, needed: Bool[Array, ""]) -> optax.GradientTransformation:
    """Multiply each update by the `inverse` of the curvature, so that one rate suits every
    direction. That can cost more than the rest of the step, and so is skipped unless `needed`.
    On an accelerator, the branch would cost more."""
    for_any = reduce_any_over_batch(needed) if is_tuned_for_cpu() else True
    return optax.stateless_with_tree_map(
        lambda step, _: lax.cond(
            for_any, lambda: select_tree(needed, inverse(step), step), lambda: step
        )
    )


class Plan(NamedTuple):
    """The static choices of one descent."""

    batch_size: int  # On each device.
    steps: int  # In an epoch.
    epochs: int
    stop_early: bool
    shuffle: bool
    progress: bool
    whitened: bool  # Unless the caller gave `learning_rate`.
    uses_svrg: bool  # Unless the caller gave `decay` too.
    epochs_per_call: int = 0


class Point(NamedTuple):
    """Where an epoch ended, the whitener's estimate of the excess there, and the move it made.

    `step_scale` scales the whitener. It halves after steps that raised the objective, which shows
    that the sketch has underestimated some curvature. `excess` is infinite until `gradient` is
    known.
    """

    params: Params
    gradient: Params
    value: ByTarget
    excess: ByTarget
    move: Move
    step_scale: Float[Array, ""]

    @classmethod
    def from_init(cls, objective: Objective, init: optax.Params | None) -> Point:
        params = objective.convert_init(init)
        zeros = jnp.zeros_like(params)
        ones = jnp.ones_like(params[:1])
        value = ones if init is None else lax.stop_gradient(objective.evaluate_at(params)[0])
        return cls(params, zeros, value, jnp.inf * ones, jnp.stack([zeros, zeros]), ones[0, 0])


def find_stable_rate(objective: Objective, whitener: Whitener, plan: Plan) -> Float[Array, ""]:
    """A rate for the steepest batch. None is steeper than `steps` times all rows together."""
    if plan.whitened and is_complete(objective):
        return jnp.array(RATE_FRACTION / plan.steps, float)
    dataset = objective.dataset
    max_curvature = 1.0 if plan.whitened else whitener.max_curvature

    def compute_curvatures(block: Block) -> Float[Array, ""]:
        Z = objective.build_design(block)[0]
        row_norms = whitener.compute_row_norms(Z) if plan.whitened else (Z**2).sum(1, keepdims=True)
        return (block.weights * row_norms).max()

    # Shuffled, a batch holds about one extreme row. In order, it may hold nothing else.
    extreme_rows = 1 if plan.shuffle else plan.batch_size * dataset.device_count
    steepest = extreme_rows * dataset.sum_blocks(compute_curvatures, use_max=True)
    curvature = max_curvature + (plan.steps - 1) * jnp.minimum(steepest, max_curvature)
    return (
        RATE_FRACTION if plan.whitened else 2 * RATE_FRACTION
    ) / curvature  # The second is only a suggestion.


def _find_step_length(move: Move, gradient: Params) -> Float[Array, "1 1 k"]:
    """The multiple of `move` that lowers the objective most, from a point with this slope."""
    return -divide_or_zero(dot_columns(move[0], gradient), dot_columns(move[0], move[1]))[None]


class Descent(NamedTuple):
    """What stays the same from one epoch to the next."""

    objective: Objective
    whitener: Whitener
    rate: Float[Array, ""]
    decay: Float[Array, ""]
    seed: UInt32[Array, ""]
    plan: Plan

    def build_optimizer(self, point: Point, number: Int[Array, ""]) -> optax.GradientTransformation:
        """The chain for one epoch. Its schedule goes on from where the last one's ended."""
        objective = self.objective
        dataset = self.objective.dataset
        plan = self.plan
        slowdown = 1 + self.decay * number.astype(float) * plan.steps
        rate = point.step_scale * self.rate / slowdown
        decay = self.decay / slowdown
        if objective.is_by_target:  # Unwhitened, each steps as if Z were standardised for it.
            inverse = self.whitener if plan.whitened else lambda step: step / objective.diagonal
            scale = optax.stateless_with_tree_map(lambda step, _: inverse(step))
        elif plan.whitened:
            needed = (self.whitener.condition > WHITE_CONDITION) | (self.whitener.rest is not None)
            scale = whiten_updates(self.whitener, needed)
        else:
            scale = optax.identity()
        return optax.chain(
            optax.stateless(lambda grads, _: dataset.reduce_devices(grads, lax.pmean)),
            add_anchor_gradient({"kernel": 2 * point.gradient})
            if plan.uses_svrg
            else optax.identity(),
            make_optimizer(rate, decay=decay, ridge=2 * objective.penalty),
            scale,
        )

    def train_one_epoch(self, point: Point, number: Int[Array, ""]) -> Params:
        """The change that one epoch's steps make. The first has no gradient to anchor on yet."""
        dataset = self.objective.dataset
        size = self.plan.batch_size
        steps = self.plan.steps
        is_anchored = (point.excess < jnp.inf).all() & self.plan.uses_svrg
        initial = jnp.where(is_anchored, 0, point.params).astype(dataset.block_dtype)
        model = LinearRegression(initial.shape[1], use_bias=False)  # Z has a column for the bias.
        tx = self.build_optimizer(point, number)
        state = TrainState.create(apply_fn=model.apply, params={"kernel": initial}, tx=tx)
        seed = fold_in(self.seed, number) if self.plan.shuffle else None

        def train_chunk(state: TrainState, first: Int[Array, ""] | int, count: int) -> TrainState:
            """Rows are shuffled and scaled a chunk at a time, so that X is never copied."""
            block = take_batches(dataset, first, count, size, seed)
            Z, y = (part.reshape(count, size, -1) for part in self.objective.build_design(block))
            weights = block.weights.reshape(count, size) * (
                count_slots(dataset, size) / self.objective.weight
            ).astype(Z.dtype)
            is_even = dataset.weights is None and len(dataset.X) == steps * size
            batches = Batch(Z, jnp.where(is_anchored, 0, y), None if is_even else weights)
            return train_epoch(state, batches)[0]

        max_rows = dataset.get_block_size()
        if is_tuned_for_cpu():
            max_rows = min(
                max_rows, MAX_SCANNED_BYTES // (initial.itemsize * (initial.shape[1] + 1))
            )
        chunk = choose_chunk_size(steps, ceil_divide(max(max_rows, 1), size))
        full_chunk_count = 0 if chunk >= steps else len(dataset.X) // (chunk * size)
        if full_chunk_count:
            offsets = jnp.arange(0, full_chunk_count * chunk, chunk, dtype=jnp.int32)
            state, _ = lax.scan(
                lambda s, first: (train_chunk(s, first, chunk), None), state, offsets
            )
        if full_chunk_count * chunk < steps:
            state = train_chunk(state, full_chunk_count * chunk, steps - full_chunk_count * chunk)
        return state.params["kernel"] - initial

    def run_epoch(self, point: Point, number: Int[Array, ""]) -> tuple[Point, ByTarget]:
        """Return the next point, and the objective where the steps ended."""
        if self.plan.uses_svrg:
            return self.run_svrg_epoch(point, number)
        point = self.evaluate_point(
            point._replace(params=point.params + self.train_one_epoch(point, number))
        )
        return point, point.value

    def evaluate_point(self, point: Point) -> Point:
        """Return `point` with its exact gradient, from a pass."""
        value, gradient = self.objective.evaluate_at(point.params)
        return point._replace(
            gradient=gradient, value=value, excess=dot_columns(gradient, self.whitener(gradient))
        )

    def run_svrg_epoch(self, point: Point, number: Int[Array, ""]) -> tuple[Point, ByTarget]:
        """The next point, and the objective where the steps ended, before the search."""
        change = self.train_one_epoch(point, number)
        value, gradient, gradient_change = self.objective.evaluate_at(point.params + change, change)
        move = jnp.stack([change, gradient_change])
        search = jnp.zeros_like(point.move)
        step_scale = point.step_scale
        # At the minimum, a search would follow rounding errors, and so would its derivative.
        is_far = point.excess > MIN_EXCESS
        if self.plan.whitened:  # To the lowest point in the plane of the last two moves.
            conjugate = move + _find_step_length(point.move, gradient_change) * point.move
            search = _find_step_length(conjugate, gradient) * conjugate
            search += _find_step_length(point.move, gradient) * point.move
            has_risen = (
                is_far & (dot_columns(change, 2 * gradient - gradient_change) > 0) & (number > 0)
            )
            step_scale = jnp.where(has_risen.any(), step_scale / 2, step_scale)
        elif self.plan.steps > 1:  # Only undo an overshoot.
            search = jnp.clip(_find_step_length(move, gradient), -1, 0) * move
        search = jnp.where(is_far[None], search, 0)
        lower = jnp.maximum(value + dot_columns(search[0], 2 * gradient + search[1]), 0)
        move = move + search
        gradient = gradient + search[1]
        excess = dot_columns(gradient, self.whitener(gradient))
        new_point = Point(point.params + move[0], gradient, lower, excess, move, step_scale)
        if not self.plan.whitened:
            return new_point, value
        is_stable = (value <= MAX_GROWTH * jnp.maximum(point.value, 1)).all()
        new_point = select_tree(
            is_stable, new_point, point._replace(step_scale=point.step_scale / 4)
        )
        return new_point, new_point.value
