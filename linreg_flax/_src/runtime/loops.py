"""Loops that a CPU runs one step at a time, and an accelerator for all steps at once.

A CPU keeps one step's arrays in its cache. An accelerator takes microseconds to start each
operation, and longer for each branch, so it needs few large steps.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from linreg_flax._src.runtime.tuning import is_tuned_for_cpu

# A GPU's batched QR of d columns takes about as long as `d² / 700` separate ones. On an H100, at
# 100 columns, that is 6 ms against 0.4 ms each.
BATCHED_QR_DIVISOR = 700


def scan_associative[S, T](
    step: Callable[[S, Any], tuple[S, T]],
    initial: S,
    inputs: Any,
    merge: Callable[[S, S], S],
    identity: S,
    reverse: bool = False,
) -> T:
    """Return the stacked outputs of `lax.scan`.

    The carry of `step(carry, x)` must be `merge(carry, step(identity, x)[0])`, for an associative
    and commutative `merge`.
    """
    if is_tuned_for_cpu():
        return lax.scan(step, initial, inputs, reverse=reverse)[1]

    def shift_terms(first: Any, terms: Any) -> Any:
        return jnp.concatenate([terms[1:], first[None]] if reverse else [first[None], terms[:-1]])

    terms = jax.tree.map(shift_terms, initial, jax.vmap(partial(step, identity))(inputs)[0])
    return jax.vmap(step)(lax.associative_scan(jax.vmap(merge), terms, reverse), inputs)[1]


def reduce_mapped[S, T](
    function: Callable[[Array], T],
    combine: Callable[[S, T], S],
    initial: S,
    count: int,
    is_batched: bool,
) -> S:
    """Fold `function(index)` into `initial` for `count` indices, by one `vmap` if `is_batched`."""
    indices = jnp.arange(count)
    if not is_batched:
        return lax.scan(lambda total, i: (combine(total, function(i)), None), initial, indices)[0]
    results = jax.vmap(function)(indices)
    return lax.scan(lambda total, result: (combine(total, result), None), initial, results)[0]


def map_factorizations[T](function: Callable[..., T], count: int, d: int) -> Callable[..., T]:
    """Like `jax.vmap`, for `count` calls of a `function` that takes the QR of d columns."""
    if is_tuned_for_cpu() or count * BATCHED_QR_DIVISOR > d**2:
        return jax.vmap(function)
    return lambda *stacks: lax.map(lambda arguments: function(*arguments), stacks)
