"""The pieces that a search is made from."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import anchor_of, assert_same_bandwidth, random_covariance, widths
from numpy.testing import assert_allclose

from jaxkde._numerics.order import quantiles
from jaxkde._selection.limits import widen
from jaxkde._selection.structure import Structure
from jaxkde._survey.columns import describe_columns


@pytest.mark.slow
@pytest.mark.parametrize("spacing", [0, 30, 1000])
@pytest.mark.optimised
def test_the_anchor_is_the_covariance_within_clusters(spacing, rng):
    within, centres = random_covariance(rng, 3), spacing * rng.normal(size=(3, 3))
    data = rng.multivariate_normal(np.zeros(3), within, 3000) + np.repeat(centres, 1000, 0)
    assert_same_bandwidth(anchor_of(data), within, 0.15)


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
    columns, ones = np.array([np.round(x, 2), blurred, x], dtype), np.ones(len(x), dtype)
    with np.errstate(all="ignore"):
        found = describe_columns(np, columns, ones / len(x), ones, None)
    assert_allclose(found.step, [0.01, 0.1, 0], atol=1e-5)
    assert found.regular.tolist() == [True, True, False]


@pytest.mark.optimised
@pytest.mark.parametrize("n", [1000, 70_000], ids=["by bisection", "by digits"])
def test_quantiles_of_awkward_columns(n, dtype, rng):
    z = rng.normal(size=n)
    x = np.array([z, z.round(), 1e6 + z, np.exp(15 * z), -1e-20 * z**2, 0 * z], dtype)
    w = rng.random(n) * (np.abs(z) < 2)
    w, p = w / w.sum(), np.array([1e-30, 0.01, 0.25, 0.5, 0.9, 1 - 1e-6], dtype)
    found = np.asarray(jax.jit(quantiles)(x, w.astype(dtype), p))[..., None]
    assert ((x == found) & (w > 0)).any(-1).all()
    assert ((x < found) @ w < p[:, None] + 1e-5).all()
    assert ((x <= found) @ w > p[:, None] - 1e-5).all()
