"""The table of `ridge` in other libraries, from docs/solvers.md."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from reference import make_problem
from sklearn.linear_model import Ridge, RidgeCV, SGDRegressor

import linreg_flax as lf

RIDGE = 0.8
X, Y = make_problem(0, 60, 3, k=2)
W = np.float32(np.random.default_rng(0).uniform(1, 5, 60))


@pytest.mark.parametrize(
    "model",
    [
        Ridge(alpha=RIDGE * W.sum() / 2),
        RidgeCV(alphas=[RIDGE * W.sum() / 2]),
        SGDRegressor(
            alpha=RIDGE / 2 * W.mean(), max_iter=5000, tol=None, power_t=0.5, random_state=0
        ),
    ],
    ids=lambda model: type(model).__name__,
)
def test_scikit_learn_with_weights(model):
    model.fit(np.float64(X), np.float64(Y[:, 0]), sample_weight=W)
    fit = lf.fit_closed_form(X, Y[:, 0], ridge=RIDGE, weights=W)
    assert_allclose(fit.predict(X), model.predict(np.float64(X)), atol=2e-3)


@pytest.mark.parametrize("over_targets, decay", [(jnp.sum, RIDGE), (jnp.mean, RIDGE / 2)])
def test_optax_weight_decay_takes_no_step_from_the_fit(over_targets, decay):
    def compute_loss(params):
        return over_targets(jnp.mean((X @ params["kernel"] + params["bias"][None] - Y) ** 2, 0))

    params = lf.fit_closed_form(X, Y, ridge=RIDGE).params
    tx = optax.add_decayed_weights(decay, mask={"kernel": True, "bias": False})
    with jax.default_matmul_precision("highest"):
        step, _ = tx.update(jax.jit(jax.grad(compute_loss))(params), tx.init(params), params)
    assert all(np.abs(part).max() < 1e-5 for part in step.values())
