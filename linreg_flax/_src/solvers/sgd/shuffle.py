"""A keyed permutation that is computed one position at a time.

`jax.random.permutation` sorts, which on a CPU costs many times an epoch's arithmetic.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Int, UInt32

# Every round scrambles every position. After five, neither pairs nor batches of sorted rows can be
# told from those of a true shuffle.
ROUNDS = 5
# Odd, so that multiplying by either is invertible: the leading bits of the golden ratio and of √2.
_MULTIPLIERS = np.uint32(0x9E3779B9), np.uint32(0x6A09E667)


def hash_bits(value: ArrayLike) -> UInt32[Array, "..."]:
    """Mix the bits of each integer."""
    bits = jnp.asarray(value).astype(jnp.uint32)
    for multiplier in _MULTIPLIERS:
        bits = (bits ^ (bits >> 16)) * multiplier
    return bits ^ (bits >> 15)


def fold_in(seed: UInt32[Array, ""], value: ArrayLike) -> UInt32[Array, "..."]:
    """A new seed for each value."""
    return hash_bits(seed + hash_bits(value) + _MULTIPLIERS[1])


def convert_key_to_seed(key_data: UInt32[Array, "words"]) -> UInt32[Array, ""]:
    seed = jnp.uint32(0)
    for word in key_data:
        seed = fold_in(seed, word)
    return seed


def permute_indices(positions: Int[Array, "m"], n: int, seed: UInt32[Array, ""]) -> Int[Array, "m"]:
    """Where the permutation of `range(n)` that `seed` picks sends each position.

    Each of a round's moves is a bijection of `range(n)`, and so the whole is one.
    """
    bits = n.bit_length() - 1
    size = np.uint32(n)
    window = np.uint32(2**bits)
    half = np.uint32((n + 1) // 2)
    keys = fold_in(seed, jnp.arange(3 * ROUNDS)).reshape(ROUNDS, 3)
    rotations, offsets = lax.optimization_barrier((keys[:, 0] % size, keys[:, 1:]))

    def scramble_first_window(x: Array, offset: Array) -> Array:
        mixed = (x * _MULTIPLIERS[0] + offset) & (window - 1)
        return jnp.where(x < window, mixed ^ (mixed >> (bits // 2 + 1)), x)

    x = positions.astype(jnp.uint32)
    for rotation, (front, back) in zip(rotations, offsets, strict=True):
        x = jnp.minimum(
            x + rotation, x + rotation - size
        )  # Rotate. The wrong choice wraps to a huge one.
        x = jnp.where(x < half, 2 * x, 2 * (x - half) + 1)  # Riffle the two halves.
        x = scramble_first_window(size - 1 - scramble_first_window(x, front), back)
    return x.astype(jnp.int32)
