"""Errors beside other solvers. LINREG_FLAX_DATA must name the directory of reference data."""

import argparse
import os
import sys
from pathlib import Path

import jax
import numpy as np
import report
from closed_form import lineax_qr, lstsq, pinv
from sklearn.linear_model import LinearRegression

import linreg_flax as lf

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import reference
import tables


def with_ones(solve):
    def fit_peer(X, y, use_bias):
        if not use_bias:
            return np.asarray(solve(X, y))
        return np.asarray(solve(np.c_[np.ones_like(y), X], y))

    return fit_peer


def fit_ours(X, y, use_bias):
    fit = lf.fit_closed_form(X, y, use_bias=use_bias)
    return np.r_[fit.intercept, fit.coef][1 - use_bias :]


def scikit_learn(X, y, use_bias):
    model = LinearRegression(fit_intercept=use_bias).fit(X, y)
    return np.r_[model.intercept_, model.coef_][1 - use_bias :]


# Each returns the intercept, if there is one, and then the coefficients.
PEERS = {
    "`pinv`": with_ones(pinv),
    "`lstsq`": with_ones(lstsq),
    "lineax QR": with_ones(lineax_qr),
    "scikit-learn": scikit_learn,
}


def float32_problems():
    for name in tables.TABLES:
        yield name, tables.read_table(name)
    yield "1M × 20, Gaussian", reference.make_problem(0, 1_000_000, 20)
    yield "10k × 20, condition 1,000", reference.make_problem(0, 10_000, 20, condition=1e3)
    yield "10k × 20, rank 15", reference.make_problem(0, 10_000, 20, rank=15)
    X, y = reference.make_problem(0, 10_000, 5)
    yield "10k × 5, offset by 10,000", (X + 10_000, y)


def float32_table():
    rows = [["Data", "`fit_closed_form`", *PEERS]]
    for name, (X, y) in float32_problems():
        guesses = [lf.fit_closed_form(X, y).predict(X)]
        guesses += [np.c_[np.ones(len(X)), X] @ fit(X, y, True) for fit in PEERS.values()]
        best = reference.compute_predictions(X, y)
        errors = [reference.compute_distance(guess, best, y) for guess in guesses]
        rows.append([name, *(f"{e:.1e}" if e <= 1e-5 else f"**{e:.1e}**" for e in errors)])
    return report.format_markdown(rows)


def nist_table():
    digits = {}
    for name in tables.NIST:
        X, y, use_bias, estimates, _ = tables.read_nist(name)
        with jax.enable_x64(True):
            found = [fit(X, y, use_bias) for fit in (fit_ours, *PEERS.values())]
        digits[name] = [max(0, tables.correct_digits(terms, estimates)) for terms in found]
    digits["Mean"] = np.mean(list(digits.values()), axis=0)
    rows = [[name, *(f"{value:.1f}" for value in row)] for name, row in digits.items()]
    return report.format_markdown([["Set", "`fit_closed_form`", *PEERS], *rows])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", action="store_true", help="rewrite the tables in docs/")
    options = parser.parse_args()
    if "LINREG_FLAX_DATA" not in os.environ:
        parser.error("set LINREG_FLAX_DATA to the directory that docs/accuracy.md describes")
    for section, table in (("float32", float32_table()), ("nist", nist_table())):
        print(table, end="\n\n")
        if options.save:
            report.replace_section("accuracy.md", section, table)
