"""The effective size of a sample whose rows depend on the others in their group.

A kernel estimate's variance comes from the pairs that are closer than independent rows would be.
For independent rows those are the own pairs. In a group, they are also its excess of close pairs
over those between groups. So long chains that mix well lose little, and repeat readings count once.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._engines.interface import Engine, Rows
from jaxkde._selection.reference import normal_ratio

# The pilot depends on the size that it measures. So many turns bring the two into agreement.
_TURNS = 2


def with_effective_size(sums: Engine, root: Array) -> Rows:
    """The rows, with that excess moved into `own`. `root` is of their covariance."""
    rows = sums.rows
    most = jnp.maximum(1 - rows.across, rows.own)

    def measure(own: Array, _: None) -> tuple[Array, None]:
        pilot = normal_ratio(1 / own, len(root)) * root
        everyone = sums.overlap(pilot, jnp.zeros_like(own))[0]
        by_chance = sums.near(pilot).affinity(math.sqrt(2) * pilot) / (1 - rows.own)
        excess = (everyone - by_chance) / jnp.maximum(1 - by_chance, 0.5)
        return jnp.clip(excess, rows.own, most), None

    own = jax.lax.scan(measure, rows.own, length=_TURNS)[0]
    return rows._replace(own=own, ties=rows.ties + rows.own - own)
