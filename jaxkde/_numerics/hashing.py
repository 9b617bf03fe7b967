"""Hashes of values and rows, which find equal ones in linear time and with no sort."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._numerics.order import keys_of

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
