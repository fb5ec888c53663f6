"""Turn whatever the caller has into real-valued arrays, or say why not."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from linreg_flax._src.inputs.labels import Names
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import FLOAT32, is_narrow
lazy from linreg_flax._src.inputs.frames import read_table

# A NumPy or JAX array. Compiled programs take either where they say `Array`.
type HostOrDevice = Any
type ColumnMask = tuple[bool, ...] | None


class Table(NamedTuple):
    """An argument's numbers, still in their own type, and its column names if it had any.

    The numbers are `values + low`, if some are integers with more digits than float64.
    `float32_columns` marks the columns of a float64 `values` that had only float32's precision.
    """

    argument: str
    values: HostOrDevice
    names: Names = None
    low: np.ndarray | None = None
    float32_columns: ColumnMask = None

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns. A vector is one column."""
        shape = self.values.shape
        return shape[0], shape[1] if len(shape) > 1 else 1

    def format_column(self, column: int) -> str:
        return repr(self.names[column]) if self.names else str(column)


def is_traced(*trees: Any) -> bool:
    """Whether a `jit`, `vmap` or `grad` is at work on any of these."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def read_array(value: Any, argument: str, expected_columns: Sequence[str] | None = None) -> Table:
    """Read an array, list or data frame.

    A frame gives its `expected_columns` columns, in that order.
    """
    if isinstance(value, Table):
        return value
    table = Table(argument, value)
    if not isinstance(value, np.ndarray | jax.Array):
        table = Table(argument, *_convert_to_array(value, argument, expected_columns))
    value = table.values
    low = table.low
    if isinstance(value, np.ndarray) and type(value) is not np.ndarray:
        if np.ma.is_masked(value):
            raise ValueError(
                f"{argument} is a masked array with masked entries. Fill them with .filled(...), "
                "and pass weights of 0 for the rows to leave out."
            )
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    if value.dtype == object and all(isinstance(v, numbers.Real | np.bool_) for v in value.flat):
        value = value.astype(np.float64)
    kind = getattr(value.dtype, "kind", "V")
    if kind == "c":
        raise TypeError(
            f"{argument} is complex ({value.dtype}), but real numbers are needed. For the same "
            "model in real numbers, pass X = numpy.block([[X.real, -X.imag], [X.imag, X.real]]) "
            "and y = numpy.concatenate([y.real, y.imag]) with use_bias=False. Then coef holds the "
            "real parts followed by the imaginary parts."
        )
    if kind not in "biuf" and not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(
            f"{argument} holds {value.dtype}, but real numbers are needed. Convert text, dates "
            "and None to numbers first."
        )
    if isinstance(value, np.ndarray):
        value, low = split_integers(value, low)
    return Table(argument, value, table.names, low, table.float32_columns)


def split_integers(values: HostOrDevice, low: HostOrDevice | None = None) -> tuple[Any, Any]:
    """Split integers that `float` cannot hold into the nearest floats and the remainders."""
    is_host = isinstance(values, np.ndarray)
    is_short = values.dtype.itemsize < 8 if is_host else is_narrow(values.dtype)
    if values.dtype.kind not in "iu" or is_short or values.size == 0:
        return values, low
    if is_host and max(-int(values.min()), int(values.max())) <= 2**53:
        return values, low
    low = values % 2**11
    parts = DoubleFloat((values - low).astype(float), 0.0).add_offset(low.astype(float))
    return parts.high, parts.low.astype(np.int16)


def _convert_to_array(
    value: Any, argument: str, expected_columns: Sequence[str] | None
) -> tuple[Any, ...]:
    if hasattr(value, "todense"):
        raise TypeError(
            f"{argument} is sparse, but a dense array is needed. Call .toarray() or .todense(), "
            "a chunk at a time with sufficient_stats if it is large."
        )
    if not isinstance(value, list | tuple | range | numbers.Number):
        table = read_table(value, argument, expected_columns)
        if table is not None:
            return _join_columns(*table)
    try:
        return np.ma.asarray(value), None  # Unlike `np.asarray`, it sees masked rows in a list.
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value), None
    except ValueError as error:
        raise ValueError(f"{argument}'s rows must all have the same length: {error}") from None


def _join_columns(columns: np.ndarray | list[np.ndarray], names: Names) -> tuple[Any, ...]:
    """A frame's columns as one array. Those of different types come one by one."""

    def split_column(column: np.ndarray) -> tuple[Any, Any]:
        if not np.ma.is_masked(column):
            return split_integers(column)
        high, low = split_integers(np.ma.getdata(column))
        return np.where(np.ma.getmask(column), np.nan, high), low

    if isinstance(columns, np.ndarray):
        values, low = split_column(columns)
        return values, names, low
    highs, lows = zip(*map(split_column, columns), strict=True)
    is_float32 = tuple(column.dtype == np.float32 for column in columns)
    values = np.array(highs, np.float32 if all(is_float32) else np.float64).T
    low = None
    if any(part is not None for part in lows):
        zeros = np.zeros(len(values), np.int16)
        low = np.array([zeros if part is None else part for part in lows]).T
    return values, names, low, is_float32 if any(is_float32) and not all(is_float32) else None


def get_result_dtype(*arrays: HostOrDevice) -> np.dtype:
    """The type to compute in. Half precision counts as float32, integers as the default float."""
    is_float32 = all(a.dtype.kind not in "biu" and a.dtype.itemsize <= 4 for a in arrays)
    return np.dtype(np.float32 if is_float32 or not jax.config.jax_enable_x64 else np.float64)


def is_host_float64(values: HostOrDevice) -> bool:
    """Whether this is host float64 or integers, whose digits JAX would drop since x64 is off."""
    if not isinstance(values, np.ndarray) or jax.config.jax_enable_x64:
        return False
    return values.dtype.kind in "iu" or values.dtype.itemsize > 4


def validate_hyperparameter(
    value: Any, argument: str, dtype: np.dtype, ndim: int | None = 0
) -> Any:
    """A ridge, rate or decay as an array, so that a new value never recompiles anything."""
    if type(value) is float and not ndim and 0 <= value < 1e38:  # The usual case, at no cost.
        return dtype.type(value)
    _refuse_function(value, argument)
    values = read_array(value, argument).values
    if ndim is not None and (values.ndim != ndim or values.size == 0):
        needed = "one number (use jax.vmap to sweep it)" if ndim == 0 else "a non-empty 1-D array"
        raise ValueError(f"{argument} has shape {values.shape}, but it must be {needed}.")
    if isinstance(values, np.ndarray):
        check_hyperparameter(values, argument)
        return values.astype(dtype)  # A copy, since the caller may overwrite its array.
    is_ready = values.dtype == dtype and not getattr(values, "weak_type", False)
    return values if is_ready else values.astype(dtype)


def check_hyperparameter(value: Any, argument: str) -> None:
    """Refuse a concrete setting that is negative or not finite."""
    _refuse_function(value, argument)
    if value is not None and not is_traced(value):
        values = np.asarray(value)
        if not ((values >= 0) & (values < np.inf)).all():
            raise ValueError(f"{argument} must be finite and not negative, but it is {values}.")


def _refuse_function(value: Any, argument: str) -> None:
    if callable(value):
        raise TypeError(
            f"{argument} must be a number, but it is a function. For a schedule of your own, "
            "give create_train_state an optimizer such as optax.sgd(schedule)."
        )


def validate_positive_int(value: Any, argument: str) -> int:
    """A static count."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(
            f"{argument} must be a Python int, since it fixes array shapes, but it is {value!r}."
        )
    if value < 1:
        raise ValueError(f"{argument} must be at least 1, but it is {value}.")
    return int(value)


def validate_bool(value: Any, argument: str) -> bool:
    """A static option."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{argument} must be True or False, but it is {value!r}.")
    return bool(value)


def read_key_data(key: Any) -> HostOrDevice:
    """The raw words of one typed or legacy random key."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and key.shape == ():
        return jax.random.key_data(key)
    if dtype == np.uint32 and key.shape in ((2,), (4,)):  # An `rbg` key has four.
        return key
    raise TypeError(f"key must be one random key, such as jax.random.key(0), but it is {key!r}.")


def read_state_dtype(dtype: DTypeLike | None) -> np.dtype:
    """Return the dtype of an empty state.

    `None` is the default float, and half precision is float32.
    """
    dtype = jax.dtypes.canonicalize_dtype(float if dtype is None else dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating type, but it is {dtype}.")
    return dtype if dtype.itemsize >= 4 else FLOAT32
