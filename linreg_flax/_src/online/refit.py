"""The windows that running sums cannot resolve, each solved as `fit_closed_form` solves it."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from linreg_flax._src.linalg.merge import merge_pair
from linreg_flax._src.linalg.moments import Moments, compute_moments
from linreg_flax._src.linalg.ridge import Solution, build_ridge_model, solve_ridge
from linreg_flax._src.linalg.root import attach_root, summarize_rows
from linreg_flax._src.result import Fit, build_fit
from linreg_flax._src.runtime.control import run_if
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.status import NEEDS_FALLBACK
from linreg_flax._src.runtime.tuning import choose_chunk_size, get_max_batch_entries

# Windows are checked this many at a time. Past the second length, those of a group share the
# moments of their common rows, since reading a window would cost more than solving it.
GROUP_SIZE = 256
LONG_WINDOW = 2048


def refit_windows(fits: Fit, dataset: Dataset, ridge: Float[Array, "..."], window: int) -> Fit:
    """Return the rolling fits, with each that has `NEEDS_FALLBACK` computed from its rows."""
    row_count = len(dataset.X)
    size = min(GROUP_SIZE, len(dataset.X))
    constants = dataset.detach_derivatives()
    read_rows = window if dataset.config.is_differentiable else min(window, LONG_WINDOW)
    batch_rows = min(
        get_max_batch_entries() // (dataset.X.shape[1] + dataset.y.shape[1]), row_count
    )
    window_count = choose_chunk_size(size, batch_rows // read_rows)

    def map_where_needed(
        function: Callable[[Array, Fit], Fit],
        indices: Array,
        fits: Fit,
        batch_size: int | None = None,
    ) -> Fit:
        @jax.checkpoint  # A derivative keeps one factorization at a time.
        def refit_element(element: tuple[Array, Fit]) -> Fit:
            return run_if(
                (element[1].status == NEEDS_FALLBACK).any(), partial(function, *element), element[1]
            )

        return lax.map(refit_element, (indices, fits), batch_size=batch_size)

    def refit_group(first: Int[Array, ""], fits: Fit) -> Fit:
        solve_window = _build_window_solver(constants, lax.stop_gradient(ridge), first, window)

        def refit_window(last: Int[Array, ""], _: Fit) -> Fit:
            solution = solve_window(last)
            rows = _slice_window(dataset, last + 1 - window, last + 1, window)
            if window > LONG_WINDOW:  # Merged moments have the weights' own unit.
                rows = rows.replace(weight_unit=1.0)
            model = build_ridge_model(rows.scale_like(solution.moments), solution, ridge)
            return build_fit(solution.moments, *model, rank=solution.rank)

        batch_size = window_count if window_count > 1 else None
        return map_where_needed(refit_window, first + jnp.arange(size), fits, batch_size)

    def split_groups(leaf: Array) -> Array:
        padded = jnp.pad(leaf, [(0, -row_count % size)] + [(0, 0)] * (leaf.ndim - 1))
        return padded.reshape(-1, size, *leaf.shape[1:])

    def refit_groups() -> Fit:
        groups = map_where_needed(
            refit_group, jnp.arange(0, row_count, size), jax.tree.map(split_groups, fits)
        )
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:row_count], groups)

    return run_if((fits.status == NEEDS_FALLBACK).any(), refit_groups, fits)


def _build_window_solver(
    dataset: Dataset, ridge: Array, first: Int[Array, ""], window: int
) -> Callable[[Array], Solution]:
    """Return a function from a window's last row to its solution, for the group that starts at
    `first`."""

    def solve_from_rows(last: Array) -> Solution:
        rows = _slice_window(dataset, last + 1 - window, last + 1, window)
        return solve_ridge(summarize_rows(rows), ridge, rows)

    if window <= LONG_WINDOW:
        return solve_from_rows
    core = _compute_mergeable_moments(
        _slice_window(dataset, first + GROUP_SIZE - window, first, window)
    )
    tail = first + jnp.arange(GROUP_SIZE)
    indices = jnp.concatenate([tail - window, tail])
    edges = dataset.take_rows(indices.clip(0))

    def solve_from_moments(last: Array) -> Solution:
        rows = edges.mask_rows((indices > last - window) & (indices >= 0) & (indices <= last))
        return solve_ridge(
            merge_pair(core, _compute_mergeable_moments(rows.normalize_weights())), ridge
        )

    return solve_from_moments


def _slice_window(dataset: Dataset, start: Array, stop: Array, size: int) -> Dataset:
    """Return `size` rows, of which only those in `range(start, stop)` have weight."""
    first = jnp.clip(start, 0, len(dataset.X) - size)
    indices = first + jnp.arange(size)
    return (
        dataset.slice_rows(first, size)
        .mask_rows((indices >= start) & (indices < stop))
        .normalize_weights()
    )


def _compute_mergeable_moments(dataset: Dataset) -> Moments:
    moments = attach_root(dataset, compute_moments(dataset))
    return moments.replace(weight=moments.weight * dataset.weight_unit)
