"""Derivatives against finite differences of float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import (
    compute_objective,
    least_squares,
    leave_one_out,
    make_problem,
    slope_along,
    some_weights,
)

import linreg_flax as lf


def in_memory(X, y, ridge, w, use_bias):
    return lf.fit_closed_form(X, y, ridge=ridge, weights=w, use_bias=use_bias)


def fit_stream(X, y, ridge, w, use_bias):
    def add_chunk(stats, chunk):
        return stats.merge(lf.sufficient_stats(*chunk[:2], weights=chunk[2])), None

    empty = lf.SufficientStats.empty(
        X.shape[1], num_targets=y.shape[1] if y.ndim == 2 else None, dtype=X.dtype
    )
    chunks = [part.reshape(2, -1, *part.shape[1:]) for part in (X, y, w)]
    return jax.lax.scan(add_chunk, empty, chunks)[0].solve(ridge=ridge, use_bias=use_bias)


def path_through(point, seed=5):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=np.shape(p)) for p in point]


@functools.cache
def derivatives_of(ours, order):
    """Slopes along a direction, in forward and in reverse mode, and then curvatures in both."""

    def compute_reverse(point, direction):
        value, grads = jax.value_and_grad(lambda point: ours(*point))(point)
        return value, sum(jnp.sum(g * step) for g, step in zip(grads, direction, strict=True))

    def compute_all(point, direction):
        if order == 1:
            return [(jax.jvp(ours, point, direction)[1], compute_reverse(point, direction)[1])]
        (_, slope), (forward, bend) = jax.jvp(
            lambda p: compute_reverse(p, direction), (point,), (direction,)
        )
        twice = jax.grad(lambda point: compute_reverse(point, direction)[1])(point)
        twice = sum(jnp.sum(g * step) for g, step in zip(twice, direction, strict=True))
        return [(forward, slope), (bend, twice)]

    return jax.jit(compute_all)


def assert_derivatives(ours, theirs, point, direction, dtype, order=2):
    """For scalar functions of the same arrays."""
    arrays = (tuple(jnp.asarray(a, dtype) for a in part) for part in (point, direction))
    found = derivatives_of(ours, order)(*arrays)
    rtol = 1e-3 if dtype == np.float32 else 1e-5
    assert_allclose(found[0], slope_along(theirs, point, direction), rtol=rtol)
    if order == 2:
        compute_slope = lambda *p: slope_along(theirs, p, direction, 3e-5)  # noqa: E731
        assert_allclose(found[1], slope_along(compute_slope, point, direction, 3e-5), rtol=3 * rtol)


TALL = (12, 5)
WIDE = (5, 9)
CASES = {  # shape, rank, ridge, whether the direction keeps the rank
    "tall": (TALL, 5, 0.3, True),
    "tall without ridge": (TALL, 5, 0.0, True),
    "deficient": (TALL, 2, 0.0, True),
    "tall through a change of rank": (TALL, 2, 0.3, False),
    "wide": (WIDE, 5, 0.0, True),
    "wide with ridge": (WIDE, 5, 0.3, True),
    "wide with a faint ridge": (WIDE, 5, 1e-9, True),
    "wide and deficient": (WIDE, 2, 0.0, True),
    "wide through a change of rank": (WIDE, 2, 0.3, False),
}


def mix_outputs(d):
    return np.random.default_rng(1).normal(size=(d + 1, 2))


@functools.cache
def of_factors(solve, use_bias):
    """X is a product of two factors, so that a direction can keep its rank."""

    def compute_actual(left, right, y, ridge, w):
        fit = solve(jnp.matmul(left, right, precision="highest"), y, ridge, w, use_bias)
        return jnp.sum(
            jnp.vstack([fit.coef, fit.intercept]) * mix_outputs(len(fit.coef)).astype(y.dtype)
        )

    return compute_actual


@pytest.mark.parametrize(
    "solve, case",
    [*((in_memory, case) for case in CASES), *((fit_stream, case) for case in list(CASES)[:4])],
)
def test_closed_form(dtype, solve, case):
    (n, d), rank, ridge, keeps_rank = CASES[case]
    use_bias = (dtype == np.float32) == (solve is in_memory)  # Each type takes one of the two.
    rng = np.random.default_rng(0)
    used = np.arange(5) < rank
    left = rng.integers(-9, 10, (n, 5)) / 4 * used
    right = rng.integers(-9, 10, (5, d)) / 8
    point = left, right, rng.normal(size=(n, 2)), np.float64(ridge), some_weights(0, n, float, 0)
    direction = path_through(point)
    direction[0] *= used | (not keeps_rank)

    def compute_expected(left, right, y, ridge, w):
        most = min(rank if keeps_rank else 5, n - use_bias)
        return np.sum(
            np.vstack(least_squares(left @ right, y, ridge, w, use_bias, most)) * mix_outputs(d)
        )

    assert_derivatives(of_factors(solve, use_bias), compute_expected, point, direction, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(12, 3), (5, 9)])
def test_a_finite_row_of_weight_zero_keeps_its_one_sided_derivative(x64, shape):
    X, y = make_problem(0, *shape, dtype=float)
    w = np.r_[0, np.ones(len(X) - 1)]
    nudge = 1e-7 * np.eye(len(X))[0]
    got = jax.grad(lambda w: lf.fit_closed_form(X, y, weights=w, ridge=0.5).coef.sum())(w)[0]
    expected = (least_squares(X, y, 0.5, w + nudge)[0] - least_squares(X, y, 0.5, w)[0]).sum()
    assert_allclose(got, expected / 1e-7, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, dtype", [((12, 3), "float32"), ((5, 9), "float64")], indirect=["dtype"]
)
def test_leave_one_out(dtype, shape):
    X, y = make_problem(0, *shape, dtype=float)
    point = X, y, some_weights(0, len(X), float, 0), np.array([0.1, 2.0])

    def compute_actual(X, y, w, ridges):
        cv = lf.fit_ridge_cv(X, y, ridges, weights=w)
        return cv.loo_mse.sum() + cv.coef_path.sum()

    def compute_expected(X, y, w, ridges):
        return sum(leave_one_out(X, y, r, w) + least_squares(X, y, r, w)[0].sum() for r in ridges)

    assert_derivatives(compute_actual, compute_expected, point, path_through(point), dtype, order=1)


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["classical", "HC3"])
def test_summary(x64, cov):
    import statsmodels.api as sm

    X, y = make_problem(0, 12, 3, dtype=float, noise=3)
    point = X, y, some_weights(0, 12, float, 0)

    def compute_actual(X, y, w):
        s = lf.summarize(X, y, weights=w, cov=cov)
        return (
            s.stderr.sum() + s.pvalue.sum() + s.r2 + s.fvalue + s.residual_std + s.conf_int().sum()
        )

    def compute_expected(X, y, w):
        kind = "nonrobust" if cov == "classical" else cov
        s = sm.WLS(y, sm.add_constant(X), w).fit(cov_type=kind, use_t=True)
        return (
            s.bse.sum()
            + s.pvalues.sum()
            + s.rsquared
            + s.fvalue
            + s.scale**0.5
            + s.conf_int().sum()
        )

    assert_derivatives(
        compute_actual, compute_expected, point, path_through(point), np.float64, order=1
    )


@pytest.mark.slow
def test_standardizer_and_metrics(dtype):
    X, y = make_problem(0, 12, 3, dtype=float)
    point = X, y, some_weights(0, 12, float, 0)

    def compute_actual(X, y, w):
        z = lf.Standardizer.fit(X, weights=w).transform(X)[:, 0]
        return sum(score(y, z, weights=w) for score in (lf.mse, lf.rmse, lf.r2_score))

    def compute_expected(X, y, w):
        z = (X[:, 0] - np.average(X[:, 0], weights=w)) / np.cov(X[:, 0], aweights=w, ddof=0) ** 0.5
        error = np.average((y - z) ** 2, weights=w)
        return error + error**0.5 + 1 - error / np.cov(y, aweights=w, ddof=0)

    assert_derivatives(compute_actual, compute_expected, point, path_through(point), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("solve", [in_memory, fit_stream])
@pytest.mark.oldest
def test_one_argument_alone_through_predictions_for_a_masked_nan_row(solve):
    X, y = make_problem(0, 12, 3)
    w = np.float32(np.arange(12) > 0)
    X[0] = np.nan
    y[0] = np.nan

    def compute_actual(ridge):
        return lf.mse(y, solve(X, y, ridge, w, True).predict(X), weights=w)

    def compute_expected(ridge):
        return compute_objective(X[1:], y[1:], *least_squares(X, y, ridge, w))

    assert_allclose(
        jax.grad(compute_actual)(0.5), slope_along(compute_expected, [0.5], [1]), rtol=1e-4
    )


def test_standardizing_a_masked_nan_row():
    X = make_problem(0, 12, 3)[0]
    w = np.float32(np.arange(12) > 0)
    X[0] = np.nan

    def compute_actual(w):
        scaler = lf.Standardizer.fit(X, weights=w)
        return (scaler.transform(X) + scaler.inverse_transform(X))[1].sum()

    def compute_expected(w):
        mean = np.average(X[1:], 0, w)
        scale = np.average((X[1:] - mean) ** 2, 0, w) ** 0.5
        return np.sum((X[1] - mean) / scale + X[1] * scale + mean)

    expected = [slope_along(compute_expected, [np.ones(11)], [step]) for step in np.eye(11)]
    assert_allclose(jax.grad(compute_actual)(w), [0, *expected], atol=1e-5)
