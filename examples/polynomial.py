"""Fit y = 0.5x² + x + 2 with polynomial features, and see what a straight line misses."""

import numpy as np
from saving import save_figure

import linreg_flax as lf
from linreg_flax import plot

rng = np.random.default_rng(0)
x = rng.uniform(-3, 3, (400, 1))
y = 0.5 * x[:, 0] ** 2 + x[:, 0] + 2 + rng.normal(scale=0.3, size=400)

fit = lf.fit_closed_form(lf.polynomial_features(x, 2), y)
print(fit.equation(names=lf.polynomial_names(["x"], 2), digits=2))
save_figure(plot.fitted_curve(fit, x, y).figure, "polynomial")

line = lf.fit_closed_form(x, y)
save_figure(plot.residual_diagnostics(line, x, y)[0].figure, "polynomial_line_residuals")
