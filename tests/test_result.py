"""`Fit`: shapes and text."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import X4, Y4, compute_distance, compute_predictions, make_problem

import linreg_flax as lf


@pytest.mark.parametrize("k", [None, 1, 2])
@pytest.mark.parametrize("use_bias", [True, False])
def test_shapes_follow_y_and_params_fit_a_dense_layer(k, use_bias):
    X, y = make_problem(k=k)
    fit = lf.fit_closed_form(X, y, use_bias=use_bias)
    tail = y.shape[1:]
    assert (fit.coef.shape, fit.intercept.shape) == ((3, *tail), tail)
    assert fit.predict(X[0]).shape == tail
    assert fit.predict(X.reshape(2, 30, 3)).shape == (2, 30, *tail)
    assert ("bias" in fit.params) == use_bias
    dense = nn.Dense(k or 1, use_bias, precision="highest").apply({"params": fit.params}, X)
    assert_allclose(dense.reshape(y.shape), fit.predict(X), atol=1e-5)
    with pytest.raises(ValueError, match=r"\(\.\.\., 3\) is needed"):
        fit.predict(X[:, :2])


@pytest.mark.slow
@pytest.mark.parametrize("dtype, offset", [(np.float32, 0), (np.float64, 1e9)])
def test_predictions_for_a_large_host_array(dtype, offset):
    X, y = make_problem(0, 300_006, 8, k=2, dtype=dtype)
    X += offset
    fit = lf.fit_closed_form(X, y)
    for got in (
        fit.predict(X),
        fit.predict(np.asfortranarray(X)),
        fit.predict(X.reshape(-1, 3, 8)).reshape(-1, 2),
        jax.jit(lambda: fit.predict(X))(),
    ):
        assert compute_distance(got, compute_predictions(np.float64(X) - offset, y), y) < 1e-5


def test_equations():
    X = np.float32([[0, 0], [1, 0], [0, 1000]])
    fit = lf.fit_closed_form(X, X @ [5, -0.00104] - 8)
    assert fit.equation() == "y = -8.00 + 5.00*x1 - 0.00104*x2"
    assert fit.equation(names=["a", "b"], digits=1) == "y = -8 + 5*a - 0.001*b"
    both = lf.fit_closed_form(X4, X4 * [-2, 3e9], use_bias=False)
    assert both.equation() == "y1 = -2.00*x1\ny2 = 3.00e+09*x1"
    with pytest.raises(ValueError, match="each of the 2 features"):
        fit.equation(names=["a"])


def test_a_large_fit_prints_in_a_few_lines():
    lines = repr(lf.fit_closed_form(*make_problem(0, 60, 30, k=10))).splitlines()
    assert lines[0] == "Fit(features=30, targets=10, float32, rank=30, status=OK)"
    assert len(lines) == 5 and lines[1].endswith("(22 more)")
    assert "stacked=(2,)" in repr(jax.vmap(lf.fit_closed_form, (None, 0))(X4, np.stack([Y4, Y4])))
