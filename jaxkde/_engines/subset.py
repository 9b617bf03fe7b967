"""A weighted subset of the rows, whose sums estimate those over all rows without bias.

It is drawn by priority sampling. A row's chance is in proportion to its weight and its importance,
and a heavy row is sure to be in, so very unequal weights add little noise.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._engines.interface import Rows
from jaxkde._numerics.factors import FAR, whiten
from jaxkde._numerics.hashing import scramble
from jaxkde._numerics.rows import common_offset
from jaxkde._pairs.gaussian import log_gaussian_sum
from jaxkde._pairs.points import Points

_PILOT_ROWS = 512


class Subset(NamedTuple):
    rows: Array  # Their indices.
    weights: Array  # They sum to 1.


def draw_subset(
    weights: Array, size: int, importance: Array | None = None, salt: int = 0
) -> Subset:
    """The draw depends on its arguments alone, so it is the same in every call."""
    fixed = stop_gradient(weights if importance is None else weights * importance)
    uniform = ((scramble(jnp.arange(len(weights)), salt) >> 8).astype(weights.dtype) + 1) / 2**24
    priorities, index = jax.lax.top_k(fixed / uniform, size + 1)
    threshold, index = priorities[-1], index[:-1]
    # Each weight over the row's chance of being drawn.
    light = (fixed[index] < threshold) & (fixed[index] > 0)
    unbiased = weights[index] * jnp.where(light, threshold / fixed[index], 1)
    return Subset(index, unbiased / unbiased.sum())


def measure_importance(rows: Rows, root: Array) -> Array:
    """For each row, 1 + √f / mean √f, where f is a rough density from a few of the rows.

    A row's sum has the variance of a Poisson count, which goes as f. So chances in proportion to
    √f give the least noise. The 1 bounds the harm where f is wrong. `root` is of their covariance.
    """
    x, w, root = stop_gradient((rows.columns, rows.weights, root))
    pilot, numbers = draw_subset(w, _PILOT_ROWS, salt=1), jnp.arange(len(w))
    scott = _PILOT_ROWS ** (-1 / (len(x) + 4)) * root
    u = jnp.clip(whiten(scott, x - common_offset(x, w)), -FAR, FAR)
    sources = Points(u[:, pilot.rows], label=pilot.rows)
    log_f = log_gaussian_sum(Points(u, label=numbers), sources, pilot.weights)
    log_f = jnp.where(w > 0, log_f, -jnp.inf)
    root_f = jnp.exp((log_f - log_f.max()) / 2)
    return 1 + jnp.nan_to_num(root_f / (w * root_f).sum())
