"""The user's coordinates: their columns, and an origin from which float32 can resolve them.

The origin is on the working scale, which is the user's own unless a column has a transform. It is
no parameter, and so takes no gradient.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._columns.axes import Axis, Circle, Jacobian, Log, Logit
from jaxkde._inputs import labels
from jaxkde._inputs.arrays import (
    ArrayLike,
    cast,
    check_fits,
    numeric,
    on_host,
    promote,
    to_device,
    widest,
)
from jaxkde._inputs.origin import in_two_floats
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric, constant, is_traced, poison

# Rows too far out for the dtype to place a point beside them: see `precision`. Each array is
# (k, d): their values, how near a point must be to count as on one, and their kernels' reach.
Strays = tuple[np.ndarray, np.ndarray, np.ndarray]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Frame:
    origin: Numeric  # (2, d): a leading and a trailing part, so that float32 holds 48 bits of it
    event_shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    columns: tuple[Any, ...] | None = dataclasses.field(metadata={"static": True})
    strays: Strays | None = dataclasses.field(default=None, metadata={"transient": True})
    axes: tuple[Axis, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def names(self) -> tuple[Any, ...]:
        return self.columns or tuple(f"column {k}" for k in range(self.origin.shape[-1]))

    @property
    def periods(self) -> np.ndarray:
        """Each column's period, or 0."""
        axes = self.axes or [Axis()] * self.origin.shape[-1]
        return np.array([axis.high - axis.low if type(axis) is Circle else 0 for axis in axes])

    @property
    def jacobian(self) -> Jacobian | None:
        if self.axes is None or not any(isinstance(axis, Log | Logit) for axis in self.axes):
            return None
        origin = on_host(constant(self.origin)).sum(-2)
        units = np.full(origin.shape, [axis.log_unit for axis in self.axes], origin.dtype)
        return Jacobian(origin, units, tuple(axis.name for axis in self.axes))

    def to_working(self, values: Numeric, *, wrap: bool = True) -> Numeric:
        """From the user's units, for values (..., d). `wrap` brings them into any period."""
        return self._by_axis(
            lambda axis, xp, x: axis.forward(xp, axis.wrap(xp, x) if wrap else x), values
        )

    def from_working(self, values: Numeric) -> Numeric:
        return self._by_axis(lambda axis, xp, z: axis.inverse(xp, z), values)

    def along(self, k: int, values: Numeric) -> Numeric:
        """`from_working`, for values of column k alone."""
        axes = self.axes and (self.axes[k],)
        return dataclasses.replace(self, axes=axes).from_working(values[..., None])[..., 0]

    def check_axes(self, dtype: np.dtype) -> None:
        """Refuses results between the ends of a logit, if the dtype can hardly tell them apart."""
        for axis in self.axes or ():
            far = max(abs(axis.low), abs(axis.high))
            if type(axis) is Logit and np.finfo(dtype).eps * far > (axis.high - axis.low) / 4096:
                raise _far_from_zero(dtype, [axis.low])

    def relative(self, values: Numeric, dtype: np.dtype) -> Numeric:
        """`values` less the origin. NumPy values are rounded only after the subtraction."""
        origin = constant(self.origin)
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
        rounded, rest = in_two_floats(values, dtype)
        # The barrier stops XLA from adding the two constants together first.
        near = jax.lax.optimization_barrier(rounded - leading)
        return near - (trailing if rest is None else trailing - rest)

    def absolute(self, values: Array, detail: Callable[[], Array]) -> Array:
        """Values (..., d) in the user's units and shape, where they must resolve `detail()`."""
        values = self.with_origin(values, detail)
        if self.axes is not None:
            self.check_axes(values.dtype)
            values = to_device(self.from_working(on_host(values)))
        return values if self.event_shape else values[..., 0]

    def read_back(self, rows: Numeric) -> Numeric:
        """Rows (..., n, d) in the user's units and shape, with all the digits that they have."""
        origin = constant(self.origin)[..., None, :]
        if is_traced((rows, origin)):
            values = self.from_working(rows + origin[..., 1, :, :] + origin[..., 0, :, :])
        elif np.any(origin) and rows.dtype.itemsize < 8:
            values = self.in_float64(rows)
            return values if self.event_shape else values[..., 0]
        elif np.any(origin) or self.axes is not None:
            values = cast(self.in_float64(rows), rows.dtype)
        else:
            values = on_host(rows) if not self.event_shape else rows
        return to_device(values if self.event_shape else values[..., 0])

    def in_float64(self, rows: Numeric) -> np.ndarray:
        """Concrete rows (..., n, d), in the user's units."""
        origin = np.asarray(constant(self.origin), float).sum(-2, keepdims=True)
        return self.from_working(np.asarray(rows, float) + origin)

    def with_origin(self, values: Array, detail: Callable[[], Array]) -> Array:
        """The inverse of `relative`."""
        origin = constant(self.origin)
        if is_traced(origin) or np.any(origin):
            with jax.ensure_compile_time_eval():
                leading, trailing = (jnp.broadcast_to(part, values.shape) for part in origin)
                moved = jax.lax.optimization_barrier(values + trailing) + leading
                exact = self.relative(jax.lax.optimization_barrier(moved), values.dtype) == values
                spacing, size = jnp.finfo(values.dtype).eps * jnp.abs(origin[0]), detail()
                resolved = ((spacing <= size / 64) | (size == 0)).all() | exact.all()
            if not is_traced(resolved) and not resolved:
                raise _far_from_zero(values.dtype, origin[0].tolist())
            values = moved * poison(resolved, values.dtype)
        return values

    def take(self, columns: list[int]) -> "Frame":
        names = self.columns and tuple(self.columns[k] for k in columns)
        shape = (len(columns),) if len(columns) > 1 else ()
        strays = jax.tree.map(lambda array: array[:, columns], self.strays)
        axes = self.axes and tuple(self.axes[k] for k in columns)
        return Frame(self.origin[:, np.array(columns)], shape, names, strays, axes)

    def check_columns(self, value: ArrayLike, name: str) -> None:
        """Refuses a value for each column whose labels disagree with the columns' names."""
        if self.event_shape and getattr(value, "shape", ())[-1:] == self.event_shape:
            labels.check_columns(labels.last_axis_labels(value), self.columns, name)

    def check_strays(self, points: Numeric) -> None:
        """Refuses points (..., d) that lie beside a stray, but not on one."""
        if self.strays is None or not isinstance(points, np.ndarray):
            return
        on_one = np.zeros(points.shape[:-1], bool)
        for value, same, _ in zip(*self.strays, strict=True):
            on_one |= (np.abs(points - value) <= same).all(-1)
        for value, _, reach in zip(*self.strays, strict=True):
            if ((np.abs(points - value) < reach).all(-1) & ~on_one).any():
                raise unresolved(self.origin.dtype, f"points beside {value.astype(float).tolist()}")

    def _by_axis(self, apply: Callable[[Axis, Any, Numeric], Numeric], values: Numeric) -> Numeric:
        if self.axes is None:
            return values
        xp = np if isinstance(values, np.ndarray) else jnp
        with np.errstate(all="ignore"):  # Callers deal with infinities.
            parts = [apply(axis, xp, values[..., k]) for k, axis in enumerate(self.axes)]
        return np.stack(parts, -1, dtype=widest(*parts)) if xp is np else jnp.stack(parts, -1)


def _far_from_zero(dtype: np.dtype, place: list[float]) -> ValueError:
    return ValueError(
        f"{dtype} cannot resolve a result so far from zero, near {place}; centre the data or "
        "enable jax_enable_x64."
    )


def unresolved(dtype: np.dtype, where: str) -> ValueError:
    fix = "enable jax_enable_x64 and pass float64, or " * (dtype.itemsize < 8)
    return ValueError(
        f"{dtype} cannot resolve the bandwidth at {where}, which lie too many bandwidths from the "
        f"rest of the data; {fix}fit distant parts separately."
    )


def read_points(points: ArrayLike, frame: Frame, *, wrap: bool = True) -> Numeric:
    """`points` on the working scale and relative to the origin, with shape (..., d)."""
    given = points_as_given(points, frame)
    values = frame.to_working(given, wrap=wrap)
    frame.check_strays(values)
    return frame.relative(values, promote(frame.origin.dtype, points, given))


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
