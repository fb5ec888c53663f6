"""Benchmark data, with its float64 answer."""

from functools import cached_property

import jax.numpy as jnp
import numpy as np


def format_count(count):
    for unit, suffix in ((10**6, "M"), (10**3, "k")):
        if count >= 10 * unit // (10 if suffix == "M" else 1) and count % unit == 0:
            return f"{count // unit}{suffix}"
    return str(count)


class Problem:
    """Gaussian rows, as NumPy arrays (`X`, `y`) and as JAX arrays (`jax`).

    The columns have mean 0, so that peers without an intercept can be given X as it is.
    """

    def __init__(self, n, d, k=None, dtype=np.float32, condition=1.0, weighted=False):
        rng = np.random.default_rng(n + d)
        tail = () if k is None else (k,)
        X = rng.normal(size=(n, d))
        if condition > 1:
            X = X * np.geomspace(1, 1 / condition, d) @ np.linalg.qr(rng.normal(size=(d, d)))[0]
        y = X @ rng.normal(size=(d, *tail)) + rng.normal(size=(n, *tail))
        self.X = (X - X.mean(0)).astype(dtype)
        self.y = (y - y.mean(0)).astype(dtype)
        self.w = rng.uniform(0.5, 2, n).astype(dtype) if weighted else None
        self.size = f"{format_count(n)} × {format_count(d)}"

    @cached_property
    def jax(self):
        return jnp.array(self.X), jnp.array(self.y)

    @cached_property
    def best(self):
        """The predictions of float64 least squares."""
        design = np.c_[np.float64(self.X), np.ones(len(self.X))]
        root = np.ones(len(design)) if self.w is None else np.sqrt(np.float64(self.w))
        rows = root[:, None] * design
        y = (root * self.y.T).T
        if len(rows) > 100 * rows.shape[1] > 10_000:  # Float64 has digits to spare for this.
            rows, y = rows.T @ rows, rows.T @ y
        return design @ np.linalg.lstsq(rows, y)[0]

    def compute_distance(self, prediction):
        """From the float64 predictions, as RMS in standard deviations of y."""
        difference = np.reshape(np.asarray(prediction, np.float64), self.best.shape) - self.best
        return np.sqrt(np.mean(difference**2)) / self.y.std()

    def model_error(self, model):
        return self.compute_distance(model.predict(self.X))

    def coef_error(self, coef):
        return self.compute_distance(self.X @ np.asarray(coef, np.float64))

    def lost_r2(self, prediction):
        return self.compute_distance(prediction) ** 2


def relative_to(expected):
    """An error function: the largest difference, relative to the largest expected entry."""
    return lambda got: np.abs(np.asarray(got) - expected).max() / np.abs(expected).max()
