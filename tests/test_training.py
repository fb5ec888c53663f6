"""The model, batches, and the pure steps."""

import ast
import shutil
import sys
from functools import partial
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from meshes import make_mesh
from numpy.testing import assert_allclose, assert_array_equal
from processes import run_python
from reference import X4, Y4, get_tolerance, least_squares, make_problem, some_weights
from scipy import stats

import linreg_flax as lf
from linreg_flax._src.solvers.sgd.shuffle import hash_bits, permute_indices

KEY = jax.random.key(0)


def new_state(X, tx, k=1, params=None):
    """The start is drawn by NumPy, since JAX's initialiser compiles for every shape."""
    kernel = np.random.default_rng(0).normal(0, X.shape[1] ** -0.5, (X.shape[1], k))
    params = params or {"kernel": kernel, "bias": np.zeros(k)}
    return lf.create_train_state(KEY, lf.LinearRegression(k), X, tx, params=params)


@pytest.fixture(scope="module")
def state():
    """One state for the tests on X4, since each new optimizer compiles the step again."""
    tx = lf.make_optimizer(0.1, ridge=2.0)
    return new_state(X4, tx, params={"kernel": [[1.0]], "bias": [1.0]})


def assert_is_first_step(state, metrics):
    # Residuals 0, -1, -1, -4. Gradients: -7.5 and 2 of decay for the kernel, -3 for the bias.
    assert metrics.loss == 4.5
    assert_allclose([state.params["kernel"].item(), state.params["bias"].item()], [1.55, 1.3])


@pytest.mark.parametrize("k, use_bias", [(1, True), (2, False)])
def test_the_model_is_a_dense_layer(dtype, k, use_bias):
    model = lf.LinearRegression(k, use_bias)
    rng = np.random.default_rng(0)
    for d, row_shapes in ((3, [(), (5,), (2, 5)]), (100, [(32,), (200,)])):
        inputs = [rng.normal(size=(*rows, d)).astype(dtype) for rows in row_shapes]
        shapes = jax.eval_shape(model.init, KEY, inputs[0])
        dense = nn.Dense(k, use_bias, param_dtype=dtype)
        assert shapes == jax.eval_shape(dense.init, KEY, inputs[0])
        variables = jax.tree.map(
            lambda s, d=d: rng.normal(0, d**-0.5, s.shape).astype(dtype), shapes
        )
        outputs = jax.jit(partial(jax.tree.map, partial(model.apply, variables)))(inputs)
        for X, output in zip(inputs, outputs, strict=True):
            params = variables["params"]
            expected = np.float64(X) @ params["kernel"] + params.get("bias", 0)
            assert (output.shape, output.dtype) == (expected.shape, dtype)
            assert_allclose(output, expected, atol=get_tolerance(dtype))


@pytest.mark.parametrize(
    "data, fields, parameters, output",
    [
        ("float16", {}, "float32", "float32"),
        ("int32", {}, "float64", "float64"),
        ("float64", {"param_dtype": "float32"}, "float32", "float64"),
        ("float32", {"dtype": "bfloat16"}, "float32", "bfloat16"),
    ],
)
def test_the_types_of_the_model(x64, data, fields, parameters, output):
    model = lf.LinearRegression(**fields)
    with jax.numpy_dtype_promotion("standard"):
        result, variables = jax.eval_shape(model.init_with_output, KEY, X4.astype(data))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {parameters}
    assert result.dtype == output


def test_the_initialisers_of_the_model():
    given = {"kernel_init": nn.initializers.constant(2), "bias_init": nn.initializers.ones}
    assert_array_equal(lf.LinearRegression(**given).init_with_output(KEY, X4)[0], 2 * X4 + 1)
    chex.assert_trees_all_equal(lf.LinearRegression().init(KEY, X4), nn.Dense(1).init(KEY, X4))


def test_the_model_and_the_step_export_with_a_symbolic_batch(state):
    X = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 1"), "float32")
    y = jax.ShapeDtypeStruct(X.shape[:1], "float32")
    predict = jax.export.export(jax.jit(partial(state.apply_fn, {"params": state.params})))(X)
    for rows in (X4, np.tile(X4, (500, 1))):
        assert_array_equal(predict.call(rows), rows + 1)
    step = jax.export.export(lf.train_step)(state, (X, y, y))
    assert_is_first_step(*step.call(state, (X4, Y4, np.ones(4, "float32"))))


@pytest.mark.parametrize("shape", [(16, 5), (32, 100)])
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_the_product_is_tuned_for_the_platform_that_it_is_lowered_for(platform, shape):
    X = np.ones(shape, "float32")
    model = lf.LinearRegression()
    traced = jax.jit(model.apply).trace(jax.eval_shape(model.init, KEY, X), X)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("precision = [HIGHEST, HIGHEST]" in text) == (platform != "cpu")


@pytest.mark.parametrize(
    "batch",
    [
        lf.Batch(X4, Y4),
        lf.Batch(X4.tolist(), Y4.tolist()),
        (X4, Y4),
        [X4, Y4[:, None]],
        {"X": X4, "y": Y4},
    ],
)
def test_one_step_by_hand(state, batch):
    assert_is_first_step(*lf.train_step(state, batch))


def test_one_step_without_jit(state):
    with jax.disable_jit():
        assert_is_first_step(*lf.train_step(state, lf.Batch(X4, Y4)))


def test_an_epoch_takes_a_dict(state):
    batches = lf.make_batches(X4, Y4, 4)
    assert isinstance(batches, lf.Batch)
    assert_is_first_step(*lf.train_epoch(state, batches._asdict()))


def test_a_state_keeps_its_own_apply_gradients(state):
    class Clipped(TrainState):
        def apply_gradients(self, *, grads):
            return super().apply_gradients(grads=jax.tree.map(jnp.sign, grads))

    clipped = Clipped.create(apply_fn=state.apply_fn, params=state.params, tx=state.tx)
    assert_allclose(lf.train_step(clipped, (X4, Y4))[0].params["bias"], 1.1)


def test_a_masked_row_may_hold_nan(state):
    w = np.float32([1, 1, 1, 0])
    spoiled = lf.Batch(np.where(w[:, None] > 0, X4, np.nan), np.where(w > 0, Y4, np.inf), w)
    expected = lf.train_step(state, lf.Batch(X4, Y4, w))
    chex.assert_trees_all_equal(lf.train_step(state, spoiled), expected)


@pytest.mark.parametrize(
    "batch, message",
    [
        (lf.Batch(X4[:, 0], Y4), r"shape \(4,\).*\[X:"),
        (lf.Batch(X4, Y4[:3]), r"shape \(3,\) but expected \(4\).*\[y:"),
        (lf.Batch(X4, np.ones((4, 2))), "one output feature for each target"),
        (lf.Batch(X4, Y4, np.ones((4, 1))), r"shape \(4, 1\).*\[weights:"),
    ],
)
def test_steps_check_shapes(state, batch, message):
    with pytest.raises(ValueError, match=message):
        lf.train_step(state, batch)
    with pytest.raises(ValueError, match="make_batches"):
        lf.train_epoch(state, batch)


def test_a_misspelt_key_is_not_ignored(state):
    with pytest.raises(TypeError, match="weight"):
        lf.train_step(state, {"X": X4, "y": Y4, "weight": Y4})


def test_starting_parameters_must_fit_the_model(state):
    with pytest.raises(ValueError, match=r"params must be .*'kernel': \(1, 2\)"):
        new_state(X4, state.tx, k=2, params=state.params)


@pytest.mark.parametrize(
    "rows, d, k, other_axis",
    [(32, 100, 1, AxisType.Explicit), (8, 3, 2, AxisType.Auto), (5, 3, 1, AxisType.Explicit)],
)
def test_an_epoch_sharded_by_step_on_an_explicit_axis(rows, d, k, other_axis):
    """Each form of the product, and rows that do not divide among the devices."""
    X, y = (part.reshape(2, rows, -1) for part in make_problem(0, 2 * rows, d, k))
    params = {"kernel": np.zeros((d, k)), "bias": np.zeros(k)}
    state = new_state(X[0], lf.make_optimizer(0.01, decay=0.0), k, params=params)
    mesh = make_mesh((2, 2), ("steps", "other"), axis_types=(AxisType.Explicit, other_axis))
    batches = jax.device_put((X, y), NamedSharding(mesh, PartitionSpec("steps")))
    theta = np.zeros((d + 1, k))
    for design, target in zip(np.dstack([X, np.ones((2, rows))]), y, strict=True):
        theta -= 0.02 * design.T @ (design @ theta - target) / rows
    assert_allclose(lf.train_epoch(state, batches)[0].params["kernel"], theta[:d], atol=1e-6)


STANDALONE = """
import sys

import jax, numpy as np
from copied.model import LinearRegression
from copied.optimizer import make_optimizer
from copied.training import Batch, create_train_state, train_epoch

X = np.tile(np.float32([[-1], [1]]), (200, 1, 1))
tx = make_optimizer(0.1, ridge=2.0)
state = create_train_state(jax.random.key(0), LinearRegression(), X[0], tx)
state, _ = train_epoch(state, Batch(X, 2 * X + 100))
assert "linreg_flax" not in sys.modules
print(state.params["kernel"].item(), state.params["bias"].item())
"""


def test_the_reference_trains_when_copied_to_an_empty_directory(tmp_path):
    allowed = {"chex", "flax", "jax", "jaxtyping", "optax", *sys.stdlib_module_names}
    (tmp_path / "copied/backend").mkdir(parents=True)
    for name in ("model.py", "optimizer.py", "training.py", "dense.py"):
        copy = shutil.copy(Path(lf.__file__).parent / name, tmp_path / "copied" / name)
        for node in ast.walk(ast.parse(copy.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import) or (
                isinstance(node, ast.ImportFrom) and not node.level
            ):
                assert getattr(node, "module", node.names[0].name).split(".")[0] in allowed
    slope, intercept = map(float, run_python("-c", STANDALONE, working_directory=tmp_path).split())
    assert_allclose([slope, intercept], [1, 100], rtol=1e-5)


@pytest.mark.parametrize("batch_size", [1, 16, 17])
def test_an_epoch_equals_a_numpy_loop_and_itself_without_jit(dtype, batch_size):
    X, y = make_problem(0, 17, 3, k=2, dtype=dtype)
    w = some_weights(0, 17, dtype)
    state = new_state(X, lf.make_optimizer(0.03, decay=0.1, ridge=0.2), k=2)
    batches = lf.make_batches(X, y, batch_size, weights=w)
    trained, metrics = lf.train_epoch(state, batches)

    kernel = np.float64(state.params["kernel"])
    bias = np.zeros(2)
    losses = []
    starts = range(0, 17, batch_size)
    for step, start in enumerate(starts):
        rows = slice(start, start + batch_size)
        share = np.float64(w[rows, None]) * len(starts) / np.float64(w).sum()
        residual = X[rows] @ kernel + bias - y[rows]
        losses.append(np.sum(share * residual**2))
        rate = 0.03 / (1 + 0.1 * step)
        kernel = kernel - rate * (2 * X[rows].T @ (share * residual) + 0.2 * kernel)
        bias = bias - rate * 2 * (share * residual).sum(0)

    results = [(trained, metrics)]
    if batch_size == 16:  # Two steps, one of them padded. Each eager operation compiles by itself.
        with jax.disable_jit():
            results.append(lf.train_epoch(state, batches))
    for result, record in results:
        assert_allclose(record.loss, losses, rtol=get_tolerance(dtype))
        assert_allclose(result.params["kernel"], kernel, atol=get_tolerance(dtype))
        assert_allclose(result.params["bias"], bias, atol=get_tolerance(dtype))
        assert result.step == len(starts)


@jax.jit
def train_for_long(X, batches, ridge):
    rate = 0.1 / len(batches.X)
    state = new_state(X, lf.make_optimizer(rate, decay=0.3 * rate, ridge=ridge))
    return jax.lax.fori_loop(0, 20_000, lambda _, s: lf.train_epoch(s, batches)[0], state).params


@pytest.mark.slow
@given(
    seed=st.integers(0, 2**16),
    d=st.sampled_from([1, 4]),
    batch_size=st.sampled_from([3, 16, None]),
    ridge=st.sampled_from([0.0, 0.5]),
)
def test_train_epoch_converges_to_the_normal_equation(dtype, seed, d, batch_size, ridge):
    X, y = make_problem(seed, 50, d, dtype=dtype)
    w = some_weights(seed, 50, dtype)
    params = train_for_long(X, lf.make_batches(X, y, batch_size, weights=w), dtype.type(ridge))
    coef, intercept = least_squares(X, y, ridge, w)
    assert_allclose(
        np.r_[params["kernel"][:, 0], params["bias"]], np.r_[coef, intercept], atol=2e-3
    )


def test_shuffled_batches_hold_each_row_once_with_its_own_target_and_weight():
    rows = np.arange(1.0, 102)
    batches = lf.make_batches(rows[:, None], -rows, 10, key=KEY, weights=rows)
    X, y, w = (np.ravel(part) for part in batches)
    assert batches.X.shape == (11, 10, 1)
    assert sorted(X[:101]) == list(rows) != list(X[:101])
    assert_array_equal(y, -X)
    assert_allclose(w, X * 110 / rows.sum(), rtol=1e-6)


def draw_permutations(n, count):
    seeds = hash_bits(jnp.arange(count))
    return np.asarray(jax.jit(jax.vmap(lambda s: permute_indices(jnp.arange(n), n, s)))(seeds))


@pytest.mark.parametrize("n", [1, 2, 3, 4, 7, 100, 1023, 1024, 1025, 100_003])
def test_the_shuffle_is_a_permutation(n):
    assert (np.sort(draw_permutations(n, 8)) == np.arange(n)).all()


@pytest.mark.parametrize("n", [3, 4, 7, 16, 31, 33])
def test_the_shuffle_makes_every_pair_of_neighbours_equally_likely(n):
    drawn = draw_permutations(n, 20 * n * n)
    for first in (0, n - 2):
        counts = np.zeros((n, n))
        np.add.at(counts, (drawn[:, first], drawn[:, first + 1]), 1)
        assert stats.chisquare(counts[~np.eye(n, dtype=bool)]).pvalue > 1e-4


@pytest.mark.parametrize("n", [65_504, 65_536, 100_000])
def test_shuffled_batches_of_sorted_rows_are_like_random_samples(n):
    for order in draw_permutations(n, 4):
        for column in (order / n, order % 2, order // 64 % 2):
            ratio = 32 * column.reshape(-1, 32).mean(1).var() / column.var()
            assert 0.85 < ratio < 1.15
