"""Each public function under each of JAX's transformations. A new function is one line of TABLE.

The plain eager call is the reference here. Other tests hold that call to its right value.
"""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import find_64_bit_types, lower_to_text
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType
from meshes import make_mesh
from numpy.testing import assert_allclose
from reference import least_squares, make_problem

import linreg_flax as lf

pytestmark = pytest.mark.slow

BATCH_SIZE = 4
N = 16
D = 2
Xs, ys, X_STEP, Y_STEP = (
    np.float32(np.random.default_rng(seed).normal(size=shape))
    for seed, shape in enumerate([(BATCH_SIZE, N, D), (BATCH_SIZE, N)] * 2)
)
IDS = np.arange(N) % 2
KEY = jax.random.key(0)
TX = lf.make_optimizer(0.1, decay=0.1, ridge=0.1)
STATE = lf.create_train_state(KEY, lf.LinearRegression(), Xs[0], TX)
PRIOR = lf.Posterior.prior(D)
TWO_FITS = jax.tree.map(lambda *x: jnp.stack(x), *map(lf.fit_closed_form, Xs[:2], ys[:2]))


def state_for(X, y):
    """It starts from the data. Under `shard_map`, JAX would add up a shared state's gradients."""
    params = {"kernel": X.mean(0).reshape(D, 1), "bias": y.mean(keepdims=True)}
    return STATE.replace(params=params)


# A call on (X, y), and the numbers to read from its result, given X.
# ruff: disable[E501]
# fmt: off
TABLE = {
    "fit_closed_form": (lf.fit_closed_form, lambda r, X: (r.predict(X), r.coef, r.intercept)),
    "fit_sgd": (lf.fit_sgd, lambda r, X: r.params),
    "fit_ridge_cv": (lambda X, y: lf.fit_ridge_cv(X, y, [0.1, 1]), lambda r, X: r.loo_mse),
    "sufficient_stats": (lf.sufficient_stats, lambda r, X: r.mse(r.merge(r).solve())),
    "summarize": (lf.summarize, lambda r, X: (r.stderr, r.fvalue)),
    "intervals": (lf.summarize, lambda r, X: (r.pvalue, r.f_pvalue, r.conf_int(), r.predict_interval(X))),
    "predict by group": (lambda X, y: TWO_FITS, lambda r, X: r.predict(X, groups=jax.device_put(IDS))),
    "fit_lasso": (lambda X, y: lf.fit_lasso(X, y, 0.01), lambda r, X: r.predict(X)),
    "fit_lasso_cv": (lambda X, y: lf.fit_lasso_cv(X, y, [0.01, 0.003], folds=2), lambda r, X: r.errors),
    "fit_rolling": (lambda X, y: lf.fit_rolling(X, y, 8, ridge=0.1, min_rows=1), lambda r, X: r.coef),
    "Posterior": (lambda X, y: PRIOR.update(X, y), lambda r, X: (r.predict(X), r.variance(X))),
    "alpha": (lambda X, y: lf.fit_closed_form(X, y, alpha=2.0), lambda r, X: r.coef),
    "RidgeHead": (lambda X, y: lf.RidgeHead(learn_alpha=False).apply({}, X, y, X), lambda r, X: r),
    "LinearProbe": (lambda X, y: lf.LinearProbe().apply({}, X, y, mutable=True), lambda r, X: (r[0], r[1]["probe_stats"]["stats"].total_weight)),
    "full prior": (lambda X, y: lf.Posterior.prior(D, mean=[1, 2], precision=[[2, 1], [1, 1]]).update(X, y), lambda r, X: (r.fit.coef, r.covariance)),
    "evidence": (lambda X, y: PRIOR.compute_log_evidence(X, y), lambda r, X: r),
    "influence": (lambda X, y: (lf.predict_leave_one_out(X, y), lf.compute_leverage(X)), lambda r, X: r),
    "groups": (lambda X, y: lf.sufficient_stats(X, y, groups=IDS), lambda r, X: r.solve().coef),
    "folds": (lambda X, y: lf.fit_ridge_cv(X, y, [0.1, 1], folds=2), lambda r, X: r.errors),
    "cluster": (lambda X, y: lf.summarize(X, y, cov="cluster", groups=np.arange(N) % 4), lambda r, X: r.stderr),
    "HAC": (lambda X, y: lf.summarize(X, y, cov="HAC", lags=2), lambda r, X: r.stderr),
    "metrics": (lambda X, y: [f(X, X * X) for f in (lf.mse, lf.rmse, lf.r2_score)], lambda r, X: r),
    "Standardizer": (lambda X, y: lf.Standardizer.fit(X), lambda r, X: (r.transform(X), r.inverse_transform(X), r.mean)),
    "polynomial_features": (lambda X, y: lf.polynomial_features(X, 3), lambda r, X: r),
    "make_batches": (lambda X, y: lf.make_batches(X, y, 8, key=KEY), lambda r, X: r.X.sum((0, 1))),
    "train_epoch": (lambda X, y: lf.train_epoch(state_for(X, y), lf.make_batches(X, y, N))[0].params, lambda r, X: r),
    "train_step": (lambda X, y: lf.train_step(state_for(X, y), lf.Batch(X, y))[1], lambda r, X: r.loss),
}
# fmt: on
# ruff: enable[E501]
TAKE_NO_ROWS = {"inverse_time_decay", "make_regression", "polynomial_names", "use_compute_dtype"}
every_function = pytest.mark.parametrize("name", TABLE)


def compute_outputs(name, X, y):
    call, read = TABLE[name]
    return read(call(X, y), X)


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jax.device_get(tree))])


def assert_as_eager(got, name, element):
    assert_allclose(
        flatten_tree(got),
        flatten_tree(compute_outputs(name, Xs[element], ys[element])),
        rtol=1e-4,
        atol=1e-5,
    )


def shard_arrays(kind, *arrays):
    mesh = make_mesh((4,), ("devices",), axis_types=(kind,))
    return mesh, jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("devices")))


def test_no_function_is_left_out():
    used = set(re.findall(r"lf\.(\w+)", Path(__file__).read_text(encoding="utf-8")))
    assert {name for name in lf.__all__ if name.islower()} - used == TAKE_NO_ROWS


@every_function
def test_jit_grad_checkpoint_scan_shard_map_and_vmap_at_once(name):
    mesh, arrays = shard_arrays(AxisType.Auto, Xs, ys)
    spread = jax.shard_map(
        jax.vmap(functools.partial(compute_outputs, name)),
        mesh=mesh,
        in_specs=jax.P("devices"),
        out_specs=jax.P("devices"),
    )

    def compute_loss(X, y):
        step = jax.checkpoint(lambda carry, rows: (carry, spread(*rows)))
        found = jax.tree.map(lambda x: x[0], jax.lax.scan(step, 0, (X[None], y[None]))[1])
        return jnp.sum(jnp.sin(ravel_pytree(found)[0])), found

    (of_X, of_y), found = jax.device_get(
        jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))(*arrays)
    )
    for i in range(BATCH_SIZE):
        assert_as_eager(jax.tree.map(lambda x, i=i: x[i], found), name, i)
        h = np.float32(2**-9)
        up, down = (
            flatten_tree(compute_outputs(name, Xs[i] + t * X_STEP[i], ys[i] + t * Y_STEP[i]))
            for t in (h, -h)
        )
        difference = (np.sin(np.float64(up)) - np.sin(np.float64(down))).sum() / (2 * h)
        slope = (of_X[i] * X_STEP[i]).sum() + (of_y[i] * Y_STEP[i]).sum()
        assert_allclose(slope, difference, rtol=1e-2, atol=2e-3)


@every_function
@pytest.mark.parametrize("kind", [None, AxisType.Auto, AxisType.Explicit], ids=str)
def test_rows_on_a_device_or_a_mesh_under_a_transfer_guard(name, kind):
    arrays = jax.device_put((Xs[0], ys[0])) if kind is None else shard_arrays(kind, Xs[0], ys[0])[1]
    with (
        jax.transfer_guard_host_to_device("disallow"),
        jax.transfer_guard_device_to_host("disallow"),
    ):
        found = compute_outputs(name, *arrays)
    assert_as_eager(found, name, 0)


def test_a_bare_vmap_of_rolling_fits_that_take_many_tiles():
    X, y = make_problem(0, 2 * 20_000, 8)
    _, arrays = shard_arrays(
        AxisType.Explicit, *(np.stack(np.split(a, BATCH_SIZE)) for a in (X, y))
    )
    coef = jax.jit(jax.vmap(lambda X, y: lf.fit_rolling(X, y, 30).coef))(*arrays)
    assert_allclose(np.asarray(coef)[-1, -1], least_squares(X[-30:], y[-30:])[0], atol=1e-5)


@every_function
def test_a_bare_vmap_along_an_explicit_axis_keeps_its_elements_there(name):
    _, arrays = shard_arrays(AxisType.Explicit, Xs, ys)
    found = jax.jit(jax.vmap(functools.partial(compute_outputs, name))).trace(*arrays).out_info
    assert {leaf.sharding.spec[0] for leaf in jax.tree.leaves(found)} == {"devices"}


@every_function
def test_a_tpu_gets_no_64_bit_type_and_no_rounded_product(name):
    def sum_outputs(X, y):
        outputs = compute_outputs(name, X, y)
        return ravel_pytree(outputs)[0].sum(), outputs

    for function in (sum_outputs, jax.grad(sum_outputs, (0, 1), has_aux=True)):
        text = lower_to_text(function, "tpu", Xs[0], ys[0])
        assert find_64_bit_types(text) == []
        assert all("[HIGHEST, HIGHEST]" in line for line in re.findall("= stablehlo.dot.*", text))


@every_function
def test_exporting_for_cuda_and_tpu_with_the_result_itself(name):
    call, read = TABLE[name]
    both = jax.jit(lambda X, y: (result := call(X, y), read(result, X)))
    exported = jax.export.export(both, platforms=("cuda", "tpu"))(Xs[0], ys[0])
    loaded = jax.export.deserialize(exported.serialize())
    assert loaded.out_tree == jax.tree.structure(jax.eval_shape(both, Xs[0], ys[0]))
