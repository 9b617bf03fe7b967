"""`method="auto"`: sums on a lattice, against exact ones at every point."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtr

import jaxkde
from jaxkde._density import auto
from jaxkde._density.auto import lattice_pays
from jaxkde._density.cdf import CDF, SF
from jaxkde._density.pdf import LOG_DENSITY, gridded_picture
from jaxkde._inputs.frame import read_points
from jaxkde._lattice import gridding
from jaxkde._lattice.windows import MANY
from jaxkde._numerics.loops import up_to

pytestmark = pytest.mark.optimised
slow = pytest.mark.slow
N = 12_288
THIRDS = (np.arange(N) % 3)[:, None]
# Each makes rows from normal ones, and has a limit on the share of points that need exact sums.
SHAPES = {
    "normal": (lambda x, rng: x, 0.02),
    "outliers": (lambda x, rng: np.r_[x[2:], 1e6 * x[:2]], 0.02),
    "lognormal": (lambda x, rng: np.exp(x), 0.2),
    "cauchy": (lambda x, rng: rng.standard_cauchy(x.shape), 0.6),
    "distant clusters": (lambda x, rng: x / 2 + 600 * np.resize(THIRDS, (len(x), 1)), 1),
    "ridge": (lambda x, rng: 3 * x[:, :1] + x / 1000, 0.1),
    "one value": (lambda x, rng: 0.37 + 0 * x, 0.02),
    "sparse": (lambda x, rng: 300 * x, 1),
}


def with_far_points(rows, rng):
    points = rows + 0.2 * rng.normal(size=rows.shape)
    points[:60] += np.geomspace(0.3, 1e4, 60)[:, None]
    points[60:63] = np.array([[np.nan], [np.inf], [-1e20]])
    return points


def assert_same_logs(ours, exact):
    """Far out, a log cannot itself be stored to the tolerance."""
    eps = np.finfo(exact.dtype).eps
    assert_allclose(ours, exact, atol=1e-4 if eps > 1e-10 else 1e-9, rtol=4 * eps)


def share_unsure(kde, points, question=LOG_DENSITY):
    """The control: the lattice is taken, and is itself sure of the other points."""
    assert lattice_pays(kde._model, len(points))
    y = read_points(points, kde._frame)
    return jax.jit(question.gridded)(y, kde._model)[1].mean()


@pytest.mark.parametrize("cumulative", [False, True])
def test_the_bound_holds_for_a_row_at_any_distance(cumulative, dtype, rng):
    @jax.jit
    @jax.vmap
    def sums(u, v):
        origin, w = jnp.array([-64], dtype), jnp.ones(1, dtype)
        return gridding.read(gridding.smooth(u, w, origin, 128, cumulative=cumulative), v)

    # Some rows and points are at the lattice's edge, or beyond it.
    u = dtype(rng.uniform(-35, 35, (400, 1, 1)))
    v = u + dtype(rng.uniform(-16, 16, (400, 1, 500)))
    gap = (v.astype(float) - u)[:, 0]
    exact = ndtr(gap) if cumulative else np.exp(-(gap**2) / 2)
    value, error = np.moveaxis(sums(u, v), 1, 0)
    assert (np.abs(value - exact) <= error).all()
    central = (np.abs(u[:, 0]) < 10) & (np.abs(gap) < 3)
    assert (error < gridding.design_for(dtype).tolerance * value)[central & (gap > -2)].all()


@pytest.mark.parametrize("d", [1, *(pytest.param(d, marks=slow) for d in (2, 3))])
@pytest.mark.parametrize("shape", SHAPES)
def test_every_point_keeps_its_digits(shape, d, rng):
    make, most_unsure = SHAPES[shape]
    rows = make(rng.normal(size=(N if d < 3 else 3 * N, d)), rng)
    H, w = 0.04 * d * (0.7 * np.eye(d) + 0.3), rng.random(len(rows))
    if shape in ("cauchy", "distant clusters", "sparse") and d == 3:
        # Thousands of bandwidths out, a full H rounds the rows differently in each program.
        H = np.sqrt(H.diagonal())
    kde, points = jaxkde.fit(rows, H, weights=w), with_far_points(rows, rng)
    assert_same_logs(kde.logpdf(points), kde.logpdf(points, method="exact"))
    assert_same_logs(*(jaxkde.loo_logpdf(rows, H, weights=w, method=m) for m in ("auto", "exact")))
    if most_unsure < 1 and (shape, d) != ("cauchy", 3):  # No lattice holds enough of those.
        assert share_unsure(kde, points) < most_unsure


def test_distant_clusters_each_get_a_window(rng):
    rows = rng.normal(size=(N, 1)) + 3000 * THIRDS
    assert share_unsure(jaxkde.fit(rows, 0.1), rows) < 0.001


@slow
def test_the_slope_in_the_bandwidth_of_rounded_rows_far_apart(rng):
    x, y = (
        np.round(4 * rng.normal(size=(2, 3 * N, 2))) / 4
        + 600 * (np.arange(3 * N) % 2)[None, :, None]
    )

    def slope(method):
        return jax.grad(lambda h: jaxkde.logpdf(y, x, h, method=method).mean())(0.15)

    ours = slope("auto")
    with jax.enable_x64():  # Exact sums in float32 are 1% off here.
        assert_allclose(ours, slope("exact"), rtol=1e-3)


def test_weights_over_many_orders_of_magnitude(rng):
    rows = rng.normal(size=(N, 1))
    points = with_far_points(rows, rng)
    for logs in 8 * rng.normal(size=N), -15 * rows[:, 0] ** 2, 300.0 * (rows[:, 0] > 0):
        kde = jaxkde.fit(rows, 0.05, weights=np.exp(logs))
        assert_same_logs(kde.logpdf(points), kde.logpdf(points, method="exact"))
        assert_allclose(kde.pdf(points), kde.pdf(points, method="exact"), rtol=1e-4, atol=1e-35)


@slow
@pytest.mark.parametrize("d", [1, 2])
def test_float64_keeps_nine_digits(d, rng, x64):
    rows = rng.standard_t(4, (N, d))
    kde, points = jaxkde.fit(rows, 0.3), with_far_points(rows, rng)
    assert_same_logs(kde.logpdf(points), kde.logpdf(points, method="exact"))
    assert share_unsure(kde, points) < 0.05


OPTIONS = {
    "bounds": {"bandwidth": [0.05, 0.6], "bounds": (0, [np.inf, 1])},
    "correlated bounds": {"bandwidth": [[0.02, 0.01], [0.01, 0.02]], "bounds": (0, [np.inf, 1])},
    "period": {"bandwidth": [0.2, 0.05], "periodic": {1: (0, 1)}},
    "transform": {"bandwidth": 0.15, "transform": {0: "log"}},
    "parts": {"adaptive": True},
}


@slow
@pytest.mark.parametrize("name", OPTIONS)
def test_other_kinds_of_estimate(name, rng):
    rows = np.c_[rng.lognormal(size=N), rng.random(N)]
    kde, points = jaxkde.fit(rows, **OPTIONS[name]), with_far_points(rows, rng)
    assert_same_logs(kde.logpdf(points), kde.logpdf(points, method="exact"))
    assert share_unsure(kde, points) < 0.1
    slopes = kde.score(points, method="exact")
    size, error = (np.linalg.norm(a, axis=1) for a in (slopes, kde.score(points) - slopes))
    assert np.nanmax(error / (size + np.nanmedian(size))) < 1e-3
    if "bandwidth" in OPTIONS[name]:
        logs = (jaxkde.loo_logpdf(rows, **OPTIONS[name], method=m) for m in ("auto", "exact"))
        assert_same_logs(*logs)


@slow
def test_a_grid_in_parts(rng):
    rows = rng.lognormal(size=(N, 2))
    kde = jaxkde.fit(rows, adaptive=True)
    grid = kde.grid(200)
    nodes = np.stack(np.meshgrid(*grid.axes, indexing="ij"), -1)[::7, ::7]
    exact = kde.pdf(nodes, method="exact")
    assert_allclose(grid.density[::7, ::7], exact, atol=1e-4 * grid.density.max())
    assert not jax.jit(gridded_picture)(read_points(nodes.reshape(-1, 2), kde._frame), kde._model)[
        1
    ]


@slow
def test_bounded_parts(rng):
    rows = rng.lognormal(size=(N, 1))
    kde, points = jaxkde.fit(rows, adaptive=True, bounds=(0, None)), with_far_points(rows, rng)
    assert_same_logs(kde.logpdf(points), kde.logpdf(points, method="exact"))
    assert share_unsure(kde, points) < 0.02


@pytest.mark.parametrize(
    "options",
    [
        {"bandwidth": 0.05},
        pytest.param({"bandwidth": 0.05, "bounds": (0, 1000)}, marks=slow),
        pytest.param({"bandwidth": 0.7, "periodic": (0, 4)}, marks=slow),
        pytest.param({}, marks=slow),
    ],
    ids=["plain", "bounds", "period", "parts and an atom"],
)
def test_both_tails_of_the_distribution(options, rng):
    rows = np.where(THIRDS[:, 0] == 0, 0, rng.lognormal(size=N))
    kde, points = jaxkde.fit(rows, **options), with_far_points(rows[:, None], rng)[:, 0]
    points[63:200] = np.linspace(-1, 0.1, 137)
    assert lattice_pays(kde._model, N)
    for tail, question in (kde.cdf, CDF), (kde.sf, SF):
        assert share_unsure(kde, rng.choice(rows[rows > 0], N), question) < MANY
        assert_allclose(tail(points), tail(points, method="exact"), rtol=1e-4, atol=1e-35)

    p = np.r_[1e-20, np.geomspace(1e-6, 0.5, 300), 1 - np.geomspace(1e-6, 0.5, 300)].astype("f")
    x = np.asarray(kde.quantile(p))
    # A few levels at a time are found by exact sums.
    some = np.r_[0:601:40]
    assert_allclose(x[some], kde.quantile(p[some]), rtol=1e-3, atol=1e-4)
    assert (np.diff(x[:301]) >= 0).all()


@slow
@pytest.mark.parametrize("bounds", [None, (-9, None)], ids=["plain", "bounded"])
def test_gradients_under_jit_and_vmap(bounds, rng):
    x, y = np.float32(rng.normal(size=(2, 3, N, 2)))
    x[1], y[1] = np.exp(x[1]), np.exp(y[1])
    y[:, :20] *= 3 if bounds is None else 1
    x[2, 0], w, H = np.nan, np.float32(rng.random(N)), np.float32([[0.05, 0.01], [0.01, 0.04]])

    def run(method):
        def total(y, x, H, w):
            logs = jaxkde.logpdf(y, x, H, weights=w, bounds=bounds, method=method)
            return logs @ jnp.cos(jnp.arange(N) / 3) ** 2

        both = jax.value_and_grad(total, (0, 1, 2, 3))
        return jax.tree.leaves(jax.jit(jax.vmap(both, (0, 0, None, None)))(y, x, H, w))

    for ours, exact in zip(run("auto"), run("exact"), strict=True):
        for lane in 0, 1:
            assert np.linalg.norm(ours[lane] - exact[lane]) < 1e-3 * np.linalg.norm(exact[lane])
        assert np.isnan(ours[2]).all()


@slow
def test_gradients_through_parts_quantiles_and_left_out_rows(rng):
    rows = np.float32(rng.lognormal(size=N))
    kde = jaxkde.fit(rows, adaptive=True)
    p = np.linspace(0.01, 0.99, 640, dtype="f")
    pairs = [
        [jax.grad(lambda y, m=m: kde.logpdf(y, method=m).sum())(rows) for m in ("auto", "exact")],
        [
            jax.grad(lambda x, m=m: jaxkde.loo_logpdf(x, 0.1, method=m).sum())(rows)
            for m in ("auto", "exact")
        ],
        [
            jax.grad(lambda x: jaxkde.fit(x, 0.1).quantile(p)[::40].sum())(rows),
            jax.grad(lambda x: jaxkde.fit(x, 0.1).quantile(p[::40]).sum())(rows),
        ],
    ]
    for ours, exact in pairs:
        assert np.linalg.norm(ours - exact) < 1e-3 * np.linalg.norm(exact)


def test_a_loop_of_traced_length_has_derivatives_of_any_order():
    def series(x, count):
        return up_to(count, lambda i: jnp.sin(x * i))

    def written_out(x, count):
        return jnp.where(jnp.arange(5) < count, jnp.sin(x * jnp.arange(5)), 0).sum()

    x, counts = jnp.array([0.3, 0.5, 0.7]), jnp.array([0, 5, 2])
    for transform in lambda f: f, jax.grad, jax.hessian:
        ours, expected = (jax.jit(jax.vmap(transform(f)))(x, counts) for f in (series, written_out))
        assert_allclose(ours, expected, rtol=1e-5)


@slow
def test_levels_regions_and_modes(rng, monkeypatch):
    rows = rng.choice(np.r_[rng.lognormal(size=N), 30 + rng.normal(size=N // 4)], N)

    kde = jaxkde.fit(rows)

    def answers():
        region = kde.region(0.9)
        levels = kde.hdr_levels([0.5, 0.9, 0.99])
        return levels, region.volume, region.contains(rows).mean(), kde.modes().density[:2]

    ours = answers()
    monkeypatch.setattr(auto, "_FEWEST_PAIRS", np.inf)
    jax.clear_caches()
    exact = answers()
    jax.clear_caches()
    for a, b in zip(ours, exact, strict=True):
        assert_allclose(a, b, rtol=3e-4)
    assert not np.array_equal(ours[0], exact[0])


@slow
def test_gradients_beside_an_open_bound_and_a_part_of_no_weight(rng):
    x = np.float32(rng.lognormal(size=N))
    far = np.r_[x[1:], np.float32(3e38)]
    apart = np.c_[x, rng.normal(size=N) + 200 * THIRDS[:, 0] * (1 + x / 100)]
    kde = jaxkde.fit(apart, adaptive=True)

    def upper_tail(h, method):
        return jaxkde.fit(x, h, bounds=(0, None)).sf(far, method=method).mean()

    def given(value, method):
        return kde.conditional(1, value).logpdf(np.tile(x, 2), method=method).mean()

    for function, at in (upper_tail, 0.3), (given, 1.0):
        assert_allclose(
            *(jax.grad(function)(at, m) for m in ("auto", "exact")), rtol=1e-3, equal_nan=False
        )
