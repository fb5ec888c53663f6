"""Validate and convert the rows that a fit is made from, and those that it is applied to."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from linreg_flax._src.inputs.arrays import (
    HostOrDevice,
    Table,
    get_result_dtype,
    is_host_float64,
    is_traced,
    read_array,
    validate_bool,
)
from linreg_flax._src.inputs.labels import Labels, Names
from linreg_flax._src.inputs.transfers import cast_losslessly
from linreg_flax._src.runtime.dataset import Config
from linreg_flax._src.runtime.numerics import FLOAT32, get_data_eps, get_eps
from linreg_flax._src.runtime.sharding import Placement, find_placement, join_leading_axes


class Arrays(NamedTuple):
    """The rows as a compiled program takes them. `low_bits` are the `Table.low` of X and y."""

    X: Any
    y: Any
    weights: Any
    low_bits: tuple[Any, Any]
    ids: Any = None


class Data(NamedTuple):
    """Validated input. A solver that reads stored moments has no `arrays`.

    Attributes:
        shape: The numbers of rows, features and targets.
        tables: The arguments as they came, from which an error names the row and column.
    """

    config: Config
    labels: Labels
    shape: tuple[int, int, int]
    arrays: Any = None
    placement: Placement | None = None
    tables: tuple[Table, ...] = ()


def read_columns(value: Any, argument: str) -> Table:
    """Non-empty data of shape (n,) or (n, k)."""
    table = read_array(value, argument)
    shape = table.values.shape
    if len(shape) > 2:
        raise ValueError(
            f"{argument} has shape {shape}, but (rows, columns) is needed. To pool all rows, pass "
            f"{argument}.reshape(-1, {shape[-1]}). For a fit to each table, use jax.vmap."
        )
    if not shape:
        raise ValueError(f"{argument} has shape {shape}, but (rows,) or (rows, columns) is needed.")
    if 0 in shape:
        hint = f" To fit only the mean, pass X = numpy.ones(({shape[0]}, 1)) with use_bias=False."
        raise ValueError(
            f"{argument} is empty (shape {shape}). Pass at least one row and column."
            + (hint if argument == "X" and shape[0] else "")
        )
    return table


def require_rows_of_features(X: HostOrDevice) -> None:
    if X.ndim < 2 or X.shape[-1] == 0:
        raise ValueError(
            f"X has shape {X.shape}, but (rows, features) is needed. "
            "For a single feature, pass X.reshape(-1, 1)."
        )


def read_weights(weights: Any, n: int) -> Table | None:
    if weights is None:
        return None
    table = read_array(weights, "weights")
    if table.values.shape == (n, 1):
        table = table._replace(values=table.values[:, 0])
    if table.values.shape != (n,):
        raise ValueError(
            f"weights has shape {table.values.shape}, but one weight a row, ({n},), is needed."
        )
    return table


def require_same_order(**arguments: Any) -> None:
    """Rows are matched by position, which is a mistake if pandas has them in different orders."""
    indexes = [(name, value.index) for name, value in arguments.items() if hasattr(value, "iloc")]
    for (first, first_index), (second, second_index) in itertools.combinations(indexes, 2):
        is_reordered = len(first_index) == len(second_index) and not first_index.equals(
            second_index
        )
        if (
            is_reordered
            and first_index.isin(second_index).all()
            and second_index.isin(first_index).all()
        ):
            raise ValueError(
                f"The indexes of {first} and {second} hold the same labels in another order. To "
                f"match rows by label, pass {second}.loc[{first}.index]. To match them by "
                f"position, pass {second}.to_numpy()."
            )


def replace_empty_rows(X: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Replace an X and y of no rows by one row of weight 0."""
    if not all(getattr(value, "shape", ())[:1] == (0,) for value in (X, y)):
        return X, y, weights
    X, y = (
        table._replace(values=np.zeros((1, *table.values.shape[1:]), table.values.dtype), low=None)
        for table in (read_array(X, "X"), read_array(y, "y"))
    )
    return X, y, np.zeros(1, FLOAT32)


def read_training_data(X: Any, y: Any, weights: Any, use_bias: bool = True) -> Data:
    """Read X, y and weights for a fit."""
    features = read_columns(X, "X")
    targets = read_columns(y, "y")
    require_rows_of_features(features.values)
    if len(targets.values) != len(features.values):
        raise ValueError(
            f"X has {len(features.values)} rows and y has {len(targets.values)}, but they must "
            "match: one row of y for each row of X."
        )
    require_same_order(X=X, y=y, weights=weights)
    y = targets.values
    labels = Labels(features.names, targets.names, y.ndim == 1, is_host_float64(y))
    return assemble_data(features, targets, weights, labels, use_bias)


def _flatten_rows(y: Table, pred: Table, weights: Any) -> tuple[Table, Table, Any]:
    """Join the leading axes of (*rows, k).

    With weights of shape `rows`, the last axis may be absent.
    """
    shapes = sorted((y.values.shape, pred.values.shape), key=len)
    weights = None if weights is None else read_array(weights, "weights")
    rows = shapes[1][:-1]
    if weights and weights.values.shape == shapes[1] and shapes[1][-1:] != (1,):
        rows = shapes[1]
    if len(rows) < 2:
        return y, pred, weights
    if shapes[1] not in (shapes[0], (*shapes[0], 1)) or (weights and weights.values.shape != rows):
        raise ValueError(
            f"y has shape {y.values.shape} and pred has {pred.values.shape}. They must match, and "
            f"any weights must have the shape of their leading axes, {rows}."
        )

    def flatten_table(table: Table) -> Table:
        values, low = jax.tree.map(
            partial(join_leading_axes, count=len(rows)), (table.values, table.low)
        )
        return Table(table.argument, values, None, low)

    return flatten_table(y), flatten_table(pred), weights and flatten_table(weights)


def read_paired_data(y: Any, pred: Any, weights: Any) -> Data:
    """Read targets and predictions, as the y and X of rows."""
    targets, predictions, row_weights = _flatten_rows(
        read_array(y, "y"), read_array(pred, "pred"), weights
    )
    targets = read_columns(targets, "y")
    predictions = read_columns(predictions, "pred")
    if targets.shape != predictions.shape:
        raise ValueError(
            f"y has {targets.shape} rows and columns and pred has {predictions.shape}, but they "
            "must match."
        )
    require_same_order(y=y, pred=pred, weights=weights)
    if targets.names != predictions.names and set(targets.names or ()) == set(
        predictions.names or ()
    ):
        predictions = read_array(pred, "pred", targets.names)
    return assemble_data(predictions, targets, row_weights, Labels())


def read_new_rows(X: Any, num_features: int, names: Names) -> Table:
    """Rows of shape (..., d) to apply a fit to. A frame's columns are matched by name."""
    table = read_array(X, "X", names)
    values = table.values
    if values.shape[-1:] != (num_features,):
        hint = " For a single feature, pass X.reshape(-1, 1)." if num_features == 1 else ""
        raise ValueError(
            f"X has shape {values.shape}, but the fit was made with {num_features} columns, so "
            f"(..., {num_features}) is needed.{hint}"
        )
    from_frame = table.names is not None and values.ndim == 2 and not is_traced(values)
    if from_frame and values.dtype.kind == "f" and np.isnan(values.min(initial=0)):
        for row, column in np.argwhere(np.isnan(values))[:1]:
            raise ValueError(
                f"X has an empty cell at row {row}, column {table.format_column(int(column))}. "
                "Fill it or drop the row."
            )
    return table


def assemble_data(
    features: Table, targets: Table, weights: Any, labels: Labels, use_bias: bool = True
) -> Data:
    """Join two validated tables and their weights.

    Any that is sharded by rows decides for the others.
    """
    weights = read_weights(weights, len(features.values))
    tables = (features, targets) if weights is None else (features, targets, weights)
    placement = max(
        filter(None, (find_placement(table.values) for table in tables)),
        key=lambda found: found.device_count,
        default=None,
    )
    column_eps = tuple(
        get_eps(FLOAT32) if is_float32 else get_data_eps(features.values)
        for is_float32 in features.float32_columns or [False]
    )
    k = targets.shape[1]
    config = Config(
        get_result_dtype(features.values, targets.values),
        k,
        validate_bool(use_bias, "use_bias"),
        labels.vector_target,
        column_eps,
    )
    arrays = Arrays(
        cast_losslessly(features.values),
        cast_losslessly(targets.values),
        weights and cast_losslessly(weights.values),
        (features.low, targets.low),
    )
    return Data(config, labels, (*features.shape, k), arrays, placement, tables)
