"""A fit for each group of rows, beside a NumPy loop and polars-ols."""

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from problems import Problem, format_count, relative_to
from timing import Case, Contender

import linreg_flax as lf

try:
    import polars_ols
except ImportError:
    polars_ols = None


def numpy_loop(X, y, ids):
    order = np.argsort(ids)
    design = np.c_[X, np.ones_like(y)][order]
    ends = np.cumsum(np.bincount(ids))[:-1]
    groups = zip(np.split(design, ends), np.split(y[order], ends), strict=True)
    return np.array([np.linalg.lstsq(*group)[0][:-1] for group in groups])


def with_polars(frame):
    features = frame.columns[:-2]
    fit = pl.col("y").least_squares.ols(*features, add_intercept=True, mode="coefficients")
    fits = frame.group_by("id").agg(fit.alias("fit")).sort("id").unnest("fit")
    return fits.select(features).to_numpy()


def make_problem(n, d, count):
    """Each group has slopes of its own, and the ids come in no order."""
    X = Problem(n, d).X
    rng = np.random.default_rng(count)
    ids = np.int32(rng.integers(0, count, n))
    y = np.float32((X * rng.normal(size=(count, d))[ids]).sum(1) + rng.normal(size=n))
    return X, y, ids


def grouped_case(n, d, count):
    X, y, ids = make_problem(n, d, count)
    error = relative_to(numpy_loop(np.float64(X), np.float64(y), ids))
    arrays = jax.device_put((X, y))
    on_device = jnp.array(ids)
    ours = Contender(
        "ours", lambda: lf.sufficient_stats(*arrays, groups=on_device).solve().coef, error
    )
    peers = [Contender("NumPy loop", lambda: numpy_loop(X, y, ids), error)]
    if polars_ols:
        frame = pl.DataFrame(np.float64(X)).with_columns(y=np.float64(y), id=ids)
        peers.append(Contender("polars-ols", lambda: with_polars(frame), error))
    return Case(f"fits of {count:,} groups", f"{format_count(n)} × {d}", ours, peers)


def collinear_case(n, d, count):
    X, y, ids = make_problem(n, d, count)
    collinear = X.copy()
    collinear[ids == 7, 1] = X[ids == 7, 0]

    def build_solve_case(name, X):
        stats = lf.sufficient_stats(X, y, groups=ids)
        error = relative_to(numpy_loop(np.float64(X), np.float64(y), ids))
        return Contender(name, lambda: stats.solve().coef, error)

    peer = build_solve_case("the same without it", X)
    feature = f"solve of {count:,} groups, one collinear"
    return Case(feature, f"{format_count(n)} × {d}", build_solve_case("ours", collinear), [peer])


def generate_groups_cases():
    yield grouped_case(1_000_000, 5, 10_000)
    yield grouped_case(200_000, 100, 5)
    yield collinear_case(1_000_000, 5, 10_000)
