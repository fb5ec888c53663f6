"""The solvers that create, merge and decay `StoredMoments`."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.inference.magnitude import compute_y_magnitude
from linreg_flax._src.linalg.moments import Moments, compute_moments, differentiate_moments
from linreg_flax._src.linalg.root import (
    attach_root,
    compute_group_moments,
    count_clear_directions,
)
from linreg_flax._src.online.deferred_root import can_defer_root, defer_root, merge_deferred
from linreg_flax._src.online.stored_moments import StoredMoments
from linreg_flax._src.runtime.control import apply_fallback, stack_trees
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.driver import Static
from linreg_flax._src.runtime.groups import GroupedDataset
from linreg_flax._src.runtime.numerics import (
    divide_or_zero,
    get_diagonal,
    get_eps,
    get_tiny,
    keep_derivative,
    replace_zeros,
)
from linreg_flax._src.runtime.status import Status, fill_failed, first_failure, flag_status

# The rows that follow a decay may outweigh what it removed by this factor.
MAX_NEW_WEIGHT = 1e4


def compute_chunk_moments(dataset: Dataset, _: Static) -> tuple[Moments, Array, Any]:
    """Return the moments and y's magnitude, and with groups the order of the rows."""
    if not dataset.config.group_count:
        attach = defer_root if can_defer_root(dataset) else attach_root
        return attach(dataset, compute_moments(dataset)), compute_y_magnitude(dataset), None
    groups = GroupedDataset.sort_rows(dataset, dataset.config.group_count)
    return compute_group_moments(groups), compute_y_magnitude(groups), groups.subset


def build_chunk_stats(
    dataset: Dataset, state: tuple[Moments, Array, Any], kind: Static
) -> StoredMoments:
    moments, y_magnitude, subset = state
    if subset is not None:
        dataset = GroupedDataset(**vars(dataset) | {"subset": subset})
    moments = differentiate_moments(dataset, moments)
    weight = moments.weight * dataset.weight_unit
    moments = moments.replace(weight=weight, count=moments.count + keep_derivative(weight))
    return dataset.map_groups(kind.value._from_moments)(moments, y_magnitude)


def merge_stats[Stats: StoredMoments](dataset: Dataset, _: None, *parts: Stats) -> Stats:
    """Merge two sets of statistics, or the elements of one stack."""
    convert = partial(StoredMoments._to_moments, config=dataset.config)
    stack = jax.vmap(convert)(parts[0]) if len(parts) == 1 else stack_trees(*map(convert, parts))
    magnitudes, residuals = (
        jnp.stack([getattr(part, name) for part in parts]).reshape(
            len(stack.status), -1, dataset.config.target_count
        )
        for name in ("y_magnitude", "residual")
    )
    totals = jnp.stack([stack.count, stack.weight], 1)[..., None]
    merged = parts[0]._from_moments(
        merge_deferred(stack), divide_or_zero((totals * magnitudes).sum(0), totals.sum(0))
    )
    return merged.replace(
        residual=jnp.where(jnp.isnan(residuals).any((0, 1)), jnp.nan, merged.residual)
    )


def decay_stats[Stats: StoredMoments](
    _: Dataset, __: None, stats: Stats, factor: DoubleFloat
) -> Stats:
    """Multiply every weight by `factor`.

    The moments are per unit of weight, and keep their values.
    """
    count, weight = stats.totals.to_value()
    dtype = stats.unit.dtype
    scale = factor.to_value()
    status = first_failure(
        stats.status, flag_status(~((scale >= 0) & (scale <= 1)), Status.INVALID_SETTING)
    )
    scale = fill_failed(status, scale, 0)
    totals = jnp.append(count, weight * scale)
    is_empty = totals[1] < get_tiny(dtype)
    # Derivatives are those of raw sums over the total weight, or over 1 if there is none.
    ratio = scale * lax.stop_gradient(replace_zeros(weight) / jnp.where(is_empty, 1, totals[1]))

    def scale_field(field: DoubleFloat, is_centered: bool) -> DoubleFloat:
        value = field.to_value()
        change = keep_derivative(ratio * (keep_derivative(value) if is_centered else value))
        return DoubleFloat.from_value(
            jnp.where(is_empty & (not is_centered), 0, lax.stop_gradient(value)) + change, dtype
        )

    return stats.replace(
        totals=DoubleFloat.from_value(jnp.where(is_empty, keep_derivative(totals), totals), dtype),
        mean=scale_field(stats.mean, True),
        covariance=scale_field(stats.covariance, False),
        y_variance=scale_field(stats.y_variance, False),
        min_rank=_lower_min_rank(*lax.stop_gradient((stats, scale))),
        status=status,
    )


def _lower_min_rank(stats: StoredMoments, factor: Float[Array, ""]) -> Int[Array, ""]:
    """Remove from `min_rank` the directions that are decaying away.

    A solve fails if it cannot resolve `min_rank` directions, since extreme rows must then hide
    some. Decay shrinks eigenvalues gradually, so lower `min_rank` before they cross the cutoff.
    """
    d = len(stats.covariance.high)
    dtype = stats.unit.dtype

    def count_lasting_directions() -> Int[Array, ""]:
        covariance = stats.covariance.to_value()[:, :d]
        scale = jnp.sqrt(replace_zeros(get_diagonal(covariance)))
        values = lax.linalg.eigh(covariance / scale / scale[:, None], symmetrize_input=False)[1]
        now, later = count_clear_directions(
            values * jnp.append(1, factor / MAX_NEW_WEIGHT)[:, None], values[-1]
        )
        # A column that has stopped varying keeps its eigenvalue until it underflows.
        later -= (
            (get_diagonal(covariance) > 0) & (stats.unit[:d] < get_tiny(dtype) / get_eps(dtype))
        ).sum()
        return jnp.where(
            now >= stats.min_rank, later.clip(0, stats.min_rank), stats.min_rank
        ).astype(np.int32)

    return apply_fallback(
        (stats.min_rank > 0) & (factor < 1), count_lasting_directions, stats.min_rank
    )
