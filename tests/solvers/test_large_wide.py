"""Large wide data is read in blocks of columns, first in float32."""

import jax
import numpy as np
import pytest
import test_differential
from exact import relative_error
from meshes import make_mesh
from reference import compute_distance, compute_predictions, least_squares
from test_differential import parametrize_setups

import linreg_flax as lf
from linreg_flax._src.linalg import wide_products
from linreg_flax._src.runtime import dataset
from linreg_flax._src.runtime.tuning import CACHE_ENTRIES
from linreg_flax._src.solvers import closed_form

pytestmark = pytest.mark.optimized
# The rows make two panels, and the last block of columns overlaps the one before.
ROW_COUNT = 100
FEATURE_COUNT = 5501


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(dataset, "CACHE_ENTRIES", 0)
    monkeypatch.setattr(closed_form, "MIN_FLOAT32_ENTRIES", 0)
    monkeypatch.setattr(wide_products, "choose_block_size", lambda *_: 16)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture(scope="module")
def float32_outcomes():
    """Whether each float32 attempt was accurate."""
    outcomes = []
    solve = closed_form._solve_wide_in_float32

    def record_outcome(*arguments):
        solution, is_accurate = solve(*arguments)
        jax.debug.callback(lambda outcome: outcomes.append(bool(outcome)), is_accurate)
        return solution, is_accurate

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(closed_form, "_solve_wide_in_float32", record_outcome)
        jax.clear_caches()
        yield outcomes
    jax.clear_caches()


def make_rows(kind="ordinary", d=FEATURE_COUNT):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(ROW_COUNT, d))
    y = rng.normal(size=(ROW_COUNT, 2)) + 5
    weights = rng.uniform(0.5, 2, ROW_COUNT)
    if kind == "offsets":
        X += 1e4 * rng.normal(size=d)
    elif kind == "shared factors":
        X += 2 * rng.normal(size=(ROW_COUNT, 3)) @ rng.normal(size=(3, d))
    elif kind == "masked NaN":
        X[::7] = y[::7] = np.nan
        weights[::7] = 0
    elif kind == "dominant factor":
        X += 100 * np.outer(rng.normal(size=ROW_COUNT), rng.normal(size=d))
    elif kind == "repeated row":
        X[3] = X[4]
    elif kind == "dependent row":  # The residual is 0, so it does not show the dependence.
        X = np.sign(X) * np.float32(0.1)
        X[4] = -X[5]
        X[3] = y[3:6] = 0
    elif kind == "squares underflow":
        X *= 1e-25
    elif kind == "squares overflow":
        X *= 1e25
    return np.float32(X), np.float32(y), np.float32(weights)


def assert_least_squares(fit, X, y, weights, **options):
    expected = least_squares(X, y, weights=weights, **options)[0]
    assert relative_error(fit.coef, expected) < 1e-5
    is_used = weights > 0
    prediction = compute_predictions(X, y, weights=weights, **options)[is_used]
    assert compute_distance(fit.predict(X[is_used]), prediction, y[is_used]) < 1e-5


FLOAT32_SUFFICES = ["ordinary", "offsets", "shared factors", "masked NaN"]
NEEDS_FLOAT64 = [
    "dominant factor",
    "repeated row",
    "dependent row",
    "squares underflow",
    "squares overflow",
]


@pytest.mark.slow
@pytest.mark.parametrize("ridge", [0.0, 30.0])
def test_float32_finishes_or_falls_back(float32_outcomes, ridge):
    for kind in FLOAT32_SUFFICES + NEEDS_FLOAT64:
        X, y, weights = make_rows(kind)
        float32_outcomes.clear()
        fit = lf.fit_closed_form(X, y, ridge=ridge, weights=weights)
        jax.effects_barrier()
        assert set(float32_outcomes) == {kind in FLOAT32_SUFFICES}, kind
        rank = (weights > 0).sum() - 1 - (kind in ("repeated row", "dependent row"))
        expected = least_squares(X, y, ridge, weights, rank=rank)[0]
        assert relative_error(fit.coef, expected) < 1e-5 and fit.rank == rank, kind


@pytest.mark.parametrize("d", [CACHE_ENTRIES // ROW_COUNT, CACHE_ENTRIES // ROW_COUNT + 1])
def test_both_sides_of_the_size_threshold(d):
    X, y, weights = make_rows("shared factors", d)
    fit = lf.fit_closed_form(X, y, ridge=0.1, weights=weights, use_bias=False)
    assert_least_squares(fit, X, y, weights, ridge=0.1, use_bias=False)


@pytest.mark.slow
@pytest.mark.usefixtures("small_blocks")
@parametrize_setups(
    ("wide", "float32", True),
    ("wide", "float32", False),
    ("wide", "host", True),
    ("wide", "float64", True),
    where=lambda setup: setup.shape == "wide",
)
def test_every_family(setup):
    test_differential.test_fit_closed_form(setup)


@pytest.mark.slow
def test_a_penalty_by_feature_equals_scaled_columns():
    X, y, weights = make_rows("masked NaN")
    ridge = np.float32(np.geomspace(0.1, 100, FEATURE_COUNT))[:, None]
    fit = lf.fit_closed_form(X, y, ridge=ridge, weights=weights)
    scale = np.float64(ridge) ** -0.5
    assert relative_error(fit.coef, scale * least_squares(X * scale.T, y, 1, weights)[0]) < 1e-5


@pytest.mark.slow
def test_a_batch_falls_back_and_fails_by_element():
    problems = [make_rows(kind) for kind in ("ordinary", "repeated row", "ordinary")]
    problems[2][0][5, -1] = np.nan
    fit_batch = jax.vmap(lambda X, y, w: lf.fit_closed_form(X, y, weights=w))
    fits = jax.jit(fit_batch)(*map(np.stack, zip(*problems, strict=True)))
    assert fits.status.tolist() == [lf.Status.OK, lf.Status.OK, lf.Status.NON_FINITE]
    for index, problem in enumerate(problems[:2]):
        assert_least_squares(jax.tree.map(lambda leaf, i=index: leaf[i], fits), *problem)


@pytest.mark.slow
def test_sharded_rows():
    X, y, weights = make_rows("masked NaN")
    sharding = jax.NamedSharding(make_mesh((2,), ("rows",)), jax.P("rows"))
    X_sharded, y_sharded, w_sharded = jax.device_put((X, y, weights), sharding)
    fit = lf.fit_closed_form(X_sharded, y_sharded, ridge=0.1, weights=w_sharded)
    assert_least_squares(fit, X, y, weights, ridge=0.1)


@pytest.mark.slow
def test_the_gradient_equals_a_central_difference():
    X, y, weights = make_rows("shared factors")
    rng = np.random.default_rng(1)
    direction = rng.normal(size=X.shape)
    query = np.float32(rng.normal(size=FEATURE_COUNT))

    def compute_loss(X):
        return (lf.fit_closed_form(X, y, ridge=30.0, weights=weights).coef[:, 0] * query).sum()

    above, below = (
        query @ least_squares(X + step * direction, y, 30.0, weights)[0][:, 0]
        for step in (1e-4, -1e-4)
    )
    derivative = np.vdot(np.float64(jax.jit(jax.grad(compute_loss))(X)), direction)
    assert derivative == pytest.approx((above - below) / 2e-4, rel=1e-4)


@pytest.mark.slow
def test_float32_finds_a_repeated_row_among_many_columns():
    X = np.random.default_rng(0).standard_normal((12, 500_000), np.float32)
    X[1] = X[0]
    y = np.arange(12, dtype=np.float32)
    with lf.use_compute_dtype("float32"):
        fit = lf.fit_closed_form(X, y)
    assert fit.rank == 10
    assert relative_error(fit.coef, least_squares(X, y, rank=10)[0]) < 1e-4
