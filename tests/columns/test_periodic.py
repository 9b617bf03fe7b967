"""Periodic columns, against sums over images."""

import jax
import numpy as np
import oracle
import pandas as pd
import pytest
from helpers import assert_derivatives, assert_same_bandwidth
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, special, stats

from jaxkde import fit, logpdf, loo_logpdf, lscv, pdf, plot, select_bandwidth

DAY, KEY = (0, 24), jax.random.key(0)
HOURS = np.linspace(0, 24, 241)


def log_wrapped(points, data, H, turns=12):
    """The log kernel, with the first column periodic over a day."""
    shifts = 24 * np.arange(-turns, turns + 1)[:, None] * np.eye(data.shape[1])[0]
    return special.logsumexp([oracle.log_kernel(points + s, data, H) for s in shifts], 0)


def around_midnight(rng, n):
    return rng.vonmises(0, 2.5, n) * 12 / np.pi % 24


@pytest.mark.parametrize("h", [0.05, 1.0, 5.3, 5.4, 30.0])
def test_density_and_lscv_match_the_sum_over_images(h, rng):
    x, w, H = around_midnight(rng, 20), rng.dirichlet(np.ones(20)), np.array([[h**2]])
    options, rows = {"weights": w, "periodic": DAY}, x[:, None]
    expected = special.logsumexp(log_wrapped(HOURS[:, None], rows, H), 1, b=w[None])
    assert_allclose(logpdf(HOURS, x, h, **options), expected, rtol=1e-4, atol=1e-4)
    assert_allclose(logpdf(HOURS - 48, x + 2.4e9, h, **options), expected, rtol=1e-4, atol=1e-4)
    others = special.logsumexp(log_wrapped(rows, rows, H), 1, b=w * (1 - np.eye(20)))
    assert_allclose(loo_logpdf(x, h, **options), others - np.log(1 - w), rtol=1e-4, atol=1e-4)
    square = w @ np.exp(log_wrapped(rows, rows, 2 * H)) @ w
    criterion = square - 2 * w @ np.exp(others) / (1 - w @ w)
    for method in "exact", "fft":
        assert_allclose(lscv(x, h, method=method, **options), criterion, rtol=5e-4)


def test_hours_that_peak_at_midnight(rng):
    kde = fit(pd.Series(around_midnight(rng, 2000), name="hour"), periodic=DAY)
    assert_allclose(kde.pdf([0, 24]), stats.vonmises(2.5).pdf(0) * np.pi / 12, rtol=0.08)
    assert_allclose(kde.pdf(0), kde.pdf(24), rtol=1e-5)
    assert_array_equal(kde.pdf([np.inf, np.nan]), [0, np.nan])
    assert "periodic: hour from 0 to 24" in repr(kde)
    assert "bound" not in repr(kde)
    assert_array_equal(kde.grid().axes[0][np.array([0, -1])], DAY)


@pytest.mark.parametrize("kernel", ["gaussian", pytest.param("biweight", marks=pytest.mark.slow)])
def test_one_column_agrees_with_itself(kernel, rng):
    x = np.linspace(0, 24, 2401)
    for data, h in (around_midnight(rng, 20), 9.0), (rng.random(20), 0.5):
        kde = fit(data, h, kernel=kernel, periodic=DAY)
        integral = integrate.cumulative_trapezoid(np.asarray(kde.pdf(x), float), x, initial=0)
        assert_allclose(kde.cdf(x), integral, atol=1e-4)
        assert_allclose(kde.cdf(kde.quantile([0.01, 0.5, 0.99])), [0.01, 0.5, 0.99], atol=1e-4)
        assert_array_equal(kde.cdf([-1, 0, 24, 25]), [0, 0, 1, 1])
        draws = np.asarray(kde.sample(KEY, 2000))
        assert 0 <= draws.min() <= draws.max() <= 24
        assert stats.kstest(draws, kde.cdf).pvalue > 1e-4


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("n", "criterion"), [(200, "auto"), (200, "plugin"), (200, "normal"), (3000, "auto")]
)
def test_turning_the_zero_does_not_change_the_bandwidth(n, criterion, rng):
    z = rng.normal(size=n)
    for hours in around_midnight(rng, n), 0.01 * z, z + 11 * (z > 0.5), np.round(2 * z):
        first, *others = (
            select_bandwidth(hours + turn, periodic=period, criterion=criterion)
            for turn, period in [(0, DAY), (12, DAY), (5.3, DAY), (0, (-12, 12))]
        )
        assert first.converged
        for other in others:
            assert_same_bandwidth(other.bandwidth, first.bandwidth, 5e-3)


@pytest.mark.slow
def test_both_engines_select_alike_beside_a_free_column(rng):
    data = np.c_[around_midnight(rng, 500), rng.normal(size=500)]
    exact, fft = (select_bandwidth(data, periodic={0: DAY}, method=m) for m in ("exact", "fft"))
    assert exact.converged & fft.converged
    assert exact.bandwidth[0, 1] == 0
    assert_same_bandwidth(fft.bandwidth, exact.bandwidth, 0.02)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    "bandwidth",
    [[0.02, 0.02], [0.7, 0.2], [20, 0.2], [[0.5, 0.1], [0.1, 0.05]]],
    ids=["narrow", "usual", "wide", "correlated"],
)
def test_grids_and_the_fft_wherever_the_limits_lie(bandwidth, rng):
    data = np.c_[around_midnight(rng, 20_000), rng.exponential(size=20_000)]
    kde = fit(data, bandwidth, periodic={0: DAY}, bounds={1: (0, None)})
    H = oracle.as_matrix(bandwidth, 2)
    if H[0, 1]:
        point, mirror = np.array([[23.9, 0.1]]), np.array([1, -1])
        images = [log_wrapped(point * sign, data, H, 1) for sign in (1, mirror)]
        assert_allclose(kde.pdf(point), np.exp(images).sum() / len(data), rtol=1e-4)
    for limits in None, {0: (-12, 12)}, {0: (1, 3)}, {0: (-30, 30)}:
        grid = kde.grid(41, limits)
        exact = kde.pdf(np.stack(np.meshgrid(*grid.axes, indexing="ij"), -1))
        assert_allclose(grid.density, exact, atol=1e-3 * exact.max())
    exact = kde.pdf(data[:2000])
    assert_allclose(kde.pdf(data[:2000], method="fft"), exact, atol=1e-3 * exact.max())


def test_a_grid_about_midnight_interpolates_any_hour(rng):
    kde = fit(around_midnight(rng, 20), 1.0, periodic=DAY)
    points = np.r_[HOURS, -12, 12, -3, 47]
    assert_allclose(kde.grid(limits=(-12, 12)).interpolate(points), kde.pdf(points), atol=1e-4)


def test_a_plot_about_midnight_marks_every_row(rng):
    data = rng.uniform(0, 24, 20)
    ax = plot.density(fit(data, 30.0, periodic=DAY), Figure().gca(), limits=(-12, 12))
    assert_allclose(ax.lines[1].get_xdata(), (data + 12) % 24 - 12, atol=1e-5)
    assert ax.get_ylim()[0] <= 0


def test_marginal_and_conditional(rng):
    data = np.c_[around_midnight(rng, 20), rng.normal(size=20)]
    kde, y = fit(data, [1.0, 0.5], periodic={0: DAY}), np.linspace(-6, 6, 241)
    joint, marginal = kde.pdf(np.c_[np.full(241, 23.9), y]), kde.marginal(0).pdf(23.9)
    assert_allclose(np.trapezoid(joint, y), marginal, rtol=1e-4)
    assert_allclose(kde.conditional(0, -0.1).pdf(y), joint / marginal, rtol=1e-4, atol=1e-9)
    assert_allclose(np.trapezoid(kde.conditional(1, 0.2).pdf(HOURS), HOURS), 1, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("n", [2000, 40_000])
def test_regions_cover(n, rng):
    kde = fit(around_midnight(rng, n), 0.5, periodic=DAY)
    fresh = kde.pdf(around_midnight(rng, 10_000))
    shares = [(fresh >= level).mean() for level in kde.hdr_levels([0.5, 0.95])]
    assert_allclose(shares, [0.5, 0.95], atol=0.03)


@pytest.mark.slow
def test_derivatives(rng, x64):
    def total(data, h):
        return logpdf(data[:3] + 30, data, h, periodic=DAY).sum()

    assert_derivatives(total, (around_midnight(rng, 10) - 3, 2.0), rng)


@pytest.mark.slow
def test_gradient_of_the_selection(rng, x64):
    data, direction = around_midnight(rng, 100), rng.normal(size=100)

    def bandwidth(t):
        return select_bandwidth(data + t * direction, periodic=DAY).bandwidth

    assert_allclose(jax.grad(bandwidth)(0.0), (bandwidth(1e-4) - bandwidth(-1e-4)) / 2e-4, 2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"periodic": (0, None)}, "both ends"),
        ({"periodic": (24, 0)}, "low < high"),
        ({"periodic": 24}, r"periodic must be \(low, high\)"),
        ({"periodic": DAY, "bounds": DAY}, "can have no bounds"),
        ({"periodic": DAY, "transform": "log"}, "can have no bounds or transform"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        fit([1.0, 2.0], 1.0, **options)


def test_what_a_period_cannot_do():
    with pytest.raises(ValueError, match="ambiguous"):
        fit(np.eye(2), 1.0, periodic=((0, 24), (1, 366)))
    with pytest.raises(ValueError, match="constant"):
        fit([0, 24, 48], periodic=DAY)
    with pytest.raises(TypeError, match="not traced"):
        jax.jit(lambda high: pdf(0.0, [1.0], 1.0, periodic=(0, high)))(24.0)
    with pytest.raises(ValueError, match="periodic columns"):
        fit([1.0], 1.0, periodic=DAY).band(KEY, 0.0)
