"""Streams on both sides of the column count from which the root is deferred."""

import functools

import jax
import numpy as np
import pytest
from exact import Exact, relative_error
from families import FAMILIES
from numpy.testing import assert_allclose
from reference import least_squares, make_problem, slope_along
from test_differential import RIDGES, Setup, check_fit

import linreg_flax as lf
from linreg_flax._src.online.deferred_root import DEFERRED, MIN_DEFERRED_COLUMNS

pytestmark = [pytest.mark.optimized, pytest.mark.slow]
D = MIN_DEFERRED_COLUMNS


def merge_chunks(X, y, size):
    chunks = (lf.sufficient_stats(X[i : i + size], y[i : i + size]) for i in range(0, len(X), size))
    return functools.reduce(lf.SufficientStats.merge, chunks)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(family):
    X, y, weights = FAMILIES[family](np.random.default_rng(0), 512, D)
    X, y, weights = map(np.float32, (X, y, np.ones(512) if weights is None else weights))
    chunks = zip(*(np.split(part, 4) for part in (X, y, weights)), strict=True)
    stats = functools.reduce(
        lf.SufficientStats.merge, (lf.sufficient_stats(X, y, weights=w) for X, y, w in chunks)
    )
    for ridge in np.float32(RIDGES):
        check_fit(
            Setup("tall", "float32", True),
            stats.solve(ridge=ridge),
            Exact(X, y, weights, ridge, True),
            1e-4,
        )


@pytest.mark.parametrize("d", [D - 1, D])
def test_scores_errors_and_storage(d):
    X, y = make_problem(0, 600, d, noise=1e-3, condition=100)
    stats = lf.SufficientStats.from_dict(merge_chunks(X, y, 200).to_dict())
    assert (stats.min_rank == DEFERRED) == (d == D)
    exact = Exact(X, y, np.ones(600), 0, True)
    assert_allclose(
        stats.mse(stats.solve()), float(np.mean((exact.y - exact.X @ exact.coef) ** 2)), rtol=1e-4
    )
    assert_allclose(
        stats.summarize().stderr[1:], np.float64(exact.compute_inference("classical")[0]), rtol=1e-4
    )
    assert (
        relative_error(stats.solve(use_bias=False).coef, least_squares(X, y, use_bias=False)[0])
        < 1e-6
    )


@pytest.mark.parametrize(
    "chunk_size, cells",
    [(1, np.s_[0, :2]), (100, np.s_[0, :2]), (20, np.s_[0]), (100, np.s_[:50, :2])],
)
def test_an_extreme_row_gets_a_root(chunk_size, cells):
    X, y = make_problem(0, 400, D)
    X[cells] = 1e9
    stats = merge_chunks(X[100:], y[100:], 100).merge(merge_chunks(X[:100], y[:100], chunk_size))
    assert stats.min_rank != DEFERRED
    for ridge in (0, 0.01):
        assert (
            relative_error(
                stats.solve(ridge=ridge).coef, Exact(X, y, np.ones(400), ridge, True).coef
            )
            < 1e-3
        )


def test_many_merges_keep_a_near_duplicate_column():
    X, y = make_problem(0, 32_000, D)
    X[:, 1] = X[:, 0] + 3e-5 * X[:, 1]

    @jax.jit
    def fit_stream(X, y):
        def add_chunk(stats, chunk):
            return stats.merge(lf.sufficient_stats(*chunk)), None

        return jax.lax.scan(add_chunk, lf.SufficientStats.empty(D), (X, y))[0].solve()

    fit = fit_stream(X.reshape(-1, 16, D), y.reshape(-1, 16))
    assert relative_error(fit.coef, least_squares(X, y)[0]) < 1e-4


def test_derivatives_through_a_decayed_stream():
    X, y = make_problem(0, 300, D)
    point = np.float64(X), np.float64(y), np.linspace(1, 2, 150), np.float64(0.5)
    rng = np.random.default_rng(1)
    direction = [rng.normal(size=np.shape(part)) for part in point]

    def compute_loss(X, y, weights, decay):
        old = lf.sufficient_stats(X[:150], y[:150], weights=weights).decay(decay)
        return old.merge(lf.sufficient_stats(X[150:], y[150:])).solve(ridge=0.01).coef.sum()

    def compute_expected(X, y, weights, decay):
        return least_squares(X, y, 0.01, np.r_[decay * weights, np.ones(150)])[0].sum()

    gradients = jax.jit(jax.grad(compute_loss, range(4)))(*map(np.float32, point))
    assert_allclose(
        sum(map(np.vdot, gradients, direction)),
        slope_along(compute_expected, point, direction),
        rtol=1e-3,
    )
