"""The search on data that make LSCV misbehave: ties, atoms, clusters and thin structure."""

import numpy as np
import oracle
import pandas as pd
import pytest
from helpers import REFERENCE, assert_same_bandwidth, metropolis, real_data, scott, widths
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer

import jaxkde
from jaxkde import Reason, Status, fit, select_bandwidth

SPOILERS = {
    "rounded": lambda x, rng: np.round(2 * x) / 2,
    "integer column": lambda x, rng: np.c_[np.round(x[:, 0]), x[:, 1:]],
    "resampled": lambda x, rng: rng.choice(x, len(x)),
    "resampled with noise": lambda x, rng: rng.choice(x, len(x)) + 1e-6 * rng.normal(size=x.shape),
    "metropolis": lambda x, rng: metropolis(2.5 * x, rng),
    "repeat visits": lambda x, rng: np.repeat(x[:50], 6, 0) + 1e-4 * x,
}


def assert_within(factor, H, other):
    ratio = widths(H, other)
    assert ((ratio > 1 / factor) & (ratio < factor)).all(), ratio


@pytest.mark.parametrize("criterion", ["auto", pytest.param("lscv", marks=pytest.mark.slow)])
@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_no_collapse(spoiler, d, criterion, rng):
    for _ in range(5):
        data = SPOILERS[spoiler](rng.normal(size=(300, d)), rng)
        result = select_bandwidth(data, criterion=criterion)
        assert result.converged or (criterion, result.status) == ("lscv", Status.FALLBACK)
        ratio = widths(result.bandwidth, 0.35**2 * np.eye(d))  # The best for a normal sample.
        assert ((ratio > 0.25) & (ratio < 2.5)).all()


@pytest.mark.slow
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_ties_are_found_in_any_order_and_units(spoiler, rng):
    data, units = SPOILERS[spoiler](rng.normal(size=(300, 2)), rng), np.array([-1e-3, 7e5])
    moved = select_bandwidth((rng.permutation(data) + 1e4) * units).bandwidth
    assert_same_bandwidth(moved / np.outer(units, units), select_bandwidth(data).bandwidth, 5e-3)


def test_copies_count_once(rng):
    rows = rng.normal(size=(100, 2))
    result = select_bandwidth(np.repeat(rows, 20, 0))
    assert_same_bandwidth(result.bandwidth, select_bandwidth(rows).bandwidth, 0.01)
    assert "a row occurs 20 times" in repr(result)


@pytest.mark.parametrize("stride", [2.4, 3.5, 5])
def test_a_metropolis_chains_region_covers_the_truth(stride, rng):
    shares = []
    for _ in range(8):
        kde = jaxkde.fit(metropolis(stride * rng.normal(size=(2000, 2)), rng))
        shares.append((kde.pdf(rng.normal(size=(4000, 2))) >= kde.hdr_levels(0.95)).mean())
    assert 0.92 <= np.mean(shares) <= 0.97


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize("readings", [2, 3, 20])
def test_repeat_readings_get_the_bandwidth_of_their_sites(readings, d, rng):
    for sites in rng.normal(size=(10, 480 // readings, d)):
        data = np.repeat(sites, readings, 0) + 1e-6 * rng.normal(size=(480, d))
        assert_within(2, select_bandwidth(data).bandwidth, select_bandwidth(sites).bandwidth)


@pytest.mark.parametrize("noise", [1e-7, 3e-7, 1e-6, 3e-6, 1e-5])
def test_copies_that_differ_in_their_last_digits(noise, rng):
    for x in rng.normal(size=(10, 300, 1)):
        data = rng.choice(x, 300)
        blurred = select_bandwidth(data + noise * rng.normal(size=data.shape))
        assert_within(2, blurred.bandwidth, select_bandwidth(data).bandwidth)


@pytest.mark.parametrize("decimals", [9, 1])
def test_a_no_data_code(decimals, rng):
    data = np.round(rng.normal(15, 3, 2000), decimals)
    data[:520] = -9999
    kde = jaxkde.fit(pd.Series(data, name="heat"))
    assert_same_bandwidth(kde.bandwidth, select_bandwidth(data[520:]).bandwidth, 0.01)
    assert 0.6 < kde.bandwidth < 1.1
    assert "atom: heat is -9999 in 26% of rows; the bandwidth is for the 74%" in repr(kde)
    assert ("rounded: heat to 0.1" in repr(kde)) == (decimals == 1)
    assert_allclose(kde.cdf(-100), 0.26, rtol=1e-4)  # The density keeps the atom.


@pytest.mark.parametrize("kind", ["origin", "rain"])
def test_an_atom_at_zero(kind, rng):
    if kind == "origin":
        data, zeros = rng.normal(size=(2000, 2)), 1000
    else:
        data, zeros = rng.gamma(2, 4, 2000), 1140
    data[:zeros] = 0
    result = select_bandwidth(data)
    assert result.converged
    assert_same_bandwidth(result.bandwidth, select_bandwidth(data[zeros:]).bandwidth, 0.01)
    assert f"is 0 in {zeros / 2000:.0%} of rows" in repr(result)
    assert_allclose(result.ties.left_out, zeros / 2000, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_thin_ring(rng):
    angle = rng.uniform(0, 2 * np.pi, 4096)
    data = np.c_[np.cos(angle), np.sin(angle)] + 0.003 * rng.normal(size=(4096, 2))
    result = select_bandwidth(data)
    assert (result.status, result.reason) == (Status.CONVERGED, Reason.FINE_STRUCTURE)
    assert_same_bandwidth(result.bandwidth, 0.0032**2 * np.eye(2), 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["auto", "plugin", "scv"])
@pytest.mark.parametrize(("d", "n"), [(10, 250), (5, 60), (4, 200)])
def test_three_clusters_among_few_rows(d, n, criterion, rng):
    one = jaxkde.theory.NormalMixture([1], np.zeros((1, d)), np.eye(d)[None])
    suits_one = one.optimal_bandwidth(n // 3, "scalar")
    for spacing in 30, 1000:
        centres = spacing * rng.normal(size=(3, d))
        data = rng.normal(size=(n, d)) + centres[np.arange(n) % 3]
        assert_within(2, select_bandwidth(data, criterion=criterion).bandwidth, suits_one)


@pytest.mark.slow
def test_two_clusters_in_twenty_dimensions(rng):
    data = rng.normal(size=(500, 20)) + 30 * rng.normal(size=(2, 20))[np.arange(500) % 2]
    assert_within(2, select_bandwidth(data).bandwidth, 0.8**2 * np.eye(20))


@pytest.mark.slow
def test_clusters_are_found_beside_far_outliers(rng):
    data = rng.normal(size=(200, 4)) + 100 * rng.normal(size=(3, 4))[np.arange(200) % 3]
    data[:4] += 1e4 * rng.normal(size=(4, 4))
    assert_within(2, select_bandwidth(data).bandwidth, 0.6**2 * np.eye(4))


@pytest.mark.slow
def test_a_dense_core_does_not_set_the_shape_for_all_rows(rng):
    data = rng.permutation(load_breast_cancer().data)  # 30 skewed and nearly collinear columns.
    data, fresh = data[:426], data[426:]
    assert np.median(jaxkde.fit(data).logpdf(fresh) - jaxkde.logpdf(fresh, data, scott(data))) > 0


@pytest.mark.slow
def test_lscv_falls_back_on_iris_and_its_raw_descent_collapses():
    iris = real_data("iris")
    result = select_bandwidth(iris, criterion="lscv", structure="diagonal")
    assert (result.status, result.reason) == (Status.FALLBACK, Reason.BELOW_RESOLUTION)
    assert "no sound minimum" in repr(result)
    default = select_bandwidth(iris, structure="diagonal")
    assert default.converged
    assert_same_bandwidth(result.bandwidth, default.bandwidth, 1e-4)
    assert_allclose(result.value, oracle.lscv(iris, np.asarray(result.bandwidth)), rtol=1e-4)
    raw = select_bandwidth(iris, structure="diagonal", guard=False)
    assert raw.status == Status.COLLAPSED
    assert widths(raw.bandwidth, REFERENCE["iris"]["H"]).min() < 1e-3


@pytest.mark.slow
def test_lscv_says_why_it_fell_back(rng):
    def reasons(samples):
        return {Reason(int(select_bandwidth(x, criterion="lscv").reason)) for x in samples}

    samples = rng.normal(size=(40, 300))
    assert Reason.REPEATED_ROWS in reasons(rng.choice(x, 300) for x in samples)
    assert Reason.FEW_NEIGHBOURS in reasons(np.repeat(x[:150], 2) + 3e-3 * x for x in samples)


@pytest.mark.slow
def test_too_few_rows_for_a_full_matrix(rng):
    samples = rng.normal(size=(10, 30, 5))
    results = [select_bandwidth(x, criterion="lscv") for x in samples]
    assert any(result.status == Status.FALLBACK for result in results)
    assert all(widths(result.bandwidth, np.eye(5)).min() > 0.02 for result in results)
    for x in samples:
        assert_within(3, select_bandwidth(x).bandwidth, 0.7**2 * np.eye(5))


@pytest.mark.parametrize("data", [[0] * 9 + [1, 5], np.repeat([1, 2, 3, 4, 5], 4), [0, 1]])
def test_tiny_discrete_samples(data):
    assert 0.5 <= select_bandwidth(data).bandwidth < 2


@pytest.mark.slow
@pytest.mark.parametrize(("d", "gap"), [(1, 1e3), (1, 1e5), (2, 1e3), (2, 1e5), (5, 1e3)])
def test_distant_clusters_get_a_bandwidth_for_one(d, gap, rng):
    for data in rng.normal(size=(10, 1000, d)) + gap * (np.arange(1000) % 2)[None, :, None]:
        result = select_bandwidth(data, structure="full" if d < 5 else "diagonal")
        assert (result.status, result.reason) == (Status.CONVERGED, Reason.FINE_STRUCTURE)
        assert "far finer" in repr(result)
        ratio = widths(result.bandwidth, 500 ** (-2 / (d + 4)) * np.eye(d))
        assert ((ratio > 0.4) & (ratio < 2)).all()


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 2])
def test_resampled_distant_clusters(d, rng):
    data = rng.choice(rng.normal(size=(1000, d)) + 1e3 * (np.arange(1000) % 2)[:, None], 1000)
    result = select_bandwidth(data)
    assert result.converged
    # A resample of 500 rows is worth 250.
    assert_same_bandwidth(result.bandwidth, 250 ** (-2 / (d + 4)) * np.eye(d), 0.35)


def test_outliers_and_heavy_tails(rng):
    for outlier in 1e6, 1e30:
        assert_allclose(jaxkde.fit(np.r_[rng.normal(size=999), outlier]).pdf(0), 0.40, atol=0.05)
    assert_allclose(jaxkde.fit(rng.standard_cauchy(1000)).pdf(0), 0.32, atol=0.05)


def test_lscv_rarely_falls_back_on_continuous_data(rng):
    samples = rng.normal(size=(200, 100))
    assert sum(not select_bandwidth(x, criterion="lscv").converged for x in samples) <= 4


def test_the_floor_is_reported(rng):
    data = np.round(0.7 * rng.normal(size=200))
    result = select_bandwidth(data, criterion="plugin")
    assert (result.status, result.bandwidth) == (Status.WIDENED, 0.5)
    result = select_bandwidth(data)
    assert (result.status, result.reason) == (Status.CONVERGED, Reason.AT_FLOOR)
    assert_allclose(result.bandwidth, 0.5, rtol=0.01)
    assert "rounded: column 0 to 1;" in repr(result)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("transform", [None, "log"])
def test_chance_heaps_among_prices_in_cents_set_no_floor(transform, rng):
    for prices in rng.lognormal(2, 1, (8, 60_000)):
        cents, exact = (select_bandwidth(x, transform=transform) for x in (prices.round(2), prices))
        assert_same_bandwidth(cents.bandwidth, exact.bandwidth, 0.1)


@pytest.mark.parametrize("codes", [[-999, -9999], [-9, -8, -7], [9998, 9999]], ids=str)
@pytest.mark.parametrize("digits", [1, 9])
def test_codes_beside_each_other(codes, digits, rng):
    n = 40 * len(codes)
    data = np.r_[np.repeat(codes, 40), rng.normal(45, 10, 500)[n:].round(digits)]
    kde = fit(data)
    assert_allclose(kde.selection.ties.left_out, n / 500, rtol=1e-4)
    assert_same_bandwidth(kde.bandwidth, select_bandwidth(data[n:]).bandwidth, 0.01)
    # Coded rows are distinct draws, so each is left out alone.
    expected = np.quantile(jaxkde.loo_logpdf(data, kde.bandwidth), [0.5, 0.2], method="lower")
    assert_allclose(fit(data, adaptive=False).hdr_levels([0.5, 0.8], log=True), expected, atol=0.1)


def test_a_narrow_rounded_peak_is_no_run_of_codes(rng):
    data = np.r_[rng.normal(0, 0.6, 300), rng.uniform(-20, 20, 200)].round()
    assert select_bandwidth(data).ties.left_out == 0


@pytest.mark.slow
@pytest.mark.optimised
def test_incomes_heaped_at_two_levels(rng):
    incomes, unit = rng.lognormal(10.7, 0.7, 60_000), rng.choice([1, 1000, 5000], 60_000)
    kde, smooth = fit(np.round(incomes / unit) * unit), fit(incomes)
    assert_allclose(kde.selection.ties.step, 5000, rtol=1e-3)
    assert_allclose(kde.pdf([40_000, 42_500]), smooth.pdf([40_000, 42_500]), rtol=0.05)
