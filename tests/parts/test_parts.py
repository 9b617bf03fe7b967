"""Estimates in parts: when `fit` makes one, and that every question of it is answered right."""

import pickle

import jax
import numpy as np
import pytest
from helpers import assert_derivatives, metropolis
from matplotlib.figure import Figure
from matplotlib.path import Path
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from jaxkde import datasets, fit, plot, theory

KEY = jax.random.key(0)
slow, optimised = pytest.mark.slow, pytest.mark.optimised


def is_adaptive(kde):
    split = len(kde.parts) > 1
    assert ("adaptive" in repr(kde)) == split
    return split


def as_mixture(kde):
    """The weights, centres (k, d) and covariances of all its kernels, in float64."""
    d, found = np.size(kde.data[0]), []
    for share, part in kde.parts:
        H, w = np.asarray(part.bandwidth, float), np.asarray(part.weights, float)
        H = np.broadcast_to(H if H.ndim else H**2, (len(w), d, d))
        found.append((share * w, np.asarray(part.data, float).reshape(-1, d), H))
    return [np.concatenate(arrays) for arrays in zip(*found, strict=True)]


def with_den(rng, n, d=2, share=0.15, ratio=100):
    x = 1000 * rng.normal(size=(n, d))
    x[: int(share * n)] /= ratio
    return x


def coverage(kde, fresh, prob=0.95):
    return (kde.logpdf(fresh) >= kde.hdr_levels(prob, log=True)).mean()


def test_it_adapts_only_where_one_width_cannot_serve(rng):
    skewed, faithful = rng.lognormal(0, 2, 300), datasets.faithful()
    kde = fit(skewed)
    assert is_adaptive(kde)
    assert_array_equal(kde.data, np.float32(skewed))
    assert_array_equal(kde.bandwidth, fit(skewed, adaptive=False).bandwidth)
    w, centres, variances = as_mixture(kde)
    mixture = stats.norm(centres[:, 0], variances[:, 0, 0] ** 0.5).pdf(skewed[:, None]) @ w
    assert_allclose(kde.pdf(skewed), mixture, rtol=1e-4)
    for fixed in (
        fit(skewed, 0.1),
        fit(skewed, "normal"),
        fit(skewed, adaptive=False),
        fit(faithful),
    ):
        assert not is_adaptive(fixed)
        assert fixed.parts == ((1, fixed),)
    assert is_adaptive(fit(skewed, 0.1, adaptive=True))
    assert_array_equal(kde.scales, 1)
    assert_array_equal(kde.centres, kde.data)
    plain = fit(rng.normal(size=300))
    jax.tree.map(lambda a, b: np.stack([a, b]), plain, kde)  # One structure, as `vmap` gives.


def test_bad_options():
    with pytest.raises(ValueError, match="True, False or 'auto'"):
        fit([0.0, 1.0], 1.0, adaptive="yes")
    with pytest.raises(ValueError, match="chooses the widths"):
        fit([0.0, 1.0], 1.0, adaptive=True, scales=[1, 2])


@slow
@pytest.mark.parametrize(("n", "d"), [(30, 1), (100, 2), (500, 1), (100, 5), (3000, 1)])
def test_normal_samples_keep_one_width(n, d, rng):
    assert np.mean([is_adaptive(fit(x)) for x in rng.normal(size=(200, n, d))]) <= 0.05


@slow
@optimised
@pytest.mark.parametrize(("n", "ratio"), [(2000, 100), (2000, 1000), (20_000, 100)])
def test_a_range_with_a_den(n, ratio, rng):
    kde, fresh = fit(with_den(rng, n, ratio=ratio)), with_den(rng, 8192, ratio=ratio)
    assert 0.92 < coverage(kde, fresh) < 0.98
    inside = coverage(kde, rng.uniform(-4000, 4000, (8192, 2)))
    assert_allclose(inside * 8000**2, 1.78e7, rtol=0.3)
    assert_allclose(kde.pdf([0, 0]), 0.15 / (2 * np.pi) * (ratio / 1000) ** 2, rtol=0.3)


@slow
@optimised
def test_a_track_with_a_den(rng):
    steps, x = rng.normal(size=(2000, 2)) * np.sqrt(1 - 0.9**2), np.zeros((2000, 2))
    for i in range(1, 2000):
        x[i] = 0.9 * x[i - 1] + steps[i]
    x[np.arange(2000) % 400 < 100] /= 100
    kde = fit(1000 * x, groups=np.arange(2000) // 50)
    assert is_adaptive(kde)
    assert 0.9 < coverage(kde, with_den(rng, 8192, share=0.25)) < 0.98


@slow
@optimised
@pytest.mark.parametrize("shape", [(2000,), (2000, 2), (500, 4)])
def test_lognormal_data(shape, rng):
    data, fresh = rng.lognormal(0, 2, shape), rng.lognormal(0, 2, (8192, *shape[1:]))
    kde = fit(data)
    assert kde.logpdf(fresh).mean() > stats.gaussian_kde(data.T).logpdf(fresh.T).mean()
    assert 0.92 < coverage(kde, fresh) < 0.98
    if shape == (2000, 2):
        outline = plot.density(kde, Figure().gca(), probs=[0.95]).collections[1].get_paths()[0]
        crossings = sum(Path(ring).contains_points(fresh) for ring in outline.to_polygons())
        assert 0.92 < (crossings % 2).mean() < 0.98


@slow
@optimised
def test_a_spike_and_a_thin_background_are_both_resolved(rng):
    spiked = np.r_[np.zeros(1600), rng.gamma(4, size=400)] + 1e-5 * rng.normal(size=2000)
    assert_allclose(fit(spiked).pdf(3), 0.045, rtol=0.25)
    kde = fit(np.r_[rng.normal(size=1800), rng.uniform(-1e6, 1e6, 200)])
    assert_allclose(kde.bandwidth, 0.28, rtol=0.2)
    assert_allclose(kde.pdf([0, 1]), 0.9 * stats.norm.pdf([0, 1]), rtol=0.1)
    assert_allclose(kde.pdf(np.linspace(-8e5, 8e5, 16)), 0.1 / 2e6, rtol=0.5)


@slow
@optimised
def test_rare_outliers_and_fine_structure_in_a_large_sample(rng):
    data = rng.normal(size=200_000)
    assert not is_adaptive(fit(data))
    data[:20] = 1000 * rng.normal(size=20)
    assert fit(data).logpdf(500) > -25
    centres = 1000 * rng.normal(size=(200, 2))
    rows, fresh = (centres[np.arange(n) % 200] + rng.normal(size=(n, 2)) for n in (60_000, 1024))
    adaptive, fixed = (fit(rows, 0.4, adaptive=a).logpdf(fresh).mean() for a in (True, False))
    assert adaptive > fixed - 0.05


@slow
@optimised
@pytest.mark.parametrize(("truth", "n"), [("WJE", 500), ("WJE", 8000), ("MW1", 8000)])
def test_it_lowers_the_squared_error(truth, n):
    truth = theory.wand_jones("E") if truth == "WJE" else theory.marron_wand(1)
    points = truth.sample(KEY, 2048)

    def error(data, adaptive):
        return (
            (fit(data, adaptive=adaptive).pdf(points) - (f := truth.pdf(points))) ** 2 / f
        ).mean()

    samples = truth.sample(jax.random.key(1), (6, n))
    assert np.mean([np.log(error(x, True) / error(x, False)) for x in samples]) < np.log(0.85)


def test_a_given_bandwidth_sets_the_size_of_the_parts_kernels(rng):
    kde = fit(rng.lognormal(0, 2, 300), 0.1, adaptive=True)
    sizes = [(share, np.log(part.bandwidth)) for share, part in kde.parts if len(part.data) > 1]
    assert_allclose(
        np.average(np.array(sizes)[:, 1], weights=np.array(sizes)[:, 0]), np.log(0.1), 0.03
    )


def test_the_options_reach_every_part(rng):
    data = rng.lognormal(0, 1.5, (300, 2)) @ [[1, 0.5], [0, 1]]
    plain, wider = fit(data), fit(data, adjust=2)
    assert any(part.bandwidth[0, 1] != 0 for _, part in plain.parts if len(part.data) > 1)
    for (_, part), (_, wide) in zip(plain.parts, wider.parts, strict=True):
        assert_allclose(wide.bandwidth, 4 * part.bandwidth, rtol=1e-5)
    floored = fit(data, structure="diagonal", floor=0.7)
    assert is_adaptive(floored)
    for _, part in floored.parts:
        assert part.bandwidth[0, 1] == 0
        assert (np.diag(part.bandwidth) >= 0.49).all()


@slow
def test_the_answers_are_those_of_its_normal_mixture(rng):
    a = rng.exponential(size=400)
    kde = fit(np.c_[a, a**2 + 0.3 * rng.normal(size=400)], weights=0.5 + rng.random(400))
    assert is_adaptive(kde)
    w, centres, covariances = as_mixture(kde)
    assert_allclose(w.sum(), 1, rtol=1e-5)
    truth, points = theory.NormalMixture(w, centres, covariances), np.c_[a[:20], a[:20] ** 2]
    assert_allclose(kde.pdf(points), truth.pdf(points), rtol=1e-3)
    slopes = jax.vmap(jax.grad(lambda y: jax.numpy.log(truth.pdf(y))))(np.float32(points))
    assert_allclose(kde.score(points), slopes, rtol=1e-2, atol=1e-2)
    mean = w @ centres
    spread = np.tensordot(w, covariances, 1) + (centres - mean).T * w @ (centres - mean)
    assert_allclose(kde.mean(), mean, rtol=1e-4)
    assert_allclose(kde.covariance(), spread, rtol=1e-3)
    draws = np.asarray(kde.sample(KEY, 50_000))
    assert_allclose(
        kde.probability([0.5, 0], [2, 1]),
        ((draws > [0.5, 0]) & (draws < [2, 1])).all(1).mean(),
        atol=0.008,
    )
    grid = kde.grid(32, ([0, -1], [3, 5]))
    nodes = np.stack(np.meshgrid(*grid.axes, indexing="ij"), -1)
    assert_allclose(grid.density, kde.pdf(nodes), rtol=1e-3, atol=1e-6)
    modes = kde.modes()
    assert modes.density[0] >= grid.density.max()
    assert_allclose(kde.score(modes.locations[0]), 0, atol=0.05)
    region = kde.region(0.9)
    inside = np.asarray(region.contains(draws))
    assert_allclose(region.volume, (inside / kde.pdf(draws)).mean(), rtol=0.05)


@slow
@optimised
def test_lattices_serve_a_large_estimate_in_parts(rng):
    kde, points = fit(with_den(rng, 40_000, share=0.3, ratio=10)), with_den(rng, 20_000, ratio=10)
    assert is_adaptive(kde)
    exact = kde.pdf(points)
    assert_allclose(kde.pdf(points, method="fft"), exact, atol=2e-3 * exact.max())
    grid = kde.grid()
    nodes = np.stack(np.meshgrid(*grid.axes, indexing="ij"), -1)[::4, ::4]
    assert_allclose(grid.density[::4, ::4], kde.pdf(nodes), atol=2e-3 * exact.max())


@slow
@optimised
def test_the_kernels_grow_with_the_rows_and_not_with_the_parts(rng):
    kde = fit(rng.lognormal(0, 1, (50_000, 5)), "normal", adaptive=True)
    assert len(kde.parts) > 3 + 2  # More than a row can be in, and the two wide ones.
    assert sum(len(part.data) for _, part in kde.parts) <= 3 * 50_000 + 2


@slow
@pytest.mark.parametrize(
    "options",
    [{}, {"bounds": (0, None)}, {"periodic": (0, 40)}, {"bounds": (0, 40), "kernel": "biweight"}],
    ids=str,
)
def test_it_is_a_density_and_its_methods_agree(options, rng):
    data = np.r_[0.02 * rng.exponential(size=150), rng.uniform(0, 39, 100)]
    kde = fit(data, weights=0.5 + rng.random(250), **options)
    assert is_adaptive(kde)
    low, high = (0, 40) if options else (-100, 140)
    x = np.union1d(np.linspace(low, high + 100 * ("bounds" in options), 8192), np.r_[0:1:1e-4])
    x = np.union1d(x, np.r_[39.5:40:1e-4] if options else np.r_[-0.5:0:1e-4])
    x = x[x <= 40] if "kernel" in options else x
    integral = integrate.cumulative_trapezoid(np.asarray(kde.pdf(x), float), x, initial=0)
    assert_allclose(integral[-1], 1, atol=2e-3)
    assert_allclose(kde.cdf(x), integral, atol=2e-3)
    assert stats.kstest(np.asarray(kde.sample(KEY, 2048)), kde.cdf).pvalue > 1e-4
    assert_allclose(
        sum(share * part.pdf(x) for share, part in kde.parts),
        kde.pdf(x),
        rtol=1e-3,
        atol=1e-7,
    )


@slow
def test_slices_plots_and_pickles(rng):
    kde, y = fit(with_den(rng, 300, share=0.4)), np.linspace(-50, 50, 16)
    assert is_adaptive(kde.marginal(0))
    joint = kde.pdf(np.c_[np.full(16, 5), y])
    assert_allclose(kde.conditional(0, 5).pdf(y) * kde.marginal(0).pdf(5), joint, rtol=1e-4)
    band = kde.marginal(0).band(KEY, y)
    assert (band.lower < 0.4 * stats.norm(0, 10).pdf(y) + 0.6 * stats.norm(0, 1000).pdf(y)).all()
    again = pickle.loads(pickle.dumps(kde))
    assert repr(again) == repr(kde)
    jax.tree.map(assert_array_equal, again, kde)


@slow
def test_units_order_padding_and_counts_change_nothing(rng):
    data = rng.lognormal(0, 1.5, (200, 2))
    kde, order = fit(data), rng.permutation(200)
    moved = fit(data[order] * [1e-6, 1e6] + [0, 1e11])
    assert_allclose(moved.pdf(data * [1e-6, 1e6] + [0, 1e11]), kde.pdf(data), rtol=0.01)
    padded = fit(np.r_[data, np.full((2900, 2), np.nan)], weights=np.arange(3100) < 200)
    assert_allclose(padded.pdf(data), kde.pdf(data), rtol=0.01)
    rounded = np.ceil(20 * rng.lognormal(0, 1.5, 500))
    values, counts = np.unique(rounded, return_counts=True)
    assert_allclose(fit(values, counts=counts).pdf(values), fit(rounded).pdf(values), rtol=0.01)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_units_whose_square_float32_cannot_hold(unit, rng):
    data = rng.lognormal(0, 2, 300)
    kde, scaled = fit(data), fit(unit * data)
    assert is_adaptive(scaled)
    assert_allclose(scaled.logpdf(unit * data) + np.log(unit), kde.logpdf(data), atol=0.01)
    assert_allclose(scaled.quantile(0.9) / unit, kde.quantile(0.9), rtol=1e-3)


@slow
def test_two_clusters_in_forty_columns(rng):
    data = rng.normal(size=(400, 40)) + 20 * rng.normal(size=(2, 40))[np.arange(400) % 2]
    assert_allclose([share for share, _ in fit(data).parts[:2]], 0.5, atol=0.01)


@slow
@pytest.mark.parametrize("outlier", [1e-6, 1e6])
def test_an_outlier_under_a_log_leaves_the_moments_sound(outlier, rng):
    data = np.r_[rng.lognormal(3, 0.5, 499), outlier]
    kde = fit(data, transform="log")
    assert is_adaptive(kde)
    assert 0.9 < kde.mean() / data.mean() < 1.5
    assert 0.9 < kde.covariance() / data.var() < 4


@slow
def test_heaped_prices_are_not_behind_scipy(rng):
    prices = rng.lognormal(3, 1, (20, 2500))
    prices = np.where(rng.random(prices.shape) < 0.5, prices.round(-1), prices)
    gains = [
        (fit(x[:500]).logpdf(x[500:]) - stats.gaussian_kde(x[:500]).logpdf(x[500:])).mean()
        for x in prices
    ]
    assert np.quantile(gains, 0.25) > 0


@slow
def test_copies_and_atoms(rng):
    gaps = [
        fit(np.repeat(rows, 5, 0)).logpdf(fresh).mean() - fit(rows).logpdf(fresh).mean()
        for rows, fresh in rng.lognormal(0, 1.5, (8, 2, 100, 2))
    ]
    # Two degrees of shrinking may all but tie, and then the least change picks the other.
    assert (np.abs(gaps) > 1e-3).sum() <= 1
    assert not is_adaptive(fit(metropolis(2 * rng.normal(size=(2000, 2)), rng)))
    assert np.isfinite(fit([1.0], 1.0, adaptive=True).logpdf(2))
    assert np.isfinite(fit(np.ones((5, 2)), 1.0, adaptive=True).logpdf([1, 2]))


@slow
def test_it_decides_alike_under_jit_and_vmap(rng):
    samples = np.stack([rng.normal(size=200), rng.lognormal(0, 2, 200), np.full(200, np.nan)])
    points = np.linspace(0, 9, 16)

    def answers(x):
        kde = fit(x)
        return (
            kde.mean(),
            kde.quantile(0.3),
            kde.logpdf(points),
            kde.hdr_levels(0.9),
            kde.grid(16).density,
        )

    batch = jax.jit(jax.vmap(answers))(samples)
    for lane, x in enumerate(samples[:2]):
        for batched, eager in zip(batch, answers(x), strict=True):
            assert_allclose(batched[lane], eager, rtol=2e-3, atol=1e-4)
    assert [is_adaptive(fit(x)) for x in samples[:2]] == [False, True]
    assert np.isnan(batch[2][2]).all()


@slow
@pytest.mark.parametrize("options", [{}, {"bounds": (0, None)}], ids=str)
def test_derivatives(options, rng, x64):
    def total(data, weights, h):
        kde = fit(data, h, weights=weights, adaptive=True, **options)
        return kde.logpdf(np.array([[1.0, 1.0], [9.0, 5.0]])).sum()

    inputs = 0.1 + rng.lognormal(0, 1, (30, 2)), 0.5 + rng.random(30), 0.3
    assert_derivatives(total, inputs, rng, step=1e-6, rtol=1e-4)


@slow
@optimised
@pytest.mark.parametrize("n", [300, 5000])
def test_the_gradient_follows_a_change_of_units(n, rng):
    data = np.float32(rng.lognormal(0, 1.5, n))
    slope = jax.grad(lambda x: fit(x).logpdf(20 * x.mean()))(data)
    assert_allclose(slope @ data, -1, atol=0.05)
