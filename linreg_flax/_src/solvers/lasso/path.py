"""From `Moments` to the lasso's kernels, and their derivatives.

A small change leaves the active set and its signs as they are. On that set the penalties cancel the
gradient of the squared error, and the other coefficients stay 0. That is the equation to
differentiate.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.linalg.factorization import MAX_SCALED_PENALTY, find_spectrum, scale_penalty
from linreg_flax._src.linalg.implicit import Model, Source, solve_implicit
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.linalg.rank import compute_null_projector
from linreg_flax._src.linalg.ridge import convert_to_penalty
from linreg_flax._src.linalg.root import attach_qr_root
from linreg_flax._src.result import convert_kernel
from linreg_flax._src.runtime.control import apply_fallback, index_tree
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.numerics import adapt_range, replace_zeros
from linreg_flax._src.runtime.status import Status, first_failure, flag_status
from linreg_flax._src.solvers.lasso.active_set import ActiveSet, LassoMinimum, minimize_lasso
from linreg_flax._src.solvers.lasso.newton import (
    Columns,
    compute_newton_step,
    run_on_active_columns,
)

# Standardized gradients are at most 1, so a column with this threshold never enters.
MAX_THRESHOLD = 2.0
# Each prediction multiplies the rounding of the last step by its ratio. An even grid has about 1.
MAX_STEP_RATIO = 1.01


class LassoOptions(NamedTuple):
    """Static options. Without `has_ridge`, wide data compiles faster."""

    nonnegative: bool
    has_ridge: bool
    may_be_unpenalized: bool = False


class LassoPath(NamedTuple):
    """The minima for m penalties, in the units of the moments.

    An unpenalized column may be active at 0.
    """

    kernels: Float[Array, "m d k"]
    active: Bool[Array, "m d k"]
    status: Int[Array, ""]


def _standardize_root(
    moments: Moments, options: LassoOptions
) -> tuple[Columns, Array, Float[Array, "d+k"]]:
    """Return the root's X and y with columns of norm 1, and the norms that they had."""
    d = moments.feature_count
    varies = (moments.variance > 0) & (moments.status == 0)
    norms = jnp.sqrt(replace_zeros(moments.variance))
    matrix = jnp.where(varies, moments.root.matrix / norms, 0)
    matrix = matrix[:d] if moments.shares is None else matrix
    return (
        Columns.from_root(matrix[:, :d], jnp.zeros(d)).replace(
            varies=varies[:d], has_ridge=options.has_ridge
        ),
        matrix[:, d:],
        norms,
    )


def _scale_penalties(
    moments: Moments, lassos: Float[Array, "m #d #k"], ridge: Array
) -> tuple[Float[Array, "m d k"], Float[Array, "d k"]]:
    d = moments.feature_count
    unit = moments.unit
    lassos = jnp.minimum(
        convert_to_penalty(lassos) / unit[:d, None] / unit[d:], adapt_range(MAX_SCALED_PENALTY)
    )
    return lassos, jnp.broadcast_to(
        scale_penalty(convert_to_penalty(ridge), moments), lassos.shape[1:]
    )


def _drop_rounding_directions(moments: Moments) -> Array:
    """Return the root with each dependence that holds to within rounding made exact."""
    spectrum, deviation = find_spectrum(moments, jnp.zeros((1, 1)))
    spectrum = spectrum._replace(noise=jnp.minimum(spectrum.noise, moments.root.cutoffs.max()))
    projector = (
        compute_null_projector(spectrum, jnp.ones_like(deviation))
        / replace_zeros(deviation)[:, None]
        * deviation
    )
    return moments.root.matrix.at[:, : len(deviation)].add(
        -moments.root.matrix[:, : len(deviation)] @ projector
    )


def solve_lasso_path(
    moments: Moments,
    dataset: Dataset | None,
    lassos: Float[Array, "m #d #k"],
    ridge: Array,
    options: LassoOptions,
) -> LassoPath:
    """Solve for each of the `lassos`, starting from the minimum before it.

    They are best given falling.
    """
    d = moments.feature_count
    # Without a penalty, a direction of rounding would get huge coefficients.
    if moments.shares is None:
        matrix = apply_fallback(
            (lassos == 0).any() & (ridge == 0).all(),
            partial(_drop_rounding_directions, moments),
            moments.root.matrix,
        )
        moments = moments.replace(root=moments.root._replace(matrix=matrix))
    columns, y, norms = _standardize_root(moments, options)
    thresholds, ridges = _scale_penalties(moments, lassos, ridge)
    thresholds = jnp.minimum(thresholds / norms[:d, None] / norms[d:], MAX_THRESHOLD)
    gaps = jnp.diff(lassos[:, 0, 0])
    ratios = jnp.append(jnp.full(2, jnp.inf), gaps[1:] / gaps[:-1])

    def solve_target(target: Int[Array, ""]) -> LassoMinimum:
        minimize = partial(
            minimize_lasso, columns.replace(ridge=ridges[:, target] / norms[:d] ** 2), y[:, target]
        )

        def solve_next(
            known: tuple[ActiveSet, ActiveSet], step: tuple[Array, Array]
        ) -> tuple[Any, LassoMinimum]:
            minimum = minimize(step[0], options.nonnegative, *_predict_minimum(*known, step[1]))
            return (known[1], minimum.point), minimum

        if len(lassos) == 1:
            return index_tree(minimize(thresholds[0, :, target], options.nonnegative), None)
        zero = ActiveSet(jnp.zeros(d), jnp.zeros(d, bool), jnp.zeros(d))
        return lax.scan(solve_next, (zero, zero), (thresholds[..., target], ratios))[1]

    def check_resolution() -> Int[Array, ""]:
        """A row can be so extreme that the other rows' gradients are lost in rounding."""
        return find_spectrum(
            moments
            if dataset is None or moments.shares is None
            else attach_qr_root(dataset, moments),
            jnp.zeros((1, 1)),
        )[0].status

    minima = lax.map(solve_target, jnp.arange(y.shape[1]))
    kernels, active = (jnp.moveaxis(part, 0, -1) for part in minima.point[:2])
    status = first_failure(
        moments.status,
        apply_fallback(minima.is_uncertain.any(), check_resolution, jnp.int32(0)),
        flag_status(~minima.converged, Status.NOT_CONVERGED),
    )
    return LassoPath(convert_kernel(kernels, norms), active, status)


def _predict_minimum(
    before: ActiveSet, last: ActiveSet, ratio: Float[Array, ""]
) -> tuple[ActiveSet, Bool[Array, ""]]:
    """A start for the next penalty, and whether it is a prediction of the minimum.

    While the signs stay as they are, the minimum is linear in the penalty. So it moves on by its
    last move, times the `ratio` of the penalty's next change to its last one.
    """
    kernel = last.kernel + ratio * (last.kernel - before.kernel)
    sign = jnp.sign(last.kernel)
    keeps_signs = (jnp.sign(before.kernel) == sign) & (jnp.sign(kernel) == sign)
    is_linear = keeps_signs.all() & (jnp.abs(ratio) <= MAX_STEP_RATIO)
    return last._replace(kernel=jnp.where(is_linear, kernel, last.kernel)), is_linear


def tile_targets(count: int) -> Callable[[Array], Array]:
    """Return the `get_targets` for `count` kernels side by side."""
    return lambda y: jnp.tile(y, count)


def join_kernels(kernels: Float[Array, "m d k"]) -> Float[Array, "d m*k"]:
    return jnp.moveaxis(kernels, 0, 1).reshape(kernels.shape[1], -1)


def get_lasso_models(
    source: Source,
    moments: Moments,
    path: LassoPath,
    lassos: Array,
    ridge: Array,
    options: LassoOptions,
) -> Model:
    """Return the kernels side by side and their levels, with derivatives in `source` and the
    penalties."""
    count, d, _ = path.kernels.shape
    known = join_kernels(path.kernels)
    if not source.config.is_differentiable:
        return known, jnp.zeros(known.shape[1])
    active = join_kernels(path.active)
    thresholds, ridges = _scale_penalties(moments, lassos, ridge)
    ridges = jnp.tile(ridges, count)
    columns, _, norms = _standardize_root(moments, options)
    fixed_ridges = lax.stop_gradient(ridges)

    def compute_gradient(model: Model) -> Model:
        kernel = jnp.where(active, model[0], 0)
        sums = source.sum_residuals(kernel, model[1], tile_targets(count))
        gradient = (
            sums.weight * (ridges * kernel + join_kernels(thresholds) * jnp.sign(known))
            - sums.cross
        )
        return jnp.where(
            active, gradient, model[0]
        ), -sums.total if moments.config.use_bias else model[1]

    def solve_column(parts: tuple[Array, Array, Array]) -> Float[Array, "d"]:
        def take_step(columns: Columns, both: Any, _: None) -> tuple[Any, None]:
            return (both[0], compute_newton_step(columns, *both)[0]), None

        active, ridge, gradient = parts
        step = run_on_active_columns(
            take_step,
            columns.replace(ridge=ridge / norms[:d] ** 2),
            active,
            (active, gradient / norms[:d]),
            None,
        )[0][1]
        return jnp.where(active, step / norms[:d], gradient)

    return solve_implicit(
        compute_gradient,
        lambda model: (lax.map(solve_column, (active.T, fixed_ridges.T, model[0].T)).T, model[1]),
        (known, jnp.zeros(known.shape[1])),
    )
