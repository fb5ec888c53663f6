"""`Triangle`: a least-squares problem that takes one more row in O(d²), by Givens rotations.

The penalised scatter of the centred rows is `U.T @ diag(pivots) @ U`, with U unit upper triangular.
This is the R of their QR factorisation without its square roots, as W. M. Gentleman gave it. Unlike
the inverse that the Sherman-Morrison formula updates, it cannot lose its definiteness, and a
direction that is forgotten goes to 0 instead of infinity.
"""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float

from linreg_flax._src.linalg.moments import sum_raw_products
from linreg_flax._src.linalg.root import ROUNDING_EPS, compute_inflation, get_resolution
from linreg_flax._src.runtime.control import with_derivative_of
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    FLOAT64,
    adapt_range,
    adapt_tolerance,
    compute_cholesky,
    divide_or_zero,
    get_diagonal,
    get_eps,
    has_spare_digits,
    invert_upper,
)

# Forgetting stops at this much information. A pair of float32 still has all its digits there, and
# in float64 a derivative can still divide by its square.
MIN_PIVOT = {FLOAT32: 1e-30, FLOAT64: 1e-120}
# It also stops at this share of a column's own scatter, which is a condition number of 1e10. Below
# that, rounding would show in the variance of a prediction.
MIN_PIVOT_SHARE = 1e-20
# A pair of float32 is rounded by 2e-15, which adds up as the square root of the number of steps.
# What remains of an entry after elimination is taken for rounding below the first share of its
# column's spread times that root, and at most the second. Float32 columns hold nothing below the
# second, and always use it.
ROUNDING_PER_STEP = 3e-14
MAX_ROUNDING = 1e-11
# A pivot of this many times the summed squares of such entries changes by 1e-4 if they count.
MIN_PIVOT_RATIO = 1e4
# Stands in for a total weight of 0 beside a row of size 1. It is far below `MIN_PIVOT`.
VANISHING_WEIGHT = 1e-140
# Where the terms of a prediction are this many times y, such an entry moves it by 1e-3 of y.
MAX_CANCELLATION = 1e8
# In float32, the kernel has a relative error of up to 1e-3 at this sum of scatters over pivots.
MAX_COARSE_INFLATION = 5e8
# A singular precision gains about 1e-14 of its diagonal. A direction that is this flat beside the
# prior's diagonal has nothing else.
MAX_PRIOR_INFLATION = 1e11


def get_max_rounding() -> float:
    return max(MAX_ROUNDING, get_resolution())


class Triangle(NamedTuple):
    """In the compute dtype.

    Attributes:
        upper: U without its diagonal, and beside it `U @ kernel`. If this is a stored pair,
            `with_row` converts a row at a time, in cache, which saves three passes over it.
        scatter: each feature's weighted sum of squares about its mean.
        noise: the pivots that the rounding of the entries alone may have made. It is `None` if
            every feature has a prior, and is negated once any row has decayed.
        reach: how far each target has ever been from its mean.
        weight: that of all rows.
        origin, mean: the mean of x and then y is `origin + mean`. Each entry of the origin is one
            that some row had, so that a column which stays constant comes out as exactly that.
            While `weight` is 0, `mean` is the sum of `w * row`, which carries only a derivative.
        lost: in float32, what rounding has taken from the pivots and then the weight. Every sum is
            then compensated, since the errors of many rows would otherwise add up.
    """

    upper: Float[Array, "d d+k"] | DoubleFloat
    pivots: Float[Array, "d"]
    scatter: Float[Array, "d"]
    noise: Float[Array, "d"] | None
    reach: Float[Array, "k"]
    weight: Float[Array, ""]
    origin: Float[Array, "d+k"]
    mean: Float[Array, "d+k"]
    lost: Float[Array, "d+1"] | None = None

    @property
    def full_upper(self) -> Float[Array, "d d+k"]:
        return self.upper.to_value() if isinstance(self.upper, DoubleFloat) else self.upper

    def apply_decay(self, decay: Float[Array, ""], dtype: np.dtype) -> Triangle:
        """With every weight scaled, the prior's too. Where a pivot is held up, U stays as it is,
        and so the kernel keeps its last value in a direction that only faded rows show."""
        scatter = decay * self.scatter
        min_pivot = MIN_PIVOT[dtype]

        def decay_value(value: Array, floor: Array | float) -> Array:
            floor = jnp.minimum(value, floor)
            # At a decay of 0, the floor stands in for the scaled value, and takes its derivative.
            held = lax.stop_gradient(floor) + jnp.where(decay == 0, decay * value, 0)
            return jnp.where(decay * value >= floor, decay * value, held)

        pivots = decay_value(
            self.pivots, jnp.maximum(adapt_tolerance(MIN_PIVOT_SHARE) * scatter, min_pivot)
        )
        if (noise := self.noise) is not None:
            noise = lax.stop_gradient(jnp.where(decay < 1, -decay * jnp.abs(noise), noise))
        return self._replace(
            pivots=pivots,
            scatter=scatter,
            noise=noise,
            lost=None if self.lost is None else lax.stop_gradient(decay) * self.lost,
            weight=decay_value(self.weight, min_pivot),
            mean=self.mean * jnp.where(self.weight > 0, 1, decay),
        )

    def with_row(
        self,
        row: Float[Array, "d+k"],
        low: Array | None,
        weight: Float[Array, ""],
        use_bias: bool,
        column_eps: Float[Array, "#d"],
    ) -> Triangle:
        """Add `row + low`, which is x and then y."""
        d = len(self.pivots)
        total = self.weight + weight
        origin = self.origin
        mean = self.mean
        step = row - self.origin
        if low is not None:
            step += low
        weight_error = self.weight - total + weight
        gap = step - mean
        step_count = divide_or_zero(total, weight)
        is_first = use_bias & (self.weight == 0) & (weight > 0)
        if use_bias:  # Welford's update: the scatter gains `weight * kept * gap gapᵀ`.
            # Earlier rows of weight 0 have derivatives. They join the first row of positive weight
            # as the limit of a vanishing total weight.
            size = lax.stop_gradient(jnp.abs(step).max()).clip(1, adapt_range(1e50))
            vanishing = jnp.where(is_first, adapt_range(VANISHING_WEIGHT) / size**2, 0)
            mean = jnp.where(is_first, mean / jnp.where(is_first, vanishing, 1), mean)
            gap = step - mean
            kept = jnp.where(total > 0, divide_or_zero(self.weight + vanishing, total), 1)
            pull = kept * gap - lax.stop_gradient(jnp.where(is_first, kept * gap, 0))
            from_origin = jnp.where(
                total > 0, mean + divide_or_zero(weight, total) * gap, mean + weight * step
            )
            from_row = row - lax.stop_gradient(row) - pull + (0 if low is None else low)
            is_nearer = (jnp.abs(from_row) < jnp.abs(from_origin)) & (weight > 0) | is_first
            # Repeated values tie. Fusions that each compared again could round a tie differently.
            is_nearer = lax.optimization_barrier(is_nearer)
            origin = lax.stop_gradient(jnp.where(is_nearer, row, origin))
            mean = jnp.where(is_nearer, from_row, from_origin)
            weight = weight * kept
            gap = jnp.where(total > 0, gap, step)
            if self.lost is not None:
                moved = lax.stop_gradient(jnp.where(total > 0, origin + mean, origin))
                mean -= moved - origin
                origin = moved
        scatter = lax.stop_gradient(self.scatter + weight * gap[:d] ** 2)
        y_gap = jnp.where((weight > 0) & ~is_first, abs(gap[d:]), 0)
        reach = lax.stop_gradient(jnp.maximum(self.reach, y_gap))
        spread = divide_or_zero(scatter, total) + gap[:d] ** 2 + mean[:d] ** 2
        rounding = jnp.minimum(
            adapt_tolerance(ROUNDING_PER_STEP) ** 2 * step_count, get_max_rounding() ** 2
        )
        is_float32 = column_eps >= get_eps(FLOAT32)
        rounding = jnp.where(is_float32, get_max_rounding() ** 2, rounding)
        threshold = lax.stop_gradient(rounding * spread)
        if not has_spare_digits():  # Such entries may be real, and a large pivot absorbs them.
            threshold *= self.pivots < MIN_PIVOT_RATIO * total * threshold

        def rotate_row(
            carry: tuple[Array, Array, Array], row_inputs: tuple[Any, ...]
        ) -> tuple[Any, Any]:
            j, rest, weight = carry
            stored, pivot, threshold = row_inputs
            upper = stored.to_value() if is_stored else stored
            entry = lax.dynamic_index_in_dim(rest, j, keepdims=False, allow_negative_indices=False)
            # Over a pivot that has faded, the rounding of collinear columns would be a huge slope.
            entry -= lax.stop_gradient(jnp.where(entry * entry < threshold, entry, 0))
            grown = pivot + weight * entry * entry
            cosine = pivot / grown
            sine = weight * entry / grown
            carry = j + 1, rest - entry * upper, weight * cosine
            upper = jnp.where(columns > j, cosine * upper + sine * rest, 0)
            if is_stored:  # Without the barrier, XLA would rotate once for each half of the pair.
                upper = split_value(lax.optimization_barrier(upper), stored.high.dtype)
            if self.lost is not None:
                low = (stored.high - upper.high) + (stored.low + sine * carry[1])
                low = jnp.where((columns > j) & (cosine > 1 / 2), low, 0)
                upper = DoubleFloat(upper.high, lax.stop_gradient(low))
            return carry, (upper, grown, weight, pivot - grown + weight * entry * entry)

        is_stored = isinstance(self.upper, DoubleFloat)
        columns = jnp.arange(len(gap), dtype=jnp.int32)
        start = jnp.int32(0), gap, weight
        inputs = self.upper, self.pivots, threshold
        upper, pivots, weights, pivot_errors = lax.scan(rotate_row, start, inputs)[1]
        if (lost := self.lost) is not None:
            lost = lax.stop_gradient(lost + jnp.append(pivot_errors, weight_error))
            sums = DoubleFloat(jnp.append(pivots, total), 0.0).add_offset(lost)
            pivots = sums.high[:d]
            total = sums.high[d]
            lost = lax.stop_gradient(sums.low)
        if (noise := self.noise) is not None:
            # The weight that remains at a pivot is near 0 for an extreme row, which adds no noise.
            errors = ROUNDING_EPS * column_eps * jnp.minimum(jnp.abs(row[:d]), jnp.abs(gap[:d]))
            stored_errors = (
                jnp.where(is_float32, get_max_rounding(), adapt_tolerance(ROUNDING_PER_STEP))
                * gap[:d]
            )
            added = weights * errors**2 + weight * stored_errors**2
            noise = lax.stop_gradient(noise + jnp.where(noise < 0, -added, added))
        return Triangle(upper, pivots, scatter, noise, reach, total, origin, mean, lost)

    def with_batch(
        self, dataset: Dataset, max_inflation: float
    ) -> tuple[Triangle, Bool[Array, ""]]:
        """Add many rows by matrix products and Cholesky, and return whether that kept enough
        digits."""
        d, width = self.full_upper.shape
        use_bias = dataset.config.use_bias
        total = self.weight + dataset.get_weights().sum()
        origin = lax.stop_gradient(
            jnp.where(use_bias & (total > 2 * self.weight), dataset.find_anchor().high, self.origin)
        )
        dataset = dataset.measure_from(origin)
        _, sums, _, products = sum_raw_products(dataset)
        gap = self.origin - origin
        # The old rows' sums move to the new origin, and all are centered at the end.
        old_sum = self.mean * jnp.where(self.weight > 0, self.weight, 1)
        mean = divide_or_zero(old_sum + self.weight * gap + sums, total) * use_bias
        added = products + jnp.outer(gap[:d], old_sum + self.weight * gap)
        added += jnp.outer(old_sum[:d], gap + self.mean * (self.weight > 0))
        centering = total * jnp.outer(mean[:d], mean)
        upper = self.full_upper + jnp.eye(d, width)
        matrix = upper[:, :d].T @ (self.pivots[:, None] * upper) + added - centering
        constant = lax.stop_gradient(matrix)
        squares = get_diagonal(constant + lax.stop_gradient(centering))
        is_accurate = (
            (
                compute_inflation(invert_upper(compute_cholesky(constant[:, :d])), squares)
                <= max_inflation
            )
            & (get_diagonal(constant) > 0).all()
            & (total > self.weight)
        )
        matrix = jnp.where(is_accurate, matrix, jnp.eye(d, width))
        root = jnp.linalg.cholesky(matrix[:, :d], upper=True)
        diagonal = get_diagonal(root)
        root = jnp.hstack([root, invert_upper(root).T @ matrix[:, d:]])
        _, y, weights, *_ = dataset.read_block()
        reach = jnp.maximum(self.reach, jnp.where(weights > 0, jnp.abs(y - mean[d:]), 0).max(0))
        scatter, reach = lax.stop_gradient(
            (self.scatter + jnp.maximum(get_diagonal(added - centering), 0), reach)
        )
        upper = jnp.triu(root / diagonal[:, None], 1)
        return Triangle(
            upper if self.lost is None else DoubleFloat.from_value(upper, upper.dtype),
            diagonal**2,
            scatter,
            None,
            reach,
            total,
            origin,
            mean,
            optax.tree.zeros_like(self.lost),
        ), is_accurate

    def solve_upper(self, right: Float[Array, "d m"]) -> Float[Array, "d m"]:
        """`inverse(U) @ right`."""
        upper = self.full_upper[:, : len(self.pivots)]
        return lax.linalg.triangular_solve(upper, right, left_side=True, unit_diagonal=True)

    def find_undetermined(self, dtype: np.dtype) -> Bool[Array, "d"]:
        """Return which pivots are held at their floor, since no row or prior determines them."""
        return self.pivots <= 2 * jnp.maximum(
            adapt_tolerance(MIN_PIVOT_SHARE) * self.scatter, MIN_PIVOT[dtype]
        )

    def compute_whitener(self) -> Float[Array, "d d"]:
        """Return W, for which `W @ W.T` is the inverse of the penalized scatter."""
        return self.solve_upper(jnp.diag(lax.rsqrt(self.pivots)))

    def is_improper(self, dtype: np.dtype) -> Bool[Array, ""]:
        """Return whether some direction has neither a prior nor data, and so no density."""
        upper = self.full_upper[:, : len(self.pivots)]
        prior = self.pivots + self.pivots @ upper**2 - (1 + 8 * get_eps(dtype)) * self.scatter
        is_singular = (self.compute_whitener() ** 2).sum(1) @ jnp.maximum(
            prior, 0
        ) > adapt_tolerance(MAX_PRIOR_INFLATION)
        return (
            is_singular
            | self.find_undetermined(dtype).any()
            | (self.noise is not None and (self.pivots < self.noise).any())
        )

    def is_resolved(self, kernel: Float[Array, "d k"]) -> Bool[Array, ""]:
        """Whether the kernel stands clear of rounding. Only a vanishing penalty lets it fail."""
        terms = divide_or_zero(self.scatter, self.weight)[:, None] * kernel**2
        # If y never varied, the kernel comes from the prior's mean alone.
        is_resolved = (
            (jnp.sqrt(terms.sum(0)) <= adapt_tolerance(MAX_CANCELLATION) * self.reach)
            | (self.reach == 0)
        ).all()
        if has_spare_digits():
            return is_resolved
        # A pivot that nothing determines, or that has faded to its floor, is exempt.
        inflations = self.scatter / self.pivots
        is_exempt = self.find_undetermined(FLOAT32) & (
            (inflations * adapt_tolerance(MIN_PIVOT_SHARE) < 4)
            | (self.pivots < MIN_PIVOT[FLOAT32] ** 0.5)
        )
        is_exempt |= self.noise is not None and self.pivots < jnp.abs(self.noise)
        return is_resolved & (jnp.where(is_exempt, 0, inflations).sum() <= MAX_COARSE_INFLATION)

    def compute_leverage(self, gaps: Float[Array, "n d"]) -> Float[Array, "n"]:
        """`gap @ inverse(scatter + penalty) @ gap`, for each row's gap from the mean."""
        upper = self.full_upper[:, : len(self.pivots)]
        entries = lax.linalg.triangular_solve(upper, gaps, left_side=False, unit_diagonal=True)
        return (entries * entries / self.pivots[None]).sum(1)


def split_value(value: Float[Array, "*shape"], dtype: np.dtype) -> DoubleFloat:
    """`DoubleFloat.from_value`, rounded on the bits, which XLA's CPU backend does three times as
    fast."""
    if dtype == value.dtype:
        return DoubleFloat.from_value(value, dtype)
    fixed = lax.stop_gradient(value)
    last_bit = 2 ** (52 - 23)
    bits = (lax.bitcast_convert_type(fixed, jnp.int64) + last_bit // 2) & -last_bit
    high = lax.bitcast_convert_type(bits, FLOAT64)
    pair = DoubleFloat(high.astype(dtype), (fixed - high).astype(dtype))
    return with_derivative_of(partial(DoubleFloat.from_value, dtype=dtype), pair, value)
