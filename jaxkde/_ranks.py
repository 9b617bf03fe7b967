"""Comparing points with rows at the user's own precision, which may be finer than JAX's."""

import numpy as np

from jaxkde._arrays import Numeric, cast, widest


def share_up_to(points: np.ndarray, rows: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The ECDF of one column."""
    if weights is None:
        share = _count_up_to(points, np.sort(rows)) / len(rows)
    else:
        order = np.argsort(rows)
        running = np.cumsum(np.r_[0, weights[order]], dtype=float)
        share = running[_count_up_to(points, rows[order])] / running[-1]
    return np.where(np.isnan(points), np.nan, share)


def in_same_order(points: Numeric, rows: Numeric, dtype: np.dtype) -> tuple[Numeric, Numeric]:
    """Points (..., d) and rows (n, d) in `dtype`, such that each row ≤ point stays as it was.

    A JAX array is in `dtype` already. Beside one, rows are rounded up and points down.
    """
    if not (isinstance(points, np.ndarray) and isinstance(rows, np.ndarray)):
        return _rounded(points, dtype, -np.inf), _rounded(rows, dtype, np.inf)

    def ranks(values: np.ndarray) -> np.ndarray:
        counts = np.stack([_count_up_to(values[..., k], x) for k, x in enumerate(ordered)], -1)
        # Consecutive bit patterns are increasing floats, and there are more of them than 2²⁴.
        return np.where(np.isnan(values), np.nan, counts.astype(f"i{dtype.itemsize}").view(dtype))

    ordered = np.sort(rows.T)
    return ranks(points), ranks(rows)


def _count_up_to(points: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    dtype = widest(points, ordered)
    flat, counts = cast(points, dtype).ravel(), np.empty(points.size, int)
    order = np.argsort(flat)  # Searching in order is several times faster than at random.
    counts[order] = np.searchsorted(cast(ordered, dtype), flat[order], side="right")
    return counts.reshape(points.shape)


def _rounded(values: Numeric, dtype: np.dtype, toward: float) -> Numeric:
    nearest = cast(values, dtype)
    if not isinstance(values, np.ndarray) or values.dtype == dtype:
        return nearest
    exact = cast(values, widest(values, nearest))
    short = nearest < exact if toward > 0 else nearest > exact
    with np.errstate(over="ignore", under="ignore"):
        return np.where(short, np.nextafter(nearest, dtype.type(toward)), nearest)
