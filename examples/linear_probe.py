"""Probe every layer of a network during ordinary forward passes, without storing activations.

The target is the product of two inputs, which no linear function of the inputs can predict. Each
layer's probe shows how much of it is linearly readable there. Sequences are padded, and masked.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from saving import save_figure

import linreg_flax as lf

LAYERS = 4
WIDTH = 64
INPUTS = 4
BATCH_SIZE = 16
LENGTH = 32
ALPHAS = np.logspace(-4, 3, 15)


class Network(nn.Module):
    @nn.compact
    def __call__(self, X, y, mask):
        X = nn.Dense(WIDTH)(X)
        for layer in range(LAYERS):
            X = lf.LinearProbe(name=f"layer {layer}")(X, y, weights=mask)
            X += nn.Dense(WIDTH)(nn.gelu(X))
        return X


def sample_batch(key):
    input_key, length_key = jax.random.split(key)
    X = jax.random.normal(input_key, (BATCH_SIZE, LENGTH, INPUTS))
    mask = jnp.arange(LENGTH)[None] < jax.random.randint(length_key, (BATCH_SIZE, 1), 8, LENGTH)
    return X, X[..., 0] * X[..., 1], mask


variables = Network().init(jax.random.key(0), *sample_batch(jax.random.key(0)))


@jax.jit
def collect_stats(key):
    def add_batch(stats, key):
        return Network().apply(variables | stats, *sample_batch(key), mutable=["probe_stats"])[
            1
        ], None

    empty = {"probe_stats": variables["probe_stats"]}
    return jax.lax.scan(add_batch, empty, jax.random.split(key, 20))[0]["probe_stats"]


training = collect_stats(jax.random.key(1))
held_out = collect_stats(jax.random.key(2))
figure, ax = plt.subplots(layout="constrained")
for name in training:
    fits = jax.vmap(lambda alpha, name=name: training[name]["stats"].solve(alpha=alpha))(ALPHAS)
    errors = held_out[name]["stats"].mse(fits)
    print(f"{name}: held-out MSE {errors.min():.3f}")
    ax.loglog(ALPHAS, errors, label=name)
ax.set(xlabel="alpha", ylabel="held-out MSE")
ax.legend()
save_figure(figure, "linear_probe")
