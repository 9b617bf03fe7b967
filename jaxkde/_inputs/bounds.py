"""Reading and printing `bounds`."""

from typing import Any

import numpy as np

from jaxkde._columns.axes import Log
from jaxkde._columns.bounds import Bounds
from jaxkde._inputs.arrays import inspect
from jaxkde._inputs.box import Box, BoxLike, read_box
from jaxkde._inputs.frame import Frame
from jaxkde._numerics.tracing import Numeric, is_traced


def read_bounds(
    bounds: BoxLike, frame: Frame, data: Numeric, rows: Numeric, weights: Numeric | None
) -> Bounds | None:
    """`data` are on the working scale, and `rows` are relative to the origin."""
    if bounds is None:
        return None

    def relative(box: Box) -> Bounds:
        sides, closed = box
        if data.dtype == np.float32:  # Data on a bound of 0.1 were rounded; round the bound alike.
            sides = sides.astype(np.float32)
        if not is_traced(sides):
            closed = np.isfinite(sides)
        low, high = frame.relative(sides, frame.origin.dtype)
        columns = (tuple(np.flatnonzero(k).tolist()) for k in (closed.any(0), frame.periods))
        return Bounds(low, high, *columns)

    def holds(box: Box) -> bool:
        return not _count_outside(rows, weights, relative(box))

    box = relative(read_box(bounds, "bounds", frame, holds))
    if count := _count_outside(rows, weights, box):
        raise ValueError(
            f"{count} of the {len(rows)} rows of data lie outside the bounds; "
            "drop those rows or widen the bounds."
        )
    return box if box.columns else None


def show_bounds(bounds: Bounds, frame: Frame) -> str:
    origin, sides = np.asarray(frame.origin).sum(0, float), np.array([bounds.low, bounds.high])
    # Adding the origin back leaves the rounding error of the difference.
    noise = np.where(origin == 0, 0, np.finfo(sides.dtype).eps * np.abs(sides))
    low, high = np.where(np.abs(sides + origin) < noise, 0, sides + origin)
    for k, axis in enumerate(frame.axes or ()):
        if isinstance(axis, Log):
            low[k], high[k] = axis.low, axis.high
    return "bounds: " + ", ".join(
        f"{frame.names[k]} in [{low[k]:.7g}, {high[k]:.7g}]" for k in bounds.reflected
    )


def _count_outside(rows: Numeric, weights: Numeric | None, box: Bounds) -> int | None:
    def count(xp: Any, x: Numeric, low: Numeric, high: Numeric, *w: Numeric) -> Numeric:
        outside = ~Bounds(low, high, box.columns, box.periodic).contain(x.T)
        return xp.sum(outside & (w[0] > 0) if w else outside)

    return inspect(count, rows, box.low, box.high, *[] if weights is None else [weights])
