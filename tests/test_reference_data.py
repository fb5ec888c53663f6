"""Real tables in float32, and NIST's certified values in float64."""

import numpy as np
import pytest
import tables
from numpy.testing import assert_allclose
from reference import compute_distance, compute_predictions
from sklearn.model_selection import train_test_split

import linreg_flax as lf

pytestmark = [pytest.mark.optimized, pytest.mark.slow]


@pytest.mark.parametrize("name", tables.TABLES)
def test_both_solvers_on_raw_columns(name):
    X, y = tables.read_table(name)
    best = compute_predictions(X, y)
    assert compute_distance(lf.fit_closed_form(X, y).predict(X), best, y) < 1e-5
    descent = lf.fit_sgd(X, y)
    assert (
        descent.history.epochs <= 20 and compute_distance(descent.predict(X), best, y) ** 2 < 1e-6
    )


def test_california_validation_scores():
    X, X_new, y, y_new = train_test_split(*tables.read_table("california"), random_state=42)
    assert_allclose(lf.rmse(y_new, lf.fit_closed_form(X, y).predict(X_new)), 68_639.47, rtol=1e-4)
    assert_allclose(lf.r2_score(y_new, lf.fit_sgd(X, y).predict(X_new)), 0.656798, atol=0.002)


@pytest.mark.parametrize("name", ["california", "housing"])
def test_a_stream_of_1000_chunks(name):
    X, y = tables.read_table(name)
    stats = lf.SufficientStats.empty(X.shape[1])
    for rows in np.array_split(np.arange(len(X)), 1000):
        stats = stats.merge(lf.sufficient_stats(X[rows], y[rows]))
    fit = stats.solve()
    assert fit.rank == X.shape[1] - (name == "housing")
    assert compute_distance(fit.predict(X), compute_predictions(X, y), y) < 1e-4


def test_nist_coefficients_and_deviations(x64):
    digits = {}
    for name in tables.NIST:
        X, y, use_bias, estimates, deviations = tables.read_nist(name)
        fit = lf.fit_closed_form(X, y, use_bias=use_bias)
        digits[name] = tables.correct_digits(
            np.r_[fit.intercept, fit.coef][1 - use_bias :], estimates
        )
        if deviations.all():
            stderr = lf.summarize(X, y, use_bias=use_bias).stderr
            assert tables.correct_digits(stderr, deviations) >= 6, name
    assert min(digits.values()) >= 7, digits
    assert np.mean(list(digits.values())) >= 11, digits


def test_advertising_matches_the_book():
    s = lf.summarize(*tables.read_table("advertising"))
    assert_allclose(s.estimate, [2.939, 0.046, 0.189, -0.001], atol=5e-4)
    assert_allclose(s.stderr, [0.3119, 0.0014, 0.0086, 0.0059], atol=5e-5)
    assert_allclose(s.tvalue, [9.42, 32.81, 21.89, -0.18], atol=5e-3)
    assert_allclose(s.pvalue[3], 0.8599, atol=5e-5)
    assert (round(float(s.residual_std), 2), round(float(s.r2), 3)) == (1.69, 0.897)
    assert round(float(s.fvalue)) == 570
