"""Each row's leverage, and its prediction by the fit to the other rows.

With h the leverage of a row and r its residual, the fit without that row misses it by
`r / (1 - h)`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.arrays import HostOrDevice, is_traced
from linreg_flax._src.inputs.data import read_columns, read_training_data, require_same_order
from linreg_flax._src.inputs.penalties import read_penalty
from linreg_flax._src.inputs.transfers import to_host
from linreg_flax._src.linalg.factorization import factorize_moments
from linreg_flax._src.linalg.implicit import solve_dual_implicit
from linreg_flax._src.linalg.leverage import MAX_LEVERAGE_INFLATION, MIN_COMPLEMENT
from linreg_flax._src.linalg.ridge import convert_to_penalty
from linreg_flax._src.linalg.root import summarize_rows
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.driver import Solver, run_solver
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    adapt_tolerance,
    has_spare_digits,
    keep_derivative,
)
from linreg_flax._src.runtime.status import (
    Status,
    fill_failed,
    first_failure,
    flag_invalid_hyperparameters,
    flag_status,
)
from linreg_flax._src.solvers.leave_one_out import (
    compute_wide_errors,
    project_ridge_fit,
    resolve_high_errors,
)

# In float32, a wide row with a smaller share moves the fit by less than the rounding of its error.
MIN_WIDE_SHARE = 1e-9


def compute_leverage(
    X: ArrayOrFrame,
    *,
    ridge: ArrayOrFrame = 0.0,
    weights: ArrayOrFrame | None = None,
    use_bias: bool = True,
) -> Float[Array, "n"]:
    """Compute the derivative of each row's prediction in its own target.

    That is the diagonal of the hat matrix `A @ inverse(A.T @ W @ A + alpha * I) @ A.T @ W`, for the
    design matrix A, the diagonal weights W and `alpha = ridge * sum(w) / 2`. The bias is not
    penalized.

    Args:
        X: Features of shape (n, d).
        ridge: The L2 penalty, as in `fit_closed_form`: one number, or one for each feature.
        weights: Non-negative row weights of shape (n,). A row of weight 0 has leverage 0.
        use_bias: Whether the fit has an intercept.

    Returns:
        Leverages from 0 to 1, of shape (n,).

    Raises:
        ValueError: If a shape or a concrete value is invalid. Under a transformation, an invalid
            value gives NaN instead.

    Examples:
        >>> compute_leverage([[0], [1], [2], [3]]).tolist()  # doctest: +NUMBER
        [0.70, 0.30, 0.30, 0.70]
    """
    require_same_order(X=X, weights=weights)
    X = read_columns(X, "X")
    data = read_training_data(X, np.zeros(len(X.values), FLOAT32), weights, use_bias)
    ridge = read_penalty(ridge, "ridge", data)
    solver = Solver(_build_leverage, can_omit_fallbacks=True)
    return run_solver(solver, data, ridge, hyperparameters={"ridge": ridge}).values


def predict_leave_one_out(
    X: ArrayOrFrame,
    y: ArrayOrFrame,
    *,
    ridge: ArrayOrFrame = 0.0,
    weights: ArrayOrFrame | None = None,
    use_bias: bool = True,
) -> HostOrDevice:
    """Predict each row by the closed-form fit to all other rows, with no refitting.

    Each such fit keeps `alpha = ridge * sum(w) / 2` at its full-data value, as in `fit_ridge_cv`.

    Args:
        X: Features of shape (n, d).
        y: Targets of shape (n,) or (n, k).
        ridge: The L2 penalty, as in `fit_closed_form`. One by target takes a fit for each target.
        weights: Non-negative row weights of shape (n,). A row of weight 0 gets the full fit's
            prediction.
        use_bias: Whether to fit an intercept.

    Returns:
        Predictions in the shape of y. As from `Fit.predict`, host float64 y gets NumPy float64.

    Raises:
        ValueError: If a shape or a concrete value is invalid, or a row is too extreme to resolve.
            Under a transformation, the last two give NaN instead.

    Examples:
        >>> predict_leave_one_out([[0], [1], [2]], [1, 3, 8]).round(4).tolist()
        [-2.0, 4.5, 5.0]
    """
    data = read_training_data(X, y, weights, use_bias)
    ridge = read_penalty(ridge, "ridge", data)
    solver = Solver(_build_predictions, can_omit_fallbacks=True)
    values = run_solver(solver, data, ridge, hyperparameters={"ridge": ridge}).values
    is_host = data.labels.fine_target and values.high.dtype == FLOAT32 and not is_traced(values)
    return to_host(values).to_value() if is_host else values.high


class _RowResult(NamedTuple):
    values: Any
    status: Int[Array, ""]


def _analyze_rows(dataset: Dataset, ridge: Array) -> tuple[Array, DoubleFloat, Array, Array]:
    """Return the leverages, the predictions, the status of the fit and that of leaving rows out."""
    constants = dataset.detach_derivatives()
    penalty = convert_to_penalty(ridge)
    moments = summarize_rows(constants).with_failure(flag_invalid_hyperparameters(ridge))
    factorization = factorize_moments(
        moments, lax.stop_gradient(penalty), constants, adapt_tolerance(MAX_LEVERAGE_INFLATION)
    )
    # The cotangents of X cancel, so they must be summed before they are rounded.
    dataset = dataset.scale_like(moments).replace(X=dataset.X.astype(float))
    d = moments.feature_count
    X, y, weights, *_ = block = dataset.read_block()
    if moments.shares is None:
        projection = project_ridge_fit(dataset, moments, factorization, penalty)
        terms, residual, shares, complement = projection.project_block(block)
        high, divide = resolve_high_errors(dataset, moments, factorization, projection)
        high_errors = divide(
            high.residual[:, None], high.complement[:, None], jnp.zeros((1, 1, 1))
        )[:, 0]
        errors = residual / jnp.where(complement < adapt_tolerance(MIN_COMPLEMENT), 1, complement)
        indices = jnp.where(high.indices < 0, len(X), high.indices)
        errors = errors.at[indices].set(high_errors, mode="drop")
        leverage = (
            (shares * terms**2).sum(1).at[indices].set(1 - high.complement[:, 0], mode="drop")
        )
    else:
        errors = compute_wide_errors(dataset, moments, penalty, factorization)
        kernel, level, *_ = solve_dual_implicit(
            dataset, moments, factorization, penalty, lambda y: jnp.eye(len(y))
        )
        leverage = (X * kernel.T).sum(1) + level
    predictions = y - errors
    if dataset.weights is not None:  # Rows of weight 0 were read as zeros.
        all_rows = constants.scale_like(moments).replace(weights=None).read_block().X
        fitted = all_rows @ factorization.kernel + keep_derivative(predictions)
        min_share = 0 if has_spare_digits() or moments.shares is None else MIN_WIDE_SHARE
        predictions = jnp.where(weights > min_share, predictions, fitted)
    unresolved = first_failure(
        flag_status(moments.count < 2, Status.NO_DATA),
        flag_status((weights > 0) & jnp.isnan(errors), Status.OUT_OF_RANGE),
    )
    pairs = moments.origin[d:].add_offset(predictions * moments.unit[d:])
    return leverage, pairs, factorization.status, unresolved


def _build_leverage(dataset: Dataset, _: None, ridge: Array) -> _RowResult:
    leverage, _predictions, status, _unresolved = _analyze_rows(dataset.gather_rows(), ridge)
    return _RowResult(fill_failed(status, leverage).astype(dataset.config.result_dtype), status)


def _build_predictions(dataset: Dataset, _: None, ridge: Array) -> _RowResult:
    config = dataset.config
    dataset = dataset.gather_rows()

    def predict_target(target: tuple[Array, Array | None, Array]) -> tuple[Any, ...]:
        y, low_bits, own_ridge = jax.tree.map(lambda column: column[:, None], target)
        single = dataset.replace(
            y=y,
            low_bits=(dataset.low_bits[0], low_bits),
            config=dataset.config._replace(target_count=1),
        )
        return _analyze_rows(single, own_ridge)[1:]

    if ridge.shape[1:] > (1,):
        targets = jax.tree.map(jnp.transpose, (dataset.y, dataset.low_bits[1], ridge))
        predictions, *statuses = lax.map(jax.checkpoint(predict_target), targets)
        predictions = jax.tree.map(lambda part: part[..., 0].T, predictions)
    else:
        predictions, *statuses = _analyze_rows(dataset, ridge)[1:]
    status = first_failure(*map(jnp.max, statuses))
    predictions = fill_failed(status, predictions[:, 0] if config.vector_target else predictions)
    return _RowResult(predictions.round_parts(config.result_dtype)[0], status)
