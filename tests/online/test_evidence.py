"""A full prior and the log evidence, against SciPy, scikit-learn and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exact import Exact
from numpy.testing import assert_allclose
from reference import make_problem, slope_along, some_weights
from scipy.stats import multivariate_normal
from sklearn.linear_model import BayesianRidge
from test_differential import on_every_family, parametrize_setups

import linreg_flax as lf

prior = lf.Posterior.prior
PRECISION = np.array([[3.0, 1, -1], [1, 2, 0.5], [-1, 0.5, 1]])
MEAN = np.array([1.0, -2, 0.5])


def compute_log_density(X, y, weights, noise, mean, precision, use_bias):
    """The density of all n rows. A flat bias is integrated out by generalized least squares."""
    X, y, weights = (np.float64(part)[weights > 0] for part in (X, y, weights))
    covariance = noise**2 * (X @ np.linalg.solve(precision, X.T) + np.diag(1 / weights))
    residual = y - X @ mean
    if not use_bias:
        return multivariate_normal.logpdf(residual, cov=covariance)
    row = np.linalg.solve(covariance, np.ones(len(X)))
    return (
        multivariate_normal.logpdf(residual - row @ residual / row.sum(), cov=covariance)
        + np.log(2 * np.pi / row.sum()) / 2
    )


@pytest.mark.parametrize("row_count", [10, 50])
def test_mean_and_covariance_equal_the_normal_equations(row_count):
    X, y = make_problem(0, row_count, 3, k=2)
    mean = np.c_[MEAN, -MEAN]
    post = prior(3, mean=mean, precision=PRECISION, num_targets=2)
    assert_allclose(post.fit.coef, mean, atol=1e-6)
    assert_allclose(post.covariance, np.linalg.inv(PRECISION), rtol=1e-6)
    post = lf.Posterior.from_dict(post.to_dict()).update(X, y)
    centered = X - np.float64(X).mean(0)
    covariance = np.linalg.inv(centered.T @ centered + PRECISION)
    assert_allclose(post.covariance, covariance, rtol=1e-5)
    assert_allclose(post.fit.coef, covariance @ (centered.T @ y + PRECISION @ mean), atol=1e-6)


def test_a_prior_mean_with_a_constant_target():
    X = make_problem(0, 10, 3)[0]
    centered = X - np.float64(X).mean(0)
    fit = prior(3, mean=MEAN, precision=[1, 2, 3]).update(X, np.ones(10, np.float32)).fit
    assert_allclose(
        fit.coef,
        np.linalg.solve(centered.T @ centered + np.diag([1, 2, 3]), [1, 2, 3] * MEAN),
        atol=1e-6,
    )


def test_a_labelled_prior_is_matched_by_name():
    precision = pd.DataFrame(PRECISION, index=list("abc"), columns=list("abc"))
    post = prior(3, precision=precision, mean=pd.Series(MEAN, list("abc"))[::-1])
    assert post.fit.feature_names == list("abc")
    assert_allclose(post.fit.coef, MEAN, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("matrix_dtype, smoothing", [(np.float64, 1e5), (np.float32, 0.3)])
def test_a_semidefinite_precision_gives_a_smoothing_spline(matrix_dtype, smoothing):
    y = np.sin(np.arange(60) / 8) + np.arange(60) / 9 + 0.1 * np.cos(np.arange(60) ** 2)
    difference = np.diff(np.eye(60), 2, 0)
    precision = smoothing * difference.T @ difference
    post = prior(60, precision=matrix_dtype(precision), use_bias=False)
    with pytest.raises(ValueError, match="flat along some direction"):
        post.compute_log_evidence(np.eye(60), y)
    post = post.update(np.eye(60), y)
    covariance = np.linalg.inv(np.eye(60) + precision)
    assert_allclose(post.fit.coef, covariance @ y, atol=1e-5)
    expected = multivariate_normal.logpdf(y, covariance @ y, covariance + np.eye(60))
    assert_allclose(post.compute_log_evidence(np.eye(60), y), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("use_bias", [True, False])
def test_evidence_equals_scipy_and_adds_up_over_chunks(use_bias):
    X, y = make_problem(0, 40, 3, k=2)
    X += np.float32([100, 0, 0])
    weights = some_weights(0, 40)
    noise = np.array([0.5, 2])
    weights[:2] = 0
    expected = sum(
        compute_log_density(X, y[:, j], weights, noise[j], MEAN, PRECISION, use_bias)
        for j in range(2)
    )
    X[0] = np.nan
    post = prior(3, mean=np.c_[MEAN, MEAN], precision=PRECISION, num_targets=2, use_bias=use_bias)
    assert_allclose(
        post.compute_log_evidence(X, y, weights=weights, noise=noise), expected, rtol=1e-6
    )
    total = 0
    for rows in (slice(2), 2, slice(3, 21), slice(21, 40)):
        total += post.compute_log_evidence(X[rows], y[rows], weights=weights[rows], noise=noise)
        post = post.update(X[rows], y[rows], weights=weights[rows])
    assert_allclose(total, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("use_bias", [True, False])
def test_evidence_derivatives_in_rows_noise_and_prior(use_bias):
    X, y = make_problem(0, 14, 3)
    point = X, y, some_weights(0, 14, zeros=0), *map(np.float32, (0.7, MEAN, PRECISION))
    rng = np.random.default_rng(0)
    direction = [rng.normal(size=np.shape(part)) for part in point]
    direction[-1] += direction[-1].T

    def compute_evidence(X, y, weights, noise, mean, precision):
        post = prior(3, mean=mean, precision=precision, use_bias=use_bias)
        first = post.compute_log_evidence(X[:7], y[:7], weights=weights[:7], noise=noise)
        post = post.update(X[:7], y[:7], weights=weights[:7])
        return first + post.compute_log_evidence(X[7:], y[7:], weights=weights[7:], noise=noise)

    gradients = jax.jit(jax.grad(compute_evidence, range(6)))(*point)
    for index, gradient in enumerate(gradients):
        changes = [change * (i == index) for i, change in enumerate(direction)]
        expected = slope_along(lambda *point: compute_log_density(*point, use_bias), point, changes)
        assert_allclose(np.vdot(gradient, direction[index]), expected, rtol=1e-4)


def test_evidence_is_stationary_at_the_optimum_of_bayesian_ridge():
    X, y = make_problem(0, 200, 5)
    flat = dict.fromkeys(["alpha_1", "alpha_2", "lambda_1", "lambda_2"], 0)
    model = BayesianRidge(fit_intercept=False, tol=1e-12, compute_score=True, **flat).fit(
        np.float64(X), np.float64(y)
    )

    def compute_evidence(logarithms):
        alpha, noise = jnp.exp(logarithms)
        return prior(5, alpha=alpha, use_bias=False).compute_log_evidence(X, y, noise=noise)

    optimum = np.float32(np.log([model.lambda_ / model.alpha_, model.alpha_**-0.5]))
    value, gradient = jax.jit(jax.value_and_grad(compute_evidence))(optimum)
    assert_allclose(value, model.scores_[-1], rtol=1e-6)
    assert_allclose(gradient, 0, atol=1e-3)


def test_evidence_needs_memory_like_its_rows():
    X, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((10**5, 8), (10**5,)))
    memory = jax.jit(prior(8).compute_log_evidence).lower(X, y).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 16 * 4 * X.size


def test_invalid_priors_and_noise():
    asymmetric = PRECISION + np.eye(3, k=1) / 100
    indefinite = PRECISION - np.eye(3)
    for options, message in [
        (dict(precision=asymmetric), "symmetric"),
        (dict(precision=indefinite), "semidefinite"),
        (dict(precision=np.nan * PRECISION), "finite"),
        (dict(precision=[1, -1, 1]), "precision must be"),
        (dict(precision=np.eye(2)), r"need \(3, 3\)"),
        (dict(mean=[1, 2]), r"need \(3,\)"),
        (dict(mean=[1, 2, np.inf]), "mean must be finite"),
        (dict(alpha=1, precision=PRECISION), "Both alpha and precision"),
    ]:
        with pytest.raises(ValueError, match=message):
            prior(3, **options)
    statuses = jax.vmap(lambda matrix: prior(3, precision=matrix).status)(
        np.float32([PRECISION, asymmetric, indefinite])
    )
    assert statuses.tolist() == [0] + [lf.Status.INVALID_SETTING] * 2
    X, y = make_problem(0, 14, 3)
    with pytest.raises(ValueError, match="noise must be positive"):
        prior(3).compute_log_evidence(X, y, noise=0.0)
    with pytest.raises(ValueError, match="flat along some direction"):
        prior(3, alpha=[1, 0, 1]).compute_log_evidence(X, y)
    values = jax.vmap(lambda noise: prior(3).compute_log_evidence(X, y, noise=noise))(
        np.float32([1, 0, -1])
    )
    assert np.isnan(values).tolist() == [False, True, True]
    X[4, 2] = np.nan
    with pytest.raises(ValueError, match="row 4, column 2"):
        prior(3).compute_log_evidence(X, y)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_setups(("tall", "float32", True), ("wide", "float32", False), ("tall", "host", True))
@on_every_family
def test_every_family(setup, family, X, y, weights):
    """The reference is the triangle of the penalized rows, in extended precision."""
    exact = Exact(X, y, weights, 0.01, setup.use_bias)
    if not exact.is_covered:
        return
    d = X.shape[1]
    total = np.float64(weights).sum()
    used = np.float64(weights[weights > 0])
    alpha = 0.01 * total / 2
    inverse = exact._factor[0]
    log_ratio = (
        d * np.log(total / alpha)
        - 2 * np.log(np.abs(np.diag(inverse))).sum()
        + setup.use_bias * np.log(total)
    )
    squares = (
        total * (exact.shares @ (exact.y - exact.X @ exact.coef) ** 2)
        + alpha * (exact.coef**2).sum()
    )
    expected = (
        np.log(used).sum() - (len(used) - setup.use_bias) * np.log(2 * np.pi) - log_ratio - squares
    ) / 2
    actual = prior(d, alpha=alpha, use_bias=setup.use_bias).compute_log_evidence(
        X, y, weights=weights
    )
    assert_allclose(actual, float(expected), rtol=1e-5)


def test_second_derivative_of_the_evidence():
    X, y = make_problem(0, 14, 3)
    weights = np.ones(14, np.float32)
    direction = np.float32(np.cos(np.arange(42.0)).reshape(14, 3))

    def compute_evidence(step):
        return prior(3, alpha=1 + step).compute_log_evidence(X + step * direction, y)

    before, here, after = (
        compute_log_density(
            X + step * direction, y, weights, 1, 0 * MEAN, (1 + step) * np.eye(3), True
        )
        for step in np.array([-1e-3, 0, 1e-3])
    )
    assert_allclose(
        jax.jit(jax.grad(jax.grad(compute_evidence)))(0.0),
        (before - 2 * here + after) / 1e-6,
        rtol=1e-4,
    )


def test_a_rounded_singular_precision_never_has_an_evidence():
    difference = np.diff(np.eye(20), 2, 0)
    precision = np.float32(difference.T @ difference)
    X = np.eye(20, dtype=np.float32)

    def compute_evidence(scale, floor):
        matrix = scale * (precision + floor * X)
        return prior(20, precision=matrix, use_bias=False).compute_log_evidence(X, X[3])

    scales = np.float32(np.geomspace(0.01, 100, 50))
    evidence = jax.jit(jax.vmap(compute_evidence, (0, None)))
    assert np.isnan(evidence(scales, 0.0)).all()
    assert np.isfinite(evidence(scales, 1e-5)).all()


def test_the_mean_stays_where_nothing_else_determines_the_kernel():
    post = prior(3, precision=[0, 0, 1], mean=[1, 2, 3])
    assert_allclose(post.update([[1, 1, 0], [0, 0, 0]], [5, 0]).fit.coef, [2, 3, 3], rtol=1e-6)
