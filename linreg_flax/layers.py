"""Two linen layers: a ridge fit with a parameter, and a probe with a mutable collection.

Each module only declares its variables. The arithmetic is in plain functions of arrays, which the
NNX modules in `nnx.py` call too.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Real

from linreg_flax._src.inputs.penalties import read_decay
from linreg_flax._src.online.sufficient_stats import SufficientStats, sufficient_stats
from linreg_flax._src.result import Fit
from linreg_flax._src.runtime.sharding import join_leading_axes
from linreg_flax._src.solvers.closed_form import fit_closed_form


class RidgeHead(nn.Module):
    """Fit ridge regression to each task's support rows, and predict its query rows.

    Each task minimizes `sum(w * (X @ kernel + bias - y)**2) + alpha * ||kernel||²`. The kernel is
    no parameter: it is computed in every call, and gradients pass through it to the features.

    Attributes:
        alpha: The penalty, as in scikit-learn's `Ridge`, or its initial value if it is learned.
        learn_alpha: Whether the scalar parameter "log_alpha" holds the penalty's logarithm.
        use_bias: Whether each fit has an intercept.

    Examples:
        >>> X, y, X_query = [[-1.0], [1.0]], [0.0, 4.0], [[3.0]]
        >>> head = RidgeHead(alpha=2.0)
        >>> variables = head.init(jax.random.key(0), X, y, X_query)
        >>> list(variables["params"]), head.apply(variables, X, y, X_query).tolist()
        (['log_alpha'], [5.0])
    """

    alpha: float = 1.0
    learn_alpha: bool = True
    use_bias: bool = True

    @nn.compact
    def __call__(
        self,
        X: Real[Array, "*tasks n d"],
        y: Real[Array, "..."],
        X_query: Real[Array, "*tasks m d"],
        *,
        weights: Real[Array, "*tasks n"] | None = None,
    ) -> Float[Array, "..."]:
        """Predict the query rows. See `predict_queries` for the shapes and the errors."""
        alpha: ArrayLike = self.alpha
        if self.learn_alpha:
            # `init` calls this initializer with a random key, and stores the result in "params".
            # `apply` reads the stored value instead. As a logarithm, alpha stays positive.
            log_alpha = self.param("log_alpha", lambda key: init_log_alpha(self.alpha))
            alpha = jnp.exp(log_alpha)
        return predict_queries(X, y, X_query, alpha, weights, self.use_bias)


class LinearProbe(nn.Module):
    """Accumulate the statistics of a linear probe during forward passes, and return X unchanged.

    The variable "stats" in the collection "probe_stats" is a `SufficientStats`. As with
    `nn.BatchNorm`, `apply` returns its new value if that collection is `mutable`.

    Attributes:
        decay: A factor from 0 to 1 that scales the weights of earlier rows in each call.

    Examples:
        >>> X, y = [[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]
        >>> variables = LinearProbe().init(jax.random.key(0), X, y)
        >>> _, updates = LinearProbe().apply(variables, X, y, mutable=["probe_stats"])
        >>> updates["probe_stats"]["stats"].solve().equation()
        'y = 1.00 + 2.00*x1'
    """

    decay: float = 1.0

    @nn.compact
    def __call__(
        self,
        X: Real[Array, "*rows d"],
        y: Real[Array, "..."],
        *,
        weights: Real[Array, "*rows"] | None = None,
    ) -> Real[Array, "*rows d"]:
        """Add the rows if "probe_stats" is mutable. See `add_probe_rows` for the shapes."""
        if self.is_mutable_collection("probe_stats"):
            # Unlike a parameter, a variable is an object whose `value` the module may assign.
            stats = self.variable("probe_stats", "stats", init_probe_stats, X, y)
            # `init` also runs this method, on placeholder rows that must not count.
            if not self.is_initializing():
                stats.value = add_probe_rows(stats.value, X, y, weights, self.decay)
        return X


def init_log_alpha(alpha: float) -> Float[Array, ""]:
    """Return the initial value of a learned penalty's logarithm."""
    if not 0 < float(alpha) < math.inf:
        raise ValueError(f"A learned alpha must be positive and finite, but it is {alpha}.")
    return jnp.array(math.log(alpha), float)


def predict_queries(
    X: Any,
    y: Any,
    X_query: Any,
    alpha: ArrayLike,
    weights: ArrayLike | None,
    use_bias: bool,
) -> Float[Array, "..."]:
    """Fit each task by `fit_closed_form`, and predict its query rows.

    Args:
        X: Support features of shape (*tasks, n, d).
        y: Their targets, of shape (*tasks, n) or (*tasks, n, k).
        X_query: Query features of shape (*tasks, m, d).
        alpha: The penalty.
        weights: Non-negative weights of shape (*tasks, n). With a positive `alpha`, a task whose
            weights are all 0 predicts 0.
        use_bias: Whether each fit has an intercept.

    Returns:
        Predictions of shape (*tasks, m) or (*tasks, m, k), in float32 or wider.

    Raises:
        ValueError: If the shapes disagree, or a concrete value is invalid. Under a transformation,
            an invalid value makes its task's predictions NaN instead.
    """
    X, y, weights = _check_rows(X, y, weights)
    X_query = _convert_list(X_query)
    tasks = X.shape[:-2]
    if len(X.shape) < 2 or len(X_query.shape) != len(X.shape) or X_query.shape[:-2] != tasks:
        raise ValueError(
            f"X has shape {X.shape} and X_query has {X_query.shape}, but (*tasks, n, d) and "
            "(*tasks, m, d) are needed, with the same task axes."
        )

    def fit_task(X: Array, y: Array, weights: Array | None) -> Fit:
        return fit_closed_form(X, y, alpha=alpha, weights=weights, use_bias=use_bias)

    fit_tasks = fit_task
    predict_tasks = Fit.predict
    for _ in tasks:
        fit_tasks = jax.vmap(fit_tasks)
        predict_tasks = jax.vmap(predict_tasks)
    fits = fit_tasks(X, y, weights)
    if not isinstance(fits.status, jax.core.Tracer) and fits.status.any():
        # `vmap` turned the error into a status. Fitting that task alone raises it.
        task = jnp.unravel_index(fits.status.argmax(), tasks)
        try:
            fit_task(*jax.tree.map(lambda values: values[task], (X, y, weights)))
        except ValueError as error:
            raise ValueError(f"In task {list(map(int, task))}: {error}") from None
    return jnp.asarray(predict_tasks(fits, X_query))


def init_probe_stats(X: ArrayLike, y: ArrayLike) -> SufficientStats:
    """Return the statistics of no rows, with the shapes and the dtype that these rows would
    give."""
    shapes = jax.eval_shape(lambda: sufficient_stats(*_flatten_rows(X, y, None)[:2]))
    d, width = shapes.covariance.high.shape
    num_targets = None if shapes.labels.vector_target else width - d
    return SufficientStats.empty(d, num_targets=num_targets, dtype=shapes.unit.dtype)


def add_probe_rows(
    stats: SufficientStats, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, decay: float
) -> SufficientStats:
    """Decay `stats`, and add rows to it as constants.

    Args:
        stats: The statistics so far.
        X: Features of shape (*rows, d), such as (batch, sequence, features).
        y: Targets of shape `rows` or (*rows, k).
        weights: Non-negative weights of shape `rows`, such as a padding mask.
        decay: The factor for the weights in `stats`.

    Returns:
        The new statistics, through which no gradient passes.

    Raises:
        ValueError: If the shapes disagree, or a concrete value is invalid. Under a transformation,
            an invalid value sets `status` instead.
    """
    X, y, weights = _flatten_rows(X, y, weights)
    chunk = sufficient_stats(X, y, weights=weights)
    d, width = stats.covariance.high.shape[-2:]
    if chunk.covariance.high.shape != (d, width):
        raise ValueError(
            f"X has shape {X.shape} and y has {y.shape}, but this probe was created for "
            f"num_features={d} and num_targets={width - d}."
        )
    if isinstance(decay, jax.Array) or decay != 1:
        read_decay(decay, "decay", stats.unit.dtype)
        stats = stats.decay(decay)
    return stats.merge(chunk)


def _convert_list(values: Any) -> Any:
    """Arrays and data frames stay as they are, and so keep their digits and column names."""
    return values if values is None or hasattr(values, "shape") else np.asarray(values)


def _check_rows(*arguments: Any) -> tuple[Any, Any, Any]:
    X, y, weights = map(_convert_list, arguments)
    rows = X.shape[:-1]
    if rows not in (y.shape, y.shape[:-1]):
        raise ValueError(f"y has shape {y.shape}, but the leading axes of X are {rows}.")
    if weights is not None and weights.shape != rows:
        raise ValueError(
            f"weights has shape {weights.shape}, but the leading axes of X are {rows}."
        )
    return X, y, weights


def _flatten_rows(*arguments: Any) -> tuple[Any, ...]:
    """Return X, y and the weights as constants with one axis of rows."""
    arguments = _check_rows(*arguments)
    row_axes = len(arguments[0].shape) - 1

    def flatten_array(values: Any) -> Any:
        values = jax.lax.stop_gradient(values) if isinstance(values, jax.Array) else values
        return values if values is None or row_axes == 1 else join_leading_axes(values, row_axes)

    return tuple(map(flatten_array, arguments))
