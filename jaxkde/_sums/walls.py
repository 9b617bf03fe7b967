"""Folding a Gaussian one axis at a time, at a cost that is linear in the bounded columns.

This needs each bounded column to be uncorrelated with the rest in H. The folded kernel is then the
plain one times a modest factor for each such column. A narrow kernel takes that factor from its
four nearest images, and a wide one from its cosine series.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._bandwidth import whiten
from jaxkde._bounds import Bounds
from jaxkde._linalg import diagonal, divide, dot
from jaxkde._sums.tiles import FAR

# In a box this many bandwidths wide, both expansions are good to 1e-8.
_SWITCH = 3.0
_HARMONICS = 7


def locate(x: Array, centre: Array, factor: Array, bounds: Bounds | None) -> tuple[Array, Any]:
    """Whitened columns, and each one's relation to the walls: (bounded columns, features, n)."""
    u = jnp.clip(whiten(factor, x - centre), -FAR, FAR)
    if bounds is None:
        return u, None
    walls = []
    for k in bounds.columns:
        narrow, features = _features(x[k], bounds.low[k], bounds.high[k], diagonal(factor)[k])
        u = u.at[k].multiply(narrow)  # The cosine series is the whole kernel on its axis.
        walls.append(features)
    return u, jnp.stack(walls)


def multiplier(a: Array, b: Array) -> Array:
    """The folded kernel over the plain one, for a tile."""

    def one_axis(a: Array, b: Array) -> Array:
        (narrow, low_a, high_a), (_, low_b, high_b) = a[:3, :, None], b[:3, None, :]
        width = low_a + high_a
        products = (
            low_a * low_b,
            high_a * high_b,
            width * (low_a + high_b),
            width * (high_a + low_b),
        )
        images = sum((jnp.exp(-2 * product) for product in products), jnp.ones_like(low_a))
        return narrow * images + dot(a[3:].T, b[3:])

    return jax.tree.reduce(jnp.multiply, [one_axis(*pair) for pair in zip(a, b, strict=True)])


def _features(x: Array, low: Array, high: Array, h: Array) -> tuple[Array, Array]:
    def distance(side: Array, sign: int) -> Array:
        gap = divide(sign * (x - jnp.where(jnp.isinf(side), 0, side)), h)
        # Absent rows and unusable points may lie outside. An open side is merely far away.
        return jnp.where(jnp.isinf(side) | (gap > 1e6), 1e6, jnp.where(gap < 0, 0, gap))

    to_low, to_high = distance(low, 1), distance(high, -1)
    narrow = high - low > _SWITCH * h
    width = divide(jnp.where(narrow, h, high - low), h)
    k = jnp.arange(_HARMONICS, dtype=x.dtype)[:, None]
    frequency = math.pi * k / width
    share = jnp.sqrt(jnp.where(k > 0, 2, 1) * math.sqrt(2 * math.pi) / width)
    waves = share * jnp.exp(-(frequency**2) / 4) * jnp.cos(frequency * to_low[None])
    nearest = jnp.stack([jnp.full_like(x, narrow), to_low, to_high])
    return narrow, jnp.concatenate([nearest, jnp.where(narrow, 0, waves)])
