"""`use_compute_dtype`: which programs it changes, and what float32 keeps or refuses."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiling import find_64_bit_types, lower_to_text
from exact import relative_error
from numpy.testing import assert_allclose, assert_array_equal
from reference import compute_distance, compute_predictions, least_squares, make_problem
from scipy import special

import linreg_flax as lf
from linreg_flax._src.inference.distributions import compute_f_tail, compute_t_quantile
from linreg_flax._src.runtime.compute_dtype import with_compute_dtype
from linreg_flax._src.runtime.packing import Packed

pytestmark = pytest.mark.optimized

X, Y = make_problem(0, 200, 4)
DTYPES = "float32", "float64"


@pytest.fixture
def float32():
    with lf.use_compute_dtype("float32"):
        yield


def compute_loss(X, y):
    return lf.fit_closed_form(X, y, ridge=0.1).predict(X).sum()


def has_float64(function, platform="cpu"):
    return bool(find_64_bit_types(lower_to_text(function, platform, X, Y)))


@pytest.mark.slow
@pytest.mark.oldest
def test_the_choice_overrides_the_platform_and_is_in_the_cache_key():
    function = jax.jit(compute_loss)
    for dtype, expected in {None: [1, 1, 0], "float32": [0, 0, 0], "float64": [1, 1, 1]}.items():
        with lf.use_compute_dtype(dtype):
            assert [has_float64(function, name) for name in ("cpu", "cuda", "tpu")] == expected


def test_the_choice_holds_for_transformations_outside_its_block():
    function = jax.jit(lf.use_compute_dtype(jnp.float32)(compute_loss))
    assert not has_float64(lambda X, y: jax.vmap(jax.grad(function))(X[None], y[None]))


@pytest.mark.slow
def test_with_x64_only_a_float64_result_computes_in_float64(float32, x64):
    assert not has_float64(lambda X, y: lf.fit_closed_form(X, y).predict(X))
    for rows in (np.float64(X), jnp.array(100 * X, jnp.int32)):
        fit = lf.fit_closed_form(rows, Y)
        assert_allclose(fit.coef, least_squares(rows, Y)[0], rtol=1e-12)


@pytest.mark.parametrize("dtype", ["bfloat16", "double precision", np.int32, 32])
def test_another_dtype_is_refused(dtype):
    with pytest.raises(ValueError, match="'float32', 'float64' or None"):
        lf.use_compute_dtype(dtype)


def test_packed_words_are_float64_in_both_directions(float32):
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(size=1000) * 10 ** rng.uniform(-20, 37, 1000), 0, -1, 2 - 1e-12]
    high, low = with_compute_dtype(Packed.split_digits)(Packed.from_value(values))
    assert_allclose(np.float64(high) + np.float64(low), values, rtol=2**-46)
    assert_array_equal(high, np.float32(values))
    special_values = np.float32([*values, np.inf, -np.inf, np.nan])
    packed = with_compute_dtype(Packed.from_value)(special_values)
    assert_array_equal(np.asarray(packed.words).view(np.float64)[:, 0], special_values)
    assert_array_equal(with_compute_dtype(Packed.split_digits)(packed)[0], special_values)
    extremes = Packed.from_value(np.array([1e-300, 1e300]))
    tiny, huge = with_compute_dtype(Packed.split_digits)(extremes)[0]
    assert tiny == 0 and not np.isfinite(huge)


@pytest.mark.slow
@pytest.mark.parametrize("convert", [np.float64, np.int64, jnp.int32])
def test_timestamps_keep_their_digits(float32, convert):
    """Float32 would round these to multiples of 128."""
    stamps = 1_700_000_000 + np.round(20 * np.float64(X))
    expected = least_squares(stamps, Y)[0]
    rows = convert(stamps.astype(np.int32))
    for fit in (lf.fit_closed_form(rows, Y), lf.sufficient_stats(rows, Y).solve()):
        assert relative_error(fit.coef, expected) < 1e-5
        predict = jax.jit(lambda fit: fit.predict(rows))
        assert compute_distance(predict(fit), compute_predictions(stamps, Y), Y) < 1e-5
    posterior = lf.Posterior.prior(4, alpha=1e-6).update(rows, Y)
    assert relative_error(posterior.fit.coef, expected) < 1e-5


@pytest.mark.slow
def test_a_host_target_keeps_its_offset(float32):
    y = np.float64(Y) + 1e9
    prediction = lf.fit_closed_form(X, y).predict(X)
    assert compute_distance(prediction, compute_predictions(X, y), y) < 1e-5
    left_out = X[0] @ (solution := least_squares(X[1:], y[1:]))[0] + solution[1]
    assert abs(lf.predict_leave_one_out(X, y)[0] - left_out) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
def test_batches_of_integers_hold_their_values(dtype):
    with jax.enable_x64(dtype == "float64"), lf.use_compute_dtype(dtype):
        rows = jnp.arange(-4, 4).reshape(4, 2)
        assert_array_equal(lf.make_batches(rows, Y[:4], None).X[0], np.asarray(rows))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_scales_whose_squares_leave_the_range(float32, scale, dtype):
    rows, y, weights = ((part * scale).astype(dtype) for part in (X, Y, np.abs(X[:, 0])))
    fit = lf.fit_closed_form(rows, y, weights=weights)
    assert relative_error(fit.coef, least_squares(rows, y, weights=weights)[0]) < 1e-5


def test_a_penalized_tiny_column_has_no_coefficient(float32):
    rows = X * np.float32([1, 1, 1, 1e-34])
    fit = lf.fit_closed_form(rows, Y, ridge=1.0)
    assert relative_error(fit.coef, least_squares(rows, Y, ridge=1.0)[0]) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("d", [4, 128])
@pytest.mark.parametrize("last", DTYPES)
def test_statistics_of_either_dtype_are_stored_merged_and_stacked(last, d):
    X, y = make_problem(1, 1000, d)
    parts = []
    for dtype, rows in zip(DTYPES, (slice(500), slice(500, None)), strict=True):
        with lf.use_compute_dtype(dtype):
            stored = lf.sufficient_stats(X[rows], y[rows]).to_dict()
        parts.append(lf.SufficientStats.from_dict(stored))
    with lf.use_compute_dtype(last):
        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *parts)
        for stats in (parts[0].merge(parts[1]), stack.total()):
            assert stats.count == 1000
            assert relative_error(stats.solve().coef, least_squares(X, y)[0]) < 1e-5
        assert relative_error(parts[1].solve().coef, least_squares(X[500:], y[500:])[0]) < 1e-5


@pytest.mark.parametrize("order", [DTYPES, DTYPES[::-1]])
def test_a_posterior_continues_in_the_other_dtype(order):
    rows = np.float64(X) + 1e6
    posterior = lf.Posterior.prior(4, alpha=1.0)
    for dtype, part in zip(order, (slice(100), slice(100, None)), strict=True):
        with lf.use_compute_dtype(dtype):
            posterior = pickle.loads(pickle.dumps(posterior.update(rows[part], Y[part])))
    expected = compute_predictions(rows, Y, ridge=2 / len(rows))
    assert compute_distance(posterior.predict(rows), expected, Y) < 1e-5


@pytest.mark.parametrize("function", [lf.fit_closed_form, lf.summarize, lf.fit_sgd])
def test_results_have_one_structure(function):
    shapes = [jax.eval_shape(lf.use_compute_dtype(dtype)(function), X, Y) for dtype in DTYPES]
    assert jax.tree.flatten(shapes[0]) == jax.tree.flatten(shapes[1])


def make_close_columns(row_count, gap):
    X, y = make_problem(2, row_count, 4)
    X[:, 1] = X[:, 0] + np.float32(gap) * X[:, 1]
    return X, y


@pytest.mark.slow
def test_a_ridge_that_float32_cannot_resolve_is_an_error(float32):
    rows, y = make_close_columns(200, 1e-6)
    assert_allclose(
        lf.fit_closed_form(rows, y, ridge=1e-3).coef, least_squares(rows, y, 1e-3)[0], 1e-3
    )
    with pytest.raises(ValueError, match="float32 compute dtype"):
        lf.fit_closed_form(rows, y, ridge=1e-13)
    stats = lf.sufficient_stats(rows, y)
    with lf.use_compute_dtype("float64"), pytest.raises(ValueError, match="float32 compute dtype"):
        stats.solve(ridge=1e-13)


@pytest.mark.slow
def test_many_rows_hide_no_direction(float32):
    rows, y = make_close_columns(1_000_000, 2e-4)
    fit = lf.fit_closed_form(rows, y)
    assert fit.rank == 4
    assert relative_error(fit.coef, least_squares(rows, y)[0]) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("merge_count", "is_resolved"), [(2_000, True), (50_000, False)])
def test_a_stream_fails_before_its_rounding_shows(float32, merge_count, is_resolved):
    rows, y = make_problem(3, 4 * merge_count, 4)

    def add_chunk(stats, chunk):
        return stats.merge(lf.sufficient_stats(*chunk)), None

    chunks = rows.reshape(-1, 4, 4), y.reshape(-1, 4)
    fit = jax.jit(lambda: jax.lax.scan(add_chunk, lf.SufficientStats.empty(4), chunks)[0].solve())()
    assert lf.Status(int(fit.status)).name == ("OK" if is_resolved else "OUT_OF_RANGE")
    assert not is_resolved or relative_error(fit.coef, least_squares(rows, y)[0]) < 1e-4


def test_a_posterior_does_not_drift_over_many_rows(float32):
    """Plain sums would be off by 4% along the dummies' null direction."""
    rows, y = make_problem(4, 200_000, 5)
    rows[:, :3] = np.eye(3)[np.random.default_rng(0).integers(0, 3, len(rows))]
    add_row = lambda posterior, row: (posterior.update(*row), None)  # noqa: E731
    posterior = jax.lax.scan(add_row, lf.Posterior.prior(5), (rows, y))[0]
    assert relative_error(posterior.fit.coef, least_squares(rows, y, 2 / len(y))[0]) < 1e-4


def test_the_evidence_is_right_or_refused(float32):
    prior = lf.Posterior.prior(4, use_bias=False)
    covariance = np.float64(X) @ np.float64(X).T + np.eye(len(X))
    expected = np.linalg.slogdet(2 * np.pi * covariance)[1] + Y @ np.linalg.solve(covariance, Y)
    assert_allclose(prior.compute_log_evidence(X, Y), -expected / 2, rtol=1e-5)
    with pytest.raises(ValueError, match="float32 compute dtype"):
        prior.compute_log_evidence(np.r_[X[1:], np.full((1, 4), 1e8, np.float32)], Y)


def test_the_gradient_of_the_evidence_on_smooth_features(float32):
    rng = np.random.default_rng(1)
    x = rng.uniform(-3, 3, (300, 1))
    rows = np.float32(np.tanh(x * rng.normal(size=11) + rng.normal(size=11)))
    y = np.float32(np.sin(x[:, 0]) + 0.01 * rng.normal(size=300))
    prior = lf.Posterior.prior(11, alpha=2.0**-13, use_bias=False)
    gradient = jax.grad(lambda X: prior.compute_log_evidence(X, y, noise=2.0**-4))(rows)
    X = np.float64(rows)
    inverse = np.linalg.inv(X.T @ X + 2.0**-13 * np.eye(11))
    kernel = inverse @ (y @ X)
    assert relative_error(gradient, 2**8 * np.outer(y - X @ kernel, kernel) - X @ inverse) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "is_resolved"), [(1e-2, True), (1e-4, False)])
def test_a_residual_under_the_rounding_of_its_terms(float32, noise, is_resolved):
    rows, errors = make_close_columns(2000, 1e-3)
    y = np.float32((np.float64(rows[:, 1]) - rows[:, 0]) * 1e3 + noise * np.sin(1e3 * errors))
    summary = jax.jit(lf.summarize)(rows, y)
    assert (int(summary.status) == 0) == is_resolved
    if is_resolved:
        expected = np.sqrt(((y - compute_predictions(rows, y)) ** 2).sum() / (len(y) - 5))
        assert_allclose(summary.residual_std, expected, rtol=1e-2)


@pytest.mark.parametrize(("scale", "is_resolved"), [(1, True), (100, False)])
def test_repeated_wide_rows_with_different_targets(float32, scale, is_resolved):
    """Rounding the rows would move the kernel by eps times the condition number squared."""
    rng = np.random.default_rng(0)
    rows = np.tile(np.float32(scale * rng.normal(size=(50, 300))), (2, 1))
    y = np.float32(rng.normal(size=100))
    fit = jax.jit(lambda X, y: lf.fit_closed_form(X, y, alpha=1.0))(rows, y)
    assert (int(fit.status) == 0) == is_resolved
    assert not is_resolved or relative_error(fit.coef, least_squares(rows, y, 0.02)[0]) < 1e-4


def test_tails_and_quantiles_at_any_degrees_of_freedom(float32):
    freedoms = np.float32([1, 2, 5, 100, 1e4, 1e8])
    f, a, b = np.meshgrid(np.float32([0, 1e-6, 0.9, 1, 1.1, 4, 50, np.inf]), freedoms[:4], freedoms)
    expected = special.fdtrc(*np.float64([a, b, f]))
    assert_allclose(jax.jit(compute_f_tail)(f, a, b), expected, rtol=5e-5, atol=1e-30)
    quantile = jax.jit(functools.partial(compute_t_quantile, 0.95))(freedoms)
    assert_allclose(quantile, special.stdtrit(np.float64(freedoms), 0.975), rtol=1e-5)


def test_one_export_serves_a_cpu_and_a_tpu_with_a_symbolic_batch():
    fit = lf.fit_closed_form(X, Y)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32)
    exported = jax.export.export(jax.jit(fit.predict), platforms=("cpu", "tpu"))(rows)
    prediction = exported.call(jax.device_put(X, jax.devices("cpu")[0]))
    assert compute_distance(prediction, compute_predictions(X, Y), Y) < 1e-5
    for_tpu = jax.export.export(jax.jit(fit.predict), platforms=("tpu",))(rows)
    assert find_64_bit_types(for_tpu.mlir_module()) == []
