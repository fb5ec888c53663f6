"""`sufficient_stats`, `merge` and `solve`."""

import functools

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import (
    X4,
    Y4,
    compute_distance,
    compute_predictions,
    get_tolerance,
    least_squares,
    make_problem,
    some_weights,
)

import linreg_flax as lf


def scan_rows(X, y, chunks):
    def add_chunk(stats, chunk):
        return stats.merge(lf.sufficient_stats(*chunk)), None

    pieces = X.reshape(chunks, -1, X.shape[1]), y.reshape(chunks, -1)
    return jax.lax.scan(add_chunk, lf.SufficientStats.empty(X.shape[1]), pieces)[0]


@pytest.mark.slow
@given(
    seed=st.integers(0, 2**16),
    ridge=st.sampled_from([0.0, 0.2]),
    use_bias=st.booleans(),
    kind=st.sampled_from([{}, {"condition": 100}, {"rank": 2}]),
)
def test_any_split_and_order_gives_the_in_memory_fit(dtype, seed, ridge, use_bias, kind):
    X, y = make_problem(seed, 60, 4, k=2, dtype=dtype, **kind)
    w = some_weights(seed, 60, dtype)
    rng = np.random.default_rng(seed)
    chunk = rng.integers(0, 8, 60) ** 2 // 5  # Some chunks are tiny, and some empty.
    parts = [lf.sufficient_stats(X, y, weights=w * (chunk == i)) for i in range(10)]
    while len(parts) > 1:
        parts.append(parts.pop(rng.integers(len(parts))).merge(parts.pop(rng.integers(len(parts)))))
    fit = parts[0].solve(ridge=ridge, use_bias=use_bias)
    expected = compute_predictions(X, y, ridge=ridge, weights=w, use_bias=use_bias)
    assert parts[0].count == np.count_nonzero(w)
    assert fit.rank == kind.get("rank", 4)
    assert compute_distance(fit.predict(X), expected, y) < 10 * get_tolerance(dtype)


@pytest.mark.parametrize(
    "offset, kind", [(1e6, np.float32), (1.7e9, np.float64), (1e14, np.float64)]
)
def test_large_offsets(offset, kind):
    X, y = make_problem(0, 3000, 3)
    X[:, 0] += np.linspace(0, 50, 3000, dtype=np.float32)
    X = (np.float64(X) + offset).astype(kind)
    parts = [lf.sufficient_stats(X[i : i + 10], y[i : i + 10]) for i in range(0, 3000, 10)]
    fit = functools.reduce(lf.SufficientStats.merge, parts).solve()
    assert (
        compute_distance(fit.predict(X), compute_predictions(np.float64(X) - offset, y), y) < 1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("chunks", [30, 90_000])
@pytest.mark.optimized
def test_a_scan_keeps_collinear_columns_collinear(chunks):
    rng = np.random.default_rng(0)
    X = np.c_[np.eye(3)[rng.integers(0, 3, 90_000)], np.full(90_000, 0.1), rng.normal(size=90_000)]
    X, y = np.float32(X), np.float32(X @ [1, 2, 6, 0, 1] + rng.normal(size=90_000))
    fit = jax.jit(scan_rows, static_argnums=2)(X, y, chunks).solve()
    assert fit.rank == 3
    assert_allclose(fit.coef, least_squares(X, y, rank=3)[0], atol=1e-4)


def test_columns_of_extreme_scales():
    X, y = make_problem(0, 200, 3)
    X[:100, 0] = 0
    scale = np.float32([1e-30, 1, 1e30])
    assert_allclose(scan_rows(X * scale, y, 10).solve().coef * scale, least_squares(X, y)[0], 1e-4)


@pytest.mark.parametrize("doublings", [23, 30, 40])
def test_counts_stay_exact(doublings):
    low = lf.sufficient_stats(X4, Y4)
    for _ in range(doublings):
        low = low.merge(low)
    assert low.merge(lf.sufficient_stats(X4[:1], Y4[:1])).count == 2 ** (doublings + 2) + 1
    high = lf.sufficient_stats(X4, Y4 + 4, weights=np.full(4, 3 * 2.0**doublings))
    assert_allclose(low.merge(high).solve().intercept, 0.7 + 3, rtol=1e-6)


def test_empty_is_the_identity_and_cannot_be_solved():
    stats = lf.sufficient_stats(X4, Y4)
    empty = lf.SufficientStats.empty(1)
    unweighted = lf.sufficient_stats(X4 * np.nan, Y4, weights=np.zeros(4))
    for nothing in (empty, unweighted, empty.merge(unweighted)):
        chex.assert_trees_all_equal(nothing.merge(stats), stats.merge(nothing), stats)
        assert jax.jit(lambda s: s.solve())(nothing).status == int(lf.Status.NO_DATA)
        with pytest.raises(ValueError, match="no data"):
            nothing.solve()


def test_a_bad_chunk_under_jit_is_remembered():
    X, y = make_problem(0, 60, 3)
    X[31, 1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        jax.jit(scan_rows, static_argnums=2)(X, y, 6).solve()


def test_chunks_are_matched_by_column_name():
    X, y = make_problem(0, 60, 3, condition=100)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    first = lf.SufficientStats.empty(3).merge(lf.sufficient_stats(frame[:30], y[:30]))
    fit = first.merge(lf.sufficient_stats(frame[["c", "a", "b"]][30:], y[30:])).solve()
    assert compute_distance(fit.predict(frame), compute_predictions(X, y), y) < 1e-4
    with pytest.raises(ValueError, match="different features"):
        first.merge(lf.sufficient_stats(frame.rename(columns={"a": "z"}), y))
    with pytest.raises(ValueError, match="3 features and 1 targets with those of 1 features"):
        first.merge(lf.sufficient_stats(X4, Y4))


def test_faded_chunks_count_for_nothing():
    faded = lf.sufficient_stats(X4, -Y4, weights=np.full(4, 1e-40))
    fit = faded.merge(lf.sufficient_stats(X4, Y4, weights=np.ones(4))).solve()
    assert_allclose(np.r_[fit.coef, fit.intercept], [2.2, 0.7], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("noise", [1, 1e-4])
def test_mse_and_its_derivatives_at_any_noise(noise):
    X, y = make_problem(0, 60, 3, noise=noise)
    fit = lf.fit_closed_form(X, y)
    origin, kernel, level = jax.device_get(fit).get_parameters()
    residual = (np.float64(X) - origin) @ kernel[:, 0]
    residual += level - y
    value, (in_X, in_y) = jax.jit(
        jax.value_and_grad(lambda X, y: scan_rows(X, y, 6).mse(fit), (0, 1))
    )(X, y)
    assert_allclose(value, np.mean(residual**2), rtol=1e-5)
    assert_allclose(in_y, -residual / 30, atol=1e-6 * noise)
    assert_allclose(in_X, np.outer(residual, kernel) / 30, atol=1e-6 * noise)


def test_stacks_merge_and_score_element_by_element():
    X, y = make_problem(0, 60, 3)
    halves = jax.vmap(lf.sufficient_stats)(X.reshape(2, 30, 3), y.reshape(2, 30))
    both = halves.merge(jax.tree.map(lambda leaf: leaf[::-1], halves))
    assert_allclose(
        both.mse(both.solve()), np.mean((compute_predictions(X, y) - y) ** 2), rtol=1e-5
    )


def test_too_many_columns_are_refused():
    with pytest.raises(ValueError, match="limit is 16384 columns"):
        lf.sufficient_stats(np.ones((2, 30_000), np.float32), [1, 2])


def test_decay_weighs_the_old_rows_less():
    X, y = make_problem(0, 60, 3)
    is_old = np.arange(60) < 30
    old, new = (lf.sufficient_stats(X, y, weights=1.0 * mask) for mask in (is_old, ~is_old))

    def compute_coef(factor):
        return least_squares(X, y, weights=np.where(is_old, factor, 1))[0]

    for factor in (0, 0.3, 1):
        stats = old.decay(factor).merge(new)
        assert stats.count == (60 if factor else 30)
        assert_allclose(stats.solve().coef, compute_coef(factor), atol=1e-5)
    slope = jax.jit(jax.grad(lambda factor: old.decay(factor).merge(new).solve().coef[0]))(0.3)
    assert_allclose(slope, (compute_coef(0.3001) - compute_coef(0.2999))[0] / 2e-4, rtol=1e-4)
    for _ in range(100):
        old = old.decay(1 - 1e-8)
    assert_allclose(old.total_weight, 30 * (1 - 1e-6), rtol=1e-7)


@pytest.mark.parametrize("factor", [-0.1, 1.1, np.nan])
def test_a_decay_out_of_range(factor):
    stats = lf.sufficient_stats(X4, Y4)
    with pytest.raises(ValueError, match="from 0 to 1"):
        stats.decay(factor)
    failed = jax.jit(lf.SufficientStats.decay)(stats, factor).merge(stats)
    assert failed.status == int(lf.Status.INVALID_SETTING)


@jax.jit
def fit_with_decay(X, y, factor):
    def take_step(stats, chunk):
        stats = stats.decay(factor).merge(lf.sufficient_stats(*chunk))
        fit = stats.solve()
        return stats, (fit.status, fit.coef, fit.predict(chunk[0]))

    return jax.lax.scan(take_step, lf.SufficientStats.empty(X.shape[2]), (X, y))[1]


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.01, 0.5, 0.95])
@pytest.mark.parametrize("change", ["none", "zero", "constant", "copy", "copy and constant"])
@pytest.mark.optimized
def test_a_long_decay_while_a_feature_stops_varying(change, factor):
    rng = np.random.default_rng(0)
    steps = 6000
    X = np.float32(rng.normal(size=(steps, 8, 4)))
    if "copy" in change:
        X[50:, :, 0] = X[50:, :, 3]
    if "constant" in change or change == "zero":
        X[50:, :, 1] = 0 if change == "zero" else 3.3
    y = np.float32(X @ [1, 2, 3, 4] + 0.1 * rng.normal(size=(steps, 8)))
    status, coef, predicted = map(np.asarray, fit_with_decay(X, y, np.float32(factor)))
    assert not status.any() and np.isfinite(coef).all()
    assert np.abs(coef - [1, 2, 3, 4]).max() < 3
    for step in np.geomspace(40, steps - 1, 30).astype(int):
        weights = np.repeat(factor ** np.arange(step, -1, -1.0), 8)[-40_000:]
        rows = X[: step + 1].reshape(-1, 4)[-40_000:]
        targets = y[: step + 1].ravel()[-40_000:]
        design = np.c_[rows, np.ones(len(rows))]
        best = np.linalg.lstsq(
            design * weights[:, None] ** 0.5, targets * weights**0.5, rcond=1e-7
        )[0]
        assert np.abs(predicted[step] - design[-8:] @ best).max() < 1e-4 * y.std(), step


@pytest.mark.slow
def test_decay_keeps_what_an_extreme_row_hides():
    X, y = make_problem(0, 60, 3)
    X[5] = 1e9
    stats = lf.sufficient_stats(X, y).decay(0.5).decay(0.5)
    assert_allclose(stats.solve().coef, least_squares(X, y)[0], rtol=1e-4)


def test_a_summary_gives_standard_errors():
    assert_allclose(lf.sufficient_stats(X4, Y4).summarize().stderr[1], 0.424264, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [0.1, 0.5])
@pytest.mark.parametrize("constant", [0, 3.3])
def test_a_constant_feature_decays_past_the_range_of_float64(x64, constant, factor):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 8, 4))
    X[50:, :, 1] = constant
    status, coef, _ = fit_with_decay(X, X @ [1, 2, 3, 4] + 0.1 * rng.normal(size=(3000, 8)), factor)
    assert not status.any() and np.abs(np.asarray(coef) - [1, 2, 3, 4]).max() < 3
    X[50:, :, 0] = X[50:, :, 3]
    y = X @ [1, 2, 3, 4] + 0.1 * rng.normal(size=(3000, 8))
    status, _, predicted = fit_with_decay(X, y, factor)
    assert not status.any() and np.abs(np.asarray(predicted) - y).max() < 0.6


def test_a_scan_may_close_over_host_float64_and_a_lone_target_may_change_its_name():
    X = np.arange(4.0)[:, None]
    y = np.array([1.0, 3, 4, 8])
    add_chunk = lambda stats, w: (stats.merge(lf.sufficient_stats(X, y, weights=w)), None)  # noqa: E731
    stats, _ = jax.lax.scan(add_chunk, lf.SufficientStats.empty(1), np.eye(4, dtype=np.float32))
    assert_allclose(stats.solve().coef, [2.2], rtol=1e-6)
    train, test = (lf.sufficient_stats(X, pd.Series(y, name=name)) for name in ("train", "test"))
    assert_allclose(test.mse(train.solve()), 0.45, rtol=1e-5)


def test_the_shortest_kernel_beside_a_tiny_column():
    X, y = make_problem(0, 4, 6)
    X[:, 2] *= np.float32(1e-15)
    assert_allclose(lf.sufficient_stats(X, y).solve().coef, least_squares(X, y)[0], atol=1e-6)
