"""`fit_rolling`: running sums and elimination fit most windows, and `solve_ridge` fits the rest."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.arrays import validate_positive_int
from linreg_flax._src.inputs.data import read_training_data
from linreg_flax._src.inputs.penalties import read_penalty
from linreg_flax._src.linalg.elimination import solve_by_elimination
from linreg_flax._src.linalg.factorization import UNKNOWN_RANK
from linreg_flax._src.linalg.ridge import convert_to_penalty
from linreg_flax._src.linalg.root import get_max_inflation
from linreg_flax._src.online.refit import refit_windows
from linreg_flax._src.online.window_sums import Sums, map_windows
from linreg_flax._src.result import Fit, build_unscaled_fit
from linreg_flax._src.runtime.control import run_if
from linreg_flax._src.runtime.dataset import Config, Dataset
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.driver import Solver, Static, run_solver
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    adapt_range,
    adapt_tolerance,
    exceeds_float32,
    get_max,
    get_tiny,
    is_narrow,
)
from linreg_flax._src.runtime.status import (
    NEEDS_FALLBACK,
    Status,
    first_failure,
    flag_invalid_hyperparameters,
)

# Each window takes d³ steps, and one chunk's sums take d³ numbers. At the second limit,
# the result's kernels take 8 GB in float32.
MAX_ROLLING_COLUMNS = 256
MAX_COEFFICIENTS = 2**30
# Up to this inflation, elimination keeps eight digits for a float64 result.
MAX_ELIMINATION_INFLATION = 1e6
# Within this factor of 1, no product of a weight and two differences leaves float64's range.
SAFE_RANGE = 1e80


def fit_rolling(
    X: ArrayOrFrame,
    y: ArrayOrFrame,
    window: int | None,
    *,
    ridge: ArrayOrFrame = 0.0,
    weights: ArrayOrFrame | None = None,
    use_bias: bool = True,
    min_rows: int | None = None,
) -> Fit:
    """Fit every rolling or expanding window of rows.

    Fit i is `fit_closed_form` on rows `i - window + 1` to `i`.

    Args:
        X: Features of shape (n, d), in time order.
        y: Targets of shape (n,) or (n, k).
        window: The number of rows in a window, or `None` for all rows up to i.
        ridge: The L2 penalty, as in `fit_closed_form`.
        weights: Non-negative row weights of shape (n,). A row of weight 0 may hold anything.
        use_bias: Whether to fit an intercept.
        min_rows: A window with fewer rows of positive weight has the status `NO_DATA`. The default
            is `window`, or d + 1 for expanding windows.

    Returns:
        n stacked fits. A window that fails, as one with a NaN does, has its own `status` and raises
        nothing. With a ridge, a collinear window's `rank` may be -1, for undecided.

    Raises:
        ValueError: If a shape, a size, a concrete `ridge` or a concrete weight is invalid.

    Examples:
        >>> fits = fit_rolling([[0], [1], [2], [3]], [1, 3, 4, 8], 2)
        >>> fits.coef[:, 0].tolist(), fits.status.tolist()
        ([nan, 2.0, 1.0, 4.0], [2, 0, 0, 0])
    """
    data = read_training_data(X, y, weights, use_bias)
    n, d, k = data.shape
    window = None if window is None else validate_positive_int(window, "window")
    min_rows = (
        (window or d + 1) if min_rows is None else validate_positive_int(min_rows, "min_rows")
    )
    if window and min_rows > window:
        raise ValueError(f"min_rows is {min_rows}, but a window has only {window} rows.")
    if d > MAX_ROLLING_COLUMNS or n * d * k > MAX_COEFFICIENTS:
        raise ValueError(
            f"These fits would have {d} columns and {n * d * k:.1e} coefficients in all, and the "
            f"limits are {MAX_ROLLING_COLUMNS} and {MAX_COEFFICIENTS:.1e}. Fit fewer rows or "
            "targets at a time, or call fit_closed_form on the windows that you need."
        )
    ridge = read_penalty(ridge, "ridge", data)
    return run_solver(
        Solver(_fit_windows, can_omit_fallbacks=True),
        data,
        ridge,
        Static((min(window or n, n), min(min_rows, n + 1))),
        hyperparameters={"ridge": ridge},
        fatal=(Status.INVALID_SETTING, Status.NEGATIVE_WEIGHT),
    )


def _fit_windows(dataset: Dataset, _: None, ridge: Array, sizes: Static) -> Fit:
    """This has no separate state, since a factorization for every window would take n d²
    numbers."""
    window, min_rows = sizes.value
    dataset = dataset.gather_rows()
    config = dataset.config
    d = dataset.X.shape[1]
    is_float32 = not (exceeds_float32(dataset.X) or exceeds_float32(dataset.y))
    columns = dataset.join_columns(FLOAT32 if is_float32 else float)
    values = columns.high
    offset = jnp.zeros(columns.high.shape[1])
    # 64-bit integers fit float64 as differences.
    if any(bits is not None for bits in dataset.low_bits):
        offset = lax.stop_gradient(
            jnp.where(columns.low.any(0) & config.use_bias, dataset.find_anchor().high, 0)
        )
        values = columns - DoubleFloat(offset, 0.0)
    values, weights, status = _screen_rows(values, dataset, window, min_rows)

    def build_window_fit(
        origin: Array, mean: Array, kernel: Array, status: Array, rank: Array
    ) -> Fit:
        return build_unscaled_fit(
            config,
            DoubleFloat(offset, 0.0).add_offset(origin),
            mean,
            kernel,
            0.0,
            status,
            rank=rank,
        )

    status = first_failure(flag_invalid_hyperparameters(ridge), status)
    solve_lanes = partial(_solve_lanes, config, convert_to_penalty(ridge))
    fits = map_windows(
        solve_lanes, build_window_fit, values, d, weights, status, window, config.use_bias
    )
    return fits if config.omits_fallbacks else refit_windows(fits, dataset, ridge, window)


def _screen_rows(
    values: Float[Array, "n d+k"], dataset: Dataset, window: int, min_rows: int
) -> tuple[Array, Any, Int[Array, "n"]]:
    """Return the values and weights with zeros in rows that are unsafe to add, and each window's
    status."""
    n = len(values)
    weights = jnp.ones(n, FLOAT32) if dataset.weights is None else dataset.weights.astype(float)

    def count_in_windows(condition: Bool[Array, "n"]) -> Int[Array, "n"]:
        total = jnp.cumsum(condition & (weights != 0), dtype=jnp.int32)
        return total - jnp.pad(total, (window, 0))[:n]

    def find_windows(condition: Bool[Array, "n"]) -> Bool[Array, "n"]:
        return run_if(condition.any(), lambda: count_in_windows(condition) > 0, jnp.zeros(n, bool))

    size = jnp.abs(values)
    safe_range = adapt_range(SAFE_RANGE)
    is_finite = (size <= get_max(dataset.config.result_dtype)).all(1) & jnp.isfinite(weights)
    is_safe = is_finite & (weights >= 0)
    for part in (size, weights[:, None]):
        if not is_narrow(part.dtype):
            is_safe &= ((part == 0) | ((part > 1 / safe_range) & (part < safe_range))).all(1)
    counts = (
        jnp.arange(1, n + 1) if dataset.weights is None else count_in_windows(jnp.ones(n, bool))
    )
    failures = {
        Status.NEGATIVE_WEIGHT: find_windows(weights < 0),
        Status.NO_DATA: counts < min_rows,
        Status.NON_FINITE: find_windows(~is_finite),
        NEEDS_FALLBACK: find_windows(~is_safe),
    }
    status = first_failure(
        *(jnp.where(mask, jnp.int32(code), 0) for code, mask in failures.items())
    )
    return (
        jnp.where(is_safe[:, None], values, 0),
        None if dataset.weights is None else jnp.where(is_safe, weights, 0),
        status,
    )


def _solve_lanes(config: Config, penalty: Array, sums: Sums, status: Array) -> tuple[Array, ...]:
    """Return the arguments of `build_window_fit`.

    A lane that would lose too many digits gets `NEEDS_FALLBACK`.
    """
    mean, variance, covariance, cancellation = sums.compute_statistics(config.use_bias)
    d = len(covariance)
    inflations = adapt_tolerance(MAX_ELIMINATION_INFLATION), get_max_inflation(config.result_dtype)
    limit = max(inflations) / cancellation
    if penalty.shape[1] == 1:
        kernel, is_solved = solve_by_elimination(covariance, penalty[:, 0], limit)
    else:

        @jax.checkpoint
        def solve_target(target: tuple[Array, Array]) -> tuple[Array, Array]:
            system = jnp.concatenate([covariance[:, :d], target[0][:, None]], axis=1)
            return solve_by_elimination(system, target[1], limit)

        kernel, is_solved = lax.map(solve_target, (covariance[:, d:].swapaxes(0, 1), penalty.T))
        kernel = kernel[:, :, 0].swapaxes(0, 1)
        is_solved = is_solved.all(0)
    gram = lax.stop_gradient(covariance[:, :d])
    is_regular = run_if(
        (penalty > 0).any(), lambda: solve_by_elimination(gram, jnp.zeros(1), limit)[1], is_solved
    )
    rank = jnp.where(is_regular, (variance[:d] > 0).sum(0, dtype=jnp.int32), UNKNOWN_RANK)
    is_solved &= ~((kernel != 0) & (jnp.abs(kernel) < get_tiny(config.result_dtype))).any((0, 1))
    status = first_failure(status, jnp.where(is_solved, 0, jnp.int32(NEEDS_FALLBACK)))
    return sums.origin, mean, kernel, status, jnp.where(status == 0, rank, 0)
