"""cdf, quantile, sample, marginal, conditional, hdr_levels and band."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pandas as pd
import pytest
from helpers import REFERENCE, assert_derivatives, random_covariance, real_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxkde import cdf, fit, loo_logpdf

KEY = jax.random.key(0)


@pytest.mark.parametrize("name", ["faithful_eruptions", "galaxies", "precip"])
def test_cdf_matches_r(name, dtype):
    reference = REFERENCE[name]
    value = cdf(reference["points"], real_data(name), reference["H"])
    assert_allclose(value, reference["cdf"], rtol=1e-5 if dtype == np.float32 else 1e-10)


def test_tails_and_special_points():
    kde = fit([0.0, 1.0], 1.0, weights=[3, 1])
    tail = 0.75 * stats.norm.sf(12) + 0.25 * stats.norm.sf(11)
    assert_allclose(kde.sf(12.0), tail, rtol=1e-4)
    assert_array_equal(kde.cdf([-np.inf, np.inf, np.nan]), [0, 1, np.nan])
    assert_array_equal(kde.sf([-np.inf, np.inf, np.nan]), [1, 0, np.nan])
    assert_array_equal(
        jax.jit(kde.quantile)(np.array([0, 1, 2, np.nan])), [-np.inf, np.inf, np.nan, np.nan]
    )
    assert kde.cdf([]).shape == kde.quantile([]).shape == (0,)


@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
def test_quantile_inverts_cdf(kernel, rng, dtype):
    kde = fit(
        np.r_[rng.normal(size=50), 1e6], 0.4, weights=np.r_[rng.random(50), 1e-9], kernel=kernel
    )
    p = np.array([[2.0**-20, 0.1, 0.5], [0.7, 0.99, 1 - 2.0**-20]])
    x, tolerance = kde.quantile(p), 1e-3 if dtype == np.float32 else 1e-10
    assert_allclose(kde.cdf(x), p, rtol=tolerance)
    assert_allclose(kde.sf(x), 1 - p, rtol=tolerance)


def test_quantile_of_a_compact_kernel_at_its_ends_and_in_a_gap():
    kde = fit([0.0, 10.0], 1.0, kernel="uniform")
    assert_allclose(kde.quantile([0, 0.5, 1]), np.sqrt(3) * np.r_[-1, 1, 1] + [0, 0, 10], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["cdf", "quantile"])
def test_derivatives(method, rng, x64):
    def total(at, data, h, w):
        return getattr(fit(data, h, weights=w), method)(at).sum()

    assert_derivatives(total, (np.array([0.2, 0.7]), rng.normal(size=20), 0.5, rng.random(20)), rng)


@pytest.mark.slow
def test_bad_lanes():
    def run(h):
        kde = fit([0.0, 1.0], h)
        return jnp.stack([kde.cdf(0.2), kde.quantile(0.2), kde.sample(KEY), kde.hdr_levels(0.5)])

    for result in jax.vmap(run)(np.r_[1.0, -1]), jax.vmap(jax.jacrev(run))(np.r_[1.0, -1]):
        assert np.isfinite(result[0]).all()
        assert np.isnan(result[1]).all()


def test_draws_follow_the_estimate(rng):
    data, w, H = rng.normal(size=(20, 2)) + 500, rng.random(20), random_covariance(rng, 2)
    kde = fit(np.r_[data, [[np.nan, 0]]], H, weights=np.r_[w, 0])
    draws = np.asarray(kde.sample(KEY, (200, 250))).reshape(-1, 2)
    assert_allclose(np.cov(draws.T), np.cov(data.T, aweights=w, ddof=0) + H, atol=0.03)
    assert stats.kstest(draws[:, 1], kde.marginal(1).cdf).pvalue > 1e-3
    slope = jax.grad(lambda h: fit([0.0], h).sample(KEY, 50_000).var())(2.0)
    assert_allclose(slope, 4, rtol=0.03)


def test_results_that_float32_cannot_resolve(rng):
    kde = fit(1.7e9 + 60 * rng.normal(size=50), 20.0)
    assert 0.3 < kde.cdf(1.7e9) < 0.7
    for call in lambda kde: kde.quantile(0.5), lambda kde: kde.sample(KEY):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            call(kde)
        assert np.isnan(jax.jit(call)(kde))


@pytest.mark.parametrize("form", ["matrix", "vector"])
def test_marginal_and_conditional(form, rng):
    data, w = rng.normal(size=(30, 3)) + np.r_[0, 1e6, 0], rng.random(30)
    bandwidth = random_covariance(rng, 3) if form == "matrix" else 0.3 + rng.random(3)
    kde, H = fit(data, bandwidth, weights=w), oracle.as_matrix(bandwidth, 3)
    points = np.c_[data[:4, 0], np.full(4, 1e6 + 0.3), data[:4, 2]]

    def marginal(dims):
        return oracle.logpdf(points[:, dims], data[:, dims], H[np.ix_(dims, dims)], w)

    assert_allclose(kde.marginal([2, 1]).logpdf(points[:, [2, 1]]), marginal([2, 1]), atol=1e-5)
    assert_allclose(kde.marginal(-1).logpdf(points[:, 2]), marginal([2]), atol=1e-5)
    joint = marginal([0, 1, 2])
    assert_allclose(
        kde.conditional(1, 1e6 + 0.3).logpdf(points[:, ::2]), joint - marginal([1]), atol=1e-5
    )
    last = kde.conditional([1, 0], points[0, [1, 0]])
    assert_allclose(last.logpdf(points[0, 2]), (joint - marginal([0, 1]))[0], atol=1e-5)
    assert last.bandwidth.shape == ()


def test_conditional_far_from_the_data_by_name_and_under_vmap():
    kde = fit(pd.DataFrame({"x": [0.0, 1.0], "y": [0.0, 5.0]}), 0.5)
    medians = jax.vmap(lambda x: kde.conditional("x", x).quantile(0.5))(np.r_[-100.0, 100, np.nan])
    assert_allclose(medians, [0, 5, np.nan], atol=1e-5)
    for dims, values, message in [
        ("z", 0, "among"),
        ([0, 1], [0, 0], "at least one"),
        (0, [1, 2], "one number"),
    ]:
        with pytest.raises(ValueError, match=message):
            kde.conditional(dims, values)
    with pytest.raises(ValueError, match="marginal"):
        kde.cdf([0, 0])


@pytest.mark.slow
def test_conditional_derivatives(rng, x64):
    def value(at, data, H, w):
        return fit(data, H, weights=w).conditional(0, at).logpdf(0.2)

    assert_derivatives(
        value, (0.3, rng.normal(size=(20, 2)), random_covariance(rng, 2), rng.random(20)), rng
    )


def test_hdr_levels_are_quantiles_of_the_leave_one_out_density(rng):
    data, w, probs = rng.normal(size=(300, 2)), rng.random(300), np.array([0, 0.68, 0.95])
    loo = np.exp(loo_logpdf(data, 0.4, weights=w))
    expected = np.quantile(loo, 1 - probs, weights=w, method="inverted_cdf")
    assert_allclose(fit(data, 0.4, weights=w).hdr_levels([*probs, 1]), [*expected, 0], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("tails", ["normal", "cauchy"])
@pytest.mark.optimised
def test_hdr_levels_of_a_large_sample(tails, rng):
    data = getattr(rng, f"standard_{tails}")((40_000, 2))
    loo = np.exp(loo_logpdf(data, 0.15))
    shares = [(loo >= level).mean() for level in fit(data, 0.15).hdr_levels([0.68, 0.95])]
    assert_allclose(shares, [0.68, 0.95], atol=0.001 if tails == "normal" else 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 3, 5])
@pytest.mark.optimised
def test_hdr_regions_hold_their_share_of_the_truth(d, rng):
    shares = []
    for data in rng.normal(size=(20, 5000, d)):
        kde = fit(data)
        fresh = kde.pdf(rng.normal(size=(10_000, d)))
        shares.append([(fresh >= level).mean() for level in kde.hdr_levels([0.68, 0.95])])
    assert_allclose(np.mean(shares, 0), [0.68, 0.95], atol=0.01)


def test_the_bands_estimate_is_debiased(rng):
    data, w, H = rng.normal(size=(1100, 2)), rng.random(1100), random_covariance(rng, 2)
    kde, point = fit(data, H, weights=w), jnp.array([0.3, -0.2])
    band = kde.band(KEY, [point, [np.nan, 0], [np.inf, 0]])
    expected = kde.pdf(point) - (H * jax.hessian(kde.pdf)(point)).sum() / 2
    assert_allclose(band.estimate, [expected, np.nan, 0], rtol=1e-4)
    # At one point the band is the usual ±1.96 standard errors, on the scale of the root.
    r2 = np.einsum("ia,ab,ib->i", data - point[None], np.linalg.inv(H), data - point[None])
    terms = np.exp(oracle.log_kernel(data, np.asarray(point)[None], H))[:, 0] * (2 - r2 / 2)
    error = np.linalg.norm(w / w.sum() * (terms - expected))
    width = np.sqrt(band.upper[0]) - np.sqrt(band.lower[0])
    assert_allclose(width, 1.96 * error / np.sqrt(kde.pdf(point)), rtol=0.1)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("truth", [stats.norm(), stats.t(3)], ids=["normal", "heavy tails"])
def test_the_band_allows_for_the_default_bandwidth(truth, rng):
    points, covered = np.linspace(-3, 3, 64), 0
    for data in truth.rvs((300, 300), random_state=rng):
        band = jax.device_get(fit(data).band(KEY, points))
        covered += ((band.lower <= truth.pdf(points)) & (truth.pdf(points) <= band.upper)).all()
    assert covered / 300 >= 0.93


@pytest.mark.slow
def test_the_band_covers_a_bimodal_density(rng):
    points = np.linspace(-3, 3, 100)
    truth = (stats.norm.pdf(points, -1, 2 / 3) + stats.norm.pdf(points, 1, 2 / 3)) / 2
    covered = 0
    for key in jax.random.split(KEY, 400):
        band = fit(rng.normal(rng.choice([-1, 1], 1000), 2 / 3)).band(key, points)
        covered += ((band.lower <= truth) & (truth <= band.upper)).all()
    assert 0.9 <= covered / 400 <= 0.99
