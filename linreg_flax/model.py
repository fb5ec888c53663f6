"""The model: one `nn.Dense`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jaxtyping import Array, Float, Real

from .dense import dense_product


class LinearRegression(nn.Module):
    """`X @ kernel + bias`, with the fields and the parameters of `nn.Dense(features)`.

    Unlike `nn.Dense`'s defaults, parameters take the data's floating type, float32 at least, and
    the product keeps full precision on accelerators.

    >>> params = {"kernel": jnp.array([[2.0], [3.0]]), "bias": jnp.array([1.0])}
    >>> LinearRegression().apply({"params": params}, jnp.array([[1.0, 1.0]]))
    Array([[6.]], dtype=float32)
    """

    features: int = 1
    use_bias: bool = True
    dtype: Dtype | None = None
    param_dtype: Dtype | None = None
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros_init()

    @nn.compact
    def __call__(self, X: Real[Array, "*rows d"]) -> Float[Array, "*rows features"]:
        is_narrow = getattr(X, "dtype", None) in (jnp.float32, jnp.float16, jnp.bfloat16)
        X = jnp.asarray(X, jnp.float32 if is_narrow else float)
        dense = nn.Dense(
            self.features,
            use_bias=self.use_bias,
            dtype=self.dtype,
            param_dtype=X.dtype if self.param_dtype is None else self.param_dtype,
            kernel_init=self.kernel_init,
            bias_init=self.bias_init,
            precision=jax.lax.Precision.HIGHEST,
            dot_general=dense_product,
        )
        nn.share_scope(self, dense)  # The parameters sit at the top level, not under "Dense_0".
        return dense(X)
