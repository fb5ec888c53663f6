"""`SufficientStats`: the moments of some rows, in a form that callers can hold, merge and store."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from linreg_flax._src.inference.summary import Summary
from linreg_flax._src.inputs.aliases import ArrayOrFrame, RowLabels
from linreg_flax._src.inputs.arrays import (
    check_hyperparameter,
    is_traced,
    read_state_dtype,
    validate_positive_int,
)
from linreg_flax._src.inputs.data import read_training_data
from linreg_flax._src.inputs.ids import with_ids
from linreg_flax._src.inputs.labels import Labels, merge_labels, remove_names
from linreg_flax._src.inputs.penalties import read_decay, read_ridge_or_alpha
from linreg_flax._src.inputs.transfers import allow_constant_transfers, to_host
from linreg_flax._src.online.stored_moments import StoredMoments
from linreg_flax._src.online.stream_solve import (
    build_stats_fit,
    build_stats_summary,
    compute_stats_mse,
    solve_stats,
)
from linreg_flax._src.online.stream_updates import (
    build_chunk_stats,
    compute_chunk_moments,
    decay_stats,
    merge_stats,
)
from linreg_flax._src.result import Fit
from linreg_flax._src.runtime.control import vmap_over_stack
from linreg_flax._src.runtime.driver import Solver, Static, pad_small_data, run_solver
from linreg_flax._src.runtime.numerics import FLOAT64
from linreg_flax._src.runtime.sharding import find_placement, reshard_tree
from linreg_flax._src.serialization import convert_to_dict, register_storable, restore_from_dict

# The statistics hold 4 d² numbers, which here take 4 GB in float32. A stack may hold as many.
MAX_STATS_COLUMNS = 2**14
MAX_STATS_NUMBERS = 4 * MAX_STATS_COLUMNS**2
# Without `num_groups`, elements that no row can belong to may take this many: 64 MB in float32.
MAX_UNUSED_NUMBERS = 2**24
RENUMBERING_HINT = (
    "Ids index the result from 0, so renumber labels such as dates with "
    "numpy.unique(groups, return_inverse=True)[1]."
)


@register_storable
class SufficientStats(StoredMoments):
    """All that least squares needs to know of some rows, in a size that ignores their number.

    It may be a stack, with one element for each group. Then its methods work element by element.

    >>> first, second = sufficient_stats([[0], [1]], [1, 3]), sufficient_stats([[2], [3]], [4, 8])
    >>> first.merge(second).solve().equation()
    'y = 0.700 + 2.20*x1'
    """

    @classmethod
    def empty(
        cls,
        num_features: int,
        *,
        num_targets: int | None = None,
        num_groups: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> SufficientStats:
        """Return the statistics of no rows, which are the identity of `merge`.

        `num_targets=None` stands for a 1-D y. With `num_groups`, it is a stack of that many.

        Args:
            num_features: The number of columns of X.
            num_targets: The number of columns of y.
            num_groups: The size of the stack.
            dtype: The floating type. The default is JAX's.

        Returns:
            Statistics whose `count` is 0.

        Raises:
            ValueError: If a size is not positive, or the result would pass the size limits.
        """
        d = validate_positive_int(num_features, "num_features")
        k = 1 if num_targets is None else validate_positive_int(num_targets, "num_targets")
        batch = () if num_groups is None else (validate_positive_int(num_groups, "num_groups"),)
        _check_size(d, k, *batch)
        return cls._create_empty(
            batch, d, k, read_state_dtype(dtype), Labels(vector_target=num_targets is None)
        )

    @property
    def count(self) -> Any:
        """How many rows had a positive weight: exact to 2**48, or a float when traced."""
        with allow_constant_transfers():
            high = self.totals.high[..., 0]
            low = self.totals.low[..., 0]
        return (
            lax.stop_gradient(high + low)
            if is_traced(high)
            else np.array([high, low], np.int64).sum(0)
        )

    @property
    def total_weight(self) -> Float[Array, "*batch"]:
        """The sum of the weights."""
        with allow_constant_transfers():
            return self.totals.high[..., 1]

    def merge(self, other: SufficientStats) -> SufficientStats:
        """Return the statistics of both sets of rows. Named columns are matched by name.

        Args:
            other: Statistics of the same columns, stacked alike.

        Returns:
            New statistics, whose weights and counts are the sums of both.

        Raises:
            ValueError: If the shapes or the column names differ.
        """
        if not isinstance(other, SufficientStats):
            raise TypeError(f"other must be a SufficientStats, but it is a {type(other).__name__}.")
        if self.covariance.high.shape != other.covariance.high.shape:
            raise ValueError(
                f"Cannot merge statistics of {self._describe_shape()} with those of "
                f"{other._describe_shape()}. They must have the same columns, and be "
                "stacked alike. Give every chunk the same num_groups."
            )
        if self.status.ndim:
            return jax.vmap(SufficientStats.merge)(self, other)
        labels, order = merge_labels(self.labels, other.labels, *self.covariance.high.shape)
        if is_traced(self):  # A scan's carry must keep its static fields.
            labels = labels._replace(fine_target=self.labels.fine_target)
        other = other if order is None else other._reorder_columns(order)
        data = self._build_data(dtype=other.unit.dtype)
        return run_solver(
            Solver(merge_stats), data, remove_names(self), remove_names(other), fatal=()
        ).replace(labels=labels)

    def total(self) -> SufficientStats:
        """Merge a stack along its leading axis: the statistics of all groups' rows.

        Returns:
            Statistics without that axis.

        Raises:
            ValueError: If this is not a stack.
        """
        if self.status.ndim == 0 or len(self.status) == 0:
            raise ValueError(
                f"total() merges the elements of a stack, but this has {self._describe_shape()}. "
                "Pass groups to sufficient_stats to get a stack."
            )
        if self.status.ndim > 1:
            return jax.vmap(SufficientStats.total, 1)(self)
        placement = find_placement(self.status)
        stack = reshard_tree(self, placement, PartitionSpec()) if placement else self
        return run_solver(Solver(merge_stats), self._build_data(), remove_names(stack), fatal=())

    def decay(self, factor: ArrayOrFrame) -> SufficientStats:
        """Return the statistics in which every row so far weighs `factor` times as much.

        `factor` is from 0 to 1. A stack takes one number, or one for each element.

        Args:
            factor: The multiplier of the weights.

        Returns:
            New statistics with the same means and covariance, and a smaller total weight.

        Raises:
            ValueError: If a concrete `factor` is out of range. A traced one sets `status` instead.

        Examples:
            >>> old = sufficient_stats([[0], [1]], [0, 0])
            >>> new = sufficient_stats([[0], [1]], [3, 9])
            >>> old.decay(0.5).merge(new).solve().equation()
            'y = 2.00 + 4.00*x1'
        """
        data = self._build_data()
        factors = read_decay(factor, "factor", data.config.result_dtype)
        if factors.high.shape not in ((), self.status.shape):
            raise ValueError(
                f"factor has shape {factors.high.shape}, but statistics of "
                f"{self._describe_shape()} take one number, or one for each element of a stack."
            )
        factors = jax.tree.map(lambda part: part + np.zeros(self.status.shape, part.dtype), factors)
        return vmap_over_stack(
            lambda *arguments: run_solver(Solver(decay_stats), data, *arguments, fatal=()),
            remove_names(self),
            factors,
        )

    def _describe_shape(self) -> str:
        *batch, d, width = self.covariance.high.shape
        return f"{d} features and {width - d} targets" + (f", stacked {batch}" if batch else "")

    def solve(
        self,
        *,
        ridge: ArrayOrFrame | None = None,
        alpha: ArrayOrFrame | None = None,
        use_bias: bool = True,
    ) -> Fit:
        """Return what `fit_closed_form` gives on all the rows, with the same arguments.

        A stack gives a stack of fits. An element that fails raises nothing: it has NaN parameters
        and a status, which for an empty group is `NO_DATA`.

        Args:
            ridge: The L2 penalty on the scale of the mean squared error, 0 by default.
            alpha: The penalty on the scale of the sum of squares, instead of `ridge`.
            use_bias: Whether to fit an intercept.

        Returns:
            A `Fit`.

        Raises:
            ValueError: If the penalty is invalid, or one concrete set of statistics has no data.
        """
        data = self._build_data(use_bias)
        penalty = read_ridge_or_alpha(ridge, alpha, data)
        if self.status.ndim and not is_traced(penalty):
            ((name, value),) = penalty.items()
            check_hyperparameter(to_host(value), name)
        return vmap_over_stack(
            lambda stats: run_solver(
                Solver(build_stats_fit, solve_stats, can_omit_fallbacks=True),
                data,
                stats,
                penalty,
                hyperparameters=penalty,
            ),
            remove_names(self),
        )

    def mse(self, fit: Fit) -> Float[Array, "*batch"]:
        """The fit's weighted mean squared error on the rows, averaged over targets.

        Stacks are scored element by element, and an empty element scores NaN.

        Args:
            fit: Any fit with the same columns.

        Returns:
            `sum(w * (fit.predict(X) - y)**2) / sum(w)`, averaged over targets.

        Raises:
            ValueError: If the shapes or the column names differ.
        """
        if self.status.ndim and fit.status.ndim and len(self.status) != len(fit.status):
            raise ValueError(
                f"There are {len(fit.status)} fits, but {len(self.status)} statistics."
            )
        if self.covariance.high.ndim > 2 or fit.kernel.ndim > 2:
            axes = tuple(
                0 if part.ndim > 2 else None for part in (self.covariance.high, fit.kernel)
            )
            return jax.vmap(SufficientStats.mse, axes)(self, fit)
        d, k = fit.kernel.shape
        if self.covariance.high.shape != (d, d + k):
            raise ValueError(
                f"The fit has {d} features and {k} targets, not {self._describe_shape()}."
            )
        self._require_residual("mse")
        labels = self.labels._replace(targets=None) if k == 1 else self.labels
        _, order = merge_labels(fit.labels, labels, d, d + k)
        stats = self if order is None else self._reorder_columns(order)
        return run_solver(
            Solver(compute_stats_mse),
            self._build_data(dtype=fit.kernel.dtype),
            remove_names(stats),
            remove_names(fit),
            fatal=(),
        ).value

    def summarize(self, *, use_bias: bool = True) -> Summary:
        """What `lf.summarize` gives on the rows, with classical errors.

        Args:
            use_bias: Whether to fit an intercept.

        Returns:
            A `Summary`.

        Raises:
            ValueError: If one concrete set of statistics has no data.
        """
        data = self._build_data(use_bias)
        self._require_residual("summarize")
        dtype = data.config.result_dtype
        arguments = {"ridge": dtype.type(0)}, Static(FLOAT64 if self.labels.fine_target else dtype)
        return vmap_over_stack(
            lambda stats: run_solver(
                Solver(build_stats_summary, solve_stats, can_omit_fallbacks=True),
                data,
                stats,
                *arguments,
            ),
            remove_names(self),
        )

    def to_dict(self) -> dict[str, Any]:
        """A plain dict of arrays, column names included, that Flax and Orbax can store."""
        return convert_to_dict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> SufficientStats:
        """Return the statistics that `to_dict` stored. It needs no template.

        Args:
            stored: The result of `to_dict`, from this release or an earlier one.

        Returns:
            The `SufficientStats`, with its column names.

        Raises:
            ValueError: If `stored` is damaged, holds another type, or holds float64 while x64 is
                off.
        """
        return restore_from_dict(stored, cls)


def _count_numbers(d: int, k: int, num_groups: int) -> int:
    return num_groups * 4 * (d + 2) * (d + k)


def _check_size(d: int, k: int, num_groups: int | None = None) -> None:
    if d > MAX_STATS_COLUMNS:
        raise ValueError(
            f"Statistics of {d} columns would hold {4 * d * d:.1e} numbers, and the limit is "
            f"{MAX_STATS_COLUMNS} columns. Use fit_closed_form if the rows are fewer, or else "
            "fit_sgd."
        )
    if num_groups and (numbers := _count_numbers(d, k, num_groups)) > MAX_STATS_NUMBERS:
        raise ValueError(
            f"Statistics of {num_groups} groups would hold {numbers:.1e} numbers, and the limit is "
            f"{MAX_STATS_NUMBERS:.1e}. {RENUMBERING_HINT}"
        )


def sufficient_stats(
    X: ArrayOrFrame,
    y: ArrayOrFrame,
    *,
    weights: ArrayOrFrame | None = None,
    groups: RowLabels | None = None,
    num_groups: int | None = None,
) -> SufficientStats:
    """Reduce a chunk of rows to its total weight, means and covariance.

    Merge the result with those of other chunks, and then `solve` it.

    Args:
        X: Features of shape (n, d).
        y: Targets of shape (n,) or (n, k).
        weights: Non-negative row weights of shape (n,). All may be 0.
        groups: Integer ids from 0 of shape (n,), in any order.
        num_groups: The number of groups. The default is one more than the largest id, so it must
            be given if the ids are traced.

    Returns:
        A `SufficientStats`. With `groups` it is a stack, whose element g holds the rows with id g.

    Raises:
        ValueError: If the result would pass the size limits, or a shape or a concrete value is
            invalid. Under a transformation, an invalid value sets `status` instead.

    Examples:
        >>> stats = sufficient_stats([[0], [0], [1], [1]], [1, 5, 3, 2], groups=[0, 1, 0, 1])
        >>> stats.solve().coef.tolist()
        [[2.0], [-3.0]]
    """
    data = read_training_data(X, y, weights)
    n, d, k = data.shape
    if groups is None:
        if num_groups is not None:
            raise ValueError("num_groups is given without groups. Pass each row's id as groups.")
    else:
        data = with_ids(data, groups, "groups", num_groups, X=X, y=y, weights=weights)
    count = data.config.group_count
    if num_groups is None and _count_numbers(d, k, count - n) > MAX_UNUSED_NUMBERS:
        raise ValueError(
            f"groups holds the id {count - 1}, but X has only {n} rows, so most of the groups "
            f"would be empty. {RENUMBERING_HINT} If the ids are intended, pass num_groups."
        )
    _check_size(d, k, count)
    return run_solver(
        Solver(build_chunk_stats, compute_chunk_moments, can_omit_fallbacks=not count),
        pad_small_data(data),
        Static(SufficientStats),
    )
