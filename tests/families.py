"""Kinds of data that Gaussian columns hide, each drawn as float64 X, y and weights."""

import numpy as np
from scipy.interpolate import BSpline


def _add_linear_target(rng, X, noise=0.3):
    """A target to which every column contributes about equally."""
    spread = X.std(0)
    signal = (X - X.mean(0)) @ (rng.normal(size=X.shape[1]) / np.where(spread > 0, spread, 1))
    return signal / signal.std() + 2 + noise * rng.normal(size=len(X))


def _make_smooth(activation):
    def draw_rows(rng, n, d):
        x = rng.uniform(-2, 2, (n, 1))
        X = activation(x * rng.normal(size=d) * rng.choice([1, 3]) + rng.normal(size=d))
        return X, np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=n), None

    return draw_rows


def draw_reservoir(rng, n, d):
    mix = rng.normal(size=(d, d)) * 0.8 / d**0.5
    inputs = rng.normal(size=d) * 0.3
    signal = np.sin(np.arange(n + 1) / 5)
    states = [np.zeros(d)]
    for value in signal[:-1]:
        states.append(np.tanh(mix @ states[-1] + inputs * value))
    return np.array(states[1:]), signal[1:] + 0.01 * rng.normal(size=n), None


def draw_graded(rng, n, d):
    m = min(n, d)
    left, right = (np.linalg.qr(rng.normal(size=(size, m)))[0] for size in (n, d))
    X = n**0.5 * left * np.geomspace(1, 10 ** -rng.uniform(1, 9), m) @ right.T
    return X, _add_linear_target(rng, X, rng.choice([0.3, 1e-3])), None


def draw_collinear(rng, n, d):
    """Two full sets of dummies, and sums that are exact or are rounded."""
    X = rng.normal(size=(n, d)) * 10 ** rng.uniform(-4, 4, d)
    X[:, :3] = np.eye(3)[rng.permutation(n) % 3]
    X[:, 3:5] = np.eye(2)[rng.permutation(n) % 2]
    X[:, 5:7] = rng.integers(-99, 100, (n, 2)) * 2.0 ** rng.integers(-18, 8)
    X[:, 7] = X[:, 5] + X[:, 6]
    if d > 10 and rng.random() < 0.5:
        X[:, 8:10] = rng.normal(size=(n, 2)) * 10 ** rng.uniform(-4, 4)
        X[:, 10] = X[:, 8] - X[:, 9]
    return X, _add_linear_target(rng, X), None


def draw_scales(rng, n, d):
    X = (rng.normal(size=(n, d)) + rng.normal(size=(n, 1))) * 10 ** rng.uniform(-4, 4, d)
    return X, _add_linear_target(rng, X), None


def _make_extreme(cells):
    def draw_rows(rng, n, d):
        X = rng.normal(size=(n, d))
        y = _add_linear_target(rng, X)
        row = rng.choice([0, rng.integers(min(n, d))])
        X[row, rng.permutation(d)[:cells]] = 10 ** rng.uniform(3, 9)
        return X, y, None

    return draw_rows


def draw_cauchy(rng, n, d):
    X = rng.standard_cauchy((n, d))
    return X, _add_linear_target(rng, X), None


def draw_wide_ranging_weights(rng, n, d):
    X = rng.normal(size=(n, d))
    return X, _add_linear_target(rng, X), 10 ** rng.uniform(-10, 10, n)


def draw_years(rng, n, d):
    X = rng.normal(size=(n, d))
    t = rng.integers(1990, 2021, n)
    X[:, :3] = np.float64(t)[:, None] ** [1, 2, 3]
    return X, np.sin((t - 2005) / 5) + 0.3 * _add_linear_target(rng, X), None


def draw_timestamps(rng, n, d):
    X = rng.normal(size=(n, d))
    X[:, 0] = np.round(1.7e9 + rng.uniform(0, 3e7, n))
    X[:, 1] = X[:, 0] + np.round(rng.exponential(rng.choice([30, 3000]), n))
    gap = X[:, 1] - X[:, 0]
    return X, gap / gap.std() + _add_linear_target(rng, X), None


def draw_sine_basis(rng, n, d):
    x = (np.arange(n) + 0.5) / n if rng.random() < 0.5 else np.sort(rng.random(n))
    X = np.sin(np.pi * x[:, None] * np.arange(1, d + 1))
    return X, np.sin(9 * x) + 0.1 * rng.normal(size=n), None


def draw_spline_basis(rng, n, d):
    """Cubic B-splines over a sorted x. Each row sums to 1."""
    x = np.sort(rng.random(n))
    knots = np.r_[0, 0, 0, np.linspace(0, 1, d - 2), 1, 1, 1]
    X = BSpline.design_matrix(x, knots, 3).toarray()
    return X, np.sin(9 * x) + 0.1 * rng.normal(size=n), None


def draw_random_walks(rng, n, d):
    X = rng.normal(size=(n, d)).cumsum(0)
    return X, _add_linear_target(rng, X), None


def draw_sorted_classes(rng, n, d):
    labels = np.sort(rng.integers(0, 5, n))
    X = rng.normal(size=(5, d))[labels] + 0.05 * rng.normal(size=(n, d))
    return X, labels + _add_linear_target(rng, X), None


def draw_power_law(rng, n, d):
    """Eigenvalue j of the covariance is `j ** -exponent`, around a non-zero mean."""
    scales = np.arange(1, d + 1) ** -(rng.uniform(1, 3) / 2)
    X = rng.normal(size=(n, d)) * scales @ np.linalg.qr(rng.normal(size=(d, d)))[0]
    X += rng.normal(size=d)
    return X, _add_linear_target(rng, X), None


def draw_layer_norm(rng, n, d):
    """The normalization makes one linear combination of the columns constant."""
    X = draw_power_law(rng, n, d)[0]
    X = (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True)
    X = X * rng.uniform(0.5, 2, d) + 0.1 * rng.normal(size=d)
    return X, _add_linear_target(rng, X), None


def draw_massive_rows(rng, n, d):
    X, y, _ = draw_power_law(rng, n, d)
    X[rng.permutation(min(n, d))[:3]] *= 1000
    return X, y, None


def draw_shares(rng, n, d):
    """Seven float32 columns that sum to 1, then an integer column, then float64 columns."""
    X = rng.normal(size=(n, d))
    X[:, :7] = np.float32(rng.dirichlet(np.ones(7), n))
    X[:, 7] = rng.integers(0, 100, n)
    return X, _add_linear_target(rng, X), None


def draw_cluster_dummies(rng, n, d):
    """A dummy for each cluster of consecutive rows but the first, and two covariates."""
    clusters = np.arange(n) * (d - 1) // n
    X = np.c_[np.eye(d - 1)[clusters, 1:], rng.normal(size=(n, 2)) + 0.2 * clusters[:, None]]
    return X, _add_linear_target(rng, X), None


def draw_single_row_dummy(rng, n, d):
    X = rng.normal(size=(n, d))
    X[:, 0] = np.arange(n) == rng.integers(min(n, d) - 3)
    return X, _add_linear_target(rng, X), None


FAMILIES = {
    "tanh": _make_smooth(np.tanh),
    "cos": _make_smooth(np.cos),
    "relu": _make_smooth(lambda a: np.maximum(a, 0)),
    "bumps": _make_smooth(lambda a: np.exp(-(a**2))),
    "reservoir": draw_reservoir,
    "graded": draw_graded,
    "collinear": draw_collinear,
    "scales": draw_scales,
    "one cell": _make_extreme(1),
    "two cells": _make_extreme(2),
    "one row": _make_extreme(None),
    "cauchy": draw_cauchy,
    "weights": draw_wide_ranging_weights,
    "years": draw_years,
    "timestamps": draw_timestamps,
    "sine basis": draw_sine_basis,
    "spline basis": draw_spline_basis,
    "random walks": draw_random_walks,
    "sorted classes": draw_sorted_classes,
    "power law": draw_power_law,
    "layer norm": draw_layer_norm,
    "massive rows": draw_massive_rows,
    "shares": draw_shares,
    "cluster dummies": draw_cluster_dummies,
    "single-row dummy": draw_single_row_dummy,
}
