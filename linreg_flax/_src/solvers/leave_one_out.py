"""Every ridge penalty's leave-one-out error, with no refitting.

For tall data, see `linalg/leverage.py`. A larger penalty removes a known fraction of each
coordinate along the principal axes, which only adds to a row's residual and to 1 less its leverage.
For wide data, with A the map from y to the dual coefficients, row i's error is
`(A @ y)[i] / A[i, i]`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from linreg_flax._src.linalg.factorization import Factorization, scale_penalty
from linreg_flax._src.linalg.implicit import (
    get_dual_operators,
    get_ridge_model,
    invert_penalty,
    solve_dual_implicit,
)
from linreg_flax._src.linalg.leverage import (
    MIN_COMPLEMENT,
    HighLeverageRows,
    Projection,
    build_projection,
    classify_leverage,
    flag_high_leverage,
    is_resolved,
    resolve_high_leverage,
)
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.path import compute_shrinkage, evaluate_path, map_penalties
from linreg_flax._src.runtime.control import apply_fallback, run_if
from linreg_flax._src.runtime.dataset import Block, Dataset
from linreg_flax._src.runtime.numerics import (
    adapt_tolerance,
    divide_or_zero,
    get_diagonal,
    keep_derivative,
    replace_zeros,
)
from linreg_flax._src.runtime.products import multiply_matrices, sum_leading_axis
from linreg_flax._src.runtime.tuning import CACHE_ENTRIES, choose_chunk_size, scale_for_device

# A dual coefficient vanishes with its row's weight, and its derivative then has no digits. Below
# this leverage, a derivative divides the residual by `1 - h` instead.
MIN_DUAL_LEVERAGE = 1e-4


def compute_leave_one_out(
    dataset: Dataset, moments: Moments, path: Factorization, penalties: Float[Array, "m"]
) -> Float[Array, "m k"]:
    """Return the weighted mean squared errors, in the units of `moments`.

    An unresolved one is NaN.
    """
    if moments.shares is not None:
        return map_penalties(
            lambda penalty: evaluate_path(
                partial(_score_wide, dataset, moments, penalty), path, penalty
            ),
            penalties,
            dataset,
        )
    constants = dataset.detach_derivatives()

    def score_penalties(factorization: Factorization) -> Float[Array, "m k"]:
        model = factorization.kernel, jnp.zeros(dataset.y.shape[1])
        projection = build_projection(
            constants, factorization.whitener, model, scale_penalty(factorization.penalty, moments)
        )
        removed = compute_shrinkage(factorization, penalties[None])[1]
        score = partial(
            _score_tall,
            constants,
            moments,
            factorization,
            projection,
            *jax.tree.map(
                lambda x: jnp.pad(x, ((1, 0), (0, 0))), (removed, factorization.coordinates)
            ),
        )
        return apply_fallback(
            factorization.error > 0, score, jnp.zeros((len(penalties), dataset.y.shape[1]))
        )

    def score_differentiably(
        penalty: Float[Array, "1 1"], factorization: Factorization
    ) -> Float[Array, "k"]:
        projection = project_ridge_fit(dataset, moments, factorization, penalty)
        size = projection.basis.shape[1]
        return _score_tall(
            dataset,
            moments,
            factorization,
            projection,
            jnp.zeros((size, 1)),
            jnp.zeros((size, dataset.y.shape[1])),
        )[0]

    unpenalized, penalized = lax.map(score_penalties, path)
    errors = jnp.where(penalties[:, None] > 0, penalized, unpenalized)
    if not dataset.config.is_differentiable:
        return errors
    changes = map_penalties(
        lambda penalty: evaluate_path(partial(score_differentiably, penalty), path, penalty),
        penalties,
        dataset,
    )
    return errors + keep_derivative(jnp.nan_to_num(changes))


def project_ridge_fit(
    dataset: Dataset, moments: Moments, factorization: Factorization, penalty: Float[Array, "#d 1"]
) -> Projection:
    """Return the fit's differentiable `Projection`, whose basis includes penalized null
    directions."""
    whitener = factorization.whitener
    if factorization.shrinkage is not None:
        whitener *= jnp.sqrt(factorization.shrinkage).T
    null_basis = factorization.null_projector * jnp.sqrt(invert_penalty(factorization, moments)).T
    model = get_ridge_model(dataset, moments, factorization, penalty)
    return build_projection(
        dataset, jnp.hstack([whitener, null_basis]), model, scale_penalty(penalty, moments)
    )


def resolve_high_errors(
    dataset: Dataset, moments: Moments, factorization: Factorization, projection: Projection
) -> tuple[HighLeverageRows, Callable[..., Array]]:
    """Return the rows of high leverage, and a function that divides their residuals by `1 - h`."""
    high = resolve_high_leverage(dataset, projection, flag_high_leverage(dataset, projection))
    terms = high.terms
    shares = high.shares
    # At leverage 1, residual and complement vanish with the penalty. This is the limit of their
    # ratio.
    metric = (
        jnp.pad(
            moments.unit[: moments.feature_count].min() / moments.unit[: moments.feature_count],
            (1, 0),
        )[:, None]
        ** 2
    )
    influence = projection.basis @ terms.T
    unpenalized = metric * (
        influence + projection.basis @ (projection.basis.T @ (projection.penalty * influence))
    )
    divisor = (unpenalized * influence).sum(0)[:, None]
    has_limit = is_resolved(shares * divisor / (metric * projection.basis**2).sum(), factorization)
    limit = unpenalized.T @ projection.params / jnp.where(has_limit, shares * divisor, 1)

    def divide_if_resolved(
        top: Array, bottom: Array, change: Array, fill: float = jnp.nan
    ) -> Array:
        is_clear, is_one = classify_leverage(bottom, factorization)
        # The terms' error meets the change of the fit, and must not show in the row's error.
        noise = factorization.error * jnp.linalg.norm(lax.stop_gradient(change), axis=0)
        is_clear &= (
            noise
            <= 0.1 * jnp.sqrt(lax.stop_gradient(shares))[..., None] * jnp.abs(top) + 1e-3 * bottom
        )
        errors = jnp.where(is_clear, top / jnp.where(is_clear, bottom, 1), limit[:, None])
        is_known = is_clear | (is_one & has_limit[..., None]) | (shares[..., None] == 0)
        return jnp.where(is_known, errors, fill)

    return high, divide_if_resolved


def _score_tall(
    dataset: Dataset,
    moments: Moments,
    factorization: Factorization,
    projection: Projection,
    removed: Float[Array, "r m"],
    coordinates: Float[Array, "r k"],
) -> Float[Array, "m k"]:
    """Score the penalties that remove these fractions of the `coordinates` of the projection's
    fit."""

    def sum_errors(
        terms: Array,
        residual: Array,
        shares: Array,
        complement: Array,
        divide: Callable[..., Array],
        dtype: Any,
    ) -> Array:
        terms, residual, shares, complement, own_coordinates = (
            part.astype(dtype) for part in (terms, residual, shares, complement, coordinates)
        )

        def sum_chunk(fractions: Float[Array, "j r"]) -> Float[Array, "j k"]:
            change = fractions.T[..., None] * own_coordinates[:, None]
            shifts = multiply_matrices(terms, change.reshape(len(change), -1)).reshape(
                len(terms), *change.shape[1:]
            )
            errors = divide(
                residual[:, None] + shifts,
                (complement + multiply_matrices(shares * terms**2, fractions.T))[..., None],
                change,
            )
            return sum_leading_axis(shares[..., None] * errors**2)

        count = removed.shape[1]
        chunk = choose_chunk_size(count, scale_for_device(2 * CACHE_ENTRIES) // residual.size)
        chunks = jnp.pad(removed.T.astype(dtype), ((0, -count % chunk), (0, 0))).reshape(
            -1, chunk, len(removed)
        )
        return lax.map(sum_chunk, chunks).reshape(-1, residual.shape[1])[:count]

    def sum_block(block: Block) -> tuple[Array, Array]:
        terms, residual, shares, complement = projection.project_block(block)
        is_high = complement < adapt_tolerance(MIN_COMPLEMENT)
        # With leverages clear of 1, the result's dtype has digits to spare. Rows are scaled by the
        # root of their share, so that those of tiny weight stay within its range.
        dtype = float if dataset.config.is_differentiable else dataset.config.result_dtype
        roots = 1 if dataset.config.is_differentiable else jnp.sqrt(shares)
        errors = sum_errors(
            roots * terms,
            roots * residual,
            jnp.where(is_high, 0, shares if dataset.config.is_differentiable else 1.0),
            jnp.where(is_high, 1, complement),
            lambda top, bottom, _: top / bottom,
            dtype,
        )
        return errors, is_high.sum()

    def score_high_leverage() -> Float[Array, "m k"]:
        high, divide = resolve_high_errors(dataset, moments, factorization, projection)
        if dataset.config.is_differentiable:  # A NaN would reach the other penalties' derivatives.
            divide = partial(divide, fill=0.0)
        return sum_errors(high.terms, high.residual, high.shares, high.complement, divide, float)

    errors, high_count = dataset.sum_blocks(sum_block, size=dataset.get_block_size(len(removed)))
    if dataset.config.omits_fallbacks:
        return jnp.where(high_count > 0, jnp.nan, errors)
    return errors + run_if(high_count > 0, score_high_leverage, jnp.zeros_like(errors))


def _score_wide(
    dataset: Dataset, moments: Moments, penalty: Float[Array, "1 1"], factorization: Factorization
) -> Float[Array, "k"]:
    weights = dataset.gather_rows().read_block().weights
    return (weights * compute_wide_errors(dataset, moments, penalty, factorization) ** 2).sum(
        0
    ) / replace_zeros(weights.sum())


def compute_wide_errors(
    dataset: Dataset, moments: Moments, penalty: Float[Array, "#d 1"], factorization: Factorization
) -> Float[Array, "n k"]:
    """Return each row's leave-one-out residual, from the dual coefficients."""
    X, y, weights, *_ = dataset.gather_rows().read_block()
    if dataset.config.is_differentiable:
        kernel, level, dual, unexplained = solve_dual_implicit(
            dataset, moments, factorization, penalty, lambda y: jnp.eye(len(y))
        )
        numerators = (dual @ y, unexplained @ y)
        diagonals = (get_diagonal(dual), get_diagonal(unexplained))
    else:
        weighted, _, projector = get_dual_operators(moments, factorization)
        inverse_penalty = invert_penalty(factorization, moments)[0]
        projector = projector * weights.T
        numerators = (
            weighted @ factorization.scale_coordinates(weighted.T @ y)
            + inverse_penalty * (projector @ y),
            projector @ y,
        )
        diagonals = (
            (weighted**2 @ factorization.scale_coordinates(jnp.ones_like(weights)))[:, 0]
            + inverse_penalty * get_diagonal(projector),
            get_diagonal(projector) * (inverse_penalty == 0),
        )
    diagonal, null_diagonal = (part[:, None] for part in diagonals)
    # Without a penalty, a row that depends on others has the usual error of least squares.
    is_dependent = get_diagonal(factorization.null_projector)[:, None] * null_diagonal > 0
    errors = divide_or_zero(
        jnp.where(is_dependent, *numerators[::-1]), jnp.where(is_dependent, null_diagonal, diagonal)
    )
    if not dataset.config.is_differentiable:
        return errors
    hat = X @ kernel + level
    leverage = get_diagonal(hat)[:, None]
    is_light = leverage < MIN_DUAL_LEVERAGE
    return jnp.where(is_light, (y - hat @ y) / jnp.where(is_light, 1 - leverage, 1), errors)
