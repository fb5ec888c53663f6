"""Very tall data is fitted from a sample's factor, or falls back where that misses something."""

import jax
import numpy as np
import pytest
from exact import Exact
from reference import make_problem
from test_differential import Setup, check_fit, on_every_family, parametrize_setups

import linreg_flax as lf
from linreg_flax._src.solvers import closed_form
from linreg_flax._src.solvers.closed_form import is_worth_sampling

pytestmark = [pytest.mark.optimized, pytest.mark.slow]
N = 22_000
D = 12


@pytest.fixture
def attempts(monkeypatch):
    """One entry for each solve that ran. Every shape is sampled, so that the tests can be small."""
    entries = []
    solve = closed_form._solve_tall_in_float32

    def record_attempts(*arguments):
        solution, is_accurate = solve(*arguments)
        jax.debug.callback(lambda done: entries.extend([0] if done else [0, 1]), is_accurate)
        return solution, is_accurate

    monkeypatch.setattr(closed_form, "is_worth_sampling", lambda *_: True)
    monkeypatch.setattr(closed_form, "_solve_tall_in_float32", record_attempts)
    jax.clear_caches()
    yield entries
    jax.clear_caches()


@pytest.mark.usefixtures("attempts")
@parametrize_setups(
    ("large", "float32", True), where=lambda setup: setup[:2] == ("large", "float32")
)
@on_every_family
def test_every_family(setup, family, X, y, weights):
    for ridge in np.float32([0, 1e-2]):
        fit = lf.fit_closed_form(X, y, ridge=ridge, weights=weights, use_bias=setup.use_bias)
        check_fit(setup, fit, Exact(X, y, weights, ridge, setup.use_bias))


def make_variant(kind):
    X, y = make_problem(0, N, D)
    w = np.ones(N, np.float32)
    if kind == "pure noise":
        y = np.float32(np.random.default_rng(1).normal(size=N))
    elif kind == "offsets":
        X = X + 1e4
        y = y - 1e3
    elif kind == "sorted":
        X = X[np.argsort(y)]
        y = np.sort(y)
    elif kind == "rare dummy":
        X[:, 3] = np.arange(N) == 11
    elif kind == "extreme row":
        X[11] = 1e6
    elif kind == "heavy row":
        w[11] = 1e6
    elif kind == "collinear but for one row":
        X[:, 3] = X[:, 4] + (np.arange(N) == 11)
    return X, y, w


SAMPLE_SERVES = ["ordinary", "pure noise", "offsets", "sorted"]
SAMPLE_MISSES = ["rare dummy", "extreme row", "heavy row", "collinear but for one row"]


@pytest.mark.parametrize("kind", SAMPLE_SERVES + SAMPLE_MISSES)
def test_it_finishes_or_falls_back(attempts, kind):
    X, y, w = make_variant(kind)
    fit = lf.fit_closed_form(X, y, weights=w)
    assert (len(attempts) == 1) == (kind in SAMPLE_SERVES)
    check_fit(Setup("large", "float32", True), fit, Exact(X, y, w, 0.0, True))
    assert fit.rank == D


@pytest.mark.usefixtures("attempts")
def test_faults_outside_the_sample_and_the_fallback_under_jit():
    X, y, w = make_variant("rare dummy")
    fit = jax.jit(lambda X, y, w: lf.fit_closed_form(X, y, weights=w))
    check_fit(Setup("large", "float32", True), fit(X, y, w), Exact(X, y, w, 0.0, True))
    X, y, w = make_variant("ordinary")
    w[11] = -1e-3
    assert fit(X, y, w).status == lf.Status.NEGATIVE_WEIGHT
    X[11, 2] = np.nan
    w[11] = 1
    with pytest.raises(ValueError, match="row 11, column 2"):
        lf.fit_closed_form(X, y, weights=w)


def test_which_shapes_are_sampled():
    assert is_worth_sampling(150_000, 800, 1) and is_worth_sampling(10**6, 300, 2)
    shapes = (20_000, 1000, 1), (10**7, 100, 1), (10**6, 300, 3)
    assert not any(is_worth_sampling(*shape) for shape in shapes)
