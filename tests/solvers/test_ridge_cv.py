"""`fit_ridge_cv` against brute-force refits and scikit-learn."""

import jax
import numpy as np
import pytest
from exact import Exact, relative_error
from families import FAMILIES
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import (
    X4,
    Y4,
    get_tolerance,
    least_squares,
    leave_one_out,
    make_problem,
    some_weights,
)
from sklearn.linear_model import RidgeCV
from test_differential import on_every_family, parametrize_setups

import linreg_flax as lf
from linreg_flax._src.solvers import ridge_cv

RIDGES = [0.0, 1e-3, 0.5, 30.0]


@pytest.mark.parametrize("use_bias", [True, False])
@pytest.mark.parametrize("shape", [(25, 4), (8, 20)])
@given(seed=st.integers(0, 2**16), rank=st.sampled_from([None, 3]))
def test_equals_brute_force(dtype, use_bias, shape, seed, rank):
    X, y = make_problem(seed, *shape, k=2, dtype=dtype, rank=rank)
    w = some_weights(seed, len(X), dtype, zeros=0.1)
    cv = lf.fit_ridge_cv(X, y, RIDGES, weights=w, use_bias=use_bias)
    errors = [leave_one_out(X, y, ridge, w, use_bias) for ridge in RIDGES]
    fits = [least_squares(X, y, ridge, w, use_bias) for ridge in RIDGES]
    assert_allclose(cv.loo_mse, errors, rtol=100 * get_tolerance(dtype))
    assert_allclose(cv.coef_path, [fit[0] for fit in fits], atol=10 * get_tolerance(dtype))
    best = int(np.argmin(cv.loo_mse))
    assert cv.ridge == dtype.type(RIDGES[best])
    assert_allclose(cv.fit.coef, fits[best][0], atol=10 * get_tolerance(dtype))
    assert_allclose(cv.fit.intercept, fits[best][1], atol=10 * get_tolerance(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("n, d, spread", [(20_000, 40, 0), (400, 40, 4), (60, 500, 0), (40, 90, 2)])
def test_equals_scikit_learn(n, d, spread):
    X, y = make_problem(0, n, d, noise=3)
    scale = np.random.default_rng(0).permutation(np.logspace(-spread, spread, d))
    X = np.float32((X + 5) * scale)
    ridges = np.logspace(-2 * spread - 2, 2 * spread + 1, 12)
    theirs = RidgeCV(ridges * n / 2, store_cv_results=True, gcv_mode="svd")
    theirs.fit(np.float64(X), np.float64(y))
    cv = lf.fit_ridge_cv(X, y, ridges)
    assert_allclose(cv.loo_mse, theirs.cv_results_.mean(0), rtol=1e-4)
    expected = [least_squares(X, y, ridge, rank=min(n - 1, d))[0] * scale for ridge in ridges]
    assert_allclose(np.float64(cv.coef_path) * scale, expected, atol=1e-4 * np.abs(expected).max())


def test_hand_computed_scores():
    cv = lf.fit_ridge_cv(X4, Y4, [0, 0.5, 5])
    assert_allclose(cv.loo_mse, [2.233560, 3.311034, 8.596189], rtol=1e-5)


@pytest.mark.slow
def test_a_row_of_leverage_one_scores_as_its_refit_does(dtype):
    X = np.c_[X4, [0, 0, 0, 1]].astype(dtype)
    ridges = [0, 1e-6, 0.5, 5]
    cv = lf.fit_ridge_cv(X, Y4, ridges)
    assert_allclose(cv.loo_mse, [leave_one_out(X, Y4, ridge) for ridge in ridges], rtol=1e-4)


@pytest.mark.slow
def test_an_unresolved_score_is_nan_and_never_wins():
    X, y = make_problem(0, 25, 4)
    X[3] = 1e9
    cv = lf.fit_ridge_cv(X, y, [0, 1e-3, 1e20, 1e22], weights=np.ones(25, np.float32))
    assert np.isnan(cv.loo_mse[:2]).all() and np.isfinite(cv.loo_mse[2:]).all() and cv.ridge > 1
    assert_allclose(cv.loo_mse[3], leave_one_out(X, y, 1e22), rtol=1e-4)


@pytest.mark.slow
def test_under_vmap():
    X, y = make_problem(0, 25, 4)
    grids = np.float32([[0.1, 1], [2, -1]])
    cv = jax.vmap(lambda ridges: lf.fit_ridge_cv(X, y, ridges))(grids)
    assert cv.status.tolist() == [0, lf.Status.INVALID_SETTING]
    assert_allclose(cv.loo_mse[0], [leave_one_out(X, y, ridge) for ridge in grids[0]], rtol=1e-4)


@pytest.mark.parametrize("ridges", [[], 0.5, [[1.0]], [1, -1], [np.nan]])
def test_bad_ridges(ridges):
    with pytest.raises(ValueError, match="ridges"):
        lf.fit_ridge_cv(X4, Y4, ridges)


@pytest.mark.slow
def test_one_row_is_too_few():
    with pytest.raises(ValueError, match="two rows"):
        lf.fit_ridge_cv(X4, Y4, [1], weights=[0, 0, 1, 0])


def refit_errors(X, y, w, ridges, ids, use_bias=True):
    """Held-out errors of shape (m, k), from a float64 fit for each fold and ridge."""
    X, y, w = map(np.float64, (X, y, w))
    errors = np.zeros((len(ridges), y.shape[1]))
    for fold in np.unique(ids):
        rest = w * (ids != fold)
        own = w * (ids == fold)
        for i, ridge in enumerate(ridges):
            coef, bias = least_squares(X, y, ridge * w.sum() / rest.sum(), rest, use_bias)
            errors[i] += own @ (X @ coef + bias - y) ** 2 / w.sum()
    return errors


@pytest.mark.slow
@pytest.mark.parametrize("ridges, nearness", [([0.1, 3], 1), ([1e-9, 30], 3e-3)])
def test_folds_of_many_targets_equal_refits(ridges, nearness):
    """Their errors add up in float32. But in the second case two columns are nearly equal in one
    fold alone. The least ridge's error is then huge, and the other's is found by cancelling it."""
    rng = np.random.default_rng(0)
    n, d, k = (160, 64, 4096)
    X, y = (np.float32(rng.normal(size=shape)) for shape in ((n, d), (n, k)))
    X[:80, 1] = X[:80, 0] + nearness * X[:80, 1]
    X[80:, 1] *= 1 / nearness
    expected = refit_errors(X, y, np.ones(n), np.float32(ridges), np.arange(n) // 80)
    assert_allclose(lf.fit_ridge_cv(X, y, ridges, folds=2).errors, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("shape, use_bias", [((25, 4), True), ((8, 20), False)])
@given(seed=st.integers(0, 2**16), rank=st.sampled_from([None, 3]))
def test_folds_equal_refits(shape, use_bias, seed, rank):
    X, y = make_problem(seed, *shape, k=2, rank=rank)
    w = some_weights(seed, len(X), zeros=0.1)
    n = len(X)
    ids = np.random.default_rng(seed).permutation(n) % 4
    contiguous = np.concatenate([[i] * len(part) for i, part in enumerate(np.array_split(ids, 4))])
    for folds, expected in ((4, contiguous), (ids, ids), (np.where(ids == 1, 3, ids),) * 2):
        cv = lf.fit_ridge_cv(
            X, y, RIDGES, weights=w, use_bias=use_bias, folds=folds, per_target=True
        )
        assert_allclose(cv.errors, refit_errors(X, y, w, RIDGES, expected, use_bias), rtol=1e-4)
        assert (cv.ridge == np.float32(RIDGES)[np.argmin(cv.errors, 0)]).all()
        for j, ridge in enumerate(cv.ridge.tolist()):
            coef, bias = least_squares(X, y[:, j], ridge, w, use_bias)
            assert_allclose(cv.fit.coef[:, j], coef, atol=1e-5)
            assert_allclose(cv.fit.intercept[j], bias, atol=1e-5)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_setups(("tall", "host", True), ("wide", "float32", True))
@on_every_family
def test_folds_on_every_family(setup, family, X, y, weights):
    ids = np.arange(len(X)) % 3
    ridges = np.float32([0, 1e-4, 1e-2])
    cv = lf.fit_ridge_cv(X, y, ridges, weights=weights, use_bias=setup.use_bias, folds=ids)
    w = np.longdouble(weights)
    for ridge, score in zip(ridges, cv.errors.tolist(), strict=True):
        rests = [w * (ids != fold) for fold in range(3)]
        fits = [Exact(X, y, rest, ridge * w.sum() / rest.sum(), setup.use_bias) for rest in rests]
        if all(fit.is_covered for fit in fits):
            errors = np.choose(ids, [fit.predict(X) - y for fit in fits])
            assert abs(score / (w @ errors**2 / w.sum()) - 1) < 0.01, ridge


@pytest.mark.slow
@pytest.mark.parametrize("shape, folds", [((25, 4), 5), ((8, 20), 4), ((25, 4), None)])
def test_gradients_with_a_ridge_for_each_target(shape, folds):
    X, y = make_problem(0, *shape, k=2)
    y[:, 1] = np.cos(np.arange(len(X)) ** 2)  # Noise, which wants another ridge.
    point = X + 100, y, some_weights(0, len(X), zeros=0), np.float32([1e-2, 3])
    ids = np.arange(len(X)) // (len(X) // (folds or len(X)))

    def compute_loss(X, y, w, ridges):
        cv = lf.fit_ridge_cv(X, y, ridges, weights=w, folds=folds, per_target=True)
        return cv.errors.sum() + cv.fit.predict(X[0]).sum()

    def by_numpy(X, y, w, ridges):
        errors = refit_errors(X, y, w, ridges, ids)
        fits = [least_squares(X, y[:, j], ridges[i], w) for j, i in enumerate(errors.argmin(0))]
        return errors.sum() + sum(X[0] @ coef + bias for coef, bias in fits)

    grads = jax.jit(jax.grad(compute_loss, (0, 1, 2, 3)))(*point)
    point = list(map(np.float64, point))
    for i, value in enumerate(point):
        step = np.random.default_rng(i).normal(size=value.shape)
        ends = (by_numpy(*point[:i], value + h * step, *point[i + 1 :]) for h in (1e-6, -1e-6))
        assert_allclose((np.asarray(grads[i]) * step).sum(), np.subtract(*ends) / 2e-6, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype, rtol", [("float32", 1e-3), ("float64", 1e-5)])
def test_gradients_of_folds_whose_training_rows_are_nearly_singular(dtype, rtol):
    """Each contiguous fold of a sorted basis has directions that the other rows barely have."""
    w = np.ones(96, dtype)
    ids = np.arange(96) // 32
    ridges = np.array([1e-7, 0.05], dtype)
    compute_error = lambda X, y: lf.fit_ridge_cv(X, y, ridges, folds=3).errors[1]  # noqa: E731
    compute_gradient = jax.jit(jax.grad(compute_error, (0, 1)))
    for family in ("sine basis", "spline basis", "bumps", "cos"):
        rng = np.random.default_rng(1)
        X, y = (part.astype(dtype) for part in FAMILIES[family](rng, 96, 24)[:2])
        with jax.enable_x64(dtype == "float64"), lf.use_compute_dtype(dtype):
            X_gradient, y_gradient = map(np.float64, compute_gradient(X, y))
        for X_step, y_step in ((np.sign(X_gradient), 0), (0, np.sign(y_gradient))):
            ends = [
                refit_errors(
                    np.float64(X) + h * X_step,
                    np.c_[np.float64(y) + h * y_step],
                    w,
                    ridges[1:],
                    ids,
                )
                for h in (1e-6, -1e-6)
            ]
            slope = np.sum(X_gradient * X_step) + np.sum(y_gradient * y_step)
            assert_allclose(slope, np.subtract(*ends).item() / 2e-6, rtol=rtol, err_msg=family)


@pytest.mark.slow
def test_per_target_equals_scikit_learn_and_a_large_path_waits_to_be_read(monkeypatch):
    monkeypatch.setattr(ridge_cv, "MAX_PATH_ENTRIES", 4 * 5 * 6 - 1)
    X, y = make_problem(0, 30, 5, k=6, noise=0)
    y += np.float32(np.random.default_rng(1).normal(size=y.shape) * np.logspace(-2, 2, 6))
    ridges = np.float32([1e-4, 1e-2, 1, 100])
    theirs = RidgeCV(15 * np.float64(ridges), alpha_per_target=True).fit(np.float64(X), y)
    cv = lf.fit_ridge_cv(X, y, ridges, per_target=True)
    assert_allclose(15 * cv.ridge, theirs.alpha_, rtol=1e-6)
    assert len(set(theirs.alpha_)) > 2 and relative_error(cv.fit.coef, theirs.coef_.T) < 1e-6
    assert not isinstance(cv.path, jax.Array)
    assert (
        relative_error(cv.coef_path, np.stack([least_squares(X, y, r)[0] for r in ridges])) < 1e-6
    )
    with pytest.raises(ValueError, match="has no derivative"):
        jax.make_jaxpr(jax.grad(lambda y: lf.fit_ridge_cv(X, y, ridges).coef_path.sum()))(y)


@pytest.mark.slow
@pytest.mark.parametrize("folds", [None, 5])
@pytest.mark.usefixtures("cpu_tuning")
def test_20_000_targets_need_memory_like_their_own(folds):
    X, y = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((4000, 200), (4000, 20_000)))

    def fit_rows(X, y):
        return lf.fit_ridge_cv(X, y, np.logspace(-3, 3, 100), folds=folds, per_target=True)

    memory = jax.jit(fit_rows).lower(X, y).compile().memory_analysis()
    assert memory.output_size_in_bytes < y.size * 4 / 2  # The path would be five times y.
    assert memory.temp_size_in_bytes < y.size * 4 * 8


def test_bad_folds():
    X, y = make_problem(0, 25, 4)
    for folds, message in [
        (1, "one fold"),
        (np.zeros(25, int), "one fold"),
        (26, "only 25 rows"),
        (np.arange(25) - 1, "-1 at row 0"),
        (np.r_[np.arange(24), np.nan], "folds holds nan at row 24"),
        ([0, 1], "one id a row"),
    ]:
        with pytest.raises(ValueError, match=message):
            lf.fit_ridge_cv(X, y, [1], folds=folds)
    with pytest.raises(ValueError, match="fewer folds"):
        lf.fit_ridge_cv(np.ones((2000, 400)), np.ones(2000), [1], folds=2000)
    for folds in (None, 5):
        with pytest.raises(ValueError, match="num_folds"):
            lf.fit_ridge_cv(X, y, [1], folds=folds, num_folds=3)
    with pytest.raises(ValueError, match="num_folds"):
        jax.jit(lambda ids: lf.fit_ridge_cv(X, y, [1], folds=ids))(np.arange(25) % 2)
    status = jax.jit(lambda ids: lf.fit_ridge_cv(X, y, [1], folds=ids, num_folds=2).status)
    found = [status(np.arange(25) % count) for count in (1, 2, 3)]
    assert found == [lf.Status.NO_DATA, lf.Status.OK, lf.Status.INVALID_SETTING]


@pytest.mark.slow
@pytest.mark.optimized
def test_leave_one_out_of_many_rows_is_the_same_in_every_call(x64):
    """A race between the threads of a fused sum would drop a share of the rows in some calls."""
    X, y = make_problem(0, 22_000, 12, dtype=np.float64)
    ridges = [0.0, 1e-4, 1e-2, 1.0]
    expected = [Exact(X, y, np.ones(len(X)), ridge, True).loo_mse for ridge in ridges]
    for _ in range(50):
        assert_allclose(lf.fit_ridge_cv(X, y, ridges).errors, expected, rtol=1e-9)


@pytest.mark.slow
def test_wide_leave_one_out_has_a_derivative_in_a_vanishing_weight():
    X, y = make_problem(0, 8, 20)
    weights = np.float32([1, 1e-17, 2, 1e-6, 0, 1, 1e-10, 3])
    ridges = np.float32([1e-6, 0.1])
    compute_error = lambda weights: lf.fit_ridge_cv(X, y, ridges, weights=weights).errors[1]  # noqa: E731
    ends = [
        refit_errors(X, y[:, None], weights + step, ridges[1:], np.arange(8)).item()
        for step in 1e-8 * np.eye(9, 8)
    ]
    expected = (np.array(ends[:8]) - ends[8]) / 1e-8
    assert relative_error(jax.jit(jax.grad(compute_error))(weights), expected) < 1e-4
