"""`fit(data)` on data like those of real tables: skewed, heaped, clustered, and with typos."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxkde import fit
from jaxkde.sklearn import KDEClassifier

N = 1000
slow = pytest.mark.slow


def deviations(kde):
    return np.sqrt(np.diag(np.atleast_2d(kde.covariance())))


def peaks(kde):
    heights = kde.modes().density
    return (heights > 0.05 * heights[0]).sum()


def test_a_skewed_column_does_not_widen_another(rng):
    kde = fit(np.c_[rng.lognormal(0, 2, N), rng.normal(170, 10, N)])
    assert_allclose(deviations(kde)[1], 10, rtol=0.15)
    assert_allclose(kde.marginal(1).quantile([0.01, 0.99]), [147, 193], atol=3)


def test_nor_does_a_typo(rng):
    data = rng.normal(0, 10, (N, 2))
    data[0, 0] = 7000
    assert_allclose(deviations(fit(data)), data.std(0), rtol=0.1)


@slow
def test_three_rows_off_a_thin_ridge(rng):
    a, noise, other = rng.normal(size=(3, 2000))
    data = np.c_[a, a + 0.01 * noise, other]
    data[:3, 1] += [3, -4, 5]
    kde = fit(data)
    assert_allclose(deviations(kde), data.std(0), rtol=0.15)
    assert np.abs(kde.sample(jax.random.key(0), 20_000)).max() < 15


def test_a_conditional_follows_a_curve(rng):
    a = rng.exponential(size=N)
    kde = fit(np.c_[a, a**2 + rng.normal(0, 0.1, N)])
    assert deviations(kde.conditional(0, np.median(a))) < 0.15


@slow
def test_skewed_noise_does_not_hide_the_classes(rng):
    y = rng.integers(2, size=6000)
    X = np.c_[rng.lognormal(0, 2, 6000), rng.normal(4 * y, 1)]
    assert KDEClassifier().fit(X[:2000], y[:2000]).score(X[2000:], y[2000:]) >= 0.96


@slow
def test_a_log_of_one_column_does_not_hold_back_another(rng):
    data, fresh = rng.lognormal(0, 2, (2, N, 2))
    assert fit(data, transform={1: "log"}).logpdf(fresh).mean() >= fit(data).logpdf(fresh).mean()


@slow
def test_a_power_law_under_a_log_keeps_its_deviation(rng):
    data = rng.pareto(1.2, N) + 1
    assert_allclose(deviations(fit(data, transform="log")), data.std(), rtol=0.15)


def test_few_skewed_rows_with_unequal_weights(rng):
    for _ in range(12):
        kde = fit(rng.lognormal(0, 1.5, 50), weights=rng.exponential(size=50))
        assert kde.logpdf(rng.lognormal(0, 1.5, 2000)).mean() > -4


@slow
def test_thirty_tight_clusters(rng):
    data = np.repeat(rng.uniform(0, 100, (30, 2)), 17, 0) + rng.normal(0, 0.1, (510, 2))
    assert fit(data).region(0.95).volume < 30


@slow
def test_a_den_of_a_twentieth_of_the_rows(rng):
    data = rng.normal(0, 1000, (N, 2))
    data[:50] /= 100
    assert_allclose(fit(data).probability(-40, 40), 0.05, atol=0.005)


@pytest.mark.parametrize("n", [4000, pytest.param(20_000, marks=slow)])
@pytest.mark.parametrize(
    ("mean", "sd", "slope", "digits"),
    [(68, 4, 2.54, 0), (28, 12, 1 / 1.8, 0), (28, 12, 1 / 1.8, 1), (170, 25, 0.4536, 0)],
    ids=["inches to cm", "°F to °C", "°F to tenths of °C", "pounds to kg"],
)
def test_whole_numbers_in_other_units_draw_no_comb(mean, sd, slope, digits, n, rng):
    kde = fit((slope * rng.normal(mean, sd, n).round()).round(digits))
    truth = stats.norm(slope * mean, slope * sd)
    x = np.linspace(*truth.interval(0.999), 500)
    assert_allclose(kde.pdf(x), truth.pdf(x), atol=0.15 * truth.pdf(x).max())


def test_the_order_of_many_rows_changes_nothing(rng):
    data, x = rng.exponential(size=3000), np.linspace(0, 6, 300)
    expected = fit(data).pdf(x)
    assert_allclose(fit(rng.permutation(data)).pdf(x), expected, atol=0.01 * expected.max())


@slow
def test_carats_keep_their_edges(rng):
    """Stones are cut to just over a round weight."""
    round_weights = rng.choice([0.3, 0.4, 0.5, 0.7, 0.9, 1, 1.2, 1.5, 2], 50_000)
    carats = (round_weights * (1 + rng.exponential(0.05, 50_000))).round(2)
    shares = [((carats > low - 0.001) & (carats < low + 0.041)).mean() for low in (0.95, 1)]
    for rows in carats, *np.split(carats[:5000], 5):
        kde = fit(rows)
        assert kde.selection.ties.copies < 1.5
        assert_allclose(kde.probability([0.945, 0.995], [0.995, 1.045]), shares, atol=0.025)


@slow
def test_wages_heaped_on_uneven_values(rng):
    """Round pay for an hour, a week or a year, brought to a week's and deflated."""
    wages, unit = 50 + rng.gamma(2, 280, 28_000), rng.choice([0.01, 10, 40, 50, 1000 / 52], 28_000)
    wages = (np.ceil(wages / unit) * unit / 1.053).round(2)
    kde = fit(wages)
    assert 40 < kde.quantile(0.01) < 100
    assert peaks(kde) <= 3


@slow
def test_logs_of_prices_that_repeat(rng):
    prices = np.log(rng.choice(rng.lognormal(8, 0.7, 2500).round(), 1610))
    assert peaks(fit(prices)) <= 3


@slow
@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize(("n", "prob"), [(20, 0.999), (5, 0.95), (10, 0.99)])
def test_a_region_beyond_what_few_rows_show(n, prob, d, rng):
    fresh = rng.normal(size=(1000, d))
    shares = [fit(x).region(prob).contains(fresh).mean() for x in rng.normal(size=(200, n, d))]
    assert_allclose(np.mean(shares), prob, atol=0.03)
