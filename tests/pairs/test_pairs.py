"""The reduction over pairs and its schedule, against dense sums."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_derivatives
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import jaxkde
from jaxkde._kernels import read_kernel
from jaxkde._pairs import schedule, skipping, tiles
from jaxkde._pairs.cross import radial_sum
from jaxkde._pairs.gaussian import gaussian_sum, log_gaussian_sum
from jaxkde._pairs.points import Points
from jaxkde._pairs.reduction import reduce_pairs
from jaxkde._pairs.schedule import Sums


@pytest.fixture
def small_tiles(monkeypatch):
    """So that a few dozen items take many tiles, and a thousand are worth skipping."""
    monkeypatch.setattr(schedule, "tile_side", lambda on_cpu: 32)
    monkeypatch.setattr(skipping, "_LEAF", 1 / 8)
    monkeypatch.setattr(skipping, "_BLOCK", 1 / 4)
    monkeypatch.setattr(skipping, "_LEAVES_IN_A_TILE", 4)


def tile(a, b, c):
    terms = a[1][:, None] * b[1][None] * jnp.cos(c * (a[0][:, None] - b[0][None]))
    return Sums(terms.sum(), terms.sum(1), terms.sum(0))


def dense_logs(y, x, w, s):
    """For columns (d, m) and (d, n)."""
    r2 = ((y.T[:, None] - x.T[None]) ** 2).sum(-1)
    return jax.nn.logsumexp((jnp.log(w) - len(x) * jnp.log(s))[None] - r2 / (2 * s[None] ** 2), 1)


def our_logs(y, x, w, s):
    return log_gaussian_sum(Points(y), Points(x, scale=s), w)


def with_slopes(function, *args):
    def total(*args):
        values = function(*args)
        return (values * jnp.cos(jnp.arange(len(values)))).sum(), values

    return jax.jit(jax.grad(total, range(len(args)), has_aux=True))(*args)


def assert_close(actual, expected, tolerance):
    def one(a, b):
        assert_allclose(a, b, atol=tolerance * np.abs(b).max())

    jax.tree.map(one, actual, expected)


@pytest.mark.parametrize("symmetric", [False, True])
def test_sums_and_their_derivatives(symmetric, small_tiles, rng, x64):
    def summary(reduce, a, b, c):
        total, to_a, to_b = reduce(tile, a, a if symmetric else b, c)
        return total + (((to_a + to_b) ** 2).sum() if symmetric else to_a @ to_a + to_b @ to_b)

    def ours(a, b, c):
        return summary(lambda *args: reduce_pairs(*args, symmetric=symmetric), a, b, c)

    args = rng.normal(size=(2, 150)), rng.normal(size=(2, 70)), np.float64(0.7)
    assert_allclose(ours(*args), summary(lambda tile, *args: tile(*args), *args), rtol=1e-12)
    assert_derivatives(ours, args, rng)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 1, None), (None, None, 0)], ids=str)
def test_vmap_over_each_argument(axes, small_tiles, rng):
    shapes = zip([(2, 70), (2, 50), ()], axes, strict=True)
    args = [rng.normal(size=s if k is None else (*s[:k], 5, *s[k:])) for s, k in shapes]
    for pick in (lambda sums: sums), (lambda sums: Sums(to_b=sums.to_b)):

        def picked(*args, pick=pick):
            return pick(tile(*args))

        ours = jax.jit(jax.vmap(lambda *args, f=picked: reduce_pairs(f, *args), axes))(*args)
        assert_close(ours, jax.vmap(picked, axes)(*args), 1e-5)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["logpdf", "score"])
def test_vmap_over_points_is_one_batch(transform):
    def bytes_for(function):
        shape = jax.ShapeDtypeStruct((4096, 3), np.float32)
        return jax.jit(function).lower(shape, shape).compile().memory_analysis().temp_size_in_bytes

    def total(y, x):
        return jaxkde.logpdf(y, x, 0.5).sum()

    lanes = jax.vmap(transform(total), (0, None))
    assert bytes_for(lanes) < 1.5 * bytes_for(transform(total))
    # Lanes that were not merged would shrink the tiles.
    assert set(re.findall(r"depth=(\d+)", str(jax.make_jaxpr(lanes)(*np.ones((2, 64, 3)))))) == {
        "1"
    }


@pytest.mark.parametrize("d", [1, 2, 3])
def test_skipping_keeps_the_tails_and_the_slopes(d, small_tiles, rng, x64):
    x, y = 10 * rng.normal(size=(2, d, 1100))
    x[:, :300] += 3000
    y[:, :40] *= 30
    w, s = np.exp(5 * rng.normal(size=1100)), np.exp(rng.normal(size=1100) / 3)
    slopes, logs = with_slopes(our_logs, y, x, w, s)
    dense_slopes, dense = with_slopes(dense_logs, y, x, w, s)
    assert_allclose(logs, dense, rtol=1e-12, atol=1e-12)
    assert_close(slopes, dense_slopes, 1e-9)


def test_skipping_visits_few_tiles_and_all_of_them_for_nan(small_tiles, rng):
    @jax.jit
    def share_visited(x, y):
        plan = skipping.plan(skipping.Geometry(x, jnp.zeros(4000), jnp.ones(4000), y), 32)
        tiles = jax.vmap(lambda block: plan.partners(block)[0])(jnp.arange(len(plan.blocks)))
        return tiles.mean() * 16 / 4000

    x, y = 100 * rng.random((2, 2, 4000))
    assert share_visited(x, y) < 0.1
    assert share_visited(x * np.nan, y) >= 1


def test_rows_with_their_own_scales(rng, x64):
    x, y, w, s = rng.normal(size=(2, 40)), rng.normal(size=(2, 9)), *(0.1 + rng.random((2, 40)))
    y[:, 0], s[1] = x[:, 1], 1e-8
    assert_allclose(our_logs(y, x, w, s), dense_logs(y, x, w, s), rtol=1e-12)
    s[1], rows = 0.5, Points(x, scale=s)
    expected = np.exp(dense_logs(y, x, w, s))
    assert_allclose(gaussian_sum(Points(y), rows, w, 0.0), expected, rtol=1e-12)
    assert_allclose(radial_sum(read_kernel("gaussian").profile, Points(y), rows, w), expected)
    assert_derivatives(lambda *args: our_logs(*args).sum(), (y, x, w, s), rng)


@pytest.mark.parametrize("apart", [0, 3000])
def test_many_dimensions_in_float32(apart, rng):
    x, w = np.float32(rng.normal(size=(1024, 16))), np.float32(rng.random(1024))
    x[::2] += apart
    y = np.float32(x[:16] + rng.normal(size=(16, 16)) * (np.arange(16) > 3)[:, None])
    expected = oracle.logpdf(y.astype(float), x.astype(float), np.eye(16), w)
    slopes, logs = with_slopes(lambda y, x, w: jaxkde.logpdf(y, x, 1.0, weights=w), y, x, w)
    assert_allclose(logs, expected, atol=1e-4)
    with jax.enable_x64():
        args = (np.float64(a) for a in (y, x, w))
        dense, _ = with_slopes(lambda y, x, w: dense_logs(y.T, x.T, w / w.sum(), 1 + 0 * w), *args)
    assert_close(slopes, dense, 1e-4)


@pytest.mark.slow
def test_derivatives_and_leaving_out_in_many_dimensions(rng, x64):
    x, w, s = rng.normal(size=(12, 1024)), 0.1 + rng.random(1024), 0.8 + rng.random(1024)
    y = rng.normal(size=(12, 5))
    assert_allclose(our_logs(y, x, w, s), dense_logs(y, x, w, s), rtol=1e-12)
    assert_derivatives(lambda *args: our_logs(*args).sum(), (y, x, w, s), rng)
    expected = oracle.loo_logpdf(x.T, np.eye(12), w)
    assert_allclose(jaxkde.loo_logpdf(x.T, 1.0, weights=w), expected, rtol=1e-10)


@pytest.mark.optimised
def test_a_large_exact_sum_keeps_its_tails(rng):
    x, y = rng.normal(size=(2, 33_000, 2))
    y[:20] *= 10
    r2 = ((y[:200, None] - x[None]) ** 2).sum(-1) / 0.1**2
    expected = logsumexp(-r2 / 2, 1) - np.log(len(x) * 2 * np.pi * 0.1**2)
    assert_allclose(jaxkde.logpdf(y, x, 0.1)[:200], expected, rtol=1e-5, atol=1e-5)


def test_other_transforms(rng):
    y, x = np.float32(rng.normal(size=(2, 30)))

    def f(x):
        return jaxkde.logpdf(y, x, 0.5)

    value, pull_back = jax.vjp(f, x)
    (slope,) = jax.jit(pull_back)(value)
    assert_allclose(slope, value @ jax.jit(jax.jacfwd(f))(x), atol=1e-4)
    (pushed,) = jax.linear_transpose(pull_back, value)((slope,))
    assert_allclose(pushed, jax.jvp(f, (x,), (slope,))[1], rtol=1e-4, atol=1e-4)
    mesh, rows = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P("i")
    score = jax.grad(lambda y: jaxkde.logpdf(y, x, 0.5).sum())
    sharded = jax.jit(jax.shard_map(score, mesh=mesh, in_specs=rows, out_specs=rows))
    assert_allclose(sharded(y), score(y), atol=1e-4)
    with jax.disable_jit():
        assert_allclose(f(x), value, rtol=1e-5)


@pytest.mark.parametrize("n", [7, 48])
def test_a_gpus_column_sums_are_the_product(n, rng):
    w, tile = rng.random(n), rng.random((n, 5))
    value, (slope,) = (
        jax.jit(tiles.in_strips)(w, tile),
        jax.grad(lambda w: tiles.in_strips(w, tile).sum(), (0,))(w),
    )
    assert_allclose(np.r_[value, slope], np.r_[w @ tile, tile.sum(1)], rtol=1e-5)
