"""Tails and quantiles of the t and F distributions.

Concrete values go to SciPy, which compiles nothing. Traced ones are integrated numerically, since a
callback could not be exported, and JAX's incomplete beta function loses all of float32's digits at
large degrees of freedom. For F with a and b degrees of freedom, and `p = a / (a + b)`, `u = log(F)`
has a density with its mode at 0, proportional to

    exp(a / 2 * u - (a + b) / 2 * log1p(p * expm1(u)))

Each integral runs outwards from a point, by the trapezoid rule in t for `x = exp(t - exp(-t))`. The
integrand then decays double exponentially at both ends. Every argument has a derivative.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri
from jaxtyping import Array, Float
lazy from scipy import special

from linreg_flax._src.inputs.arrays import is_traced
from linreg_flax._src.inputs.transfers import to_device, to_host
from linreg_flax._src.runtime.compute_dtype import with_compute_dtype
from linreg_flax._src.runtime.numerics import FLOAT64

# From the normal quantile, Newton's method reaches the t quantile to rounding in five steps.
NEWTON_STEPS = 6
# The nodes t, for which x runs from 1e-16 to 200 times the density's length scale.
NODE_SPACING = 1 / 12
NODES = np.arange(-3.5, 5.4, NODE_SPACING)
# Past this u, `log1p(p * expm1(u))` is linear to within rounding, and float32 would soon overflow.
MAX_EXPONENT = 70.0


def compute_f_tail(f: Float[Array, "*shape"], numerator: Array, denominator: Array) -> Array:
    """The chance that an F variable with these degrees of freedom exceeds `f`."""
    if is_traced(f, numerator, denominator):
        return _call_in_jax(_compute_tail, f, numerator, denominator)
    return _call_in_scipy(lambda f, a, b: special.fdtrc(a, b, f), f, numerator, denominator)


def compute_t_quantile(
    level: float | Array, freedom: Float[Array, "*batch"]
) -> Float[Array, "*batch"]:
    """The `q` for which a t variable lies within ±q with probability `level`."""
    if is_traced(level, freedom):
        return _call_in_jax(_compute_quantile, freedom, jnp.asarray(1 - level, freedom.dtype))
    return _call_in_scipy(lambda n, level: -special.stdtrit(n, (1 - level) / 2), freedom, level)


def _call_in_scipy(function: Callable[..., Any], first: Array, *others: Any) -> Array:
    with np.errstate(all="ignore"):
        values = function(*(part.astype(FLOAT64) for part in to_host((first, *others))))
    return to_device(np.asarray(values), first.dtype)


@partial(jax.jit, static_argnums=0)
def _call_in_jax(function: Callable[..., Array], *arguments: Array) -> Array:
    def call_on_floats(*arguments: Array) -> Array:
        floats = jnp.broadcast_arrays(*(part.astype(float) for part in arguments))
        return function(*floats).astype(arguments[0].dtype)

    return with_compute_dtype(call_on_floats)(*arguments)


def _compute_log_density(u: Array, a: Array, b: Array) -> Array:
    """Return it relative to the mode. Swapping a and b negates u, and keeps p at most 1 / 2."""
    u = jnp.where(a > b, -u, u)
    least = jnp.where(a > b, b, a)
    excess = jnp.maximum(u - MAX_EXPONENT, 0)
    return (least * u - (a + b) * (jnp.log1p(least / (a + b) * jnp.expm1(u - excess)) + excess)) / 2


def _integrate_density(start: Array, direction: Array | int, a: Array, b: Array) -> Array:
    """Integrate from `start` to infinity in a `direction` of 1 or -1, away from the mode."""
    share = jax.nn.sigmoid(start + jnp.log(a / b))
    slope = jnp.abs(a * (1 - share) - b * share) / 2
    length = lax.stop_gradient(1 / (slope + jnp.sqrt((a + b) / 2 * share * (1 - share))))
    x = np.exp(NODES - np.exp(-NODES))
    u = start[..., None] + (direction * length)[..., None] * x
    density = jnp.exp(_compute_log_density(u, a[..., None], b[..., None]))
    return length * (density * (NODE_SPACING * x * (1 + np.exp(-NODES)))).sum(-1)


def _integrate_total(a: Array, b: Array) -> Array:
    zeros = jnp.zeros_like(a)
    return _integrate_density(zeros, 1, a, b) + _integrate_density(zeros, -1, a, b)


@jax.jit  # It is traced once, though a quantile calls it three times.
def _integrate_tail(u: Array, a: Array, b: Array, total: Array) -> tuple[Array, Array]:
    """Return the probability that `log(F) > u`, and the density at u."""
    part = _integrate_density(u, jnp.where(u < 0, -1, 1), a, b) / total
    return jnp.where(u < 0, 1 - part, part), jnp.exp(_compute_log_density(u, a, b)) / total


def _compute_tail(f: Array, a: Array, b: Array) -> Array:
    exists = (f >= 0) & (a > 0) & (b > 0)
    is_interior = exists & (f > 0) & (f < jnp.inf)
    safe_f, a, b = (jnp.where(is_interior, part, 1) for part in (f, a, b))
    tail = _integrate_tail(jnp.log(safe_f), a, b, _integrate_total(a, b))[0]
    return jnp.where(exists, jnp.where(is_interior, tail, f == 0), jnp.nan)


def _compute_quantile(freedom: Array, tail: Array) -> Array:
    """t² is an F variable. Its log tail is concave in its log, so Newton's method converges."""
    exists = (freedom > 0) & (tail > 0) & (tail < 1)
    freedom = jnp.where(exists, freedom, 1)
    tail = jnp.where(exists, tail, 0.5)
    ones = jnp.ones_like(tail)
    integrate = partial(_integrate_tail, a=ones, b=freedom, total=_integrate_total(ones, freedom))

    def take_newton_step(_: Array, u: Array) -> Array:
        reached, density = integrate(u)
        return u + jnp.log(reached / tail) * reached / density

    u = lax.custom_root(
        lambda u: integrate(u)[0] - tail,
        2 * jnp.log(-ndtri(lax.stop_gradient(tail) / 2)),
        lambda _, start: lax.fori_loop(0, NEWTON_STEPS, take_newton_step, start),
        lambda multiply, tangent: tangent / multiply(jnp.ones_like(tangent)),
    )
    return jnp.where(exists, jnp.exp(u / 2), jnp.nan)
