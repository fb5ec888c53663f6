"""A ridge for each feature or target, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exact import Exact, relative_error
from numpy.testing import assert_allclose
from reference import make_problem, some_weights
from test_differential import on_every_family, parametrize_setups

import linreg_flax as lf

TALL = (40, 8)
WIDE = (8, 14)
K = 3


def by_numpy(X, y, w, ridge):
    """The shortest minimiser, with the penalty as more rows."""
    X, y, w = map(np.float64, (X, y, w))
    shares = w / w.sum()
    d = X.shape[1]
    X, y = (np.sqrt(shares)[:, None] * (part - shares @ part) for part in (X, y))
    ridge = np.broadcast_to(np.float64(ridge), (d, y.shape[1]))
    designs = [np.r_[X, np.diag(np.sqrt(own / 2))] for own in ridge.T]
    return np.transpose(
        [np.linalg.pinv(A, 1e-12)[:, : len(X)] @ own for A, own in zip(designs, y.T, strict=True)]
    )


def with_dummies(shape):
    """The first three columns are a full set of dummies."""
    X, y = make_problem(0, *shape, k=K)
    X[:, :3] = np.eye(3)[np.arange(len(X)) % 3]
    return X, y, some_weights(0, len(X), zeros=0)


def draw_ridges(by, d):
    """Positive ones, some of 0, free dummies, and none."""
    shape = {"feature": (d, 1), "target": (1, K), "both": (d, K)}[by]
    ridge = np.float32(10 ** np.random.default_rng(0).uniform(-3, 1, shape))
    row, column = np.indices(shape)
    return ridge, ridge * ((row + column) % 4 != 0), ridge * (row + column > 2), 0 * ridge


SOLVERS = {
    "in memory": lambda X, y, w, ridge: lf.fit_closed_form(X, y, weights=w, ridge=ridge),
    "stream": lambda X, y, w, ridge: lf.sufficient_stats(X, y, weights=w).solve(ridge=ridge),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "by, shape, solver",
    [
        ("feature", TALL, "in memory"),
        ("feature", WIDE, "in memory"),
        ("target", WIDE, "in memory"),
        ("target", TALL, "stream"),
        ("both", TALL, "in memory"),
    ],
)
def test_values_and_gradients(by, shape, solver):
    X, y, w = with_dummies(shape)
    rng = np.random.default_rng(1)
    g = np.float32(rng.normal(size=(shape[1], K)))

    def compute_loss(*arguments):
        fit = SOLVERS[solver](*arguments)
        return (fit.coef * g).sum(), fit

    gradient = jax.jit(jax.grad(compute_loss, (0, 1, 2, 3), has_aux=True))
    for ridge in draw_ridges(by, shape[1]):
        point = X, y, w, ridge
        grads, fit = gradient(*point)
        expected = by_numpy(*point)
        assert relative_error(fit.coef, expected) < 1e-6
        assert_allclose(fit.intercept, w @ (y - X @ expected) / w.sum(), atol=1e-5)
        assert fit.rank == min(shape) - 1
        for i, value in enumerate(point):
            step = rng.normal(size=value.shape) * (ridge if i == 3 else 1)
            if i == 0:
                step[:, :3] = 0  # The rank stays as it is.
            ends = ((*point[:i], value + h * step, *point[i + 1 :]) for h in (1e-6, -1e-6))
            slope = (np.subtract(*(by_numpy(*end) for end in ends)) * g).sum() / 2e-6
            assert_allclose((np.asarray(grads[i]) * step).sum(), slope, rtol=1e-4, atol=1e-5)

    # A penalty that is learned must be able to leave 0.
    ridge = draw_ridges(by, shape[1])[1]
    step = np.float64(ridge == 0) if by != "target" else np.float64(ridge > 0)
    slope = ((by_numpy(X, y, w, ridge + 1e-8 * step) - by_numpy(X, y, w, ridge)) * g).sum() / 1e-8
    assert_allclose((np.asarray(gradient(X, y, w, ridge)[0][3]) * step).sum(), slope, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_setups(("tall", "float32", True), ("wide", "float32", True))
@on_every_family
def test_by_feature_on_every_family(setup, family, X, y, weights):
    """A column with a penalty of 4**j is one that is 2**j times smaller, with a penalty of 1."""
    shrink = 2.0 ** (np.arange(X.shape[1]) % 7)
    for ridge in map(setup.dtype, (1e-4, 1e-2)):
        exact = Exact(X / shrink, y, weights, ridge, setup.use_bias)
        options = dict(ridge=ridge * shrink**2, weights=weights, use_bias=setup.use_bias)
        fit = lf.fit_closed_form(X, y, **options)
        if exact.is_covered:
            assert exact.compute_distance(fit.predict(X)) < 1e-5 + 4 * exact.rounding_cost(
                setup.dtype
            )
            assert relative_error(fit.coef, exact.coef / shrink) < 1e-4


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_setups(("tall", "float32", True), ("wide", "float32", True))
@on_every_family
def test_by_target_on_every_family(setup, family, X, y, weights):
    ridge = setup.dtype([1e-2, 0, 1e-4, 1])
    Y = np.tile(y[:, None], 4)
    fit = lf.fit_closed_form(X, Y, ridge=ridge, weights=weights, use_bias=setup.use_bias)
    results = np.asarray(fit.coef).T, np.asarray(fit.predict(X)).T
    for own, coef, prediction in zip(ridge, *results, strict=True):
        exact = Exact(X, y, weights, own, setup.use_bias)
        if exact.is_covered:
            assert exact.compute_distance(prediction) < 1e-5 + 4 * exact.rounding_cost(
                setup.dtype
            ), own
            assert relative_error(coef, exact.coef) < 1e-4, own


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(500,), (384, 500)])
@pytest.mark.usefixtures("cpu_tuning")
def test_500_targets_need_little_scratch(shape):
    X, y, ridge = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((4000, 384), (4000, 500), shape))
    fit = jax.jit(lambda X, y, ridge: lf.fit_closed_form(X, y, ridge=ridge))
    assert fit.lower(X, y, ridge).compile().memory_analysis().temp_size_in_bytes < 50e6


def test_a_series_is_matched_by_name():
    X, y = make_problem(0, *TALL)
    frame = pd.DataFrame(X, columns=list("abcdefgh"))
    ridge = np.arange(8.0)
    fit = lf.fit_closed_form(frame, y, ridge=pd.Series(ridge, frame.columns)[::-1])
    expected = by_numpy(X, y[:, None], np.ones(len(X)), ridge[:, None])
    assert_allclose(fit.coef, expected[:, 0], atol=1e-6)
    for index in (list("abcdefgz"), ["a"], range(1, 9)):
        with pytest.raises(ValueError, match="labelled"):
            lf.fit_closed_form(frame, y, ridge=pd.Series(1.0, index))
    # With as many targets as features, the names decide.
    Y = np.float32(np.cos(X))
    fit = lf.fit_closed_form(frame, Y, ridge=pd.Series(ridge, frame.columns)[::-1])
    assert_allclose(fit.coef, by_numpy(X, Y, np.ones(len(X)), ridge[:, None]), atol=1e-6)


def test_bad_penalties():
    X, y = make_problem(0, *TALL, k=K)
    fit = functools.partial(lf.fit_closed_form, X)
    with pytest.raises(ValueError, match=r"\(8, 1\) by feature, \(3,\) by target"):
        fit(y, ridge=np.ones(8))
    with pytest.raises(ValueError, match=r"\(8,\) by feature"):
        fit(y[:, 0], ridge=np.ones((8, 1)))
    with pytest.raises(ValueError, match="ridge must be finite and not negative"):
        fit(y, ridge=[1, -1, 1])
    failed = jax.jit(lambda ridge: fit(y, ridge=ridge))(np.float32([1, np.nan, 1]))
    assert failed.status == lf.Status.INVALID_SETTING and np.isnan(failed.coef).all()
