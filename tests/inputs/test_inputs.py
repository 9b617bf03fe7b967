"""Input as users really hold it. x64 is off unless a test turns it on."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import assert_same_bandwidth
from numpy.testing import assert_allclose, assert_array_equal

from jaxkde import fit, logpdf, loo_logpdf, lscv, pdf, select_bandwidth

# Each takes (data, bandwidth, weights) and gives a scalar.
FUNCTIONS = {
    "pdf": lambda x, h, w: pdf(jnp.zeros(np.shape(x)[1:]), x, h, weights=w),
    "logpdf": lambda x, h, w: logpdf(jnp.zeros(np.shape(x)[1:]), x, h, weights=w),
    "loo_logpdf": lambda x, h, w: loo_logpdf(x, h, weights=w).sum(),
    "lscv": lambda x, h, w: lscv(x, h, weights=w),
}


@pytest.mark.parametrize(
    ("offset", "sd", "kind"),
    [
        (1_700_000_000, 60, float),
        (1_700_000_000_000, 60, int),
        (17 * 10**17, 60, int),
        (5e6, 2, float),
    ],
)
def test_large_offsets(offset, sd, kind, rng):
    data = (sd * rng.normal(size=200)).astype(kind) + offset
    centred = data - offset
    kde, expected = fit(data), fit(centred)
    assert_same_bandwidth(kde.bandwidth, expected.bandwidth, 1e-3)
    assert_allclose(pdf(data, data, sd / 3), pdf(centred, centred, sd / 3), rtol=1e-4)
    assert_allclose(lscv(data, sd / 3), lscv(centred, sd / 3), rtol=1e-4)
    passed_through = jax.jit(lambda kde: kde)(kde)
    assert_allclose(passed_through.pdf(data), kde.pdf(data), rtol=1e-6)


def test_float32_input_with_an_offset_loses_nothing_more(rng):
    data = (5e6 + 2 * rng.normal(size=(200, 2))).astype(np.float32)
    centred, H = data - np.float32(5e6), np.array([[1, 0.3], [0.3, 0.7]])
    expected = logpdf(centred, centred, H)
    assert_allclose(jax.jit(logpdf)(data, data, H), expected, rtol=1e-5)
    assert_allclose(jax.jit(fit(data, H).logpdf)(data), expected, rtol=1e-5)


@pytest.mark.parametrize("units", [[1e-15, 1e-15], [1e15, 1e15], [1, 1e9]])
def test_logpdf_shifts_with_the_units(units, rng):
    data, H = rng.normal(size=(30, 2)), np.array([[1, 0.3], [0.3, 0.7]])
    scaled = logpdf(data * units, data * units, H * np.outer(units, units))
    assert_allclose(scaled, logpdf(data, data, H) - np.log(units).sum(), atol=1e-4)


@pytest.mark.parametrize(
    "data",
    [
        np.array([0, 200, 255], np.uint8),
        jnp.array([0, 200, 255], jnp.uint8),
        np.array([True, False, True]),
        [0, 200.0, 255],
        np.array([0, 200, 255], np.float16),
        jnp.array([0, 200, 255], jnp.bfloat16),
        np.ma.array([0, 200, 255]),
        pd.Series([0, 200, 255], dtype="Int64"),
        pd.Series([True, False, True], dtype="boolean"),
        pl.Series([0, 200, 255]),
    ],
    ids=lambda data: f"{type(data).__name__}-{getattr(data, 'dtype', '')}",
)
def test_array_likes(data):
    plain = np.array([float(value) for value in data])
    result = pdf(data, data, 50)
    assert result.dtype == np.float32
    assert_allclose(result, pdf(plain, plain, 50.0), rtol=1e-6)


def test_a_list_of_tracers():
    slope = jax.grad(lambda a: logpdf(0.0, [a, a], 1.0))(2.0)
    assert_allclose(slope, -2, rtol=1e-6)


@pytest.mark.slow
def test_float32_stays_float32_with_x64_on(rng, x64):
    data = rng.normal(size=50).astype(np.float32)
    assert pdf(0.0, data, 0.5).dtype == lscv(data, 0.5).dtype == np.float32
    assert fit(data).pdf(data).dtype == np.float32
    assert pdf(np.zeros(1), data, 0.5).dtype == np.float64


@pytest.mark.parametrize(
    "frame", [pd.DataFrame, lambda c: pd.DataFrame(c).convert_dtypes(), pl.DataFrame]
)
def test_data_frames(frame):
    data = frame({"a": [1, 2, 4], "b": [0.5, 0.1, 0.2]})
    plain = [[1, 0.5], [2, 0.1], [4, 0.2]]
    assert_allclose(pdf(data, data, 1.0), pdf(plain, plain, 1.0))
    with pytest.raises(ValueError, match="order"):
        fit(data, 1.0).pdf(data[["b", "a"]])
    with pytest.raises(ValueError, match="1 of its 2 rows"):
        fit(frame({"a": [1, None], "b": [0.5, 0.1]}), 1.0)
    with pytest.raises(TypeError, match="column 'day'"):
        fit(frame({"a": [1.0, 2.0], "day": np.array([0, 1], "datetime64[ms]")}), 1.0)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (["1", "2"], "real numbers"),
        (pd.Series(["1", "2"]), "real numbers"),
        (np.array([0, 1], "datetime64[D]"), "real numbers"),
        (np.array([0, 1], "timedelta64[s]"), "real numbers"),
        ([1j, 2], "real numbers"),
        (np.ma.array([1, 2], mask=[0, 1]), "masked"),
        ([[1, 2], [3]], "ragged"),
        ([1, np.nan, np.inf], "2 of its 3 rows"),
        (jnp.array([1, np.nan]), "1 of its 2 rows"),
        ([-1e300, 1e300], "jax_enable_x64"),
        ([], "no rows"),
        (1.0, "shape"),
        (np.zeros((2, 2, 2)), "shape"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(data, 1.0)


def test_special_points():
    points = jnp.array([[np.nan, 0], [np.inf, 0], [-np.inf, np.inf], [1e30, 0], [0, 0]])
    data, H = jnp.zeros((1, 2)), np.array([[1, 0.0], [0, 1]])
    assert_allclose(pdf(points, data, H), [np.nan, 0, 0, 0, 1 / (2 * np.pi)], rtol=1e-6)
    assert_array_equal(logpdf(points, data, H)[:4], [np.nan, -np.inf, -np.inf, -np.inf])
    slopes = jax.grad(lambda *args: pdf(*args)[1:].sum(), (1, 2))(points, data, H)
    assert all(np.isfinite(slope).all() for slope in slopes)
    assert np.isnan(jax.grad(pdf)(np.nan, [0.0], 1.0))
    assert pdf([], [1.0], 1.0).shape == pdf([], data, 1.0).shape == (0,)


@pytest.mark.parametrize("data", [np.ones((1, 3)), np.ones((5, 3)), np.ones((2, 3))])
def test_degenerate_data_work_with_a_given_bandwidth(data):
    assert_allclose(pdf(np.ones(3), data, 1.0), (2 * np.pi) ** -1.5, rtol=1e-6)


T = np.linspace(0, 1, 50) ** 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([1.0], "at least 2 rows"),
        (np.full(50, 0.1), "constant"),
        (np.c_[T, np.full(50, 0.1)], r"constant in column\(s\) \[1\]"),
        (np.c_[T, 2 * T], r"\[0, 1\] are collinear"),
        (pd.DataFrame({"a": T, "b": np.sin(9 * T), "c": 3 - T}), r"\['a', 'c'\] are collinear"),
        (np.zeros((2, 500)), "transpose"),
        (1e-25 * np.c_[T, np.sin(9 * T)], "does not fit in float32"),
    ],
)
def test_degenerate_data_cannot_select(data, message):
    with pytest.raises(ValueError, match=message):
        select_bandwidth(data)


def test_weights_act_as_copies_at_any_scale():
    expected = pdf([0.0, 2.0], [0, 0, 1, 3], 1.0)
    for scale in 1, 1e-60, 1e60:
        weights = np.array([2, 1, 1]) * scale
        assert_allclose(pdf([0.0, 2.0], [0, 1, 3], 1.0, weights=weights), expected, rtol=1e-6)
        assert weights[0] == 2 * scale


def test_a_fit_keeps_its_own_copy():
    data = np.zeros(64, np.float32)
    kde = fit(data, 1.0)
    data += 5
    assert_allclose(kde.pdf(0), 0.39894, rtol=1e-4)


@pytest.mark.parametrize(
    ("weights", "message"),
    [([1, -1, 1], "negative"), ([1, np.nan, 1], "NaN"), ([0, 0, 0], "all zero"), ([1, 1], "shape")],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        pdf(0.0, [0, 1, 3], 1.0, weights=weights)


def test_too_few_effective_rows():
    with pytest.raises(ValueError, match="effective sample size"):
        select_bandwidth([0, 1, 3], weights=[100, 1, 1])
    for function in lscv, loo_logpdf:
        with pytest.raises(ValueError, match="two rows"):
            function([0, 1], 1.0, weights=[1, 0])


@pytest.mark.parametrize(
    ("bandwidth", "message"),
    [
        (0, "positive"),
        ([1, -1], "positive"),
        (np.nan, "finite"),
        ([[1, 0.5], [0.2, 1]], "symmetric"),
        ([[1, 2], [2, 1]], "positive definite"),
        ([1, 1, 1], "match the data"),
        (np.ones((2, 3)), "square"),
    ],
)
def test_bad_bandwidth(bandwidth, message):
    with pytest.raises(ValueError, match=message):
        pdf([0, 0], np.eye(2), bandwidth)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "gauss"}, "'gaussian'"),
        ({"criterion": "ucv"}, "'lscv', 'plugin'"),
        ({"structure": "diag"}, "'full', 'diagonal', 'scalar'"),
        ({"optimizer": "adam"}, "optax.adam"),
        ({"max_steps": -1}, "max_steps"),
        ({"init": -1.0}, "init must be positive"),
        ({"criterion": "normal", "trace": True}, "runs no search"),
        ({"bandwidth": 1.0, "structure": "full"}, "leave out structure"),
        ({"strucure": "full"}, "strucure"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit([0, 1, 3], **options)


def test_points_must_match_the_columns():
    with pytest.raises(ValueError, match="last axis"):
        pdf(np.zeros((2, 5)), np.eye(2), 1.0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bad_traced_values_spoil_only_their_own_lane(name, rng):
    data, H, w = (
        np.tile(rng.normal(size=(5, 2)), (8, 1, 1)),
        np.tile(np.eye(2), (8, 1, 1)),
        np.ones((8, 5)),
    )
    data[1, 0], w[1, 0] = np.nan, 0  # Absent, so this lane is fine.
    data[2, 0], w[3, 0], w[4], w[5] = np.inf, -0.1, 0, -1
    H[6, 0, 1], H[7] = 0.5, -np.eye(2)
    value, slopes = jax.vmap(jax.value_and_grad(FUNCTIONS[name], (0, 1, 2)))(data, H, w)
    for part in value, *slopes:
        assert np.isfinite(part[:2]).all()
        assert np.isnan(part[2:]).all()


def test_importing_changes_no_setting():
    program = "import jax; a = dict(jax.config.values); import jaxkde; b = jax.config.values; "
    program += "assert all(b[key] == a[key] for key in a)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_fit_names_a_misspelt_keyword():
    with pytest.raises(TypeError, match="no keyword critrion; it passes on criterion"):
        fit([0.0, 1.0], critrion="scv")
