"""Write this directory's files for the installed format: `python write.py format_N`."""

import pickle
import sys
from pathlib import Path

import jax
import numpy as np
from flax import serialization

import linreg_flax as lf


def make_rows(kind):
    """Full dummies, two nearly equal columns and an offset. y2 is fitted almost exactly."""
    i = np.arange(90)
    near = np.sin(i) + (1e-3 if kind == np.float32 else 1e-9) * np.cos(3 * i)
    X = np.c_[np.eye(3)[i % 3], np.sin(i), near, 1000 + i % 7].astype(kind)
    return X, (X @ np.arange(6.0)[:, None] - 5000 + np.outer(np.sin(i * i), [30, 1e-3])).astype(
        kind
    )


def build_results(kind):
    X, y = make_rows(kind)
    stats = lf.sufficient_stats(X[:40], y[:40]).merge(lf.sufficient_stats(X[40:], y[40:]))
    return {
        "fit": lf.fit_closed_form(X, y),
        "stats": stats,
        "noisy": lf.sufficient_stats(X, y[:, 0]),
    }


if __name__ == "__main__":
    stored = {}
    for kind in (np.float32, np.float64):
        with jax.enable_x64(kind == np.float64):
            for name, result in build_results(kind).items():
                stored[f"{name} {kind.__name__}"] = {
                    "dict": result.to_dict(),
                    "bytes": serialization.to_bytes(result),
                    "pickle": pickle.dumps(jax.device_get(result)),
                }
    path = Path(__file__).with_name(f"{sys.argv[1]}_every_way.msgpack")
    path.write_bytes(serialization.msgpack_serialize(stored))
