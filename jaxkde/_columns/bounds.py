"""The support of all the columns together, and the two ways to fold a kernel into it.

The folded density at x is the sum of the unfolded one over the images of x. The images tile all
space, so the mass inside is 1 for any kernel and any bandwidth. That is `over_images`. A Gaussian
whose bounded columns are uncorrelated with the rest can be folded a column at a time, by `locate`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._columns.interface import Column, Folding
from jaxkde._columns.periodic import Periodic
from jaxkde._columns.real import Real
from jaxkde._columns.reflected import Reflected
from jaxkde._numerics.factors import FAR, whiten
from jaxkde._numerics.linalg import diagonal, dot
from jaxkde._numerics.loops import up_to
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric

MOST_IMAGES = 2**14


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Bounds:
    """A box, relative to the frame's origin. An open side is infinite."""

    low: Numeric  # (d,)
    high: Numeric  # (d,)
    columns: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # The bounded ones,
    # and those among them whose two ends are one point.
    periodic: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})

    @property
    def width(self) -> Array:
        return jnp.asarray(self.high) - self.low

    @property
    def is_periodic(self) -> np.ndarray:
        return np.isin(np.arange(len(self.low)), self.periodic)

    @property
    def reflected(self) -> tuple[int, ...]:
        return tuple(k for k in self.columns if k not in self.periodic)

    @property
    def diameter(self) -> Array:
        """On each axis, the furthest that two points can be apart."""
        return jnp.where(self.is_periodic, self.width / 2, self.width)

    def contain(self, x: Numeric) -> Numeric:
        """Whether each of the columns (d, n) is in the box, as any value of a periodic one is."""
        inside = (x >= self.low[:, None]) & (x <= self.high[:, None])
        return (inside | self.is_periodic[:, None] if self.periodic else inside).all(0)

    def wrap(self, x: Array) -> Array:
        """The columns (d, n), with the periodic ones brought into the box."""
        if not self.periodic:
            return x
        return jnp.where(self.is_periodic[:, None], self._circles.fold(x), x)

    def clip(self, box: Array) -> Array:
        """Where a box (2, d) lies once it is folded. Over an end of a period, it takes in both."""
        ends = jnp.stack([self.low, self.high])
        around = self.is_periodic & ((box[0] < self.low) | (box[1] > self.high))
        return jnp.where(around[None], ends, jnp.clip(box, ends[:1], ends[1:]))

    def turned_to(self, x: Array, w: Array) -> "Bounds":
        """With each period cut opposite the circular mean, wherever the user's zero may be."""
        low, high = self._circles
        angle = jax.lax.stop_gradient(2 * math.pi * (x - low) / (high - low))
        mean = jnp.arctan2(dot(jnp.sin(angle), w), dot(jnp.cos(angle), w)) / (2 * math.pi) % 1
        shift = jnp.where(self.is_periodic, jax.lax.stop_gradient(mean) - 0.5, 0)
        shift *= (high - low)[:, 0]
        return dataclasses.replace(self, low=self.low + shift, high=self.high + shift)

    def take(self, columns: list[int]) -> "Bounds | None":
        kept, periodic = (
            tuple(new for new, old in enumerate(columns) if old in kind)
            for kind in (self.columns, self.periodic)
        )
        index = np.array(columns)
        return Bounds(self.low[index], self.high[index], kept, periodic) if kept else None

    def column(self, k: int) -> Column:
        if k in self.periodic:
            return Periodic(self.low[k], self.high[k])
        return Reflected(self.low[k], self.high[k]) if k in self.columns else Real()

    def each_column(self, compute: Callable[[Column], Any]) -> Any:
        """Arrays (d, m), with each row from its own kind of column. A kind is computed once."""

        def overlaid(results: Any, columns: tuple[int, ...], kind: Column) -> Any:
            if not columns:
                return results
            own = np.isin(np.arange(len(self.low)), columns)[:, None]
            return jax.tree.map(lambda a, b: jnp.where(own, a, b), compute(kind), results)

        mirrors = Reflected(self.low[:, None], self.high[:, None])
        results = overlaid(compute(Real()), self.reflected, mirrors)
        return overlaid(results, self.periodic, self._circles)

    @property
    def _circles(self) -> Periodic:
        """With (0, 1) standing in for the columns that are not periodic."""
        low, high = (jnp.where(self.is_periodic, *p) for p in ((self.low, 0), (self.high, 1)))
        return Periodic(low[:, None], high[:, None])


def fold(x: Array, bounds: Bounds) -> Array:
    """The point of the box of which each of the columns (d, n) is an image."""
    return bounds.each_column(lambda column: column.fold(x))


def locate(
    x: Array, centre: Array, factor: Array, bounds: Bounds | None, scale: Array | None = None
) -> tuple[Array, tuple[Folding, ...]]:
    """The columns (d, n), whitened about `centre`, and a `Folding` for each that needs one."""
    u = jnp.clip(whiten(factor, x - centre), -FAR, FAR)
    if bounds is None:
        return u, ()
    h = diagonal(factor)
    located = [bounds.column(k).locate(x[k], u[k], h[k], scale) for k in range(len(x))]
    return jnp.stack([u for u, _ in located]), tuple(f for _, f in located if f is not None)


def folding_ratio(a: tuple[Folding, ...], b: tuple[Folding, ...]) -> Array:
    """The folded Gaussian over the plain one, as a tile."""
    return jax.tree.reduce(jnp.multiply, [p.ratio(q) for p, q in zip(a, b, strict=True)])


def own_folding_ratio(foldings: tuple[Folding, ...]) -> Array | float:
    """The diagonal of `folding_ratio`: a row beside a bound meets its own mirror image."""

    def of_one(foldings: tuple[Folding, ...]) -> Array:
        one = jax.tree.map(lambda x: x[..., None], foldings)
        return folding_ratio(one, one)[0, 0]

    return jax.vmap(of_one, -1)(foldings) if foldings else 1.0


def folding_gap(a: tuple[Folding, ...], b: tuple[Folding, ...]) -> Array | float:
    """The squared distance that the plain Gaussian leaves out, as a tile."""
    return sum((p.squared_gap(q) for p, q in zip(a, b, strict=True)), 0.0)


class Image(NamedTuple):
    """The map x → sign·x + shift."""

    sign: Array  # (d, 1)
    shift: Array  # (d, 1)

    def __call__(self, x: Array) -> Array:
        return self.sign * x + self.shift


def image_counts(bounds: Bounds, reach: Array) -> tuple[Array, Array]:
    """How many images on each axis, below the box and above it, lie within `reach` of it."""
    below, above = bounds.each_column(lambda column: column.image_counts(reach[:, None]))
    return below[:, 0], above[:, 0]


def too_many(counts: tuple[Array, Array]) -> Array:
    return jnp.prod(counts[0] + counts[1] + 1) > MOST_IMAGES


def over_images(
    term: Callable[[Image], Any],
    bounds: Bounds,
    counts: tuple[Array, Array],
    combine: Callable[[Array, Array], Array] = jnp.add,
    start: float = 0.0,
) -> Any:
    """Σ term(image), the box itself included. NaN if there are `too_many`."""
    below, above = (count.astype(jnp.int32) for count in counts)
    each = below + above + 1

    def turn(number: Array) -> Any:
        j = (number // (jnp.cumprod(each) // each) % each - below).astype(bounds.low.dtype)
        return term(Image(*bounds.each_column(lambda column: column.image(j[:, None]))))

    refused = too_many(counts)
    total = up_to(jnp.where(refused, 0, each.prod()), turn, combine, start)
    return total * jnp.where(refused, jnp.nan, 1).astype(total.dtype)
