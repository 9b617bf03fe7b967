"""Cutting arrays along their last axis, and loops over the pieces that keep memory linear."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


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
