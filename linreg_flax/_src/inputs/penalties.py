"""Read a penalty that may differ by feature or by target."""

from typing import Any

import numpy as np

from linreg_flax._src.inputs.arrays import (
    HostOrDevice,
    is_traced,
    read_array,
    validate_hyperparameter,
)
from linreg_flax._src.inputs.data import Data
from linreg_flax._src.inputs.labels import Labels, Names
from linreg_flax._src.inputs.transfers import to_host
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import FLOAT64


def read_penalty(value: Any, argument: str, data: Data) -> HostOrDevice:
    """One number, or an array of shape (d, 1), (1, k) or (d, k) from one that broadcasts against
    `fit.coef`. A pandas index or a frame's columns are matched by name."""
    labels = data.labels
    _, d, k = data.shape
    if (
        not is_traced(value)
        and d > 1
        and np.shape(value) == (d, d)
        and np.min(to_host(read_array(value, argument).values)) < 0
    ):
        raise ValueError(
            f"{argument} is a square matrix with negative entries, but it must be finite and not "
            "negative. For a quadratic penalty, use Posterior.prior(d, precision=matrix)."
        )
    values = validate_hyperparameter(
        _align_by_name(value, argument, labels), argument, data.config.result_dtype, ndim=None
    )
    coef = (d,) if labels.vector_target else (d, k)
    sizes = zip(values.shape[::-1], coef[::-1], strict=False)
    if values.ndim > len(coef) or any(size not in (1, full) for size, full in sizes):
        shapes = f"({d},) by feature"
        if not labels.vector_target:
            shapes = f"({d}, 1) by feature, ({k},) by target or ({d}, {k})"
        raise ValueError(
            f"{argument} has shape {values.shape}, but it must be one number, or {shapes}. "
            "To try several values, use jax.vmap or cross-validation."
        )
    if values.size == 1:
        return values.reshape(()) if values.ndim else values
    return values.reshape(d, 1) if labels.vector_target else values.reshape(-1, values.shape[-1])


def _align_by_name(value: Any, argument: str, labels: Labels) -> Any:
    """A pandas series or frame in the order of the data's columns, if it is labelled."""
    if not hasattr(value, "iloc"):
        return value
    axes = [labels.features, labels.targets]
    if value.ndim == 1 and not labels.vector_target:
        given = sorted(map(str, value.index))
        if given == sorted(labels.features or ()) != sorted(labels.targets or ()):
            value = value.to_frame(0)
        else:
            axes = axes[1:]
    for axis, names in enumerate(axes[: value.ndim]):
        is_lone_column = axis == 1 and value.shape[1] == 1  # Its name says nothing of the targets.
        value = value if is_lone_column else reorder_by_name(value, argument, names, axis)
    return value


def reorder_by_name(value: Any, argument: str, names: Names, axis: int = 0) -> Any:
    """With one axis of a pandas object in the order of `names`, unless either is unlabelled."""
    given = [str(label) for label in value.axes[axis]] if hasattr(value, "iloc") else None
    if given and names and sorted(given) == sorted(names):
        return value.take([given.index(name) for name in names], axis=axis)
    if given and names and given != list(map(str, range(len(given)))):
        raise ValueError(f"{argument} is labelled {given}, but the columns are {list(names)}.")
    return value


def read_decay(value: Any, argument: str, dtype: np.dtype) -> DoubleFloat:
    """Read a factor from 0 to 1 with all its digits: in float32, 0.999999 would forget 1.3% too
    fast."""
    values = read_array(value, argument).values
    if is_traced(values):
        return DoubleFloat(values.astype(dtype), np.zeros(values.shape, dtype))
    values = np.asarray(to_host(values), FLOAT64)
    if not ((values >= 0) & (values <= 1)).all():
        raise ValueError(
            f"{argument} must be {'finite and ' * (not (values >= 0).all())}from 0 to 1, "
            f"but it is {values}."
        )
    high = values.astype(dtype)
    return DoubleFloat(high, (values - high).astype(dtype))


def read_ridge_or_alpha(ridge: Any, alpha: Any, data: Data) -> dict[str, HostOrDevice]:
    """Return the penalty that was given, under its name."""
    if alpha is None:
        return {"ridge": read_penalty(0.0 if ridge is None else ridge, "ridge", data)}
    if ridge is not None:
        raise ValueError(
            "Both ridge and alpha are given. Pass one: alpha = ridge * sum(weights) / 2."
        )
    return {"alpha": read_penalty(alpha, "alpha", data)}
