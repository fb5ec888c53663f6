"""`summarize`: how certain a least-squares fit is."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from linreg_flax._src.inference.magnitude import compute_y_magnitude, get_typical_size
from linreg_flax._src.inference.sandwich import compute_robust_statistics
from linreg_flax._src.inference.statistics import Statistics, compute_statistics
from linreg_flax._src.inference.summary import Summary
from linreg_flax._src.inference.uncertainty import Uncertainty
from linreg_flax._src.inputs.aliases import ArrayOrFrame, RowLabels
from linreg_flax._src.inputs.arrays import is_traced
from linreg_flax._src.inputs.data import Data, read_training_data
from linreg_flax._src.inputs.ids import MAX_ID_COUNT, is_concrete, with_ids
from linreg_flax._src.linalg.leverage import MAX_LEVERAGE_INFLATION
from linreg_flax._src.linalg.moments import compute_moments
from linreg_flax._src.linalg.ridge import Solution, build_ridge_model, solve_ridge
from linreg_flax._src.linalg.root import MAX_INFLATION, ROUNDING_EPS
from linreg_flax._src.result import build_fit, predict_at_zero
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.driver import Solver, Static, pad_small_data, run_solver
from linreg_flax._src.runtime.numerics import (
    adapt_tolerance,
    divide_or_zero,
    exceeds_float32,
    get_data_eps,
    get_eps,
    has_spare_digits,
    replace_zeros,
    sqrt_or_zero,
)
from linreg_flax._src.runtime.status import Status, fill_failed, first_failure, flag_status
from linreg_flax._src.runtime.tuning import ceil_power_of_two

COVARIANCES = ("classical", "HC1", "HC3", "cluster", "HAC")
# A residual within the rounding of y is no noise. But a y so far from 0 that its rounding passes
# this many eps of its deviation is coarse data, and its errors are real.
MAX_Y_ROUNDING_EPS = 256.0
# However inaccurate the solve may be, a residual of this many deviations of y is real.
MAX_EXACT_RESIDUAL = 1e-5
# A residual of this many times its rounding gives standard errors to 1%.
MIN_RESIDUAL_RATIO = 12.0
# In an exact fit, a term is 0 unless it is this many times what that rounding could make it.
MIN_NONZERO_RATIO = 1e3


def summarize(
    X: ArrayOrFrame,
    y: ArrayOrFrame,
    *,
    weights: ArrayOrFrame | None = None,
    use_bias: bool = True,
    cov: str = "classical",
    groups: RowLabels | None = None,
    num_groups: int | None = None,
    lags: ArrayLike | None = None,
) -> Summary:
    """Fit least squares, with standard errors, tests and intervals.

    With A the design matrix and `B = inverse(A.T @ diag(w) @ A)`, the classical covariance is
    `residual_std**2 * B`. A robust one is `B @ M @ B`, where M sums the outer products of the
    scores `w * residual * A` over pairs of rows that may be correlated.

    Args:
        X: Features of shape (n, d), with n at least d.
        y: Targets of shape (n,) or (n, k).
        weights: Precisions of shape (n,). A row's noise has variance `residual_std**2 / weight`.
            A row of weight 0 is not an observation.
        use_bias: Whether to fit an intercept.
        cov: "classical" assumes that variance. "HC1" and "HC3" estimate each row's variance from
            its own residual, and HC3 is the safer in small samples. "cluster" also allows any
            correlation within a group, and "HAC" between nearby rows.
        groups: For "cluster", a label of any type for each row.
        num_groups: The number of clusters, if `groups` is a traced array of ids from 0.
        lags: For "HAC". Rows j apart count with Bartlett's weight, `1 - j / (lags + 1)`.

    Returns:
        A `Summary`, which prints as a table.

    Raises:
        ValueError: If an option does not belong to `cov`, or a shape or a concrete value is
            invalid. Under a transformation, an invalid value sets `status` instead.

    Examples:
        >>> X, y = [[0], [1], [2], [3]], [1, 3, 4, 8]
        >>> summarize(X, y).stderr.tolist()  # doctest: +NUMBER
        [0.7937, 0.4243]
        >>> summarize(X, y, cov="cluster", groups=[0, 1, 1, 2]).stderr.tolist()  # doctest: +NUMBER
        [0.3929, 0.3871]
    """
    if not isinstance(cov, str) or cov not in COVARIANCES:
        raise ValueError(f"cov must be one of {COVARIANCES}, but it is {cov!r}.")
    options = ("groups", groups, "cluster"), ("num_groups", num_groups, "cluster")
    for name, value, owner in (*options, ("lags", lags, "HAC")):
        if value is not None and cov != owner:
            raise ValueError(f"{name} is for cov={owner!r}, but cov is {cov!r}.")
        if value is None and cov == owner and name != "num_groups":
            raise ValueError(f"cov={cov!r} needs {name}.")
    data = read_training_data(X, y, weights, use_bias)
    n, d, _ = data.shape
    if d > n:
        raise ValueError(
            f"X has {n} rows and {d} columns, but standard errors need more rows than columns. "
            "Drop columns, or judge a penalised fit with fit_ridge_cv."
        )
    number = _read_lags(lags) if cov == "HAC" else None
    if cov == "cluster":
        data = with_ids(data, groups, "groups", num_groups, True, X=X, y=y, weights=weights)
        _require_two_clusters(data)
        number = np.int32(min(data.config.group_count, MAX_ID_COUNT))
        # Rounding the count up lets many counts share a program.
        data = data._replace(
            config=data.config._replace(group_count=ceil_power_of_two(max(int(number), 16)))
        )
    return run_solver(
        Solver(_build_row_summary, _solve_least_squares, can_omit_fallbacks=True),
        pad_small_data(data),
        number,
        Static(cov),
    )


def _require_two_clusters(data: Data) -> None:
    parts = data.arrays.ids, data.arrays.weights
    if not all(map(is_concrete, parts)):
        return
    ids, weights = jax.device_get(parts)
    ids = ids if weights is None else ids[weights != 0]
    if ids.size and ids.min() == ids.max():
        raise ValueError(
            "groups puts all observations in one cluster, but cluster errors need two or more."
        )


def _read_lags(lags: Any) -> Any:
    is_integer = np.issubdtype(getattr(lags, "dtype", type(lags)), np.integer)
    if np.ndim(lags) or not is_integer:
        raise TypeError(f"lags must be one integer, but it is {lags!r}.")
    if is_traced(lags):
        return lags
    if not 0 <= (lags := int(jax.device_get(lags))) <= MAX_ID_COUNT:
        raise ValueError(f"lags must be from 0 to {MAX_ID_COUNT}, but it is {lags}.")
    return np.int32(lags)


def _solve_least_squares(dataset: Dataset, _: Any, cov: Static) -> Solution:
    # A float64 y can have a residual far below float32's rounding, and so can a row of high
    # leverage.
    max_inflation = (
        MAX_INFLATION
        if exceeds_float32(dataset.y)
        else None
        if cov.value == "classical"
        else adapt_tolerance(MAX_LEVERAGE_INFLATION)
    )
    return solve_ridge(
        compute_moments(dataset).standardize_units(), jnp.zeros(()), dataset, max_inflation
    )


def _build_row_summary(dataset: Dataset, solution: Solution, number: Any, cov: Static) -> Summary:
    dataset = dataset.scale_like(solution.moments)
    kernel, level, status = build_ridge_model(dataset, solution, jnp.zeros(()))
    statistics = compute_statistics(
        dataset, solution, (kernel, level), ROUNDING_EPS * dataset.config.get_column_eps().max()
    )
    if cov.value != "classical":
        statistics, robust_status = compute_robust_statistics(
            dataset, solution.factorization, statistics, cov.value, number
        )
        status = first_failure(status, robust_status)
    weight = statistics.projection.weight * solution.moments.weight * dataset.weight_unit
    return build_summary(
        solution,
        statistics,
        status,
        weight,
        compute_y_magnitude(dataset),
        get_data_eps(dataset.y),
        cov.value,
    )


def build_summary(
    solution: Solution,
    statistics: Statistics,
    status: Array,
    weight: Array,
    y_magnitude: Array,
    y_eps: float,
    cov: str = "classical",
) -> Summary:
    """Convert `statistics` to the caller's units and dtype, given the total weight and y's rounding
    error."""
    moments, factorization, _, rank = solution
    d = moments.feature_count
    dtype = moments.config.result_dtype
    unit = moments.unit
    basis, params, *_ = statistics.projection
    if not has_spare_digits():  # Terms that cancel leave their rounding in the residual.
        terms = moments.variance[:d] @ params[1:] ** 2
        floor = (MIN_RESIDUAL_RATIO * get_eps(float)) ** 2 * terms
        is_visible = floor > MAX_EXACT_RESIDUAL**2 * moments.variance[d:]
        is_unresolved = is_visible & (floor > statistics.unexplained) & (statistics.df_resid > 0)
        status = first_failure(status, flag_status(is_unresolved, Status.OUT_OF_RANGE))
    fit = build_fit(moments, params[1:], params[0], status, rank=rank)
    df_resid = statistics.df_resid
    df_model = moments.count - df_resid - statistics.constant.any()
    freedom = jnp.maximum(df_resid, 1)
    # The residual that the rounding of y and of the solve may leave in an exact fit.
    deviation = jnp.sqrt(moments.variance)
    rounding = (
        y_eps
        * jnp.minimum(
            4 * get_typical_size(y_magnitude) / unit[d:], MAX_Y_ROUNDING_EPS * deviation[d:]
        )
        + jnp.minimum(factorization.error, MAX_EXACT_RESIDUAL) * deviation[d:]
    )
    is_exact = statistics.unexplained <= rounding**2
    unexplained = jnp.where(is_exact, 0, statistics.unexplained)
    r2 = 1 - divide_or_zero(unexplained, unexplained + statistics.explained)
    fvalue = jnp.where(
        is_exact,
        jnp.where(statistics.explained > rounding**2, jnp.inf, jnp.nan),
        divide_or_zero(statistics.wald, df_model),
    )
    # The clusters' scores sum to 0, and so span one direction fewer than their number.
    has_f = (df_model > 0) & (statistics.df_inference >= df_model if cov == "cluster" else True)

    centre = (
        moments.origin[:d] - fit.origin.promote_parts() + statistics.projection.mean * unit[:d]
        if fit.origin is not None
        else jnp.zeros(d)
    )
    null = (factorization.null_projector / unit[:d, None]).T
    null /= replace_zeros(jnp.abs(null).max(1, keepdims=True))
    parts: Any = (
        centre,
        moments.deviation[:d],
        null,
        basis[1:, 1:],
        jnp.where(is_exact, 0, statistics.spread.T).T,
        statistics.min_spread,
        statistics.spread_change,
    )
    centre, x_deviation, *others = fill_failed(fit.status, parts, 0)
    uncertainty = Uncertainty(centre, x_deviation, unit, *others)
    levels, directions = uncertainty.get_terms(fit)
    estimate = fill_failed(
        fit.status, jnp.vstack([predict_at_zero(fit), fit.get_parameters()[1]]), 0
    )[-len(levels) :]
    stderr = uncertainty.compute_covariance(levels, directions)
    identified = uncertainty.is_identified(
        directions, jnp.abs(directions) + levels * x_deviation, dtype
    ) & (fit.status == 0)
    floor = uncertainty.replace(
        spread=rounding / jnp.sqrt(freedom), min_spread=None, spread_change=None
    ).compute_covariance(levels, directions)
    exact_t = jnp.where(
        is_exact & (jnp.abs(estimate) > MIN_NONZERO_RATIO * floor),
        jnp.where(estimate > 0, jnp.inf, -jnp.inf),
        jnp.nan,
    )

    def convert_result(values: Array, exists: Any = df_resid > 0) -> Array:
        return fit.squeeze_targets(
            fill_failed(fit.status, jnp.where(exists, values, jnp.nan)).astype(dtype)
        )

    has_error = identified[:, None] & (df_resid > 0)
    count, df_model_rounded, df_resid_rounded, df_inference = optax.tree.cast(
        (moments.count, df_model, df_resid, statistics.df_inference), dtype
    )
    return Summary(
        fit,
        convert_result(estimate, True),
        convert_result(stderr, has_error),
        convert_result(jnp.where(stderr > 0, divide_or_zero(estimate, stderr), exact_t), has_error),
        identified,
        convert_result(sqrt_or_zero(unexplained * weight / freedom) * unit[d:]),
        convert_result(r2, True),
        convert_result(1 - (1 - r2) * (df_resid + df_model) / freedom),
        convert_result(fvalue, has_f & (df_resid > 0)),
        count,
        df_model_rounded,
        df_resid_rounded,
        df_inference,
        jax.tree.map(partial(DoubleFloat.from_value, dtype=dtype), uncertainty),
        cov,
    )
