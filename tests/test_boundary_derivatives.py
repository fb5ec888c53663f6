"""Derivatives at weights of 0, a decay of 0, constant columns and singular robust covariances.

Expected values are finite differences of float64 NumPy and statsmodels, or hand calculations.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from exact import Exact, relative_error
from numpy.testing import assert_allclose
from reference import least_squares, make_problem, slope_along, some_weights

import linreg_flax as lf
from linreg_flax._src.runtime.tuning import scale_for_device, tuned_for_cpu

pytestmark = pytest.mark.slow

RIDGE = 0.1
ALPHA = 0.5


def differentiate_forward(function, point, step=1e-5):
    """Return one-sided second-order differences of a scalar function in each entry of `point`."""
    point = np.asarray(point, np.float64)
    steps = step * np.eye(point.size).reshape(-1, *point.shape)
    differences = [4 * function(point + s) - function(point + 2 * s) for s in steps]
    return ((np.array(differences) - 3 * function(point)) / (2 * step)).reshape(point.shape)


def predict_reference(X, y, weights, ridge):
    """Return the prediction one unit past the first row, which depends on every parameter."""
    coef, intercept = least_squares(X, y, ridge, weights)
    return (np.float64(X[0]) + 1) @ coef + intercept


CONSTANT_COLUMN_SOLVERS = {
    "closed form": lambda X, y: lf.fit_closed_form(X, y, ridge=RIDGE).coef,
    "stream": lambda X, y: lf.sufficient_stats(X, y).solve(ridge=RIDGE).coef,
    "groups": lambda X, y: (
        lf.sufficient_stats(X, y, groups=np.zeros(4, int)).solve(ridge=RIDGE).coef[0]
    ),
    "path": lambda X, y: lf.fit_ridge_cv(X, y, [RIDGE]).coef_path[0],
    "sgd": lambda X, y: lf.fit_sgd(X, y, ridge=RIDGE).coef,
    "posterior": lambda X, y: lf.Posterior.prior(X.shape[1], alpha=2 * RIDGE).update(X, y).fit.coef,
}


@pytest.mark.parametrize(
    "name, column_count", [*((name, 2) for name in CONSTANT_COLUMN_SOLVERS), ("closed form", 6)]
)
def test_constant_columns_under_a_ridge(name, column_count):
    """The coefficient is `cov(x, y) / (ridge / 2)` to first order."""
    y = np.float32([1, 2, 3, 6])
    gradient = jax.jit(jax.grad(lambda X: CONSTANT_COLUMN_SOLVERS[name](X, y)[0]))
    X = np.ones((4, column_count), np.float32)
    assert_allclose(gradient(X), np.outer([-10, -5, 0, 15], np.eye(column_count)[0]), atol=1e-4)
    if column_count == 2:  # A column that dwarfs the ridge explains 1 of y in each direction.
        X[:, 1] = [1e9, -1e9, -1e9, 1e9]
        assert_allclose(gradient(X)[:, 0], [-12.5, -2.5, 2.5, 12.5], atol=1e-4)


def predict_scanned_stream(X, y, weights, query):
    def add_chunk(stats, chunk):
        return stats.merge(lf.sufficient_stats(*chunk[:2], weights=chunk[2])), None

    chunks = X.reshape(4, 6, 3), y.reshape(4, 6), weights.reshape(4, 6)
    stats, _ = jax.lax.scan(add_chunk, lf.SufficientStats.empty(3), chunks)
    return stats.solve(ridge=RIDGE).predict(query)


def predict_group_total(X, y, weights, query):
    stats = lf.sufficient_stats(X, y, weights=weights, groups=np.arange(24) // 6)
    return stats.total().solve(ridge=RIDGE).predict(query)


@pytest.mark.parametrize("predict", [predict_scanned_stream, predict_group_total])
def test_weights_of_a_chunk_whose_weights_are_all_zero(predict):
    X, y = make_problem(0, 24, 3)
    X = X * np.float32([1, 30, 1]) + np.float32([0, 0, 1e4])
    gradient = jax.jit(jax.grad(predict, (0, 2)))
    for chunk_weights in ([0, 0, 1, 1], [5, 0, 5, 0], [0, 1, 0, 1]):
        weights = np.float32(some_weights(0, 24, zeros=0) * np.repeat(chunk_weights, 6))
        in_X, in_weights = gradient(X, y, weights, X[0] + 1)
        expected = differentiate_forward(lambda w: predict_reference(X, y, w, RIDGE), weights)
        assert relative_error(in_weights, expected) < 1e-3
        assert not in_X[weights == 0].any() and np.isfinite(in_X).all()


def test_a_stream_at_a_decay_of_zero():
    X, y = make_problem(0, 24, 3)
    is_old = np.arange(24) < 12
    old, new = (lf.sufficient_stats(X, y, weights=np.float32(m)) for m in (is_old, ~is_old))

    def compute_prediction(factors):
        stats = old.decay(factors[0]).decay(factors[1]).merge(new)
        return stats.solve(ridge=RIDGE).predict(X[0] + 1)

    expected = differentiate_forward(
        lambda factors: predict_reference(X, y, np.where(is_old, factors.prod(), 1), RIDGE),
        [0, 0.5],
    )
    for differentiate in (jax.grad, jax.jacfwd):
        assert_allclose(
            jax.jit(differentiate(compute_prediction))(jnp.array([0, 0.5])), expected, 1e-4, 1e-9
        )


def update_at_once(posterior, X, y, weights):
    return posterior.update(X, y, weights=weights)


def update_by_row(posterior, X, y, weights):
    def add_row(posterior, row):
        return posterior.update(*row[:2], weights=row[2]), None

    return jax.lax.scan(add_row, posterior, (X, y, weights))[0]


@pytest.mark.parametrize("update", [update_at_once, update_by_row])
def test_leading_zero_weights_of_a_posterior(update):
    X, y = make_problem(0, 12, 3)
    X += np.float32([0, 5, 100])

    def compute_prediction(weights):
        return update(lf.Posterior.prior(3, alpha=ALPHA), X, y, weights).predict(X[0] + 1)

    gradient = jax.jit(jax.grad(compute_prediction))
    for zero_count in (1, 4):
        weights = np.float32(some_weights(0, 12, zeros=0) * (np.arange(12) >= zero_count))
        expected = differentiate_forward(
            lambda w: predict_reference(X, y, w, 2 * ALPHA / w.sum()), weights
        )
        assert relative_error(gradient(weights), expected) < 1e-4


def test_a_posterior_without_a_prior_on_dependent_columns():
    X, y = make_problem(0, 24, 3, rank=2)
    gradient = jax.grad(lambda y: lf.Posterior.prior(3, alpha=0.0).update(X, y).fit.coef[0])(y)
    assert relative_error(gradient, least_squares(X, np.eye(24), rank=2)[0][0]) < 1e-4


def test_a_posterior_at_a_decay_of_zero():
    X, y = make_problem(0, 24, 3)
    old = lf.Posterior.prior(3, alpha=ALPHA).update(X[:12], y[:12])

    @jax.jit
    @jax.grad
    def compute_gradient(arguments, weights):
        decay, new_y = arguments
        return old.update(X[12:], new_y, weights=weights, decay=decay).predict(X[0] + 1)

    def compute_prediction(decay):
        weights = np.where(np.arange(24) < 12, decay, 1)
        return predict_reference(X, y, weights, 2 * ALPHA * decay / weights.sum())

    in_decay, _ = compute_gradient((0.0, y[12:]), np.ones(12, np.float32))
    assert_allclose(in_decay, differentiate_forward(compute_prediction, 0.0), rtol=1e-4)
    # Two rows leave a direction to the rows that are forgotten, so the fit jumps at 0.
    in_decay, in_y = compute_gradient((0.0, y[12:]), np.float32(np.arange(12) < 2))
    assert np.isnan(in_decay) and np.isfinite(in_y).all()


def test_an_unresolved_derivative_in_a_streams_weights_is_nan_and_spares_the_others():
    X, y = make_problem(0, 24, 3)
    weights = np.ones(24, np.float32)

    def compute_coef(X, y, weights):
        return lf.sufficient_stats(X, y, weights=weights).solve(ridge=RIDGE).coef[0]

    gradient = jax.jit(jax.grad(compute_coef, (1, 2)))
    X[3, :2] = 1e3
    expected = differentiate_forward(lambda w: least_squares(X, y, RIDGE, w)[0][0], weights, 1e-4)
    assert relative_error(gradient(X, y, weights)[1], expected) < 1e-3
    X[3, :2] = 1e9
    in_y, in_weights = gradient(X, y, weights)
    assert np.isnan(in_weights).all()
    expected = least_squares(X, np.eye(24), RIDGE)[0][0]
    assert relative_error(in_y, expected) < 1e-3
    _, tangent = jax.jit(lambda y: jax.jvp(lambda y: compute_coef(X, y, weights), (y,), (y,)))(y)
    assert_allclose(tangent, expected @ y, rtol=1e-3)


def test_a_decay_keeps_its_derivative_beside_an_interpolated_chunk_or_huge_padding():
    X, y = make_problem(0, 24, 6)
    X = 100 * X
    query = np.full(6, 100, np.float32)

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def compute_gradient(factor, X, weights):
        def add_chunk(stats, chunk):
            stats = stats.decay(factor).merge(lf.sufficient_stats(*chunk[:2], weights=chunk[2]))
            fit = stats.solve(ridge=0.01)
            return stats, jnp.where(fit.status == 0, fit.predict(query), 0)

        chunks = X.reshape(6, 4, 6), y.reshape(6, 4), weights.reshape(6, 4)
        return jax.lax.scan(add_chunk, lf.SufficientStats.empty(6), chunks)[1].sum()

    def sum_predictions(factor, weights):
        ages = np.arange(6)[:, None] - np.arange(24) // 4
        decayed = [w for w in weights * (ages >= 0) * factor ** ages.clip(0) if w.any()]
        fits = (least_squares(X, y, 0.01, w) for w in decayed)
        return sum(query @ coef + intercept for coef, intercept in fits)

    for padding in (None, 1e20, np.finfo(np.float32).max):
        weights = np.float32((np.arange(24) >= 4) | (padding is None))
        padded = np.where(weights[:, None] > 0, X, np.float32(padding or 0))
        in_factor, in_X = compute_gradient(0.9, padded, weights)
        expected = differentiate_forward(functools.partial(sum_predictions, weights=weights), 0.9)
        assert_allclose(in_factor, expected, rtol=1e-3)
        assert np.isfinite(in_X).all()


@pytest.mark.parametrize("cov", ["cluster", "HC1"])
def test_robust_errors_whose_covariance_is_singular(cov):
    ids = np.arange(200) % 10
    groups = {"groups": ids} if cov == "cluster" else {}

    def compute_score(X, y):
        summary = lf.summarize(X, y, cov=cov, **groups)
        return summary.stderr[-1] + summary.covariance[-1, -1]

    def compute_expected(X, y):
        stderr = sm.OLS(y, sm.add_constant(X)).fit(cov_type=cov, cov_kwds=groups).bse[-1]
        return stderr + stderr**2

    gradient = jax.jit(jax.grad(compute_score, (0, 1)))
    for seed, kind in itertools.product(range(4), ["dummies", "outlier", "single row", "gaussian"]):
        rng = np.random.default_rng(seed)
        X = np.float32(rng.normal(size=(200, 10)))
        if kind == "dummies":
            X[:, :9] = np.eye(10)[ids, 1:]
        elif kind == "outlier":
            X[3, 0] = 1e3
        elif kind == "single row":
            X[:, 0] = np.arange(200) == 3
        y = np.float32(X[:, -1] + rng.normal(size=200))
        point = np.float64(X), np.float64(y)
        for index, part in enumerate(gradient(X, y)):
            direction = [rng.normal(size=x.shape) * (i == index) for i, x in enumerate(point)]
            expected = slope_along(compute_expected, point, direction, 1e-5)
            assert_allclose(np.sum(np.float64(part) * direction[index]), expected, rtol=1e-3)


def test_a_coef_path_past_the_size_limit_refuses_a_derivative():
    X, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((300, 200), (300, 2000)))
    ridges = jax.ShapeDtypeStruct((100,), np.float32)
    compute_path = jax.jit(lambda *arguments: lf.fit_ridge_cv(*arguments).coef_path.sum())
    with pytest.raises(ValueError, match="has no derivative"):
        jax.eval_shape(jax.grad(compute_path, (0, 1, 2)), X, y, ridges)


@pytest.mark.parametrize("extreme", [1.0, 1e7])
def test_lasso_errors_at_a_penalty_of_zero_have_the_derivative_of_refits(extreme):
    """1,100 rows take several blocks. Row 3 has two extreme cells."""
    X, y = make_problem(0, 1100, 3)
    X[3, :2] = extreme
    weights = some_weights(0, 1100, zeros=0)
    folds = np.arange(1100) % 2

    def compute_error(X, y, weights):
        return lf.fit_lasso_cv(X, y, [0.0], weights=weights, folds=folds).errors[0]

    expected = [np.zeros(part.shape) for part in (X, y, weights)]
    shares = np.float64(weights) / np.float64(weights).sum()
    for fold in (0, 1):
        exact = Exact(X, y, weights * (folds != fold), 0.0, True)
        residual = (exact.predict(X) - y) * (folds == fold)
        pull = 2 * shares * residual
        gradients = exact.compute_gradients(pull @ (X - exact.x_mean))
        training_residual = exact.y - exact.X @ exact.coef
        expected[0] += np.outer(pull, exact.coef)
        expected[0][exact.live] += gradients[0] - pull.sum() * np.outer(exact.shares, exact.coef)
        expected[1] -= pull
        expected[1][exact.live] += gradients[1] + pull.sum() * exact.shares
        expected[2] += (residual**2 - shares @ residual**2) / np.float64(weights).sum()
        expected[2][exact.live] += gradients[2] + pull.sum() * training_residual / exact.total
    gradients = jax.jit(jax.grad(compute_error, (0, 1, 2)))(X, y, weights)
    assert max(map(relative_error, gradients, expected)) < 1e-4


@pytest.mark.parametrize(
    "cross_validate",
    [
        lf.fit_lasso_cv,
        lambda X, y: lf.fit_ridge_cv(X, y, [0.1, 1]),
        lambda X, y: lf.fit_ridge_cv(X, y, [0.1, 1], folds=5),
    ],
    ids=["lasso", "ridge leave-one-out", "ridge folds"],
)
def test_the_gradient_of_held_out_errors_needs_at_most_five_times_the_data(cross_validate):
    row_count = scale_for_device(1_000_000) + 3
    X, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((row_count, 10), (row_count,)))
    gradient = jax.grad(lambda X, y: cross_validate(X, y).errors.min(), (0, 1))
    memory = jax.jit(gradient).lower(X, y).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 5 * 4 * (X.size + y.size)


@pytest.mark.oldest
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_cotangents_of_blocks_are_added_in_place(batch):
    """Otherwise each block would allocate and add an array as large as X."""
    shapes = (4_000_003, 10), (4_000_003,), (4_000_003,)
    X, y, weights = (jax.ShapeDtypeStruct(batch + shape, np.float32) for shape in shapes)

    def sum_coefficients(X, y, weights):
        return lf.fit_closed_form(X, y, ridge=0.1, weights=weights).coef.sum()

    gradient = jax.grad(sum_coefficients, (0, 1, 2))
    with tuned_for_cpu(True):
        program = jax.jit(jax.vmap(gradient) if batch else gradient).lower(X, y, weights).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * X.size * (0.5 + len(batch))
