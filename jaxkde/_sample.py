"""Data and weights: checked once on the way in, and tidied inside each compiled function."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._arrays import (
    ArrayLike,
    Numeric,
    cast,
    float_dtype,
    inspect,
    is_traced,
    numeric,
    poison,
    promote,
)
from jaxkde._bounds import Bounds, read_bounds
from jaxkde._frame import Frame, choose_origin, labels
from jaxkde._pytrees import pytree


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Sample:
    """The user's data, relative to the origin of its `Frame`."""

    rows: Numeric  # (n, d)
    weights: Numeric | None  # (n,), at any scale, and already multiplied by any counts
    bounds: Bounds | None
    counts: Numeric | None = None  # (n,): how many observations each row stands for

    @property
    def bounded(self) -> tuple[int, ...]:
        return self.bounds.columns if self.bounds else ()


def read_sample(
    data: ArrayLike,
    weights: ArrayLike | None,
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    counts: ArrayLike | None = None,
) -> tuple[Sample, Frame]:
    values = numeric(data, "data")
    if values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise ValueError(
            f"data must have shape (n,) or (n, d), a row per observation, not {values.shape}."
        )
    if len(values) == 0:
        raise ValueError("data has no rows; a density needs at least one observation.")
    rows = values[:, None] if values.ndim == 1 else values
    dtype, mass = float_dtype(rows), None
    if weights is not None:
        mass = numeric(weights, "weights")
        dtype = promote(dtype, weights, mass)
        mass = _checked_weights(mass, len(rows), dtype)
    if counts is not None:
        counts = _checked_counts(numeric(counts, "counts"), len(rows), dtype)
        mass = _checked_weights(counts if mass is None else counts * mass, len(rows), dtype)

    origin = np.zeros((2, rows.shape[1]), dtype)
    if isinstance(rows, np.ndarray):
        origin = choose_origin(rows, mass, dtype)
    frame = Frame(origin, values.shape[1:], labels(data))
    moved = frame.relative(rows, dtype)
    if _count_bad_rows(moved, mass):
        if count := _count_bad_rows(rows, mass):
            raise ValueError(
                f"data has NaN or inf in {count} of its {len(rows)} rows; "
                "drop those rows or give them weight 0."
            )
        raise ValueError(f"data is too large for {dtype}; rescale it or enable jax_enable_x64.")
    box = read_bounds(bounds, frame, rows)
    if box and (count := _count_outside(moved, mass, box)):
        raise ValueError(
            f"{count} of the {len(rows)} rows of data lie outside the bounds; "
            "drop those rows or widen the bounds."
        )
    return Sample(moved, mass, box, counts), frame


def check_two_rows(sample: Sample, purpose: str) -> None:
    present = len(sample.rows)
    if sample.weights is not None and not is_traced(sample.weights):
        present = inspect(lambda xp, w: xp.count_nonzero(w), sample.weights)
    if present < 2:
        raise ValueError(f"{purpose} leaves one row out, so it needs two rows of positive weight.")


def is_sound(sample: Sample, least: int) -> Array:
    """The traced counterpart of the checks in `read_sample`, with at least `least` rows present."""
    rows, weights, bounds = sample.rows, sample.weights, sample.bounds
    ok = bounds is None or (bounds.low < bounds.high).all()
    if weights is None:
        return ok & jnp.isfinite(rows).all() & (bounds is None or bounds.contain(rows.T).all())
    present = weights != 0
    fine = jnp.isfinite(rows).all(1) & jnp.isfinite(weights) & (weights > 0)
    fine &= bounds is None or bounds.contain(rows.T)
    return ok & (fine | ~present).all() & (present.sum() >= least)


def clean(
    sample: Sample, ok: Array | bool = True, dtype: np.dtype | None = None
) -> tuple[Array, Array, Bounds | None]:
    """Columns (d, n) with absent rows zeroed, weights that sum to 1, and bounds. NaN if not ok."""
    spoil = poison(ok, dtype or sample.rows.dtype)
    spoilt = jax.tree.map(lambda array: array * spoil, sample)
    x, w = spoilt.rows.T, spoilt.weights
    if w is None:
        return x, jnp.full(x.shape[1], spoil / float(x.shape[1])), spoilt.bounds
    present = w != 0
    w = jnp.where(present, w, 0) / jax.lax.stop_gradient(w.max())
    return jnp.where(present[None], x, 0), w / w.sum(), spoilt.bounds


def mass_of_others(weights: Array) -> Array:
    """1 − w, summed afresh for the one row that may be heavy enough for it to cancel."""
    heavy = weights > 0.75
    return jnp.where(heavy, jnp.where(heavy, 0, weights).sum(), 1 - weights)


def _checked_weights(weights: Numeric, n: int, dtype: np.dtype) -> Numeric:
    if weights.shape != (n,):
        raise ValueError(f"weights must have shape ({n},), one per row, not {weights.shape}.")
    if count := inspect(lambda xp, w: xp.sum(~xp.isfinite(w) | (w < 0)), weights):
        raise ValueError(f"weights must be finite and >= 0, but {count} are negative, NaN or inf.")
    if inspect(lambda xp, w: xp.all(w == 0), weights):
        raise ValueError("weights are all zero; give at least one row a positive weight.")
    if isinstance(weights, np.ndarray):
        weights = weights / weights.max().astype(np.float64)  # Before 1e±60 meets float32.
    return cast(weights, dtype)


def _checked_counts(counts: Numeric, n: int, dtype: np.dtype) -> Numeric:
    if counts.shape != (n,):
        raise ValueError(f"counts must have shape ({n},), one per row, not {counts.shape}.")

    def is_whole(xp: Any, counts: Numeric) -> Numeric:
        return xp.isfinite(counts) & (counts >= 0) & (counts == xp.floor(counts))

    if is_traced(counts):
        return cast(counts, dtype) * poison(is_whole(jnp, counts), dtype)
    if bad := inspect(lambda xp, c: xp.sum(~is_whole(xp, c)), counts):
        raise ValueError(
            f"counts must be whole numbers >= 0, but {bad} are not; pass fractions as weights."
        )
    if inspect(lambda xp, c: xp.all(c == 0), counts):
        raise ValueError("counts are all zero; give at least one row a positive count.")
    return cast(counts, dtype)


def _count_bad_rows(rows: Numeric, weights: Numeric | None) -> int | None:
    if inspect(lambda xp, x: xp.isfinite(x).all(), rows):
        return 0
    if weights is None:
        return inspect(lambda xp, x: xp.sum(~xp.isfinite(x).all(1)), rows)
    return inspect(lambda xp, x, w: xp.sum(~xp.isfinite(x).all(1) & (w > 0)), rows, weights)


def _count_outside(rows: Numeric, weights: Numeric | None, box: Bounds) -> int | None:
    def count(xp: Any, x: Numeric, low: Numeric, high: Numeric, *w: Numeric) -> Numeric:
        outside = ~Bounds(low, high, box.columns).contain(x.T)
        return xp.sum(outside & (w[0] > 0) if w else outside)

    return inspect(count, rows, box.low, box.high, *[] if weights is None else [weights])
