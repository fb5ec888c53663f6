"""`fit_lasso` and `fit_lasso_cv`, against their peers and the optimality conditions."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from exact import LONG, Exact, relative_error
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import make_mesh
from numpy.testing import assert_allclose, assert_array_equal
from processes import run_python
from reference import least_squares, make_problem, slope_along, some_weights
from scipy.optimize import nnls
from sklearn.linear_model import ElasticNet, LassoCV
from test_differential import SHAPES, on_every_family, parametrize_setups

import linreg_flax as lf
from linreg_flax._src.solvers.lasso import active_set

TALL = SHAPES["tall"]
WIDE = SHAPES["wide"]
SHAPE = pytest.mark.parametrize("shape", [TALL, WIDE], ids=["tall", "wide"])


def draw_correlated(shape, seed=0, k=None, dtype=np.float32):
    X, y = make_problem(seed, *shape, k, dtype, condition=30)
    return X + 3, y, some_weights(seed, len(X), dtype)


def elastic_net(X, y, lasso, ridge=0.0, w=None, **options):
    alpha = (lasso + ridge) / 2
    model = ElasticNet(alpha, l1_ratio=lasso / 2 / alpha, tol=1e-13, max_iter=10**6, **options)
    return model.fit(np.float64(X), np.float64(y), w if w is None else np.float64(w))


def compute_violation(coef, X, y, w, lasso, ridge=0.0, use_bias=True, nonnegative=False):
    """Of the optimality conditions, for standardised X and y."""
    data = Exact(X, y, w, 0, use_bias)
    coef = np.asarray(coef, LONG)
    slope = (data.shares * (data.y - data.X @ coef)) @ data.X - ridge / 2 * coef
    idle = np.maximum((slope if nonnegative else np.abs(slope)) - lasso / 2, 0)
    errors = np.where(coef == 0, idle, np.abs(slope - lasso / 2 * np.sign(coef)))
    assert not (nonnegative and coef.min() < 0)
    return (errors / np.where(data.deviation > 0, data.deviation, 1)).max() / data.y_deviation


def on_support(coef, X, y, w, lasso, ridge, use_bias):
    """The problem on the columns that `coef` uses, and its minimum for those signs."""
    exact = Exact(X[:, coef != 0], y, w, ridge, use_bias)
    inverse = exact._factor[0]
    exact.coef = exact.coef - inverse @ (inverse.T @ (LONG(lasso) / 2 * np.sign(coef[coef != 0])))
    return exact


def draw_penalties(setup, X, y, w, fractions):
    data = Exact(X, y, w, 0, setup.use_bias)
    varies = data.deviation > 0  # Most dummies or splines may be 0 in the weighted rows.
    typical = 2 * np.median(np.abs((data.shares * data.y) @ data.X)[varies])
    ridges = 0, 1e-2 * np.median(data.deviation[varies] ** 2)
    return [(setup.dtype(f * typical), setup.dtype(r)) for f in fractions for r in ridges]


def check_minimum(setup, X, y, w, lasso, ridge, nonnegative):
    options = dict(use_bias=setup.use_bias, nonnegative=nonnegative)
    fit = lf.fit_lasso(X, y, lasso, ridge=ridge, weights=w, **options)
    coef = LONG(np.asarray(fit.coef)) + np.asarray(fit.kernel_low)[:, 0]
    rounding = 0.0
    if coef.any():
        exact = on_support(coef, X, y, w, lasso, ridge, setup.use_bias)
        rounding = setup.few * exact.rounding_cost(np.float64)
        if exact.is_covered:
            prediction = fit.predict(X)
            limit = 1e-5 * setup.scale
            limit += exact.compute_distance(prediction.dtype.type(exact.predict(X[:, coef != 0])))
            assert exact.compute_distance(prediction) < limit + setup.few * exact.rounding_cost(
                setup.dtype
            )
            assert relative_error(coef[coef != 0], exact.coef) < 1e-4 * setup.scale
    assert fit.status == 0
    assert compute_violation(coef, X, y, w, lasso, ridge, **options) < 1e-7 * setup.scale + rounding


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_setups(
    ("tall", "float32", True), ("wide", "float32", True), ("tall", "float64", False)
)
@on_every_family
def test_the_minimum_on_every_family(setup, family, X, y, weights):
    for lasso, ridge in draw_penalties(setup, X, y, weights, (0.5, 1e-2, 1e-5)):
        check_minimum(setup, X, y, weights, lasso, ridge, nonnegative=False)


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_setups(("tall", "host", True))
@on_every_family
def test_nonnegative_on_every_family(setup, family, X, y, weights):
    for lasso, ridge in draw_penalties(setup, X, y, weights, (1e-2, 0)):
        check_minimum(setup, X, y, weights, lasso, ridge, nonnegative=True)
    data = Exact(X, y, weights, 0, setup.use_bias)
    rows = np.float64(data.rows / np.maximum(data.deviation, 1e-300))
    coef = nnls(rows, np.float64(np.sqrt(data.shares) * data.y), maxiter=10**4)[0]
    coef = coef / np.maximum(data.deviation, 1e-300)
    theirs = data.shares @ (data.y - data.X @ coef) ** 2 / data.y_deviation**2
    fit = lf.fit_lasso(X, y, 0, weights=weights, use_bias=setup.use_bias, nonnegative=True)
    rounding = setup.few * data.rounding_cost(setup.dtype, coef)
    assert data.compute_objective(fit.predict(X), 0 * coef) < theirs + 1e-5 + rounding


@functools.cache
def compute_gradient(use_bias):
    def compute_loss(X, y, w, ridge, lasso, g):
        fit = lf.fit_lasso(X, y, lasso, ridge=ridge, weights=w, use_bias=use_bias)
        return (fit.coef * g).sum(), fit

    return jax.jit(jax.grad(compute_loss, range(5), has_aux=True))


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_setups(
    ("tall", "float32", True), ("wide", "float32", True), where=lambda s: s.type != "host"
)
@on_every_family
def test_gradients_on_every_family(setup, family, X, y, weights):
    for lasso, ridge in draw_penalties(setup, X, y, weights, (1e-2,)):
        g = setup.dtype(np.cos(np.arange(X.shape[1])) * X.std(0))
        grads, fit = compute_gradient(setup.use_bias)(X, y, weights, ridge, lasso, g)
        coef = np.asarray(fit.coef)
        exact = on_support(coef, X, y, weights, lasso, ridge, setup.use_bias)
        used = coef != 0
        assert fit.status == 0 and not np.asarray(grads[0])[:, ~used].any()
        if exact.is_covered:
            u = exact._factor[0] @ (exact._factor[0].T @ g[used])
            right = exact._pull_back_to_rows(exact.X, exact.y, exact.shares, exact.coef, u)
            in_X, in_y, in_w = (np.asarray(part)[exact.live] for part in grads[:3])
            got = in_X[:, used], in_y, in_w, *grads[3:]
            right = *right, -u @ np.sign(coef[used]) / 2
            for name, ours, theirs in zip("Xywrl", got, right, strict=True):
                assert relative_error(ours, theirs) < 1e-4 * setup.scale, name


@pytest.mark.slow
@SHAPE
@pytest.mark.parametrize("lasso, ridge", [(0.3, 0), (0.01, 0), (0.01, 0.5), (1e3, 0)])
def test_zeros_and_values_are_those_of_scikit_learn(shape, lasso, ridge):
    X, y, w = draw_correlated(shape)
    theirs = elastic_net(X, y, lasso, ridge, w)
    X[w == 0] = np.nan
    y[w == 0] = np.inf
    ours = lf.fit_lasso(X, y, lasso, ridge=ridge, weights=w)
    assert_allclose(ours.coef, theirs.coef_, rtol=1e-5)
    assert_allclose(ours.intercept, theirs.intercept_, rtol=1e-5)


@pytest.mark.slow
@SHAPE
def test_penalties_by_feature_and_target_with_zeros(shape):
    X, y, w = draw_correlated(shape, k=2)
    rng = np.random.default_rng(0)
    lasso, ridge = np.float32(rng.uniform(size=(2, shape[1], 2)) ** 3 / 100)
    lasso[:2] = 0
    ridge[1:4] = 0
    coef = np.asarray(lf.fit_lasso(X, y, lasso, ridge=ridge, weights=w).coef)
    assert coef[:2].all() and not coef.all()
    for j in range(2):
        assert compute_violation(coef[:, j], X, y[:, j], w, lasso[:, j], ridge[:, j]) < 1e-6


def test_copies_of_a_column_share_nothing_unless_a_ridge_makes_them():
    X, y, w = draw_correlated(TALL)
    X[:, 12:] = X[:, :12]
    X[:, 11] = 7
    alone = elastic_net(X[:, :12], y, 0.01, w=w).coef_
    first, second = np.reshape(lf.fit_lasso(X, y, 0.01, weights=w).coef, (2, 12))
    assert not (first * second).any()
    assert_allclose(
        (first + second)[:11],
        elastic_net(X, y, 0.01, w=w).coef_.reshape(2, 12).sum(0)[:11],
        atol=1e-5,
    )
    first, second = np.reshape(lf.fit_lasso(X, y, 0.01, ridge=1e-6, weights=w).coef, (2, 12))
    assert_allclose(first[:11], second[:11], rtol=1e-5)
    assert first[11] == alone[11] == 0


@pytest.mark.slow
@SHAPE
def test_no_lasso_is_the_closed_form_even_when_traced(shape):
    X, y, w = draw_correlated(shape)
    X[:, 0] = 2 * X[:, 1]
    g = np.float32(np.arange(shape[1]))
    grads, traced = compute_gradient(True)(X, y, w, np.float32(0), np.float32(0), g)
    for fit in (traced, lf.fit_lasso(X, y, 0, weights=w)):
        assert_allclose(fit.coef, least_squares(X, y, weights=w)[0], rtol=1e-4, atol=1e-5)
    in_y = least_squares(X, np.eye(len(X)), weights=w)[0].T @ g
    assert_allclose(grads[1], in_y, atol=1e-4 * np.abs(in_y).max())


def test_an_extreme_row_hides_nothing_or_is_named():
    X, y, w = draw_correlated(TALL)
    X[5] = 1e9
    w[5] = 1
    exact = Exact(X, y, w, 0, True)
    fit = lf.fit_lasso(X, y, 1e-9, weights=w)
    assert relative_error(fit.coef, exact.coef) < 1e-3
    X[5] = 1e18
    with pytest.raises(ValueError, match="row 5"):
        lf.fit_lasso(X, y, 1e-3, weights=w)


@pytest.mark.slow
def test_a_fit_that_stops_early_says_so(monkeypatch):
    monkeypatch.setattr(active_set, "MAX_ROUNDS_PER_COLUMN", 0)
    with pytest.warns(lf.ConvergenceWarning, match="fit_lasso"):
        fit = lf.fit_lasso(
            *make_problem(d=13), 0.1, use_bias=False
        )  # No other test has this program.
    assert fit.status == lf.Status.NOT_CONVERGED and np.isfinite(fit.coef).all()


@pytest.mark.slow
def test_wide_data_forms_no_square_of_its_columns():
    X, y = make_problem(0, 200, 7001)
    fit_rows = lambda X, y: lf.fit_lasso(X, y, 0.05, ridge=20.0)  # noqa: E731
    assert "7001,7001" not in str(jax.make_jaxpr(jax.grad(lambda X: fit_rows(X, y).coef.sum()))(X))
    coef = np.asarray(fit_rows(X, y).coef)
    assert 1600 < np.count_nonzero(coef) < 7001
    assert compute_violation(coef, X, y, np.ones(200), 0.05, 20.0) < 1e-7
    for ridge in (1e-3, 0.3):
        coef = lf.fit_lasso(X, y, 1.0, ridge=ridge).coef
        assert compute_violation(coef, X, y, np.ones(200), 1.0, ridge) < 1e-7


@pytest.mark.slow
def test_a_failed_element_spoils_no_other():
    X, y, w = draw_correlated((30, 4))
    Xs = np.stack([X, X * np.nan, X, X])
    lassos = np.float32([0.05, 0.05, -1, 0.05])
    ws = np.stack([w, w, w, 0 * w])

    def compute_loss(scale):
        fits = jax.vmap(
            lambda X, w, lasso: lf.fit_lasso(X, scale * y, lasso, weights=w, nonnegative=True)
        )(Xs, ws, lassos)
        return jnp.where(fits.status[:, None] == 0, fits.coef, 0).sum(), fits

    def compute_total(scale):
        return elastic_net(X, scale * np.float64(y), 0.05, w=w, positive=True).coef_.sum()

    slope, fits = jax.jit(jax.grad(compute_loss, has_aux=True))(1.0)
    assert fits.status.tolist() == [0, 1, 6, 2] and np.isnan(fits.coef[1:]).all()
    assert_allclose(fits.coef[0].sum(), compute_total(1), rtol=1e-5)
    assert_allclose(slope, slope_along(compute_total, [1.0], [1.0]), rtol=1e-4)


@pytest.mark.slow
def test_second_derivatives_in_a_scan():
    """With variance 1 and covariance 3, `coef = (3 - lasso / 2) / (1 + ridge / 2)`."""

    def compute_total(ridge):
        def add_chunk(so_far, lasso):
            fit = lf.fit_lasso([[-1], [1]], [0, 6], lasso, ridge=ridge, nonnegative=True)
            return so_far + fit.coef[0], None

        return jax.lax.scan(add_chunk, jnp.float32(0), jnp.float32([2, 4, 8]))[0]

    assert_allclose(jax.jit(jax.hessian(compute_total))(2.0), (2 + 1 + 0) / 2 / 2**3, rtol=1e-6)


@pytest.mark.slow
def test_a_ridge_too_faint_to_divide_by_is_reported():
    X, y = make_problem(0, 16, 300)
    with pytest.warns(lf.ConvergenceWarning):
        lf.fit_lasso(X, y, np.eye(300)[0], ridge=5e-12)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda X, y: lf.fit_lasso(X, y, -1), "lasso must be finite"),
        (lambda X, y: lf.fit_lasso(X, y, [1, 2]), "lasso has shape"),
        (lambda X, y: lf.fit_lasso(X, y, 1, nonnegative="yes"), "nonnegative"),
        (lambda X, y: lf.fit_lasso_cv(X, y, 0.1), "lassos has shape"),
        (lambda X, y: lf.fit_lasso_cv(X, y, folds=1), "one fold"),
        (lambda X, y: lf.fit_lasso_cv(X, y, folds=np.arange(60) - 1), "folds holds -1"),
        (lambda X, y: lf.fit_lasso_cv(X, y, folds=np.arange(60), num_folds=10**8), "the limit"),
        (lambda X, y: jax.jit(lambda f: lf.fit_lasso_cv(X, y, folds=f))(np.arange(60)), "num_fo"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(*make_problem())


@pytest.mark.slow
def test_frames_and_penalties_are_matched_by_name():
    X, y, w = draw_correlated(TALL)
    frame = pd.DataFrame(X).add_prefix("c")
    lasso = pd.Series(np.linspace(0.001, 0.1, 24), frame.columns)
    fit = lf.fit_lasso(
        pl.DataFrame(frame.to_dict("list")).cast(pl.Float32), y, lasso[::-1], weights=w
    )
    assert fit.feature_names == list(frame)
    assert compute_violation(fit.coef, X, y, w, lasso.to_numpy()) < 1e-6


@pytest.mark.slow
@SHAPE
def test_cross_validation_is_that_of_scikit_learn(shape):
    X, y, _ = draw_correlated(shape)
    ours = lf.fit_lasso_cv(X, y, folds=4)
    theirs = LassoCV(cv=4, tol=1e-11, max_iter=10**6).fit(np.float64(X), np.float64(y))
    assert_allclose(ours.lassos, 2 * theirs.alphas_, rtol=1e-6)
    assert_allclose(ours.errors, theirs.mse_path_.mean(1), rtol=1e-4)
    assert_allclose(ours.lasso, 2 * theirs.alpha_, rtol=1e-6)
    assert_allclose(ours.fit.predict(X), theirs.predict(X), rtol=1e-4, atol=1e-5)
    assert not ours.coef_path[0].any() and ours.coef_path[1].any()
    assert_array_equal(ours.coef_path[ours.errors.argmin()], ours.fit.coef)


@pytest.mark.slow
@pytest.mark.parametrize("nonnegative", [False, True])
def test_a_path_is_exact_however_its_penalties_are_spaced(x64, nonnegative):
    """Where the gaps do not grow, most minima are predicted from the two before, and not solved."""
    X, y, _ = draw_correlated(TALL, dtype=float)
    shrinking = np.geomspace(8, 1, 60)
    even = np.linspace(1, 0.5, 60)
    growing = 0.5 - np.geomspace(1e-12, 0.4, 30)
    repeated = [0.05, 0.05, 0.05, 0.04, 0]
    lassos = np.r_[shrinking, even, growing, repeated]
    path = np.asarray(lf.fit_lasso_cv(X, y, lassos, folds=2, nonnegative=nonnegative).coef_path)
    for lasso, coef in zip(lassos, path, strict=True):
        Z = (X - X.mean(0))[:, coef != 0]
        pull = Z.T @ (y - y.mean()) - len(X) * lasso / 2 * np.sign(coef[coef != 0])
        assert_allclose(coef[coef != 0], np.linalg.solve(Z.T @ Z, pull), rtol=1e-9, atol=1e-11)
        slope = 2 * (X - X.mean(0)).T @ (y - y.mean() - Z @ coef[coef != 0]) / len(X)
        assert (slope if nonnegative else np.abs(slope)).max() <= lasso + 1e-9


@pytest.mark.slow
@pytest.mark.optimized
@parametrize_setups(("tall", "float32", True))
@on_every_family
def test_held_out_errors_on_every_family(setup, family, X, y, weights):
    lassos = [lasso for lasso, _ in draw_penalties(setup, X, y, weights, (1e-3, 0.3))[::2]]
    options = dict(use_bias=setup.use_bias)
    ids = np.arange(len(X)) % 3
    cv = lf.fit_lasso_cv(X, y, lassos, folds=ids, weights=weights, **options)
    for lasso, error, coef in zip(
        lassos, cv.errors.tolist(), np.asarray(cv.coef_path), strict=True
    ):
        alone = lf.fit_lasso(X, y, lasso, weights=weights, **options)
        fits = [
            lf.fit_lasso(X, y, lasso, weights=weights * (ids != f), **options) for f in range(3)
        ]
        if family not in ("collinear", "relu"):  # There, many kernels are minima.
            assert_allclose(coef, alone.coef, rtol=1e-4)
            held_out = np.choose(ids, [fit.predict(np.float64(X)) for fit in fits])
            assert_allclose(error, np.average((held_out - y) ** 2, weights=weights), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(24, 4), (12, 16)], ids=["tall", "wide"])
def test_sharded_cross_validation_and_its_derivatives(shape, x64):
    X, y, w = draw_correlated(shape, k=2, dtype=np.float64)
    w = w + 0.1
    ids = np.arange(len(X)) % 3
    fractions = np.array([4, 99, 40])

    def compute_actual(X, y, w, ridge, ids):
        cv = lf.fit_lasso_cv(X, y, folds=ids, num_folds=4, ridge=ridge, weights=w)
        parts = cv.errors[fractions], cv.coef_path[fractions], cv.fit.intercept
        return sum(part.sum() for part in parts), cv

    def compute_expected(X, y, w, ridge):
        top = 2 * np.abs(np.cov(X.T, y.T, aweights=w, bias=True)[:-2, -2:]).max()
        lassos = top * np.geomspace(1, 1e-3, 100)
        total = elastic_net(X, y, lassos[cv.errors.mean(1).argmin()], ridge, w).intercept_.sum()
        for lasso in lassos[fractions]:
            total += elastic_net(X, y, lasso, ridge, w).coef_.sum()
            for held in ids == np.arange(3)[:, None]:
                model = elastic_net(X[~held], y[~held], lasso, ridge, w[~held])
                total += (w[held] @ (model.predict(X[held]) - y[held]) ** 2).sum() / w.sum()
        return total

    mesh = make_mesh((4,), ("rows",), axis_types=(jax.sharding.AxisType.Auto,))
    shard = functools.partial(jax.device_put, device=NamedSharding(mesh, P("rows")))
    run = jax.jit(jax.value_and_grad(compute_actual, range(4), has_aux=True))
    (value, cv), grads = run(*shard((X, y, w)), 0.05, shard(ids))
    point = (X, y, w, 0.05)
    rng = np.random.default_rng(0)
    assert_allclose(value, compute_expected(*point), rtol=1e-9)
    for i, grad in enumerate(grads):
        direction = [rng.normal(size=np.shape(part)) * (i == j) for j, part in enumerate(point)]
        expected = slope_along(compute_expected, point, direction)
        assert_allclose(np.sum(np.asarray(grad) * direction[i]), expected, rtol=1e-4)
    for bad, status in ((ids + 2, lf.Status.INVALID_SETTING), (0 * ids, lf.Status.NO_DATA)):
        (_, cv), _ = run(*shard((X, y, w)), 0.05, shard(bad))
        assert cv.status == status and np.isnan(cv.errors).all()


@pytest.mark.slow
def test_the_lorenz_example(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "lorenz.py"
    lines = run_python(script, working_directory=tmp_path).replace("- ", "-").splitlines()[:3]
    true = [{"x": -10, "y": 10}, {"x": 28, "y": -1, "x*z": -1}, {"z": -8 / 3, "x*y": 1}]
    for line, terms in zip(lines, true, strict=True):
        found = {name: float(size) for size, name in re.findall(r"(-?[\d.]+)\*(\S+)", line)}
        assert found == pytest.approx(terms, rel=0.01)
    assert (tmp_path / "plots" / "lorenz.png").exists()
