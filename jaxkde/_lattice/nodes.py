"""The kernel sum Σ wᵢ K_H(node − xᵢ) at the nodes of a regular grid, in time linear in n.

There are two fast routes. A kernel that spans many nodes is convolved by FFT. One that spans few
is stamped onto them directly. Rows (n, d) and weights come as the user gave them, and are tidied a
chunk at a time, because copying them would cost as much as the sum.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.bounds import Bounds, Image, image_counts, over_images, too_many
from jaxkde._kernels import GAUSSIAN, Kernel
from jaxkde._lattice import binning
from jaxkde._numerics import chunks
from jaxkde._numerics.factors import as_matrix, deviations, log_det, whiten
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.linalg import diagonal
from jaxkde._numerics.loops import up_to
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.rows import extent, over_rows

# A stamp covers up to _LARGEST_STAMP nodes, _BATCH at a time.
_LARGEST_STAMP, _BATCH = 2048, 16
# By order: a spline's error over that difference. At order 3, binning and reading add √3/216 each.
_SPLINE_ERROR = {2: 1 / 8, 3: 0.016}


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """A grid, and the kernel to sum on it."""

    low: Array  # (d,)
    high: Array  # (d,)
    count: Array  # (d,): the nodes on each axis
    factor: Array
    bounds: Bounds | None
    # The shape of the result, which may be padded beyond `count`.
    size: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    kernel: Kernel = dataclasses.field(metadata={"static": True})
    # Whether the lattice may take its period from the bounds: see `lay_out`.
    aligned: bool = dataclasses.field(metadata={"static": True})

    @property
    def step(self) -> Array:
        return (self.high - self.low) / (self.count - 1).astype(self.low.dtype)

    @property
    def radius(self) -> float:
        return self.kernel.constants(len(self.size)).reach

    @property
    def reach(self) -> Array:
        return self.radius * deviations(self.factor)

    @property
    def scale(self) -> Array:
        """What turns `kernel.height` into a density."""
        return jnp.exp(self.kernel.constants(len(self.size)).log_height - log_det(self.factor))

    @property
    def is_periodic(self) -> np.ndarray:
        return np.zeros(len(self.size), bool) if self.bounds is None else self.bounds.is_periodic

    @property
    def overhang(self) -> Array:
        """On a periodic axis, how far an end of the grid may lie from that end of the period."""
        if self.bounds is None or not self.bounds.periodic:
            return jnp.zeros_like(self.low)
        ends = jnp.stack([self.low - self.bounds.low, self.high - self.bounds.high])
        return jnp.where(self.is_periodic, jnp.abs(stop_gradient(ends)).max(0), 0)

    def points(self, number: Array) -> Array:
        """The nodes with these flat indices, with shape (d, len(number))."""
        index = jnp.stack(jnp.unravel_index(number, self.size)).astype(self.low.dtype)
        last = index >= self.count[:, None] - 1  # It may lie on a bound.
        return jnp.where(last, self.high[:, None], self.low[:, None] + index * self.step[:, None])

    def whiten(self, x: Array) -> Array:
        return whiten(self.factor, x - (self.low + self.high)[:, None] / 2)

    def near(self, x: Array, w: Array | None) -> tuple[Array, Array]:
        """Which rows reach the grid, and the rows with all others moved onto it."""
        reach = jnp.where(self.is_periodic, jnp.inf, self.reach)
        low, high = (self.low - reach)[:, None], (self.high + reach)[:, None]
        near = ((x >= low) & (x <= high)).all(0) & (w is None or w > 0)
        return near, jnp.where(near[None], x, self.low[:, None])


class Layout(NamedTuple):
    """A lattice, in whitened coordinates, that holds every kernel that reaches the grid."""

    start: Array  # (d, 1)
    cell: Array  # (d, 1)
    periodic: Array  # (d, 1)
    fine_enough: Array


def lay_out(task: Task, rows: Array, w: Array | None, refinement: Array | float = 1) -> Layout:
    """Where a kernel is wide beside its bounds, the lattice's period is twice their diameter.

    Wrapping around then does all of the folding but for one reflection. A lattice is fine enough
    if it has `refinement` times the fewest cells that its design allows.
    """
    size, _, fewest = _design(task, len(rows))
    period = jnp.full_like(task.low, jnp.inf)
    if task.bounds is not None and task.aligned:
        width = task.bounds.diameter
        closed = jnp.isfinite(width)
        period = jnp.where(closed, 2 * jnp.where(closed, width, 1) / diagonal(task.factor), period)
    task, rows, w = stop_gradient((task, rows, w))

    def around(low: Array, high: Array) -> Layout:
        span = high - low + 2 * task.radius
        periodic, cell = period < span, jnp.minimum(period, span)[:, None] / size
        fine = (cell * fewest * refinement <= 1).all()
        return Layout(low[:, None] - task.radius, cell, periodic[:, None], fine)

    def around_rows() -> Layout:
        near, moved = task.near(rows.T, w)
        return around(*(jnp.where(near.any(), end, 0) for end in extent(task.whiten(moved), near)))

    # The limits alone may bound the rows well enough, which saves a pass over them.
    half = (task.high - task.low) / 2 + task.reach + task.overhang
    corner = jnp.abs(whiten(task.factor, jnp.diag(half))).sum(1)
    loose = around(-corner, corner)
    return cond_any(~loose.fine_enough, around_rows, loose)


def widest_span(task: Task, n: int, refinement: Array | float) -> Array | float:
    """In bandwidths: n rows that span no more than this on any axis get a lattice fine enough."""
    size, _, fewest = _design(task, n)
    return 0.999 * size / (fewest * refinement) - 2 * task.radius


def convolve(
    task: Task, rows: Array, w: Array | None, layout: Layout, points: Array | None = None
) -> Array:
    """The sums by FFT: at `points` (d, m) within the grid, or else at the nodes, flat."""
    return read_sums(task, smooth_on_lattice(task, rows, w, layout), layout, points)


def smooth_on_lattice(task: Task, rows: Array, w: Array | None, layout: Layout) -> Array:
    """The sums, as the coefficients of a quadratic spline."""
    d, (size, order, _) = rows.shape[1], _design(task, len(rows))
    start, cell = layout[:2]

    def chunk(x: Array, w: Array, shared: tuple[Task, Array, Array]) -> Array:
        task, start, cell = shared
        near, x = task.near(x, w)
        return binning.deposit((task.whiten(x) - start) / cell, jnp.where(near, w, 0), size, order)

    cost = binning.overhead(d, size, order)
    mass = over_rows(chunk, rows.T, w, (task, start, cell), cost, transposed=True)
    mass, omega = binning.wrap(mass, size), binning.frequencies(d, size, rows.dtype)
    # Binning blurs the rows with one spline, and reading the result blurs it with another.
    transfer = _transform(task.kernel, cell[:, 0], omega, size) / binning.blur(omega, order + 3)
    scale = jnp.exp(-log_det(task.factor)) / jnp.prod(cell)
    return jnp.fft.irfftn(jnp.fft.rfftn(mass) * transfer, mass.shape) * scale


def largest_error(task: Task, smooth: Array, n: int) -> Array:
    """An estimate for the sums of n rows, from the first differences that the splines miss."""
    order = _design(task, n)[1]
    taps = [(-1) ** k * math.comb(order, k) for k in range(order + 1)]
    inner = [slice(len(smooth) - order)] * smooth.ndim

    def difference(axis: int) -> Array:
        def shifted(k: int) -> Array:
            return smooth[(*inner[:axis], slice(k, k + len(smooth) - order), *inner[axis + 1 :])]

        return jnp.abs(sum(tap * shifted(k) for k, tap in enumerate(taps)))

    return (
        _SPLINE_ERROR[order] * functools.reduce(jnp.add, map(difference, range(smooth.ndim))).max()
    )


def read_sums(task: Task, smooth: Array, layout: Layout, points: Array | None) -> Array:
    (start, cell, periodic, _), size = layout, len(smooth)

    def read(y: Array) -> Array:
        position = (task.whiten(y) - start) / cell
        inside = (periodic | ((position >= 0) & (position <= size))).all(0)
        return jnp.where(inside, binning.read(smooth, position, 3), 0)

    def read_block(block: Array) -> Array:
        y = task.points(block) if points is None else block
        if task.bounds is None:
            return read(y)
        below, above = image_counts(task.bounds, task.reach)
        y, mirrors = task.bounds.wrap(y), ~task.is_periodic
        counts = jnp.where(periodic[:, 0], mirrors, below), jnp.where(periodic[:, 0], 0, above)
        return over_images(lambda image: read(image(y)), task.bounds, counts)

    at = jnp.arange(math.prod(task.size)) if points is None else points
    count = at.shape[-1]
    sums = chunks.join(chunks.each(read_block, chunks.split(at, -(-count // 2**14))), count)
    return jnp.where(sums < 0, 0, sums)


def stamp_cost(task: Task) -> Array:
    """How many nodes `stamp` visits for each row; inf if it cannot cover the kernel."""
    area = _BATCH * jnp.ceil(jnp.prod(_footprint(task).astype(task.low.dtype)) / _BATCH)
    cost = jnp.where(area <= _LARGEST_STAMP, area, jnp.inf)
    if task.bounds is None:
        return cost
    counts = image_counts(task.bounds, task.reach + task.overhang)
    return jnp.where(too_many(counts), jnp.inf, cost * jnp.prod(counts[0] + counts[1] + 1))


def stamp(task: Task, rows: Array, w: Array | None) -> Array:
    """The sums, flat, by adding each row's kernel to the nodes that it reaches."""
    if task.bounds is None:
        return _stamp(task, rows.T, w)

    def of_image(image: Image) -> Array:
        mirrored = image.sign * as_matrix(task.factor) * image.sign.T
        return _stamp(dataclasses.replace(task, factor=mirrored, bounds=None), image(rows.T), w)

    return over_images(of_image, task.bounds, image_counts(task.bounds, task.reach + task.overhang))


def _stamp(task: Task, x: Array, w: Array | None) -> Array:
    d, count = len(x), math.prod(task.size)

    def chunk(x: Array, w: Array, shared: tuple[Task, Array]) -> Array:
        task, number = shared
        (near, x), step, footprint = task.near(x, w), task.step[:, None], _footprint(task)[:, None]
        x = x - task.low[:, None]
        first = jnp.ceil((x - task.reach[:, None]) / step)
        first = jnp.clip(first, 0, task.count[:, None] - footprint).astype(jnp.int32)
        offset = number[None] // (jnp.cumprod(footprint, 0) // footprint) % footprint
        node = first[:, None] + offset[..., None]
        gap = node.astype(x.dtype) * step[..., None] - x[:, None]
        u = whiten(task.factor, gap.reshape(d, -1)).reshape(gap.shape)
        counted = (number < footprint.prod())[:, None] & near[None]
        terms = jnp.where(counted, w[None] * task.kernel.height((u**2).sum(0), d), 0)
        index = jnp.ravel_multi_index(tuple(node), task.size, mode="clip")
        return jnp.zeros_like(terms, shape=count).at[index].add(terms, mode="promise_in_bounds")

    def batch(i: Array) -> Array:
        number = _BATCH * i + jnp.arange(_BATCH, dtype=jnp.int32)
        return over_rows(chunk, x, w, (task, number), count // _BATCH, transposed=True)

    area = jnp.minimum(_footprint(task).prod(), _LARGEST_STAMP)
    return up_to(-(-area // _BATCH), batch) * task.scale


def _transform(kernel: Kernel, cell: Array, omega: list[np.ndarray], size: int) -> Array:
    """The kernel's Fourier transform, on a lattice whose cells have these sides."""
    if kernel == GAUSSIAN:
        return jnp.exp(-_sum_of_squares(omega, 1 / cell) / 2)
    steps = np.fft.fftfreq(size, 1 / size).astype(cell.dtype)
    axes = np.meshgrid(*[steps] * len(cell), indexing="ij", sparse=True)
    sampled = kernel.height(_sum_of_squares(list(axes), cell), len(cell))
    return jnp.fft.rfftn(sampled / sampled.sum()).real


def _sum_of_squares(axes: list[np.ndarray], scale: Array) -> Array:
    return jax.tree.reduce(jnp.add, [(s * axis) ** 2 for axis, s in zip(axes, scale, strict=True)])


def _design(task: Task, n: int) -> tuple[int, int, float]:
    """The lattice's size, the order of binning, and the fewest cells to a standard deviation."""
    most, rough = max(task.size), 1 if task.kernel == GAUSSIAN else 2
    if len(task.size) == 1:  # Cells are so cheap here that linear binning is accurate.
        return min(max(2**13, 2 ** (8 * most - 1).bit_length()), 2**22), 2, 16 * rough
    if len(task.size) == 2 and n >= 2**22 and most * rough <= 512:  # Binning is now the cost.
        return 1024 * math.ceil(most * rough / 256), 2, 4 * rough
    if len(task.size) == 2:
        return min(rough * max(576, 64 * math.ceil(2.25 * most / 64)), 2048), 3, 2 * rough
    return 128, 3, 1.5 * rough


def _footprint(task: Task) -> Array:
    """How many nodes a kernel can reach along each axis."""
    across = jnp.floor(2 * stop_gradient(task.reach / task.step)) + 1
    return jnp.minimum(across, task.count.astype(across.dtype)).astype(jnp.int32)
