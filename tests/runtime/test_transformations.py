"""`jit` and `vmap`, failed elements, compilation counts, and precision."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from compiling import record_compilations
from numpy.testing import assert_allclose
from reference import least_squares, make_problem, some_weights
from scipy import special, stats

import linreg_flax as lf
from linreg_flax import Status
from linreg_flax._src.inference.distributions import compute_f_tail, compute_t_quantile
from linreg_flax._src.runtime.tuning import is_tuned_for_cpu

FITS = {
    "closed form": lambda X, y, w: lf.fit_closed_form(X, y, weights=w),
    "sgd": lambda X, y, w: lf.fit_sgd(X, y, weights=w, batch_size=None, epochs=100),
    "stream": lambda X, y, w: lf.sufficient_stats(X, y, weights=w).solve(),
    "ridge cv": lambda X, y, w: lf.fit_ridge_cv(X, y, [0.0], weights=w).fit,
    "summary": lambda X, y, w: lf.summarize(X, y, weights=w, cov="HC3").fit,
}
every_fit = pytest.mark.parametrize("name", FITS)


def fit_batch(n=30, d=3):
    """Two sound data sets, and four with one fault each."""
    X, y = (np.stack(part) for part in zip(*(make_problem(i, n, d) for i in range(6)), strict=True))
    w = np.stack([some_weights(i, n, zeros=0) for i in range(6)])
    X[1] *= np.float32(1e25)
    X[2, 3, 1] = np.inf
    y[3, 0] = np.nan
    w[4] = 0
    w[5, 2] = -1
    bad = [Status.NON_FINITE, Status.NON_FINITE, Status.NO_DATA, Status.NEGATIVE_WEIGHT]
    return X, y, w, [Status.OK, Status.OK, *bad]


@pytest.mark.slow
@every_fit
def test_one_bad_element_spoils_no_other(name):
    X, y, w, statuses = fit_batch()
    fits = jax.vmap(FITS[name])(X, y, w)
    assert fits.status.tolist() == statuses
    assert np.isnan(fits.coef[2:]).all() and np.isnan(fits.intercept[2:]).all()
    for i in range(2):
        coef, intercept = least_squares(X[i], y[i], 0, w[i])
        assert_allclose(fits.coef[i], coef, rtol=1e-3)
        assert_allclose(fits.intercept[i], intercept, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, shape", [*((name, (30, 3)) for name in FITS), ("closed form", (5, 8))]
)
def test_masking_by_status_leaves_finite_gradients(name, shape):
    X, y, w, _ = fit_batch(*shape)
    X[1] = X[0]
    held_out = make_problem(9, *shape)

    def compute_loss(shift, y, w, X=X):
        def fit_task(X, y, w):
            fit = FITS[name](X + shift[None], y, w)
            error = jnp.mean((fit.predict(held_out[0] + shift[None]) - held_out[1]) ** 2)
            return jnp.where(fit.status == 0, error + fit.intercept**2 + (fit.coef**2).sum(), 0)

        return jax.vmap(fit_task)(X, y, w).sum()

    grads = jax.jit(jax.grad(compute_loss, (0, 1, 2)))(jnp.zeros(shape[1]), y, w)
    assert all(np.isfinite(g).all() for g in grads)
    assert grads[0].any() and grads[1][0].any()
    assert not grads[1][2:].any() and not grads[2][2:].any()


def test_elements_on_different_paths():
    problems = [
        make_problem(0, 30, 3),
        make_problem(0, 30, 3, condition=1e3),
        make_problem(0, 30, 3, rank=2),
    ]
    X, y = (np.stack(part) for part in zip(*problems, strict=True))
    fits = jax.vmap(lf.fit_closed_form)(X, y)
    assert fits.rank.tolist() == [3, 3, 2]
    assert_allclose(fits.coef, [least_squares(*p)[0] for p in problems], rtol=1e-3)


def test_nested_vmap_over_masks_and_ridges():
    X, y = make_problem(0, 30, 3)
    masks = np.stack([some_weights(i, 30) > 0 for i in range(2)])
    ridges = np.float32([0, 1, -1])
    fit_rows = lambda w, ridge: lf.fit_closed_form(X, y, weights=w, ridge=ridge)  # noqa: E731
    fits = jax.vmap(jax.vmap(fit_rows, (None, 0)), (0, None))(masks, ridges)
    assert fits.status.tolist() == [[0, 0, Status.INVALID_SETTING]] * 2
    expected = [[least_squares(X, y, r, w) for r in ridges[:2]] for w in masks]
    assert_allclose(fits.coef[:, :2], [[e[0] for e in row] for row in expected], atol=1e-5)
    assert_allclose(fits.predict(X)[1, 1], X @ expected[1][1][0] + expected[1][1][1], atol=1e-5)
    assert fits.params["bias"].shape == (2, 3, 1)


@pytest.mark.slow
def test_nested_vmap_over_keys_and_learning_rates():
    X, y = make_problem(0, 200, 3)
    keys = jax.random.split(jax.random.key(0), 2)
    rates = np.float32([0.1, 1e3, 1e-9])
    fit_rows = lambda key, rate: lf.fit_sgd(X, y, key=key, learning_rate=rate)  # noqa: E731
    fits = jax.vmap(jax.vmap(fit_rows, (None, 0)), (0, None))(keys, rates)
    assert fits.status.tolist() == [[Status.OK, Status.DIVERGED, Status.NOT_CONVERGED]] * 2
    alone = fit_rows(keys[1], rates[0])
    assert_allclose(fits.coef[1, 0], alone.coef, rtol=1e-5)
    assert fits.history.epochs[1, 0] == alone.history.epochs
    assert_allclose(fits.history.schedule(0), np.tile(rates, (2, 1)))


@pytest.mark.parametrize("solver", ["closed form", "sgd"])
def test_new_values_do_not_recompile(solver):
    X, y = make_problem(0, 43, 2)
    keys = list(jax.random.split(jax.random.key(0), 5))
    ridges = [0, 0.1, np.float64(0.2), np.float32(0.3), jnp.asarray(0.4)]

    def fit_rows(i):
        if solver == "sgd":
            return lf.fit_sgd(X, y, key=keys[i], ridge=ridges[i], learning_rate=0.1 + 0.01 * i)
        return lf.fit_closed_form(X, y, ridge=ridges[i])

    fit_rows(4)
    with record_compilations() as names:
        fits = list(map(fit_rows, range(5)))
    assert names == []
    assert jax.tree.map(lambda *leaves: jnp.stack(leaves), *fits).coef.shape == (5, 2)


def test_column_names_compile_nothing():
    X, y = make_problem(0, 43, 2)

    def use_result(name):
        frame = pd.DataFrame(X, columns=[name, "b"])
        target = pd.Series(y, name=name)
        fit = lf.fit_closed_form(frame, target)
        summary = lf.sufficient_stats(frame, target)
        fit.predict(frame), fit.intercept, summary.merge(summary).mse(summary.solve())
        lf.Standardizer.fit(frame).transform(frame)
        return fit.equation()

    use_result("first")
    with record_compilations() as names:
        assert use_result("second").startswith("second = ")
    assert names == []


def test_a_training_loop_compiles_once():
    X, y = make_problem(0, 43, 2)
    state = lf.create_train_state(
        jax.random.key(0), lf.LinearRegression(), X, lf.make_optimizer(0.1)
    )
    with record_compilations() as names:
        for epoch in range(3):
            state, _ = lf.train_epoch(state, lf.make_batches(X, y, 8, key=jax.random.key(epoch)))
    assert (names.count("train_epoch"), names.count("run_stages")) == (1, 1)


@pytest.mark.slow
@every_fit
def test_every_product_asks_for_full_precision(name):
    """Accelerators round float32 operands otherwise. They never round float64 ones."""
    X, y = make_problem(0, 6000, 50, k=2)
    compute_loss = lambda X, y, w: FITS[name](X, y, w).predict(X).sum()  # noqa: E731

    def compute_value_and_gradient(*rows):
        return (
            compute_loss(*rows),
            jax.grad(compute_loss, (0, 1, 2))(*rows),
        )

    text = jax.jit(compute_value_and_gradient).lower(X, y, np.ones(len(X))).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products if "f32" in line)


@pytest.mark.slow
@pytest.mark.parametrize("solve", [lf.fit_closed_form, lf.fit_sgd])
def test_without_jit(solve):
    X, y = make_problem(0, 20, 2)
    with jax.disable_jit():
        fit = solve(X, y)
    assert_allclose(fit.coef, solve(X, y).coef, rtol=1e-5)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_other_kinds_of_key_shuffle_too(impl):
    rows = np.arange(12, dtype=np.float32)
    keys = (
        jax.random.key(0, impl=impl),
        jax.random.PRNGKey(0, impl=impl),
        jax.random.key(1, impl=impl),
    )
    typed, raw, other = (
        lf.make_batches(rows[:, None], rows, 4, key=k).y.ravel().tolist() for k in keys
    )
    assert typed == raw != other and sorted(typed) == rows.tolist()


def test_a_serialised_function_runs_and_returns_a_fit_with_its_names():
    X, y = make_problem(0, 20, 2)
    named = lf.fit_closed_form(pd.DataFrame(X, columns=["a", "b"]), y)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 2"), "float32")

    def serve_predictions(fit, new, y):
        features = lf.polynomial_features(new, 1)
        return fit, fit.predict(features), lf.Standardizer.fit(X + y[:, None])

    exported = jax.export.export(jax.jit(serve_predictions), platforms=("cpu", "cuda"))(
        named, rows, y
    )
    fit, prediction, scaler = jax.export.deserialize(exported.serialize()).call(named, X[:7], y)
    coef, intercept = least_squares(X, y)
    assert fit.feature_names == ["a", "b"]
    assert_allclose(prediction, X[:7] @ coef + intercept, atol=1e-5)
    assert_allclose(scaler.scale, (X + y[:, None]).std(0), rtol=1e-5)


def test_traced_tails_and_quantiles_match_scipy(dtype):
    f, a, b = (
        part.astype(dtype)
        for part in np.meshgrid(
            [0, 1e-12, 0.9, 1.02, 3, 30, np.inf, np.nan], [1, 7, 1e4], [1, 30, 1e7]
        )
    )
    allowed = dict(rtol=1e-6 if dtype == np.float32 else 1e-7, atol=1e-37)
    ratio = np.float64(f).clip(max=1e200) * np.float64(a) / np.float64(b)
    expected = special.betaincc(np.float64(a) / 2, np.float64(b) / 2, ratio / (1 + ratio))
    assert_allclose(jax.jit(compute_f_tail)(f, a, b), expected, **allowed)
    level, freedom = np.array(np.meshgrid([2**-7, 0.5, 0.95, 1 - 2**-20], [0, 1, 5, 1e7]), dtype)
    expected = stats.t.isf((1 - np.float64(level)) / 2, freedom)
    assert_allclose(jax.jit(compute_t_quantile)(level, freedom), expected, **allowed)


def test_a_large_batch_runs_the_fallback_only_for_its_hard_element():
    """A prime number of elements leaves a last chunk to fill."""
    X, y = (part.reshape(1009, 200, -1) for part in make_problem(0, 1009 * 200, 3))
    X[500, :, 2] = X[500, :, 1]

    def compute_loss(y):
        coef = jax.vmap(lf.fit_closed_form)(X, y).coef
        return coef.sum(), coef

    program = jax.jit(jax.grad(compute_loss, has_aux=True)).lower(y).compile()
    slope, coef = program(y)
    inverse = np.linalg.pinv(np.float64(X) - X.mean(1)[:, None], 1e-10)
    assert_allclose(coef, inverse @ (y - y.mean(1)[:, None]), atol=1e-5)
    assert_allclose(slope[..., 0], inverse.sum(1), atol=1e-6)
    if is_tuned_for_cpu():  # An accelerator runs the fallback for the whole batch.
        shapes = re.findall(r"= \(f64\[([\d,]+)\].*gesdd", program.as_text())
        assert shapes and all(shape.count(",") == 1 for shape in shapes)  # No SVD is batched.
