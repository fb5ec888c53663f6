"""A penalty for each of 2,000 targets, chosen by cross-validation."""

import jax.numpy as jnp
import numpy as np
from himalaya.ridge import RidgeCV as Himalaya
from problems import relative_to
from sklearn.linear_model import RidgeCV
from timing import Case, Contender

import linreg_flax as lf

N = 10_000
D = 500
K = 2000
FOLDS = 5
RIDGES = np.logspace(-3, 2, 20)
ALPHAS = RIDGES * N / 2
CHECKED = slice(None, None, 100)  # These targets are checked against float64.


def errors_in_float64(X, y):
    """Leave-one-out errors from the hat matrix, and those of real refits to the other folds."""
    left, singular, _ = np.linalg.svd(X - X.mean(0), full_matrices=False)
    centred = y - y.mean(0)
    alone = []
    folds = 0
    for kept in singular**2 / (singular**2 + ALPHAS[:, None]):
        residual = centred - left * kept @ (left.T @ centred)
        alone.append(np.mean((residual / (1 - 1 / N - left**2 @ kept)[:, None]) ** 2, 0))
    for test in np.split(np.arange(N), FOLDS):
        A, b = (part - np.delete(part, test, 0).mean(0) for part in (X, y))
        rest = np.delete(A, test, 0)
        grams = rest.T @ rest + ALPHAS[:, None, None] * np.eye(D)
        kernels = np.linalg.solve(grams, rest.T @ np.delete(b, test, 0))
        folds += ((A[test] @ kernels - b[test]) ** 2).sum(1) / N
    return np.array(alone), folds


def generate_many_targets_cases():
    rng = np.random.default_rng(0)
    X = np.float32(rng.normal(size=(N, D)))
    y = np.float32(
        X @ (rng.normal(size=(D, K)) * np.geomspace(3e-3, 0.3, K)) + rng.normal(size=(N, K))
    )
    alone, folds = errors_in_float64(np.float64(X), np.float64(y[:, CHECKED]))
    arrays = jnp.array(X), jnp.array(y)

    def build_our_contender(count, expected):
        return Contender(
            "ours",
            lambda: lf.fit_ridge_cv(*arrays, RIDGES, folds=count, per_target=True).errors,
            lambda errors: np.abs(errors[:, CHECKED] / expected - 1).max(),
        )

    def compute_regret(alphas, errors):
        """How much worse than the best the chosen penalties are."""
        chosen = np.abs(np.log(ALPHAS[:, None] / np.asarray(alphas)[CHECKED])).argmin(0)
        return relative_to(errors.min(0))(np.take_along_axis(errors, chosen[None], 0)[0])

    scikit_learn = Contender(
        "RidgeCV, leave-one-out",
        lambda: RidgeCV(ALPHAS, alpha_per_target=True).fit(X, y),
        lambda model: compute_regret(model.alpha_, alone),
    )
    himalaya = Contender(
        "himalaya",
        lambda: Himalaya(ALPHAS, fit_intercept=True, cv=FOLDS).fit(X, y),
        lambda model: compute_regret(model.best_alphas_, folds),
    )
    name = "fit_ridge_cv, 2,000 targets"
    size = "10k × 500"
    yield Case(name, size, build_our_contender(None, alone), [scikit_learn], 1e-4)
    peers = [scikit_learn, himalaya]
    yield Case(f"{name}, 5 folds", size, build_our_contender(FOLDS, folds), peers, 1e-4)
