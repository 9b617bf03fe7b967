"""Moving mass between rows and a periodic lattice with B-splines, and undoing the blur of that.

Positions are in cells, with shape (d, rows). Order 2 is linear and order 3 quadratic.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._numerics.platforms import by_platform

# Polynomials in t, highest power first, with a column for each node that the spline touches.
_SPLINES = {2: [[-1, 1], [1, 0]], 3: [[0.5, -1, 0.5], [-1, 1, 0], [0.5, 0.5, 0]]}


def deposit(position: Array, w: Array, size: int, order: int) -> Array:
    """The rows' mass on a lattice with a margin, which `wrap` removes. Those of separate rows add.

    Each row adds one block of numbers, which is much faster than a scatter for each corner.
    """
    d, (cell, t) = len(position), _locate(position, size, order)

    def in_blocks() -> Array:
        block, axes = w, tuple(range(d))
        for k in axes:
            shares = _share(t[k, :, None], np.arange(order)[None], order)
            block = block[..., None] * shares.reshape(len(w), *[1] * k, order)
        layout = jax.lax.ScatterDimensionNumbers(tuple(range(1, d + 1)), (), axes)
        blank = jnp.zeros_like(block, shape=(size + order - 1,) * d)
        return jax.lax.scatter_add(blank, cell.T, block, layout, mode="promise_in_bounds")

    def as_complex() -> Array:
        pair = jax.lax.complex(w * (1 - t[0]), w * t[0])
        sums = jnp.zeros_like(pair, shape=size + 1).at[cell[0]].add(pair, mode="promise_in_bounds")
        return sums.real + jnp.roll(sums.imag, 1)

    if (d, order) != (1, 2):
        return in_blocks()
    # A CPU adds one complex number twice as fast as a block of two. A GPU has no such atomic add.
    return by_platform(cpu=as_complex, gpu=in_blocks)


def overhead(d: int, size: int, order: int) -> int:
    """What a `deposit` costs whatever its rows, as a number of rows."""
    return size**d // order**d


def wrap(mass: Array, size: int) -> Array:
    """The mass at each node, with shape (size,)·d. Each margin goes to the start of its axis."""
    for axis in range(mass.ndim):
        body, margin = jnp.split(mass, [size], axis)
        widths = [(0, size - margin.shape[k] if k == axis else 0) for k in range(mass.ndim)]
        mass = body + jnp.pad(margin, widths)
    return mass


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
