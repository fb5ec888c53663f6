"""Move the caller's numbers between the host and a device, with all their digits."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from linreg_flax._src.inputs.arrays import HostOrDevice
from linreg_flax._src.runtime.compute_dtype import is_tracing
from linreg_flax._src.runtime.numerics import FLOAT32, FLOAT64, exceeds_float32

# XLA reads a host array in place if it starts on a multiple of 64 bytes. Otherwise it copies, and
# from about 4 MB on, its copy is several times slower than NumPy's.
ALIGNMENT = 64
LARGE_BYTES = 2**22


def cast_losslessly(values: HostOrDevice) -> HostOrDevice:
    """Return a host array in float32 if that holds its digits and else in float64, aligned for
    XLA."""
    if not isinstance(values, np.ndarray):
        return values
    dtype = FLOAT64 if exceeds_float32(values) else FLOAT32
    is_aligned = values.nbytes < LARGE_BYTES or (
        values.flags.c_contiguous and not values.ctypes.data % ALIGNMENT
    )
    if values.dtype == dtype and is_aligned:
        return values
    buffer = np.empty(values.size * dtype.itemsize + ALIGNMENT, np.uint8)
    result = np.ndarray(values.shape, dtype, buffer, -buffer.ctypes.data % ALIGNMENT)
    with np.errstate(all="ignore"):  # An overflow is reported later, as a non-finite entry.
        np.copyto(result, values, casting="unsafe")
    return result


def is_on_one_device(*arrays: HostOrDevice | None) -> bool:
    """Whether none of these concrete arrays is on a mesh."""
    shardings = (x.sharding for x in arrays if isinstance(x, jax.Array))
    return all(each.num_devices == 1 and not isinstance(each, NamedSharding) for each in shardings)


@contextmanager
def allow_constant_transfers() -> Iterator[None]:
    """A `jax.transfer_guard` is about the caller's data, not our settings, padding and numbers."""
    with jax.transfer_guard_host_to_device("allow"):
        yield


def to_host(tree: Any) -> Any:
    """`jax.device_get`, which takes 8 µs an array, for arrays too small to gain by its overlap."""
    leaves, structure = jax.tree.flatten(tree)
    with jax.transfer_guard_device_to_host("allow"):
        return jax.tree.unflatten(structure, [np.asarray(leaf) for leaf in leaves])


def release_host_inputs[T](result: T, *inputs: Any) -> T:
    """Wait for `result` if any input is a NumPy array, which the caller may overwrite next.

    JAX reads such an array in place, and otherwise returns before it has finished reading.
    """
    has_host_input = any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(inputs))
    return jax.block_until_ready(result) if has_host_input and not is_tracing() else result


def put_on_device_of(tree: Any, *sources: HostOrDevice | None) -> Any:
    """Put host arrays on the device that one of `sources` is committed to, if there is one."""
    committed = [x.sharding for x in sources if isinstance(x, jax.Array) and x.committed]
    with jax.enable_x64(True), allow_constant_transfers():
        return jax.device_put(tree, committed[0]) if committed else tree


@np.errstate(all="ignore")
def to_device(values: np.ndarray, dtype: np.dtype, *sources: HostOrDevice | None) -> jax.Array:
    """Return a NumPy result as a compiled function of `sources` would have."""
    return jax.device_put(put_on_device_of(values.astype(dtype, copy=False), *sources))
