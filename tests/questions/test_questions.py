"""Scores, moments, probabilities of boxes and modes, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_derivatives, random_covariance
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, signal, special, stats
from statsmodels.nonparametric.kernel_regression import KernelReg

from jaxkde import datasets, fit

KEY, slow = jax.random.key(0), pytest.mark.slow
H = np.array([[0.3, 0.2], [0.2, 0.4]])
KINDS = {
    "bounded": {"bandwidth": [0.4, 0.3], "bounds": {0: (0, 3), 1: (0, None)}},
    "bounded and correlated": {"bandwidth": H, "bounds": (0, None)},
    "periodic": {"bandwidth": [0.3, 0.3], "periodic": {0: (-3, 6)}},
    "transformed": {"bandwidth": H / 2, "transform": {0: "logit", 1: "log"}, "bounds": {0: (0, 3)}},
    "adaptive": {"bandwidth": H / 8, "adaptive": True},
    "wide scales": {"bandwidth": 0.2, "scales": np.geomspace(0.5, 40, 24), "bounds": (0, 3)},
}


def of_kind(kind, rng):
    return fit(rng.uniform(0.1, 2.9, (24, 2)), weights=rng.random(24), **KINDS[kind])


def test_what_was_given_reads_back():
    table = pd.DataFrame({"time": 1.7e9 + np.arange(4.0) / 8, "price": [1.0, 2, 4, 8]})
    options = {"bounds": {"time": (1.7e9, None)}, "transform": {"price": "log"}}
    kde = fit(table, 1.0, weights=[1, 1, 2, 0], counts=[1, 3, 2, 1], **options)
    assert_allclose(kde.data - [1.7e9, 0], table - [1.7e9, 0], atol=1e-5)
    assert_allclose(kde.weights, [1 / 8, 3 / 8, 1 / 2, 0])
    assert kde.columns == ("time", "price")
    assert_array_equal(kde.bounds, [[1.7e9, 0], [np.inf, np.inf]])
    plain = fit([1.0, 2.0], 1.0)
    assert (plain.data.tolist(), plain.weights.tolist()) == ([1, 2], [0.5, 0.5])
    assert plain.columns is plain.bounds is None
    assert fit([0.5], 1.0, transform="logit", bounds=(0, 2)).bounds == (0, 2)
    batch = jax.vmap(lambda x: fit(x, 1.0))(np.eye(3))
    assert_array_equal(batch.data, np.eye(3))


@pytest.mark.parametrize("transform", [None, "log"])
def test_no_gradient_flows_to_the_origin(transform, rng):
    kde = fit(1000 + rng.normal(size=16), 0.5 if transform is None else 5e-4, transform=transform)
    assert np.any(kde._frame.origin)

    def loss(kde):
        return kde.logpdf(1000.0) + kde.sample(KEY) + kde.mean() + kde.data.sum()

    slope = jax.jit(jax.grad(loss))(kde)
    assert slope.bandwidth != 0
    assert not any(np.any(x) for x in jax.tree.leaves((slope._frame, slope._held.jacobian)))


def test_the_score(rng):
    points = rng.normal(size=(3, 4, 2))
    assert_allclose(
        fit([[1.0, 2.0]], H).score(points), ([[[1, 2]]] - points) @ np.linalg.inv(H), atol=1e-5
    )
    x = np.array([0.5, 3.0])
    assert_allclose(fit([1.0], 0.5, transform="log").score(x), -(np.log(x) / 0.25 + 1) / x, 1e-5)
    assert_array_equal(fit([1.0], 1.0, bounds=(0, None)).score([-1, np.nan]), [0, np.nan])


def test_moments_in_closed_form(rng):
    data, w = rng.normal(size=(20, 2)), rng.random(20)
    kde = fit(data + 1000, H, weights=w)
    assert_allclose(kde.mean(), np.average(data, 0, w) + 1000, rtol=1e-6)
    assert_allclose(kde.covariance(), np.cov(data.T, aweights=w, ddof=0) + H, rtol=1e-4)
    assert_allclose(fit(data + 1.7e9, H).mean() - 1.7e9, data.mean(0), atol=1e-5)
    lognormal = fit([[1.0, 5.0]], 2 * H, transform="log")
    mean = [1, 5] * np.exp(np.diag(H))
    assert_allclose(lognormal.mean(), mean, rtol=1e-5)
    assert_allclose(lognormal.covariance(), np.outer(mean, mean) * np.expm1(2 * H), rtol=1e-4)
    half = fit([0.0], 2.0, bounds=(0, None))
    assert_allclose([half.mean(), half.covariance()], stats.halfnorm(0, 2).stats(), rtol=3e-4)
    flat = fit([0.0], 1.0, bounds=(0, None), kernel="uniform")
    assert_allclose([flat.mean(), flat.covariance()], stats.uniform(0, 3**0.5).stats(), rtol=1e-4)


def test_the_score_and_the_moments_agree_with_scipy():
    data = datasets.faithful()[:, 0]
    theirs, x = stats.gaussian_kde(data), np.linspace(-2, 9, 4096)
    kde, f = fit(data, theirs.covariance.item() ** 0.5), theirs(x)
    assert_allclose(kde.score(x[1:-1]), np.gradient(np.log(f), x)[1:-1], atol=1e-3)
    assert_allclose(
        [kde.mean(), kde.covariance()], [np.average(x, 0, f), np.cov(x, aweights=f, ddof=0)], 1e-5
    )


def test_the_mean_of_hours_around_midnight():
    kde = fit([22.5, 23.5, 0.5], 0.5, periodic=(0, 24))
    assert_allclose([kde.mean(), kde.covariance()], [23.5, 2 / 3 + 0.25], rtol=1e-5)


def test_a_conditional_mean_is_kernel_regression():
    data = datasets.faithful()
    expected = KernelReg(data[:, 1], data[:, 0], "c", "lc", [0.3], rng=0).fit([2.0, 4.0])[0]
    assert_allclose([fit(data, [0.3, 4]).conditional(0, x).mean() for x in (2, 4)], expected, 1e-5)


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_answers_agree_with_draws(kind, rng):
    kde = of_kind(kind, rng)
    draws = np.asarray(kde.sample(KEY, 2**20), float)
    assert_allclose(kde.mean(), draws.mean(0), atol=5e-3)
    assert_allclose(kde.covariance(), np.cov(draws.T), atol=0.01, rtol=0.01)
    low, high = np.array([[0.2, -np.inf], [-9, 1]]), np.array([[1.5, 1.2], [np.inf, 2]])
    inside = ((draws[:, None] >= low) & (draws[:, None] <= high)).all(2)
    assert_allclose(kde.probability(low, high), inside.mean(0), atol=2e-3)
    assert_allclose(kde.probability(None, None), 1, atol=1e-5)
    point = jnp.array([0.7, 1.1])
    assert_allclose(kde.score(point), jax.grad(kde.logpdf)(point), rtol=1e-4)
    assert_allclose(kde.pdf(kde.modes().locations), kde.modes().density, rtol=1e-4)
    assert kde.modes().density[0] >= 0.9999 * kde.pdf(draws[:4096]).max()


def test_a_box_under_a_diagonal_bandwidth_is_exact(rng):
    data, h, w = rng.normal(size=(9, 4)), 0.5 + rng.random(4), rng.dirichlet(np.ones(9))
    low, high = [-1, -np.inf, 0, 8], [1, 0.5, np.inf, 9]
    masses = stats.norm(data, h).sf(low) - stats.norm(data, h).sf(high)
    assert_allclose(fit(data, h, weights=w).probability(low, high), w @ masses.prod(1), rtol=2e-4)


@pytest.mark.optimised
@pytest.mark.parametrize(
    ("n", "d"), [(30, 2), *(pytest.param(*a, marks=slow) for a in [(1, 8), (200, 3), (40, 5)])]
)
def test_a_box_agrees_with_scipy(n, d, rng):
    data, bandwidth = 0.5 * rng.normal(size=(n, d)), random_covariance(rng, d) + 0.3
    low, high = np.r_[-np.inf, np.full(d - 1, -1.2)], np.r_[np.full(d - 1, 1.0), np.inf]
    normal = stats.multivariate_normal(cov=bandwidth, seed=0, abseps=1e-5, releps=1e-5)
    expected = normal.cdf(high - data, lower_limit=low - data).mean()
    assert_allclose(fit(data, bandwidth).probability(low, high), expected, atol=1e-4)


@pytest.mark.parametrize("kernel", ["gaussian", pytest.param("biweight", marks=slow)])
def test_an_arc_may_pass_the_end_of_its_period(kernel, rng):
    kde = fit(rng.normal(0, 3, 20), 2.0, periodic=(0, 24), kernel=kernel)
    night = kde.sf(22) + kde.cdf(2)
    arcs = kde.probability([22, -2, 22, 5, -np.inf], [2, 2, 26, 99, 2])
    assert_allclose(arcs, [night, night, night, 1, kde.cdf(2)], rtol=1e-5)


def test_a_small_probability_keeps_its_digits_in_any_column():
    kde, u = fit(np.zeros((1, 2)), [[1, 0.9], [0.9, 1]]), np.array([4.0, 8.0])
    for low in np.c_[u, [-np.inf] * 2], np.c_[[-np.inf] * 2, u]:
        assert_allclose(kde.probability(low, None), stats.norm.sf(u), rtol=1e-3)


def test_bad_questions():
    kde = fit([[0.0, 0.0], [1.0, 1.0]], 1.0)
    with pytest.raises(ValueError, match="low <= high"):
        kde.probability([0, 1], [1, 0])
    with pytest.raises(ValueError, match="does not support probability"):
        fit(np.eye(2), 1.0, kernel="biweight").probability(0, 1)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda kde: kde.modes())(kde)
    assert np.isnan(jax.jit(kde.probability)(1.0, 0.0))


@slow
@pytest.mark.optimised
@pytest.mark.parametrize("options", [{}, {"transform": {1: "log"}}], ids=str)
def test_derivatives(options, rng, x64):
    def total(data, bandwidth, high):
        kde = fit(data, bandwidth, **options)
        moments = kde.mean().sum() + kde.covariance().sum()
        return kde.probability([-np.inf, 0.8], high) + moments / 100 + kde.score(high).sum() / 100

    assert_derivatives(total, (0.5 + rng.random((6, 2)), H, np.array([1.0, 1.5])), rng)


def test_modes_in_closed_form(dtype):
    two = fit([-1.0, 0.0, 1.0], 0.5, weights=[1, 0, 1]).modes()
    peak = optimize.brentq(lambda x: x - np.tanh(4 * x), 0.1, 2)
    assert_allclose(np.sort(two.locations), [-peak, peak], atol=1e-3)
    assert_allclose(fit([-1.0, 1.0], 1.05).modes().locations, [0], atol=0.01)
    assert_allclose(fit([2.0], 0.5, transform="log").modes().locations, [2 * np.exp(-0.25)], 1e-3)
    assert_allclose(fit([0.2], 0.5, bounds=(0, None)).modes().locations, [0], atol=1e-3)
    assert_allclose(fit([23.0, 0.5], 1.0, periodic=(0, 24)).modes().locations, [23.75], atol=1e-3)


@slow
def test_modes_agree_with_scipy(rng):
    data = datasets.faithful()
    theirs = stats.gaussian_kde(data.T)
    modes = fit(data, theirs.covariance).modes()
    peaks = [
        optimize.fmin(lambda x: -theirs.logpdf(x)[0], at, disp=False) for at in ([4, 80], [2, 55])
    ]
    assert_allclose(modes.locations, peaks, rtol=1e-3)
    assert_allclose(modes.density, theirs(np.transpose(peaks)), rtol=1e-4)
    for _ in range(10):
        kde, x = fit(rng.normal(size=200), 0.1), np.linspace(-5, 5, 8192)
        logs = special.logsumexp(stats.norm(kde.data, 0.1).logpdf(x[:, None]), 1)
        peaks = signal.find_peaks(logs, prominence=1e-5)[0]  # float32 sees no shallower valley.
        assert_allclose(np.sort(kde.modes().locations), x[peaks], atol=3e-3)


@slow
@pytest.mark.optimised
def test_modes_of_clusters_in_many_columns_and_of_a_flat_density(rng):
    centres = 10 * rng.normal(size=(3, 6))
    kde = fit(1.7e9 + np.repeat(centres, [600, 300, 100], 0) + rng.normal(size=(1000, 6)), 1.5)
    assert_allclose(kde.modes().locations - 1.7e9, centres, atol=0.4)
    assert len(fit(rng.random(100), 1.0, bounds=(0, 1)).modes().density) == 1
