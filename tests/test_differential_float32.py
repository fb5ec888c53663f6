"""Every solver on every family with the float32 compute dtype, held to docs/accuracy.md.

A result is right or has a status, and only the families in `UNRESOLVED` may have a status.
"""

import functools

import jax
import numpy as np
import pytest
from exact import Exact, relative_error
from test_differential import (
    EXTREME,
    RIDGES,
    fit_stream,
    get_loss_direction,
    has_unit_leverage,
    on_every_family,
    parametrize_setups,
)

import linreg_flax as lf

pytestmark = [pytest.mark.optimized, pytest.mark.slow]

# These have a condition number past 1e4, or columns whose scales differ by more.
UNRESOLVED = (*EXTREME, "massive rows", "timestamps", "years", "collinear", "scales")
TALL = "tall", "float32", True
WIDE = "wide", "float32", True


@pytest.fixture(autouse=True)
def _use_float32():
    with lf.use_compute_dtype("float32"):
        yield


def on_float32_setups(*quick, shapes=("tall", "square", "wide", "large")):
    is_chosen = lambda setup: setup.type == "float32" and setup.shape in shapes  # noqa: E731
    return lambda test: parametrize_setups(*quick, where=is_chosen)(on_every_family(test))


def fit_posterior(X, y, w, ridge, use_bias):
    prior = lf.Posterior.prior(X.shape[1], alpha=ridge * w.sum() / 2, use_bias=use_bias)
    return prior.update(X, y, weights=w).fit


def fit_last_window(X, y, w, ridge, use_bias):
    fits = lf.fit_rolling(X, y, None, ridge=ridge, weights=w, use_bias=use_bias, min_rows=1)
    return jax.tree.map(lambda leaf: leaf[-1], fits)


FITS = {
    "in memory": lambda X, y, w, r, b: lf.fit_closed_form(X, y, ridge=r, weights=w, use_bias=b),
    "stream": lambda X, y, w, r, b: fit_stream(X, y, w).solve(ridge=r, use_bias=b),
    "posterior": fit_posterior,
    "window": fit_last_window,
    "path": lambda X, y, w, r, b: lf.fit_ridge_cv(X, y, r[None], weights=w, use_bias=b),
    "sgd": lambda X, y, w, r, b: lf.fit_sgd(X, y, ridge=r, weights=w, use_bias=b),
    "elastic net": lambda X, y, w, r, b: lf.fit_lasso(X, y, 0.01, ridge=r, weights=w, use_bias=b),
}
compile_fit = functools.cache(lambda entry: jax.jit(FITS[entry], static_argnums=4))


@functools.cache
def compile_gradient(entry):
    def compute_loss(X, y, w, ridge, use_bias, g):
        fit = FITS[entry](X, y, w, ridge, use_bias)
        return fit.coef @ g, fit.status

    return jax.jit(jax.grad(compute_loss, (0, 1, 2, 3), has_aux=True), static_argnums=4)


def iterate_results(entry, setup, family, X, y, weights, ridges=RIDGES, unresolved=UNRESOLVED):
    """Yield each result that has the status `OK`, and its reference."""
    for ridge in np.float32(ridges):
        exact = Exact(X, y, weights, ridge, setup.use_bias)
        result = compile_fit(entry)(X, y, weights, ridge, setup.use_bias)
        if int(result.status) == 0:
            yield result, exact
        else:
            assert family in unresolved or (ridge == 0 and exact.condition > 1e4), ridge


def check_fit(fit, exact, limit):
    X, _, _, ridge, _ = exact.given
    coef = np.asarray(fit.coef)
    if exact.is_covered:
        qr_error = relative_error(exact.solve_by_float32_qr(coef)[0], exact.coef)
        assert relative_error(coef, exact.coef) < max(limit, 4 * qr_error), ridge
    else:
        excess = exact.compute_objective(fit.predict(X), coef) - exact.lstsq_objective(np.float32)
        assert excess < 1e-5 + (4 * exact.rounding_cost(np.float32, coef)) ** 2, ridge


@on_float32_setups(TALL, WIDE, ("tall", "float32", False), ("large", "float32", True))
def test_fit_closed_form(*problem):
    for fit, exact in iterate_results("in memory", *problem):
        check_fit(fit, exact, 1e-4)


@on_float32_setups(TALL)
def test_streams(*problem):
    for fit, exact in iterate_results("stream", *problem):
        check_fit(fit, exact, 1e-3)


@on_float32_setups(TALL)
def test_posterior(*problem):
    for fit, exact in iterate_results("posterior", *problem, RIDGES[1:]):
        check_fit(fit, exact, 1e-3)


@on_float32_setups(TALL, shapes=("tall", "square", "wide"))
def test_windows(*problem):
    for fit, exact in iterate_results("window", *problem):
        check_fit(fit, exact, 1e-3)


@on_float32_setups(TALL, WIDE)
def test_the_ridge_path(setup, family, *rows):
    """A leverage near 1 takes more digits than a fit does."""
    unresolved = (*UNRESOLVED, "cauchy", "weights")
    for cv, exact in iterate_results("path", setup, family, *rows, RIDGES[1:], unresolved):
        check_fit(cv.fit, exact, 1e-4)
        if exact.is_covered:
            assert abs(float(cv.loo_mse[0]) / exact.loo_mse - 1) < 0.01


@on_float32_setups(TALL)
def test_fit_sgd(*problem):
    for fit, exact in iterate_results("sgd", *problem):
        if exact.is_covered:
            X = exact.given[0]
            by_qr = (X - exact.x_mean) @ exact.solve_by_float32_qr(exact.coef)[0] + exact.y_mean
            excess = exact.compute_objective(fit.predict(X), fit.coef)
            excess -= exact.compute_objective(exact.predict(X), exact.coef)
            assert excess < max(1e-6, (4 * exact.compute_distance(by_qr)) ** 2)


@on_float32_setups(TALL, WIDE)
def test_the_elastic_net_is_stationary(setup, family, *rows):
    unresolved = (*UNRESOLVED, "cauchy")
    for fit, exact in iterate_results("elastic net", setup, family, *rows, RIDGES[2:], unresolved):
        coef = np.float64(fit.coef)
        residual = np.sqrt(exact.shares) * (exact.y - exact.X @ coef)
        descent = residual @ exact.rows - exact.penalty * coef
        violation = np.where(coef != 0, abs(descent - 0.005 * np.sign(coef)), abs(descent) - 0.005)
        scale = np.hypot(exact.deviation, np.sqrt(exact.penalty)) * exact.y_deviation
        # As for float64 data, there is no finer type to solve in.
        assert (violation / scale).max() < 2e-5 + 32 * exact.rounding_cost(np.float32, coef)


summarize = jax.jit(lambda X, y, weights: lf.summarize(X, y, weights=weights))


@on_float32_setups(TALL, shapes=("tall", "large"))
def test_standard_errors(setup, family, X, y, weights):
    exact = Exact(X, y, weights, 0.0, True)
    summary = summarize(X, y, weights)
    if int(summary.status) != 0:
        assert family in UNRESOLVED or exact.condition > 1e4
    elif exact.is_covered and summary.df_resid > 0 and not has_unit_leverage(family, exact):
        stderr, fvalue = exact.compute_inference("classical")
        assert np.abs(np.asarray(summary.stderr)[1:] / stderr - 1).max() < 0.01
        assert abs(float(summary.fvalue) / fvalue - 1) < 0.01


def check_gradients(entry, limit, setup, family, X, y, weights):
    """The error of QR varies tenfold with the rows' order, so this takes the worst of four."""
    orders = [np.roll(np.arange(len(X)), shift * len(X) // 4) for shift in range(4)]
    for ridge in np.float32(RIDGES):
        exact = Exact(X, y, weights, ridge, setup.use_bias)
        if not exact.is_covered:
            continue
        g = get_loss_direction(X, exact)
        grads, status = compile_gradient(entry)(X, y, weights, ridge, setup.use_bias, g)
        if int(status) != 0:
            assert family in UNRESOLVED or (ridge == 0 and exact.condition > 1e4), ridge
            continue
        references = [Exact(X[i], y[i], weights[i], ridge, setup.use_bias) for i in orders]
        qr_errors = np.max(
            [
                list(map(relative_error, each.solve_by_float32_qr(g)[1], each.compute_gradients(g)))
                for each in references
            ],
            axis=0,
        )
        got = *(np.asarray(part)[exact.live] for part in grads[:3]), grads[3]
        for name, ours, right, qr_error in zip(
            "Xywr", got, exact.compute_gradients(g), qr_errors, strict=True
        ):
            is_one_sided = exact.is_wide and ridge == 0 and name in "wr"
            is_refused = entry == "stream" and name == "w" and np.isnan(ours).all()
            if not (is_one_sided or is_refused):
                assert relative_error(ours, right) < max(limit, 4 * qr_error), (name, ridge)


@on_float32_setups(TALL, WIDE)
def test_gradients_in_memory(*problem):
    check_gradients("in memory", 1e-4, *problem)


@on_float32_setups(TALL)
def test_gradients_of_a_stream(*problem):
    check_gradients("stream", 1e-3, *problem)
