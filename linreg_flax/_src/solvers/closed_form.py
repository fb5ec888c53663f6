"""`fit_closed_form`: one pass for the moments, then the normal equations.

Large float32 data first tries a float32 pass, over all rows or a sample, and refines the result.
That is skipped if float32 is the compute dtype.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array, Bool

from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.data import read_training_data, replace_empty_rows
from linreg_flax._src.inputs.penalties import read_ridge_or_alpha
from linreg_flax._src.linalg.factorization import (
    COVARIANCE_ERROR_EPS,
    UNKNOWN_RANK,
    complete_rank,
    factorize_by_cholesky,
)
from linreg_flax._src.linalg.moments import check_weights, compute_float32_moments, count_weights
from linreg_flax._src.linalg.refinement import (
    MAX_REFINABLE_INFLATION,
    refine_dual_solution,
    refine_solution,
)
from linreg_flax._src.linalg.ridge import (
    Solution,
    accept_empty,
    build_ridge_model,
    convert_to_penalty,
    convert_to_ridge,
    solve_ridge,
)
from linreg_flax._src.linalg.root import summarize_rows
from linreg_flax._src.result import Fit, build_fit
from linreg_flax._src.runtime.control import apply_fallback
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.driver import Solver, pad_small_data, run_solver
from linreg_flax._src.runtime.numerics import FLOAT32, is_narrow
from linreg_flax._src.runtime.status import (
    NEEDS_FALLBACK,
    flag_invalid_hyperparameters,
    flag_status,
)
from linreg_flax._src.runtime.tuning import MIN_FLOAT32_ENTRIES

# A sample holds one row in this many.
SAMPLE_SPACING = 10
# A step of refinement takes as long as the covariance of this many columns, for up to two targets.
COLUMNS_PER_STEP = 40
# A step of this many standard deviations of y bounds the error at `√SAMPLE_SPACING` times that,
# whatever the other rows hold.
SAMPLE_TOLERANCE = 2e-6
# Up to this inflation, the solution from a float32 pass is within 100 eps without refinement.
MAX_UNREFINED_INFLATION = 2.0
# Float32 products of dependent rows have an inflation of `1 / (32 eps)` or more, which is 2.6e5.
MAX_WIDE_INFLATION = 1e5


def fit_closed_form(
    X: ArrayOrFrame,
    y: ArrayOrFrame,
    *,
    ridge: ArrayOrFrame | None = None,
    alpha: ArrayOrFrame | None = None,
    weights: ArrayOrFrame | None = None,
    use_bias: bool = True,
) -> Fit:
    """Fit least squares or ridge regression by solving the normal equations.

    For each target, this minimises

        sum(w * (X @ kernel + bias - y)**2) / sum(w) + ridge / 2 * ||kernel||²

    If several kernels do, it returns the one of least norm, as the pseudo-inverse would.

    Args:
        X: Features of shape (n, d). They may be sharded by rows.
        y: Targets of shape (n,) or (n, k). Each target is fitted as if alone.
        ridge: The L2 penalty, 0 by default, on the scale of Optax's weight decay. An array that
            broadcasts against `fit.coef` gives one to each feature or target. The bias is never
            penalised.
        alpha: The penalty on the scale of the sum of squares, as in scikit-learn, instead of
            `ridge`. It is `ridge * sum(w) / 2`. If it is positive, no rows give a fit of zeros.
        weights: Non-negative row weights of shape (n,). A row of weight 0 may hold anything.
        use_bias: Whether to fit an intercept.

    Returns:
        A `Fit`, with the `rank` of the centred X.

    Raises:
        TypeError: If the data is not real numbers, or `use_bias` is not a bool.
        ValueError: If a shape or a concrete value is invalid. Under a transformation, an invalid
            value sets `status` instead.

    Examples:
        >>> fit_closed_form([[-1], [1]], [98, 102], ridge=2.0).equation()
        'y = 100 + 1.00*x1'
    """
    if alpha is not None:
        X, y, weights = replace_empty_rows(X, y, weights)
    data = read_training_data(X, y, weights, use_bias)
    penalty = read_ridge_or_alpha(ridge, alpha, data)
    solver = Solver(_build_closed_form_fit, _solve_closed_form, can_omit_fallbacks=True)
    return run_solver(solver, pad_small_data(data), penalty, hyperparameters=penalty)


def _solve_closed_form(dataset: Dataset, penalty: dict[str, Array]) -> Solution:
    ridge = convert_to_ridge(penalty, dataset.get_total_weight)

    def solve_in_compute_dtype() -> Solution:
        return solve_ridge(summarize_rows(dataset), ridge, dataset)

    config = dataset.config
    if (
        dataset.X.size < MIN_FLOAT32_ENTRIES
        or not is_narrow(config.result_dtype)
        or config.keeps_state
        or config.is_retry
        or ridge.shape[1:] > (1,)
        or (dataset.is_wide and (ridge.size > 1 or not dataset.has_column_blocks))
    ):
        return solve_in_compute_dtype()
    solve_in_float32 = _solve_wide_in_float32 if dataset.is_wide else _solve_tall_in_float32
    solution, is_accurate = solve_in_float32(dataset, ridge)
    if config.omits_fallbacks:
        status = flag_status(~is_accurate | (solution.rank == UNKNOWN_RANK), NEEDS_FALLBACK)
        return solution._replace(moments=solution.moments.with_failure(status))
    return apply_fallback(~is_accurate, solve_in_compute_dtype, solution)


def _build_closed_form_fit(dataset: Dataset, solution: Solution, penalty: dict[str, Array]) -> Fit:
    ridge = convert_to_ridge(penalty, dataset.get_total_weight)
    kernel, level, status = build_ridge_model(dataset.scale_like(solution.moments), solution, ridge)
    moments, status = accept_empty(penalty, solution.moments, status)
    return build_fit(moments, kernel, level, status, rank=solution.rank)


def is_worth_sampling(row_count: int, d: int, k: int) -> bool:
    """Return whether a sample and its refinement should take under 80% of the time of a full
    pass."""
    if k > 2 or row_count < 8 * SAMPLE_SPACING * d:
        return False
    step_count = 2 * math.log(SAMPLE_TOLERANCE) / math.log(SAMPLE_SPACING * d / row_count)
    return d / SAMPLE_SPACING + step_count * COLUMNS_PER_STEP < 0.8 * d


def _solve_tall_in_float32(dataset: Dataset, ridge: Array) -> tuple[Solution, Bool[Array, ""]]:
    """Return a solution from float32 passes, and whether it is accurate.

    It is not for bad input, or if a sample misses a rare dummy, an extreme row or an extreme
    weight.
    """
    row_count, d = dataset.X.shape
    is_sampled = is_worth_sampling(row_count, d, dataset.y.shape[1])
    moments, is_accurate = compute_float32_moments(
        dataset.sample_rows(row_count // SAMPLE_SPACING) if is_sampled else dataset
    )
    factorization = factorize_by_cholesky(
        moments, convert_to_penalty(ridge), MAX_REFINABLE_INFLATION, None
    )
    is_accurate &= (factorization.inflation <= MAX_REFINABLE_INFLATION) & (
        flag_invalid_hyperparameters(ridge) == 0
    )
    if is_sampled:
        totals = dataset.reduce_devices(count_weights(dataset.get_weights()[:, None]))
        is_accurate &= (moments.variance > 0).all() & (check_weights(totals) == 0)
        # The true covariance is at least the sample's times its share of the weight.
        tolerance = SAMPLE_TOLERANCE * jnp.sqrt(SAMPLE_SPACING * moments.weight / totals[0])
    else:
        tolerance = jnp.where(
            factorization.inflation > MAX_UNREFINED_INFLATION,
            1 / COVARIANCE_ERROR_EPS / factorization.inflation,
            jnp.inf,
        )
    (kernel, level), has_converged = refine_solution(
        dataset.replace(block_dtype=FLOAT32),
        moments,
        factorization,
        jnp.where(is_accurate, tolerance, jnp.inf),
        is_sampled * d / moments.count,
    )
    rank = complete_rank(jnp.where(is_accurate, factorization.rank, 0), moments, dataset)
    return Solution(moments, factorization._replace(kernel=kernel), level, rank), is_accurate & (
        has_converged | (not is_sampled)
    )


def _solve_wide_in_float32(dataset: Dataset, ridge: Array) -> tuple[Solution, Bool[Array, ""]]:
    """Return a solution from float32 products of the rows, and whether it is accurate."""
    dataset = dataset.gather_rows()
    moments = summarize_rows(dataset).with_failure(flag_invalid_hyperparameters(ridge))
    factorization = factorize_by_cholesky(
        moments,
        convert_to_penalty(ridge),
        MAX_WIDE_INFLATION,
        dataset.replace(block_dtype=FLOAT32),
    )
    # Dependent rows lower the rank, and so does a row whose squares underflow.
    rank = factorization.rank
    is_usable = (rank == moments.count - moments.config.use_bias) & (moments.status == 0)
    kernel, has_converged = refine_dual_solution(dataset, moments, factorization, is_usable)
    level = jnp.zeros(kernel.shape[1])
    return Solution(moments, factorization._replace(kernel=kernel), level, rank), has_converged
