"""A scikit-learn estimator. It needs the `sklearn` extra."""

import contextlib
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

import linreg_flax as lf
from linreg_flax._src.inputs.arrays import Table, read_array, validate_bool
from linreg_flax._src.inputs.frames import densify_columns, find_float32_columns
from linreg_flax._src.inputs.transfers import cast_losslessly

_FLOATS = [np.float64, np.float32]
# For `partial_fit` to continue from it, `fit` also summarises its rows. That takes a second pass,
# and makes the estimator larger by up to 2 MB at this many columns.
MAX_SUMMARIZED_COLUMNS = 256


class _NotConverged(lf.ConvergenceWarning, ConvergenceWarning):
    """A filter on either library's warning catches this one."""


def _call_with_sklearn_warnings(
    solve: Callable[..., lf.Fit], *arguments: Any, **options: Any
) -> lf.Fit:
    """Call `solve`, and pass its warnings on in a form that scikit-learn's filters know."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", lf.ConvergenceWarning)
        fit = solve(*arguments, **options)
    for warning in caught:
        is_ours = warning.category is lf.ConvergenceWarning
        warnings.warn(str(warning.message), _NotConverged if is_ours else warning.category, 3)
    return fit


def _copy_to_host(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)


class LinearRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Minimises `sum(w * (X @ coef + intercept - y)**2) + alpha * ||coef||²`, as `Ridge` does.

    It computes in float32 for float32 X and otherwise in float64, whatever JAX's own setting.

    Args:
        alpha: the penalty on the scale of `Ridge`'s, as one number for all targets. The default
            is ordinary least squares.
        solver: "closed_form" or "sgd".
        fit_intercept: whether to fit one.
        positive: whether to allow no negative coefficient. It needs the closed form.
        epochs, batch_size, learning_rate, decay: passed to `fit_sgd`.
        random_state: seeds its shuffles.

    Attributes:
        coef_, intercept_: in scikit-learn's shapes, so (k, d) and (k,) for several targets.
        fit_: the `Fit`, holding NumPy arrays.
        stats_: the `SufficientStats` that `partial_fit` continues from, if there are any.

    >>> LinearRegressor().fit([[0], [1], [2], [3]], [1, 3, 4, 8]).coef_
    array([2.2])
    """

    coef_: np.ndarray
    intercept_: Any
    fit_: lf.Fit
    stats_: lf.SufficientStats

    def __init__(
        self,
        alpha: float = 0.0,
        *,
        solver: str = "closed_form",
        fit_intercept: bool = True,
        positive: bool = False,
        epochs: int | None = None,
        batch_size: int | None = 32,
        learning_rate: float | None = None,
        decay: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.solver = solver
        self.fit_intercept = fit_intercept
        self.positive = positive
        self.epochs = epochs
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.decay = decay
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> LinearRegressor:
        """Fit to X of shape (n, d) and y of shape (n,) or (n, k). Earlier rows are forgotten."""
        for name in ("fit_", "coef_", "intercept_", "stats_"):  # Even if this fit fails.
            self.__dict__.pop(name, None)
        X, y, weights = self._read_rows(X, y, sample_weight, reset=True)
        n, d = X.shape
        is_float64 = X.values.dtype == np.float64
        X = X._replace(
            values=cast_losslessly(X.values)
        )  # Any copy for XLA then serves both passes.
        ridge = self._compute_ridge(n if weights is None else weights.sum(dtype=np.float64))
        options: dict[str, Any] = dict(ridge=ridge, weights=weights, use_bias=self.fit_intercept)
        with jax.enable_x64(is_float64):
            if self._can_stream():
                self._store_fit(lf.fit_closed_form(X, y, **options))
                if d <= min(n, MAX_SUMMARIZED_COLUMNS):
                    with contextlib.suppress(ValueError):  # Weights whose sum overflows.
                        self.stats_ = _copy_to_host(lf.sufficient_stats(X, y, weights=weights))
            elif self.positive:
                self._store_fit(
                    _call_with_sklearn_warnings(
                        lf.fit_lasso, X, y, 0.0, nonnegative=True, **options
                    )
                )
            else:
                self._store_fit(_call_with_sklearn_warnings(self._fit_sgd, X, y, **options))
        return self

    def _can_stream(self) -> bool:
        return self.solver == "closed_form" and not self.positive

    @available_if(_can_stream)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> LinearRegressor:
        """Add rows, and give what `fit` would on all so far. Rows that raise are not added.

        It needs the closed form without `positive`. It continues from a `fit` to at most 256
        columns and at least as many rows.
        """
        is_first = not self.__sklearn_is_fitted__()
        X, y, weights = self._read_rows(X, y, sample_weight, reset=is_first)
        earlier = getattr(self, "stats_", None)
        if earlier is None and not is_first:
            raise ValueError(
                "partial_fit cannot continue from this fit, which kept no summary of its rows. "
                "Pass those rows to partial_fit too, on a new estimator."
            )
        is_float64 = X.values.dtype == np.float64
        with jax.enable_x64(is_float64 or (not is_first and self.coef_.dtype == np.float64)):
            stats = lf.sufficient_stats(X, y, weights=weights)
            stats = stats if earlier is None else earlier.merge(stats)
            if stats.count == 0:  # The estimator stays unfitted until a row has weight.
                return self
            ridge = self._compute_ridge(stats.total_weight)
            self._store_fit(stats.solve(ridge=ridge, use_bias=self.fit_intercept))
            self.stats_ = _copy_to_host(stats)
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fit_")

    def _read_rows(self, X: Any, y: Any, weights: Any, reset: bool) -> tuple[Table, Any, Any]:
        """Check the settings and the data."""
        if self.solver not in ("closed_form", "sgd"):
            raise ValueError(f"solver must be 'closed_form' or 'sgd', but it is {self.solver!r}.")
        if not (isinstance(self.alpha, numbers.Real) and 0 <= float(self.alpha) < np.inf):
            raise ValueError(f"alpha must be one finite number from 0 up, not {self.alpha!r}.")
        if validate_bool(self.positive, "positive") and self.solver == "sgd":
            raise ValueError("positive=True needs solver='closed_form'.")
        # The solvers find NaN in X without a pass of their own, and name its row and column.
        X = densify_columns(X)
        float32_columns = find_float32_columns(X)
        X, y = self._validate_input(X, y, multi_output=True, y_numeric=True, reset=reset)
        if weights is not None:
            if isinstance(weights, numbers.Real):
                weights = np.full(len(X), weights)
            weights = check_array(weights, ensure_2d=False, input_name="sample_weight")
        names = tuple(getattr(self, "feature_names_in_", ())) or None
        float32_columns = float32_columns if X.dtype == np.float64 else None
        return Table("X", X, names, float32_columns=float32_columns), y, weights

    def _compute_ridge(self, total_weight: Any) -> float:
        return 2 * self.alpha / float(total_weight) if total_weight > 0 else 0.0

    def _store_fit(self, fit: lf.Fit) -> None:
        self.fit_ = _copy_to_host(fit)
        self.coef_ = self.fit_.coef.T.copy()
        self.intercept_ = np.array(fit.intercept)[()]

    def _validate_input(self, X: Any, *y: Any, **options: Any) -> Any:
        try:
            return validate_data(self, X, *y, dtype=_FLOATS, ensure_all_finite=False, **options)
        except ValueError as error:
            if "could not convert" in str(error) and hasattr(X, "columns"):
                read_array(
                    X, "X"
                )  # Raises an error that names the column, which this one does not.
            raise

    def _fit_sgd(self, X: Any, y: Any, **options: Any) -> lf.Fit:
        return lf.fit_sgd(
            X,
            y,
            key=jax.random.key(check_random_state(self.random_state).randint(2**31 - 1)),
            epochs=self.epochs,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            decay=self.decay,
            **options,
        )

    def predict(self, X: Any) -> np.ndarray:
        """Predictions, in the shape of the y that was fitted."""
        check_is_fitted(self)
        X = self._validate_input(densify_columns(X), reset=False)
        with jax.enable_x64(False):  # Then float64 stays in NumPy, and is never copied whole.
            prediction = np.require(self.fit_.predict(X), requirements="W")
        if not np.isfinite(prediction).all():  # Cheaper than checking X, which it would show in.
            check_array(X, input_name="X", estimator=self)
        return prediction
