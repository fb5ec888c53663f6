"""Data as it really comes gives the clean result, or a message that names the cause."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from reference import X4, Y4, least_squares, make_problem

import linreg_flax as lf

BITS = np.random.default_rng(0).integers(0, 2, (40, 4))


def read_only(values):
    values = np.float32(values)
    values.flags.writeable = False
    return values


FORMS = {
    "list": np.ndarray.tolist,
    "tuple of rows": tuple,
    "int8": np.int8,
    "uint64": np.uint64,
    "bool": lambda a: a > 0,
    "float16": np.float16,
    "longdouble": np.longdouble,
    "object": lambda a: a.astype(object),
    "big-endian": lambda a: a.astype(">f4"),
    "bfloat16 on device": lambda a: jnp.asarray(a, jnp.bfloat16),
    "int32 on device": jnp.asarray,
    "bool on device": lambda a: jnp.asarray(a, bool),
    "Fortran order": lambda a: np.asfortranarray(a, np.float32),
    "strided": lambda a: np.repeat(np.float32(a), 2, axis=0)[::2],
    "read-only": read_only,
    "nothing masked": np.ma.masked_invalid,
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_other_forms_give_the_clean_result(form):
    X = BITS[:, :2]
    y = BITS[:, 2]
    w = BITS[:, 3]
    coef, intercept = least_squares(X, y, 0, w)
    convert = FORMS[form]
    for solve, atol in ((lf.fit_closed_form, 1e-6), (lf.fit_sgd, 1e-3)):
        fit = solve(convert(X), convert(y), weights=convert(w))
        assert fit.coef.dtype == np.float32
        assert_allclose(fit.predict(convert(X)), X @ coef + intercept, atol=atol)
    assert_allclose(lf.mse(convert(y), convert(w)), np.mean((y - w) ** 2), rtol=1e-6)
    assert_allclose(lf.Standardizer.fit(convert(X)).mean, X.mean(0), rtol=1e-6)


def test_a_large_memory_map(tmp_path):
    X, y = make_problem(0, 300_000, 5)
    np.save(tmp_path / "X.npy", np.asfortranarray(X))
    fit = lf.fit_closed_form(np.load(tmp_path / "X.npy", mmap_mode="r"), y)
    assert_allclose(fit.coef, least_squares(X, y)[0], atol=1e-5)


def test_integers_become_the_default_float(x64):
    assert lf.fit_closed_form(BITS[:, :2], BITS[:, 2]).coef.dtype == np.float64
    assert lf.fit_closed_form(np.float16(X4), np.float16(Y4)).coef.dtype == np.float32


def test_a_masked_row_does_not_move_the_origin():
    x = np.r_[np.full(300, -1.0), 1.7e9 + np.arange(60)][:, None]
    fit = lf.fit_closed_form(x, np.arange(360) / 2, weights=x[:, 0] > 0)
    assert_allclose(fit.coef, [0.5], rtol=1e-6)


def corrupt_entry(values, index, value):
    values = np.array(values, np.float64)
    values[index] = value
    return values


FITS = [
    lf.fit_closed_form,
    lf.fit_sgd,
    lf.summarize,
    lambda X, y, **options: lf.sufficient_stats(X, y, **options).solve(),
    lambda X, y, **options: lf.fit_ridge_cv(X, y, [1.0], **options),
    lambda X, y, **options: lf.make_batches(X, y, 2, **options),
]
STATIC_FAULTS = [
    (X4[:, 0], Y4, None, ValueError, r"X has shape \(4,\).*reshape\(-1, 1\)"),
    (X4[None], Y4, None, ValueError, r"X has shape \(1, 4, 1\)"),
    (X4, Y4[:3], None, ValueError, "X has 4 rows and y has 3"),
    (X4[:0], Y4[:0], None, ValueError, "X is empty"),
    (X4[:, :0], Y4, None, ValueError, "X is empty"),
    (X4, Y4, np.ones(3), ValueError, r"weights has shape \(3,\)"),
    (X4 * 1j, Y4, None, TypeError, "X is complex.*numpy.block"),
]
OTHER_FAULTS = [
    (scipy.sparse.csr_array(X4), Y4, None, TypeError, "X is sparse.*toarray"),
    (X4, ["a", "b", "c", "d"], None, TypeError, "y holds <U1"),
    (X4, None, None, TypeError, "y holds object"),
    ([[1, 2], [3]], [1, 2], None, ValueError, "same length"),
    (np.ma.masked_equal(X4, 2), Y4, None, ValueError, "masked entries"),
    (list(np.ma.masked_equal(X4, 2)), Y4, None, ValueError, "masked entries"),
    (
        corrupt_entry(np.eye(5, 3), (3, 1), np.inf),
        np.ones(5),
        None,
        ValueError,
        "inf at row 3, column 1",
    ),
    (X4, corrupt_entry(Y4, 2, np.nan), None, ValueError, "y holds NaN.* at row 2"),
    (corrupt_entry(X4, [0, 2], np.nan), Y4, [0, 1, 1, 1], ValueError, "at row 2, column 0"),
    (corrupt_entry(X4, 1, 1e50), Y4, None, ValueError, "overflows float32"),
    (X4, Y4, [1, -2, 1, 1], ValueError, "not negative, but row 1 is -2"),
    (X4, Y4, [1, np.nan, 1, 1], ValueError, "row 1 is nan"),
    (X4, Y4, [0, 0, 0, 0], ValueError, "all weights are zero|positive weight"),
]


@pytest.mark.slow
@pytest.mark.parametrize("X, y, w, error, message", STATIC_FAULTS + OTHER_FAULTS)
def test_bad_data(X, y, w, error, message):
    for fit in FITS:
        with pytest.raises(error, match=message):
            fit(X, y, weights=w)


@pytest.mark.parametrize("X, y, w, error, message", STATIC_FAULTS)
def test_bad_shapes_and_types_are_refused_at_trace_time(X, y, w, error, message):
    with pytest.raises(error, match=message):
        jax.jit(lf.fit_closed_form)(X, y, weights=w)


def test_variation_below_float32_is_refused():
    with pytest.raises(ValueError, match="varies by less than float32"):
        lf.fit_closed_form(np.float64(X4) * 1e-60, Y4)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"ridge": -1}, ValueError, "ridge must be finite and not negative"),
        ({"ridge": jnp.asarray(np.nan)}, ValueError, "ridge must be finite"),
        ({"ridge": [1, 2]}, ValueError, "ridge has shape.*vmap"),
        ({"learning_rate": -0.1}, ValueError, "learning_rate must be"),
        ({"decay": np.inf}, ValueError, "decay must be"),
        ({"epochs": 0}, ValueError, "epochs must be at least 1"),
        ({"epochs": 2.5}, TypeError, "epochs must be a Python int"),
        ({"batch_size": -1}, ValueError, "batch_size must be at least 1"),
        ({"use_bias": "no"}, TypeError, "use_bias must be True or False"),
        ({"key": 0}, TypeError, r"jax.random.key\(0\)"),
        ({"init": {"kernel": np.ones(1)}}, ValueError, "init must be parameters of shapes"),
        ({"init": {"kernel": [[np.nan]], "bias": [0]}}, ValueError, "init holds NaN"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        lf.fit_sgd(X4, Y4, **options)


@pytest.mark.parametrize("start", [1.7e9, 1_700_000_000, 1_700_000_000_123_456_789])
def test_traced_masks_pick_their_own_origin(start):
    """Two clusters of timestamps, and padding of zeros."""
    steps = np.arange(30)
    X = np.r_[start + steps, start // 2 + steps, 0 * steps][:, None]
    y = np.r_[0.5 * steps, 2.0 * steps, 0 * steps]
    masks = np.arange(90) // 30 == np.arange(2)[:, None]
    fits = jax.vmap(lambda mask: lf.fit_closed_form(X, y, weights=mask))(masks)
    assert_allclose(fits.coef, [[0.5], [2]], rtol=1e-5)
    assert_allclose(np.asarray(fits.predict(X))[masks], y[:60], atol=1e-4)


@pytest.mark.parametrize("scale", [1e-300, 1e-38, 1e300])
def test_float64_weights_beyond_float32(scale):
    w = scale * np.array([1, 1, 1, 3])
    assert_allclose(lf.fit_closed_form(X4, Y4, weights=w).coef, [2.375], rtol=1e-5)
    assert_allclose(lf.mse(Y4, Y4 + X4[:, 0], weights=w), 32 / 6, rtol=1e-5)
    with pytest.raises(ValueError, match="weights"):
        lf.sufficient_stats(X4, Y4, weights=w).solve()


def test_a_schedule_is_not_a_learning_rate():
    for take in (lf.make_optimizer, lambda rate: lf.fit_sgd(X4, Y4, learning_rate=rate)):
        with pytest.raises(TypeError, match="learning_rate must be a number"):
            take(lambda step: 0.1)


def test_a_batch_far_larger_than_the_data_is_refused():
    assert lf.make_batches(X4, Y4, 1000).X.shape == (1, 1000, 1)
    with pytest.raises(ValueError, match=r"100,000,000.*only 4 rows.*batch_size=None"):
        lf.make_batches(X4, Y4, 10**8)


def test_the_advice_for_complex_data_gives_the_complex_fit():
    rng = np.random.default_rng(0)
    X, coef = (rng.normal(size=(*shape, 2)) @ [1, 1j] for shape in ((12, 8), (8,)))
    y = X @ coef
    with pytest.raises(TypeError) as error:
        lf.fit_closed_form(X, y)
    formulas = re.search(r"X = (.*) and y = (.*) with use_bias=False", str(error.value)).groups()
    real_X, real_y = (eval(formula, {"numpy": np, "X": X, "y": y}) for formula in formulas)
    fit = lf.fit_closed_form(real_X, real_y, use_bias=False)
    assert_allclose(fit.coef, np.r_[coef.real, coef.imag], atol=1e-6)
