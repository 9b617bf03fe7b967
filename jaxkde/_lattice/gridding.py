"""Σ wᵢ exp(−|point − rowᵢ|²/2) in linear time, by Gaussian gridding, with a bound on its error.

A Gaussian is the convolution of three narrower ones. The first spreads each row onto a lattice, the
second smooths the lattice, and the third reads it at each point. Every term is positive, so the
error is relative, where an FFT's is a share of the peak.

Rows and points are columns (d, n), in bandwidths. The nodes are at whole multiples of a step.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._numerics import chunks, devices
from jaxkde._numerics.lanes import cond_any


class Design(NamedTuple):
    """On each axis, a pair r apart is off by at most aliasing·exp(−r²/2) + leakage·exp(−r²/4)."""

    step: float  # It has few bits, so that a node's place is exact.
    variance: float  # Of the first and third Gaussians,
    width: int  # which are cut off to a stencil of so many nodes a side.
    aliasing: float
    leakage: float
    tolerance: float  # The relative error that is accepted. It leaves room for rounding.


_DESIGNS = {
    4: Design(7 / 16, 0.155, 10, 6e-6, 1.8e-6, 8e-5),
    8: Design(5 / 16, 0.15, 20, 4e-11, 4e-13, 8e-10),
}
# The second Gaussian reaches at least so many nodes. Beyond, a term is under this.
_BAND, _NEGLIGIBLE = 32, 1e-20
# Rows are added to a blank lattice so many at a time, since equal terms all round the same way.
_CHUNK = {1: 2**11, 2: 2**13, 3: 2**14}
_READ = 2**20  # Nodes at a time, which stay in the cache.


def design_for(dtype: Any) -> Design:
    return _DESIGNS[np.dtype(dtype).itemsize]


class Lattice(NamedTuple):
    origin: Array  # (d,): the first node, in steps.
    sums: Array
    # Σ wᵢ exp(−r²/4), between nearest nodes. A row beyond the lattice counts at its edge, and so
    # heavily that its whole term is taken as error.
    envelope: Array
    mass: Array
    cumulative: bool


def smooth(u: Array, w: Array, origin: Array, size: int, *, cumulative: bool) -> Lattice:
    """The lattice of `size` nodes a side. If `cumulative`, its sums are Σ wᵢ Φ(point − rowᵢ)."""
    design, d = design_for(u.dtype), len(u)
    axes, shape = tuple(range(d)), (size,) * d
    layout = jax.lax.ScatterDimensionNumbers(tuple(range(1, d + 1)), (), axes)

    def local(rows: tuple[Array, Array], origin: Array) -> tuple[Any, None]:
        def spread(rows: tuple[Array, Array]) -> Array:
            (u, w), nothing = rows, jnp.zeros(shape, origin.dtype)
            first, inside = _locate(u, origin, size)
            w = jnp.where(inside, w, 0)

            def scatter() -> Array:
                block = _stencils(u, w, first, inside, origin)
                return jax.lax.scatter_add(nothing, first.T, block, layout, mode="clip")

            return cond_any((w != 0).any(), scatter, nothing)

        u, w = stop_gradient(rows)
        heights = jnp.where(_locate(u, origin, size)[1], w, _as_error(w, d))
        nearest = jnp.zeros(size**d, u.dtype).at[_nearest(u, origin, size)].add(heights)
        return (chunks.total(spread, chunks.split(rows, -(-len(w) // _CHUNK[d]))), nearest), None

    (mass, nearest), _ = devices.on_shards(local, (u, w), origin)
    gaps = design.step * (np.arange(_BAND) - np.arange(-_BAND, 2 * _BAND)[:, None])
    rest = 1 - 2 * design.variance
    if cumulative:
        before = ~_locate(u, origin, size)[1] & (u[0] < (origin[0] + size / 2) * design.step)
        blocks = jnp.cumsum(mass.reshape(-1, _BAND).sum(1))
        passed = jnp.pad(blocks[:-2], (2, 0)) + jnp.where(before, w, 0).sum()
        sums = _convolve(
            mass, np.vectorize(math.erfc)(-gaps / math.sqrt(2 * rest)) / 2
        ) + jnp.repeat(passed, _BAND)
    else:
        sums = _convolve(mass, np.exp(-(gaps**2) / (2 * rest)) / math.sqrt(rest))
    envelope = _convolve(nearest.reshape(shape), np.exp(-(gaps**2) / 4))
    return Lattice(origin, sums, envelope, w.sum(), cumulative)


def read(lattice: Lattice, v: Array) -> Array:
    """(2, m): the sum at each point, and a bound on its error."""
    design, d, size, origin = design_for(v.dtype), len(v), len(lattice.sums), lattice.origin
    stencil, inner = (design.width,) * d, tuple(range(1, d + 1))
    layout = jax.lax.GatherDimensionNumbers(inner, (), tuple(range(d)))

    def local(v: Array, shared: tuple[Array, Array]) -> tuple[None, Array]:
        def gather(v: Array) -> Array:
            sums, origin = shared
            first, inside = _locate(v, origin, size)
            block = jax.lax.gather(sums, first.T, layout, stencil, mode="clip")
            return (block * _stencils(v, jnp.ones_like(v[0]), first, inside, origin)).sum(inner)

        pieces = chunks.split(v, -(-v.shape[1] // max(_READ // design.width**d, 128)))
        return None, chunks.join(chunks.each(gather, pieces), v.shape[1])

    sums = devices.on_shards(local, v, (lattice.sums, origin))[1][: v.shape[1]]
    inside, envelope = _locate(v, origin, size)[1], lattice.envelope.ravel()
    past = lattice.cumulative & (v[0] > (origin[0] + size / 2) * design.step)
    sums = jnp.where(inside, sums, jnp.where(past, lattice.mass, 0))
    envelope = envelope[_nearest(stop_gradient(v), origin, size)]
    leaked = design.leakage * jnp.where(inside, envelope, _as_error(envelope, d))
    error = d * (design.aliasing * sums + leaked) + _NEGLIGIBLE * lattice.mass
    return jnp.stack([sums, stop_gradient(error)])


def _as_error(w: Array, d: int) -> Array:
    """The weight in the envelope whose leakage is twice a whole term of weight w."""
    return w * (2 / (d * design_for(w.dtype).leakage))


def _locate(u: Array, origin: Array, size: int) -> tuple[Array, Array]:
    """The first node of each stencil, and whether the lattice holds all of it."""
    design = design_for(u.dtype)
    first = jnp.floor(stop_gradient(u) / design.step) - (design.width // 2 - 1) - origin[:, None]
    inside = ((first >= 0) & (first <= size - design.width)).all(0)
    return jnp.where(inside[None], first, 0).astype(jnp.int32), inside


def _stencils(u: Array, w: Array, first: Array, inside: Array, origin: Array) -> Array:
    """(n, width, ...): the weights, each shared among its nodes."""
    step, variance, width = design_for(u.dtype)[:3]
    start = jnp.where(inside[None], (first.astype(u.dtype) + origin[:, None]) * step - u, 0)
    gaps = start[..., None] + (step * np.arange(width)).astype(u.dtype)[None, None]
    sides = jnp.exp(gaps**2 * (-0.5 / variance)) * (step / math.sqrt(2 * math.pi * variance))
    for k, side in enumerate(sides):
        w = w[..., None] * side.reshape(len(side), *[1] * k, width)
    return w


def _nearest(u: Array, origin: Array, size: int) -> Array:
    node = jnp.floor(u / design_for(u.dtype).step + 0.5) - origin[:, None]
    node = jnp.clip(node, 0, size - 1).astype(jnp.int32)
    return functools.reduce(lambda flat, index: flat * size + index, node)


def _convolve(lattice: Array, band: np.ndarray) -> Array:
    """Along each axis in turn. `band` takes three blocks of nodes to the middle one."""
    shape = lattice.shape
    for _ in shape:
        blocks = jnp.pad(lattice.reshape(-1, shape[0] // _BAND, _BAND), [(0, 0), (1, 1), (0, 0)])
        near = jnp.concatenate([blocks[:, :-2], blocks[:, 1:-1], blocks[:, 2:]], -1)
        smoothed = jnp.matmul(
            near.reshape(-1, 3 * _BAND), band.astype(near.dtype), precision="highest"
        )
        lattice = smoothed.reshape(-1, shape[0]).T
    return lattice.reshape(shape)
