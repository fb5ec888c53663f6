"""`alpha` in every function that takes it, against scikit-learn's `Ridge`."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import least_squares, make_problem, slope_along, some_weights
from sklearn.linear_model import Ridge

import linreg_flax as lf
from linreg_flax.sklearn import LinearRegressor

SOLVERS = {
    "closed form": lf.fit_closed_form,
    "stream": lambda X, y, weights, **options: lf.sufficient_stats(X, y, weights=weights).solve(
        **options
    ),
}
every_solver = pytest.mark.parametrize("solve", SOLVERS.values(), ids=list(SOLVERS))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(40, 3), (8, 20), (30_000, 10)])
def test_alpha_equals_scikit_learn(shape):
    X, y = make_problem(0, *shape, k=2)
    weights = 3 * some_weights(0, len(X))
    alpha = len(X) / 3
    expected = Ridge(alpha).fit(np.float64(X), y, np.float64(weights)).coef_.T
    fits = [solve(X, y, weights=weights, alpha=alpha) for solve in SOLVERS.values()]
    fits += [
        lf.Posterior.prior(shape[1], alpha=alpha, num_targets=2).update(X, y, weights=weights).fit,
        LinearRegressor(alpha).fit(X, y, weights).fit_,
    ]
    for fit in fits:
        assert_allclose(fit.coef, expected, atol=1e-5)


@every_solver
def test_alpha_by_target_with_float64_weights(solve):
    X, y = make_problem(0, 40, 3, k=2)
    weights = 1e6 * some_weights(0, 40, np.float64)
    alpha = np.array([1e5, 1e8])
    expected = Ridge(alpha).fit(np.float64(X), y, weights).coef_.T
    assert_allclose(solve(X, y, weights=weights, alpha=alpha).coef, expected, atol=1e-5)


@pytest.mark.slow
@every_solver
def test_derivatives_in_alpha_and_the_weights(solve):
    X, y = make_problem(0, 20, 3)
    point = np.float32(4), some_weights(0, 20, zeros=0)
    direction = np.float64(0.7), np.cos(np.arange(20.0))
    gradients = jax.jit(
        jax.grad(lambda alpha, w: solve(X, y, weights=w, alpha=alpha).coef.sum(), (0, 1))
    )(*point)
    expected = slope_along(
        lambda alpha, w: least_squares(X, y, 2 * alpha / w.sum(), w)[0].sum(), point, direction
    )
    assert_allclose(sum(map(np.vdot, gradients, direction)), expected, rtol=1e-4)


@every_solver
def test_no_rows_give_zeros_only_with_a_positive_alpha(solve):
    X, y = make_problem(0, 20, 3)
    weights = np.zeros(20, np.float32)
    fit = solve(X + 5, y + 5, weights=weights, alpha=1.0)
    assert fit.status == lf.Status.OK
    assert_array_equal(fit.predict(X), 0)
    for options in ({"alpha": 0.0}, {"alpha": [1, 0, 1]}, {"ridge": 1.0}):
        with pytest.raises(ValueError, match="no data"):
            solve(X, y, weights=weights, **options)


def test_empty_arrays_give_zeros():
    assert_array_equal(
        lf.fit_closed_form(np.zeros((0, 3)), np.zeros((0, 2)), alpha=1.0).coef, np.zeros((3, 2))
    )


@every_solver
def test_invalid_penalties(solve):
    X, y = make_problem(0, 20, 3)
    for options, message in [
        ({"alpha": 1.0, "ridge": 0.0}, "Both ridge and alpha"),
        ({"alpha": -1.0}, "alpha must be"),
        ({"ridge": 2 * np.eye(3) - 0.5}, "precision="),
    ]:
        with pytest.raises(ValueError, match=message):
            solve(X, y, weights=None, **options)
    statuses = jax.vmap(lambda alpha: solve(X, y, weights=None, alpha=alpha).status)(
        np.float32([1, -1, np.inf, np.nan])
    )
    assert statuses.tolist() == [0] + [lf.Status.INVALID_SETTING] * 3
