"""`RidgeHead` and `LinearProbe` in linen, against float64 NumPy."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from flax import serialization
from meshes import make_mesh
from numpy.testing import assert_allclose, assert_array_equal
from reference import least_squares, slope_along

import linreg_flax as lf

KEY = jax.random.key(0)


def make_tasks(tasks, row_count, d, targets=()):
    rng = np.random.default_rng(0)
    layer = rng.normal(size=(3, d))
    X, X_query = (
        np.float32(np.tanh(rng.normal(size=(*tasks, n, 3)) @ layer)) for n in (row_count, 5)
    )
    y = np.float32(rng.normal(size=(*tasks, row_count, *targets)) + 2)
    weights = np.float32(rng.uniform(0.5, 2, (*tasks, row_count)))
    weights[..., 0] = 0
    return X, y, X_query, weights


def predict_in_numpy(X, y, X_query, weights, alpha, use_bias=True):
    if X.ndim > 2:
        return np.stack(
            [
                predict_in_numpy(*task, alpha, use_bias)
                for task in zip(X, y, X_query, weights, strict=True)
            ]
        )
    coef, intercept = least_squares(X, y, 2 * alpha / np.float64(weights).sum(), weights, use_bias)
    return X_query @ coef + intercept


@pytest.mark.slow
@pytest.mark.parametrize(
    "tasks, row_count, d, targets, use_bias",
    [
        ((), 12, 4, (), True),
        ((2, 3), 12, 4, (2,), False),
        ((3,), 6, 20, (6,), True),
        ((3,), 6, 20, (), False),
    ],
)
def test_head_equals_numpy(tasks, row_count, d, targets, use_bias):
    X, y, X_query, weights = make_tasks(tasks, row_count, d, targets)
    expected = predict_in_numpy(X, y, X_query, weights, 0.3, use_bias)
    X[..., 0, :] = np.nan
    head = lf.RidgeHead(alpha=0.3, use_bias=use_bias)
    variables = head.init(KEY, X, y, X_query, weights=weights)
    assert_allclose(variables["params"]["log_alpha"], np.log(0.3), rtol=1e-6)
    assert_allclose(head.apply(variables, X, y, X_query, weights=weights), expected, atol=1e-5)


@pytest.mark.slow
def test_fixed_alpha_has_no_parameter_and_bfloat16_gives_float32():
    X, y, X_query, weights = make_tasks((2,), 12, 4)
    X = jnp.bfloat16(X)
    X_query = jnp.bfloat16(X_query)
    head = lf.RidgeHead(alpha=0.3, learn_alpha=False)
    assert head.init(KEY, X, y, X_query) == {}
    actual = head.apply({}, X, y, X_query, weights=weights)
    assert actual.dtype == np.float32
    assert_allclose(
        actual, predict_in_numpy(np.float64(X), y, np.float64(X_query), weights, 0.3), atol=1e-5
    )
    gradient = jax.grad(lambda X: head.apply({}, X, y, X_query).sum())(X)
    assert gradient.dtype == jnp.bfloat16 and np.isfinite(np.float32(gradient)).all()


@pytest.mark.slow
@pytest.mark.parametrize("row_count, d", [(12, 4), (6, 20)])
def test_first_and_second_derivatives_beside_an_empty_task(row_count, d):
    X, y, X_query, weights = make_tasks((3,), row_count, d)
    weights[:, 0] = 1
    weights[2] = 0
    X[2, 1] = np.nan
    rng = np.random.default_rng(1)
    point = np.float32(-1), X, weights
    direction = [np.float32(rng.normal(size=np.shape(part))) for part in point]
    direction[2][2] = 0

    def compute_loss(log_alpha, X, weights):
        predictions = lf.RidgeHead().apply(
            {"params": {"log_alpha": log_alpha}}, X, y, X_query, weights=weights
        )
        return ((predictions - 1) ** 2).sum(), predictions

    def compute_expected(step):
        log_alpha, X, weights = (
            np.float64(part) + step * np.float64(change)
            for part, change in zip(point, direction, strict=True)
        )
        return (
            (predict_in_numpy(X[:2], y[:2], X_query[:2], weights[:2], np.exp(log_alpha)) - 1) ** 2
        ).sum()

    differentiate = jax.grad(compute_loss, (0, 1, 2), has_aux=True)
    (gradients, predictions), (products, _) = jax.jit(
        lambda *point: jax.jvp(differentiate, point, tuple(direction))
    )(*point)
    assert_array_equal(predictions[2], 0)
    first, second = (sum(map(np.vdot, parts, direction)) for parts in (gradients, products))
    assert_allclose(first, slope_along(compute_expected, [0.0], [1.0]), rtol=1e-4)
    assert_allclose(
        second,
        sum(map(compute_expected, (1e-3, -1e-3))) / 1e-6 - 2e6 * compute_expected(0),
        rtol=1e-3,
    )


def test_head_errors_name_the_cause():
    X, y, X_query, weights = make_tasks((3,), 12, 4)
    head = lf.RidgeHead(learn_alpha=False)
    for arguments, message in [
        ((X, y[:2], X_query), "y has shape"),
        ((X, y, X_query[:2]), "same task axes"),
        ((X, y, X_query[..., :3]), "4 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            head.apply({}, *arguments)
    with pytest.raises(ValueError, match="weights has shape"):
        head.apply({}, X, y, X_query, weights=weights[0])
    with pytest.raises(ValueError, match="must be positive"):
        lf.RidgeHead(alpha=0.0).init(KEY, X, y, X_query)
    X[1, 7, 2] = np.inf
    with pytest.raises(ValueError, match=r"task \[1\].*row 7, column 2"):
        head.apply({}, X, y, X_query)
    assert np.isnan(jax.jit(head.apply)({}, X, y, X_query)).all(1).tolist() == [False, True, False]


def make_sequences(targets=()):
    """Three batches of (4 sequences, 6 tokens, 3 features), whose padding holds NaN."""
    X, y, _, weights = make_tasks((3, 4), 6, 3, targets)
    X[:, :, 0] = np.nan
    return X, y, weights > 0


def assert_stats_match(stats, X, y, weights):
    is_used = np.asarray(weights) > 0
    coef, intercept = least_squares(X[is_used], y[is_used], 0.01, np.float64(weights)[is_used])
    fit = stats.solve(ridge=0.01)
    assert stats.count == is_used.sum()
    assert_allclose(fit.coef, coef, atol=1e-5)
    assert_allclose(fit.intercept, intercept, atol=1e-5)


@pytest.mark.parametrize("decay, targets", [(1.0, ()), (0.5, (2,))])
def test_probe_accumulates_only_when_mutable(decay, targets):
    X, y, mask = make_sequences(targets)
    probe = lf.LinearProbe(decay=decay)
    variables = probe.init(KEY, X[0], y[0])
    assert variables["probe_stats"]["stats"].count == 0
    assert_array_equal(probe.apply(variables, X[0], y[0]), X[0])
    for step in range(3):
        output, variables = probe.apply(
            variables, X[step], y[step], weights=mask[step], mutable=["probe_stats"]
        )
        assert_array_equal(output, X[step])
    weights = mask * decay ** np.array([2, 1, 0])[:, None, None]
    assert_stats_match(variables["probe_stats"]["stats"], X, y, weights)


class Block(nn.Module):
    @nn.compact
    def __call__(self, X, y):
        X = lf.LinearProbe(name="probe")(nn.tanh(nn.Dense(3)(X)), y)
        return X, X


def test_probe_in_scan_and_remat_on_a_sharded_batch():
    X, y, *_ = make_tasks((4,), 6, 3)
    model = nn.scan(
        nn.remat(Block),
        variable_axes={"params": 0, "probe_stats": 0},
        split_rngs={"params": True},
        in_axes=nn.broadcast,
        length=2,
    )()
    variables = model.init(KEY, X, y)

    @jax.jit
    def compute_gradient(params, X, y):
        def compute_loss(params):
            (output, features), updates = model.apply(
                variables | {"params": params}, X, y, mutable=["probe_stats"]
            )
            return output.sum(), (features, updates["probe_stats"]["probe"]["stats"])

        return jax.grad(compute_loss, has_aux=True)(params)

    mesh = make_mesh((4,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    gradient, (features, stats) = compute_gradient(
        variables["params"], *jax.device_put((X, y), jax.NamedSharding(mesh, jax.P("batch")))
    )
    assert np.isfinite(gradient["Dense_0"]["kernel"]).all()
    for layer in range(2):
        own_stats = jax.tree.map(lambda leaf, layer=layer: leaf[layer], jax.device_get(stats))
        assert_stats_match(own_stats, np.asarray(features)[layer], y, np.ones(y.shape))


def test_no_gradient_enters_the_statistics():
    X, y, *_ = make_tasks((4,), 6, 3)

    def compute_loss(X):
        output, updates = lf.LinearProbe().apply({}, X, y, mutable=["probe_stats"])
        return output.sum() + updates["probe_stats"]["stats"].solve().coef.sum()

    assert_array_equal(jax.jit(jax.grad(compute_loss))(X), 1)


def test_probe_is_checkpointed_with_its_variables(tmp_path):
    X, y, mask = make_sequences()
    template = lf.LinearProbe().init(KEY, X, y)
    variables = lf.LinearProbe().apply(template, X, y, weights=mask, mutable=["probe_stats"])[1]
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "probe", variables)
    for restored in (
        serialization.from_bytes(template, serialization.to_bytes(variables)),
        ocp.StandardCheckpointer().restore(tmp_path / "probe", template),
    ):
        assert_stats_match(restored["probe_stats"]["stats"], X, y, mask)


def test_frames_keep_their_names_and_digits():
    frame = pd.DataFrame({"time": 1e9 + np.arange(8.0), "odd": np.arange(8) % 2})
    y = np.arange(8.0) + 2 * frame["odd"]
    reordered = frame[["odd", "time"]]
    assert_allclose(
        lf.RidgeHead(0.0, learn_alpha=False).apply({}, frame, y, reordered), y, atol=1e-6
    )
    variables = lf.LinearProbe().init(KEY, frame, y)
    for X in (frame, reordered):
        variables = lf.LinearProbe().apply(variables, X, y, mutable=True)[1]
    assert_allclose(variables["probe_stats"]["stats"].solve().coef, [1, 2], rtol=1e-6)


def test_probe_and_metrics_on_an_explicitly_sharded_sequence_axis():
    X, y, *_ = make_tasks((3,), 8, 3)

    @jax.jit
    def run_probe(X, y, decay):
        updates = lf.LinearProbe(decay).apply({}, X, y, mutable=True)[1]
        return updates["probe_stats"]["stats"], lf.mse(X, 2 * X)

    with jax.set_mesh(make_mesh((4,), ("tokens",))):
        stats, error = jax.device_get(
            run_probe(*jax.device_put((X, y), jax.P(None, "tokens")), 0.5)
        )
    assert_stats_match(stats, X, y, np.ones(y.shape))
    assert_allclose(error, np.mean(X**2), rtol=1e-5)


def test_probe_errors_name_the_cause():
    X, y, *_ = make_tasks((3,), 8, 3)
    variables = lf.LinearProbe().init(KEY, X, y)
    with pytest.raises(ValueError, match="num_features=3 and num_targets=1"):
        lf.LinearProbe().apply(variables, X, X, mutable=True)
    with pytest.raises(ValueError, match="decay must be"):
        lf.LinearProbe(decay=2.0).apply(variables, X, y, mutable=True)
