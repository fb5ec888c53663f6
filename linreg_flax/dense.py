"""What the Flax reference tunes to a device: the layer's product, and the scan's sharding.

Neither changes a result by more than rounding. This file imports nothing else from the package.
"""

import math
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float

# XLA's CPU backend turns a loop of small steps into one kernel. Inside it, a `dot` costs 0.7 µs
# however small it is, which multiply-and-sum takes only past about this many entries.
SUMMED_ENTRIES = 1280
# In such a kernel, `HIGHEST` also forbids vectorised sums, and the float32 preset does not.
SMALL_BATCH_ROWS = 64


def dense_product(
    X: Float[Array, "*rows d"], kernel: Float[Array, "d k"], dimensions: Any, precision: Any = None
) -> Float[Array, "*rows k"]:
    """A `dot_general` for `nn.Dense`, tuned for small batches in a program lowered for the CPU."""
    mesh = jax.typeof(X).sharding.mesh
    spec = jax.typeof(X).sharding.spec
    if any(spec) and jax.typeof(kernel).sharding.mesh.empty:
        # The kernel's gradient sums over sharded rows, and JAX must be told where that sum lives.
        kernel = jax.sharding.reshard(kernel, NamedSharding(mesh, PartitionSpec()))
    dot = partial(lax.dot_general, dimension_numbers=dimensions, precision=precision)
    if kernel.shape[1] != 1 or jax.export.is_symbolic_dim(X.size):
        return dot(X, kernel)
    if X.size <= SUMMED_ENTRIES:
        return lax.platform_dependent(X, kernel, cpu=multiply_and_sum, default=dot)
    if math.prod(X.shape[:-1]) <= SMALL_BATCH_ROWS and X.dtype == "float32":
        vectorised = partial(dot, precision=lax.DotAlgorithmPreset.F32_F32_F32)
        return lax.platform_dependent(X, kernel, cpu=vectorised, default=dot)
    return dot(X, kernel)


def multiply_and_sum(X: Float[Array, "*rows d"], kernel: Float[Array, "d 1"]) -> Array:
    return (X * lax.broadcast_to_rank(kernel[:, 0], X.ndim)).sum(-1)[..., None]


def shard_by_row(batches: Any) -> Any:
    """Move an explicit sharding from the steps, where `scan` refuses one, to the rows.

    Batches whose rows do not divide among the devices are replicated.
    """
    X = jax.typeof(batches.X)
    step_axes = X.sharding.spec[0]
    if step_axes is None:
        return batches
    devices = X.shape[0] // X.sharding.shard_shape(X.shape)[0]
    spec = PartitionSpec(None, step_axes if X.shape[1] % devices == 0 else None)
    return jax.sharding.reshard(batches, NamedSharding(X.sharding.mesh, spec))
