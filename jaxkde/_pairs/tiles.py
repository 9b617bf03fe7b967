"""The arithmetic on one tile, which has `a` down its first axis and `b` along its second."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._numerics import chunks
from jaxkde._numerics.linalg import dot
from jaxkde._numerics.platforms import by_platform

# Coordinates that are unrolled into one fused loop. More than this only slows compilation.
UNROLLED = 16


def parts(tree: Any, most: int) -> list[Any]:
    """Equal pieces along the last axis, with no padding."""
    count = math.gcd(most, jax.tree.leaves(tree)[0].shape[-1])
    pieces = [jnp.split(x, count, -1) if count > 1 else [x] for x in jax.tree.leaves(tree)]
    return [
        jax.tree.unflatten(jax.tree.structure(tree), part) for part in zip(*pieces, strict=True)
    ]


def contract(a: Array, b: Array) -> Array:
    """`dot` for a tile. A CPU is exact without the pin, and in JAX 0.12 the pin slows it 5×."""
    return by_platform(a, b, cpu=jnp.matmul, gpu=in_strips)


def in_strips(a: Array, b: Array) -> Array:
    """`dot` for a GPU, where XLA fuses a tile into its column sums only if they fill the device."""
    if a.ndim > 1:
        return dot(a, b)
    strips = (a[:, None] * b).reshape(math.gcd(len(a), 16), -1, b.shape[1]).sum(1)
    return jax.lax.optimization_barrier(strips).sum(0)  # Or it would merge the two sums again.


def difference(a: Array, b: Array) -> Array:
    return a[..., :, None] - b[..., None, :]


def squared_distance(a: Array, b: Array) -> Array:
    """|a − b|², from differences: expanding the square would cancel far from the origin."""
    d = len(a)
    if d <= UNROLLED:
        return jax.tree.reduce(jnp.add, [difference(a[k], b[k]) ** 2 for k in range(d)])
    groups = [chunks.extend(x.T, -d % 8).T.reshape(-1, 8, x.shape[1]) for x in (a, b)]
    return chunks.total(lambda group: squared_distance(*group), groups)


def each_coordinate(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function` on row k of every array, stacked over k, one tile at a time."""
    if len(arrays[0]) > UNROLLED:
        return chunks.each(lambda rows: function(*rows), arrays)
    results = [function(*rows) for rows in zip(*arrays, strict=True)]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *results)
