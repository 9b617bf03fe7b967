"""The units in which the pilot sees the rows."""

from typing import Any, NamedTuple

import numpy as np

from jaxkde._columns.bounds import Bounds
from jaxkde._numerics.pytrees import exportable
from jaxkde._numerics.tracing import Numeric
from jaxkde._survey.columns import Columns, on_atoms

_FAR = 1e9  # In spans. A row beyond is drawn in to here, so that its square stays in range.


@exportable
class Scale(NamedTuple):
    """Where the pilot sees the rows: centred, in spans, and with a column's spikes as one."""

    centre: Numeric  # (d,)
    span: Numeric  # (d,)
    spikes: Numeric  # (d, k), filled out with inf
    cut: Numeric  # (d,): where each period starts
    period: Numeric  # (d,), or 0

    def standardise(self, xp: Any, x: Numeric) -> Numeric:
        """For columns (d, n)."""
        x = self.merge_spikes(xp, x)
        x = x + xp.where(x < self.cut[:, None], self.period[:, None], 0)
        return xp.clip((x - self.centre[:, None]) / self.span[:, None], -_FAR, _FAR)

    def merge_spikes(self, xp: Any, x: Numeric) -> Numeric:
        last = xp.where(self.spikes < np.inf, self.spikes, -np.inf).max(1, keepdims=True)
        return xp.where(on_atoms(x, self.spikes), last, x)


def find_scale(xp: Any, columns: Columns, x: Numeric, w: Numeric, bounds: Bounds | None) -> Scale:
    cut, period = xp.full_like(columns.span, -np.inf), xp.zeros_like(columns.span)
    if bounds is not None and bounds.periodic:  # A period is cut opposite the circular mean.
        low = xp.where(bounds.is_periodic, bounds.low, 0)
        period = xp.where(bounds.is_periodic, bounds.high - low, 0)
        angle = 2 * np.pi * (x - low[:, None]) / xp.where(period > 0, period, 1)[:, None]
        turn = xp.arctan2(xp.sin(angle) @ w, xp.cos(angle) @ w) / (2 * np.pi)
        cut = xp.where(period > 0, low + period * ((turn + 0.5) % 1), cut)
    return Scale(columns.centre, columns.span, columns.spikes, cut, period)
