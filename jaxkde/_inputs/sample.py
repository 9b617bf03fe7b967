"""Data and weights: checked once on the way in, and tidied inside each compiled function."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._columns.bounds import Bounds
from jaxkde._inputs.arrays import (
    ArrayLike,
    cast,
    check_fits,
    float_dtype,
    inspect,
    numeric,
    on_host,
    promote,
    to_device,
    would_round,
)
from jaxkde._inputs.bounds import read_bounds
from jaxkde._inputs.box import BoxLike
from jaxkde._inputs.columns import TransformLike, read_columns
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.groups import read_groups
from jaxkde._inputs.labels import check_rows, column_names
from jaxkde._inputs.origin import choose_origin, origin_of_integers
from jaxkde._inputs.weights import (
    check_weights,
    count_present,
    in_range,
    over_heaviest,
    read_counts,
)
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric, poison


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """The user's data, on the working scale and relative to the origin of its `Frame`."""

    rows: Numeric  # (n, d)
    weights: Numeric | None  # (n,), at any scale, and already multiplied by any counts
    bounds: Bounds | None
    counts: Numeric | None = None  # (n,): how many observations each row stands for
    log_weights: Numeric | None = None  # (n,), right even where `weights` are out of range
    size: Numeric | None = None  # Without weights: the number of rows before any padding.
    groups: Numeric | None = None  # (n,), from 0 to n − 1
    scales: Numeric | None = None  # (n,): row i has the kernel scales[i]² H
    # The rows before they were centred and rounded.
    given: Numeric = dataclasses.field(default=None, metadata={"transient": True})

    @property
    def bounded(self) -> tuple[int, ...]:
        return self.bounds.columns if self.bounds else ()

    @property
    def present(self) -> Array | None:
        """Which rows count; None if all do."""
        if self.weights is not None:
            return self.weights != 0
        return None if self.size is None else jnp.arange(len(self.rows)) < self.size

    @property
    def count(self) -> Numeric:
        """The number of rows that are present."""
        if self.weights is not None:
            return (self.weights != 0).sum()
        return len(self.rows) if self.size is None else self.size

    def take(self, columns: list[int]) -> "Sample":
        rows = to_device(on_host(self.rows)[:, np.array(columns)])
        bounds = self.bounds and self.bounds.take(columns)
        return dataclasses.replace(self, rows=rows, bounds=bounds)


def read_sample(
    data: ArrayLike,
    weights: ArrayLike | None,
    bounds: BoxLike = None,
    counts: ArrayLike | None = None,
    *,
    groups: ArrayLike | None = None,
    scales: ArrayLike | None = None,
    periodic: BoxLike = None,
    transform: TransformLike = None,
    by_order: bool = False,
) -> tuple[Sample, Frame]:
    """For a statistic that goes `by_order`, rows may be infinite and are not centred."""
    values = numeric(data, "data")
    if values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise ValueError(
            f"data must have shape (n,) or (n, d), a row per observation, not {values.shape}."
        )
    if len(values) == 0:
        raise ValueError("data has no rows; a density needs at least one observation.")
    check_fits((-(-values.size // 4),), f"data of shape {values.shape}", "take a subsample")
    given = values[:, None] if values.ndim == 1 else values
    dtype, mass, logs, repeats = float_dtype(given), None, None, None
    if weights is not None:
        mass = numeric(weights, "weights")
        dtype = promote(dtype, weights, mass)
        check_weights(mass, len(given))
        mass, logs = in_range(mass, dtype)
    if counts is not None:
        repeats = read_counts(numeric(counts, "counts"), len(given), dtype)
        factor, log_factor = in_range(repeats, dtype)
        mass, logs = (factor, log_factor) if mass is None else (mass * repeats, logs + log_factor)
        check_weights(mass, len(given))
    numbers = None if groups is None else read_groups(groups, len(given), mass)
    widths = None if scales is None else _read_scales(scales, len(given), mass, dtype)
    check_rows(data=data, weights=weights, counts=counts, groups=groups, scales=scales)

    frame = Frame(np.zeros((2, given.shape[1]), dtype), values.shape[1:], column_names(data))
    already_rounded = isinstance(data, Array) and given.dtype.kind == "f"
    frame, bounds = read_columns(periodic, transform, bounds, frame, given, mass)
    given = frame.to_working(given)
    if isinstance(given, np.ndarray) and not (by_order or already_rounded):
        frame = dataclasses.replace(frame, origin=choose_origin(given, mass, dtype))
    elif would_round(given, dtype) and not by_order:
        frame = dataclasses.replace(frame, origin=origin_of_integers(given, mass, dtype=dtype))
    rows = frame.relative(given, dtype)
    if _count_bad_rows(rows, mass, by_order):
        if count := _count_bad_rows(given, mass, by_order):
            raise ValueError(
                f"data has NaN{'' if by_order else ' or inf'} in {count} of its {len(rows)} rows; "
                "drop those rows or give them weight 0."
            )
        raise ValueError(f"data is too large for {dtype}; rescale it or enable jax_enable_x64.")
    box = read_bounds(bounds, frame, given, rows, mass)
    return Sample(rows, mass, box, repeats, logs, groups=numbers, scales=widths, given=given), frame


def check_two_rows(sample: Sample, purpose: str) -> None:
    present = len(sample.rows)
    if sample.weights is not None:
        present = inspect(lambda xp, w: xp.count_nonzero(w), sample.weights)
    if len(sample.rows) < 2 or (present is not None and present < 2):
        raise ValueError(f"{purpose} leaves one row out, so it needs two rows of positive weight.")
    if sample.groups is not None:
        w = np.ones(len(sample.rows)) if sample.weights is None else sample.weights
        if inspect(lambda xp, g, w: ~_spans_groups(xp, g, w != 0), sample.groups, w):
            raise ValueError(
                f"{purpose} leaves one group out, so it needs two; cut a chain or a track into "
                "blocks, as in groups=np.arange(n) // 100."
            )


def is_sound(sample: Sample, least: int, *, by_order: bool = False) -> Array:
    """The traced counterpart of the checks in `read_sample`, with at least `least` rows present."""
    rows, weights, bounds, present = sample.rows, sample.weights, sample.bounds, sample.present
    fine = _is_allowed(jnp, rows, by_order).all(1) & (bounds is None or bounds.contain(rows.T))
    if sample.scales is not None:
        fine &= _is_width(sample.scales)
    if weights is not None:
        fine &= jnp.isfinite(weights) & (weights > 0)
    ok = (bounds is None or (bounds.low < bounds.high).all()) & (sample.count >= least)
    if least > 1 and sample.groups is not None:
        ok &= _spans_groups(jnp, sample.groups, True if present is None else present)
    return ok & (fine if present is None else fine | ~present).all()


def clean(
    sample: Sample, ok: Array | bool = True, dtype: np.dtype | None = None
) -> tuple[Array, Array, Bounds | None]:
    """Columns (d, n) with absent rows zeroed, weights that sum to 1, and bounds. NaN if not ok."""
    spoil = poison(ok, dtype or sample.rows.dtype)
    rows, w, bounds = jax.tree.map(
        lambda array: array * spoil, (sample.rows, sample.weights, sample.bounds)
    )
    x, present = rows.T, sample.present
    if w is None:
        w = jnp.full(x.shape[1], spoil / jnp.asarray(sample.count, spoil.dtype))
        w = w if present is None else w * present
    else:
        w = over_heaviest(w)
        w = w / w.sum()
    return x if present is None else jnp.where((present | ~jnp.asarray(ok))[None], x, 0), w, bounds


def shares(sample: Sample) -> Array:
    """The weights as given back to the user, (..., n). They sum to 1."""
    w = on_host(sample.weights)
    w = np.ones(sample.rows.shape[:-1], sample.rows.dtype) if w is None else w
    return to_device(w / w.sum(-1, keepdims=True))


def _read_scales(scales: ArrayLike, n: int, weights: Numeric | None, dtype: np.dtype) -> Numeric:
    array = cast(numeric(scales, "scales"), dtype)
    if array.shape != (n,):
        raise ValueError(f"scales must have shape ({n},), one per row, not {array.shape}.")
    if count := count_present(lambda _, s: ~_is_width(s), array, weights):
        raise ValueError(f"scales must be finite and > 0, but {count} are not.")
    return array


def _is_width(scales: Numeric) -> Numeric:
    return (scales > 0) & (scales < np.inf)


def _spans_groups(xp: Any, groups: Numeric, present: Numeric) -> Numeric:
    return xp.where(present, groups, -1).max() > xp.where(present, groups, len(groups)).min()


def _is_allowed(xp: Any, rows: Numeric, by_order: bool) -> Numeric:
    return ~xp.isnan(rows) if by_order else xp.isfinite(rows)


def _count_bad_rows(rows: Numeric, weights: Numeric | None, by_order: bool) -> int | None:
    if inspect(lambda xp, x: _is_allowed(xp, x, by_order).all(), rows):
        return 0
    return count_present(lambda xp, x: ~_is_allowed(xp, x, by_order).all(1), rows, weights)
