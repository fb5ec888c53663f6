"""`fit_sgd` at its defaults on data that is hard for descent, against float64 NumPy."""

import re
import warnings

import jax
import numpy as np
import pytest
from families import FAMILIES as SHARED
from tables import NIST, read_nist

import linreg_flax as lf

pytestmark = [pytest.mark.optimized, pytest.mark.slow]

TALL = (1100, 32)
SQUARE = (32, 32)
WIDE = (24, 64)
RIDGES = (0.0, 1e-4, 1.0)


def draw_graded(rng, X, condition):
    left, _, right = np.linalg.svd(X, full_matrices=False)
    X = left * np.geomspace(1, 1 / condition, len(right)) @ right
    return X / X.std(), make_signal(rng, X)


def draw_extreme(rng, X, where, value):
    y = make_signal(rng, X)
    X[where] = value
    return X, y


def draw_rare(rng, X):
    """Each column is a level that one row has."""
    X = np.float64(np.arange(len(X))[:, None] == rng.integers(0, len(X), X.shape[1]))
    return X, make_signal(rng, X)


def draw_powers(rng, X):
    x = rng.uniform(0, 10, len(X))
    X[:, :6] = x[:, None] ** np.arange(1, 7)
    return X, np.sin(x) + 0.1 * rng.normal(size=len(X))


def draw_factors(rng, X):
    X += rng.normal(size=(len(X), 20)) @ rng.normal(size=(20, X.shape[1]))
    return X, make_signal(rng, X)


def make_signal(rng, X):
    y = (X - X.mean(0)) / np.maximum(X.std(0), 1e-300) @ rng.normal(size=X.shape[1])
    return y / y.std() + 0.3 * rng.normal(size=len(X))


def on_gaussian(make, *arguments):
    return lambda rng, n, d: (*make(rng, rng.normal(size=(n, d)), *arguments), None)


# Several extreme cells in one row may bring a warning, and have a test of their own.
# Every family is tried with weights.
FAMILIES = {
    **{
        name: make
        for name, make in SHARED.items()
        if name not in ("one row", "two cells", "weights")
    },
    "condition 1e5": on_gaussian(draw_graded, 1e5),
    "row of 1e3": on_gaussian(draw_extreme, -1, 1e3),
    "rare": on_gaussian(draw_rare),
    "powers": on_gaussian(draw_powers),
    "factors": on_gaussian(draw_factors),
}
# Without a ridge, a direction as flat as the entries' rounding is no part of the right answer. In
# float32, this keeps all up to a condition number of 5e5, which is more than `lstsq` does.
CUTOFF = {"float32": 2e-6, "float64": 2e-12}


def draw_rows(family, shape, dtype=np.float32):
    X, y, _ = FAMILIES[family](np.random.default_rng(0), *shape)
    return X.astype(dtype), y.astype(dtype)


def compute_lost_r2(fit, X, y, ridge=0.0, weights=None, use_bias=True, cutoff=1e-13, column=0):
    """The objective above that of `lstsq` on standardised columns, in variances of y."""
    X = np.float64(X)
    y = np.float64(y)
    w = np.ones(len(X)) if weights is None else np.float64(weights)
    w, (x_mean, y_mean) = w / w.sum(), (np.average(a, 0, w) * use_bias for a in (X, y))
    scale = np.sqrt(w @ (X - x_mean) ** 2 + ridge / 2) + 1e-300
    design = np.r_[np.sqrt(w)[:, None] * (X - x_mean), np.sqrt(ridge / 2) * np.eye(len(scale))]
    target = np.r_[np.sqrt(w) * (y - y_mean), 0 * scale]
    kernel = np.linalg.lstsq(design / scale, target, rcond=cutoff)[0]
    best = np.sum((design / scale @ kernel - target) ** 2)
    # On float64 rows, `predict` uses every digit.
    residual = np.float64(fit.predict(X)).reshape(len(X), -1)[:, column] - y
    value = w @ residual**2 + np.sum(ridge / 2 * np.float64(fit.kernel)[:, column] ** 2)
    return (value - best) / (w @ (y - w @ y) ** 2)


def fit_and_warnings(X, y, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = lf.fit_sgd(X, y, **options)
    return fit, [warning.category for warning in caught]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "shape, dtype, use_bias",
    [
        (TALL, "float32", True),
        (SQUARE, "float32", True),
        (WIDE, "float32", True),
        (TALL, "float32", False),
        (TALL, "float64", True),
        (WIDE, "float64", False),
    ],
    indirect=["dtype"],
    ids=str,
)
def test_families(family, shape, dtype, use_bias):
    X, y = draw_rows(family, shape, dtype)
    for ridge in RIDGES:
        for decades in (0, 20):
            weights = (10 ** np.random.default_rng(1).uniform(0, decades, len(X))).astype(dtype)
            options = dict(ridge=ridge, weights=weights, use_bias=use_bias)
            fit, caught = fit_and_warnings(X, y, **options)
            # Without a bias, timestamps need a kernel that float32 cannot hold.
            assert not caught or (family, dtype, use_bias) == ("timestamps", "float32", False)
            cutoff = 1e-13 if ridge else CUTOFF[dtype.name]
            assert (
                fit.history.epochs <= 20
                and compute_lost_r2(fit, X, y, **options, cutoff=cutoff) < 1e-6
            )


def check_each_target(X, y, ridge, k):
    rng = np.random.default_rng(2)
    Y = np.float32([y, make_signal(rng, np.float64(X)), 1e3 * y, y, y + y.std() * np.cos(y)][:k]).T
    fit = lf.fit_sgd(X, Y, ridge=np.float32(ridge))
    assert fit.history.epochs <= 20
    for j, own in enumerate(np.broadcast_to(ridge, fit.coef.shape).T):
        cutoff = 1e-13 if own.all() else CUTOFF["float32"]
        assert compute_lost_r2(fit, X, Y[:, j], own, cutoff=cutoff, column=j) < 1e-6, (j, ridge)


@pytest.mark.parametrize(
    "shape, by",
    [(TALL, "target"), (WIDE, "target"), (TALL, "feature"), (WIDE, "both")],
    ids=str,
)
def test_a_ridge_for_each_feature_or_target(shape, by):
    rng = np.random.default_rng(1)
    for family in FAMILIES:
        if by == "target":
            ridges = np.array([[1e-4, 0, 1e18, 1, 1e4], [1e30, 1e-3, 1e-4, 1e5, 1e14], [0] * 5])
        else:
            size = (2, shape[1], 2 if by == "both" else 1)
            ridges = 10 ** rng.uniform(-4, 6, size)
            ridges[1] *= rng.random(size[1:]) > 0.1
        for ridge in ridges:
            check_each_target(*draw_rows(family, shape), ridge, k=5 if by == "target" else 2)


def test_ridges_too_far_apart_for_shared_axes_bring_a_warning():
    X, y = draw_rows("tanh", WIDE)
    ridge = np.float32([0, 1e-4, 1, 1, 1e21])
    assert fit_and_warnings(X, np.tile(y, (5, 1)).T, ridge=ridge)[1] == [lf.ConvergenceWarning]


@pytest.mark.parametrize("family, shape", [("factors", (3300, 1030)), ("tanh", (100, 1030))])
def test_a_ridge_for_each_target_over_a_thousand_columns(family, shape):
    check_each_target(*draw_rows(family, shape), np.array([1e-4, 1e6]), k=2)


def test_many_ridges_share_a_basis_or_are_refused():
    X, Y, ridge = (jax.ShapeDtypeStruct(s, np.float32) for s in [(5000, 384), (5000, 500), (500,)])
    fit = jax.jit(lambda X, Y, ridge: lf.fit_sgd(X, Y, ridge=ridge))
    shapes = set(re.findall(r"tensor<([\dx]+)x\w+>", fit.lower(X, Y, ridge).as_text()))
    assert max(np.prod(list(map(int, shape.split("x")))) for shape in shapes) <= 5000 * 1000
    with pytest.raises(ValueError, match="Fit fewer targets at a time"):
        lf.fit_sgd(np.ones((2, 1000)), np.ones((2, 200)), ridge=np.ones((1000, 200)))


@pytest.mark.parametrize("name", NIST)
def test_nist(x64, name):
    X, y, use_bias, *_ = read_nist(name)
    fit = lf.fit_sgd(X, y, use_bias=use_bias)
    assert fit.history.epochs <= 20 and compute_lost_r2(fit, X, y, use_bias=use_bias) < 1e-6


def draw_twins(gap):
    """Host columns with correlation `1 - gap**2 / 2`, and y their difference."""

    def make_problem_from(rng, X):
        y = X[:, 1].copy()
        X[:, 1] = X[:, 0] + gap * y
        return X, y

    return make_problem_from


def host_powers(rng, X):
    year = 1990 + np.arange(len(X)) % 31
    X[:, :3] = year[:, None] ** np.arange(1.0, 4)
    return X, np.sin((year - 2005) / 5) + X[:, 3]


@pytest.mark.parametrize("family", ["factors", "rare", "powers"])
def test_large_data_which_tries_float32_passes(family):
    X, y = draw_rows(family, (9000, 32))
    fit = lf.fit_sgd(X, y)
    assert fit.history.epochs <= 20 and compute_lost_r2(fit, X, y) < 1e-6


@pytest.mark.parametrize(
    "make", [host_powers, draw_twins(1e-4), draw_twins(1.4e-6), draw_twins(1e-9)]
)
def test_host_data_keeps_its_digits(make):
    rng = np.random.default_rng(0)
    X, y = make(rng, rng.normal(size=TALL))
    fit = lf.fit_sgd(X, y)
    assert fit.history.epochs <= 20 and compute_lost_r2(fit, X, y) < 1e-6


@pytest.mark.parametrize("shape", [TALL, WIDE], ids=str)
@pytest.mark.parametrize("value, warns", [(1e5, False), (1e9, True), (1e20, True)])
def test_a_sentinel_row_gives_the_best_fit_or_a_warning(shape, value, warns):
    rng = np.random.default_rng(0)
    X, y = map(np.float32, draw_extreme(rng, rng.normal(size=shape), 5, value))
    fit, caught = fit_and_warnings(X, y, weights=np.ones(len(X), np.float32))
    assert caught == [lf.ConvergenceWarning] * warns and fit.history.epochs <= 20
    assert (
        fit.status == int(lf.Status.NOT_CONVERGED) if warns else compute_lost_r2(fit, X, y) < 1e-6
    )


@pytest.mark.parametrize(
    "family, shape, ridge",
    [
        ("factors", (3300, 1030), 0.0),
        ("tanh", (100, 1030), 1e-4),
        ("condition 1e5", (100, 1030), 0.0),
    ],
)
def test_over_a_thousand_columns(family, shape, ridge):
    X, y = draw_rows(family, shape)
    fit = lf.fit_sgd(X, y, ridge=ridge)
    assert fit.history.epochs <= 20 and compute_lost_r2(fit, X, y, ridge) < 1e-6


def test_a_flat_direction_among_a_thousand_columns_is_not_overlooked():
    rng = np.random.default_rng(0)
    X, y = map(np.float32, draw_twins(3e-4)(rng, rng.normal(size=(3300, 1030))))
    fit, caught = fit_and_warnings(X, y)
    assert caught == [lf.ConvergenceWarning] or compute_lost_r2(fit, X, y) < 1e-6


@pytest.mark.usefixtures("cpu_tuning")
def test_nothing_is_d_by_d_at_thousands_of_columns():
    n = 20_000
    d = 5000
    X = jax.ShapeDtypeStruct((n, d), np.float32)
    y = jax.ShapeDtypeStruct((n,), np.float32)
    compiled = jax.jit(lf.fit_sgd).lower(X, y).compile()
    shapes = set(re.findall(r"\[([\d,]+)\]", compiled.as_text())) - {f"{n},{d}"}
    assert max(np.prod(list(map(int, shape.split(",")))) for shape in shapes) < d * d / 4
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * d * d
