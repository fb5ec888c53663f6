"""Polynomial features, the standardizer, metrics and synthetic data."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import get_tolerance, least_squares, make_problem, some_weights
from sklearn import metrics
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import linreg_flax as lf


@pytest.mark.parametrize("n, d, degree", [(7, 1, 5), (7, 3, 1), (40_001, 3, 3), (7, 40, 2)])
def test_polynomial_features_match_scikit_learn(dtype, n, d, degree):
    X = make_problem(0, n, d, dtype=dtype)[0]
    names = [f"v{j}" for j in range(d)]
    theirs = PolynomialFeatures(degree, include_bias=False).fit(X)
    assert_allclose(
        lf.polynomial_features(X, degree), theirs.transform(X), rtol=get_tolerance(dtype)
    )
    expected = [name.replace(" ", "*") for name in theirs.get_feature_names_out(names)]
    assert lf.polynomial_names(names, degree) == expected


def test_integer_powers_do_not_wrap():
    assert_allclose(lf.polynomial_features(np.int8([[100]]), 5)[0, -1], 1e10, rtol=1e-6)


@pytest.mark.parametrize(
    "shape, degree, count",
    [((2, 100), 5, "96560645"), ((10**6, 100), 2, "5150"), ((2, 1), 10**9, "1000000000")],
)
def test_a_huge_expansion_is_refused_with_its_size(shape, degree, count):
    with pytest.raises(ValueError, match=f"{count} columns"):
        lf.polynomial_features(np.broadcast_to(np.float32(1), shape), degree)


@pytest.mark.parametrize("n", [50, 40_001])
def test_the_standardizer_matches_scikit_learn(dtype, n):
    X, y = make_problem(0, n, 3, dtype=dtype)
    X = (X + 3) * np.array([1e-30, 1, 1e30], dtype)
    w = some_weights(0, n, dtype)
    scaler = lf.Standardizer.fit(X, weights=w)
    scale = np.array([1e-30, 1, 1e30])
    theirs = StandardScaler().fit(X / scale, sample_weight=np.float64(w))
    assert_allclose(scaler.mean, theirs.mean_ * scale, rtol=get_tolerance(dtype))
    assert_allclose(scaler.scale, theirs.scale_ * scale, rtol=get_tolerance(dtype))
    assert_allclose(scaler.transform(X), theirs.transform(X / scale), atol=get_tolerance(dtype))
    back = scaler.inverse_transform(scaler.transform(X))
    assert_allclose(np.float64(back) / scale, X / scale, atol=get_tolerance(dtype))
    assert_allclose(lf.Standardizer.fit(y).transform(y), (y - y.mean()) / y.std(), atol=1e-5)


def test_the_standardizer_keeps_digits_at_large_offsets():
    x = 1.7e9 + np.arange(60)
    assert_allclose(lf.Standardizer.fit(x).transform(x), (x - x.mean()) / x.std(), atol=1e-6)


def test_host_rows_of_several_chunks_keep_their_digits():
    steps = np.arange(100_001)[:, None] * [1, -2]
    scaler = lf.Standardizer.fit(times := 1_700_000_000_123_456_789 + steps)
    expected = (steps - steps.mean(0)) / steps.std(0)
    assert_allclose(scaler.transform(times), expected, atol=1e-6)
    assert_allclose(scaler.inverse_transform(expected), times, rtol=1e-15)
    expected = PolynomialFeatures(2, include_bias=False).fit_transform(steps)
    assert_allclose(lf.polynomial_features(steps[None], 2), expected[None], rtol=1e-15)


@pytest.mark.parametrize("n, k", [(30, None), (40_001, 3)])
def test_metrics_match_scikit_learn(dtype, n, k):
    y = make_problem(0, n, k=k, dtype=dtype)[1]
    noise = make_problem(1, n, k=k, dtype=dtype)[1]
    pred = y + noise / 3
    w = some_weights(0, n, dtype)
    exact = partial(np.asfortranarray, dtype=np.float64)  # NumPy then adds the rows pairwise.
    arguments = dict(y_true=exact(y), y_pred=exact(pred), sample_weight=exact(w))
    error = metrics.mean_squared_error(**arguments)
    r2 = metrics.r2_score(**arguments)
    pred[w == 0] = np.nan
    got = [score(y, pred, weights=w) for score in (lf.mse, lf.rmse, lf.r2_score)]
    assert_allclose(got, [error, error**0.5, r2], rtol=get_tolerance(dtype))


def test_metrics_never_broadcast():
    assert lf.mse([0, 1, 2], [[0], [1], [2]]) == 0 == lf.rmse([[0], [1], [2]], [0, 1, 2])
    with pytest.raises(ValueError, match="must match"):
        lf.mse([0, 1, 2], np.ones((3, 3)))


def test_metrics_at_extremes():
    y = np.array([0.0, 2])
    pred = np.array([0.0, 1])
    for scale, offset in ((1e-30, 0), (1e30, 0), (1, 1e12)):
        arguments = y * scale + offset, pred * scale + offset
        assert_allclose(lf.rmse(*arguments), scale * 0.5**0.5, rtol=1e-6)
        assert_allclose(lf.r2_score(*arguments), 0.5, rtol=1e-6)
    constant = np.full(1000, 0.1, np.float32)
    assert (lf.r2_score(constant, constant), lf.r2_score(constant, 2 * constant)) == (1, 0)
    with pytest.raises(ValueError, match="pred holds NaN"):
        lf.mse(y, [0, np.nan])
    assert np.isnan(jax.jit(lf.mse)(y, np.array([0, np.nan])))


@pytest.mark.parametrize("scale", [1e-30, 1e-21, 1e-10, 1e-9, 1e9, 1e10, 1e19, 1e30])
def test_metrics_of_one_target_whose_squares_near_float32s_limits(scale):
    y, noise = (make_problem(seed, 30, k=2)[1] * np.float32([1, scale]) for seed in (0, 1))
    pred = y + noise / 3
    exact = np.float64(y), np.float64(pred)
    assert_allclose(lf.rmse(y, pred), metrics.mean_squared_error(*exact) ** 0.5, rtol=1e-6)
    assert_allclose(lf.r2_score(y, pred), metrics.r2_score(*exact), rtol=1e-6)


def test_make_regression():
    X, y, true = lf.make_regression(jax.random.key(0), 20_000, 3, noise=2.0)
    coef, intercept = least_squares(X, y)
    assert_allclose(np.r_[coef, intercept], np.r_[true["kernel"][:, 0], true["bias"]], atol=0.06)
    assert_allclose(np.std(np.asarray(y) - np.asarray(X) @ coef), 2, rtol=0.03)


@pytest.mark.parametrize("shape", [(4, 5, 3), (4, 5), (2, 2, 5, 1)])
def test_metrics_join_the_leading_axes(shape):
    rng = np.random.default_rng(0)
    y, pred = np.float32(rng.normal(size=(2, *shape)))
    weights = np.float32(rng.uniform(size=shape[: max(len(shape) - 1, 2)]) > 0.3)
    rows = [np.float64(part).reshape(weights.size, -1)[weights.ravel() > 0] for part in (y, pred)]
    errors = ((rows[0] - rows[1]) ** 2).mean(0)
    expected = errors.mean(), errors.mean() ** 0.5, (1 - errors / rows[0].var(0)).mean()
    actual = [metric(y, pred, weights=weights) for metric in (lf.mse, lf.rmse, lf.r2_score)]
    assert_allclose(actual, expected, rtol=1e-5)
    assert_allclose(jax.jit(lf.mse)(y, pred), np.mean((y - pred) ** 2), rtol=1e-5)
    with pytest.raises(ValueError, match="must match"):
        lf.mse(y, pred.swapaxes(-1, -2), weights=weights)
