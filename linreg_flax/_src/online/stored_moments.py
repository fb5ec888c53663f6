"""`Moments` in the caller's dtype, which is how they are held between calls and on disk."""

from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from linreg_flax._src.inputs.arrays import is_traced, validate_bool
from linreg_flax._src.inputs.data import Data
from linreg_flax._src.inputs.labels import Labels
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.root import Root, get_resolution
from linreg_flax._src.online.deferred_root import DEFERRED, MIN_DEFERRED_COLUMNS
from linreg_flax._src.runtime.dataset import Config
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    get_diagonal,
    get_max,
    keep_derivative,
    resolve_dtype,
)
from linreg_flax._src.runtime.status import Status, fill_failed, first_failure, flag_status
from linreg_flax._src.serialization import check_arrays, get_last_axes, require_usable_dtype

_DOUBLE_FLOAT_FIELDS = ("totals", "origin", "mean", "covariance", "y_variance", "root")


def _get_shapes(d: int, k: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = dict(
        totals=(2,), resolution=(), min_rank=(), status=(), y_magnitude=(2, k), cutoffs=(2, d)
    )
    return (
        shapes
        | dict.fromkeys(("origin", "mean", "unit"), (d + k,))
        | dict.fromkeys(("y_variance", "residual"), (k,))
        | dict.fromkeys(("covariance", "root"), (d, d + k))
    )


class StoredMoments(struct.PyTreeNode):
    """The fields of `SufficientStats`, which are those of `Moments` and its `Root`.

    Attributes:
        totals: The number of rows and their total weight. The number is a constant, and its tangent
            is used to tell a derivative in the rows' weights from one in a decay.
        origin, mean: The weighted mean of X and then y is `origin + mean`.
        root: While it is `DEFERRED`, this holds the digits of the covariance that two floats lack.
        residual: Each target's variance that no kernel explains. It is NaN where format 1 lacked
            it.
        y_magnitude: See `compute_y_magnitude`.
    """

    totals: DoubleFloat
    origin: DoubleFloat
    mean: DoubleFloat
    unit: Float[Array, "*batch d+k"]
    covariance: DoubleFloat
    y_variance: DoubleFloat
    root: DoubleFloat
    residual: Float[Array, "*batch k"]
    min_rank: Int[Array, "*batch"]
    cutoffs: Float[Array, "*batch 2 d"]
    resolution: Float[Array, "*batch"]
    y_magnitude: Float[Array, "*batch 2 k"]
    status: Int[Array, "*batch"]
    labels: Labels = struct.field(pytree_node=False, default=Labels())

    @classmethod
    def _from_moments(cls, moments: Moments, y_magnitude: Float[Array, "2 k"]) -> Self:
        moments = moments.standardize_units()
        d = moments.feature_count
        dtype = moments.config.result_dtype
        root = moments.root
        origin, remainder = moments.origin.round_parts(dtype)
        # Only a solve needs data.
        status = first_failure(
            jnp.where(moments.status == Status.NO_DATA, 0, moments.status),
            flag_status(moments.weight > get_max(dtype), Status.OUT_OF_RANGE),
        )
        totals = fill_failed(status, jnp.append(moments.count, moments.weight), 0)
        matrix = root.matrix[:d]
        if d >= MIN_DEFERRED_COLUMNS:
            rest = lax.stop_gradient(DoubleFloat(moments.covariance, 0.0)).round_parts(dtype)[1]
            matrix = jnp.where(root.min_rank == DEFERRED, rest, matrix)
        precise = dict(
            totals=totals,
            mean=remainder + moments.mean * moments.unit,
            covariance=moments.covariance,
            y_variance=moments.variance[d:],
            root=matrix,
        )
        others = dict(
            unit=moments.unit,
            residual=root.matrix[d, d:] ** 2,
            cutoffs=jnp.broadcast_to(root.cutoffs, (2, d)),
            resolution=root.resolution,
            y_magnitude=fill_failed(status, y_magnitude, 0),
        )
        return cls(
            **jax.tree.map(partial(DoubleFloat.from_value, dtype=dtype), precise),
            **optax.tree.cast(lax.stop_gradient(others), dtype),
            origin=origin,
            min_rank=root.min_rank,
            status=status,
            labels=Labels(vector_target=moments.config.vector_target),
        )

    def _to_moments(self, config: Config) -> Moments:
        count, weight = self.totals.to_value()
        mean = self.mean.to_value()
        covariance = self.covariance.to_value()
        constants = lax.stop_gradient(self)
        unit, residual, cutoffs, resolution = optax.tree.cast(
            (constants.unit, constants.residual, constants.cutoffs, constants.resolution),
            resolve_dtype(float),
        )
        matrix = jnp.vstack(
            [
                constants.root.to_value(),
                jnp.pad(jnp.sqrt(jnp.where(residual > 0, residual, 0)), (len(covariance), 0)),
            ]
        )
        if len(covariance) >= MIN_DEFERRED_COLUMNS:
            covariance += jnp.where(self.min_rank == DEFERRED, constants.root.high, 0)
        origin = constants.origin.promote_parts().add_offset(lax.stop_gradient(mean))
        variance = jnp.append(get_diagonal(covariance), self.y_variance.to_value())
        status = first_failure(self.status, flag_status(weight == 0, Status.NO_DATA))
        return Moments(
            config,
            origin,
            unit,
            variance,
            status,
            count,
            weight,
            keep_derivative(mean) / unit,
            covariance,
            Root(matrix, self.min_rank, cutoffs, jnp.maximum(resolution, get_resolution())),
            jnp.ones(len(unit)),
        )

    def _build_data(self, use_bias: bool = True, dtype: DTypeLike = FLOAT32) -> Data:
        """Return the input of a solver that reads these moments, with a result of `dtype` or
        wider."""
        d, width = self.covariance.high.shape[-2:]
        config = Config(
            require_usable_dtype(np.promote_types(self.unit.dtype, dtype)),
            width - d,
            validate_bool(use_bias, "use_bias"),
            self.labels.vector_target,
        )
        return Data(config, self.labels, (0, d, width - d))

    def _require_residual(self, function: str) -> None:
        if not is_traced(self) and np.isnan(jax.device_get(self.residual)).any():
            raise ValueError(
                "These statistics hold rows that were stored in format 1, which lacks the digits "
                "for so small a residual. Pass those rows to sufficient_stats again, or call "
                f"lf.{function} on them."
            )

    @classmethod
    def _create_empty(
        cls, batch: tuple[int, ...], d: int, k: int, dtype: np.dtype, labels: Labels
    ) -> Self:
        arrays: Any = {
            name: np.zeros(batch + shape, np.int32 if name in ("min_rank", "status") else dtype)
            for name, shape in _get_shapes(d, k).items()
        }
        arrays |= {
            name: DoubleFloat(arrays[name], arrays[name].copy()) for name in _DOUBLE_FLOAT_FIELDS
        }
        return jax.device_put(cls(**arrays | {"unit": arrays["unit"] + 1}, labels=labels))

    def _reorder_columns(self, order: np.ndarray) -> Self:
        features, targets = np.split(order, [len(self.root.high)])
        return self.replace(
            origin=self.origin[order],
            mean=self.mean[order],
            unit=self.unit[order],
            covariance=self.covariance[features][:, order],
            y_variance=self.y_variance[targets - len(features)],
            root=self.root[features][:, order],
            cutoffs=self.cutoffs[:, features],
            residual=self.residual[targets - len(features)],
            y_magnitude=self.y_magnitude[:, targets - len(features)],
        )

    @classmethod
    def _from_arrays(cls, arrays: dict[str, Any], labels: Labels) -> Self:
        d = get_last_axes(arrays, "covariance")[0]
        k = get_last_axes(arrays, "unit")[1] - d
        return cls(**check_arrays(arrays, labels, d, k, _get_shapes(d, k)), labels=labels)
