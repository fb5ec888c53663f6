"""The three modules and the training loop in NNX, on the same functions as in linen.

An NNX module holds its variables and changes them in place. So it learns its shapes when it is
constructed, and there is no `init`, `apply` or `TrainState`.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax.typing import Dtype, Initializer
from jaxtyping import Array, Float, Real

from .dense import shard_by_row
from .layers import SufficientStats, add_probe_rows, init_log_alpha, predict_queries
from .training import Batch, Metrics, mask_batch, squared_error, validate_batch

try:
    from flax import nnx
except ImportError as error:
    raise ImportError(
        f"flax.nnx cannot be imported with jax {jax.__version__}. It works with jax 0.11.2: "
        "run pip install jax==0.11.2 jaxlib==0.11.2, or use the linen modules in linreg_flax."
    ) from error


class LinearRegression(nnx.Linear):
    """`X @ kernel + bias`: an `nnx.Linear` whose product keeps full precision on accelerators.

    `nnx.update(model, fit.params)` loads a `Fit`. The default `param_dtype` is JAX's default float.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int = 1,
        *,
        use_bias: bool = True,
        dtype: Dtype | None = None,
        param_dtype: Dtype | None = None,
        kernel_init: Initializer = nnx.initializers.lecun_normal(),  # noqa: B008
        bias_init: Initializer = nnx.initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            in_features,
            out_features,
            use_bias=use_bias,
            dtype=dtype,
            param_dtype=jnp.result_type(float) if param_dtype is None else param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            precision=jax.lax.Precision.HIGHEST,
            rngs=rngs,
        )


class RidgeHead(nnx.Module):
    """`linreg_flax.RidgeHead` in NNX.

    If it is learned, the penalty is the `nnx.Param` `log_alpha`.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        learn_alpha: bool = True,
        use_bias: bool = True,
        *,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        """Nothing is random. `rngs` is accepted so that the head is constructed like other
        layers."""
        self.alpha = alpha
        self.use_bias = use_bias
        self.log_alpha = nnx.Param(init_log_alpha(alpha)) if learn_alpha else None

    def __call__(
        self,
        X: Real[Array, "*tasks n d"],
        y: Real[Array, "..."],
        X_query: Real[Array, "*tasks m d"],
        *,
        weights: Real[Array, "*tasks n"] | None = None,
    ) -> Float[Array, "..."]:
        """Predict the query rows. See `layers.predict_queries` for the shapes and the errors."""
        alpha = self.alpha if self.log_alpha is None else jnp.exp(self.log_alpha[...])
        return predict_queries(X, y, X_query, alpha, weights, self.use_bias)


class ProbeStats(nnx.Variable[SufficientStats]):
    """The variable type of a probe's statistics, which takes the place of linen's collection."""


class LinearProbe(nnx.Module):
    """`linreg_flax.LinearProbe` in NNX. `probe.stats.get_value()` is its `SufficientStats`.

    Like `nnx.BatchNorm`, it adds no rows after `model.eval()`, until `model.train()`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        num_targets: int | None = None,
        decay: float = 1.0,
        dtype: Dtype | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        """The arguments are those of `SufficientStats.empty`, and linen's `decay`.

        `rngs` is unused.
        """
        self.decay = decay
        self.use_running_average = False  # `eval` and `train` set the attribute of this name.
        self.stats = ProbeStats(
            SufficientStats.empty(num_features, num_targets=num_targets, dtype=dtype)
        )

    def __call__(
        self,
        X: Real[Array, "*rows d"],
        y: Real[Array, "..."],
        *,
        weights: Real[Array, "*rows"] | None = None,
    ) -> Real[Array, "*rows d"]:
        """Add the rows, and return X unchanged. See `layers.add_probe_rows` for the shapes."""
        if not self.use_running_average:
            self.stats.set_value(add_probe_rows(self.stats.get_value(), X, y, weights, self.decay))
        return X

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Let `nnx.view(model, use_running_average=True)` stop the updates too."""
        if use_running_average is not None:
            self.use_running_average = use_running_average


@nnx.jit
def train_step(
    model: nnx.Module, optimizer: nnx.Optimizer, batch: Batch | tuple | Mapping
) -> Metrics:
    """Take one gradient step on the weighted mean squared error, in place.

    Args:
        model: Any module that maps X to predictions.
        optimizer: For example `nnx.Optimizer(model, make_optimizer(0.1), wrt=nnx.Param)`.
        batch: A `Batch`, or a tuple or dict of its fields.

    Returns:
        `Metrics` with the loss before the step.

    Raises:
        ValueError: If the shapes disagree.
    """
    X, y, weights = mask_batch(validate_batch(batch, leading_axes=1))

    def compute_loss(model: nnx.Module) -> Float[Array, ""]:
        return squared_error(model(X), y, weights)

    loss, grads = nnx.value_and_grad(compute_loss, argnums=nnx.DiffState(0, optimizer.wrt))(model)
    optimizer.update(model, grads)
    return Metrics(loss)


@nnx.jit
def train_epoch(
    model: nnx.Module, optimizer: nnx.Optimizer, batches: Batch | tuple | Mapping
) -> Metrics:
    """Call `train_step` on each batch from `make_batches`, in place, and stack the metrics."""

    @nnx.scan
    def take_step(carry: tuple[nnx.Module, nnx.Optimizer], batch: Batch) -> tuple[tuple, Metrics]:
        return carry, train_step(*carry, batch)

    return take_step((model, optimizer), shard_by_row(validate_batch(batches, leading_axes=2)))[1]
