"""Store one result of each type with the installed release: `python write_all_types.py format_N`.

The results are named, weighted and pickled with their device arrays, as users hold them.
"""

import pickle
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
from flax import serialization

import linreg_flax as lf
from linreg_flax.sklearn import LinearRegressor

RIDGES = [0.0, 0.1, 10.0]
LASSOS = [1.0, 0.01]
GROUPS = np.arange(60) % 6


def make_data(dtype):
    """A frame with an offset column, a named target, and weights."""
    index = np.arange(60)
    X = pd.DataFrame({"a": np.sin(index), "b": 1000 + index % 7, "c": np.cos(index / 3)})
    y = (X @ [3, -1, 0.5] + 1002 + 0.3 * np.sin(index**2)).rename("price")
    return X.astype(dtype), y.astype(dtype), (1 + index % 3).astype(dtype)


def make_serializable_results(dtype):
    """The results that have `to_dict`. Those that can take more rows have the first 40."""
    X, y, weights = make_data(dtype)
    X_head = X[:40]
    y_head = y[:40]
    head = {"weights": weights[:40]}
    grouped = lf.sufficient_stats(X_head, y_head, groups=GROUPS[:40] % 2, **head)
    return {
        "fit": lf.fit_closed_form(X, y, weights=weights),
        "fit without bias": lf.fit_closed_form(X, y, weights=weights, use_bias=False),
        "sgd fit": lf.fit_sgd(X, y, weights=weights),
        "stacked fits": grouped.solve(),
        "stats": lf.sufficient_stats(X_head, y_head, **head),
        "stacked stats": grouped,
        "posterior": lf.Posterior.prior(3, alpha=2.0).update(X_head, y_head, **head),
        "posterior without bias": lf.Posterior.prior(3, alpha=2.0, use_bias=False).update(
            X_head, y_head, **head
        ),
    }


def make_pickled_results(dtype):
    """The results that have no `to_dict`."""
    X, y, weights = make_data(dtype)
    # A very large path is stored as its factorization. The limit selects that form here.
    module = sys.modules[lf.fit_ridge_cv.__module__]
    limit_name = next(name for name in vars(module) if name.endswith("_PATH_ENTRIES"))
    with mock.patch.object(module, limit_name, 0):
        factored = lf.fit_ridge_cv(X, y, [*RIDGES, 20.0], weights=weights)
        factored_wide = lf.fit_ridge_cv(X[:2], y[:2], RIDGES[1:])
    return {
        "ridge cv": lf.fit_ridge_cv(X, y, RIDGES, weights=weights),
        "factored ridge cv": factored,
        "factored wide ridge cv": factored_wide,
        "lasso cv": lf.fit_lasso_cv(X, y, LASSOS, weights=weights),
        "summary": lf.summarize(X, y, weights=weights),
        "cluster summary": lf.summarize(X, y, weights=weights, cov="cluster", groups=GROUPS),
        "standardizer": lf.Standardizer.fit(X, weights=weights),
        "estimator": LinearRegressor(2.0).fit(X[:40], y[:40], weights[:40]),
    }


if __name__ == "__main__":
    stored = {}
    for dtype in (np.float32, np.float64):
        with jax.enable_x64(dtype == np.float64):
            for name, result in make_serializable_results(dtype).items():
                stored[f"{name} {dtype.__name__}"] = {
                    "dict": result.to_dict(),
                    "bytes": serialization.to_bytes(result),
                    "pickle": pickle.dumps(result),
                }
            for name, result in make_pickled_results(dtype).items():
                entry = stored[f"{name} {dtype.__name__}"] = {"pickle": pickle.dumps(result)}
                if name != "estimator":
                    entry["bytes"] = serialization.to_bytes(result)
    path = Path(__file__).with_name(f"{sys.argv[1]}_all_types.msgpack")
    path.write_bytes(serialization.msgpack_serialize(stored))
