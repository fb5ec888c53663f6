"""`summarize` against statsmodels."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from exact import Exact, back_substitute, compute_triangle
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from meshes import make_mesh
from numpy.testing import assert_allclose
from reference import X4, Y4, get_tolerance, make_problem, slope_along, some_weights
from scipy.stats import t as student_t
from test_differential import IS_DEEP, has_unit_leverage, on_every_family, parametrize_setups

import linreg_flax as lf

TYPES = ("float32", "float64")
IDS = np.random.default_rng(0).choice([0, 1, 2, 3, 5, 8, 9, 12], 40)
OPTIONS = {"cluster": {"groups": IDS}, "HAC": {"lags": 5}}


def compute_expected(X, y, w=None, use_bias=True, cov="classical", groups=None, lags=None):
    w = np.ones(len(X)) if w is None else np.float64(w)
    design = sm.add_constant(np.float64(X)) if use_bias else np.float64(X)
    model = sm.WLS(np.float64(y)[w > 0], design[w > 0], w[w > 0])
    options = {"maxlags": lags} if cov == "HAC" else None
    if cov == "cluster":
        options = {"groups": np.unique(groups[w > 0], return_inverse=True)[1]}
    return model.fit(cov_type=cov.replace("classical", "nonrobust"), cov_kwds=options, use_t=True)


def of_two_chunks(X, y, weights, use_bias=True, cov="classical"):
    first = np.arange(len(X)) < len(X) // 3
    a, b = (lf.sufficient_stats(X, y, weights=weights * part) for part in (first, ~first))
    return a.merge(b).summarize(use_bias=use_bias)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, use_bias, cov, summarize",
    [
        *itertools.product(TYPES, [True, False], ["classical", "HC1", "HC3"], [lf.summarize]),
        ("float32", True, "cluster", lf.summarize),
        ("float32", True, "HAC", lf.summarize),
        ("float32", True, "classical", of_two_chunks),
        ("float64", False, "cluster", lf.summarize),
        ("float64", False, "HAC", lf.summarize),
        ("float64", True, "classical", of_two_chunks),
        ("float32", False, "classical", of_two_chunks),
    ],
    indirect=["dtype"],
)
def test_equals_statsmodels(dtype, use_bias, cov, summarize):
    X, y = make_problem(0, 40, 3, k=2, dtype=dtype, noise=2, condition=20)
    X = X + 1
    w = 50 * some_weights(0, 40, dtype)
    # statsmodels loses digits to unequal scales, so it gets the columns before exact scaling.
    scale = np.array([1, 128, 1 / 128], dtype)
    ends = np.array([[1, -1], [1, 1]])
    per_term = np.r_[1, scale][1 - use_bias :]
    s = summarize(X * scale, y, weights=w, use_bias=use_bias, cov=cov, **OPTIONS.get(cov, {}))
    for j in range(2):
        expected = compute_expected(X, y[:, j], w, use_bias, cov, **OPTIONS.get(cov, {}))
        new = expected.get_prediction(expected.model.exog[:5], weights=np.full(5, 4.0))
        rows = X[w > 0][:5] * scale
        # statsmodels gives intervals `df_resid` even with clusters.
        intervals = new.conf_int(obs=True, alpha=0.2), new.conf_int()
        if cov == "cluster":
            df_mean = expected.df_resid_inference
            share = (new.se_mean / new.se_obs) ** 2
            df_total = 1 / (share**2 / df_mean + (1 - share) ** 2 / expected.df_resid)
            half_widths = (
                student_t.ppf(0.9, df_total.clip(max=expected.df_resid)) * new.se_obs,
                student_t.ppf(0.975, df_mean) * new.se_mean,
            )
            intervals = [new.predicted_mean[:, None] + np.outer(h, [-1, 1]) for h in half_widths]
        for got, want in [
            (s.estimate[:, j], expected.params / per_term),
            (s.stderr[:, j], expected.bse / per_term),
            (s.covariance[..., j], expected.cov_params() / np.outer(per_term, per_term)),
            (s.tvalue[:, j], expected.tvalues),
            (s.pvalue[:, j], expected.pvalues),
            (s.conf_int(0.9)[:, j], expected.conf_int(0.1) / per_term[:, None]),
            (s.r2[j], expected.rsquared),
            (s.adjusted_r2[j], expected.rsquared_adj),
            (s.fvalue[j], expected.fvalue),  # Only once this is read is their next one robust.
            (s.f_pvalue[j], expected.f_pvalue),
            (s.residual_std[j], expected.scale**0.5),
            (s.df_resid, expected.df_resid),
            (s.predict_interval(rows, 0.8, weights=4)[:, j], intervals[0]),
            # As sums and widths: one end is near 0, where statsmodels' own rounding shows.
            (np.asarray(s.predict_interval(rows, mean=True)[:, j]) @ ends, intervals[1] @ ends),
        ]:
            assert_allclose(got, want, rtol=100 * get_tolerance(dtype))


@pytest.mark.slow
def test_tails_and_quantiles_at_a_million_rows_under_jit():
    X, y = make_problem(0, 1_000_000, 2, noise=300)

    @jax.jit
    def compute_results(X, y):
        s = lf.summarize(X, y, cov="HC3")
        return s.pvalue, s.conf_int()

    pvalue, interval = compute_results(X, y)
    expected = compute_expected(X, y, cov="HC3")
    assert_allclose(pvalue, expected.pvalues, rtol=1e-3)
    assert_allclose(interval, expected.conf_int(), atol=1e-4)


def test_padding_is_not_data():
    X = np.r_[X4, X4 * np.nan]
    y = np.r_[Y4, Y4]
    s = lf.summarize(X, y, weights=[1, 1, 1, 1, 0, 0, 0, 0])
    assert_allclose(s.stderr[1], 0.424264, rtol=1e-5)


def test_offsets_and_extreme_scales():
    s = lf.summarize((np.float64(X4) + 1.7e9), Y4)
    assert_allclose(s.stderr[1], 0.424264, rtol=1e-5)
    assert_allclose(
        s.predict_interval([[1.7e9]]), lf.summarize(X4, Y4).predict_interval([[0]]), 1e-5
    )
    s = lf.summarize(X4 * np.float32(1e-25), Y4 * np.float32(1e-30))
    assert_allclose(s.stderr[1], 0.424264e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["classical", "HC3"])
@pytest.mark.parametrize(
    "extra, identified",
    [
        ("copy", [True, False, True, True, False]),
        ("constant", [False, True, True, True, False]),
        ("zero", [True, True, True, True, False]),
        ("other level", [False, True, True, False, False]),
    ],
)
def test_unidentified_terms_are_marked(cov, extra, identified):
    X, y = make_problem(0, 50, 3)
    X[:, 2] = X[:, 2] > 0
    column = {"copy": 1024 * X[:, 0], "constant": 0.1, "zero": 0, "other level": 1 - X[:, 2]}[extra]
    wider = np.float32(np.c_[X, np.broadcast_to(column, 50)])
    s = lf.summarize(wider, y, cov=cov)
    known = np.array(identified)
    assert s.identified.tolist() == identified
    for values in (s.stderr, s.tvalue, s.pvalue, s.conf_int()):
        assert np.isnan(values[~known]).all()
    assert_allclose(s.stderr[known], compute_expected(X, y, cov=cov).bse[known[:4]], rtol=1e-4)
    assert (np.isfinite(s.covariance) == np.outer(known, known)).all()
    assert str(s).count("not identified") == (~known).sum()
    assert np.isfinite(s.predict_interval(wider)).all()
    assert np.isnan(s.predict_interval(wider[0] + np.float32([0, 0, 0, 100]))).all()


def test_an_exact_fit_has_no_errors_to_give():
    s = lf.summarize(X4[:2], Y4[:2])
    assert np.isnan(s.stderr).all() and np.isnan(s.residual_std) and s.r2 == 1


@pytest.mark.slow
def test_stacked_summaries():
    X, y = make_problem(0, 30, 2, noise=2)
    w = np.stack([some_weights(0, 30), np.zeros(30, np.float32), some_weights(1, 30)])
    s = jax.vmap(lambda w: lf.summarize(X, y, weights=w))(w)
    assert np.isnan(s.stderr[1]).all()
    assert_allclose(s.pvalue[2], compute_expected(X, y, w[2]).pvalues, rtol=1e-3)
    assert_allclose(s.conf_int()[0], compute_expected(X, y, w[0]).conf_int(), atol=1e-4)

    stacked = jax.vmap(lambda w: lf.sufficient_stats(X, y, weights=w))(w).summarize()
    assert stacked.status.tolist() == [0, lf.Status.NO_DATA, 0]
    assert_allclose(stacked.pvalue, s.pvalue, rtol=1e-4)
    assert_allclose(stacked.covariance[2], compute_expected(X, y, w[2]).cov_params(), rtol=1e-4)
    assert np.isnan(stacked.covariance[1]).all()


def test_the_table():
    s = lf.summarize(pd.DataFrame({"{cost} $": X4[:, 0]}), pd.Series(Y4, name="sales"))
    assert str(s).splitlines() == [
        "Least squares for sales: 4 observations, classical errors",
        "           estimate  std err       t        p   [2.5%  97.5%]",
        "intercept    0.7000   0.7937  0.8819   0.4708  -2.715   4.115",
        "{cost} $      2.200   0.4243   5.185  0.03524  0.3745   4.025",
        "R² 0.9308, adjusted 0.8962. Residual std 0.9487.",
        "F 26.89 on 1 and 2 degrees of freedom, p = 0.03524.",
    ]


def test_bad_options():
    with pytest.raises(ValueError, match="cov must be one of"):
        lf.summarize(X4, Y4, cov="HC2")
    with pytest.raises(ValueError, match="more rows than columns"):
        lf.summarize(np.eye(2, 3), [1, 2])
    with pytest.raises(ValueError, match="level must be between 0 and 1"):
        lf.summarize(X4, Y4).conf_int(95)


def two_targets():
    """The shapes of `test_equals_statsmodels`, and so its programs."""
    return *make_problem(1, 40, 3, k=2, noise=2), some_weights(1, 40)


def assert_agrees(s, X, y, w, **options):
    for j in range(y.shape[1]):
        expected = compute_expected(X, y[:, j], w, **options)
        assert_allclose(s.stderr[:, j], expected.bse, rtol=1e-5)
        assert_allclose(s.fvalue[j], expected.fvalue, rtol=1e-4)


def test_bad_clusters_and_lags():
    X, y, w = two_targets()
    for options, message in [
        (dict(groups=IDS), "groups is for cov='cluster', but cov is 'classical'"),
        (dict(cov="HAC", lags=1, num_groups=3), "num_groups is for cov='cluster'"),
        (dict(cov="cluster", groups=IDS, lags=0), "lags is for cov='HAC'"),
        (dict(cov="cluster"), "needs groups"),
        (dict(cov="HAC"), "needs lags"),
        (dict(cov="HAC", lags=-1), "lags must be from 0"),
        (dict(cov="cluster", groups=IDS, num_groups=12), "groups holds 12 at row"),
        (dict(cov="cluster", groups=np.where(w > 0, 3, IDS)), "one cluster"),
    ]:
        with pytest.raises(ValueError, match=message):
            lf.summarize(X, y, weights=w, **options)
    for lags in (1.5, True, [1]):
        with pytest.raises(TypeError, match="lags must be one integer"):
            lf.summarize(X, y, cov="HAC", lags=lags)


def test_masked_rows_belong_to_no_cluster_and_make_no_gap():
    X, y, w = two_targets()
    w[IDS == 2] = 0
    X[w == 0], ids = np.nan, np.where((w > 0) | (IDS == 2), IDS, -7)
    s = lf.summarize(X, y, weights=w, cov="cluster", groups=ids)
    assert_agrees(s, X, y, w, cov="cluster", groups=ids)
    assert s.df_inference == 6 and float(s.df_resid) == (w > 0).sum() - 4
    for lags in (0, 1, 15):
        s = lf.summarize(X, y, weights=w, cov="HAC", lags=lags)
        assert_agrees(s, X, y, w, cov="HAC", lags=lags)


def test_frames_with_dates_for_ids():
    X, y, w = two_targets()
    X = pd.DataFrame(X, columns=list("abc"))
    ids = pd.Series(2_000_000_000 + 1000 * IDS)
    s = lf.summarize(X, y, weights=w, cov="cluster", groups=ids)
    assert_agrees(s, X, y, w, cov="cluster", groups=IDS)
    assert "32 observations in 8 clusters, cluster errors" in str(s) and "on 3 and 7" in str(s)
    with pytest.raises(ValueError, match="another order"):
        lf.summarize(X, y, cov="cluster", groups=ids[::-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "cov, name, good, bad",
    [
        ("cluster", "groups", [IDS, IDS % 4], [0 * IDS, IDS - 1, IDS + 1]),
        ("HAC", "lags", [5, 31, 100], [-1]),
    ],
)
def test_traced_settings_and_gradients(cov, name, good, bad):
    """Members share the data, so a failed one's NaN would reach every gradient."""
    X, y = make_problem(2, 40, 3, noise=2)
    w = some_weights(2, 40)
    more = {"num_groups": 13} if cov == "cluster" else {}
    compute_score = lambda stderr, covariance, f: stderr.sum() + covariance.sum() + f**0.1  # noqa: E731

    def compute_actual(X, y, w):
        def get_element(value):
            s = lf.summarize(X, y, weights=w, cov=cov, **{name: value}, **more)
            return jnp.where(
                s.status == 0, compute_score(s.stderr, s.covariance, s.fvalue), 0
            ), s.status

        values, status = jax.vmap(get_element)(np.array(good + bad, np.int32))
        return values.sum(), status

    def compute_reference(*point):
        fits = [compute_expected(*point, cov=cov, **{name: value}) for value in good]
        return sum(compute_score(fit.bse, fit.cov_params(), fit.fvalue) for fit in fits)

    (value, status), gradient = jax.jit(
        jax.value_and_grad(compute_actual, (0, 1, 2), has_aux=True)
    )(X, y, w)
    assert status.tolist() == [0] * len(good) + [lf.Status.INVALID_SETTING] * len(bad)
    assert_allclose(value, compute_reference(X, y, w), rtol=1e-5)
    assert_gradient(gradient, compute_reference, (X, y, w))


def assert_gradient(gradient, function, point):
    """Along one direction in each of X, y and the positive weights."""
    point = list(map(np.float64, point))
    rng = np.random.default_rng(0)
    for i, part in enumerate(gradient):
        direction = [rng.normal(size=p.shape) * (p != 0) * (i == j) for j, p in enumerate(point)]
        expected = slope_along(function, point, direction, step=1e-5)
        assert_allclose(np.sum(np.float64(part) * direction[i]), expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("use_bias", [True, False])
def test_gradients_through_stored_moments(use_bias):
    X, y = make_problem(2, 40, 3, noise=2)
    point = X + 1, y, some_weights(2, 40)

    def compute_actual(X, y, w):
        both = jax.vmap(lambda w: lf.sufficient_stats(X, y, weights=w))(jnp.stack([w, 0 * w]))
        s = both.summarize(use_bias=use_bias)
        return (s.stderr.sum(1) + s.tvalue.sum(1) + s.r2 + s.fvalue + s.residual_std)[0]

    def compute_reference(*point):
        s = compute_expected(*point, use_bias)
        return s.bse.sum() + s.tvalues.sum() + s.rsquared + s.fvalue + s.scale**0.5

    assert_gradient(jax.jit(jax.grad(compute_actual, (0, 1, 2)))(*point), compute_reference, point)


def test_stored_moments_find_a_constant_and_an_exact_fit():
    X, y, w = two_targets()
    X[:, 0] = X[:, 0] > 0
    X[:, 1], y[:, 1] = 1 - X[:, 0], np.float32(0.3) * X[:, 2]
    s = of_two_chunks(X, y, w, use_bias=False)
    expected = compute_expected(X, y[:, 0], w, use_bias=False)
    assert s.df_model == expected.df_model == 2
    assert_allclose([s.r2[0], s.fvalue[0]], [expected.rsquared, expected.fvalue], rtol=1e-5)
    assert s.residual_std[1] == 0 and np.isnan(s.tvalue[:2, 1]).all()
    with pytest.raises(ValueError, match="no data"):
        of_two_chunks(X, y, 0 * w, use_bias=False)


@pytest.mark.slow
@pytest.mark.parametrize("outlier, weight, count", [(1e9, 1, None), (1e6, 1e3, None), (1e9, 1, 12)])
def test_an_outlier_does_not_make_a_fit_look_exact(outlier, weight, count):
    X, y, w = two_targets()
    y[:, 0] = 3 * X[:, 0] + 1e-3 * np.sin(np.arange(len(X)) ** 2)
    X[0, 0] = outlier
    y[0, 0] = 3 * outlier
    w[0] = weight
    w[count or len(w) :] = 0
    y[:, 1] = np.float32(0.3) * X[:, 2]
    grouped = lf.sufficient_stats(X, y, weights=w, groups=np.arange(len(X)) % 3)
    for s in (
        lf.summarize(X, y, weights=w, use_bias=False),
        of_two_chunks(X, y, w, use_bias=False),
        grouped.total().summarize(use_bias=False),
    ):
        assert_allclose(
            s.stderr[:, 0], compute_expected(X, y[:, 0], w, use_bias=False).bse, rtol=1e-3
        )
        assert s.residual_std[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("cov", ["cluster", "HAC"])
def test_blocks_on_several_devices(cov):
    """One device has no observation, and one has fewer than the lags."""
    n = 4 * 700
    mesh = make_mesh((4,), ("rows",), axis_types=(AxisType.Auto,))
    X, y = make_problem(0, n, 3, k=2)
    w = some_weights(0, n)
    X = X + X[np.arange(n) // 9]
    y = y + y[np.arange(n) // 9]
    w[700:1400] = 0
    w[1403:2100] = 0
    options = {"groups": np.arange(n) % 11} if cov == "cluster" else {"lags": 12}
    arrays = jax.device_put((X, y, w), NamedSharding(mesh, PartitionSpec("rows")))
    s = lf.summarize(*arrays[:2], weights=arrays[2], cov=cov, **options)
    assert_agrees(s, X, y, w, cov=cov, **options)


def robust_errors(exact, cov, groups=None, lags=None):
    """The slopes' standard errors and F in extended precision, from the scores' sums."""
    n, d = exact.X.shape
    inverse, coordinates = exact._factor
    residual = exact.left_out_errors * (1 - exact.leverage)
    scores = (exact.shares * residual)[:, None] * (exact.X @ inverse)
    if cov == "cluster":
        membership = np.unique(groups[exact.live])[:, None] == groups[exact.live]
        correction = len(membership) / (len(membership) - 1) * (n - 1) / (n - d - 1)
    elif cov == "HAC":
        ago = np.arange(n + lags)[:, None] - np.arange(n)
        membership = (ago >= 0) & (ago <= lags)
        correction = 1 / (lags + 1)
    else:
        membership = np.eye(n)
        correction = n / (n - d - 1)
    sums = correction**0.5 * (membership @ scores)
    whitener = back_substitute(compute_triangle(sums, d), np.eye(d, dtype=sums.dtype))
    return np.sqrt(((sums @ inverse.T) ** 2).sum(0)), ((coordinates @ whitener) ** 2).sum() / d


@pytest.mark.slow
@parametrize_setups(
    ("tall", "float32", True), where=lambda setup: setup.shape == "tall" and setup.use_bias
)
@on_every_family
def test_hard_families(setup, family, X, y, weights):
    exact = Exact(X, y, weights, 0.0, True)
    if not exact.is_covered or exact.is_wide or has_unit_leverage(family, exact):
        return
    options = {"cluster": {"groups": np.arange(len(X)) % 48}, "HAC": {"lags": 3}}
    options |= {"HC1": {}} if IS_DEEP else {}
    cases = {"stream": (of_two_chunks(X, y, weights), exact.compute_inference("classical"))}
    for cov, more in options.items():
        s = lf.summarize(X, y, weights=weights, cov=cov, **more)
        cases[cov] = s, robust_errors(exact, cov, **more)
    for name, (s, (stderr, fvalue)) in cases.items():
        assert np.abs(np.asarray(s.stderr)[1:] / stderr - 1).max() < 0.01, name
        assert abs(float(s.fvalue) / fvalue - 1) < 0.01, name


def test_too_few_clusters_for_f():
    X, y = make_problem(0, 96, 24)
    for count, has_f in ((2, False), (24, False), (25, True)):
        options = dict(cov="cluster", groups=np.arange(96) % count)
        s = lf.summarize(X, y, weights=np.ones(96, np.float32), num_groups=48, **options)
        assert np.isfinite(s.fvalue) == np.isfinite(s.f_pvalue) == has_f
        assert_allclose(s.stderr, compute_expected(X, y, **options).bse, rtol=1e-4)


@pytest.mark.slow
def test_intervals_of_many_rows_are_those_of_few():
    X, y = make_problem(0, 41, 3, dtype=np.float64)
    X[:, 2] = X[:, 0] - X[:, 1]
    s = lf.summarize(X, y)
    weights = np.linspace(1, 2, 41)
    X[0, 2] = 100
    X[1, 0] = np.inf
    few = s.predict_interval(X, weights=weights)
    assert np.isnan(few[:2]).all() and np.isfinite(few[2:]).all()
    many = s.predict_interval(np.tile(X, (5003, 1)), weights=np.tile(weights, 5003))
    assert_allclose(many, np.tile(few, (5003, 1)), atol=1e-6)
