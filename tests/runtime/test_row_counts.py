"""Small eager calls share programs across row counts, and lose nothing by it."""

import gc
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from compiling import record_compilations
from exact import Exact
from families import FAMILIES
from meshes import get_devices
from numpy.testing import assert_allclose
from reference import compute_distance, compute_predictions, least_squares, make_problem
from test_differential import Setup, check_fit

import linreg_flax as lf
from linreg_flax._src.runtime.driver import MAX_PADDED_ROWS, get_padded_size

pytestmark = pytest.mark.slow

FORMS = {
    "numpy": lambda X, y: (X, y),
    "pandas": lambda X, y: (
        pd.DataFrame(np.float64(X), columns=list("abc")),
        pd.Series(np.float64(y)),
    ),
    "jax": lambda X, y: jax.device_put((X, y)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_thousand_sizes_take_ten_compilations_at_most(form):
    every_X, every_y = make_problem(0, 5000, 3)
    with record_compilations() as names:
        for n in [1, 2, 3, 4, 256, 257, 512, 513, *range(45, 5001, 5)]:
            X, y = FORMS[form](every_X[:n], every_y[:n])
            prediction = lf.fit_closed_form(X, y).predict(X)
            score = float(lf.r2_score(y, prediction))
            if n < 600 or n % 500 == 0:
                right = compute_predictions(X, y)
                y = every_y[:n]
                assert_allclose(prediction, right, atol=1e-5)
                assert n == 1 or abs(score - (1 - np.var(right - y) / np.var(y))) < 1e-5
    assert len(names) <= 10


def test_transforms_compile_nothing_for_a_new_row_count():
    X, y = jax.device_put(make_problem(0, 40, 3))
    scaler = lf.Standardizer.fit(X)
    of_y = lf.Standardizer.fit(y)
    X, y = jax.device_put(make_problem(1, 41, 3))
    with record_compilations() as names:
        lf.Standardizer.fit(X)
        found = [lf.polynomial_features(X, 1)]
        found += [s.inverse_transform(s.transform(v)) for s, v in ((scaler, X), (of_y, y))]
    assert names == []
    for got, given in zip(found, (X, X, y), strict=True):
        assert isinstance(got, jax.Array) and got.dtype == np.float32
        assert_allclose(got, given, atol=1e-5)


def test_more_sizes_take_no_more_memory():
    X, y = make_problem(0, 8000, 3)

    def held_after(sizes):
        for n in sizes:
            lf.fit_closed_form(X[:n], y[:n]).predict(X[:n])
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    held_after([300])
    tracemalloc.start()
    try:
        # The first sizes fill JAX's bounded cache of array types.
        before = held_after(range(300, 3100))
        after = held_after(range(3100, 8000))
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 200_000 and after[1] <= before[1]


def test_padding_keeps_wide_data_wide_and_leaves_large_data_alone():
    for d in (1, 2, 3, 40, 100, 300, 1000, 10**5):
        counts = {n: get_padded_size(n, d, 1) for n in range(1, MAX_PADDED_ROWS + 2)}
        assert all(size >= n and (size < d) == (n < d) for n, size in counts.items() if size)
        assert counts[MAX_PADDED_ROWS + 1] is None
        assert d > 100 or (
            all(counts[n] for n in range(1, 5001))
            and set(counts.values()) <= {None, d - 1, *(2**i for i in range(7, 14))}
        )


@pytest.mark.optimized
@pytest.mark.parametrize("kind", ["float32", "host"])
def test_the_families_beside_much_padding(kind):
    setup = Setup("tall", kind, True)
    for number, draw in enumerate(FAMILIES.values()):
        for n, ridge in ((13, 1e-4), (23, 0.0), (257, 0.0), (1030, 1e-2)):
            X, y, w = draw(np.random.default_rng([n, number]), n, 24)
            X, y, w = (part.astype(setup.dtype) for part in (X, y, np.ones(n) if w is None else w))
            fit = lf.fit_closed_form(X, y, ridge=ridge, weights=w)
            check_fit(setup, fit, Exact(X, y, w, setup.dtype(ridge), True))


def test_results_stay_on_the_device_of_their_data():
    device = get_devices(3)[2]
    X, y = make_problem(0, 30, 3)
    there = jax.device_put(X, device)
    fit = lf.fit_closed_form(there, y)
    for result in (fit.kernel, fit.predict(X), lf.fit_closed_form(X, y).predict(there)):
        assert result.devices() == {device} and result.committed
    assert not lf.fit_closed_form(X, y).predict(X).committed
    assert_allclose(fit.coef, least_squares(X, y)[0], atol=1e-5)


def test_small_device_integers_keep_the_digits_that_float64_lacks(x64):
    steps = np.arange(60)
    times = jax.device_put(1_700_000_000_123_456_789 + steps[:, None])
    assert_allclose(lf.fit_closed_form(times, steps / 2).predict(times), steps / 2, atol=1e-9)
    scaled = lf.Standardizer.fit(times).transform(times)
    assert_allclose(scaled[:, 0], (steps - steps.mean()) / steps.std(), atol=1e-9)


def test_descent_at_its_defaults_shares_programs_too():
    X, y = make_problem(0, 5000, 3)
    with record_compilations() as names:
        for n in range(5, 5001, 25):
            found = lf.fit_sgd(X[:n], y[:n]).predict(X[:n])
            assert compute_distance(found, compute_predictions(X[:n], y[:n]), y[:n]) < 1e-3
    assert len(names) <= 10
