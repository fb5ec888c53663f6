"""What a `Posterior` holds, and the compiled functions of it."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from linreg_flax._src.inputs.labels import Labels
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.ridge import build_ridge_model, solve_ridge
from linreg_flax._src.linalg.root import ROUNDING_EPS, Root
from linreg_flax._src.online.triangle import (
    MIN_PIVOT,
    Triangle,
    get_max_rounding,
    split_value,
)
from linreg_flax._src.result import Fit, build_unscaled_fit
from linreg_flax._src.runtime.compute_dtype import with_compute_dtype
from linreg_flax._src.runtime.control import index_tree, invalidate_derivative, run_if
from linreg_flax._src.runtime.dataset import Config, Dataset
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import (
    adapt_tolerance,
    divide_or_zero,
    get_max,
    has_spare_digits,
    is_narrow,
    resolve_dtype,
    sqrt_or_zero,
)
from linreg_flax._src.runtime.packing import Packed
from linreg_flax._src.runtime.status import (
    NEEDS_FALLBACK,
    Status,
    fill_failed,
    first_failure,
    flag_invalid_hyperparameters,
    flag_status,
)
from linreg_flax._src.serialization import check_arrays, get_last_axes

# A direction that is only rounding lengthens the kernel by more than this fraction, or is harmless.
MAX_LENGTH_EXCESS = 1e-7
# From this many rows on, an update uses matrix products, unless the inflation passes these limits.
MIN_BATCH_ROWS = 32
MAX_NARROW_BATCH_INFLATION = 1e6
MAX_BATCH_INFLATION = 1e3


class StoredTriangle(struct.PyTreeNode):
    """A `Triangle` in the caller's floating type: the fields of `Posterior`.

    Attributes:
        upper, pivots, weight, mean: those of a `Triangle`, in twice the type's precision.
        scatter, noise, reach: its measures of scale, which need no more than the type's own.
        origin: its origin as the words of float64, or `None` without a bias.
        status: a `Status` code. The first failure stays, and makes every result NaN.
    """

    upper: DoubleFloat
    pivots: DoubleFloat
    scatter: Float[Array, "*batch d"]
    noise: Float[Array, "*batch d"] | None
    reach: Float[Array, "*batch k"]
    weight: DoubleFloat
    origin: UInt32[Array, "*batch d+k 2"] | None
    mean: DoubleFloat | None
    status: Int[Array, "*batch"]
    labels: Labels = struct.field(pytree_node=False, default=Labels())

    @classmethod
    def _from_arrays(cls, arrays: dict[str, Any], labels: Labels) -> Self:
        d, width = get_last_axes(arrays, "upper")
        shapes = {"upper": (d, width), "pivots": (d,), "scatter": (d,), "weight": (), "status": ()}
        shapes |= {"reach": (width - d,)}
        if arrays.keys() & {"origin", "mean"}:
            shapes |= {"origin": (width, 2), "mean": (width,)}
        fields: dict[str, Any] = dict(origin=None, mean=None, noise=None)
        return cls(
            **fields | check_arrays(arrays, labels, d, width - d, shapes, noise=(d,)), labels=labels
        )

    @property
    def _dtype(self) -> np.dtype:
        return self.scatter.dtype

    def _to_triangle(self) -> Triangle:
        upper = self.upper
        scatter, noise, reach = optax.tree.cast(
            (self.scatter, self.noise, self.reach), resolve_dtype(float)
        )
        origin = mean = jnp.zeros_like(upper.high[0], float)
        if self.origin is not None and self.mean is not None:
            origin, low = Packed(self.origin).split_digits()
            mean = self.mean.to_value() + (0 if low is None else low)
        pivots = self.pivots.to_value()
        weight = self.weight.to_value()
        lost = None
        if not has_spare_digits():
            errors = self.pivots - DoubleFloat(pivots, 0), self.weight - DoubleFloat(weight, 0)
            lost = lax.stop_gradient(jnp.append(*errors))
        return Triangle(
            upper,
            pivots,
            scatter,
            noise,
            reach,
            weight,
            origin,
            mean,
            lost,
        )


@partial(jax.jit, static_argnums=(0, 2, 3, 4, 5, 6))
def build_prior(
    kind: Any, alpha: Array, d: int, k: int, use_bias: bool, vector_target: bool, needs_rank: bool
) -> Any:
    zeros = partial(jnp.zeros, dtype=alpha.dtype)
    status = flag_invalid_hyperparameters(alpha)
    alpha = fill_failed(status, alpha, 1)
    extend = lambda high: DoubleFloat(high, jnp.zeros_like(high))  # noqa: E731
    min_pivot = MIN_PIVOT[alpha.dtype]

    def broadcast_pivots(alpha: Array) -> DoubleFloat:
        """The features' derivatives may cancel, so their sum needs the compute dtype."""
        return DoubleFloat.from_value(jnp.full(d, alpha.astype(float)), alpha.dtype)

    return kind(
        upper=extend(zeros((d, d + k))),
        pivots=with_compute_dtype(broadcast_pivots)(
            jnp.where(alpha < min_pivot, min_pivot + alpha, alpha)
        ),
        scatter=zeros(d),
        noise=zeros(d) if needs_rank else None,
        reach=zeros(k),
        weight=extend(zeros(())),
        origin=jnp.zeros((d + k, 2), jnp.uint32) if use_bias else None,
        mean=extend(zeros(d + k)) if use_bias else None,
        status=status,
        labels=Labels(vector_target=vector_target),
    )


def _rotate_rows(triangle: Triangle, dataset: Dataset, is_used: Bool[Array, "n"]) -> Triangle:
    """Add the rows one at a time, with zeros in place of those that are not `is_used`."""
    columns = dataset.join_columns()
    low = columns.low if any(bits is not None for bits in dataset.low_bits) else None
    rows = jnp.where(is_used[:, None], columns.high, 0), low, dataset.weights
    column_eps = jnp.array(dataset.config.get_column_eps())

    def add_row(triangle: Triangle, row: tuple[Array, Any, Any]) -> tuple[Triangle, None]:
        return triangle.with_row(*row, dataset.config.use_bias, column_eps), None

    if len(is_used) == 1:
        return add_row(triangle, index_tree(rows, 0))[0]
    return lax.scan(jax.checkpoint(add_row), triangle, rows)[0]


def update_posterior(
    dataset: Dataset, _: None, posterior: StoredTriangle, factor: DoubleFloat
) -> StoredTriangle:
    """Decay by `factor`, then add the rows. After a failure, rows are left out."""
    decay = factor.to_value()
    dataset = dataset.gather_rows().replace(weight_unit=1.0)
    dtype = posterior._dtype
    use_bias = posterior.origin is not None
    weights = dataset.get_weights()
    limit = get_max(dtype)
    is_finite = (jnp.abs(dataset.join_columns().high) <= limit).all(1)
    bad_decay = flag_status(~((decay >= 0) & (decay <= 1)), Status.INVALID_SETTING)
    status = first_failure(
        posterior.status,
        bad_decay,
        flag_status(~jnp.isfinite(weights) | (~is_finite & (weights > 0)), Status.NON_FINITE),
        flag_status(weights < 0, Status.NEGATIVE_WEIGHT),
    )
    is_used = is_finite & (status == 0)
    dataset = dataset.replace(weights=jnp.where(is_used, weights, 0))
    triangle = posterior._to_triangle().apply_decay(fill_failed(status, decay, 1), dtype)
    if len(weights) > 1 and has_spare_digits():  # Many rows are rounded only once.
        triangle = triangle._replace(upper=triangle.full_upper)
    rotate_rows = partial(_rotate_rows, triangle, dataset, is_used)
    if len(weights) < MIN_BATCH_ROWS or triangle.noise is not None:
        triangle = rotate_rows()
    else:
        triangle, is_accurate = triangle.with_batch(
            dataset,
            MAX_NARROW_BATCH_INFLATION
            if is_narrow(dtype)
            else adapt_tolerance(MAX_BATCH_INFLATION),
        )
        if dataset.config.omits_fallbacks:
            status = first_failure(status, flag_status(~is_accurate, NEEDS_FALLBACK))
        else:
            triangle = run_if(~is_accurate, rotate_rows, triangle)
    # At a decay of 0, the fit jumps unless these rows determine it.
    is_discontinuous = (decay == 0) & triangle.find_undetermined(dtype).any()
    invalid = invalidate_derivative(is_discontinuous, decay)
    upper, pivots, scatter, noise, reach, weight, origin, mean, lost = triangle
    pivots += invalid
    upper = jax.tree.map(lambda part: part + invalid.astype(part.dtype), upper)
    overflows = flag_status(~(jnp.maximum(pivots + scatter, weight) <= limit), Status.OUT_OF_RANGE)
    # Finite numbers in a failed element keep NaN out of the others' derivatives.
    pivots, scatter, weight = (jnp.where(x <= limit, x, 1) for x in (pivots, scatter, weight))
    sums = DoubleFloat.from_value(jnp.append(pivots, weight), dtype)
    if lost is not None:
        sums = DoubleFloat(sums.high, jnp.nan_to_num(lost))
    return posterior.replace(
        upper=upper if isinstance(upper, DoubleFloat) else split_value(upper, dtype),
        pivots=sums[:-1],
        scatter=scatter.astype(dtype),
        noise=optax.tree.cast(noise, dtype),
        reach=reach.astype(dtype),
        weight=sums[-1],
        origin=Packed.from_value(origin).words if use_bias else None,
        mean=DoubleFloat.from_value(mean, dtype) if use_bias else None,
        status=first_failure(status, overflows),
    )


@jax.jit
@with_compute_dtype
def build_posterior_fit(posterior: StoredTriangle, draw: tuple[Array, Array] | None = None) -> Fit:
    """The mean, or the sample that a `draw` of standard normals and a noise gives."""
    triangle = posterior._to_triangle()
    d = len(posterior.scatter)
    kernel = triangle.solve_upper(triangle.full_upper[:, d:])
    level = jnp.zeros_like(triangle.reach)
    if triangle.noise is not None:
        # After a decay, an undetermined direction keeps its last value instead.
        is_deficient = jnp.where(
            triangle.find_undetermined(posterior._dtype),
            (triangle.noise >= 0).all(),
            triangle.pivots < jnp.abs(triangle.noise),
        )
        needs_rank = is_deficient.any() & (posterior.status == 0)
        shortest = run_if(needs_rank, partial(_solve_shortest, triangle, posterior._dtype), kernel)
        # Where no direction is rounding, the triangle's own kernel is the shortest, and is finer.
        lengths = jnp.linalg.norm(lax.stop_gradient(jnp.stack([kernel, shortest])), axis=1)
        kernel = jnp.where(
            (lengths[0] > (1 + adapt_tolerance(MAX_LENGTH_EXCESS)) * lengths[1])[None],
            shortest,
            kernel,
        )
    status = first_failure(
        posterior.status, flag_status(~triangle.is_resolved(kernel), Status.OUT_OF_RANGE)
    )
    if draw is not None:
        normal, noise = (part.astype(float) for part in draw)
        status = first_failure(status, flag_invalid_hyperparameters(noise))
        normal *= jnp.atleast_2d(fill_failed(status, noise, 0))
        kernel += triangle.solve_upper(normal[1:] * lax.rsqrt(triangle.pivots)[:, None])
        level = divide_or_zero(normal[0], sqrt_or_zero(triangle.weight))
    config = Config(
        posterior._dtype, len(level), posterior.origin is not None, posterior.labels.vector_target
    )
    return build_unscaled_fit(
        config, DoubleFloat(triangle.origin, 0.0), triangle.mean, kernel, level, status
    )


def _solve_shortest(triangle: Triangle, dtype: np.dtype) -> Float[Array, "d k"]:
    """Return the shortest kernel, with the rank decided as in `fit_closed_form`."""
    assert triangle.noise is not None
    d, width = triangle.full_upper.shape
    # The floor of the pivots is no data. It is all that a constant column has.
    varies = jnp.pad(triangle.scatter > 0, (0, width - d), constant_values=True)
    upper = jnp.where(varies[None], triangle.full_upper + jnp.eye(d, width), 0)
    noise = jnp.abs(triangle.noise) + ROUNDING_EPS**2 * MIN_PIVOT[dtype]
    weighted = triangle.pivots[:, None] * upper
    matrix = jnp.pad(
        lax.stop_gradient(jnp.sqrt(triangle.pivots)[:, None] * upper), ((0, 1), (0, 0))
    )
    cutoffs = sqrt_or_zero(divide_or_zero(noise, triangle.scatter))[None]
    root = Root(
        matrix,
        jnp.int32(0),
        cutoffs,
        cutoffs.min(where=cutoffs > 0, initial=get_max_rounding()),
    )
    zeros = jnp.zeros(width)
    ones = jnp.ones(width)
    config = Config(dtype, width - d, use_bias=False, is_differentiable=True)
    moments = Moments(
        config,
        DoubleFloat(zeros, zeros),
        ones,
        (weighted * upper).sum(0),
        jnp.int32(Status.OK),
        count=jnp.array(jnp.inf, float),
        weight=ones[0],
        mean=zeros,
        covariance=upper[:, :d].T @ weighted,
        root=lax.stop_gradient(root),
        cancellation=ones,
    )
    return build_ridge_model(moments, solve_ridge(lax.stop_gradient(moments), zeros[0]), zeros[0])[
        0
    ]


def compute_variance(model: tuple[StoredTriangle, Array], rows: DoubleFloat) -> Float[Array, "..."]:
    """Return the variances of predictions.

    One that is too large for the dtype is its largest number.
    """
    posterior, noise = model
    triangle = posterior._to_triangle()
    d = len(posterior.scatter)
    status = first_failure(posterior.status, flag_invalid_hyperparameters(noise))
    gaps = (rows.high - triangle.origin[:d] + rows.low) - triangle.mean[:d]
    leverage = triangle.compute_leverage(gaps.reshape(-1, d)).reshape(*gaps.shape[:-1], 1)
    if posterior.origin is not None:
        leverage += divide_or_zero(1.0, triangle.weight)
    variance = leverage * jnp.broadcast_to(
        fill_failed(status, noise.astype(float), 0) ** 2, triangle.reach.shape
    )
    variance = fill_failed(status, jnp.minimum(variance, get_max(posterior._dtype)))
    return variance[..., 0] if posterior.labels.vector_target else variance
