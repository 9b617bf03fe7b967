"""At each point, a weighted sum over the rows, for any function of a pair."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._numerics.hashing import scramble
from jaxkde._numerics.linalg import dot
from jaxkde._pairs import tiles
from jaxkde._pairs.points import Points, precision, split_weights, without_own
from jaxkde._pairs.reduction import reduce_pairs
from jaxkde._pairs.schedule import Sums


def weighted_sum(
    terms: Callable[[Array, Array], Array], points: Points, rows: Points, weights: Array
) -> Array:
    """Σᵢ wᵢ terms(rows.x, points.x)[i], for rows of one scale."""
    return _sum(lambda a, b: terms(a.x, b.x), points, rows, weights)


def radial_sum(
    profile: Callable[[Array], Array], points: Points, rows: Points, weights: Array
) -> Array:
    """Σᵢ wᵢ profile(|point − rowᵢ|² / sᵢ²) / sᵢᵈ, for rows of scale sᵢ."""

    def terms(a: Points, b: Points) -> Array:
        r2, sharpness = tiles.squared_distance(a.x, b.x), precision(a)
        return profile(r2 if sharpness is None else sharpness[:, None] * r2)

    return _sum(terms, points, rows, weights)


def label_neighbourhoods(u: Array, weights: Array) -> Array:
    """For columns (d, n), labels that two rows share if the same rows lie within 1 of each."""

    def tile(a: tuple[Array, Array], b: Array, _: None) -> Sums:
        near = tiles.squared_distance(a[0], b) <= 1
        return Sums(to_b=jnp.where(near, a[1][:, None], 0).sum(0, dtype=jnp.int32))

    codes = scramble(jnp.arange(len(weights))).astype(jnp.int32)
    return reduce_pairs(tile, (u, jnp.where(weights > 0, codes, 0)), u).to_b


def _sum(
    terms: Callable[[Points, Points], Array], points: Points, rows: Points, weights: Array
) -> Array:
    def tile(a: tuple[Points, Array], b: Points, _: None) -> Sums:
        rows, heights = a
        return Sums(to_b=dot(heights, without_own(terms(rows, b), rows.label, b.label, 0)))

    heaviest = stop_gradient(weights.max())
    level, unit = split_weights(rows, weights / heaviest)
    return reduce_pairs(tile, (rows, unit * jnp.exp(level)), points).to_b * heaviest
