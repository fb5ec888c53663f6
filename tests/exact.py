"""One problem's right answers, from Householder QR in extended precision, and the answers of the
three lines that a user would write instead. Nothing here uses linreg_flax."""

from functools import cached_property

import numpy as np
from scipy import linalg

LONG = np.longdouble  # 11 more bits than float64 on x86, and never fewer.


def compute_triangle(matrix, columns):
    """R of the first `columns`, with the same reflections applied to the others."""
    matrix = matrix[np.argsort(-np.abs(matrix[:, :columns]).max(1))]
    for j in range(columns):
        v = matrix[j:, j].copy()
        v[0] += np.copysign(np.sqrt(v @ v), v[0])
        if v.any():
            matrix[j:, j:] -= np.outer(v, v @ matrix[j:, j:]) * (2 / (v @ v))
    return np.triu(matrix[:columns])


def back_substitute(upper, right):
    result = right.copy()
    for j in reversed(range(len(upper))):
        result[j] = (result[j] - upper[j, j + 1 :] @ result[j + 1 :]) / upper[j, j]
    return result


class Exact:
    """Minimises the objective on these very numbers. Without a ridge, X must have full rank.

    X counts as wide if it can fit any y.
    """

    def __init__(self, X, y, weights, ridge, use_bias):
        self.given = X, y, weights, ridge, use_bias
        self.live = weights > 0
        self.penalty = LONG(ridge) / 2
        self.use_bias = use_bias
        X, y, weights = (np.asarray(part, LONG)[self.live] for part in (X, y, weights))
        self.total = weights.sum()
        self.shares = weights / weights.sum()
        self.x_mean, self.y_mean = (use_bias * (self.shares @ part) for part in (X, y))
        self.X, self.y = X - self.x_mean, y - self.y_mean
        self.rows = np.sqrt(self.shares)[:, None] * self.X
        self.deviation = np.sqrt((self.rows**2).sum(0))
        self.y_deviation = np.sqrt(self.shares @ (y - self.shares @ y) ** 2)
        self.is_wide = X.shape[1] >= len(X) - use_bias

    @cached_property
    def condition(self):
        """Of the standardised columns, over as many directions as the shape allows."""
        values = np.linalg.svdvals(np.float64(self.rows / np.maximum(self.deviation, 1e-300)))
        return values[0] / max(values[: len(self.X) - self.use_bias][-1], 1e-300)

    @property
    def is_covered(self):
        """Whether the accuracy contract promises the coefficients."""
        return 2 * self.penalty >= 1e-4 * np.median(self.deviation**2) > 0 or self.condition <= 1e5

    @cached_property
    def _factor(self):
        """A wide problem without a ridge is the limit of a tiny one."""
        d = self.X.shape[1]
        penalty = self.penalty
        if self.is_wide and penalty == 0:
            values = np.linalg.svdvals(np.float64(self.rows))
            penalty = LONG(1e-6 * values[len(self.X) - self.use_bias - 1]) ** 2
        rows = np.c_[self.rows, np.sqrt(self.shares) * self.y]
        upper = compute_triangle(np.r_[rows, np.sqrt(penalty) * np.eye(d, d + 1, dtype=LONG)], d)
        return back_substitute(upper[:, :d], np.eye(d, dtype=LONG)), upper[:, d]

    @cached_property
    def coef(self):
        return self._factor[0] @ self._factor[1]

    def predict(self, X):
        return (np.asarray(X, LONG) - self.x_mean) @ self.coef + self.y_mean

    def compute_distance(self, prediction):
        """From the right predictions, as a weighted RMS in standard deviations of y."""
        error = np.asarray(prediction, LONG)[self.live] - (self.X @ self.coef + self.y_mean)
        return float(np.sqrt(self.shares @ error**2) / self.y_deviation)

    def rounding_cost(self, dtype, coef=None):
        """The distance that rounding each coefficient to `dtype` would typically cause."""
        parts = self.deviation * (self.coef if coef is None else coef)
        return float(0.25 * np.finfo(dtype).eps * np.sqrt(parts @ parts) / self.y_deviation)

    def compute_objective(self, prediction, coef):
        """In variances of y."""
        error = np.asarray(prediction, LONG)[self.live] - (self.y + self.y_mean)
        coef = np.asarray(coef, LONG)
        return float((self.shares @ error**2 + self.penalty * coef @ coef) / self.y_deviation**2)

    def lstsq_objective(self, dtype):
        """Of NumPy's `lstsq` on standardised columns, with the cutoff that it has in `dtype`.

        Below 1e-12 its own rounding would decide the result.
        """
        scale = np.where(self.deviation > 0, self.deviation, 1)
        rows = np.float64(np.r_[self.rows, np.sqrt(self.penalty) * np.eye(len(scale))] / scale)
        target = np.float64(np.r_[np.sqrt(self.shares) * self.y, 0 * scale])
        cutoff = max(np.finfo(dtype).eps * max(self.X.shape), 1e-12)
        coef = np.linalg.lstsq(rows, target, rcond=cutoff)[0] / scale
        prediction = np.zeros(len(self.live), LONG)
        prediction[self.live] = self.X @ coef + self.y_mean
        return self.compute_objective(prediction, coef)

    def compute_gradients(self, g):
        """Of `coef @ g`, in X, y, the weights and the ridge."""
        if not self.is_wide:
            inverse = self._factor[0]
            return self._pull_back_to_rows(
                self.X, self.y, self.shares, self.coef, inverse @ (inverse.T @ g)
            )
        # The dual form never divides by the penalty.
        root = np.sqrt(self.shares)
        n = len(self.X)
        more = np.r_[np.sqrt(self.penalty) * np.eye(n, dtype=LONG), [self.use_bias * root]]
        upper = compute_triangle(np.r_[np.c_[self.rows.T, g], np.c_[more, np.zeros(n + 1)]], n)
        inverse = back_substitute(upper[:, :n], np.eye(n, dtype=LONG))
        alpha = inverse @ (inverse.T @ (root * self.y))
        beta = inverse @ upper[:, n]
        in_X = root[:, None] * (np.outer(alpha, g - beta @ self.rows) - np.outer(beta, self.coef))
        in_weights = self.penalty * (alpha * beta / self.shares - alpha @ beta) / self.total
        return in_X, root * beta, in_weights, -(alpha @ beta) / 2

    def _pull_back_to_rows(self, X, y, shares, coef, u):
        residual = y - X @ coef
        moved = X @ u
        by_row = (
            shares[:, None] * (np.outer(residual, u) - np.outer(moved, coef)),
            shares * moved,
            (residual * moved - shares @ (residual * moved)) / shares.dtype.type(self.total),
        )
        return *by_row, -(u @ coef) / 2

    def solve_plain(self, dtype, g):
        """The coefficients and `compute_gradients` from the penalised Gram matrix in `dtype`."""
        X, y, weights = (np.asarray(part, dtype)[self.live] for part in self.given[:3])
        shares = weights / weights.sum()
        X, y = (part - self.use_bias * (shares @ part) for part in (X, y))
        gram = (shares[:, None] * X).T @ X + dtype(self.penalty) * np.eye(X.shape[1], dtype=dtype)
        with np.errstate(all="ignore"):
            try:
                coef, u = np.linalg.solve(gram, np.c_[(shares * y) @ X, dtype(g)]).T
            except np.linalg.LinAlgError:
                coef = u = np.full(X.shape[1], np.nan, dtype)
            return coef, self._pull_back_to_rows(X, y, shares, coef, u)

    def solve_by_float32_qr(self, g):
        """The coefficients and gradients from QR of the centered rows stacked on the penalty's.

        SciPy factorizes in float32, whereas NumPy would convert to float64.
        """
        X, y, shares = map(np.float32, (self.X, self.y, self.shares))
        d = X.shape[1]
        roots = np.sqrt(shares)
        penalty_rows = np.float32(np.sqrt(self.penalty) * np.eye(d, d + 1))
        if self.is_wide and self.penalty == 0:
            inverse = linalg.pinv(roots[:, None] * X, rtol=1e-6)
            coef = inverse @ (roots * y)
        else:
            upper = linalg.qr(np.r_[roots[:, None] * np.c_[X, y], penalty_rows], mode="r")[0]
            inverse = back_substitute(upper[:d, :d], np.eye(d, dtype=np.float32))
            coef = back_substitute(upper[:d, :d], upper[:d, d])
        return coef, self._pull_back_to_rows(
            X, y, shares, coef, inverse @ (inverse.T @ np.float32(g))
        )

    @cached_property
    def leverage(self):
        scores = self.rows @ self._factor[0]
        return (scores**2).sum(1) + self.use_bias * self.shares

    @cached_property
    def left_out_errors(self):
        """Rows of high leverage are really refitted, with alpha at its full-data value."""
        X, y, weights, ridge, use_bias = self.given
        gap = 1 - self.leverage
        errors = (self.y - self.X @ self.coef) / np.where(gap > 1e-6, gap, 1)
        for i in np.flatnonzero(gap <= 1e-6):
            row = np.flatnonzero(self.live)[i]
            rest = np.where(np.arange(len(X)) == row, 0, weights).astype(LONG)
            is_used = X[rest > 0].any(0)  # The shortest kernel is 0 on a column of zeros.
            refit = Exact(X[:, is_used], y, rest, ridge * self.total / rest.sum(), use_bias)
            errors[i] = y[row] - refit.predict(X[row, is_used])
        return errors

    @property
    def loo_mse(self):
        return float(self.shares @ self.left_out_errors**2)

    def compute_inference(self, cov):
        """The slopes' standard errors, and F. This needs a bias."""
        n, d = self.X.shape
        inverse, coordinates = self._factor
        residual = self.y - self.X @ self.coef
        if cov == "classical":
            variance = self.shares @ residual**2 / (n - d - 1)
            return np.sqrt(variance * (inverse**2).sum(1)), coordinates @ coordinates / variance / d
        errors = self.left_out_errors if cov == "HC3" else residual * (n / (n - d - 1)) ** 0.5
        influence = (self.shares * errors)[:, None] * (self.X @ inverse)
        whitener = back_substitute(compute_triangle(influence, d), np.eye(d, dtype=LONG))
        return np.sqrt(((influence @ inverse.T) ** 2).sum(0)), (
            (coordinates @ whitener) ** 2
        ).sum() / d


def relative_error(got, expected):
    error = np.asarray(got, LONG) - expected
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.sqrt((error**2).sum() / (expected**2).sum()), nan=np.inf))
