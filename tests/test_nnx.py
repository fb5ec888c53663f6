"""The NNX modules, against the linen ones. They run beside the oldest supported JAX."""

import importlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from processes import run_python
from reference import make_problem
from test_layers import KEY, assert_stats_match, make_sequences, make_tasks

import linreg_flax as lf

pytestmark = pytest.mark.oldest


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


@pytest.fixture
def modules(nnx):
    return importlib.import_module("linreg_flax.nnx")


def test_import_error_names_a_working_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "flax.nnx", None)
    monkeypatch.delattr("flax.nnx", raising=False)
    monkeypatch.delitem(sys.modules, "linreg_flax.nnx", raising=False)
    with pytest.raises(ImportError, match=r"jax==0\.11\.2"):
        importlib.import_module("linreg_flax.nnx")


def test_the_package_does_not_import_nnx(tmp_path):
    code = "import sys, linreg_flax; print('flax.nnx' in sys.modules)"
    assert run_python("-c", code, working_directory=tmp_path).strip() == "False"


def test_training_equals_linen(nnx, modules):
    X, y = make_problem(0, 50, 3)
    weights = np.float32(np.arange(50) % 7)
    batches = lf.make_batches(X, y, 8, weights=weights)
    batches = batches._replace(X=batches.X.at[0, 0].set(np.nan))
    tx = lf.make_optimizer(0.1, decay=0.1, ridge=0.1)
    state = lf.create_train_state(KEY, lf.LinearRegression(), X, tx)
    model = modules.LinearRegression(3, rngs=nnx.Rngs(0))
    nnx.update(model, state.params)
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    state, expected = lf.train_epoch(state, batches)
    assert_allclose(modules.train_epoch(model, optimizer, batches).loss, expected.loss, rtol=1e-5)
    state, expected = lf.train_step(state, (X, y))
    assert_allclose(modules.train_step(model, optimizer, (X, y)).loss, expected.loss, rtol=1e-5)
    assert_allclose(model.kernel[...], state.params["kernel"], rtol=1e-5)


@pytest.mark.slow
def test_head_and_its_gradient_equal_linen(nnx, modules):
    *arguments, weights = make_tasks((2,), 12, 4)
    linen = lf.RidgeHead(alpha=0.3)
    compute_loss = lambda variables: linen.apply(variables, *arguments, weights=weights).sum()  # noqa: E731
    expected, gradient = jax.value_and_grad(compute_loss)(linen.init(KEY, *arguments))
    actual, grads = nnx.value_and_grad(lambda head: head(*arguments, weights=weights).sum())(
        modules.RidgeHead(alpha=0.3)
    )
    assert_allclose(
        (actual, grads["log_alpha"][...]), (expected, gradient["params"]["log_alpha"]), rtol=1e-5
    )
    fixed = modules.RidgeHead(alpha=0.3, learn_alpha=False)
    assert not nnx.state(fixed, nnx.Param)
    assert_allclose(fixed(*arguments, weights=weights).sum(), expected, rtol=1e-5)


def test_probe_accumulates_under_jit_and_grad_until_eval(nnx, modules):
    X, y, mask = make_sequences()
    probe = modules.LinearProbe(3, decay=0.5)

    @nnx.jit
    def take_step(probe, X, y, mask):
        return nnx.grad(lambda probe, X: jnp.nansum(probe(X, y, weights=mask)), argnums=1)(probe, X)

    for step in range(3):
        take_step(probe, X[step], y[step], mask[step])
    nnx.view(probe, use_running_average=True)(X[0], y[0], weights=mask[0])
    probe.eval()
    probe(X[0], y[0], weights=mask[0])
    assert_stats_match(
        probe.stats.get_value(), X, y, mask * np.array([0.25, 0.5, 1])[:, None, None]
    )
