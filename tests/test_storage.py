"""What was stored opens whole, and what was damaged is refused."""

import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pandas as pd
import pytest
from flax import serialization
from numpy.testing import assert_allclose, assert_array_equal
from processes import run_python
from reference import (
    X4,
    Y4,
    compute_distance,
    compute_objective,
    compute_predictions,
    least_squares,
)
from stored.write import build_results, make_rows

import linreg_flax as lf

STORED = Path(__file__).with_name("stored")
FRAME = pd.DataFrame({"größe": 1.7e9 + np.float64(X4[:, 0]), "b": [1, 0, 0, 2]})


def stored_results():
    y = pd.Series(Y4, name="price")
    return {
        "closed_form": lf.fit_closed_form(FRAME, y),
        "sgd": lf.fit_sgd(FRAME[["b"]], y, use_bias=False, epochs=5),
        "stats": lf.sufficient_stats(FRAME, y),
    }


@pytest.mark.oldest
def test_to_dict_and_flax_serialization_lose_nothing():
    for result in stored_results().values():
        data = serialization.msgpack_serialize(result.to_dict())
        chex.assert_trees_all_equal(
            type(result).from_dict(serialization.msgpack_restore(data)), result
        )
        chex.assert_trees_all_equal(
            serialization.from_bytes(result, serialization.to_bytes(result)), result
        )


def test_a_fresh_process_needs_only_the_file(tmp_path):
    results = stored_results()
    stored = {name: result.to_dict() for name, result in results.items()}
    (tmp_path / "flax").write_bytes(serialization.msgpack_serialize(stored))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "orbax", stored)
    FRAME[["b", "größe"]].to_pickle(tmp_path / "frame")
    code = """
import pathlib, flax.serialization, numpy as np, orbax.checkpoint as ocp, pandas as pd
import linreg_flax as lf
X, here, outputs = pd.read_pickle("frame"), pathlib.Path.cwd(), []
for stored in (flax.serialization.msgpack_restore((here / "flax").read_bytes()),
               ocp.StandardCheckpointer().restore(here / "orbax")):
    fits = [lf.Fit.from_dict(stored[name]) for name in ("closed_form", "sgd")]
    fits.append(lf.SufficientStats.from_dict(stored["stats"]).solve())
    outputs.append([fit.predict(X) for fit in fits])
np.save("predictions", outputs)
"""
    run_python("-c", code, working_directory=tmp_path)
    fits = results["closed_form"], results["sgd"], results["stats"].solve()
    assert_array_equal(
        np.load(tmp_path / "predictions.npy"), [[f.predict(FRAME) for f in fits]] * 2
    )


def test_format_1_still_opens():
    """The file holds `stored_results()`."""
    stored = serialization.msgpack_restore((STORED / "format_1.msgpack").read_bytes())
    expected = np.c_[np.ones(4), X4, FRAME["b"]]
    expected = expected @ np.linalg.lstsq(expected, Y4)[0]
    stats = lf.SufficientStats.from_dict(stored["stats"])
    for fit in (lf.Fit.from_dict(stored["closed_form"]), stats.merge(stats).solve()):
        assert_allclose(fit.predict(FRAME[["b", "größe"]]), expected, rtol=1e-5)
    descent = lf.Fit.from_dict(stored["sgd"])
    assert descent.equation() == "price = 3.40*b" and descent.history.epochs == 5


def test_what_cannot_be_loaded_says_why():
    with jax.enable_x64(True):
        wide = lf.fit_closed_form(np.float64(X4), Y4).to_dict()
    with pytest.raises(ValueError, match="jax_enable_x64"):
        lf.Fit.from_dict(wide)
    with pytest.raises(ValueError, match=r"Use Fit.from_dict"):
        lf.SufficientStats.from_dict(wide)
    with pytest.raises(ValueError, match="no header"):
        lf.Fit.from_dict({"kernel": 1})


@pytest.mark.slow
@pytest.mark.parametrize("number", [1, 2])
def test_every_format_opens_in_every_way(dtype, number):
    stored = serialization.msgpack_restore(
        (STORED / f"format_{number}_every_way.msgpack").read_bytes()
    )
    X, y = make_rows(dtype.type)
    templates = build_results(dtype.type)

    def load_stored(name):
        ways = stored[f"{name} {dtype}"]
        template = templates[name]
        result = type(template).from_dict(ways["dict"])
        others = serialization.from_bytes(template, ways["bytes"]), pickle.loads(ways["pickle"])
        chex.assert_trees_all_equal(result, *others)
        chex.assert_trees_all_equal_shapes_and_dtypes(result, template)
        return result

    fit, stats, noisy = map(load_stored, templates)
    assert (stats.count, stats.total_weight) == (90, 90)
    for got in (fit, stats.solve(), stats.merge(templates["stats"]).solve()):
        assert (
            got.rank == 5
            and compute_distance(got.predict(X), compute_predictions(X, y, rank=5), y) < 1e-4
        )
    ridged = stats.solve(ridge=0.1)
    assert_allclose(ridged.coef, least_squares(X, y, 0.1)[0], atol=1e-4)
    best = compute_objective(X, y[:, 0], *least_squares(X, y[:, 0], rank=5))
    assert_allclose(noisy.mse(noisy.solve()), best, rtol=1e-4)
    if number == 1 and dtype == np.float32:
        with pytest.raises(ValueError, match="format 1, which lacks the digits"):
            stats.merge(templates["stats"]).mse(fit)
        assert np.isnan(jax.jit(lf.SufficientStats.mse)(stats, fit))
    else:
        assert_allclose(
            stats.mse(fit), compute_objective(X, y, fit.coef, fit.intercept) / 2, rtol=1e-4
        )


@pytest.mark.parametrize("name", ["closed_form", "stats"])
@pytest.mark.parametrize("number", [1, 2])
def test_a_damaged_dict_is_refused(name, number):
    result = stored_results()[name]
    first = serialization.msgpack_restore((STORED / "format_1.msgpack").read_bytes())
    whole = first[name] if number == 1 else result.to_dict()
    for key in whole.keys() - {"header", "rank"}:
        cut_short = jax.tree.map(lambda leaf: np.atleast_1d(leaf)[:-1], whole[key])
        for damaged in ({k: v for k, v in whole.items() if k != key}, whole | {key: cut_short}):
            with pytest.raises(ValueError, match="damaged"):
                type(result).from_dict(damaged)
    with pytest.raises(ValueError, match="header cannot be read"):
        type(result).from_dict(whole | {"header": whole["header"][:-3]})


def test_a_float64_pickle_predicts_exactly_with_x64_off():
    X = 1.7e9 + np.float64(X4)
    y = 1e9 + np.float64(Y4)
    with jax.enable_x64(True):
        data = pickle.dumps(lf.fit_closed_form(X, y))
    assert_allclose(pickle.loads(data).predict(X) - 1e9, [0.7, 2.9, 5.1, 7.3], atol=1e-6)
