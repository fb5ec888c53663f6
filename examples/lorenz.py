"""Recover the Lorenz equations from a trajectory and its noisy velocities.

The lasso picks terms from all products of up to two variables. Least squares on those terms then
removes its shrinkage.
"""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from saving import save_figure
from scipy.integrate import solve_ivp

import linreg_flax as lf
from linreg_flax import plot


def compute_lorenz_derivative(_, state):
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


times = np.linspace(0, 20, 4000)
states = solve_ivp(compute_lorenz_derivative, (0, 20), [-8, 8, 27], t_eval=times, rtol=1e-8).y.T
velocities = compute_lorenz_derivative(None, states.T).T + np.random.default_rng(0).normal(
    size=states.shape
)
terms = lf.polynomial_features(states, 2)
names = np.array(lf.polynomial_names(["x", "y", "z"], 2))

figure, axes = plt.subplots(3, 2, figsize=(10, 9), layout="constrained")
for variable, velocity, row in zip("xyz", velocities.T, axes, strict=True):
    # The adaptive lasso: a term pays less for its size if plain least squares finds it large.
    plain = lf.fit_closed_form(terms, velocity).coef
    scaled = dict(zip(names, (terms * np.abs(plain)).T, strict=True))
    cv = lf.fit_lasso_cv(pd.DataFrame(scaled), velocity, np.geomspace(1e-3, 1e4, 50))
    # Take the largest penalty whose held-out error is within 5% of the best.
    near_best = np.flatnonzero(cv.errors < 1.05 * cv.errors.min())
    chosen = np.flatnonzero(cv.coef_path[near_best.max()])
    fit = lf.fit_closed_form(terms[:, chosen], velocity, use_bias=False)
    print(f"d{variable}/dt", fit.equation(names=names[chosen].tolist()).removeprefix("y "))
    plot.lasso_path(cv, axes=row)[0].set_title(f"d{variable}/dt, relative to least squares")
    row[1].set_yscale("log")
save_figure(figure, "lorenz")
