"""Rows sorted by group and cut into tiles, so that sums by group are matrix products.

Tiles are equally long, and each holds rows of one group. Only a group's last tile is padded, so the
work follows the number of rows however unequal the groups are.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.runtime.control import index_tree
from linreg_flax._src.runtime.dataset import Block, Dataset
from linreg_flax._src.runtime.numerics import has_spare_digits
from linreg_flax._src.runtime.tuning import CACHE_ENTRIES, RUN_LENGTH, ceil_divide, scale_for_device


class GroupedDataset(Dataset):
    """A `Dataset` whose reductions, `scaling` and `subset` ranges have a leading axis of groups."""

    @classmethod
    def sort_rows(cls, dataset: Dataset, count: int) -> GroupedDataset:
        """Rows whose id is outside `range(count)` are left out."""
        ids = jnp.where((dataset.ids >= 0) & (dataset.ids < count), dataset.ids, count)
        if has_spare_digits():  # One key of id and index sorts three times as fast.
            order = (
                lax.sort(ids.astype(int) * 2**32 + jnp.arange(len(ids)), is_stable=False) % 2**32
            )
        else:
            order = jnp.argsort(ids)
        sizes = jax.ops.segment_sum(jnp.ones_like(ids), ids, count)
        subset = order.astype(np.int32), jnp.cumsum(sizes) - sizes, sizes
        return cls(**vars(dataset.replace(ids=ids, subset=subset)))

    def select_group(self, group: Int[Array, ""]) -> Dataset:
        order, starts, sizes = self.subset
        return Dataset(**vars(self)).replace(
            scaling=index_tree(self.scaling, group), subset=(order, starts[group], sizes[group])
        )

    def map_groups[T](self, function: Callable[..., T]) -> Callable[..., T]:
        return jax.vmap(function)

    def find_heaviest(self, weights: Float[Array, "n"]) -> Array:
        order, starts, _ = self.subset
        count = len(starts)
        if self.weights is None:
            return order.at[starts].get(mode="clip")
        largest = jax.ops.segment_max(weights, self.ids, count)
        indices = jnp.where(weights < largest[self.ids], len(weights), jnp.arange(len(weights)))
        return jnp.minimum(jax.ops.segment_min(indices, self.ids, count), len(weights) - 1)

    def get_anchor_weight(self, weight: Array) -> Array:
        return jnp.where(self.subset[2] > 0, weight, -1)

    def sum_blocks[T](
        self, function: Callable[[Block], T], use_max: bool = False, size: int | None = None
    ) -> T:
        sizes = self.subset[2]
        row_count, d = self.X.shape
        mean_size = ceil_divide(row_count, len(sizes))
        # A tile that is much wider than long would cost more to accumulate than to multiply.
        limit = max(self.get_block_size(), 2 * d)
        length = ceil_divide(mean_size, max(ceil_divide(mean_size, limit), 2))
        length += -length % (RUN_LENGTH if length > 2 * RUN_LENGTH else 8)
        tile_counts = ceil_divide(sizes, length)
        ends = jnp.cumsum(tile_counts)
        max_tiles = row_count // length + min(len(sizes), row_count)
        chunk = min(
            max(scale_for_device(CACHE_ENTRIES) // ((length + d) * (d + self.y.shape[1])), 1),
            max_tiles,
        )
        # Tile t belongs to the group after all those that end at or before t.
        owners = jnp.cumsum(jnp.zeros(max_tiles + chunk, np.int32).at[ends].add(1))

        @jax.jit  # It is traced once, for its shapes and for the loop.
        @jax.vmap
        def reduce_tiles(tile: Int[Array, ""]) -> T:
            group = jnp.minimum(owners[tile], len(sizes) - 1)
            start = (tile - ends[group] + tile_counts[group]) * length
            return function(self.select_group(group).read_range(start + jnp.arange(length)))

        def add_chunk(number: Any, total: T) -> T:
            tiles = number * chunk + jnp.arange(chunk)

            def add_leaf(total: Array, values: Array) -> Array:
                return getattr(total.at[owners[tiles]], "max" if use_max else "add")(
                    values, mode="drop"
                )

            return jax.tree.map(add_leaf, total, reduce_tiles(tiles))

        shapes = jax.eval_shape(reduce_tiles, jnp.arange(chunk))
        total = jax.tree.map(lambda leaf: jnp.zeros((len(sizes), *leaf.shape[1:])), shapes)
        # A reverse derivative needs a static number of steps.
        count = ceil_divide(max_tiles if self.config.is_differentiable else ends[-1], chunk)
        total = (
            add_chunk(0, total)
            if chunk == max_tiles
            else lax.fori_loop(0, count, jax.checkpoint(add_chunk, prevent_cse=False), total)
        )
        return self.reduce_devices(total, lax.pmax if use_max else lax.psum)
