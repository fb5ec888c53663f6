"""`fit_lasso_cv`: the lasso's path, and each penalty's held-out error."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.inputs.aliases import ArrayOrFrame, RowLabels
from linreg_flax._src.inputs.arrays import validate_hyperparameter
from linreg_flax._src.inputs.data import read_training_data
from linreg_flax._src.inputs.ids import with_folds
from linreg_flax._src.inputs.penalties import read_penalty
from linreg_flax._src.linalg.implicit import Model
from linreg_flax._src.result import Fit, build_fit, convert_kernel
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.driver import Solver, Static, pad_small_data, run_solver
from linreg_flax._src.runtime.numerics import get_eps, replace_zeros
from linreg_flax._src.runtime.status import (
    Status,
    fill_failed,
    first_failure,
    flag_invalid_hyperparameters,
    has_result,
)
from linreg_flax._src.solvers.cross_validation import (
    Fold,
    compute_fold_moments,
    cross_validate,
    split_folds,
)
from linreg_flax._src.solvers.lasso.fit import read_lasso_options, warn_unless_converged
from linreg_flax._src.solvers.lasso.path import get_lasso_models, solve_lasso_path, tile_targets

# As in scikit-learn's LassoCV: fractions of the least penalty that leaves every coefficient 0.
DEFAULT_GRID = np.geomspace(1, 1e-3, 100)
# The folds' moments, or the path, then take 1 GB, and the work on them a few times that.
MAX_LASSO_CV_ENTRIES = 2**27


class LassoCV(struct.PyTreeNode):
    """What `fit_lasso_cv` returns.

    Attributes:
        fit: the fit to all rows at the best penalty.
        lasso: that penalty. Of several that tie, it is the largest.
        lassos: all the penalties, as given.
        errors: each one's held-out mean squared error, for each target unless y was 1-D.
        coef_path: each one's `coef`.
    """

    fit: Fit
    lasso: Float[Array, "*batch"]
    lassos: Float[Array, "*batch m"]
    errors: Float[Array, "..."]
    coef_path: Float[Array, "..."]

    @property
    def status(self) -> Int[Array, "*batch"]:
        """The fit's status."""
        return self.fit.status


def fit_lasso_cv(
    X: ArrayOrFrame,
    y: ArrayOrFrame,
    lassos: ArrayOrFrame | None = None,
    *,
    folds: int | RowLabels = 5,
    ridge: ArrayOrFrame = 0.0,
    weights: ArrayOrFrame | None = None,
    use_bias: bool = True,
    nonnegative: bool = False,
    num_folds: int | None = None,
) -> LassoCV:
    """Choose the penalty of `fit_lasso` by K-fold cross-validation.

    A penalty's error is `sum(w * held_out_residual**2) / sum(w)` over all rows, averaged over
    targets. Every fold is fitted with the same `lasso` and `ridge`.

    Args:
        X: Features of shape (n, d). They may be sharded by rows.
        y: Targets of shape (n,) or (n, k). Each target is fitted as if alone.
        lassos: The penalties to try, of shape (m,). The default is 100 values, from the smallest
            that leaves every coefficient 0 down to 0.001 times that.
        folds: A number of contiguous folds, or a label for each row.
        ridge: The L2 penalty, as in `fit_closed_form`.
        weights: Non-negative row weights of shape (n,). A row of weight 0 may hold anything.
        use_bias: Whether to fit an intercept.
        nonnegative: Whether to constrain the coefficients to be at least 0.
        num_folds: The number of folds, if `folds` is a traced array of ids from 0.

    Returns:
        A `LassoCV` with the best fit, and every penalty's error and coefficients.

    Raises:
        ValueError: If a shape or a concrete value is invalid. Under a transformation, an invalid
            value sets `status` instead.

    Examples:
        >>> cv = fit_lasso_cv([[0], [1], [2], [3]], [1, 3, 4, 8], [0, 10], folds=2)
        >>> cv.errors.tolist(), float(cv.lasso)  # doctest: +NUMBER
        ([9.0, 18.5], 0.0)
    """
    data = with_folds(read_training_data(X, y, weights, use_bias), folds, num_folds, X=X, y=y)
    row_count, d, k = data.shape
    count = data.config.group_count
    lassos = (
        None
        if lassos is None
        else validate_hyperparameter(lassos, "lassos", data.config.result_dtype, ndim=1)
    )
    ridge = read_penalty(ridge, "ridge", data)
    size = len(DEFAULT_GRID if lassos is None else lassos)
    if (
        entries := max(size * d * k, count * d * (d + k) * (d <= row_count))
    ) > MAX_LASSO_CV_ENTRIES:
        raise ValueError(
            f"{count} folds and {size} lassos, for {d} features and {k} targets, would hold "
            f"{entries:.1e} numbers, and the limit is {MAX_LASSO_CV_ENTRIES:.1e}. Pass fewer of "
            "any."
        )
    options = Static(read_lasso_options(data, ridge, nonnegative))
    cv = run_solver(
        Solver(_build_lasso_cv, compute_fold_moments),
        pad_small_data(data),
        lassos,
        ridge,
        options,
        hyperparameters={"lassos": lassos, "ridge": ridge},
    )
    warn_unless_converged(cv.status, "fit_lasso_cv")
    return cv


def _compute_default_grid(whole: Fold, nonnegative: bool) -> Float[Array, "m"]:
    moments = whole.moments
    d = moments.feature_count
    dtype = moments.config.result_dtype
    k = moments.config.target_count
    # The residuals are y and then 1, which gives the mean of X.
    sums = whole.training.sum_residuals(
        jnp.zeros((d, k + 1)), jnp.zeros(k + 1).at[k].set(-1), lambda y: jnp.insert(y, k, 0, -1)
    )
    weight = replace_zeros(sums.weight)
    centering = sums.cross[:, k:] * sums.total[:k] / weight * moments.config.use_bias
    covariance = (
        (sums.cross[:, :k] - centering) / weight * moments.unit[:d, None] * moments.unit[d:]
    )
    # It starts a little high, so that rounding it lets no coefficient in.
    largest = (jnp.maximum(covariance, 0) if nonnegative else jnp.abs(covariance)).max()
    return (2 * largest * (1 + get_eps(dtype)) * DEFAULT_GRID).astype(dtype)


def _build_lasso_cv(
    dataset: Dataset, stacks: Any, lassos: Array | None, ridge: Array, options: Static
) -> LassoCV:
    get_fold = split_folds(dataset, stacks)
    count = dataset.config.group_count
    whole = get_fold(count)
    d = dataset.X.shape[1]
    dtype = dataset.config.result_dtype
    unit = whole.moments.unit
    given_status = flag_invalid_hyperparameters(lassos, ridge)
    lassos = _compute_default_grid(whole, options.value.nonnegative) if lassos is None else lassos
    order = jnp.argsort(-lassos)
    falling = lassos[order, None, None]

    def fit_path(fold: Fold) -> tuple[Array, Array, Model]:
        path = solve_lasso_path(
            fold.moments, fold.dataset, *lax.stop_gradient((falling, ridge)), options.value
        )
        models = get_lasso_models(fold.training, fold.moments, path, falling, ridge, options.value)
        return (
            fold.score_model(*models, tile_targets(len(lassos))).reshape(len(lassos), -1),
            path.status,
            models,
        )

    errors, status, (kernels, levels) = cross_validate(fit_path, get_fold, count)
    kernels = kernels.reshape(d, *errors.shape).swapaxes(0, 1)
    # Of several penalties that tie, this takes the largest.
    best = (errors * (unit[d:] / unit[d:].max()) ** 2).mean(1).argmin()
    status = first_failure(
        given_status,
        jnp.where(
            has_result(status) & ~jnp.isfinite(errors[best].sum() + lassos.max()),
            np.int32(Status.OUT_OF_RANGE),
            status,
        ),
    )
    fit = build_fit(whole.moments, kernels[best], levels.reshape(errors.shape)[best], status)
    results = (
        fit.squeeze_targets(part[jnp.argsort(order)]).astype(dtype)
        for part in (errors * unit[d:] * unit[d:], convert_kernel(kernels, unit))
    )
    lasso, errors, coef_path = fill_failed(fit.status, (falling[best, 0, 0], *results))
    return LassoCV(fit, lasso, lassos, errors, coef_path)
