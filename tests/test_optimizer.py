"""Where `make_optimizer` puts its penalty, and which other optimizers the steps take."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import X4, Y4, least_squares, make_problem

import linreg_flax as lf

KEY = jax.random.key(0)


def find_decayed(params, **options):
    """The paths of the leaves that a step with no gradient halves. It must leave the rest alone."""
    params = jax.tree.map(lambda leaf: np.ones(np.shape(leaf), "float32"), params)
    tx = lf.make_optimizer(0.25, ridge=2.0, **options)
    updates, _ = jax.jit(tx.update)(jax.tree.map(np.zeros_like, params), tx.init(params), params)
    changes = {
        jax.tree_util.keystr(path, simple=True, separator="."): np.unique(update).item()
        for path, update in jax.tree.leaves_with_path(updates)
    }
    assert set(changes.values()) <= {0, -0.5}
    return {path for path, change in changes.items() if change}


def test_the_schedule():
    assert_allclose(lf.inverse_time_decay(0.5, 0.25)(np.array([0, 4, 12])), [0.5, 0.25, 0.125])


@pytest.mark.parametrize("name", ["learning_rate", "decay", "ridge"])
@pytest.mark.parametrize("value", [-1.0, np.nan])
def test_settings_are_checked(name, value):
    with pytest.raises(ValueError, match=f"{name} must be finite and not negative"):
        lf.make_optimizer(**{"learning_rate": 0.1, name: value})


@pytest.mark.parametrize(
    "params, expected",
    [
        ({"w": np.ones(3), "b": 1.0}, {"w"}),
        ({"W1": 1.0, "b1": 1.0, "w_out": 1.0, "width": 1.0}, {"W1", "w_out"}),
        ({"weights": [1.0, 1.0], "biases": [1.0, 1.0]}, {"weights.0", "weights.1"}),
        ({"value": {"kernel": 1.0, "bias": np.ones((2, 2))}}, {"value.kernel"}),
        ({"kernel": {"kernel": 1.0, "bias": 1.0}}, {"kernel.kernel"}),
    ],
)
def test_the_penalty_finds_weights_in_dicts(params, expected):
    assert find_decayed(params) == expected


def test_the_penalty_finds_partitioned_kernels():
    model = lf.LinearRegression(
        kernel_init=nn.with_partitioning(nn.initializers.ones, ("model", None)),
        bias_init=nn.with_partitioning(nn.initializers.ones, (None,)),
    )
    state = lf.create_train_state(KEY, model, X4, lf.make_optimizer(0.1, ridge=2.0))
    params = nn.unbox(lf.train_step(state, (X4, Y4))[0].params)
    # Residuals 0, -1, -1, -4. Gradients: -7.5 and 2 of decay for the kernel, -3 for the bias.
    assert_allclose([params["kernel"].item(), params["bias"].item()], [1.55, 1.3])


@pytest.mark.oldest
def test_the_penalty_finds_nnx_kernels():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(3, 2, rngs=rngs), nnx.LayerNorm(2, rngs=rngs))
    assert find_decayed(nnx.state(model)) == {"layers.0.kernel.value"}


def test_the_penalty_finds_equinox_weights_but_not_scales():
    def build_layers():
        return eqx.nn.Linear(3, 2, key=KEY), eqx.nn.LayerNorm(2), eqx.nn.GRUCell(2, 2, key=KEY)

    assert find_decayed(jax.eval_shape(build_layers)) == {"0.weight", "2.weight_ih", "2.weight_hh"}


def test_a_mask_is_a_tree_a_prefix_or_a_function():
    params = {"theta": np.ones(2), "head": {"kernel": 1.0, "bias": 1.0}}
    assert find_decayed(params, mask={"theta": False, "head": True}) == {"head.kernel", "head.bias"}
    assert find_decayed(params, mask=lambda tree: jax.tree.map(lambda p: p.ndim > 0, tree)) == {
        "theta"
    }
    layer = jax.eval_shape(lambda: eqx.nn.Linear(3, 2, key=KEY))
    assert find_decayed(layer, mask=jax.tree.map(lambda p: p.ndim == 1, layer)) == {"bias"}


@pytest.mark.parametrize(
    "params, mask", [({"theta": 1.0}, None), (np.ones(2), None), ({"kernel": 1.0}, False)]
)
def test_a_penalty_that_reaches_nothing_is_an_error(params, mask):
    def init_state(ridge):
        return lf.make_optimizer(0.1, ridge=ridge, mask=mask).init(params)

    for attempt in (init_state, jax.jit(init_state)):
        with pytest.raises(ValueError, match="ridge would penalise no parameter"):
            attempt(2.0)


@pytest.mark.parametrize("ridge", [0, np.zeros(2, "float32")])
def test_no_penalty_needs_no_weights(ridge):
    tx = lf.make_optimizer(0.5, ridge=ridge)
    params = np.float32([1, 2])
    assert_array_equal(jax.jit(tx.update)(params, tx.init(params), params)[0], [-0.5, -1])


def test_an_array_of_penalties_broadcasts_against_the_kernel():
    params = {"kernel": np.ones((2, 1), "float32")}

    def update_state(ridge):
        tx = lf.make_optimizer(0.5, ridge=ridge)
        return tx.update(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)[0]

    assert_array_equal(jax.jit(update_state)(np.float32([[0], [2]]))["kernel"], [[0], [-1]])
    with pytest.raises(ValueError, match=r"\(2,\) is not broadcastable to shape \(2, 1\)"):
        update_state(np.float32([0, 2]))


def test_any_model_and_decay_on_its_kernels_only():
    model = nn.Sequential(
        [nn.Dense(4, bias_init=nn.initializers.ones), nn.tanh, nn.Dense(1), jnp.squeeze]
    )
    state = lf.create_train_state(KEY, model, X4, lf.make_optimizer(0.5, ridge=1.0))
    after, _ = lf.train_step(state, lf.Batch(X4, Y4, np.zeros(4)))
    before = state.params["layers_0"]
    layer = after.params["layers_0"]
    assert_allclose(layer["kernel"], before["kernel"] / 2)
    assert_array_equal(layer["bias"], 1)


def build_sam(**options):
    return optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.01), **options)


OPTIMIZERS = {
    "adam": optax.adam(0.1),
    "momentum": optax.sgd(0.05, momentum=0.9),
    "accumulated": optax.MultiSteps(optax.sgd(0.1), 2),
    "lbfgs": optax.lbfgs(),
    "plateau": optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()),
    "sam": build_sam(),
    "opaque sam in a chain": optax.chain(optax.clip(10.0), build_sam(opaque_mode=True)),
    "sophia": optax.contrib.sophia(0.05, b1=0.5, gamma=1.0, weight_decay=0.0),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_other_optimizers_reach_least_squares(name):
    X, y = make_problem()
    with jax.numpy_dtype_promotion("standard"):
        state = lf.create_train_state(KEY, lf.LinearRegression(), X, OPTIMIZERS[name])
        state, _ = lf.train_epoch(state, (np.tile(X, (250, 1, 1)), np.tile(y, (250, 1))))
    assert state.step == 250
    assert_allclose(state.params["kernel"][:, 0], least_squares(X, y)[0], atol=1e-3)


def test_an_optimizer_that_fails_shows_its_own_error():
    def update_state(grads, state, params):
        raise ValueError("my own error")

    tx = optax.GradientTransformation(optax.init_empty_state, update_state)
    state = lf.create_train_state(KEY, lf.LinearRegression(), X4, tx)
    with pytest.raises(ValueError, match="my own error"):
        lf.train_step(state, (X4, Y4))
