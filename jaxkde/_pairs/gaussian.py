"""At each point, Σᵢ wᵢ exp(−|point − rowᵢ|² / 2sᵢ²) / sᵢᵈ over rows of scale sᵢ, or its log."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.bounds import folding_gap, folding_ratio
from jaxkde._numerics.exp import short_exp
from jaxkde._numerics.lanes import any_lane, cond_any
from jaxkde._numerics.linalg import dot
from jaxkde._numerics.platforms import by_platform
from jaxkde._pairs import products, tiles
from jaxkde._pairs.points import Points, precision, split_weights, without_own
from jaxkde._pairs.reduction import reduce_pairs
from jaxkde._pairs.schedule import Sums
from jaxkde._pairs.skipping import Geometry

# A sum whose largest term is within e^±20 of 1 can be squared and divided by safely.
_SAFE_EXPONENT = 20.0
# A tile of this many pairs is worth the tricks in `_tile_sum`, which take long to compile.
_LARGE_TILE, _PARTS = 2**18, 8


class _Rows(NamedTuple):
    at: Points
    level: Array  # With `unit`, as from `split_weights`.
    unit: Array
    precision: Array | None


class _Targets(NamedTuple):
    at: Points
    shift: Array  # (m,), added to the exponent


def gaussian_sum(points: Points, rows: Points, weights: Array, log_scale: Array | float) -> Array:
    """The sum times exp(log_scale). No term underflows unless it is too small to count."""
    if products.suit(rows):
        return jnp.exp(log_gaussian_sum(points, rows, weights) + log_scale)
    heaviest = stop_gradient(weights.max())
    log_height = log_scale + jnp.log(heaviest)
    # A large height is applied to each term, and a small one to their sum.
    small = stop_gradient(jnp.minimum(log_height, 0))
    targets, root = (
        _Targets(points, jnp.full(points.x.shape[1], log_height - small)),
        jnp.exp(small / 2),
    )
    return _shifted_sum(targets, _rows(rows, weights / heaviest), None) * root * root


def log_gaussian_sum(
    points: Points, rows: Points, weights: Array, beside: Array | None = None
) -> Array:
    """The log of the sum, finite however far a point lies from the rows.

    If it is to be added to e^`beside` or more, a sum that is nothing beside that may be −inf.
    """
    heaviest = stop_gradient(weights.max())
    weights = weights / heaviest

    def by_differences() -> Array:
        sources, tallest = _rows(rows, weights), jnp.zeros((), weights.dtype)
        if rows.scale is not None:  # A narrow kernel can stand far above 1.
            tallest = stop_gradient(sources.level.max())
            sources = sources._replace(level=sources.level - tallest)
        known = None
        if beside is not None:  # Such a point needs no search for its largest term.
            known = beside - jnp.log(heaviest) - tallest > -_SAFE_EXPONENT
        depth = _depth(*stop_gradient((points, sources, known)))
        alone = depth == jnp.inf  # The point leaves out every row.
        # The two passes may round differently. Overshoot, so the nearest row cannot underflow,
        # and let the ceiling stop it from overflowing.
        overshoot = 1 + (len(rows.x) + 4) * float(jnp.finfo(weights.dtype).eps)
        shift = jnp.where((depth < _SAFE_EXPONENT) | alone, 0, depth * overshoot)
        total = _shifted_sum(_Targets(points, shift), sources, _SAFE_EXPONENT)
        nothing = total < math.exp(-2 * _SAFE_EXPONENT)
        return jnp.where(nothing, -jnp.inf, jnp.log(jnp.where(nothing, 1, total)) - shift + tallest)

    if not products.suit(rows):
        return by_differences() + jnp.log(heaviest)
    accurate, by_products = products.log_sum(points, rows, weights)
    return jax.lax.cond(any_lane(~accurate), by_differences, by_products) + jnp.log(heaviest)


def _rows(rows: Points, weights: Array) -> _Rows:
    return _Rows(rows, *split_weights(rows, weights), precision(rows))


def _shifted_sum(targets: _Targets, rows: _Rows, ceiling: float | None) -> Array:
    def tile(a: _Rows, b: _Targets, _: None) -> Sums:
        a = _without_padding(a)
        if not b.at.foldings:
            return Sums(to_b=_tile_sum(ceiling, a, b))
        ratio = folding_ratio(a.at.foldings, b.at.foldings)
        return Sums(to_b=dot(a.unit, jnp.exp(_shifted(ceiling, a, b)) * ratio))

    if targets.at.foldings:
        return reduce_pairs(tile, rows, targets, depth=4).to_b
    geometry = None
    if targets.at.label is None:  # Boxes cannot tell which rows a point leaves out.
        x, scale = rows.at.x, rows.at.scale
        scale = jnp.ones_like(rows.unit) if scale is None else jnp.where(scale > 0, scale, 1)
        geometry = Geometry(x, rows.level + len(x) * jnp.log(scale), scale, targets.at.x)
    return reduce_pairs(tile, rows, targets, geometry=geometry).to_b


def _depth(points: Points, rows: _Rows, known: Array | None) -> Array:
    """−log of each point's largest term; or under _SAFE_EXPONENT, if it is that or `known`."""

    def tile(a: _Rows, b: tuple[Points, Array | None], _: None) -> Sums:
        depth = -_exponent(_without_padding(a), b[0]).max(0)
        return Sums(to_b=depth if b[1] is None else jnp.where(b[1], 0, depth))

    def enough(depth: Array) -> Array:
        return depth < _SAFE_EXPONENT

    def search() -> Array:
        how: dict[str, Any] = {"combine": jnp.minimum, "start": jnp.inf, "enough": enough}
        return reduce_pairs(tile, rows, (points, known), **how).to_b

    if known is None:
        return search()
    return cond_any(~known.all(), search, jnp.zeros(len(known), rows.level.dtype))


def _without_padding(rows: _Rows) -> _Rows:
    # By a log, which XLA will not recompute for each pair as it would a `where`.
    return rows._replace(level=rows.level + jnp.log(stop_gradient(rows.unit)))


def _exponent(rows: _Rows, points: Points) -> Array:
    r2 = tiles.squared_distance(rows.at.x, points.x)
    if points.foldings:
        r2 += folding_gap(rows.at.foldings, points.foldings)
    if rows.precision is not None:
        r2 *= rows.precision[:, None]
    return without_own(rows.level[:, None] - r2 / 2, rows.at.label, points.label, -jnp.inf)


def _shifted(ceiling: float | None, rows: _Rows, targets: _Targets) -> Array:
    exponent = _exponent(rows, targets.at) + targets.shift[None]
    return exponent if ceiling is None else jnp.minimum(exponent, ceiling)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _tile_sum(ceiling: float | None, rows: _Rows, targets: _Targets) -> Array:
    def whole() -> Array:
        return tiles.contract(rows.unit, jnp.exp(_shifted(ceiling, rows, targets)))

    def in_parts() -> Array:
        # Adding a few parts inside the fused loop leaves a CPU less to write out and read back.
        parts = tiles.parts(rows, _PARTS if len(rows.at.x) <= tiles.UNROLLED else 1)
        terms = [short_exp(_shifted(ceiling, part, targets)) for part in parts]
        # The levels hold the weights, so these are ones. XLA would slow down if it could see that.
        return jnp.matmul(jnp.maximum(parts[0].unit, 1), jax.tree.reduce(jnp.add, terms))

    if len(rows.unit) * len(targets.shift) < _LARGE_TILE:
        return whole()
    return by_platform(cpu=in_parts, gpu=whole)


@_tile_sum.defjvp
def _tile_sum_jvp(
    ceiling: float | None, primals: tuple[_Rows, _Targets], tangents: tuple[_Rows, _Targets]
) -> tuple[Array, Array]:
    # Tangents meet a tile only in matrix-vector products, which are as fast when transposed.
    (rows, targets), (d_rows, d_targets) = primals, tangents
    x, y, terms = rows.at.x, targets.at.x, jnp.exp(_shifted(ceiling, rows, targets))
    strength = rows.unit if rows.precision is None else rows.unit * rows.precision

    def along(x: Array, dx: Array, y: Array, dy: Array) -> Array:
        pull = terms * tiles.difference(x, y)
        return tiles.contract(strength, pull) * dy - tiles.contract(strength * dx, pull)

    value = tiles.contract(rows.unit, terms)
    change = tiles.each_coordinate(along, x, d_rows.at.x, y, d_targets.at.x).sum(0)
    if d_rows.precision is not None:
        spread = terms * tiles.squared_distance(x, y) / 2
        change -= tiles.contract(rows.unit * d_rows.precision, spread)
    return value, change + tiles.contract(d_rows.unit, terms) + value * d_targets.shift
