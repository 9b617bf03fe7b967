"""Highest-density regions, from the quantiles of the leave-one-out densities at the rows."""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._arrays import nan_where_missing, poison
from jaxkde._density.grid import bulk, task_for
from jaxkde._density.model import Model
from jaxkde._density.pdf import log_without_own
from jaxkde._lanes import when
from jaxkde._sample import mass_of_others
from jaxkde._sums import nodes
from jaxkde._sums.devices import compiled
from jaxkde._sums.order import cumulative, quantiles
from jaxkde._sums.spectrum import MOST_DIMENSIONS

# The most rows at which the density is summed exactly. They place a 68% level to 0.4 points.
_MOST_ROWS = 2**14
_LATTICES = {1: 4096, 2: 384, 3: 64}  # As for grids of this size.


def hdr_levels(probs: Array, model: Model) -> Array:
    if len(model.sample.rows) <= _MOST_ROWS or model.d > MOST_DIMENSIONS:
        return _exactly(probs, model)
    levels, pending = _by_fft(probs, model)
    return when(pending, lambda: _exactly(probs, model), levels)


@compiled()
def _exactly(probs: Array, model: Model) -> Array:
    ready = model.ready(least_rows=2)
    chosen, w = None, ready.w
    if len(w) > _MOST_ROWS:  # Rows at even steps of the cumulative weight stand in for them all.
        steps = (jnp.arange(_MOST_ROWS, dtype=w.dtype) + 0.5) / _MOST_ROWS
        chosen = jnp.searchsorted(cumulative(stop_gradient(w)), steps).astype(int)
        w = jnp.full_like(steps, 1 / _MOST_ROWS)
    return _levels(probs, jnp.exp(log_without_own(chosen, model, ready)), w, ready.ok)


@compiled()
def _by_fft(probs: Array, model: Model) -> tuple[Array, Array]:
    """The levels, and whether the lattice could not give them."""
    x, w, _, _, ok = model.ready(least_rows=2)
    task = task_for(model, bulk(model), (_LATTICES[model.d],) * model.d)
    layout = nodes.lay_out(task, x.T, w)
    inside = ((x >= task.low[:, None]) & (x <= task.high[:, None])).all(0)
    # Rows off the lattice count as the least dense, which misplaces at most their own mass.
    lost = jnp.where(inside, 0, w).sum()
    usable = (layout.cell <= 1).all() & (lost <= jnp.minimum(0.002, (1 - probs.max()) / 10))

    def levels() -> Array:
        sums = nodes.convolve(task, x.T, w, layout, jnp.where(inside[None], x, task.low[:, None]))
        own = w * model.kernel.height(jnp.zeros_like(w[0]), model.d) * task.scale
        densities = jnp.where(inside, jnp.maximum(sums - own, 0) / mass_of_others(w), 0)
        return _levels(probs, densities, w, ok)

    return when(usable, levels, jnp.zeros(probs.shape, w.dtype)), ~usable


def _levels(probs: Array, densities: Array, w: Array, ok: Array) -> Array:
    probs = probs * poison(ok & (probs >= 0) & (probs <= 1), w.dtype)
    flat = probs.ravel()
    levels = quantiles(densities[None], w, jnp.clip(stop_gradient(1 - flat), 1e-30, 1 - 1e-6))[:, 0]
    return (jnp.where(flat == 1, 0, levels) + nan_where_missing(flat[None])).reshape(probs.shape)
