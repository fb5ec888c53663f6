"""Draw the paths of batch, mini-batch and stochastic descent on the contours of the loss."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from saving import save_figure

import linreg_flax as lf

EPOCHS = 300
BATCH_SIZES = {"stochastic": 1, "mini-batch": 10, "batch": None}

rng = np.random.default_rng(0)
x = rng.uniform(0, 2, (200, 1))
target = 4 + 3 * x[:, 0] + rng.normal(size=200)
X = x[:100]
y = target[:100]
X_valid = x[100:]
y_valid = target[100:]


@jax.jit
def recorded_epoch(state, batches):
    """`lf.train_epoch`, but it stacks the intercept and the slope after every step."""

    def take_step(state, batch):
        state, _ = lf.train_step(state, batch)
        return state, jnp.append(state.params["bias"], state.params["kernel"])

    return jax.lax.scan(take_step, state, batches)


def run_descent(batch_size):
    """The parameters at every step, and the validation loss after every epoch."""
    key = jax.random.key(0)
    model = lf.LinearRegression(kernel_init=jax.nn.initializers.zeros)
    state = lf.create_train_state(key, model, X, lf.make_optimizer(0.1, decay=0.01))
    path = [np.zeros((1, 2))]
    validation = []
    for epoch in range(EPOCHS):
        batches = lf.make_batches(X, y, batch_size, key=jax.random.fold_in(key, epoch))
        state, points = recorded_epoch(state, batches)
        path.append(points)
        validation.append(lf.mse(y_valid, model.apply({"params": state.params}, X_valid)))
    return np.concatenate(path), validation


figure, (plane, curves) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
intercepts, slopes = np.meshgrid(np.linspace(-0.3, 6, 100), np.linspace(-0.3, 5, 100))
loss = np.mean((intercepts[..., None] + slopes[..., None] * X[:, 0] - y) ** 2, axis=-1)
plane.contour(intercepts, slopes, loss, loss.min() + np.geomspace(0.03, 50, 10), colors="0.8")

exact = lf.fit_closed_form(X, y)
print(f"closed form: intercept {exact.intercept:.3f}, slope {exact.coef[0]:.3f}")
for name, batch_size in BATCH_SIZES.items():
    path, validation = run_descent(batch_size)
    print(f"{name:>11}: intercept {path[-1, 0]:.3f}, slope {path[-1, 1]:.3f}")
    plane.plot(*path.T, ".-", markersize=3, linewidth=0.8, label=name)
    curves.loglog(range(1, EPOCHS + 1), validation, label=name)

plane.plot(exact.intercept, exact.coef[0], "k*", markersize=10, label="closed form")
plane.set(xlabel="intercept", ylabel="slope", title="Every step, on the training loss")
plane.legend(loc="lower right")
curves.axhline(
    lf.mse(y_valid, exact.predict(X_valid)), color="k", linestyle=":", label="closed form"
)
curves.set(xlabel="epoch", ylabel="mean squared error", title="Validation loss")
curves.legend()
save_figure(figure, "descent_path")
