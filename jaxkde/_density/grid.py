"""The density on a regular grid."""

import dataclasses
import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.ndimage import map_coordinates

from jaxkde._arrays import ArrayLike, Numeric, is_traced, poison
from jaxkde._bandwidth import as_matrix, deviations, to_factor
from jaxkde._density.model import Model
from jaxkde._density.pdf import density
from jaxkde._frame import Frame, read_box, read_points
from jaxkde._lanes import when
from jaxkde._pytrees import pytree
from jaxkde._sums import nodes
from jaxkde._sums.devices import compiled
from jaxkde._sums.nodes import Task
from jaxkde._sums.order import quantiles
from jaxkde._sums.rows import extent
from jaxkde._sums.spectrum import MOST_DIMENSIONS

_MOST_NODES = 2**26
# Up to this many pairs of a row and a node, an exact sum is as quick as the FFT.
_FEW_PAIRS = 2**24


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """A density on a regular grid, made by `KDE.grid`.

    Attributes:
        axes: For each column of the data, the coordinates of the nodes.
        density: The density at each node; `density[i, j]` is at `(axes[0][i], axes[1][j])`.
    """

    axes: tuple[Array, ...]
    density: Array
    _limits: Array = dataclasses.field(repr=False)  # (2, d), relative to the frame's origin
    _frame: Frame = dataclasses.field(repr=False)

    def interpolate(self, points: ArrayLike) -> Array:
        """The density at `points`, multilinear between the nodes, and 0 outside the grid."""
        return _interpolate(read_points(points, self._frame), self.density, self._limits)


def make_grid(
    model: Model,
    frame: Frame,
    size: int | Sequence[int] | None,
    limits: tuple[ArrayLike, ArrayLike] | None,
) -> Grid:
    shape = _read_size(size, model.d)
    box = None if limits is None else _read_limits(limits, frame)
    box, axes, resolved, ok = _place(model, box, frame.origin, size=shape)
    if not is_traced(resolved) and not resolved:
        raise ValueError(
            f"{box.dtype} cannot tell this grid's nodes apart so far from zero; centre the data, "
            "enable jax_enable_x64, or ask for fewer nodes."
        )

    # Each route is compiled apart, so that an eager call waits only for the one that it takes.
    args = model, box, ok
    if model.d > MOST_DIMENSIONS or len(model.sample.rows) * math.prod(shape) <= _FEW_PAIRS:
        return Grid(axes, _exactly(*args, size=shape), box, frame)
    values, narrow, neither = _by_fft(*args, size=shape)
    values = when(narrow, lambda: _by_stamping(*args, size=shape), values)
    return Grid(axes, when(neither, lambda: _exactly(*args, size=shape), values), box, frame)


def bulk(model: Model) -> Array:
    """Limits that take in every kernel, but for rows far beyond the 2% and 98% quantiles."""
    model = stop_gradient(model)
    x, w, bounds = model.sample.rows.T, model.sample.weights, model.sample.bounds
    low, high = extent(x, w)
    # A prime stride, so that rows in a repeating order are still sampled fairly.
    stride = next(p for p in (100003, 10007, 1009, 101, 11, 1) if x.shape[1] >= 512 * p or p == 1)
    few = jnp.ones_like(x[0, ::stride]) if w is None else w[::stride] / w.max()
    n = few.sum() ** 2 / (few**2).sum()
    p = jnp.clip(1.5 / n, 0.02, 0.25)
    lower, upper = quantiles(x[:, ::stride], few / few.sum(), jnp.stack([p, 1 - p]))
    margin = jnp.where((upper > lower) & (n >= 6), 0.75 * (upper - lower), jnp.inf)
    factor = to_factor(model.bandwidth, model.d)
    pad = jnp.minimum(4 * deviations(factor), model.reach(factor))
    box = jnp.stack([jnp.fmax(low, lower - margin) - pad, jnp.fmin(high, upper + margin) + pad])
    return box if bounds is None else jnp.clip(box, bounds.low[None], bounds.high[None])


def task_for(model: Model, box: Array, size: tuple[int, ...]) -> Task:
    factor, bounds = to_factor(model.bandwidth, model.d), model.sample.bounds
    if model.d > 1:  # XLA vectorises the binning only once a product has laid the columns out.
        factor = as_matrix(factor)
    return Task(box[0], box[1], factor, bounds, size, model.kernel, not model.needs_images)


def _read_size(size: int | Sequence[int] | None, d: int) -> tuple[int, ...]:
    if size is None:
        size = {1: 1024, 2: 256}.get(d, max(2, round(2 ** (18 / d))))
    sizes = [size] * d if np.ndim(size) == 0 else np.asarray(size).tolist()
    if len(sizes) != d or not all(isinstance(s, numbers.Integral) and int(s) >= 2 for s in sizes):
        raise ValueError(f"size must be an integer >= 2, or {d} of them, not {size!r}.")
    shape = tuple(np.asarray(sizes).tolist())
    if math.prod(shape) > _MOST_NODES:
        raise ValueError(
            f"a grid of size {shape} has over {_MOST_NODES:,} nodes, too many to hold; "
            "ask for fewer, or call pdf at the points that you need."
        )
    return shape


def _read_limits(limits: tuple[ArrayLike, ArrayLike], frame: Frame) -> Numeric:
    box = read_box(limits, "limits", frame)
    if not is_traced(box) and not np.isfinite(box).all():
        raise ValueError(f"limits must be finite, not {box.tolist()}.")
    return frame.relative(box, frame.origin.dtype)


@compiled("size")
def _place(
    model: Model, box: Array | None, origin: Array, *, size: tuple[int, ...]
) -> tuple[Array, tuple[Array, ...], Array, Array]:
    """The limits, the axes, whether the dtype resolves them, and whether all is well."""
    box = (bulk(model) if box is None else box).astype(model.bandwidth.dtype)
    ends = box + origin[1][None] + origin[0][None]
    least_step = 4 * jnp.finfo(box.dtype).eps * jnp.abs(ends).max(0)
    resolved = (task_for(model, box, size).step > least_step).all()
    ok = resolved & model.is_ok()
    axes = (jnp.linspace(ends[0, k], ends[1, k], count) for k, count in enumerate(size))
    return box, tuple(axis * poison(ok, box.dtype) for axis in axes), resolved, ok


@compiled("size")
def _by_fft(
    model: Model, box: Array, ok: Array, *, size: tuple[int, ...]
) -> tuple[Array, Array, Array]:
    """The density if the FFT is the best route; and if not, which of the others to take."""
    task, (rows, w) = task_for(model, box, size), _rows(model)
    layout = nodes.lay_out(task, rows, w)
    visits = float(len(rows)) * nodes.stamp_cost(task)
    by_fft = layout.fine_enough & (visits > _FEW_PAIRS)
    blank = jnp.zeros(math.prod(size), rows.dtype)
    sums = when(by_fft, lambda: nodes.convolve(task, rows, w, layout), blank)
    pending, narrow = ok & ~by_fft, visits < jnp.inf
    return _normalised(sums, model, task, ok), pending & narrow, pending & ~narrow


@compiled("size")
def _by_stamping(model: Model, box: Array, ok: Array, *, size: tuple[int, ...]) -> Array:
    task = task_for(model, box, size)
    return _normalised(nodes.stamp(task, *_rows(model)), model, task, ok)


@compiled("size")
def _exactly(model: Model, box: Array, ok: Array, *, size: tuple[int, ...]) -> Array:
    points = task_for(model, box, size).points(jnp.arange(math.prod(size))).T
    return density(points * poison(ok, box.dtype), model, log=False).reshape(size)


def _rows(model: Model) -> tuple[Array, Array | None]:
    w, dtype = model.sample.weights, model.bandwidth.dtype
    if w is not None:
        w = (jnp.where(w == 0, 0, w) / stop_gradient(w.max())).astype(dtype)
    return model.sample.rows.astype(dtype), w


def _normalised(sums: Array, model: Model, task: Task, ok: Array) -> Array:
    rows, w = _rows(model)
    if task.bounds is not None:
        sums = jnp.where(task.bounds.contain(task.points(jnp.arange(len(sums)))), sums, 0)

    def nan() -> Array:
        # It has to come straight from the inputs, because the sums mask out what is not near.
        return sum(leaf.sum() for leaf in jax.tree.leaves(model)) * poison(ok, sums.dtype)

    total = float(len(rows)) if w is None else w.sum()
    return (sums / total * when(~ok, nan, jnp.ones((), sums.dtype))).reshape(task.size)


@compiled(per_row=True)
def _interpolate(points: Array, values: Array, limits: Array) -> Array:
    flat = points.reshape(-1, values.ndim).T
    last = np.array(values.shape, flat.dtype)[:, None] - 1
    position = (flat - limits[0][:, None]) / (limits[1] - limits[0])[:, None] * last
    # The slack keeps the end nodes inside when their coordinates have been rounded.
    outside = ((position < -0.25) | (position > last + 0.25)).any(0)
    inner = map_coordinates(values, list(jnp.clip(position, 0, last)), order=1, mode="nearest")
    return jnp.where(outside & ~jnp.isnan(inner), 0, inner).reshape(points.shape[:-1])
