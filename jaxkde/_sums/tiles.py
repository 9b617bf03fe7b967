"""Cutting arrays into tiles, and the arithmetic on one tile.

Arrays keep their rows on the last axis. A tile has one set of rows, `a`, down its first axis and
another, `b`, along its second. XLA's CPU backend vectorises along the second axis only while `b`
stays fixed in the innermost loop, so every loop here runs over `a` inside and `b` outside.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._linalg import dot

# Coordinates that are unrolled into one fused loop. More than this only slows compilation.
UNROLLED = 16
# Whitened coordinates are clipped here, so that a difference and its square stay finite.
FAR = 1e18


def by_platform(function: Callable[[int], Any]) -> Any:
    """`function(side)`, with the side of a tile that fits a CPU's cache or else fills a GPU."""
    return jax.lax.platform_dependent(cpu=lambda: function(1024), default=lambda: function(8192))


def extend(array: Array, extra: int) -> Array:
    """The array with `extra` zeros after its last axis."""
    if extra == 0:
        return array
    # Not `jnp.pad`: its transpose fails when the array's tangent is a known zero.
    return jnp.concatenate([array, jnp.zeros_like(array, shape=(*array.shape[:-1], extra))], -1)


def split(tree: Any, count: int) -> Any:
    """(..., n) → (count, ..., size), padded with zeros."""

    def one(array: Array) -> Array:
        *lead, n = array.shape
        size = -(-n // count)
        size += -size % 16 if size > 16 else 0  # Whole SIMD registers.
        padded = extend(array, count * size - n)
        return jnp.moveaxis(padded.reshape(*lead, count, size), -2, 0)

    return jax.tree.map(one, tree)


def parts(tree: Any, most: int) -> list[Any]:
    """Equal pieces along the last axis, with no padding."""
    count = math.gcd(most, jax.tree.leaves(tree)[0].shape[-1])
    return [jax.tree.map(lambda x, k=k: jnp.split(x, count, -1)[k], tree) for k in range(count)]


def join(tree: Any, n: int) -> Any:
    """The inverse of `split`."""
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -2).reshape(*x.shape[1:-1], -1)[..., :n], tree)


def total(term: Callable[[Any], Any], tiles: Any) -> Any:
    """Σ term(tile). A backward pass recomputes each term rather than storing it."""
    term = jax.checkpoint(term, prevent_cse=False)
    first = jax.tree.map(lambda x: x[0], tiles)
    if len(jax.tree.leaves(tiles)[0]) == 1:
        return term(first)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, first))

    def add(state: tuple[Any, Any], following: Any) -> tuple[tuple[Any, Any], None]:
        return (jax.tree.map(jnp.add, state[0], term(state[1])), following), None

    # Each tile is fetched a turn early, so that XLA cannot fuse its slicing into the hot loop.
    following = jax.tree.map(lambda x: jnp.roll(x, -1, 0), tiles)
    return jax.lax.scan(add, (zero, first), following)[0][0]


def each(function: Callable[[Any], Any], tiles: Any) -> Any:
    """`lax.map`, whose backward pass recomputes each call rather than storing it."""
    return jax.lax.map(jax.checkpoint(function, prevent_cse=False), tiles)


def contract(a: Array, b: Array) -> Array:
    """`dot` for a tile. A CPU is exact without the pin, and in JAX 0.12 the pin slows it 5×."""
    return jax.lax.platform_dependent(a, b, cpu=jnp.matmul, default=dot)


def difference(a: Array, b: Array) -> Array:
    return a[..., :, None] - b[..., None, :]


def squared_distance(a: Array, b: Array) -> Array:
    """|a − b|², from differences: expanding the square would cancel far from the origin."""
    d = len(a)
    if d <= UNROLLED:
        return jax.tree.reduce(jnp.add, [difference(a[k], b[k]) ** 2 for k in range(d)])
    groups = [extend(x.T, -d % 8).T.reshape(-1, 8, x.shape[1]) for x in (a, b)]
    return total(lambda group: squared_distance(*group), groups)


def each_coordinate(function: Callable[..., Any], *arrays: Array) -> Any:
    """`function` on row k of every array, stacked over k, one tile at a time."""
    if len(arrays[0]) > UNROLLED:
        return each(lambda rows: function(*rows), arrays)
    results = [function(*rows) for rows in zip(*arrays, strict=True)]
    return jax.tree.map(lambda *parts: jnp.stack(parts), *results)
