"""Atoms, such as exact zeros and no-data codes: point masses to all but the density."""

import pickle

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from jaxkde import ecdf, fit, plot, select_bandwidth

KEY = jax.random.key(0)
slow = pytest.mark.slow


def with_zeros(rng, n=1000):
    return np.where(np.arange(n) < 0.6 * n, 0, rng.gamma(2, 5, n))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"bounds": (0, None)}, marks=slow),
        pytest.param({"bounds": (0, None), "kernel": "biweight"}, marks=slow),
        pytest.param({"periodic": (0, 100)}, marks=slow),
    ],
    ids=str,
)
def test_exact_zeros(options, rng):
    data = with_zeros(rng)
    kde = fit(data, **options)
    assert_allclose([kde.cdf(0), kde.probability(0, 0), 1 - kde.sf(0)], 0.6, atol=0.01)
    assert kde.cdf(-1e-6) < 0.01
    assert_array_equal(kde.quantile([0.1, 0.5]), 0)
    # Near a bound any reflected estimate is biased, so the measure is that of the other rows alone.
    rest = fit(data[data > 0], adaptive=False, **options)
    assert_allclose(kde.sf(1), 0.4 * rest.sf(1), atol=0.01)
    assert_allclose(kde.probability(1, 99), kde.sf(1) - kde.sf(99), atol=1e-3)
    assert_allclose(kde.mean(), 0.4 * rest.mean(), rtol=0.02)
    draws = np.asarray(kde.sample(KEY, 10_000))
    assert_allclose((draws == 0).mean(), 0.6, atol=0.015)
    assert (draws < 0).mean() < 0.01
    assert "point masses: 1 in column 0" in repr(kde)
    assert_array_equal(pickle.loads(pickle.dumps(kde)).cdf(0), kde.cdf(0))


def test_the_density_spreads_an_atom_over_the_resolution(rng):
    kde, x = fit(with_zeros(rng).round(1)), np.linspace(-0.25, 0.25, 500)
    assert_allclose(integrate.trapezoid(kde.pdf(x), x), 0.6, atol=0.01)
    assert_allclose(kde.pdf(0), 0.6 * stats.norm(0, 0.05).pdf(0), rtol=0.05)


def test_the_textbook_estimate_has_no_point_mass(rng):
    assert_allclose(fit(with_zeros(rng), adaptive=False).cdf(0), 0.3, atol=0.02)


@slow
def test_hourly_rain(rng):
    rain = np.where(rng.random(26_000) < 0.933, 0, np.ceil(rng.lognormal(1.1, 1.3, 26_000)) / 100)
    kde = fit(rain, bounds=(0, None))
    assert_allclose(kde.probability(0.01, None), (rain > 0).mean(), rtol=0.02)
    assert_allclose(kde.mean(), rain.mean(), rtol=0.02)


@slow
def test_atoms_in_several_columns(rng):
    a, b = with_zeros(rng), rng.permutation(with_zeros(rng))
    data = np.c_[a, b, rng.normal(np.where(a == 0, 5, 0), 1)]
    kde = fit(data)
    assert_allclose([kde.marginal(k).probability(0, 0) for k in (0, 1)], 0.6, atol=1e-3)
    both = ((a == 0) & (b == 0)).mean()
    assert_allclose(kde.probability([0, 0, None], [0, 0, None]), both, atol=2e-3)
    assert_allclose((kde.sample(KEY, 10_000)[:, :2] == 0).all(1).mean(), both, atol=0.015)
    assert_allclose(np.diag(kde.covariance()), data.var(0), rtol=0.1)
    assert_allclose([kde.conditional(0, v).mean()[1] for v in (0, 0.01, 5)], [5, 0, 0], atol=0.7)
    assert_allclose(kde.conditional(2, 5).marginal(0).cdf(0), 1, atol=0.01)
    assert_allclose(
        kde.conditional(0, 0).marginal(0).probability(0, 0), (b[a == 0] == 0).mean(), atol=0.01
    )


@slow
def test_atoms_under_jit_and_grad(rng):
    data = np.float32(with_zeros(rng, 300))
    assert_allclose(jax.jit(lambda x: fit(x).cdf(0))(data), 0.6, atol=0.01)
    slope = jax.grad(lambda x: fit(x).mean())(data)
    assert_allclose(slope @ data, data.mean(), rtol=0.01)


def test_five_codes(rng):
    data = np.r_[np.repeat([100, 200, 300, 400, 500], 40), rng.normal(size=800)]
    kde = fit(data)
    assert_allclose(kde.pdf(0), 0.32, rtol=0.2)
    assert_allclose(kde.cdf([99, 100, 499, 500]), [0.8, 0.84, 0.96, 1], atol=1e-3)


@pytest.mark.parametrize(
    ("codes", "mean", "digits"), [([-1, -2, -3, -4, -5], 50, 0), ([9999998, 9999999], 30, 9)]
)
def test_codes_leave_the_readings_their_bandwidth(codes, mean, digits, rng):
    readings = rng.normal(mean, 10, 800).round(digits)
    kde = fit(np.r_[np.repeat(codes, 200 // len(codes)), readings])
    assert_allclose(kde.bandwidth, select_bandwidth(readings).bandwidth, rtol=0.01)
    assert_allclose(kde.pdf(mean), 0.8 * stats.norm.pdf(0) / 10, rtol=0.15)
    assert_allclose(kde.probability(codes, codes), 0.2 / len(codes), atol=1e-3)


def test_a_code_near_the_largest_float(rng):
    data = np.r_[np.full(260, 9.97e36), rng.normal(size=740)]
    assert fit(data).quantile(0.9) == np.float32(9.97e36)


@pytest.mark.parametrize("kind", ["counts", "uneven levels"])
def test_heavy_levels_keep_the_cdf_near_the_ecdf(kind, rng):
    data = rng.poisson(1.5, 400) if kind == "counts" else np.log(rng.poisson(6, 400) + 0.5)
    assert_allclose(fit(data).cdf(data), ecdf(data, data), atol=0.1)


@pytest.mark.parametrize(("code", "text"), [(0, "60%"), (-9999, "60% at -9999")])
def test_a_plot_draws_a_stem_and_scales_to_the_rest(code, text, rng):
    data = with_zeros(rng)
    ax = plot.density(fit(np.where(data == 0, code, data)), Figure().gca(), rug=False)
    (x, y), stem = (line.get_data() for line in ax.lines)
    assert_allclose(integrate.trapezoid(y, x), 0.4, atol=0.01)
    assert_allclose(stem[1], [0, 0.6], atol=0.01)
    assert [label.get_text() for label in ax.texts] == [text]
    assert ax.get_ylim()[1] < 0.05
    assert ax.get_xlim()[0] > -30
