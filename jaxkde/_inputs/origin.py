"""Choosing the origin that rows are measured from, before they are rounded to float32."""

import numpy as np

from jaxkde._inputs.arrays import cast
from jaxkde._inputs.weights import draw_rows
from jaxkde._numerics.tracing import Numeric, is_traced

# A column is centred if it lies this many interquartile ranges from zero.
_FAR_FROM_ZERO = 16
_DRAWS = 1024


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
