"""A weighted subset of the rows, whose sums estimate those over all rows without bias.

It is drawn by priority sampling. A row's chance is in proportion to its weight, and a heavy row is
sure to be in, so very unequal weights add little noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._numerics.hashing import scramble


class Subset(NamedTuple):
    rows: Array  # Their indices.
    weights: Array  # They sum to 1.


def draw_subset(weights: Array, size: int) -> Subset:
    """The draw depends on the rows' order and weights alone, so it is the same in every call."""
    fixed = jax.lax.stop_gradient(weights)
    uniform = ((scramble(jnp.arange(len(weights))) >> 8).astype(weights.dtype) + 1) / 2**24
    priorities, index = jax.lax.top_k(fixed / uniform, size + 1)
    threshold, index = priorities[-1], index[:-1]
    # Each weight over the row's chance of being drawn.
    light = (fixed[index] < threshold) & (fixed[index] > 0)
    unbiased = weights[index] * jnp.where(light, threshold / fixed[index], 1)
    return Subset(index, unbiased / unbiased.sum())
