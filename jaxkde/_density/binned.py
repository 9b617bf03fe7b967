"""The density at scattered points by FFT, in time linear in the rows and in the points.

A lattice resolves a *window* of a fixed number of bandwidths, which holds most data whole. For
distant clusters and long tails, further windows are placed on the points that remain. The last few
points are summed exactly.

The errors of binning average out where many kernels overlap. Where they do not, as on tied or
sparse rows, a window's result is dropped, and the windows after it are smaller and finer.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._density.auto import Attempt, complete
from jaxkde._density.ladder import over_rungs
from jaxkde._density.model import Model
from jaxkde._density.pdf import DENSITY
from jaxkde._density.tabulate import task_for
from jaxkde._lattice import nodes
from jaxkde._numerics.factors import whiten
from jaxkde._numerics.hashing import scramble
from jaxkde._numerics.lanes import repeat
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.rows import extent
from jaxkde._numerics.tracing import nan_where_missing, poison

_LATTICES = {1: 4096, 2: 256, 3: 64}  # As for grids of this size.
# A window costs about as much as exact sums at this many points.
_WINDOW_COST, _MOST_WINDOWS = 256, 24
# The error allowed, as a share of the peak. A lone Gaussian meets it at the greatest refinement.
_TOLERANCE, _MOST_REFINEMENT = 1e-3, 2.5


class _Progress(NamedTuple):
    attempt: Attempt  # Its unsure points are those that no window has served.
    more: Array  # Whether they are so many that another window pays.
    refinement: Array
    peak: Array  # The highest density seen so far.


class Window(NamedTuple):
    task: nodes.Task
    layout: nodes.Layout
    smooth: Array
    holds_all_rows: Array
    inside: Array  # (m,): the pending points that need no other rows.


def binned_density(points: Array, model: Model) -> Array:
    """f̂ at points of shape (..., d), with an error that is small beside its peak."""
    return over_rungs(lambda rung: _of_one_width(points, rung), model, points.shape[:-1])


def _of_one_width(points: Array, model: Model) -> Array:
    shape, points = points.shape[:-1], points.reshape(-1, model.d)
    progress = _window(points, model, None)
    progress = repeat(
        lambda progress: _window(points, model, progress), progress, lambda p: p.more, _MOST_WINDOWS
    )
    return complete(progress.attempt, DENSITY.exact, points, model).reshape(shape)


@compiled()
def _window(points: Array, model: Model, before: _Progress | None) -> _Progress:
    x, w, bounds, factor, ok = model.cleaned(points)
    y = points.T * poison(ok, x.dtype)
    if before is None:
        least, most = extent(x, w)
        reach = stop_gradient(model.reach(factor))
        reach = reach if bounds is None else jnp.where(bounds.is_periodic, bounds.width, reach)
        pending = ((y >= (least - reach)[:, None]) & (y <= (most + reach)[:, None])).all(0)
        pending &= bounds is None or bounds.contain(y)
        # NaN has to come straight from the inputs, because the sums mask out what is not near.
        nan = jnp.where(ok, 0, x.sum() + w.sum() + factor.sum()) * poison(ok, x.dtype)
        values = nan_where_missing(y) + nan
        refinement, peak = jnp.ones((), x.dtype), jnp.zeros((), x.dtype)
    else:
        (values, pending, _, _), _, refinement, peak = before

    # A pending point at random is likely to lie where many others do.
    tickets = jnp.where(pending, scramble(jnp.arange(len(pending))), 0)
    seed = jnp.where((pending & (tickets == tickets.max()))[None], stop_gradient(y), 0).sum(1)
    task, layout, smooth, whole, inside = smooth_window(model, x, w, y, pending, seed, refinement)
    # A point's image may be near a row that the window leaves out.
    if model.needs_images or (bounds is not None and bounds.periodic):
        inside &= whole
    y = jnp.where(inside[None], y, seed[:, None])
    peak = jnp.maximum(peak, stop_gradient(smooth).max())
    excess = nodes.largest_error(task, stop_gradient(smooth), len(w)) / (_TOLERANCE * peak)
    rough = (excess > 1) & (refinement < _MOST_REFINEMENT)
    refinement = jnp.where(rough, jnp.minimum(1.4 * refinement, _MOST_REFINEMENT), refinement)

    done = inside & ~rough
    sums = model.in_users_units(nodes.read_sums(task, smooth, layout, y), y)
    values, pending = jnp.where(done, sums, values), pending & ~done
    return _Progress(Attempt.of(values, pending), pending.sum() > _WINDOW_COST, refinement, peak)


def smooth_window(
    model: Model,
    x: Array,
    w: Array,
    y: Array,
    pending: Array,
    seed: Array,
    refinement: Array | float = 1.0,
) -> Window:
    """The sums over the rows (x, w), in a window for the `pending` points y around `seed`."""
    size = (_LATTICES[model.d],) * model.d
    task = task_for(model, jnp.zeros((2, model.d), x.dtype), np.array(size, np.int32), size)
    u, v = (whiten(*stop_gradient((model.factor, z - seed[:, None]))) for z in (x, y))
    half = nodes.widest_span(task, len(w), refinement) / 2
    kept, inside = _place(u, w, v, pending, half, task.radius)
    box = jnp.stack(extent(jnp.where(inside[None], y, seed[:, None]), None))
    task, mass = task_for(model, box, task.count, size), jnp.where(kept, w, 0)
    layout = nodes.lay_out(task, x.T, mass, refinement)
    smooth = nodes.smooth_on_lattice(task, x.T, mass, layout)
    return Window(task, layout, smooth, (kept | (w == 0)).all(), inside)


def _place(
    u: Array, w: Array, v: Array, pending: Array, half: Array | float, radius: float
) -> tuple[Array, Array]:
    """The rows `u` in a window of this half-width, and the points `v` that need no other rows."""
    near = pending & (jnp.abs(v) < half).all(0)
    centre = jnp.where(near[None], v, 0).sum(1) / jnp.maximum(near.sum(dtype=v.dtype), 1)
    least, most = extent(u, w)
    centre = jnp.where(most - least < 2 * half, least / 2 + most / 2, centre)
    low, high = centre - half, centre + half
    kept = ((u >= low[:, None]) & (u <= high[:, None])).all(0)
    low = jnp.where(least < low, low + radius, -jnp.inf)
    high = jnp.where(most > high, high - radius, jnp.inf)
    return kept, pending & ((v >= low[:, None]) & (v <= high[:, None])).all(0)
