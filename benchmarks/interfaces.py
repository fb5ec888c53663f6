"""Every other way in, beside its scikit-learn counterpart."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
from problems import Problem, relative_to
from sklearn import metrics
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from timing import Case, Contender

import linreg_flax as lf
from linreg_flax.sklearn import LinearRegressor


def build_pair(feature, p, ours, name, theirs, error):
    return Case(feature, p.size, Contender("ours", ours, error), [Contender(name, theirs, error)])


def fit_case(feature, p, convert=None):
    """With `convert`, both sides get the same converted X. Otherwise we get JAX arrays."""
    X = convert(p.X) if convert else p.X
    mine = (X, p.y) if convert else p.jax

    def compute_error(model):
        return p.compute_distance(model.predict(X))

    peers = [
        Contender("LinearRegression", lambda: LinearRegression().fit(X, p.y, p.w), compute_error),
        Contender(
            "Ridge (Cholesky)",
            lambda: Ridge(1e-9, solver="cholesky").fit(X, p.y, p.w),
            compute_error,
        ),
    ]
    return Case(
        feature,
        p.size,
        Contender("ours", lambda: lf.fit_closed_form(*mine, weights=p.w), compute_error),
        peers,
    )


def generate_small_cases():
    yield fit_case("one call, JAX input", Problem(100, 3))
    yield fit_case("one call, NumPy float64", Problem(100, 3, dtype=np.float64), np.asarray)


def generate_inputs_cases():
    p = Problem(500_000, 20)
    names = [f"c{j}" for j in range(20)]
    yield fit_case("NumPy input", p, np.asarray)
    yield fit_case("NumPy float64 input", Problem(500_000, 20, dtype=np.float64), np.asarray)
    yield fit_case("pandas input", p, lambda X: pd.DataFrame(X, columns=names))
    yield fit_case("Polars input", p, lambda X: pl.DataFrame(X, names))
    yield fit_case("weights", Problem(500_000, 20, weighted=True))
    yield fit_case("100 targets", Problem(100_000, 20, k=100))
    yield fit_case("wide data", Problem(200, 100_000))
    with jax.enable_x64(True):
        yield fit_case("float64, x64 on", Problem(500_000, 20, dtype=np.float64))


def around_the_fit(p):
    X, y = p.jax
    exact = np.float64(p.X)
    fit = lf.fit_closed_form(X, y)
    model = LinearRegression().fit(p.X, p.y)
    for feature, mine in (("predict", X), ("predict, NumPy input", p.X)):
        yield build_pair(
            feature,
            p,
            lambda X=mine: fit.predict(X),
            "LinearRegression",
            lambda: model.predict(p.X),
            p.compute_distance,
        )
    yield build_pair(
        "standardize",
        p,
        lambda: lf.Standardizer.fit(X).transform(X),
        "StandardScaler",
        lambda: StandardScaler().fit_transform(p.X),
        relative_to((exact - exact.mean(0)) / exact.std(0)),
    )
    guess = np.float32(p.best)
    for ours, theirs in ((lf.mse, metrics.mean_squared_error), (lf.r2_score, metrics.r2_score)):
        yield build_pair(
            ours.__name__,
            p,
            lambda score=ours, guess=jnp.array(guess): score(y, guess),  # noqa: B008
            theirs.__name__,
            lambda score=theirs: score(p.y, guess),
            relative_to(theirs(np.float64(p.y), np.float64(guess))),
        )
    yield build_pair(
        "LinearRegressor.fit",
        p,
        lambda: LinearRegressor().fit(p.X, p.y),
        "LinearRegression",
        lambda: LinearRegression().fit(p.X, p.y),
        p.model_error,
    )


def polynomial_case(n, d, degree):
    p = Problem(n, d)
    theirs = PolynomialFeatures(degree, include_bias=False)
    return build_pair(
        f"polynomial_features, degree {degree}",
        p,
        lambda: lf.polynomial_features(p.jax[0], degree),
        "PolynomialFeatures",
        lambda: theirs.fit_transform(p.X),
        relative_to(theirs.fit_transform(np.float64(p.X))),
    )


def generate_helpers_cases():
    for shape in ((1000, 5), (1_000_000, 20)):
        yield from around_the_fit(Problem(*shape))
    yield polynomial_case(100_000, 5, 3)
    yield polynomial_case(10_000, 100, 2)
