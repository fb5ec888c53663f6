"""`map_table`: apply a fitted model to rows, in NumPy or in JAX.

NumPy keeps the digits of host float64 with x64 off, and compiles nothing for a small eager call.
NumPy computes in float64 and JAX in the compute dtype, both in chunks that stay in cache.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from linreg_flax._src.inputs.arrays import HostOrDevice, Table, is_traced
from linreg_flax._src.inputs.transfers import (
    cast_losslessly,
    is_on_one_device,
    release_host_inputs,
    to_device,
    to_host,
)
from linreg_flax._src.runtime.compute_dtype import is_tracing, with_compute_dtype
from linreg_flax._src.runtime.control import build_zeros, index_tree, with_derivative_of
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import FLOAT64
from linreg_flax._src.runtime.packing import pack_host_float64, unpack_table
from linreg_flax._src.runtime.sharding import is_plain_array
from linreg_flax._src.runtime.tuning import (
    CACHE_ENTRIES,
    RUN_LENGTH,
    ceil_divide,
    is_tuned_for_cpu,
)

# NumPy multiplies and adds this many entries in about a millisecond, and compiling takes fifty.
MAX_NUMPY_OPERATIONS = 2**19
CHUNK_ENTRIES = 2**16


def map_table(
    function: Callable[..., Any],
    model: Any,
    table: Table,
    dtype: np.dtype,
    *by_row: HostOrDevice,
    width: int = 1,
    backend: str = "auto",
) -> HostOrDevice:
    """Return `function(model, rows, *by_row)` in `dtype`, where `rows` is a `DoubleFloat` of shape
    (..., d).

    Args:
        function: It treats rows independently, and returns an array with their leading axes.
        model: A pytree of arrays, without column names.
        table: The rows.
        dtype: The dtype of a JAX result.
        *by_row: Arrays with one entry for each row.
        width: The operations that `function` spends on each entry.
        backend: "host" gives NumPy float64 unless an argument is traced. "auto" uses NumPy for
            small eager calls, and "jax" never does.
    """
    X = table.values
    inputs = *jax.tree.leaves(model), X, *by_row
    if backend == "host" and not is_traced(inputs):
        return _map_in_numpy(function, model, (X, table.low, *by_row), width)[()]
    if (
        backend != "jax"
        and not is_tracing()
        and X.size * width <= MAX_NUMPY_OPERATIONS
        and is_on_one_device(*inputs)
    ):
        return to_device(
            _map_in_numpy(function, model, (X, table.low, *by_row), width), dtype, *inputs
        )
    rows = pack_host_float64(cast_losslessly(X)), table.low, *by_row
    return release_host_inputs(_map_in_jax(function, dtype, width, model, rows), X, by_row)


def _call_on_rows(function: Callable[..., Any], model: Any, X: Any, low: Any, *by_row: Any) -> Any:
    return function(model, DoubleFloat(X.astype(float), 0.0 if low is None else low), *by_row)


@np.errstate(all="ignore")
def _map_in_numpy(
    function: Callable[..., Any], model: Any, rows: tuple[Any, ...], width: int
) -> np.ndarray:
    model, rows = to_host((model, rows))
    rows = *unpack_table(*rows[:2]), *rows[2:]
    X = rows[0]
    if X.ndim < 2 or X.size * width <= CHUNK_ENTRIES:
        return np.asarray(_call_on_rows(function, model, *rows))
    size = max(CHUNK_ENTRIES * len(X) // (X.size * math.isqrt(width)), 1)
    return np.concatenate(
        [
            _call_on_rows(function, model, *index_tree(rows, slice(start, start + size)))
            for start in range(0, len(X), size)
        ]
    )


@partial(jax.jit, static_argnums=(0, 1, 2))
def _map_in_jax(
    function: Callable[..., Any], dtype: np.dtype, width: int, *arguments: Any
) -> Array:
    def map_rows(model: Any, rows: tuple[Any, ...]) -> Array:
        return _call_on_rows(function, model, *rows).astype(dtype)

    def map_chunks(model: Any, rows: tuple[Any, ...]) -> Array:
        X = rows[0]
        if (
            X.ndim < 2
            or not is_tuned_for_cpu()
            or not is_plain_array(X)
            or X.size * width <= 4 * CACHE_ENTRIES
        ):
            return map_rows(model, rows)
        size = min(
            max(CACHE_ENTRIES // width, RUN_LENGTH * X.shape[-1]) * len(X) // X.size + 1, len(X)
        )

        def write_chunk(number: Array, result: Array) -> Array:
            """The last chunk overlaps the one before, since both slices clamp their start."""
            chunk = jax.tree.map(
                lambda part: lax.dynamic_slice_in_dim(part, number * size, size), rows
            )
            return lax.dynamic_update_slice_in_dim(result, map_rows(model, chunk), number * size, 0)

        return lax.fori_loop(
            0, ceil_divide(len(X), size), write_chunk, build_zeros(map_rows, model, rows)
        )

    def map_finite(value: Array, *inputs: Any) -> Array:
        """A non-finite row or a failed fit has derivative 0, so that masking its result
        suffices."""
        inputs = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, jnp.ones_like(x)), inputs)
        return jnp.where(jnp.isfinite(value), map_rows(*inputs), 0)

    def map_differentiably(model: Any, rows: tuple[Any, ...]) -> Array:
        # Without the barrier, XLA would add constant low bits to a constant X first, and round
        # them.
        X, low = unpack_table(*rows[:2])
        rows = X, lax.optimization_barrier(low), *rows[2:]
        value = map_chunks(*lax.stop_gradient((model, rows)))
        return with_derivative_of(map_finite, value, value, model, rows)

    return with_compute_dtype(map_differentiably, "float64" if dtype == FLOAT64 else None)(
        *arguments
    )
