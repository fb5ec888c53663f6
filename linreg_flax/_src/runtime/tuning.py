"""Block and chunk sizes for each kind of device. They affect only speed and rounding."""

from typing import Any

import jax

# A block of rows takes about this many bytes, so that its intermediate arrays stay in a CPU's
# cache.
BLOCK_BYTES = 2**22
MIN_BLOCK_ROWS = 512
MAX_BLOCK_ROWS = 2**18
# Accelerators have no such cache, and need larger operations to stay busy.
ACCELERATOR_FACTOR = 32
# There, an epoch of `fit_sgd` at its defaults has at most this many steps.
MAX_ACCELERATOR_STEPS = 16
# Products sum rows in runs of this length, which keeps the error of a float32 sum under 32 eps.
RUN_LENGTH = 256
# This many array entries fit a CPU's cache together.
CACHE_ENTRIES = 2**19
# Below this many entries of X, a float32 pass saves less time than its extra steps cost.
MIN_FLOAT32_ENTRIES = 2**18

# `with tuned_for_cpu(False):` selects the accelerator tuning on any device. It is in jit's cache
# key.
tuned_for_cpu = jax.make_user_context(None)


def is_tuned_for_cpu() -> bool:
    """Return whether to use the CPU tuning.

    Tracing assumes the default backend. `with_compute_dtype` traces again if the platform turns out
    to differ.
    """
    return jax.default_backend() == "cpu" if tuned_for_cpu.value is None else tuned_for_cpu.value


def scale_for_device(size: int) -> int:
    """Convert the size of an operation that suits a CPU to one that suits the tuned device."""
    return size if is_tuned_for_cpu() else size * ACCELERATOR_FACTOR


def get_max_batch_entries() -> int:
    """Return the array entries that steps of a loop may take if they run together: 0 on a CPU.

    An outer `vmap` multiplies that memory, so callers also keep it in proportion to their data.
    """
    return 0 if is_tuned_for_cpu() else scale_for_device(CACHE_ENTRIES)


def choose_default_batch_size(size: int, row_count: int) -> int:
    """Raise `size` on an accelerator, where a small step takes as long as a large one."""
    return size if is_tuned_for_cpu() else max(size, ceil_divide(row_count, MAX_ACCELERATOR_STEPS))


def ceil_divide(dividend: Any, divisor: int) -> Any:
    return -(-dividend // divisor)


def ceil_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def choose_block_size(row_count: int, row_bytes: int) -> int:
    """Return `row_count` for small data, and otherwise a multiple of `RUN_LENGTH`."""
    limit = max(scale_for_device(min(BLOCK_BYTES // row_bytes, MAX_BLOCK_ROWS)), MIN_BLOCK_ROWS)
    if row_count <= max(limit // 8, MIN_BLOCK_ROWS) or (
        row_count <= limit and not row_count % RUN_LENGTH
    ):
        return row_count
    return RUN_LENGTH * ceil_divide(row_count, RUN_LENGTH * max(ceil_divide(row_count, limit), 2))


def choose_chunk_size(total: int, limit: int) -> int:
    """Return a size up to `limit`, preferably a divisor of `total`, so that no remainder is
    compiled."""
    limit = min(max(limit, 1), total)
    return next((size for size in range(limit, limit // 2, -1) if total % size == 0), limit)
