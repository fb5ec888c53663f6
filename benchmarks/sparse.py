"""The lasso beside scikit-learn, which is timed at its default tolerance."""

import jax.numpy as jnp
import numpy as np
from problems import format_count, relative_to
from scipy.optimize import nnls
from sklearn.linear_model import Lasso, LassoCV, LinearRegression
from timing import Case, Contender

import linreg_flax as lf

TIGHT = dict(tol=1e-12, max_iter=10**6)


def sparse_problem(n, d):
    """Ten of the columns matter, and each correlates 0.5 with the one before it."""
    rng = np.random.default_rng(n + d)
    X = rng.normal(size=(d, n))
    for j in range(1, d):
        X[j] = 0.5 * X[j - 1] + 0.75**0.5 * X[j]
    y = rng.normal(size=10) @ X[rng.choice(d, 10, replace=False)] + rng.normal(size=n)
    return np.ascontiguousarray(X.T, np.float32), np.float32(y)


def build_case(feature, X, y, ours, peer, model, right):
    """`ours` gives a fit, `model` is the peer, and `right` holds the float64 coefficients."""
    error = relative_to(right)
    on_device = (jnp.array(X), jnp.array(y))
    return Case(
        feature,
        f"{format_count(len(X))} × {format_count(X.shape[1])}",
        Contender("ours", lambda: ours(*on_device), lambda fit: error(fit.coef)),
        [Contender(peer, lambda: model.fit(X, y), lambda model: error(model.coef_))],
    )


def generate_lasso_cases():
    X, y = tall = sparse_problem(200_000, 100)
    X = np.float64(X)
    y = np.float64(y)
    yield build_case(
        "fit_lasso_cv, 100 penalties",
        *tall,
        lambda X, y: lf.fit_lasso_cv(X, y).fit,
        "LassoCV",
        LassoCV(),
        LassoCV(**TIGHT).fit(X, y).coef_,
    )
    yield build_case(
        "fit_lasso",
        *tall,
        lambda X, y: lf.fit_lasso(X, y, 0.02),
        "Lasso(precompute=True)",
        Lasso(0.01, precompute=True),
        Lasso(0.01, precompute=True, **TIGHT).fit(X, y).coef_,
    )
    yield build_case(
        "non-negative least squares",
        *tall,
        lambda X, y: lf.fit_lasso(X, y, 0.0, nonnegative=True),
        "LinearRegression(positive=True)",
        LinearRegression(positive=True),
        nnls(X - X.mean(0), y - y.mean())[0],
    )
    X, y = wide = sparse_problem(200, 20_000)
    yield build_case(
        "fit_lasso, wide",
        *wide,
        lambda X, y: lf.fit_lasso(X, y, 0.2),
        "Lasso",
        Lasso(0.1),
        Lasso(0.1, **TIGHT).fit(np.float64(X), np.float64(y)).coef_,
    )
