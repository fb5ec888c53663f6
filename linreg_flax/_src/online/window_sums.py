"""The sums of every window of rows, at a cost that ignores its length and with nothing subtracted.

Rows are cut into chunks. A window that ends in a chunk is three parts: a prefix of that chunk, a
suffix of the chunk that lies one window earlier, and the core between the two, which all those
windows share. A row is only ever added to sums of windows that hold it, and so leaves no trace.

Chunks are side by side on the last axis of every array, as `lanes`, where they fill SIMD registers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from linreg_flax._src.runtime.loops import scan_associative
from linreg_flax._src.runtime.tuning import (
    ceil_divide,
    get_max_batch_entries,
    scale_for_device,
)

# A window of up to twice this many rows is one chunk and has no core. Longer ones have chunks of
# this length, whose totals take about as much memory as the result does at the most columns.
CHUNK_ROWS = 128
# The suffixes of the chunks that are worked on together take at most this many numbers. With more
# lanes than this, the arrays of one step would leave the CPU's nearest caches.
TILE_ENTRIES = 2**21
MAX_LANES = 64
# On an accelerator, they take at most this many numbers for each entry of the data.
MAX_TILE_RATIO = 4


class Sums(NamedTuple):
    """Weighted sums over some rows of `z = (1, x - origin, y - origin)`.

    Attributes:
        origin: one of these very rows, unless they weigh nothing. It is 0 without a bias.
        products: of 1 and x with all of z. The first entry is the total weight.
        squares: of x and y.
        cancelled: what cancelled in the squares when their origin moved. Its rounding remains.
    """

    origin: Float[Array, "d+k lanes"]
    products: Float[Array, "1+d 1+d+k lanes"]
    squares: Float[Array, "d+k lanes"]
    cancelled: Float[Array, "d+k lanes"]

    @property
    def weight(self) -> Float[Array, "lanes"]:
        return self.products[0, 0]

    def shift_origin(self, origin: Float[Array, "d+k lanes"]) -> Sums:
        """From another origin. A gap g in each z adds `g uᵀ + u gᵀ`, with `u = Σ w (z + g / 2)`."""
        gap = self.origin - origin
        rows = len(self.products)
        weight = self.weight
        g = jnp.pad(gap, ((1, 0), (0, 0)))
        u = self.products[0] + weight * g / 2
        products = self.products + g[:rows, None] * u[None] + u[:rows, None] * g[None]
        return Sums(
            origin, products, self.squares + 2 * gap * u[1:], self.cancelled + weight * gap**2
        )

    def add_sums(self, other: Sums) -> Sums:
        """Both sets of rows, which have the same origin."""
        return Sums(self.origin, *map(jnp.add, self[1:], other[1:]))

    def merge_sums(self, other: Sums) -> Sums:
        """Both sets of rows, measured from the origin of the heavier."""
        origin = jnp.where((self.weight >= other.weight)[None], self.origin, other.origin)
        return self.shift_origin(origin).add_sums(other.shift_origin(origin))

    def with_row(self, row: Chunks) -> Sums:
        weighted, z = row.build_factors(self.origin)
        products = self.products + weighted[: len(self.products), None] * z[None]
        return self._replace(products=products, squares=self.squares + (weighted * z)[1:])

    def compute_statistics(
        self, use_bias: bool
    ) -> tuple[Array, Array, Array, Float[Array, "lanes"]]:
        """The mean from the origin, the variance, the covariance of x with x and y, and the factor
        by which cancellation magnified their rounding. A constant column's are exactly 0."""
        weight = jnp.where(self.weight > 0, self.weight, 1)
        products = self.products / weight
        squares = self.squares / weight
        mean = products[0, 1:] * float(use_bias)
        d = len(self.products) - 1
        variance = squares - mean * mean
        covariance = products[1:, 1:] - mean[:d, None] * mean[None]
        size, kept = lax.stop_gradient((jnp.abs(squares) + self.cancelled / weight, variance))
        cancellation = jnp.where(size > 0, size / jnp.maximum(kept, 0), 1).max(0)
        return mean, variance, covariance, cancellation


class Chunks(NamedTuple):
    """Finite rows of x and y side by side. Those before the first and past the last weigh 0."""

    values: Float[Array, "rows d+k lanes"]
    weights: Float[Array, "rows 1 lanes"]

    def find_origin(self, use_bias: bool, last: bool = False) -> Float[Array, "d+k lanes"]:
        """The first row of positive weight, which is in every prefix that has any, or the last."""
        if not use_bias:
            return jnp.zeros(self.values.shape[1:])
        size = len(self.values)
        row = jnp.arange(size, dtype=jnp.int32)[:, None, None]
        has_weight = self.weights > 0
        row = (
            jnp.where(has_weight, row, 0).max(0)
            if last
            else jnp.where(has_weight, row, size - 1).min(0)
        )
        return lax.stop_gradient(jnp.take_along_axis(self.values, row[None], 0)[0]).astype(float)

    def build_factors(self, origin: Float[Array, "d+k lanes"]) -> tuple[Array, Array]:
        """`w * z` and `z`, for all rows or for one."""
        z = self.values.astype(float) - origin
        z = jnp.concatenate([jnp.ones_like(z[..., :1, :]), z], axis=-2)
        return self.weights.astype(float) * z, z

    def sum_rows(self, d: int, use_bias: bool) -> Sums:
        weighted, z = self.build_factors(origin := self.find_origin(use_bias))
        products = jnp.einsum("ril,rjl->ijl", weighted[:, : 1 + d], z)
        return Sums(origin, products, (weighted * z).sum(0)[1:], jnp.zeros_like(origin))


def map_windows[T](
    function: Callable[[Sums, Any], Any],
    finish: Callable[..., T],
    values: Float[Array, "n d+k"],
    d: int,
    weights: Float[Array, "n"] | None,
    details: Any,
    window: int,
    use_bias: bool,
) -> T:
    """`finish(*function(sums, details))` for the window that ends at each row, stacked.

    `details` have an entry for each window. `function` takes and returns arrays with lanes, and
    `finish` gets those of one window.
    """
    n, width = values.shape
    size = window if window <= 2 * CHUNK_ROWS else CHUNK_ROWS
    tile_entries = min(get_max_batch_entries(), MAX_TILE_RATIO * values.size) or TILE_ENTRIES
    max_lanes = tile_entries // (size * (4 + d) * (1 + width))
    tiles = ceil_divide(ceil_divide(n, size), min(max(max_lanes, 1), scale_for_device(MAX_LANES)))
    lanes = ceil_divide(n, size * tiles)

    def split_tiles(column: Array, delay: int = 0) -> Array:
        """From (n, ...) to (tiles, lanes, size, ...)."""
        edges = [(delay, tiles * lanes * size - n - delay, 0)] + [(0, 0, 0)] * (column.ndim - 1)
        padded = lax.pad(column, column.dtype.type(0), edges)
        return padded.reshape(tiles, lanes, size, *column.shape[1:])

    columns = values, jnp.ones_like(values[:, :1]) if weights is None else weights[:, None]
    tails = Chunks(*map(split_tiles, columns))
    heads = Chunks(*(split_tiles(column, window) for column in columns)) if window < n else None
    cores = _sum_cores(tails, d, window, window < n, use_bias) if window > size else None

    def start_sums(origin: Float[Array, "d+k lanes"], core: Sums | None) -> Sums:
        """What a prefix or a suffix grows from."""
        if core is None:
            zeros = jnp.zeros_like(origin)
            return Sums(origin, jnp.zeros((1 + d, 1 + width, lanes)), zeros, zeros)
        if weights is not None:
            origin = jnp.where(core.weight[None] > 0, core.origin, origin)
        return core.shift_origin(origin)

    def scan_rows(step: Callable[..., Any], start: Sums, rows: Any, reverse: bool = False) -> Any:
        empty = start_sums(start.origin, None)
        return scan_associative(step, start, rows, Sums.add_sums, empty, reverse)

    @jax.checkpoint  # A derivative keeps the sums of one tile at a time.
    def map_tile(tile: tuple[Sums | None, Any]) -> T:
        core = tile[0]
        head, tail, details = _move_lanes_last(tile[1])
        first = start_sums(tail.find_origin(use_bias), core if head is None else None)
        suffixes = None
        if head is not None:
            # Without weights, a chunk's first row is in all its windows, and so serves both parts.
            last = start_sums(
                first.origin if weights is None else head.find_origin(use_bias, last=True), core
            )
            suffixes = scan_rows(
                lambda sums, row: (sums.with_row(row), sums[1:3]), last, head, reverse=True
            )

        def advance_prefix(prefix: Sums, inputs: Any) -> tuple[Sums, Any]:
            row, suffix, details = inputs
            sums = prefix = prefix.with_row(row)
            if suffix is not None:
                suffix = last._replace(products=suffix[0], squares=suffix[1])
                sums = prefix.add_sums(suffix) if weights is None else prefix.merge_sums(suffix)
            return prefix, function(sums, details)

        results = scan_rows(advance_prefix, first, (tail, suffixes, details))
        by_window = (jnp.moveaxis(x, -1, 0).reshape(-1, *x.shape[1:-1]) for x in results)
        return jax.vmap(finish)(*by_window)

    return _map_and_trim(map_tile, (cores, (heads, tails, jax.tree.map(split_tiles, details))), n)


def _map_and_trim[T](function: Callable[[Any], T], tiles: Any, n: int) -> T:
    """The first n rows of all tiles' results. Trimming them afterwards would copy them all.

    The last tile steps back to end at row n. It goes first, and others overwrite what it spoils.
    """
    function = jax.jit(function)
    first_tile = jax.tree.map(lambda leaf: leaf[0], tiles)
    count = len(jax.tree.leaves(tiles)[0])
    shapes = jax.eval_shape(function, first_tile)
    if count == 1:
        return jax.tree.map(lambda leaf: leaf[:n], function(first_tile))

    def scan_step(results: T, numbered: tuple[Array, Any]) -> tuple[T, None]:
        def write_tile(result: Array, part: Array) -> Array:
            first = numbered[0] * len(part)
            start = jnp.minimum(first, n - len(part))
            part = lax.cond(first > start, lambda: jnp.roll(part, first - start, 0), lambda: part)
            return lax.dynamic_update_slice_in_dim(result, part, start, 0)

        return jax.tree.map(write_tile, results, function(numbered[1])), None

    empty = jax.tree.map(
        lambda leaf: jnp.zeros((n, *leaf.shape[1:]), leaf.dtype, out_sharding=leaf.sharding), shapes
    )
    return lax.scan(scan_step, empty, (jnp.arange(count), tiles), reverse=True)[0]


def _move_lanes_last[T](tree: T) -> T:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), tree)


def _sum_cores(tails: Chunks, d: int, window: int, slides: bool, use_bias: bool) -> Sums:
    """For each chunk, the sums of the `window - size` rows before it, or of all before it.

    Those are some whole chunks and the end of one more. The whole ones are again a suffix and a
    prefix, now of groups of chunks.
    """
    tiles, lanes, size, _ = tails.values.shape
    count = tiles * lanes
    chunk_count, remainder = divmod(window - size, size) if slides else (count, 0)
    groups = ceil_divide(count, chunk_count)

    def sum_chunks(first_row: int) -> Sums:
        part = Chunks(*(leaf[:, :, first_row:] for leaf in tails))
        sums = lax.map(
            jax.checkpoint(lambda tile: _move_lanes_last(tile).sum_rows(d, use_bias)), part
        )
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], count), sums)

    def delay_sums(sums: Sums, by: int, length: int) -> Sums:
        def delay_leaf(leaf: Array) -> Array:
            edges = [(0, 0, 0)] * (leaf.ndim - 1) + [(by, length - leaf.shape[-1] - by, 0)]
            return lax.pad(leaf, 0.0, edges)

        return jax.tree.map(delay_leaf, sums)

    def accumulate_sums(sums: Sums, suffix: bool) -> Sums:
        """Within each group, the sums before each chunk, or those from it on."""

        def scan_step(before: Sums, chunk: Sums) -> tuple[Sums, Sums]:
            after = before.merge_sums(chunk)
            return after, after if suffix else before

        grouped = jax.tree.map(
            lambda x: jnp.moveaxis(x.reshape(*x.shape[:-1], groups, chunk_count), -1, 0),
            delay_sums(sums, 0, groups * chunk_count),
        )
        zeros = jax.tree.map(lambda x: jnp.zeros_like(x[0]), grouped)
        accumulated = scan_associative(scan_step, zeros, grouped, Sums.merge_sums, zeros, suffix)
        return jax.tree.map(
            lambda x: jnp.moveaxis(x, 0, -1).reshape(*x.shape[1:-1], -1), accumulated
        )

    chunks = sum_chunks(0)
    cores = delay_sums(accumulate_sums(chunks, suffix=False), 0, count)
    if slides:
        cores = cores.merge_sums(
            delay_sums(accumulate_sums(chunks, suffix=True), chunk_count, count)
        )
    if remainder:
        cores = cores.merge_sums(delay_sums(sum_chunks(size - remainder), chunk_count + 1, count))
    return jax.tree.map(
        lambda x: jnp.moveaxis(x.reshape(*x.shape[:-1], tiles, lanes), -2, 0), cores
    )
