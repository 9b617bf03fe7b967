"""Dependent rows: chains, tracks and repeat readings."""

import jax
import numpy as np
import oracle
import pandas as pd
import pytest
from helpers import assert_same_bandwidth, metropolis
from numpy.testing import assert_allclose
from scipy import signal, stats

from jaxkde import Status, fit, loo_logpdf, lscv, select_bandwidth
from jaxkde.theory import NormalMixture

BLOCKS = np.arange(2000) // 100


def track(rng, shape, memory=20):
    """Autoregressive, and standard normal at each step."""
    rho, steps = np.exp(-1 / memory), rng.normal(size=shape)
    steps[1:] *= np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], steps, axis=0)


@pytest.mark.parametrize("heavy", [1, 1e9])
def test_a_whole_group_is_left_out(heavy, rng):
    data, names, H = rng.normal(size=(30, 2)), rng.choice(["a", "b", "c"], 30), 0.3 * np.eye(2)
    w = rng.random(30) * np.where(names == "a", heavy, 1)
    w, apart = w / w.sum(), names[:, None] != names[None]
    others = (np.exp(oracle.log_kernel(data, data, H)) * apart) @ w
    options = {"weights": w, "groups": pd.Series(names, dtype="category")}
    assert_allclose(loo_logpdf(data, H, **options), np.log(others / (apart @ w)), rtol=1e-4)
    square = w @ np.exp(oracle.log_kernel(data, data, 2 * H)) @ w
    expected = square - 2 * w @ others / (w @ apart @ w)
    assert_allclose(lscv(data, H, **options), expected, rtol=1e-4)
    assert_allclose(lscv(data, H, bounds=(-50, 50), **options), expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_tracks_region_covers_and_its_bandwidth_is_near_the_best(rng):
    truth = NormalMixture([1], np.zeros((1, 2)), np.eye(2)[None])
    fresh, shares, errors = rng.normal(size=(2000, 2)), [], []
    widths = np.geomspace(0.2, 0.8, 9)
    for _ in range(12):
        data = track(rng, (2000, 2))
        kde = fit(data, groups=BLOCKS)
        assert kde.selection.converged
        shares.append((kde.pdf(fresh) >= kde.hdr_levels(0.95)).mean())
        errors.append(
            [truth.ise(data, H) for H in [kde.bandwidth, *np.eye(2) * widths[:, None, None] ** 2]]
        )
    assert 0.92 < np.mean(shares) < 0.98
    own, *fixed = np.mean(errors, 0)
    assert own < 1.25 * min(fixed)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("criterion", ["auto", "plugin", "normal", "likelihood"])
def test_independent_rows_lose_little_and_repeat_readings_count_once(criterion, rng):
    def width(data, groups=None):
        return select_bandwidth(data, groups=groups, criterion=criterion).bandwidth

    x, sites = rng.normal(size=500), np.arange(500) // 5
    assert_allclose(width(x, np.arange(500)), width(x), rtol=0.01)
    assert_allclose(width(x, np.arange(500) // 125), width(x), rtol=0.25)
    assert_allclose(width(x[sites] + 0.01 * x, sites), width(x[:100]), rtol=0.15)


@pytest.mark.slow
@pytest.mark.optimised
def test_copies_across_groups_still_count_once(rng):
    chain = metropolis(2.4 * rng.normal(size=(2000, 2)), rng)
    blocks, singles = (select_bandwidth(chain, groups=g) for g in (BLOCKS, np.arange(2000)))
    assert blocks.converged & singles.converged
    assert_same_bandwidth(singles.bandwidth, select_bandwidth(chain).bandwidth, 0.1)
    assert_same_bandwidth(blocks.bandwidth, 0.4**2 * np.eye(2), 0.4)


def test_labels_of_any_kind_and_a_single_group(rng):
    x, pairs = rng.normal(size=4), pd.MultiIndex.from_arrays([list("aabb"), [1, 1, 1, 2]])
    assert_allclose(loo_logpdf(x, 1.0, groups=pairs), loo_logpdf(x, 1.0, groups=[7, 7, 0, 1]))
    with pytest.raises(ValueError, match="needs two"):
        loo_logpdf(x, 1.0, groups=np.zeros(4))


@pytest.mark.slow
def test_copies_in_other_groups_do_not_vouch_for_a_region(rng):
    data = np.tile(rng.normal(size=(100, 4)), (5, 1))
    plain, singles, blocks = (
        fit(data, 0.55, groups=g).hdr_levels(0.9, log=True)
        for g in (None, np.arange(500), np.arange(500) // 10)
    )
    assert_allclose(singles, plain, rtol=1e-5)
    assert_allclose(blocks, plain, atol=0.3)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_long_chain_goes_by_a_subset(rng):
    data = track(rng, 30_000)
    result = select_bandwidth(data, groups=np.arange(30_000) // 500)
    assert result.converged
    assert 0.12 < result.bandwidth < 0.4


@pytest.mark.slow
@pytest.mark.optimised
def test_a_band_covers_a_track(rng):
    points, covered = np.linspace(-2, 2, 16), []
    truth = stats.norm.pdf(points)
    for _ in range(200):
        data, both = track(rng, 2000, memory=5), []
        for groups in np.arange(2000) // 40, None:
            band = fit(data, 0.4, groups=groups).band(jax.random.key(0), points)
            both += [((band.lower <= truth) & (truth <= band.upper)).all()]
        covered.append(both)
    grouped, plain = np.mean(covered, 0)
    assert plain < 0.75
    assert grouped > 0.88  # 0.95, less the error of 200 runs and what leaks between blocks.


@pytest.mark.slow
def test_traced_groups_and_the_gradient(rng, x64):
    data, direction = track(rng, 100, memory=5), rng.normal(size=100)
    labels = np.stack([-7 * (np.arange(100) // 10), np.zeros(100, int)])

    def search(t, groups):
        result = select_bandwidth(data + t * direction, groups=groups)
        return result.bandwidth, result.status

    (h, status), slope = jax.jit(jax.vmap(jax.value_and_grad(search, has_aux=True), (None, 0)))(
        0.0, labels
    )
    assert status.tolist() == [Status.CONVERGED, Status.INVALID]
    low, middle, high = (search(t, labels[0])[0] for t in (-1e-4, 0, 1e-4))
    assert_allclose([h[0], slope[0]], [middle, (high - low) / 2e-4], rtol=2e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [1, 2]}, r"shape \(3,\)"),
        ({"groups": [1, 1, 1]}, "holds 100% of the weight"),
        ({"groups": [1, 1, 2], "weights": [4, 5, 1]}, "holds 90% of the weight"),
        ({"groups": ["a", np.nan, "b"]}, "no label for 1"),
        ({"groups": pd.to_datetime([0, None, 1], utc=True)}, "no label for 1"),
        ({"groups": np.ma.masked_equal([1, 2, 3], 2)}, "masked"),
        ({"groups": [1, np.nan, 2]}, "no label for 1"),
        ({"groups": ["a", None, "b"]}, "no label for 1"),
        ({"groups": pd.Series([1, 2, 3], index=[2, 1, 0])}, "index of groups"),
        ({"groups": [1, 2, 3], "method": "fft"}, "cannot leave out groups"),
        ({"groups": [1, 2, 3], "criterion": lambda x, h, w: h}, "close over"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        fit(pd.Series([0.0, 1, 3]), **options)
