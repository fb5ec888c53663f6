"""`fit_sgd`."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt32

from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.arrays import (
    read_key_data,
    validate_bool,
    validate_hyperparameter,
    validate_positive_int,
)
from linreg_flax._src.inputs.data import read_training_data
from linreg_flax._src.inputs.params import validate_params
from linreg_flax._src.inputs.penalties import read_penalty
from linreg_flax._src.inputs.transfers import to_host
from linreg_flax._src.linalg.implicit import Model
from linreg_flax._src.linalg.moments import differentiate_moments
from linreg_flax._src.result import Fit, History, build_fit
from linreg_flax._src.runtime.compute_dtype import get_compute_dtype, is_tracing
from linreg_flax._src.runtime.control import run_if, select_tree
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.driver import Solver, Static, pad_small_data, run_solver
from linreg_flax._src.runtime.numerics import FLOAT32, exceeds_float32, keep_derivative
from linreg_flax._src.runtime.packing import pack_floats, unpack_floats
from linreg_flax._src.runtime.sharding import Placement
from linreg_flax._src.runtime.status import (
    NEEDS_FALLBACK,
    ConvergenceWarning,
    Status,
    first_failure,
    flag_invalid_hyperparameters,
    flag_status,
    has_result,
)
from linreg_flax._src.runtime.tuning import (
    MIN_FLOAT32_ENTRIES,
    RUN_LENGTH,
    ceil_divide,
    ceil_power_of_two,
    choose_default_batch_size,
    is_tuned_for_cpu,
)
from linreg_flax._src.solvers.sgd.batches import get_device_seed, get_local_batch_size
from linreg_flax._src.solvers.sgd.descent import Descent, Plan, find_stable_rate
from linreg_flax._src.solvers.sgd.objective import Objective, Params
from linreg_flax._src.solvers.sgd.run import (
    Run,
    advance_run,
    differentiate_minimum,
    replay_epochs,
    start_run,
)
from linreg_flax._src.solvers.sgd.whitening import (
    MAX_DENSE_COLUMNS,
    MIN_SKETCH_ROWS,
    can_share_axes,
)
from linreg_flax.optimizer import inverse_time_decay

BATCH_SIZE = 32
# With `epochs=None`, whitened descent gets the first of these. Any other gets about a million
# steps, but stays between the two.
EPOCH_CAP = (200, 10_000)
STEP_BUDGET = 2**20
# A compiled call cannot be interrupted, so eager descent returns after about this many nanoseconds.
CALL_NANOSECONDS = 5e8
# Float32 passes add an excess of about `(condition * eps)²`, which is 1e-8 at this condition
# number.
MAX_FLOAT32_CONDITION = 1e3
# The history of this many epochs takes about a gigabyte.
MAX_EPOCHS = 10**8
# So do whiteners of this many numbers.
MAX_WHITENER_ENTRIES = 2**27


class Hyperparameters(NamedTuple):
    """The choices that may be traced."""

    ridge: Float[Array, "..."]
    learning_rate: Float[Array, ""] | None
    decay: Float[Array, ""] | None
    init: optax.Params | None
    key: UInt32[Array, "words"]


def fit_sgd(
    X: ArrayOrFrame,
    y: ArrayOrFrame,
    *,
    key: PRNGKeyArray | None = None,
    ridge: ArrayOrFrame = 0.0,
    weights: ArrayOrFrame | None = None,
    use_bias: bool = True,
    epochs: int | None = None,
    batch_size: int | None = BATCH_SIZE,
    learning_rate: ArrayLike | None = None,
    decay: ArrayLike | None = None,
    shuffle: bool = True,
    init: optax.Params | None = None,
    progress: bool = False,
) -> Fit:
    """Minimise the objective of `fit_closed_form` by mini-batch gradient descent.

    Each step is `params -= learning_rate / (1 + decay * step) * gradient`, on standardised
    columns. Gradients are whitened unless `learning_rate` is given, and their variance is reduced
    as in SVRG unless `decay` is given too.

    Args:
        X: Features of shape (n, d). They may be sharded by rows.
        y: Targets of shape (n,) or (n, k). Each target is fitted as if alone.
        key: The random key of the shuffles. The default is `jax.random.key(0)`.
        ridge: The L2 penalty, as in `fit_closed_form`.
        weights: Non-negative row weights of shape (n,). A row of weight 0 may hold anything.
        use_bias: Whether to fit an intercept.
        epochs: The number of epochs, whose steps are then differentiated. `None` runs until
            convergence, and has the derivative of the minimum.
        batch_size: Rows in a batch. 1 is stochastic descent, and `None` is full-batch descent.
            On an accelerator, the default grows with n unless `epochs`, `learning_rate` or `decay`
            is given.
        learning_rate: The first step's rate, on standardised columns. `None` picks a stable one.
        decay: The coefficient of the inverse-time schedule. `None` is 0.
        shuffle: Whether each epoch visits the rows in a new order.
        init: Parameters to start from, such as another fit's `params`. The default is zeros.
        progress: Whether to show a progress bar with the loss.

    Returns:
        A `Fit` with a `history`. If it is short of the minimum, its status is `NOT_CONVERGED` and
        an eager call issues a `ConvergenceWarning`.

    Raises:
        ValueError: If a shape or a concrete value is invalid, or `learning_rate` diverges. Under a
            transformation, the last two set `status` instead.

    Examples:
        >>> fit_sgd([[0], [500], [1000]], [1, 1501, 3001]).equation()
        'y = 1.00 + 3.00*x1'
    """
    data = read_training_data(X, y, weights, use_bias)
    n, d, k = data.shape
    ridge = read_penalty(ridge, "ridge", data)
    dtype = data.config.result_dtype
    by_target = ridge.ndim == 2 and ridge.shape[1] > 1
    if by_target and not can_share_axes(ridge.shape, d + use_bias):
        _check_whiteners(d, k)
    hyperparameters: dict[str, Any] = {"ridge": ridge}
    for name, value in (("learning_rate", learning_rate), ("decay", decay)):
        hyperparameters[name] = (
            None if value is None else validate_hyperparameter(value, name, dtype)
        )
    if init is not None:
        bias = {"bias": np.zeros(k, dtype)} if use_bias else {}
        init = validate_params(init, {"kernel": np.zeros((d, k), dtype), **bias}, "init")
        if not is_tracing() and not all(np.isfinite(part).all() for part in init.values()):
            raise ValueError("init holds NaN or infinity, but parameters must be finite.")
    key_data: Any = np.zeros(2, np.uint32) if key is None else read_key_data(key)
    settings = Hyperparameters(**hyperparameters, init=init, key=key_data)

    # Where the steps are ours to choose, padding lets row counts share a program. Rows that fit one
    # batch stay in one, which reaches the minimum in a single step.
    is_default = all(option is None for option in (epochs, learning_rate, decay))
    is_default &= batch_size == BATCH_SIZE
    if is_default and not is_tracing():
        # Steps over padding are not free, so it goes to the next power of two only.
        data = pad_small_data(
            data, BATCH_SIZE if n <= BATCH_SIZE else max(ceil_power_of_two(n), RUN_LENGTH)
        )
        n = len(data.arrays.X) if data.arrays else n
    local_rows = get_local_batch_size(None, n, data.placement)
    size = min(get_local_batch_size(batch_size, n, data.placement), local_rows)
    size = choose_default_batch_size(size, local_rows) if is_default else size
    steps = ceil_divide(local_rows, size)
    max_epochs = min(
        max(0 if learning_rate is None else STEP_BUDGET // steps, EPOCH_CAP[0]), EPOCH_CAP[1]
    )
    plan = Plan(
        batch_size=size,
        steps=steps,
        epochs=max_epochs if epochs is None else validate_positive_int(epochs, "epochs"),
        stop_early=epochs is None,
        shuffle=validate_bool(shuffle, "shuffle") and steps > 1,
        progress=validate_bool(progress, "progress"),
        whitened=learning_rate is None,
        uses_svrg=learning_rate is None or decay is None,
    )
    if plan.epochs > MAX_EPOCHS:
        raise ValueError(
            f"epochs is {epochs:,}, but the history has room for {MAX_EPOCHS:,}. "
            "epochs=None runs until convergence."
        )
    count = (
        plan.epochs
        if is_tracing()
        else min(_estimate_epochs_per_call(plan, n, d, k, data.placement), plan.epochs)
    )
    # Few rows are whitened in full, and ridges by target share one Z. Both need float64.
    tries_float32 = (
        n * d >= MIN_FLOAT32_ENTRIES
        and n > 2 * MIN_SKETCH_ROWS
        and not by_target
        and dtype == FLOAT32
        and get_compute_dtype() == "float64"
        and not any(map(exceeds_float32, data.arrays[:2]))
    )
    run_epochs = partial(
        run_solver,
        Solver(_build_result, _run_epochs, can_omit_fallbacks=tries_float32),
        data,
        Static(plan._replace(epochs_per_call=count)),
        settings,
        hyperparameters=hyperparameters,
        fatal=sorted(set(Status) - {Status.OK, Status.DIVERGED, Status.NOT_CONVERGED}),
    )
    result = run_epochs(None)
    while result.paused is not None and to_host(result.paused.active):
        result = run_epochs(result.paused)
    status = Status.OK if is_tracing() else int(to_host(result.status))
    if status == Status.DIVERGED:
        raise ValueError(
            f"Gradient descent diverged: its learning rate is too large. learning_rate="
            f"{float(result.stable_rate):.2g} or less is stable here, and learning_rate=None picks "
            "one."
        )
    if status == Status.NOT_CONVERGED and (history := result.fit.history):
        warnings.warn(
            f"fit_sgd has not converged after {history.epochs} epochs. Raise epochs, or "
            "leave out any learning_rate that you gave. At the defaults, the cause is extreme rows "
            "or ridges, or nearly collinear columns, and the remedy is ridge, float64 or "
            "fit_closed_form.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return result.fit


def _check_whiteners(d: int, k: int) -> None:
    if (entries := k * d * min(d, MAX_DENSE_COLUMNS)) > MAX_WHITENER_ENTRIES:
        raise ValueError(
            f"With this ridge, each of the {k} targets needs a whitener of its own. They would "
            f"hold {entries:.1e} numbers, and the limit is {MAX_WHITENER_ENTRIES:.1e}. Fit fewer "
            "targets at a time, or use fit_closed_form."
        )


def _estimate_epochs_per_call(
    plan: Plan, n: int, d: int, k: int, placement: Placement | None
) -> int:
    """Estimate from rough costs in nanoseconds.

    Timing the calls instead would let hosts disagree.
    """
    launch = 2e2 if is_tuned_for_cpu() and placement is None else 2e4
    step = launch + min(d, MAX_DENSE_COLUMNS) * d * k / 10
    epoch = (5e5 if plan.progress else 2e3) + plan.steps * step + n * (d + 10) * ceil_divide(k, 8)
    return max(int(CALL_NANOSECONDS // epoch), 1)


class _Result(NamedTuple):
    fit: Fit
    status: Int[Array, ""]
    stable_rate: Float[Array, ""]  # For the error that follows divergence.
    paused: Run | None  # To resume from, if the epochs may take several calls.


def _build_descent(dataset: Dataset, run: Run, plan: Plan, settings: Hyperparameters) -> Descent:
    rate = run.stable_rate if settings.learning_rate is None else settings.learning_rate
    rate, decay = jnp.array([rate, 0 if settings.decay is None else settings.decay], float)
    objective = Objective.from_moments(dataset, run.moments, settings.ridge)
    return Descent(
        objective, run.whitener, rate, decay, get_device_seed(dataset, settings.key), plan
    )


def _run_epochs(
    dataset: Dataset, plan: Static, settings: Hyperparameters, paused: Run | None
) -> Run:
    dataset = dataset.replace(block_dtype=FLOAT32 if dataset.config.omits_fallbacks else float)
    if paused is None:
        status = flag_invalid_hyperparameters(*settings[:3])
        first = jnp.int32(0)
        run = start_run(dataset, settings.ridge, settings.init, status, plan.value)
    else:
        run = unpack_floats(paused)
        first = paused.epochs
    if dataset.config.omits_fallbacks:
        needs_float64 = ~(run.whitener.condition <= MAX_FLOAT32_CONDITION) & (
            run.moments.status == 0
        )
        status = first_failure(flag_status(needs_float64, NEEDS_FALLBACK), run.status)
        run = run._replace(status=status, active=run.active & ~needs_float64)
    return advance_run(_build_descent(dataset, run, plan.value, settings), run, first)


def _differentiate_run(
    dataset: Dataset, run: Run, plan: Plan, settings: Hyperparameters
) -> tuple[Array, ...]:
    """Return the kernel, level and losses in a differentiable form.

    A failed run computes on zeros.
    """
    moments = differentiate_moments(dataset, run.moments)
    if plan.stop_early:  # The minimum does not depend on the standardization, but the steps do.
        moments = lax.stop_gradient(moments).replace(weight=moments.weight)
    run, settings = select_tree(
        has_result(run.status), (run, settings), optax.tree.zeros_like((run, settings))
    )
    descent = _build_descent(dataset, run._replace(moments=moments), plan, settings)
    params, losses = (
        differentiate_minimum(descent, run.point.params)
        if plan.stop_early
        else replay_epochs(descent, settings.init)
    )
    return *_convert_params(descent.objective, params), losses


def _convert_params(objective: Objective, params: Params) -> Model:
    kernel, level = objective.to_model(params)
    d = objective.moments.feature_count
    return kernel / objective.factor[d:], level / objective.factor[d:] + objective.mean[d:]


def _build_result(
    dataset: Dataset, run: Run, static: Static, settings: Hyperparameters, _: Run | None
) -> _Result:
    plan = static.value
    dtype = dataset.config.result_dtype
    objective, whitener, rate, decay, *_unused = _build_descent(dataset, run, plan, settings)
    objective = lax.stop_gradient(objective)
    epoch = jnp.minimum(jnp.arange(plan.epochs, dtype=jnp.int32), run.epochs - 1).clip(0)
    values = *_convert_params(objective, run.point.params), run.losses[epoch]
    if dataset.config.is_differentiable:
        values = jax.tree.map(
            lambda value, formula: value + keep_derivative(formula),
            values,
            _differentiate_run(dataset, run, plan, settings),
        )
    kernel, level, losses = values
    rates = inverse_time_decay(rate, decay)(epoch.astype(float) * plan.steps).astype(dtype)
    history = History(
        jnp.where(run.epochs > 0, losses, jnp.nan).astype(dtype),
        rates,
        run.epochs,
        decay.astype(dtype),
    )
    fit = build_fit(run.moments, kernel, level, run.status, history=history)
    if not plan.whitened:
        rate = run_if(
            run.status == Status.DIVERGED, lambda: find_stable_rate(objective, whitener, plan), rate
        )
    return _Result(
        fit,
        fit.status,
        rate.astype(dtype),
        pack_floats(run) if plan.epochs_per_call < plan.epochs else None,
    )
