"""The library's signature: gradient descent ends where the normal equation says.

`fit_sgd` and a plain `train_epoch` loop are each compared with `fit_closed_form`, and all three
with float64 NumPy.
"""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import (
    compute_distance,
    compute_excess,
    compute_predictions,
    least_squares,
    make_problem,
    some_weights,
)

import linreg_flax as lf

pytestmark = pytest.mark.optimized

N = 150
D = 4
K = 2
descents = pytest.mark.parametrize(
    "batch_size, shuffle",
    [(None, False), (32, True), (32, False), (1, True)],
    ids=["batch", "mini-batch", "mini-batch in order", "stochastic"],
)


def assert_fit_sgd_reaches_it(X, y, key, batch_size, shuffle, **objective):
    fit = lf.fit_sgd(X, y, key=key, batch_size=batch_size, shuffle=shuffle, **objective)
    assert fit.status == 0 and fit.history.epochs <= 20
    assert compute_excess(fit, X, y, **objective) < 1e-6
    assert compute_distance(fit.predict(X), compute_predictions(X, y, **objective), y) < 1e-3
    closed_form = lf.fit_closed_form(X, y, **objective)
    assert compute_distance(fit.predict(X), np.float64(closed_form.predict(X)), y) < 1e-3


@pytest.mark.slow
@descents
@given(
    seed=st.integers(0, 2**16),
    ridge=st.sampled_from([0.0, 1e-4, 0.01, 10.0]),
    weighted=st.booleans(),
    scales=st.floats(0, 4),
    offset=st.sampled_from([0, 100]),
    condition=st.sampled_from([1, 10, 1000]),
)
def test_fit_sgd(batch_size, shuffle, seed, ridge, weighted, scales, offset, condition):
    X, y = make_problem(seed, N, D, K, dtype=float, condition=condition)
    order = np.argsort(y[:, 0])  # The worst order for descent.
    X = np.float32((X + offset) * np.logspace(-scales, scales, D))[order]
    weights = some_weights(seed, N) if weighted else np.ones(N, np.float32)
    key = jax.random.key(seed)
    assert_fit_sgd_reaches_it(
        X, np.float32(y[order]), key, batch_size, shuffle, ridge=ridge, weights=weights
    )


@pytest.mark.slow
def test_fit_sgd_on_one_target_with_no_weights(dtype):
    X, y = make_problem(0, N, D, dtype=dtype, condition=100)
    assert_fit_sgd_reaches_it(X, y, None, 32, True, ridge=0.0)


@pytest.mark.slow
@descents
def test_a_plain_loop(batch_size, shuffle):
    """Nothing is standardised, whitened or anchored here. The decaying rate does all the work."""
    X, y = make_problem(0, N, D, K)
    rate, decay = {None: (0.3, 0.0), 32: (0.1, 0.1), 1: (0.02, 0.02)}[batch_size]

    @jax.jit
    def train_model(ridge, weights):
        tx = lf.make_optimizer(rate, decay=decay, ridge=ridge)
        state = lf.create_train_state(jax.random.key(0), lf.LinearRegression(K), X, tx)

        def run_epoch(state, key):
            batches = lf.make_batches(
                X, y, batch_size, key=key if shuffle else None, weights=weights
            )
            return lf.train_epoch(state, batches)

        return jax.lax.scan(run_epoch, state, jax.random.split(jax.random.key(1), 2000))[0].params

    for ridge, weights in itertools.product(
        (0.0, 0.5), (np.ones(N, np.float32), some_weights(0, N))
    ):
        params = train_model(ridge, weights)
        closed_form = lf.fit_closed_form(X, y, ridge=ridge, weights=weights).params
        kernel, bias = least_squares(X, y, ridge, weights)
        for expected in ({"kernel": kernel, "bias": bias}, closed_form):
            assert_allclose(params["kernel"], expected["kernel"], atol=1e-3)
            assert_allclose(params["bias"], expected["bias"], atol=1e-3)
