"""Moving mass between rows and a periodic lattice with B-splines, and undoing the blur of that.

Positions are in cells, with shape (d, rows). Order 2 is linear and order 3 quadratic.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# Polynomials in t, highest power first, with a column for each node that the spline touches.
_SPLINES = {2: [[-1, 1], [1, 0]], 3: [[0.5, -1, 0.5], [-1, 1, 0], [0.5, 0.5, 0]]}


def deposit(position: Array, w: Array, size: int, order: int) -> Array:
    """The rows' mass, as a table for `gather_table`. Tables of separate rows add.

    Each row adds one run of numbers to its cell, which is much faster than a scatter per corner.
    """
    cell, t = _locate(position, size, order)
    by_runs = functools.partial(_deposit_runs, cell, t, w, size, order)
    if (len(position), order) != (1, 2):
        return by_runs()

    def as_complex() -> Array:
        pair = jax.lax.complex(w * (1 - t[0]), w * t[0])
        table = jnp.zeros_like(pair, shape=size).at[cell[0]].add(pair, mode="promise_in_bounds")
        return jnp.stack([table.real, table.imag], -1)

    # A CPU adds one complex number twice as fast as a run of two. A GPU has no such atomic add.
    return jax.lax.platform_dependent(cpu=as_complex, default=by_runs)


def _deposit_runs(cell: Array, t: Array, w: Array, size: int, order: int) -> Array:
    d = len(cell)
    in_run = min(d, 2)  # A run over three axes would make the table too large.
    table = jnp.zeros_like(w, shape=(size**d, order**in_run))
    for offsets in np.split(_corners(d, order), order ** (d - in_run), axis=1):
        run = _product(
            [w[:, None], *(_share(t[k, :, None], offsets[k, None], order) for k in range(d))]
        )
        table = table.at[_flat(cell, offsets[:, 0], size)].add(run, mode="promise_in_bounds")
    return table


def gather_table(table: Array, d: int, size: int, order: int) -> Array:
    """The mass at each lattice node, with shape (size,)·d."""
    axes = tuple(range(d))[-2:]
    offsets = itertools.product(range(order), repeat=len(axes))
    parts = (jnp.roll(table[:, k].reshape((size,) * d), o, axes) for k, o in enumerate(offsets))
    return functools.reduce(jnp.add, parts)


def read(values: Array, position: Array, order: int) -> Array:
    """The spline with coefficients `values`, at each position."""
    cell, t = _locate(position, len(values), order)
    flat, corners = values.ravel(), _corners(len(position), order)[..., None]

    def terms(offsets: np.ndarray) -> Array:
        index = _flat(cell[:, None], offsets, len(values))
        found = flat.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        return (_product(_share(t[:, None], offsets, order)) * found).sum(0)

    # Corners taken one at a time fuse into one loop, but 27 of them are slow to compile.
    groups = np.split(corners, corners.shape[1] if len(position) < 3 else 1, axis=1)
    return functools.reduce(jnp.add, map(terms, groups))


def frequencies(d: int, size: int, dtype: Any) -> list[np.ndarray]:
    """Each axis's frequencies in radians per cell, shaped to broadcast over an `rfftn`."""
    cycles = [np.fft.fftfreq(size)] * (d - 1) + [np.fft.rfftfreq(size)]
    return [(2 * np.pi * c).astype(dtype) for c in np.meshgrid(*cycles, indexing="ij", sparse=True)]


def blur(omega: list[np.ndarray], order: int) -> Array:
    """The Fourier transform of the spline."""
    return _product([jnp.asarray(np.sinc(o / (2 * np.pi)) ** order) for o in omega])


def _locate(position: Array, size: int, order: int) -> tuple[Array, Array]:
    """The first node that each row's spline touches on each axis, and t in [0, 1) beyond it."""
    position = position - (order - 2) / 2
    first = jnp.floor(position)
    wrapped = first - size * jnp.floor((first + 0.5) * (1 / size))
    return jnp.clip(wrapped.astype(jnp.int32), 0, size - 1), position - first


def _corners(d: int, order: int) -> np.ndarray:
    return np.indices((order,) * d, np.int32).reshape(d, -1)


def _share(t: Array, offset: np.ndarray, order: int) -> Array:
    """The spline's share for the node `offset` past the first."""
    coefficients = np.array(_SPLINES[order], t.dtype)[:, offset]
    return functools.reduce(lambda value, c: value * t + c, coefficients)


def _flat(cell: Array, offset: Any, size: int) -> Array:
    index = jnp.zeros_like(cell[0])
    for node, step in zip(cell, offset, strict=True):
        index = index * size + jnp.where(node + step < size, node + step, node + step - size)
    return index


def _product(factors: Any) -> Array:
    return functools.reduce(jnp.multiply, factors)
