"""A linear bandit that learns by Thompson sampling, in one `scan`."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
from saving import save_figure

import linreg_flax as lf

ROUNDS = 2000
ARMS = 10
FEATURES = 8
NOISE = 1.0

truth = jax.random.normal(jax.random.key(0), (FEATURES,))


def play_round(post, key):
    """Act as if one draw from the posterior were true, then learn from the reward."""
    for_arms, for_draw, for_reward = jax.random.split(key, 3)
    arms = jax.random.normal(for_arms, (ARMS, FEATURES))
    choice = post.sample(for_draw, noise=NOISE).predict(arms).argmax()
    means = arms @ truth
    reward = means[choice] + NOISE * jax.random.normal(for_reward)
    regrets = means.max() - jnp.stack([means[choice], means.mean()])
    return post.update(arms[choice], reward), regrets


keys = jax.random.split(jax.random.key(1), ROUNDS)
post, regrets = jax.lax.scan(play_round, lf.Posterior.prior(FEATURES), keys)

figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
for name, regret in zip(("Thompson sampling", "a random arm"), regrets.T, strict=True):
    early = regret[:100].mean()
    late = regret[-1000:].mean()
    print(f"{name}: regret {early:.3f} a round at first, {late:.3f} at last")
    ax.loglog(range(1, ROUNDS + 1), regret.cumsum(), label=name)
print(f"largest error of a coefficient: {jnp.abs(post.fit.coef - truth).max():.3f}")
ax.set(xlabel="round", ylabel="total regret")
ax.legend()
save_figure(figure, "bandit")
