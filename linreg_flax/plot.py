"""Pictures of fits. They need the `plot` extra.

Each function draws on the axes that it is given, or on new ones, and returns them. With several
targets, `target` picks one.
"""

from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, LogNorm
from matplotlib.ticker import MaxNLocator, ScalarFormatter

import linreg_flax as lf

# Past this many points, dots hide one another and draw slowly, so their density is drawn instead.
MAX_POINTS = 5000
DENSITY_BINS = 120
TREND_BINS = 20
CURVE_POINTS = 400
MAX_NAMED_LINES = 10
# In a longer run, the first few epochs hold most of the change, and need a log scale to be seen.
MAX_LINEAR_EPOCHS = 100
DATA = "tab:blue"
MODEL = "tab:orange"
GUIDE = "0.4"
_DENSITY = LinearSegmentedColormap.from_list("density", ["#b5d3ea", "#08306b"])


def loss_history(fit: lf.Fit, *, ax: Axes | None = None) -> Axes:
    """The objective after each epoch of `fit_sgd`."""
    return _plot_history(fit, "loss", ax)


def learning_rate_history(fit: lf.Fit, *, ax: Axes | None = None) -> Axes:
    """The learning rate at the start of each epoch of `fit_sgd`."""
    return _plot_history(fit, "learning_rate", ax)


def fitted_curve(
    fit: lf.Fit,
    x: Any,
    y: Any,
    *,
    features: Callable[[np.ndarray], Any] | None = None,
    target: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """The fit as a curve over one variable x, with the data behind it.

    `features` maps x of shape (m, 1) to the columns that were fitted. By default those are taken
    to be `polynomial_features` of x.
    """
    values = np.asarray(x, float)
    d = len(fit.feature_names)
    if values.size != len(values):
        raise ValueError(f"x has shape {values.shape}, but a curve needs a single variable.")
    grid = np.linspace(np.nanmin(values), np.nanmax(values), CURVE_POINTS)[:, None]
    if ax is not None and ax.get_xscale() == "log" and (values > 0).any():
        grid = np.geomspace(values[values > 0].min(), grid.max(), CURVE_POINTS)[:, None]
    if features is not None:
        columns = features(grid)
    else:
        columns = grid if d == 1 else lf.polynomial_features(grid, d)
    ax = ax or _create_axes()[0]
    _draw_scatter(ax, values.ravel(), _select_target(y, fit, target))
    curve = _select_target(fit.predict(columns), fit, target)
    ax.plot(grid, curve, color=f"C{len(ax.lines) + 1}", linewidth=2)  # C0 is the data's.
    name = next(iter(getattr(x, "columns", [getattr(x, "name", None)])))
    return _label_axes(ax, str(name or fit.feature_names[0]), fit.target_names[target])


def predicted_vs_actual(
    fit: lf.Fit, X: Any, y: Any, *, target: int = 0, ax: Axes | None = None
) -> Axes:
    """Predictions against the truth. A perfect fit lies on the diagonal."""
    actual = _select_target(y, fit, target)
    name = fit.target_names[target]
    ax = ax or _create_axes()[0]
    _draw_scatter(ax, actual, _select_target(fit.predict(X), fit, target))
    _draw_diagonal(ax, actual)
    return _label_axes(ax, f"actual {name}", f"predicted {name}")


def ridge_path(
    cv: lf.RidgeCV, *, target: int = 0, axes: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """On two axes, the coefficients and the held-out error against the ridge penalty."""
    return _plot_path(cv, "ridge", target, axes)


def lasso_path(
    cv: lf.LassoCV, *, target: int = 0, axes: Sequence[Axes] | None = None
) -> Sequence[Axes]:
    """On two axes, the coefficients and the held-out error against the lasso penalty."""
    return _plot_path(cv, "lasso", target, axes)


def _plot_path(cv: Any, kind: str, target: int, axes: Sequence[Axes] | None) -> Sequence[Axes]:
    """The error drawn is the one that chose the penalty: the target's own, or the mean."""
    if not hasattr(cv, kind):
        raise TypeError(f"cv must come from fit_{kind}_cv, but it is a {type(cv).__name__}.")
    penalties = np.asarray(getattr(cv, f"{kind}s"))
    chosen = np.asarray(getattr(cv, kind))
    errors = np.reshape(np.asarray(cv.errors), (len(penalties), -1))
    errors = errors[:, target] if chosen.ndim else errors.mean(1)
    best = float(chosen[target] if chosen.ndim else chosen)
    order = np.argsort(penalties)
    penalties = penalties[order]
    names = cv.fit.feature_names
    path = np.asarray(cv.coef_path).reshape(len(order), len(names), -1)[order, :, target]
    largest = np.argsort(-np.abs(path).max(0))[: max(path.any(0).sum(), 1)]
    named = np.sort(largest[:MAX_NAMED_LINES])
    axes = _create_axes(1, 2) if axes is None else axes
    path_ax, error_ax = np.ravel(np.array(axes))
    if len(largest) > len(named):
        path_ax.plot(penalties, path[:, largest[len(named) :]], color="0.8", linewidth=0.5)
    legend = path_ax.legend(
        path_ax.plot(penalties, path[:, named]), ["."] * len(named), fontsize="small"
    )
    for entry, j in zip(legend.get_texts(), named, strict=True):
        entry.set(text=names[j], parse_math=False)  # Set afterwards, a name may start with "_".
    error_ax.plot(penalties, errors[order], ".-")
    error_ax.set_title(f"best {kind}: {best:.3g}")
    for ax, label in ((path_ax, "coefficient"), (error_ax, "held-out MSE")):
        if penalties[0] == 0 < penalties[-1]:
            ax.set_xscale("symlog", linthresh=penalties[penalties > 0][0])
            ax.set_xlim(left=0, auto=None)
        elif penalties[0] > 0:
            _prefer_log(ax, "x")
        ax.axvline(best, color=GUIDE, linestyle="--")
        _label_axes(ax, kind, label)
    return axes


def residual_diagnostics(
    fit: lf.Fit,
    X: Any,
    y: Any,
    *,
    weights: Any = None,
    target: int = 0,
    axes: Sequence[Axes] | None = None,
) -> Sequence[Axes]:
    """On four axes, checks of linearity, equal variance, independence and normality.

    Where the assumptions hold, the first three trends are flat and the last follows its line.
    """
    fitted = _select_target(fit.predict(X), fit, target)
    w = np.ones(len(fitted)) if weights is None else np.asarray(weights, float).ravel()
    residual = np.sqrt(w) * (_select_target(y, fit, target) - fitted)
    observed = (w > 0) & np.isfinite(residual)
    fitted = fitted[observed]
    residual = residual[observed]
    z = residual / (residual.std() or 1)
    name = f"predicted {fit.target_names[target]}"
    panels = [
        ("Linearity", fitted, residual, name, "residual"),
        ("Equal variance", fitted, np.sqrt(np.abs(z)), name, "√|standardised residual|"),
        ("Independence", z[:-1], z[1:], "previous row's standardised residual", "this row's"),
    ]
    axes = _create_axes(2, 2) if axes is None else axes
    *trend_axes, normal_ax = np.ravel(np.array(axes))
    for ax, (title, x_values, y_values, *labels) in zip(trend_axes, panels, strict=True):
        _draw_scatter(ax, x_values, y_values)
        _draw_trend(ax, x_values, y_values)
        _label_axes(ax, *labels).set_title(title)

    # Ranks thin out towards the middle, so that every extreme point is drawn.
    ranks = np.unique(np.geomspace(1, (len(z) + 1) // 2, 300).astype(int) - 1)
    ranks = np.union1d(ranks, len(z) - 1 - ranks)
    expected = [NormalDist().inv_cdf((rank + 0.5) / len(z)) for rank in ranks]
    normal_ax.plot(expected, np.sort(z)[ranks], ".", color=DATA, markersize=4)
    _draw_diagonal(normal_ax, np.array(expected))
    _label_axes(normal_ax, "normal quantile", "standardised residual").set_title("Normality")
    return axes


def _create_axes(rows: int = 1, columns: int = 1) -> Any:
    size = 5.2 * columns, 3.8 * rows
    return plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)[1].ravel()


def _label_axes(ax: Axes, x_label: str, y_label: str) -> Axes:
    """Column names are text: a "$" in one starts no formula."""
    ax.set_xlabel(x_label, parse_math=False)
    ax.set_ylabel(y_label, parse_math=False)
    return ax


def _draw_diagonal(ax: Axes, x: np.ndarray) -> None:
    """The line y = x over these values. Drawn through many of them, it is right on any scale."""
    points = np.quantile(x[np.isfinite(x)], np.linspace(0, 1, CURVE_POINTS))
    ax.plot(points, points, color=MODEL)


def _prefer_log(ax: Axes, axis: str) -> None:
    """Keep a scale that the caller chose, and hide nothing that these or shared axes show."""
    sharing = getattr(ax, f"get_shared_{axis}_axes")().get_siblings(ax)
    is_positive = all(getattr(other.dataLim, f"{axis}0") > 0 for other in sharing)
    if is_positive and getattr(ax, f"get_{axis}scale")() == "linear":
        getattr(ax, f"set_{axis}scale")("log")


def _select_target(values: Any, fit: lf.Fit, target: int) -> np.ndarray:
    if set(fit.target_names) <= set(getattr(values, "columns", ())):
        values = values[fit.target_names]
    return np.asarray(values, float).reshape(-1, len(fit.target_names))[:, target]


def _plot_history(fit: lf.Fit, field: str, ax: Axes | None) -> Axes:
    if fit.history is None:
        raise ValueError("This fit has no history. Only fit_sgd records one.")
    values = np.asarray(getattr(fit.history, field))[: int(fit.history.epochs)]
    ax = ax or _create_axes()[0]
    ax.plot(np.arange(1, len(values) + 1), values, ".-" if len(values) < 50 else "-")
    if len(values) > MAX_LINEAR_EPOCHS:
        _prefer_log(ax, "x")
    if 0 < 10 * values.min() < values.max():
        _prefer_log(ax, "y")
    if ax.get_xscale() == "linear":
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    if isinstance(formatter := ax.yaxis.get_major_formatter(), ScalarFormatter):
        formatter.set_useOffset(False)
    return _label_axes(ax, "epoch", field.replace("_", " "))


def _draw_scatter(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    if len(x) != len(y):
        raise ValueError(f"X has {len(x)} rows and y has {len(y)}, but they must match.")
    if isinstance(locator := ax.xaxis.get_major_locator(), MaxNLocator):
        locator.set_params(nbins=6)
    if len(x) <= MAX_POINTS:
        ax.scatter(x, y, s=12, color=DATA, alpha=0.5, linewidths=0)
        return
    # Bins are even on the page, whatever the scales. A log scale has no place for what is below 0.
    scales = ax.xaxis.get_transform(), ax.yaxis.get_transform()
    shown = np.isfinite(x) & np.isfinite(y)
    shown &= ((x > 0) | (ax.get_xscale() != "log")) & ((y > 0) | (ax.get_yscale() != "log"))
    positions = [scale.transform(v[shown]) for scale, v in zip(scales, (x, y), strict=True)]
    counts, *edges = np.histogram2d(positions[0], positions[1], DENSITY_BINS)
    edges = [scale.inverted().transform(e) for scale, e in zip(scales, edges, strict=True)]
    ax.use_sticky_edges = False
    ax.pcolormesh(*edges, counts.T, norm=LogNorm(), cmap=_DENSITY, rasterized=True)


def _draw_trend(ax: Axes, x: np.ndarray, y: np.ndarray) -> None:
    """The mean of y in bins of x that hold equally many points."""
    bins = min(TREND_BINS, len(x) // 20)
    if bins > 1:
        groups = np.array_split(np.argsort(x), bins)
        ax.plot([x[g].mean() for g in groups], [y[g].mean() for g in groups], color=MODEL)
