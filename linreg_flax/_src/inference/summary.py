"""`Summary`: standard errors, tests and intervals, and their table."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Float, Int

from linreg_flax._src.formatting import (
    format_probability,
    format_significant,
    format_table,
    get_feature_names,
    get_target_names,
)
from linreg_flax._src.inference.distributions import compute_f_tail, compute_t_quantile
from linreg_flax._src.inference.uncertainty import Uncertainty
from linreg_flax._src.inputs.aliases import ArrayOrFrame
from linreg_flax._src.inputs.arrays import HostOrDevice, is_traced, validate_hyperparameter
from linreg_flax._src.inputs.data import read_new_rows
from linreg_flax._src.inputs.labels import remove_names
from linreg_flax._src.inputs.transfers import allow_constant_transfers, to_host
from linreg_flax._src.result import Fit
from linreg_flax._src.runtime.compute_dtype import with_compute_dtype
from linreg_flax._src.runtime.double_float import DoubleFloat
from linreg_flax._src.runtime.numerics import divide_or_zero, get_eps, sqrt_or_zero
from linreg_flax._src.runtime.row_maps import map_table

ZERO_VARIANCE_NOTE = (
    "\nTerms with a std err of 0 have no test: their robust variance is 0, since the residuals sum"
    "\nto 0 in the clusters or rows that determine them, as with a dummy for each cluster."
)


class Summary(struct.PyTreeNode):
    """What `summarize` returns. Terms run intercept first, and targets last unless y was 1-D.

    A term that collinearity leaves unidentified has NaN for its error, tests and intervals. A fit
    that is exact to rounding has errors of 0, and no test for a term that may be 0. A robust error
    can also be 0 because the fit absorbs the scores, as with a dummy for each cluster. Such a term
    has NaN for its tests and intervals.

    Attributes:
        fit: the least-squares `Fit`.
        estimate: the intercept, if there is one, and then the coefficients.
        stderr, tvalue: each term's standard error, and its estimate over that.
        identified: whether the data determines each term.
        residual_std: the noise's standard deviation at weight 1.
        r2, adjusted_r2: measured about 0 instead of the mean, unless there is a bias or some
            columns add up to a constant.
        fvalue: tests that all slopes are 0. With a robust `cov` it is Wald's statistic, or NaN if
            the slopes' covariance is singular.
        count: the number of observations.
        df_model: the number of slopes that `fvalue` tests.
        df_resid: the count less the rank and the bias.
        df_inference: the degrees of freedom of the tests and of `conf_int`. It is `df_resid`, or
            with clusters one less than their number.
    """

    fit: Fit
    estimate: Float[Array, "..."]
    stderr: Float[Array, "..."]
    tvalue: Float[Array, "..."]
    identified: Bool[Array, "*batch terms"]
    residual_std: Float[Array, "..."]
    r2: Float[Array, "..."]
    adjusted_r2: Float[Array, "..."]
    fvalue: Float[Array, "..."]
    count: Float[Array, "*batch"]
    df_model: Float[Array, "*batch"]
    df_resid: Float[Array, "*batch"]
    df_inference: Float[Array, "*batch"]
    uncertainty: Uncertainty
    cov: str = struct.field(pytree_node=False)

    @property
    def status(self) -> Int[Array, "*batch"]:
        """The fit's status."""
        return self.fit.status

    @property
    def covariance(self) -> Float[Array, "..."]:
        """Of `estimate`: (terms, terms), and then targets. Its diagonal is `stderr**2`."""
        if np.ndim(self.status):
            return jax.vmap(lambda summary: summary.covariance)(self)
        return _compute_term_covariance(self.replace(fit=remove_names(self.fit)))

    @property
    @allow_constant_transfers()
    def pvalue(self) -> Float[Array, "..."]:
        """Each term's two-sided p value, from the t distribution."""
        t = self.tvalue
        freedom = _expand_like(self.df_inference, t)
        return compute_f_tail(
            jnp.where(jnp.isnan(t), jnp.nan, t) ** 2, jnp.ones_like(freedom), freedom
        )

    @property
    @allow_constant_transfers()
    def f_pvalue(self) -> Float[Array, "..."]:
        """The p value of `fvalue`."""
        freedoms = (_expand_like(df, self.fvalue) for df in (self.df_model, self.df_inference))
        return compute_f_tail(self.fvalue, *freedoms)

    @allow_constant_transfers()
    def conf_int(self, level: float | Array = 0.95) -> Float[Array, "*shape 2"]:
        """Each term's confidence interval, with the lower and upper ends on the last axis.

        Args:
            level: The coverage, between 0 and 1.

        Returns:
            `estimate ± t * stderr`, with the lower and upper ends on a new last axis.

        Raises:
            ValueError: If a concrete `level` is out of range.
        """
        residual_std = jnp.expand_dims(self.residual_std, np.ndim(self.status))
        error = _mask_zero_errors(self.stderr, residual_std)
        return _build_interval(self.estimate, error, level, self.df_inference)

    @allow_constant_transfers()
    def predict_interval(
        self,
        X: ArrayOrFrame,
        level: float | Array = 0.95,
        *,
        weights: ArrayOrFrame | None = None,
        mean: bool = False,
    ) -> Float[Array, "*shape 2"]:
        """An interval for a new y at each row of X, with its ends on the last axis.

        Its t quantile has the degrees of freedom of its variance. With clusters, that variance adds
        the mean's, on `df_inference`, to the noise's, on `df_resid`, by Satterthwaite's formula.

        Args:
            weights: the new rows' precisions, as one number or one a row. The default is 1.
            mean: give the confidence interval of the expected y instead, without the noise.

        Returns:
            The shape of `fit.predict(X)`, with a last axis of size 2.

        Raises:
            ValueError: If a shape, or a concrete `level` or weight, is invalid.
        """
        fit = self.fit
        if np.ndim(self.status):
            raise ValueError("These summaries are stacked. Call predict_interval under jax.vmap.")
        table = read_new_rows(X, len(fit.kernel), fit.labels.features)
        dtype = fit.kernel.dtype
        weights = validate_hyperparameter(
            1.0 if weights is None else weights, "weights", dtype, ndim=None
        )
        if weights.shape not in ((), rows := table.values.shape[:-1]):
            raise ValueError(f"weights has shape {weights.shape}, but X has {rows} rows.")
        with np.errstate(divide="ignore"):
            variances = np.zeros(rows, dtype) + (0 if mean else 1 / weights)
        both = map_table(
            _compute_prediction_error,
            self.replace(fit=remove_names(fit)),
            table,
            dtype,
            variances,
            width=len(fit.kernel) // 16 + 4,
            backend="jax",
        )
        error, freedom = _split_last_axis(both)
        return _build_interval(
            fit.predict(table),
            error,
            level,
            freedom if self.cov == "cluster" and not mean else self.df_inference,
        )

    def __repr__(self) -> str:
        if not isinstance(self.count, jax.Array | np.ndarray) or is_traced(self) or self.count.ndim:
            return f"Summary(fit={self.fit!r}, cov={self.cov!r})"
        d, k = self.fit.kernel.shape
        terms = ["intercept"] * (self.fit.origin is not None) + get_feature_names(
            self.fit.labels, d
        )
        tests = np.stack([self.estimate, self.stderr, self.tvalue, self.pvalue], axis=-1)
        cells = np.concatenate([tests, self.conf_int()], axis=-1).reshape(len(terms), k, -1)
        overall = [self.residual_std, self.r2, self.adjusted_r2, self.fvalue]
        tables = []
        sample = f"{self.count:.0f} observations"
        if self.cov == "cluster":
            sample += f" in {self.df_inference + 1:.0f} clusters"
        for j, target in enumerate(get_target_names(self.fit.labels, k)):
            rows = [["", "estimate", "std err", "t", "p", "[2.5%", "97.5%]"]]
            for term, known, values in zip(
                terms, self.identified.tolist(), cells[:, j], strict=True
            ):
                row = [term, *(format_significant(value, 4) for value in values)]
                row[4] = format_probability(values[3])
                rows.append(row if known else [*row[:2], "not identified", "", "", "", ""])
            std, r2, adjusted, f = (format_significant(np.ravel(v)[j], 4) for v in overall)
            p = format_probability(np.ravel(self.f_pvalue)[j])
            is_centred = self.df_model + self.df_resid < self.count
            is_exact = np.ravel(self.residual_std)[j] == 0
            has_zero_error = not is_exact and (cells[:, j, 1] == 0).any()
            tables.append(
                f"Least squares for {target}: {sample}, {self.cov} errors\n"
                f"{format_table(rows)}\n"
                f"{'R²' if is_centred else 'R² (uncentred)'} {r2}, adjusted {adjusted}. "
                f"{'The fit is exact' if is_exact else f'Residual std {std}'}.\n"
                f"F {f} on {self.df_model:.0f} and {self.df_inference:.0f} degrees of freedom, "
                f"p {'' if '<' in p else '= '}{p}.{ZERO_VARIANCE_NOTE if has_zero_error else ''}"
            )
        return "\n\n".join(tables)


@jax.jit
def _mask_zero_errors(error: Array, residual_std: Array) -> Array:
    """Unless the fit is exact, an error of 0 measures nothing, and so gives no interval."""
    return jnp.where((error == 0) & (residual_std > 0), jnp.nan, error)


def _build_interval(centre: HostOrDevice, error: Array, level: Any, freedom: Array) -> HostOrDevice:
    if not is_traced(level) and not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but it is {level}.")
    parts = error, compute_t_quantile(level, freedom)
    if isinstance(centre, jax.Array) or is_traced(parts):
        return _stack_bounds_compiled(centre, *parts)
    with np.errstate(all="ignore"):
        return _stack_bounds(np.asarray(centre), *to_host(parts))


def _stack_bounds(
    centre: HostOrDevice, error: HostOrDevice, quantile: HostOrDevice
) -> HostOrDevice:
    xp = centre.__array_namespace__()
    quantile = xp.nan_to_num(quantile)  # The error is NaN there too.
    half = (_expand_like(quantile, error) * error).astype(centre.dtype)
    return xp.stack([centre - half, centre + half], axis=-1)


def _expand_like(values: Float[Array, "*batch"], like: Array) -> Array:
    """Give values of a stack trailing axes, to broadcast against `like`."""
    return values.reshape(values.shape + (1,) * (like.ndim - values.ndim))


@jax.jit
@with_compute_dtype
def _compute_term_covariance(summary: Summary) -> Float[Array, "..."]:
    fit = summary.fit
    uncertainty = summary.uncertainty.to_value()
    covariance = fit.squeeze_targets(
        uncertainty.compute_covariance(*uncertainty.get_terms(fit), is_diagonal=False)
    )
    is_open = jnp.isnan(summary.stderr)
    is_zero = summary.stderr == 0
    covariance = jnp.where(is_zero[:, None] | is_zero[None], 0, covariance)
    return jnp.where(is_open[:, None] | is_open[None], jnp.nan, covariance).astype(fit.kernel.dtype)


_stack_bounds_compiled = jax.jit(_stack_bounds)
_split_last_axis = jax.jit(partial(jnp.unstack, axis=-1))


def _compute_prediction_error(
    summary: Summary, rows: DoubleFloat, variances: Float[Array, "*rows"]
) -> Array:
    """Return the error of a new y and its degrees of freedom by Satterthwaite's formula, on a last
    axis."""
    fit = summary.fit
    uncertainty = summary.uncertainty.to_value()
    origin = DoubleFloat(0.0, 0.0) if fit.origin is None else fit.origin.promote_parts()
    directions = (rows - origin).reshape(-1, len(fit.kernel)) - uncertainty.centre
    mean_error = uncertainty.compute_covariance(
        jnp.full_like(directions[:, :1], fit.origin is not None), directions
    )
    # X is itself rounded, in proportion to its distance from 0.
    size = (
        jnp.abs(directions)
        + uncertainty.deviation
        + get_eps(fit.kernel.dtype) ** 0.5 * jnp.abs(origin.high)
    )
    is_known = (
        uncertainty.is_identified(directions, size, fit.kernel.dtype)
        & jnp.isfinite(directions).all(1)
        & (summary.status == 0)
        & (summary.df_resid > 0)
    )
    noise = summary.residual_std.astype(float).reshape(1, -1)
    error = jnp.hypot(mean_error, noise * sqrt_or_zero(variances.astype(float)).reshape(-1, 1))
    share = divide_or_zero(mean_error, error) ** 2
    freedom = jnp.minimum(
        1 / (share**2 / summary.df_inference + (1 - share) ** 2 / summary.df_resid),
        summary.df_resid,
    )
    both = (
        jnp.where(is_known[:, None], _mask_zero_errors(error, noise), jnp.nan),
        jnp.nan_to_num(freedom, nan=1),
    )
    return jnp.stack([fit.squeeze_targets(part.reshape(*variances.shape, -1)) for part in both], -1)
