"""Highest-density regions, from the quantiles of the held-out log densities at the rows."""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._arrays import nan_where_missing, poison
from jaxkde._density.grid import bulk, task_for
from jaxkde._density.held_out import Groups, find_groups, log_held_out, log_own_height
from jaxkde._density.model import Model
from jaxkde._density.pdf import log_from_others
from jaxkde._lanes import when
from jaxkde._sums import nodes
from jaxkde._sums.devices import compiled
from jaxkde._sums.hashing import label_rows
from jaxkde._sums.order import cumulative, quantiles
from jaxkde._sums.spectrum import MOST_DIMENSIONS

# The most rows at which the density is summed exactly. They place a 68% level to 0.4 points.
_MOST_ROWS = 2**14
_LATTICES = {1: 4096, 2: 384, 3: 64}  # As for grids of this size.


def hdr_levels(probs: Array, model: Model) -> Array:
    groups = find_groups(model)
    if len(model.sample.rows) <= _MOST_ROWS or model.d > MOST_DIMENSIONS:
        return _exactly(probs, model, groups)
    levels, pending = _by_fft(probs, model, groups)
    return when(pending, lambda: _exactly(probs, model, groups), levels)


@compiled()
def _exactly(probs: Array, model: Model, groups: Groups | None) -> Array:
    ready = model.ready(least_rows=2)
    chosen: Array | slice = slice(None)
    w = ready.w
    labels = jnp.arange(len(w)) if groups is None else groups.labels
    if len(w) > _MOST_ROWS:
        # Rows at even steps of the cumulative weight stand in for them all. They are taken in the
        # order of their hashes, which no pattern in the user's order can follow.
        order = jnp.argsort(label_rows(ready.x))
        steps = (jnp.arange(_MOST_ROWS, dtype=w.dtype) + 0.5) / _MOST_ROWS
        chosen = order[jnp.searchsorted(cumulative(stop_gradient(w)[order]), steps)]
        w = jnp.full_like(steps, 1 / _MOST_ROWS)
    others = log_from_others(ready.x[:, chosen], (labels[chosen], labels), model, ready)
    return _levels(probs, *log_held_out(others, chosen, groups, model, ready), w, ready.ok)


@compiled()
def _by_fft(probs: Array, model: Model, groups: Groups | None) -> tuple[Array, Array]:
    """The levels, and whether the lattice could not give them."""
    x, w, _, _, ok = ready = model.ready(least_rows=2)
    task = task_for(model, bulk(model), (_LATTICES[model.d],) * model.d)
    layout = nodes.lay_out(task, x.T, w)
    inside = ((x >= task.low[:, None]) & (x <= task.high[:, None])).all(0)
    # Rows off the lattice count as the least dense, which misplaces at most their own mass.
    lost = jnp.where(inside, 0, w).sum()
    usable = (layout.cell <= 1).all() & (lost <= jnp.minimum(0.002, (1 - probs.max()) / 10))

    def levels() -> Array:
        sums = nodes.convolve(task, x.T, w, layout, jnp.where(inside[None], x, task.low[:, None]))
        others = sums - (w if groups is None else groups.weight) * jnp.exp(
            log_own_height(model, ready)
        )
        some = inside & (others > 0)
        logs = jnp.where(some, jnp.log(jnp.where(some, others, 1)), -jnp.inf)
        return _levels(probs, *log_held_out(logs, slice(None), groups, model, ready), w, ok)

    return when(usable, levels, jnp.zeros(probs.shape, w.dtype)), ~usable


def _levels(probs: Array, logs: Array, copies: Array, w: Array, ok: Array) -> Array:
    probs = probs * poison(ok & (probs >= 0) & (probs <= 1), w.dtype)
    flat, finite = probs.ravel(), jnp.where(logs == -jnp.inf, jnp.finfo(w.dtype).min, logs)
    # Copies make the quantile's steps coarse. One step down keeps the region from covering less.
    outside = stop_gradient(1 - flat * (1 + (w * copies).sum()))
    levels = quantiles(finite[None], w, jnp.clip(outside, 1e-30, 1 - 1e-6))[:, 0]
    levels = jnp.where(flat == 1, 0, jnp.exp(levels))
    return (levels + nan_where_missing(flat[None])).reshape(probs.shape)
