"""`fit_lasso`: sparse and non-negative least squares."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.arrays import is_traced, validate_bool
from linreg_flax._src.inputs.data import Data, read_training_data
from linreg_flax._src.inputs.penalties import read_penalty
from linreg_flax._src.linalg.factorization import factorize_moments
from linreg_flax._src.linalg.implicit import get_ridge_model
from linreg_flax._src.linalg.root import attach_root, summarize_rows
from linreg_flax._src.result import Fit, build_fit
from linreg_flax._src.runtime.control import apply_fallback, build_zeros, select_tree
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.driver import Solver, Static, pad_small_data, run_solver
from linreg_flax._src.runtime.numerics import get_max
from linreg_flax._src.runtime.status import ConvergenceWarning, Status, flag_invalid_hyperparameters
from linreg_flax._src.solvers.closed_form import fit_closed_form
from linreg_flax._src.solvers.lasso.path import LassoOptions, get_lasso_models, solve_lasso_path


def fit_lasso(
    X: ArrayOrFrame,
    y: ArrayOrFrame,
    lasso: ArrayOrFrame,
    *,
    ridge: ArrayOrFrame = 0.0,
    weights: ArrayOrFrame | None = None,
    use_bias: bool = True,
    nonnegative: bool = False,
) -> Fit:
    """Fit the lasso, the elastic net or non-negative least squares, with exact zeros.

    This minimises the objective of `fit_closed_form` plus `sum(lasso * |kernel|)`. If dependent
    columns give several minima, it returns one that uses independent columns. Derivatives hold
    the zeros and the signs fixed.

    Args:
        X: Features of shape (n, d). They may be sharded by rows.
        y: Targets of shape (n,) or (n, k). Each target is fitted as if alone.
        lasso: The L1 penalty, which is twice scikit-learn's `alpha`. It broadcasts against
            `fit.coef`, and 0 leaves a coefficient unpenalised.
        ridge: The L2 penalty, as in `fit_closed_form`. With both, this is the elastic net.
        weights: Non-negative row weights of shape (n,). A row of weight 0 may hold anything.
        use_bias: Whether to fit an intercept.
        nonnegative: Whether to constrain the coefficients to be at least 0.

    Returns:
        A `Fit`. If its optimality cannot be verified, its status is `NOT_CONVERGED` and an eager
        call issues a `ConvergenceWarning`.

    Raises:
        ValueError: If a shape or a concrete value is invalid. Under a transformation, an invalid
            value sets `status` instead.

    Examples:
        >>> X = [[1, 1], [-1, 1], [1, -1], [-1, -1]]
        >>> fit_lasso(X, [13.5, 7.5, 12.5, 6.5], 2.0).coef.tolist()
        [2.0, 0.0]
    """
    data = read_training_data(X, y, weights, use_bias)
    penalties = {
        name: read_penalty(value, name, data)
        for name, value in (("lasso", lasso), ("ridge", ridge))
    }
    options = read_lasso_options(data, penalties["ridge"], nonnegative)
    known = None if is_traced(penalties["lasso"]) else jax.device_get(penalties["lasso"])
    if not nonnegative and known is not None and not known.any():
        return fit_closed_form(X, y, ridge=ridge, weights=weights, use_bias=use_bias).replace(
            rank=None
        )
    options = options._replace(
        may_be_unpenalized=not nonnegative
        and (known is None or not np.atleast_2d(known).any(0).all())
    )
    fit = run_solver(
        Solver(_build_lasso_fit, _solve_lasso),
        pad_small_data(data),
        *penalties.values(),
        Static(options),
        hyperparameters=penalties,
    )
    warn_unless_converged(fit.status, "fit_lasso")
    return fit


def read_lasso_options(data: Data, ridge: Any, nonnegative: Any) -> LassoOptions:
    """On tall data a ridge changes no program, so every value shares one."""
    n, d, _ = data.shape
    has_ridge = d <= n or is_traced(ridge) or bool(jax.device_get(ridge).any())
    return LassoOptions(validate_bool(nonnegative, "nonnegative"), has_ridge)


def warn_unless_converged(status: Int[Array, ""], function: str) -> None:
    if not is_traced(status) and jax.device_get(status) == Status.NOT_CONVERGED:
        warnings.warn(
            f"{function} could not verify that it reached the minimum, since some columns are too "
            "nearly dependent for so small a penalty. Raise it, or remove extreme rows.",
            ConvergenceWarning,
            stacklevel=3,
        )


def _solve_lasso(dataset: Dataset, lasso: Array, ridge: Array, options: Static) -> tuple[Any, ...]:
    """Return the moments and the path. Then the closed form, and the targets for which it applies.

    Those have no penalty at all and dependent columns, so that the shortest kernel is the answer.
    """
    moments = attach_root(dataset, summarize_rows(dataset)).with_failure(
        flag_invalid_hyperparameters(lasso, ridge)
    )
    shape = dataset.X.shape[1], dataset.y.shape[1]
    lasso = jnp.broadcast_to(lasso, shape)
    shortest = is_ambiguous = None
    if options.value.may_be_unpenalized:
        is_unpenalized = (lasso + ridge == 0).all(0)
        solve = jax.jit(
            lambda: factorize_moments(
                moments, jnp.zeros((1, 1)), dataset if dataset.is_wide else None
            )
        )
        shortest = apply_fallback(is_unpenalized.any(), solve, build_zeros(solve))
        is_ambiguous = is_unpenalized & (shortest.rank < shape[0])
        lasso = jnp.where(is_ambiguous, get_max(lasso.dtype), lasso)
        moments = moments.with_failure(moments.status, shortest.status)
    return (
        moments,
        solve_lasso_path(moments, dataset, lasso[None], ridge, options.value),
        shortest,
        is_ambiguous,
    )


def _build_lasso_fit(
    dataset: Dataset, state: tuple[Any, ...], lasso: Array, ridge: Array, options: Static
) -> Fit:
    moments, path, shortest, is_ambiguous = state
    dataset = dataset.scale_like(moments)
    model = get_lasso_models(
        dataset, moments, path, jnp.atleast_2d(lasso)[None], ridge, options.value
    )
    if shortest is not None:
        model = select_tree(
            is_ambiguous, get_ridge_model(dataset, moments, shortest, jnp.zeros((1, 1))), model
        )
    return build_fit(moments, *model, path.status)
