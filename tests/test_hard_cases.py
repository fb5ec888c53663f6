"""Inputs on which a solver can report success and be wrong, each with its right value."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from exact import Exact, relative_error
from numpy.testing import assert_allclose
from reference import compute_distance, least_squares, leave_one_out, make_problem

import linreg_flax as lf

Z = np.float32([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8])
V = np.float32([4, 7, 8, 13, 14, 15, 23, 22, 27, 35, 34, 39])

ENTRY_POINTS = {
    "in memory": lambda X, y, ridge=0.0: lf.fit_closed_form(X, y, ridge=ridge),
    "stream": lambda X, y, ridge=0.0: lf.sufficient_stats(X, y).solve(ridge=ridge),
    "path": lambda X, y, ridge=0.0: lf.fit_ridge_cv(X, y, [ridge]).fit,
}
entry_points = pytest.mark.parametrize("solve", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


def tanh_features(n, d):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (n, 1))
    X = np.tanh(x * rng.normal(size=d) + rng.normal(size=d))
    return np.float32(X), np.float32(np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=n))


def compute_exact(X, y, ridge=0.0):
    return Exact(X, y, np.ones(len(X)), ridge, True)


@pytest.mark.slow
@entry_points
def test_ridge_on_smooth_features(solve):
    X, y = tanh_features(100, 32)
    assert relative_error(solve(X, y, 0.01).coef, compute_exact(X, y, 0.01).coef) < 1e-6


def test_a_penalised_fit_reports_the_rank_of_X():
    X, y = tanh_features(100, 32)
    values = np.linalg.svdvals((X - np.float64(X).mean(0)) / np.float64(X).std(0))
    rank = np.sum(values > 16 * np.finfo(np.float32).eps * values[0])
    assert [lf.fit_closed_form(X, y, ridge=ridge).rank for ridge in (0, 1e-9, 1)] == [rank] * 3


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(25, 64), (100, 32)])
def test_the_derivative_is_right_at_every_ridge(shape):
    X, y = tanh_features(*shape)
    g = np.float32(np.cos(np.arange(shape[1])))
    slope = jax.jit(jax.grad(lambda X, r: (lf.fit_closed_form(X, y, ridge=r).coef * g).sum()))
    for ridge in np.geomspace(1e-9, 10, 31, dtype=np.float32):
        assert (
            relative_error(slope(X, ridge), compute_exact(X, y, ridge).compute_gradients(g)[0])
            < 1e-4
        ), ridge


@pytest.mark.slow
@pytest.mark.parametrize("solve", list(ENTRY_POINTS.values())[:2], ids=list(ENTRY_POINTS)[:2])
def test_a_faint_ridge_on_a_full_set_of_dummies(solve):
    X = np.eye(3, dtype=np.float32)[np.arange(12) % 3]
    g = np.float32([1, 0, 0])
    slope = jax.jit(jax.grad(lambda y, ridge: (solve(X, y, ridge).coef * g).sum()))
    for ridge in np.float32([1e-30, 1e-8, 1e-3]):
        expected = (X[:, 0] - 1 / 3) / (4 + 6 * np.float64(ridge))
        assert_allclose(slope(V, ridge), expected, atol=1e-5)


@pytest.mark.slow
def test_the_path_keeps_its_digits_at_ridge_zero():
    X, y = make_problem(0, 5000, 8, condition=1000)
    assert (
        relative_error(lf.fit_ridge_cv(X, y, [0, 1]).coef_path[0], compute_exact(X, y).coef) < 2e-6
    )


def test_wide_data_with_one_large_cell():
    X, y = make_problem(0, 30, 120)
    X[10, 0] = 1e9
    fit = lf.fit_closed_form(X, y)
    assert fit.rank == 29 and compute_distance(fit.predict(X), y, y) < 1e-5


def with_outlier(value, cells=slice(None)):
    rng = np.random.default_rng(0)
    X = np.float32(rng.normal(size=(2000, 6)))
    y = np.float32(X.sum(1) + rng.normal(size=2000))
    X[5, cells] = value
    return X, y


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["in memory", "stream"])
def test_a_sentinel_row(entry):
    X, y = with_outlier(1e9)
    fit = ENTRY_POINTS[entry](X, y)
    right = compute_exact(X, y)
    assert fit.rank == 6 and relative_error(fit.coef, right.coef) < 1e-5
    assert_allclose(fit.predict(X)[6:], np.float64(right.predict(X[6:])), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("entry, value", [("in memory", 1e20), ("path", 1e9), ("path", 1e20)])
def test_a_row_too_extreme_to_resolve_is_named(entry, value):
    with pytest.raises(ValueError, match="at row 5"):
        ENTRY_POINTS[entry](*with_outlier(value))


@pytest.mark.slow
@pytest.mark.parametrize(
    "value, cells", [(99_999, np.s_[:]), (2000, np.s_[:]), (9999, 0), (1e9, 3)]
)
def test_leverage_near_one(value, cells):
    X, y = with_outlier(value, cells)
    right = compute_exact(X, y)
    assert_allclose(lf.fit_ridge_cv(X, y, [0.0]).loo_mse, right.loo_mse, rtol=1e-4)
    summary = lf.summarize(X, y, cov="HC3")
    stderr, fvalue = right.compute_inference("HC3")
    assert_allclose(
        np.r_[summary.stderr[1:], summary.fvalue], np.float64([*stderr, fvalue]), rtol=1e-3
    )


@pytest.mark.slow
@pytest.mark.parametrize("value, cells", [(99_999, np.s_[:]), (1e8, 0)])
def test_the_derivative_of_a_score_at_leverage_near_one(value, cells):
    X, y = with_outlier(value, cells)
    expected = (compute_exact(X, y, 0.501).loo_mse - compute_exact(X, y, 0.499).loo_mse) / 2e-3
    assert_allclose(slope_of_score(X, y, np.float32(0.5)), expected, 1e-3)


@jax.jit
def slope_of_score(X, y, ridge):
    return jax.grad(lambda ridge: lf.fit_ridge_cv(X, y, ridge[None]).loo_mse[0])(ridge)


def test_the_derivative_of_a_score_at_leverage_one():
    X, y = with_outlier(1, 0)
    X[6:, 0] = X[:5, 0] = 0
    y[5] = 100
    expected = (compute_exact(X, y, 2e-10).loo_mse - compute_exact(X, y, 1e-10).loo_mse) / 1e-10
    assert_allclose(slope_of_score(X, y, np.float32(0)), expected, 1e-2)


@pytest.mark.slow
def test_a_large_cell_beside_near_collinearity_is_not_leverage_one():
    X, y = with_outlier(1e8, 0)
    X[:, 2] = X[:, 1] + np.float32(1e-4) * X[:, 2]
    right = compute_exact(X, y)
    assert_allclose(lf.fit_ridge_cv(X, y, [0.0]).loo_mse, right.loo_mse, rtol=1e-2)
    stderr = np.float64(right.compute_inference("HC3")[0])
    assert_allclose(lf.summarize(X, y, cov="HC3").stderr[1:], stderr, rtol=1e-2)


def test_one_large_row_that_follows_the_model_makes_no_exact_fit():
    X, y = with_outlier(1e9, 0)
    y[5] = 1e9
    stderr = np.float64(compute_exact(X, y).compute_inference("classical")[0])
    assert_allclose(lf.summarize(X, y).stderr[1:], stderr, rtol=1e-2)


@pytest.mark.slow
def test_both_sides_of_high_leverage():
    for value in np.geomspace(20, 2000, 15):
        X = np.r_[Z[:11], np.float32(value)][:, None]
        assert_allclose(
            lf.fit_ridge_cv(X, V, [0, 1]).loo_mse,
            [leave_one_out(X, V, r) for r in (0, 1)],
            rtol=1e-5,
        )


def test_a_singular_robust_covariance_has_no_F():
    X = np.float32(np.c_[Z, np.arange(12) == 4, np.arange(12) == 11])
    summary = lf.summarize(X, V, cov="HC1")
    assert np.isnan(summary.fvalue) and np.isnan(summary.f_pvalue)
    theirs = sm.OLS(np.float64(V), sm.add_constant(np.float64(X))).fit(cov_type="HC1")
    assert_allclose(summary.stderr, theirs.bse, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["classical", "HC3"])
@pytest.mark.parametrize("slope", [3, 0.3])  # With the second, y itself is rounded.
def test_rounding_is_never_significant(cov, slope):
    for seed in range(60):
        X = np.float32(np.random.default_rng(seed).integers(0, 50, (12, 2)))
        summary = lf.summarize(X, np.float32(slope) * X[:, 0] + 7, cov=cov)
        assert np.isnan(summary.pvalue[2]) and summary.pvalue[1] == 0 == summary.residual_std
    assert "The fit is exact" in str(summary)


def test_faint_noise_is_not_rounding():
    X = np.float32(np.c_[Z, V])
    y = np.float32(3 * Z + 1e-4 * np.sin(np.arange(12)))
    assert_allclose(
        lf.summarize(X, y).stderr[1:],
        np.float64(compute_exact(X, y).compute_inference("classical")[0]),
        1e-4,
    )


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["classical", "HC3"])
@pytest.mark.parametrize(
    "X", [np.c_[np.ones(12), Z], np.c_[Z > 4, Z <= 4]], ids=["ones", "dummies"]
)
def test_a_constant_among_the_columns(cov, X):
    ours = lf.summarize(np.float32(X), V + 100, use_bias=False, cov=cov)
    theirs = sm.OLS(np.float64(V) + 100, sm.add_constant(np.float64(X[:, 1])))
    theirs = theirs.fit(cov_type="nonrobust" if cov == "classical" else cov, use_t=True)
    expected = theirs.rsquared, theirs.rsquared_adj, theirs.f_pvalue
    assert_allclose([ours.r2, ours.adjusted_r2, ours.f_pvalue], expected, rtol=1e-4)
    assert "uncentred" not in str(ours)


def test_without_a_constant_the_table_says_uncentred():
    assert "R² (uncentred)" in str(lf.summarize(np.c_[Z, Z**2], V, use_bias=False))


@pytest.mark.slow
@entry_points
@pytest.mark.parametrize("kind", [np.float64, np.int64])
def test_powers_of_years_on_the_host(solve, kind):
    t = kind(1990 + np.arange(200) % 31)[:, None]
    y = np.sin((t[:, 0] - 2005) / 5)
    expected = np.polyval(np.polyfit(t[:, 0] - 2005.0, y, 3), t[:, 0] - 2005.0)
    for X in (np.c_[t, t**2, t**3], lf.polynomial_features(t, 3)):
        fit = solve(X, y)
        assert fit.coef.dtype == np.float32 and compute_distance(fit.predict(X), expected, y) < 1e-6
    assert_allclose(lf.r2_score(y, fit.predict(X)), 0.9926, atol=1e-4)
    assert compute_distance(jax.jit(lambda fit: fit.predict(X))(fit), expected, y) < 1e-6


@entry_points
def test_timestamps_on_the_host(solve):
    rng = np.random.default_rng(0)
    start = 1.7e9 + rng.uniform(0, 3.2e7, 200)
    gap = rng.exponential(30, 200)
    X = np.c_[start, start + gap, rng.normal(size=200)]
    fit = solve(X, gap)
    assert fit.rank == 3 and compute_distance(fit.predict(X), gap, gap) < 1e-5


@entry_points
@pytest.mark.parametrize("offset", [1.7e9, 1e11])
def test_a_target_far_from_zero_on_the_host(solve, offset):
    X, y = make_problem(0, 200, 3, dtype=np.float64)
    y = (y + offset) - offset
    coef, intercept = least_squares(X, y)
    assert (
        compute_distance(solve(X, y + offset).predict(X) - offset, X @ coef + intercept, y) < 1e-5
    )


def test_intervals_on_the_host_keep_their_digits():
    t = 1990.0 + np.arange(200) % 31
    y = np.sin(t / 5) + 0.1 * np.cos(np.arange(200))
    X, centred = (lf.polynomial_features(x[:, None], 3) for x in (t, t - 2005))
    theirs = sm.OLS(y, sm.add_constant(centred)).fit().get_prediction().conf_int()
    assert_allclose(
        lf.summarize(X, y + 1e9).predict_interval(X, mean=True) - 1e9, theirs, atol=1e-5
    )


@pytest.mark.parametrize("library", [pd, pl])
def test_nanoseconds_beside_a_float_column(library):
    steps = np.arange(60)
    frame = library.DataFrame({"t": 1_700_000_000_000_000_000 + steps, "x": np.sin(steps)})
    y = 0.5 * steps + 2 * np.sin(steps)
    fit = lf.fit_closed_form(frame, y)
    assert_allclose(fit.coef, [0.5, 2], rtol=1e-6)
    assert compute_distance(fit.predict(frame), y, y) < 1e-6


def test_a_float64_sum_of_columns_far_from_zero_is_collinear():
    X, y = make_problem(0, 200, 2, dtype=np.float64)
    fit = lf.fit_closed_form(np.c_[X + 1e4, (X + 1e4).sum(1)], y)
    assert fit.rank == 2
    assert_allclose(fit.coef, least_squares(np.c_[X, X.sum(1)], y)[0], rtol=1e-5)


@pytest.mark.parametrize("library", [pd, pl])
def test_float32_shares_beside_integers_are_collinear(library):
    rng = np.random.default_rng(0)
    shares = np.float32(rng.dirichlet([2, 2, 2], 200))
    k = rng.integers(0, 9, 200)
    y = shares @ [1, 2, 3] + k + 0.1 * rng.normal(size=200)
    fit = lf.fit_closed_form(
        library.DataFrame({**dict(zip("abc", shares.T, strict=True)), "k": k}), y
    )
    assert_allclose(fit.coef, least_squares(np.c_[shares, k], y, rank=3)[0], atol=1e-5)


@pytest.mark.parametrize("kind", [bool, np.int8, np.float32])
def test_a_far_target_keeps_its_digits_beside_narrow_columns(kind):
    X = np.eye(4, 3, dtype=kind)[np.arange(200) % 4]
    y = 1.7e9 + 5.0 * (np.arange(200) % 4)
    assert_allclose(lf.fit_closed_form(X, y).predict(X) - y, 0, atol=1e-5)


def test_the_standardizer_keeps_host_digits():
    t = 1990.0 + np.arange(200) % 31
    X = lf.polynomial_features(t[:, None], 3)
    y = np.sin((t - 2005) / 5)
    Z = lf.Standardizer.fit(X).transform(X)
    assert_allclose(lf.r2_score(y, lf.fit_closed_form(Z, y).predict(Z)), 0.9926, atol=1e-4)
    scaler = lf.Standardizer.fit(y + 1.7e9)
    assert_allclose(scaler.inverse_transform(scaler.transform(y + 1.7e9)) - 1.7e9, y, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("row", [0, 7, 15])
def test_leave_one_out_on_wide_data_with_a_large_cell_and_no_bias(row):
    X, y = make_problem(0, 16, 40)
    X[row, 3] = 1e9
    w = np.ones(16, np.float32)
    ridges = (0.0, 1e-4, 1e-2, 1.0)
    expected = [Exact(X, y, w, ridge, False).loo_mse for ridge in ridges]
    assert_allclose(
        lf.fit_ridge_cv(X, y, ridges, weights=w, use_bias=False).loo_mse, expected, 1e-2
    )
