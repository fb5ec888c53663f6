"""An approximate inverse of H, from a sketch of the rows.

Descent is slow on correlated columns: a rate that is stable along the steepest direction barely
moves along the flattest. Once the gradient is multiplied by H's inverse, all are equally steep.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.linalg.factorization import MAX_COARSE_CONDITION
from linreg_flax._src.linalg.rank import exceeds_rounding
from linreg_flax._src.linalg.root import ROUNDING_EPS, get_resolution
from linreg_flax._src.runtime.dataset import Block
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    FLOAT64,
    adapt_tolerance,
    get_eps,
    has_spare_digits,
    sqrt_or_zero,
)
from linreg_flax._src.runtime.status import fill_failed
from linreg_flax._src.runtime.tuning import ceil_divide
from linreg_flax._src.solvers.sgd.objective import Objective, Params
from linreg_flax._src.solvers.sgd.shuffle import fold_in, hash_bits

# A sketch of s rows changes each singular value by a factor within `1 ± sqrt(p / s)`: here 0.35.
ROWS_PER_COLUMN = 8
# Each row is spread over this many rows of the sketch. With one, two rare rows could be added
# together, and the direction that tells them apart would be lost.
SPREAD = 16
# Past this many columns, nothing of size p × p is formed. The sketch has the fewest rows, and only
# the steeper half of their directions is whitened, since the rest is mostly noise.
MAX_DENSE_COLUMNS = 1024
MIN_SKETCH_ROWS = 512
# Those directions are subtracted, which leaves errors of eps times the top curvature. The others
# count as at least this many times steeper.
CANCELLATION_MARGIN = 4e4
# The sketch's singular vectors mix neighbouring directions. So its cutoff is half of the closed
# form's, and is not scaled by the largest singular value: all that the closed form keeps is kept.
SKETCH_ROUNDING_EPS = ROUNDING_EPS / 2
# The upper quartile of a column's magnitudes is this many times under its deviation only if a few
# rows are extreme. Float32 entries far from zero are as often exact, like years, so size has a cap.
SIZE_PER_TYPICAL = 100.0
MAX_FLOAT32_SIZE = 1.0
MAX_FLOAT64_SIZE = 500.0
# Ordinary entries this far below their column's deviation keep under three digits once centred.
MIN_ENTRY_SIZE = SIZE_PER_TYPICAL * 1e3 * get_eps(FLOAT64)
# Up to this many targets with ridges of their own, a basis for each costs no more than sharing.
MAX_SEPARATE_TARGETS = 4
# An SVD resolves the roots of penalties to eps of the largest. So one set of axes serves ridges up
# to this many times the one that it was made for, with four digits to spare.
RIDGE_SPAN = 1e24

# The sizes of a column's entries come from this many rows.
SAMPLE_ROWS = 512

# A whitener's `basis`, `gains` and `rest`, and the largest and least curvatures that it saw.
type Inverse = tuple[Array, Array, Array | None, Array, Array]


class Whitener(NamedTuple):
    """The matrix `diag(rest) + basis @ diag(gains) @ basis.T`, which is near H's inverse.

    Targets with ridges of their own have a column of `gains` each. Where no basis suits them all,
    the first three fields are stacked by target instead.

    Attributes:
        rest: `None` if the basis is all of the sketch's singular vectors.
        max_curvature, condition: H's largest eigenvalue, and the ratio of the sketch's singular
            values.
        noise: for each column, the curvature that the rounding of its entries may have made.
        is_unresolved: whether extreme rows or ridges may have rounded a direction away.
    """

    basis: Float[Array, "*k p r"]
    gains: Float[Array, "*k r #k"]
    rest: Float[Array, "*k p 1"] | None
    max_curvature: Float[Array, ""]
    condition: Float[Array, ""]
    noise: Float[Array, "p #k"]
    is_unresolved: Bool[Array, ""]

    def __call__(self, gradient: Params) -> Params:
        is_stacked = self.basis.ndim == 3
        gradient = gradient.T[..., None] if is_stacked else gradient
        along = self.basis @ (self.gains * (gradient.mT @ self.basis).mT)
        along = along if self.rest is None else self.rest * gradient + along
        return along[..., 0].T if is_stacked else along

    @property
    def damping(self) -> Float[Array, "p #k"]:
        """What to add to H's diagonal where no basis leaves out the directions of rounding.

        It only attenuates those directions, so it takes the larger cutoff, relative to
        `max_curvature`.
        """
        return self.noise * (0 if self.rest is None else self.max_curvature)

    def compute_row_norms(self, Z: Float[Array, "b p"]) -> Float[Array, "b 1"]:
        """Each row's whitened square, for the target where it is largest. This needs a `rest`."""

        def apply_to_target(parts: tuple[Any, ...]) -> Float[Array, "b 1"]:
            basis, gains, rest = parts
            return ((Z**2) @ rest) + (((Z @ basis) ** 2) @ gains)

        return (
            apply_to_target(self[:3])
            if self.basis.ndim == 2
            else lax.map(apply_to_target, self[:3]).max(0)
        )


def is_complete(objective: Objective) -> bool:
    """Whether the sketch sees every direction, or else only the steepest."""
    dataset = objective.dataset
    return (
        len(objective.penalty) <= MAX_DENSE_COLUMNS
        or len(dataset.X) * dataset.device_count <= 2 * MIN_SKETCH_ROWS
    )


def can_share_axes(ridge_shape: tuple[int, ...], p: int) -> bool:
    """Whether a ridge by target needs no basis for each target."""
    return ridge_shape[0] == 1 and ridge_shape[1] > MAX_SEPARATE_TARGETS and p <= MAX_DENSE_COLUMNS


def compute_sketch(objective: Objective) -> Float[Array, "s p"]:
    """A few rows S, with `S.T @ S` near the weighted `Z.T @ Z` of this device's rows.

    Rows are given random signs and dealt into classes at random, and each class is multiplied by a
    random matrix. Unlike a sample, that sees every rare row and keeps every exact collinearity.
    The classes share that matrix. The signs make their errors independent anyway, even where
    neighbouring rows are alike.
    """
    dataset = objective.dataset
    p = len(objective.penalty)
    height = max(MIN_SKETCH_ROWS, ROWS_PER_COLUMN * p if p <= MAX_DENSE_COLUMNS else 0)

    def weight_rows(block: Block, signs: Float[Array, "b 1"] | float = 1.0) -> Float[Array, "b p"]:
        # Without the barriers, XLA takes each root again for every column, and without SIMD.
        roots = lax.optimization_barrier(signs * sqrt_or_zero(block.weights / objective.weight))
        return lax.optimization_barrier(
            roots.astype(block.X.dtype) * objective.build_design(block)[0]
        )

    if len(dataset.X) * dataset.device_count <= 2 * height:
        return weight_rows(dataset.read_block())
    classes = min(ceil_divide(height, SPREAD), len(dataset.X))
    depth = min(max(dataset.get_block_size() // classes, SPREAD), len(dataset.X) // classes)

    def add_block(number: Array, total: Array) -> Array:
        seed = lax.optimization_barrier(fold_in(hash_bits(dataset.device_index), number))
        bits = hash_bits(seed + jnp.arange(SPREAD * depth, dtype=jnp.uint32))
        uniform = (
            bits.astype(dataset.block_dtype).reshape(SPREAD, depth) / 2.0**32 - 0.5
        )  # Variance 1 / 12.
        # Each run of consecutive rows is dealt to the classes from a random starting class.
        shifts = hash_bits(hash_bits(seed) + jnp.arange(depth, dtype=jnp.uint32)) % np.uint32(
            classes
        )
        slots = jnp.arange(classes, dtype=jnp.int32)[None] + shifts.astype(jnp.int32)[:, None]
        slots = jnp.where(slots < classes, slots, slots - classes)
        runs = jnp.int32(number) * depth + jnp.arange(depth, dtype=jnp.int32)
        indices = lax.optimization_barrier((classes * runs[:, None] + slots).ravel())
        signs = 1 - 2 * (hash_bits(~seed + indices.astype(jnp.uint32)) >> 31).astype(float)
        block = dataset.take_rows(indices).read_block()
        Z = weight_rows(block, jnp.where(indices < len(dataset.X), signs, 0)[:, None])
        return total + ((uniform * (12 / SPREAD) ** 0.5) @ Z.reshape(depth, classes * p))

    zeros = jnp.zeros((SPREAD, classes * p))
    total = lax.fori_loop(0, ceil_divide(len(dataset.X), depth * classes), add_block, zeros)
    return total.reshape(SPREAD * classes, p)


def build_whitener(objective: Objective, ridge: Float[Array, "..."]) -> Whitener:
    dataset = objective.dataset
    penalty = objective.penalty
    size = _estimate_entry_sizes(objective)
    # With a ridge, even the flattest direction has a right answer.
    noise = jnp.where(penalty > 0, 0, SKETCH_ROUNDING_EPS * objective.column_eps * size) ** 2
    S = fill_failed(
        objective.moments.status, compute_sketch(objective), 0
    )  # LAPACK may hang on a NaN.
    if len(penalty) <= MAX_DENSE_COLUMNS:
        S = dataset.stack_devices(jnp.linalg.qr(S, "r"))
        invert = _invert_by_svd
    else:
        S = dataset.stack_devices(S) if is_complete(objective) else dataset.reduce_devices(S)
        invert = partial(_invert_by_woodbury, is_complete(objective))

    def apply_to_target(target: Int[Array, ""]) -> Inverse:
        """As if Z were standardised for this target."""
        target_penalty = penalty[:, target, None]
        scale = lax.rsqrt(objective.diagonal[:, target, None])
        basis, gains, rest, max_curvature, min_curvature = invert(
            S * scale.T, target_penalty * scale**2, noise[:, target, None]
        )
        return (
            scale * basis,
            gains,
            None if rest is None else rest * scale**2,
            max_curvature,
            min_curvature,
        )

    is_unresolved = jnp.array(False)
    if not objective.is_by_target:
        basis, gains, rest, max_curvature, min_curvature = invert(S, penalty, noise)
    elif not can_share_axes(ridge.shape, len(penalty)):
        basis, gains, rest, max_curvature, min_curvature = lax.map(
            apply_to_target, jnp.arange(penalty.shape[1])
        )
    else:  # Two bands of ridges each share their axes. If some are 0, those are the lower band.
        is_large = ridge[0] > jnp.sqrt(ridge.min()) * jnp.sqrt(ridge.max())
        bands = jnp.stack([~is_large, is_large])
        lowest = jnp.where(bands, ridge, jnp.inf).argmin(1)
        basis, gains, rest, max_curvature, min_curvature = lax.map(apply_to_target, lowest)
        axes = jax.vmap(_share_axes, (0, 0, None))(basis * jnp.sqrt(gains).mT, lowest, penalty)
        basis = jnp.hstack(axes[0])
        gains = jnp.vstack(jnp.where(bands[:, None], axes[1], 0))
        is_unresolved = (
            bands & (ridge / adapt_tolerance(RIDGE_SPAN) > ridge[0, lowest, None])
        ).any()
    is_unresolved |= (size.min() < adapt_tolerance(MIN_ENTRY_SIZE)) & (
        min_curvature < get_resolution() * max_curvature
    ).any()
    if not has_spare_digits() and rest is None:  # A direction that was dropped may be real.
        is_flat = min_curvature * MAX_COARSE_CONDITION**2 < max_curvature
        is_unresolved |= (ridge > 0).all() & is_flat.any()
    return Whitener(
        basis,
        gains,
        rest,
        max_curvature.max(),
        jnp.sqrt(max_curvature / min_curvature).max(),
        noise,
        is_unresolved,
    )


def _invert_by_svd(S: Float[Array, "s p"], penalty: Float[Array, "p 1"], noise: Array) -> Inverse:
    """The inverse of `S.T @ S + diag(penalty)`, without the directions that may be rounding."""
    root = jnp.vstack([S, jnp.diag(jnp.sqrt(penalty[:, 0]))])
    _, singular, vt = lax.linalg.svd(root, full_matrices=False)
    values = singular[:, None] ** 2
    max_curvature = singular[0] ** 2
    min_curvature = singular[-1] ** 2
    is_real = exceeds_rounding(singular, vt, jnp.sqrt(noise[:, 0]))
    is_kept = is_real[:, None] & (values > get_resolution() ** 2 * max_curvature)
    return vt.T, jnp.where(is_kept, 1 / values, 0), None, max_curvature, min_curvature


def _invert_by_woodbury(complete: bool, S: Array, penalty: Array, _: Array) -> Inverse:
    """The inverse of `S.T @ S + diag(penalty + shift)`, with nothing of size p × p."""
    values = jnp.linalg.eigvalsh(S @ S.T)
    rank = len(S) if complete else len(S) // 2
    max_curvature = jnp.maximum(values[-1], 1)
    min_curvature = jnp.maximum(values[0], 0)
    shift = adapt_tolerance(CANCELLATION_MARGIN) * get_eps(float) * max_curvature
    rest = 1 / (penalty + (shift if complete else jnp.maximum(shift, values[-rank])))
    values, vectors = jnp.linalg.eigh(S @ (rest * S.T))
    return (
        rest * (S.T @ vectors[:, -rank:]),
        -1 / (1 + values[-rank:, None]),
        rest,
        max_curvature,
        min_curvature,
    )


def _share_axes(
    basis: Float[Array, "p r"], target: Int[Array, ""], penalty: Float[Array, "p k"]
) -> tuple[Float[Array, "p r"], Float[Array, "r k"]]:
    """A basis and gains for every ridge from this target's up, given a `basis` that whitens its H.

    Penalties that are multiples of one another have the same principal axes in that basis.
    """
    more = jnp.maximum(penalty - penalty[:, target, None], 0)
    root = jnp.nan_to_num(jnp.sqrt(more.max(1, keepdims=True)) * basis)
    basis = basis @ lax.linalg.svd(root, full_matrices=False)[2].T
    return basis, 1 / (1 + ((basis.T**2) @ more))


def _estimate_entry_sizes(objective: Objective) -> Float[Array, "p 1"]:
    """Of each column's ordinary entries, in Z's units. Rounding is relative to each entry: one row
    of 1e9 makes all columns look collinear, but the other rows still tell them apart."""
    dataset = objective.dataset
    sample = objective.dataset.replace(scaling=None).sample_rows(SAMPLE_ROWS).read_block()
    sizes = jnp.abs(sample.X).T / objective.units[0][:, None]
    # In float32, `top_k` is many times faster than a sort, and ties make it faster still. The
    # bounds lose nothing that is used.
    max_size = 2 * MAX_FLOAT64_SIZE / SIZE_PER_TYPICAL
    sizes = jnp.where(sizes > 0, sizes.clip(MIN_ENTRY_SIZE**2, max_size), 0).astype(FLOAT32)
    largest = lax.top_k(sizes, sizes.shape[1] // 4 + 1)[0]
    quartile = jnp.take_along_axis(largest, (sizes > 0).sum(1, keepdims=True) // 4, axis=1)[:, 0]
    size = dataset.reduce_devices(quartile, lax.pmax).astype(float)
    size = jnp.pad(
        jnp.where(size > 0, size, 1), (0, int(dataset.config.use_bias)), constant_values=1
    )
    limit = jnp.where(objective.column_eps > get_eps(FLOAT64), MAX_FLOAT32_SIZE, MAX_FLOAT64_SIZE)
    return jnp.minimum(SIZE_PER_TYPICAL * size[:, None], limit)


def differentiate_whitener(whitener: Whitener, objective: Objective) -> Whitener:
    """The same whitener, moving with the rows by `d(H⁻¹) = -H⁻¹ dH H⁻¹`, since an SVD's own
    derivative is NaN at tied singular values. Past `MAX_DENSE_COLUMNS`, it is held fixed."""
    if whitener.rest is not None:
        return whitener
    S = compute_sketch(objective)

    def differentiate_basis(
        basis: Array, gains: Float[Array, "r 1"], penalty: Float[Array, "p 1"]
    ) -> Array:
        scores = S @ basis
        H = objective.dataset.reduce_devices(scores.T @ scores)
        H += basis.T @ (penalty * basis)
        return basis - (basis @ (gains * (H - lax.stop_gradient(H)))) / 2

    basis = whitener.basis
    gains = whitener.gains
    penalty = objective.penalty
    if not objective.is_by_target:
        return whitener._replace(basis=differentiate_basis(basis, gains, penalty))
    axis, gains = (0, gains) if basis.ndim == 3 else (None, gains.T[..., None])
    basis = jax.vmap(differentiate_basis, (axis, 0, 0))(basis, gains, penalty.T[..., None])
    return whitener._replace(basis=basis, gains=gains)
