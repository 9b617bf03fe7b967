"""A weighted subsample whose sums estimate those of all the rows, by priority sampling."""

from typing import Any

import numpy as np

from jaxkde._numerics.namespaces import fixed, largest
from jaxkde._numerics.tracing import Numeric

# 2³² times the fractions of the golden ratio and of √2, whose multiples spread evenly.
_STEPS = np.array([0x9E3779B1, 0x6A09E667], np.uint32)


def tickets(xp: Any, numbers: Numeric, draw: int) -> Numeric:
    """From 0 to 2³², for the first or the second draw. Sorted rows are then drawn evenly."""
    return (numbers.astype(np.uint32) + np.uint32(1)) * _STEPS[draw]


def thinned_counts(xp: Any, counts: Numeric, factor: Numeric) -> Numeric:
    """Counts under which the ties within drawn rows weigh as much as those within all rows did.

    A row's weight is multiplied by its factor, and so the pairs within it by the square of that.
    """
    thinned = 1 / (1 - (1 - 1 / xp.maximum(counts, 1)) / xp.maximum(factor, 1))
    return xp.where(factor > 1, xp.minimum(thinned, counts), counts)


def subsample(xp: Any, chances: Numeric, tickets: Numeric, size: int) -> tuple[Numeric, Numeric]:
    """The indices of `size` rows, and what to multiply the weight of each by.

    A row is drawn in proportion to its entry of `chances`, and a heavy one surely. Where no more
    than `size` have a chance, all are drawn with a factor of 1; the rest follow, with 0.
    """
    chances, n = fixed(xp, chances), len(chances)
    priorities = chances * 2.0**32 / tickets.astype(chances.dtype)
    index = largest(xp, priorities, min(size + 1, n))
    threshold = priorities[index[-1]] if n > size else 0
    index = index[:size]
    drawn = chances[index] > 0
    return index, xp.where(drawn, xp.maximum(threshold / xp.where(drawn, chances[index], 1), 1), 0)
