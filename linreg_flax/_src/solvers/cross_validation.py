"""K-fold cross-validation, for ridge and lasso paths.

One pass gives the moments of each fold of tall data, and merging them gives those of its training
rows. Wide data keeps its rows, which are masked. The last fold is empty, so it trains on all
rows.

A derivative through moments would lose twice the digits that one through the rows does. So
under differentiation, each fold reads its masked rows again.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.linalg.implicit import Source
from linreg_flax._src.linalg.merge import merge_pair, merge_preceding
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.root import compute_group_moments, summarize_rows
from linreg_flax._src.runtime.control import build_zeros, index_tree
from linreg_flax._src.runtime.dataset import MAX_SAFE_ENTRY, Dataset
from linreg_flax._src.runtime.groups import GroupedDataset
from linreg_flax._src.runtime.loops import map_factorizations, reduce_mapped
from linreg_flax._src.runtime.numerics import (
    adapt_range,
    divide_or_zero,
    replace_zeros,
)
from linreg_flax._src.runtime.status import has_result
from linreg_flax._src.runtime.tuning import get_max_batch_entries


class Fold(NamedTuple):
    """One split. Both sources measure rows about the origin and in the units of `moments`.

    Attributes:
        moments: Of the training rows, as constants.
        dataset: The training rows if they are wide, for `factorize_moments`.
    """

    moments: Moments
    dataset: Dataset | None
    training: Source
    held_out: Source

    def get_training_fraction(self) -> Float[Array, ""]:
        weight = self.training.sum_weights()
        return divide_or_zero(weight, weight + self.held_out.sum_weights())

    def score_model(self, *model: Any) -> Float[Array, "m"]:
        """Return the held-out squared errors of `(kernel, level)`, summed with their shares of all
        weight."""
        weight = self.held_out.sum_weights()
        squares = self.held_out.sum_residuals(*model).squares * replace_zeros(
            lax.stop_gradient(weight)
        )
        return divide_or_zero(squares, weight + self.training.sum_weights())


def compute_fold_moments(dataset: Dataset, *_: Any) -> tuple[Moments, Moments] | None:
    """Return the stacked moments of each fold's training rows and of its own, if the data is
    tall."""
    if dataset.is_wide:
        return None
    count = dataset.config.group_count
    held_out = compute_group_moments(GroupedDataset.sort_rows(dataset, count + 1))
    merge = map_factorizations(merge_pair, count + 1, dataset.X.shape[1])
    training = merge_preceding(merge, held_out, count)
    return training, jax.vmap(
        lambda own, other: own.convert_units(other.unit).shift_origin(other.origin)
    )(held_out, training)


def split_folds(dataset: Dataset, stacks: tuple[Moments, Moments] | None) -> Callable[[Any], Fold]:
    """Return the function from an index to its `Fold`."""
    if stacks is None:
        dataset = dataset.gather_rows()
    elif not dataset.config.is_differentiable:
        return partial(index_tree, Fold(stacks[0], None, *stacks))

    summarize = jax.jit(summarize_rows)  # It is traced once for all uses.

    def get_fold(index: Any) -> Fold:
        training = dataset.mask_rows(dataset.ids != index)
        held_out = dataset.mask_rows(dataset.ids == index)
        if stacks is None:
            constants = training.detach_derivatives()
            status = dataset.check_ids(dataset.config.group_count)
            moments = summarize(constants).with_failure(status)
            weight = held_out.get_weights().sum()
        else:
            constants = None
            moments = index_tree(stacks[0], index)
            weight = stacks[1].weight[index]
        return Fold(
            moments,
            constants,
            training.scale_like(moments),
            held_out.scale_like(moments.replace(weight=weight)),
        )

    return get_fold


def cross_validate[T](
    fit_path_fn: Callable[[Fold], tuple[Array, Int[Array, ""], T]],
    get_fold: Callable[[Any], Fold],
    count: int,
) -> tuple[Array, Int[Array, ""], T]:
    """Return the total errors in the units of all rows, the worst status, and the last fold's path.

    `fit_path_fn` returns a fold's errors of shape (m, k), its status and its path.
    """
    whole, _, source, _ = get_fold(count)
    d = whole.feature_count

    @jax.jit  # It is traced once, for its shapes and for the loop.
    @jax.checkpoint
    def fit_fold(index: Int[Array, ""]) -> tuple[Array, Array, T]:
        fold = get_fold(index)
        errors, status, path = fit_path_fn(fold)
        return (
            errors
            * jnp.minimum(fold.moments.unit[d:] / whole.unit[d:], adapt_range(MAX_SAFE_ENTRY)) ** 2,
            status,
            path,
        )

    def add_fold(carry: tuple[Array, Array, T], result: tuple[Array, Array, T]) -> Any:
        errors, status, path = result
        return (
            carry[0] + errors,
            jnp.where(has_result(carry[1]) & (status != 0), status, carry[1]),
            path,
        )

    errors, _, path = build_zeros(fit_fold, jnp.array(0))
    # Folds that read rows would each keep their own copy of them.
    is_batched = isinstance(source, Moments) and (
        count * optax.tree.size((source, path)) <= get_max_batch_entries()
    )
    return reduce_mapped(fit_fold, add_fold, (errors, whole.status, path), count + 1, is_batched)
