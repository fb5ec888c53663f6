"""Compute in a chosen dtype, whatever `jax_enable_x64` is in the caller's program.

A bare `with jax.enable_x64()` covers only the first trace. `vmap` and `grad` rewrite the traced
program later, outside the block, and then cast its float64 values down or fail. So the function
becomes one primitive, whose every rule enters the block again. Code inside names the compute dtype
as `float`, and follows NumPy's promotion rules whatever the caller has configured.

The default dtype follows the platform, which is known only at lowering. The function is then traced
again if need be, so its results must have the same types in both dtypes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike
from jaxtyping import Array

from linreg_flax._src.runtime.control import compute_jvp, index_tree, replace_leaves
from linreg_flax._src.runtime.sharding import is_plain_array
from linreg_flax._src.runtime.tuning import (
    CACHE_ENTRIES,
    choose_chunk_size,
    is_tuned_for_cpu,
    tuned_for_cpu,
)

# The dtype that the caller chose, or `None`. It is in jit's cache key.
chosen_dtype = jax.make_user_context(None)


def use_compute_dtype(dtype: DTypeLike | None) -> AbstractContextManager[None]:
    """Choose the type that solvers compute in, for the calls that are traced inside this context.

    Like `jax.default_matmul_precision`, it is part of the cache key of `jit`. A call with a float64
    result, which needs `jax_enable_x64`, always computes in float64.

    Args:
        dtype: "float64", or "float32" for a program without 64-bit types. Float32 resolves less:
            see docs/accuracy.md. `None` is the default, which follows the platform that a program
            is lowered for: float32 on a TPU, and float64 elsewhere.

    Returns:
        A context manager, which can also decorate a function.

    Raises:
        ValueError: If `dtype` is none of these.

    Examples:
        >>> import linreg_flax as lf
        >>> with use_compute_dtype("float32"):
        ...     lf.fit_closed_form([[0], [1], [2], [3]], [1, 3, 4, 8]).equation()
        'y = 0.700 + 2.20*x1'
    """
    if dtype not in (None, "float32", "float64", np.float32, np.float64):
        raise ValueError(f"dtype must be 'float32', 'float64' or None, but it is {dtype!r}.")
    return _use_dtype(None if dtype is None else np.dtype(dtype).name)


@contextmanager
def _use_dtype(name: str | None) -> Iterator[None]:
    with chosen_dtype(name):
        yield


def get_compute_dtype(platform: str | None = None) -> str:
    """Return the chosen dtype, or that of `platform`, which by default is JAX's backend."""
    is_tpu = (platform or jax.default_backend()) == "tpu"
    return chosen_dtype.value or ("float32" if is_tpu else "float64")


with jax.core.eval_context():
    _EAGER_STATE = core.get_opaque_trace_state()


def is_tracing() -> bool:
    """Return whether the caller is inside a transformation, even one that passed only constants."""
    return core.get_opaque_trace_state() != _EAGER_STATE


@contextmanager
def _enter_dtype(dtype: str) -> Iterator[None]:
    # A CPU always multiplies at full precision, but is slower if asked to.
    is_precise = dtype == "float64" and is_tuned_for_cpu()
    with (
        chosen_dtype(dtype),
        jax.enable_x64(dtype == "float64"),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        jax.default_matmul_precision(None if is_precise else "highest"),
    ):
        yield


def with_compute_dtype[T](function: Callable[..., T], dtype: str | None = None) -> Callable[..., T]:
    """Wrap `function` to run in the compute dtype, under any transformation and derivative.

    It takes pytrees of arrays, closes over no traced value, and returns only dtypes that its caller
    can hold. A derivative evaluates again the values that it depends on. `dtype` overrides
    the caller's choice, and any 64-bit argument overrides both.
    """

    def bind_primitive(*arguments: Any) -> T:
        leaves, structure = jax.tree.flatten(arguments)
        types = leaves = list(map(jnp.asarray, leaves))
        # Inside the caller's `shard_map`, all results vary along the axes that any argument does.
        # The function is traced as on one device, so that its loops and branches need not say so.
        if axes := frozenset().union(*map(_get_varying_axes, leaves)):
            leaves = [
                lax.pcast(x, tuple(axes - _get_varying_axes(x)), to="varying") for x in leaves
            ]
            types = [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in leaves]
        has_64_bits = any(leaf.dtype.itemsize == 8 for leaf in leaves)
        traced = _TracedFunction(
            lambda *leaves: function(*jax.tree.unflatten(structure, leaves)),
            "float64" if has_64_bits else dtype or chosen_dtype.value,
        )
        program, results = traced.trace_program(*types)
        return results.unflatten(_primitive.bind(*leaves, program=program, traced=traced))

    return bind_primitive


class _TracedFunction:
    """A function of arrays, traced once for each dtype, tuning and `shard_map` that it meets."""

    def __init__(self, function: Callable[..., Any], dtype: str | None) -> None:
        self.function = function
        self.dtype = dtype
        self.programs: dict[Any, tuple[core.ClosedJaxpr, Any]] = {}

    def trace_program(self, *types: Any) -> tuple[core.ClosedJaxpr, Any]:
        """Return the program, and the structure of its results."""
        dtype = self.dtype or get_compute_dtype()
        key = dtype, is_tuned_for_cpu(), jax.sharding.get_abstract_mesh().manual_axes
        if key not in self.programs:
            with _enter_dtype(dtype):
                program, shapes = jax.make_jaxpr(self.function, return_shape=True)(*types)
            self.programs[key] = program, jax.tree.structure(shapes)
        return self.programs[key]

    def __call__(self, *arrays: Array) -> list[Array]:
        with _enter_dtype(self.dtype or get_compute_dtype()):
            return core.jaxpr_as_fun(self.trace_program(*arrays)[0])(*arrays)


def _get_varying_axes(array: Array) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying


def _infer_result_types(
    *types: Any, program: core.ClosedJaxpr, traced: _TracedFunction
) -> tuple[list[Any], Any]:
    like = types[0]
    results = program.out_avals
    if like.manual_axis_type.varying:
        like = like.update(sharding=like.sharding.update(spec=jax.P()))
        results = [like.update(shape=x.shape, dtype=x.dtype, weak_type=False) for x in results]
    return results, program.effects


def _lower_primitive(
    platform: str, context: Any, *arrays: Any, program: Any, traced: _TracedFunction
) -> Any:
    dtype = traced.dtype or get_compute_dtype(platform)
    inner = context.replace(avals_in=program.in_avals)  # As it was traced: on one device.
    if context.dim_var_values:
        # `jax.export` hands symbolic sizes and the platform to every function, as the default int.
        # So these must change too, and no function that was lowered outside can be called here.
        integer = ir.RankedTensorType.get((), ir.IntegerType.get_signless(jnp.finfo(dtype).bits))
        inner = inner.replace(
            dim_var_values=[stablehlo.convert(integer, value) for value in context.dim_var_values],
            module_context=context.module_context.replace(
                lowering_cache={}, cached_primitive_lowerings={}
            ),
        )
    chosen = tuned_for_cpu.value
    with tuned_for_cpu(platform == "cpu" if chosen is None else chosen), _enter_dtype(dtype):
        results = mlir.lower_fun(traced, multiple_results=True)(inner, *arrays)
    context.set_tokens_out(inner.tokens_out)
    return results


def _batch_primitive(
    axis_data: Any,
    arrays: Sequence[Array],
    axes: Sequence[Any],
    program: Any,
    traced: _TracedFunction,
) -> Any:
    if all(axis is None for axis in axes):
        results = _primitive.bind(*arrays, program=program, traced=traced)
        return results, [None] * len(results)
    # Callbacks, such as a progress bar's, expect all batch elements to advance together.
    mapped = (jax.vmap if program.effects else _vmap_in_chunks)(traced, tuple(axes))
    array, axis = next(pair for pair in zip(arrays, axes, strict=True) if pair[1] is not None)
    sharding = jax.typeof(array).sharding
    if split := sharding.spec[axis]:  # The batch is sharded along `Explicit` axes.
        mapped = jax.shard_map(
            mapped,
            mesh=sharding.mesh,
            in_specs=tuple(jax.P() if i is None else jax.P(*[None] * i, split) for i in axes),
            out_specs=jax.P(split),
            axis_names={split} if isinstance(split, str) else set(split),
            check_vma=False,
        )
    results = with_compute_dtype(mapped, traced.dtype)(*arrays)
    return results, [0] * len(results)


def _vmap_in_chunks(function: Callable[..., Any], axes: Sequence[int | None]) -> Callable[..., Any]:
    """Like `jax.vmap`, but on a CPU a chunk at a time, so that intermediate arrays stay in
    cache."""

    def map_batch(*arrays: Array) -> Any:
        batched = {
            i: jnp.moveaxis(arrays[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
        }

        def run_element(element: dict[int, Array]) -> Any:
            return function(*replace_leaves(arrays, element))

        largest = max(batched.values(), key=jnp.size)
        if (
            not is_tuned_for_cpu()
            or not all(map(is_plain_array, arrays))
            or largest.size <= 4 * CACHE_ENTRIES
        ):
            return jax.vmap(run_element)(batched)
        size = len(largest)
        chunk = choose_chunk_size(size, CACHE_ENTRIES // 4 * size // largest.size)
        # A shorter last chunk would be compiled apart, and a derivative must not keep all chunks.
        batched = {i: jnp.concatenate([x, x[: -size % chunk]]) for i, x in batched.items()}
        results = lax.map(
            jax.checkpoint(run_element, prevent_cse=False),
            batched,
            batch_size=chunk if chunk > 1 else None,
        )
        return index_tree(results, slice(size))

    return map_batch


def _differentiate_primitive(arrays: Any, tangents: Sequence[Any], **parameters: Any) -> Any:
    def push_forward(arrays: list[Array], tangents: list[Array | None]) -> list[Array | None]:
        pushed = compute_jvp(parameters["traced"], arrays, tangents)[1]
        return [None if tangent.dtype == jax.dtypes.float0 else tangent for tangent in pushed]

    results = _primitive.bind(*arrays, **parameters)
    pushed = with_compute_dtype(push_forward, parameters["traced"].dtype)(
        list(arrays), [None if type(tangent) is ad.Zero else tangent for tangent in tangents]
    )
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        for result, tangent in zip(results, pushed, strict=True)
    ]


def _transpose_primitive(
    cotangents: Sequence[Any], *arrays: Any, program: Any, traced: _TracedFunction
) -> list[Any]:
    linear = {i: program.in_avals[i] for i, x in enumerate(arrays) if ad.is_undefined_primal(x)}
    given = {i: value for i, value in enumerate(cotangents) if type(value) is not ad.Zero}

    def pull_back(known: list[Any], given: dict[int, Array]) -> dict[int, Array]:
        def compute_outputs(inputs: dict[int, Array]) -> dict[int, Array]:
            results = traced(*(inputs.get(i, array) for i, array in enumerate(known)))
            return {i: results[i] for i in given}

        return jax.vjp(
            compute_outputs, {i: ad.zeros_like_aval(aval) for i, aval in linear.items()}
        )[1](given)[0]

    known = [None if i in linear else array for i, array in enumerate(arrays)]
    pulled = with_compute_dtype(pull_back, traced.dtype)(known, given)
    return [pulled.get(i) for i in range(len(arrays))]


_primitive = core.Primitive("with_compute_dtype")
_primitive.multiple_results = True
# What JAX rewrites just before lowering must be rewritten in `_lower_primitive`, in its dtype.
_primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_primitive.def_impl(lambda *arrays, program, traced: traced(*arrays))
_primitive.def_effectful_abstract_eval(_infer_result_types)
mlir.register_lowering(_primitive, partial(_lower_primitive, "gpu"))
mlir.register_lowering(_primitive, partial(_lower_primitive, "cpu"), platform="cpu")
mlir.register_lowering(_primitive, partial(_lower_primitive, "tpu"), platform="tpu")
batching.fancy_primitive_batchers[_primitive] = _batch_primitive
ad.primitive_jvps[_primitive] = _differentiate_primitive
ad.primitive_transposes[_primitive] = _transpose_primitive
