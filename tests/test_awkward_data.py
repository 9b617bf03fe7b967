"""The default search on data that make LSCV misbehave."""

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import REFERENCE, assert_same_bandwidth, real_data, widths
from jaxkde._selection.limits import widen
from numpy.testing import assert_allclose

import jaxkde
from jaxkde import Reason, Status, select_bandwidth
from jaxkde._selection.structure import Structure
from jaxkde._sums.order import quantiles


def metropolis(x, rng):
    chain = np.zeros_like(x)
    for i in range(1, len(x)):
        proposal = chain[i - 1] + 2.5 * x[i]
        accept = 2 * np.log(rng.random()) < (chain[i - 1] ** 2 - proposal**2).sum()
        chain[i] = proposal if accept else chain[i - 1]
    return chain


SPOILERS = {
    "rounded": lambda x, rng: np.round(2 * x) / 2,
    "integer column": lambda x, rng: np.c_[np.round(x[:, 0]), x[:, 1:]],
    "resampled": lambda x, rng: rng.choice(x, len(x)),
    "resampled with noise": lambda x, rng: rng.choice(x, len(x)) + 1e-6 * rng.normal(size=x.shape),
    "metropolis": metropolis,
    "repeat visits": lambda x, rng: np.repeat(x[:50], 6, 0) + 1e-4 * x,
}


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("spoiler", SPOILERS)
def test_no_collapse(spoiler, d, rng):
    for _ in range(5):
        result = select_bandwidth(SPOILERS[spoiler](rng.normal(size=(300, d)), rng))
        assert result.status in (Status.CONVERGED, Status.FALLBACK)
        ratio = widths(result.bandwidth, 0.35**2 * np.eye(d))  # The best for a normal sample.
        assert ((ratio > 0.25) & (ratio < 2.5)).all()


@pytest.mark.slow
def test_iris_falls_back_and_the_raw_descent_collapses():
    iris = real_data("iris")
    result = select_bandwidth(iris, structure="diagonal")
    assert (result.status, result.converged) == (Status.FALLBACK, False)
    assert "plug-in" in repr(result)
    plug_in = select_bandwidth(iris, structure="diagonal", criterion="plugin")
    assert_same_bandwidth(result.bandwidth, plug_in.bandwidth, 1e-4)
    assert_allclose(result.value, oracle.lscv(iris, np.asarray(result.bandwidth)), rtol=1e-4)
    raw = select_bandwidth(iris, structure="diagonal", guard=False)
    assert raw.status == Status.COLLAPSED
    assert widths(raw.bandwidth, REFERENCE["iris"]["H"]).min() < 1e-3


@pytest.mark.slow
def test_too_few_rows_for_a_full_matrix(rng):
    results = [select_bandwidth(x) for x in rng.normal(size=(10, 30, 5))]
    assert any(result.status == Status.FALLBACK for result in results)
    assert all(widths(result.bandwidth, np.eye(5)).min() > 0.02 for result in results)


@pytest.mark.parametrize("data", [[0] * 9 + [1, 5], np.repeat([1, 2, 3, 4, 5], 4), [0, 1]])
def test_tiny_discrete_samples(data):
    assert 0.5 <= select_bandwidth(data).bandwidth < 2


@pytest.mark.slow
def test_an_atom_does_not_drag_the_fallback_down(rng):
    data = np.abs(rng.normal(size=1000)) * (np.arange(1000) % 2)
    result = select_bandwidth(data)
    assert result.status == Status.FALLBACK
    assert result.bandwidth > 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("d", "gap"), [(1, 1e3), (1, 1e5), (2, 1e3), (2, 1e5), (5, 1e3)])
def test_distant_clusters_get_a_bandwidth_for_one(d, gap, rng):
    data = rng.normal(size=(1000, d)) + gap * (np.arange(1000) % 2)[:, None]
    result = select_bandwidth(data, structure="full" if d < 5 else "diagonal")
    assert (result.status, result.reason) == (Status.CONVERGED, Reason.FINE_STRUCTURE)
    assert "far finer" in repr(result)
    ratio = widths(result.bandwidth, 500 ** (-2 / (d + 4)) * np.eye(d))
    assert ((ratio > 0.4) & (ratio < 2)).all()


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 2])
def test_the_fallback_suits_distant_clusters_too(d, rng):
    data = rng.choice(rng.normal(size=(1000, d)) + 1e3 * (np.arange(1000) % 2)[:, None], 1000)
    result = select_bandwidth(data)
    assert result.status == Status.FALLBACK
    assert_same_bandwidth(result.bandwidth, 500 ** (-2 / (d + 4)) * np.eye(d), 0.35)


def test_outliers_and_heavy_tails(rng):
    for outlier in 1e6, 1e30:
        assert_allclose(jaxkde.fit(np.r_[rng.normal(size=999), outlier]).pdf(0), 0.40, atol=0.05)
    assert_allclose(jaxkde.fit(rng.standard_cauchy(1000)).pdf(0), 0.32, atol=0.05)


def test_continuous_data_rarely_fall_back(rng):
    assert sum(not select_bandwidth(x).converged for x in rng.normal(size=(200, 100))) <= 4


def test_the_floor_is_reported(rng):
    result = select_bandwidth(np.round(rng.normal(size=200)), criterion="plugin")
    assert (result.status, result.bandwidth) == (Status.WIDENED, 0.5)


def test_widening_changes_only_the_narrow_directions(rng, x64):
    factor, floor = np.tril(rng.normal(size=(3, 3)), -1) + np.eye(3), np.array([2.0, 0, 0.1])
    wider = widen(factor, floor, Structure("full", 3))
    relative = np.linalg.solve(factor, np.diag(floor))
    expected = np.maximum(np.linalg.svd(relative, compute_uv=False), 1)[::-1]
    assert_allclose(widths(wider @ wider.T, factor @ factor.T), expected, rtol=1e-9)


def test_quartiles_match_numpy(rng, dtype):
    x, w = rng.normal(size=(3, 101)).astype(dtype), (rng.random(101) > 0.2) * rng.random(101)
    expected = np.quantile(x, [0.25, 0.75], axis=1, weights=w, method="inverted_cdf")
    assert_allclose(
        quantiles(jnp.asarray(x), jnp.asarray(w / w.sum()), jnp.array([0.25, 0.75])), expected
    )


def test_rounding_step(rng, dtype):
    x = rng.normal(size=50_000)
    blurred = np.round(x, 1) + 1e-8 * rng.normal(size=x.shape)
    columns = jnp.asarray(np.stack([np.round(x, 2), blurred, x]))
    step = rounding_step(columns, jnp.ones_like(columns[0]), jnp.ones(3))
    assert_allclose(step, [0.01, 0.1, 0], atol=1e-5)
