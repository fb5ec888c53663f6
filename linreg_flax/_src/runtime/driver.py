"""`run_solver`: compile a function of rows, run it on each device, and raise if it fails."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from linreg_flax._src.inputs.data import Arrays, Data
from linreg_flax._src.inputs.errors import raise_on_failure
from linreg_flax._src.inputs.labels import with_labels
from linreg_flax._src.inputs.transfers import (
    allow_constant_transfers,
    is_on_one_device,
    put_on_device_of,
    to_host,
)
from linreg_flax._src.runtime.compute_dtype import (
    chosen_dtype,
    get_compute_dtype,
    is_tracing,
    with_compute_dtype,
)
from linreg_flax._src.runtime.control import compute_jvp
from linreg_flax._src.runtime.dataset import Config, Dataset
from linreg_flax._src.runtime.numerics import FLOAT32, FLOAT64
from linreg_flax._src.runtime.packing import (
    pack_floats,
    pack_host_float64,
    unpack_floats,
    unpack_table,
)
from linreg_flax._src.runtime.sharding import Placement, run_on_each_device
from linreg_flax._src.runtime.status import NEEDS_FALLBACK, Status
from linreg_flax._src.runtime.tuning import RUN_LENGTH, ceil_power_of_two

# An eager call pads data up to these sizes, so that many row counts share one compiled program.
MAX_PADDED_ROWS = 2**13
MAX_PADDED_ENTRIES = 2**20
# Processing this many entries takes less time than the call itself.
MIN_PADDED_ENTRIES = 2**15
# Wide data costs `rows² × columns` operations. Padding past this many would cost a millisecond.
MAX_PADDED_WIDE_OPERATIONS = 2**23


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """An argument of a solver that is fixed at compile time."""

    value: Any


class Solver(NamedTuple):
    """A computation in two stages, which both take a `Dataset` and run in the compute dtype.

    Attributes:
        build_result: Maps `(dataset, state, *arguments)` to a result with a `status`. Only this
            stage is differentiated.
        compute_state: Maps `(dataset, *arguments)` to constants, such as a factorization, that
            derivatives reuse.
        get_result_spec: Maps the mesh axes of the rows to the sharding of the result.
        can_omit_fallbacks: Whether an eager call first tries a program without fallbacks, which
            take most of the compile time.
    """

    build_result: Callable[..., Any]
    compute_state: Callable[..., Any] = lambda *_: None
    get_result_spec: Callable[..., Any] = lambda _: PartitionSpec()
    can_omit_fallbacks: bool = False


def run_solver(
    solver: Solver,
    data: Data,
    *arguments: Any,
    hyperparameters: Mapping[str, Any] | None = None,
    fatal: Iterable[Status] = Status,
) -> Any:
    """Return the solver's result, with the column names of `data`.

    Args:
        solver: The computation.
        data: The validated input.
        *arguments: Pytrees of arrays for both stages.
        hyperparameters: Values by name, from which an error names the invalid one.
        fatal: The statuses for which an eager call raises.
    """
    is_eager = not is_tracing()
    is_direct = is_eager and get_compute_dtype() == "float64"  # Unpacking would copy the data.
    arrays = data.arrays if is_direct else pack_host_float64(data.arrays)
    dtype = "float64" if data.config.result_dtype == FLOAT64 else chosen_dtype.value
    has_float64 = any(leaf.dtype == FLOAT64 for leaf in jax.tree.leaves(arrays))
    # A host X is the caller's own transfer, so a transfer guard still applies to it.
    has_host_X = data.tables and isinstance(data.tables[0].values, np.ndarray)
    with (
        jax.enable_x64(True) if has_float64 else contextlib.nullcontext(),
        contextlib.nullcontext() if has_host_X else allow_constant_transfers(),
    ):
        first = data.config._replace(
            omits_fallbacks=is_eager and solver.can_omit_fallbacks, compute_dtype=dtype
        )
        for config in (first, first._replace(omits_fallbacks=False, is_retry=True)):
            result = _run_compiled(solver, config, data.placement, arrays, arguments)
            statuses = to_host(result.status) if is_eager else np.zeros(0)
            if (statuses != NEEDS_FALLBACK).all():
                break
    if statuses.any():
        for status in fatal:
            if (statuses == status).any():
                raise_on_failure(status, data.tables, data.config.result_dtype, hyperparameters)
    return with_labels(result, data.labels)


def get_padded_size(row_count: int, d: int, k: int, max_rows: int = MAX_PADDED_ROWS) -> int | None:
    """Return the row count to pad to, or `None` for large data.

    The smallest is at most `max_rows`.
    """
    size = ceil_power_of_two(row_count)
    if row_count < d:  # Wide data has another algorithm, and must stay wide.
        free_rows = ceil_power_of_two(math.isqrt(MAX_PADDED_WIDE_OPERATIONS // d) + 1) // 4
        size = min(max(size, free_rows), d - 1)
    else:
        free_rows = ceil_power_of_two(MIN_PADDED_ENTRIES // (d + k) + 1) // 2
        size = max(size, min(RUN_LENGTH if size <= RUN_LENGTH else free_rows, max_rows))
    is_small = size <= MAX_PADDED_ROWS and row_count * (d + k) <= MAX_PADDED_ENTRIES
    return size if is_small and (d <= size or size**2 * d <= MAX_PADDED_WIDE_OPERATIONS) else None


def pad_small_data(data: Data, max_rows: int = MAX_PADDED_ROWS) -> Data:
    """Append rows of weight 0 to small eager data.

    Padding on a device would compile for each size.
    """
    row_count = data.shape[0]
    size = get_padded_size(*data.shape, max_rows)
    leaves = jax.tree.leaves(data.arrays)
    if size is None or is_tracing() or not is_on_one_device(*leaves):
        return data

    def pad_rows(values: np.ndarray) -> np.ndarray:
        padded = np.zeros((size, *values.shape[1:]), values.dtype)
        padded[:row_count] = values
        return padded

    arrays = (
        data.arrays._replace(weights=np.ones(row_count, FLOAT32))
        if data.arrays.weights is None
        else data.arrays
    )
    return data._replace(arrays=put_on_device_of(jax.tree.map(pad_rows, to_host(arrays)), *leaves))


def _build_dataset(arrays: Arrays | None, config: Config) -> Dataset:
    if arrays is None:
        return Dataset(None, None, config)  # type: ignore[arg-type]
    X, y, weights, low_bits, ids = arrays
    (X, X_bits), (y, y_bits) = jax.tree.map(
        lambda part: part.reshape(len(part), -1) if part.ndim == 1 else part,
        list(map(unpack_table, (X, y), low_bits)),
    )
    # Without the barrier, XLA would add constant low bits to a constant X first, and round them.
    return Dataset(
        X, y, config, unpack_floats(weights), lax.optimization_barrier((X_bits, y_bits)), ids
    ).normalize_weights()


def _run_stage(
    function: Callable[..., Any],
    get_spec: Callable[..., Any],
    config: Config,
    placement: Placement | None,
    *inputs: Any,
) -> Any:
    def run_on_device(
        arrays: Arrays | None, axes: tuple[str, ...], arguments: Any, *state: Any
    ) -> Any:
        return function(
            _build_dataset(arrays, config._replace(axes=axes)), *unpack_floats(state), *arguments
        )

    spec = placement and get_spec(placement.axes or None)
    run = partial(run_on_each_device, run_on_device, placement, spec)
    return with_compute_dtype(run, config.compute_dtype)(*inputs)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def run_stages(
    solver: Solver,
    config: Config,
    placement: Placement | None,
    arrays: Arrays | None,
    arguments: Any,
) -> Any:
    def run_both(dataset: Dataset, *arguments: Any) -> Any:
        return solver.build_result(dataset, solver.compute_state(dataset, *arguments), *arguments)

    return _run_stage(run_both, solver.get_result_spec, config, placement, arrays, arguments)


@partial(run_stages.defjvp, symbolic_zeros=True)
def _differentiate_stages(
    solver: Solver, config: Config, placement: Placement | None, primals: Any, tangents: Any
) -> Any:
    def compute_state(*inputs: Any) -> Any:
        return pack_floats(solver.compute_state(*inputs))

    state = _run_stage(
        compute_state,
        lambda _: PartitionSpec(),
        config._replace(keeps_state=True),
        placement,
        *lax.stop_gradient(primals),
    )
    build = partial(
        _run_stage,
        solver.build_result,
        solver.get_result_spec,
        config._replace(is_differentiable=True),
        placement,
    )
    return compute_jvp(lambda *inputs: build(*inputs, state), primals, tangents)


_run_compiled = jax.jit(run_stages, static_argnums=(0, 1, 2))
