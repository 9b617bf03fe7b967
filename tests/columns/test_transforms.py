"""Log and logit columns, against a plain estimate of the transformed values."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import assert_derivatives
from matplotlib.figure import Figure
from matplotlib.path import Path
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from jaxkde import fit, logpdf, loo_logpdf, lscv, pdf, plot, select_bandwidth

KEY, Z = jax.random.key(0), np.linspace(-5, 5, 41)
# The options, x as a function of z, and dz/dx as a function of x.
KINDS = {
    "log": ({"transform": "log"}, lambda z: 1e6 * np.exp(z), lambda x: 1 / x),
    "logit": (
        {"transform": "logit", "bounds": (2, 5)},
        lambda z: 2 + 3 * special.expit(z),
        lambda x: 3 / (x - 2) / (5 - x),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_result_is_in_the_users_units(kind, rng):
    (options, inverse, slope), z = KINDS[kind], rng.normal(size=100)
    kde, x = fit(inverse(z), **options), inverse(Z)
    plain = fit(z)
    assert_allclose(kde.bandwidth, plain.bandwidth, rtol=2e-3)
    plain, h = fit(z, kde.bandwidth), kde.bandwidth
    assert_allclose(kde.logpdf(x), plain.logpdf(Z) + np.log(slope(x)), rtol=1e-5, atol=1e-4)
    assert_allclose(kde.pdf(x), plain.pdf(Z) * slope(x), rtol=1e-3)
    assert_allclose(kde.cdf(x), plain.cdf(Z), atol=1e-5)
    assert_allclose(kde.quantile([0, 0.3, 1]), inverse(plain.quantile([0, 0.3, 1])), rtol=1e-5)
    assert_allclose(kde.sample(KEY, 16), inverse(plain.sample(KEY, 16)), rtol=1e-5)
    assert_allclose(lscv(inverse(z), h, **options), lscv(z, h), rtol=1e-5)
    held_out = loo_logpdf(z, h) + np.log(slope(inverse(z)))
    assert_allclose(loo_logpdf(inverse(z), h, **options), held_out, rtol=1e-5, atol=1e-5)
    assert_allclose(kde.hdr_levels(0.905, log=True), np.sort(held_out)[9], rtol=1e-4)
    assert_allclose(kde.band(KEY, x).upper, plain.band(KEY, Z).upper * slope(x), rtol=1e-3)
    grid = kde.grid()
    assert_allclose(grid.density, kde.pdf(grid.axes[0]), rtol=0.01)
    assert_allclose(np.trapezoid(grid.density, grid.axes[0]), 1, rtol=1e-3)
    assert_allclose(grid.interpolate(x[15:25]), kde.pdf(x[15:25]), rtol=1e-3)
    assert f"the bandwidth is for the {kind} of column 0" in repr(kde)


def test_a_lognormal_is_near_the_truth(rng):
    data, fresh = rng.lognormal(0, 2, (2, 2000))
    held_out = fit(data, transform="log").logpdf(fresh).mean()
    assert abs(held_out - stats.lognorm(2).logpdf(fresh).mean()) < 0.03


def test_points_beyond_the_scale():
    kde, points = fit([1.0, 2.0], 1.0, transform="log"), [-1, 0, np.inf, np.nan]
    assert_array_equal(kde.pdf(points), [0, 0, 0, np.nan])
    assert_array_equal(kde.cdf(points), [0, 0, 1, np.nan])
    assert_array_equal(jax.grad(lambda y: kde.pdf(y).sum())(jnp.array([-1.0, 0])), 0)
    assert_allclose(kde.logpdf(1e-300), -0.5 * np.log(1e-300) ** 2 + 689.2, rtol=1e-5)
    assert 0 < kde.grid(limits=(0, 10)).axes[0][0] < 0.1
    wide = fit([0.5], 30.0, transform="logit", bounds=(0, 1))
    assert np.isfinite(wide.logpdf(wide.sample(KEY, 16))).all()


@pytest.mark.slow
def test_a_positive_bound_reflects_on_the_log_scale(rng):
    data = np.float32(np.r_[0.3, 7.7, 0.3 + 7 * rng.random(18)])
    options = {"transform": "log", "bounds": (0.3, 7.7)}
    expected = pdf(np.log(data), np.log(data), 0.5, bounds=np.log(data[:2])) / data
    for run in (lambda f: f), jax.jit:
        assert_allclose(run(lambda x: pdf(x, x, 0.5, **options))(data), expected, rtol=1e-5)
    assert "[0.3, 7.7]" in repr(fit(data, 0.5, **options))


@pytest.mark.slow
def test_a_mix_of_columns_by_name(rng):
    z = rng.normal(size=(200, 4))
    table = pd.DataFrame(
        {"a": np.exp(z[:, 0]), "b": z[:, 1] % 7, "c": special.expit(z[:, 2]), "d": 1e9 + z[:, 3]}
    )
    columns = {"transform": {"a": "log", "c": "logit"}, "periodic": {"b": (0, 7)}}
    kde = fit(table, bounds={"c": (0, 1)}, **columns)
    row = table.iloc[0]
    parts = kde.marginal(["a", "b"]).logpdf(row[["a", "b"]])
    parts += kde.conditional(["a", "b"], row[["a", "b"]]).logpdf(row[["c", "d"]])
    assert_allclose(parts, kde.logpdf(row), rtol=1e-4)
    assert_allclose(kde.marginal("a").quantile(0.5), 1, atol=0.25)
    assert_allclose(
        jax.jit(lambda k: k.marginal("c").pdf(0.4))(kde), kde.marginal(2).pdf(0.4), 1e-5
    )


@pytest.mark.slow
@pytest.mark.optimised
def test_the_linear_routes(rng):
    data, fresh = rng.lognormal(0, 1, (2, 40_000, 2))
    kde = fit(data, 0.15, transform="log")
    exact = kde.pdf(fresh)
    assert_allclose(kde.pdf(fresh, method="fft") * fresh.prod(1), exact * fresh.prod(1), atol=2e-4)
    assert_allclose([(exact >= c).mean() for c in kde.hdr_levels([0.5, 0.95])], [0.5, 0.95], 0.02)
    grid = kde.grid()
    assert_allclose(np.trapezoid(np.trapezoid(grid.density, grid.axes[1]), grid.axes[0]), 1, 2e-3)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_plotted_region_covers_on_log_axes(rng):
    data, fresh = rng.lognormal(0, 2, (2, 2000, 2))
    ax = plot.density(fit(data, transform="log"), Figure().gca(), probs=[0.95])
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    outlines = ax.collections[1].get_paths()[0].to_polygons()
    crossings = sum(Path(np.log(o)).contains_points(np.log(fresh)) for o in outlines)
    assert 0.92 < (crossings % 2).mean() < 0.98


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("mean", [1, 2, 3, 6])
def test_whole_numbers_under_a_log_are_rounded_and_no_copies(mean, rng):
    exact, fresh = rng.lognormal(mean, 1, (2, 2000))
    kde, smooth = fit(np.ceil(exact), transform="log"), fit(exact, transform="log")
    assert_allclose([kde.selection.ties.step[0], kde.selection.ties.copies], 1, rtol=0.05)
    assert 0.6 < kde.bandwidth / smooth.bandwidth < 1.5
    assert 0.93 < (kde.pdf(np.ceil(fresh)) >= kde.hdr_levels(0.95)).mean() < 0.97


@pytest.mark.slow
def test_doublings_and_an_atom_under_a_log(rng):
    result = select_bandwidth(2 ** rng.normal(5, 1.5, 2000).round(), transform="log")
    assert_allclose(result.ties.step, np.log(2), rtol=1e-4)
    data = np.r_[rng.lognormal(3, 1, 1500), np.full(500, 9999)]
    result = select_bandwidth(data, transform="log")
    assert_allclose(result.ties.atom, [9999], rtol=1e-5)
    assert 0.1 < result.bandwidth < 0.4


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_derivatives(kind, rng, x64):
    options = KINDS[kind][0]

    def total(data, h):
        kde = fit(data, h, **options)
        return kde.logpdf(data[:2]).sum() + kde.quantile(0.3)

    assert_derivatives(total, (2.5 + 2 * rng.random(10), 0.5), rng)


def test_a_bad_lane_stays_apart():
    data = np.array([[1.0, 2.0], [1.0, 0.0]])
    logs = jax.vmap(lambda x: logpdf(1.0, x, 1.0, transform="log"))(data)
    assert_array_equal(np.isnan(logs), [False, True])
    rows = jnp.array([1, 0, np.nan])
    slope = jax.grad(lambda x: logpdf(np.e, x, 1.0, weights=[1, 0, 0], transform="log"))(rows)
    assert_allclose(slope, [1, 0, 0], rtol=1e-5)


def test_float32_invents_no_rounding_on_the_way_back(rng):
    z = rng.normal(size=100)
    h = select_bandwidth(z).bandwidth
    for data, options, unit in [
        (1.7e9 + 1000 * z, {"transform": "log"}, 1000 / 1.7e9),
        (special.expit(15 + z), {"transform": "logit", "bounds": (0, 1)}, 1),
    ]:
        result = select_bandwidth(data, **options)
        assert result.ties.step == 0
        assert_allclose(result.bandwidth, unit * h, rtol=5e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"transform": "log"}, "zero or negative in 2 of its 3 rows"),
        ({"transform": "logit"}, "needs both bounds"),
        ({"transform": "logit", "bounds": (-1, 2)}, "on or beyond a bound in 1 of"),
        ({"transform": "sqrt"}, "choose from 'log', 'logit'"),
        ({"transform": {"price": "log"}}, "keys of transform"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        fit([-1.0, 0.0, 1.0], 1.0, **options)


def test_a_logit_too_far_from_zero_for_float32():
    kde = fit(1.7e9 + np.array([1.0, 2]), 1.0, transform="logit", bounds=(1.7e9, 1.7e9 + 3))
    assert_allclose(kde.cdf(1.7e9 + 1.5), 0.5, rtol=1e-5)
    with pytest.raises(ValueError, match="x64"):
        kde.quantile(0.5)
