"""`Dataset`: one device's weighted rows, and reductions over them in cache-sized blocks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Real

from linreg_flax._src.runtime.control import build_zeros, select_tree
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import (
    adapt_range,
    exceeds_float32,
    get_eps,
    is_narrow,
    replace_zeros,
    resolve_dtype,
    round_to_power_of_two,
)
from linreg_flax._src.runtime.products import sum_block_residuals
from linreg_flax._src.runtime.status import Status, flag_status
from linreg_flax._src.runtime.tuning import (
    CACHE_ENTRIES,
    RUN_LENGTH,
    ceil_divide,
    choose_block_size,
)

# Under differentiation, a row of weight 0 with a larger entry counts as non-finite.
MAX_SAFE_ENTRY = 1e100
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Config(NamedTuple):
    """The static options of one call.

    Attributes:
        result_dtype: The dtype that the caller gets.
        column_eps: The relative rounding error of each column of X, or one entry for all.
        group_count: The number of groups or folds that the ids index.
        is_differentiable: Whether this trace will be differentiated. Code that only serves
            derivatives is skipped otherwise.
        keeps_state: Whether this trace computes the state for a derivative, which no refinement
            corrects.
        omits_fallbacks: Whether to return the status `NEEDS_FALLBACK` for ill-conditioned data.
        is_retry: Whether a program that omits fallbacks has just returned that status.
        compute_dtype: The name of the compute dtype, or `None` to follow the platform.
        axes: The mesh axes along which other devices hold more rows.
    """

    result_dtype: np.dtype
    target_count: int
    use_bias: bool = True
    vector_target: bool = False
    column_eps: tuple[float, ...] = ()
    group_count: int = 0
    is_differentiable: bool = False
    keeps_state: bool = False
    omits_fallbacks: bool = False
    is_retry: bool = False
    compute_dtype: str | None = None
    axes: tuple[str, ...] = ()

    def get_column_eps(self) -> np.ndarray:
        """Return `column_eps` once the columns are converted to the compute dtype."""
        return np.maximum(self.column_eps, get_eps(float))


class Scaling(NamedTuple):
    """Columns of X and then y are read as `(value - origin) / unit`, and weights as
    `w / weight`."""

    origin: DoubleFloat
    unit: Float[Array, "d+k"]
    weight: Float[Array, ""]


class Block(NamedTuple):
    """Scaled rows. Those of weight 0 hold finite numbers, whatever the input held."""

    X: Float[Array, "b d"]
    y: Float[Array, "b k"]
    weights: Float[Array, "b 1"]
    ids: Any
    indices: Int[Array, "b"]


class Dataset(struct.PyTreeNode):
    """X, y and the weights keep their input dtypes, and are converted one block at a time.

    Attributes:
        low_bits: For X and y, the digits that the compute dtype lacks, if there are any.
        ids: The group, cluster or fold of each row.
        weight_unit: A power of two that divides all weights, so that their sum cannot overflow.
        scaling: A `Scaling`, or `None` to read the rows as they are.
        subset: An order of the rows, and the start and size of the range that reductions visit.
        block_dtype: The dtype of blocks.
    """

    X: Real[Array, "n d"]
    y: Real[Array, "n k"]
    config: Config = struct.field(pytree_node=False)
    weights: Real[Array, "n"] | None = None
    low_bits: tuple[Any, Any] = (None, None)
    ids: Any = None
    weight_unit: Any = 1.0
    scaling: Any = None
    subset: Any = None
    block_dtype: Any = struct.field(pytree_node=False, default=float)

    @property
    def device_count(self) -> int:
        return lax.axis_size(self.config.axes) if self.config.axes else 1

    @property
    def device_index(self) -> Any:
        return lax.axis_index(self.config.axes) if self.config.axes else 0

    @property
    def is_wide(self) -> bool:
        return self.X.shape[1] > len(self.X) * self.device_count

    @property
    def has_column_blocks(self) -> bool:
        """Whether the rows are wide, and too large to be converted at once."""
        return self.is_wide and self.X.size * self.device_count > CACHE_ENTRIES

    def reduce_devices[T](self, values: T, collective: Callable[..., Any] = lax.psum) -> T:
        return collective(values, self.config.axes) if self.config.axes else values

    def stack_devices(self, part: Float[Array, "m q"]) -> Float[Array, "_ q"]:
        """Concatenate every device's `part`, in messages whose size does not grow with the mesh."""
        if not self.config.axes:
            return part
        return jnp.vstack(
            lax.map(
                lambda i: self.reduce_devices(jnp.where(self.device_index == i, part, 0)),
                jnp.arange(self.device_count),
            )
        )

    def map_rows(self, function: Callable[[Array], Array]) -> Dataset:
        """Apply `function` to every array that has an entry for each row."""
        fields = {name: getattr(self, name) for name in ("X", "y", "weights", "low_bits", "ids")}
        return self.replace(subset=None, **jax.tree.map(function, fields))

    def take_rows(self, indices: Int[Array, "m"]) -> Dataset:
        return self.map_rows(lambda values: values.at[indices].get(mode="clip"))

    def slice_rows(self, start: Any, size: int) -> Dataset:
        # XLA adds the cotangent of a gather in place. That of a slice is as large as X.
        if self.config.is_differentiable:
            return self.take_rows(start + jnp.arange(size)).map_rows(lax.optimization_barrier)
        return self.map_rows(lambda values: lax.dynamic_slice_in_dim(values, start, size))

    def sample_rows(self, size: int) -> Dataset:
        """Take one row from each of `size` equal ranges, at offsets that follow no period."""
        strata = jnp.arange(size := min(size, len(self.X)), dtype=float)
        return self.take_rows(
            ((strata + strata * GOLDEN_RATIO % 1) * (len(self.X) // size)).astype(np.int32)
        )

    def mask_rows(self, is_kept: Bool[Array, "n"]) -> Dataset:
        """Give the other rows weight 0."""
        return self.replace(
            weights=is_kept if self.weights is None else jnp.where(is_kept, self.weights, 0)
        )

    def gather_rows(self) -> Dataset:
        """Return the rows of all devices."""
        gathered = self.map_rows(
            partial(self.reduce_devices, collective=partial(lax.all_gather, tiled=True))
        )
        return gathered.replace(config=self.config._replace(axes=()))

    def scale_like(self, moments: Any) -> Dataset:
        """Read the rows about the origin and in the units of `moments`, with weights that sum to
        1."""
        return self.replace(
            scaling=Scaling(
                *lax.stop_gradient((moments.origin, moments.unit, replace_zeros(moments.weight)))
            )
        )

    def measure_from(self, origin: Float[Array, "d+k"]) -> Dataset:
        """Read the rows about `origin`, in the caller's units and with the caller's weights."""
        ones = jnp.ones_like(origin)
        scaling = Scaling(DoubleFloat(origin, jnp.zeros_like(origin)), ones, ones[0])
        return self.replace(weight_unit=1.0, scaling=scaling)

    def detach_derivatives(self) -> Dataset:
        """Return the same rows as constants, for code that is never differentiated."""
        return lax.stop_gradient(self).replace(config=self.config._replace(is_differentiable=False))

    def get_weights(self) -> Float[Array, "n"]:
        weights = jnp.ones(len(self.X)) if self.weights is None else self.weights.astype(float)
        return weights / self.weight_unit

    def normalize_weights(self) -> Dataset:
        """Set `weight_unit`, unless the compute dtype has range to spare."""
        if self.weights is None or is_narrow(self.weights.dtype):
            return self
        largest = jnp.nan_to_num(lax.stop_gradient(self.get_weights()), posinf=0).max()
        return self.replace(
            weight_unit=round_to_power_of_two(self.reduce_devices(largest, lax.pmax))
        )

    def join_columns(self, dtype: DTypeLike = float) -> DoubleFloat:
        """Return X and y side by side, unscaled."""
        low = [
            jnp.zeros(x.shape) if bits is None else bits
            for x, bits in zip((self.X, self.y), self.low_bits, strict=True)
        ]
        return DoubleFloat(
            jnp.concatenate([self.X, self.y], -1, dtype), jnp.concatenate(low, -1, dtype)
        )

    def get_total_weight(self) -> Float[Array, ""]:
        """Return the sum of the caller's weights."""
        return self.reduce_devices(self.replace(weight_unit=1.0).get_weights().sum())

    def sum_weights(self) -> Float[Array, ""]:
        return self.sum_blocks(lambda block: block.weights.sum()) * self.scaling.weight

    def read_block(self, indices: Int[Array, "n"] | None = None) -> Block:
        """Convert and scale all rows at once."""
        d = self.X.shape[1]
        weights = self.get_weights()[:, None] / (self.scaling.weight if self.scaling else 1)
        X = self._scale_columns(self.X, self.low_bits[0], slice(d))
        y = self._scale_columns(self.y, self.low_bits[1], slice(d, None))
        # A finite row of weight 0 keeps its one-sided derivative.
        if self.config.is_differentiable:
            limit = jnp.where(weights > 0, jnp.inf, adapt_range(MAX_SAFE_ENTRY))
            X_is_safe, y_is_safe = (jnp.abs(part) < limit for part in (X, y))
            X = jnp.where(X_is_safe, X, 0)
            y = jnp.where(y_is_safe, y, 0)
            if self.weights is not None:
                is_safe = X_is_safe.all(1, keepdims=True) & y_is_safe.all(1, keepdims=True)
                weights = jnp.where(is_safe & jnp.isfinite(weights), weights, 0)
        elif self.weights is not None:
            X, y = (jnp.where(weights == 0, 0, part) for part in (X, y))
        indices = jnp.arange(len(X)) if indices is None else indices
        return Block(X, y, weights.astype(self.block_dtype), self.ids, indices)

    def read_columns(self, columns: Any) -> Float[Array, "n b"]:
        """Convert and scale a slice of the columns of X. Rows of weight 0 may hold anything."""
        X, low_bits = jax.tree.map(lambda values: values[:, columns], (self.X, self.low_bits[0]))
        return self._scale_columns(X, low_bits, columns)

    def _scale_columns(self, values: Array, low_bits: Array | None, columns: Any) -> Array:
        dtype = resolve_dtype(float if exceeds_float32(values) else self.block_dtype)
        values = values.astype(dtype)
        if self.scaling:
            origin = self.scaling.origin[columns]
            origin = origin.round_parts(dtype)[0] if is_narrow(dtype) else origin
            values = DoubleFloat(values, 0 if low_bits is None else low_bits) - origin
            values *= (1 / self.scaling.unit[columns]).astype(dtype)
        return values.astype(self.block_dtype)

    def get_block_size(self, extra_width: int = 0) -> int:
        """Return the rows in a block, if each also needs `extra_width` intermediate values."""
        width = self.X.shape[1] + self.y.shape[1] + extra_width
        return choose_block_size(len(self.X), width * resolve_dtype(self.block_dtype).itemsize)

    def reduce_blocks[T](
        self, step: Callable[[T, Block], T], initial: T, size: int | None = None
    ) -> T:
        """Carry a value through this device's rows, in blocks of `size`.

        This is the one loop over rows.
        """
        row_count = len(self.X)
        size = min(size or self.get_block_size(), row_count)
        if size == row_count and self.subset is None:
            return step(initial, self.read_block())

        def visit_block(number: Array, carry: T) -> T:
            first = number * size
            if self.subset is not None:
                return step(carry, self.read_range(first + jnp.arange(size)))
            start = jnp.minimum(first, row_count - size)  # The last block overlaps the one before.
            block = self.slice_rows(start, size).read_block(start + jnp.arange(size))
            if row_count % size:
                block = block._replace(
                    weights=jnp.where(block.indices[:, None] >= first, block.weights, 0)
                )
            return step(carry, block)

        if self.config.is_differentiable:
            visit_block = jax.checkpoint(visit_block, prevent_cse=False)
        count = ceil_divide(row_count if self.subset is None else self.subset[2], size)
        return lax.fori_loop(0, count, visit_block, initial)

    def read_range(self, positions: Int[Array, "b"]) -> Block:
        """Read the rows at these positions of `subset`. Positions past its end get weight 0."""
        order, start, size = self.subset
        indices = order.at[start + positions].get(mode="clip")
        # Fused into its uses, the gather would fetch a row once for each of its columns.
        part = self.take_rows(indices).map_rows(lax.optimization_barrier)
        return part.mask_rows(positions < size).read_block(indices)

    def sum_blocks[T](
        self, function: Callable[[Block], T], use_max: bool = False, size: int | None = None
    ) -> T:
        """Sum the pytree `function(block)` over all blocks and devices, or take its maximum.

        `size` overrides the number of rows in a block.
        """
        size = min(size or self.get_block_size(), len(self.X))
        size = size if self.subset is None else min(size, RUN_LENGTH)  # The range may be short.
        convert = partial(jax.tree.map, lambda leaf: leaf.astype(float))
        if size == len(self.X) and self.subset is None:
            total = convert(function(self.read_block()))
        else:
            function = jax.jit(function)  # It is traced once, for its shapes and for the loop.
            initial = convert(build_zeros(lambda: function(self.slice_rows(0, size).read_block())))
            combine = partial(jax.tree.map, jnp.maximum if use_max else jnp.add)
            total = self.reduce_blocks(
                lambda total, block: combine(total, function(block)), initial, size
            )
        return self.reduce_devices(total, lax.pmax if use_max else lax.psum)

    def sum_residuals(
        self,
        kernel: Float[Array, "d m"],
        level: Float[Array, "m"],
        get_targets: Callable[[Array], Array] = lambda y: y,
    ) -> ResidualSums:
        """Sum the residual `get_targets(y) - level - X @ kernel` over the scaled rows."""

        def sum_block(block: Block) -> ResidualSums:
            X = block.X
            y = get_targets(block.y)
            weights = block.weights
            if not self.config.is_differentiable:
                model = kernel.astype(X.dtype), level.astype(X.dtype)
                return ResidualSums(*sum_block_residuals(X, y, weights, *model), weights.sum())
            residual = y - level - X @ kernel
            weighted = weights * residual
            return ResidualSums(
                X.T @ weighted, weighted.sum(0), (weighted * residual).sum(0), weights.sum()
            )

        return self.sum_blocks(sum_block, size=self.get_block_size(len(level) - 1))

    def find_anchor(self) -> DoubleFloat:
        """Return a row of the largest weight, which is within √n standard deviations of the
        mean."""
        weights = self.get_weights()
        index = self.find_heaviest(weights)
        anchor = self.map_rows(lambda values: values[index]).join_columns()
        if not self.config.axes:
            return anchor
        weight = self.get_anchor_weight(weights[index])
        is_heaviest = weight >= self.reduce_devices(weight, lax.pmax)
        owner = self.reduce_devices(
            jnp.where(is_heaviest, self.device_index, self.device_count), lax.pmin
        )
        return self.reduce_devices(
            select_tree((self.device_index == owner)[..., None], anchor, DoubleFloat(0, 0))
        )

    def find_heaviest(self, weights: Float[Array, "n"]) -> Any:
        return 0 if self.weights is None else weights.argmax()

    def get_anchor_weight(self, weight: Array) -> Array:
        return weight

    def map_groups[T](self, function: Callable[..., T]) -> Callable[..., T]:
        """Return `function`. `GroupedDataset` maps it over the groups."""
        return function

    def check_ids(self, count: Any) -> Int[Array, ""]:
        """Return `INVALID_SETTING` if a weighted row has an id outside `range(count)`."""
        is_invalid = ((self.ids < 0) | (self.ids >= count)) & (self.get_weights() > 0)
        return self.reduce_devices(flag_status(is_invalid, Status.INVALID_SETTING), lax.pmax)


class ResidualSums(NamedTuple):
    """Weighted sums of `X * r`, `r`, `r**2` and 1, for a residual r. The weights sum to about 1."""

    cross: Float[Array, "d m"]
    total: Float[Array, "m"]
    squares: Float[Array, "m"]
    weight: Float[Array, ""]
