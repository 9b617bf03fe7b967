"""Each column's distinct values, and how many rows hold each. Nothing here has a derivative."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._numerics import devices
from jaxkde._numerics.hashing import hash_values, scramble
from jaxkde._numerics.order import keys_of

# A column with more distinct values than this is too finely recorded for its step to matter.
_BITS = 13
_SLOTS = 2**_BITS


class Tally(NamedTuple):
    """Increasing values and their counts. Unused entries come last, as inf and 0."""

    values: Array
    counts: Array

    def merged(self, tolerance: Array | float) -> "Tally":
        """For one column: with each run of values that are this close together taken as one."""
        values, counts = self
        group = jnp.cumsum(jnp.diff(values, prepend=values[:1]) > tolerance)
        return Tally(
            jnp.full_like(values, jnp.inf).at[group].min(values),
            jnp.zeros_like(counts).at[group].add(counts),
        )


def tally(x: Array, w: Array, counts: Array | None) -> Tally:
    """A `Tally` for each of the columns (d, n). The weights only say which rows are present."""
    counts = jnp.where(w > 0, 1 if counts is None else counts, 0).astype(x.dtype)
    x, counts = jax.lax.stop_gradient((x, counts))

    def one(column: Array) -> Tally:
        values, weight = column, counts
        if _is_partial(len(column)):
            values, weight = _commonest_in_each_slot(column, counts)
        values = jnp.where(weight > 0, values, jnp.inf)
        return Tally(*jax.lax.sort((keys_of(values), values, weight), is_stable=False)[1:]).merged(
            0
        )

    # Not vmap, which would hold index arrays for every column at once.
    return jax.lax.map(one, x)


def may_hold_equal_rows(tally: Tally, n: int) -> Array | bool:
    """Not if some column has no value twice. A tally of many rows is too partial to tell."""
    return _is_partial(n) or (tally.counts > 1).any(1).all()


def _is_partial(n: int) -> bool:
    return n > _SLOTS or devices.count() > 1  # A sort would be slow, or would gather.


def _commonest_in_each_slot(x: Array, counts: Array) -> tuple[Array, Array]:
    """A hash table of values with their exact counts.

    It holds nearly every value of a column that has few, and the frequent values of any column.
    """
    code = hash_values(x)
    slot, other = code >> (32 - _BITS), code % _SLOTS
    blank = jnp.zeros(_SLOTS, counts.dtype)
    # A second table bounds each value's count from above, and so ranks those that share a slot.
    bound = blank.at[other].add(counts).astype(jnp.float32)
    rank = (keys_of(bound) >> 12 << 12)[other] | (scramble(code) >> 20)
    rank = jnp.where(counts > 0, rank, 0)
    best = jnp.zeros(_SLOTS, jnp.uint32).at[slot].max(rank)
    values = (
        jnp.full(_SLOTS, -jnp.inf, x.dtype).at[slot].max(jnp.where(rank == best[slot], x, -jnp.inf))
    )
    return values, blank.at[slot].add(jnp.where(x == values[slot], counts, 0))
