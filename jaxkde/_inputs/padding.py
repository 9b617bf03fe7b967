"""Standard sizes for eager calls, so that a few compiled programs serve inputs of every size.

A program is compiled for one shape, and holds memory maps until the process ends. So rows are
padded with absent ones and points with copies, and results are cut back. Under `jit` the caller
chooses the shapes, and nothing is padded.

Work is counted in pairs: the cost of one Gaussian term, about a third of a nanosecond on a CPU.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._inputs.arrays import grown_copy, on_host, to_device
from jaxkde._inputs.sample import Sample
from jaxkde._numerics.devices import has_mesh
from jaxkde._numerics.platforms import is_cpu, tile_side
from jaxkde._numerics.tracing import Numeric, constant, is_staged, is_traced

# Padding may add this much work to any call, or this share to a call of any size.
_FREE, _SHARE = 2**23, 0.1
# Where it is free, sizes go up in these steps and then by doubling.
_SMALL_SIZES = (1, 16, 64, 256)
_FEWEST_ROWS = 512
# Points are taken in blocks of about this much work, and so many that nearby ones can share tiles.
_BLOCK_WORK, _TILES_OF_A_BLOCK = 2**33, 64

# A fitted density pads its rows once, and not on every call.
_padded: weakref.WeakKeyDictionary[Sample, Sample] = weakref.WeakKeyDictionary()


def standard_size(size: int, cost: float, inputs: Any, *, axes: int = 2, least: int = 1) -> int:
    """The roundest size that `size` can be padded to, where each item added costs `cost`.

    The call's work is a product over so many padded `axes`, and `inputs` are its arrays.
    """
    if size == 0 or not _can_pad(inputs):
        return size
    # Under `vmap` the work is multiplied by a number of lanes that cannot be seen from here.
    spare = max(size * _SHARE / axes, 0 if is_traced(constant(inputs)) else _FREE / cost)
    least = max(size, least)
    step = next((s for s in _SMALL_SIZES if s >= least), 1 << (least - 1).bit_length())
    while -size % step > spare:
        step //= 2
    return size + -size % step


def standard_shape(shape: Sequence[int], cost: float, inputs: Any) -> tuple[int, ...]:
    """`standard_size` for each axis of a grid, where a node costs `cost`."""
    sizes = list(shape)
    for k, size in enumerate(shape):
        slab = cost * math.prod(sizes) / size
        sizes[k] = standard_size(size, slab, inputs, axes=2 * len(shape))
    return tuple(sizes)


def pad_rows(sample: Sample, cost: float, others: Any = None) -> Sample:
    """The sample at a standard size, where a row costs `cost`. `others` are the call's arrays."""
    n, inputs = len(sample.rows), (sample, others)
    size = standard_size(n, cost, inputs, least=_FEWEST_ROWS)
    if size == n and (is_traced(inputs) or not _can_pad(inputs)):
        return sample
    if (known := _padded.get(sample)) is not None and len(known.rows) == size:
        return known

    def grown(array: Numeric | None, fill: float) -> Numeric | None:
        return None if array is None else pad(array, (size,), fill)

    padded = dataclasses.replace(
        sample,
        rows=grown(sample.rows, np.nan),
        weights=grown(sample.weights, 0),
        log_weights=grown(sample.log_weights, -np.inf),
        counts=grown(sample.counts, 0),
        groups=grown(sample.groups, 0),
        scales=grown(sample.scales, 1),
        size=np.int32(n) if sample.weights is None else None,
    )
    if not is_traced(sample):
        padded = _padded[sample] = jax.device_put(padded)
    return padded


def at_points(
    function: Callable[[Any], Any],
    points: Any,
    shape: tuple[int, ...],
    cost: float,
    others: Any = None,
    *,
    together: bool = False,
) -> Any:
    """`function(points)`, where the leading axes of each array in both have this `shape`.

    A point costs `cost`. Unless the points must be seen `together`, long work goes in blocks.
    """
    m, inputs = math.prod(shape), (points, others)
    if m <= 1 or not _can_pad(inputs):
        return function(points)
    whole = together or is_traced(inputs)
    least = _TILES_OF_A_BLOCK * tile_side(is_cpu())
    blocks = 1 if whole else max(1, int(min(m * cost / _BLOCK_WORK, m / least)))
    size = standard_size(-(-m // blocks), cost * blocks, inputs)
    if size == m and is_traced(inputs):
        return function(points)
    flat = jax.tree.map(lambda x: on_host(x).reshape(m, *x.shape[len(shape) :]), points)

    def block(start: int) -> Any:
        return function(jax.tree.map(lambda x: pad(x[start : start + size], (size,)), flat))

    def joined(*parts: Array) -> Array:
        arrays = [on_host(part) for part in parts]
        xp = np if isinstance(arrays[0], np.ndarray) else jnp
        return _reshaped(xp.concatenate(arrays) if len(arrays) > 1 else arrays[0], shape)

    return jax.tree.map(joined, *map(block, range(0, m, size)))


def draws(
    function: Callable[[int], Array], shape: tuple[int, ...], cost: float, inputs: Any
) -> Array:
    """Draws of this shape, from `function(count)`."""
    m = math.prod(shape)
    return _reshaped(on_host(function(standard_size(m, cost, inputs))), shape)


def pad(array: Numeric, sizes: tuple[int, ...], fill: float | None = None) -> Numeric:
    """The array with its leading axes grown to `sizes`, by `fill` or by repeating its last row."""
    shape = (*sizes, *array.shape[len(sizes) :])
    if shape == array.shape:
        return array
    array = on_host(array)
    if isinstance(array, np.ndarray):
        return grown_copy(array, shape, array[-1] if fill is None else fill)
    return _program(_pad_on_device, array.shape, sizes, fill)(array)


def trim(array: Numeric, sizes: tuple[int, ...]) -> Array:
    """The inverse of `pad`."""
    return array if array.shape[: len(sizes)] == sizes else _cut(on_host(array), sizes, sizes)


def _reshaped(results: Numeric, shape: tuple[int, ...]) -> Array:
    return _cut(results, (math.prod(shape),), shape)


def _cut(array: Numeric, sizes: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    if isinstance(array, np.ndarray):
        return to_device(_corner(array, sizes, shape))
    return _program(_corner, array.shape, sizes, shape)(array)


def _corner(array: Numeric, sizes: tuple[int, ...], shape: tuple[int, ...]) -> Numeric:
    return array[tuple(map(slice, sizes))].reshape(shape + array.shape[len(sizes) :])


def _pad_on_device(array: Array, sizes: tuple[int, ...], fill: float | None) -> Array:
    for axis, size in enumerate(sizes):
        extra = (*array.shape[:axis], size - array.shape[axis], *array.shape[axis + 1 :])
        more = array[-1:] if fill is None else jnp.array(fill, array.dtype)
        array = jnp.concatenate([array, jnp.broadcast_to(more, extra)], axis)
    return array


@functools.lru_cache(maxsize=64)
def _program(function: Callable[..., Array], shape: tuple[int, ...], *static: Any) -> Any:
    """A small program for arrays of one shape. It is released when it leaves this cache."""
    return jax.jit(lambda array: function(array, *static))


def _can_pad(inputs: Any) -> bool:
    """Padding would undo any sharding of the rows, and its NaN would set off `jax_debug_nans`."""
    arrays = [x for x in jax.tree.leaves(inputs) if isinstance(x, Array) and not is_traced(x)]
    sharded = any(len(array.devices()) > 1 for array in arrays)
    return not (jax.debug_nans.value or sharded or has_mesh() or is_staged())
