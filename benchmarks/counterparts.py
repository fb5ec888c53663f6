"""The table that sweep.py times: each function, its usual counterpart, and its plain formula."""

import copy
from collections.abc import Callable
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import groups
import jax
import numpy as np
import polars as pl
import polars_ols  # noqa: F401
import statsmodels.api as sm
from scipy.stats import t as student
from sklearn import linear_model as sk
from sklearn import metrics
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import linreg_flax as lf
from linreg_flax.sklearn import LinearRegressor

ALPHA = 3.0
ALPHAS = np.geomspace(0.1, 1000, 9)
LASSO = 0.1
WINDOW = 120
GROUP_ROWS = 100
BATCH = 50
LAGS = 4
TIGHT = dict(tol=1e-12, max_iter=10**5)
ONE_TARGET = ("small", "medium", "large")
TALL = (*ONE_TARGET, "targets")
NARROW = ("small", "medium")


class Given:
    """A problem in one interface's types, and the models that are fitted to it beforehand."""

    TRACED = ("X", "y", "guess", "ids", "fit", "fits", "summary", "scaler", "line", "moments")

    def __init__(self, p, convert):
        self.X, self.y, self.guess = (convert(part) for part in (p.X, p.y, p.y / 2 + 1))
        self.n, self.d = p.X.shape
        self.k = p.y.shape[1] if p.y.ndim > 1 else None
        self.ridge, self.count = 2 * ALPHA / self.n, self.n // GROUP_ROWS
        self.ids = np.int32(np.random.default_rng(0).permutation(self.n) % self.count)

    def replace(self, **values):
        vars(other := copy.copy(self)).update(values)
        return other

    xp = property(lambda g: g.X.__array_namespace__())
    fit = cached_property(lambda g: lf.fit_closed_form(g.X, g.y, ridge=g.ridge))
    fits = cached_property(lambda g: by_group(g))
    summary = cached_property(lambda g: lf.summarize(g.X, g.y))
    scaler = cached_property(lambda g: lf.Standardizer.fit(g.X))
    estimator = cached_property(lambda g: LinearRegressor(ALPHA).fit(g.X, g.y))
    prior = cached_property(lambda g: lf.Posterior.prior(g.d, alpha=ALPHA, num_targets=g.k))
    their_fit = cached_property(lambda g: sk.Ridge(ALPHA).fit(g.X, g.y))
    their_summary = cached_property(lambda g: fit_ols(g))
    their_scaler = cached_property(lambda g: StandardScaler().fit(g.X))
    line = cached_property(lambda g: fit_ridge(g.X, g.y))
    lines = cached_property(lambda g: group_lines(g))
    moments = cached_property(lambda g: (g.X.mean(0), g.X.std(0)))


def fit_ridge(X, y, alpha=ALPHA):
    """The coefficients and the intercept. Wide data takes Woodbury's form."""
    xp = X.__array_namespace__()
    Z = X - X.mean(0)
    centred = y - y.mean(0)
    penalty = alpha * xp.eye(min(X.shape), dtype=X.dtype)
    if len(X) < X.shape[1]:
        coef = Z.T @ xp.linalg.solve(Z @ Z.T + penalty, centred)
    else:
        coef = xp.linalg.solve(Z.T @ Z + penalty, Z.T @ centred)
    return coef, y.mean(0) - X.mean(0) @ coef


def compute_coef(g):
    return fit_ridge(g.X, g.y)[0]


def compute_prediction(g):
    return g.X @ g.line[0] + g.line[1]


def their_coef(g):
    return sk.Ridge(ALPHA).fit(g.X, g.y).coef_.T


def leave_one_out(g):
    U, s, _ = np.linalg.svd(g.X - g.X.mean(0), full_matrices=False)
    y = (g.y - g.y.mean(0)).reshape(g.n, -1)
    shrunk = (U * (s**2 / (s**2 + alpha)) for alpha in ALPHAS)
    errors = ((y - S @ (U.T @ y)).T / (1 - 1 / g.n - (S * U).sum(1)) for S in shrunk)
    return min(np.mean(error**2) for error in errors)


def build_design(g):
    return np.c_[np.ones(g.n, np.float32), g.X]


def fit_ols(g, **options):
    return sm.OLS(np.asarray(g.y), build_design(g)).fit(**options)


def compute_stderr(g, meat=None):
    """`meat` makes the middle of a sandwich from the rows' scores and their leverages."""
    A = build_design(g)
    bread = np.linalg.inv(A.T @ A)
    residual = g.y - A @ (bread @ (A.T @ g.y))
    freedom = g.n - g.d - 1
    if meat is None:
        return np.sqrt(np.multiply.outer(np.diag(bread), (residual**2).sum(0) / freedom))
    return np.sqrt(np.diag(bread @ meat(g, A * residual[:, None], (A @ bread * A).sum(1)) @ bread))


def compute_hc3_meat(g, scores, leverage):
    return scores.T @ (scores / (1 - leverage[:, None]) ** 2)


def compute_cluster_meat(g, scores, _):
    np.add.at(sums := np.zeros((g.count, g.d + 1)), g.ids, scores)
    return sums.T @ sums * g.count / (g.count - 1) * (g.n - 1) / (g.n - g.d - 1)


def compute_hac_meat(g, scores, _):
    lagged = sum((1 - j / (LAGS + 1)) * scores[j:].T @ scores[:-j] for j in range(1, LAGS + 1))
    return scores.T @ scores + lagged + lagged.T


def compute_interval(g):
    A = build_design(g)
    freedom = g.n - g.d - 1
    fitted = A @ np.linalg.lstsq(A, g.y)[0]
    leverage = (A @ np.linalg.inv(A.T @ A) * A).sum(1)
    variance = ((g.y - fitted) ** 2).sum() / freedom * (1 + leverage)
    return fitted[:, None] + np.sqrt(variance)[:, None] * student.interval(0.95, freedom)


def by_group(g):
    return lf.sufficient_stats(g.X, g.y, groups=g.ids, num_groups=g.count).solve()


def group_lines(g):
    X = np.asarray(g.X)
    y = np.asarray(g.y)
    order = np.argsort(g.ids)
    group_rows = np.split(order, np.cumsum(np.bincount(g.ids))[:-1])
    return [
        np.array(part) for part in zip(*(fit_ridge(X[i], y[i], 0) for i in group_rows), strict=True)
    ]


def group_prediction(g):
    return np.einsum("nd,nd->n", g.X, g.lines[0][g.ids]) + g.lines[1][g.ids]


def polars_rolling(g):
    frame = pl.DataFrame(np.asarray(g.X)).with_columns(y=np.asarray(g.y))
    options = dict(window_size=WINDOW, add_intercept=True, mode="coefficients")
    fits = frame.select(pl.col("y").least_squares.rolling_ols(*frame.columns[:-1], **options))
    return np.array(list(fits.item(-1, 0).values())[:-1])


def compute_products(g):
    first, second = np.array(list(combinations_with_replacement(range(g.d), 2))).T
    return g.xp.concatenate([g.X, g.X[:, first] * g.X[:, second]], axis=1)


def split_batches(g):
    X, y = (np.asarray(part) if hasattr(part, "to_numpy") else part for part in (g.X, g.y))
    xp = X.__array_namespace__()
    spare = -g.n % BATCH
    parts = (xp.pad(part.reshape(g.n, -1), ((0, spare), (0, 0))) for part in (X, y))
    return jax.device_put([part.reshape(-1, BATCH, part.shape[1]) for part in parts])[0]


def squared_error(g):
    return ((g.y - g.guess) ** 2).mean(0)


class Task(NamedTuple):
    """Each function takes a `Given`. On float64 NumPy arrays, `exact` is the reference."""

    name: str
    ours: Callable
    against: str
    peer: Callable
    exact: Callable
    shapes: tuple = (*TALL, "wide")
    by_hand: bool = False  # Whether `exact` is also the peer under `jit`.
    jits: bool = True
    allowed: float = 1e-4


def build_robust_task(cov, meat, ours, theirs):
    return Task(
        f"summarize-{cov}",
        lambda g: lf.summarize(g.X, g.y, cov=cov, **ours(g)).stderr,
        "statsmodels",
        lambda g: fit_ols(g, cov_type=cov, cov_kwds=theirs(g)).bse,
        lambda g: compute_stderr(g, meat),
        ONE_TARGET,
    )


# fmt: off
TASKS = [
    Task("fit_closed_form", lambda g: lf.fit_closed_form(g.X, g.y, ridge=g.ridge).coef,
         "Ridge", their_coef, compute_coef, by_hand=True),
    Task("fit_sgd", lambda g: lf.fit_sgd(g.X, g.y, ridge=g.ridge).coef, "SGDRegressor",
         lambda g: make_pipeline(StandardScaler(), sk.SGDRegressor()).fit(g.X, g.y)[1].coef_,
         compute_coef, ONE_TARGET, allowed=1e-2),
    Task("fit_lasso", lambda g: lf.fit_lasso(g.X, g.y, 2 * LASSO).coef,
         "Lasso", lambda g: sk.Lasso(LASSO).fit(g.X, g.y).coef_.T,
         lambda g: sk.Lasso(LASSO, precompute=g.n > g.d, **TIGHT).fit(g.X, g.y).coef_.T, TALL),
    Task("fit_lasso_cv", lambda g: lf.fit_lasso_cv(g.X, g.y).fit.coef,
         "LassoCV", lambda g: sk.LassoCV().fit(g.X, g.y).coef_,
         lambda g: sk.LassoCV(**TIGHT).fit(g.X, g.y).coef_, NARROW),
    Task("fit_ridge_cv", lambda g: lf.fit_ridge_cv(g.X, g.y, 2 * ALPHAS / g.n).loo_mse.min(),
         "RidgeCV", lambda g: -sk.RidgeCV(ALPHAS).fit(g.X, g.y).best_score_, leave_one_out),
    Task("fit_rolling", lambda g: lf.fit_rolling(g.X, g.y, WINDOW).coef[-1], "polars-ols",
         polars_rolling, lambda g: fit_ridge(g.X[-WINDOW:], g.y[-WINDOW:], 0)[0], NARROW),
    Task("sufficient_stats", lambda g: lf.sufficient_stats(g.X, g.y).solve(ridge=g.ridge).coef,
         "Ridge", their_coef, compute_coef, TALL),
    Task("sufficient_stats-groups", lambda g: by_group(g).coef, "a NumPy loop",
         lambda g: groups.numpy_loop(np.asarray(g.X), np.asarray(g.y), g.ids),
         lambda g: g.lines[0], ONE_TARGET),
    Task("Posterior.update", lambda g: g.prior.update(g.X, g.y).fit.coef,
         "Ridge", their_coef, compute_coef, TALL),
    Task("summarize", lambda g: lf.summarize(g.X, g.y).stderr,
         "statsmodels", lambda g: fit_ols(g).bse, compute_stderr, ONE_TARGET),
    build_robust_task("HC3", compute_hc3_meat, lambda g: {}, lambda g: {}),
    build_robust_task("HAC", compute_hac_meat,
                      lambda g: {"lags": LAGS}, lambda g: {"maxlags": LAGS}),
    build_robust_task("cluster", compute_cluster_meat,
                      lambda g: {"groups": g.ids, "num_groups": g.count},
           lambda g: {"groups": g.ids}),
    Task("conf_int", lambda g: g.summary.conf_int(), "statsmodels",
         lambda g: g.their_summary.conf_int(), lambda g: fit_ols(g).conf_int(), ("small",)),
    Task("predict_interval", lambda g: g.summary.predict_interval(g.X), "statsmodels",
         lambda g: g.their_summary.get_prediction(build_design(g)).conf_int(obs=True),
         compute_interval, ONE_TARGET),
    Task("predict", lambda g: g.fit.predict(g.X),
         "Ridge", lambda g: g.their_fit.predict(g.X), compute_prediction, by_hand=True),
    Task("predict-groups", lambda g: g.fits.predict(g.X, groups=g.ids),
         "NumPy", group_prediction, group_prediction, ONE_TARGET),
    Task("Standardizer.fit", lambda g: lf.Standardizer.fit(g.X).scale, "StandardScaler",
         lambda g: StandardScaler().fit(g.X).scale_, lambda g: g.X.std(0), by_hand=True),
    Task("transform", lambda g: g.scaler.transform(g.X),
         "StandardScaler", lambda g: g.their_scaler.transform(g.X),
         lambda g: (g.X - g.moments[0]) / g.moments[1], by_hand=True),
    Task("inverse_transform", lambda g: g.scaler.inverse_transform(g.X),
         "StandardScaler", lambda g: g.their_scaler.inverse_transform(g.X),
         lambda g: g.X * g.moments[1] + g.moments[0], by_hand=True),
    Task("mse", lambda g: lf.mse(g.y, g.guess),
         "scikit-learn", lambda g: metrics.mean_squared_error(g.y, g.guess),
         lambda g: squared_error(g).mean(), TALL, by_hand=True),
    Task("r2_score", lambda g: lf.r2_score(g.y, g.guess),
         "scikit-learn", lambda g: metrics.r2_score(g.y, g.guess),
         lambda g: (1 - squared_error(g) / g.y.var(0)).mean(), TALL, by_hand=True),
    Task("polynomial_features", lambda g: lf.polynomial_features(g.X, 2), "PolynomialFeatures",
         lambda g: PolynomialFeatures(2, include_bias=False).fit_transform(g.X),
         compute_products, (*NARROW, "targets"), by_hand=True),
    Task("make_batches", lambda g: lf.make_batches(g.X, g.y, BATCH).X,
         "NumPy", split_batches, split_batches, by_hand=True),
    Task("LinearRegressor.fit", lambda g: LinearRegressor(ALPHA).fit(g.X, g.y).coef_.T,
         "Ridge", their_coef, compute_coef, jits=False),
    Task("LinearRegressor.predict", lambda g: g.estimator.predict(g.X),
         "Ridge", lambda g: g.their_fit.predict(g.X), compute_prediction, jits=False),
]
# fmt: on
