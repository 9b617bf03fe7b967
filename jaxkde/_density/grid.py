"""`Grid`, and interpolation between its nodes."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.ndimage import map_coordinates

from jaxkde._inputs.arrays import ArrayLike, inspect, to_device
from jaxkde._inputs.frame import Frame, points_as_given, read_points
from jaxkde._inputs.padding import at_points, pad, standard_shape
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import is_traced, poison

# The largest error of interpolation that is allowed, as a share of the peak.
_TOLERANCE = 0.02
# Nodes this many bandwidths apart can miss a kernel's bend, and the kernel altogether.
_ALIASING_STEP, _BLIND_STEP = 1.5, 4


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """A density on a regular grid, made by `KDE.grid`.

    Attributes:
        axes: For each column of the data, the coordinates of the nodes. Under a transform, they
            are evenly spaced on its scale.
        density: The density at each node; `density[i, j]` is at `(axes[0][i], axes[1][j])`.
    """

    axes: tuple[Array, ...]
    density: Array
    _limits: Array = dataclasses.field(repr=False)  # (2, d), relative to the frame's origin
    _frame: Frame = dataclasses.field(repr=False)
    # (d,): the step between nodes, in bandwidths. A pickle from 0.1 has none.
    _spacing: Array | None = dataclasses.field(default=None, repr=False)
    # The exact density. As a leaf, it would copy the rows into every result of `jit` and `vmap`.
    _pdf: Callable[[ArrayLike], Array] | None = dataclasses.field(
        default=None, repr=False, metadata={"transient": True}
    )

    def interpolate(self, points: ArrayLike) -> Array:
        """The density at `points`, multilinear between the nodes, and 0 outside the grid.

        Where the nodes are too far apart for that to be within about 2% of the peak, it is `pdf`.
        That needs the rows, which a grid loses when it is pickled or passes through a transform.
        Such a point is then an error.
        """
        y, count = read_points(points, self._frame), np.array(self.density.shape, np.int32)
        table = pad(self.density, standard_shape(self.density.shape, 64, self.density), 0)
        shared: tuple = table, _too_coarse(table, count, self._spacing), count, self._limits
        if (periods := self._frame.periods).any():
            shared += (periods.astype(table.dtype),)
        cost, shape = 16 * 2**table.ndim, y.shape[:-1]
        values, coarse = at_points(lambda y: _interpolate(y, *shared), y, shape, cost, shared)

        needed = coarse.any() if is_traced(coarse) else inspect(lambda xp, c: c.any(), coarse)
        if not is_traced(needed) and not needed:
            return values
        if (pdf := self._pdf) is None:
            if is_traced(needed):
                return values * poison(~coarse, values.dtype)
            raise ValueError(
                "this grid's nodes are too far apart to interpolate the density at these points; "
                "use kde.pdf, or a grid with more nodes or narrower limits."
            )
        if is_traced((values, coarse)):
            return jnp.where(coarse, cond_any(needed, lambda: pdf(points), values), values)
        where, result = np.asarray(coarse), np.array(values)
        chosen = np.asarray(points_as_given(points, self._frame))[where]
        result[where] = pdf(chosen.reshape(-1, *self._frame.event_shape))
        return to_device(result)

    # A grid cannot change, and a copy that went the way of a pickle would lose its rows.

    def __copy__(self) -> "Grid":
        return self

    def __deepcopy__(self, memo: object) -> "Grid":
        return self


@compiled()
def _too_coarse(table: Array, count: Array, spacing: Array | None) -> Array:
    """1 at the nodes beside which interpolation is poor, and 0 at the others.

    Its error is up to an eighth of the second difference, on each axis.
    """
    table, bend = stop_gradient(table), jnp.zeros_like(table)
    for axis, size in enumerate(table.shape):
        second = jnp.abs(jnp.roll(table, 1, axis) - 2 * table + jnp.roll(table, -1, axis))
        inner = jnp.clip(jnp.arange(size), 1, count[axis] - 2)  # An end takes its neighbour's.
        bend += jnp.take(second, inner, axis)
    # The nodes see ever less of a kernel that lies between them.
    spacing = jnp.zeros(1, table.dtype) if spacing is None else stop_gradient(spacing)
    steps = (spacing**2).sum()
    error = jnp.where(spacing.max() > _ALIASING_STEP, bend.max(), bend) / 8 * jnp.exp(steps / 4)
    # Where the nodes can tell nothing, the error is taken as that of a lone kernel.
    blind = (count < 3).any() | (steps > _BLIND_STEP**2)
    coarse = jnp.where(blind, steps / 8 > _TOLERANCE, error > _TOLERANCE * table.max())
    return coarse.astype(table.dtype)


@compiled(per_row=True)
def _interpolate(
    points: Array,
    table: Array,
    coarse: Array,
    count: Array,
    limits: Array,
    periods: Array | None = None,
) -> tuple[Array, Array]:
    """The values, and whether each lies in a cell with a node that is too `coarse`."""
    flat = points.reshape(-1, table.ndim).T
    if periods is not None:  # The grid may start anywhere in a period.
        turns = (flat - limits.mean(0)[:, None]) / jnp.where(periods > 0, periods, 1)[:, None]
        flat -= periods[:, None] * jnp.round(jnp.where(jnp.isfinite(turns), turns, 0))
    last = count.astype(flat.dtype)[:, None] - 1
    position = (flat - limits[0][:, None]) / (limits[1] - limits[0])[:, None] * last
    # The slack keeps the end nodes inside when their coordinates have been rounded.
    outside = ((position < -0.25) | (position > last + 0.25)).any(0)
    at = list(jnp.clip(position, 0, last))
    inner, doubt = (map_coordinates(x, at, order=1, mode="nearest") for x in (table, coarse))
    values = jnp.where(outside & ~jnp.isnan(inner), 0, inner)
    return values.reshape(points.shape[:-1]), ((doubt > 0) & ~outside).reshape(points.shape[:-1])
