"""The numerical rank, and the projector onto the null space.

Rank is decided from the SVD of the standardized columns, so it does not depend on their units. The
shortest kernel is orthogonal to the null space in the caller's units.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.linalg.root import ROUNDING_EPS, Root, get_resolution, triangularize_in_tree
from linreg_flax._src.runtime.numerics import (
    divide_or_zero,
    invert_upper,
    replace_zeros,
)
from linreg_flax._src.runtime.status import Status, flag_status

# A singular value of this many times the root's resolution still has four digits. Float32 has
# to make do with two.
MIN_RESOLVED_RATIO = 1e3
MIN_COARSE_RESOLVED_RATIO = 10.0
# The accuracy contract covers relative singular values down to this, so dropping one is a failure.
MIN_COVERED_SINGULAR_VALUE = 1e-5
# If the dropped singular values are this small beside the kept ones, moving along their directions
# changes the objective by at most the square of this ratio.
MAX_GAP_RATIO = 1e-5
MAX_COARSE_GAP_RATIO = 2e-4


class Spectrum(NamedTuple):
    """The SVD of the standardized columns.

    For wide rows it is that of their triangle, so only `left` and the decisions apply to them.

    Attributes:
        kept: Which singular values count, given the penalty.
        noise: For each column, the size below which its entry in a null vector is rounding.
        has_gap: Whether the kept values stand clear of the others. If not, no set of directions is
            the null space, and the kernel is the shortest for the standardized columns.
        rank: How many values would count without a penalty.
        status: `OUT_OF_RANGE` if extreme rows hide a direction that the other rows have, or if
            accumulated rounding may hide one.
    """

    left: Float[Array, "m m"]
    right: Float[Array, "m m"]
    kept: Bool[Array, "m"]
    noise: Float[Array, "m"]
    has_gap: Bool[Array, ""]
    rank: Int[Array, ""]
    status: Int[Array, ""]


def exceeds_rounding(
    singular: Float[Array, "m"], right: Float[Array, "m d"], cutoffs: Float[Array, "#d"]
) -> Bool[Array, "m"]:
    """Return whether each singular value is larger than the columns' rounding could make it.

    Along a unit vector v, rounding makes a singular value of up to `norm(cutoffs * v)`. With equal
    `cutoffs` the test is `singular > cutoff`. With unequal ones, a small direction among float64
    columns mixes with a rounding direction among float32 columns, and inherits part of its cutoff.
    So the test is taken jointly, as `diag(inverse(I + A @ A.T)) > 1 / 2` for
    `A = right * cutoffs / singular`, which attributes shared rounding to the larger row of A.
    """
    if len(cutoffs) == 1:
        return singular > cutoffs
    floor = get_resolution() / 2 * jnp.maximum(singular[0], 1)
    ratios = right * cutoffs / jnp.maximum(singular, floor)[:, None]
    triangle = jnp.linalg.qr(jnp.vstack([ratios.T, jnp.eye(len(singular))]), mode="r")
    return (invert_upper(triangle) ** 2).sum(1) > 1 / 2


def compute_spectrum(
    X: Float[Array, "m d"],
    deviation: Float[Array, "d"],
    root: Root,
    penalty: Float[Array, "#d"],
    penalty_ratio: Array,
    is_coarse: Any,
) -> Spectrum:
    """Decompose the rows `X` of `root`, whose columns have the norms `deviation`.

    Unpenalized columns lose the directions that their own rounding may have made. With a penalty
    those have a right answer too, and only what float64 cannot tell from 0 is dropped. What float32
    cannot tell from 0 may be real, so nothing is dropped if the root `is_coarse`.
    `penalty_ratio` is the least root of the penalty over a deviation.
    """
    X /= replace_zeros(deviation)
    if len(X) < X.shape[1]:  # Wide rows need no right vectors, which would be as large as X.
        X = triangularize_in_tree(X.T).T
    left, singular, right = lax.linalg.svd(X, full_matrices=False)
    relative = singular / replace_zeros(singular[0])
    is_clear = jnp.arange(len(singular)) < root.min_rank
    is_resolved = relative > root.resolution

    gap_ratio = jnp.where(is_coarse, MAX_COARSE_GAP_RATIO, MAX_GAP_RATIO)

    def check_gap(kept: Bool[Array, "m"]) -> Bool[Array, ""]:
        # A direction that is kept below the largest cutoff lies among the more precise columns.
        is_compared = kept & (is_clear | (relative > root.cutoffs[0].max()))
        # Float32 has no room for that ratio below a covered value, so there its rounding is a gap.
        is_zero = is_coarse & (relative < root.resolution / 4)
        is_near = relative >= gap_ratio * relative[:, None]
        is_near &= ~(is_zero & (relative[:, None] > MIN_COVERED_SINGULAR_VALUE))
        return ~(is_compared[:, None] & ~kept & is_near).any()

    def select_directions(cutoffs: Float[Array, "#2 #d"]) -> Bool[Array, "m"]:
        kept = is_resolved & (
            is_clear | jax.vmap(partial(exceeds_rounding, relative, right))(cutoffs)
        )
        return kept[0] if len(kept) == 1 else jnp.where(check_gap(kept[1]), kept[1], kept[0])

    unpenalized = select_directions(root.cutoffs)
    if len(penalty) == 1:
        kept = jnp.where(penalty > 0, is_resolved, unpenalized)
    else:
        kept = select_directions(jnp.where(penalty > 0, 0, root.cutoffs))
    is_penalized = penalty.min() > 0
    kept |= is_penalized & is_coarse
    margin = jnp.where(is_coarse, MIN_COARSE_RESOLVED_RATIO, MIN_RESOLVED_RATIO)
    is_hidden = is_clear & (
        jnp.hypot(relative, penalty_ratio / singular[0]) < margin * root.resolution
    )
    is_hidden |= is_coarse & ~kept & ~is_resolved & (relative > MIN_COVERED_SINGULAR_VALUE)
    # Rounding moves a null vector by its own size over the kept singular values. For the data's
    # rounding, entries below √eps go too, since they would cost predictions half their digits. The
    # ceiling leaves a unit vector at least one entry. With a penalty, only entries too small to
    # change the kernel go.
    is_exact = (kept >= is_resolved).all()
    rounding = jnp.where(is_exact, root.resolution, root.cutoffs[-1].max())
    sensitivity = jnp.sqrt(jnp.where(kept, relative**-2, 0) @ right**2)
    floor = jnp.where(is_exact, rounding, jnp.sqrt(rounding / ROUNDING_EPS))
    noise = jnp.clip(
        rounding * sensitivity / jnp.where(is_coarse, ROUNDING_EPS / 2, 1),
        floor,
        jnp.where(is_penalized, margin * rounding, 0.25 / len(deviation) ** 0.5),
    )
    return Spectrum(
        left,
        right,
        kept,
        noise,
        is_penalized | check_gap(kept),
        unpenalized.sum(dtype=np.int32),
        flag_status(is_hidden, Status.OUT_OF_RANGE),
    )


def compute_null_projector(spectrum: Spectrum, deviation: Float[Array, "d"]) -> Float[Array, "d d"]:
    """Return the projector onto the null space, for columns whose deviations are 1.

    It is orthogonal in the units of `deviation`. Converting a null vector to those units can lift
    its rounding above its real entries. So Gaussian elimination with full pivoting first separates
    the vectors, and sets the rounding to 0 at each step. Gram-Schmidt then keeps those zeros.
    """
    d = len(deviation)
    vectors = jnp.where(spectrum.kept[:, None], 0, spectrum.right)
    scale = jnp.where(spectrum.has_gap, replace_zeros(deviation), 1)

    def eliminate_vector(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        remaining, projector = carry
        remaining = jnp.where(jnp.abs(remaining) > spectrum.noise, remaining, 0)
        row, column = divmod(jnp.abs(remaining / scale).argmax(), d)
        pivot = divide_or_zero(remaining[row], remaining[row, column])
        vector = pivot * (scale[column] / scale)
        vector = jnp.where(pivot == 0, 0, vector)
        vector -= projector @ vector
        return remaining - jnp.outer(remaining[:, column], pivot), projector + divide_or_zero(
            jnp.outer(vector, vector), vector @ vector
        )

    initial = vectors, jnp.where(spectrum.has_gap, 0, vectors.T @ vectors)
    projector = lax.fori_loop(
        0, (~spectrum.kept & spectrum.has_gap).sum(), eliminate_vector, initial
    )[1]
    return projector * scale[:, None] / scale
