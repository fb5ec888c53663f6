"""The objective in the variables that `fit_sgd` descends in, and exact passes over the rows.

The design matrix Z holds X's columns, centred and divided by `sqrt(variance + ridge / 2)`, and then
a column of ones for the bias. Each target is standardised too. With weights w that sum to 1, a
target's objective is `sum(w * (Z @ params - y)**2) + sum(penalty * params**2)`. Its Hessian is 2 H,
where `H = Z.T @ diag(w) @ Z + diag(penalty)` has a diagonal of ones. Gradients here are halved,
and an "excess" is how far the objective is above its minimum.

Targets with ridges of their own share the Z of the least one. Their H then has a larger diagonal.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float

from linreg_flax._src.linalg.factorization import scale_penalty
from linreg_flax._src.linalg.implicit import Model
from linreg_flax._src.linalg.moments import Moments, normalize_moments
from linreg_flax._src.linalg.ridge import convert_to_penalty
from linreg_flax._src.runtime.dataset import Block, Dataset
from linreg_flax._src.runtime.numerics import replace_zeros

type Params = Float[Array, "p k"]
type ByTarget = Float[Array, "1 k"]


def dot_columns(a: Params, b: Params) -> ByTarget:
    return (a * b).sum(0, keepdims=True)


class Objective(NamedTuple):
    """The rows, and how they become Z.

    Attributes:
        factor: Standardizes the columns of X and then y, which `dataset` reads in the units of
            `moments`.
        mean, weight: The rows' mean and total weight. They are 0 and 1, and only carry derivatives.
    """

    dataset: Dataset
    moments: Moments
    factor: Float[Array, "d+k"]
    penalty: Float[Array, "p #k"]
    mean: Float[Array, "d+k"]
    weight: Float[Array, ""]

    @classmethod
    def from_moments(
        cls, dataset: Dataset, moments: Moments, ridge: Float[Array, "..."]
    ) -> Objective:
        d = moments.feature_count
        mean, variance = normalize_moments(moments)
        penalty = scale_penalty(convert_to_penalty(ridge), moments)
        square = variance + jnp.pad(penalty.min(1), (0, len(variance) - d))
        factor = lax.rsqrt(replace_zeros(square))
        # The 1 holds a constant column at 0.
        penalty = jnp.where(square[:d, None] > 0, penalty * factor[:d, None] ** 2, 1)
        penalty = jnp.pad(penalty, ((0, int(dataset.config.use_bias)), (0, 0)))
        weight = replace_zeros(moments.weight)
        return cls(
            dataset.scale_like(moments),
            moments,
            factor,
            penalty,
            mean,
            weight / lax.stop_gradient(weight),
        )

    @property
    def is_by_target(self) -> bool:
        """Whether each target has an H of its own."""
        return self.penalty.shape[1] > 1

    @property
    def diagonal(self) -> Float[Array, "p #k"]:
        """The diagonal of each H."""
        return 1 + (self.penalty - self.penalty.min(1, keepdims=True))

    @property
    def column_eps(self) -> Float[Array, "p 1"]:
        """The relative rounding of each column of Z. The column of ones takes the smallest."""
        column_eps = np.broadcast_to(
            self.dataset.config.get_column_eps(), self.moments.feature_count
        )
        return jnp.pad(column_eps, (0, int(self.dataset.config.use_bias)), "minimum")[:, None]

    @property
    def units(self) -> list[Array]:
        """One standardized unit of each column of X, and of each target, in the caller's units."""
        return jnp.split(self.moments.unit / self.factor, [self.moments.feature_count])

    def build_design(self, block: Block) -> tuple[Float[Array, "b p"], Float[Array, "b k"]]:
        """Return the block's rows of Z, and its targets."""
        X = block.X
        y = block.y
        d = self.moments.feature_count
        if self.dataset.config.is_differentiable:
            X = X - self.mean[:d]
            y = y - self.mean[d:]
        factor = self.factor.astype(X.dtype)
        Z = jnp.pad(
            X * factor[:d], ((0, 0), (0, int(self.dataset.config.use_bias))), constant_values=1
        )
        return Z, y * factor[d:]

    def to_model(self, params: Params) -> Model:
        """Return the kernel and level in the units of the moments, for targets in standardized
        units."""
        d = self.moments.feature_count
        kernel = params[:d] * self.factor[:d, None]
        return kernel, params[d:].sum(0) - self.mean[:d] @ kernel

    def evaluate_at(self, params: Params, *directions: Params) -> tuple[Array, ...]:
        """Return from one pass the objective and its gradient at `params`, and each
        `H @ direction`."""
        vectors = (params, *directions)
        d = self.moments.feature_count
        k = params.shape[1]

        def get_targets(y: Array) -> Array:  # Against y = 0, the gradient is `H @ direction`.
            return jnp.pad(
                ((y - self.mean[d:]) * self.factor[d:]).astype(y.dtype),
                ((0, 0), (0, k * len(directions))),
            )

        sums = self.dataset.sum_residuals(*self.to_model(jnp.hstack(vectors)), get_targets)
        cross = (sums.cross - jnp.outer(self.mean[:d], sums.total)) * self.factor[:d, None]
        parts = jnp.hsplit(
            jnp.vstack([cross, sums.total])[: len(params)] / self.weight, len(vectors)
        )
        value = sums.squares[:k] / self.weight + dot_columns(self.penalty, params**2)
        return value, *(
            self.penalty * vector - part for vector, part in zip(vectors, parts, strict=True)
        )

    def convert_loss(self, value: ByTarget) -> Float[Array, ""]:
        """Return the sum of the targets' objectives, in the caller's units."""
        return jnp.sum(value[0] * self.units[1] * self.units[1])

    def convert_init(self, init: optax.Params | None) -> Params:
        """Return the parameters of a model in the caller's units. `None` stands for zeros."""
        x_unit, y_unit = self.units
        moments = self.moments
        d = self.moments.feature_count
        if init is None:
            return jnp.zeros((len(self.penalty), len(y_unit)))
        kernel = init["kernel"].astype(float)
        mean = moments.origin.high + self.mean * moments.unit
        bias = init.get("bias", 0) + mean[:d] @ kernel - mean[d:]
        kernel = jnp.where(moments.variance[:d, None] > 0, kernel * x_unit[:, None], 0)
        return jnp.vstack([kernel, bias])[: len(self.penalty)] / y_unit
