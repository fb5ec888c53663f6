"""`factorize_moments`: the one penalized solve.

With C the covariance of X, b its covariance with y, and p the penalty `ridge / 2`, the kernel
solves `(C + p I) @ kernel = b`. For the centered, weighted rows Z of wide data, the same kernel is
`Z.T @ inverse(Z @ Z.T + p I) @ y`. Either matrix is factorized by Cholesky if that keeps enough
digits, whatever the rank of X. Otherwise an SVD of a root decides the rank, and QR solves the rest.

Everything here is in the units of the `Moments`, and has no derivatives.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.rank import (
    MIN_RESOLVED_RATIO,
    Spectrum,
    compute_null_projector,
    compute_spectrum,
)
from linreg_flax._src.linalg.root import (
    attach_qr_root,
    compute_inflation,
    get_max_inflation,
    triangularize_rows,
)
from linreg_flax._src.linalg.wide_products import combine_rows, compute_row_gram
from linreg_flax._src.runtime.control import apply_fallback
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.numerics import (
    adapt_range,
    adapt_tolerance,
    compute_cholesky,
    divide_or_zero,
    get_diagonal,
    get_eps,
    has_spare_digits,
    invert_upper,
    replace_zeros,
)
from linreg_flax._src.runtime.status import (
    NEEDS_FALLBACK,
    Status,
    fill_failed,
    first_failure,
    flag_status,
)

UNKNOWN_RANK = -1
# A covariance is off by at most this many eps, since products sum rows in short runs.
COVARIANCE_ERROR_EPS = 32.0
# A scaled penalty this large already makes its coefficient negligible, and sums of it stay finite.
MAX_SCALED_PENALTY = 1e250
# On wide data, an unpenalized column gets a penalty of this fraction of its variance. Its bias
# is then about as large as the rounding error of its derivative.
FREE_COLUMN_PENALTY = 1e-8
# The largest √inflation in float32. The second limit is for an unpenalized fit that leaves a
# residual. The rank's cutoff bounds that, unless projecting onto the shortest kernel adds to it.
MAX_COARSE_CONDITION = 5e4
MAX_TRUNCATED_CONDITION = 2e6
# The largest estimate of a kernel's relative error in float32. It is a few times too high.
MAX_KERNEL_ERROR = 3e-2


class Factorization(NamedTuple):
    """The pseudo-inverse of the penalized matrix, as `whitener @ diag(shrinkage) @ whitener.T`.

    Attributes:
        basis: The kernel is `basis @ (shrinkage * coordinates)`. For tall data it is `None`, and
            `whitener` serves.
        null_projector: Projects onto the directions that `whitener` leaves out.
        penalty: In the caller's units, of shape (1, 1), (d, 1) by feature or (1, k) by target.
        metric: For wide data, each feature's factor in the product of two rows.
        rank: Of X, or `UNKNOWN_RANK` where the penalty made the decision unnecessary.
        interpolates: Whether there is a direction for every row, so that the rank cannot rise.
        inflation: About the norm of the inverse of the standardized matrix.
        error: A bound on the relative error of `whitener`.
        coordinate_projector: For tall data, projects onto the coordinates that `whitener` does not
            map to 0.
        axis_lengths: After `rotate_to_axes`, the norms of the orthogonal columns of `whitener`.
    """

    whitener: Float[Array, "m m"]
    basis: Any
    coordinates: Float[Array, "m k"]
    kernel: Float[Array, "d k"]
    null_projector: Float[Array, "m m"]
    penalty: Float[Array, "#d #k"]
    metric: Any
    rank: Int[Array, ""]
    interpolates: Bool[Array, ""]
    inflation: Float[Array, ""]
    error: Float[Array, ""]
    status: Int[Array, ""]
    coordinate_projector: Any = None
    shrinkage: Any = None
    axis_lengths: Any = None

    def scale_coordinates(self, coordinates: Float[Array, "m k"]) -> Float[Array, "m k"]:
        return coordinates if self.shrinkage is None else self.shrinkage * coordinates

    def apply_inverse(self, vectors: Float[Array, "m k"]) -> Float[Array, "m k"]:
        return self.whitener @ self.scale_coordinates(self.whitener.T @ vectors)


def scale_penalty(penalty: Float[Array, "#d #k"], moments: Moments) -> Float[Array, "d #k"]:
    """Convert a penalty to the units of `moments`."""
    inverse = 1 / moments.unit[: moments.feature_count, None]
    return jnp.minimum(penalty * inverse * inverse, adapt_range(MAX_SCALED_PENALTY))


def factorize_by_cholesky(
    moments: Moments, penalty: Float[Array, "#d 1"], max_inflation: float, dataset: Dataset | None
) -> Factorization:
    """Factorize without a fallback.

    The rank is unknown if, without the penalty, one direction magnifies rounding past the limit.
    """
    d = moments.feature_count
    basis = None
    metric: Any = None
    if moments.shares is None:
        gram = moments.covariance[:, :d]
        right_side = moments.covariance[:, d:]
        diagonal = scale_penalty(penalty, moments)[:, 0]
        squares = (moments.variance * moments.cancellation)[:d]
        varies = get_diagonal(gram) > 0
        rank = varies.sum(dtype=np.int32)
    else:
        diagonal, metric = get_dual_penalty(moments, penalty)
        right_side = moments.root.matrix[:, d:]
        gram = compute_row_gram(moments, dataset, metric if len(penalty) > 1 else None)
        # Centering leaves one null vector, which is filled in here and projected out below.
        centering = jnp.sqrt(moments.shares) * moments.config.use_bias
        gram += jnp.trace(gram) * centering * centering.T
        # A large row also magnifies the rounding of the directions in which it does not point.
        squares = get_diagonal(gram).max()
        rank = ((get_diagonal(gram) > 0).sum() - moments.config.use_bias).clip(0).astype(np.int32)
        diagonal *= moments.shares[:, 0] > 0
    is_used = get_diagonal(gram) + diagonal > 0
    whitener = invert_upper(compute_cholesky(gram + jnp.eye(len(gram)) * diagonal)) * is_used
    inflation = compute_inflation(whitener, jnp.where(is_used, squares + diagonal, 0))

    def check_eigenvalues() -> Bool[Array, ""]:
        """Cholesky succeeds if no standardized eigenvalue is under `1 / max_inflation`."""
        shift = jnp.where(get_diagonal(gram) > 0, squares / max_inflation, 0)
        return compute_cholesky(gram - jnp.eye(len(gram)) * shift)[-1, -1] > 0

    has_full_rank = apply_fallback(penalty.any(), check_eigenvalues, inflation <= max_inflation)
    null_projector = jnp.diag(~is_used).astype(float)
    interpolates = is_used.sum() + moments.config.use_bias >= moments.count
    if moments.shares is not None:
        whitener -= centering * (centering.T @ whitener)
        basis = metric * (moments.root.matrix[:, :d].T @ whitener)
        interpolates = is_used.sum() >= moments.count
    coordinates = whitener.T @ right_side
    kernel = whitener @ coordinates
    if basis is not None:
        kernel = metric * combine_rows(moments, dataset, kernel)[0]
    rank = jnp.where(has_full_rank, rank, UNKNOWN_RANK)
    return Factorization(
        whitener,
        basis,
        coordinates,
        kernel,
        null_projector,
        penalty,
        metric,
        rank,
        interpolates,
        inflation,
        COVARIANCE_ERROR_EPS * get_eps(float) * inflation,
        moments.status,
        jnp.diag(is_used).astype(float) if basis is None else None,
    )


def get_dual_penalty(
    moments: Moments, penalty: Float[Array, "#d 1"]
) -> tuple[Array, Float[Array, "d 1"]]:
    """Return one scaled penalty and a metric.

    Four times a feature's penalty is as half its size.
    """
    scaled = scale_penalty(penalty, moments)
    if len(penalty) == 1:
        return scaled[0, 0], jnp.ones_like(scaled)
    variance = moments.variance[: len(scaled), None]
    least = jnp.min(scaled, where=scaled > 0, initial=scaled.max())
    # The other columns act as noise of this variance, which the free columns must dominate.
    noise = least + (variance * divide_or_zero(least, scaled)).mean()
    free_variance = jnp.min(variance, where=(scaled == 0) & (variance > 0), initial=jnp.inf)
    free_metric = jnp.maximum(noise / free_variance / adapt_tolerance(FREE_COLUMN_PENALTY), 1)
    return least, jnp.where(scaled > 0, least / scaled, free_metric)


def find_spectrum(
    moments: Moments, penalty: Float[Array, "#d 1"]
) -> tuple[Spectrum, Float[Array, "d"]]:
    """Return the spectrum of the root, and the norms of the columns that it standardizes."""
    d = moments.feature_count
    root = moments.root
    X = root.matrix[:, :d]
    deviation = jnp.sqrt(moments.variance[:d])
    least = penalty.min(0)
    if moments.shares is not None:
        root = root._replace(cutoffs=root.cutoffs.max(1, keepdims=True))
        penalty = penalty.max(0, keepdims=True)
    elif len(penalty) > 1:  # What a penalty has above the least one counts as data.
        extra = jnp.sqrt(scale_penalty(penalty - least, moments)[:, 0])
        X = jnp.vstack([X, jnp.diag(extra)])
        deviation = jnp.hypot(deviation, extra)
    ratio = jnp.sqrt(least) / (deviation * moments.unit[:d]).max()
    return compute_spectrum(X, deviation, root, penalty[:, 0], ratio, moments.is_coarse), deviation


def _factorize_tall_by_qr(moments: Moments, penalty: Float[Array, "#d 1"]) -> Factorization:
    """Solve on the complement of the null space, with the penalty as one more row for each
    column."""
    d = moments.feature_count
    spectrum, deviation = find_spectrum(moments, penalty)
    scale = replace_zeros(deviation)
    null_projector = (
        compute_null_projector(spectrum, scale * moments.unit[:d]) / scale[:, None] * scale
    )
    complement = jnp.eye(d) - null_projector
    roots = jnp.sqrt(scale_penalty(penalty, moments)[:, 0])
    # Null vectors as more rows make the triangle invertible, and the projection removes their
    # effect.
    is_entry = ~spectrum.kept[:, None] & (jnp.abs(spectrum.right) > spectrum.noise)
    filler = jnp.where(is_entry, spectrum.right, 0) * replace_zeros(jnp.hypot(deviation, roots))
    X = jnp.vstack([jnp.vstack([moments.root.matrix[:, :d], jnp.diag(roots)]) @ complement, filler])
    triangle = triangularize_rows(
        jnp.hstack([X, jnp.pad(moments.root.matrix[:, d:], ((0, 2 * d), (0, 0)))]), d
    )
    # The second projection removes the rounding of the first, which is large for a tiny column.
    inverse = invert_upper(triangle[:d, :d])
    whitener = (
        complement
        @ (complement @ inverse)
        * ((deviation > 0) | (moments.is_coarse & spectrum.kept.all()))[:, None]
    )
    unused = filler @ inverse
    coordinates = triangle[:d, d:]
    return _assemble_factorization(
        moments,
        spectrum,
        whitener,
        None,
        coordinates,
        null_projector,
        penalty,
        None,
        ((whitener * deviation[:, None]) ** 2).sum(),
    )._replace(coordinate_projector=jnp.eye(d) - unused.T @ unused)


def _factorize_wide_by_qr(moments: Moments, penalty: Float[Array, "#d 1"]) -> Factorization:
    """Take the QR factorization of the transposed independent rows, stacked on the penalty's."""
    d = moments.feature_count
    spectrum, deviation = find_spectrum(moments, penalty)
    dual_penalty, metric = get_dual_penalty(moments, penalty)
    metric = jnp.where(spectrum.has_gap, metric, divide_or_zero(1.0, deviation[:, None] ** 2))
    centering = jnp.sqrt(moments.shares) * moments.config.use_bias
    left = spectrum.left * spectrum.kept
    # Rounding mixes the directions of light rows with those that no row can have.
    left = (left - centering * (centering.T @ left)) * (moments.shares > 0)
    stacked = jnp.vstack(
        [
            jnp.sqrt(metric) * (moments.root.matrix[:, :d].T @ left),
            jnp.diag(jnp.sqrt(dual_penalty) * spectrum.kept),
        ]
    )
    # Householder QR keeps the digits of small rows only if large rows and large columns come first.
    order = jnp.argsort(-jnp.abs(stacked).max(1))
    rotation = jnp.linalg.qr(stacked[order[: len(left)]].T)[0]
    orthogonal, triangle = jnp.linalg.qr(stacked[order] @ rotation)
    basis = (
        jnp.sqrt(metric)
        * orthogonal[jnp.argsort(order)[:d]]
        * spectrum.kept
        * (deviation > 0)[:, None]
    )
    whitener = left @ rotation @ invert_upper(triangle + jnp.diag(~spectrum.kept))
    null_projector = jnp.eye(len(left)) - left @ left.T - centering * centering.T
    is_dependent = (
        get_diagonal(null_projector) > adapt_tolerance(MIN_RESOLVED_RATIO) * moments.root.resolution
    )
    null_projector *= is_dependent[:, None] & is_dependent
    return _assemble_factorization(
        moments,
        spectrum,
        whitener,
        basis,
        whitener.T @ moments.root.matrix[:, d:],
        null_projector,
        penalty,
        metric,
        (whitener**2).sum() * moments.variance[:d].max(),
    )


def _check_rounding(moments: Moments, factorization: Factorization) -> Int[Array, ""]:
    """Return `OUT_OF_RANGE` if float32's rounding could change the kernel by about 1%.

    Rounding X by E changes the kernel in proportion to the condition number, and also by
    `inverse(C + p) @ E.T @ residual`, which grows with its square.
    """
    d = moments.feature_count
    whitener = factorization.whitener
    inflation = factorization.inflation
    kernel = factorization.kernel
    if moments.shares is None:
        ratios = moments.deviation[:d].max() / moments.unit[:d, None]
        # With too few rows, the shortest kernel depends on the units.
        is_short = (moments.count < d + moments.config.use_bias) & ~factorization.penalty.any()
        inflation = jnp.where(is_short, ((whitener * ratios) ** 2).sum(), inflation)
        residual = moments.root.matrix[:, d:] - moments.root.matrix[:, :d] @ kernel
        ratios /= ratios.max()
        gain = ((ratios * whitener @ whitener.T) ** 2 * moments.variance[:d]).sum()
        kernel *= ratios
    else:  # The dual coefficients are the residual over the penalty.
        residual = whitener @ factorization.coordinates
        gain = (factorization.metric[:, 0].clip(max=1) ** 2 * moments.variance[:d]).sum()
    error = get_eps(float) * jnp.sqrt(gain / moments.count) * jnp.linalg.norm(residual, axis=0)
    is_resolved = jnp.where(
        factorization.penalty.all() | factorization.interpolates,
        (inflation <= MAX_COARSE_CONDITION**2)
        & (error <= MAX_KERNEL_ERROR * jnp.linalg.norm(kernel, axis=0)).all(),
        inflation <= MAX_TRUNCATED_CONDITION**2,
    )
    return flag_status(~is_resolved, Status.OUT_OF_RANGE)


def _assemble_factorization(
    moments: Moments,
    spectrum: Spectrum,
    whitener: Array,
    basis: Array | None,
    coordinates: Array,
    null_projector: Array,
    penalty: Array,
    metric: Array | None,
    inflation: Array,
) -> Factorization:
    kernel = (whitener if basis is None else basis) @ coordinates
    interpolates = spectrum.kept.sum() + moments.config.use_bias >= moments.count
    inflation = jnp.maximum(inflation, 1)
    rank = spectrum.rank if len(penalty) == 1 else jnp.int32(UNKNOWN_RANK)
    factorization = Factorization(
        whitener,
        basis,
        coordinates,
        kernel,
        null_projector,
        penalty,
        metric,
        rank,
        interpolates,
        inflation,
        2 * moments.root.resolution * jnp.sqrt(inflation),
        first_failure(moments.status, spectrum.status),
    )
    if has_spare_digits():
        return factorization
    status = first_failure(factorization.status, _check_rounding(moments, factorization))
    return factorization._replace(status=status)


@partial(jax.jit, static_argnames="max_inflation")
def factorize_moments(
    moments: Moments,
    penalty: Float[Array, "#d 1"],
    dataset: Dataset | None = None,
    max_inflation: float | None = None,
) -> Factorization:
    """Factorize by Cholesky up to `max_inflation`, and otherwise from a root.

    The root is computed from `dataset`. Without it, `moments` must have an accurate one.
    """
    max_inflation = max_inflation or get_max_inflation(moments.config.result_dtype)
    by_cholesky = factorize_by_cholesky(moments, penalty, max_inflation, dataset)
    if moments.config.omits_fallbacks:
        is_accurate = (by_cholesky.inflation <= max_inflation) & (by_cholesky.rank != UNKNOWN_RANK)
        status = first_failure(moments.status, flag_status(~is_accurate, NEEDS_FALLBACK))
        return fill_failed(status, by_cholesky, False)._replace(status=status)
    by_qr = _factorize_tall_by_qr if moments.shares is None else _factorize_wide_by_qr
    return apply_fallback(
        ~(by_cholesky.inflation <= max_inflation),
        lambda: by_qr(_ensure_root(moments, dataset), penalty),
        by_cholesky,
    )


@jax.jit  # It is traced once for both fallbacks.
def _ensure_root(moments: Moments, dataset: Dataset | None) -> Moments:
    return moments if dataset is None else attach_qr_root(dataset, moments)


def complete_rank(
    rank: Int[Array, ""], moments: Moments, dataset: Dataset | None
) -> Int[Array, ""]:
    """Decide a rank that is still unknown. If the rank goes unused, `jit` drops this work."""
    if moments.config.omits_fallbacks:
        return rank
    return apply_fallback(
        rank == UNKNOWN_RANK,
        lambda: find_spectrum(_ensure_root(moments, dataset), jnp.zeros((1, 1)))[0].rank,
        rank,
    )
