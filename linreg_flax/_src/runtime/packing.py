"""Float64 arrays as pairs of 32-bit words, which JAX passes around with x64 off.

The words mean the same in both compute dtypes. Float32 reads and writes them by integer arithmetic,
so that a program needs no 64-bit type. Beside a sign bit, float64 has 11 bits of exponent and 52 of
fraction, and float32 has 8 and 23.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jaxtyping import Array, UInt32

from linreg_flax._src.inputs.arrays import split_integers
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import FLOAT32, FLOAT64, has_spare_digits

EXPONENT_BIAS_GAP = 1023 - 127


class Packed(struct.PyTreeNode):
    """A float64 array, with the less significant word first. It has no derivatives."""

    words: UInt32[Array | np.ndarray, "*shape 2"]

    @classmethod
    def from_value(cls, values: Array | np.ndarray) -> Packed:
        """Pack an array of the compute dtype, or make a view of NumPy float64."""
        if isinstance(values, np.ndarray):
            return cls(np.ascontiguousarray(values)[..., None].view(np.uint32))
        bits = lax.bitcast_convert_type(lax.stop_gradient(values), jnp.uint32)
        if values.dtype == FLOAT64:
            return cls(bits)
        exponent = bits >> 23 & 255
        exponent = jnp.where(exponent == 255, 2047, exponent + EXPONENT_BIAS_GAP) * (exponent > 0)
        return cls(jnp.stack([bits << 29, bits >> 31 << 31 | exponent << 20 | bits << 9 >> 12], -1))

    def split_digits(self) -> tuple[Array, Array | None]:
        """Return the value in the compute dtype, and for float32 its next 24 bits."""
        if has_spare_digits():
            return lax.bitcast_convert_type(self.words, FLOAT64), None
        low, high = jnp.unstack(self.words, axis=-1)
        exponent = jnp.clip(high >> 20 & 2047, EXPONENT_BIAS_GAP, EXPONENT_BIAS_GAP + 255)
        leading = high >> 31 << 31 | exponent - EXPONENT_BIAS_GAP << 23
        fraction = (high << 12 >> 9 | low >> 29) * (exponent > EXPONENT_BIAS_GAP)
        power, value = (lax.bitcast_convert_type(x, FLOAT32) for x in (leading, leading | fraction))
        rest = jnp.where(jnp.isfinite(power), (low << 3).astype(float) * 2.0**-55 * power, 0)
        nearest = DoubleFloat(value, 0.0).add_offset(rest)
        return nearest.high, nearest.low


def pack_host_float64[T](tree: T) -> T:
    """View float64 NumPy arrays as `Packed`, if x64 is off and `jit` would round them."""

    def pack_leaf(leaf: Any) -> Any:
        if leaf.dtype != FLOAT64 or jax.config.jax_enable_x64:
            return leaf
        return Packed.from_value(np.asarray(leaf))

    return jax.tree.map(pack_leaf, tree)


def pack_floats[T](tree: T) -> T:
    """Pack all floating arrays, so that the structure is the same in both compute dtypes."""
    return jax.tree.map(
        lambda leaf: Packed.from_value(leaf.astype(float)) if leaf.dtype.kind == "f" else leaf, tree
    )


def unpack_floats(tree: Any) -> Any:
    """Replace `Packed` arrays by those of the compute dtype."""
    return jax.tree.map(
        lambda node: node.split_digits()[0] if isinstance(node, Packed) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Packed),
    )


def unpack_table(values: Any, low: Any) -> tuple[Any, Any]:
    """Return a table's values, and the digits that the compute dtype lacks if there are any."""
    if not isinstance(values, Packed):
        return split_integers(values, low)
    values, rest = values.split_digits()
    return values, low if rest is None else rest + (0 if low is None else low)
