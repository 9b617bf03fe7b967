"""Which tiles of a Gaussian sum are negligible, from the bounding boxes of nearby items.

Rows are packed into small *leaves* and points into *blocks*, by sort-tile-recursive packing. A pair
of boxes bounds its terms from above and below. A block skips the leaves that together cannot reach
the rounding error of the least sum in it, so a point far in a tail keeps all of its digits.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._numerics.order import keys_of

# As shares of a dense tile's side. Small boxes fit more tightly, and a tile gathers many leaves.
_LEAF, _BLOCK, _LEAVES_IN_A_TILE = 1 / 32, 1 / 8, 128
# A leaf is skipped if its bound is under a share e⁻ᵏ of the allowance, for the first k that fits.
_LOG_SHARES = (2.0, 3.0, 4.0, 6.0, 10.0)
# The allowance is this many roundings of the sum, which is about what its own terms cost it.
_ROUNDINGS = 8
# In more dimensions nearly every box is within reach of every other.
_MOST_DIMENSIONS = 3


class Geometry(NamedTuple):
    """The sum at a point is Σ exp(log_weight − |point − row|² / 2·scale²) / scaleᵈ."""

    rows: Array  # (d, n)
    log_weights: Array  # (n,), at most 0
    scales: Array  # (n,)
    points: Array  # (d, m)


GEOMETRY_SIDES = ("a", "a", "a", "b")


class Plan(NamedTuple):
    """Indices of the items, a row for each leaf or block. Those out of range are padding."""

    leaves: Array
    blocks: Array
    partners: Callable[[Array], tuple[Array, Callable[[Array], tuple[Array, None]]]]


def pays(d: int, n: int, m: int, side: int) -> bool:
    """Whether there is so much work that sorting both sides is a small part of it."""
    return d <= _MOST_DIMENSIONS and min(n, m) >= 16 * side and n * m >= (32 * side) ** 2


def plan(geometry: Geometry, side: int) -> Plan:
    x, log_weights, scales, y = geometry
    d, size = len(x), math.ceil(side * _LEAF)
    leaves, blocks = _pack(x, size), _pack(y, math.ceil(side * _BLOCK))
    (low, high), (least, most) = _extent(x, leaves), _extent(y, blocks)
    narrow, wide = _extent(scales, leaves)
    heights = jnp.take(log_weights - d * jnp.log(scales), leaves, fill_value=-jnp.inf)
    log_mass, count = jax.nn.logsumexp(heights, 1), len(leaves)
    # The upper bound is for rows of full weight, since the slope in a light row is just as large.
    log_most = math.log(size / (_ROUNDINGS * jnp.finfo(x.dtype).eps)) - d * jnp.log(narrow)
    shares = np.exp(-np.array([*_LOG_SHARES, math.log(count) + 1], x.dtype))[:, None]

    def partners(block: Array) -> tuple[Array, Callable[[Array], tuple[Array, None]]]:
        below, above = least[:, block, None], most[:, block, None]
        nearest = (jnp.maximum(jnp.maximum(low - above, below - high), 0) ** 2).sum(0)
        farthest = (jnp.maximum(high - below, above - low) ** 2).sum(0)
        log_least_sum = jax.nn.logsumexp(log_mass - farthest / (2 * narrow**2))
        # Each leaf's bound over the allowance. The last factor is for rounding, far in a tail.
        bound = jnp.exp(log_most - log_least_sum - nearest / (2 * wide**2) * 0.9999)
        small = bound[None] < shares
        fits = jnp.where(small, bound[None], 0).sum(1, keepdims=True) <= 1
        needed = ~(small & fits).any(0)
        # The last leaf is empty, and fills out the last tile.
        (chosen,) = jnp.nonzero(needed, size=count + _LEAVES_IN_A_TILE, fill_value=count)

        def partner(turn: Array) -> tuple[Array, None]:
            start = turn * _LEAVES_IN_A_TILE
            return jax.lax.dynamic_slice_in_dim(chosen, start, _LEAVES_IN_A_TILE), None

        return -(-needed.sum(dtype=jnp.int32) // _LEAVES_IN_A_TILE), partner

    return Plan(jnp.pad(leaves, [(0, 1), (0, 0)], constant_values=x.shape[1]), blocks, partners)


def _pack(x: Array, size: int) -> Array:
    """Groups of `size` nearby columns: slabs along the first axis, each cut along the next."""
    d, n = x.shape
    count = -(-n // size)
    order = position = jnp.arange(n, dtype=jnp.int32)
    slabs = math.ceil(count ** (1 / d))
    for axis in range(d):
        slab = [position // (size * slabs ** (d - axis))] if axis else []
        keys = *slab, keys_of(x[axis, order])
        order = jax.lax.sort((*keys, order), num_keys=len(keys), is_stable=False)[-1]
    return jnp.pad(order, (0, count * size - n), constant_values=n).reshape(count, size)


def _extent(x: Array, groups: Array) -> tuple[Array, Array]:
    members = x[..., jnp.where(groups < x.shape[-1], groups, groups[:, :1])]
    return members.min(-1), members.max(-1)
