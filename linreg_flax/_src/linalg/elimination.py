"""Many small normal equations at once, by Gauss-Jordan elimination with the systems on the last
axis. A call to LAPACK costs more than all the arithmetic of a system with five columns."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.runtime.control import with_derivative_of


def solve_by_elimination(
    covariance: Float[Array, "d d+k lanes"],
    penalty: Float[Array, "#d"],
    limit: Float[Array, "lanes"],
) -> tuple[Float[Array, "d k lanes"], Bool[Array, "lanes"]]:
    """The kernels that solve `(C + diag(penalty)) @ kernel = b`, for `covariance = [C b]`, and
    whether each system's inflation, `1 + sum(VIF - 1)`, is within its `limit`.

    The other systems get a kernel and a derivative of 0. So does a constant, unpenalised column.
    """
    d, width, _ = covariance.shape
    on_diagonal = np.eye(d, width, dtype=bool)[..., None]
    system = covariance + jnp.where(on_diagonal, penalty[:, None, None], 0)
    fixed = lax.stop_gradient(system)
    diagonal = _get_diagonals(fixed)
    diagonal = jnp.where(diagonal == 0, 1, diagonal)
    swept = lax.fori_loop(0, d, _sweep_column, jnp.where(on_diagonal, diagonal[:, None], fixed))
    factors = diagonal * _get_diagonals(swept)
    is_solved = (factors > 0).all(0) & (factors.sum(0) - (d - 1) <= limit)

    def solve_differentiably(system: Array, diagonal: Array, is_solved: Array) -> Array:
        used = is_solved[None] & (_get_diagonals(system) != 0)
        scale = jnp.where(used, lax.rsqrt(diagonal), 0)
        system = jnp.where(used[:, None], system, 0) * scale[:, None]
        matrix = system[:, :d] * scale[None] + (on_diagonal[:, :d] & ~used[None]).astype(float)
        solved = jnp.linalg.solve(*(jnp.moveaxis(part, -1, 0) for part in (matrix, system[:, d:])))
        return jnp.moveaxis(solved, 0, -1) * scale[:, None]

    kernel = jnp.where(is_solved[None, None], swept[:, d:], 0)
    return with_derivative_of(solve_differentiably, kernel, system, diagonal, is_solved), is_solved


def _get_diagonals(system: Float[Array, "d m lanes"]) -> Float[Array, "d lanes"]:
    d, width, lanes = system.shape
    return system.reshape(d * width, lanes)[:: width + 1]


def _sweep_column(
    j: Int[Array, ""], system: Float[Array, "d m lanes"]
) -> Float[Array, "d m lanes"]:
    """Eliminate column j, and keep a column of the inverse in its place. A pivot that is not
    positive leaves NaN, which fails every later test."""
    d, width, _ = system.shape
    is_row = (jnp.arange(d) == j)[:, None, None]
    is_column = (jnp.arange(width) == j)[None, :, None]
    row, column = (lax.dynamic_slice_in_dim(system, j, 1, axis) for axis in (0, 1))
    pivot = lax.dynamic_slice_in_dim(row, j, 1, 1)
    row = jnp.where(is_column, 1, row) * jnp.where(pivot > 0, 1 / pivot, jnp.nan)
    return jnp.where(is_row, row, jnp.where(is_column, 0, system) - column * row)
