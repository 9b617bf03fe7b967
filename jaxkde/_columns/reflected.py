"""A `Column` between bounds, at which a kernel is reflected as in a mirror.

A narrow Gaussian is folded by its four nearest images, and a wide one by its cosine series. Either
way the cost is linear in the number of bounded columns.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._numerics.linalg import divide, dot

# Between bounds this many bandwidths apart, both expansions are good to 1e-8.
_SWITCH = 3.0
_HARMONICS = 7


class Reflection(NamedTuple):
    """A `Folding`. Distances are in bandwidths."""

    narrow: Array  # 1 for the images, and 0 for the cosine series.
    to_low: Array
    to_high: Array
    waves: Array  # (harmonics, n)

    def squared_gap(self, other: "Reflection") -> float:
        return 0.0  # No image is nearer than the point itself.

    def ratio(self, other: "Reflection") -> Array:
        low_a, high_a = self.to_low[:, None], self.to_high[:, None]
        low_b, high_b, width = other.to_low[None], other.to_high[None], low_a + high_a
        products = (
            low_a * low_b,
            high_a * high_b,
            width * (low_a + high_b),
            width * (high_a + low_b),
        )
        images = sum((jnp.exp(-2 * product) for product in products), jnp.ones_like(low_a))
        return self.narrow[:, None] * images + dot(self.waves.T, other.waves)


class Reflected(NamedTuple):
    """Either side may be open, which is written as infinite."""

    low: Array
    high: Array

    def fold(self, x: Array) -> Array:
        low, high, width, closed = self._finite()
        x = jnp.where(closed, low + jnp.mod(x - low, 2 * jnp.where(closed, width, 1)), x)
        x = jnp.where(x < self.low, 2 * low - x, x)
        x = jnp.where(x > self.high, 2 * high - x, x)
        return jnp.clip(x, self.low, self.high)  # Against rounding.

    def image_counts(self, reach: Array) -> tuple[Array, Array]:
        count = jnp.maximum(jnp.ceil(stop_gradient(reach / (self.high - self.low))), 1)
        below, above = (jnp.where(jnp.isfinite(side), count, 0) for side in self)
        return below, above

    def image(self, number: Array) -> tuple[Array, Array]:
        (low, high, width, _), j = self._finite(), number
        mirrored = j % 2 == 1
        mirror = jnp.where(j > 0, 2 * high + (j - 1) * width, 2 * low + (j + 1) * width)
        return jnp.where(mirrored, -1, 1).astype(j.dtype), jnp.where(mirrored, mirror, j * width)

    def locate(self, x: Array, u: Array, h: Array) -> tuple[Array, Reflection]:
        def distance(side: Array, sign: int) -> Array:
            gap = divide(sign * (x - jnp.where(jnp.isinf(side), 0, side)), h)
            # Absent rows and unusable points may lie outside. An open side is merely far away.
            return jnp.where(jnp.isinf(side) | (gap > 1e6), 1e6, jnp.where(gap < 0, 0, gap))

        to_low, to_high = distance(self.low, 1), distance(self.high, -1)
        narrow = self.high - self.low > _SWITCH * h
        width = divide(jnp.where(narrow, h, self.high - self.low), h)
        k = jnp.arange(_HARMONICS, dtype=x.dtype)[:, None]
        frequency = math.pi * k / width
        share = jnp.sqrt(jnp.where(k > 0, 2, 1) * math.sqrt(2 * math.pi) / width)
        waves = share * jnp.exp(-(frequency**2) / 4) * jnp.cos(frequency * to_low[None])
        folding = Reflection(jnp.full_like(x, narrow), to_low, to_high, jnp.where(narrow, 0, waves))
        return u * narrow, folding  # The cosine series is the whole kernel on its axis.

    def _finite(self) -> tuple[Array, Array, Array, Array]:
        """Low, high and width with 0 in place of infinity, and whether both sides are closed."""
        low, high = (jnp.where(jnp.isinf(side), 0, side) for side in self)
        closed = jnp.isfinite(self.high - self.low)
        return low, high, jnp.where(closed, high - low, 0), closed
