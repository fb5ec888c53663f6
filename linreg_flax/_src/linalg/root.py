"""Square roots of a covariance: a few rows whose Gram matrix equals it.

A covariance resolves singular values down to √eps of the largest, and a root from
Householder QR down to eps. QR costs about five Gram passes, so it is the fallback where Cholesky
loses too many digits.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.linalg.moments import Moments, compute_moments, find_scaling
from linreg_flax._src.runtime.control import apply_fallback
from linreg_flax._src.runtime.dataset import Block, Dataset
from linreg_flax._src.runtime.groups import GroupedDataset
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    FLOAT64,
    adapt_tolerance,
    compute_cholesky,
    divide_or_zero,
    get_eps,
    has_spare_digits,
    invert_upper,
    is_narrow,
    replace_zeros,
)
from linreg_flax._src.runtime.status import NEEDS_FALLBACK, fill_failed, flag_status
from linreg_flax._src.runtime.tuning import (
    RUN_LENGTH,
    scale_for_device,
)

# A computed column is off by about 2 eps, so singular values under 16 eps of the largest are
# rounding.
ROUNDING_EPS = 16.0
# Cholesky magnifies rounding by its inflation, `1 + sum(VIF - 1)` over the variance inflation
# factors. The first limit keeps six digits for a float32 result from float64. The second loses two
# digits of a result that has the compute dtype.
MAX_NARROW_INFLATION = 1e9
MAX_INFLATION = 1e2
# A residual variance that is found by subtraction keeps five digits down to this many eps of y's.
MIN_RESIDUAL_EPS = 1e7
# Rounding is relative to each entry, so a column far from 0 is coarse for its deviation. The rank
# cutoff rises with that only this far, since such columns are as often exact, like timestamps.
MAX_OFFSET_CUTOFF = 1e-10
# A relative singular value above this is 16 times what rounding to float32 could make.
CLEAR_SINGULAR_VALUE = 16 * ROUNDING_EPS * get_eps(FLOAT32)
# Rows with a smaller share of the weight move no prediction by 1e-6, and need not be resolved.
NEGLIGIBLE_WEIGHT = 1e-12
# QR takes this many rows at a time, or more for many columns. Its error grows with their number.
QR_BLOCK_ROWS = 2048


class Root(NamedTuple):
    """A root and what is known about its accuracy. It has no derivatives.

    Attributes:
        matrix: Rows of X and then y. Unless the data is wide, the last row holds each target's
            residual norm.
        min_rank: A rank that X has beyond doubt, even if extreme rows hide it.
        cutoffs: For each column, the relative singular value that the rounding of its entries may
            have made. A second row also allows for the coarser rounding at a large offset.
        resolution: The same for the rounding of all arithmetic so far.
    """

    matrix: Float[Array, "m d+k"]
    min_rank: Int[Array, ""]
    cutoffs: Float[Array, "#2 #d"]
    resolution: Float[Array, ""]


def get_resolution() -> float:
    """Return the least relative singular value that one factorization tells from 0."""
    return ROUNDING_EPS * get_eps(float)


def get_step_error() -> float:
    """Return the error that each block or merge adds to a root's resolution, as a random walk.

    Float64 can afford the same margin as in `get_resolution`. Float32 takes the typical error.
    """
    return get_resolution() if has_spare_digits() else get_eps(float)


def get_max_inflation(result_dtype: np.dtype) -> float:
    return MAX_NARROW_INFLATION if is_narrow(result_dtype) else MAX_INFLATION


def count_clear_directions(values: Float[Array, "... m"], largest: Array) -> Int[Array, "..."]:
    """Count the eigenvalues of a Gram matrix that stand clear of its rounding and of the data's."""
    cutoff = max(CLEAR_SINGULAR_VALUE**2, ROUNDING_EPS * get_resolution())
    return (values > cutoff * largest).sum(-1, dtype=np.int32)


def triangularize_rows(rows: Float[Array, "n d+k"], d: int) -> Float[Array, "d+1 d+k"]:
    """Reduce more than d rows to d triangular ones and a row of residual norms, by QR."""
    if rows.shape[1] > 2 * d + 1:  # A triangle of many targets would cost more than all the rest.
        basis, triangle = jnp.linalg.qr(rows[:, :d])
        explained = basis.T @ rows[:, d:]
        residual = jnp.linalg.norm(rows[:, d:] - basis @ explained, axis=0)
        return jnp.block([[triangle, explained], [jnp.zeros(d), residual]])
    triangle = jnp.linalg.qr(rows, mode="r")
    return (
        triangle
        if len(triangle) == d + 1
        else jnp.vstack([triangle[:d], jnp.linalg.norm(triangle[d:], axis=0)])
    )


def triangularize_in_tree(rows: Float[Array, "n d"]) -> Float[Array, "d d"]:
    """Return the triangle of a QR factorization, with an error that hardly grows with n."""
    d = rows.shape[1]
    size = max(QR_BLOCK_ROWS, 8 * d)
    while len(rows) > size:
        blocks = jnp.pad(rows, ((0, -len(rows) % size), (0, 0))).reshape(-1, size, d)
        rows = lax.map(partial(jnp.linalg.qr, mode="r"), blocks).reshape(-1, d)
    return jnp.linalg.qr(rows, mode="r")


def reduce_to_triangle(
    dataset: Dataset, get_rows: Callable[[Block], Array], d: int, k: int
) -> Float[Array, "d+1 d+k"]:
    """Triangularize `get_rows(block)` over all blocks and devices."""
    size = max(scale_for_device(QR_BLOCK_ROWS), 4 * d)
    size = size if dataset.subset is None else min(size, max(RUN_LENGTH, 4 * d))

    def add_block(triangle: Array, block: Block) -> Array:
        # Without the flat barrier, XLA would copy all of X to the column-major layout of QR.
        rows = lax.optimization_barrier(get_rows(block).ravel()).reshape(-1, d + k)
        return triangularize_rows(jnp.vstack([triangle, rows]), d)

    triangle = dataset.reduce_blocks(add_block, jnp.zeros((d + 1, d + k)), size)
    return (
        triangularize_rows(dataset.stack_devices(triangle), d) if dataset.config.axes else triangle
    )


def compute_inflation(
    whitener: Float[Array, "d d"], squares: Float[Array, "d"]
) -> Float[Array, ""]:
    """Return `1 + sum(VIF - 1)`, given the inverse Cholesky factor and the columns' uncentered
    squares."""
    return 1 + (whitener**2 * squares[:, None] - jnp.diag(squares > 0)).sum()


def build_root(dataset: Dataset, moments: Moments, matrix: Array, min_rank: Any) -> Root:
    cutoffs = ROUNDING_EPS * jnp.array([dataset.config.get_column_eps()])
    if min(dataset.config.column_eps) < get_eps(FLOAT32):
        offset = jnp.abs(divide_or_zero(moments.origin.high, moments.deviation))[
            : dataset.X.shape[1]
        ].max()
        offset *= dataset.X.dtype == FLOAT64 and dataset.low_bits[0] is None
        cutoffs = jnp.vstack(
            [
                cutoffs,
                jnp.maximum(cutoffs, jnp.minimum(2 * get_eps(float) * offset, MAX_OFFSET_CUTOFF)),
            ]
        )
    resolution = jnp.maximum(
        get_step_error() * jnp.sqrt(moments.count / RUN_LENGTH), get_resolution()
    )
    return Root(
        fill_failed(moments.status, matrix, 0),
        jnp.where(moments.status == 0, min_rank, 0).astype(np.int32),
        cutoffs,
        resolution,
    )


def attach_qr_root(dataset: Dataset, moments: Moments) -> Moments:
    """Return `moments` with a root that is accurate at any conditioning, from more passes."""
    min_rank = _find_min_rank(dataset, moments)
    if moments.shares is not None:
        # The rows are read again, so that they are not kept in memory for this rare branch.
        return _attach_rows(dataset, moments, min_rank)
    bias = int(dataset.config.use_bias)

    def get_rows(block: Block) -> Array:
        return jnp.sqrt(block.weights) * jnp.hstack(
            [jnp.ones((len(block.X), bias)), block.X, block.y]
        )

    # A leading column of ones removes the rounding error of the mean.
    triangle = reduce_to_triangle(
        dataset.scale_like(moments), get_rows, bias + dataset.X.shape[1], dataset.y.shape[1]
    )
    offset = fill_failed(moments.status, triangle[0, 1:] / triangle[0, 0], 0) if bias else 0
    root = build_root(dataset, moments, triangle[bias:, bias:], min_rank)
    return moments.replace(origin=moments.origin.add_offset(offset * moments.unit), root=root)


def attach_root(dataset: Dataset, moments: Moments) -> Moments:
    """Return `moments` with a root that serves when the rows are gone: by Cholesky, or else by
    QR."""
    if moments.shares is not None:
        return moments
    d = moments.feature_count
    triangle = compute_cholesky(moments.covariance[:, :d])
    varies = moments.variance[:d] > 0
    whitener = invert_upper(triangle)
    inflation = compute_inflation(whitener, (moments.variance * moments.cancellation)[:d])
    explained = whitener.T @ moments.covariance[:, d:]
    residual = moments.variance[d:] - (explained**2).sum(0)
    min_residual = (
        adapt_tolerance(MIN_RESIDUAL_EPS)
        * get_eps(float)
        * inflation
        * (moments.variance * moments.cancellation)[d:]
    )
    is_accurate = (inflation <= get_max_inflation(moments.config.result_dtype)) & (
        residual >= min_residual
    ).all()
    matrix = jnp.block([[triangle * varies, explained], [jnp.zeros(d), jnp.sqrt(residual)]])
    if dataset.config.omits_fallbacks:
        moments = moments.with_failure(moments.status, flag_status(~is_accurate, NEEDS_FALLBACK))
        return moments.replace(root=build_root(dataset, moments, matrix, varies.sum()))
    by_cholesky = moments.replace(root=build_root(dataset, moments, matrix, varies.sum()))
    if dataset.subset is not None:  # In a small batch, easy groups must not lengthen the loop.
        dataset = dataset.replace(subset=(*dataset.subset[:2], dataset.subset[2] * ~is_accurate))
    return apply_fallback(~is_accurate, lambda: attach_qr_root(dataset, moments), by_cholesky)


def compute_group_moments(groups: GroupedDataset) -> Moments:
    """Return each group's moments with a root. An invalid id fails every group."""
    stack = compute_moments(groups).with_failure(groups.check_ids(groups.config.group_count))
    return jax.vmap(lambda group, moments: attach_root(groups.select_group(group), moments))(
        jnp.arange(len(stack.status)), stack
    )


def summarize_rows(dataset: Dataset) -> Moments:
    """Return moments with the covariance, or with the centered rows if they are wide."""
    if not dataset.is_wide:
        return compute_moments(dataset)
    dataset = dataset.gather_rows()
    scaling = find_scaling(dataset, shares_unit=True)  # Products of rows sum over the columns.
    moments = compute_moments(dataset.replace(scaling=scaling), False)
    return _attach_rows(dataset, moments, jnp.zeros(()))


def _attach_rows(dataset: Dataset, moments: Moments, min_rank: Array) -> Moments:
    """Use the centered, weighted rows of wide data as its root."""
    X, y, shares = fill_failed(
        moments.status, dataset.gather_rows().scale_like(moments).read_block()[:3], 0
    )
    roots = jnp.sqrt(shares)
    root = build_root(dataset, moments, jnp.zeros(()), min_rank)
    return moments.replace(
        root=root._replace(matrix=jnp.hstack([roots * X, roots * y])), shares=shares
    )


def compute_mean_logarithms(dataset: Dataset) -> Float[Array, "d"]:
    """Return the mean logarithm of each column's nonzero magnitudes, which ignores a few
    extremes."""

    def sum_logarithms(block: Block) -> Array:
        return jnp.stack([jnp.log(replace_zeros(jnp.abs(block.X))), block.X != 0], 1).sum(0)

    logarithms, counts = dataset.sum_blocks(sum_logarithms)
    return logarithms / replace_zeros(counts)


def _find_min_rank(dataset: Dataset, moments: Moments) -> Int[Array, ""]:
    """Return the clear rank of X after balancing its rows and columns.

    One row of 1e9 makes all columns look collinear, though the other rows tell them apart. Rounding
    is relative to each entry, so no scaling of rows or columns turns it into rank.
    """
    dataset = dataset.replace(scaling=None)
    dataset = dataset.gather_rows() if dataset.is_wide and moments.shares is not None else dataset

    logarithms = compute_mean_logarithms(dataset)

    def compute_balanced_gram(block: Block) -> Array:
        X = jnp.pad(
            block.X * jnp.exp(-logarithms),
            ((0, 0), (0, int(dataset.config.use_bias))),
            constant_values=1,
        )
        X /= jnp.abs(X).sum(1, keepdims=True)
        X = jnp.where((block.weights > NEGLIGIBLE_WEIGHT * moments.weight) & jnp.isfinite(X), X, 0)
        return X.T @ X if moments.shares is None else X @ X.T

    gram = (
        dataset.sum_blocks(compute_balanced_gram)
        if moments.shares is None
        else compute_balanced_gram(dataset.read_block())
    )
    values = lax.linalg.eigh(gram, symmetrize_input=False)[1]
    return count_clear_directions(values, values[-1]) - dataset.config.use_bias
