"""Synthetic data with a known answer."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from linreg_flax._src.inputs.arrays import (
    read_key_data,
    validate_hyperparameter,
    validate_positive_int,
)

COEFFICIENT_RANGE = 10.0


def make_regression(
    key: PRNGKeyArray, num_samples: int, num_features: int, *, noise: ArrayLike = 1.0
) -> tuple[Float[Array, "n d"], Float[Array, "n"], dict[str, Array]]:
    """Draw standard normal X and `y = X @ kernel + bias + noise * N(0, 1)`.

    Args:
        key: A random key.
        num_samples: The number of rows.
        num_features: The number of columns.
        noise: The standard deviation of the noise.

    Returns:
        X, y and the true parameters, which are uniform in ±10 and shaped like `fit.params`.

    Raises:
        ValueError: If a count is below 1, or a concrete `noise` is negative.

    Examples:
        >>> X, y, true = make_regression(jax.random.key(0), 100, 3)
        >>> X.shape, y.shape, true["kernel"].shape
        ((100, 3), (100,), (3, 1))
    """
    read_key_data(key)
    n = validate_positive_int(num_samples, "num_samples")
    d = validate_positive_int(num_features, "num_features")
    x_key, params_key, noise_key = jax.random.split(key, 3)
    X = jax.random.normal(x_key, (n, d))
    true = COEFFICIENT_RANGE * jax.random.uniform(params_key, (d + 1,), minval=-1, maxval=1)
    errors = validate_hyperparameter(noise, "noise", X.dtype) * jax.random.normal(noise_key, (n,))
    return (
        X,
        jnp.matmul(X, true[:d], precision="highest") + true[d] + errors,
        {"kernel": true[:d, None], "bias": true[d:]},
    )
