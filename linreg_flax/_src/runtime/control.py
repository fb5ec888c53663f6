"""Branches that stay cheap under `vmap`, and derivatives that are traced only on demand."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool

from linreg_flax._src.runtime.numerics import keep_derivative
from linreg_flax._src.runtime.tuning import is_tuned_for_cpu


def select_tree[T](condition: Bool[Array, ""], if_true: T, if_false: T) -> T:
    return jax.tree.map(partial(jnp.where, condition), if_true, if_false)


def index_tree[T](stack: T, index: Any) -> T:
    return jax.tree.map(lambda leaf: leaf[index], stack)


def stack_trees[T](*trees: T) -> T:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


def build_zeros[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return zeros in the shape of `function(*arguments)`, without running it."""
    return jax.tree.map(
        lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(function, *arguments)
    )


def vmap_over_stack[T](function: Callable[..., T], result: Any, *arguments: Any) -> T:
    """Call `function(result, *arguments)`, mapped over the leading axes of `result.status`."""
    for _ in result.status.shape:
        function = jax.vmap(function)
    return function(result, *arguments)


@jax.custom_batching.custom_vmap
def reduce_any_over_batch(condition: Bool[Array, ""]) -> Bool[Array, ""]:
    """Return `condition`, or under `vmap` whether it holds for any batch element."""
    return condition


@reduce_any_over_batch.def_vmap
def _reduce_batch(size: int, is_batched: Any, condition: Array) -> tuple[Array, bool]:
    return reduce_any_over_batch(condition.any()), False


def run_if[T](condition: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """Return `compute() if condition else otherwise`, differentiably.

    Under `vmap`, `lax.cond` runs both branches. This skips `compute` if no batch element needs it.
    """
    return lax.cond(
        reduce_any_over_batch(condition),
        lambda: select_tree(condition, compute(), otherwise),
        lambda: otherwise,
    )


def apply_fallback[T](condition: Bool[Array, ""], compute: Callable[[], T], otherwise: T) -> T:
    """Like `run_if` for values without derivatives.

    On a CPU, it skips each easy batch element.
    """
    program = jax.make_jaxpr(compute)()

    def run_program(captured: list[Array]) -> T:
        results = jax.core.eval_jaxpr(program.jaxpr, captured)
        return jax.tree.unflatten(jax.tree.structure(otherwise), results)

    @jax.custom_batching.custom_vmap
    def run_branch(condition: Array, captured: list[Array], otherwise: T) -> T:
        return lax.cond(condition, lambda: run_program(captured), lambda: otherwise)

    @run_branch.def_vmap
    def run_batched(size: int, is_batched: list[Any], *arguments: Any) -> tuple[T, Any]:
        def update_element(position: Array, carry: tuple[Array, T]) -> tuple[Array, T]:
            indices, results = carry
            index = indices[position]
            element = run_program(
                jax.tree.map(lambda x, on: x[index] if on else x, arguments[1], is_batched[1])
            )
            return indices, jax.tree.map(
                lambda stack, leaf: stack.at[index].set(leaf), results, element
            )

        def run_jointly(condition: Array, captured: list[Array], otherwise: T) -> T:
            return run_if(condition, partial(run_program, captured), otherwise)

        if is_tuned_for_cpu():  # LAPACK takes one matrix at a time anyway.
            condition, initial = jax.tree.map(
                lambda x, on: x if on else lax.broadcast(x, (size,)),
                list(arguments[::2]),
                is_batched[::2],
            )
            results = lax.cond(
                reduce_any_over_batch(condition.any()),
                lambda: lax.fori_loop(
                    0, condition.sum(), update_element, (jnp.argsort(~condition), initial)
                )[1],
                lambda: initial,
            )
        else:
            axes = jax.tree.map(lambda on: 0 if on else None, is_batched)
            results = jax.vmap(run_jointly, axes)(*arguments)
        return results, jax.tree.map(lambda _: True, results)

    return run_branch(*lax.stop_gradient((condition, list(program.consts), otherwise)))


def replace_leaves[T](tree: T, replacements: dict[int, Array]) -> T:
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, [replacements.get(i, leaf) for i, leaf in enumerate(leaves)]
    )


def compute_jvp[T](function: Callable[..., T], primals: Any, tangents: Any) -> tuple[T, T]:
    """Like `jax.jvp`, but spend nothing on tangents that are symbolic zeros or `None`."""
    structure: Any
    leaves, structure = jax.tree.flatten(primals)
    active = {
        i: tangent
        for i, tangent in enumerate(structure.flatten_up_to(tangents))
        if not isinstance(tangent, SymbolicZero | None) and tangent.dtype != jax.dtypes.float0
    }
    return jax.jvp(
        lambda point: function(*replace_leaves(primals, point)),
        ({i: leaves[i] for i in active},),
        (active,),
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def with_derivative_of[T](formula: Callable[..., T], value: T, *arguments: Any) -> T:
    """Return `value`, with the derivatives of `formula(*arguments)`, which is traced on demand."""
    return value


@partial(with_derivative_of.defjvp, symbolic_zeros=True)
def _differentiate_formula[T](
    formula: Callable[..., T], primals: Any, tangents: Any
) -> tuple[T, T]:
    return with_derivative_of(formula, *primals), compute_jvp(formula, primals[1:], tangents[1:])[1]


def invalidate_derivative(condition: Bool[Array, "*shape"], value: Array) -> Array:
    """Return zeros, whose derivative in `value` is NaN where `condition` holds and 0 elsewhere.

    Add them to a result whose derivative cannot be computed. A tangent or cotangent of 0 still
    gives 0, so other arguments and masked results keep their derivatives.
    """

    def propagate_tangent(_: Any, tangent: Array) -> Array:
        return jnp.where(condition & (tangent != 0), jnp.nan, jnp.zeros_like(tangent))

    # A linear solve calls `propagate_tangent` in both directions, and never transposes it.
    change = jnp.broadcast_to(keep_derivative(value), condition.shape)
    return lax.custom_linear_solve(lambda x: x, change, propagate_tangent, symmetric=True)
