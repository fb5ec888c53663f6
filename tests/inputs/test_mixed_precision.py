"""Every entry point decides rank from the precision of each input column."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from reference import compute_distance, compute_predictions, least_squares

import linreg_flax as lf
from linreg_flax.sklearn import LinearRegressor

pytestmark = [pytest.mark.optimized, pytest.mark.slow]

ROW_COUNT = 600
HALVES = slice(None, 300), slice(300, None)


def make_shares(seed=0, other="integer"):
    """Return columns with one dependence that holds to float32's rounding, and y."""
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.ones(7), ROW_COUNT)
    columns = {f"share{j}": np.float32(shares[:, j]) for j in range(7)}
    columns["other"] = (
        rng.integers(0, 50, ROW_COUNT) if other == "integer" else rng.normal(size=600)
    )
    if other == "part of the sum":
        columns["share6"] = shares[:, 6]
    return columns, shares @ np.arange(7) + 0.1 * rng.normal(size=ROW_COUNT)


def fit_stream(X, y):
    first, second = (lf.sufficient_stats(X[rows], y[rows]) for rows in HALVES)
    return lf.SufficientStats.from_dict(first.to_dict()).merge(second).solve().coef


def fit_estimator_in_parts(X, y):
    estimator = LinearRegressor()
    for rows in HALVES:
        estimator.partial_fit(X[rows], y[rows])
    return estimator.coef_


SHORTEST_KERNEL_SOLVERS = {
    "closed form": lambda X, y: lf.fit_closed_form(X, y).coef,
    "stream": fit_stream,
    "groups": lambda X, y: lf.sufficient_stats(X, y, groups=0 * np.arange(600)).solve().coef[0],
    "rolling": lambda X, y: lf.fit_rolling(X, y, None, min_rows=599).coef[-1],
    "summarize": lambda X, y: lf.summarize(X, y).fit.coef,
    "ridge path": lambda X, y: lf.fit_ridge_cv(X, y, [0.0]).coef_path[0],
    "posterior": lambda X, y: lf.Posterior.prior(8, alpha=0.0).update(X, y).fit.coef,
    "estimator": lambda X, y: LinearRegressor().fit(X, y).coef_,
    "partial_fit": fit_estimator_in_parts,
}
OTHER_SOLVERS = {
    "sgd": lambda X, y: lf.fit_sgd(X, y),
    "sgd estimator": lambda X, y: LinearRegressor(solver="sgd").fit(X, y).fit_,
    "non-negative": lambda X, y: lf.fit_lasso(X, y, 0.0, nonnegative=True),
}


@pytest.mark.parametrize("name", SHORTEST_KERNEL_SOLVERS)
def test_rounded_dependence_gives_the_shortest_kernel(name):
    for seed, other in enumerate(["integer", "float64"]):
        columns, y = make_shares(seed, other)
        expected = least_squares(pd.DataFrame(columns), y, rank=7)[0]
        for library in (pd, pl):
            coef = SHORTEST_KERNEL_SOLVERS[name](library.DataFrame(columns), y)
            assert_allclose(coef, expected, atol=1e-4)


@pytest.mark.parametrize("name", OTHER_SOLVERS)
def test_rounded_dependence_gives_a_small_kernel(name):
    for seed in range(4):
        columns, y = make_shares(seed)
        X = pd.DataFrame(columns)
        y += 0.01 * columns["other"]
        fit = OTHER_SOLVERS[name](X, y)
        assert np.abs(fit.coef).max() < 7
        assert compute_distance(fit.predict(X), compute_predictions(X, y, rank=7), y) < 1e-3


def test_a_lasso_path_that_ends_at_zero_uses_independent_columns():
    for seed in range(4):
        columns, y = make_shares(seed)
        coef = lf.fit_lasso_cv(pd.DataFrame(columns), y, [1e-3, 0.0]).coef_path[1]
        expected = least_squares(pd.DataFrame(columns), y, rank=7)[0]
        assert np.count_nonzero(coef) == 7
        assert_allclose(np.diff(coef[:7]), np.diff(expected[:7]), atol=1e-4)


def test_descent_treats_celsius_and_kelvin_as_dependent():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        celsius = rng.normal(15, 10, ROW_COUNT)
        X = np.float32(np.c_[celsius, celsius + 273.15])
        y = np.float32(3 * celsius + rng.normal(size=ROW_COUNT))
        assert_allclose(lf.fit_sgd(X, y).coef, least_squares(X, y, rank=1)[0], atol=0.1)


def test_a_posterior_without_a_prior_decides_rank_after_a_decay():
    columns, y = make_shares()
    X = pd.DataFrame(columns)
    posterior = lf.Posterior.prior(8, alpha=0.0)
    for rows in HALVES:
        posterior = posterior.update(X[rows], y[rows], decay=0.5)
    expected = least_squares(X, y, weights=np.repeat([0.5, 1], 300), rank=7)[0]
    assert_allclose(posterior.fit.coef, expected, atol=1e-4)


def test_a_dependence_may_include_a_float64_column():
    columns, y = make_shares(other="part of the sum")
    X = pd.DataFrame(columns)
    assert_allclose(lf.fit_closed_form(X, y).coef, least_squares(X, y, rank=7)[0], atol=1e-4)


@pytest.mark.parametrize("name", ["closed form", "stream"])
@pytest.mark.parametrize("max_gap", [10**4, 10**7, 10**10])
def test_precise_columns_keep_a_direction_below_float32_rounding(name, max_gap):
    columns, y = make_shares()
    rng = np.random.default_rng(1)
    start = 1_700_000_000 * 10**9 + rng.integers(0, 3 * 10**15, ROW_COUNT)
    gap = rng.integers(0, max_gap, ROW_COUNT)
    y += gap / max_gap
    X = pd.DataFrame(columns)
    expected = least_squares(np.c_[X, start / 3e15 - 567, gap / max_gap], y, rank=9)[0]
    coef = np.asarray(SHORTEST_KERNEL_SOLVERS[name](X.assign(start=start, end=start + gap), y))
    assert_allclose(coef[:8], expected[:8], atol=2e-3)
    assert_allclose(coef[9] * max_gap, expected[9], rtol=2e-3)


def test_column_precision_follows_a_reordered_chunk():
    columns, y = make_shares()
    X = pd.DataFrame(columns)
    stats = lf.SufficientStats.empty(8).merge(lf.sufficient_stats(X, y, weights=0 * y))
    coef = stats.merge(lf.sufficient_stats(X[X.columns[::-1]], y)).solve().coef
    assert_allclose(coef, least_squares(X, y, rank=7)[0], atol=1e-4)


def test_a_posterior_keeps_every_direction_under_a_prior_or_at_full_rank():
    columns, y = make_shares()
    X = pd.DataFrame(columns)
    fit = lf.Posterior.prior(8, alpha=1e-3).update(X, y).fit
    assert_allclose(fit.coef, least_squares(X, y, 2e-3 / ROW_COUNT)[0], atol=1e-4)
    fit = lf.Posterior.prior(7, alpha=0.0).update(X.iloc[:, 1:], y).fit
    assert_allclose(fit.coef, least_squares(X.iloc[:, 1:], y)[0], atol=1e-4)


@pytest.mark.parametrize("max_gap", [2 * 10**4, 10**6, 10**8, 10**10, 10**12])
@pytest.mark.parametrize("chunk_size, alpha", [(600, 1.0), (600, 0.0), (1, 1.0)])
def test_a_posterior_fits_a_gap_between_timestamps_or_raises(max_gap, chunk_size, alpha):
    rng = np.random.default_rng(0)
    start = 1_700_000_000 * 10**9 + rng.integers(0, 3 * 10**16, ROW_COUNT)
    gap = rng.integers(0, max_gap, ROW_COUNT)
    X = np.c_[start, start + gap]
    posterior = lf.Posterior.prior(2, alpha=alpha)
    for row in range(0, ROW_COUNT, chunk_size):
        posterior = posterior.update(X[row : row + chunk_size], gap[row : row + chunk_size])
    if max_gap < 10**10:
        with pytest.raises(ValueError, match="use fit_closed_form"):
            _ = posterior.fit
    else:
        assert_allclose(posterior.fit.coef, [-1, 1], rtol=1e-4)


def test_a_posterior_forgets_beside_exactly_collinear_host_columns():
    rng = np.random.default_rng(0)
    X = np.c_[np.eye(4)[rng.integers(0, 4, 4000)], rng.normal(size=4000)]
    y = X @ np.arange(5) + 0.1 * rng.normal(size=4000)
    posterior = lf.Posterior.prior(5, alpha=0.0)
    for row, target in zip(X, y, strict=True):
        posterior = posterior.update(row, target, decay=0.999)
    expected = compute_predictions(X, y, weights=0.999 ** np.arange(4000.0)[::-1], rank=4)
    assert compute_distance(posterior.predict(X), expected, y) < 1e-4


@pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])
def test_half_and_single_precision_columns_give_float32(library):
    a = np.float16([0, 1, 2, 3])
    b = np.float32([1, 0, 0, 2])
    with jax.enable_x64(True):
        for columns in ({"a": a, "b": b}, {"a": a, "b": b, "c": a < 0}):
            fit = lf.fit_closed_form(library.DataFrame(columns), np.float32([3, 2, 4, 12]))
            assert fit.coef.dtype == np.float32
            assert_allclose(fit.coef[:2], [2, 3], rtol=1e-6)
        mixed = library.DataFrame({"a": a, "b": np.float64(b)})
        assert lf.fit_closed_form(mixed, np.float32([3, 2, 4, 12])).coef.dtype == np.float64
