"""The user's coordinates: their columns, and an origin from which float32 can resolve them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._inputs import labels
from jaxkde._inputs.arrays import ArrayLike, cast, check_fits, numeric, promote, widest
from jaxkde._inputs.weights import draw_rows
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric, is_traced, poison

# Rows too far out for the dtype to place a point beside them: see `precision`. Each array is
# (k, d): their values, how near a point must be to count as on one, and their kernels' reach.
Strays = tuple[np.ndarray, np.ndarray, np.ndarray]

# A column is centred if it lies this many interquartile ranges from zero.
_FAR_FROM_ZERO = 16
_DRAWS = 1024


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    origin: Numeric  # (2, d): a leading and a trailing part, so that float32 holds 48 bits of it
    event_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    columns: tuple[Any, ...] | None = dataclasses.field(metadata={"static": True})
    strays: Strays | None = dataclasses.field(default=None, metadata={"transient": True})

    def relative(self, values: Numeric, dtype: np.dtype) -> Numeric:
        """`values` less the origin. NumPy values are rounded only after the subtraction."""
        origin = self.origin
        if not is_traced(origin):
            origin = np.asarray(origin)
            if not origin.any():
                return cast(values, dtype)
            if isinstance(values, np.ndarray):
                wide = widest(values, np.zeros(1))
                with np.errstate(over="ignore"):
                    out = np.empty_like(values, dtype)
                    return np.subtract(
                        values, origin.sum(0, wide), out, dtype=wide, casting="unsafe"
                    )
        leading, trailing = (jnp.broadcast_to(part, values.shape) for part in origin)
        # The barrier stops XLA from adding the two constants together first.
        return jax.lax.optimization_barrier(cast(values, dtype) - leading) - trailing

    def absolute(self, values: Array, detail: Callable[[], Array]) -> Array:
        """Values (..., d) in the user's units and shape, where they must resolve `detail()`."""
        origin = self.origin
        if is_traced(origin) or np.any(origin):
            with jax.ensure_compile_time_eval():
                leading, trailing = (jnp.broadcast_to(part, values.shape) for part in origin)
                moved = jax.lax.optimization_barrier(values + trailing) + leading
                exact = self.relative(jax.lax.optimization_barrier(moved), values.dtype) == values
                spacing, size = jnp.finfo(values.dtype).eps * jnp.abs(origin[0]), detail()
                resolved = ((spacing <= size / 64) | (size == 0)).all() | exact.all()
            if not is_traced(resolved) and not resolved:
                raise ValueError(
                    f"{values.dtype} cannot resolve a result so far from zero, near "
                    f"{origin[0].tolist()}; centre the data or enable jax_enable_x64."
                )
            values = moved * poison(resolved, values.dtype)
        return values if self.event_shape else values[..., 0]

    def take(self, columns: list[int]) -> "Frame":
        names = self.columns and tuple(self.columns[k] for k in columns)
        shape = (len(columns),) if len(columns) > 1 else ()
        strays = jax.tree.map(lambda array: array[:, columns], self.strays)
        return Frame(self.origin[:, np.array(columns)], shape, names, strays)

    def check_columns(self, value: ArrayLike, name: str) -> None:
        """Refuses a value for each column whose labels disagree with the columns' names."""
        if self.event_shape and getattr(value, "shape", ())[-1:] == self.event_shape:
            labels.check_columns(labels.last_axis_labels(value), self.columns, name)

    def check_strays(self, points: Numeric) -> None:
        """Refuses points (..., d) that lie beside a stray, but not on it."""
        if self.strays is None or not isinstance(points, np.ndarray):
            return
        for value, same, reach in zip(*self.strays, strict=True):
            gap = np.abs(points - value)
            if ((gap < reach).all(-1) & (gap > same).any(-1)).any():
                raise unresolved(self.origin.dtype, f"points beside {value.astype(float).tolist()}")


def unresolved(dtype: np.dtype, where: str) -> ValueError:
    fix = "enable jax_enable_x64 and pass float64, or " * (dtype.itemsize < 8)
    return ValueError(
        f"{dtype} cannot resolve the bandwidth at {where}, which lie too many bandwidths from the "
        f"rest of the data; {fix}fit distant parts separately."
    )


def read_points(points: ArrayLike, frame: Frame) -> Numeric:
    """`points` relative to the frame's origin, with shape (..., d)."""
    values = points_as_given(points, frame)
    frame.check_strays(values)
    return frame.relative(values, promote(frame.origin.dtype, points, values))


def points_as_given(points: ArrayLike, frame: Frame) -> Numeric:
    """`points` in the user's units and precision, with shape (..., d)."""
    check_single(frame)
    values = numeric(points, "points")
    if not frame.event_shape:
        values = values[..., None]
    elif values.shape == (0,):
        values = values.reshape(0, *frame.event_shape)
    elif values.shape[-1:] != frame.event_shape:
        (d,) = frame.event_shape
        raise ValueError(
            f"points must have shape (..., {d}) to match data of shape (n, {d}), "
            f"not {values.shape}; put the coordinates on the last axis."
        )
    rows = points if isinstance(points, list | tuple) and frame.columns else ()
    for labelled in points, *rows:
        frame.check_columns(labelled, "points")
    check_fits(values.shape, f"points of shape {values.shape}", "pass them in batches")
    return values


def check_single(frame: Frame) -> None:
    if batch := frame.origin.shape[:-2]:
        raise ValueError(
            f"this is a batch of shape {batch}; call its methods under vmap, "
            "as in jax.vmap(lambda kde: kde.pdf(points))(kdes)."
        )


def choose_origin(rows: np.ndarray, weights: Numeric | None, dtype: np.dtype) -> np.ndarray:
    """Zero; or for a column that lies far from it, the nearer quartile, by weight.

    A value that many rows share is left out. It needs no resolving, and is often a distant code.
    """
    weights = None if weights is None or is_traced(weights) else np.asarray(weights)
    few = _sorted_draws(rows, weights, dtype)
    if len(few) == 0:
        return np.zeros((2, rows.shape[1]), dtype)
    origin, quarter = _nearer_quartile(few), len(few) // 4 + 1
    shared = few[quarter:] == few[:-quarter]
    for k in np.flatnonzero(shared.any(0) & (np.abs(few).max(0) > 0)):
        rest = rows[:, k].astype(float) != few[shared[:, k].argmax(), k]
        mass = None if weights is None else weights[rest]
        if len(others := _sorted_draws(rows[rest, k, None], mass, dtype)):
            # One other value, as in a column of 0 and 1, is no better a centre than zero.
            varied = others[0, 0] < others[-1, 0]
            origin[k] = _nearer_quartile(others if varied else few[[0, -1], k, None])[0]
    return split_origin(origin, dtype)


def _sorted_draws(rows: np.ndarray, weights: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    if weights is not None and not weights.any():
        return rows[:0]
    few = cast(rows[draw_rows(len(rows), weights, _DRAWS)], np.dtype(float))
    return np.sort(few[(np.abs(few) < np.finfo(dtype).max).all(1)], axis=0)


def _nearer_quartile(ordered: np.ndarray) -> np.ndarray:
    low, high = ordered[len(ordered) // 4], ordered[-1 - len(ordered) // 4]
    nearer = np.clip(0, low, high)
    return np.where(np.abs(nearer) < _FAR_FROM_ZERO * (high - low), 0, nearer)


def split_origin(origin: np.ndarray, dtype: np.dtype) -> np.ndarray:
    leading = origin.astype(dtype)
    return np.stack([leading, (origin - leading).astype(dtype)])
