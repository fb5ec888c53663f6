"""Numbers held as the unevaluated sum of two floats, which doubles their precision.

Results hold float64 values as two float32 arrays, which JAX can pass around and differentiate with
x64 off. Origins are two arrays of the compute dtype, which in float64 keep every digit of a
nanosecond timestamp.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from linreg_flax._src.runtime.numerics import FLOAT32, FLOAT64, is_narrow, round_to_dtype


class DoubleFloat(struct.PyTreeNode):
    """The number `high + low`, where `low` is near or below the rounding error of `high`."""

    high: Any  # JAX or NumPy arrays, or scalars that broadcast.
    low: Any

    @classmethod
    def from_value(cls, value: Array, dtype: np.dtype) -> DoubleFloat:
        """Split `value` into two arrays of `dtype`. Derivatives keep twice the precision too."""
        if dtype == value.dtype:
            return cls(value, jnp.zeros_like(value))
        return cls(round_to_dtype(value, dtype).astype(dtype), _low_part.bind(value))

    def to_value(self) -> Array:
        """Undo `from_value`, in NumPy or under `with_compute_dtype`."""
        is_split = isinstance(self.low, jax.Array) and is_narrow(self.low.dtype)
        return self.high.astype(float) + (_low_part.bind(self.low) if is_split else self.low)

    def promote_parts(self) -> DoubleFloat:
        """Return the same number in the compute dtype, with as much as possible in `high`."""
        return DoubleFloat(self.high.astype(float), 0.0).add_offset(self.low.astype(float))

    def round_parts(self, dtype: np.dtype) -> tuple[DoubleFloat, Array]:
        """Return the nearest two arrays of `dtype`, and the remainder."""
        high = round_to_dtype(self.high, dtype)
        remainder = (self.high - high) + self.low
        low = round_to_dtype(remainder, dtype)
        return DoubleFloat(high.astype(dtype), low.astype(dtype)), remainder - low

    def add_offset(self, offset: Array) -> DoubleFloat:
        """Add `offset`, with an error of eps times `offset` however large `high` is."""
        low = self.low + offset
        high = self.high + low
        return DoubleFloat(high, (self.high - high) + low)

    def __sub__(self, other: DoubleFloat) -> Array:
        return (self.high - other.high) + (self.low - other.low)

    def __getitem__(self, index: Any) -> DoubleFloat:
        return DoubleFloat(self.high[index], self.low[index])


def _convert_low_part(values: Array) -> Array:
    """From float64, return what float32 rounds off. From float32, return the same in float64."""
    if values.dtype == FLOAT32:
        return values.astype(FLOAT64)
    return (values - round_to_dtype(values, FLOAT32)).astype(FLOAT32)


# Each direction is the other's transpose. So a cotangent is split where the value was joined, and
# joined where it was split. JAX's own rules would round it to float32 in between.
_low_part = core.Primitive("low_part")
_low_part.def_impl(_convert_low_part)
_low_part.def_abstract_eval(lambda x: x.update(dtype=FLOAT64 if x.dtype == FLOAT32 else FLOAT32))
mlir.register_lowering(_low_part, mlir.lower_fun(_convert_low_part, multiple_results=False))
batching.defvectorized(_low_part)
ad.deflinear2(_low_part, lambda cotangent, _: [_low_part.bind(cotangent)])
