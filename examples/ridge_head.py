"""Meta-learning: train a Flax network through the `RidgeHead` that sits on top of it.

Each task is a sum of two waves, with their own heights and phases. The network learns 32 smooth,
nearly collinear features, and a penalty, with which a ridge fit to 50 noisy points predicts the
rest of the curve.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import linreg_flax as lf

TASKS = 16
SUPPORT_ROWS = 50
ALPHA = 0.25
STEPS = 300


class MetaLearner(nn.Module):
    head: nn.Module

    @nn.compact
    def __call__(self, x, y, x_query):
        body = nn.Sequential([nn.Dense(32), nn.tanh, nn.Dense(32), nn.tanh])
        return self.head(body(x), y, body(x_query))


def sample_tasks(key):
    """Return the model's arguments, and the true values at the query points."""
    x_key, wave_key, noise_key = jax.random.split(key, 3)
    x = jax.random.uniform(x_key, (TASKS, 2 * SUPPORT_ROWS, 1), minval=-4, maxval=4)
    heights, phases = jax.random.uniform(wave_key, (2, TASKS, 1, 2), minval=0.5, maxval=3)
    y = (heights * jnp.sin(jnp.concatenate([x, 2 * x], -1) + phases)).sum(-1)
    x, x_query = jnp.split(x, 2, axis=1)
    y, y_query = jnp.split(y, 2, axis=1)
    return (x, y + 0.1 * jax.random.normal(noise_key, y.shape), x_query), y_query


def train_model(head):
    """Return the loss on the query points at each step."""
    model = MetaLearner(head)
    tx = optax.adam(1e-2)

    def compute_loss(variables, key):
        arguments, y_query = sample_tasks(key)
        return jnp.mean((model.apply(variables, *arguments) - y_query) ** 2)

    def take_step(carry, key):
        variables, opt_state = carry
        loss, grads = jax.value_and_grad(compute_loss)(variables, key)
        updates, opt_state = tx.update(grads, opt_state)
        return (optax.apply_updates(variables, updates), opt_state), loss

    variables = jax.jit(lambda key: model.init(key, *sample_tasks(key)[0]))(jax.random.key(0))
    keys = jax.random.split(jax.random.key(1), STEPS)
    return jax.lax.scan(take_step, (variables, tx.init(variables)), keys)[1]


if __name__ == "__main__":
    losses = train_model(lf.RidgeHead(alpha=ALPHA)).tolist()
    for step in (0, STEPS // 3, 2 * STEPS // 3, STEPS - 1):
        print(f"step {step:>3}: MSE on query points {losses[step]:.4f}")
