"""The user's coordinates: their columns, and an origin from which float32 can resolve them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._arrays import (
    ArrayLike,
    Numeric,
    cast,
    column_names,
    is_traced,
    numeric,
    poison,
    promote,
)
from jaxkde._pytrees import pytree


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    origin: Numeric  # (2, d): a leading and a trailing part, so that float32 holds 48 bits of it
    event_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    columns: tuple[Any, ...] | None = dataclasses.field(metadata={"static": True})

    def relative(self, values: Numeric, dtype: np.dtype) -> Numeric:
        """`values` less the origin. NumPy values are rounded only after the subtraction."""
        origin = self.origin
        if not is_traced(origin):
            origin = np.asarray(origin)
            if not origin.any():
                return cast(values, dtype)
            if isinstance(values, np.ndarray):
                # Nanosecond timestamps have more digits than float64.
                wide = np.longdouble if values.dtype in (np.int64, np.uint64) else np.float64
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
        return Frame(self.origin[:, np.array(columns)], shape, names)

    def check_column_order(self, value: ArrayLike, name: str) -> None:
        # One row of a pandas DataFrame is a Series, which carries the column names as its keys.
        names = tuple(value.keys()) if hasattr(value, "keys") else column_names(value)
        ours = self.columns
        if names and ours and any(a != b and a in ours for a, b in zip(names, ours, strict=False)):
            raise ValueError(
                f"the columns of {name} come in the order {list(names)}, but the data's in the "
                f"order {list(ours)}; reorder them to match."
            )


def labels(data: ArrayLike) -> tuple[Any, ...] | None:
    """The names of a DataFrame's columns, or the name of a Series."""
    name = getattr(data, "name", None)
    return column_names(data) or ((name,) if isinstance(name, str) and name else None)


def read_points(points: ArrayLike, frame: Frame) -> Numeric:
    """`points` relative to the frame's origin, with shape (..., d)."""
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
    frame.check_column_order(points, "points")
    return frame.relative(values, promote(frame.origin.dtype, points, values))


def read_box(box: tuple[ArrayLike, ArrayLike], name: str, frame: Frame) -> Numeric:
    """(low, high) as an array (2, d), in the user's units."""
    d = frame.origin.shape[1]
    ends = [numeric(end, name) for end in box] if np.iterable(box) else []
    if len(ends) != 2 or any(end.shape not in ((), (d,)) for end in ends):
        raise ValueError(f"{name} must be (low, high), each a scalar or {d} value(s).")
    xp = jnp if is_traced(ends) else np
    array = xp.stack([xp.broadcast_to(end, (d,)) for end in ends])
    if not is_traced(array) and not (array[0] < array[1]).all():
        raise ValueError(
            f"{name} must be (low, high) with low < high, and ±inf for an open side, "
            f"not {array.tolist()}."
        )
    return array


def check_single(frame: Frame) -> None:
    if batch := frame.origin.shape[:-2]:
        raise ValueError(
            f"this is a batch of shape {batch}; call its methods under vmap, "
            "as in jax.vmap(lambda kde: kde.pdf(points))(kdes)."
        )


def choose_origin(rows: np.ndarray, weights: Numeric | None, dtype: np.dtype) -> np.ndarray:
    """Zero; or for a column that lies far from it, the nearer quartile."""
    if weights is not None and not is_traced(weights):
        rows = rows[np.asarray(weights) > 0]
    few = rows[:: max(1, len(rows) // 1024)].astype(np.float64)
    few = np.sort(few[(np.abs(few) < np.finfo(dtype).max).all(1)], axis=0)
    if len(few) == 0:
        return np.zeros((2, rows.shape[1]), dtype)
    low, high = few[len(few) // 4], few[-1 - len(few) // 4]
    origin = np.clip(0, low, high)
    origin[np.abs(origin) < 16 * (high - low)] = 0
    return split_origin(origin, dtype)


def split_origin(origin: np.ndarray, dtype: np.dtype) -> np.ndarray:
    leading = origin.astype(dtype)
    return np.stack([leading, (origin - leading).astype(dtype)])
