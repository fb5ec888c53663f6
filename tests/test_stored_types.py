"""Every type that a release stored opens, and can go on being used.

`stored/write_all_types.py` wrote the files. Expected values come from float64 NumPy.
"""

import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from flax import serialization
from numpy.testing import assert_allclose
from reference import least_squares, leave_one_out
from scipy.stats import t as student_t
from sklearn.linear_model import Lasso
from stored.write_all_types import GROUPS, LASSOS, RIDGES, make_data

import linreg_flax as lf

REORDERED = ["c", "a", "b"]
TEMPLATES = {
    lf.Fit: lambda: lf.fit_closed_form(np.float32([[0], [1]]), np.float32([0, 1])),
    lf.SufficientStats: lambda: lf.SufficientStats.empty(3),
    lf.Posterior: lambda: lf.Posterior.prior(3),
}


@pytest.fixture(params=[2, 3], ids="format {}".format)
def load_result(request, dtype):
    """Load a result by name, and check that every way of storing it gives the same arrays."""
    path = Path(__file__).with_name("stored") / f"format_{request.param}_all_types.msgpack"
    stored = serialization.msgpack_restore(path.read_bytes())

    def load_entry(name):
        entry = stored[f"{name} {dtype}"]
        result = pickle.loads(entry["pickle"])
        if "dict" in entry:
            chex.assert_trees_all_equal(type(result).from_dict(entry["dict"]), result)
            # Before format 3, the bytes have no names and take the template's.
            template = result if request.param == 2 else TEMPLATES[type(result)]()
            chex.assert_trees_all_equal(serialization.from_bytes(template, entry["bytes"]), result)
        elif "bytes" in entry:
            chex.assert_trees_all_equal(serialization.from_bytes(result, entry["bytes"]), result)
        return result

    return load_entry


def assert_predictions_match(model, X, y, weights, atol=1e-4, **options):
    coef, intercept = least_squares(X, y, weights=weights, **options)
    assert_allclose(model.predict(X[REORDERED]), X.to_numpy(float) @ coef + intercept, atol=atol)


def test_fits(load_result, dtype):
    X, y, weights = make_data(dtype)
    fit = load_result("fit")
    assert fit.equation().startswith("price = ") and fit.rank == 3
    assert_predictions_match(fit, X, y, weights)
    assert_predictions_match(load_result("fit without bias"), X, y, weights, use_bias=False)
    sgd_fit = load_result("sgd fit")
    assert_predictions_match(sgd_fit, X, y, weights, atol=1e-2)
    assert sgd_fit.history.schedule(0) == sgd_fit.history.learning_rate[0] > 0
    expected = [least_squares(X[g:40:2], y[g:40:2], weights=weights[g:40:2])[0] for g in (0, 1)]
    assert_allclose(load_result("stacked fits").coef, expected, rtol=1e-5)


@pytest.mark.slow
def test_sufficient_stats_take_more_rows(load_result, dtype):
    X, y, weights = make_data(dtype)
    rest = X[REORDERED][40:], y[40:]
    stats = load_result("stats").merge(lf.sufficient_stats(*rest, weights=weights[40:]))
    assert stats.count == 60
    assert_predictions_match(stats.solve(), X, y, weights)
    more = lf.sufficient_stats(*rest, weights=weights[40:], groups=GROUPS[40:] % 2)
    stack = load_result("stacked stats").merge(more)
    expected = [least_squares(X[g::2], y[g::2], weights=weights[g::2])[0] for g in (0, 1)]
    assert_allclose(stack.solve().coef, expected, rtol=1e-5)
    assert_predictions_match(stack.total().solve(), X, y, weights)


@pytest.mark.parametrize("use_bias", [True, False])
def test_posterior_takes_more_rows(load_result, dtype, use_bias):
    X, y, weights = make_data(dtype)
    posterior = load_result("posterior" if use_bias else "posterior without bias")
    posterior = posterior.update(X[REORDERED][40:], y[40:], weights=weights[40:])
    assert_predictions_match(posterior, X, y, weights, ridge=4 / weights.sum(), use_bias=use_bias)
    design = np.c_[X.to_numpy(float), np.ones((60, int(use_bias)))]
    precision = design.T * weights @ design + np.diag([2, 2, 2, 0][: 3 + use_bias])
    expected = (design * np.linalg.solve(precision, design.T).T).sum(1)
    assert_allclose(posterior.variance(X), expected, rtol=1e-5)


def test_cross_validation_results(load_result, dtype):
    X, y, weights = make_data(dtype)
    X_array = X.to_numpy(float)
    y_array = y.to_numpy(float)
    path = [least_squares(X, y, ridge, weights)[0] for ridge in RIDGES]
    errors = [leave_one_out(X_array, y_array, ridge, weights) for ridge in RIDGES]
    for cv in (load_result("ridge cv"), load_result("factored ridge cv")):
        assert_allclose(cv.coef_path[:3], path, rtol=1e-5)
        assert_allclose(cv.loo_mse[:3], errors, rtol=1e-4)
        assert_predictions_match(cv.fit, X, y, weights, ridge=float(cv.ridge))
    wide_path = [least_squares(X[:2], y[:2], ridge)[0] for ridge in RIDGES[1:]]
    assert_allclose(load_result("factored wide ridge cv").coef_path, wide_path, rtol=1e-5)
    cv = load_result("lasso cv")
    models = [Lasso(lasso / 2, tol=1e-10).fit(X_array, y_array, weights) for lasso in LASSOS]
    assert_allclose(cv.coef_path, [model.coef_ for model in models], atol=1e-5)
    assert_allclose(cv.fit.predict(X[REORDERED]), models[1].predict(X_array), atol=1e-4)


@pytest.mark.parametrize("name", ["summary", "cluster summary"])
def test_summaries(load_result, dtype, name):
    X, y, weights = make_data(dtype)
    model = sm.WLS(y.to_numpy(float), sm.add_constant(X.to_numpy(float)), np.float64(weights))
    options = {} if name == "summary" else dict(cov_type="cluster", cov_kwds={"groups": GROUPS})
    expected = model.fit(use_t=True, **options)
    summary = load_result(name)
    assert_allclose(summary.covariance, expected.cov_params(), rtol=1e-4)
    assert_allclose(summary.conf_int(), expected.conf_int(), rtol=1e-4)
    intervals = summary.predict_interval(X[REORDERED], mean=True)
    quantile = student_t.ppf(0.975, 56 if name == "summary" else 5)
    half_widths = np.outer(expected.get_prediction().se_mean, [-quantile, quantile])
    assert_allclose(intervals, expected.fittedvalues[:, None] + half_widths, atol=1e-4)
    assert "Least squares for price" in str(summary)


def test_standardizer(load_result, dtype):
    X, _, weights = make_data(dtype)
    centered = X.to_numpy(float) - np.average(X.to_numpy(float), 0, weights)
    expected = centered / np.average(centered**2, 0, weights) ** 0.5
    assert_allclose(load_result("standardizer").transform(X[REORDERED]), expected, atol=1e-5)


def test_estimator_takes_more_rows(load_result, dtype):
    X, y, weights = make_data(dtype)
    estimator = load_result("estimator").partial_fit(X[40:], y[40:], weights[40:])
    coef, intercept = least_squares(X, y, 4 / weights.sum(), weights)
    assert_allclose(estimator.predict(X), X.to_numpy(float) @ coef + intercept, atol=1e-4)


@pytest.mark.slow
def test_flax_bytes_keep_column_names():
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
    y = 3 * X["a"].to_numpy()
    swapped = X[["b", "a"]]

    def restore_entry(template, result):
        return serialization.from_bytes({"key": template}, serialization.to_bytes({"key": result}))[
            "key"
        ]

    stats = restore_entry(lf.SufficientStats.empty(2), lf.sufficient_stats(X, y))
    assert_allclose(stats.merge(lf.sufficient_stats(swapped, y)).solve().coef, [3, 0], atol=1e-6)
    posterior = restore_entry(lf.Posterior.prior(2), lf.Posterior.prior(2, alpha=0.0).update(X, y))
    assert_allclose(posterior.update(swapped, y).fit.coef, [3, 0], atol=1e-6)
    fit = restore_entry(lf.fit_closed_form(swapped, y), lf.fit_closed_form(X, y))
    assert_allclose(fit.predict(swapped), y, atol=1e-6)
    scaler = restore_entry(lf.Standardizer.fit(X.to_numpy()), lf.Standardizer.fit(X))
    assert_allclose(scaler.transform(swapped), (X - X.mean()) / X.std(ddof=0), atol=1e-6)


@pytest.mark.parametrize("name", ["fit", "sgd fit", "stats", "posterior"])
@pytest.mark.parametrize("damage", [None, "text", []], ids=repr)
@pytest.mark.parametrize("dtype", ["float32"], indirect=True)
def test_a_damaged_entry_is_named(load_result, name, damage):
    result = load_result(name)
    whole = result.to_dict()
    for key, value in whole.items():
        parts = [value | {part: damage} for part in value] if isinstance(value, dict) else []
        for damaged in [damage, *parts]:
            with pytest.raises(ValueError, match=f"damaged.*{key}"):
                type(result).from_dict(whole | {key: damaged})
            with pytest.raises(ValueError, match=f"damaged.*{key}"):
                serialization.from_state_dict(result, whole | {key: damaged})


def test_stacked_state_dicts_restore_to_stacked_fits():
    fits = [lf.fit_closed_form([[0], [1]], [1, slope + 1]) for slope in (2, 3)]
    stacked = jax.tree.map(
        lambda *leaves: np.stack(leaves), *map(serialization.to_state_dict, fits)
    )
    assert_allclose(serialization.from_state_dict(fits[0], stacked).coef, [[2], [3]], rtol=1e-6)


def test_a_loaded_fit_does_not_alias_the_stored_arrays():
    stored = jax.tree.map(np.array, lf.fit_closed_form([[0], [1]], [1, 3]).to_dict())
    fit = lf.Fit.from_dict(stored)
    stored["kernel"][:] = 0
    assert fit.coef == 2
