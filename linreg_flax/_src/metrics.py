"""Scores of predictions."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.data import read_paired_data
from linreg_flax._src.linalg.moments import check_weights, count_weights, find_scaling
from linreg_flax._src.runtime.dataset import Block, Dataset, Scaling
from linreg_flax._src.runtime.driver import Solver, pad_small_data, run_solver
from linreg_flax._src.runtime.numerics import replace_zeros, sqrt_or_zero
from linreg_flax._src.runtime.status import Status, fill_failed, first_failure, flag_status


def mse(
    y: ArrayOrFrame, pred: ArrayOrFrame, *, weights: ArrayOrFrame | None = None
) -> Float[Array, ""]:
    """Compute the mean squared error, `sum(w * (pred - y)**2) / sum(w)`.

    Args:
        y: Targets of shape (n,) or (*rows, k), such as (batch, sequence, targets).
        pred: Predictions of the same shape. Shapes (n,) and (n, 1) match.
        weights: Non-negative row weights of shape (n,) or `rows`.

    Returns:
        A scalar: the mean over targets.

    Raises:
        ValueError: If the shapes differ, or a concrete value in a weighted row is not finite.

    Examples:
        >>> float(mse([0, 1, 2], [[0], [1], [5]]))
        3.0
    """
    return _compute_scores(y, pred, weights).mse


def rmse(
    y: ArrayOrFrame, pred: ArrayOrFrame, *, weights: ArrayOrFrame | None = None
) -> Float[Array, ""]:
    """Compute the root mean squared error, `sqrt(mse(y, pred))`.

    Args:
        y: Targets of shape (n,) or (*rows, k), such as (batch, sequence, targets).
        pred: Predictions of the same shape. Shapes (n,) and (n, 1) match.
        weights: Non-negative row weights of shape (n,) or `rows`.

    Returns:
        A scalar: the root of the mean over targets.

    Raises:
        ValueError: If the shapes differ, or a concrete value in a weighted row is not finite.

    Examples:
        >>> float(rmse([0, 1, 2], [2, 3, 4]))
        2.0
    """
    return _compute_scores(y, pred, weights).rmse


def r2_score(
    y: ArrayOrFrame, pred: ArrayOrFrame, *, weights: ArrayOrFrame | None = None
) -> Float[Array, ""]:
    """Compute the coefficient of determination, `1 - mse / var(y)`.

    Args:
        y: Targets of shape (n,) or (*rows, k), such as (batch, sequence, targets).
        pred: Predictions of the same shape. Shapes (n,) and (n, 1) match.
        weights: Non-negative row weights of shape (n,) or `rows`.

    Returns:
        A scalar: the mean over targets. A constant y scores 1 if it is predicted exactly, else 0.

    Raises:
        ValueError: If the shapes differ, or a concrete value in a weighted row is not finite.

    Examples:
        >>> float(r2_score([0, 2], [0, 1]))
        0.5
    """
    return _compute_scores(y, pred, weights).r2


class _Scores(NamedTuple):
    mse: Float[Array, ""]
    rmse: Float[Array, ""]
    r2: Float[Array, ""]
    status: Int[Array, ""]


def _compute_scores(y: Any, pred: Any, weights: Any) -> _Scores:
    return run_solver(Solver(_build_scores), pad_small_data(read_paired_data(y, pred, weights)))


def _build_scores(dataset: Dataset, _: None) -> _Scores:
    """The dataset's X holds the predictions.

    Both parts take y's origin, and one unit for each target.
    """
    k = dataset.y.shape[1]
    origin, unit, weight = find_scaling(dataset.detach_derivatives())
    unit = jnp.maximum(unit[:k], unit[k:])
    columns = np.tile(np.arange(k), 2)

    def sum_block(block: Block) -> tuple[Array, Array]:
        terms = (block.X - block.y) ** 2, block.y, block.y**2
        return count_weights(block.weights), jnp.stack(
            [(block.weights * term).sum(0) for term in terms]
        )

    dataset = dataset.replace(scaling=Scaling(origin[k + columns], unit[columns], weight))
    totals, sums = dataset.sum_blocks(sum_block)
    checks = (
        dataset.detach_derivatives().sum_blocks(sum_block)
        if dataset.config.is_differentiable
        else (totals, sums)
    )
    status = first_failure(
        check_weights(checks[0]), flag_status(~jnp.isfinite(checks[1]), Status.NON_FINITE)
    )
    error, mean, squares = fill_failed(status, sums / replace_zeros(totals[0]), 0)
    variance = squares - mean**2
    r2 = jnp.where(variance > 0, 1 - error / replace_zeros(variance), error == 0)
    largest = jnp.max(unit, where=error > 0, initial=unit.min())
    root = sqrt_or_zero(jnp.mean(error * jnp.minimum(unit / largest, 1) ** 2)) * largest
    scores = fill_failed(status, (jnp.mean(error * unit * unit), root, r2.mean()))
    return _Scores._make((*optax.tree.cast(scores, dataset.config.result_dtype), status))
