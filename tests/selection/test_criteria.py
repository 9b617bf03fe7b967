"""The criteria other than LSCV, and a user's own."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from helpers import REFERENCE, anchor_of, assert_derivatives, assert_same_bandwidth, real_data
from numpy.testing import assert_allclose
from scipy import optimize

import jaxkde
from jaxkde import Reason, Status, select_bandwidth
from jaxkde.theory import NormalMixture, marron_wand, wand_jones

KEY, FAITHFUL = jax.random.key(0), real_data("faithful")
ENTRY = np.array([[0, 1], [1, 2]])  # Spreads three numbers over a symmetric matrix.


def own_lscv(data, bandwidth, weights):
    return jaxkde.lscv(data, bandwidth, weights=weights)


def towards(target):
    return lambda data, h, weights: jnp.log(h / target) ** 2


@pytest.mark.parametrize("criterion", ["likelihood", pytest.param("scv", marks=pytest.mark.slow)])
def test_finds_the_oracles_minimum(criterion, rng, x64):
    data, w = rng.normal(size=(80, 2)) + 3 * rng.integers(2, size=(80, 1)), 0.5 + rng.random(80)
    pilot = oracle.plug_in(data, anchor_of(data, w, pooled=True), w)[1] / 2

    def naive(H):
        if criterion == "scv":
            return oracle.smoothed_cross_validation(data, H, pilot, w)
        return -w @ oracle.loo_logpdf(data, H, w) / w.sum()

    result = select_bandwidth(data, weights=w, criterion=criterion)
    assert result.converged
    H = np.asarray(result.bandwidth)
    assert_allclose(result.value, naive(H), rtol=1e-6)
    slope = optimize.approx_fprime(np.zeros(3), lambda p: naive(H + p[ENTRY]), 1e-7)
    assert np.abs(slope).max() < 1e-4 * result.value


@pytest.mark.slow
@pytest.mark.parametrize("truth", [marron_wand(4), marron_wand(7), wand_jones("G")])
@pytest.mark.optimised
def test_mixture_recovers_the_optimal_bandwidth(truth):
    result = select_bandwidth(truth.sample(KEY, 4000), criterion="mixture")
    assert result.converged
    best = truth.optimal_bandwidth(4000)
    assert_same_bandwidth(result.bandwidth, best, 0.08)
    assert_allclose(result.value, truth.mise(4000, best), rtol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["mixture", "scv"])
def test_awkward_data_get_a_bandwidth_that_suits_the_bulk(criterion, rng):
    z = rng.normal(size=500)
    samples = {
        "clusters": z + 1e5 * (np.arange(500) % 2),
        "a small far cluster": z + 1000 * (np.arange(500) % 10 == 0),
        "outlier": np.r_[z[1:], 1e6],
        "cauchy": rng.standard_cauchy(500),
        "rounded": np.round(2 * z) / 2,
        "resampled": rng.choice(z, 500),
    }
    for name, data in samples.items():
        assert 0.2 < select_bandwidth(data, criterion=criterion).bandwidth < 0.6, name
    w = np.arange(500) < 2
    assert select_bandwidth(np.arange(500), weights=w, criterion=criterion).bandwidth > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["mixture", "scv", "likelihood"])
def test_gradient(criterion, rng, x64):
    data, w = rng.normal(size=60) + 4 * rng.integers(2, size=60), 0.5 + rng.random(60)
    along_data, along_weights = rng.normal(size=(2, 60))

    def summary(t):
        moved, weights = data + t * along_data, w * jnp.exp(t * along_weights)
        result = select_bandwidth(moved, weights=weights, criterion=criterion, guard=False)
        return result.bandwidth + result.value

    run = jax.jit(jax.value_and_grad(summary))
    assert_allclose(run(0.0)[1], (run(1e-3)[0] - run(-1e-3)[0]) / 2e-3, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.optimised
def test_scv_by_fft_matches_exact():
    data = marron_wand(8).sample(KEY, 3000)
    fft, exact = (select_bandwidth(data, criterion="scv", method=m) for m in ("fft", "exact"))
    assert_same_bandwidth(fft.bandwidth, exact.bandwidth, 2e-3)
    assert_allclose(fft.value, exact.value, rtol=5e-3)


@pytest.mark.slow
def test_likelihood_within_bounds(rng):
    for data in rng.random((6, 200)):
        result = select_bandwidth(data, criterion="likelihood", bounds=(0, 1))
        assert result.converged
        assert 0.02 < result.bandwidth <= 1
        logs = jaxkde.loo_logpdf(data, result.bandwidth, bounds=(0, 1))
        assert_allclose(result.value, -logs.mean(), atol=1e-5)


def test_own_criterion_finds_the_reference_minimum_at_any_scale():
    expected = np.array(REFERENCE["faithful"]["minima"]["full"])
    for unit in 1e-6, 1, 1e6:
        kde = jaxkde.fit(unit * FAITHFUL, own_lscv)
        assert kde.selection.converged
        assert_same_bandwidth(kde.bandwidth / unit**2, expected, 2e-3)
        assert_allclose(kde.selection.value * unit**2, oracle.lscv(FAITHFUL, expected), rtol=1e-4)


@pytest.mark.slow
def test_own_criterion_whose_curvature_changes_a_thousandfold(rng):
    data = rng.normal(size=400) + 1000 * (np.arange(400) % 2)
    own, built_in = (select_bandwidth(data, criterion=c) for c in (own_lscv, "lscv"))
    assert own.converged
    assert_same_bandwidth(own.bandwidth, built_in.bandwidth, 0.01)


def test_own_criterion_sees_the_users_data_and_normalised_weights():
    def criterion(data, h, weights):
        assert (data.shape, h.shape, weights.shape) == ((4,), (), (4,))
        return jnp.log(h / (weights * data).sum()) ** 2

    data, w = [1000.0, 1001.0, 1004.0, np.nan], [2, 1, 1, 0]
    result = select_bandwidth(data, weights=w, criterion=criterion)
    assert_allclose(result.bandwidth, 1001.25, rtol=1e-4)


@pytest.mark.slow
def test_own_criterion_shares_the_optimiser_and_the_trace():
    options = {"optimizer": optax.adam(0.1), "init": 1.0, "trace": True, "max_steps": 400}
    result = select_bandwidth(FAITHFUL[:, 0], criterion=towards(0.2), **options)
    assert result.converged
    assert_allclose(result.trace.bandwidth[:2], [1, np.exp(-0.1)], rtol=1e-5)
    assert_same_bandwidth(result.trace.bandwidth[-1], 0.2, 0.01)  # As for LSCV in float32.
    assert_allclose(result.trace.value, np.log(result.trace.bandwidth / 0.2) ** 2, atol=1e-5)


@pytest.mark.slow
def test_derivatives_reach_what_a_criterion_closes_over(rng, x64):
    def bandwidth(data, penalty):
        def criterion(x, h, w):
            return penalty * h**4 + (w * jnp.cosh(x)).sum() / h

        return select_bandwidth(data, criterion=criterion, guard=False).bandwidth

    data, penalties = rng.normal(size=10), jnp.array([0.5, 2.0])
    expected = (np.cosh(data).mean() / (4 * penalties)) ** 0.2
    assert_allclose(jax.vmap(bandwidth, (None, 0))(data, penalties), expected, rtol=1e-7)
    assert_derivatives(bandwidth, (data, 2.0), rng, step=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_criterion_that_falls_through_the_floor_gives_the_default(rng):
    data = np.round(4 * rng.normal(size=500)) / 4
    result = select_bandwidth(data, criterion=towards(0.01))
    assert (result.status, result.reason) == (Status.FALLBACK, Reason.BELOW_RESOLUTION)
    assert_same_bandwidth(result.bandwidth, select_bandwidth(data).bandwidth, 1e-3)
    assert_allclose(result.value, np.log(result.bandwidth / 0.01) ** 2, rtol=1e-5)
    raw = select_bandwidth(data, criterion=towards(0.01), guard=False)
    assert_allclose(raw.bandwidth, 0.01, rtol=1e-3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"criterion": lambda x, h, w: x * h}, TypeError, "one JAX float"),
        ({"criterion": lambda x, h, w: jnp.log(-h)}, ValueError, "criterion .* not finite"),
        ({"criterion": "likelihood", "method": "fft"}, ValueError, "no FFT route"),
        ({"criterion": "mixture", "bounds": (0, 9)}, ValueError, "does not support bounds"),
    ],
)
def test_bad_requests(options, error, message):
    with pytest.raises(error, match=message):
        select_bandwidth(FAITHFUL[:, 0], **options)


def test_own_criterion_is_refused_data_that_float32_cannot_hold(rng):
    with pytest.raises(ValueError, match="centre the data"):
        select_bandwidth(1.7e9 + 60 * rng.normal(size=50), criterion=own_lscv)


@pytest.mark.slow
def test_own_criterion_in_a_hundred_dimensions(rng):
    """There it is astronomically steep a little below its minimum."""

    def criterion(x, H, w):
        ratio = H[0, 0] ** 0.5 / 1.1
        return ratio**-100 / 100 + ratio

    result = select_bandwidth(rng.normal(size=(200, 100)), criterion=criterion, structure="scalar")
    assert result.converged
    assert_allclose(result.bandwidth[0, 0] ** 0.5, 1.1, rtol=1e-3)


@pytest.mark.slow
def test_mixture_in_many_dimensions(rng):
    """Its batches of large matrices would hang a CPU if LAPACK were given them whole."""
    result = select_bandwidth(rng.normal(size=(500, 50)), criterion="mixture", structure="scalar")
    normal = NormalMixture([1], np.zeros((1, 50)), np.eye(50)[None])
    assert result.converged
    assert_same_bandwidth(result.bandwidth, normal.optimal_bandwidth(500, "scalar"), 0.1)
