"""The exports of the Flax reference that also read lists and frames, or check values.

`optimizer.py` and `training.py` take arrays and trust them, so that they can be copied.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import optax
from flax.training.train_state import TrainState
from jaxtyping import PRNGKeyArray

from linreg_flax import optimizer, training
from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.arrays import check_hyperparameter, read_array
from linreg_flax._src.inputs.data import require_rows_of_features
from linreg_flax._src.inputs.params import validate_params
from linreg_flax._src.inputs.transfers import release_host_inputs


class Batch(training.Batch):
    """Rows for one step, or with a leading axis for a whole epoch. Weight 0 masks a row."""

    __slots__ = ()

    def __new__(cls, X: Any, y: Any, weights: Any = None) -> Batch:
        # `jit` takes no lists or frames. JAX also builds pytrees of placeholders, which must pass.
        parts = (
            read_array(part, name).values
            if isinstance(part, list) or hasattr(part, "to_numpy")
            else part
            for part, name in zip((X, y, weights), cls._fields, strict=True)
        )
        return super().__new__(cls, *parts)


def create_train_state(
    key: PRNGKeyArray,
    model: nn.Module,
    X: ArrayOrFrame,
    tx: optax.GradientTransformation,
    *,
    params: optax.Params | None = None,
) -> TrainState:
    """A Flax `TrainState` for `model` on rows like X, starting from `params` if given.

    >>> import linreg_flax as lf
    >>> X, y, tx = [[-1.0], [1.0]] * 200, [-1.0, 3.0] * 200, lf.make_optimizer(0.1)
    >>> state = lf.create_train_state(jax.random.key(0), lf.LinearRegression(), X, tx)
    >>> state, metrics = lf.train_epoch(state, lf.make_batches(X, y, 8))
    >>> metrics.loss.shape, round(state.params["kernel"].item(), 3)
    ((50,), 2.0)
    """
    X = read_array(X, "X").values
    require_rows_of_features(X)
    if params is not None:
        fresh = jax.eval_shape(lambda: training.create_train_state(key, model, X, tx).params)
        params = validate_params(params, fresh, "params")
    return training.create_train_state(key, model, X, tx, params=params)


def _with_validated_hyperparameters[**P, T](factory: Callable[P, T]) -> Callable[P, T]:
    """Refuse a learning rate, decay or ridge that is negative, not finite, or a function."""

    @functools.wraps(factory)
    def validate_and_call(*args: P.args, **kwargs: P.kwargs) -> T:
        for name, value in inspect.signature(factory).bind(*args, **kwargs).arguments.items():
            if name != "mask":
                check_hyperparameter(value, name)
        return factory(*args, **kwargs)

    return validate_and_call


def _with_released_inputs[**P, T](train: Callable[P, T]) -> Callable[P, T]:
    """Let a data loader overwrite its NumPy buffers as soon as the jitted `train` returns."""

    @functools.wraps(train)
    def train_and_wait(*args: P.args, **kwargs: P.kwargs) -> T:
        return release_host_inputs(train(*args, **kwargs), args[1:], kwargs)

    for name in ("lower", "trace", "eval_shape", "clear_cache"):
        setattr(train_and_wait, name, getattr(train, name))
    return train_and_wait


train_step = _with_released_inputs(training.train_step)
train_epoch = _with_released_inputs(training.train_epoch)
inverse_time_decay = _with_validated_hyperparameters(optimizer.inverse_time_decay)
make_optimizer = _with_validated_hyperparameters(optimizer.make_optimizer)
