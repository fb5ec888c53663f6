"""`Uncertainty`: the covariance of a fit in factored form, and the errors that follow from it."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization, struct
from jaxtyping import Array, Bool, Float

from linreg_flax._src.result import Fit
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import get_eps, round_to_power_of_two, sqrt_or_zero
from linreg_flax._src.serialization import restore_double_floats


class Uncertainty(struct.PyTreeNode):
    """A `Summary` holds each field as a `DoubleFloat`.

    Attributes:
        centre: The mean of X, measured from the fit's origin.
        deviation: The standard deviations of X.
        unit: A power of two near the deviation of each column of X and then y.
        null: Rows that span the directions in which X never varies.
        basis: Uncorrelated directions of unit variance, for X in its units.
        spread: A root of the covariance of the fit's mean and of its coordinates in that basis, for
            y in its units. Classically it is a multiple of the identity, and only that factor is
            held.
        min_spread: A robust error up to this, along a unit direction, is rounding and counts as 0.
        spread_change: Zeros with the derivatives of a robust covariance, since a singular root has
            none.
    """

    centre: Float[Array, "d"]
    deviation: Float[Array, "d"]
    unit: Float[Array, "d+k"]
    null: Float[Array, "d d"]
    basis: Float[Array, "d d"]
    spread: Float[Array, "k"] | Float[Array, "k j 1+d"]
    min_spread: Float[Array, "k"] | None = None
    spread_change: Float[Array, "k 1+d 1+d"] | None = None

    def compute_covariance(
        self, levels: Float[Array, "m 1"], directions: Float[Array, "m d"], is_diagonal: bool = True
    ) -> Array:
        """For the combinations `level * fit at the centre + direction @ kernel`, return the
        standard errors of shape (m, k), or unless `is_diagonal` the covariance of shape (m, m,
        k)."""
        x_unit, y_unit = jnp.split(self.unit, [len(self.centre)])
        terms = jnp.hstack([levels, directions / x_unit @ self.basis])
        size = round_to_power_of_two(jnp.abs(terms).max(1, keepdims=True))
        terms /= size
        contract = partial(jnp.einsum, "kaj,kaj->ak" if is_diagonal else "kaj,kbj->abk")
        squares = contract(terms[None], terms[None])
        if self.spread.ndim == 1:
            products = squares * self.spread**2
        else:
            products = contract(*[terms @ self.spread.mT] * 2)
        if self.spread_change is not None:
            products += contract(terms @ self.spread_change, terms[None])
        if not is_diagonal:
            return products * (size * y_unit)[:, None] * (size * y_unit)
        floor = 0 if self.min_spread is None else squares * self.min_spread**2
        return sqrt_or_zero(jnp.where(products <= floor, 0, products)) * size * y_unit

    def is_identified(
        self, directions: Float[Array, "m d"], size: Float[Array, "m d"], dtype: np.dtype
    ) -> Bool[Array, "m"]:
        """Return whether each direction avoids the null space, to within the rounding of entries of
        `size`."""
        return (
            jnp.abs(directions @ self.null.T) <= get_eps(dtype) ** 0.5 * size @ jnp.abs(self.null).T
        ).all(1)

    def get_terms(self, fit: Fit) -> tuple[Float[Array, "terms 1"], Float[Array, "terms d"]]:
        """Return each term's level and direction. The intercept is the prediction at 0."""
        directions = jnp.eye(len(self.centre))
        if fit.origin is None:
            return jnp.zeros_like(directions[:, :1]), directions
        return jnp.eye(len(directions) + 1, 1), jnp.vstack(
            [-(fit.origin.to_value() + self.centre), directions]
        )

    def to_value(self) -> Uncertainty:
        return jax.tree.map(
            DoubleFloat.to_value, self, is_leaf=lambda node: isinstance(node, DoubleFloat)
        )


# A template cannot tell which optional fields Flax's bytes hold.
serialization.register_serialization_state(
    Uncertainty,
    lambda uncertainty: serialization.to_state_dict(vars(uncertainty)),
    lambda _, stored: Uncertainty(**restore_double_floats(stored)),
    override=True,
)
