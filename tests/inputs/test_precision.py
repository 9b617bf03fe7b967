"""float32 must not quietly merge what the user's data tell apart. x64 is off unless stated."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import polars as pl
import pytest
from helpers import assert_same_bandwidth
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxkde
from jaxkde import dkw_test, ecdf, ecdf_band, empirical, fit, logpdf, pdf

R = np.random.default_rng(0)
CODED = np.r_[np.zeros(60), 1.7e9 + 30 * R.normal(size=140)]
ORDERED = {
    "a code beside Unix times": CODED,
    "p-values": np.array([1e-300, 1e-60, 1e-50, 0, 0.2, 0.5, 1 - 1e-12, 1]),
    "nanoseconds": np.r_[0, 17 * 10**17 + R.integers(0, 50, 30)],
    "infinities": np.array([-np.inf, 1, 2, 3, 1e300, np.inf]),
}
BURSTS = 1.7e9 + np.repeat(3.15e7 * R.random(20), 100) + 3 * R.normal(size=2000)


@pytest.mark.parametrize("name", ORDERED)
def test_ecdf_is_exact(name, rng):
    x = ORDERED[name]
    w, below = rng.random(len(x)), x[None] <= x[:, None]
    assert_allclose(ecdf(x, x), below.mean(1), rtol=1e-6)
    assert_allclose(ecdf_band(x, x).estimate, below.mean(1), rtol=1e-6)
    assert_allclose(ecdf(x, x, weights=w), np.average(below, 1, w), rtol=1e-6)
    traced = jax.jit(lambda w: ecdf(x, x, weights=w))(w)
    assert_allclose(traced, np.average(below, 1, w), rtol=1e-5)
    both = np.stack([x, rng.permutation(x)], 1)
    assert_allclose(ecdf(both, both), (both[None] <= both[:, None]).all(-1).mean(1), rtol=1e-5)


def test_ecdf_at_float32_points_keeps_the_order_of_finer_rows():
    for x, t in (CODED, 1.7e9), (ORDERED["p-values"], 0), (ORDERED["p-values"], 1 - 2**-24):
        point, expected = np.float32(t), (x <= float(np.float32(t))).mean()
        assert_allclose([ecdf(point, x), jax.jit(lambda t, x=x: ecdf(t, x))(point)], expected, 1e-6)
    assert jax.jit(lambda x: ecdf(-1e-60, x))(np.zeros(2)) == 0


def test_a_value_ties_with_its_own_float32(rng):
    x = np.round(rng.normal(size=200), 1)
    expected, rounded = (x <= x[:, None]).mean(1), jnp.asarray(x)
    for value in ecdf(rounded, x), ecdf(x, rounded), jax.vmap(lambda t: ecdf(t, x))(x):
        assert_allclose(value, expected, rtol=1e-6)
    assert ecdf(empirical.quantile(1, x), x) == 1


def test_infinite_rows_count_wherever_only_order_does():
    x = np.array([1, 2, 3, np.inf])
    assert ecdf(5, x) == 0.75
    for weights in None, np.ones(4):
        assert_array_equal(empirical.quantile([0.5, 1], x, weights=weights), [2, np.inf])
    assert empirical.expectation(lambda x: 1 / x, x[[0, 3]]) == 0.5
    assert empirical.expectation(lambda x: x, x[::-1]) == np.inf
    assert empirical.expectation(lambda x: x, [1e-50, 1.0]) == 0.5
    expected = stats.kstest(x, stats.expon.cdf).statistic
    assert_allclose(dkw_test(x, stats.expon.cdf).statistic, expected, rtol=1e-6)
    with pytest.raises(ValueError, match="NaN in 1 of"):
        ecdf(5, [1, np.nan, np.inf])


def test_a_quantile_is_a_row_or_an_error():
    assert empirical.quantile(0.1, np.where(CODED == 0, -9999, CODED)) == -9999
    assert empirical.quantile(0.6, ORDERED["p-values"]) == np.float32(0.2)
    for p, name in (0.3, "p-values"), (0.8, "infinities"):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            empirical.quantile(p, ORDERED[name])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: pdf(x, x, 1.0),
        lambda x: jaxkde.cdf(x, x, 1.0),
        lambda x: jaxkde.loo_logpdf(x, 1.0),
        lambda x: jaxkde.lscv(x, 1.0),
        lambda x: jaxkde.lscv_loss(x, 1.0),
        lambda x: fit(np.c_[np.arange(len(x)) % 7, x], [[1, 0.5], [0.5, 1]]),
        lambda x: fit(x[::100], 1.0),
        lambda x: fit(jnp.asarray(x - 1.7e9), 1.0),
        lambda x: fit(np.r_[np.linspace(0, 9, 1900), x[:100]], 1.0),
        lambda x: fit(x, 1e3, adjust=1e-3),
        jaxkde.select_bandwidth,
        fit,
    ],
)
def test_a_bandwidth_that_float32_cannot_resolve_is_refused(call):
    with pytest.raises(ValueError, match="jax_enable_x64"):
        call(BURSTS)


@pytest.mark.parametrize("x", [BURSTS, np.r_[np.linspace(0, 9, 1900), BURSTS[:100]]])
def test_it_is_nan_where_traced(x):
    value, slope = jax.vmap(jax.value_and_grad(lambda h: pdf(x[-1], x, h)))(np.array([1.0, 1e5]))
    assert_array_equal(np.isnan([value, slope]), [[True, False]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(("bursts", "size"), [(20, 100), (5, 400), (100, 20), (200, 10)])
def test_with_x64_the_default_suits_a_burst(bursts, size, rng, x64):
    x = 1.7e9 + np.repeat(3.15e7 * rng.random(bursts), size) + 3 * rng.normal(size=bursts * size)
    kde = fit(x)
    assert_same_bandwidth(kde.bandwidth, 3 * 1.06 * size**-0.2, 0.4)
    expected = oracle.logpdf(x[:9, None] - x[0], x[:, None] - x[0], np.square([[kde.bandwidth]]))
    assert_allclose(kde.logpdf(x[:9]), expected, atol=1e-6)


@pytest.mark.parametrize(
    "far",
    [
        lambda r: r.uniform(-1e6, 1e6, 200),
        lambda r: np.full(600, 1e9),
        lambda r: np.full(18_000, 1e9),
        lambda r: np.exp(8 + 3 * np.abs(r.normal(size=200))),
    ],
    ids=["outliers", "a code", "a code in most rows", "a long tail"],
)
@pytest.mark.parametrize("centre", [0, 1.7e9])
def test_far_rows_leave_the_bulk_resolved(far, centre, rng):
    bulk = rng.normal(size=1800)
    x = rng.permutation(np.r_[bulk, far(rng)]) + centre
    kde, points = fit(x, 0.3), np.linspace(-2, 2, 9)
    assert_allclose(kde.pdf(points + centre), pdf(points, bulk, 0.3) * 1800 / len(x), rtol=1e-4)
    assert np.isfinite(kde.logpdf(x)).all()
    assert_allclose(jax.jit(lambda h: pdf(centre, x, h))(0.3), kde.pdf(centre), rtol=1e-4)


@pytest.mark.slow
def test_the_default_ignores_a_code_in_most_rows(rng):
    bulk = rng.normal(size=200)
    coded = fit(rng.permutation(np.r_[bulk, np.full(1800, 1e9)]))
    assert_same_bandwidth(coded.bandwidth, fit(bulk).bandwidth, 0.01)


def test_a_point_beside_a_stray_is_refused():
    kde = fit(CODED, 10.0)
    for again in kde, pickle.loads(pickle.dumps(kde)):
        assert_allclose(again.pdf([0, 1e4]), [0.3 * 0.039894, 0], rtol=1e-4)
        for call in again.pdf, again.cdf:
            with pytest.raises(ValueError, match=r"beside \[0.0\].*jax_enable_x64"):
                call(10.0)


def test_the_origin_follows_no_stride_and_goes_by_weight(rng):
    x = 1.7e9 + 30 * rng.normal(size=4096)
    x[::4] = 0
    assert_allclose(pdf(1.7e9, x, 9.0), 0.75 * pdf(0, x[x > 0] - 1.7e9, 9.0), rtol=1e-4)
    light = np.r_[x[1:4], rng.normal(size=4000)]
    weights = np.where(light > 9, 1, 1e-9)
    expected = pdf(0, x[1:4] - 1.7e9, 9.0)
    assert_allclose(pdf(1.7e9, light, 9.0, weights=weights), expected, rtol=1e-4)


@pytest.mark.parametrize(
    "table", [pd.DataFrame, pl.DataFrame, lambda c: [*zip(*c.values(), strict=True)]]
)
def test_nanoseconds_beside_a_float_column(table, rng):
    ticks, y = rng.integers(0, 200, 30), rng.normal(size=30)
    data = table({"t": (17 * 10**17 + ticks).tolist(), "y": y.tolist()})
    plain = np.c_[ticks, y]
    assert_allclose(pdf(data, data, [9, 1]), pdf(plain, plain, [9, 1]), rtol=1e-3)


def test_weights_far_apart():
    x, at_light = np.array([0.0, 100]), np.log(1e-60) + stats.norm.logpdf(0)
    w = np.array([1e30, 1e-30])
    assert_allclose(logpdf(100, x, 1.0, weights=w), at_light, rtol=1e-6)
    traced = jax.jit(jax.value_and_grad(lambda w: logpdf(100, x, 1.0, weights=w)))
    value, slope = traced(w)
    assert_allclose([value, *slope * w], [at_light, -1, 1], rtol=1e-5)
    assert_allclose(logpdf(100, x, 1.0, weights=[1, 1e-300]), np.log(1e-300) - 0.91894, rtol=1e-6)
    assert_allclose(jaxkde.loo_logpdf(x, 50.0, weights=w), stats.norm.logpdf(100, 0, 50), 1e-5)
    # A conditional's weights are as far apart.
    given = fit([[0.0, 0], [20, 100]], 1.0).conditional(0, 0.0)
    assert_allclose(given.logpdf(100), -200 + stats.norm.logpdf(0), rtol=1e-6)


def test_weights_near_the_largest_float(rng):
    x, w = rng.normal(size=50), 1 + 2 * rng.random(50)
    huge = jnp.asarray(1e38 * w)
    assert_same_bandwidth(fit(x, weights=huge).bandwidth, fit(x, weights=w).bandwidth, 1e-3)

    def values(w):
        kde = fit(x, 0.3, weights=w, counts=np.full(50, 9))
        return jnp.r_[kde.pdf(0), kde.grid(3).density, ecdf(0, x, weights=w)]

    assert_allclose(jax.jit(values)(huge), values(w), rtol=1e-4)
