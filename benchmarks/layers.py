"""The layers beside the functions that they wrap, and the evidence beside a Cholesky formula."""

import time

import jax
import jax.numpy as jnp
import numpy as np
from problems import relative_to
from programs import RIDGE, head_gradient, make_tasks, predict_plain
from timing import Case, Contender

import linreg_flax as lf


def generate_layer_overhead_cases():
    data = X, _, y, _ = make_tasks(32, 50, 32, 1)
    alpha = RIDGE * 50 / 2
    head = lf.RidgeHead(alpha=alpha, learn_alpha=False)
    with jax.enable_x64():
        error = relative_to(np.stack(head_gradient(predict_plain)(*map(jnp.float64, data))))
    layer = jax.jit(
        jax.grad(
            lambda X, X_query, y, y_query: jnp.mean((head.apply({}, X, y, X_query) - y_query) ** 2),
            (0, 1),
        )
    )
    function = head_gradient(
        lambda X, y, X_query: lf.fit_closed_form(X, y, alpha=alpha).predict(X_query)
    )
    peer = Contender("our fit_closed_form", lambda: function(*data), error)
    yield Case(
        "gradient of RidgeHead, 32 tasks",
        "50 × 32",
        Contender("ours", lambda: layer(*data), error),
        [peer],
        1e-4,
    )

    X, _, y, _ = make_tasks(16, 256, 128, 1)
    rows = X.reshape(-1, 128), y.reshape(-1, 1)
    variables = lf.LinearProbe().init(jax.random.key(0), X, y)
    stats = variables["probe_stats"]["stats"]
    probe = jax.jit(
        lambda variables, X, y: lf.LinearProbe().apply(variables, X, y, mutable=True)[1][
            "probe_stats"
        ]["stats"]
    )
    merge = jax.jit(lambda stats, X, y: stats.merge(lf.sufficient_stats(X, y)))
    compare = relative_to(predict_plain(*map(np.float64, (*rows, rows[0])), np))

    def compute_error(stats):
        return compare(stats.solve(ridge=RIDGE).predict(rows[0]))

    mine = Contender("ours", lambda: probe(variables, X, y), compute_error)
    yield Case(
        "LinearProbe",
        "16 × 256 × 128",
        mine,
        [Contender("our merge", lambda: merge(stats, *rows), compute_error)],
    )


def compute_plain_evidence(X, y, alpha, noise):
    row_count, d = X.shape
    X = X - X.mean(0)
    y = y - y.mean()
    root = jnp.linalg.cholesky(X.T @ X + alpha * jnp.eye(d))
    explained = jax.scipy.linalg.solve_triangular(root, X.T @ y, lower=True)
    log_ratio = 2 * jnp.log(jnp.diag(root)).sum() - d * jnp.log(alpha) + np.log(row_count).item()
    squares = y @ y - explained @ explained
    return -((row_count - 1) * jnp.log(2 * np.pi * noise**2) + log_ratio + squares / noise**2) / 2


def compute_evidence(X, y, alpha, noise):
    return lf.Posterior.prior(X.shape[1], alpha=alpha).compute_log_evidence(X, y, noise=noise)


def build_evidence_case(task_count, row_count, d):
    X, _, y, _ = make_tasks(task_count, row_count, d, 1)
    arguments = X, y[..., 0], jnp.float32(1), jnp.float32(0.5)

    def compute_derivatives(function):
        if task_count == 1:
            return jax.jit(
                jax.value_and_grad(lambda X, y, *prior: function(X[0], y[0], *prior), (0, 2, 3))
            )
        return jax.jit(
            jax.value_and_grad(
                lambda *arguments: jax.vmap(function, (0, 0, None, None))(*arguments).sum(),
                (0, 2, 3),
            )
        )

    with jax.enable_x64():
        compare = relative_to(
            np.asarray(
                compute_derivatives(compute_plain_evidence)(*map(jnp.float64, arguments))[1][0]
            )
        )

    def build_contender(name, function):
        start = time.perf_counter()
        program = compute_derivatives(function).lower(*arguments).compile()
        print(f"{name} compiles in {time.perf_counter() - start:.2f} s")
        return Contender(name, lambda: program(*arguments), lambda result: compare(result[1][0]))

    feature = "gradient of the evidence" + (f", {task_count} tasks" if task_count > 1 else "")
    peer = build_contender("Cholesky formula", compute_plain_evidence)
    return Case(
        feature, f"{row_count} × {d}", build_contender("ours", compute_evidence), [peer], 1e-4
    )


def generate_evidence_cases():
    yield build_evidence_case(1, 2000, 64)
    yield build_evidence_case(32, 50, 32)
