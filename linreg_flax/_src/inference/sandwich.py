"""Robust covariances, which estimate the errors' variances from the residuals.

A row's score is its share times its residual times its terms. In whitened coordinates the bread of
the sandwich is the identity, so the covariance is the Gram matrix of sums of scores: over one row
for HC1 and HC3, over a cluster, or for HAC over every window of `lags + 1` observations. Two rows j
apart share `lags + 1 - j` windows, which gives Bartlett's weights. The corrections for small
samples are statsmodels'.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.inference.statistics import Statistics
from linreg_flax._src.linalg.factorization import Factorization
from linreg_flax._src.linalg.leverage import (
    MAX_LEVERAGE_INFLATION,
    HighLeverageRows,
    Projection,
    classify_leverage,
    flag_high_leverage,
    get_global_indices,
    resolve_high_leverage,
)
from linreg_flax._src.linalg.rank import MIN_RESOLVED_RATIO
from linreg_flax._src.linalg.root import compute_inflation, get_resolution, reduce_to_triangle
from linreg_flax._src.runtime.control import apply_fallback, build_zeros, run_if
from linreg_flax._src.runtime.dataset import Block, Dataset
from linreg_flax._src.runtime.numerics import (
    adapt_tolerance,
    compute_cholesky,
    get_diagonal,
    invert_upper,
    keep_derivative,
    replace_zeros,
)
from linreg_flax._src.runtime.products import compute_cross_product
from linreg_flax._src.runtime.status import Status, first_failure, flag_status

# A robust error counts as 0 if the solve's own error could have made it, and if it is also under
# this fraction of the classical error. Without the second test, a nearly exact fit would have none.
MAX_ZERO_ERROR_RATIO = 1e-3


def _sum_clusters(
    dataset: Dataset, get_scores: Callable[[Block], Array], count: int, width: int
) -> Array:
    return dataset.reduce_devices(
        dataset.reduce_blocks(
            lambda sums, block: sums.at[block.ids].add(get_scores(block), mode="drop"),
            jnp.zeros((count, width)),
        )
    )


def _get_sums(block: Block, *_: Any) -> Array:
    """Return the rows of a dataset that holds sums of scores."""
    return block.X


def _sum_windows(
    dataset: Dataset, get_scores: Callable[[Block], Array], lags: Int[Array, ""]
) -> Array:
    """Return the windows' sums as differences of running sums, which end at 0 by the normal
    equations."""
    block = dataset.read_block()
    scores, is_observed = (
        dataset.stack_devices(part) for part in (get_scores(block), jnp.sign(block.weights))
    )
    positions = jnp.arange(len(scores))
    count = is_observed.sum()
    running = jnp.cumsum(scores, 0)[jnp.flatnonzero(is_observed, size=len(scores))]
    earlier = jnp.where((positions > lags)[:, None], running[positions - lags - 1], 0)
    ending_inside = jnp.where((positions < count)[:, None], running - earlier, 0)
    ending_after = jnp.where(
        ((positions < count) & (positions >= count - lags - 1))[:, None], running, 0
    )
    return jnp.vstack([ending_inside, ending_after]) / jnp.sqrt(lags + 1.0)


def compute_robust_statistics(
    dataset: Dataset, factorization: Factorization, statistics: Statistics, cov: str, number: Any
) -> tuple[Statistics, Int[Array, ""]]:
    """Replace the classical covariance, and return a status. `number` is `num_groups` or `lags`."""
    projection = statistics.projection
    width = len(projection.basis)
    count = statistics.df_resid + factorization.rank + dataset.config.use_bias
    freedom = jnp.maximum(statistics.df_resid, 1)
    correction = count / freedom if cov == "HC1" else 1
    status = jnp.int32(0)
    if cov == "cluster":
        sum_clusters = partial(_sum_clusters, count=dataset.config.group_count)
        clusters = jnp.sum(
            sum_clusters(dataset.detach_derivatives(), lambda block: block.weights, width=1) > 0,
            dtype=float,
        )
        correction = jnp.maximum(clusters / jnp.maximum(clusters - 1, 1) * (count - 1) / freedom, 1)
        status = first_failure(
            dataset.check_ids(number), flag_status(clusters < 2, Status.INVALID_SETTING)
        )
        statistics = statistics._replace(df_inference=clusters - 1)
    elif cov == "HAC":
        status = flag_status(number < 0, Status.INVALID_SETTING)
    flags = flag_high_leverage(dataset, projection)
    resolve = jax.jit(lambda: resolve_high_leverage(dataset, projection, flags))
    high = run_if(dataset.reduce_devices(flags.sum()) > 0, resolve, build_zeros(resolve))
    # A row of leverage 1 has no residual to learn from, and takes the pooled variance.
    if cov == "HC3":
        is_clear, is_one = classify_leverage(high.complement, factorization)
        pooled = statistics.spread * lax.rsqrt(replace_zeros(high.shares))
        high = high._replace(
            residual=jnp.where(
                is_clear, high.residual / jnp.where(is_clear, high.complement, 1), pooled
            )
        )
        status = flag_status((high.shares > 0) & ~is_clear & ~is_one, Status.OUT_OF_RANGE)

    def compute_spread(target: Int[Array, ""]) -> tuple[Array, Array]:
        def get_scores(
            block: Block, projection: Projection = projection, high: HighLeverageRows = high
        ) -> Array:
            terms, residual, shares, complement = projection.project_block(block)
            is_high = flags[block.indices, None]
            residual = residual[:, target, None] / jnp.where(
                is_high | (cov != "HC3"), 1, complement
            )
            is_match = get_global_indices(dataset, block.indices)[:, None] == high.indices
            return (
                shares
                * jnp.where(is_high, is_match @ high.residual[:, target, None], residual)
                * terms
            )

        get_rows: Callable[..., Array]
        if cov in ("HC1", "HC3"):
            rows = dataset
            get_rows = get_scores
        else:
            sums = (
                sum_clusters(dataset, get_scores, width=width)
                if cov == "cluster"
                else _sum_windows(dataset, get_scores, jnp.maximum(number, 0))
            )
            rows = Dataset(sums, sums[:, :0], dataset.config._replace(axes=()))
            get_rows = _get_sums
        gram = correction * rows.sum_blocks(
            lambda block: compute_cross_product(*[get_rows(block)] * 2)
        )
        constants = lax.stop_gradient((projection, high))
        triangle = compute_cholesky(lax.stop_gradient(gram))
        is_accurate = compute_inflation(
            invert_upper(triangle), get_diagonal(lax.stop_gradient(gram))
        ) <= adapt_tolerance(MAX_LEVERAGE_INFLATION)

        def compute_by_qr() -> Array:
            triangle = reduce_to_triangle(
                rows.detach_derivatives(), lambda block: get_rows(block, *constants), width, 0
            )
            return jnp.nan_to_num(triangle[:width]) * jnp.sqrt(correction)

        return apply_fallback(
            ~is_accurate, compute_by_qr, triangle * (get_diagonal(gram) > 0)
        ), keep_derivative(jnp.nan_to_num(gram))

    spread, change = lax.map(compute_spread, jnp.arange(dataset.y.shape[1]))
    # A standard error is relative to y's deviation, which is `√(explained + unexplained)`.
    noise = jnp.minimum(
        2 * factorization.error * jnp.sqrt(statistics.explained + statistics.unexplained),
        MAX_ZERO_ERROR_RATIO * statistics.spread,
    )
    min_spread = lax.stop_gradient(jnp.sqrt(correction) * noise)
    sums = dataset.sum_residuals(jnp.zeros_like(projection.params[1:]), jnp.zeros_like(noise))
    coordinates = jnp.vstack([sums.total, sums.cross]).T @ projection.basis / projection.weight
    # Directions outside the fit have coordinate 0, and the constant is not tested.
    fitted = (
        jnp.pad(factorization.coordinate_projector, (1, 0)).at[0, 0].set(dataset.config.use_bias)
    )
    tested = fitted - jnp.outer(statistics.constant, statistics.constant)
    wald = jax.vmap(partial(_compute_wald, tested))(
        spread, change, coordinates, lax.stop_gradient(statistics.spread), min_spread
    )
    return statistics._replace(
        spread=spread, spread_change=change, min_spread=min_spread, wald=wald
    ), status


def _compute_wald(
    tested: Float[Array, "r r"],
    spread: Array,
    change: Array,
    coordinates: Array,
    scale: Array,
    min_spread: Array,
) -> Float[Array, ""]:
    """Return the statistic along the projector `tested`, or NaN if the covariance is singular
    there."""
    filler = (jnp.eye(len(tested)) - tested) * replace_zeros(scale)
    rows = jnp.vstack([spread @ tested, filler])
    inverse = invert_upper(jnp.linalg.qr(lax.stop_gradient(rows), mode="r"))
    is_regular = (inverse**2).sum() * jnp.maximum(
        25 * min_spread,
        get_resolution() * adapt_tolerance(MIN_RESOLVED_RATIO) * jnp.abs(spread).max(),
    ) ** 2 < 1
    inverse = jnp.where(is_regular, inverse, 0)
    whitened = rows @ inverse
    covariance = (
        jnp.eye(len(tested))
        + keep_derivative(whitened.T @ whitened)
        + inverse.T @ tested @ change @ tested @ inverse
    )
    coordinates = coordinates @ tested @ inverse
    return jnp.where(
        is_regular,
        ((coordinates @ invert_upper(jnp.linalg.cholesky(covariance, upper=True))) ** 2).sum(),
        jnp.nan,
    )
