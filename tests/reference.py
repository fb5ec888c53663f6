"""Right answers from float64 NumPy, and data to ask about. Nothing here uses linreg_flax."""

import numpy as np

A = np.array([1, -1, 1, -1], np.float32)
B = np.array([1, 1, -1, -1], np.float32)
X4 = np.array([[0], [1], [2], [3]], np.float32)
Y4 = np.array([1, 3, 4, 8], np.float32)


def least_squares(X, y, ridge=0.0, weights=None, use_bias=True, rank=None):
    """The shortest minimiser of the objective, as (coef, intercept)."""
    X = np.asarray(X, np.float64)
    y = np.asarray(y, np.float64)
    w = np.ones(len(X)) if weights is None else np.asarray(weights, np.float64)
    X = X[w > 0]
    y = y[w > 0]
    w = w[w > 0] / w.sum()
    x_mean, y_mean = (w @ X, w @ y) if use_bias else (0 * X[0], 0 * y[0])
    rows = np.sqrt(w)[:, None] * (X - x_mean)
    targets = (np.sqrt(w) * (y - y_mean).T).T
    u, s, vt = np.linalg.svd(rows, full_matrices=False)
    rank = np.sum(s > 1e-13 * s[0]) if rank is None else rank
    coef = (vt[:rank].T * (s[:rank] / (s[:rank] ** 2 + ridge / 2))) @ (u[:, :rank].T @ targets)
    return coef, y_mean - x_mean @ coef


def compute_predictions(X, y, **options):
    coef, intercept = least_squares(X, y, **options)
    return np.asarray(X, np.float64) @ coef + intercept


def compute_objective(X, y, coef, intercept, ridge=0.0, weights=None):
    coef = np.asarray(coef, np.float64)
    residual = np.asarray(X, np.float64) @ coef + np.asarray(intercept, np.float64) - y
    squares = np.average(residual**2, axis=0, weights=weights)
    return np.sum(squares) + ridge / 2 * np.sum(coef**2)


def compute_distance(got, expected, y):
    """The RMS difference of two predictions, in standard deviations of y."""
    difference = np.asarray(got, np.float64) - expected
    return np.max(np.sqrt(np.mean(difference**2, axis=0)) / np.std(np.float64(y), axis=0))


def get_tolerance(dtype):
    """The promise for predictions in float32, and the same number of eps in float64."""
    return 1e-5 * np.finfo(dtype).eps / np.finfo(np.float32).eps


def make_problem(seed=0, n=60, d=3, k=None, dtype=np.float32, noise=0.5, condition=1.0, rank=None):
    """Gaussian rows with singular values from 1 down to 1 / condition."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, d))
    if rank is not None:  # Small integers, so that the dependence survives rounding exactly.
        X = (
            rng.integers(-9, 10, (n, rank))
            @ np.hstack([np.eye(rank), rng.integers(-2, 3, (rank, d - rank))])
            / 8
        )
    if condition > 1:
        X = X * np.geomspace(1, 1 / condition, d) @ np.linalg.qr(rng.normal(size=(d, d)))[0]
    tail = () if k is None else (k,)
    y = X @ rng.normal(size=(d, *tail)) + 2 + noise * rng.normal(size=(n, *tail))
    return X.astype(dtype), y.astype(dtype)


def some_weights(seed, n, dtype=np.float32, zeros=0.2):
    rng = np.random.default_rng(seed + 1)
    return (rng.uniform(0.2, 3, n) * (rng.permutation(n) >= zeros * n)).astype(dtype)


def leave_one_out(X, y, ridge, weights=None, use_bias=True, rank=None):
    """By refitting, with alpha held at its full-data value."""
    w = np.ones(len(X)) if weights is None else np.float64(weights)
    total = 0.0
    for i in np.flatnonzero(w):
        rest = np.where(np.arange(len(w)) == i, 0, w)
        coef, intercept = least_squares(X, y, ridge * w.sum() / rest.sum(), rest, use_bias, rank)
        total += w[i] * np.mean((np.float64(X[i]) @ coef + intercept - y[i]) ** 2)
    return total / w.sum()


def slope_along(function, point, direction, step=1e-6):
    """A central finite difference of a function of several arrays."""
    ahead, behind = (
        [p + s * v for p, v in zip(point, direction, strict=True)] for s in (step, -step)
    )
    return (np.asarray(function(*ahead)) - np.asarray(function(*behind))) / (2 * step)


def compute_excess(fit, X, y, ridge=0.0, weights=None, use_bias=True):
    """How far a fit's objective is above the minimum, in variances of y."""
    best = compute_objective(X, y, *least_squares(X, y, ridge, weights, use_bias), ridge, weights)
    ours = compute_objective(X, y, fit.coef, fit.intercept, ridge, weights)
    return (ours - best) / np.var(np.float64(y), axis=0).sum()
