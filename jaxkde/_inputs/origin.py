"""Choosing the origin that rows are measured from, before they are rounded to float32."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._inputs.arrays import cast, would_round
from jaxkde._inputs.weights import draw_rows
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import Numeric, is_traced

# A column is centred if it lies this many interquartile ranges from zero.
_FAR_FROM_ZERO = 16
_DRAWS = 1024
_LOW_BITS = 2**12 - 1  # Without these, an integer fits in a float of its own size.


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


@compiled("dtype")
def origin_of_integers(rows: Array, weights: Array | None, *, dtype: np.dtype) -> Array:
    """For rows that NumPy cannot read: a column's median, where the dtype skips integers there."""
    some = slice(None, None, len(rows) // _DRAWS + 1)
    present = True if weights is None else weights[some, None] > 0
    median = jnp.nanmedian(jnp.where(present, rows[some].astype(dtype), jnp.nan), 0)
    leading = jnp.where(jnp.abs(median) * jnp.finfo(dtype).eps > 1, median, 0)
    return jnp.stack([leading, 0 * leading])


def in_two_floats(values: Numeric, dtype: np.dtype) -> tuple[Numeric, Numeric | None]:
    """The values in `dtype`; and what that leaves out, where it can be known."""
    if would_round(values, dtype):
        low = values & _LOW_BITS
        return (values - low).astype(dtype), low.astype(dtype)
    leading = cast(values, dtype)
    if not isinstance(values, np.ndarray) or values.dtype == dtype:
        return leading, None
    with np.errstate(invalid="ignore"):
        return leading, cast(np.where(np.isfinite(leading), values - leading, 0), dtype)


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
