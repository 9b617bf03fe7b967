"""Reading a box, for `bounds` or `limits`, in each of the ways that users write one."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxkde._inputs.arrays import numeric, widest
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.labels import (
    check_columns,
    column_position,
    is_table,
    last_axis_labels,
    row_labels,
)
from jaxkde._numerics.tracing import Numeric, is_traced

# (low, high), each a scalar or (d,); or a dict of such pairs by column. None is an open side.
BoxLike: TypeAlias = Any


class Box(NamedTuple):
    sides: Numeric  # (2, d), in the user's units, with ±inf for None
    given: np.ndarray  # (2, d): which were not None

    @property
    def is_ordered(self) -> bool:
        return is_traced(self.sides) or bool((self.sides[0] < self.sides[1]).all())


def read_box(box: BoxLike, name: str, frame: Frame, holds: Callable[[Box], bool]) -> Box:
    """A list may also be a pair for each column, as SciPy writes it.

    For two columns both readings have the same shape. Then `holds` may rule one of them out.
    """
    d, labels = frame.origin.shape[1], row_labels(box)
    if labels is not None and all(label in (frame.columns or ()) for label in labels):
        box = dict(zip(labels, box.to_numpy(), strict=True))
    if isinstance(box, Mapping):
        readings = [_from_pairs(by_position(box, name, frame), name)]
    else:
        if is_table(box):
            check_columns(last_axis_labels(box), frame.columns, name)
            box = tuple(numeric(box, name))
        parts = list(box) if np.iterable(box) else []
        readings = [_from_sides(parts, name, frame)]
        plain = all(row_labels(part) is None for part in parts)
        if not isinstance(box, tuple) and plain and len(parts) == d:
            readings += [_from_pairs(parts, name)]

    shaped = [reading for reading in readings if reading is not None]
    if not shaped:
        raise ValueError(
            f"{name} must be (low, high), each a scalar or {d} value(s); or a dict of (low, high) "
            "by column."
        )
    ordered = [reading for reading in shaped if reading.is_ordered]
    if not ordered:
        raise ValueError(
            f"{name} must be (low, high) with low < high, and None for an open side, "
            f"not {shaped[0].sides.tolist()}."
        )
    if len(ordered) == 1 or (is_traced(box) and not isinstance(box, list)):
        return ordered[0]
    possible = [reading for reading in ordered if holds(reading)] or ordered[:1]
    if len(possible) > 1 and (is_traced(box) or not np.array_equal(*(r.sides for r in possible))):
        raise ValueError(
            f"{name} is ambiguous: it could be [low, high], or a pair for each column. Pass a "
            "dict such as {0: (low, high), 1: (low, high)}; or for bounds and limits, a tuple."
        )
    return possible[0]


def by_position(box: Mapping[Any, Any], name: str, frame: Frame) -> list[Any]:
    """A dict by column as a list, with None for a column that it leaves out."""
    d = frame.origin.shape[1]
    pairs = {column_position(k, frame.columns, d, f"the keys of {name}"): box[k] for k in box}
    if len(pairs) < len(box):
        raise ValueError(f"{name} names a column twice, in {list(box)}.")
    return [pairs.get(k) for k in range(d)]


def _from_sides(sides: list[Any], name: str, frame: Frame) -> Box | None:
    d = frame.origin.shape[1]
    for side in sides:
        frame.check_columns(side, name)
    rows = [list(side) if np.iterable(side) else [side] * d for side in sides]
    return _assemble(rows, name) if [len(row) for row in rows] == [d, d] else None


def _from_pairs(pairs: list[Any], name: str) -> Box | None:
    pairs = [(None, None) if pair is None else pair for pair in pairs]
    if not all(np.iterable(pair) and len(list(pair)) == 2 for pair in pairs):
        return None
    return _assemble([list(side) for side in zip(*pairs, strict=True)], name)


def _assemble(rows: list[list[Any]], name: str) -> Box | None:
    given = np.array([[end is not None for end in row] for row in rows])
    ends = [
        numeric(np.float32(open_side) if end is None else end, name)
        for row, open_side in zip(rows, (-np.inf, np.inf), strict=True)
        for end in row
    ]
    if any(end.ndim for end in ends):
        return None
    if is_traced(ends):
        return Box(jnp.stack(ends).reshape(2, -1), given)
    return Box(np.array(ends, widest(*map(np.asarray, ends))).reshape(2, -1), given)
