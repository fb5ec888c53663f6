"""What the pictures draw."""

from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose
from reference import X4, Y4, compute_predictions, least_squares, make_problem

import linreg_flax as lf
from linreg_flax import plot


@pytest.fixture(autouse=True)
def _close_figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_histories_are_drawn_on_the_given_axes():
    fit = lf.fit_sgd(X4, Y4, learning_rate=0.4, decay=0.1, epochs=20)
    ax = plt.subplots()[1]
    assert plot.learning_rate_history(fit, ax=ax) is ax
    assert_allclose(ax.lines[0].get_ydata(), 0.4 / (1 + 0.1 * np.arange(20)), rtol=1e-6)
    assert_allclose(plot.loss_history(fit).lines[0].get_ydata()[-1], 0.45, rtol=1e-4)
    with pytest.raises(ValueError, match="no history"):
        plot.loss_history(lf.fit_closed_form(X4, Y4))


def test_a_curve_follows_the_polynomial_or_the_given_features():
    x = np.linspace(-2, 2, 30)[:, None]
    fit = lf.fit_closed_form(np.c_[x, x**2], 1 + x**2)
    across, up = plot.fitted_curve(fit, x, 1 + x**2).lines[0].get_data()
    assert_allclose(up, 1 + across**2, atol=1e-5)
    fit = lf.fit_closed_form(np.sin(x), 3 * np.sin(x))
    across, up = plot.fitted_curve(fit, x, 3 * np.sin(x), features=np.sin).lines[0].get_data()
    assert_allclose(up, 3 * np.sin(across), atol=1e-5)


def test_predictions_and_residuals_of_one_target_among_several():
    X, y = make_problem(k=2)
    fit = lf.fit_closed_form(X, y)
    expected = compute_predictions(X, y)[:, 1]
    dots = plot.predicted_vs_actual(fit, X, y, target=1).collections[0].get_offsets()
    assert_allclose(dots, np.c_[y[:, 1], expected], atol=1e-5)
    axes = plot.residual_diagnostics(fit, X, y, target=1)
    assert_allclose(axes[0].collections[0].get_offsets()[:, 1], y[:, 1] - expected, atol=1e-5)
    titles = ["Linearity", "Equal variance", "Independence", "Normality"]
    assert [ax.get_title() for ax in axes] == titles


def test_the_ridge_path_is_drawn_in_order():
    X, y = make_problem()
    path, error = plot.ridge_path(lf.fit_ridge_cv(X, y, [1, 0, 0.1]))
    assert_allclose(error.lines[0].get_xdata(), [0, 0.1, 1])
    expected = [least_squares(X, y, ridge)[0][0] for ridge in (0, 0.1, 1)]
    assert_allclose(path.lines[0].get_ydata(), expected, atol=1e-5)


@pytest.mark.parametrize("library", [pd, pl])
def test_column_names_stay_text(library):
    names = "_$\\x in $", "cost $\\y$"
    frame = library.DataFrame(dict(zip(names, (X4[:, 0], Y4), strict=True)))
    X = frame[[names[0]]]
    y = frame[names[1]]
    cv = lf.fit_ridge_cv(X, y, [0.1, 1])
    curve = plot.fitted_curve(cv.fit, X, y)
    path = plot.ridge_path(cv)[0]
    others = plot.predicted_vs_actual(cv.fit, X, y), plot.residual_diagnostics(cv.fit, X, y)[0]
    for ax in (curve, path, *others):
        ax.figure.canvas.draw()  # As formulas, these names would raise here.
    assert (curve.get_xlabel(), curve.get_ylabel()) == names
    assert path.get_legend().get_texts()[0].get_text() == names[0]


def test_a_million_rows_become_a_density_of_all_of_them():
    X, y = make_problem(0, 1_000_000, 1)
    *clouds, normal = plot.residual_diagnostics(lf.fit_closed_form(X, y), X, y)
    assert [ax.collections[0].get_array().sum() for ax in clouds] == [10**6, 10**6, 10**6 - 1]
    assert len(normal.lines[0].get_xdata()) < 1000


@pytest.mark.slow
def test_the_lasso_path_names_the_columns_that_enter():
    X = np.array([[1, 1, 1], [-1, 1, -1], [1, -1, -1], [-1, -1, 1]] * 5, np.float32)
    cv = lf.fit_lasso_cv(X, X @ np.float32([3, 0, 1]), [4, 0.5, 1])
    path, error = plot.lasso_path(cv)
    assert [text.get_text() for text in path.get_legend().get_texts()] == ["x1", "x3"]
    assert_allclose(path.lines[0].get_xydata(), [[0.5, 2.75], [1, 2.5], [4, 1]], rtol=1e-6)
    assert_allclose(error.lines[0].get_ydata(), [0.125, 0.5, 5], rtol=1e-6)
    assert (error.get_title(), error.get_ylabel()) == ("best lasso: 0.5", "held-out MSE")
    with pytest.raises(TypeError, match="fit_ridge_cv"):
        plot.ridge_path(cv)


def test_a_path_shows_the_error_that_chose_its_penalty():
    fit = lf.fit_closed_form(*make_problem(k=2))
    errors = np.array([[1.0, 4], [2, 3]])
    cv = SimpleNamespace(fit=fit, ridges=[1, 2], errors=errors, coef_path=np.ones((2, 3, 2)))
    for cv.ridge, shown, best in (([1, 2], [4, 3], 2), (1, [2.5, 2.5], 1)):
        curve, guide = plot.ridge_path(cv, target=1)[1].lines
        assert curve.get_ydata().tolist() == shown and guide.get_xdata()[0] == best


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["linear", "log", "symlog"])
def test_every_plot_draws_on_scaled_shared_and_used_axes(scale):
    X, y = make_problem()
    x = np.abs(X[:, :1])
    dense = np.tile(X, (100, 1))
    fit = lf.fit_closed_form(X, y)
    descent = lf.fit_sgd(X4, Y4, epochs=20)
    figure, axes = plt.subplots(2, 2, sharex=True, sharey=True)
    axes[0, 0].set(xscale=scale, yscale=scale)
    for _ in range(2):
        plot.loss_history(descent, ax=axes[0, 0])
        plot.learning_rate_history(descent, ax=axes[0, 1])
        plot.fitted_curve(lf.fit_closed_form(x, y), x, y, ax=axes[1, 0])
        plot.predicted_vs_actual(fit, X, y, ax=axes[1, 1])
        plot.predicted_vs_actual(fit, dense, np.tile(y, 100), ax=axes[1, 1])
        plot.residual_diagnostics(fit, X, y, axes=axes)
        plot.ridge_path(lf.fit_ridge_cv(X, y, [1, 0.01, 0.1]), axes=axes[0])
        plot.lasso_path(lf.fit_lasso_cv(X, y, [1, 0.01, 0.1]), axes=axes[1])
    figure.canvas.draw()
    assert plt.get_fignums() == [figure.number]
    assert_allclose(*axes[1, 1].lines[0].get_data())
    if scale != "linear":
        assert (axes[1, 1].get_xscale(), axes[1, 1].get_yscale()) == (scale, scale)


@pytest.mark.filterwarnings("ignore:fit_sgd has not converged")
def test_two_histories_or_curves_on_one_axis_differ_in_colour():
    fits = [lf.fit_sgd(X4, Y4, learning_rate=rate, decay=0.1, epochs=20) for rate in (0.1, 0.4)]
    history, curves = plt.subplots(1, 2)[1]
    history.set_yscale("log")
    for fit in fits:
        plot.loss_history(fit, ax=history)
        plot.fitted_curve(fit, X4, Y4, ax=curves)
    history.figure.canvas.draw()
    for ax in (history, curves):
        assert len({to_hex(line.get_color()) for line in ax.lines}) == 2


def test_a_log_scale_is_not_chosen_if_it_would_hide_earlier_lines():
    ax = plt.subplots()[1]
    ax.plot([-1, 2], [0, 1])
    used, fresh = plot.ridge_path(
        lf.fit_ridge_cv(*make_problem(), [1, 0.01, 0.1]), axes=[ax, plt.subplots()[1]]
    )
    assert (used.get_xscale(), fresh.get_xscale()) == ("linear", "log")
