"""`Moments`: the weighted means and covariances of X and y, from one pass over the rows.

The pass measures each column from an anchor row, so that offsets cost no digits and a constant
column has a variance of exactly 0. Products of float32 values are exact in float64, and cannot
overflow. In every other case, a column is first divided by a power of two near its largest entry.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.runtime.control import select_tree
from linreg_flax._src.runtime.dataset import Block, Config, Dataset, ResidualSums, Scaling
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    FLOAT64,
    get_diagonal,
    get_eps,
    get_max,
    get_tiny,
    has_spare_digits,
    keep_derivative,
    replace_zeros,
    round_to_power_of_two,
    sqrt_or_zero,
)
from linreg_flax._src.runtime.products import compute_gram, count_flags, sum_leading_axis
from linreg_flax._src.runtime.status import Status, fill_failed, first_failure, flag_status
from linreg_flax._src.runtime.tuning import (
    CACHE_ENTRIES,
    MIN_BLOCK_ROWS,
    choose_chunk_size,
    scale_for_device,
)


class Moments(struct.PyTreeNode):
    """Moments of the scaled rows `z = (row - origin) / unit`, where a row is x and then y.

    `origin` and `unit` are constants. The derivatives of `mean`, `variance` and `covariance` are
    those of the raw sums of `w * z`, `w * z**2` and `w * outer(z, z)` over a constant total weight.
    So they are linear in the weights, and stay meaningful where the total weight is 0.

    Attributes:
        origin: The weighted mean, or 0 without a bias.
        status: Unless it is `OK`, the moments are 0.
        count, weight: The number of rows of positive weight, and their total weight.
        mean: It is 0 until `shift_origin` moves the origin away from the mean.
        covariance: Of X with X and y. Wide data has a `root` of its own rows instead.
        root: A square root of the covariance, where one was computed.
        cancellation: For each column, the factor by which centering magnified the rounding error.
        shares: For wide data, each row's fraction of the total weight.
    """

    config: Config = struct.field(pytree_node=False)
    origin: DoubleFloat
    unit: Float[Array, "d+k"]
    variance: Float[Array, "d+k"]
    status: Int[Array, ""]
    count: Any = None
    weight: Any = None
    mean: Any = None
    covariance: Any = None
    root: Any = None
    cancellation: Any = None
    shares: Any = None

    @property
    def feature_count(self) -> int:
        return len(self.unit) - self.config.target_count

    @property
    def deviation(self) -> Float[Array, "d+k"]:
        """The standard deviations, in the caller's units."""
        return sqrt_or_zero(self.variance) * self.unit

    @property
    def is_coarse(self) -> Any:
        """Whether float32 arithmetic made the root. For stored moments, that is a traced value."""
        is_stored = not self.config.column_eps
        return not has_spare_digits() or (is_stored and self.root.resolution > get_eps(FLOAT32))

    def with_failure(self, *statuses: Int[Array, ""]) -> Moments:
        """Let the first of `statuses` that is not `OK` override the status."""
        return self.replace(status=first_failure(*statuses, self.status))

    def sum_weights(self) -> Float[Array, ""]:
        return self.weight

    def convert_units(self, unit: Float[Array, "d+k"], weight: Array | float = 1.0) -> Moments:
        """Measure the same rows in `unit`, with their moments multiplied by `weight`."""
        ratio = jnp.minimum(self.unit / unit, get_max(float))
        factor = ratio * jnp.sqrt(weight)
        covariance = self.covariance
        return self.replace(
            unit=unit,
            mean=self.mean * ratio * weight,
            variance=self.variance * factor * factor,
            covariance=None
            if covariance is None
            else covariance * factor[: len(covariance), None] * factor,
            root=self.root and self.root._replace(matrix=self.root.matrix * factor),
        )

    def standardize_units(self) -> Moments:
        """Convert to units near the standard deviations."""
        return self.convert_units(
            jnp.maximum(round_to_power_of_two(self.deviation), get_tiny(self.config.result_dtype))
        )

    def shift_origin(self, origin: DoubleFloat) -> Moments:
        """Measure the rows from `origin`, for `sum_residuals`. The covariance stays centered."""
        return self.replace(
            origin=origin, mean=self.mean + lax.stop_gradient((self.origin - origin) / self.unit)
        )

    def sum_residuals(
        self,
        kernel: Float[Array, "d m"],
        level: Float[Array, "m"],
        get_targets: Callable[[Array], Array] = lambda y: y,
    ) -> ResidualSums:
        """Return what `Dataset.sum_residuals` gives on the rows.

        Values come from the root, since no digits cancel in its squares.
        """
        d = len(kernel)

        def subtract_fit(columns: Array) -> Array:
            return get_targets(columns[..., d:]) - columns[..., :d] @ kernel

        shift, weight = lax.stop_gradient((self.mean, self.weight))
        weight = self.weight / replace_zeros(weight)
        mean = self.mean - shift
        level -= subtract_fit(shift)
        residual = subtract_fit(self.root.matrix)
        cross = self.root.matrix[:, :d].T @ residual
        squares = (residual**2).sum(0)
        if self.config.is_differentiable:
            covariance = keep_derivative(self.covariance)
            variance = keep_derivative(self.variance)
            products = subtract_fit(covariance)
            cross += products
            squares += get_targets(variance[d:]) - (
                kernel * (products + get_targets(covariance[:, d:]))
            ).sum(0)
        total = subtract_fit(mean) - weight * level
        cross += jnp.outer(shift[:d], total) - jnp.outer(mean[:d], level)
        return ResidualSums(cross, total, squares - level * (subtract_fit(mean) + total), weight)


def _sum_products(block: Block, with_covariance: bool) -> tuple[Any, ...]:
    """Return `count_weights`, and the sums of `w * z`, `w * z**2` and `w * outer(x, z)`."""
    columns = jnp.hstack([block.X, block.y])
    weighted = block.weights * columns
    products = block.X.T @ weighted if with_covariance else None
    return (
        count_weights(block.weights),
        sum_leading_axis(weighted),
        sum_leading_axis(weighted * columns),
        products,
    )


def count_weights(weights: Float[Array, "b 1"]) -> Float[Array, "3"]:
    """Return the total weight, and the numbers of positive and of negative weights."""
    return jnp.array([weights.sum(), *count_flags(weights > 0, weights < 0)], weights.dtype)


def check_weights(totals: Float[Array, "3"]) -> Int[Array, ""]:
    """Return the status for the sums of `count_weights`."""
    return first_failure(
        flag_status(~jnp.isfinite(totals[0]), Status.NON_FINITE),
        flag_status(totals[2] > 0, Status.NEGATIVE_WEIGHT),
        flag_status(totals[1] == 0, Status.NO_DATA),
    )


def _sum_symmetric_products(block: Block, with_covariance: bool) -> tuple[Any, ...]:
    """Like `_sum_products` but faster, and without a derivative at a weight of 0."""
    if not with_covariance:
        sums, squares = (
            jnp.concatenate([(block.weights * part**power).sum(0) for part in (block.X, block.y)])
            for power in (1, 2)
        )
        return count_weights(block.weights), sums, squares, None
    d = block.X.shape[1]
    roots = jnp.sqrt(block.weights)
    gram, y_squares = compute_gram(roots * block.X, roots, roots * block.y)
    products = jnp.hstack([gram[:, :d], gram[:, d + 1 :]])
    return (
        count_weights(block.weights),
        products[d],
        jnp.append(get_diagonal(gram)[:d], y_squares),
        products[:d],
    )


def sum_raw_products(dataset: Dataset, with_covariance: bool = True) -> tuple[Any, ...]:
    """Return `_sum_products` of all rows."""
    function = _sum_products if dataset.config.is_differentiable else _sum_symmetric_products
    size = None
    # Without a product of columns, a block needs no more rows than fit a cache.
    if not with_covariance and dataset.has_column_blocks:
        size = choose_chunk_size(
            len(dataset.X), scale_for_device(CACHE_ENTRIES // 4) // dataset.X.shape[1]
        )
    return dataset.sum_blocks(partial(function, with_covariance=with_covariance), size=size)


def find_scaling(dataset: Dataset, shares_unit: bool = False) -> Scaling:
    """Return an origin and units in which the rows' squares can be summed.

    If `shares_unit`, all columns of X take that of the largest.
    """
    origin = dataset.find_anchor()
    if not dataset.config.use_bias:
        origin = jax.tree.map(jnp.zeros_like, origin)
    scaling = Scaling(origin, jnp.ones_like(origin.high), jnp.ones(origin.high.shape[:-1]))
    if has_spare_digits() and FLOAT64 not in (dataset.X.dtype, dataset.y.dtype):
        return scaling
    largest = dataset.replace(scaling=scaling).sum_blocks(
        lambda block: jnp.append(jnp.abs(block.X).max(0), jnp.abs(block.y).max(0)), use_max=True
    )
    if shares_unit:
        d = dataset.X.shape[1]
        largest = largest.at[:d].set(largest[:d].max())
    return scaling._replace(unit=round_to_power_of_two(largest))


def compute_moments(dataset: Dataset, with_covariance: bool = True) -> Moments:
    """Compute the moments, without derivatives. A `GroupedDataset` gives one for each group."""
    dataset = dataset.replace(scaling=dataset.scaling or find_scaling(dataset))
    config = dataset.config
    limit = get_max(config.result_dtype)

    def center_sums(
        scaling: Scaling, totals: Array, sums: Array, squares: Array, products: Any
    ) -> Moments:
        mean = sums / totals[0] if config.use_bias else jnp.zeros_like(sums)
        squares /= totals[0]
        origin = scaling.origin.add_offset(mean * scaling.unit)
        variance = jnp.maximum(squares - mean**2, 0)
        is_in_range = (jnp.abs(origin.high) <= limit) & (jnp.sqrt(variance) * scaling.unit <= limit)
        status = first_failure(check_weights(totals), flag_status(~is_in_range, Status.NON_FINITE))
        covariance = (
            None
            if products is None
            else products / totals[0] - jnp.outer(mean[: len(products)], mean)
        )
        # LAPACK may never return from a NaN.
        weight, variance, covariance = fill_failed(
            status, (totals[0] * scaling.weight, variance, covariance), 0
        )
        # Without weight, the anchor serves the weights' derivatives, unless it is large padding.
        is_usable = jnp.abs(scaling.origin.high) < limit**0.5 * get_eps(config.result_dtype)
        origin = select_tree(
            status == 0, origin, select_tree(is_usable, scaling.origin, DoubleFloat(0, 0))
        )
        cancellation = jnp.where(variance > 0, squares / variance, 1)
        return Moments(
            config,
            origin,
            scaling.unit,
            variance,
            status,
            totals[1],
            weight,
            jnp.zeros_like(mean),
            covariance,
            cancellation=cancellation,
        )

    sums = sum_raw_products(dataset, with_covariance)
    return dataset.map_groups(center_sums)(dataset.scaling, *sums)


def differentiate_moments(dataset: Dataset, moments: Moments) -> Moments:
    """Give the `moments` of `dataset` their derivatives in X, y and the weights."""
    moments = moments.replace(config=dataset.config)
    if not dataset.config.is_differentiable:
        return moments
    weight = jnp.where(
        moments.weight > 0,
        moments.weight,
        1 / dataset.weight_unit,
    )
    dataset = dataset.replace(scaling=Scaling(moments.origin, moments.unit, weight))
    sums = sum_raw_products(dataset, moments.covariance is not None)
    sums = fill_failed(
        jnp.where(moments.status == Status.NO_DATA, 0, moments.status),
        jax.tree.map(keep_derivative, sums),
        0,
    )
    variance, covariance = jax.tree.map(jnp.add, (moments.variance, moments.covariance), sums[2:])
    return moments.replace(
        weight=moments.weight + weight * sums[0][..., 0],
        mean=sums[1],
        variance=variance,
        covariance=covariance,
    )


def normalize_moments(moments: Moments) -> tuple[Array, Array]:
    """Return the differentiable mean and variance of the scaled rows."""
    weight = replace_zeros(moments.weight)
    weight /= lax.stop_gradient(weight)
    mean = moments.mean / weight * moments.config.use_bias
    return mean, moments.variance / weight - mean**2


def compute_float32_moments(
    dataset: Dataset, with_covariance: bool = True
) -> tuple[Moments, Bool[Array, ""]]:
    """Compute the moments in a float32 pass, and return whether its range and digits sufficed.

    The mean and scale of a small sample set the origin and the units.
    """
    sample = compute_moments(dataset.sample_rows(MIN_BLOCK_ROWS), False).standardize_units()
    moments = compute_moments(
        dataset.scale_like(sample).replace(block_dtype=FLOAT32), with_covariance
    )
    # A column whose squares underflow still moves its mean, or shows in a product.
    is_constant = (moments.variance == 0) & (moments.origin - sample.origin == 0)
    if with_covariance:
        is_constant &= (moments.covariance == 0).all(0)
    is_accurate = (moments.variance > get_tiny(FLOAT32) / get_eps(FLOAT32)) & (
        moments.cancellation < 100
    )
    return moments, (is_accurate | is_constant).all() & (moments.status == 0)
