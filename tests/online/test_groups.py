"""Grouped summaries, and the stacks of moments behind them."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from exact import Exact, relative_error
from families import FAMILIES
from meshes import make_mesh
from numpy.testing import assert_allclose, assert_array_equal
from reference import least_squares, make_problem
from test_differential import IS_DEEP, RIDGES, check_fit, parametrize_setups

import linreg_flax as lf
from linreg_flax._src.runtime.compute_dtype import with_compute_dtype
from linreg_flax._src.runtime.dataset import Config, Dataset
from linreg_flax._src.solvers.cross_validation import compute_fold_moments

OK = int(lf.Status.OK)
NO_DATA = int(lf.Status.NO_DATA)
# Group 1 is empty, and groups 2 and 3 have fewer rows than columns.
SIZES = (40, 0, 1, 2, 17)


def get_element(stack, i):
    return jax.tree.map(lambda leaf: leaf[i], jax.device_get(stack))


def make_groups(seed=0):
    rng = np.random.default_rng(seed)
    X, y = make_problem(seed, sum(SIZES), 3)
    ids = np.int32(rng.permutation(np.repeat(np.arange(len(SIZES)), SIZES)))
    return X, y + np.float32(ids) * X[:, 0], np.float32(rng.uniform(0.5, 2, len(X))), ids


def by_loop(X, y, weights, ids, groups=(0, 2, 3, 4), **settings):
    fits = (
        least_squares(X[ids == g], y[ids == g], weights=weights[ids == g], **settings)
        for g in groups
    )
    return np.array([fit[0] for fit in fits])


@jax.jit
def traced_fits(X, y, weights, ids):
    return lf.sufficient_stats(X, y, weights=weights, groups=ids, num_groups=len(SIZES)).solve()


@pytest.mark.slow
@parametrize_setups(
    ("tall", "float32", True),
    ("tall", "host", True),
    ("tall", "float64", False),
    where=lambda setup: setup.shape == "tall",
)
@pytest.mark.optimized
def test_every_family_as_a_group_of_one_table(setup):
    for seed in range(20 if IS_DEEP else 1):
        rng = np.random.default_rng(seed)
        parts = []
        for draw in FAMILIES.values():
            for n in (96, 24, 16):
                X, y, weights = draw(rng, n, 24)
                weights = rng.uniform(0.2, 3, n) if weights is None else weights
                weights *= 10 ** rng.uniform(-12, 12)
                parts.append([part.astype(setup.dtype) for part in (X, y, weights)])
        ids = np.repeat(np.arange(len(parts)), [len(part[0]) for part in parts])
        order = rng.permutation(len(ids))
        X, y, weights = (np.concatenate(part)[order] for part in zip(*parts, strict=True))
        with jax.enable_x64(setup.type == "float64"):
            stats = lf.sufficient_stats(X, y, weights=weights, groups=ids[order])
            for ridge in RIDGES:
                fits = stats.solve(ridge=ridge, use_bias=setup.use_bias)
                errors = np.asarray(stats.mse(fits))
                fits = jax.device_get(fits)
                for g, part in enumerate(parts):
                    exact = Exact(*part, setup.dtype(ridge), setup.use_bias)
                    check_fit(setup, get_element(fits, g), exact, limit=1e-4)
                    if exact.is_covered:
                        right = exact.compute_objective(exact.predict(part[0]), 0 * exact.coef)
                        assert abs(errors[g] / exact.y_deviation**2 - right) < 1e-4 * right + 1e-9


def test_groups_are_a_loop_of_fits():
    X, y, weights, ids = make_groups()
    stats = lf.sufficient_stats(X, y, weights=weights, groups=ids)
    assert_array_equal(stats.count, SIZES)
    assert_allclose(stats.total_weight, np.bincount(ids, weights), rtol=1e-6)
    for ridge in (0.0, 0.3):
        fits = stats.solve(ridge=ridge)
        assert fits.status.tolist() == [OK, NO_DATA, OK, OK, OK] and np.isnan(fits.coef[1]).all()
        expected = by_loop(X, y, weights, ids, ridge=ridge)
        assert_allclose(np.delete(fits.coef, 1, 0), expected, atol=1e-5)
        assert np.delete(fits.rank, 1).tolist() == [3, 0, 1, 3]
    squares = weights * (np.asarray(fits.predict(X, groups=ids)) - y) ** 2
    with np.errstate(invalid="ignore"):
        assert_allclose(
            stats.mse(fits), np.bincount(ids, squares) / np.bincount(ids, weights), atol=1e-6
        )
    whole = lf.SufficientStats.from_dict(stats.to_dict()).total()
    assert whole.count == len(X)
    assert_allclose(whole.solve().coef, least_squares(X, y, weights=weights)[0], atol=1e-5)


def test_stacks_merge_and_decay_element_by_element():
    X, y, weights, ids = make_groups()
    is_old = np.arange(len(X)) < 30
    factors = np.array([0.1, 1, 1, 1, 0])
    old, new = (
        lf.sufficient_stats(X, y, weights=weights * mask, groups=ids, num_groups=5)
        for mask in (is_old, ~is_old)
    )
    stats = lf.SufficientStats.empty(3, num_groups=5).merge(old).decay(factors).merge(new)
    weights = weights * np.where(is_old, factors[ids], 1)
    assert_array_equal(stats.count, np.bincount(ids, weights > 0))
    assert_allclose(np.delete(stats.solve().coef, 1, 0), by_loop(X, y, weights, ids), atol=1e-5)


def test_a_bad_row_fails_its_own_group_and_a_stray_id_fails_all():
    X, y, weights, ids = make_groups()
    row = np.flatnonzero(ids == 4)[0]
    good = traced_fits(X, y, weights, ids)
    is_row = np.arange(len(X)) == row
    holed = np.where(is_row[:, None], np.float32("nan"), X)
    for arguments, status, message in (
        ((holed, y, weights), lf.Status.NON_FINITE, f"NaN.*row {row}"),
        ((X, y, np.where(is_row, -weights, weights)), lf.Status.NEGATIVE_WEIGHT, f"row {row}"),
    ):
        fits = traced_fits(*arguments, ids)
        assert fits.status.tolist() == [OK, NO_DATA, OK, OK, status]
        assert_array_equal(fits.coef[:4], good.coef[:4])
        with pytest.raises(ValueError, match=message):
            lf.sufficient_stats(*arguments[:2], weights=arguments[2], groups=ids)
    for stray in (-1, 5):
        strayed = np.where(is_row, np.int32(stray), ids)
        assert set(traced_fits(X, y, weights, strayed).status.tolist()) == {
            lf.Status.INVALID_SETTING
        }
        with pytest.raises(ValueError, match=f"holds {stray} at row {row}"):
            lf.sufficient_stats(X, y, groups=strayed, num_groups=5)
        masked = traced_fits(holed, y, weights * ~is_row, strayed)
        assert_allclose(masked.coef[4], by_loop(X, y, weights * ~is_row, ids, [4])[0], atol=1e-5)


def test_what_is_refused():
    X, y, weights, ids = make_groups()
    stats = lf.sufficient_stats(X, y, weights=weights, groups=ids)
    for call, message in (
        (lambda: lf.sufficient_stats(X, y, num_groups=5), "without groups"),
        (lambda: lf.sufficient_stats(X, y, groups=ids + 10**9), "renumber"),
        (lambda: jax.jit(lambda g: lf.sufficient_stats(X, y, groups=g))(ids), "Pass num_groups"),
        (lambda: stats.merge(lf.SufficientStats.empty(3, num_groups=4)), "same num_groups"),
        (lambda: stats.solve(ridge=jnp.float32(-1)), "ridge must be"),
        (lambda: stats.decay([0.5, 0.5]), "one for each element"),
        (lambda: lf.SufficientStats.empty(3).total(), "elements of a stack"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_gradients_are_those_of_a_loop():
    X, y, weights, ids = make_groups()
    X[0] = np.nan
    weights[0] = 0
    pull = np.float32([1, -2, 0.5])

    def compute_loss(X, y, weights):
        stats = lf.sufficient_stats(X, y, weights=weights, groups=ids)
        fits = stats.solve(ridge=0.1)
        whole = stats.total().solve(ridge=0.1)
        return (jnp.where(fits.status[:, None] == 0, fits.coef, 0).sum(0) + whole.coef) @ pull

    expected = [np.zeros(part.shape) for part in (X, y, weights)]
    for mask in (ids == 0, ids == 3, ids == 4, ids >= 0):  # One row alone has coefficients of 0.
        exact = Exact(X, y, weights * mask, 0.1, True)
        for total, part in zip(expected, exact.compute_gradients(pull), strict=False):
            total[exact.live] += part
    for got, right in zip(
        jax.jit(jax.grad(compute_loss, (0, 1, 2)))(X, y, weights), expected, strict=True
    ):
        assert relative_error(got, right) < 1e-5


def test_frames_of_timestamps_far_from_one_another():
    ids = np.arange(60) % 3
    steps = np.arange(60) ** 2 % 59
    columns = {"t": np.array([0, 17 * 10**8, 17 * 10**17])[ids] + steps, "x": np.cos(np.arange(60))}
    y = (ids + 1) * steps + columns["x"]
    frame = pl.DataFrame(columns | {"g": ids})
    first = lf.sufficient_stats(frame["t", "x"][:30], y[:30], groups=frame["g"][:30])
    frame = pd.DataFrame(columns | {"g": ids})
    fits = first.merge(
        lf.sufficient_stats(frame[["x", "t"]][30:], y[30:], groups=frame.g[30:])
    ).solve()
    assert fits.feature_names == ["t", "x"]
    assert_allclose(fits.coef, [[1, 1], [2, 1], [3, 1]], atol=1e-5)
    assert_allclose(fits.predict(frame, groups=frame.g), y, atol=1e-4)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_huge_collinear_group_among_many_tiny_ones():
    rng = np.random.default_rng(0)
    n = 300_000
    count = 20_000
    ids = rng.permutation(np.r_[np.zeros(n - 2 * count, int), np.arange(2 * count) % count])
    X = np.float32(np.eye(3)[rng.integers(0, 3, n)] * 0.1)
    y = np.float32(X @ [10, 20, 60] + rng.normal(size=n))
    stats = lf.sufficient_stats(X, y, groups=ids)
    fits = stats.solve()
    whole = stats.total().solve()
    assert not fits.status.any() and fits.rank[0] == whole.rank == 2
    for g in (0, 1, 2, count - 1):
        assert_allclose(
            fits.coef[g],
            least_squares(X[ids == g], y[ids == g], rank=int(fits.rank[g]))[0],
            atol=1e-4,
        )
    assert_allclose(whole.coef, least_squares(X, y, rank=2)[0], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str
)
def test_sharded_rows(kind):
    X, y, weights, ids = make_groups()
    order = np.argsort(ids)  # So that most devices lack most groups.
    by_rows = jax.NamedSharding(make_mesh((4,), ("rows",), (kind,)), jax.P("rows"))
    parts = jax.device_put([part[order] for part in (X, y, weights, ids)], by_rows)
    if kind == jax.sharding.AxisType.Auto:
        fits = traced_fits(*parts)
    else:
        stats = lf.sufficient_stats(*parts[:2], weights=parts[2], groups=parts[3])
        fits = stats.solve()
        assert stats.total().decay(0.5).count == len(X)
    assert_allclose(np.delete(np.asarray(fits.coef), 1, 0), by_loop(X, y, weights, ids), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("centre", [True, False])
def test_all_but_one_with_many_columns_and_targets(x64, centre):
    rng = np.random.default_rng(0)
    n = 3000
    d = 50
    k = 60
    X = rng.normal(size=(n, d)) + 1
    ids = np.int32(rng.integers(0, 3, n))
    X[:, 1] = np.where(ids == 0, X[:, 1], X[:, 0])  # Collinear once fold 0 is left out.
    y = rng.normal(size=(n, k))

    @jax.jit
    def compute_training_moments(X, y, ids):
        config = Config(X.dtype, k, centre, column_eps=(2.0**-52,), group_count=3)
        return with_compute_dtype(compute_fold_moments)(Dataset(X, y, config, ids=ids))[0]

    stack = compute_training_moments(X, y, ids)
    for fold in range(4):
        moments = get_element(stack, fold)
        rest = np.c_[X, y][ids != fold]
        rest = (rest - centre * rest.mean(0)) / np.asarray(moments.unit) / len(rest) ** 0.5
        root = np.asarray(moments.root.matrix)
        assert moments.status == 0 and moments.weight == len(rest)
        assert_allclose(moments.covariance, rest[:, :d].T @ rest, atol=1e-12)
        assert_allclose(root[:, :d].T @ root, rest[:, :d].T @ rest, atol=1e-12)
        assert_allclose((root**2).sum(0)[d:], (rest**2).sum(0)[d:])
        assert (np.linalg.svdvals(root[:, :d])[-1] < 1e-14) == (fold == 0)
