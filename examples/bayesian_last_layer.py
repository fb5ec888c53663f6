"""A Bayesian last layer: tune a network, a prior and the noise by maximizing the log evidence.

The data has a gap, where the posterior's uncertainty grows.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import optax
from saving import save_figure

import linreg_flax as lf

FEATURES = 32
ROW_COUNT = 120
TRUE_NOISE = 0.1
STEPS = 150
network = nn.Sequential([nn.Dense(FEATURES, bias_init=nn.initializers.normal(2.0)), jnp.sin])
x_key, noise_key, init_key = jax.random.split(jax.random.key(0), 3)
x = jax.random.uniform(x_key, (ROW_COUNT, 1), minval=-2, maxval=2)
x += 1.5 * jnp.sign(x)
y = jnp.sin(2 * x[:, 0]) + 0.3 * x[:, 0] + TRUE_NOISE * jax.random.normal(noise_key, (ROW_COUNT,))


def build_prior(params):
    return lf.Posterior.prior(FEATURES, alpha=jnp.exp(params["log_alpha"]))


def compute_loss(params):
    features = network.apply(params["network"], x)
    noise = jnp.exp(params["log_noise"])
    return -build_prior(params).compute_log_evidence(features, y, noise=noise)


def take_step(carry, _):
    params, opt_state = carry
    loss, grads = jax.value_and_grad(compute_loss)(params)
    updates, opt_state = tx.update(grads, opt_state)
    return (optax.apply_updates(params, updates), opt_state), loss


params = {"network": network.init(init_key, x), "log_alpha": 0.0, "log_noise": -1.0}
tx = optax.partition(
    {"network": optax.adam(1e-3), "prior": optax.adam(0.1)},
    {"network": "network", "log_alpha": "prior", "log_noise": "prior"},
)
(params, _), losses = jax.lax.scan(take_step, (params, tx.init(params)), length=STEPS)
noise = jnp.exp(params["log_noise"])
print(f"log evidence from {-losses[0]:.1f} to {-losses[-1]:.1f}")
print(f"noise {noise:.3f}, true noise {TRUE_NOISE:.3f}")

posterior = build_prior(params).update(network.apply(params["network"], x), y)
grid = jnp.linspace(-5, 5, 201)
features = network.apply(params["network"], grid[:, None])
mean = posterior.predict(features)
deviation = posterior.variance(features, noise=noise) ** 0.5
print(f"standard deviation among the data {deviation[150]:.3f}, in the gap {deviation[100]:.3f}")

figure, ax = plt.subplots(layout="constrained")
ax.fill_between(
    grid, mean - 2 * deviation, mean + 2 * deviation, alpha=0.3, label="± 2 standard deviations"
)
ax.plot(grid, mean, label="posterior mean")
ax.plot(x, y, "k.", markersize=3, label="data")
ax.set(xlabel="x", ylabel="y")
ax.legend()
save_figure(figure, "bayesian_last_layer")
