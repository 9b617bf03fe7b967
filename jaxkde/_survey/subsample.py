"""A weighted subsample whose sums estimate those of all the rows, by priority sampling."""

from typing import Any

import numpy as np

from jaxkde._numerics.namespaces import fixed, largest
from jaxkde._numerics.tracing import Numeric

_GOLDEN = np.uint32(0x9E3779B1)  # 2³² over the golden ratio.


def thinned_counts(xp: Any, counts: Numeric, factor: Numeric) -> Numeric:
    """Counts under which the ties within drawn rows weigh as much as those within all rows did.

    A row's weight is multiplied by its factor, and so the pairs within it by the square of that.
    """
    thinned = 1 / (1 - (1 - 1 / xp.maximum(counts, 1)) / xp.maximum(factor, 1))
    return xp.where(factor > 1, xp.minimum(thinned, counts), counts)


def subsample(xp: Any, chances: Numeric, size: int) -> tuple[Numeric, Numeric]:
    """The indices of `size` rows, and what to multiply the weight of each by.

    A row is drawn in proportion to its entry of `chances`, and a heavy one surely. Where no more
    than `size` have a chance, all are drawn with a factor of 1; the rest follow, with 0. Tickets go
    by the golden ratio, so sorted rows are drawn evenly, and alike in every call.
    """
    chances, n = fixed(xp, chances), len(chances)
    tickets = (xp.arange(1, n + 1, dtype=np.uint32) * _GOLDEN).astype(chances.dtype) / 2.0**32
    priorities = chances / tickets
    index = largest(xp, priorities, min(size + 1, n))
    threshold = priorities[index[-1]] if n > size else 0
    index = index[:size]
    drawn = chances[index] > 0
    return index, xp.where(drawn, xp.maximum(threshold / xp.where(drawn, chances[index], 1), 1), 0)
