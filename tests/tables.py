"""The public reference data, from the directory that LINREG_FLAX_DATA names."""

import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

TABLES = ("california", "california_test", "housing", "advertising", "wine", "airfoil")
NIST = ("Norris", "Pontius", "NoInt1", "NoInt2", "Filip", "Longley")
NIST += tuple(f"Wampler{i}" for i in range(1, 6))


def get_table_path(name):
    if "LINREG_FLAX_DATA" not in os.environ:
        pytest.skip("set LINREG_FLAX_DATA to the directory of reference data")
    return Path(os.environ["LINREG_FLAX_DATA"]) / name


def read_table(name):
    """X and y as raw float32 columns."""
    if name == "housing":
        frame = pd.get_dummies(pd.read_csv(get_table_path("housing.csv")).dropna())
    elif name == "advertising":
        frame = pd.read_csv(get_table_path("Advertising.csv"), index_col=0)
    elif name == "wine":
        frame = pd.read_csv(get_table_path("winequality-white.csv"), sep=";")
    elif name == "airfoil":
        frame = pd.read_csv(get_table_path("airfoil_self_noise.dat"), sep="\t", header=None)
    else:
        part = "test" if name == "california_test" else "train"
        frame = pd.read_csv(get_table_path(f"california_housing_{part}.csv"))
    y = frame.pop("median_house_value" if "median_house_value" in frame else frame.columns[-1])
    return frame.to_numpy(np.float32), y.to_numpy(np.float32)


class Certified(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    use_bias: bool
    estimates: np.ndarray
    deviations: np.ndarray


def read_nist(name):
    """A NIST StRD set in float64, with polynomial models expanded to raw powers."""
    lines = get_table_path(f"nist/{name}.dat").read_text().splitlines()
    terms = [line.split() for line in lines[30:60] if re.match(r"\s*B\d+\s", line)]
    estimates, deviations = np.array([term[1:] for term in terms], float).T
    data = np.loadtxt(lines[60:])
    X = data[:, 1:]
    use_bias = terms[0][0] == "B0"
    if X.shape[1] == 1:
        X = X ** np.arange(1, len(terms) + 1 - use_bias)
    return Certified(X, data[:, 0], use_bias, estimates, deviations)


def correct_digits(got, certified):
    """Of the worst entry, up to the 15 that NIST certifies."""
    error = np.abs(np.asarray(got, np.float64) - certified) / np.abs(certified)
    return -np.log10(np.max(np.maximum(error, 1e-15)))
