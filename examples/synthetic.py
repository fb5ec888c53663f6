"""Recover known coefficients from 100,000 × 5 synthetic rows, with both solvers."""

import jax
import matplotlib.pyplot as plt
from saving import save_figure

import linreg_flax as lf
from linreg_flax import plot

data_key, shuffle_key = jax.random.split(jax.random.key(0))
X, y, true = lf.make_regression(data_key, 100_000, 5)
print("true values:", *(f"{value:.2f}" for value in [*true["bias"], *true["kernel"][:, 0]]))

exact = lf.fit_closed_form(X, y)
descent = lf.fit_sgd(X, y, key=shuffle_key, epochs=10)
for name, fit in (("closed form", exact), ("SGD", descent)):
    print(f"{name:>11}: {fit.equation()}   RMSE {lf.rmse(y, fit.predict(X)):.4f}")

figure, axes = plt.subplots(1, 3, figsize=(13, 3.8), layout="constrained")
plot.loss_history(descent, ax=axes[0])
plot.learning_rate_history(descent, ax=axes[1])
plot.predicted_vs_actual(descent, X, y, ax=axes[2])
save_figure(figure, "synthetic")
