"""Sums and extremes over single rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import dynamic_slice_in_dim, stop_gradient

from jaxkde._numerics import chunks, devices

# The rows in a chunk. A CPU keeps the least in its cache, and the most in memory that it reuses.
_LEAST, _MOST = 2**16, 2**20


def over_rows(
    term: Callable[[Array, Array, Any], Any],
    x: Array,
    w: Array | None,
    shared: Any,
    cost: int = 0,
    *,
    transposed: bool = False,
) -> Any:
    """Σ term(columns, weights, shared) over chunks of rows, where one call has overhead `cost`.

    Chunks bound the memory, and keep a float32 cell from being added to until it stops counting.
    `transposed` says that `x` is a view of an (n, d) array, which is then sliced and not copied.
    """

    def local(rows: tuple[Array, Array | None], shared: Any) -> tuple[Any, None]:
        x, w = rows
        n = x.shape[1]
        count = -(-n // max(_LEAST, min(cost, _MOST)))
        size = -(-n // count)
        if count == 1:  # No loop to compile.
            return term(x, jnp.ones_like(x[0]) if w is None else w, shared), None
        stored = x.T if transposed else x

        def chunk(first: Array) -> Any:
            # Slices in place of a padded copy: the last one overlaps, and its repeats weigh 0.
            start = jnp.minimum(first, n - size)
            mass = 1 if w is None else dynamic_slice_in_dim(w, start, size)
            mass = jnp.where(jnp.arange(size) >= first - start, mass, 0).astype(x.dtype)
            part = dynamic_slice_in_dim(stored, start, size, 0 if transposed else 1)
            return term(part.T if transposed else part, mass, shared)

        return chunks.total(chunk, size * jnp.arange(count)), None

    if w is None and x.shape[1] % devices.count():
        w = jnp.ones_like(x[0])  # So that padding weighs nothing.
    return devices.on_shards(local, (x, w), shared)[0]


def extent(x: Array, w: Array | None) -> tuple[Array, Array]:
    """The least and greatest value in each column, among rows that are present.

    `w` has shape (n,), or (d, n) to pick other rows for each column.
    """
    x, w = stop_gradient((x, w))
    if w is None:
        return x.min(1), x.max(1)
    if x.shape[1] <= 2 * _MOST or devices.count() > 1:
        present = jnp.atleast_2d(w > 0)
        return jnp.where(present, x, jnp.inf).min(1), jnp.where(present, x, -jnp.inf).max(1)

    def chunk(start: Array) -> tuple[Array, Array]:  # A CPU copies what it masks.
        return extent(*(dynamic_slice_in_dim(a, start, _MOST // 2, a.ndim - 1) for a in (x, w)))

    least, most = jax.lax.map(chunk, jnp.arange(0, x.shape[1], _MOST // 2))
    return least.min(0), most.max(0)


def common_offset(x: Array, w: Array) -> Array:
    """The point of the data's bounding box nearest zero, with shape (d, 1).

    Subtracting it before whitening removes a common offset. Unlike the mean, no outlier can make
    it cost any row a digit.
    """
    return jnp.clip(0, *extent(x, w))[:, None]
