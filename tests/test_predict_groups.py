"""Stacked fits, applied to each row by its own group or to all rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import linreg_flax as lf
from linreg_flax._src.runtime.tuning import is_tuned_for_cpu

SLOPES = np.array([[0.5, 1.0], [-2.0, 3.0], [4.0, 0.25]])
IDS = np.array([2, 0, 1, 1, 3, 0])


@pytest.fixture(scope="module")
def stack():
    """Three groups of timestamps, years apart, and a fourth whose fit failed."""
    rng = np.random.default_rng(0)
    near = rng.integers(0, 60, (3, 12, 2)).astype(float)
    starts = np.array([[1.7e9, 0], [1.6e9, 0], [1.5e9, 0], [0, 0]])
    fits = [lf.fit_closed_form(near[g] + starts[g], near[g] @ SLOPES[g] + g) for g in range(3)]
    failed = fits[0].replace(kernel=fits[0].kernel * np.nan, status=jnp.int32(lf.Status.NO_DATA))
    fits = jax.tree.map(lambda *leaves: jnp.stack(leaves), *fits, failed)
    new = rng.integers(0, 60, (6, 2))
    right = np.where(IDS < 3, (new * SLOPES[IDS % 3]).sum(1) + IDS, np.nan)
    return fits, new + starts[IDS], right, starts


def test_each_row_gets_its_own_fit_with_host_digits(stack):
    fits, X, right, _ = stack
    np.testing.assert_allclose(fits.predict(X, groups=IDS), right, atol=1e-5)
    np.testing.assert_allclose(fits.predict(X[0], groups=2), right[0], atol=1e-5)
    cube = fits.predict(X.reshape(2, 3, 2), groups=IDS.reshape(2, 3))
    np.testing.assert_allclose(cube, right.reshape(2, 3), atol=1e-5)
    many = fits.predict(np.tile(X, (20_000, 1)), groups=np.tile(IDS, 20_000))
    np.testing.assert_allclose(many, np.tile(right, 20_000), atol=1e-5)
    traced = jax.jit(lambda fits, ids: fits.predict(X, groups=ids))
    np.testing.assert_allclose(traced(fits, IDS), right, atol=1e-4)
    stray = traced(fits, np.array([-1, 4, 1, 1, 3, 0]))
    np.testing.assert_allclose(stray, [np.nan, np.nan, *right[2:]], atol=1e-4)


def test_many_columns_of_nanoseconds_that_a_program_closes_over():
    rng = np.random.default_rng(0)
    d = 67
    near = rng.integers(0, 60, (2, 50, d))
    slopes = rng.normal(size=(2, d, 2))
    times = near + np.array([1.7e18, 1.6e18], np.int64)[:, None, None]
    y = near @ slopes
    fits = jax.tree.map(lambda *leaves: np.stack(leaves), *map(lf.fit_closed_form, times, y))
    ids = np.arange(2).repeat(50).reshape(2, 50)
    traced = jax.jit(lambda fits: fits.predict(times, groups=ids))
    for found in (fits.predict(times, groups=ids), traced(fits)):
        np.testing.assert_allclose(found, y, atol=1e-5 * y.std())


def test_without_groups_every_fit_predicts_every_row_with_host_digits(stack):
    fits, X, right, _ = stack
    for copies in (1, 5000):
        every = fits.predict(np.tile(X, (copies, 1)))
        assert every.shape == (4, 6 * copies) and every.dtype == np.float64
        np.testing.assert_allclose(every[:, -6:][IDS, np.arange(6)], right, atol=1e-5)


def test_a_failed_group_or_a_nan_row_spoils_no_gradient(stack):
    fits, X, _, _ = stack
    X = jnp.asarray(X).at[5].set(jnp.nan)
    kept = (IDS < 3) & (np.arange(6) < 5)

    def compute_total(kernel, X):
        return jnp.where(kept, fits.replace(kernel=kernel).predict(X, groups=IDS), 0).sum()

    of_kernel, of_X = jax.jit(jax.grad(compute_total, (0, 1)))(fits.kernel, X)
    np.testing.assert_allclose(of_X, SLOPES[IDS % 3] * kept[:, None], atol=1e-6)
    origin = np.float64(fits.origin.high) + np.float64(fits.origin.low)
    sums = [(np.float64(X) - origin[g])[kept & (g == IDS)].sum(0) for g in range(4)]
    np.testing.assert_allclose(of_kernel[..., 0], sums, rtol=1e-6)


def test_memory_follows_the_rows_and_not_rows_times_groups(stack):
    fits, X, right, _ = stack
    fits = jax.tree.map(lambda leaf: np.concatenate([leaf] * 2500), fits)
    X = np.tile(X, (10**5, 1))
    right = np.tile(right, 10**5)
    ids = np.tile(IDS + 9996, 10**5)
    with jax.enable_x64(True):  # So that X arrives with its digits.
        by_group = jax.jit(lambda fits, X, ids: fits.predict(X, groups=ids)).lower(fits, X, ids)
        by_all = jax.jit(lf.Fit.predict).lower(fits, X[:1002])
        by_group = by_group.compile()
        by_all = by_all.compile()
        np.testing.assert_allclose(by_group(fits, X, ids), right, atol=1e-5)
        every = np.asarray(by_all(fits, X[:1002]))
    np.testing.assert_allclose(every[ids[:1002], np.arange(1002)], right[:1002], atol=1e-5)
    if is_tuned_for_cpu():  # Only a CPU predicts in chunks.
        assert by_group.memory_analysis().temp_size_in_bytes < X.nbytes
    assert by_group.memory_analysis().temp_size_in_bytes < 4 * X.nbytes
    assert by_all.memory_analysis().temp_size_in_bytes < 2 * every.nbytes


def test_bad_groups_are_refused_with_their_cause(stack):
    fits, X, _, _ = stack
    frame = pd.DataFrame(X)
    for call, cause in [
        (lambda: fits.predict(X, groups=IDS + 1), "holds 4 at row 4"),
        (lambda: fits.predict(X, groups=IDS[1:]), "one id a row"),
        (lambda: fits.predict(frame, groups=pd.Series(IDS)[::-1]), "another order"),
        (lambda: jax.tree.map(lambda x: x[0], fits).predict(X, groups=IDS), "stacked along one"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
