"""Check parameters that the caller wants to start from."""

from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from flax.core import unfreeze


def validate_params(given: Any, expected: Any, argument: str) -> Any:
    """`given` as arrays of `expected`'s types, if it has `expected`'s names and shapes."""
    is_list = lambda node: isinstance(node, list)  # noqa: E731
    arrays = None
    with suppress(TypeError, ValueError):
        arrays = jax.tree.map(jnp.asarray, unfreeze(given), is_leaf=is_list)
    needed = jax.tree.map(lambda leaf: leaf.shape, expected)
    found = jax.tree.map(jnp.shape, arrays) if isinstance(arrays, dict) else type(given).__name__
    if found != needed:
        raise ValueError(f"{argument} must be parameters of shapes {needed}, but it is {found}.")
    return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), arrays, expected)
