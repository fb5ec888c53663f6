"""Linear systems on the active columns: `(X.T @ X + diag(ridge)) @ step = descent`.

Shapes are static, so the active columns are gathered into the narrowest of a few widths that holds
them, and the others there are masked.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.runtime.control import run_if
from linreg_flax._src.runtime.numerics import adapt_tolerance

# Cholesky keeps eight digits up to this condition number. Past it, QR of the columns is used.
CHOLESKY_CONDITION = 1e8
# QR adds the square of this to the ridge. Along a dependence among the columns the step is then
# long but finite, and ends where some coefficient reaches 0.
QR_DAMPING = 1e-13
# Woodbury's identity divides by the ridge, and keeps about four digits at this one.
MIN_WOODBURY_RIDGE = 1e-11
# Below this width, a factorisation is too quick to repay compiling a narrower one.
MIN_WIDTH = 48


class Columns(struct.PyTreeNode):
    """A root of the correlation of X, and each column's penalty on its squared coefficient.

    Attributes:
        gram: `X.T @ X`, unless X is wide.
        varies: which columns are not all 0. Only the whole set of columns has it.
        has_ridge: without one, no more columns are ever active than X has rows, plus one.
    """

    X: Float[Array, "m d"]
    ridge: Float[Array, "d"]
    gram: Float[Array, "d d"] | None
    varies: Bool[Array, "d"] | None = None
    has_ridge: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def from_root(cls, X: Float[Array, "m d"], ridge: Float[Array, "d"]) -> Columns:
        return cls(X, ridge, (X.T @ X) if X.shape[1] <= len(X) + 1 else None)

    def take_columns(self, index: Int[Array, "w"]) -> Columns:
        if self.gram is None:
            return Columns.from_root(self.X[:, index], self.ridge[index])
        return Columns(self.X[:, index], self.ridge[index], self.gram[index][:, index])

    def multiply_kernel(self, kernel: Float[Array, "d"]) -> Float[Array, "m"]:
        return self.X @ kernel

    def correlate_residual(self, residual: Float[Array, "m"]) -> Float[Array, "d"]:
        return residual @ self.X

    @property
    def widths(self) -> list[int]:
        """Rising, and far enough apart that all but the last used cost little."""
        m, d = self.X.shape
        widths = [min(d, m + 1)]
        while widths[0] >= 4 * MIN_WIDTH:
            widths.insert(0, widths[0] // 4)
        if self.gram is None and self.has_ridge:
            widths += [8 * m, d] if d > 32 * m else [d]
        return widths


def find_largest(scores: Array, count: int) -> Int[Array, "count"]:
    """Where the largest scores are, in falling order. XLA's fast kernel for this needs float32."""
    return lax.top_k(scores.astype(jnp.float32), count)[1]


def run_on_active_columns[S, T](
    function: Callable[[Columns, S, T], tuple[S, T]],
    columns: Columns,
    active: Bool[Array, "d"],
    by_column: S,
    other: T,
) -> tuple[S, T]:
    """Update `by_column` and `other` by a function that needs only the active columns."""

    def run_at_width(width: int) -> tuple[S, T]:
        if width == len(active):
            return function(columns, by_column, other)
        index = find_largest(active, width)
        subset, rest = function(
            columns.take_columns(index), jax.tree.map(lambda x: x[index], by_column), other
        )
        return jax.tree.map(lambda x, new: x.at[index].set(new), by_column, subset), rest

    widths = columns.widths
    count = active.sum()
    result = (by_column, other)
    if len(widths) == 1:
        return run_at_width(widths[0])
    for narrower, width in zip([0, *widths], widths, strict=False):
        result = run_if((narrower < count) & (count <= width), partial(run_at_width, width), result)
    return result


def compute_newton_step(
    columns: Columns, active: Bool[Array, "d"], descent: Float[Array, "d"]
) -> tuple[Float[Array, "d"], Float[Array, ""]]:
    """The step, which is 0 off the active set, and the least pivot: how far some active column is
    from the span of those before it."""
    descent = jnp.where(active, descent, 0)
    if columns.gram is None:
        return _solve_by_woodbury(columns, active, descent)
    diagonal = jnp.where(active, columns.ridge, 1)

    def solve_factor(lower: Float[Array, "d d"]) -> tuple[Array, Array]:
        step = jnp.where(active, cho_solve((lower, True), descent), 0)
        return step, jnp.abs(jnp.diagonal(lower)).min()

    def solve_by_qr() -> tuple[Array, Array]:
        more = jnp.diag(jnp.sqrt(diagonal + adapt_tolerance(QR_DAMPING) ** 2))
        return solve_factor(
            jnp.linalg.qr(jnp.vstack([jnp.where(active, columns.X, 0), more]), "r").T
        )

    matrix = jnp.where(active[:, None] & active, columns.gram, 0) + jnp.diag(diagonal)
    step, pivot = solve_factor(lax.linalg.cholesky(matrix, symmetrize_input=False))
    # Pivots can overstate the least eigenvalue by far, which the step's length then shows.
    is_short = jnp.abs(step).max() <= adapt_tolerance(CHOLESKY_CONDITION) * jnp.abs(descent).max()
    return run_if(
        ~(is_short & (pivot**2 * adapt_tolerance(CHOLESKY_CONDITION) > 1)),
        solve_by_qr,
        (step, pivot),
    )


def _solve_by_woodbury(
    columns: Columns, active: Bool[Array, "d"], descent: Float[Array, "d"]
) -> tuple[Float[Array, "d"], Float[Array, ""]]:
    """For more active columns than rows, of which all but m + 1 must have a ridge.

    With D that ridge, eliminating those columns leaves a system in the others, whose rows are
    whitened by the m × m matrix `I + X D⁻¹ Xᵀ`.
    """
    X = columns.X
    ridge = jnp.maximum(columns.ridge, adapt_tolerance(MIN_WOODBURY_RIDGE))
    m = len(columns.X)
    kept = find_largest(
        jnp.where(active, -jnp.log(columns.ridge + adapt_tolerance(QR_DAMPING) ** 2), -jnp.inf),
        m + 1,
    )
    per_ridge = jnp.where(active, 1 / ridge, 0).at[kept].set(0)
    lower = lax.linalg.cholesky(jnp.eye(m) + ((X * per_ridge) @ X.T))
    whitened = solve_triangular(lower, X[:, kept], lower=True)
    rest = Columns.from_root(whitened, columns.ridge[kept])
    pull = solve_triangular(lower, columns.multiply_kernel(per_ridge * descent), lower=True)
    step, pivot = compute_newton_step(
        rest, active[kept], descent[kept] - rest.correlate_residual(pull)
    )
    fitted = solve_triangular(lower, rest.multiply_kernel(step) + pull, lower=True, trans=1)
    steps = (per_ridge * (descent - columns.correlate_residual(fitted))).at[kept].set(step)
    return steps, jnp.minimum(pivot, jnp.sqrt(jnp.where(per_ridge > 0, ridge, 1).min()))


def is_system_exact(columns: Columns, active: Bool[Array, "d"]) -> Bool[Array, ""]:
    """Whether `compute_newton_step` solves the true system, having raised no ridge to divide by
    it."""
    return (active & (columns.ridge < adapt_tolerance(MIN_WOODBURY_RIDGE))).sum() <= len(
        columns.X
    ) + 1
