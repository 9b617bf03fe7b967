"""Bounded support: a kernel that crosses a bound is folded back at it, as in a mirror.

The folded density at x is the sum of the unfolded one over the mirror images of x. The images of
the box tile all space, so the mass inside is 1 for any kernel and any bandwidth.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._arrays import Numeric, inspect, is_traced
from jaxkde._box import Box, BoxLike, read_box
from jaxkde._frame import Frame
from jaxkde._lanes import MOST_TURNS, up_to
from jaxkde._pytrees import pytree


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Bounds:
    """A box, relative to the frame's origin. An open side is infinite."""

    low: Numeric  # (d,)
    high: Numeric  # (d,)
    columns: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # The bounded ones.

    @property
    def width(self) -> Array:
        return jnp.asarray(self.high) - self.low

    def contain(self, x: Numeric) -> Numeric:
        """Whether each of the columns (d, n) is in the box. False for NaN."""
        return ((x >= self.low[:, None]) & (x <= self.high[:, None])).all(0)

    def take(self, columns: list[int]) -> "Bounds | None":
        kept = tuple(new for new, old in enumerate(columns) if old in self.columns)
        index = np.array(columns)
        return Bounds(self.low[index], self.high[index], kept) if kept else None


def read_bounds(
    bounds: BoxLike, frame: Frame, data: Numeric, rows: Numeric, weights: Numeric | None
) -> Bounds | None:
    """`data` are as the user gave them, and `rows` are relative to the origin."""
    if bounds is None:
        return None

    def relative(box: Box) -> Bounds:
        sides, closed = box
        if data.dtype == np.float32:  # Data on a bound of 0.1 were rounded; round the bound alike.
            sides = sides.astype(np.float32)
        if not is_traced(sides):
            closed = np.isfinite(sides)
        low, high = frame.relative(sides, frame.origin.dtype)
        return Bounds(low, high, tuple(np.flatnonzero(closed.any(0)).tolist()))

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
    names = frame.columns or [f"column {k}" for k in range(len(origin))]
    return "bounds: " + ", ".join(
        f"{names[k]} in [{low[k]:.7g}, {high[k]:.7g}]" for k in bounds.columns
    )


def _count_outside(rows: Numeric, weights: Numeric | None, box: Bounds) -> int | None:
    def count(xp: Any, x: Numeric, low: Numeric, high: Numeric, *w: Numeric) -> Numeric:
        outside = ~Bounds(low, high, box.columns).contain(x.T)
        return xp.sum(outside & (w[0] > 0) if w else outside)

    return inspect(count, rows, box.low, box.high, *[] if weights is None else [weights])


def fold(x: Array, bounds: Bounds) -> Array:
    """The point of the box of which each of the columns (d, n) is an image."""
    low, high, width, closed = (a[:, None] for a in _sides(bounds))
    around = low + jnp.mod(x - low, 2 * jnp.where(closed, width, 1))
    x = jnp.where(closed, around, x)
    x = jnp.where(x < bounds.low[:, None], 2 * low - x, x)
    x = jnp.where(x > bounds.high[:, None], 2 * high - x, x)
    return jnp.clip(x, bounds.low[:, None], bounds.high[:, None])  # Against rounding.


class Image(NamedTuple):
    """The map x → sign·x + shift."""

    sign: Array  # (d, 1)
    shift: Array  # (d, 1)

    def __call__(self, x: Array) -> Array:
        return self.sign * x + self.shift


def image_counts(bounds: Bounds, reach: Array) -> tuple[Array, Array]:
    """How many images on each axis, below the box and above it, lie within `reach` of it."""
    boxes = jnp.maximum(jnp.ceil(jax.lax.stop_gradient(reach / bounds.width)), 1)
    return jnp.where(jnp.isfinite(bounds.low), boxes, 0), jnp.where(
        jnp.isfinite(bounds.high), boxes, 0
    )


def too_many(counts: tuple[Array, Array]) -> Array:
    return jnp.prod(counts[0] + counts[1] + 1) > MOST_TURNS


def over_images(
    term: Callable[[Image], Any],
    bounds: Bounds,
    counts: tuple[Array, Array],
    combine: Callable[[Array, Array], Array] = jnp.add,
    start: float = 0.0,
) -> Any:
    """Σ term(image), the box itself included. NaN if there are `too_many`."""
    low, high, width, _ = _sides(bounds)
    below, above = (count.astype(jnp.int32) for count in counts)
    each = below + above + 1

    def turn(number: Array) -> Any:
        j = (number // (jnp.cumprod(each) // each) % each - below).astype(low.dtype)
        mirrored = j % 2 == 1
        mirror = jnp.where(j > 0, 2 * high + (j - 1) * width, 2 * low + (j + 1) * width)
        sign, shift = (
            jnp.where(mirrored, -1, 1).astype(j.dtype),
            jnp.where(mirrored, mirror, j * width),
        )
        return term(Image(sign[:, None], shift[:, None]))

    refused = too_many(counts)
    total = up_to(jnp.where(refused, 0, each.prod()), turn, combine, start)
    return total * jnp.where(refused, jnp.nan, 1).astype(total.dtype)


def _sides(bounds: Bounds) -> tuple[Array, Array, Array, Array]:
    """Low, high and width with 0 in place of infinity, and where both sides are closed."""
    low, high = (jnp.where(jnp.isinf(side), 0, side) for side in (bounds.low, bounds.high))
    closed = jnp.isfinite(bounds.width)
    return low, high, jnp.where(closed, high - low, 0), closed
