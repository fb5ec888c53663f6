"""`Posterior` against the float64 closed form with decayed weights."""

import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from exact import Exact, relative_error
from families import FAMILIES
from flax import serialization
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from meshes import make_mesh
from numpy.testing import assert_allclose, assert_array_equal
from processes import run_python
from test_differential import RIDGES, Setup, check_fit, on_every_family, parametrize_setups

import linreg_flax as lf

pytestmark = pytest.mark.optimized

FLOAT32 = Setup("tall", "float32", True)
prior = lf.Posterior.prior


@jax.jit
def scan_rows(post, X, y, weights, decay):
    def take_step(post, row):
        return post.update(row[0], row[1], weights=row[2], decay=decay), None

    return lax.scan(take_step, post, (X, y, weights))[0]


def exact_of(X, y, weights, alpha, decay=1.0, use_bias=True):
    """Rows that have faded to under 1e-40 are left out."""
    fading = np.float64(decay) ** np.arange(len(X), -1, -1)
    kept = fading[1:] > 1e-40
    weights = (weights * fading[1:])[kept]
    return Exact(X[kept], y[kept], weights, 2 * alpha * fading[0] / weights.sum(), use_bias)


def make_data(n=60, dtype=np.float32):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 4)) * [1, 10, 0.1, 1] + [0, 1000, 0, 3]
    y = X @ [1, 0.1, -5, 2] + rng.normal(size=n)
    return X.astype(dtype), y.astype(dtype), rng.uniform(0.5, 2, n).astype(dtype)


@parametrize_setups(
    ("tall", "float32", True),
    ("wide", "float32", True),
    ("tall", "float32", False),
    ("tall", "host", True),
    ("tall", "float64", False),
)
@on_every_family
def test_every_family(setup, family, X, y, weights):
    for ridge in RIDGES:
        alpha = setup.dtype(ridge / 2 * weights.sum())
        post = prior(X.shape[1], alpha=alpha, use_bias=setup.use_bias)
        if setup.type == "host":
            post = post.update(X, y, weights=weights)
        else:
            post = scan_rows(post, X, y, weights, setup.dtype(1))
        exact = exact_of(X, y, weights, alpha, 1.0, setup.use_bias)
        try:
            check_fit(setup, post.fit, exact, limit=1e-4)
        except ValueError as error:
            is_extreme = family == "one row" and X.max() > 1e8
            assert "Raise alpha" in str(error) and (
                is_extreme or (alpha == 0 and exact.condition > 1e8)
            )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["tanh", "years", "timestamps", "collinear"])
def test_a_million_float32_updates(family):
    """The same 1,000 rows again and again, so that their rounding errors repeat and add up."""
    X, y, _ = (np.float32(part) for part in FAMILIES[family](np.random.default_rng(1), 1000, 12))
    many = np.tile(X, (1000, 1)), np.tile(y, 1000), np.ones(10**6, np.float32)
    alpha = np.float32(100 if family in ("tanh", "collinear") else 1)
    post = scan_rows(prior(12, alpha=alpha), *many, np.float32(1))
    check_fit(FLOAT32, post.fit, exact_of(X, y, np.full(1000, 1000.0), alpha), limit=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["constant", "zero", "equal", "dummies"])
@pytest.mark.parametrize("use_bias", [True, False])
def test_forgetting_a_direction_and_finding_it_again(kind, use_bias):
    n = 101_000
    decay = np.float32(0.98)
    X, y, weights = make_data(101_000)
    still = slice(500, 100_500)
    new = X[-50:].copy()
    X[still, 0] = {"constant": 0.1, "zero": 0, "equal": X[still, 3]}.get(kind, X[still, 2] > 0)
    if kind == "dummies":
        X[still, 3] = 1 - X[still, 0]
    y = np.float32(y + (X - make_data(n)[0]) @ [1, 0.1, -5, 2])
    start = prior(4, use_bias=use_bias)
    post = scan_rows(start, X[: still.stop], y[: still.stop], weights[: still.stop], decay)
    draw = post.sample(jax.random.key(0))
    for result in (post, post.fit, draw, post.variance(1e6 * new), draw.predict(new)):
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result))
    recent = slice(still.stop - 4000, still.stop)
    is_needed = kind in ("constant", "dummies")
    first = 0 if is_needed and not use_bias else 1
    exact = exact_of(X[recent, first:], y[recent], weights[recent], 0, decay, use_bias)
    assert exact.compute_distance(post.predict(X[recent])) < 1e-4
    assert np.linalg.norm(post.fit.coef) < 2 * np.linalg.norm(exact.coef)
    assert_allclose(
        post.variance(X[recent][-9:]), (exact.leverage / exact.shares / exact.total)[-9:], rtol=1e-3
    )
    post = post.update(
        X[-500:],
        y[-500:],
        weights=weights[-500:] * decay ** np.arange(499, -1, -1, dtype=np.float32),
        decay=decay**500,
    )
    check_fit(
        Setup("tall", "float32", use_bias), post.fit, exact_of(X, y, weights, 1, decay, use_bias)
    )


@pytest.mark.slow
@pytest.mark.oldest
def test_variance_and_samples():
    X, y, weights = make_data()
    Y = np.c_[y, y[::-1]]
    noise = np.float32([0.5, 2])
    alpha = np.float32([1, 2, 3, 0])
    post = prior(4, alpha=alpha, num_targets=2).update(X, Y, weights=weights)
    design = np.c_[np.float64(X), np.ones(len(X))]
    inverse = np.linalg.inv(design.T * weights @ design + np.diag([*alpha, 0]))
    mean = design[:5] @ inverse @ (design.T * weights) @ Y
    covariance = design[:5] @ inverse @ design[:5].T
    assert_allclose(post.predict(X[:5]), mean, rtol=1e-6)
    variance = np.outer(np.diag(covariance), noise**2)
    assert_allclose(post.variance(X[:5], noise=noise), variance, rtol=1e-5)
    keys = jax.random.split(jax.random.key(0), 20_000)
    draws = np.asarray(jax.vmap(lambda key: post.sample(key, noise=noise))(keys).predict(X[:5]))
    errors = ((draws - mean) / noise).transpose(0, 2, 1).reshape(-1, 10)
    scale = covariance.max()
    assert_allclose(
        errors.T @ errors / len(keys), np.kron(np.eye(2), covariance), atol=0.04 * scale
    )


def test_before_the_first_row():
    X, y, weights = make_data()
    for post in (
        prior(4, alpha=4.0),
        prior(4, alpha=8.0).update(X, y, weights=0 * weights, decay=0.5),
    ):
        assert post.status == post.fit.status == 0 and not np.any(post.predict(X))
        assert_allclose(post.variance(X, noise=3.0), 9 * (X**2).sum(1) / 4, rtol=1e-6)
        assert post.sample(jax.random.key(0)).intercept == 0


def test_decay_scales_what_came_before_once():
    X, y, weights = make_data()
    first = prior(4, alpha=3.0).update(X[:25], y[:25], weights=weights[:25])
    for decay in (0.25, 0.0):
        post = first.update(X[25:], y[25:], weights=weights[25:], decay=decay)
        faded = weights * np.where(np.arange(60) < 25, decay, 1)
        check_fit(FLOAT32, post.fit, exact_of(X, y, faded, 3 * decay))


@pytest.mark.slow
@pytest.mark.parametrize("use_bias", [True, False])
def test_gradients_through_a_scan(use_bias):
    """The elements: ordinary; with a masked NaN row; with a NaN row; constant and collinear."""
    X, y, weights = (np.stack([part] * 4) for part in make_data())
    X[1:3, 20], weights[1, 20], X[3, :, 0], X[3, :, 2] = np.nan, 0, 2, X[3, :, 3]
    alpha = np.float32(0.7)
    decay = np.float32(0.95)
    new = np.float32([1, 1005, 0.2, 2])

    def compute_loss(X, y, weights, alpha, decay):
        post = scan_rows(prior(4, alpha=alpha, use_bias=use_bias), X, y, weights, decay)
        return jnp.where(post.status == 0, post.predict(new) + post.variance(new), 0)

    def by_hand(X, y, weights, alpha, decay):
        design = jnp.c_[X - use_bias * 1000.0, jnp.ones(60)]
        at = jnp.r_[new - use_bias * 1000.0, 1.0]
        design = design[:, : 4 + use_bias]
        at = at[: 4 + use_bias]
        scaled = design * (weights * decay ** jnp.arange(59.0, -1, -1))[:, None]
        penalty = jnp.diag(alpha * decay**60 * jnp.float64(jnp.arange(len(at)) < 4))
        return at @ jnp.linalg.solve(scaled.T @ design + penalty, y @ scaled + at)

    every = tuple(range(5))
    grads = jax.jit(jax.vmap(jax.grad(compute_loss, every), (0, 0, 0, None, None)))(
        X, y, weights, alpha, decay
    )
    grads = [np.asarray(part) for part in grads]
    new = np.float64(new)
    assert not any(part[2].any() for part in grads)
    with jax.enable_x64(True):
        reference = jax.jit(jax.grad(by_hand, every))
        for m in (0, 1, 3):
            right = reference(
                *map(np.float64, (np.nan_to_num(X[m]), y[m], weights[m], alpha, decay))
            )
            for name, ours, theirs in zip("Xywad", grads, map(np.array, right), strict=True):
                if m == 1 and name == "w":
                    theirs[20] = 0
                assert relative_error(ours[m], theirs) < 1e-4, (m, name)


def test_a_host_decay_keeps_its_digits():
    post = prior(1).update([0], 0).update([0], 0, weights=0, decay=1 - 1e-9)
    assert_allclose(1 - jax.device_get(post.weight).to_value(), 1e-9, rtol=1e-4)


@pytest.mark.slow
def test_frames_and_single_rows():
    X, y, _ = make_data(dtype=np.float64)
    frame = pd.DataFrame(X, columns=list("abcd"))
    post = prior(4).update(frame[:50], pd.Series(y[:50], name="z"))
    post = post.update(frame[50:57][list("dcba")], y[50:57])
    post = post.update(frame.iloc[57][::-1], y[57]).update(list(X[58]), y[58], weights=1)
    post = post.update(X[59], [y[59]])
    check_fit(Setup("tall", "host", True), post.fit, exact_of(X, y, np.ones(60), 1))
    assert post.fit.feature_names == list("abcd") and post.fit.target_names == ["z"]
    assert_array_equal(post.variance(frame[list("badc")]), post.variance(X))


@pytest.mark.parametrize("start", [1_700_000_000_000_000, 1_700_000_000_000_000_000])
def test_timestamps_keep_their_digits(start):
    t = start + np.arange(60)[:, None]
    y = 0.5 * np.arange(60) + 3
    post = prior(1, alpha=0.0).update(t[:30], y[:30]).update(t[30:], y[30:])
    assert_allclose(post.predict(t), y, atol=1e-5)
    gaps = np.arange(60) - 29.5
    assert_allclose(post.variance(t), 1 / 60 + gaps**2 / (gaps @ gaps), rtol=1e-5)


def test_sharded_rows():
    X, y, _ = make_data()
    by_row = NamedSharding(make_mesh((4,), ("rows",)), PartitionSpec("rows"))
    post = prior(4).update(*jax.device_put((X, y), by_row))
    check_fit(FLOAT32, post.fit, exact_of(X, y, np.ones(60), 1))


@pytest.mark.parametrize("use_bias", [True, False])
def test_storage(use_bias):
    X, y, _ = make_data()
    post = prior(4, use_bias=use_bias).update(pd.DataFrame(X, columns=list("abcd")), y)
    stored = serialization.msgpack_restore(serialization.msgpack_serialize(post.to_dict()))
    for again in lf.Posterior.from_dict(stored), pickle.loads(pickle.dumps(post)):
        jax.tree.map(assert_array_equal, again.update(X, y), post.update(X, y))
    for name in stored.keys() - {"header"}:
        with pytest.raises(ValueError, match="damaged"):
            lf.Posterior.from_dict({key: stored[key] for key in stored.keys() - {name}})
    with pytest.raises(ValueError, match="damaged"):
        lf.Posterior.from_dict(stored | {"scatter": stored["scatter"][1:]})


def test_bad_input_is_a_lasting_status_under_jit():
    for argument, value, status in [
        (0, np.nan, "NON_FINITE"),
        (1, np.inf, "NON_FINITE"),
        (2, np.nan, "NON_FINITE"),
        (2, -1, "NEGATIVE_WEIGHT"),
        (0, 1e30, "OUT_OF_RANGE"),
        (3, 1.5, "INVALID_SETTING"),
    ]:
        parts = [*make_data(), np.ones((), np.float32)]
        parts[argument][() if argument == 3 else 7] = value
        post = scan_rows(prior(4), *parts)
        assert post.status == post.fit.status == int(lf.Status[status])
        assert np.isnan(post.predict(parts[0])).all() and np.isnan(post.variance(parts[0])).all()
    assert jax.jit(lambda a: prior(4, alpha=a))(-1.0).status == int(lf.Status.INVALID_SETTING)


def test_bad_input_is_an_error():
    X, y, _ = make_data()
    post = prior(4)
    stacked = jax.tree.map(lambda leaf: jnp.stack([leaf] * 2), post)
    assert stacked.fit.coef.shape == (2, 4)
    for match, call in {
        "alpha must be finite": lambda: prior(4, alpha=-1.0),
        "alpha has shape": lambda: prior(4, alpha=[1, 2]),
        "the limit is": lambda: prior(20_000),
        "decay must be from 0 to 1": lambda: post.update(X, y, decay=1.5),
        "decay must be finite": lambda: post.update(X, y, decay=-0.5),
        "have 3 features": lambda: post.update(X[0, :3], y[0]),
        "and 60 targets": lambda: post.update(X[0], y),
        "NaN .* at row 0, column 1": lambda: post.update(np.float32([0, np.nan, 0, 0]), y[0]),
        "noise must be finite": lambda: post.variance(X, noise=-1.0),
        "Use jax.vmap": lambda: stacked.update(X, y),
    }.items():
        with pytest.raises(ValueError, match=match):
            call()


@pytest.mark.slow
def test_the_example(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "bandit.py"
    lines = run_python(script, working_directory=tmp_path).splitlines()
    thompson, blind = ([float(x) for x in re.findall(r"\d+\.\d+", line)] for line in lines[:2])
    assert thompson[1] < thompson[0] / 5 and thompson[1] < blind[1] / 50
    assert (tmp_path / "plots" / "bandit.png").exists()


def test_names_come_from_rows_and_from_alpha_and_survive_a_trace():
    frame = pd.DataFrame({"a": [1.0, -1, 0, 0], "b": [0.0, 0, 1, -1]})
    y = np.array([3.0, -3, 1, -1])
    flipped = frame[["b", "a"]]

    def compute_prediction(alpha):
        return lf.Posterior.prior(2, alpha=alpha).update(frame, y).predict(flipped)

    assert_allclose(jax.jit(compute_prediction)(2.0), y / 2, atol=1e-6)
    assert_allclose(
        compute_prediction(pd.Series({"b": 0.0, "a": 2.0})), [1.5, -1.5, 1, -1], atol=1e-6
    )
    post = lf.Posterior.prior(2, alpha=2.0)
    for i, row in frame.iterrows():
        post = post.update(row[::-1] if i else row, y[i])
    assert_allclose(post.predict(flipped), y / 2, atol=1e-6)
    with pytest.raises(ValueError, match="from 0 to 1"):
        post.update([0, 0], 0, decay=jnp.array(1.5))
    with pytest.raises(ValueError, match="noise must be"):
        post.variance(frame, noise=jnp.array(-1.0))


@pytest.mark.slow
@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("is_collinear", [False, True])
def test_batches_and_their_gradients_equal_the_float64_formula(use_bias, is_collinear):
    """Collinear rows take the fallback. The first rows have weight 0, and still a derivative."""
    X, y, weights = make_data(403)
    X[:, 3] = X[:, 1] if is_collinear else X[:, 3]
    weights[:3] = 0

    def compute_coef(X, y, weights):
        post = prior(4, alpha=0.5, use_bias=use_bias)
        for rows in (slice(3), slice(3, 203), slice(203, 403)):
            post = post.update(X[rows], y[rows], weights=weights[rows], decay=0.5)
        return post.fit.coef

    def compute_expected(X, y, weights):
        weights = weights * np.repeat([0.25, 0.5, 1], [3, 200, 200])
        X, y = (part - float(use_bias) * (weights @ part) / weights.sum() for part in (X, y))
        weighted = weights[:, None] * X
        return jnp.linalg.solve(X.T @ weighted + 0.5 / 8 * jnp.eye(4), y @ weighted)

    def compute_derivatives(function, *arguments):
        compute_loss = lambda *arguments: (function(*arguments)[:3] ** 2).sum()  # noqa: E731
        return function(*arguments), *jax.jit(jax.grad(compute_loss, (0, 1, 2)))(*arguments)

    with jax.enable_x64(), jax.numpy_rank_promotion("allow"):
        arguments = map(np.float64, (X, y, weights))
        expected = jax.device_get(compute_derivatives(compute_expected, *arguments))
    for actual, reference in zip(
        compute_derivatives(compute_coef, X, y, weights), expected, strict=True
    ):
        assert relative_error(np.asarray(actual), reference) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["relu", "spline basis", "scales"])
def test_gradients_in_the_weights_and_alpha_on_few_rows(family):
    """Repeated values tie in the choice of the origin. Unequal scales cancel in alpha."""
    jax.config.update("jax_disable_most_optimizations", True)  # Fusions then disagree on ties.

    def compute_loss(weights, ridge, X, y, direction):
        post = prior(40, alpha=ridge * weights.sum() / 2)
        return post.update(X, y, weights=weights).fit.coef @ direction

    compute_gradient = jax.jit(jax.grad(compute_loss, (0, 1)))
    for seed in range(3):
        X, y = map(np.float32, FAMILIES[family](np.random.default_rng(seed), 16, 40)[:2])
        weights = np.ones(16, np.float32)
        ridge = np.float32(1e-4 * np.median(X.var(0)))
        direction = np.float32(np.cos(np.arange(40) ** 2) * X.std(0))
        expected = Exact(X, y, weights, ridge, True).compute_gradients(direction)[2:]
        actual = compute_gradient(weights, ridge, X, y, direction)
        assert max(map(relative_error, actual, expected)) < 1e-3, seed
