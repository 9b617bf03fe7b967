"""At each point, a weighted sum over the rows: for the Gaussian, Σᵢ wᵢ exp(−|point − rowᵢ|²/2)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._linalg import dot
from jaxkde._sums import devices, tiles
from jaxkde._sums.exp import short_exp
from jaxkde._sums.hashing import scramble
from jaxkde._sums.walls import multiplier

# A sum whose largest term is within e^±20 of 1 can be squared and divided by safely.
_SAFE_EXPONENT = 20.0
_PARTS = 8


class Places(NamedTuple):
    """Points or rows."""

    x: Array  # (d, n), whitened
    walls: Any = None  # From `walls.locate`, to fold the Gaussian at bounds.
    number: Array | None = None  # A point leaves out the row that has its number.
    log_scale: Array | None = None  # A row's weight is multiplied by e to this.


class _Source(NamedTuple):
    at: Places
    weights: Array


class _Rows(NamedTuple):
    """A weight is exp(level)·unit, with unit = 1.

    The level keeps tiny weights in range; the unit carries the derivative, and being linear in
    the weight, does so at any order without overflow.
    """

    at: Places
    level: Array
    unit: Array


class _Points(NamedTuple):
    at: Places
    shift: Any = None  # (m,), added to the exponent of a Gaussian


def weighted_sum(
    tile: Callable[[Array, Array], Array], points: Places, rows: Places, weights: Array
) -> Array:
    """Σᵢ wᵢ tile(rows.x, points.x)[i], for any function of a tile of pairs."""

    def tile_sum(a: _Rows, b: _Points) -> Array:
        terms = _without_own(tile(a.at.x, b.at.x), a, b, 0)
        return dot(a.unit * jnp.exp(a.level), terms)

    heaviest = stop_gradient(weights.max())
    return _sum(tile_sum, _Points(points), _Source(rows, weights / heaviest)) * heaviest


def label_neighbourhoods(u: Array, weights: Array) -> Array:
    """For columns (d, n), labels that two rows share if the same rows lie within 1 of each."""

    def tile_sum(a: _Rows, b: _Points) -> Array:
        near = (tiles.squared_distance(a.at.x, b.at.x) <= 1) & (a.unit > 0)[:, None]
        assert a.at.number is not None
        return jnp.where(near, a.at.number[:, None], 0).sum(0, dtype=jnp.int32)

    codes = scramble(jnp.arange(len(weights))).astype(jnp.int32)
    return _sum(tile_sum, _Points(Places(u)), _Source(Places(u, None, codes), weights))


def gaussian_sum(points: Places, rows: Places, weights: Array, log_scale: Array | float) -> Array:
    """The sum times exp(log_scale), which is applied before anything can underflow."""
    heaviest = stop_gradient(weights.max())
    shift = jnp.full(points.x.shape[1], log_scale + jnp.log(heaviest))
    return _gaussian_sum(_Points(points, shift), _Source(rows, weights / heaviest), None)


def log_gaussian_sum(points: Places, rows: Places, weights: Array) -> Array:
    """The log of the sum, finite however far a point lies from the rows."""
    heaviest = stop_gradient(weights.max())
    source = _Source(rows, weights / heaviest)
    depth = _depth(*stop_gradient((_Points(points), source)))
    # The two passes may round differently. Overshoot, so the nearest row cannot underflow,
    # and let the ceiling stop it from overflowing.
    overshoot = 1 + (len(rows.x) + 4) * float(jnp.finfo(weights.dtype).eps)
    shift = jnp.where(depth < _SAFE_EXPONENT, 0, depth * overshoot)
    shifted = _gaussian_sum(_Points(points, shift), source, _SAFE_EXPONENT)
    return jnp.log(shifted) - shift + jnp.log(heaviest)


def _gaussian_sum(points: _Points, source: _Source, ceiling: float | None) -> Array:
    def folded(a: _Rows, b: _Points) -> Array:
        return dot(a.unit, jnp.exp(_shifted(ceiling, a, b)) * multiplier(a.at.walls, b.at.walls))

    plain = functools.partial(_tile_sum, ceiling)
    return _sum(plain if points.at.walls is None else folded, points, source)


def _split(points: _Points, source: _Source, side: int) -> tuple[_Points, _Rows]:
    m, n = points.at.x.shape[1], len(source.weights)
    side = side if points.at.walls is None else side // 2  # Folding holds more for each pair.
    across = -(-m // side)
    # With a single tile of rows XLA would drop the inner loop, and with it the vectorisation.
    # A lone point may be one lane of many under vmap, so it gets short tiles.
    down = max(-(-n // (side if m > 1 else side // 4)), min(across, 2))
    rows, weights = tiles.split(source, down)
    size = stop_gradient(weights)
    unit = weights / jnp.where(size == 0, 1, size)
    level = jnp.log(size) if rows.log_scale is None else jnp.log(size) + rows.log_scale
    return tiles.split(points, across), _Rows(rows._replace(log_scale=None), level, unit)


def _without_own(terms: Array, rows: _Rows, points: _Points, nothing: float) -> Array:
    if rows.at.number is None or points.at.number is None:
        return terms
    return jnp.where(rows.at.number[:, None] == points.at.number[None], nothing, terms)


def _exponent(rows: _Rows, points: _Points) -> Array:
    exponent = rows.level[:, None] - tiles.squared_distance(rows.at.x, points.at.x) / 2
    return _without_own(exponent, rows, points, -jnp.inf)


def _depth(points: _Points, source: _Source) -> Array:
    """−log of each point's largest term; or any value under _SAFE_EXPONENT, if it is."""

    def search(block: _Points, row_tiles: _Rows) -> Array:
        def unsure(state: tuple[int, Array]) -> Array:
            return (state[0] < len(row_tiles.unit)) & (state[1] >= _SAFE_EXPONENT).any()

        def look(state: tuple[int, Array]) -> tuple[int, Array]:
            tile = jax.tree.map(lambda x: x[state[0]], row_tiles)
            return state[0] + 1, jnp.minimum(state[1], -_exponent(tile, block).max(0))

        return jax.lax.while_loop(unsure, look, (0, jnp.full_like(block.at.x[0], jnp.inf)))[1]

    visits = devices.Visits()

    def local(points: _Points, own: _Source) -> Array:
        def look(depth: Array, visitor: _Source) -> Array:
            return jnp.minimum(depth, _by_block(search, points, visitor))

        return visits.fold(look, jnp.full_like(points.at.x[0], jnp.inf), own)

    return _by_device(local, points, source)


def _sum(tile_sum: Callable[[_Rows, _Points], Array], points: _Points, source: _Source) -> Array:
    visits = devices.Visits()

    def add_up(block: _Points, row_tiles: _Rows) -> Array:
        return tiles.total(lambda tile: tile_sum(tile, block), row_tiles)

    def local(points: _Points, own: _Source) -> Array:
        return visits.total(lambda visitor, _: _by_block(add_up, points, visitor), own)

    return _by_device(local, points, source)


def _by_device(
    function: Callable[[_Points, _Source], Array], points: _Points, source: _Source
) -> Array:
    results = devices.on_shards(lambda part, _: (None, function(*part)), (points, source))[1]
    return results[: points.at.x.shape[1]]


def _by_block(
    function: Callable[[_Points, _Rows], Array], points: _Points, source: _Source
) -> Array:
    def tiled(side: int) -> Array:
        blocks, row_tiles = _split(points, source, side)
        return tiles.join(
            tiles.each(lambda b: function(b, row_tiles), blocks), points.at.x.shape[1]
        )

    return tiles.by_platform(tiled)


def _shifted(ceiling: float | None, rows: _Rows, points: _Points) -> Array:
    exponent = _exponent(rows, points) + points.shift[None]
    return exponent if ceiling is None else jnp.minimum(exponent, ceiling)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tile_sum(ceiling: float | None, rows: _Rows, points: _Points) -> Array:
    # Adding a few parts of the tile inside the fused loop leaves less to write out and read back.
    parts = tiles.parts(rows, _PARTS if len(rows.at.x) <= tiles.UNROLLED else 1)
    terms = jax.tree.reduce(jnp.add, [short_exp(_shifted(ceiling, part, points)) for part in parts])
    # The levels hold the weights, so these are ones. XLA would slow down if it could see that.
    return tiles.contract(jnp.maximum(parts[0].unit, 1), terms)


@_tile_sum.defjvp
def _tile_sum_jvp(
    ceiling: float | None, primals: tuple[_Rows, _Points], tangents: tuple[_Rows, _Points]
) -> tuple[Array, Array]:
    # Tangents meet a tile only in matrix-vector products, which are as fast when transposed.
    (rows, points), (d_rows, d_points) = primals, tangents
    terms = jnp.exp(_shifted(ceiling, rows, points))

    def along(x: Array, dx: Array, y: Array, dy: Array) -> Array:
        pull = terms * tiles.difference(x, y)
        return dot(rows.unit, pull) * dy - tiles.contract(rows.unit * dx, pull)

    value = dot(rows.unit, terms)
    moved = tiles.each_coordinate(along, rows.at.x, d_rows.at.x, points.at.x, d_points.at.x).sum(0)
    return value, moved + tiles.contract(d_rows.unit, terms) + value * d_points.shift
