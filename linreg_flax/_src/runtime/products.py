"""Matrix products over the rows of a block, arranged the way XLA computes them fastest."""

import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float

from linreg_flax._src.runtime.numerics import FLOAT32, get_diagonal
from linreg_flax._src.runtime.tuning import (
    RUN_LENGTH,
    ceil_divide,
    is_tuned_for_cpu,
)

# Up to this many columns, rows are too short for SIMD, and residuals are faster as plain sums.
MAX_NARROW_COLUMNS = 48
# A Gram matrix is cut into panels of about this width, and those below the diagonal are skipped.
PANEL_WIDTH = 64
SIMD_WIDTH = 16
MAX_PANELS = 6
# A smaller block takes less time than compiling more panels would repay.
MIN_PANEL_ENTRIES = 2**17
# Past this many columns, summing the products of runs costs more than the runs save.
MAX_RUN_WIDTH = 168
# Up to this many targets join the last panel. More would waste time on their own products.
MAX_JOINED_TARGETS = 8
# A GPU writes rows fastest if their length is a multiple of this.
ROW_ALIGNMENT = 4


def multiply_matrices(a: Array, b: Array) -> Array:
    """Return `a @ b` at full precision, since accelerators otherwise round float32 to 10 bits.

    At full precision XLA's CPU backend multiplies by a vector without SIMD, so it gets two copies.
    """
    if a.dtype != FLOAT32:
        return a @ b
    if is_tuned_for_cpu() and b.ndim > 1 and b.shape[-1] == 1:
        return multiply_matrices(a, jnp.concatenate([b, b], -1))[..., :1]
    if is_tuned_for_cpu() and a.shape[-2] == 1:
        return multiply_matrices(jnp.concatenate([a, a], -2), b)[..., :1, :]
    return jnp.matmul(a, b, precision="highest")


def _choose_cpu_run_length(term_count: int, width: int) -> int:
    """Return how many of `term_count` terms each product of `width` columns sums."""
    return term_count if term_count % RUN_LENGTH or width > MAX_RUN_WIDTH else RUN_LENGTH


def _split_runs(values: Float[Array, "b p"], width: int) -> Float[Array, "runs length p"]:
    """Cut rows into runs for products of `width` columns. Short runs are faster, and round less."""
    row_count, column_count = values.shape
    if is_tuned_for_cpu():
        length = _choose_cpu_run_length(row_count, width)
    else:  # Blocks have up to millions of rows. The products take half their memory at most.
        length = min(max(RUN_LENGTH, 2 * width), row_count)
        values = jnp.pad(values, ((0, -row_count % length), (0, 0)))
    return values.reshape(len(values) // length, length, column_count)


def _transpose_runs(
    parts: list[Float[Array, "b _"]], width: int
) -> Float[Array, "runs columns length"]:
    """Join the columns of `parts`, and transpose each run of rows."""
    runs = [_split_runs(part, width).mT for part in parts]
    return lax.optimization_barrier(jnp.concatenate(runs, axis=1))


def sum_leading_axis(values: Array) -> Array:
    """Sum without fusing into the producer of `values`.

    A fused sum keeps that producer on one core. And jaxlib 0.12.2 fuses a sum with two products
    into a CPU routine whose threads overwrite each other's partial sums.
    """
    return lax.optimization_barrier(values).sum(0) if len(values) > 1 else values[0]


def count_flags(*flags: Bool[Array, "b 1"]) -> list[Array]:
    """Count the true entries of each array.

    For a CPU, XLA compiles a joint reduction as one fusion, and each separate one as up to four.
    For a GPU, it evaluates a joint reduction of constants while compiling, for many seconds.
    """
    terms = [flag.astype(np.int32) for flag in flags]
    if not is_tuned_for_cpu():
        return [term.sum() for term in terms]
    return lax.reduce(terms, [np.int32(0)] * len(terms), optax.tree.add, (0, 1))


def compute_cross_product(a: Float[Array, "b p"], b: Float[Array, "b q"]) -> Float[Array, "p q"]:
    """Return `a.T @ b`."""
    a_runs, b_runs = (_split_runs(part, min(a.shape[1], b.shape[1])) for part in (a, b))
    return sum_leading_axis(multiply_matrices(a_runs.mT, b_runs))


def _choose_panel_width(d: int, entry_count: int) -> int:
    count = min(
        max(round(d / PANEL_WIDTH), 1), MAX_PANELS if entry_count > MIN_PANEL_ENTRIES else 1
    )
    return SIMD_WIDTH * ceil_divide(d, SIMD_WIDTH * count)


def _multiply_panels(panels: list[Float[Array, "runs _ length"]], count: int) -> Array:
    """Return the products of the first `count` panels with all, computing each pair once."""
    upper = [
        [
            sum_leading_axis(jnp.einsum("ril,rjl->rij", panels[i], other, precision="highest"))
            for other in panels[i:]
        ]
        for i in range(count)
    ]
    return jnp.block([[upper[j][i - j].T for j in range(i)] + row for i, row in enumerate(upper)])


def _multiply_joined_columns(X: Array, ones: Array, y: Array, joins_targets: bool) -> Array:
    """Return the Gram matrix of `[X, ones, y]`, without the rows of y unless `joins_targets`.

    An accelerator takes longer to copy panels than to multiply the whole matrix.
    """
    d = X.shape[1]
    width = d + 1 + y.shape[1]
    aligned = width + -width % ROW_ALIGNMENT
    X, ones, y = (
        jnp.pad(part, ((0, 0), (start, aligned - start - part.shape[1])))
        for part, start in ((X, 0), (ones, d), (y, d + 1))
    )
    runs = _split_runs(X + ones + y, d)
    left = runs if joins_targets else runs[..., : d + 1]
    return sum_leading_axis(multiply_matrices(left.mT, runs))[:width, :width]


def compute_gram(
    X: Float[Array, "b d"], ones: Float[Array, "b 1"], y: Float[Array, "b k"]
) -> tuple[Float[Array, "d+1 d+1+k"], Float[Array, "k"]]:
    """Return `[X, ones].T @ [X, ones, y]`, and the sums of squares of `y`."""
    d = X.shape[1]
    joins_targets = y.shape[1] <= MAX_JOINED_TARGETS
    if is_tuned_for_cpu():
        width = _choose_panel_width(d, X.size)
        *leading, last = ([X[:, start : start + width]] for start in range(0, d, width))
        trailing = [[*last, ones, y]] if joins_targets else [[*last, ones], [y]]
        panels = [_transpose_runs(parts, width) for parts in leading + trailing]
        gram = _multiply_panels(panels, len(leading) + 1)
    else:
        gram = _multiply_joined_columns(X, ones, y, joins_targets)
    return gram[: d + 1], get_diagonal(gram)[d + 1 :] if joins_targets else (y * y).sum(0)


def multiply_rows(Z: Float[Array, "n b"]) -> Float[Array, "n n"]:
    """Return `Z @ Z.T`, for a block of columns."""
    if not is_tuned_for_cpu():
        return compute_cross_product(Z.T, Z.T)
    row_count, column_count = Z.shape
    width = _choose_panel_width(row_count, Z.size)
    length = _choose_cpu_run_length(column_count, width)
    panels = [
        lax.optimization_barrier(part.reshape(len(part), -1, length).swapaxes(0, 1))
        for part in (Z[start : start + width] for start in range(0, row_count, width))
    ]
    return _multiply_panels(panels, len(panels))


def sum_block_residuals(
    X: Float[Array, "b d"],
    y: Float[Array, "b k"],
    weights: Float[Array, "b 1"],
    kernel: Float[Array, "d k"],
    level: Float[Array, "k"],
) -> tuple[Float[Array, "d k"], Float[Array, "k"], Float[Array, "k"]]:
    """Return the weighted sums of `X * r`, `r` and `r**2`, for `r = y - level - X @ kernel`."""
    d, k = kernel.shape
    is_narrow = d < MAX_NARROW_COLUMNS and k <= 2 and X.dtype == FLOAT32
    if is_narrow and len(X) > RUN_LENGTH and is_tuned_for_cpu():  # Plain sums beat these products.
        columns = _transpose_runs([X, y], d)
        sums = []
        for j, factors in enumerate(jnp.vstack([-kernel, jnp.eye(k, dtype=X.dtype)]).T):
            residual = lax.optimization_barrier(
                (columns * factors[:, None]).sum(1, keepdims=True) - level[j]
            )
            weighted = weights.reshape(residual.shape) * residual
            sums.append(
                [sum_leading_axis((weighted * part).sum(2)) for part in (columns, 1, residual)]
            )
        cross, total, squares = (jnp.stack(parts, 1) for parts in zip(*sums, strict=True))
        return cross[:d], total[0], squares[0]
    if is_tuned_for_cpu():  # The scaled block stays in cache. An accelerator rereads X instead.
        X, y = lax.optimization_barrier((X, y))
    residual = y - level - multiply_matrices(X, kernel)
    weighted = weights * residual
    return (
        compute_cross_product(weighted, X).T,
        sum_leading_axis(weighted),
        sum_leading_axis(weighted * residual),
    )
