"""Labels for clusters and folds, robust errors of 0, and intervals with few clusters."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from reference import make_problem, slope_along
from scipy import stats

import linreg_flax as lf

pytestmark = pytest.mark.slow

X8 = np.arange(8.0)[:, None]
Y8 = np.array([1.0, 3, 2, 6, 4, 9, 9, 7])
LETTERS = list("aabbccdd")
IDS = np.arange(8) // 2
LABELS = {
    "list of strings": LETTERS,
    "string array": np.array(LETTERS),
    "string column": np.array(LETTERS)[:, None],
    "pandas strings": pd.Series(LETTERS),
    "pandas frame": pd.DataFrame({"firm": LETTERS}),
    "pandas index": pd.Index(LETTERS),
    "pandas categorical": pd.Categorical(LETTERS, categories=list("zdcba")),
    "categorical series": pd.Series(LETTERS, dtype="category"),
    "polars strings": pl.Series(LETTERS),
    "polars categorical": pl.Series(LETTERS, dtype=pl.Categorical),
    "census tracts": 36061000100 + 100 * IDS,
    "adjacent 64-bit integers": np.uint64(2**63) + np.uint64(IDS),
    "floats": IDS / 2,
    "dates": np.datetime64("2024-01-01") + IDS.astype("m8[D]"),
    "mixed objects": ["a", "a", 1, 1, 2.5, 2.5, "1", "1"],
    "tuples": pd.Series([(firm, 2024) for firm in LETTERS]),
    "list of tuples": [(firm, 2024) for firm in LETTERS],
    "list of large integers": [5, 5, *(2**63 + int(index) for index in IDS[2:])],
    "polars struct": pl.DataFrame({"firm": LETTERS, "year": 2024}).to_struct(),
    "polars 128-bit integers": pl.Series(IDS, dtype=pl.Int128),
    "device array": jax.numpy.asarray(20240101 + IDS),
}


@pytest.mark.parametrize("name", LABELS)
def test_labels_of_any_type(name):
    summary = lf.summarize(X8, Y8, cov="cluster", groups=LABELS[name])
    assert_allclose(summary.stderr, [0.376341, 0.143337], rtol=1e-5)
    expected = np.mean(
        [
            (
                np.polyval(np.polyfit(X8[i != IDS, 0], Y8[i != IDS], 1), X8[i == IDS, 0])
                - Y8[i == IDS]
            )
            ** 2
            for i in range(4)
        ]
    )
    assert_allclose(lf.fit_ridge_cv(X8, Y8, [0], folds=LABELS[name]).errors, [expected], rtol=1e-5)
    assert_allclose(lf.fit_lasso_cv(X8, Y8, [0], folds=LABELS[name]).errors, [expected], rtol=1e-5)


@pytest.mark.parametrize(
    "labels",
    [
        [*LETTERS[:7], None],
        [*LETTERS[:7], np.nan],
        np.array([*LETTERS[:7], pd.NA], object),
        pd.Series([*LETTERS[:7], None], dtype="category"),
        pd.Series([*IDS[:7], None], dtype="Int64"),
        pl.Series([*LETTERS[:7], None]),
        np.r_[IDS[:7], np.nan],
        np.r_[IDS[:7], -1],
        np.r_[IDS[:7], -1].astype(object),
        pd.array([*(2**60 + IDS[:7]), None], "Int64"),
        np.ma.array(IDS, mask=np.arange(8) == 7),
        np.r_[np.datetime64("2024-01-01") + IDS[:7].astype("m8[D]"), np.datetime64("NaT", "D")],
    ],
)
def test_a_missing_or_negative_label_is_refused_unless_its_row_has_no_weight(labels):
    with pytest.raises(ValueError, match=r"groups holds .* at row 7"):
        lf.summarize(X8, Y8, cov="cluster", groups=labels)
    with pytest.raises(ValueError, match=r"folds holds .* at row 7"):
        lf.fit_ridge_cv(X8, Y8, [0], folds=labels)
    summary = lf.summarize(X8, Y8, cov="cluster", groups=labels, weights=np.arange(8) < 7)
    model = sm.OLS(Y8[:7], sm.add_constant(X8[:7]))
    expected = model.fit(cov_type="cluster", cov_kwds={"groups": IDS[:7]})
    assert_allclose(summary.stderr, expected.bse, rtol=1e-5)


def test_dates_as_ids():
    X, y = make_problem(0, 600, 2)
    dates = 20240101 + np.arange(600) // 60
    for cross_validate in (lf.fit_ridge_cv, lf.fit_lasso_cv):
        expected = cross_validate(X, y, [0.1], folds=10).errors
        assert_allclose(cross_validate(X, y, [0.1], folds=dates).errors, expected)
    with pytest.raises(ValueError, match=r"id 20240110.*numpy\.unique.*num_groups"):
        lf.sufficient_stats(X, y, groups=dates)
    assert lf.sufficient_stats(X, y, groups=dates % 10_000).count[101:].tolist() == [60] * 10


@pytest.mark.parametrize("cluster_count, row_count", [(2, 8), (12, 240)])
def test_a_dummy_for_each_cluster_has_no_test(dtype, cluster_count, row_count):
    ids = np.arange(row_count) * cluster_count // row_count
    X = np.eye(cluster_count, dtype=dtype)[ids, 1:]
    for seed, offset in enumerate([0, 0, 1e3]):
        y = (offset + np.random.default_rng(seed).normal(size=row_count)).astype(dtype)
        summary = lf.summarize(X, y, cov="cluster", groups=ids)
        assert not summary.stderr.any() and not summary.covariance.any()
        tests = summary.tvalue, summary.pvalue, summary.conf_int(), summary.f_pvalue
        assert all(np.isnan(values).all() for values in tests)
        assert np.isnan(summary.predict_interval(X, mean=True)).all()
        assert np.isfinite(summary.predict_interval(X)).all()
        assert "their robust variance is 0" in str(summary)


@pytest.mark.parametrize(
    "options", [{"cov": "HC1"}, {"cov": "cluster", "groups": np.arange(40) % 8}]
)
def test_only_the_terms_with_zero_variance_lose_their_test(options):
    X, y = make_problem(0, 40, 3)
    X[0] = 0
    X[:, 2] = np.arange(40) == 0
    summary = lf.summarize(X, y, use_bias=False, **options)
    keywords = {"groups": options["groups"]} if "groups" in options else None
    expected = sm.OLS(np.float64(y), np.float64(X)).fit(cov_type=options["cov"], cov_kwds=keywords)
    assert_allclose(summary.tvalue[:2], expected.tvalues[:2], rtol=1e-5)
    assert summary.stderr[2] == 0 and np.isnan(summary.tvalue[2])


def compute_expected_intervals(X, y, ids, query, mean):
    fit = sm.OLS(y, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": ids})
    design = np.c_[np.ones(len(query)), query]
    mean_variance = ((design @ fit.cov_params()) * design).sum(1)
    noise_variance = 0 if mean else fit.scale
    variance = mean_variance + noise_variance
    freedom = variance**2 / (mean_variance**2 / ids.max() + noise_variance**2 / fit.df_resid)
    half_width = stats.t.ppf(0.975, np.minimum(freedom, fit.df_resid)) * variance**0.5
    return (design @ fit.params)[:, None] + np.outer(half_width, [-1, 1])


@pytest.mark.parametrize("mean", [True, False])
def test_intervals_use_the_degrees_of_freedom_of_their_variance(mean):
    X, y = make_problem(0, 90, 1, dtype=np.float64)
    ids = np.arange(90) % 3
    y += ids * X[:, 0]
    query = np.array([[0.0], [1], [3], [100]])

    def compute_intervals(y):
        return lf.summarize(X, y, cov="cluster", groups=ids).predict_interval(query, mean=mean)

    def compute_expected(y):
        return compute_expected_intervals(X, y, ids, query, mean)

    assert_allclose(compute_intervals(y), compute_expected(y), rtol=1e-5)
    direction = np.float32(np.sin(np.arange(90) ** 2))
    value, tangent = jax.jit(lambda y: jax.jvp(compute_intervals, (y,), (direction,)))(y)
    assert_allclose(value, compute_expected(y), rtol=1e-5)
    assert_allclose(tangent, slope_along(compute_expected, [y], [np.float64(direction)]), rtol=1e-3)


def test_an_empty_x_shows_the_call_for_the_error_of_a_mean():
    with pytest.raises(ValueError, match=r"numpy\.ones\(\(8, 1\)\) with use_bias=False"):
        lf.summarize(np.empty((8, 0)), Y8, cov="HAC", lags=2)
    summary = lf.summarize(np.ones((8, 1)), Y8, use_bias=False, cov="HAC", lags=2)
    assert_allclose(summary.stderr, [1.371], atol=1e-3)
