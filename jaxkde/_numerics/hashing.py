"""Hashes of values and rows, which find equal ones in linear time and with no sort."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._numerics.order import keys_of

# `shared_weight` is off by about √(2 / 2¹⁸) = 0.3%. An excess beyond this share is not its noise.
_SKETCH_BITS, SKETCH_NOISE = 18, 0.02
_GOLDEN = 0x9E3779B1  # 2³² over the golden ratio, made odd.


def scramble(words: Array, salt: Array | int = 0) -> Array:
    """A one-to-one mixing of 32-bit words. Each salt gives another."""
    words = words.astype(jnp.uint32) + jnp.uint32(_GOLDEN) * (jnp.asarray(salt, jnp.uint32) + 1)
    for shift in 16, 13, 15:
        words = (words ^ (words >> shift)) * jnp.uint32(_GOLDEN)
    return words ^ (words >> 16)


def hash_values(x: Array, salt: Array | int = 0) -> Array:
    """32 bits for each entry, the same for equal entries."""
    keys = keys_of(x)
    return scramble(keys if keys.dtype.itemsize == 4 else keys ^ scramble(keys >> 32), salt)


def label_rows(x: Array) -> Array:
    """For columns (d, n), labels that equal rows share, and one other pair in 4 billion."""
    words = hash_values(x, jnp.arange(len(x), dtype=jnp.uint32)[:, None])
    return jax.lax.bitcast_convert_type(words.sum(0, dtype=jnp.uint32), jnp.int32)


def shared_weight(labels: Array, w: Array) -> Array:
    """Σ wᵢwⱼ over pairs that share a label, by count sketch.

    Labels that meet in a slot carry random signs, so their products cancel on average.
    """
    code = scramble(labels)
    signed = jnp.where((code & 1) == 0, w, -w)
    return (
        jnp.zeros(2**_SKETCH_BITS, w.dtype).at[code >> (32 - _SKETCH_BITS)].add(signed) ** 2
    ).sum()
