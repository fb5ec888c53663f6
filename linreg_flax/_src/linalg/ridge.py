"""Ridge regression from `Moments`, for a penalty of any shape: one, by feature, by target or by
both."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.linalg.factorization import Factorization, complete_rank, factorize_moments
from linreg_flax._src.linalg.implicit import Source, get_ridge_model
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.path import evaluate_path, factorize_path
from linreg_flax._src.linalg.refinement import MAX_REFINABLE_INFLATION, refine_solution
from linreg_flax._src.linalg.root import attach_qr_root, attach_root
from linreg_flax._src.runtime.control import select_tree
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import (
    adapt_tolerance,
    get_eps,
    get_max,
    is_narrow,
    keep_derivative,
)
from linreg_flax._src.runtime.status import Status, flag_invalid_hyperparameters


class Solution(NamedTuple):
    """What `solve_ridge` finds without derivatives. The status is that of `moments`.

    With a penalty by target, `factorization` is a path. With one by both, it is unused.
    """

    moments: Moments
    factorization: Factorization
    level: Float[Array, "k"]
    rank: Int[Array, ""]


def convert_to_penalty(ridge: Array) -> Float[Array, "#d #k"]:
    """Return `ridge / 2` as a matrix, with 0 in place of invalid entries."""
    return jnp.atleast_2d(jnp.where(jnp.isfinite(ridge) & (ridge >= 0), ridge, 0)).astype(float) / 2


def solve_ridge(
    moments: Moments,
    ridge: Array,
    dataset: Dataset | None = None,
    max_inflation: float | None = None,
) -> Solution:
    """Factorize and solve. Without `dataset`, `moments` must have an accurate root."""
    moments = moments.with_failure(flag_invalid_hyperparameters(ridge))
    penalty = convert_to_penalty(ridge)
    level = jnp.zeros(moments.config.target_count)
    if penalty.shape[1] > 1:
        if dataset is not None:
            moments = (attach_root if moments.shares is None else attach_qr_root)(dataset, moments)
        path = factorize_path(moments, penalty[0] * (len(penalty) == 1))
        rank = path.rank[(penalty > 0).all().astype(int) * (len(penalty) == 1)]
        return Solution(
            moments.with_failure(moments.status, path.status.max()),
            path,
            level,
            complete_rank(rank, moments, None),
        )
    is_refined = (
        dataset is not None
        and moments.shares is None
        and not is_narrow(moments.config.result_dtype)
    )
    factorization = factorize_moments(
        moments,
        penalty,
        dataset,
        max_inflation or (adapt_tolerance(MAX_REFINABLE_INFLATION) if is_refined else None),
    )
    if is_refined and dataset is not None:
        (kernel, level), _ = refine_solution(
            dataset, moments, factorization, get_eps(float) / jnp.minimum(factorization.error, 0.1)
        )
        factorization = factorization._replace(kernel=kernel)
    return Solution(
        moments.replace(status=factorization.status),
        factorization,
        level,
        complete_rank(factorization.rank, moments, dataset),
    )


def build_ridge_model(
    source: Source, solution: Solution, ridge: Array
) -> tuple[Array, Array, Int[Array, ""]]:
    """Return the kernel and level with their derivatives in `source` and `ridge`, and the
    status."""
    moments, factorization, level, _ = solution
    penalty = convert_to_penalty(ridge)
    d = moments.feature_count
    if penalty.shape[1] == 1:
        kernel, level_change = get_ridge_model(source, moments, factorization, penalty)
        return kernel, level + keep_derivative(level_change), moments.status
    if len(penalty) == 1:
        return *evaluate_path(
            lambda part: get_ridge_model(source, moments, part, penalty), factorization, penalty
        ), moments.status

    @jax.checkpoint  # A factorization for each target is too large to keep.
    def solve_target(target: Int[Array, ""]) -> tuple[Array, Array, Array]:
        def select_columns(matrix: Array) -> Array:
            return jnp.hstack([matrix[:, :d], matrix[:, d + target, None]])

        single = moments.replace(
            covariance=jax.tree.map(select_columns, moments.covariance),
            root=moments.root._replace(matrix=select_columns(moments.root.matrix)),
        )
        factorization = factorize_moments(single, lax.stop_gradient(penalty)[:, target, None])
        kernel, level = get_ridge_model(
            source, moments, factorization, penalty[:, target, None], lambda y: y[..., target, None]
        )
        return kernel[:, 0], level[0], factorization.status

    kernels, levels, statuses = lax.map(solve_target, jnp.arange(penalty.shape[1]))
    return kernels.T, levels, statuses.max()


def convert_to_ridge(penalty: dict[str, Array], get_weight: Callable[[], Array]) -> Array:
    """Return the `ridge` that `read_ridge_or_alpha` stands for, given the total weight."""
    if "ridge" in penalty:
        return penalty["ridge"]
    weight = get_weight()
    alpha = penalty["alpha"].astype(float)
    ridge = 2 * alpha / jnp.where(jnp.isfinite(weight) & (weight > 0), weight, 1)
    return jnp.where(jnp.isfinite(alpha), jnp.minimum(ridge, get_max(float)), alpha)


def accept_empty(
    penalty: dict[str, Array], moments: Moments, status: Array
) -> tuple[Moments, Array]:
    """With a positive `alpha`, no rows have the solution 0. Return its moments and status."""
    if "ridge" in penalty:
        return moments, status
    is_empty = (status == Status.NO_DATA) & (penalty["alpha"] > 0).all()
    return moments.replace(
        origin=select_tree(is_empty, DoubleFloat(0, 0), moments.origin)
    ), jnp.where(is_empty, 0, status)
