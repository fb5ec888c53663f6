"""The Optax side: a schedule, and the chain that uses it."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Float, PyTree

WEIGHT_NAMES = ("kernel", "weight", "weights", "w")
# Equinox calls the scale of these layers `weight` too.
NORM_LAYERS = ("BatchNorm", "GroupNorm", "LayerNorm", "RMSNorm")


def inverse_time_decay(learning_rate: ArrayLike, decay: ArrayLike) -> optax.Schedule:
    """The schedule `learning_rate / (1 + decay * step)`, with steps counted from 0.

    >>> float(inverse_time_decay(0.5, 0.25)(4))
    0.25
    """

    def schedule(step: ArrayLike) -> Float[Array, "..."]:
        dtype = jnp.result_type(learning_rate, decay, float)
        return jnp.asarray(learning_rate, dtype) / (1 + decay * jnp.asarray(step, dtype))

    return schedule


def make_optimizer(
    learning_rate: ArrayLike, *, decay: ArrayLike = 1e-3, ridge: ArrayLike = 0.0, mask: Any = None
) -> optax.GradientTransformation:
    """SGD on an inverse-time schedule, with the penalty `ridge / 2 * ||weights||²`.

    Weight decay comes first, so that it joins the gradient and the schedule scales both.
    `ridge` may be an array that broadcasts against the weights. As in Optax, `mask` is a tree of
    booleans or a function that returns one. By default it picks leaves named kernel, weight or w.
    """

    def checked_mask(params: optax.Params) -> PyTree[bool]:
        chosen = find_weights if mask is None else mask
        if callable(chosen) and jax.tree_util.all_leaves([chosen]):  # An Equinox tree is callable.
            chosen = chosen(params)
        weights = jax.tree.leaves(jax.tree.map(lambda on, p: p if on else None, chosen, params))
        _check_penalty(ridge, weights)
        return chosen

    return optax.chain(
        optax.add_decayed_weights(ridge, mask=checked_mask),
        optax.sgd(inverse_time_decay(learning_rate, decay)),
    )


def find_weights(params: optax.Params) -> PyTree[bool]:
    """True at leaves with one of `WEIGHT_NAMES`, or with a name like `W2` or `weight_hh`."""

    def is_weight(path: jax.tree_util.KeyPath, _: Any) -> bool:
        name = jax.tree_util.keystr(path, simple=True, separator="/").lower()
        name = name.removesuffix("/value")  # `nn.Partitioned` and `nnx.Param` box their array.
        name = name.rstrip("/0123456789").split("/")[-1]
        return name.split("_")[0] in WEIGHT_NAMES

    return jax.tree.map_with_path(
        is_weight, params, is_leaf=lambda node: type(node).__name__ in NORM_LAYERS
    )


def _check_penalty(ridge: ArrayLike, weights: list[Array]) -> None:
    for weight in weights:
        chex.assert_is_broadcastable(jnp.shape(ridge), jnp.shape(weight), exception_type=ValueError)
    with jax.ensure_compile_time_eval():
        if not weights and (isinstance(ridge, jax.core.Tracer) or jnp.any(ridge)):
            raise ValueError(
                f"ridge would penalise no parameter. Name the weights one of {WEIGHT_NAMES}, "
                "or pass a mask that is True at them."
            )
