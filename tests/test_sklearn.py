"""The scikit-learn estimator."""

import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import make_problem, some_weights
from scipy.optimize import nnls
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from sklearn.utils.validation import check_is_fitted

import linreg_flax as lf
from linreg_flax.sklearn import LinearRegressor


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("positive", [False, True])
def test_scikit_learns_own_checks(positive):
    results = check_estimator(LinearRegressor(positive=positive), on_fail=None)
    unpassed = {r["check_name"]: r["exception"] for r in results if r["status"] != "passed"}
    unpassed.pop("check_array_api_input", None)  # Skipped unless SCIPY_ARRAY_API is set.
    assert len(results) > 40 and not unpassed


@pytest.mark.slow
@pytest.mark.parametrize("k", [None, 2])
@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("solver, allowed", [("closed_form", 1e-12), ("sgd", 2e-3)])
def test_alpha_and_float64_are_as_in_ridge(k, fit_intercept, solver, allowed):
    X, y = make_problem(k=k, dtype=np.float64)
    w = some_weights(0, 60, np.float64)
    ours = LinearRegressor(30.0, solver=solver, fit_intercept=fit_intercept).fit(X, y, w)
    theirs = Ridge(30.0, fit_intercept=fit_intercept).fit(X, y, w)
    assert not jax.config.jax_enable_x64
    assert ours.coef_.shape == theirs.coef_.shape
    assert_allclose(ours.coef_, theirs.coef_, atol=allowed)
    assert_allclose(ours.intercept_, theirs.intercept_, atol=allowed)
    assert_allclose(ours.predict(X), theirs.predict(X), atol=5 * allowed)


def test_in_a_pipeline_a_search_and_a_pickle():
    X, y = make_problem(dtype=np.float64, noise=4)
    X = pd.DataFrame(X, columns=list("abc"))
    ours, theirs = (
        GridSearchCV(
            make_pipeline(StandardScaler(), model),
            {f"{type(model).__name__.lower()}__alpha": [0.1, 10, 1000]},
        ).fit(X, y)
        for model in (LinearRegressor(), Ridge())
    )
    scores = [search.cv_results_["mean_test_score"] for search in (ours, theirs)]
    assert_allclose(*scores, atol=1e-10)
    assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(X), ours.predict(X))


@pytest.mark.parametrize(
    "setting",
    [{"alpha": -1}, {"alpha": [1, 2]}, {"solver": "qr"}, {"positive": True, "solver": "sgd"}],
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        LinearRegressor(**setting).fit(*make_problem())


def test_column_names_reach_the_fit_and_the_errors():
    frame = pd.DataFrame({"a": [0.0, 1, 2], "b": [0.0, 0, 1]})
    assert LinearRegressor().fit(frame, [1, 3, 8]).fit_.equation() == "y = 1.00 + 2.00*a + 3.00*b"
    for column in (["x", "y", "z"], [1, np.nan, 2]):
        with pytest.raises((TypeError, ValueError), match="column 'c'"):
            LinearRegressor().fit(frame.assign(c=column), [1, 3, 8])


@pytest.mark.slow
@pytest.mark.parametrize("first", ["fit", "partial_fit"])
@pytest.mark.parametrize("k, fit_intercept", [(None, True), (2, False)])
def test_partial_fit_gives_the_fit_to_all_rows_so_far(first, k, fit_intercept):
    X, y = make_problem(k=k, dtype=np.float64)
    w = some_weights(0, 60, np.float64)
    ours = getattr(LinearRegressor(30.0, fit_intercept=fit_intercept), first)(
        X[:20], y[:20], w[:20]
    )
    for end in (40, 60):
        ours = pickle.loads(pickle.dumps(ours))
        ours.partial_fit(*(part[end - 20 : end] for part in (X, y, w)))
        theirs = Ridge(30.0, fit_intercept=fit_intercept).fit(X[:end], y[:end], w[:end])
        assert_allclose(ours.coef_, theirs.coef_, atol=1e-12)
        assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-11)
    assert ours.fit(X[:20], y[:20], w[:20]).stats_.count == (w[:20] > 0).sum()


def test_a_bad_chunk_is_not_added_and_a_float32_one_is():
    X, y = make_problem(dtype=np.float32)
    ours = LinearRegressor().partial_fit(np.float64(X[:20]), y[:20])
    with pytest.raises(ValueError, match="NaN"):
        ours.partial_fit(X[:20] * np.nan, y[:20])
    ours.partial_fit(X[20:40], y[20:40])
    assert_allclose(ours.coef_, Ridge(0).fit(np.float64(X[:40]), y[:40]).coef_, atol=1e-6)


def test_partial_fit_never_forgets_rows_in_silence():
    X, y = make_problem(n=2, dtype=np.float64)
    with pytest.raises(ValueError, match="cannot continue"):
        LinearRegressor().fit(X, y).partial_fit(X, y)
    assert not hasattr(LinearRegressor(positive=True), "partial_fit")
    assert not hasattr(LinearRegressor(solver="sgd"), "partial_fit")


@pytest.mark.parametrize("alpha", [0.0, 30.0])
def test_positive(alpha):
    X, y = make_problem(2, dtype=np.float64)
    rows = np.r_[X - X.mean(0), alpha**0.5 * np.eye(3)]
    expected = nnls(rows, np.r_[y - y.mean(), 0, 0, 0])[0]
    ours = LinearRegressor(alpha, positive=True).fit(X, y)
    assert 0 < np.count_nonzero(expected) < 3
    assert_allclose(ours.coef_, expected, rtol=1e-10)
    assert_allclose(ours.intercept_, y.mean() - X.mean(0) @ expected)


@pytest.mark.parametrize("was_fitted", [False, True])
def test_a_failed_fit_leaves_it_unfitted(was_fitted):
    X, y = make_problem(dtype=np.float64)
    model = LinearRegressor().fit(X, y) if was_fitted else LinearRegressor()
    with pytest.raises(ValueError, match="NaN"):
        model.fit(X * np.nan, y)
    for use in (lambda: model.predict(X), lambda: check_is_fitted(model)):
        with pytest.raises(NotFittedError):
            use()
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize("category", [ConvergenceWarning, lf.ConvergenceWarning])
def test_either_librarys_filter_catches_the_warning(category):
    model = LinearRegressor(solver="sgd", learning_rate=1e-9)
    data = make_problem(dtype=np.float64)
    with pytest.warns(category, match="not converged"):
        model.fit(*data)
    with warnings.catch_warnings():  # Any other warning is an error here.
        warnings.simplefilter("ignore", category)
        assert model.fit(*data).fit_.status == lf.Status.NOT_CONVERGED


def test_a_first_batch_of_weight_zero_changes_nothing():
    X, y = make_problem(dtype=np.float64)
    model = LinearRegressor(1.0).partial_fit(X, -y, np.zeros(60))
    with pytest.raises(NotFittedError):
        model.predict(X)
    assert_allclose(model.partial_fit(X, y).coef_, Ridge(1.0).fit(X, y).coef_, atol=1e-12)
