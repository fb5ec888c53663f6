"""Row-sharded arrays on four devices, and across two processes."""

import contextlib
import json
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from meshes import make_mesh
from numpy.testing import assert_allclose
from processes import run_two_processes
from reference import (
    compute_distance,
    compute_predictions,
    least_squares,
    make_problem,
    some_weights,
)

import linreg_flax as lf

pytestmark = pytest.mark.slow

N = 4000
D = 5


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return make_mesh((4,), ("rows",), axis_types=(request.param,))


def shard_rows(mesh, *arrays, spec=("rows",)):
    return jax.device_put(arrays, NamedSharding(mesh, P(*spec)))


def assert_exchanges_only_summaries(function, *arguments):
    text = jax.jit(function).lower(*arguments).compile().as_text()
    assert not re.search(r" (all-gather|all-to-all|collective-permute)(-start)?\(", text)
    results = re.findall(r"= (.*) all-reduce(?:-start)?\(", text)
    shapes = [shape for result in results for shape in re.findall(r"\[([\d,]*)\]", result)]
    assert shapes
    assert max(math.prod(map(int, filter(None, s.split(",")))) for s in shapes) <= (D + 2) ** 2


@pytest.mark.parametrize("how", ["eager", "jit", "mesh set"])
@pytest.mark.parametrize("solve, allowed", [(lf.fit_closed_form, 1e-5), (lf.fit_sgd, 1e-3)])
def test_fit_and_predict(mesh, how, solve, allowed):
    X, y = make_problem(0, N, D, rank=4)
    order = np.argsort(y)
    X = X[order] + 100
    y = y[order]
    w = some_weights(0, N)
    w[: N // 4] = 0  # One device has no data at all.
    arrays = shard_rows(mesh, X, y, w)

    def run_fit(X, y, w):
        return solve(X, y, weights=w).predict(X)

    with jax.set_mesh(mesh) if how == "mesh set" else contextlib.nullcontext():
        got = (jax.jit(run_fit) if how == "jit" else run_fit)(*arrays)
    assert compute_distance(got, compute_predictions(X, y, weights=w), y) < allowed
    assert got.addressable_shards[0].data.shape == (N // 4,)
    if how == "jit":
        assert_exchanges_only_summaries(run_fit, *arrays)


def test_robust_errors_and_intervals_over_several_blocks():
    X, y = make_problem(0, N, D)
    ours = lf.summarize(*shard_rows(make_mesh((4,), ("rows",)), X, y), cov="HC3")
    theirs = sm.OLS(np.float64(y), sm.add_constant(np.float64(X))).fit(cov_type="HC3", use_t=True)
    assert_allclose(ours.conf_int(), theirs.conf_int(), rtol=1e-4, atol=1e-5)


def test_gradients_and_vmap(mesh):
    X, y = make_problem(0, N, D)

    def run_fit(X, y):
        slope = jax.grad(lambda y: lf.fit_closed_form(X, y).coef.sum())(y)
        descent = jax.grad(lambda y: lf.fit_sgd(X, y, batch_size=None, epochs=30).coef.sum())(y)
        path = jax.vmap(lambda r: lf.fit_closed_form(X, y, ridge=r).coef)(jnp.array([0.0, 1.0]))
        return slope, descent, path

    slope, descent, path = jax.jit(run_fit)(*shard_rows(mesh, X, y))
    expected = np.linalg.pinv(np.float64(X) - X.mean(0)).sum(0)
    assert_allclose([slope, descent], [expected, expected], atol=1e-7)
    assert_allclose(path[1], least_squares(X, y, 1.0)[0], atol=1e-5)


def test_train_epoch(mesh):
    X, y = make_problem(0, N, D)
    state = lf.create_train_state(
        jax.random.key(0), lf.LinearRegression(), X, lf.make_optimizer(0.01)
    )
    batches = lf.make_batches(X, y, 40)
    expected = lf.train_epoch(state, batches)[0].params["kernel"]
    for spec in ((None, "rows"), ("rows",)):
        got, _ = lf.train_epoch(state, lf.Batch(*shard_rows(mesh, *batches, spec=spec)))
        assert_allclose(got.params["kernel"], expected, rtol=1e-5)

    def run_epoch(X, y):
        return lf.train_epoch(state, lf.make_batches(X, y, 12, key=jax.random.key(0)))[0].params

    assert_allclose(
        run_epoch(*shard_rows(mesh, X, y))["kernel"][:, 0], least_squares(X, y)[0], atol=0.05
    )
    assert_exchanges_only_summaries(run_epoch, *shard_rows(mesh, X, y))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [("rows",), (("rows", "model"),), ("rows", "model"), ()])
def test_two_mesh_axes_with_y_on_the_host(kind, spec):
    mesh = make_mesh((2, 2), ("rows", "model"), axis_types=(kind, kind))
    X, y = make_problem(0, 400, 4)
    for solve in (lf.fit_closed_form, jax.jit(lf.fit_closed_form)):
        fit = solve(*shard_rows(mesh, X, spec=spec), y)
        assert (
            compute_distance(
                fit.predict(*shard_rows(mesh, X, spec=spec)), compute_predictions(X, y), y
            )
            < 1e-5
        )


def test_wide_data_integers_and_bad_rows(mesh):
    X, y = make_problem(0, 8, 20)
    assert_allclose(
        lf.fit_closed_form(*shard_rows(mesh, X, y)).coef, least_squares(X, y)[0], atol=1e-5
    )
    times = 1_700_000_000 + np.arange(8, dtype=np.int32)[:, None]
    assert_allclose(
        lf.fit_closed_form(*shard_rows(mesh, times, np.arange(8) / 2)).coef, [0.5], rtol=1e-6
    )
    X[6, 2] = np.nan
    with pytest.raises(ValueError, match="row 6, column 2"):
        lf.fit_closed_form(*shard_rows(mesh, X[:, :3], y))


@pytest.mark.parametrize("rows", [None, "rows"])
def test_a_bare_vmap_along_an_explicit_axis(rows):
    """One element is collinear, so that one device alone takes the costly branch."""
    mesh = make_mesh((2, 2), ("elements", "rows"))
    X, y = make_problem(0, 48, 2)
    X = X.reshape(4, 12, 2)
    y = y[:12]
    X[3, :, 1] = X[3, :, 0]

    def compute_total(y, X):  # y is shared, so its gradient adds up over the devices.
        coef = jax.vmap(lambda X: lf.fit_closed_form(X, y).coef)(X)
        return coef.sum(), coef

    with jax.set_mesh(mesh):
        arrays = *shard_rows(mesh, y, spec=(rows,)), *shard_rows(mesh, X, spec=("elements", rows))
        slope, coef = jax.jit(jax.grad(compute_total, has_aux=True))(*arrays)
    inverses = np.linalg.pinv(np.float64(X) - np.float64(X).mean(1, keepdims=True), 1e-9)
    assert_allclose(coef, inverses @ y, atol=1e-5)
    assert_allclose(slope, inverses.sum((0, 1)), atol=1e-5)
    assert coef.sharding.spec[0] == "elements"


def test_one_progress_bar_on_replicated_data(mesh, capsys):
    X, y = make_problem(0, 24, 2)
    fit = lf.fit_sgd(*shard_rows(mesh, X, y, spec=()), epochs=5, progress=True)
    jax.effects_barrier()
    shown = capsys.readouterr().err
    assert shown.count("0/5") == 1 and "5/5" in shown
    assert_allclose(fit.coef, least_squares(X, y)[0], atol=1e-4)


def test_gradients_of_many_fits_inside_a_default_shard_map():
    mesh = make_mesh((4,), ("rows",))
    X, y = make_problem(0, 96, 2)
    X = X.reshape(8, 12, 2)
    y = y[:12]

    def compute_total(X, y):  # y is shared, so its gradient adds up over the devices.
        return jax.lax.psum(jax.vmap(lambda X: lf.fit_closed_form(X, y).coef)(X).sum(), "rows")

    spread = jax.shard_map(compute_total, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P())
    with jax.set_mesh(mesh):
        got = jax.jit(jax.grad(spread, 1))(*shard_rows(mesh, X), *shard_rows(mesh, y, spec=()))
    expected = np.linalg.pinv(np.float64(X) - X.mean(1, keepdims=True)).sum((0, 1))
    assert_allclose(got, expected, atol=1e-5)


def test_two_processes():
    script = Path(__file__).parents[1] / "one_process.py"
    first, second = map(json.loads, run_two_processes(script))
    X, y = (
        np.concatenate(part)
        for part in zip(make_problem(0, 500), make_problem(1, 500), strict=True)
    )
    assert first["coef"] == second["coef"]
    assert_allclose(first["coef"]["closed form"], least_squares(X, y)[0], atol=1e-5)
    assert_allclose(first["coef"]["sgd"], least_squares(X, y)[0], atol=2e-3)
    assert_allclose(second["prediction"], compute_predictions(X, y)[500], atol=1e-5)
    assert "NaN" in first["error"] and "row 507, column 1" in second["error"]


def test_sharded_weights_alone(mesh):
    X, y = make_problem(0, N, D)
    w = some_weights(0, N)
    fit = lf.fit_closed_form(X, y, weights=shard_rows(mesh, w)[0])
    assert_allclose(fit.coef, least_squares(X, y, weights=w)[0], atol=1e-5)
