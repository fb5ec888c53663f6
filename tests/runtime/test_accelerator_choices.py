"""The tuning follows the platform, and that for accelerators meets the contract on a CPU too.

`pytest --accelerator-choices` runs any other test that way.
"""

import re

import jax
import numpy as np
import pytest
from exact import Exact, relative_error
from families import FAMILIES
from numpy.testing import assert_allclose
from reference import (
    compute_distance,
    compute_predictions,
    least_squares,
    make_problem,
    slope_along,
    some_weights,
)
from sklearn.linear_model import Lasso, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from test_differential import SHAPES, Setup, check_fit, draw_problem

import linreg_flax as lf
from linreg_flax._src.runtime.tuning import tuned_for_cpu

pytestmark = pytest.mark.slow


@pytest.fixture
def accelerator():
    with tuned_for_cpu(False):
        yield


def count_products(function, platform):
    """The shapes of the matrix products, which each tuning sets in its own way."""
    shapes = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((2, 2**18, 4), (2, 2**18))]
    text = jax.jit(function).trace(*shapes).lower(lowering_platforms=(platform,)).as_text()
    return sorted(re.findall(r"dot_general.* : (\(.*\))", text))


@pytest.mark.oldest
def test_tuning_follows_the_platform_that_is_lowered_for():
    function = jax.vmap(jax.value_and_grad(lambda X, y: lf.fit_closed_form(X, y).predict(X).sum()))
    with tuned_for_cpu(False):
        expected = count_products(function, "cuda")
    with tuned_for_cpu(None):
        assert count_products(function, "cuda") == expected
        assert count_products(function, "cpu") != expected


@pytest.mark.optimized
@pytest.mark.parametrize("shape", ["wide", "large"])
def test_every_family(accelerator, shape):
    setup = Setup(shape, "float32", True)
    for number, draw in enumerate(FAMILIES.values()):
        X, y, weights = draw(np.random.default_rng(number), *SHAPES[shape])
        X, y, weights = map(np.float32, (X, y, np.ones(len(X)) if weights is None else weights))
        for ridge in np.float32([0, 1e-2]):
            fit = lf.fit_closed_form(X, y, ridge=ridge, weights=weights)
            check_fit(setup, fit, Exact(X, y, weights, ridge, True))


@pytest.mark.optimized
def test_scales_over_eight_decades(accelerator):
    X, y = make_problem(0, 500, 60)
    X *= np.float32(10 ** np.random.default_rng(0).uniform(-4, 4, 60))
    exact = Exact(X, y, np.ones(500, np.float32), np.float32(0.01), True)
    assert exact.compute_distance(lf.fit_ridge_cv(X, y, [0.01]).fit.predict(X)) < 1e-5


def test_descent_and_a_large_prediction(accelerator):
    X, y = make_problem(0, 60_000, 10)
    assert compute_distance(lf.fit_sgd(X, y).predict(X), compute_predictions(X, y), y) < 1e-3


@pytest.mark.parametrize(("window", "is_weighted"), [(30, False), (700, True), (None, False)])
def test_rolling_fits_with_collinear_windows(accelerator, window, is_weighted):
    X, y = make_problem(0, 1800, 3)
    X[:800, 2] = X[:800, 1]
    weights = some_weights(0, len(X)) if is_weighted else None
    coef = np.asarray(lf.fit_rolling(X, y, window, weights=weights, min_rows=10).coef)
    for stop in (25, 128, 129, 700, 800, 803, 1024, 1025, 1800):
        rows = slice(max(stop - (window or stop), 0), stop)
        expected, _ = least_squares(X[rows], y[rows], 0, weights[rows] if is_weighted else None)
        assert_allclose(coef[stop - 1], expected, rtol=1e-4, atol=1e-5)


def test_gradient_of_a_rolling_fit(accelerator):
    X, y = make_problem(0, 40, 2)
    direction = make_problem(1, 40, 2)[0]
    gradient = jax.jit(jax.grad(lambda X: lf.fit_rolling(X, y, 12).coef[28].sum()))(X)
    expected = slope_along(
        lambda X: least_squares(X[17:29], y[17:29])[0].sum(), [np.float64(X)], [direction]
    )
    assert_allclose(np.sum(np.asarray(gradient) * direction), expected, rtol=1e-4)


@pytest.mark.parametrize("d", [4, 60], ids=["batched QR", "separate QR"])
def test_held_out_errors_of_batched_folds(accelerator, d):
    X, y = make_problem(0, 300, d, condition=30)
    ids = np.arange(len(X)) % 3

    def compute_error(model):
        model = model.set_params(tol=1e-12, max_iter=100_000)
        split = PredefinedSplit(ids)
        predictions = cross_val_predict(model, np.float64(X), np.float64(y), cv=split)
        return np.mean((predictions - y) ** 2)

    penalties = [0.1, 0.003]
    assert_allclose(
        lf.fit_ridge_cv(X, y, penalties, folds=ids).errors,
        [compute_error(Ridge(ridge * len(X) / 2)) for ridge in penalties],
        rtol=1e-5,
    )
    assert_allclose(
        lf.fit_lasso_cv(X, y, penalties, folds=ids).errors,
        [compute_error(Lasso(lasso / 2)) for lasso in penalties],
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (jax.vmap(lambda X, y: lf.fit_rolling(X, y, None).coef), (1000, 2000, 5)),
        (jax.grad(lambda X, y: lf.fit_lasso_cv(X, y, folds=20).errors.sum()), (100_000, 4)),
    ],
    ids=["vmap of rolling fits", "gradient of 20 folds"],
)
def test_batching_keeps_memory_in_proportion_to_the_data(accelerator, function, shape):
    arguments = [jax.ShapeDtypeStruct(size, "float32") for size in (shape, shape[:-1])]
    memory = jax.jit(function).lower(*arguments).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 30 * memory.argument_size_in_bytes + 2**26


@pytest.mark.optimized
@pytest.mark.parametrize("compute_dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(900_001, 1), (2**17, 200)], ids=["odd rows", "many columns"])
def test_rounding_does_not_grow_with_a_block(accelerator, shape, compute_dtype):
    """Equal terms round in the same direction, and uncorrelated columns are not refined."""
    rng = np.random.default_rng(0)
    X = np.float32(0.7) * rng.choice(np.float32([-1, 1]), shape)
    y = np.float32(3) * X[:, 0]
    with lf.use_compute_dtype(compute_dtype):
        fit = lf.fit_closed_form(X, y)
        streamed = lf.sufficient_stats(X, y).solve()
    expected = np.eye(shape[1])[0]
    assert_allclose(np.asarray(fit.coef) / 3, expected, atol=1e-5)
    assert_allclose(np.asarray(streamed.coef) / 3, expected, atol=1e-4)  # The limit for streams.


@pytest.mark.optimized
@pytest.mark.parametrize("is_cpu", [True, False])
def test_float32_refinement_of_many_nearly_collinear_rows(is_cpu):
    setup = Setup("large", "float32", True)
    for seed in range(3):
        X, y, weights = draw_problem(setup, "years", seed)
        with tuned_for_cpu(is_cpu), lf.use_compute_dtype("float32"):
            coef = lf.fit_closed_form(X, y, ridge=0.01, weights=weights).coef
        assert relative_error(coef, Exact(X, y, weights, np.float32(0.01), True).coef) < 1e-4
