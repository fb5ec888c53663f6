"""Many penalties from one factorization.

Rotate the whitener so that its columns are orthogonal, with norms s. Raising the penalty by q then
multiplies coordinate i by `1 / (1 + q * s[i]**2)`. One factorization serves all positive penalties.
A penalty of 0 decides the rank, and so has its own.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from linreg_flax._src.linalg.factorization import Factorization, factorize_moments
from linreg_flax._src.linalg.implicit import Source
from linreg_flax._src.linalg.moments import Moments
from linreg_flax._src.runtime.control import apply_fallback, build_zeros, index_tree, select_tree
from linreg_flax._src.runtime.dataset import Dataset
from linreg_flax._src.runtime.numerics import sqrt_or_zero
from linreg_flax._src.runtime.tuning import choose_chunk_size

# A derivative handles this many penalties in each pass over tall rows.
PENALTIES_PER_PASS = 4


def rotate_to_axes(factorization: Factorization, moments: Moments) -> Factorization:
    """Return the same factorization along its principal axes, with `axis_lengths`."""
    whitener, basis, coordinates = factorization[:3]
    _, lengths, rotation = lax.linalg.svd(whitener / moments.unit[: len(whitener), None])
    return factorization._replace(
        whitener=whitener @ rotation.T,
        basis=None if basis is None else basis @ rotation.T,
        coordinates=rotation @ coordinates,
        axis_lengths=lengths,
    )


def factorize_path(
    moments: Moments,
    penalties: Float[Array, "m"],
    dataset: Dataset | None = None,
    max_inflation: float | None = None,
) -> Factorization:
    """Return stacked factorizations at 0 and at the least positive penalty.

    An unused one is zeros.
    """

    @jax.jit  # It is traced once, for its shapes and for the loop.
    def factorize_at(penalty: Float[Array, ""]) -> Factorization:
        return rotate_to_axes(
            factorize_moments(moments, penalty.reshape(1, 1), dataset, max_inflation), moments
        )

    least = jnp.min(penalties, where=penalties > 0, initial=penalties.max())
    unused = build_zeros(factorize_at, least)
    cases = jnp.append((penalties == 0).any(), least > 0), jnp.append(0, least)
    return lax.map(
        lambda case: apply_fallback(case[0], partial(factorize_at, case[1]), unused), cases
    )


def compute_shrinkage(
    factorization: Factorization, penalty: Float[Array, "1 j"]
) -> tuple[Float[Array, "m j"], Float[Array, "m j"]]:
    """Return the fraction of each coordinate that a larger penalty keeps, and the fraction that it
    removes."""
    ratio = (
        sqrt_or_zero(lax.stop_gradient(penalty) - factorization.penalty)
        * factorization.axis_lengths[:, None]
    )
    return jnp.hypot(1, ratio) ** -2, (ratio / jnp.hypot(1, ratio)) ** 2


def raise_penalty(factorization: Factorization, penalty: Float[Array, "1 #k"]) -> Factorization:
    shrinkage = compute_shrinkage(factorization, penalty)[0]
    basis = factorization.whitener if factorization.basis is None else factorization.basis
    return factorization._replace(
        kernel=basis @ (shrinkage * factorization.coordinates),
        penalty=lax.stop_gradient(penalty),
        shrinkage=shrinkage,
    )


def evaluate_path[T](
    function: Callable[[Factorization], T], path: Factorization, penalty: Float[Array, "1 #k"]
) -> T:
    """Apply `function` to the factorization for `penalty`.

    Its results have a last axis of targets.
    """
    if penalty.size == 1:
        return function(raise_penalty(index_tree(path, (penalty[0, 0] > 0).astype(int)), penalty))
    both = jax.vmap(lambda factorization: function(raise_penalty(factorization, penalty)))(path)
    return select_tree(penalty[0] > 0, index_tree(both, 1), index_tree(both, 0))


def map_penalties(
    function: Callable[[Float[Array, "1 1"]], Array], penalties: Float[Array, "m"], source: Source
) -> Array:
    """Stack `function(penalty)`, which takes its derivatives from `source`."""
    shares_passes = source.config.is_differentiable and not source.is_wide
    return lax.map(
        jax.checkpoint(function),
        penalties[:, None, None],
        batch_size=choose_chunk_size(len(penalties), PENALTIES_PER_PASS) if shares_passes else None,
    )
