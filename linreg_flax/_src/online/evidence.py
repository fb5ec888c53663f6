"""A full Gaussian prior for a `Posterior`, and the log density of rows under one.

Write the posterior as rows S0 with targets T0, so that its objective is `|T0 - S0 @ params|²` plus
a constant. The parameters are the bias and the kernel. Stacking the n new rows, each times the root
of its weight w, gives S and T. With Q the minimum of `|T - S @ params|²`, a target's log density is

    (sum(log(w)) - n * log(2 pi noise²) - logdet(S.T @ S) + logdet(S0.T @ S0) - Q / noise²) / 2

A flat prior on the bias contributes `log(2 pi noise²)` in place of its factor in the last
determinant.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.linalg.factorization import MAX_COARSE_CONDITION
from linreg_flax._src.linalg.root import (
    compute_inflation,
    get_max_inflation,
    get_resolution,
)
from linreg_flax._src.online.posterior_state import StoredTriangle
from linreg_flax._src.online.stream_solve import Score
from linreg_flax._src.online.triangle import MIN_PIVOT, Triangle
from linreg_flax._src.runtime.compute_dtype import with_compute_dtype
from linreg_flax._src.runtime.control import apply_fallback, with_derivative_of
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.driver import Static
from linreg_flax._src.runtime.numerics import (
    compute_cholesky,
    get_diagonal,
    get_eps,
    get_max,
    has_spare_digits,
    invert_upper,
    replace_zeros,
    resolve_dtype,
    sqrt_or_zero,
)
from linreg_flax._src.runtime.packing import unpack_floats
from linreg_flax._src.runtime.products import compute_cross_product
from linreg_flax._src.runtime.status import Status, fill_failed, first_failure, flag_status
from linreg_flax._src.runtime.tuning import RUN_LENGTH

# A precision with a unit diagonal may be asymmetric or indefinite by this many eps of its norm.
PRECISION_ROUNDING_EPS = 16.0
# Rounding its entries moves its eigenvalues by up to this many.
SINGULAR_EPS = 1.0
# The largest relative error of a log density that is computed in float32.
MAX_EVIDENCE_ERROR = 1e-4


def apply_prior(
    dataset: Dataset, _: None, posterior: StoredTriangle, arrays: Any, eps: Static
) -> StoredTriangle:
    """Give a diagonal prior the `arrays` precision of shape (d, d) and mean, either of which may be
    absent."""
    precision, mean = optax.tree.cast(unpack_floats(arrays), resolve_dtype(float))
    d = len(posterior.scatter)
    dtype = posterior._dtype
    status = posterior.status
    upper = jnp.eye(d)
    if precision is not None:
        constant = lax.stop_gradient(precision)
        scale = jnp.sqrt(jnp.abs(get_diagonal(constant))).clip(MIN_PIVOT[dtype] ** 0.5)
        constant /= scale * scale[:, None]
        values = jnp.linalg.eigvalsh(jnp.where(jnp.isfinite(constant), constant, 0))
        error = jnp.maximum(jnp.abs(constant - constant.T).max(), -values[0])
        is_valid = (error <= PRECISION_ROUNDING_EPS * eps.value * values[-1]) & (
            scale.max() ** 2 <= get_max(dtype)
        )
        status = first_failure(status, flag_status(~is_valid, Status.INVALID_SETTING))
        # If it is singular to within rounding, its least eigenvalue becomes just enough for
        # Cholesky.
        is_singular = values[0] < SINGULAR_EPS * eps.value * values[-1]
        shift = (
            is_singular * (get_resolution() * values[-1] - values[0]) * scale**2 + MIN_PIVOT[dtype]
        )
        root = jnp.linalg.cholesky(
            jnp.where(status == 0, precision + jnp.diag(shift), upper), upper=True
        )
        status = first_failure(status, flag_status(jnp.isnan(root), Status.INVALID_SETTING))
        upper = root / get_diagonal(root)[:, None]
        posterior = posterior.replace(pivots=DoubleFloat.from_value(get_diagonal(root) ** 2, dtype))
    mean = jnp.zeros((d, len(posterior.reach))) if mean is None else mean.reshape(d, -1)
    status = first_failure(
        status, flag_status(~(jnp.abs(mean) <= get_max(dtype)), Status.NON_FINITE)
    )
    upper = jnp.hstack([jnp.triu(upper, 1), upper @ fill_failed(status, mean, 0)])
    return posterior.replace(upper=DoubleFloat.from_value(upper, dtype), status=status)


@jax.jit
@with_compute_dtype
def compute_kernel_covariance(posterior: StoredTriangle) -> Float[Array, "d d"]:
    whitener = posterior._to_triangle().compute_whitener()
    limit = get_max(posterior._dtype)
    return fill_failed(posterior.status, (whitener @ whitener.T).clip(-limit, limit)).astype(
        posterior._dtype
    )


def _stack_rows(dataset: Dataset, triangle: Triangle) -> tuple[Array, Array, Array]:
    """Return `[S, T]`, the weights and the status.

    S starts with a column for the bias, if there is one.
    """
    d, width = triangle.full_upper.shape
    use_bias = dataset.config.use_bias
    has_rows = triangle.weight > 0
    anchor = dataset.detach_derivatives().find_anchor().high
    origin = jnp.where(use_bias & ~has_rows & jnp.isfinite(anchor), anchor, triangle.origin)
    dataset = dataset.measure_from(origin)
    constant = dataset.detach_derivatives().read_block()
    is_finite = jnp.isfinite(constant.X.sum() + constant.y.sum() + constant.weights.sum())
    status = first_failure(
        flag_status(~is_finite, Status.NON_FINITE),
        flag_status(constant.weights < 0, Status.NEGATIVE_WEIGHT),
    )
    X, y, weights, *_ = dataset.read_block()
    prior = jnp.sqrt(triangle.pivots)[:, None] * (triangle.full_upper + jnp.eye(d, width))
    rows = jnp.vstack([sqrt_or_zero(weights) * jnp.hstack([X, y]), prior])
    if use_bias:  # The earlier rows' mean is one more row. With no rows at all, a 1 stands in.
        root = sqrt_or_zero(triangle.weight)
        ones = jnp.concatenate(
            [sqrt_or_zero(weights[:, 0]), jnp.zeros(d), (root + ~(has_rows | weights.any()))[None]]
        )
        rows = jnp.hstack([ones[:, None], jnp.vstack([rows, root * triangle.mean])])
    return jnp.where(status == 0, rows, jnp.eye(len(rows), rows.shape[1])), weights, status


def _whiten_columns(S: Float[Array, "m p"], dtype: np.dtype) -> Float[Array, "p p"]:
    """Return the triangle V for which `S @ V` has orthonormal columns."""
    constant = lax.stop_gradient(S)
    padded = jnp.pad(constant, ((0, -len(S) % RUN_LENGTH * (len(S) > 2 * RUN_LENGTH)), (0, 0)))
    gram = compute_cross_product(padded, padded)
    whitener = invert_upper(compute_cholesky(gram))
    is_accurate = compute_inflation(whitener, get_diagonal(gram)) <= get_max_inflation(dtype)
    whitener = apply_fallback(
        ~is_accurate, lambda: invert_upper(jnp.linalg.qr(constant, mode="r")), whitener
    )

    def whiten_again(S: Array, whitener: Array) -> Array:
        basis = S @ whitener
        return whitener @ invert_upper(jnp.linalg.cholesky(basis.T @ basis, upper=True))

    return with_derivative_of(whiten_again, whitener, S, whitener)


def _solve_stacked(
    S: Array, T: Array, dtype: np.dtype
) -> tuple[tuple[Array, Array], Array, Array, Array]:
    """Return `logdet(S.T @ S)` and Q, and then the whitener, the parameters and the residual."""
    whitener = _whiten_columns(S, dtype)
    params = whitener @ (whitener.T @ (T.T @ S).T)
    if not has_spare_digits():  # These normal equations lose twice the digits that QR does.
        params += whitener @ (whitener.T @ ((T - S @ params).T @ S).T)
    residual = T - S @ params
    log_determinant = -2 * jnp.log(jnp.abs(get_diagonal(whitener))).sum()
    return (log_determinant, (residual**2).sum(0)), whitener, params, residual


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _compute_terms(S: Array, T: Array, dtype: np.dtype) -> tuple[Array, Array]:
    return _solve_stacked(S, T, dtype)[0]


@_compute_terms.defjvp
def _differentiate_terms(dtype: np.dtype, primals: Any, tangents: Any) -> Any:
    """The log determinant has the gradient `2 * S @ inverse(S.T @ S)`, and Q is stationary in the
    parameters."""
    S, T = primals
    S_change, T_change = tangents
    terms, whitener, params, residual = _solve_stacked(S, T, dtype)
    return terms, (
        2 * (S @ whitener @ whitener.T * S_change).sum(),
        2 * (residual * (T_change - S_change @ params)).sum(0),
    )


def compute_evidence(dataset: Dataset, _: None, posterior: StoredTriangle, noise: Array) -> Score:
    """Return the log density of the rows, summed over targets."""
    triangle = posterior._to_triangle()
    use_bias = dataset.config.use_bias
    dtype = posterior._dtype
    rows, weights, status = _stack_rows(dataset.gather_rows(), triangle)
    S, T = jnp.split(rows, [len(triangle.pivots) + use_bias], 1)
    log_determinant, squares = _compute_terms(S, T, dtype)
    is_flat = use_bias & (triangle.weight == 0) & weights.any()
    log_ratio = (
        log_determinant
        - jnp.log(triangle.pivots).sum()
        - use_bias * jnp.log(replace_zeros(triangle.weight))
        - jnp.log(replace_zeros(weights)).sum()
    )
    status = first_failure(
        posterior.status,
        flag_status(~(jnp.isfinite(noise) & (noise > 0)), Status.INVALID_SETTING),
        status,
        flag_status(lax.stop_gradient(triangle).is_improper(dtype), Status.OUT_OF_RANGE),
    )
    variance = fill_failed(status, noise.astype(float), 1) ** 2
    count = (weights > 0).sum() - is_flat
    value = -(count * jnp.log(2 * np.pi * variance) + log_ratio + squares / variance).sum() / 2
    if not has_spare_digits():
        status = first_failure(status, _check_rounding(*lax.stop_gradient((S, T, variance, value))))
    return Score(fill_failed(status, value).astype(dtype), status)


def _check_rounding(S: Array, T: Array, variance: Array, value: Array) -> Int[Array, ""]:
    """Return `OUT_OF_RANGE` if the residual's rounding in float32 could show in the `value`."""
    _, whitener, params, _ = _solve_stacked(S, T, S.dtype)
    inflation = compute_inflation(whitener, (S**2).sum(0))
    rounding = 4 * get_eps(float) * (jnp.abs(S) @ jnp.abs(params) + jnp.abs(T))
    error = (rounding**2 / variance).sum()
    is_resolved = error <= MAX_EVIDENCE_ERROR * (jnp.abs(value) + len(S))
    return flag_status(~is_resolved | (inflation > MAX_COARSE_CONDITION**2), Status.OUT_OF_RANGE)
