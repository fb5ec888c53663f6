"""The closed form, and all that reads its factorisation, beside their peers."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import statsmodels.api as sm
from onedal_worker import start_worker
from problems import Problem, relative_to
from sklearn.linear_model import LinearRegression, Ridge, RidgeCV
from timing import Case, Contender, Timed

import linreg_flax as lf

SHAPES = (100_000, 5), (1_000_000, 20), (200_000, 100), (20_000, 1000)
NEARBY_SHAPES = (99_991, 7), (999_983, 17), (150_001, 130)

pinv = jax.jit(lambda X, y: jnp.linalg.pinv(X) @ y)
lstsq = jax.jit(lambda X, y: jnp.linalg.lstsq(X, y)[0])


@jax.jit
def lineax_qr(X, y):
    return lineax.linear_solve(lineax.MatrixLinearOperator(X), y, lineax.QR()).value


def build_ridge_contender(p):
    return Ridge(1e-9, solver="cholesky").fit(p.X, p.y)


def build_our_contender(p):
    return Contender("ours", lambda: lf.fit_closed_form(*p.jax), p.model_error)


@contextlib.contextmanager
def start_onedal(problem):
    """Yield a list with oneDAL's contender, or an empty one if it is not installed."""

    def run_fit():
        seconds, *model = request_fit()
        return Timed(seconds, model)

    def compute_error(model):
        coef, intercept = model
        return problem.compute_distance(problem.X @ np.array(coef) + intercept)

    with start_worker(problem.X, problem.y) as request_fit:
        yield [Contender("oneDAL", run_fit, compute_error)] if request_fit else []


def generate_solver_case(shape):
    p = Problem(*shape)
    peers = [
        ("jitted pinv", lambda: pinv(*p.jax), p.coef_error),
        ("LinearRegression", lambda: LinearRegression().fit(p.X, p.y), p.model_error),
        ("Ridge (Cholesky)", lambda: build_ridge_contender(p), p.model_error),
        ("lineax QR", lambda: lineax_qr(*p.jax), p.coef_error),
    ]
    peers = [Contender(*peer) for peer in peers]
    with start_onedal(p) as onedal:
        yield Case("fit_closed_form", p.size, build_our_contender(p), peers + onedal)


def generate_solver_cases():
    for shape in SHAPES:
        yield from generate_solver_case(shape)


def generate_nearby_cases():
    for shape in NEARBY_SHAPES:
        yield from generate_solver_case(shape)


def generate_very_tall_cases():
    for shape in ((200_000, 1000), (500_000, 300)):
        p = Problem(*shape)
        peers = [Contender("Ridge (Cholesky)", lambda p=p: build_ridge_contender(p), p.model_error)]
        with start_onedal(p) as onedal:
            yield Case("fit_closed_form", p.size, build_our_contender(p), peers + onedal)


def generate_ill_conditioned_cases():
    p = Problem(1_000_000, 20, condition=1e4)
    peer = Contender("jitted lstsq", lambda: lstsq(*p.jax), p.coef_error)
    yield Case("ill-conditioned fit", p.size, build_our_contender(p), [peer])


def generate_many_small_cases():
    rng = np.random.default_rng(0)
    X, y = (np.float32(rng.normal(size=shape)) for shape in ((10_000, 200, 5), (10_000, 200)))
    X -= X.mean(1, keepdims=True)
    error = relative_to((np.linalg.pinv(np.float64(X)) @ y[..., None])[..., 0])
    X = jnp.array(X)
    y = jnp.array(y)
    mine = jax.jit(jax.vmap(lf.fit_closed_form))
    theirs = jax.jit(jax.vmap(lstsq))
    yield Case(
        "vmap of 10,000 fits",
        "200 × 5",
        Contender("ours", lambda: mine(X, y), lambda fits: error(fits.coef)),
        [Contender("vmap of lstsq", lambda: theirs(X, y), error)],
    )


def generate_factorization_cases():
    p = Problem(100_000, 100)
    X = np.float64(p.X)
    y = np.float64(p.y)
    ridges = np.logspace(-6, 1, 50)
    alphas = ridges * len(X) / 2
    scores = RidgeCV(alphas, store_cv_results=True).fit(X, y).cv_results_.mean(0)
    peer = Contender(
        "RidgeCV",
        lambda: RidgeCV(alphas).fit(p.X, p.y),
        lambda m: relative_to(scores.min())(-m.best_score_),
    )
    mine = Contender("ours", lambda: lf.fit_ridge_cv(*p.jax, ridges).loo_mse, relative_to(scores))
    yield Case("fit_ridge_cv, 50 penalties", p.size, mine, [peer], 1e-4)

    design = sm.add_constant(p.X)
    error = relative_to(sm.OLS(y, sm.add_constant(X)).fit().bse)
    peer = Contender("statsmodels OLS", lambda: sm.OLS(p.y, design).fit().bse, error)
    yield Case(
        "summarize", p.size, Contender("ours", lambda: lf.summarize(*p.jax).stderr, error), [peer]
    )

    # The derivative of the coefficients' sum in y, from the normal equation.
    slope = relative_to(X @ np.linalg.solve(X.T @ X, np.ones(100)))
    mine = jax.jit(jax.grad(lambda X, y: lf.fit_closed_form(X, y).coef.sum(), (0, 1)))
    theirs = jax.jit(jax.grad(lambda X, y: lstsq(X, y).sum(), (0, 1)))
    yield Case(
        "gradient in X and y",
        p.size,
        Contender("ours", lambda: mine(*p.jax), lambda grads: slope(grads[1])),
        [Contender("through lstsq", lambda: theirs(*p.jax), lambda grads: slope(grads[1]))],
    )


def generate_streams_cases():
    p = Problem(1_000_000, 20)
    chunks = list(zip(*(jnp.split(part, 10) for part in p.jax), strict=True))

    def fit_stream():
        parts = (lf.sufficient_stats(*chunk) for chunk in chunks)
        return functools.reduce(lf.SufficientStats.merge, parts).solve()

    peer = build_our_contender(p)._replace(name="our in-memory fit")
    yield Case(
        "stream of 100k-row chunks", p.size, Contender("ours", fit_stream, p.model_error), [peer]
    )

    large = Problem(10_000_000, 20)
    yield Case(
        "ten times the rows",
        large.size,
        build_our_contender(large),
        [build_our_contender(p)._replace(name="our fit at 1M")],
    )
