"""`fit_ridge_cv`: every penalty's fit and held-out error, with no refitting."""

from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.inputs.aliases import ArrayOrFrame, RowLabels
from linreg_flax._src.inputs.arrays import validate_bool, validate_hyperparameter
from linreg_flax._src.inputs.data import read_training_data
from linreg_flax._src.inputs.ids import with_folds
from linreg_flax._src.linalg.factorization import Factorization, complete_rank
from linreg_flax._src.linalg.implicit import Model, get_ridge_model
from linreg_flax._src.linalg.leverage import MAX_LEVERAGE_INFLATION
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.path import (
    compute_shrinkage,
    evaluate_path,
    factorize_path,
    map_penalties,
)
from linreg_flax._src.linalg.ridge import convert_to_penalty
from linreg_flax._src.linalg.root import summarize_rows
from linreg_flax._src.result import Fit, build_fit, convert_kernel
from linreg_flax._src.runtime.compute_dtype import with_compute_dtype
from linreg_flax._src.runtime.control import index_tree, run_if, vmap_over_stack, with_derivative_of
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.driver import Solver, Static, pad_small_data, run_solver
from linreg_flax._src.runtime.numerics import adapt_tolerance, divide_or_zero
from linreg_flax._src.runtime.packing import pack_floats, unpack_floats
from linreg_flax._src.runtime.status import (
    NEEDS_FALLBACK,
    Status,
    fill_failed,
    first_failure,
    flag_invalid_hyperparameters,
    flag_status,
)
from linreg_flax._src.solvers.cross_validation import (
    Fold,
    compute_fold_moments,
    cross_validate,
    split_folds,
)
from linreg_flax._src.solvers.leave_one_out import compute_leave_one_out

# A path of more coefficients than this, 128 MB in float32, is computed only when it is read.
MAX_PATH_ENTRIES = 2**25
# The folds' moments then take 2 GB, and the work on them several times that.
MAX_FOLD_ENTRIES = 2**28


class FactoredPath(struct.PyTreeNode):
    """A large path in the caller's units, as the `Packed` fields of `factorize_path`."""

    basis: Any
    coordinates: Any
    axis_lengths: Any
    penalty: Any


class RidgeCV(struct.PyTreeNode):
    """What `fit_ridge_cv` returns.

    Attributes:
        fit: the fit at the best penalty.
        ridge: that penalty, or with `per_target` one for each target.
        ridges: all the penalties, as given.
        errors: each one's held-out mean squared error, for each target unless y was 1-D. It is NaN
            where a row's leverage is too near 1 to resolve, and such a penalty is never chosen.
        path: the kernels, or the factors from which `coef_path` computes them.
    """

    fit: Fit
    ridge: Float[Array, "..."]
    ridges: Float[Array, "*batch m"]
    errors: Float[Array, "..."]
    path: Float[Array, "*batch m d k"] | FactoredPath

    @property
    def status(self) -> Int[Array, "*batch"]:
        """The fit's status."""
        return self.fit.status

    @property
    def loo_mse(self) -> Float[Array, "*batch m"]:
        """The `errors`, averaged over targets."""
        return self.errors if self.fit.labels.vector_target else self.errors.mean(-1)

    @property
    def coef_path(self) -> Float[Array, "..."]:
        """Each penalty's `coef`."""
        if not isinstance(self.path, FactoredPath):
            return self.fit.squeeze_targets(self.path)
        kernels = vmap_over_stack(_expand_path, lax.stop_gradient(self))
        return self.fit.squeeze_targets(
            with_derivative_of(_refuse_derivative, kernels, self.errors)
        )


@jax.jit
@with_compute_dtype
def _expand_path(cv: RidgeCV) -> Float[Array, "m d k"]:
    def compute_kernel(penalty: Float[Array, ""]) -> Float[Array, "d k"]:
        path = index_tree(unpack_floats(cv.path), (penalty > 0).astype(int))
        kernel = path.basis @ (compute_shrinkage(path, penalty)[0] * path.coordinates)
        return fill_failed(cv.status, kernel).astype(cv.ridges.dtype)

    return lax.map(compute_kernel, cv.ridges.astype(float) / 2)


def _refuse_derivative(_: Array) -> NoReturn:
    raise ValueError(
        f"A coef_path of over {MAX_PATH_ENTRIES:,} entries has no derivative. "
        "Differentiate cv.fit or cv.errors, or pass fewer ridges or targets."
    )


def fit_ridge_cv(
    X: ArrayOrFrame,
    y: ArrayOrFrame,
    ridges: ArrayOrFrame,
    *,
    weights: ArrayOrFrame | None = None,
    use_bias: bool = True,
    folds: int | RowLabels | None = None,
    per_target: bool = False,
    num_folds: int | None = None,
) -> RidgeCV:
    """Choose the penalty of `fit_closed_form` by exact cross-validation, with no refitting.

    A penalty's error is `sum(w * held_out_residual**2) / sum(w)` over all rows. Each fit that
    leaves rows out holds `alpha = ridge * sum(w) / 2` at its full-data value.

    Args:
        X: Features of shape (n, d). They may be sharded by rows.
        y: Targets of shape (n,) or (n, k). Each target is fitted as if alone.
        ridges: The penalties to try, of shape (m,).
        weights: Non-negative row weights of shape (n,). A row of weight 0 may hold anything.
        use_bias: Whether to fit an intercept.
        folds: `None` to leave out one row at a time, a number of contiguous folds, or a label for
            each row.
        per_target: Whether each target chooses its own penalty. Otherwise their mean error does.
        num_folds: The number of folds, if `folds` is a traced array of ids from 0.

    Returns:
        A `RidgeCV` with the best fit, and every penalty's error and coefficients.

    Raises:
        ValueError: If a shape or a concrete value is invalid. Under a transformation, an invalid
            value sets `status` instead.

    Examples:
        >>> cv = fit_ridge_cv([[0], [1], [2], [3]], [1, 3, 4, 8], [0, 0.5, 5])
        >>> cv.errors.tolist(), float(cv.ridge)  # doctest: +NUMBER
        ([2.234, 3.311, 8.596], 0.0)
    """
    data = read_training_data(X, y, weights, use_bias)
    if folds is not None:
        data = with_folds(data, folds, num_folds, X=X, y=y)
        row_count, d, k = data.shape
        count = data.config.group_count
        if d <= row_count and (entries := count * d * (d + k)) > MAX_FOLD_ENTRIES:
            raise ValueError(
                f"{count} folds of {d} features and {k} targets would hold {entries:.1e} numbers, "
                f"and the limit is {MAX_FOLD_ENTRIES:.1e}. Pass fewer folds, or folds=None."
            )
    elif num_folds is not None:
        raise ValueError(f"num_folds only counts traced ids. Pass folds={num_folds} instead.")
    ridges = validate_hyperparameter(ridges, "ridges", data.config.result_dtype, ndim=1)
    solver = (
        Solver(_build_leave_one_out, _factorize_all_rows, can_omit_fallbacks=True)
        if folds is None
        else Solver(_build_k_fold, compute_fold_moments)
    )
    return run_solver(
        solver,
        pad_small_data(data),
        ridges,
        Static(validate_bool(per_target, "per_target")),
        hyperparameters={"ridges": ridges},
    )


def _factorize_all_rows(
    dataset: Dataset, ridges: Array, _: Static
) -> tuple[Moments, Factorization]:
    moments = summarize_rows(dataset)
    if moments.shares is None:  # Float32 sums of the errors need these units.
        moments = moments.standardize_units()
    return moments, factorize_path(
        moments, convert_to_penalty(ridges)[0], dataset, adapt_tolerance(MAX_LEVERAGE_INFLATION)
    )


def _build_leave_one_out(
    dataset: Dataset, state: tuple[Moments, Factorization], ridges: Array, per_target: Static
) -> RidgeCV:
    moments, path = state
    dataset = dataset.scale_like(moments)
    errors = compute_leave_one_out(dataset, moments, path, convert_to_penalty(ridges)[0])
    needs_fallback = flag_status(jnp.isnan(errors) & dataset.config.omits_fallbacks, NEEDS_FALLBACK)
    status = first_failure(moments.status, path.status.max(), needs_fallback)
    return _select_ridge(
        Fold(moments, dataset.detach_derivatives(), dataset, None),
        errors,
        status,
        path,
        ridges,
        per_target.value,
    )


def _build_k_fold(dataset: Dataset, stacks: Any, ridges: Array, per_target: Static) -> RidgeCV:
    def fit_path(fold: Fold) -> tuple[Array, Array, Factorization]:
        penalties = divide_or_zero(convert_to_penalty(ridges)[0], fold.get_training_fraction())
        path = factorize_path(fold.moments, lax.stop_gradient(penalties), fold.dataset)
        return _score_path(fold, path, penalties), path.status.max(), path

    get_fold = split_folds(dataset, stacks)
    count = dataset.config.group_count
    errors, status, path = cross_validate(fit_path, get_fold, count)
    return _select_ridge(
        get_fold(count), errors, status, lax.stop_gradient(path), ridges, per_target.value
    )


def _score_path(
    fold: Fold, path: Factorization, penalties: Float[Array, "m"]
) -> Float[Array, "m k"]:
    """Return `fold.score_model` at each penalty."""
    held_out = fold.held_out
    if not isinstance(held_out, Moments):
        return map_penalties(
            lambda penalty: fold.score_model(*_get_model(fold, path, penalty)),
            penalties,
            held_out,
        )
    # Multiply the held-out root into the basis once. Each penalty's `kernel` is then a prediction.
    X, y = jnp.split(jnp.vstack([held_out.root.matrix, held_out.mean]), [held_out.feature_count], 1)
    path = path._replace(basis=X @ path.whitener)
    score_penalty = partial(evaluate_path, lambda part: ((y - part.kernel) ** 2).sum(0), path)
    share = divide_or_zero(held_out.weight, held_out.weight + fold.moments.weight)
    return run_if(
        share > 0,
        lambda: share * lax.map(score_penalty, penalties[:, None, None]),
        jnp.zeros((len(penalties), y.shape[1])),
    )


def _get_model(fold: Fold, path: Factorization, penalty: Float[Array, "1 #k"]) -> Model:
    return evaluate_path(
        lambda factorization: get_ridge_model(fold.training, fold.moments, factorization, penalty),
        path,
        penalty,
    )


def _select_ridge(
    whole: Fold,
    errors: Float[Array, "m k"],
    status: Array,
    path: Factorization,
    ridges: Array,
    per_target: bool,
) -> RidgeCV:
    """Build the result from the errors, and from the path of all rows."""
    moments = whole.moments
    penalties = convert_to_penalty(ridges)[0]
    d = moments.feature_count
    dtype = moments.config.result_dtype
    unit = moments.unit
    scores = (
        errors
        if per_target and not moments.config.vector_target
        else (errors * (unit[d:] / unit[d:].max()) ** 2).mean(1)
    )
    # Errors that are equal in the caller's dtype are ties, and the first one wins.
    scores = lax.reduce_precision(scores, jnp.finfo(scores.dtype).nexp, np.finfo(dtype).nmant)
    scores = jnp.where(jnp.isnan(scores), jnp.inf, scores)
    best = scores.argmin(0)
    status = first_failure(
        flag_invalid_hyperparameters(ridges),
        status,
        flag_status(moments.count < 2, Status.NO_DATA),
        flag_status(scores.min(0) == jnp.inf, Status.OUT_OF_RANGE),
    )
    rank = complete_rank(path.rank[(penalties > 0).all().astype(int)], moments, whole.dataset)
    fit = build_fit(
        moments, *_get_model(whole, path, penalties[best].reshape(1, -1)), status, rank=rank
    )
    ridge, errors = fill_failed(
        fit.status,
        (ridges[best], fit.squeeze_targets((errors * unit[d:] * unit[d:]).astype(dtype))),
    )
    if len(ridges) * fit.kernel.size > MAX_PATH_ENTRIES:
        basis = (path.whitener if path.basis is None else path.basis) / unit[:d, None]
        return RidgeCV(
            fit,
            ridge,
            ridges,
            errors,
            pack_floats(
                FactoredPath(basis, path.coordinates * unit[d:], path.axis_lengths, path.penalty)
            ),
        )
    kernels = map_penalties(
        lambda penalty: convert_kernel(_get_model(whole, path, penalty)[0], unit).astype(dtype),
        penalties,
        whole.training,
    )
    return RidgeCV(fit, ridge, ridges, errors, fill_failed(fit.status, kernels))
