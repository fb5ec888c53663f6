"""Migrations of stored results to the current format.

Format 1 held a scatter matrix and no root, and no further digits of a fit. Format 2 held two rank
cutoffs for all columns. Pickles of every format name their classes by module.
"""

import itertools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax import lax
from jaxtyping import Array, Float

from linreg_flax._src.inference.uncertainty import Uncertainty
from linreg_flax._src.inputs.labels import Labels
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.root import ROUNDING_EPS, Root, get_resolution
from linreg_flax._src.online.stored_moments import StoredMoments
from linreg_flax._src.result import History
from linreg_flax._src.runtime.compute_dtype import with_compute_dtype
from linreg_flax._src.runtime.dataset import Config
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import (
    FLOAT64,
    divide_or_zero,
    get_diagonal,
    get_eps,
    round_to_power_of_two,
    sqrt_or_zero,
)
from linreg_flax._src.runtime.packing import Packed
from linreg_flax._src.serialization import (
    MIGRATIONS,
    check_arrays,
    get_last_axes,
    require_usable_dtype,
)
from linreg_flax._src.solvers.ridge_cv import FactoredPath

# `y_scatter` is off by up to 100 eps, and a residual that is read from it must have four digits.
RESIDUAL_EPS = 1e6
PICKLED_MODULES = """
backend backend.double backend.pair boundary boundary.labels boundary.loop boundary.status
closed_form closed_form.statistics core core.pair factor factor.axes factor.factor factor.span
fits fits.lasso_cv fits.posterior fits.ridge_cv fits.streams inputs inputs.data result
standardizer summary
"""


def migrate_arrays(arrays: dict[str, Any]) -> dict[str, Any]:
    """Return the arrays of a stored `Fit` or `SufficientStats` in the current format."""
    if "kernel" in arrays and "kernel_low" not in arrays:
        zeros = jax.device_put(np.zeros_like(arrays["kernel"]))
        arrays["kernel_low"] = zeros
        if "level" in arrays:
            arrays["level_low"] = DoubleFloat(zeros[..., 0, :], zeros[..., 0, :])
    if "rounding" in arrays:
        d = get_last_axes(arrays, "covariance")[0]
        rounding = check_arrays(arrays, Labels(), d, 0, {"status": (), "rounding": (3,)}).pop(
            "rounding"
        )
        arrays |= {
            "cutoffs": rounding[..., :2, None].repeat(d, axis=-1),
            "resolution": rounding[..., 2],
        }
    if "y_scatter" in arrays or ("scatter" in arrays and "totals" in arrays):
        d = get_last_axes(arrays, "scatter")[0]
        k = get_last_axes(arrays, "unit")[1] - d
        shapes = dict.fromkeys(("origin", "mean", "unit"), (d + k,))
        check_arrays(
            arrays,
            Labels(),
            d,
            k,
            shapes | {"totals": (3,), "scatter": (d, d + k), "y_scatter": (k,), "status": ()},
        )
        require_usable_dtype(arrays["unit"].dtype)
        migrate = with_compute_dtype(lambda arrays: _migrate_format_1_stats(**arrays), "float64")
        for _ in arrays["status"].shape:
            migrate = jax.vmap(migrate)
        arrays = {
            name: value
            for name, value in vars(jax.jit(migrate)(arrays)).items()
            if name != "labels"
        }
    return arrays


def _migrate_format_1_stats(
    totals: DoubleFloat,
    origin: DoubleFloat,
    mean: Array,
    unit: Array,
    scatter: DoubleFloat,
    y_scatter: Array,
    status: Array,
) -> StoredMoments:
    """`totals` ends with the number of merges. A residual that the scatter cannot resolve becomes
    NaN.

    A scatter is a covariance times the total weight, over the power of two at or below that.
    """
    d = len(scatter.high)
    dtype = mean.dtype
    count, weight, merges = totals.to_value()
    scale = divide_or_zero(round_to_power_of_two(totals.high[1].astype(float)), weight)
    scatter = scatter.promote_parts()
    # Each merge rounded the scatter by at most eps² / 4, and singular values go as its root.
    noise = get_eps(dtype) * jnp.sqrt((ROUNDING_EPS / 3) ** 2 + merges / 4)
    matrix = _compute_precise_root(scatter, noise) * jnp.sqrt(scale)
    covariance = scatter.high * scale
    y_variance = y_scatter * scale
    residual = y_variance - (matrix[:, d:] ** 2).sum(0)
    residual = jnp.where(residual >= RESIDUAL_EPS * get_eps(dtype) * y_variance, residual, jnp.nan)
    root = Root(
        jnp.vstack([matrix, jnp.pad(jnp.sqrt(residual), (d, 0))]),
        jnp.int32(0),
        jnp.full((1, d), 3 * noise),
        jnp.maximum(get_resolution(), 3 * noise * (dtype == FLOAT64)),
    )
    moments = Moments(
        Config(dtype, len(residual)),
        origin.promote_parts().add_offset(mean),
        unit.astype(float),
        jnp.append(get_diagonal(covariance), y_variance),
        status,
        count,
        weight,
        jnp.zeros(len(unit)),
        covariance,
        root,
    )
    return StoredMoments._from_moments(moments, jnp.zeros((2, len(residual))))


def _compute_precise_root(scatter: DoubleFloat, noise: Array) -> Float[Array, "d d+k"]:
    """Return a root with the digits of both parts, by rotating to the principal axes first."""
    d = len(scatter.high)

    def decompose_correlation(matrix: Array) -> tuple[Array, Array, Array]:
        scale = sqrt_or_zero(get_diagonal(matrix))
        inverse = divide_or_zero(1.0, scale)
        axes, values = lax.linalg.eigh(
            jnp.nan_to_num(matrix[:, :d] * inverse * inverse[:, None]), symmetrize_input=False
        )
        # `axes.T` inverts `axes` only to a few eps. One Newton step brings that to rounding.
        return axes.T * inverse, (2 * axes.T - axes.T @ axes @ axes.T) * scale, values

    rotation, inverse_rotation, _ = decompose_correlation(scatter.high)
    rotated = _multiply_precisely(rotation, scatter.high) + rotation @ scatter.low
    # Row i of `rotated` is accurate for its size, which rises with i. So use the upper triangle.
    upper = jnp.triu(rotated[:, :d] @ rotation.T)
    rotation, inverse, values = decompose_correlation(
        upper + jnp.triu(upper, 1).T + noise**2 * upper.max() * jnp.eye(d)
    )
    singular = jnp.sqrt(jnp.maximum(values, get_eps(float)))[:, None]
    return jnp.hstack([singular * inverse @ inverse_rotation, rotation @ rotated[:, d:] / singular])


def _multiply_precisely(a: Float[Array, "p m"], b: Float[Array, "m q"]) -> Float[Array, "p q"]:
    """Return `a @ b` without cancellation, from slices so short that their products are exact."""
    bits = (51 - len(b).bit_length()) // 2

    def split_slices(values: Array, axis: int) -> list[Array]:
        grid = round_to_power_of_two(jnp.abs(values).max(axis, keepdims=True))
        slices = []
        for _ in range(3):
            grid /= 2.0**bits
            slices.append(jnp.round(divide_or_zero(values, grid)) * grid)
            values -= slices[-1]
        return [*slices, values]

    left = split_slices(a, 1)
    right = split_slices(b, 0)
    total = jnp.zeros(())
    for i, j in sorted(itertools.product(range(4), repeat=2), key=sum):
        total = lax.optimization_barrier(total + left[i] @ right[j])
    return total


def migrate_path(factors: Any, lengths: Any) -> FactoredPath:
    """Convert the state dicts of the stacked factors that held a large `RidgeCV.path` up to format
    3."""

    def read_field(stored: Any) -> np.ndarray:
        return np.ascontiguousarray(stored["words"]).view(FLOAT64)[..., 0]

    basis = read_field(factors["whitener"])
    span = factors["span"]
    if span is not None:
        basis = read_field(span["vectors"]).mT @ (read_field(span["mix"]) @ basis)
    unit = read_field(factors["unit"])[..., None]
    coordinates = read_field(factors["coordinates"]) * read_field(factors["y_unit"])[..., None, :]
    penalty = read_field(factors["penalty"])[..., None, None]
    fields = basis / np.where(unit > 0, unit, 1), coordinates, read_field(lengths), penalty
    return FactoredPath(*map(Packed.from_value, fields))


def _restore_path(_: FactoredPath, stored: dict[str, Any]) -> FactoredPath:
    if "factors" in stored:
        return migrate_path(**stored)
    return FactoredPath(**{name: Packed(**value) for name, value in stored.items()})


class _PickledFields(dict[str, Any]):
    """Unpickles a stored `Factor` or `Span` as the state dict of its fields."""

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.update(serialization.to_state_dict(fields))


class _PickledAxes:
    def __new__(cls, factors: _PickledFields, lengths: Packed) -> Any:
        return migrate_path(factors, vars(lengths))


def register_migrations(public: Mapping[str, Any]) -> None:
    """Install the migrations, and let pickle find the `public` classes under earlier modules."""
    MIGRATIONS.append(migrate_arrays)
    classes = {name: value for name, value in public.items() if isinstance(value, type)}
    classes |= {"Pair": DoubleFloat, "Packed": Packed, "Labels": Labels, "History": History}
    classes |= {"Uncertainty": Uncertainty}
    classes |= {"Axes": _PickledAxes, "Factor": _PickledFields, "Span": _PickledFields}
    module = ModuleType(__name__)
    vars(module).update(classes, __path__=[])
    for name in PICKLED_MODULES.split():
        sys.modules[f"linreg_flax.{name}"] = module
    serialization.register_serialization_state(
        FactoredPath,
        lambda path: serialization.to_state_dict(vars(path)),
        _restore_path,
        override=True,
    )
