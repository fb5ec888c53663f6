"""Rolling fits and row-by-row updates, beside their peers."""

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from problems import Problem, relative_to
from timing import Case, Contender

import linreg_flax as lf

try:
    import polars_ols
except ImportError:
    polars_ols = None


def rolling_error(p, window):
    """An error function of (n, d + 1) coefficients, the intercept last, at 50 of the windows."""
    design = np.c_[np.float64(p.X), np.ones(len(p.X))]
    stops = np.linspace(window or 100, len(design), 50).astype(int)
    rows = [slice(stop - (window or stop), stop) for stop in stops]
    error = relative_to(np.array([np.linalg.lstsq(design[own], p.y[own])[0] for own in rows]))
    return lambda terms: error(terms[stops - 1])


def generate_rolling_cases():
    p = Problem(200_000, 5)

    def build_our_contender(window, name="ours"):
        error = rolling_error(p, window)
        run_fit = lambda: lf.fit_rolling(*p.jax, window)  # noqa: E731
        return Contender(name, run_fit, lambda fits: error(np.c_[fits.coef, fits.intercept]))

    if polars_ols:
        frame = pl.DataFrame(p.X).with_columns(y=p.y)
        error = rolling_error(p, 252)
        query = pl.col("y").least_squares.rolling_ols(
            *frame.columns[:-1], window_size=252, add_intercept=True, mode="coefficients"
        )
        get_terms = lambda result: error(result.to_series().struct.unnest().to_numpy())  # noqa: E731
        peer = Contender("polars-ols", lambda: frame.select(query), get_terms)
        yield Case("fit_rolling, window 252", p.size, build_our_contender(252), [peer])
    for name, window in (("window 50,000", 50_000), ("expanding", None)):
        yield Case(
            f"fit_rolling, {name}",
            p.size,
            build_our_contender(window),
            [build_our_contender(252, "our window 252")],
        )


@jax.jit
def update_posterior(X, y):
    start = lf.Posterior.prior(X.shape[1], use_bias=False)
    return jax.lax.scan(lambda post, row: (post.update(*row), None), start, (X, y))[0].fit.coef


@jax.jit
def sherman_morrison(X, y):
    def take_step(state, row):
        inverse, coef = state
        x, y = row
        direction = inverse @ x
        gain = direction / (1 + x @ direction)
        return (inverse - jnp.outer(gain, direction), coef + gain * (y - x @ coef)), None

    return jax.lax.scan(take_step, (jnp.eye(X.shape[1]), jnp.zeros(X.shape[1])), (X, y))[0][1]


def posterior_case(n, d):
    p = Problem(n, d)
    X = np.float64(p.X)
    error = relative_to(np.linalg.solve(X.T @ X + np.eye(d), p.y @ X))
    peer = Contender("Sherman–Morrison in float32", lambda: sherman_morrison(*p.jax), error)
    mine = Contender("ours", lambda: update_posterior(*p.jax), error)
    return Case("Posterior.update in a scan", p.size, mine, [peer])


def build_posterior_batch_case(row_count, d):
    p = Problem(row_count, d)
    X = np.float64(p.X)
    error = relative_to(np.linalg.solve(X.T @ X + np.eye(d), p.y @ X))
    prior = lf.Posterior.prior(d, use_bias=False)
    update = jax.jit(lambda prior, X, y: prior.update(X, y).fit.coef)
    formula = jax.jit(lambda X, y: jnp.linalg.solve(X.T @ X + jnp.eye(d), y @ X))
    mine = Contender("ours", lambda: update(prior, *p.jax), error)
    peer = Contender("batch formula in float32", lambda: formula(*p.jax), error)
    return Case("Posterior.update of a batch", p.size, mine, [peer])


def generate_posterior_cases():
    yield build_posterior_batch_case(5000, 100)
    yield posterior_case(100_000, 20)
    yield posterior_case(20_000, 100)
