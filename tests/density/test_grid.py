import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import random_covariance
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import RegularGridInterpolator

from jaxkde import fit

N = 20_000


def nodes(grid):
    return np.stack(np.meshgrid(*grid.axes, indexing="ij"), -1)


def assert_right(kde, grid, tolerance=1e-3):
    exact = kde.pdf(nodes(grid))
    assert grid.density.min() >= 0
    assert_allclose(grid.density, exact, atol=tolerance * exact.max(), rtol=0)


@pytest.mark.parametrize(("d", "size"), [(1, 1024), (2, (64, 48)), (3, 16)])
@pytest.mark.parametrize(
    ("scale", "limits"),
    [(0.3, None), (0.3, (-0.5, 1.5)), (0.3, (-40, 40)), (30, (0, 0.1)), (0.003, (-3, 3))],
    ids=["default", "cropped", "wide limits", "wide kernel", "coarse grid"],
)
def test_grid_matches_pdf(d, size, scale, limits, rng):
    data, H = rng.normal(size=(N, d)), scale**2 * random_covariance(rng, d)
    if scale < 0.01:  # Put mass beside the nodes, so that there is something to get wrong.
        data[::2] = -3 + 2 * scale * data[::2]
    kde = fit(data, H, weights=rng.random(N))
    assert_right(kde, kde.grid(size, limits), 2e-3 if d == 3 else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.2, 0.02])
def test_strong_correlation(scale, rng):
    H = np.array([[1, 0.999], [0.999, 1]])
    kde = fit(rng.multivariate_normal([0, 0], H, N), scale**2 * H, weights=np.ones(N))
    assert_right(kde, kde.grid((64, 48)))


@pytest.mark.slow
def test_a_kernel_too_thin_for_the_fft_and_too_long_to_stamp(rng):
    kde = fit(rng.normal(size=(N, 2)), [[1, 0.99999], [0.99999, 1]], weights=np.ones(N))
    assert_right(kde, kde.grid((64, 48)))


def test_small_samples_and_four_columns_are_exact(rng):
    kde = fit(rng.normal(size=(30, 4)), 0.7)
    grid = kde.grid(5)
    assert grid.density.shape == (5,) * 4
    assert_right(kde, grid, 1e-5)


def test_no_wrap_around(rng):
    grid = fit(0.99 + 0.01 * rng.random(N), 0.02).grid(1024, (0, 1))
    assert grid.density[:700].max() < 1e-6 * grid.density.max()


def test_default_limits_show_the_bulk(rng):
    for n in 20, N:
        data = rng.normal(size=n)
        grid = fit(data, 0.3).grid()
        assert_allclose(np.trapezoid(grid.density, grid.axes[0]), 1, atol=1e-3)
        data[0] = 1e6
        grid = fit(data, 0.3).grid()
        assert grid.axes[0][-1] < 10
        assert_allclose(np.trapezoid(grid.density, grid.axes[0]), 1 - 1 / n, atol=1e-3)


def test_absent_rows_do_not_set_the_limits(rng):
    data = rng.normal(size=N)
    grid = fit(np.r_[data, np.nan, 7], 0.3, weights=np.r_[np.ones(N), 0, 0]).grid()
    assert_allclose(grid.density, fit(data, 0.3).grid().density, atol=1e-5)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_cell_keeps_counting_past_two_to_the_24():
    grid = fit(jnp.zeros(2**24 + 2**22), 1.0).grid(3, (-1, 1))
    assert_allclose(grid.density[1], 0.39894, rtol=1e-3)


def test_interpolation(rng):
    kde = fit(rng.normal(size=(100, 2)) + 100, 0.5)
    grid, points = kde.grid(), 100 + rng.normal(size=(5, 4, 2))
    linear = RegularGridInterpolator(np.asarray(grid.axes), np.asarray(grid.density))
    assert_allclose(grid.interpolate(points), linear(points), rtol=1e-4)
    assert_allclose(grid.interpolate(nodes(grid)), grid.density, atol=1e-6)
    assert_array_equal(grid.interpolate([[0, 100], [np.inf, 100], [np.nan, 100]]), [0, 0, np.nan])
    assert fit([0.0], 1.0).grid().interpolate(np.zeros((2, 3))).shape == (2, 3)


@pytest.mark.slow
def test_gradients_and_lanes_on_each_route(rng):
    data, w, probe = rng.normal(size=(N, 2)), 0.5 + rng.random(N), rng.random((40, 40))
    points = np.stack(np.meshgrid(*[np.linspace(-2, 2, 40)] * 2, indexing="ij"), -1)

    def slopes(density):
        slope = jax.grad(lambda x, h, w: (density(fit(x, h, weights=w)) * probe).sum(), (0, 1, 2))
        return jax.jit(jax.vmap(slope, (None, 0, None)))(data, np.array([0.2, 0.01, -1]), w)

    on_grid = slopes(lambda kde: kde.grid(40, (-2, 2)).density)
    for a, b in zip(on_grid, slopes(lambda kde: kde.pdf(points)), strict=True):
        assert np.isnan(a[2]).all()
        for lane in 0, 1:
            assert np.linalg.norm(a[lane] - b[lane]) < 0.02 * np.linalg.norm(b[lane])


def test_axes_that_float32_cannot_resolve(rng):
    data = 5e6 + 2 * rng.normal(size=100)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        fit(data, 1.0).grid()
    assert np.isnan(jax.jit(lambda kde: kde.grid().density)(fit(data, 1.0))).all()
    with jax.enable_x64():
        kde = fit(data[:, None], 1.0)
        assert_right(kde, kde.grid(), 1e-8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 10**6}, "too many"),
        ({"size": 1}, "integer >= 2"),
        ({"size": 8.0}, "integer >= 2"),
        ({"size": (8, 8, 8)}, "2 of them"),
        ({"limits": (1, 0)}, "low < high"),
        ({"limits": (0, np.inf)}, "finite"),
        ({"limits": (0, [1, 2, 3])}, "each a scalar"),
        ({"limits": 3}, "each a scalar"),
    ],
)
def test_bad_requests(options, message):
    with pytest.raises(ValueError, match=message):
        fit(np.eye(2), 1.0).grid(**options)


def mass(grid):
    total = np.asarray(grid.density)
    for axis in grid.axes[::-1]:
        total = np.trapezoid(total, axis)
    return total


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("kind", ["heavy rows", "counts", "every 11th row", "a small cluster"])
def test_default_limits_hold_the_mass(kind, d, rng):
    data, options = rng.normal(size=(N, d)), {}
    if kind == "every 11th row":
        data[np.arange(N) % 11 > 0] += 30
    elif kind == "a small cluster":
        data[:200] += 30
    else:
        data[1:6] = 30
        options = {"counts" if kind == "counts" else "weights": np.where(data[:, 0] > 9, N // 5, 1)}
    assert_allclose(mass(fit(data, 0.3, **options).grid()), 1, atol=2e-3)


@pytest.mark.parametrize("d", [1, 2])
def test_a_coarse_grid_never_interpolates_wrongly(d, rng):
    data = rng.lognormal(0, 3, (2000, d))
    kde, points = fit(data, 0.02), data[data.max(1) < 20]
    grid = kde.grid()
    assert_allclose(grid.interpolate(points), kde.pdf(points), rtol=1e-5)
    assert_array_equal(grid.interpolate(np.full((2, d), [[-9], [np.nan]])), [0, np.nan])
    traced = jax.jit(lambda kde: kde.grid().interpolate(points))(kde)
    assert_allclose(traced, kde.pdf(points), rtol=1e-4)
    for without_rows in pickle.loads(pickle.dumps(grid)), jax.device_put(grid):
        with pytest.raises(ValueError, match="too far apart"):
            without_rows.interpolate(points)
    assert np.isnan(jax.jit(lambda grid: grid.interpolate(points))(grid)).all()


def test_a_jump_at_a_bound_spoils_only_the_cells_beside_it(rng):
    kde = fit(np.abs(rng.normal(size=1000)), 0.2, bounds=(0, None))
    grid, points = kde.grid(1024, (-1, 5)), np.array([1e-4, 1])
    assert_allclose(grid.interpolate(points), kde.pdf(points), rtol=1e-4)
    without_rows = jax.jit(lambda grid: grid.interpolate(points))(grid)
    assert_allclose(without_rows, [np.nan, kde.pdf(1.0)], rtol=1e-4)


def test_interpolation_is_near_the_density_at_any_size(rng):
    kde = fit(np.r_[rng.normal(size=100), np.full(20, 0.123)], 0.05)
    points = np.linspace(-2, 2, 1001)
    exact = kde.pdf(points)
    for size in np.unique(np.geomspace(2, 1024, 60).astype(int)):
        values = kde.grid(size, (-2, 2)).interpolate(points)
        assert_allclose(values, exact, atol=0.02 * exact.max(), rtol=0)
    again = pickle.loads(pickle.dumps(kde.grid(1024, (-2, 2))))
    assert_array_equal(again.interpolate(points), values)


@pytest.mark.parametrize(
    "case",
    [
        "lognormal",
        *(pytest.param(c, marks=pytest.mark.slow) for c in ("one H", "scales", "atom", "jit")),
    ],
)
def test_the_area_under_a_default_grid_is_the_mass(case, rng):
    x = rng.lognormal(0, 3, 2000)
    kde = {
        "one H": lambda: fit(np.c_[x.round(), x % 1].astype("f"), [0.002, 0.05]),
        "scales": lambda: fit(x, 0.01, scales=np.sqrt(x)),
        "atom": lambda: fit(np.c_[np.where(x < 1, 0, x ** (1 / 3)), np.log(x[::-1])]),
    }.get(case, lambda: fit(x, 0.001 if case == "jit" else "auto"))()
    grid = jax.jit(lambda kde: kde.grid())(kde) if case == "jit" else kde.grid()
    area = np.asarray(grid.density, float)
    for axis in grid.axes:
        area = np.trapezoid(area, np.asarray(axis, float), axis=0)
    low, high = np.array([[axis[0], axis[-1]] for axis in grid.axes]).T
    assert_allclose(area, kde.probability(low, high), rtol=0.02)
    if case != "jit":
        at = kde.data[:50]
        assert_allclose(grid.interpolate(at), kde.pdf(at), atol=0.02 * kde.pdf(at).max())


def test_a_default_grid_that_cannot_show_the_mass_is_an_error():
    kde = fit([0.0, 1.0], 1e-5)
    with pytest.raises(ValueError, match="pass other limits, or a size"):
        kde.grid(limits=(-1e-4, 2))
    assert kde.grid(1024, (-1e-4, 2)).density.shape == (1024,)
