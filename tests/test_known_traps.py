"""Small inputs that commonly break least-squares code, and their neighbours."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import X4, Y4, A, B

import linreg_flax as lf


def fit_stream(X, y, ridge=0.0, weights=None):
    return lf.sufficient_stats(X, y, weights=weights).solve(ridge=ridge)


solvers = pytest.mark.parametrize("solve", [lf.fit_closed_form, lf.fit_sgd, fit_stream])


def assert_line(fit, coef, intercept, rtol=1e-5, atol=1e-5):
    assert_allclose(fit.coef, np.atleast_1d(coef), rtol=rtol)
    assert_allclose(fit.intercept, intercept, rtol=rtol, atol=atol)


@pytest.mark.slow
@solvers
def test_offset_is_not_rank_loss(solve):
    x = np.arange(4000, dtype=np.float32)
    assert_line(solve(x[:, None], 2 * x + 500), 2, 500, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("n", [100, 10_000, 1_000_000])
def test_cutoff_does_not_grow_with_rows(n):
    a = np.tile(A, n // 4)
    b = np.tile(B, n // 4)
    X = np.stack([a, a + b / 512], axis=1)
    assert_line(lf.fit_closed_form(X, X @ np.float32([3, -2])), [3, -2], 0, rtol=1e-4)


def test_cutoff_does_not_pass_one():
    x = np.tile(A, 225_000)
    assert_line(lf.fit_closed_form(x[:, None], 3 * x), 3, 0)


@pytest.mark.slow
@pytest.mark.parametrize("solve", [lf.fit_closed_form, fit_stream])
@pytest.mark.parametrize("n", [300, 300_000])
def test_all_dummies(solve, n):
    group = np.arange(n) % 3
    fit = solve(np.eye(3, dtype=np.float32)[group], np.float32([1, 2, 6])[group])
    assert_line(fit, [-2, -1, 3], 3)
    assert fit.rank == 2


@pytest.mark.slow
@solvers
@pytest.mark.parametrize(
    "start, convert",
    [
        (1_700_000_000, np.float64),
        (1_700_000_000, np.int64),
        (-1_700_000_000, np.int32),
        (4_000_000_000, np.uint32),
        (1_700_000_000, jnp.asarray),
        (1_700_000_000, np.ndarray.tolist),
        (10**15, np.float64),
        (1_700_000_000_123_456_789, np.int64),
    ],
)
def test_no_silent_downcast(solve, start, convert):
    x = convert(start + np.arange(60)[:, None])
    y = 0.5 * np.arange(60) + 3
    fit = solve(x, y)
    assert_allclose(fit.coef, [0.5], rtol=1e-5)
    assert_allclose(fit.predict(x), y, atol=1e-4)
    assert_allclose(jax.jit(lambda fit: fit.predict(x))(fit), y, atol=1e-4)
    assert_allclose(jax.jit(lambda: solve(x, y).predict(x))(), y, atol=1e-4)


def test_offset_targets_keep_their_slope():
    assert_allclose(lf.fit_closed_form(X4, np.float64(Y4) + 1e12).coef, [2.2], rtol=1e-6)


def test_tied_singular_values():
    def compute_total(X, y):
        return lf.fit_closed_form(X, y, use_bias=False).coef.sum()

    dX, dy = jax.grad(compute_total, (0, 1))(jnp.eye(3, 2), jnp.array([1.0, 2, 3]))
    assert_allclose(dX, [[-1, -2], [-1, -2], [3, 3]], atol=1e-5)
    assert_allclose(dy, [1, 1, 0], atol=1e-5)


@pytest.mark.slow
@solvers
def test_masked_nan(solve):
    X = np.vstack([X4, np.float32([[np.nan]])])
    y = np.append(Y4, np.float32(np.nan))
    w = np.float32([1, 1, 1, 1, 0])
    assert_line(solve(X, y, weights=w), 2.2, 0.7)
    grads = jax.grad(lambda X, y, w: solve(X, y, weights=w).coef[0], (0, 1, 2))(X, y, w)
    assert all(np.isfinite(g).all() and not g[4].any() for g in grads)
    assert_allclose(grads[1], [-0.3, -0.1, 0.1, 0.3, 0], atol=1e-5)


@solvers
def test_weight_is_not_its_root(solve):
    assert_line(solve(X4, Y4, weights=[1, 1, 1, 3]), 2.375, 0.583333)


@solvers
def test_bias_is_not_penalised(solve):
    assert_line(solve([[-1.0], [1.0]], [98.0, 102.0], ridge=2), 1, 100)


def test_unscaled_data_and_a_step_too_large():
    x = np.linspace(0, 1000, 20, dtype=np.float32)[:, None]
    y = 3 * x[:, 0] + 1
    assert_line(lf.fit_sgd(x, y), 3, 1, atol=1e-3)
    with pytest.raises(ValueError, match=r"diverged.*learning_rate=0\.5 "):
        lf.fit_sgd(x, y, learning_rate=1e3)
    fit = jax.jit(lambda rate: lf.fit_sgd(x, y, learning_rate=rate))(1e3)
    assert fit.status == int(lf.Status.DIVERGED)
    assert np.isnan(fit.coef).all()


def test_padded_last_batch():
    x = np.arange(17, dtype=np.float32)
    slope, intercept = np.polyfit(x, (x - 4) ** 2, 1)
    fit = lf.fit_sgd(x[:, None], (x - 4) ** 2, batch_size=16, shuffle=False, epochs=5000)
    assert_line(fit, slope, intercept, rtol=1e-3)
    fit = lf.fit_sgd(X4, Y4, weights=[1, 1, 1, 3], batch_size=1, epochs=5000)
    assert_line(fit, 2.375, 0.583333, rtol=1e-3)


@pytest.mark.slow
@solvers
def test_parameter_type(x64, solve):
    slope = 1 + 2**-30
    fit = solve(np.float64(X4), slope * np.float64(X4[:, 0]))
    assert fit.params["kernel"].dtype == np.float64
    assert_allclose(fit.coef, [slope], rtol=1e-14)
    narrow = solve(X4, Y4, weights=np.ones(4), ridge=np.float64(0.1))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(narrow)} == {"float32", "int32"}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [np.float32, np.float64])
def test_rounding_noise_is_not_variance(kind):
    a = np.tile(A, 250)
    X = np.stack([np.full(1000, 0.1), 1e-12 * np.float64(a)], axis=1).astype(kind)
    Z = lf.Standardizer.fit(X).transform(X)
    assert_array_equal(Z[:, 0], 0)
    assert_allclose(Z[:, 1], a, rtol=1e-5)
    for solve in (lf.fit_closed_form, lf.fit_sgd, fit_stream):
        assert_allclose(solve(X, a).coef, [0, 1e12], rtol=1e-5)


def test_products_keep_float32_precision():
    X = (1 + 2**-12) * jnp.eye(256)
    kernel = jnp.ones((256, 2))
    output = lf.LinearRegression(2, use_bias=False).apply({"params": {"kernel": kernel}}, X)
    assert_array_equal(output, np.float32(1 + 2**-12))


@solvers
def test_fitting_has_no_side_effects(solve):
    X = np.float64(X4) + 1e9
    y = np.float64(Y4)
    settings = dict(jax.config.values)
    first = solve(X, y)
    second = solve(X, y)
    jax.tree.map(assert_array_equal, first, second)
    assert_array_equal(X, np.float64(X4) + 1e9)
    assert jax.config.values == settings


def test_importing_changes_no_setting_and_loads_no_extra():
    code = """
import sys, jax, flax.linen, optax
settings, modules = dict(jax.config.values), set(sys.modules)
import linreg_flax
assert jax.config.values == settings
assert not {"matplotlib", "sklearn", "pandas", "polars", "narwhals"} & (set(sys.modules) - modules)
jax.config.update("jax_num_cpu_devices", 2)  # Refused once a backend has started.
"""
    subprocess.run([sys.executable, "-c", code], check=True)
