"""pandas and Polars frames."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
import tables
from numpy.testing import assert_allclose
from reference import compute_distance, compute_predictions

import linreg_flax as lf
from linreg_flax.sklearn import LinearRegressor

COLUMNS = {
    "size": [1.0, 2, 3, 5, 8],
    "rooms": [1, 1, 2, 4, 3],
    "new": [True, False, True, False, False],
}
PRICE = [10.0, 7, 17, 20, 23]


@pytest.fixture(params=[pd, pl], ids=["pandas", "polars"])
def library(request):
    return request.param


def test_names_reach_the_equation_and_select_columns(library):
    frame = library.DataFrame({**COLUMNS, "price": PRICE, "town": list("abcde")})
    X = np.array(list(COLUMNS.values()), float).T
    for solve, allowed in ((lf.fit_closed_form, 1e-5), (lf.fit_sgd, 1e-3)):
        fit = solve(frame[list(COLUMNS)], frame["price"], weights=frame["rooms"])
        assert fit.equation().startswith("price = ") and "*rooms" in fit.equation()
        expected = compute_predictions(X, PRICE, weights=COLUMNS["rooms"])
        for new in (frame[["town", "new", "size", "rooms"]], X):
            assert compute_distance(fit.predict(new), expected, PRICE) < allowed
    with pytest.raises(ValueError, match=r"lacks the columns \['size', 'new'\]"):
        fit.predict(frame[["rooms"]])


def test_the_standardizer_and_metrics_match_columns_by_name(library):
    frame = library.DataFrame(COLUMNS)
    scaler = lf.Standardizer.fit(frame)
    turned = frame[["new", "size", "rooms"]]
    assert_allclose(scaler.transform(turned), scaler.transform(frame))
    assert lf.mse(frame, turned) == 0


def test_text_and_empty_cells_are_named(library):
    housing = library.read_csv(tables.get_table_path("housing.csv"))
    y = housing["median_house_value"]
    with pytest.raises(TypeError, match="'ocean_proximity' holds String"):
        lf.fit_closed_form(housing, y)
    X = housing[["median_income", "total_bedrooms"]]
    with pytest.raises(ValueError, match=r"empty cell.* row 182, column 'total_bedrooms'"):
        lf.fit_closed_form(X, y)
    fit = lf.fit_closed_form(X, y, weights=~np.isnan(X["total_bedrooms"].to_numpy()))
    with pytest.raises(ValueError, match="empty cell at row 182, column 'total_bedrooms'"):
        fit.predict(X)


@pytest.mark.parametrize(
    "X",
    [
        pd.DataFrame({"a": pd.array([1, None, 3], "Int64")}),
        pd.DataFrame({"b": [1.0, 2, 4], "a": pd.array([True, None, False], "boolean")}),
        pl.DataFrame({"a": [True, None, False]}),
        pl.DataFrame({"b": [1.0, 2, 4], "a": [1, None, 3]}),
    ],
)
def test_nullable_columns(X):
    with pytest.raises(ValueError, match="row 1, column 'a'"):
        lf.fit_closed_form(X, [1, 2, 3])


def test_a_series_is_read_as_a_frames_column_is(library):
    X = np.arange(3.0)[:, None]
    kind = {"dtype": "boolean"} if library is pd else {}
    with pytest.raises(ValueError, match=r"y holds NaN.* at row 1"):
        lf.fit_closed_form(X, library.Series([True, None, False], **kind))
    with pytest.raises(TypeError, match="y's column 'town' holds String"):
        lf.fit_closed_form(X, library.DataFrame({"town": list("abc")})["town"])


def test_timestamps_keep_their_digits_beside_other_types(library):
    seconds = np.arange(60)
    frame = library.DataFrame({"t": 1_700_000_000 + seconds, "odd": np.float32(seconds % 2)})
    assert_allclose(lf.fit_closed_form(frame, seconds / 2).coef, [0.5, 0], atol=1e-5)


def test_one_row_of_a_pandas_frame_and_numbered_columns():
    frame = pd.DataFrame(np.array(list(COLUMNS.values()), float).T)
    fit = lf.fit_closed_form(frame, PRICE)
    assert_allclose(fit.predict(frame[[2, 0, 1]]), fit.predict(frame))
    assert "*[0]" in fit.equation()
    frame.columns = list(COLUMNS)
    fit = lf.fit_closed_form(frame, PRICE)
    assert_allclose(fit.predict(frame.iloc[2][::-1]), fit.predict(frame)[2])


def test_lazy_frames_and_repeated_names_are_refused():
    with pytest.raises(TypeError, match="collect"):
        lf.fit_closed_form(pl.LazyFrame(COLUMNS), PRICE)
    with pytest.raises(ValueError, match="'a'"):
        lf.fit_closed_form(pd.DataFrame(np.eye(2), columns=["a", "a"]), [1, 2])


def test_a_row_of_mixed_types_or_numbered_labels_is_matched_by_name():
    mixed = pd.DataFrame(COLUMNS)
    numbered = pd.DataFrame(mixed.to_numpy(float))
    expected = compute_predictions(numbered, PRICE)[2]
    for frame, new in ((mixed, mixed.assign(town="a")), (numbered, numbered)):
        got = lf.fit_closed_form(frame, PRICE).predict(new.iloc[2].iloc[::-1])
        assert_allclose(got, expected, rtol=1e-5)


def test_frames_lists_and_pairs_in_your_own_loop(library):
    frame = library.DataFrame(COLUMNS)
    key = jax.random.key(0)
    params = lf.LinearRegression().init(key, frame)["params"]
    state = lf.create_train_state(
        key, lf.LinearRegression(), frame, lf.make_optimizer(0.1), params=params
    )
    X = np.array(list(COLUMNS.values()), float).T
    expected = np.mean((X @ np.asarray(params["kernel"])[:, 0] - PRICE) ** 2)
    for batch in (lf.Batch(frame, PRICE), (X, np.array(PRICE))):
        assert_allclose(lf.train_step(state, batch)[1].loss, expected, rtol=1e-5)
    with pytest.raises(TypeError, match="make_batches"):
        lf.train_epoch(state, [lf.Batch(frame, PRICE)] * 2)


def test_indexes_in_different_orders_are_refused():
    frame = pd.DataFrame(COLUMNS)
    y = pd.Series(PRICE)
    turned = frame.sort_values("rooms")
    for call in (
        lambda: lf.fit_closed_form(turned, y),
        lambda: lf.fit_sgd(frame.to_numpy(float), y, weights=turned["size"]),
        lambda: lf.Standardizer.fit(frame, weights=turned["size"]),
        lambda: lf.mse(y, turned["size"]),
    ):
        with pytest.raises(ValueError, match=r"another order.*\.loc\[.*to_numpy"):
            call()
    expected = compute_predictions(frame.to_numpy(float), PRICE)
    for X, target in ((turned, y.loc[turned.index]), (frame, y.set_axis(range(10, 15)))):
        assert (
            compute_distance(lf.fit_closed_form(X, target).predict(frame), expected, PRICE) < 1e-5
        )


def test_dates_and_durations_show_their_conversion(library):
    days = np.arange("2020-01-01", "2020-01-06", dtype="datetime64[D]").astype("datetime64[ms]")
    for column, remedy in ((days, r"\(column - column.min\(\)\)"), (days - days[0], r"\(column\)")):
        with pytest.raises(TypeError, match=f"'when'.*{remedy}.dt.total_seconds"):
            lf.fit_closed_form(library.DataFrame({"when": column}), PRICE)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pandas", "polars"])
@pytest.mark.parametrize("others", [{}, {"a": np.sin(np.arange(60.0))}])
def test_an_empty_cell_leaves_other_timestamps_their_digits(library, others):
    stamps = [None, *(1_700_000_000_000_000_000 + i for i in range(1, 60))]
    if library == "pandas":
        X = pd.DataFrame({"t": pd.array(stamps, "Int64"), **others})
    else:
        X = pl.DataFrame({"t": stamps, **others})
    steps = np.arange(60.0)
    weights = np.arange(60) > 0
    assert_allclose(lf.fit_closed_form(X, steps / 2, weights=weights).coef[0], 0.5, rtol=1e-6)
    assert_allclose(lf.fit_closed_form(steps[:, None], X["t"], weights=weights).coef, 1, rtol=1e-6)
    with pytest.raises(ValueError, match="row 0"):
        lf.fit_closed_form(X, steps)


@pytest.mark.parametrize("other", [pl.Int128, pl.Float64])
def test_128_bit_integers(other):
    X = pl.DataFrame({"a": [0, 1, 2, 3], "b": [1, 0, 0, 2]}, {"a": pl.Int128, "b": other})
    assert_allclose(lf.fit_closed_form(X, [3, 2, 4, 12]).coef, [2, 3], rtol=1e-6)


@pytest.mark.slow
def test_sparse_dummies():
    towns = pd.Series(list("abcabcab"))
    y = np.array([1.0, 3, 2, 6, 4, 9, 9, 7])
    expected = pd.Series(y).groupby(towns).transform("mean")
    for dtype in (bool, np.float32, int):
        dummies = pd.get_dummies(towns, sparse=True, dtype=dtype)
        for X in (dummies, dummies.assign(zero=0.0)):
            fit = lf.fit_closed_form(X, y, weights=dummies["a"] | True if dtype is bool else None)
            assert_allclose(fit.predict(X), expected, rtol=1e-6)
            assert_allclose(LinearRegressor().fit(X, y).predict(X), expected, rtol=1e-6)
        assert isinstance(dummies.dtypes["a"], pd.SparseDtype)
