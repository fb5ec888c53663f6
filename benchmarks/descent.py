"""Gradient descent beside its peers."""

from functools import partial

import flax.linen as nn
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState
from problems import Problem, relative_to
from sklearn.linear_model import SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import Case, Contender, time_once

import linreg_flax as lf

EPOCHS = 3
RATE = 0.01
DECAY = 1e-3
SHAPES = (100_000, 5, 16), (1_000_000, 20, 32), (200_000, 100, 32)


@jax.jit
def textbook_epoch(carry, batches):
    def take_step(carry, batch):
        weights, bias, count = carry
        X, y = batch
        rate = RATE / (1 + DECAY * count)
        error = X @ weights + bias - y
        weights = weights - rate * 2 * X.T @ error / len(y)
        bias = bias - rate * 2 * error.mean()
        return (weights, bias, count + 1), (jnp.mean(error**2), rate)

    return jax.lax.scan(take_step, carry, batches)


def train_textbook(batches):
    """A hand-written gradient in a jitted scan, epochs in Python, history copied to the host.

    It gets its data already cut into batches, and neither scales it nor checks the result.
    """
    X, y = batches
    carry = (jnp.zeros(X.shape[2:] + y.shape[2:]), jnp.zeros(()), jnp.zeros(()))
    history = []
    for _ in range(EPOCHS):
        carry, record = textbook_epoch(carry, batches)
        history.append(jax.device_get(record))
    return carry[0]


def fit_cases(n, d, size):
    p = Problem(n, d)
    X = p.jax[0].reshape(-1, size, d)
    y = p.jax[1].reshape(-1, size)
    column = y[..., None]

    def compute_lost_r2(model):
        return p.lost_r2(model.predict(p.X))

    def fit_ours(**options):
        options |= dict(epochs=EPOCHS, batch_size=size)
        return Contender("ours", lambda: lf.fit_sgd(*p.jax, **options), compute_lost_r2)

    peers = [
        Contender(name, lambda y=y: train_textbook((X, y)), lambda w: p.coef_error(w) ** 2)
        for name, y in (("textbook, (d, 1) kernel", column), ("textbook, (d,) weights", y))
    ]
    plain = fit_ours(shuffle=False, learning_rate=RATE, decay=DECAY)
    yield Case("fit_sgd in order, 3 epochs", p.size, plain, peers, 1e-3)
    peer = Contender(
        "SGDRegressor",
        lambda: SGDRegressor(max_iter=EPOCHS, tol=None).fit(p.X, p.y),
        compute_lost_r2,
    )
    yield Case("fit_sgd shuffled, 3 epochs", p.size, fit_ours(), [peer], 1e-3)


def generate_fits_cases():
    for shape in SHAPES:
        yield from fit_cases(*shape)


@jax.jit
def plain_flax_epoch(state, batches):
    def take_step(state, batch):
        def loss_fn(params):
            error = state.apply_fn({"params": params}, batch.X)[:, 0] - batch.y
            return jnp.mean(batch.weights * error**2)

        loss, grads = jax.value_and_grad(loss_fn)(state.params)
        return state.apply_gradients(grads=grads), loss

    return jax.lax.scan(take_step, state, batches)


def epoch_case(n, d, size):
    p = Problem(n, d)
    batches = lf.make_batches(*p.jax, size)
    state = lf.create_train_state(
        jax.random.key(0), lf.LinearRegression(), p.X, lf.make_optimizer(0.01)
    )
    tx = optax.sgd(lambda count: 0.01 / (1 + 1e-3 * count))
    plain = TrainState.create(apply_fn=nn.Dense(1).apply, params=state.params, tx=tx)

    theta = np.r_[np.float64(state.params["kernel"][:, 0]), 0]
    design = np.c_[p.X, np.ones(n)].reshape(-1, size, d + 1)
    for count, (X, y) in enumerate(zip(design, p.y.reshape(-1, size), strict=True)):
        theta -= 0.01 / (1 + 1e-3 * count) * 2 * X.T @ (X @ theta - y) / size

    def compute_error(result):
        return relative_to(theta[:d])(result[0].params["kernel"][:, 0])

    peer = Contender(
        "plain Flax and Optax scan", lambda: plain_flax_epoch(plain, batches), compute_error
    )
    return Case(
        "train_epoch",
        p.size,
        Contender("ours", lambda: lf.train_epoch(state, batches), compute_error),
        [peer],
        1e-4,
    )


def generate_epochs_cases():
    for shape in SHAPES:
        yield epoch_case(*shape)


def defaults_case(n, d):
    p = Problem(n, d)

    def compute_lost_r2(model):
        return p.lost_r2(model.predict(p.X))

    def compute_expected():
        return make_pipeline(StandardScaler(), SGDRegressor()).fit(p.X, p.y)

    peer = Contender("StandardScaler, SGDRegressor", compute_expected, compute_lost_r2)
    return Case(
        "fit_sgd at its defaults",
        p.size,
        Contender("ours", lambda: lf.fit_sgd(*p.jax), compute_lost_r2),
        [peer],
        1e-3,
    )


def generate_defaults_cases():
    for n, d in ((100, 3), (2000, 10), (100_000, 20)):
        yield defaults_case(n, d)


def generate_without_jit_cases():
    p = Problem(1000, 5)
    for name, solve in (
        ("fit_closed_form", lambda: lf.fit_closed_form(*p.jax)),
        ("fit_sgd, 3 epochs", lambda: lf.fit_sgd(*p.jax, epochs=EPOCHS)),
    ):
        ours = Contender("ours", solve, lambda fit: p.lost_r2(fit.predict(p.X)))
        peer = ours._replace(name="itself without jit", run=jax.disable_jit()(solve))
        yield Case(name, p.size, ours, [peer], 1e-3)


def many_columns(n=20_000, d=5000, factors=50):
    """Time and scratch memory of both solvers, on columns that share some factors."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, factors), np.float32) @ rng.standard_normal(
        (factors, d), np.float32
    )
    X += rng.standard_normal((n, d), np.float32)
    y = X @ rng.standard_normal(d, np.float32)
    X, y = jax.device_put((X, y / y.std() + 0.3 * rng.standard_normal(n, np.float32)))
    for solve in (lf.fit_sgd, lf.fit_closed_form):
        jax.clear_caches()
        (first, _), (warm, fit) = (time_once(partial(solve, X, y)) for _ in range(2))
        programs = jax.extend.backend.get_backend().live_executables()
        scratch = max(p.get_compiled_memory_stats().temp_size_in_bytes for p in programs)
        print(
            f"{solve.__name__}: {warm:.1f} s (first {first:.1f} s), {scratch / 1e6:.0f} MB, "
            f"loss {lf.mse(y, fit.predict(X)):.7f}, epochs {fit.history and fit.history.epochs}"
        )


if __name__ == "__main__":
    many_columns()
