"""At each point, a weighted sum over the rows, for any function of a pair."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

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


def _sum(
    terms: Callable[[Points, Points], Array], points: Points, rows: Points, weights: Array
) -> Array:
    def tile(a: tuple[Points, Array], b: Points, _: None) -> Sums:
        rows, heights = a
        return Sums(to_b=dot(heights, without_own(terms(rows, b), rows.label, b.label, 0)))

    heaviest = stop_gradient(weights.max())
    heaviest = jnp.where(heaviest == 0, 1, heaviest)
    level, unit = split_weights(rows, weights / heaviest)
    return reduce_pairs(tile, (rows, unit * jnp.exp(level)), points).to_b * heaviest
