"""Reading and printing `periodic` and `transform`."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

import numpy as np

from jaxkde._columns.axes import BY_NAME, Axis, Circle, Log, Logit
from jaxkde._inputs.arrays import check_choice
from jaxkde._inputs.box import Box, BoxLike, by_position, read_box
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.weights import count_present
from jaxkde._numerics.tracing import Numeric, is_traced

# "log" or "logit" for every column, or a dict of them by column.
TransformLike: TypeAlias = str | Mapping[Hashable, str | None] | None


def read_columns(
    periodic: BoxLike,
    transform: TransformLike,
    bounds: BoxLike,
    frame: Frame,
    data: Numeric,
    weights: Numeric | None,
) -> tuple[Frame, BoxLike]:
    """The frame with an axis for each column; and the bounds and periods, on the working scale."""
    if periodic is None and transform is None:
        return frame, bounds

    def holds(box: Box) -> bool:
        def is_outside(xp: Any, x: Numeric) -> Numeric:
            sides = zip(x.T, *box.sides.tolist(), strict=True)
            return xp.stack([(c < low) | (c > high) for c, low, high in sides]).any(0)

        return not count_present(is_outside, data, weights)

    # Rows are wrapped into any period, so they could not show that a tuple of pairs was misread.
    periodic = list(periodic) if isinstance(periodic, tuple) else periodic
    periods = _read_sides(periodic, "periodic", frame, lambda _: True)
    sides = _read_sides(bounds, "bounds", frame, holds)
    if data.dtype == np.float32:  # As in `read_bounds`.
        sides = sides.astype(np.float32).astype(float)
    axes = []
    for k, name in enumerate(_read_names(transform, frame)):
        column = f"column {frame.names[k]!r}" if frame.columns else f"column {k}"
        axes.append(_axis(name, periods[:, k], sides[:, k], column))
        if name is not None:
            _check_rows(axes[k], data[:, k], weights, column)
    if all(type(axis) is Axis for axis in axes):
        return frame, bounds
    frame = dataclasses.replace(frame, axes=tuple(axes))
    sides = np.where(np.isfinite(periods), periods, sides)
    return frame, tuple(frame.to_working(sides, wrap=False))


def show_columns(frame: Frame) -> list[str]:
    named = list(zip(frame.names, frame.axes or (), strict=False))
    periods = [f"{k} from {a.low:.7g} to {a.high:.7g}" for k, a in named if type(a) is Circle]
    scales = [f"log of {k}" for k, a in named if type(a) is Log]
    scales += [
        f"logit of {k} between {a.low:.7g} and {a.high:.7g}" for k, a in named if type(a) is Logit
    ]
    lines = [f"periodic: {', '.join(periods)}"] * bool(periods)
    return lines + [f"the bandwidth is for the {', and the '.join(scales)}"] * bool(scales)


def _read_sides(box: BoxLike, name: str, frame: Frame, holds: Any) -> np.ndarray:
    if is_traced(box):
        raise TypeError(
            f"with periodic or transform, {name} must be fixed numbers, not traced; "
            "close over them, or rescale the data instead."
        )
    return read_box((None, None) if box is None else box, name, frame, holds).sides


def _read_names(transform: TransformLike, frame: Frame) -> list[str | None]:
    if isinstance(transform, Mapping):
        names = by_position(transform, "transform", frame)
    else:
        names = [transform] * len(frame.names)
    for name in names:
        if name is not None:
            check_choice("transform", name, (Log.name, Logit.name))
    return names


def _axis(name: str | None, period: np.ndarray, bounds: np.ndarray, column: str) -> Axis:
    if np.isfinite(period).any():
        if not np.isfinite(period).all():
            raise ValueError(f"periodic needs both ends of the period of {column}, as in (0, 24).")
        if name is not None or np.isfinite(bounds).any():
            raise ValueError(
                f"{column} is periodic, so it can have no bounds or transform; pass those as a "
                "dict that names the other columns."
            )
        return Circle(*map(float, period))
    if name is None:
        return Axis()
    low, high = map(float, bounds)
    if name == Logit.name and not np.isfinite(bounds).all():
        raise ValueError(f"transform='logit' needs both bounds of {column}, as in bounds=(0, 1).")
    return BY_NAME[name](max(low, 0.0) if name == Log.name else low, high)


def _check_rows(axis: Axis, values: Numeric, weights: Numeric | None, column: str) -> None:
    if isinstance(axis, Log):
        count, where = count_present(lambda _, x: x <= 0, values, weights), "zero or negative"
    else:
        count = count_present(lambda _, x: (x <= axis.low) | (x >= axis.high), values, weights)
        where = "on or beyond a bound"
    if count:
        raise ValueError(
            f"{column} is {where} in {count} of its {len(values)} rows, where it has no "
            f"{axis.name}; drop those rows, or use bounds without a transform."
        )
