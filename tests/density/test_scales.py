"""A width for each row, against the normal mixture that it is."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_derivatives
from matplotlib.figure import Figure
from matplotlib.path import Path
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from jaxkde import fit, logpdf, loo_logpdf, plot

KEY, H = jax.random.key(0), np.array([[0.3, 0.1], [0.1, 0.2]])


def kernels(points, data, H, scales):
    each = [oracle.log_kernel(points, x[None], s**2 * H) for x, s in zip(data, scales, strict=True)]
    return np.exp(np.concatenate(each, 1))


def test_the_density_and_its_slices(rng):
    data, scales, w = rng.normal(size=(20, 2)), rng.lognormal(size=20), rng.dirichlet(np.ones(20))
    padded = np.r_[data, [[np.nan] * 2]]
    options = {"weights": np.r_[w, 0], "scales": np.r_[scales, np.nan]}
    kde, points = fit(padded, H, **options), np.c_[np.full(16, 0.3), np.linspace(-9, 9, 16)]
    joint = kernels(points, data, H, scales) @ w
    assert_allclose(kde.pdf(points), joint, rtol=1e-4)
    margin = stats.norm(data[:, 0], scales * H[0, 0] ** 0.5).pdf(0.3) @ w
    assert_allclose(kde.marginal(0).pdf(0.3), margin, rtol=1e-5)
    assert_allclose(kde.conditional(0, 0.3).pdf(points[:, 1]), joint / margin, rtol=1e-4)
    others = (kernels(data, data, H, scales) * (1 - np.eye(20))) @ w / (1 - w)
    assert_allclose(loo_logpdf(padded, H, **options)[:20], np.log(others), rtol=1e-4)
    assert_allclose(
        kde.hdr_levels(0.8), np.quantile(others, 0.2, weights=w, method="inverted_cdf"), rtol=1e-4
    )
    assert_allclose(kde.scales[:20], scales, rtol=1e-6)
    assert_array_equal(fit(data, H).scales, np.ones(20))


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"kernel": "biweight"}, marks=pytest.mark.slow),
        pytest.param({"bounds": (0, 1)}, marks=pytest.mark.slow),
        pytest.param({"periodic": (0, 1)}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_column_agrees_with_itself(options, rng):
    data, scales = rng.random(20), np.geomspace(0.5, 20, 20)
    kde = fit(data, 0.05, scales=scales, **options)
    grid = kde.grid(2048)
    x = np.asarray(grid.axes[0], float)
    integral = integrate.cumulative_trapezoid(np.asarray(grid.density, float), x, initial=0)
    assert_allclose(integral[-1], 1, atol=1e-4)
    assert_allclose(kde.cdf(x), integral, atol=5e-4)
    assert_allclose(kde.cdf(kde.quantile([0.01, 0.5, 0.99])), [0.01, 0.5, 0.99], atol=1e-5)
    assert stats.kstest(np.asarray(kde.sample(KEY, 2048)), kde.cdf).pvalue > 1e-4
    if "kernel" in options:
        reach = 0.05 * np.sqrt(7) * scales
        assert_allclose(kde.quantile([0, 1]), [min(data - reach), max(data + reach)], rtol=1e-5)


@pytest.mark.slow
def test_a_conditional_on_a_bounded_column(rng):
    options = {"scales": np.geomspace(0.5, 10, 20), "bounds": {0: (0, 1)}}
    kde, y = fit(rng.random((20, 2)), 0.1, **options), np.linspace(-1, 2, 16)
    joint = kde.pdf(np.c_[np.full(16, 0.05), y])
    assert_allclose(kde.conditional(0, 0.05).pdf(y) * kde.marginal(0).pdf(0.05), joint, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-20, 3, 1e20])
def test_equal_scales_are_another_bandwidth(scale, rng):
    data, points = np.repeat(rng.normal(size=50).round(1), 2), np.linspace(-2, 2, 16)
    scaled, wider = fit(data, 0.3 / scale, scales=np.full(100, scale)), fit(data, 0.3)
    for ask in (
        lambda k: k.band(KEY, points),
        lambda k: k.hdr_levels([0.5, 0.9]),
        lambda k: (k.logpdf(points), k.cdf(points)),
    ):
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), ask(scaled), ask(wider))


@pytest.mark.slow
@pytest.mark.optimised
def test_a_plot_shows_a_den_and_the_range_around_it(rng):
    data, fresh = 1000 * rng.normal(size=(2, 2000, 2))
    den = np.arange(2000) < 300
    data[den], fresh[den] = data[den] / 100, fresh[den] / 100
    kde = fit(data, 4.0, scales=np.where(den, 1, 100))
    ax = plot.density(kde, Figure().gca(), probs=[0.1, 0.95])
    for path, share in zip(ax.collections[1].get_paths(), (0.85, 0.1), strict=True):
        crossings = sum(Path(outline).contains_points(fresh) for outline in path.to_polygons())
        assert_allclose((crossings % 2).mean(), share, atol=0.03)
    curve = plot.density(kde.marginal(0), Figure().gca(), band=False).lines[0].get_ydata()
    assert_allclose(curve.max(), kde.marginal(0).pdf(np.linspace(-20, 20, 256)).max(), rtol=0.01)


@pytest.mark.slow
def test_regions_cover_rounded_readings_of_unequal_precision(rng):
    data, fresh = rng.normal(size=(2, 2048)).round(1)
    kde = fit(data, 0.1, scales=rng.lognormal(0, 1, 2048))
    assert_allclose(
        [(kde.pdf(fresh) >= c).mean() for c in kde.hdr_levels([0.5, 0.9])], [0.5, 0.9], atol=0.06
    )


@pytest.mark.slow
def test_one_extreme_scale_spoils_no_quantile_or_grid(rng):
    kde = fit(100 + rng.normal(size=256), 0.2, scales=np.r_[1e-3, 1e3, np.ones(254)])
    assert_allclose(kde.quantile(0.5), 100, atol=0.3)
    assert np.ptp(kde.grid().axes[0]) < 20


@pytest.mark.slow
def test_derivatives(rng, x64):
    def total(data, scales, h):
        kde = fit(data, h, scales=scales)
        return kde.logpdf(data[:2]).sum() + kde.quantile(0.3) + kde.sample(KEY)

    assert_derivatives(total, (rng.normal(size=10), 0.5 + rng.random(10), 0.5), rng)


@pytest.mark.parametrize("kind", ["bounds", "periodic"])
def test_each_row_is_folded_at_its_own_width(kind, rng):
    data, scales, points = rng.random((12, 2)), np.geomspace(0.3, 300, 12), rng.random((16, 2))
    options = {kind: {0: (0, 1)}}
    each = [fit(x[None], 0.1 * s, **options).pdf(points) for x, s in zip(data, scales, strict=True)]
    assert_allclose(fit(data, 0.1, scales=scales, **options).pdf(points), np.mean(each, 0), 1e-4)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize(
    ("d", "options"),
    [(1, {}), (2, {"bounds": {0: (0, None)}}), (2, {"kernel": "biweight"})],
    ids=str,
)
def test_the_fast_routes_agree_with_exact_sums(d, options, rng):
    data = rng.lognormal(0, 1, (2**17, d))
    kde = fit(data, 0.1, scales=1 + data.sum(1), **options)
    grid, points = kde.grid(limits=(0, 20)), rng.lognormal(0, 1, (2**13, d))
    nodes = rng.integers(len(grid.axes[0]) // 2, size=(d, 1024))
    exact = kde.pdf(np.transpose([axis[k] for axis, k in zip(grid.axes, nodes, strict=True)]))
    assert_allclose(grid.density[tuple(nodes)], exact, atol=3e-3 * exact.max(), rtol=0)
    exact = kde.pdf(points)
    assert_allclose(kde.pdf(points, method="fft"), exact, atol=3e-3 * exact.max(), rtol=0)


def test_bad_scales():
    for options, message in [
        ({"scales": [1.0]}, r"shape \(2,\)"),
        ({"scales": [1, 0]}, "1 are not"),
        ({"scales": [1, 2], "bandwidth": "auto"}, "given bandwidth"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit([0.0, 1.0], **{"bandwidth": 1.0} | options)
    slope = jax.vmap(jax.grad(lambda s: logpdf(0.0, [0.0], 1.0, scales=s)))(
        jnp.array([[2.0], [-2]])
    )
    assert_allclose(slope, [[-0.5], [np.nan]])


def test_float32_must_resolve_each_rows_own_width(rng):
    data = np.r_[rng.normal(size=50), 1e7 + rng.normal(size=50)]
    assert fit(data, 1.0, scales=np.where(data > 100, 1000, 1)).pdf(1e7) > 0
    with pytest.raises(ValueError, match="x64"):
        fit(data, 1000.0, scales=np.full(100, 1e-3))
