"""Compare ridge 0, 1 and 10 on 100 noisy points, and let leave-one-out choose."""

import matplotlib.pyplot as plt
import numpy as np
from saving import save_figure

import linreg_flax as lf
from linreg_flax import plot

rng = np.random.default_rng(0)
x = rng.uniform(0, 3, (100, 1))
y = 1 + 2 * x[:, 0] + rng.normal(scale=1.5, size=100)

figure, axes = plt.subplots(1, 3, figsize=(12, 3.6), sharey=True, layout="constrained")
for ridge, ax in zip((0, 1, 10), axes, strict=True):
    fit = lf.fit_closed_form(x, y, ridge=ridge)
    print(f"ridge {ridge:>2}: {fit.equation()}   MSE {lf.mse(y, fit.predict(x)):.2f}")
    plot.fitted_curve(fit, x, y, ax=ax).set_title(f"ridge {ridge}")
save_figure(figure, "ridge")

# Eight powers of x are seven too many, so here a penalty pays.
powers = lf.polynomial_features(x, 8)
powers = lf.Standardizer.fit(powers).transform(powers)
cv = lf.fit_ridge_cv(powers, y, np.geomspace(1e-3, 100, 31))
print(f"on 8 powers of x, leave-one-out picks ridge {cv.ridge:.3g}")
save_figure(plot.ridge_path(cv)[0].figure, "ridge_path")
