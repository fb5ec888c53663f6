"""A caller may overwrite its NumPy arrays as soon as a call returns."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reference import make_problem

import linreg_flax as lf

SHAPE = 400_000, 8
X_SMALL, Y_SMALL = make_problem(0, 60, 8)


def copy_to_aligned_buffer(values):
    """Return a copy that starts on a multiple of 64 bytes, which JAX reads in place."""
    buffer = np.empty(values.nbytes + 64, np.uint8)
    aligned = np.ndarray(values.shape, values.dtype, buffer, -buffer.ctypes.data % 64)
    aligned[...] = values
    return aligned


def build_grouped_predict():
    fits = lf.sufficient_stats(X_SMALL, Y_SMALL, groups=np.arange(60) % 2).solve()
    return lambda X: fits.predict(X, groups=np.arange(len(X)) % 2)


def build_training(train, leading_shape):
    state = lf.create_train_state(
        jax.random.key(0), lf.LinearRegression(), X_SMALL, lf.make_optimizer(0.1)
    )
    y = jax.numpy.ones(leading_shape)
    return lambda X: train(state, lf.Batch(X.reshape(*leading_shape, 8), y))[0].params["kernel"]


BUILDERS = {
    "predict": lambda: lf.fit_closed_form(X_SMALL, Y_SMALL).predict,
    "predict by group": build_grouped_predict,
    "predict_interval": lambda: lf.summarize(X_SMALL, Y_SMALL).predict_interval,
    "variance": lambda: lf.Posterior.prior(8).update(X_SMALL, Y_SMALL).variance,
    "transform": lambda: lf.Standardizer.fit(X_SMALL).transform,
    "inverse_transform": lambda: lf.Standardizer.fit(X_SMALL).inverse_transform,
    "polynomial_features": lambda: lambda X: lf.polynomial_features(X, 1),
    "make_batches": lambda: lambda X: lf.make_batches(X, X[:, 0], 1000).X,
    "train_step": lambda: build_training(lf.train_step, SHAPE[:1]),
    "train_epoch": lambda: build_training(lf.train_epoch, (400, 1000)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILDERS)
def test_the_result_is_that_of_the_array_that_was_passed(name):
    function = BUILDERS[name]()
    X, _ = make_problem(1, *SHAPE)
    expected = np.array(function(copy_to_aligned_buffer(X)))
    for _ in range(5):
        buffer = copy_to_aligned_buffer(X)
        result = function(buffer)
        buffer[::-1] = 0
        assert_array_equal(result, expected)
