import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import REFERENCE, assert_derivatives, real_data
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jaxkde import dkw_test, ecdf, ecdf_band, empirical


@pytest.mark.parametrize("name", ["faithful_eruptions", "galaxies", "precip"])
def test_ecdf_matches_r(name):
    reference = REFERENCE[name]
    assert_allclose(ecdf(reference["points"], real_data(name)), reference["ecdf"], rtol=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("d", [1, 3])
def test_ecdf_matches_the_definition_at_ties(d, weighted, rng, dtype):
    data, points = np.round(rng.normal(size=(1100, d)), 1), np.round(rng.normal(size=(50, d)), 1)
    w = rng.random(1100) * (rng.random(1100) > 0.2) if weighted else None
    expected = np.average((data[None] <= points[:, None]).all(-1), 1, w)
    assert_allclose(ecdf(points, data, weights=w), expected, atol=10 * np.finfo(dtype).eps)
    assert ecdf(data.max(0), data, weights=w) == 1


def test_ecdf_at_special_points():
    points = [-np.inf, -0.0, 0.0, np.inf, np.nan]
    assert_array_equal(ecdf(points, [0.0, 1.0]), [0, 0.5, 0.5, 1, np.nan])
    assert_array_equal(
        ecdf(points, [0.0, 1.0, np.nan], weights=[1, 1, 0]), [0, 0.5, 0.5, 1, np.nan]
    )
    assert ecdf([], [1.0]).shape == (0,)
    lanes = jax.vmap(ecdf, (None, 0))(5.0, np.array([[0, 1], [0, np.nan]]))
    assert_array_equal(lanes, [1, np.nan])


@pytest.mark.slow
@pytest.mark.optimised
def test_ecdf_past_two_to_the_24_rows():
    data = jnp.arange(2**24 + 2**23) // 2**22
    for weights in None, jnp.full(len(data), 0.1):
        assert_allclose(ecdf(np.arange(6), data, weights=weights), np.arange(1, 7) / 6, rtol=1e-6)


def test_large_offsets(rng):
    assert empirical.median([1_000_000, 1_000_001, 1_000_002]) == 1_000_001
    centred = np.round(60 * rng.normal(size=100))
    data = centred + 1.7e9
    assert_array_equal(ecdf(data, data), ecdf(centred, centred))
    assert_allclose(empirical.variance(data), centred.var(), rtol=1e-5)
    normal = stats.norm(1.7e9, 60).cdf
    assert_allclose(dkw_test(data, normal).statistic, stats.kstest(data, normal).statistic, 1e-5)
    for function in empirical.mean, empirical.median:
        with pytest.raises(ValueError, match="jax_enable_x64"):
            function(data)
        assert_allclose(function(centred + 1e4), 1e4 + function(centred), rtol=1e-6)


@pytest.mark.parametrize("d", [1, 2])
def test_ecdf_derivatives_in_the_weights(d, rng, x64):
    data, points = rng.normal(size=(30, d)), rng.normal(size=(5, d))
    assert_derivatives(lambda w: ecdf(points, data, weights=w).sum(), [rng.random(30)], rng)


def test_dkw_statistic_matches_scipy(rng):
    data, mask = np.round(rng.normal(size=200), 1), rng.random(200) > 0.3
    expected = stats.kstest(data[mask], stats.norm.cdf).statistic
    data[~mask] = np.nan
    result = dkw_test(data, stats.norm.cdf, mask=mask)
    assert_allclose(result.statistic, expected, rtol=1e-5)
    assert_allclose(result.pvalue, min(1, 2 * np.exp(-2 * mask.sum() * expected**2)), rtol=1e-4)

    def statistic(shift, x, mask):
        return dkw_test(x, lambda x: jax.scipy.special.ndtr(x - shift), mask=mask).statistic

    value, slope = jax.jit(jax.value_and_grad(statistic))(0.0, data, mask)
    assert_allclose(value, expected, rtol=1e-5)
    up, down = (stats.kstest(data[mask], stats.norm(s).cdf).statistic for s in (1e-6, -1e-6))
    assert_allclose(slope, (up - down) / 2e-6, rtol=1e-4)


@pytest.mark.parametrize("n", [10, 200])
def test_the_band_covers_and_the_test_is_its_dual(n, rng, x64):
    def run(u):
        # Uniform data leave the band, if at all, at a row or just before one.
        points = jnp.concatenate([u, u - 1e-12])
        band = ecdf_band(points, u, alpha=0.1)
        return ((band.lower <= points) & (points <= band.upper)).all(), dkw_test(u, lambda x: x)

    covered, test = jax.jit(jax.vmap(run))(rng.random((4000, n)))
    assert_array_equal(~covered, test.pvalue < 0.1)
    assert 0.9 - 3 * np.sqrt(0.09 / 4000) < covered.mean() < 0.95


def test_a_masked_band_counts_only_the_rows_that_remain():
    band = ecdf_band([0.5], [0, 1, np.nan] * 50, mask=[True, True, False] * 50)
    assert_allclose(band.upper - band.estimate, np.sqrt(np.log(40) / 200), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ecdf_band(0, [0, 1], alpha=5), "alpha"),
        (lambda: ecdf_band(0, [0, 1], mask=[0.5, 1]), "booleans"),
        (lambda: ecdf_band(0, [0, 1], mask=[False, False]), "no rows"),
        (lambda: ecdf_band(0, [0, 1], mask=[True]), "each row"),
        (lambda: ecdf_band([0, 0], np.eye(2)), "one column"),
        (lambda: dkw_test([0, 2], lambda x: x), "between 0 and 1"),
        (lambda: empirical.quantile(50, [0, 1]), "percentage"),
    ],
)
def test_bad_requests(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("weighted", [False, True])
def test_functionals_match_numpy(weighted, rng, dtype):
    data, p = rng.normal(size=(100, 2)), np.linspace(0, 1, 101)
    w = rng.random(100) * (rng.random(100) > 0.2) if weighted else None
    expected = np.quantile(data, p, axis=0, weights=w, method="inverted_cdf")
    assert_allclose(empirical.quantile(p, data, weights=w), expected, rtol=1e-6)
    assert_allclose(empirical.median(data[:, 0], weights=w), expected[50, 0], rtol=1e-6)
    mean = np.average(data, 0, w)
    assert_allclose(empirical.mean(data, weights=w), mean, atol=1e-6)
    assert_allclose(empirical.variance(data, weights=w), np.average((data - mean) ** 2, 0, w), 1e-5)
    moment = empirical.expectation(lambda x: jnp.outer(x, x), data, weights=w)
    assert_allclose(moment, np.average(data[:, None] * data[..., None], 0, w), atol=1e-6)


def test_a_quantile_at_a_step_takes_that_step():
    data, p = np.arange(1.0, 101), np.arange(1, 101) / 100
    assert_array_equal(jax.jit(empirical.quantile)(p, data), data)
    assert_array_equal(empirical.quantile(p, data, weights=np.ones(100)), data)


def test_gradients_of_functionals_ignore_absent_rows():
    data, w = jnp.array([1.0, np.nan, 4.0, 2.0]), jnp.array([1.0, 0, 1, 1])
    slope = jax.grad(lambda x: empirical.expectation(jnp.log, x, weights=w))(data)
    assert_allclose(slope, [1 / 3, 0, 1 / 12, 1 / 6], rtol=1e-6)
    assert_array_equal(jax.grad(lambda x: empirical.median(x, weights=w))(data), [0, 0, 0, 1])
    assert_array_equal(jax.grad(empirical.median)(jnp.array([4.0, 1, 2])), [0, 0, 1])
    assert_allclose(
        jax.grad(lambda w: empirical.mean(data, weights=w))(w), np.r_[-4, 0, 5, -1] / 9, 1e-5
    )
