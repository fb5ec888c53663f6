"""First calls, which trace and compile, each in a fresh process and beside hand-written JAX."""

import compileall
import statistics
import subprocess
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from programs import RIDGE, predict_ours, predict_plain

import linreg_flax as lf


def meta_gradient(head):
    def compute_loss(X, y):
        return jnp.mean((jax.vmap(head)(X, y, X) - y) ** 2)

    return lambda X, y: jax.jit(jax.grad(compute_loss))(X.reshape(4, -1, 8), y.reshape(4, -1))


def fit_stream(X, y):
    stats = lf.sufficient_stats(X, y)
    return stats.merge(stats).solve(ridge=RIDGE)


def jit_head(head):
    return jax.jit(lambda X, y: head(X, y, X))


# Our call and plain's.
CALLS = {
    "first eager call": (lambda X, y: predict_ours(X, y, X), jit_head(predict_plain)),
    "first call under jit": (jit_head(predict_ours), jit_head(predict_plain)),
    "first call under jit(grad(vmap))": (meta_gradient(predict_ours), meta_gradient(predict_plain)),
    "first fit_sgd": (lambda X, y: lf.fit_sgd(X, y, ridge=RIDGE), jit_head(predict_plain)),
    "first summarize": (lambda X, y: lf.summarize(X, y).fit, jit_head(predict_plain)),
    "first fit_ridge_cv": (
        lambda X, y: lf.fit_ridge_cv(X, y, [RIDGE, 1e3]).fit,
        jit_head(predict_plain),
    ),
    "first stream, merge and solve": (fit_stream, jit_head(predict_plain)),
}


def time_one(name, side):
    """Print the seconds, if the answer is that of float64."""
    X = np.random.default_rng(0).normal(size=(1000, 8)).astype(np.float32)
    y = X.sum(1) + np.sin(9 * X[:, 0])
    call = CALLS[name][side]
    arrays = (X, y) if "grad" in name else jax.block_until_ready(jax.device_put((X, y)))
    start = time.perf_counter()
    result = jax.block_until_ready(call(*arrays))
    seconds = time.perf_counter() - start
    result = result.predict(X) if isinstance(result, lf.Fit) else result
    X = np.float64(X)
    y = np.float64(y)
    expected = predict_plain(X, y, X, np, 0 if "summarize" in name and not side else RIDGE)
    if "grad" in name:
        with jax.enable_x64():
            expected = np.asarray(CALLS[name][1](X, y))
    assert np.linalg.norm(result - expected) < 1e-3 * np.linalg.norm(expected), name
    print(seconds)


def generate_first_calls_cases():
    """Records like those of `timing.measure`, from the median of three processes."""
    compileall.compile_dir(lf.__path__[0], quiet=1)  # As pip does when it installs.
    for name in CALLS:
        commands = [[sys.executable, Path(__file__), name, side] for side in "01"]
        runs = [[float(subprocess.check_output(command)) for command in commands] for _ in range(3)]
        mine, theirs = map(statistics.median, zip(*runs, strict=True))
        yield {
            "feature": name,
            "size": "1000 × 8",
            "peer": "plain",
            "ours_ms": 1e3 * mine,
            "peer_ms": 1e3 * theirs,
            "first_s": mine,
            "peer_is_right": True,
        }


if __name__ == "__main__":
    time_one(sys.argv[1], int(sys.argv[2]))
