"""`fit_rolling` against a loop of float64 fits, and against statsmodels."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exact import Exact, relative_error
from jax.sharding import NamedSharding, PartitionSpec
from meshes import make_mesh
from numpy.testing import assert_allclose, assert_array_equal
from processes import run_python
from statsmodels.regression.rolling import RollingOLS
from test_differential import RIDGES, check_fit, on_every_family, parametrize_setups

import linreg_flax as lf
from linreg_flax._src.online import refit
from linreg_flax._src.runtime.tuning import scale_for_device

N = 200
WINDOW = 30
NO_DATA = int(lf.Status.NO_DATA)
NON_FINITE = int(lf.Status.NON_FINITE)


def make_data(n=N, dtype=np.float32):
    rng = np.random.default_rng(n)
    X = rng.normal(size=(n, 3)) + np.linspace(0, 50, n)[:, None] * [0, 1, 0]
    y = X @ [1, -2, 0.5] + np.sin(np.arange(n) / 20) + rng.normal(size=n)
    return X.astype(dtype), y.astype(dtype), rng.uniform(0.5, 2, n).astype(dtype)


def get_element(fits, i):
    return jax.tree.map(lambda leaf: np.asarray(leaf)[i], fits)


def rows_of(i, window):
    return slice(max(i + 1 - (window or i + 1), 0), i + 1)


def solve_shortest(X, y, weights, ridge=0.0):
    """The intercept and the shortest kernel, by NumPy in float64."""
    X, y, weights = (np.float64(part)[weights > 0] for part in (X, y, weights))
    X0 = X - X[:1]
    shares = weights / weights.sum()
    d = X.shape[1]
    root = np.sqrt(shares)
    mean = shares @ X0
    design = np.r_[root[:, None] * (X0 - mean), np.diag(np.sqrt(np.ones(d) * ridge / 2))]
    coef = np.linalg.lstsq(design, np.r_[root * (y - shares @ y), np.zeros(d)], rcond=1e-11)[0]
    return np.r_[shares @ y - (X[0] + mean) @ coef, coef]


def check_windows(fits, X, y, weights, window, lasts, ridge=0.0):
    got = np.c_[fits.intercept, fits.coef]
    for i in lasts:
        own = rows_of(i, window)
        assert relative_error(got[i], solve_shortest(X[own], y[own], weights[own], ridge)) < 1e-6, i


def fit_weighted(X, y, weights, ridge=0.0):
    """Many tests share this one program."""
    return lf.fit_rolling(X, y, WINDOW, weights=weights, ridge=ridge, min_rows=1)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_setups(("tall", "float32", True), ("tall", "host", True), ("tall", "float64", False))
@on_every_family
def test_every_family(setup, family, X, y, weights):
    n = len(X)
    window = n * 5 // 8
    for ridge in RIDGES:
        options = dict(ridge=ridge, weights=weights, use_bias=setup.use_bias, min_rows=1)
        fits = lf.fit_rolling(X, y, window, **options)
        for i in (n // 8, window - 1, n * 3 // 4, n - 1):
            own = rows_of(i, window)
            if (weights[own] > 0).sum() > 2:
                exact = Exact(X[own], y[own], weights[own], setup.dtype(ridge), setup.use_bias)
                check_fit(setup, get_element(fits, i), exact, limit=1e-4)


@pytest.mark.parametrize("window", [WINDOW, None])
def test_statsmodels_and_frames(window):
    X, y, _ = make_data(dtype=np.float64)
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    fits = lf.fit_rolling(frame, pd.Series(y, name="z"), window)
    options = dict(window=N, expanding=True, min_nobs=4) if window is None else dict(window=window)
    theirs = RollingOLS(y, np.c_[np.ones(N), X], **options).fit(params_only=True).params
    assert_allclose(np.c_[fits.intercept, fits.coef], theirs, rtol=1e-5, atol=1e-6)
    assert_array_equal(fits.status, np.isnan(theirs[:, 0]) * NO_DATA)
    assert fits.feature_names == ["a", "b", "c"] and fits.target_names == ["z"]
    own = fits.predict(frame[["c", "a", "b"]], groups=np.arange(N))
    assert_allclose(own, theirs[:, 0] + (theirs[:, 1:] * X).sum(1), atol=1e-6)


@pytest.mark.slow
def test_many_tiles():
    X, y, _ = make_data(20_011)
    window = 700
    lasts = np.r_[window - 1 : len(X) : 53, len(X) - 1]
    clean = lf.fit_rolling(X, y, window)
    check_windows(clean, X, y, np.ones(len(X)), window, lasts)
    X[1280] = 1e6
    y[9999] = np.nan
    fits = lf.fit_rolling(X, y, window)
    holds = np.r_[1280:1980, 9999:10_699]
    assert_array_equal(np.delete(fits.coef, holds, 0), np.delete(clean.coef, holds, 0))
    assert_array_equal(np.flatnonzero(fits.status == NON_FINITE), holds[window:])


@pytest.mark.slow
@pytest.mark.parametrize("window", [256, 257, 768, None])
def test_long_windows_with_gaps(window):
    """Both sides of the length at which windows get a core, and cores with and without a rest."""
    X, y, weights = make_data(2000)
    weights[:140] = weights[500:745] = weights[::7] = 0
    X[weights == 0] = np.nan
    fits = lf.fit_rolling(X, y, window, weights=weights, min_rows=8)
    counts = np.array([(weights[rows_of(i, window)] > 0).sum() for i in range(len(X))])
    assert_array_equal(fits.status, (counts < 8) * NO_DATA)
    check_windows(fits, X, y, weights, window, np.flatnonzero(counts >= 8))


@pytest.mark.parametrize("row", [0, 59, 60, 75])
@pytest.mark.parametrize("size", [1e6, 1e30, np.nan, np.inf])
def test_a_row_touches_only_the_windows_that_hold_it(row, size):
    holds = (np.arange(N) >= row) & (np.arange(N) < row + WINDOW)
    clean = fit_weighted(*make_data())
    for argument in range(3):
        parts = make_data()
        parts[argument][row] = size
        fits = fit_weighted(*parts)
        for ours, theirs in zip(jax.tree.leaves(fits), jax.tree.leaves(clean), strict=True):
            assert_array_equal(np.asarray(ours)[~holds], np.asarray(theirs)[~holds])
        if not np.isfinite(size):
            assert_array_equal(fits.status, holds * NON_FINITE)
            assert np.isnan(np.asarray(fits.coef)[holds]).all()


def make_ill_conditioned(n=N, scale=1):
    X, y, weights = make_data(n)
    X[: 40 * scale, 0] = 0.1
    X[80 * scale : 125 * scale, 2] = 2 * X[80 * scale : 125 * scale, 1]
    weights[150 * scale : 178 * scale] = 0
    return X, y, weights


def test_constant_collinear_and_wide_windows():
    X, y, weights = make_ill_conditioned()
    fits = fit_weighted(X, y, weights)
    assert not np.any(fits.status)
    check_windows(fits, X, y, weights, WINDOW, range(N))
    assert np.asarray(fits.rank)[[0, 1, 39, 40, 124, 125, 177]].tolist() == [0, 1, 2, 3, 2, 3, 1]
    assert not np.asarray(fits.coef)[:40, 0].any()
    penalised = fit_weighted(X, y, weights, 0.1)
    check_windows(penalised, X, y, weights, WINDOW, range(N), 0.1)
    assert np.asarray(penalised.rank)[[39, 40, 124]].tolist() == [2, 3, -1]


@pytest.mark.slow
def test_long_collinear_windows_share_their_core():
    window = refit.LONG_WINDOW + 52
    X, y, weights = make_data(3000)
    X[:, 1] += 1e4
    X[:300, 2] = 2 * X[:300, 1]
    X[600:2900, 2] = 2 * X[600:2900, 1]
    fits = lf.fit_rolling(X, y, window, weights=weights, min_rows=1)
    lasts = [0, 1, 255, 256, 299, 300, 2698, 2699, 2815, 2816, 2899, 2900]
    check_windows(fits, X, y, weights, window, lasts)
    assert np.asarray(fits.rank)[lasts].tolist() == [0, 1, 2, 2, 2, 3, 3, 2, 2, 2, 2, 3]


def test_a_faint_outlier_is_no_origin():
    X, y, weights = make_data()
    X[60] = 1e9
    y[[60, 90]] = 1e12
    weights[[60, 90]] = 1e-30
    check_windows(fit_weighted(X, y, weights), X, y, weights, WINDOW, range(55, 125))


def test_nanosecond_timestamps_keep_their_digits():
    t = 1_700_000_000_000_000_000 + np.arange(N)[:, None] ** 2
    y = 0.5 * np.arange(N) ** 2 + 3
    y[0] = np.nan
    fits = lf.fit_rolling(t, y, 2)
    assert_allclose(fits.coef[2:], 0.5, rtol=1e-6)
    assert_allclose(fits.predict(t, groups=np.arange(N))[2:], y[2:], atol=1e-5)


@pytest.mark.parametrize("ridge", [[[0.0], [0.5], [9.0]], [0.0, 2.0], [[0, 1], [2, 0], [3, 4.0]]])
def test_a_ridge_by_feature_or_target(ridge):
    X, y, _ = make_data()
    Y = np.c_[y, y[::-1]]
    ridges = np.broadcast_to(ridge, (3, 2))
    fits = lf.fit_rolling(X, Y, WINDOW, ridge=ridge)
    for j in range(2):
        got = np.c_[fits.intercept[:, j], fits.coef[..., j]]
        for i in range(WINDOW - 1, N, 9):
            own = rows_of(i, WINDOW)
            right = solve_shortest(X[own], Y[own, j], np.ones(WINDOW), ridges[:, j])
            assert relative_error(got[i], right) < 1e-6


@functools.cache
def compute_gradients():
    def compute_loss(X, y, weights, ridge, g):
        fits = fit_weighted(X, y, weights, ridge)
        terms = jnp.concatenate([fits.intercept[:, None], fits.coef], axis=1)
        return (jnp.where(fits.status[:, None] == 0, terms, 0) * g).sum(), fits.status

    return jax.jit(jax.vmap(jax.grad(compute_loss, (0, 1, 2, 3), has_aux=True)))


@pytest.mark.slow
def test_gradients_under_vmap():
    """The elements: ordinary; with a ridge; with a NaN row; with a bad ridge; nearly collinear."""
    X, y, weights = (np.stack([part] * 5) for part in make_data())
    X[2, 100] = np.nan
    weights[0, 50] = 0
    X[4, :, 2] = X[4, :, 0] + 1e-5 * X[4, :, 2]
    ridge = np.float32([0, 0.3, 0.3, -1, 0])
    rng = np.random.default_rng(0)
    g = np.float32(rng.normal(size=(5, N, 4)) * (np.arange(N) >= 8)[:, None])
    grads, status = compute_gradients()(X, y, weights, ridge, g)
    assert (np.asarray(status)[3] == int(lf.Status.INVALID_SETTING)).all()
    assert all(np.isfinite(part).all() and not part[3].any() for part in map(np.asarray, grads))
    for m in (0, 1, 2, 4):
        right = [np.zeros(part.shape[1:], np.longdouble) for part in grads]
        for i in np.flatnonzero((np.asarray(status)[m] == 0) & (np.arange(N) >= 8)):
            own = rows_of(i, WINDOW)
            # A weight of 0 has the derivative of a tiny one.
            exact = Exact(X[m, own], y[m, own], weights[m, own] + 1e-30, ridge[m], True)
            at_zero = g[m, i, 0]
            shares = exact.shares
            in_X, in_y, in_weights, in_ridge = exact.compute_gradients(
                g[m, i, 1:] - at_zero * exact.x_mean
            )
            right[0][own] += in_X - at_zero * np.outer(shares, exact.coef)
            right[1][own] += in_y + at_zero * shares
            right[2][own] += in_weights + at_zero * (exact.y - exact.X @ exact.coef) / exact.total
            right[3] += in_ridge
        for name, ours, theirs in zip("Xywr", grads, right, strict=True):
            assert relative_error(np.asarray(ours)[m], theirs) < 1e-4, (m, name)


def test_sharded_rows():
    X, y, _ = make_data()
    by_row = NamedSharding(make_mesh((4,), ("rows",)), PartitionSpec("rows"))
    fits = lf.fit_rolling(*jax.device_put((X, y), by_row), WINDOW)
    check_windows(fits, X, y, np.ones(N), WINDOW, range(WINDOW - 1, N))


def test_bad_input():
    X, y, weights = make_data()
    for error, match, options in [
        (ValueError, "window must be at least 1", dict(window=0)),
        (TypeError, "window must be a Python int", dict(window=2.5)),
        (ValueError, "min_rows is 9", dict(window=8, min_rows=9)),
        (ValueError, "ridge must be finite", dict(window=8, ridge=-1.0)),
        (ValueError, "ridge has shape", dict(window=8, ridge=[1, 2])),
    ]:
        with pytest.raises(error, match=match):
            lf.fit_rolling(X, y, **options)
    with pytest.raises(ValueError, match="row 7 is -1"):
        fit_weighted(X, y, np.where(np.arange(N) == 7, -1, weights))
    with pytest.raises(ValueError, match="the limits are 256"):
        lf.fit_rolling(np.zeros((N, 257)), y, WINDOW)
    assert (np.asarray(fit_weighted(X, y, 0 * weights).status) == NO_DATA).all()


@pytest.mark.slow
def test_memory_follows_the_result():
    n = 100_000
    d = 64
    shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((n, d), (n,)))
    program = jax.jit(lambda X, y: lf.fit_rolling(X, y, 2000)).lower(*shapes).compile()
    assert program.memory_analysis().temp_size_in_bytes < 20 * (4 * n * d) + scale_for_device(2**26)


def test_the_example(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "rolling_betas.py"
    lines = run_python(script, working_directory=tmp_path).splitlines()
    before, after = ([float(x) for x in re.findall(r"-?\d+\.\d+", line)] for line in lines[:2])
    assert_allclose([before[:2], after[:2]], [[0.8, 0.3], [1.5, -0.4]], atol=0.1)
    assert 0.9 < after[2] < 1.3 and (tmp_path / "plots" / "rolling_betas.png").exists()
