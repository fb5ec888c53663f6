"""`fit_sgd` at its defaults on ordered rows, and when its sketch or its steps go wrong."""

import jax
import numpy as np
import pytest
from families import FAMILIES
from solvers.test_fit_sgd_families import compute_lost_r2

import linreg_flax as lf
from linreg_flax._src.solvers.sgd import whitening

pytestmark = [pytest.mark.optimized, pytest.mark.slow]

ORDERED = "sine basis", "spline basis", "random walks", "sorted classes"
ACTIVATIONS = "power law", "layer norm", "massive rows"


def check_convergence(X, y, max_epochs, **options):
    X = np.float32(X)
    y = np.float32(y)
    fit = lf.fit_sgd(X, y, **options)
    assert fit.history.epochs <= max_epochs and compute_lost_r2(fit, X, y, cutoff=2e-6) < 1e-6


@pytest.mark.parametrize("family", ORDERED + ACTIVATIONS)
def test_20_000_rows(family):
    for seed in range(3):
        X, y, _ = FAMILIES[family](np.random.default_rng(seed), 20_000, 30)
        check_convergence(X, y, 20)


@pytest.mark.parametrize("family", ORDERED)
def test_20_000_rows_without_shuffling(family):
    X, y, _ = FAMILIES[family](np.random.default_rng(0), 20_000, 30)
    check_convergence(X, y, 40, shuffle=False)


@pytest.mark.parametrize("period", [16, 32, 33, 64])
def test_columns_that_only_periodic_rows_use(period):
    rng = np.random.default_rng(period)
    X = rng.normal(size=(20_000, 30)) * (np.arange(20_000) % period == 0)[:, None]
    check_convergence(X, X.sum(1) + 0.1 * rng.normal(size=20_000), 20)


@pytest.mark.parametrize("family", ["random walks", "sine basis", "spline basis", "layer norm"])
def test_over_1024_columns(family):
    X, y, _ = FAMILIES[family](np.random.default_rng(0), 3300, 1030)
    check_convergence(X, y, 25)


@pytest.mark.parametrize("row_count, factor", [(1501, 1e-3), (1502, 1e3)])
def test_a_wrong_sketch_gives_the_minimum_or_a_warning(monkeypatch, row_count, factor):
    """Too small a sketch makes the steps overflow, and too large a one hides the excess."""
    sketch = whitening.compute_sketch
    monkeypatch.setattr(whitening, "compute_sketch", lambda objective: factor * sketch(objective))
    X, y, _ = FAMILIES["random walks"](np.random.default_rng(0), row_count, 7)
    X = np.float32(X)
    y = np.float32(y)
    # `jit` keeps the row count, so that no other test shares this program.
    fit = jax.jit(lf.fit_sgd)(X, y)
    assert fit.status in (int(lf.Status.OK), int(lf.Status.NOT_CONVERGED))
    assert compute_lost_r2(fit, X, y) < (1e-3 if fit.status == 0 else 1)
    assert factor > 1 or (fit.status == 0 and compute_lost_r2(fit, X, y) < 1e-6)
