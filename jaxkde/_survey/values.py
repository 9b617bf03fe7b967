"""The distinct rows of a sample, which are called its *values*, and a table that stands for them.

Rows are sorted along one slanted line. That brings equal rows together, and numbers the values in
a way that depends neither on the rows' order nor on their units.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.namespaces import order_of, put, totals
from jaxkde._numerics.tracing import Numeric
from jaxkde._survey.subsample import subsample, tickets

TABLE_ROWS = 2048
# Rows within so many roundings are one value, as after arithmetic. But the tolerance joins at most
# this share of independent rows, and applies only if it joins three times as many.
_ROUNDINGS, _BY_CHANCE = 3000, 0.05
_NEARBY = 16  # The roundings are of the range of one in so many rows, times this.


class Values(NamedTuple):
    """Each array but `labels` has an entry for each value, and then zeros up to n."""

    labels: Numeric  # (n,): each row's value
    row: Numeric  # A row that holds it.
    weight: Numeric
    count: Numeric  # Of observations.


class Table(NamedTuple):
    """All of the values, or a subsample if there are many. Unused entries come last."""

    value: Numeric
    factor: Numeric  # How many values each stands for.


def find_values(xp: Any, x: Numeric, w: Numeric, counts: Numeric) -> tuple[Values, Table]:
    """For columns (d, n). An absent row has a weight and a count of 0."""
    (d, n), present = x.shape, w > 0
    # NumPy can sum in float64, so that no order of the rows rounds the line another way.
    wide = float if xp is np else x.dtype
    total = w.sum(dtype=wide)
    apart = xp.abs(x - ((x * w[None]).sum(1, dtype=wide) / total).astype(x.dtype)[:, None])
    unit = ((apart * w[None]).sum(1, dtype=wide) / total).astype(x.dtype)
    unit = xp.where(unit > 0, unit, 1)
    slant = (np.sqrt(np.arange(d) + np.pi) % 1 + 0.5).astype(x.dtype) / unit
    # Not a matrix product, which may round equal rows differently.
    key = xp.where(present, (slant[:, None] * x).sum(0), np.inf)
    order = order_of(xp, key)

    is_new = _starts_a_value(xp, xp.take(x, order, 1), key[order], unit, present.sum())
    number = xp.cumsum(is_new, dtype=np.int32) - 1
    row = put(xp, xp.zeros(n + 1, np.int32), xp.where(is_new, number, n), order.astype(np.int32))[
        :n
    ]
    weight, count = (totals(xp, array[order], number) for array in (w, counts))
    values = Values(put(xp, number, order, number), row, weight, count)
    # Far rows are few, and matter to a mixture.
    reach = xp.minimum((apart / unit[:, None]).max(0), count.sum())
    chances = values.weight * (1 + reach[row] ** 2)
    return values, Table(*subsample(xp, chances, tickets(xp, xp.arange(n), 0), min(TABLE_ROWS, n)))


def _starts_a_value(xp: Any, x: Numeric, key: Numeric, unit: Numeric, count: Numeric) -> Numeric:
    """For sorted rows, of which the first `count` are present."""
    d, place = len(x), xp.arange(1, len(key), dtype=np.int32)
    gap = (xp.abs(x[:, 1:] - x[:, :-1]) / unit[:, None]).max(0)
    # The range that the rows would have at the density nearby, so that a tight cluster has its own.
    few = xp.maximum(count // _NEARBY, 1)
    above = xp.where(place + few < count, (xp.roll(key, -few) - key)[1:], np.inf)
    below = xp.where(place >= few, (key - xp.roll(key, few))[1:], np.inf)
    share = xp.minimum(_ROUNDINGS * np.finfo(x.dtype).eps, (_BY_CHANCE / count) ** (1 / d))
    near = (gap <= share.astype(x.dtype) * _NEARBY * xp.minimum(above, below)) & (place < count)

    def in_small_runs() -> Numeric:
        """A run of √n rows or more is a cluster."""
        run = xp.cumsum(~near, dtype=np.int32) % len(near)
        return (gap == 0) | (near & (totals(xp, near.astype(x.dtype), run)[run] ** 2 < count))

    runs = (near[1:] & ~near[:-1]).sum()
    same = cond_any(runs > 3 * _BY_CHANCE * (count - near.sum()), in_small_runs, gap == 0)
    return xp.concatenate([xp.ones(1, bool), ~same | (place == count)])
