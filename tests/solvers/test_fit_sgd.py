"""`fit_sgd`: convergence, history, and truthful reports."""

import _thread
import re
import signal
import threading
import time

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import (
    compute_distance,
    compute_excess,
    compute_objective,
    compute_predictions,
    make_problem,
    some_weights,
)

import linreg_flax as lf
from linreg_flax import Status


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape, options",
    [
        ((40_001, 5), {"weights": some_weights(0, 40_001)}),
        ((2000, 150), {}),
        ((500, 4), {"use_bias": False}),
    ],
)
def test_other_shapes_and_options(shape, options):
    X, y = make_problem(0, *shape)
    X += 1
    assert compute_excess(lf.fit_sgd(X, y, **options), X, y, **options) < 1e-6


def test_sorted_rows_without_shuffling():
    X, y = make_problem(0, 3000, 3)
    order = np.argsort(X[:, 0])
    X, y = X[order], y[order] + X[order, 0] ** 2
    assert compute_excess(lf.fit_sgd(X, y, shuffle=False), X, y) < 1e-6


def test_a_level_seen_once_and_a_heavy_tail():
    X, y = make_problem(0, 20_000, 4)
    X[:, 0], X[:, 1] = np.arange(20_000) == 77, np.exp(2 * X[:, 1])
    y += 200 * X[:, 0]
    assert compute_excess(lf.fit_sgd(X, y), X, y) < 1e-6


def test_columns_and_targets_of_any_scale():
    X, y = make_problem(0, 150, 4, k=2)
    scale = np.float32([1e-25, 1, 1e10, 1e25])
    y_scale = np.float32([1e-8, 1e8])
    fit = lf.fit_sgd(X * scale, y * y_scale)
    assert (
        compute_distance(np.asarray(fit.predict(X * scale)) / y_scale, compute_predictions(X, y), y)
        < 1e-3
    )


def plain_descent(X, y, ridge, epochs=2):
    """The coefficients and losses of epochs in order, on standardised columns."""
    n = len(X)
    scale = np.sqrt(X.var(0) + ridge / 2)
    Z = np.c_[(X - X.mean(0)) / scale, np.ones(n)]
    target = y - y.mean()
    theta = np.zeros(4)
    starts = range(0, n, 16)
    losses = []
    for step, start in enumerate([*starts] * epochs):
        rows = slice(start, start + 16)
        gradient = 2 * Z[rows].T @ (Z[rows] @ theta - target[rows]) * len(starts) / n
        theta -= 0.02 / (1 + 0.01 * step) * (gradient + np.r_[ridge / scale**2, 0] * theta)
        if start == starts[-1]:
            losses.append(
                compute_objective(Z[:, :3] * scale, target, theta[:3] / scale, theta[3], ridge)
            )
    return theta[:3] / scale, losses


@pytest.mark.slow
@pytest.mark.parametrize("n", [50, 17_001])
def test_given_settings_are_plain_descent_on_scaled_columns(x64, n):
    X, y = make_problem(0, n, 3, dtype=float)
    X = X * [1, 10, 100] + 5
    settings = dict(epochs=2, batch_size=16, learning_rate=0.02, decay=0.01, shuffle=False)
    fit = jax.jit(lambda: lf.fit_sgd(X, y, ridge=0.5, **settings))()

    coef, losses = plain_descent(X, y, 0.5)
    assert_allclose(fit.coef, coef, rtol=1e-9)
    assert_allclose(fit.history.loss, losses, rtol=1e-9)
    assert_allclose(fit.history.learning_rate, [0.02, 0.02 / (1 + 0.01 * -(-n // 16))])
    assert_allclose(fit.history.schedule(np.array([0, 100])), [0.02, 0.01])


@pytest.mark.slow
@pytest.mark.parametrize("epochs_per_call", [11, 5])
def test_epochs_that_share_a_pass_each_keep_their_own_loss(x64, monkeypatch, epochs_per_call):
    monkeypatch.setattr(
        "linreg_flax._src.solvers.sgd.fit._estimate_epochs_per_call", lambda *_: epochs_per_call
    )
    X, y = make_problem(0, 480, 3, dtype=float)
    settings = dict(epochs=11, batch_size=16, learning_rate=0.02, decay=0.01, shuffle=False)
    fit = lf.fit_sgd(X, y, ridge=0.5, **settings)
    coef, losses = plain_descent(X, y, 0.5, epochs=11)
    assert fit.history.epochs == 11
    assert_allclose(fit.coef, coef, rtol=1e-9)
    assert_allclose(fit.history.loss, losses, rtol=1e-9)


def test_given_settings_treat_each_target_and_its_ridge_as_if_alone(x64):
    X, y = make_problem(0, 50, 3, dtype=float)
    settings = dict(epochs=2, batch_size=16, learning_rate=0.02, decay=0.01, shuffle=False)
    X = X * [1, 10, 100] + 5
    Y = np.c_[y, 3 * y[::-1]]
    ridges = np.array([0.5, 1e4])
    fit = jax.jit(lambda: lf.fit_sgd(X, Y, ridge=ridges, **settings))()
    for ridge, y, coef in zip(ridges, Y.T, fit.coef.T, strict=True):
        assert_allclose(coef, plain_descent(X, y, ridge)[0], rtol=1e-9)


def test_history_repeats_after_convergence_and_given_epochs_run_in_full():
    X, y = make_problem(0, 2000, 3)
    fit = lf.fit_sgd(X, y, ridge=0.1)
    ran = int(fit.history.epochs)
    loss = fit.history.loss
    assert 1 < ran < len(loss)
    assert_array_equal(loss[ran:], loss[ran - 1])
    assert_allclose(loss[-1], compute_objective(X, y, fit.coef, fit.intercept, 0.1), rtol=1e-5)
    assert lf.fit_sgd(X, y, ridge=0.1, epochs=ran + 50).history.epochs == ran + 50


def test_init_is_in_the_callers_units():
    X, y = make_problem(0, 100, 3)
    X = np.float64(X) * [1, 10, 100] + 50
    start = lf.fit_closed_form(X, y)
    fit = lf.fit_sgd(X, y, init=start.params, epochs=1, learning_rate=0.0)
    assert_allclose(fit.predict(X), start.predict(X), atol=1e-4)


def test_the_key_picks_the_shuffle():
    X, y = make_problem(0, 2000, 3)
    keys = jax.random.key(0), jax.random.PRNGKey(0), None, jax.random.key(1)
    first, *others = (lf.fit_sgd(X, y, key=key).coef for key in keys)
    assert [bool((coef == first).all()) for coef in others] == [True, True, False]


def test_too_few_epochs_warn_and_keep_the_parameters():
    X, y = make_problem(0, 100, 3)
    with pytest.warns(lf.ConvergenceWarning, match="Raise epochs"):
        fit = lf.fit_sgd(X, y, epochs=1, learning_rate=1e-3)
    assert fit.status == int(Status.NOT_CONVERGED)
    assert np.isfinite(fit.predict(X)).all()


@pytest.mark.slow
@pytest.mark.parametrize("n, d, condition", [(300, 5, 1), (5000, 12, 300), (5000, 80, 30)])
def test_the_status_follows_the_true_excess(n, d, condition):
    X, _ = make_problem(0, n, d, condition=condition)
    signal = np.linalg.svd(X, full_matrices=False)[0].sum(1)  # As much in the flattest direction.
    y = np.float32(signal + 0.1 * signal.std() * np.random.default_rng(1).normal(size=n))
    rates = np.geomspace(1e-5, 0.05, 24, dtype=np.float32)
    fits = jax.vmap(lambda rate: lf.fit_sgd(X, y, learning_rate=rate, epochs=60))(rates)
    for i, status in enumerate(fits.status.tolist()):
        true = compute_excess(jax.tree.map(lambda leaf, i=i: leaf[i], fits), X, y)
        assert true < 2e-3 if status == Status.OK else true > 5e-4
    assert fits.status[0] == int(Status.NOT_CONVERGED)


@pytest.mark.parametrize("y_kind", ["constant", "exact", "noise"])
def test_no_false_alarm_on_collinear_columns(y_kind):
    X, exact = make_problem(0, 3000, 8, rank=3, noise=0)
    y = {"constant": np.full(3000, 0.1), "exact": exact, "noise": np.sin(np.arange(3000.0) ** 2)}
    fit = lf.fit_sgd(X, np.float32(y[y_kind]))
    assert fit.status == 0
    assert_allclose(fit.predict(X), compute_predictions(X, y[y_kind]), atol=5e-3)


@pytest.mark.parametrize("batch_size, rate", [(None, 1.2), (8, 3.0)])
def test_divergence_before_overflow(batch_size, rate):
    X, y = make_problem(0, 40, 3)
    with pytest.raises(ValueError, match="diverged"):
        lf.fit_sgd(X, y, learning_rate=rate, decay=0, batch_size=batch_size, epochs=4)


@pytest.mark.oldest
def test_progress(capsys):
    X, y = make_problem(0, 100, 3)
    for _ in range(2):
        fit = lf.fit_sgd(X, y, epochs=50, progress=True)
        shown = capsys.readouterr().err
        assert "50/50" in shown and f"loss={float(fit.history.loss[-1]):.6g}" in shown
    assert "callback" not in jax.jit(lambda: lf.fit_sgd(X, y, epochs=50)).lower().as_text()


@pytest.mark.slow
@pytest.mark.parametrize("batch_size, rate", [(32, 0.05), (1, 0.05)])
def test_a_given_rate_converges_up_to_where_plain_descent_is_stable(batch_size, rate):
    X, y = make_problem(0, 2000, 10)
    fit = lf.fit_sgd(X, y, learning_rate=rate, batch_size=batch_size)
    assert compute_excess(fit, X, y) < 1e-6 and fit.history.learning_rate[0] == np.float32(rate)


def test_a_given_rate_is_not_whitened():
    X, y = make_problem(0, 100, 3, condition=30)
    fit = jax.jit(lambda: lf.fit_sgd(X, y, learning_rate=0.1, batch_size=None, epochs=3))()
    Z = (np.float64(X) - X.mean(0)) / X.std(0)
    theta = np.zeros(3)
    for _ in range(3):
        theta -= 0.1 * 2 * Z.T @ (Z @ theta - y) / 100
    assert_allclose(fit.coef, theta / X.std(0), rtol=1e-5)


def test_the_rate_that_the_error_suggests_is_stable():
    X, y = make_problem(0, 2000, 10)
    X[7] *= 30
    with pytest.raises(ValueError, match="diverged") as error:
        lf.fit_sgd(X, y, learning_rate=1e3)
    rate = float(re.search(r"learning_rate=(\S+) or less", str(error.value))[1])
    assert compute_excess(lf.fit_sgd(X, y, learning_rate=rate), X, y) < 1e-6


def test_too_many_epochs_are_refused():
    with pytest.raises(ValueError, match="epochs is 10,000,000,000"):
        lf.fit_sgd([[0], [1]], [0, 1], epochs=10**10)


@pytest.mark.optimized
def test_ctrl_c_stops_a_long_run():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    X, y = make_problem(0, 2000, 3)

    def interrupted_after(seconds):
        timer = threading.Timer(seconds, _thread.interrupt_main)
        start = time.monotonic()
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            lf.fit_sgd(X, y, epochs=10**7)
        jax.block_until_ready(jax.numpy.zeros(1) + 1)  # Nothing is left running either.
        return time.monotonic() - start - seconds

    # A try that is still compiling is late, and leaves its program to the next.
    assert any(interrupted_after(3) < 2 for _ in range(10))


def test_a_run_of_several_calls_equals_one_call(monkeypatch):
    X, y = make_problem(0, 2000, 3)
    whole = lf.fit_sgd(X, y, ridge=0.1)
    monkeypatch.setattr("linreg_flax._src.solvers.sgd.fit.CALL_NANOSECONDS", 0)
    resumed = lf.fit_sgd(X, y, ridge=0.1)
    assert resumed.history.epochs == whole.history.epochs > 1
    assert_allclose(resumed.history.loss, whole.history.loss, rtol=1e-6)
    assert_allclose(resumed.coef, whole.coef, rtol=1e-6)
