"""Comparing points with rows at the user's own precision, which may be finer than JAX's."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._inputs.arrays import cast, widest, would_round
from jaxkde._numerics.tracing import Numeric

# float64s that differ by less than this share are one value, reached by different arithmetic.
DUST = 2.0**-48


def share_up_to(points: np.ndarray, rows: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """The ECDF of one column."""
    if weights is None:
        share = _count_up_to(points, np.sort(rows)) / len(rows)
    else:
        order = np.argsort(rows)
        running = np.cumsum(np.r_[0, weights[order]], dtype=float)
        share = running[_count_up_to(points, rows[order])] / running[-1]
    return np.where(np.isnan(points), np.nan, share)


def to_common_precision(points: Numeric, rows: Numeric, dtype: np.dtype) -> tuple[Numeric, Numeric]:
    """Where points (..., d) or rows (n, d) are already rounded to `dtype`, the others are too.

    So 0.1 still ties with its float32. But rows that would be merged with each other, and values
    that would lose more than their last digit, are rounded in the direction that keeps their order.
    """
    if whole := [array.dtype for array in (points, rows) if would_round(array, dtype)]:
        return _ranks_of_integers(points, rows, whole[-1], dtype)
    if all(isinstance(array, np.ndarray) and array.dtype != dtype for array in (points, rows)):
        return points, rows
    return _rounded(points, dtype, -np.inf), _rounded(rows, dtype, np.inf, apart=True)


def as_ranks(points: Numeric, rows: Numeric, dtype: np.dtype) -> tuple[Numeric, Numeric]:
    """Stand-ins in `dtype` for points and rows, such that each row ≤ point stays as it was."""
    if points.dtype == rows.dtype == dtype:
        return points, rows

    def ranks(values: np.ndarray) -> np.ndarray:
        counts = np.stack([_count_up_to(values[..., k], x) for k, x in enumerate(ordered)], -1)
        # Consecutive bit patterns are increasing floats, and there are more of them than 2²⁴.
        return np.where(np.isnan(values), np.nan, counts.astype(f"i{dtype.itemsize}").view(dtype))

    ordered = np.sort(rows.T)
    return ranks(points), ranks(rows)


def _ranks_of_integers(
    points: Numeric, rows: Numeric, kind: np.dtype, dtype: np.dtype
) -> tuple[Array, Array]:
    """Where either is traced integers of this `kind`. Then row ≤ point just if ⌈row⌉ ≤ ⌊point⌋."""
    least, most = (kind.type(end) for end in (np.iinfo(kind).min, np.iinfo(kind).max))

    def whole(values: Numeric, rounding: str) -> Array:
        """A cast would wrap what is out of range."""
        xp = np if isinstance(values, np.ndarray) else jnp
        near = cast(values, dtype)
        with np.errstate(invalid="ignore"):
            exact = getattr(xp, rounding)(values).astype(kind)
        return jnp.where(near < float(least), least, jnp.where(near >= float(most), most, exact))

    def ranks(integers: Array, values: Numeric) -> Array:
        count = jax.vmap(lambda x, y: jnp.searchsorted(x, y, side="right"), -1, -1)
        return jnp.where(values != values, jnp.nan, count(ordered, integers).astype(dtype))

    y, x = whole(points, "floor"), whole(rows, "ceil")
    ordered = jnp.sort(x, 0)
    return jnp.where(cast(points, dtype) < float(least), 0, ranks(y, points)), ranks(x, rows)


def _count_up_to(points: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    dtype = widest(points, ordered)
    flat, counts = cast(points, dtype).ravel(), np.empty(points.size, int)
    order = np.argsort(flat)  # Searching in order is several times faster than at random.
    counts[order] = np.searchsorted(cast(ordered, dtype), flat[order], side="right")
    return counts.reshape(points.shape)


def _rounded(values: Numeric, dtype: np.dtype, toward: float, *, apart: bool = False) -> Numeric:
    nearest = cast(values, dtype)
    if not isinstance(values, np.ndarray) or values.dtype == dtype:
        return nearest
    exact = cast(values, widest(values, nearest))
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        ties = np.abs(nearest - exact) <= np.finfo(dtype).eps * np.abs(exact)
        ties &= values.dtype.kind == "f"
        if apart:
            ties &= ~np.stack(
                [_is_merged(*pair) for pair in zip(exact.T, nearest.T, strict=True)], 1
            )
        short = nearest < exact if toward > 0 else nearest > exact
        return np.where(short & ~ties, np.nextafter(nearest, dtype.type(toward)), nearest)


def _is_merged(exact: np.ndarray, nearest: np.ndarray) -> np.ndarray:
    """Whether another value rounds to the same float as each."""
    _, first, group = np.unique(nearest, return_index=True, return_inverse=True)
    differs = np.abs(exact - exact[first][group]) > DUST * np.abs(exact)
    return (np.bincount(group, differs) > 0)[group]
