"""Cut rows into batches of one shape, which is what `lax.scan` needs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int, PRNGKeyArray, UInt32

from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.arrays import read_key_data, validate_positive_int
from linreg_flax._src.inputs.data import read_training_data
from linreg_flax._src.inputs.training_loop import Batch
from linreg_flax._src.linalg.moments import check_weights, count_weights
from linreg_flax._src.runtime.dataset import Block, Dataset
from linreg_flax._src.runtime.driver import Solver, Static, run_solver
from linreg_flax._src.runtime.numerics import get_max, keep_derivative
from linreg_flax._src.runtime.sharding import Placement
from linreg_flax._src.runtime.status import Status, fill_failed, first_failure, flag_status
from linreg_flax._src.runtime.tuning import ceil_divide
from linreg_flax._src.solvers.sgd.shuffle import convert_key_to_seed, fold_in, permute_indices

# A batch larger than the data is padded, to keep its shape. This many entries take 64 MB.
MAX_PADDING_ENTRIES = 2**24


def make_batches(
    X: ArrayOrFrame,
    y: ArrayOrFrame,
    batch_size: int | None,
    *,
    key: PRNGKeyArray | None = None,
    weights: ArrayOrFrame | None = None,
) -> Batch:
    """Cut rows into one epoch's batches, stacked for `train_epoch`.

    A short last batch is padded with slots of weight 0. The weights are scaled to average 1 over
    all slots, so that the mean of the batches' losses is the weighted mean squared error.

    Args:
        X: Features of shape (n, d). If they are sharded by rows, each batch takes an equal share
            from each device.
        y: Targets of shape (n,) or (n, k).
        batch_size: Rows in a batch, or `None` for one batch of all rows.
        key: A random key that shuffles the rows. Without one they keep their order.
        weights: Non-negative row weights of shape (n,). A row of weight 0 may hold anything.

    Returns:
        A `Batch` whose arrays have the leading axes (steps, batch_size).

    Raises:
        ValueError: If a shape or a concrete value is invalid, or the batch is mostly padding.

    Examples:
        >>> make_batches([[1], [2], [3]], [1, 2, 3], 2).weights.tolist()  # doctest: +NUMBER
        [[1.33, 1.33], [1.33, 0.0]]
    """
    data = read_training_data(X, y, weights, use_bias=False)
    size = get_local_batch_size(batch_size, data.shape[0], data.placement)
    n, d, k = data.shape
    device_count = data.placement.device_count if data.placement else 1
    if (size * device_count - n) * (d + k + 1) > max(MAX_PADDING_ENTRIES, n * (d + k + 1)):
        raise ValueError(
            f"batch_size is {batch_size:,}, but X has only {n:,} rows, so the batch would be "
            "mostly padding. For one batch of all the rows, pass batch_size=None."
        )
    solver = Solver(_build_batches, _compute_weight_totals, _get_batches_spec)
    return run_solver(
        solver, data, None if key is None else read_key_data(key), Static(size)
    ).batches


def get_local_batch_size(batch_size: int | None, n: int, placement: Placement | None) -> int:
    """Each device's share of a batch, rounded up. `None` is all `n` rows."""
    size = n if batch_size is None else validate_positive_int(batch_size, "batch_size")
    return ceil_divide(size, placement.device_count if placement else 1)


class _Batches(NamedTuple):
    batches: Batch
    status: Int[Array, ""]


def _get_batches_spec(axes: Any) -> Any:
    spec: Any = PartitionSpec(None, axes), PartitionSpec()
    return _Batches(*spec)


def _compute_weight_totals(dataset: Dataset, *_: Any) -> tuple[Array, Array]:
    """Return the total weight and the status."""

    def sum_block(block: Block) -> tuple[Array, Array]:
        is_valid = [jnp.abs(part) <= get_max(dataset.config.result_dtype) for part in block[:2]]
        return count_weights(block.weights), ~(is_valid[0].all() & is_valid[1].all())

    totals, invalid_count = dataset.sum_blocks(sum_block)
    return totals[0], first_failure(
        check_weights(totals), flag_status(invalid_count > 0, Status.NON_FINITE)
    )


def _build_batches(
    dataset: Dataset, totals: tuple[Array, Array], key_data: Array | None, batch_size: Static
) -> _Batches:
    total, status = totals
    size = batch_size.value
    if dataset.config.is_differentiable:
        total += keep_derivative(dataset.sum_blocks(lambda block: block.weights.sum()))
    seed = None if key_data is None else get_device_seed(dataset, key_data)
    block = take_batches(dataset, 0, ceil_divide(len(dataset.X), size), size, seed)
    weights = block.weights * count_slots(dataset, size) / fill_failed(status, total, 1)
    X, y, weights = (
        part.astype(dataset.config.result_dtype).reshape(-1, size, part.shape[1])
        for part in (block.X, block.y, weights)
    )
    return _Batches(
        Batch(
            X,
            y[..., 0] if dataset.config.vector_target else y,
            fill_failed(status, weights[..., 0]),
        ),
        status,
    )


def get_device_seed(dataset: Dataset, key_data: UInt32[Array, "words"]) -> UInt32[Array, ""]:
    """Return a seed that differs between devices, each of which shuffles its own rows."""
    return fold_in(convert_key_to_seed(key_data), dataset.device_index)


def count_slots(dataset: Dataset, size: int) -> float:
    """Return the number of rows in an epoch, with padding."""
    return float(ceil_divide(len(dataset.X), size) * size * dataset.device_count)


def take_batches(
    dataset: Dataset,
    first: Int[Array, ""] | int,
    steps: int,
    size: int,
    seed: UInt32[Array, ""] | None,
) -> Block:
    """Return the rows of batches `first` to `first + steps`.

    Only a static `first` may reach padding.
    """
    row_count = len(dataset.X)
    slots = steps * size
    count = min(slots, row_count - first * size) if isinstance(first, int) else slots
    if seed is None:
        part = dataset.slice_rows(first * size, count)
    else:
        indices = permute_indices(
            first * size + jnp.arange(count, dtype=jnp.int32), row_count, seed
        )
        part = dataset.take_rows(
            lax.optimization_barrier(indices)
        )  # Else XLA hashes for every column.
    padding = [(0, slots - count), (0, 0)]
    return jax.tree.map(lambda leaf: jnp.pad(leaf, padding[: leaf.ndim]), part.read_block())
