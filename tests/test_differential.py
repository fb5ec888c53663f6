"""Every entry point on every family of data, held to the contract in docs/accuracy.md.

Each test compiles one program and runs it on many draws. `--hypothesis-profile deep` runs twenty
times the draws, and every combination of shape, type and bias.
"""

import functools
import itertools
import traceback
import warnings
from typing import NamedTuple

import jax
import numpy as np
import pytest
from exact import Exact, relative_error
from families import FAMILIES
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import linreg_flax as lf
from linreg_flax.sklearn import LinearRegressor

pytestmark = pytest.mark.optimized

IS_DEEP = settings.default.max_examples > 100
RIDGES = (0.0, 1e-4, 1e-2, 1.0)
SHAPES = {"tall": (96, 24), "square": (24, 24), "wide": (16, 40), "large": (22_000, 12)}
# Plain's error is allowed only while plain has digits, or the result would depend on the CPU.
MAX_PLAIN_ALLOWANCE = 1e-2
EXTREME = ("one cell", "two cells", "one row")


class Setup(NamedTuple):
    """A "host" type is NumPy float64 with x64 off."""

    shape: str
    type: str
    use_bias: bool

    def __str__(self):
        return f"{self.shape}-{self.type}-{'bias' if self.use_bias else 'no bias'}"

    @property
    def dtype(self):
        return np.float32 if self.type == "float32" else np.float64

    @property
    def scale(self):
        """Float64 results get three more digits than the contract asks of float32."""
        return 1e-3 if self.type == "float64" else 1.0

    @property
    def few(self):
        """Times the kernel's rounding that is allowed. Float64 has no finer type to solve in."""
        return 4 if self.type == "float32" else 32


def parametrize_setups(*quick, where=lambda setup: True):
    every = itertools.product(SHAPES, ("float32", "float64", "host"), (True, False))
    chosen = [Setup(*setup) for setup in (every if IS_DEEP else quick)]
    return pytest.mark.parametrize("setup", list(filter(where, chosen)), ids=str)


def draw_problem(setup, family, seed):
    rng = np.random.default_rng([seed, list(FAMILIES).index(family)])
    n, d = SHAPES[setup.shape]
    X, y, weights = FAMILIES[family](rng, n, d)
    if weights is None:  # Masks also make a tall shape square.
        masked = np.arange(n) < (d if setup.shape == "tall" else n - 3)
        weights = rng.choice([np.ones(n), np.ones(n), rng.uniform(0.2, 3, n), masked])
    return [part.astype(setup.dtype) for part in (X, y, weights)]


def on_every_family(test):
    """Run `test(setup, family, X, y, weights)` on each family and seed, and list all failures."""

    def run_families(setup):
        failures = []

        @settings(max_examples=settings.default.max_examples // 15, phases=[Phase.generate])
        @given(seed=st.integers(0, 2**32))
        def run_seed(seed):
            for family in FAMILIES:
                try:
                    with jax.enable_x64(setup.type == "float64"):
                        test(setup, family, *draw_problem(setup, family, seed))
                except (AssertionError, ValueError, Warning) as error:
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    cause = f"{frame.name}:{frame.lineno} {error!r:.300}"
                    failures.append(f"{family}, seed {seed}: {cause}")

        run_seed()
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)

    run_families.__name__ = test.__name__
    return run_families


def check_fit(setup, fit, exact, limit=1e-5):
    """`limit` is for predictions, and that for coefficients is ten times it."""
    X, _, _, ridge, _ = exact.given
    prediction = fit.predict(X)
    coef = np.asarray(fit.coef)
    promised = limit * setup.scale
    assert fit.status == 0
    if not exact.is_covered:
        cost = exact.rounding_cost(setup.dtype, coef)
        excess = exact.compute_objective(prediction, coef) - exact.lstsq_objective(setup.dtype)
        assert excess < 1e-5 + (setup.few * cost) ** 2, ridge
        return
    limit = promised + exact.compute_distance(
        prediction.dtype.type(exact.predict(X))
    )  # It is rounded too.
    assert exact.compute_distance(prediction) < limit + setup.few * exact.rounding_cost(
        setup.dtype
    ), ridge
    plain = relative_error(exact.solve_plain(setup.dtype, coef)[0], exact.coef)
    assert relative_error(coef, exact.coef) < max(10 * promised, min(plain, 1e-3)), ridge


def has_unit_leverage(family, exact):
    """Whether a row is fitted exactly by construction. An extreme row's leverage is only near 1."""
    return exact.leverage.max() >= 1 - (1e-19 if family in EXTREME else 1e-13)


def fit_stream(X, y, weights):
    """Three chunks of unequal weight. Masks let them share one program."""
    chunk = np.arange(len(X)) ** 2 * 3 // len(X) ** 2
    masks = (chunk == np.arange(3)[:, None]).astype(weights.dtype)
    parts = [lf.sufficient_stats(X, y, weights=weights * mask) for mask in masks]
    return functools.reduce(lf.SufficientStats.merge, parts)


QUICK = [
    ("tall", "float32", True),
    ("wide", "float32", True),
    ("tall", "host", True),
    ("tall", "float64", False),
]


@parametrize_setups(
    *QUICK,
    ("tall", "float32", False),
    ("wide", "float32", False),
    ("wide", "float64", True),
    ("wide", "host", True),
    ("large", "float32", True),
)
@on_every_family
def test_fit_closed_form(setup, family, X, y, weights):
    for ridge in RIDGES:
        fit = lf.fit_closed_form(X, y, ridge=ridge, weights=weights, use_bias=setup.use_bias)
        check_fit(setup, fit, Exact(X, y, weights, setup.dtype(ridge), setup.use_bias))


@pytest.mark.slow
@parametrize_setups(("tall", "float32", True), ("wide", "float32", False))
@on_every_family
def test_alpha_and_the_layers(setup, family, X, y, weights):
    updates = lf.LinearProbe().apply({}, X, y, weights=weights, mutable=True)[1]
    total_weight = np.float64(weights).sum()
    for ridge in RIDGES[1:]:
        alpha = float(setup.dtype(ridge * total_weight / 2))
        exact = Exact(X, y, weights, 2 * alpha / total_weight, setup.use_bias)
        options = dict(alpha=alpha, use_bias=setup.use_bias)
        fit = lf.fit_closed_form(X, y, weights=weights, **options)
        check_fit(setup, fit, exact)
        check_fit(setup, updates["probe_stats"]["stats"].solve(**options), exact, 1e-4)
        head = lf.RidgeHead(learn_alpha=False, **options)
        np.testing.assert_array_equal(head.apply({}, X, y, X, weights=weights), fit.predict(X))


@pytest.mark.slow
@parametrize_setups(*QUICK)
@on_every_family
def test_streams(setup, family, X, y, weights):
    stats = fit_stream(X, y, weights)
    for ridge in RIDGES:
        fit = stats.solve(ridge=ridge, use_bias=setup.use_bias)
        exact = Exact(X, y, weights, setup.dtype(ridge), setup.use_bias)
        check_fit(setup, fit, exact, limit=1e-4)
        if exact.is_covered:
            right = exact.compute_objective(exact.predict(X), 0 * exact.coef)
            got = float(stats.mse(fit)) / exact.y_deviation**2
            assert abs(got - right) < 1e-4 * right + 1e-9


@pytest.mark.slow
@parametrize_setups(*QUICK[::2], where=lambda setup: setup.type != "float64")
@on_every_family
def test_the_estimator(setup, family, X, y, weights):
    """It turns x64 on for float64 data itself, so the "host" type covers that."""
    halves = np.arange(len(X)) < len(X) // 2, np.arange(len(X)) >= len(X) // 2
    for ridge in RIDGES:
        model = LinearRegressor(ridge / 2 * float(weights.sum()), fit_intercept=setup.use_bias)
        exact = Exact(X, y, weights, ridge, setup.use_bias)
        check_fit(setup, model.fit(X, y, weights).fit_, exact)
        model = LinearRegressor(**model.get_params())
        for half in halves:
            model.partial_fit(X, y, weights * half)
        check_fit(setup, model.fit_, exact, limit=1e-4)


@pytest.mark.slow
@parametrize_setups(*QUICK[:3])
@on_every_family
def test_fit_sgd(setup, family, X, y, weights):
    for ridge in map(setup.dtype, RIDGES):
        with warnings.catch_warnings(record=True, action="always") as caught:
            fit = lf.fit_sgd(X, y, ridge=ridge, weights=weights, use_bias=setup.use_bias)
        exact = Exact(X, y, weights, ridge, setup.use_bias)
        if caught:  # Rounding the kernel would undo the fit, or the problem is not covered.
            assert fit.status == int(lf.Status.NOT_CONVERGED)
            assert not exact.is_covered or exact.rounding_cost(setup.dtype) > 1e-2, ridge
            continue
        coef = np.float64(fit.coef) + np.float64(fit.kernel_low)[:, 0]  # As `predict` uses it.
        objective = exact.compute_objective(fit.predict(np.float64(X)), coef)
        if exact.is_covered:
            assert objective - exact.compute_objective(exact.predict(X), exact.coef) < 1e-6, ridge
        else:
            cost = setup.few * exact.rounding_cost(setup.dtype, np.asarray(fit.coef))
            assert objective - exact.lstsq_objective(setup.dtype) < 1e-5 + cost**2, ridge


@pytest.mark.slow
@parametrize_setups(*QUICK)
@on_every_family
def test_the_ridge_path(setup, family, X, y, weights):
    try:
        cv = lf.fit_ridge_cv(X, y, RIDGES, weights=weights, use_bias=setup.use_bias)
    except ValueError as error:
        assert family in EXTREME[1:] and X.max() > 1e5 and f"row {X.max(1).argmax()}" in str(error)
        return
    for ridge, score, coef in zip(
        RIDGES, cv.loo_mse.tolist(), np.asarray(cv.coef_path), strict=True
    ):
        exact = Exact(X, y, weights, setup.dtype(ridge), setup.use_bias)
        alone = lf.fit_closed_form(X, y, ridge=ridge, weights=weights, use_bias=setup.use_bias)
        if setup.dtype(ridge) == setup.dtype(cv.ridge):
            check_fit(setup, cv.fit, exact)
        if exact.is_covered:
            assert relative_error(coef, np.asarray(alone.coef)) < 1e-4, ridge
            is_refused = np.isnan(score) and family in EXTREME[1:] and X.max() > 1e5
            assert is_refused or abs(score / exact.loo_mse - 1) < 0.01, ridge


@pytest.mark.slow
@parametrize_setups(
    *QUICK[::2], where=lambda setup: setup.shape in ("tall", "large") and setup.use_bias
)
@on_every_family
def test_standard_errors(setup, family, X, y, weights):
    exact = Exact(X, y, weights, 0.0, True)
    for cov in ("classical", "HC1", "HC3") if IS_DEEP else ("classical", "HC3"):
        try:
            summary = lf.summarize(X, y, weights=weights, cov=cov)
        except ValueError as error:
            assert cov == "HC3" and not exact.is_covered, error
            continue
        check_fit(setup, summary.fit, exact)
        if exact.is_covered and summary.df_resid > 0 and not has_unit_leverage(family, exact):
            stderr, fvalue = exact.compute_inference(cov)
            assert np.abs(np.asarray(summary.stderr)[1:] / stderr - 1).max() < 0.01, cov
            assert abs(float(summary.fvalue) / fvalue - 1) < 0.01, cov


COEFFICIENTS = {
    "in memory": lambda X, y, w, r, b: (
        lf.fit_closed_form(X, y, ridge=r, weights=w, use_bias=b).coef
    ),
    "stream": lambda X, y, w, r, b: (
        lf.sufficient_stats(X, y, weights=w).solve(ridge=r, use_bias=b).coef
    ),
    "path": lambda X, y, w, r, b: lf.fit_ridge_cv(X, y, r[None], weights=w, use_bias=b).coef_path[
        0
    ],
}


@functools.cache
def gradient_of(entry, use_bias):
    def compute_loss(X, y, w, ridge, g):
        return (COEFFICIENTS[entry](X, y, w, ridge, use_bias) * g).sum()

    return jax.jit(jax.value_and_grad(compute_loss, (0, 1, 2, 3)))


def get_loss_direction(X, exact):
    """Return the gradient in the coefficients that a loss on new rows would have."""
    g = np.cos(np.arange(len(X))) @ X[:, ::-1] / np.abs(X[:, ::-1]).max(0).clip(1e-9)
    return g.astype(X.dtype) * exact.deviation.astype(X.dtype)


def check_gradients(entry, setup, family, X, y, weights):
    limit = setup.scale * (1e-3 if entry == "stream" else 1e-4)
    for ridge in map(setup.dtype, RIDGES):
        exact = Exact(X, y, weights, ridge, setup.use_bias)
        if not exact.is_covered:
            continue
        g = get_loss_direction(X, exact)
        value, grads = gradient_of(entry, setup.use_bias)(X, y, weights, ridge, g)
        if entry == "path" and np.isnan(value) and family in EXTREME[1:] and X.max() > 1e5:
            continue
        got = *(np.asarray(part)[exact.live] for part in grads[:3]), grads[3]
        answers = zip(
            "Xywr",
            got,
            exact.compute_gradients(g),
            exact.solve_plain(setup.dtype, g)[1],
            strict=True,
        )
        for name, ours, right, plain in answers:
            if exact.is_wide and ridge == 0 and name in "wr":  # These are 0, and one-sided.
                continue
            allowed = max(limit, min(relative_error(plain, right), MAX_PLAIN_ALLOWANCE))
            if entry == "stream" and name == "w":  # See "Where digits end" in docs/accuracy.md.
                if np.isnan(ours).all():
                    float32_plain = exact.solve_plain(np.float32, g)[1][2]
                    assert relative_error(float32_plain, right) > MAX_PLAIN_ALLOWANCE, ridge
                    continue
                if exact.is_wide or np.abs(X).max() > 1e3:
                    allowed = max(allowed, 1e-3)
            assert relative_error(ours, right) < allowed, (name, ridge)


def is_traceable(setup):
    return setup.type != "host"


@pytest.mark.slow
@parametrize_setups(*QUICK[:2], QUICK[3], ("wide", "float64", False), where=is_traceable)
@on_every_family
def test_gradients_in_memory(*problem):
    check_gradients("in memory", *problem)


@pytest.mark.slow
@parametrize_setups(*QUICK[:2], where=is_traceable)
@on_every_family
def test_gradients_of_a_stream(*problem):
    check_gradients("stream", *problem)


@pytest.mark.slow
@parametrize_setups(*QUICK[:2], where=lambda setup: is_traceable(setup) and setup.shape != "large")
@on_every_family
def test_gradients_of_the_path(*problem):
    check_gradients("path", *problem)
