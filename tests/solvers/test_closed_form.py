"""The closed form against float64 NumPy, and the invariants of least squares."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from reference import (
    Y4,
    A,
    B,
    compute_distance,
    compute_predictions,
    get_tolerance,
    least_squares,
    make_problem,
    some_weights,
)

import linreg_flax as lf
from linreg_flax._src.runtime.tuning import scale_for_device

pytestmark = pytest.mark.optimized

seeds = st.integers(0, 2**16)
ridges = st.sampled_from([0.0, 1e-6, 0.1, 50.0])


@pytest.mark.parametrize("use_bias", [True, False])
@given(
    seed=seeds,
    shape=st.sampled_from([(9, 1), (700, 6), (8, 30)]),
    ridge=ridges,
    scales=st.floats(0, 2),
    offset=st.sampled_from([0, 3, 1000]),
    zeros=st.sampled_from([0, 0.3]),
)
def test_equals_numpy(dtype, use_bias, seed, shape, ridge, scales, offset, zeros):
    X, y = make_problem(seed, *shape, k=2, dtype=np.float64)
    X = ((X + offset * use_bias) * np.logspace(-scales, scales, shape[1])).astype(dtype)
    y = y.astype(dtype)
    w = some_weights(seed, len(X), dtype, zeros)
    fit = lf.fit_closed_form(X, y, ridge=ridge, weights=w, use_bias=use_bias)
    rank = min(shape[1], np.count_nonzero(w) - use_bias)
    centred = np.float64(X) - np.float64(X[0]) * use_bias
    expected = compute_predictions(centred, y, ridge=ridge, weights=w, use_bias=use_bias, rank=rank)
    assert int(fit.rank) == rank
    assert fit.kernel.dtype == dtype
    # The float64 reference itself loses a digit for each decade between the columns' scales.
    allowed = max(get_tolerance(dtype), 1e-13 * 100**scales)
    assert compute_distance(fit.predict(X)[w > 0], expected[w > 0], y) < allowed


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(16_385, 3), (70_001, 7), (1_100_000, 2), (1500, 400)])
def test_shapes_that_take_several_blocks(shape):
    X, y = make_problem(1, *shape)
    w = some_weights(1, len(X))
    for weights in (None, w):
        fit = lf.fit_closed_form(X, y, weights=weights)
        assert (
            compute_distance(fit.predict(X), compute_predictions(X, y, weights=weights), y) < 1e-5
        )


@pytest.mark.slow
@given(seed=seeds, data=st.data(), wide=st.booleans())
def test_rescaling_columns_over_the_whole_range(dtype, seed, data, wide):
    X, y = make_problem(seed, *((6, 12) if wide else (700, 6)), dtype=dtype)
    reach = np.finfo(dtype).maxexp - 18
    y_power = data.draw(st.integers(-reach, reach))
    # The kernel must be representable too.
    power = st.integers(max(-reach, y_power - reach), min(reach, y_power + reach))
    size = 1 if wide else X.shape[1]  # On wide data, only a common scale keeps the shortest kernel.
    scale = 2.0 ** np.array(data.draw(st.lists(power, min_size=size, max_size=size)))
    fit = lf.fit_closed_form((X * scale).astype(dtype), (y * 2.0**y_power).astype(dtype))
    coef, intercept = least_squares(X, y)
    assert fit.rank == min(X.shape[1], len(X) - 1)
    assert_allclose(
        np.float64(fit.coef) * (scale / 2.0**y_power), coef, atol=3 * get_tolerance(dtype)
    )
    assert_allclose(
        np.float64(fit.intercept) / 2.0**y_power, intercept, atol=3 * get_tolerance(dtype)
    )


@given(seed=seeds, data=st.data())
def test_shifting_a_column_changes_only_the_intercept(dtype, seed, data):
    X, y = make_problem(seed, 700, 6, dtype=dtype)
    X = np.round(8 * X)
    shifted = X.copy()
    shifted[:, 2] -= 2.0 ** data.draw(st.integers(0, np.finfo(dtype).nmant))
    fit = lf.fit_closed_form(shifted, y)
    assert compute_distance(fit.predict(shifted), compute_predictions(X, y), y) < get_tolerance(
        dtype
    )


def test_ridge_beside_extreme_columns():
    X, y = make_problem(0, 700, 6)
    scale = np.array([1e-30, 1e-12, 1, 1, 1e12, 1e30])
    fit = lf.fit_closed_form(np.float32(X * scale), y, ridge=1.0)
    centred = np.float64(X) - np.float64(X).mean(0)
    gram = centred.T @ centred / len(X) + np.diag(0.5 / scale**2)
    assert_allclose(fit.coef, np.linalg.solve(gram, centred.T @ y / len(X)) / scale, rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_column_that_is_zero_in_all_but_two_rows(scale):
    X, y = make_problem(0, 5000, 3)
    X[:, 0] = 0
    X[[1, 2], 0] = 1, -1
    expected = least_squares(X, y)[0][0]
    X[:, 0] *= np.float32(scale)
    assert_allclose(float(lf.fit_closed_form(X, y).coef[0]) * scale, expected, rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-35, 1e35])
def test_only_relative_weights_matter(scale):
    X, y = make_problem(0, 700, 6, k=2)
    w = some_weights(0, len(X))
    fit = lf.fit_closed_form(X, y, weights=w * np.float32(scale), ridge=0.3)
    assert_allclose(fit.coef, least_squares(X, y, 0.3, w)[0], atol=1e-5)


def test_weights_concentrated_far_from_most_rows():
    x = np.linspace(0, 1000, 20_000, dtype=np.float32)[:, None]
    y = np.sin(x[:, 0])
    w = np.exp(-(((x[:, 0] - 900) / 0.3) ** 2))
    assert_allclose(lf.fit_closed_form(x, y, weights=w).coef, least_squares(x, y, 0, w)[0], 1e-5)


@pytest.mark.slow
@given(seed=seeds, ridge=ridges)
def test_row_order_repeats_and_zero_weights(dtype, seed, ridge):
    X, y = make_problem(seed, 40, 4, dtype=dtype, condition=30)
    rng = np.random.default_rng(seed)
    counts = rng.permutation(np.arange(40) % 4)
    repeated = rng.permutation(np.repeat(np.arange(40), counts))
    spoiled = np.where(counts[:, None] > 0, X, rng.choice([np.nan, np.inf, 1e30], X.shape))
    weighted = lf.fit_closed_form(spoiled.astype(dtype), y, weights=counts, ridge=ridge)
    plain = lf.fit_closed_form(X[repeated], y[repeated], ridge=ridge)
    assert compute_distance(weighted.predict(X), np.float64(plain.predict(X)), y) < get_tolerance(
        dtype
    )


@given(seed=seeds, ridge=ridges)
def test_several_targets_equal_separate_fits(dtype, seed, ridge):
    X, y = make_problem(seed, 40, 4, k=3, dtype=dtype, condition=30)
    y *= np.array([1e-12, 1, 1e12], dtype)
    together = lf.fit_closed_form(X, y, ridge=ridge).predict(X)
    apart = np.stack([lf.fit_closed_form(X, t, ridge=ridge).predict(X) for t in y.T], axis=1)
    assert compute_distance(together, apart, y) < get_tolerance(dtype)


@pytest.mark.slow
@given(
    seed=seeds,
    shape=st.sampled_from([(700, 6), (8, 30)]),
    rank=st.integers(1, 5),
    ridge=ridges,
    spread=st.integers(0, 2),
)
def test_deficient_rank_gives_the_pseudo_inverse(dtype, seed, shape, rank, ridge, spread):
    X, y = make_problem(seed, *shape, k=2, dtype=dtype, rank=rank)
    X *= (2.0 ** np.random.default_rng(seed).integers(-spread, spread + 1, shape[1])).astype(dtype)
    fit = lf.fit_closed_form(X, y, ridge=ridge, weights=np.ones(len(X)))
    coef, _ = least_squares(X, y, ridge, rank=rank)
    assert fit.rank == rank
    assert_allclose(fit.coef, coef, atol=10 * get_tolerance(dtype) * np.abs(coef).max())


@pytest.mark.slow
def test_separate_dependences_at_distant_scales():
    """Each group is shortest in its own units, and its rounding stays out of the others."""
    rng = np.random.default_rng(0)
    group = np.eye(3)[np.arange(3000) % 3]
    a, b, c, e = rng.integers(-1000, 1000, (4, 3000))
    X = np.column_stack([group, a * 1e3, b * 1e3, (a + b) * 1e3, c / 2**30, c / 2**29, e / 2**60])
    y = group @ [1, 2, 6] + 3e-3 * a + 5e-3 * c + 1e-3 * e
    fit = lf.fit_closed_form(np.float32(X), np.float32(y))
    expected = [-2, -1, 3, 2e-6, -1e-6, 1e-6, 1e-3 * 2**30, 2e-3 * 2**30, 1e-3 * 2**60]
    assert fit.rank == 6
    assert_allclose(fit.coef, expected, rtol=1e-4)


@pytest.mark.slow
def test_wide_data_with_columns_of_distant_scales():
    X, y = make_problem(0, 20, 60)
    X[:, 5] *= 1e8
    X[:, 40] *= 1e4
    fit = lf.fit_closed_form(X, y)
    assert fit.rank == 19
    assert compute_distance(fit.predict(X), y, y) < 1e-5
    assert_allclose(fit.coef, least_squares(X, y, rank=19)[0], rtol=1e-3, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("ridge", [0.0, 1e-5])
def test_no_jump_where_the_solver_changes_path(dtype, ridge):
    for condition in np.geomspace(1.01, 1e3, 60):
        X, y = make_problem(3, 700, 6, dtype=dtype, condition=condition, noise=0.01)
        fit = lf.fit_closed_form(X, y, ridge=ridge)
        assert compute_distance(
            fit.predict(X), compute_predictions(X, y, ridge=ridge), y
        ) < get_tolerance(dtype)


@pytest.mark.slow
@pytest.mark.parametrize("levels", [2, 7, 60])
@pytest.mark.parametrize("keep_all", [True, False])
def test_sorted_repeated_values_do_not_pile_up_rounding(levels, keep_all):
    group = np.sort(np.arange(200_000) % levels)
    X = np.float32(0.1 * np.eye(levels)[group][:, 1 - keep_all :])
    y = np.float32(np.sin(group + 1.0))
    fit = lf.fit_closed_form(X, y)
    assert fit.rank == levels - 1
    assert compute_distance(fit.predict(X), y, y) < 1e-5


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 3)])
def test_data_without_variance(shape):
    fit = lf.fit_closed_form(np.full(shape, 0.1, np.float32), np.full(shape[0], 7.0))
    assert (fit.rank, fit.intercept) == (0, 7)
    assert not fit.coef.any()


@pytest.mark.parametrize("x_scale, y_scale", [(1e-30, 1e30), (1e30, 1e-30)])
def test_a_kernel_that_float32_cannot_hold_is_refused(x_scale, y_scale):
    X, y = make_problem()
    with pytest.raises(ValueError, match="beyond what this floating type"):
        lf.fit_closed_form(X * np.float32(x_scale), y * np.float32(y_scale))


def test_200_by_100000_fits():
    X, y = make_problem(0, 200, 100_000)
    assert compute_distance(lf.fit_closed_form(X, y).predict(X), y, y) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("d", [2 * 5376, 11_003])  # Whole blocks of columns, and a short last one.
def test_wide_data_of_several_blocks_with_ridge_and_a_masked_row(dtype, d):
    X, y = make_problem(0, 200, d, dtype=dtype)
    w = some_weights(0, 200, dtype)
    coef, _ = least_squares(X, y, ridge=50.0, weights=w)
    X[w.argmin()] = np.nan
    fit = lf.fit_closed_form(X, y, ridge=50.0, weights=w)
    assert np.linalg.norm(fit.coef - coef) < get_tolerance(dtype) * np.linalg.norm(coef)


def compile_function(function, n, d, dtype=jnp.float32):
    shapes = [jax.ShapeDtypeStruct(shape, dtype) for shape in ((n, d), (n,), (n,))]
    return jax.jit(function).lower(*shapes).compile()


@pytest.mark.slow
@pytest.mark.parametrize("weighted", [False, True])
def test_scratch_memory_stays_under_a_quarter_of_X(weighted):
    row_count = scale_for_device(10**7)
    program = compile_function(
        lambda X, y, w: lf.fit_closed_form(X, y, weights=w if weighted else None), row_count, 20
    )
    assert program.memory_analysis().temp_size_in_bytes < row_count * 20 * 4 / 4


@pytest.mark.slow
@pytest.mark.parametrize("n, d", [(100_003, 7), (7, 100_003)])
def test_no_array_is_square_in_the_long_side(n, d):
    def compute_loss(X, y, w):
        return lf.fit_closed_form(X, y, weights=w, ridge=0.1).coef.sum()

    program = compile_function(jax.value_and_grad(compute_loss, (0, 1, 2)), n, d)
    assert "100003,100003" not in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < 30 * n * d * 4


@pytest.mark.slow
@pytest.mark.parametrize("row_count", [26_000, 27_000])
def test_float64_refinement_on_both_sides_of_the_size_threshold(x64, row_count):
    """Integers make the true kernel exact, at a condition number of about 1e6."""
    rng = np.random.default_rng(0)
    X = np.float64(rng.integers(-(10**6), 10**6, (row_count, 20)))
    X[:, 1] = X[:, 0] + rng.integers(-1, 2, row_count)
    kernel = np.arange(1.0, 21)
    assert_allclose(lf.fit_closed_form(X, X @ kernel + 5).coef, kernel, rtol=1e-9)


@pytest.mark.parametrize("gap, rank", [(1e-3, 2), (1e-4, 2), (2e-5, 2), (2e-7, 1), (0, 1)])
def test_a_ridge_does_not_change_the_rank(gap, rank):
    """The least eigenvalue is `gap² / 2`. Cholesky decides above 1e-9, and an SVD below that."""
    X = np.float32(np.c_[A, A + gap * B, np.ones(4)])
    assert [lf.fit_closed_form(X, Y4, ridge=ridge).rank for ridge in (0, 1)] == [rank, rank]


@pytest.mark.slow
def test_a_constant_column_does_not_set_the_unit_of_tiny_wide_rows(dtype):
    X, y = make_problem(0, 10, 30, dtype=dtype)
    X[:, 0] = 0
    scale = 2.0 ** (-80 if dtype == np.float32 else -600)  # Its square underflows.
    with lf.use_compute_dtype(dtype.name):
        fit = lf.fit_closed_form(X * scale, y)
    assert fit.rank == 9
    assert_allclose(np.float64(fit.coef) * scale, least_squares(X, y, rank=9)[0], atol=1e-4)
