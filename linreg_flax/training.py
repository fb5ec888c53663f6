"""Training, the Flax way: a state, a pure step, and a scan of that step."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState
from jaxtyping import Array, Float, PRNGKeyArray, Real

from .dense import shard_by_row

assert_shape = partial(chex.assert_shape, exception_type=ValueError)


class Batch(NamedTuple):
    """Rows for one step, or with a leading axis for a whole epoch. Weight 0 masks a row."""

    X: Real[Array, "*steps b d"]
    y: Real[Array, "..."]
    weights: Float[Array, "*steps b"] | None = None


class Metrics(NamedTuple):
    """`loss` is the batch's weighted mean squared error before the step, without the penalty."""

    loss: Float[Array, "*steps"]


def create_train_state(
    key: PRNGKeyArray,
    model: nn.Module,
    X: Real[Array, "n d"],
    tx: optax.GradientTransformation,
    *,
    params: optax.Params | None = None,
) -> TrainState:
    """A Flax `TrainState` for `model` on rows like X, starting from `params` if given."""
    if params is None:
        params = model.init(key, jnp.zeros((1, *X.shape[1:]), jnp.result_type(X)))["params"]
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    # As an array from the start, the step count has one type, and `train_step` compiles once.
    return state.replace(step=jnp.zeros((), jnp.int32))


@jax.jit
def train_step(state: TrainState, batch: Batch | tuple | Mapping) -> tuple[TrainState, Metrics]:
    """Take one gradient step, with whatever `apply_fn` and optimizer the state holds."""
    X, y, weights = mask_batch(validate_batch(batch, leading_axes=1))

    def loss_fn(params: optax.Params) -> Float[Array, ""]:
        prediction = state.apply_fn({"params": params}, X)
        return squared_error(prediction, y, weights)

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    if extra_args := _extra_args(state, loss, grads, loss_fn):  # `apply_gradients` passes none on.
        tx = optax.with_extra_args_support(state.tx)
        updates, opt_state = tx.update(grads, state.opt_state, state.params, **extra_args)
        params = optax.apply_updates(state.params, updates)
        return state.replace(step=state.step + 1, params=params, opt_state=opt_state), Metrics(loss)
    return state.apply_gradients(grads=grads), Metrics(loss)


@jax.jit
def train_epoch(state: TrainState, batches: Batch | tuple | Mapping) -> tuple[TrainState, Metrics]:
    """Take one step for each batch along the leading axis, and stack their metrics."""
    batches = validate_batch(batches, leading_axes=2)
    return jax.lax.scan(train_step, state, shard_by_row(batches))


def squared_error(
    prediction: Float[Array, "b k"], y: Real[Array, "b *k"], weights: Float[Array, "b"] | None
) -> Float[Array, ""]:
    """`mean(weights * (prediction - y)**2)` over the rows, summed over the targets."""
    prediction, y = (values.reshape(values.shape[0], -1) for values in (prediction, y))
    assert_shape(prediction, y.shape, custom_message="Predict one output feature for each target")
    residual = prediction - y.astype(prediction.dtype)
    weighted = residual if weights is None else weights.astype(residual.dtype)[:, None] * residual
    return jnp.sum(weighted * residual) / y.shape[0]


def validate_batch(batch: Any, leading_axes: int) -> Batch:
    """Check a batch, or a tuple or dict of its fields. An epoch has two leading axes."""
    hint = "train_step takes one (X, y, weights), and train_epoch a stack from make_batches"
    if isinstance(batch, list | tuple) and not jax.tree_util.all_leaves(batch[:2]):
        raise TypeError(f"X and y must be arrays: {hint}.")
    X, y, weights = batch = Batch(**batch) if isinstance(batch, Mapping) else Batch(*batch)
    rows = X.shape[:leading_axes]
    assert_shape(X, (None,) * (leading_axes + 1) + (...,), custom_message=f"X: {hint}")
    assert_shape(y, rows if y.ndim <= leading_axes else (*rows, None), custom_message=f"y: {hint}")
    if weights is not None:
        assert_shape(weights, rows, custom_message=f"weights: {hint}")
    return batch


def mask_batch(batch: Batch) -> Batch:
    """Replace the non-finite entries of rows of weight 0 by zeros."""
    X, y, weights = batch
    if weights is None:
        return batch
    return Batch(_zero_masked_nan(X, weights), _zero_masked_nan(y, weights), weights)


def _zero_masked_nan(values: Real[Array, "b ..."], weights: Float[Array, "b"]) -> Array:
    """A row of weight 0 may hold NaN, and 0 × NaN would still spoil the gradient."""
    counts = jnp.expand_dims(weights != 0, range(1, values.ndim))
    return jnp.where(counts | jnp.isfinite(values), values, jnp.zeros((), values.dtype))


def _extra_args(state: TrainState, loss: Array, grads: optax.Updates, loss_fn: Any) -> dict:
    """What the optimizer needs besides the gradient: usually nothing, but L-BFGS needs the loss.

    Optax has no way to ask, and some optimizers refuse arguments that they do not use. So trace
    the update with nothing, then with what SAM takes, then with what Sophia takes.
    """
    for args in ({}, {"grad_fn": lambda params, _: jax.grad(loss_fn)(params)}, {"obj_fn": loss_fn}):
        with suppress(TypeError, ValueError):
            jax.eval_shape(partial(state.tx.update, **args), grads, state.opt_state, state.params)
            return args
    return {"value": loss, "grad": grads, "value_fn": loss_fn}
