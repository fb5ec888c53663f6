"""Fit 100 million generated rows × 20, which would take 8 GB, in under 1 GB of memory."""

import resource
import sys

import jax
import jax.numpy as jnp

import linreg_flax as lf

CHUNKS = 1000
ROWS = 100_000
FEATURES = 20
coef = jnp.arange(1.0, FEATURES + 1)


def add_chunk(stats, key):
    values = jax.random.uniform(key, (ROWS, FEATURES + 1), minval=-1)
    X = values[:, 1:]
    noise = values[:, 0]
    return stats.merge(lf.sufficient_stats(X, (X * coef[None]).sum(1) + 7 + noise)), None


keys = jax.random.split(jax.random.key(0), CHUNKS)
stats, _ = jax.lax.scan(add_chunk, lf.SufficientStats.empty(FEATURES), keys)
fit = stats.solve()
print(f"{stats.count:,} rows")
print(fit)
print(f"largest error in a coefficient: {jnp.abs(fit.coef - coef).max():.5f}")

peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # Bytes on macOS, and KiB elsewhere.
print(f"peak memory: {peak / (1e6 if sys.platform == 'darwin' else 1e6 / 1024):.0f} MB")
