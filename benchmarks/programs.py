"""A fit inside a JAX program, beside the lines that a user would write by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from problems import relative_to
from timing import Case, Contender

import linreg_flax as lf

RIDGE = 0.1


def predict_plain(X, y, new, xp=jnp, ridge=RIDGE):
    """Centre, solve and predict. Wide data takes the Woodbury form."""
    n, d = X.shape
    mean = X.mean(0)
    level = y.mean(0)
    X = X - mean
    y = y - level
    if d > n:
        kernel = X.T @ xp.linalg.solve(X @ X.T + n * ridge / 2 * xp.eye(n), y)
    else:
        kernel = xp.linalg.solve(X.T @ X + n * ridge / 2 * xp.eye(d), X.T @ y)
    return (new - mean) @ kernel + level


def predict_ours(X, y, new):
    return lf.fit_closed_form(X, y, ridge=RIDGE).predict(new)


def head_gradient(head):
    """Of a meta-learning loss, in the features of every task's seen and new rows."""

    def compute_loss(X, new, y, new_y):
        return jnp.mean((jax.vmap(head)(X, y, new) - new_y) ** 2)

    return jax.jit(jax.grad(compute_loss, (0, 1)))


def make_tasks(count, n, d, k):
    rng = np.random.default_rng(0)
    layer = rng.normal(size=(64, d)) / 8
    readout = rng.normal(size=(64, k)) / 8
    inputs = rng.normal(size=(2, count, n, 64))
    return [jnp.float32(part) for part in (*np.tanh(inputs @ layer), *(inputs @ readout))]


def head_case(*shape):
    data = make_tasks(*shape)
    with jax.enable_x64():
        exact = np.stack(head_gradient(predict_plain)(*map(jnp.float64, data)))
    mine, theirs = (
        head_gradient(head).lower(*data).compile() for head in (predict_ours, predict_plain)
    )
    scratch = [program.memory_analysis().temp_size_in_bytes / 1e6 for program in (mine, theirs)]
    print("scratch memory: ours {:.1f} MB, plain {:.1f} MB".format(*scratch))
    return Case(
        f"gradient of {shape[0]} ridge heads",
        "{} × {}".format(*shape[1:]),
        Contender("ours", lambda: mine(*data), relative_to(exact)),
        [Contender("plain", lambda: theirs(*data), relative_to(exact))],
        1e-4,
    )


def generate_heads_cases():
    yield head_case(16, 25, 1600, 5)
    yield head_case(32, 50, 32, 1)
    yield head_case(32, 200, 128, 1)


def build_stream_case(spectrum):
    """Chunks of 768 columns, beside a sum of float64 Gram matrices."""
    rng = np.random.default_rng(0)
    d = 768
    mixing = np.linalg.qr(rng.normal(size=(d, d)))[0] / np.arange(1, d + 1)[:, None]
    X = rng.normal(size=(16, 1024, d)) @ mixing * d**0.5
    if spectrum == "layer norm":
        X = (X - X.mean(-1, keepdims=True)) / X.std(-1, keepdims=True)
    X = np.float32(X)
    y = np.float32(X @ rng.normal(size=d) + rng.normal(size=X.shape[:2]))
    rows = np.float64(X).reshape(-1, d)
    error = relative_to(predict_plain(rows, np.float64(y).ravel(), rows[:100], np))
    arrays = jnp.array(X), jnp.array(y)

    @jax.jit
    def fit_stream(X, y):
        def add_chunk(stats, chunk):
            return stats.merge(lf.sufficient_stats(*chunk)), None

        stats = jax.lax.scan(add_chunk, lf.SufficientStats.empty(d), (X, y))[0]
        return stats.solve(ridge=RIDGE).predict(X[0, :100])

    @jax.jit
    def fit_gram(X, y):
        def add_chunk(gram, chunk):
            columns = jnp.float64(jnp.c_[jnp.ones(1024), *chunk])
            return gram + columns.T @ columns, None

        gram = jax.lax.scan(add_chunk, jnp.zeros((d + 2, d + 2)), (X, y))[0] / y.size
        params = jnp.linalg.solve(
            gram[:-1, :-1] + jnp.diag(jnp.arange(d + 1) > 0) * RIDGE / 2, gram[:-1, -1]
        )
        return params[0] + X[0, :100] @ params[1:]

    mine = Contender("ours", lambda: fit_stream(*arrays), error)
    peer = Contender("float64 Gram sum", jax.enable_x64()(lambda: fit_gram(*arrays)), error)
    return Case(f"scanned stream of 16 chunks, {spectrum}", "1024 × 768", mine, [peer])


def generate_activation_stream_cases():
    yield from map(build_stream_case, ("power law", "layer norm"))


def generate_one_collinear_fit_cases():
    rng = np.random.default_rng(0)
    X, y = (np.float32(rng.normal(size=shape)) for shape in ((10_000, 200, 5), (10_000, 200)))
    fits = jax.jit(jax.vmap(lambda X, y: lf.fit_closed_form(X, y).coef))

    def build_contender(name, X):
        centred = np.float64(X) - X.mean(1, keepdims=True, dtype=np.float64)
        error = relative_to((np.linalg.pinv(centred, 1e-10) @ y[..., None])[..., 0])
        arrays = jnp.array(X), jnp.array(y)
        return Contender(name, lambda: fits(*arrays), error)

    peer = build_contender("the same without it", X)
    X[1234, :, 4] = X[1234, :, 3]
    yield Case("10,000 fits, one collinear", "200 × 5", build_contender("ours", X), [peer])
