"""Iterative refinement: Newton steps on the true residual, with an approximate factorization.

The factorization may come from a float64 pass, a float32 pass or a sample of the rows. With m rows
in the sample, the true covariance in its whitened coordinates has eigenvalues within
`(1 ± √(d / m))²`. For that spectrum, Polyak's momentum `d / m` shrinks the error by `√(d / m)` a
step.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from linreg_flax._src.linalg.factorization import Factorization, scale_penalty
from linreg_flax._src.linalg.implicit import Model
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.wide_products import combine_rows
from linreg_flax._src.runtime.dataset import Block, Dataset, Scaling
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import (
    FLOAT32,
    divide_or_zero,
    get_eps,
    has_spare_digits,
    round_to_dtype,
    round_to_power_of_two,
)
from linreg_flax._src.runtime.tuning import CACHE_ENTRIES

# Up to this inflation, each step gains a digit or more even in float32.
MAX_REFINABLE_INFLATION = 1e4
# Refinement stops at a step that is not under this fraction of the one before.
MAX_CONTRACTION = 0.7
# The origin is rounded to this fraction of a deviation, so that subtracting it is usually exact.
ORIGIN_GRID = 2.0**-8
# Longer sums would leave the exact term of a split float32 product too few bits.
MAX_SPLIT_ROWS = 2048
# The relative error of a refined kernel of wide data, and of its predictions.
DUAL_TOLERANCE = 2e-6


def _multiply_split(a: Float[Array, "p m"], b: Float[Array, "m q"]) -> tuple[Array, Array]:
    """Return two terms that sum to `a @ b`.

    The first is exact, and in float64 the second is about 1e-6 as large.
    """
    bits = (jnp.finfo(a.dtype).nmant - len(b).bit_length()) // 2

    def round_to_grid(values: Array, axis: int) -> Array:
        grid = round_to_power_of_two(jnp.abs(values).max(axis, keepdims=True)) * 2.0 ** (1 - bits)
        return jnp.round(divide_or_zero(values, grid)) * grid

    a_high = round_to_grid(a, 1)
    b_high = round_to_grid(b, 0)
    return lax.optimization_barrier((a_high @ b_high, a_high @ (b - b_high) + (a - a_high) @ b))


def _sum_residuals_precisely(dataset: Dataset, kernel: Array, level: Array) -> Model:
    """Sum with extra digits, which large residuals on near-dependent columns need."""

    def sum_block(block: Block) -> Model:
        exact, small = _multiply_split(block.X, kernel)
        residual = block.weights * (block.y - exact - level - small)
        return jnp.add(*_multiply_split(residual.T, block.X)).T, residual.sum(0)

    return dataset.sum_blocks(sum_block, size=None if has_spare_digits() else MAX_SPLIT_ROWS)


def refine_solution(
    dataset: Dataset,
    moments: Moments,
    factorization: Factorization,
    tolerance: Array,
    momentum: Array | float = 0.0,
) -> tuple[Model, Bool[Array, ""]]:
    """Return the refined model, and whether its last step was under `tolerance`.

    That is relative to the deviation of y, and ten times it is relative to the norm of the kernel.
    An infinite `tolerance` takes no step.
    """
    d = moments.feature_count
    dtype = dataset.block_dtype
    grid = round_to_power_of_two(moments.deviation) * ORIGIN_GRID
    rounded = jnp.where(
        jnp.abs(moments.origin.high) < grid / get_eps(float) * (moments.variance > 0),
        jnp.round(moments.origin.high / grid) * grid,
        moments.origin.high,
    )
    origin = DoubleFloat(rounded, jnp.zeros_like(rounded))
    mean = (moments.origin - origin) / moments.unit
    weight = dataset.reduce_devices(dataset.get_weights().sum())
    weight_unit = round_to_power_of_two(weight)
    dataset = dataset.replace(scaling=Scaling(origin, moments.unit, weight_unit))
    # Plain sums are as accurate as QR. The further digits are too slow for large data.
    is_plain = dtype == FLOAT32 or dataset.X.size > CACHE_ENTRIES
    sum_residuals = (
        dataset.sum_residuals if is_plain else partial(_sum_residuals_precisely, dataset)
    )

    def compute_norm(kernel: Array) -> Array:
        return jnp.linalg.norm(kernel * (moments.unit[:d].min() / moments.unit[:d, None]), axis=0)

    def take_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        _, last_excess, (kernel, level), previous = carry
        kernel = round_to_dtype(kernel, dtype)
        cross, total = (
            part * (weight_unit / weight)
            for part in sum_residuals(kernel, level + mean[d:] - mean[:d] @ kernel)[:2]
        )
        change = factorization.whitener.T @ (
            cross
            - jnp.outer(mean[:d], total)
            - scale_penalty(factorization.penalty, moments) * kernel
        )
        step = factorization.whitener @ change, total * moments.config.use_bias
        size = jnp.sqrt(divide_or_zero((change**2).sum(0) + step[1] ** 2, moments.variance[d:]))
        excess = (
            jnp.maximum(
                size, divide_or_zero(compute_norm(step[0]), 10 * compute_norm(kernel))
            ).max()
            / tolerance
        )
        model = jax.tree.map(
            lambda now, move, before: now + (1 - momentum) ** 2 * move + momentum * (now - before),
            (kernel, level),
            step,
            previous,
        )
        return (
            (excess > 1) & (excess < MAX_CONTRACTION * last_excess),
            excess,
            model,
            (kernel, level),
        )

    model = factorization.kernel, jnp.zeros_like(mean[d:])
    initial = (
        (tolerance < jnp.inf) & (factorization.status == 0),
        jnp.array(jnp.inf, float),
        model,
        model,
    )
    _, excess, model, _ = lax.while_loop(lambda carry: carry[0], take_step, initial)
    return model, excess <= 1


def refine_dual_solution(
    dataset: Dataset, moments: Moments, factorization: Factorization, is_enabled: Array
) -> tuple[Float[Array, "d k"], Bool[Array, ""]]:
    """Return the refined kernel of wide data, and whether its error is under `DUAL_TOLERANCE`.

    With r the residual of `(Z @ Z.T + p I) @ dual = y`, the norm of r bounds the error of the
    predictions, and that of `whitener.T @ r` bounds the error of the kernel.
    """
    y = moments.root.matrix[:, moments.feature_count :]
    whitener = factorization.whitener
    penalty = scale_penalty(factorization.penalty, moments)[0]

    def take_step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        _, last_error, dual, _ = carry
        kernel, fitted = combine_rows(moments, dataset, dual)
        residual = y - fitted - penalty * dual
        change = whitener.T @ residual
        error = jnp.sqrt(
            sum(
                divide_or_zero((part**2).sum(0), (whole**2).sum(0))
                for part, whole in ((residual, y), (change, kernel))
            )
        ).max()
        is_improving = (error > DUAL_TOLERANCE) & (error < MAX_CONTRACTION * last_error)
        return is_improving, error, dual + whitener @ change, kernel

    dual = whitener @ factorization.coordinates
    initial = is_enabled, jnp.array(jnp.inf, float), dual, jnp.zeros_like(factorization.kernel)
    _, error, _, kernel = lax.while_loop(lambda carry: carry[0], take_step, initial)
    return kernel, error <= DUAL_TOLERANCE
