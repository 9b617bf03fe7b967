"""Sums and extremes over single rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._numerics import chunks, devices


def over_rows(
    term: Callable[[Array, Array, Any], Any], x: Array, w: Array | None, shared: Any, cost: int = 0
) -> Any:
    """Σ term(columns, weights, shared) over chunks of rows, where one call has overhead `cost`.

    Chunks bound the memory, and keep a float32 cell from being added to until it stops counting.
    """

    def local(rows: tuple[Array, Array | None], shared: Any) -> tuple[Any, None]:
        x, w = rows
        n = x.shape[1]
        count = -(-n // max(2**16, min(cost, 2**20)))
        size = -(-n // count)
        if count == 1:  # No loop to compile.
            return term(x, jnp.ones_like(x[0]) if w is None else w, shared), None

        by_row = x.T  # Outside the loop, so that it cancels a transpose by the caller.

        def chunk(first: Array) -> Any:
            # Slices in place of a padded copy: the last one overlaps, and its repeats weigh 0.
            start = jnp.minimum(first, n - size)
            mass = 1 if w is None else jax.lax.dynamic_slice_in_dim(w, start, size)
            mass = jnp.where(jnp.arange(size) >= first - start, mass, 0).astype(x.dtype)
            return term(jax.lax.dynamic_slice_in_dim(by_row, start, size).T, mass, shared)

        return chunks.total(chunk, size * jnp.arange(count)), None

    if w is None and x.shape[1] % devices.count():
        w = jnp.ones_like(x[0])  # So that padding weighs nothing.
    return devices.on_shards(local, (x, w), shared)[0]


def extent(x: Array, w: Array | None) -> tuple[Array, Array]:
    """The least and greatest value in each column, among rows that are present.

    `w` has shape (n,), or (d, n) to pick other rows for each column.
    """
    x = stop_gradient(x)
    if w is None:
        return x.min(1), x.max(1)
    present = jnp.atleast_2d(w > 0)
    return jnp.where(present, x, jnp.inf).min(1), jnp.where(present, x, -jnp.inf).max(1)


def common_offset(x: Array, w: Array) -> Array:
    """The point of the data's bounding box nearest zero, with shape (d, 1).

    Subtracting it before whitening removes a common offset. Unlike the mean, no outlier can make
    it cost any row a digit.
    """
    return jnp.clip(0, *extent(x, w))[:, None]
