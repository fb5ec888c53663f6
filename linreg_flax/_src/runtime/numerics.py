"""Floating-point building blocks."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


def resolve_dtype(dtype: DTypeLike) -> np.dtype:
    """Return `dtype`. Under `with_compute_dtype`, `float` stands for the compute dtype."""
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype) if dtype is float else dtype)


def is_narrow(dtype: DTypeLike) -> bool:
    """Return whether the compute dtype has twice the bits of `dtype`, and so holds its products."""
    return resolve_dtype(dtype).itemsize < resolve_dtype(float).itemsize


def has_spare_digits() -> bool:
    """Return whether the compute dtype is float64, which resolves more than the contract covers."""
    return is_narrow(FLOAT32)


def adapt_tolerance(value: float) -> float:
    """Convert a ratio that suits float64 to the same fraction of the compute dtype's digits."""
    return value ** (math.log(get_eps(float)) / math.log(get_eps(FLOAT64)))


def adapt_range(value: float) -> float:
    """Convert a magnitude that suits float64 to the same fraction of the compute dtype's range."""
    return value ** (math.log(get_max(float)) / math.log(get_max(FLOAT64)))


def get_eps(dtype: DTypeLike) -> float:
    return float(jnp.finfo(resolve_dtype(dtype)).eps)


def get_max(dtype: DTypeLike) -> float:
    return float(jnp.finfo(resolve_dtype(dtype)).max)


def get_tiny(dtype: DTypeLike) -> float:
    return float(jnp.finfo(resolve_dtype(dtype)).tiny)


def exceeds_float32(values: Any) -> bool:
    """Return whether the dtype of `values` has more digits than float32."""
    return values.dtype.itemsize + (values.dtype.kind in "iu") > 4


def get_data_eps(values: Any) -> float:
    """Return the relative rounding error of input data. Integers have only that of float64."""
    return get_eps(FLOAT64 if values.dtype.kind in "biu" or exceeds_float32(values) else FLOAT32)


def round_to_dtype(values: Array, dtype: DTypeLike) -> Array:
    """Round to the digits of `dtype`. XLA may remove a cast there and back, but not this."""
    info = jnp.finfo(resolve_dtype(dtype))
    return lax.reduce_precision(values, int(info.nexp), int(info.nmant))


def round_to_power_of_two(size: Array) -> Array:
    """Return a constant near `size` that scales without rounding, or 1 unless `size` is
    positive."""
    size = jnp.minimum(lax.stop_gradient(size), 1 / get_tiny(size.dtype))
    return lax.reduce_precision(jnp.where(size > 0, size, 1), int(jnp.finfo(size.dtype).nexp), 0)


def get_diagonal(matrix: Float[Array, "m p"]) -> Float[Array, "m"]:
    """Return the diagonal for `p >= m`. A slice fuses, whereas `jnp.diagonal` adds two fusions."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (matrix.shape[1] + 1,))


def divide_or_zero(dividend: Array | float, divisor: Array) -> Array:
    """Divide, with value and derivative 0 where `divisor` is 0."""
    return jnp.where(divisor == 0, 0, dividend / jnp.where(divisor == 0, 1, divisor))


def sqrt_or_zero(values: Array) -> Array:
    """Take the square root, with value and derivative 0 where `values` is not positive."""
    return jnp.where(values <= 0, 0, jnp.sqrt(jnp.where(values <= 0, 1, values)))


def replace_zeros(values: Array) -> Array:
    """Return 1 where `values` is not positive, to make a safe divisor."""
    return jnp.where(values > 0, values, 1)


def keep_derivative(values: Array) -> Array:
    """Return zeros that have the derivatives of `values`."""
    return values - lax.stop_gradient(values)


def invert_upper(triangle: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """Invert a triangular matrix. Entries below the diagonal are not read."""
    return lax.linalg.triangular_solve(triangle, jnp.eye(len(triangle)), left_side=True)


def compute_cholesky(matrix: Float[Array, "d d"]) -> Float[Array, "d d"]:
    """Return the upper factor, with 1 in place of any diagonal entry of `matrix` that is 0."""
    is_filled = jnp.eye(len(matrix), dtype=bool) & (matrix == 0)
    return lax.linalg.cholesky(jnp.where(is_filled, 1, matrix).T, symmetrize_input=False).T
