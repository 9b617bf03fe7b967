"""A `Region`: what it contains, its volume, and its outline."""

import jax
import numpy as np
import pytest
import shapely
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from jaxkde import datasets, fit

slow = pytest.mark.slow
pytestmark = pytest.mark.optimised


def ball(d, prob):
    """The volume that holds `prob` of a standard normal."""
    return (np.pi * stats.chi2(d).ppf(prob)) ** (d / 2) / special.gamma(d / 2 + 1)


def test_the_region_of_two_lone_kernels():
    # Each row's held-out density is the other's kernel at 3, so that is the level.
    region = fit([0.0, 3.0], 1.0).region(0.5)
    assert_allclose(region.log_level, stats.norm.logpdf(3), rtol=1e-5)
    edge = np.sqrt(9 - 2 * np.log(2))
    assert_allclose(region.intervals, [[-edge, 3 + edge]], atol=1e-4)
    assert_allclose(region.volume, 3 + 2 * edge, rtol=0.01)
    assert_array_equal(region.contains([1.5, -2.8, np.nan]), [True, False, False])
    assert region.contains(0.0)


@slow
@pytest.mark.parametrize("d", [1, 2, 3])
def test_the_volume_of_a_normal_sample(d, rng):
    origin = np.array([5e5, 4.6e6, 0])[:d]  # Metres east and north.
    region = fit(origin + 100 * rng.normal(size=(10_000, d))).region(0.95)
    assert_allclose(region.volume, 100**d * ball(d, 0.95), rtol=0.05)
    if d == 2:
        outline = shapely.MultiPolygon(region.polygons)
        assert_allclose(outline.area, region.volume, rtol=0.01)
        assert_allclose(outline.centroid.coords[0], origin, atol=5)


@slow
def test_the_volume_agrees_with_a_count_on_scipys_density():
    data = datasets.faithful()
    theirs, nodes = stats.gaussian_kde(data.T), np.mgrid[0:7:0.02, 30:110:0.25].reshape(2, -1)
    region = fit(data, theirs.covariance).region(0.8)
    assert_allclose(region.volume, (theirs.logpdf(nodes) >= region.log_level).sum() / 200, 0.01)


@slow
def test_a_ring_keeps_its_hole(rng):
    angle = rng.uniform(0, 2 * np.pi, 2000)
    data = np.c_[np.cos(angle), np.sin(angle)] + 0.05 * rng.normal(size=(2000, 2))
    region, points = fit(data, 0.06).region(0.95), rng.uniform(-1.3, 1.3, (4096, 2))
    ((shell, holes),) = region.polygons
    ring = shapely.Polygon(shell, holes)
    assert len(holes) == 1
    assert ring.is_valid
    assert (shapely.contains_xy(ring, points) == region.contains(points)).mean() > 0.995


CASES = {
    "far clusters": lambda r, shape: (r.normal(size=shape) + 5000 * r.integers(0, 2, shape), {}),
    "a den": lambda r, shape: ((r.normal(size=shape).T / np.r_[[100] * 200, [1] * 300]).T, {}),
    "log": lambda r, shape: (r.lognormal(0, 1, shape), {"transform": "log"}),
    "bounds": lambda r, shape: (r.exponential(size=shape), {"bounds": (0, None)}),
    "periods": lambda r, shape: (r.normal(0, 2, shape), {"periodic": (0, 24)}),
    "weights": lambda r, shape: (r.normal(size=shape), {"weights": r.exponential(size=500)}),
    "biweight": lambda r, shape: (r.normal(size=shape), {"kernel": "biweight"}),
    "a deep level": lambda r, shape: (r.lognormal(0, 2, shape), {"adaptive": False}),
}


@slow
@pytest.mark.parametrize("case", CASES)
def test_the_outline_holds_the_volume(case, rng):
    data, options = CASES[case](rng, (500,))
    region = fit(data, **options).region(0.9)
    assert_allclose(np.diff(region.intervals).sum(), region.volume, rtol=0.02)
    assert region.contains(region.intervals.mean(1)).all()
    data, options = CASES[case](rng, (500, 2))
    region = fit(data, **options).region(0.9)
    outline = shapely.MultiPolygon(region.polygons)
    assert outline.is_valid
    assert_allclose(outline.area, region.volume, rtol=0.05)


@slow
def test_a_volume_under_transforms(rng):
    data = np.float32(rng.normal(size=(300, 2)))
    area, slope = jax.jit(jax.value_and_grad(lambda s: fit(s * data, 0.4 * s).region(0.8).volume))(
        1.0
    )
    assert_allclose(area, fit(data, 0.4).region(0.8).volume, rtol=1e-3)
    assert_allclose(slope, 2 * area, rtol=0.05)
    volumes = jax.vmap(lambda p: fit(data, 0.4).region(p).volume)(np.array([0.8, 1, 2]))
    assert_allclose(volumes, [area, np.inf, np.nan], rtol=1e-3)


def test_bad_requests():
    kde = fit([0.0, 3.0], 1.0)
    for ask, message in [
        (lambda: kde.region([0.5, 0.9]), "one number"),
        (lambda: kde.region(0.5).polygons, "two columns"),
        (lambda: kde.region(1).intervals, "whole support"),
        (lambda: fit(np.eye(4), 1.0).region(0.5).volume, "at most 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda region: region.intervals)(kde.region(0.5))
