"""Derivatives of `fit_sgd`: of the minimum after an early stop, and else of the steps taken."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import compute_objective, least_squares, make_problem, slope_along, some_weights

import linreg_flax as lf

pytestmark = pytest.mark.slow


def direction_for(point):
    rng = np.random.default_rng(5)
    return [rng.normal(size=np.shape(part)) for part in point]


def differentiate_along(gradient, direction):
    return sum(np.sum(np.float64(g) * v) for g, v in zip(gradient, direction, strict=True))


def compute_score(X, y, w, ridge):
    fit = lf.fit_sgd(X, y, weights=w, ridge=ridge)
    return fit.coef.sum() + fit.intercept + fit.history.loss[-1]


def score_of_minimum(X, y, w, ridge):
    coef, intercept = least_squares(X, y, ridge, w)
    return coef.sum() + intercept + compute_objective(X, y, coef, intercept, ridge, w)


gradient_of_score = jax.jit(jax.grad(compute_score, (0, 1, 2, 3)))


@pytest.mark.parametrize("ridge", [0.0, 0.01])
@pytest.mark.parametrize("condition, y_scale", [(1, 1), (1000, 1), (1, 0)])
def test_after_an_early_stop_it_is_that_of_the_minimum(ridge, condition, y_scale):
    X, y = make_problem(0, 200, 4, condition=condition)
    point = X, y * np.float32(y_scale), some_weights(0, 200, zeros=0), np.float32(ridge)
    gradient = gradient_of_score(*point)
    exact = list(map(np.float64, point))
    for i, step in enumerate(direction_for(point)):
        direction = [step if j == i else 0 * part for j, part in enumerate(exact)]
        expected = slope_along(
            score_of_minimum, exact, direction, step=1e-6 / condition**2 if i == 3 else 1e-7
        )
        assert_allclose(differentiate_along(gradient, direction), expected, rtol=1e-3, atol=1e-7)


def test_a_finite_row_of_weight_zero_keeps_its_one_sided_derivative():
    X, y = make_problem(0, 200, 4)
    w = np.r_[0, np.ones(199)]
    nudge = 1e-6 * np.eye(200)[0]
    got = gradient_of_score(X, y, np.float32(w), np.float32(0.5))[2][0]
    expected = score_of_minimum(X, y, w + nudge, 0.5) - score_of_minimum(X, y, w, 0.5)
    assert_allclose(got, expected / 1e-6, rtol=1e-4)


def test_forwards_and_to_second_order_on_wide_data(x64):
    point = (*make_problem(0, 5, 9, dtype=float), some_weights(0, 5, float, 0), np.float64(0.5))
    direction = direction_for(point)

    def compute_slope(*point):
        return jax.jvp(compute_score, point, tuple(map(jnp.asarray, direction)))[1]

    def expected_slope(*point):
        return slope_along(score_of_minimum, point, direction, step=1e-4)

    first, second = jax.jit(jax.value_and_grad(compute_slope, (0, 1, 2, 3)))(*point)
    assert_allclose(first, expected_slope(*point), rtol=1e-5)
    assert_allclose(
        differentiate_along(second, direction),
        slope_along(expected_slope, point, direction, 1e-4),
        rtol=1e-5,
    )


def test_over_a_thousand_columns():
    X, y = make_problem(0, 3000, 1030)
    X += X[:, :1].copy()
    got = jax.grad(lambda y: lf.fit_sgd(X, y).coef[0])(y)
    centred = np.float64(X) - np.float64(X).mean(0)
    expected = centred @ np.linalg.solve(centred.T @ centred, np.eye(1030)[0])
    assert np.linalg.norm(got - expected) < 1e-3 * np.linalg.norm(expected)


@pytest.mark.parametrize("chosen", [True, False])
def test_given_epochs_it_is_that_of_the_steps(x64, chosen):
    X, y = make_problem(0, 21, 3, dtype=float, condition=10)
    point = X, y, some_weights(0, 21, float, 0), *np.float64([0.02, 0.05, 0.01]), np.ones((3, 1))

    def compute_actual(X, y, w, ridge, rate, decay, start):
        settings = {} if chosen else {"learning_rate": rate, "decay": decay}
        init = {"kernel": start, "bias": jnp.ones(1)}
        fit = lf.fit_sgd(
            X, y, weights=w, ridge=ridge, epochs=3, batch_size=4, init=init, **settings
        )
        return fit.coef.sum() + fit.intercept + fit.history.loss.sum()

    direction = direction_for(point)
    gradient = jax.jit(jax.grad(compute_actual, tuple(range(len(point)))))(*point)
    assert_allclose(
        differentiate_along(gradient, direction),
        slope_along(jax.jit(compute_actual), point, direction),
        rtol=1e-5,
    )


def test_a_failed_element_has_derivative_zero():
    X, y = make_problem(0, 200, 4)
    y[3] = np.nan
    gradient = gradient_of_score(X, y, np.ones(200, np.float32), np.float32(0.1))
    assert all((part == 0).all() for part in gradient)


def test_in_a_ridge_for_each_target():
    X, Y = make_problem(0, 200, 4, k=5, condition=100)
    ridge = np.float32([0, 1e-3, 1e4, 1, 1])
    got = jax.jit(jax.grad(lambda ridge: lf.fit_sgd(X, Y, ridge=ridge).coef.sum()))(ridge)
    for own, slope, y in zip(np.float64(ridge), got, Y.T, strict=True):
        H = np.cov(np.float64(X).T, bias=True) + own / 2 * np.eye(4)
        assert_allclose(slope, -np.linalg.solve(H, least_squares(X, y, own)[0]).sum() / 2, 1e-4)


@pytest.mark.parametrize("shape", [(5,), (3, 5)])
def test_given_epochs_in_a_ridge_for_each_target(x64, shape):
    X, Y = make_problem(0, 21, 3, k=5, dtype=float, condition=10)
    point = X, np.geomspace(0.01, 10, np.prod(shape)).reshape(shape)

    def compute_actual(X, ridge):
        return lf.fit_sgd(X, Y, ridge=ridge, epochs=2, batch_size=4).coef.sum()

    direction = direction_for(point)
    gradient = jax.jit(jax.grad(compute_actual, (0, 1)))(*point)
    assert_allclose(
        differentiate_along(gradient, direction),
        slope_along(jax.jit(compute_actual), point, direction),
        rtol=1e-5,
    )
