"""`Fit`: what every solver returns."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from linreg_flax._src.formatting import format_equation, get_feature_names, get_target_names
from linreg_flax._src.inputs.aliases import ArrayOrFrame, RowLabels
from linreg_flax._src.inputs.arrays import (
    HostOrDevice,
    get_result_dtype,
    is_host_float64,
    is_traced,
    validate_positive_int,
)
from linreg_flax._src.inputs.data import read_new_rows, require_same_order
from linreg_flax._src.inputs.ids import read_ids
from linreg_flax._src.inputs.labels import Labels, remove_names
from linreg_flax._src.linalg.factorization import MAX_SCALED_PENALTY
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.runtime.compute_dtype import with_compute_dtype
from linreg_flax._src.runtime.control import index_tree
from linreg_flax._src.runtime.dataset import Config
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    FLOAT64,
    adapt_range,
    get_eps,
    get_max,
    get_tiny,
    has_spare_digits,
    keep_derivative,
    round_to_dtype,
)
from linreg_flax._src.runtime.row_maps import map_table
from linreg_flax._src.runtime.sharding import gather_by_id
from linreg_flax._src.runtime.status import Status, fill_failed, has_result
from linreg_flax._src.runtime.tuning import is_tuned_for_cpu
from linreg_flax._src.serialization import (
    check_arrays,
    convert_to_dict,
    get_last_axes,
    register_storable,
    restore_from_dict,
)
from linreg_flax.optimizer import inverse_time_decay

PRINTED_TERMS = 8
PRINTED_TARGETS = 3


class History(struct.PyTreeNode):
    """How `fit_sgd` went. Entries after the first `epochs` repeat the last real one.

    Attributes:
        loss: the objective after each epoch, in y's units and summed over targets.
        learning_rate: the rate at the start of each epoch.
        epochs: how many epochs ran.
        decay: the rate at `step` was `learning_rate[0] / (1 + decay * step)`.
    """

    loss: Float[Array, "*batch cap"]
    learning_rate: Float[Array, "*batch cap"]
    epochs: Int[Array, "*batch"]
    decay: Float[Array, "*batch"]

    def schedule(self, step: ArrayLike) -> Float[Array, "..."]:
        """The learning rate at a step, or at an array of steps."""
        over_steps = (..., *(None,) * np.ndim(step))
        step = jnp.asarray(step)[(None,) * self.decay.ndim]
        rate = self.learning_rate[..., 0][over_steps]
        decay = self.decay[over_steps]
        return jnp.asarray(inverse_time_decay(rate, decay)(step))


@register_storable
class Fit(struct.PyTreeNode):
    """A fitted linear model, as a frozen pytree. It predicts `(X - origin) @ kernel + level`.

    Attributes:
        kernel_low, level_low: further digits of each, for data that has more than float32.
        status: a `Status` code.
        rank: of the centred X, for the closed form.
        history: a `History`, for `fit_sgd`.

    >>> import linreg_flax as lf
    >>> fit = lf.fit_closed_form([[0], [1], [2], [3]], [1, 3, 4, 8])
    >>> fit
    Fit(features=1, targets=1, float32, rank=1, status=OK)
      y = 0.700 + 2.20*x1
    >>> print(f"{fit.predict([10]):.1f}")
    22.7
    """

    kernel: Float[Array, "*batch d k"]
    level: Float[Array, "*batch k"] | None
    origin: DoubleFloat | None
    kernel_low: Float[Array, "*batch d k"]
    level_low: DoubleFloat | None
    status: Int[Array, "*batch"]
    rank: Int[Array, "*batch"] | None = None
    history: History | None = None
    labels: Labels = struct.field(pytree_node=False, default=Labels())

    @property
    def params(self) -> dict[str, Array]:
        """Parameters for `nn.Dense(k)`. The bias absorbs the origin, so far offsets cost digits."""
        if self.origin is None:
            return {"kernel": self.kernel}
        return {"kernel": self.kernel, "bias": _compute_bias(remove_names(self))}

    @property
    def coef(self) -> Float[Array, "..."]:
        """The kernel, without its target axis if y was 1-D."""
        return self.squeeze_targets(self.kernel)

    @property
    def intercept(self) -> Float[Array, "..."]:
        """The bias, without its target axis if y was 1-D. It is 0 with `use_bias=False`."""
        return self.squeeze_targets(_compute_bias(remove_names(self)))

    @property
    def feature_names(self) -> list[str]:
        """The data frame's column names, or else x1, x2, ..."""
        return get_feature_names(self.labels, self.kernel.shape[-2])

    @property
    def target_names(self) -> list[str]:
        """The names that y came with, or else y, or y1, y2, ..."""
        return get_target_names(self.labels, self.kernel.shape[-1])

    def squeeze_targets(self, values: Float[Array, "*shape k"]) -> Float[Array, "..."]:
        """Drop the last axis, which runs over targets, if y was 1-D."""
        return values.squeeze(-1) if self.labels.vector_target else values

    def get_parameters(self) -> tuple[Any, Any, Any]:
        """Return the origin, kernel and level, in NumPy float64 or in the compute dtype."""
        kernel = DoubleFloat(self.kernel, self.kernel_low).to_value()
        if self.origin is None or self.level is None or self.level_low is None:
            return 0 * kernel[..., 0], kernel, 0 * kernel[..., 0, :]
        origin = self.origin.promote_parts()
        level = self.level.astype(float) + self.level_low.to_value()
        return origin.high, kernel, level - (origin.low[..., None] * kernel).sum(-2)

    def predict(self, X: ArrayOrFrame, *, groups: RowLabels | None = None) -> HostOrDevice:
        """Predictions for X of shape (..., d). A data frame's columns are matched by name.

        With x64 off, a NumPy array, list or frame of float64 or integers gets NumPy float64. So
        does any host X if y was such data.

        Args:
            groups: for stacked fits, the id of each row's own fit. A failed fit's rows are NaN.
                Without it, every fit predicts every row.

        Returns:
            `X @ coef + intercept`, of shape (...,) or (..., k). Stacked fits add their axes first.

        Raises:
            ValueError: If the columns of X differ from the fit's, or a concrete id is out of range.
        """
        table = read_new_rows(X, self.kernel.shape[-2], self.labels.features)
        batch = self.status.shape
        dtype = get_result_dtype(table.values, self.kernel)
        needs_digits = (
            is_host_float64(table.values)
            or self.kernel.dtype == FLOAT64
            or (self.labels.fine_target and isinstance(table.values, np.ndarray))
        )
        predict = partial(
            map_table,
            _predict_rows,
            remove_names(self),
            table,
            dtype,
            backend="host" if needs_digits and dtype == FLOAT32 else "auto",
        )
        k = self.kernel.shape[-1]
        if groups is None:
            if batch and table.values.ndim > 2:
                raise ValueError(
                    f"X has shape {table.values.shape}, but stacked fits take one table, for all "
                    "of them. For a table each, use jax.vmap(Fit.predict)(fits, X)."
                )
            result = predict(width=k * self.status.size)
            return (
                result.__array_namespace__().moveaxis(result, 0, len(batch))
                if batch and table.values.ndim > 1
                else result
            )
        if len(batch) != 1 or not batch[0]:
            raise ValueError(
                f"groups needs fits that are stacked along one axis, but their shape is {batch}. "
                "sufficient_stats(X, y, groups=ids).solve() makes such fits."
            )
        require_same_order(X=X, groups=groups)
        ids, _ = read_ids(groups, "groups", table.values.shape[:-1], *batch)
        return predict(ids, width=k + 3)  # Each row also gathers its origin and level.

    def equation(self, *, names: Sequence[str] | None = None, digits: int = 3) -> str:
        """The model as text, to `digits` significant digits, with one line for each target.

        Args:
            names: Feature names to use instead of the fit's own.
            digits: The number of significant digits.

        Returns:
            Text such as `y = 1.00 + 2.00*x1`.

        Raises:
            ValueError: If the fit is traced or stacked.
        """
        if is_traced(self) or np.ndim(self.status):
            raise ValueError(
                "equation() needs one concrete fit. Call it outside jit, and pick an element of "
                "stacked fits with jax.tree.map(lambda leaf: leaf[i], fits)."
            )
        return "\n".join(
            self._format_equations(names, validate_positive_int(digits, "digits"), None)
        )

    def _format_equations(
        self, names: Sequence[str] | None, digits: int, max_terms: int | None
    ) -> list[str]:
        kernel = np.asarray(self.kernel)
        d, k = kernel.shape
        names = get_feature_names(self.labels, d, names)
        biases = (
            [None] * k
            if self.origin is None
            else np.asarray(_compute_bias(remove_names(self))).tolist()
        )
        return [
            format_equation(target, bias, coef[:max_terms].tolist(), names[:max_terms], digits)
            for target, bias, coef in zip(
                get_target_names(self.labels, k), biases, kernel.T, strict=True
            )
        ]

    def __repr__(self) -> str:
        if not isinstance(self.kernel, jax.Array | np.ndarray) or self.kernel.ndim < 2:
            return f"Fit(kernel={self.kernel!r}, ...)"  # JAX also fills pytrees with other things.
        *batch, d, k = self.kernel.shape
        head = f"Fit(features={d}, targets={k}, {self.kernel.dtype}"
        if batch or is_traced(self):
            return f"{head}, stacked={tuple(batch)})" if batch else f"{head}, traced)"
        if self.rank is not None:
            head += f", rank={self.rank}"
        if self.history is not None:
            head += f", epochs={self.history.epochs}, loss={self.history.loss[-1]:.4g}"
        more = f" + ... ({d - PRINTED_TERMS} more)" if d > PRINTED_TERMS else ""
        lines = [line + more for line in self._format_equations(None, 3, PRINTED_TERMS)]
        if k > PRINTED_TARGETS:
            lines[PRINTED_TARGETS:] = [f"... ({k - PRINTED_TARGETS} more targets)"]
        return "\n  ".join([f"{head}, status={Status(int(self.status)).name})", *lines])

    def to_dict(self) -> dict[str, Any]:
        """A plain dict of arrays, column names included, that Flax and Orbax can store."""
        return convert_to_dict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Fit:
        """The fit that `to_dict` stored. It needs no template.

        Args:
            stored: The result of `to_dict`, from this release or an earlier one.

        Returns:
            The `Fit`, with its column names.

        Raises:
            ValueError: If `stored` is damaged, holds another type, or holds float64 while x64 is
                off.
        """
        return restore_from_dict(stored, cls)

    @classmethod
    def _from_arrays(cls, arrays: dict[str, Any], labels: Labels) -> Fit:
        d, k = get_last_axes(arrays, "kernel")
        shapes = {"kernel": (d, k), "kernel_low": (d, k), "status": ()}
        if arrays.keys() & {"level", "level_low", "origin"}:
            shapes |= {"level": (k,), "level_low": (k,), "origin": (d,)}
        check_arrays(arrays, labels, d, k, shapes, rank=())
        if history := arrays.get("history"):
            size = get_last_axes(history, "loss")[1:]
            check_arrays(
                history | {"status": arrays["status"]},
                labels,
                d,
                k,
                dict(loss=size, learning_rate=size, epochs=(), decay=()),
            )
            arrays["history"] = History(**history)
        absent: dict[str, Any] = dict.fromkeys(("level", "origin", "level_low"))
        return cls(**absent | arrays, labels=labels)


def build_fit(
    moments: Moments,
    kernel: Float[Array, "d k"],
    level: Float[Array, "k"],
    status: Int[Array, ""],
    **details: Any,
) -> Fit:
    """Convert a model in the units of `moments` to a `Fit`, in the caller's units and dtype."""
    d = len(kernel)
    dtype = moments.config.result_dtype
    unit = moments.unit
    matters = jnp.abs(kernel) * jnp.sqrt(moments.variance[:d, None]) > get_eps(
        dtype
    ) ** 0.75 * jnp.sqrt(moments.variance[d:])
    kernel = convert_kernel(kernel, unit)
    is_out_of_range = ~(jnp.abs(kernel) <= get_max(dtype)) | (
        matters & (jnp.abs(kernel) < get_tiny(dtype))
    )
    # `NOT_CONVERGED` keeps its parameters, so it must hide no other failure.
    status = jnp.where(
        has_result(status) & is_out_of_range.any(), np.int32(Status.OUT_OF_RANGE), status
    )
    kernel = fill_failed(status, kernel, 0)
    parts = DoubleFloat.from_value(kernel, dtype)
    fit = partial(
        Fit,
        fill_failed(status, parts.high),
        kernel_low=parts.low,
        status=status,
        labels=Labels(vector_target=moments.config.vector_target),
        **details,
    )
    if not moments.config.use_bias:
        return fit(level=None, origin=None, level_low=None)
    origin, remainder = moments.origin[:d].round_parts(dtype)
    offset = moments.origin.low[d:] + level * unit[d:] - (remainder[:, None] * kernel).sum(0)
    high = round_to_dtype(moments.origin.high[d:] + offset, dtype)
    low = DoubleFloat.from_value(lax.stop_gradient(moments.origin.high[d:] - high + offset), dtype)
    origin, low = fill_failed(status, (origin, low), 0)
    return fit(level=fill_failed(status, high.astype(dtype)), origin=origin, level_low=low)


def build_unscaled_fit(
    config: Config,
    origin: DoubleFloat,
    mean: Float[Array, "d+k"],
    kernel: Float[Array, "d k"],
    level: Array | float,
    status: Int[Array, ""],
    **details: Any,
) -> Fit:
    """Like `build_fit` for a model in the caller's units, whose rows have the mean
    `origin + mean`."""
    d = len(kernel)
    change = keep_derivative(mean)
    origin = lax.stop_gradient(origin.add_offset(mean))
    moments = Moments(config, origin, jnp.ones(len(mean)), jnp.zeros(len(mean)), status)
    return build_fit(
        moments, kernel, level + change[d:] - (change[:d, None] * kernel).sum(0), status, **details
    )


def convert_kernel(kernel: Float[Array, "... d k"], unit: Float[Array, "d+k"]) -> Array:
    """Convert a kernel for columns measured in `unit` to the caller's units."""
    d = kernel.shape[-2]
    if not has_spare_digits():  # A tiny column's penalty was capped, and its kernel is too large.
        is_capped = jnp.abs(kernel) < 16 / adapt_range(MAX_SCALED_PENALTY)
        kernel = jnp.where(is_capped, keep_derivative(kernel), kernel)
    return kernel * jnp.minimum(unit[d:] / unit[:d, None], get_max(float))


def _predict_rows(fit: Fit, rows: DoubleFloat, ids: Any = None) -> Any:
    """Predict in NumPy or JAX.

    Stacked fits come after the rows' axes, unless `ids` selects among them.
    """
    xp = rows.high.__array_namespace__()
    parameters = fit.get_parameters()
    if ids is not None:
        parameters = index_tree(parameters, ids) if xp is np else gather_by_id(parameters, ids)
    else:
        new_axes = (..., *[None] * fit.status.ndim, slice(None))
        rows = jax.tree.map(lambda part: part[new_axes] if np.ndim(part) else part, rows)
    origin, kernel, level = parameters
    X = rows.high - origin + rows.low
    if xp is np:
        return fit.squeeze_targets(
            (X @ kernel if kernel.ndim == 2 else np.einsum("...d,...dk->...k", X, kernel)) + level
        )
    # A sum fuses with the subtraction and the gather, but on a CPU a product is several times as
    # fast.
    is_shared = kernel.ndim == 2 and (kernel.shape[1] > 1 or is_tuned_for_cpu())
    result = (X @ kernel if is_shared else (X[..., None] * kernel).sum(-2)) + level
    if ids is not None:
        result = jnp.where(((ids >= 0) & (ids < len(fit.status)))[..., None], result, jnp.nan)
    return fit.squeeze_targets(result)


def predict_at_zero(fit: Fit) -> Array:
    origin, kernel, level = fill_failed(fit.status, fit.get_parameters(), 0)
    return fill_failed(fit.status, level - (origin[..., None] * kernel).sum(-2))


_compute_bias = jax.jit(
    with_compute_dtype(lambda fit: predict_at_zero(fit).astype(fit.kernel.dtype))
)
