"""`Standardizer`."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import optax
from flax import struct
from jaxtyping import Array, Float, Int

from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.arrays import (
    HostOrDevice,
    Table,
    get_result_dtype,
    is_host_float64,
    read_array,
)
from linreg_flax._src.inputs.data import (
    assemble_data,
    read_columns,
    read_new_rows,
    require_same_order,
)
from linreg_flax._src.inputs.labels import Labels, remove_names
from linreg_flax._src.linalg.moments import (
    Moments,
    compute_moments,
    differentiate_moments,
    normalize_moments,
)
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.driver import Solver, pad_small_data, run_solver
from linreg_flax._src.runtime.numerics import replace_zeros, sqrt_or_zero
from linreg_flax._src.runtime.row_maps import map_table
from linreg_flax._src.runtime.status import fill_failed
from linreg_flax._src.serialization import check_arrays, get_last_axes, register_storable


@register_storable
class Standardizer(struct.PyTreeNode):
    """Maps each column to mean 0 and variance 1, and a constant column to 0.

    Neither solver needs this. Your own training loop does.

    >>> Standardizer.fit([[1, 5], [3, 5]]).transform([[1, 5], [4, 5]]).tolist()
    [[-1.0, 0.0], [2.0, 0.0]]
    """

    origin: DoubleFloat
    offset: Float[Array, "*batch d"]  # The mean, measured from the origin.
    divisor: Float[Array, "*batch d"]
    status: Int[Array, "*batch"]
    labels: Labels = struct.field(pytree_node=False, default=Labels())

    @classmethod
    def fit(cls, X: ArrayOrFrame, *, weights: ArrayOrFrame | None = None) -> Standardizer:
        """Measure the weighted mean and standard deviation of X, or of a 1-D y.

        Args:
            X: Values of shape (n, d) or (n,).
            weights: Non-negative row weights of shape (n,).

        Returns:
            A `Standardizer`.

        Raises:
            ValueError: If a shape or a concrete value is invalid.
        """
        table = read_columns(X, "X")
        require_same_order(X=X, weights=weights)
        is_vector = table.values.ndim == 1
        no_targets = Table("y", np.zeros((len(table.values), 0), np.float32))
        labels = Labels(None if is_vector else table.names, None, is_vector)
        return run_solver(
            _STANDARDIZER, pad_small_data(assemble_data(table, no_targets, weights, labels))
        )

    @property
    def mean(self) -> Float[Array, "..."]:
        """Each column's mean."""
        return self._squeeze_columns(self.origin.high + (self.origin.low + self.offset))

    @property
    def scale(self) -> Float[Array, "..."]:
        """Each column's standard deviation, or 1 where that is 0."""
        return self._squeeze_columns(self.divisor)

    def transform(self, X: ArrayOrFrame) -> HostOrDevice:
        """Return `(X - mean) / scale`. A data frame's columns are matched by name."""
        return self._map_rows(_transform_rows, X)

    def inverse_transform(self, Z: ArrayOrFrame) -> HostOrDevice:
        """Return `Z * scale + mean`."""
        return self._map_rows(_restore_rows, Z)

    @classmethod
    def _from_arrays(cls, arrays: dict[str, Any], labels: Labels) -> Standardizer:
        d = get_last_axes(arrays, "divisor")[1]
        return cls(
            **check_arrays(
                arrays,
                labels,
                d,
                0,
                {"origin": (d,), "offset": (d,), "divisor": (d,), "status": ()},
            ),
            labels=labels,
        )

    def _map_rows(self, function: Callable[..., Any], X: ArrayOrFrame) -> HostOrDevice:
        if self.divisor.ndim > 1:
            raise ValueError("These standardizers are stacked. Apply them under jax.vmap.")
        if self.labels.vector_target:
            table = read_array(X, "X")
        else:
            table = read_new_rows(X, len(self.divisor), self.labels.features)
        dtype = get_result_dtype(table.values, self.divisor)
        return map_table(
            function,
            remove_names(self),
            table,
            dtype,
            backend="host" if is_host_float64(table.values) else "auto",
        )

    def _squeeze_columns(self, values: HostOrDevice) -> HostOrDevice:
        return values.squeeze(-1) if self.labels.vector_target else values


def _build_standardizer(dataset: Dataset, moments: Moments) -> Standardizer:
    dtype = dataset.config.result_dtype
    mean, variance = normalize_moments(differentiate_moments(dataset, moments))
    origin, remainder = moments.origin.round_parts(dtype)
    parts = remainder + mean * moments.unit, replace_zeros(sqrt_or_zero(variance) * moments.unit)
    shift, scale = optax.tree.cast(fill_failed(moments.status, parts), dtype)
    return Standardizer(
        origin, shift, scale, moments.status, Labels(vector_target=dataset.config.vector_target)
    )


_STANDARDIZER = Solver(_build_standardizer, partial(compute_moments, with_covariance=False))


def _get_parameters(scaler: Standardizer) -> Iterable[Any]:
    """Return the two parts of the mean, and the scale."""
    origin = scaler.origin.promote_parts()
    return map(scaler._squeeze_columns, (origin.high, origin.low + scaler.offset, scaler.divisor))


def _transform_rows(scaler: Standardizer, rows: DoubleFloat) -> Any:
    high, low, scale = _get_parameters(scaler)
    return (rows.high - high + (rows.low - low)) / scale


def _restore_rows(scaler: Standardizer, rows: DoubleFloat) -> Any:
    high, low, scale = _get_parameters(scaler)
    return high + (rows.high * scale + low)
