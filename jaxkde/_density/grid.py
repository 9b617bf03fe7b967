"""`Grid`, and interpolation between its nodes."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.ndimage import map_coordinates

from jaxkde._arrays import ArrayLike, is_traced, poison
from jaxkde._frame import Frame, read_points
from jaxkde._lanes import when
from jaxkde._padding import at_points, pad, standard_shape
from jaxkde._pytrees import pytree
from jaxkde._sums.devices import compiled

# The largest error of interpolation that is allowed, as a share of the peak.
_TOLERANCE = 0.01


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """A density on a regular grid, made by `KDE.grid`.

    Attributes:
        axes: For each column of the data, the coordinates of the nodes.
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

        Where the nodes are too far apart for that to be within about 1% of the peak, it is `pdf`.
        That needs the rows, which a grid loses when it is pickled or passes through a transform.
        Such a coarse grid then raises an error.
        """
        y, count = read_points(points, self._frame), np.array(self.density.shape, np.int32)
        table = pad(self.density, standard_shape(self.density.shape, 64, self.density), 0)
        fine = _is_fine(table, count, self._spacing)
        if self._pdf is None and not is_traced(fine) and not fine:
            raise ValueError(
                "this grid's nodes are too far apart to interpolate the density between them; "
                "use kde.pdf, or a grid with more nodes or narrower limits."
            )
        shape = y.shape[:-1]
        if (pdf := self._pdf) is not None:
            blank: Any = np.zeros(shape, jnp.result_type(y, table))
            exact = when(~fine, lambda: pdf(points), blank)
        else:
            exact = np.full(shape, np.nan, table.dtype)
        return at_points(
            lambda given: _interpolate(*given, fine, table, count, self._limits),
            (y, exact),
            shape,
            cost=16 * 2**table.ndim,
            others=table,
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pdf": None}


@compiled()
def _is_fine(table: Array, count: Array, spacing: Array | None) -> Array:
    """Linear interpolation errs by up to an eighth of the second difference, on each axis."""
    table, bend = stop_gradient(table), jnp.zeros_like(table)
    for axis, size in enumerate(table.shape):
        index = jnp.arange(size).reshape([-1 if k == axis else 1 for k in range(table.ndim)])
        second = jnp.roll(table, 1, axis) - 2 * table + jnp.roll(table, -1, axis)
        bend += jnp.where((index > 0) & (index < count[axis] - 1), jnp.abs(second), 0)
    # The nodes see ever less of a kernel that lies between them.
    steps = 0.0 if spacing is None else stop_gradient(spacing**2).sum()
    error = bend.max() / 8 * jnp.exp(steps / 4)
    # Two nodes have no second difference, and zeros have no peak; a lone kernel is the worst case.
    blind = (count < 3).any() | (table.max() == 0)
    return jnp.where(blind, steps / 8 <= _TOLERANCE, error <= _TOLERANCE * table.max())


@compiled(per_row=True)
def _interpolate(
    points: Array, exact: Array, fine: Array, table: Array, count: Array, limits: Array
) -> Array:
    flat = points.reshape(-1, table.ndim).T
    last = count.astype(flat.dtype)[:, None] - 1
    position = (flat - limits[0][:, None]) / (limits[1] - limits[0])[:, None] * last
    # The slack keeps the end nodes inside when their coordinates have been rounded.
    outside = ((position < -0.25) | (position > last + 0.25)).any(0)
    inner = map_coordinates(table, list(jnp.clip(position, 0, last)), order=1, mode="nearest")
    exact = exact.ravel()
    inner = jnp.where(
        fine, inner, exact + 0 * inner * poison(fine | ~jnp.isnan(exact), inner.dtype)
    )
    return jnp.where(outside & ~jnp.isnan(inner), 0, inner).reshape(points.shape[:-1])
