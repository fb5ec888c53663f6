"""`predict_leave_one_out` and `compute_leverage`, against refits and statsmodels."""

import jax
import numpy as np
import pytest
import statsmodels.api as sm
from exact import Exact
from numpy.testing import assert_allclose
from reference import least_squares, make_problem, slope_along, some_weights
from test_differential import EXTREME, RIDGES, on_every_family, parametrize_setups

import linreg_flax as lf


def refit_rows(X, y, ridge, weights, use_bias=True):
    """Solve the penalized rows by least squares, once without each row."""
    X, y, weights = map(np.float64, (X, y, weights))
    penalty = np.diag(np.sqrt(np.broadcast_to(ridge, X.shape[1]) * weights.sum() / 2))
    predictions = []
    for row in range(len(X)):
        others = weights * (np.arange(len(X)) != row)
        x_mean, y_mean = (use_bias * (others @ part) / others.sum() for part in (X, y))
        roots = np.sqrt(others)
        coef = np.linalg.lstsq(
            np.r_[roots[:, None] * (X - x_mean), penalty],
            np.r_[roots * (y - y_mean), np.zeros(len(penalty))],
            1e-12,
        )[0]
        predictions.append(y_mean + (X[row] - x_mean) @ coef)
    return np.array(predictions)


def compute_expected_leverage(X, ridge, weights, use_bias=True):
    coef, intercept = least_squares(X, np.eye(len(X)), ridge, weights, use_bias)
    return np.diag(X @ coef + intercept)


@pytest.mark.slow
@pytest.mark.parametrize("shape, use_bias", [((25, 4), True), ((25, 4), False), ((8, 20), True)])
def test_predictions_and_leverages_equal_refits(shape, use_bias):
    X, y = make_problem(0, *shape)
    weights = some_weights(0, len(X))
    weights[1] = 0
    options = dict(weights=weights, use_bias=use_bias)
    for ridge in (0.0, 0.3):
        assert_allclose(
            lf.compute_leverage(X, ridge=ridge, **options),
            compute_expected_leverage(X, ridge, **options),
            atol=1e-6,
        )
    for ridge in (0.0, 0.3, np.linspace(0.1, 2, shape[1])):
        assert_allclose(
            lf.predict_leave_one_out(X, y, ridge=ridge, **options),
            refit_rows(X, y, ridge, **options),
            atol=1e-5,
        )


def test_a_ridge_for_each_target():
    X, y = make_problem(0, 25, 4, k=2)
    expected = np.transpose(
        [refit_rows(X, y[:, j], ridge, np.ones(25)) for j, ridge in enumerate([0, 2])]
    )
    assert_allclose(lf.predict_leave_one_out(X, y, ridge=[0, 2]), expected, atol=1e-5)


@pytest.mark.slow
def test_equals_statsmodels_with_the_digits_of_host_float64():
    X, y = make_problem(0, 40, 3, dtype=np.float64)
    influence = sm.OLS(y, sm.add_constant(X)).fit().get_influence()
    assert_allclose(lf.compute_leverage(X + 1e6), influence.hat_matrix_diag, rtol=1e-6)
    assert_allclose(
        lf.predict_leave_one_out(X + 1e6, y + 1e6) - 1e6, y - influence.resid_press, atol=1e-6
    )


def test_leverage_at_and_near_one():
    X, y = make_problem(0, 30, 4)
    X[:, 0] = np.arange(30) == 3
    X[7, 1] = 1e7
    y[7] = 3
    assert_allclose(
        lf.predict_leave_one_out(X, y), refit_rows(X, y, 0, np.ones(30)), rtol=1e-5, atol=1e-5
    )
    assert_allclose(np.asarray(lf.compute_leverage(X))[[3, 7]], 1)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(20, 3), (6, 10)])
def test_derivatives_in_every_argument(shape):
    X, y = make_problem(0, *shape)
    point = X, y, np.float32(0.3), some_weights(0, len(X), zeros=0)
    rng = np.random.default_rng(0)
    direction = [rng.normal(size=np.shape(part)) for part in point]
    cotangent = np.float32(rng.normal(size=len(X)))

    def compute_loss(X, y, ridge, weights):
        options = dict(ridge=ridge, weights=weights)
        return cotangent @ (
            lf.predict_leave_one_out(X, y, **options) + 3 * lf.compute_leverage(X, **options)
        )

    def compute_expected(X, y, ridge, weights):
        return cotangent @ (
            refit_rows(X, y, ridge, weights) + 3 * compute_expected_leverage(X, ridge, weights)
        )

    gradients = jax.jit(jax.grad(compute_loss, range(4)))(*point)
    assert_allclose(
        sum(map(np.vdot, gradients, direction)),
        slope_along(compute_expected, point, direction),
        rtol=1e-4,
    )


@pytest.mark.slow
def test_invalid_input():
    X, y = make_problem(0, 25, 4)
    with pytest.raises(ValueError, match="two rows"):
        lf.predict_leave_one_out(X, y, weights=np.float32(np.arange(25) == 0))
    X[3, 1] = np.nan
    with pytest.raises(ValueError, match="row 3, column 1"):
        lf.compute_leverage(X)
    assert np.isnan(jax.jit(lf.predict_leave_one_out)(X, y)).all()


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_setups(("tall", "float32", True), ("wide", "float32", True))
@on_every_family
def test_every_family(setup, family, X, y, weights):
    for ridge in RIDGES:
        exact = Exact(X, y, weights, setup.dtype(ridge), setup.use_bias)
        if not exact.is_covered:
            continue
        options = dict(ridge=ridge, weights=weights, use_bias=setup.use_bias)
        leverage = np.asarray(lf.compute_leverage(X, **options))
        assert_allclose(leverage[weights > 0], np.float64(exact.leverage), atol=1e-5)
        try:
            errors = (y - np.asarray(lf.predict_leave_one_out(X, y, **options)))[weights > 0]
        except ValueError:
            assert family in EXTREME[1:] and X.max() > 1e5
            continue
        expected = np.float64(exact.left_out_errors)
        assert_allclose(errors, expected, rtol=1e-2, atol=1e-4 * np.abs(y).max())


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(25, 4), (8, 20)])
def test_gradients_of_the_predictions_of_light_rows(shape):
    """Rows 0 to 2 have no weight, or almost none. No row's own weight or target may matter."""
    X, y = make_problem(0, *shape)
    weights = np.float32(np.r_[0, 1e-18, 1e-3, np.ones(len(X) - 3)])
    point = list(map(np.float64, (X, y, weights)))

    def sum_predictions(X, y, weights):
        return lf.predict_leave_one_out(X, y, ridge=0.3, weights=weights)[:3].sum()

    def compute_expected(X, y, weights):
        return refit_rows(X, y, 0.3, weights)[:3].sum()

    for index, gradient in enumerate(jax.jit(jax.grad(sum_predictions, (0, 1, 2)))(X, y, weights)):
        step = 1e-7 * np.random.default_rng(index).uniform(size=gradient.shape)
        moved = [part + step if i == index else part for i, part in enumerate(point)]
        expected = compute_expected(*moved) - compute_expected(*point)
        assert_allclose(np.sum(np.float64(gradient) * step), expected, rtol=1e-3)


@pytest.mark.slow
def test_an_unresolved_row_is_nan_under_differentiation_too():
    X, y = make_problem(0, 25, 4)
    X[3] *= 1e11
    predict = jax.jit(lambda y: lf.predict_leave_one_out(X, y, ridge=0.1))
    assert np.isnan(predict(y)).all()
    assert np.isnan(jax.jvp(predict, (y,), (y,))[0]).all()
