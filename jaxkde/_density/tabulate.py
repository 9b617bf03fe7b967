"""The density at the nodes of a regular grid, by the quickest route."""

import math
import numbers
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._density.area import Table, blurred, misses_the_mass, unless_wrong
from jaxkde._density.auto import lattice_pays
from jaxkde._density.extent import MARGIN, default_limits, default_size
from jaxkde._density.grid import Grid
from jaxkde._density.ladder import over_rungs
from jaxkde._density.model import FEW_PAIRS, Model
from jaxkde._density.pdf import density, gridded_picture
from jaxkde._inputs.arrays import cast, inspect, on_host, to_device
from jaxkde._inputs.box import Box, BoxLike, read_box
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.padding import standard_shape, trim
from jaxkde._inputs.weights import over_heaviest
from jaxkde._lattice import nodes
from jaxkde._lattice.nodes import Task
from jaxkde._numerics.factors import as_matrix, deviations
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import Numeric, constant, is_traced, poison

_MOST_NODES = 2**26
# The fast routes' work for each row and for each node, in pairs.
FAST_COST = 128


def make_grid(
    model: Model, frame: Frame, size: int | Sequence[int] | None, limits: BoxLike
) -> Grid:
    frame.check_columns(size, "size")
    shape, (sides, is_open) = _read_size(size, model.d), read_limits(limits, model, frame)
    n, count = len(model.sample.rows), np.array(shape, np.int32)
    exact = not model.suits_a_lattice or n * math.prod(shape) <= model.few_pairs
    # The FFT would take a lattice for each block of kernels. In 3-D that costs as much as this.
    gridded = model.blocks is not None and model.d < 3
    gridded = gridded and lattice_pays(model, math.prod(shape), once=exact)
    model = model.padded(math.prod(shape) if exact else FAST_COST, sides)
    node_cost = model.pair_cost * len(model.sample.rows) if exact else FAST_COST
    padded = standard_shape(shape, node_cost, (model, sides))

    def tabulate(model: Model, sides: Numeric, *, is_open: bool) -> Table:
        origin = constant(frame.origin)
        box, ends, spacing, resolved, ok = _place(
            model, sides, count, origin, MARGIN, is_open=is_open
        )
        if not is_traced(resolved) and not resolved:
            raise ValueError(
                f"{box.dtype} cannot tell this grid's nodes apart so far from zero; centre the "
                "data, enable jax_enable_x64, or ask for fewer nodes."
            )

        def usual() -> Array:
            if exact:
                return _exactly(model, box, count, ok, size=padded)
            return over_rungs(lambda rung: _quickly(rung, box, count, ok, padded), model, padded)

        if not gridded:
            return Table(usual(), box, ends, spacing)
        values, unsure = _by_gridding(model, box, count, ok, size=padded)
        values = cond_any(unsure, usual, values)
        return Table(values, box, ends, spacing)

    table = own = tabulate(model, sides, is_open=is_open)

    def with_wider_kernels() -> Table:
        wide, box = blurred(model, own.box, sides, count)
        # `interpolate` must not take these values for the density's own.
        table = tabulate(wide, box, is_open=False)._replace(
            spacing=np.full(model.d, np.inf, box.dtype)
        )
        return unless_wrong(table, misses_the_mass(table, model, count))

    if size is None:
        table = cond_any(misses_the_mass(own, model, count), with_wider_kernels, own)
    axes = _axes(on_host(table.ends), shape, frame)
    return Grid(axes, trim(table.values, shape), table.box, frame, to_device(table.spacing))


def _quickly(model: Model, box: Array, count: Numeric, ok: Array, size: tuple[int, ...]) -> Array:
    # Each route is compiled apart, so that an eager call waits only for the one that it takes.
    args = model, box, count, ok
    values, narrow, neither = _by_fft(*args, size=size)
    values = cond_any(narrow, lambda: _by_stamping(*args, size=size), values)
    return cond_any(neither, lambda: _exactly(*args, size=size), values)


def place_limits(model: Model, frame: Frame, limits: BoxLike, reach: float) -> np.ndarray:
    """The concrete limits that a grid would have, with a margin of `reach` deviations."""
    (sides, is_open), count = read_limits(limits, model, frame), np.full(model.d, 2, np.int32)
    box, *_ = _place(
        model.padded(FAST_COST), sides, count, frame.origin, float(reach), is_open=is_open
    )
    return np.asarray(box, float)


def read_limits(limits: BoxLike, model: Model, frame: Frame) -> tuple[Numeric, bool]:
    """(2, d) about the origin, with ±inf for a side that is left open; and whether any is."""

    def holds_a_row(box: Box) -> bool:
        sides = frame.relative(frame.to_working(box.sides, wrap=False), frame.origin.dtype)
        found = inspect(lambda xp, x, s: ((x >= s[:1]) & (x <= s[1:])).all(1).any(), rows, sides)
        return found is None or bool(found)

    rows = model.sample.rows
    sides, given = read_box(
        (None, None) if limits is None else limits, "limits", frame, holds_a_row
    )
    if not is_traced(sides) and not np.isfinite(sides[given]).all():
        raise ValueError(f"limits must be finite, or None for the default, not {sides.tolist()}.")
    working = frame.to_working(sides, wrap=False)
    # Under a transform, a limit such as 0 is endlessly far away. It then takes the default.
    if not is_traced(working) and not (working[0] < working[1]).all():
        raise ValueError(f"limits {sides.tolist()} lie beyond the range of a column's transform.")
    is_open = not given.all() or frame.jacobian is not None
    return frame.relative(working, frame.origin.dtype), is_open


def task_for(model: Model, box: Array, count: Numeric, size: tuple[int, ...]) -> Task:
    factor, bounds = model.factor, model.sample.bounds
    if model.d > 1:  # XLA vectorises the binning only once a product has laid the columns out.
        factor = as_matrix(factor)
    aligned = not model.needs_images
    return Task(box[0], box[1], jnp.asarray(count), factor, bounds, size, model.kernel, aligned)


def _read_size(size: int | Sequence[int] | None, d: int) -> tuple[int, ...]:
    if size is None:
        size = default_size(d)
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


def _axes(ends: Numeric, shape: tuple[int, ...], frame: Frame) -> tuple[Array, ...]:
    xp, wide = (np, ends.astype(float)) if isinstance(ends, np.ndarray) else (jnp, ends)
    axes = (xp.linspace(wide[0, k], wide[1, k], count) for k, count in enumerate(shape))
    frame.check_axes(ends.dtype)
    return tuple(to_device(cast(frame.along(k, axis), ends.dtype)) for k, axis in enumerate(axes))


@compiled("is_open")
def _place(
    model: Model, box: Array, count: Array, origin: Array, reach: Array, *, is_open: bool
) -> tuple[Array, Array, Array, Array, Array]:
    """The limits; those in the user's units; the step in bandwidths; whether the dtype resolves
    the nodes; and whether all is well.
    """
    box, factor = box.astype(model.bandwidth.dtype), model.factor
    if is_open:
        low, high = default_limits(model, reach).astype(box.dtype)
        sd = jax.lax.stop_gradient(deviations(factor))  # A given side may be beyond all the rows.
        default = jnp.stack([jnp.minimum(low, box[1] - sd), jnp.maximum(high, box[0] + sd)])
        box = jnp.where(jnp.isinf(box), default, box)
    ends = box + origin[1][None] + origin[0][None]
    step = (box[1] - box[0]) / (count - 1).astype(box.dtype)
    resolved = (step > 4 * jnp.finfo(box.dtype).eps * jnp.abs(ends).max(0)).all()
    ok = resolved & model.is_ok()
    spacing = jax.lax.stop_gradient(step / model.finest)
    return box, ends * poison(ok, box.dtype), spacing, resolved, ok


@compiled("size")
def _by_fft(
    model: Model, box: Array, count: Array, ok: Array, *, size: tuple[int, ...]
) -> tuple[Array, Array, Array]:
    """The density if the FFT is the best route; and if not, which of the others to take."""
    task, (rows, w) = task_for(model, box, count, size), _rows(model)
    layout = nodes.lay_out(task, rows, w)
    visits = float(len(rows)) * nodes.stamp_cost(task)
    by_fft = layout.fine_enough & (visits > FEW_PAIRS)
    blank = jnp.zeros(math.prod(size), rows.dtype)
    sums = cond_any(by_fft, lambda: nodes.convolve(task, rows, w, layout), blank)
    pending, narrow = ok & ~by_fft, visits < jnp.inf
    return _normalised(sums, model, task, ok), pending & narrow, pending & ~narrow


@compiled("size")
def _by_stamping(
    model: Model, box: Array, count: Array, ok: Array, *, size: tuple[int, ...]
) -> Array:
    task = task_for(model, box, count, size)
    return _normalised(nodes.stamp(task, *_rows(model)), model, task, ok)


@compiled("size")
def _exactly(model: Model, box: Array, count: Array, ok: Array, *, size: tuple[int, ...]) -> Array:
    return density(_nodes(model, box, count, ok, size), model, log=False).reshape(size)


@compiled("size")
def _by_gridding(
    model: Model, box: Array, count: Array, ok: Array, *, size: tuple[int, ...]
) -> tuple[Array, Array]:
    values, unsure = gridded_picture(_nodes(model, box, count, ok, size), model)
    return values.reshape(size), unsure


def _nodes(model: Model, box: Array, count: Array, ok: Array, size: tuple[int, ...]) -> Array:
    points = task_for(model, box, count, size).points(jnp.arange(math.prod(size))).T
    return points * poison(ok, box.dtype)


def _rows(model: Model) -> tuple[Array, Array | None]:
    w, dtype = model.sample.weights, model.bandwidth.dtype
    if w is not None:
        w = over_heaviest(w).astype(dtype)
    return model.sample.rows.astype(dtype), w


def _normalised(sums: Array, model: Model, task: Task, ok: Array) -> Array:
    w = _rows(model)[1]
    points = task.points(jnp.arange(len(sums)))
    if task.bounds is not None:
        sums = jnp.where(task.bounds.contain(points), sums, 0)

    def nan() -> Array:
        # It has to come straight from the inputs, because the sums mask out what is not near.
        return sum(leaf.sum() for leaf in jax.tree.leaves(model)) * poison(ok, sums.dtype)

    total = jnp.asarray(model.sample.count, sums.dtype) if w is None else w.sum()
    values = model.in_users_units(sums / total, points)
    return (values * cond_any(~ok, nan, jnp.ones((), sums.dtype))).reshape(task.size)
