"""`Posterior`: recursive least squares, and Bayesian linear regression with known noise."""

from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.arrays import (
    HostOrDevice,
    Table,
    check_hyperparameter,
    get_result_dtype,
    is_traced,
    read_array,
    read_key_data,
    read_state_dtype,
    validate_bool,
    validate_hyperparameter,
    validate_positive_int,
)
from linreg_flax._src.inputs.data import Data, read_new_rows, read_training_data, require_same_order
from linreg_flax._src.inputs.labels import Labels, Names, remove_names
from linreg_flax._src.inputs.penalties import read_decay, reorder_by_name
from linreg_flax._src.inputs.transfers import cast_losslessly, to_host
from linreg_flax._src.online.evidence import (
    apply_prior,
    compute_evidence,
    compute_kernel_covariance,
)
from linreg_flax._src.online.posterior_state import (
    StoredTriangle,
    build_posterior_fit,
    build_prior,
    compute_variance,
    update_posterior,
)
from linreg_flax._src.result import Fit
from linreg_flax._src.runtime.compute_dtype import is_tracing
from linreg_flax._src.runtime.control import vmap_over_stack
from linreg_flax._src.runtime.dataset import Config
from linreg_flax._src.runtime.driver import Solver, Static, pad_small_data, run_solver
from linreg_flax._src.runtime.numerics import FLOAT64, get_data_eps, get_eps
from linreg_flax._src.runtime.packing import pack_host_float64
from linreg_flax._src.runtime.row_maps import map_table
from linreg_flax._src.runtime.status import Status
from linreg_flax._src.serialization import (
    convert_to_dict,
    register_storable,
    require_usable_dtype,
    restore_from_dict,
)

# A posterior holds 2 d (d + k) numbers, which here take 2 GB in float32.
MAX_POSTERIOR_ENTRIES = 2**28


@register_storable
class Posterior(StoredTriangle):
    """The minimiser of `sum(w * residual**2) + alpha * ||kernel||²`, kept up to date row by row.

    It is also the posterior mean, if a row's noise has variance `noise**2 / w`, each coefficient
    has the prior variance `noise**2 / alpha`, and the bias has a flat prior. Until the first row,
    the bias counts as 0 and certain. This is a pytree, and so can be the carry of a `scan`.
    There a bad row sets `status`, which stays and makes every result NaN.

    >>> post = Posterior.prior(1, alpha=2.0).update([-1], 98).update([1], 102)
    >>> post.fit.equation()
    'y = 100 + 1.00*x1'
    >>> print(f"{post.variance([1]):.2f}")
    0.75
    """

    @classmethod
    def prior(
        cls,
        num_features: int,
        *,
        alpha: ArrayOrFrame | None = None,
        mean: ArrayOrFrame | None = None,
        precision: ArrayOrFrame | None = None,
        num_targets: int | None = None,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
    ) -> Posterior:
        """Return the posterior of no rows.

        Each target's penalty is `(kernel - mean).T @ precision @ (kernel - mean)`.

        Args:
            num_features: The number of columns, d.
            alpha: A precision of `alpha * I`, 1 by default. It is `ridge / 2` times the total
                weight. There may be one for each feature, which a pandas series also names.
            mean: The kernel's prior mean, in the shape of `fit.coef`. The default is 0.
            precision: Instead of `alpha`, of shape (d,), or (d, d) and symmetric positive
                semidefinite.
            num_targets: The number of targets. `None` stands for a 1-D y.
            use_bias: Whether to fit an intercept, which has a flat prior.
            dtype: The floating type of the state. The default is JAX's.

        Returns:
            A `Posterior`.

        Raises:
            ValueError: If both `alpha` and `precision` are given, or a shape or a concrete value is
                invalid. Under a transformation, an invalid value sets `status` instead.

        Examples:
            >>> post = Posterior.prior(2, mean=[1, 2], precision=[[2, 1], [1, 1]])
            >>> float(post.predict([1, 1])), post.covariance.round(4).tolist()
            (3.0, [[1.0, -1.0], [-1.0, 2.0]])
        """
        d = validate_positive_int(num_features, "num_features")
        k = 1 if num_targets is None else validate_positive_int(num_targets, "num_targets")
        if d * (d + k) > MAX_POSTERIOR_ENTRIES:
            raise ValueError(
                f"A posterior of {d} features and {k} targets would hold {d * (d + k):.1e} pairs "
                f"of numbers, and the limit is {MAX_POSTERIOR_ENTRIES:.1e}. Use fit_sgd or "
                "train_step."
            )
        if alpha is not None and precision is not None:
            raise ValueError(
                "Both alpha and precision are given, but precision replaces alpha * I. Pass one."
            )
        matrix = read_array(precision, "precision") if np.ndim(cast(Any, precision)) > 1 else None
        diagonal = next(
            value for value in (alpha, None if matrix else precision, 1.0) if value is not None
        )
        values = _read_scalar_or_vector(
            diagonal,
            "alpha" if precision is None else "precision",
            read_state_dtype(dtype),
            d,
            "feature",
        )
        # With a mean, a direction that nothing determines keeps that mean instead of being 0.
        needs_rank = mean is None and not is_traced(values) and not to_host(values).all()
        use_bias = validate_bool(use_bias, "use_bias")
        post = build_prior(cls, values, d, k, use_bias, num_targets is None, needs_rank)
        names = (matrix and matrix.names) or _get_index_names(diagonal) or _get_index_names(mean)
        if matrix or mean is not None:
            mean = (
                None if mean is None else read_array(reorder_by_name(mean, "mean", names), "mean")
            )
            post = post._apply_prior(matrix, mean)
        return post.replace(labels=post.labels._replace(features=names))

    def _apply_prior(self, precision: Table | None, mean: Table | None) -> Posterior:
        d, k = self._get_shape("prior")
        for table, shape in (
            (precision, (d, d)),
            (mean, (d,) if self.labels.vector_target else (d, k)),
        ):
            if table and table.values.shape != shape:
                raise ValueError(
                    f"{table.argument} has shape {table.values.shape}, but num_features and "
                    f"num_targets need {shape}."
                )
        arrays = pack_host_float64(
            [table and cast_losslessly(table.values) for table in (precision, mean)]
        )
        # A float64 precision may be an inverse, which is symmetric to a few digits fewer.
        eps = max(get_data_eps(precision.values), get_eps(FLOAT64) ** 0.75) if precision else 0
        data = Data(Config(self._dtype, k), self.labels, (0, d, k))
        post = run_solver(Solver(apply_prior), data, self, arrays, Static(eps), fatal=())
        if not is_traced(post) and (status := to_host(post.status)):
            raise ValueError(
                "mean must be finite."
                if status == Status.NON_FINITE
                else "precision must be finite, symmetric and positive semidefinite."
            )
        return post

    def update(
        self,
        X: ArrayOrFrame,
        y: ArrayOrFrame,
        *,
        weights: ArrayOrFrame | None = None,
        decay: ArrayLike = 1.0,
    ) -> Posterior:
        """Add rows. One row takes O(d²) steps, and many take matrix products.

        Args:
            X: One row of shape (d,), or rows of shape (n, d).
            y: Their targets.
            weights: One non-negative weight for each row. A row of weight 0 may hold anything.
            decay: A factor from 0 to 1 that first scales all earlier weights, and the prior.

        Returns:
            A new `Posterior`.

        Raises:
            ValueError: If a shape or a concrete value is invalid. Under a transformation, an
                invalid value sets `status` instead.
        """
        data = self._read_rows("update", X, y, weights)
        factor = read_decay(decay, "decay", self._dtype)
        if factor.high.ndim:
            raise ValueError(f"decay has shape {factor.high.shape}, but it must be one number.")
        # Padding is worth its steps only where row counts vary, and so not for a single row.
        data = data if data.shape[0] == 1 else pad_small_data(data, 1)
        return run_solver(
            Solver(update_posterior, can_omit_fallbacks=True),
            data,
            remove_names(self),
            factor,
            hyperparameters={"decay": decay},
        )

    @property
    def fit(self) -> Fit:
        """The minimiser, which is the posterior mean."""
        require_usable_dtype(self._dtype)
        return self._check_fit(vmap_over_stack(build_posterior_fit, remove_names(self)))

    def predict(self, X: ArrayOrFrame) -> HostOrDevice:
        """`fit.predict(X)`, for X of shape (..., d)."""
        return self.fit.predict(X)

    def variance(self, X: ArrayOrFrame, *, noise: ArrayOrFrame = 1.0) -> Float[Array, "..."]:
        """The variance of `predict(X)`, in its shape. Add `noise**2` for that of a new y.

        Args:
            X: Rows of shape (..., d).
            noise: The standard deviation of a row of weight 1, or one for each target.

        Returns:
            `noise**2 * ((x - mean) @ covariance @ (x - mean) + 1 / total weight)` for each row x.
            Without a bias, the mean and the last term are 0.

        Raises:
            ValueError: If a shape or a concrete `noise` is invalid.
        """
        d, _ = self._get_shape("variance")
        table = read_new_rows(X, d, self.labels.features)
        model = remove_names(self), self._read_noise(noise)
        return map_table(
            compute_variance,
            model,
            table,
            get_result_dtype(table.values, self.scatter),
            width=4,
            backend="jax",
        )

    def sample(self, key: PRNGKeyArray, *, noise: ArrayOrFrame = 1.0) -> Fit:
        """One draw from the posterior, as a `Fit`. `noise` is as in `variance`.

        Args:
            key: A random key.
            noise: The standard deviation of a row of weight 1, or one for each target.

        Returns:
            A `Fit` whose kernel has the covariance `noise**2 * covariance`.

        Raises:
            ValueError: If a shape or a concrete `noise` is invalid.
        """
        d, k = self._get_shape("sample")
        read_key_data(key)
        noise = self._read_noise(noise)
        normal = jax.random.normal(key, (d + 1, k), self._dtype)
        return self._check_fit(build_posterior_fit(remove_names(self), (normal, noise)))

    @property
    def covariance(self) -> Float[Array, "*batch d d"]:
        """The covariance of one target's kernel at `noise=1`. It scales with `noise**2`."""
        require_usable_dtype(self._dtype)
        return vmap_over_stack(compute_kernel_covariance, remove_names(self))

    def compute_log_evidence(
        self,
        X: ArrayOrFrame,
        y: ArrayOrFrame,
        *,
        weights: ArrayOrFrame | None = None,
        noise: ArrayOrFrame = 1.0,
    ) -> Float[Array, ""]:
        """Compute `log p(y | X)`, the joint log density of these rows under this posterior.

        On a prior it is the marginal likelihood, where the bias has a flat prior of density 1. It
        adds up over chunks, if each is added by `update` after it is scored.

        Args:
            X: One row of shape (d,), or rows of shape (n, d).
            y: Their targets.
            weights: A row's noise has variance `noise**2 / weight`. A row of weight 0 is left out.
            noise: A positive standard deviation, or one for each target.

        Returns:
            A scalar: the sum over targets.

        Raises:
            ValueError: If a shape or a concrete value is invalid, or if the precision is singular
                and earlier rows do not make up for it. Under a transformation, the last two give
                NaN.

        Examples:
            >>> post = Posterior.prior(1, use_bias=False)
            >>> float(post.compute_log_evidence([1], 2))  # doctest: +NUMBER
            -2.2655
        """
        data = self._read_rows("compute_log_evidence", X, y, weights)
        if not is_traced(noise) and not (to_host(read_array(noise, "noise").values) > 0).all():
            raise ValueError(f"noise must be positive, but it is {noise}.")
        noise = self._read_noise(noise)
        fatal = Status.NON_FINITE, Status.NEGATIVE_WEIGHT, Status.INVALID_SETTING
        score = run_solver(
            Solver(compute_evidence),
            pad_small_data(data, 1),
            remove_names(self),
            noise,
            fatal=fatal,
        )
        if not is_traced(score) and to_host(score.status) and not to_host(self.status):
            raise ValueError(
                "This posterior is flat along some direction, so rows have no density under it. "
                "Use a precision that is positive definite and above 1e-29, or first update it "
                "with enough rows. With the float32 compute dtype, extreme rows or weights "
                "can also cause this."
            )
        return score.value

    def to_dict(self) -> dict[str, Any]:
        """A plain dict of arrays, column names included, that Flax and Orbax can store."""
        return convert_to_dict(self)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Posterior:
        """The posterior that `to_dict` stored. It needs no template.

        Args:
            stored: The result of `to_dict`, from this release or an earlier one.

        Returns:
            The `Posterior`, with its column names.

        Raises:
            ValueError: If `stored` is damaged, holds another type, or holds float64 while x64 is
                off.
        """
        return restore_from_dict(stored, cls)

    def _read_rows(self, method: str, X: Any, y: Any, weights: Any) -> Data:
        """Read one row or many, with the posterior's columns and dtype."""
        d, k = self._get_shape(method)
        known_labels = self.labels
        require_same_order(X=X, y=y, weights=weights)
        in_row = _get_index_names(X), _get_index_names(y)
        X = read_array(X, "X", known_labels.features)
        y = read_array(y, "y", known_labels.targets if k > 1 else None)
        if X.values.ndim == 1:
            X, y = map(_convert_to_rows, (X, y), in_row)
            weights = None if weights is None else _convert_to_rows(read_array(weights, "weights"))
        data = read_training_data(X, y, weights, self.origin is not None)
        if data.shape[1:] != (d, k):
            raise ValueError(
                f"The rows have {data.shape[1]} features and {data.shape[2]} targets, but the "
                f"posterior has {d} and {k}. X is one row, ({d},), or many, (n, {d})."
            )
        # Labels are static, and a scan's carry must keep them. Its rows have no names to learn.
        new = data.labels._replace(fine_target=data.labels.fine_target and not is_tracing())
        names = known_labels.features or new.features, known_labels.targets or new.targets
        labels = Labels(
            *names, known_labels.vector_target, known_labels.fine_target or new.fine_target
        )
        return data._replace(config=data.config._replace(result_dtype=self._dtype), labels=labels)

    def _get_shape(self, method: str) -> tuple[int, int]:
        """The numbers of features and targets, for a method that takes one usable posterior."""
        require_usable_dtype(self._dtype)
        *batch, d, width = self.upper.high.shape
        if batch:
            raise ValueError(
                f"{method} needs one posterior, but these are stacked {batch}. Use jax.vmap, or "
                "pick one with jax.tree.map(lambda leaf: leaf[i], posteriors)."
            )
        return d, width - d

    def _read_noise(self, noise: Any) -> Array:
        noise = reorder_by_name(noise, "noise", self.labels.targets)
        k = self.reach.shape[-1]
        return _read_scalar_or_vector(noise, "noise", self._dtype, k, "target")

    def _check_fit(self, fit: Fit) -> Fit:
        """With its names. Outside a transformation, a fit that cannot be resolved raises."""
        is_sound = not is_traced(fit) and not fit.status.ndim and to_host(self.status) == 0
        if is_sound and to_host(fit.status) == Status.OUT_OF_RANGE:
            raise ValueError(
                "The features are too nearly dependent, or too small beside y, for this alpha. "
                "Raise alpha, rescale them, or use fit_closed_form."
            )
        return fit.replace(labels=self.labels)


def _read_scalar_or_vector(
    value: Any, argument: str, dtype: np.dtype, count: int, axis_name: str
) -> Any:
    values = validate_hyperparameter(
        value, argument, dtype, ndim=0 if type(value) is float else None
    )
    if values.shape not in ((), (count,)):
        raise ValueError(
            f"{argument} has shape {values.shape}, but it must be one number, or one for each "
            f"{axis_name}, ({count},)."
        )
    if isinstance(value, jax.Array) and not is_traced(value):
        check_hyperparameter(to_host(value), argument)
    return values if isinstance(values, jax.Array) else jax.device_put(values)


def _get_index_names(value: Any) -> Names:
    """The columns that a pandas series is labelled by, as a frame's row is."""
    is_series = hasattr(value, "iloc") and value.ndim == 1
    return tuple(value.index) if is_series and value.index.inferred_type == "string" else None


def _convert_to_rows(row: Table, names: Names = None) -> Table:
    """One row as a table. A series' name is that of the row, and names no column."""
    low = None if row.low is None else row.low[None]
    return row._replace(values=row.values[None], low=low, names=names)
