"""Highest-density regions, from the quantiles of the held-out log densities at the rows."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._density.auto import answer, lattice_pays, tolerance
from jaxkde._density.extent import default_limits
from jaxkde._density.held_out import HELD_OUT, log_held_out, own_mass
from jaxkde._density.model import Cleaned, Model
from jaxkde._density.tabulate import task_for
from jaxkde._inputs.arrays import inspect
from jaxkde._inputs.padding import at_points, pad
from jaxkde._lattice import nodes
from jaxkde._numerics.factors import log_det
from jaxkde._numerics.hashing import label_rows
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.order import cumulative, quantiles
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import is_traced, nan_where_missing, poison
from jaxkde._survey.copies import Copies

# The most rows at which the density is summed one by one. They place a 68% level to 0.4 points.
_MOST_ROWS = 2**14
_LATTICES = {1: 4096, 2: 384, 3: 64}  # As for grids of this size.
# A lattice is trusted to order the rows if its log level is this close to the exact one.
_AGREEMENT = 0.02
# In pairs: a row's share of the lattice route, and of the search for one quantile.
_LATTICE_COST, _QUANTILE_COST = 512, 32


def hdr_levels(probs: Array, model: Model, copies: Copies, *, log: bool) -> Array:
    n = len(model.sample.rows)
    plain = model.sample.groups is None and model.sample.scales is None and model.blocks is None
    by_rows = n <= _MOST_ROWS or not (model.suits_a_lattice and plain)
    model = model.padded(min(2 * n, _MOST_ROWS) if by_rows else _LATTICE_COST, probs)
    copies = padded_copies(copies, model)

    def levels(probs: Array) -> Array:
        if by_rows:
            logs = _from_rows(probs, model, copies)
        else:
            logs, pending = _by_fft(probs, model, copies)
            logs = cond_any(pending, lambda: _from_rows(probs, model, copies), logs)
        return logs if log else _in_range(logs)

    cost = _QUANTILE_COST * len(model.sample.rows)
    return at_points(levels, probs, probs.shape, cost, model, together=True)


def padded_copies(copies: Copies, model: Model) -> Copies:
    """For a padded model. Its absent rows join the first row, and add no weight to it."""
    return Copies(*(pad(array, (len(model.sample.rows),), 0) for array in copies))


def _in_range(logs: Array) -> Array:
    levels, lost = _exponentials(logs)
    if not is_traced(lost) and inspect(lambda xp, lost: lost.any(), lost):
        raise ValueError(
            f"a level of exp({np.asarray(logs)[np.asarray(lost)][0]:.4g}) is beyond the range of "
            f"{logs.dtype}; pass log=True, and compare the levels with logpdf."
        )
    return levels


@compiled()
def _exponentials(logs: Array) -> tuple[Array, Array]:
    levels, limits = jnp.exp(logs), jnp.finfo(logs.dtype)
    lost = jnp.isfinite(logs) & ((levels < limits.tiny) | (levels > limits.max))
    return levels * poison(~lost, logs.dtype), lost


def _from_rows(probs: Array, model: Model, copies: Copies) -> Array:
    m = min(len(model.sample.rows), _MOST_ROWS)
    # A lattice cannot tell what a whole group adds.
    if model.sample.groups is not None or not lattice_pays(model, m):
        return _from_exact_sums(probs, model, copies)
    logs = answer(HELD_OUT, _chosen(model), model, copies)
    return _from_logs(probs, logs, model, copies, tolerance(model, m))


@compiled()
def _from_exact_sums(probs: Array, model: Model, copies: Copies) -> Array:
    return _from_logs(probs, HELD_OUT.exact(_chosen(model), model, copies), model, copies, 0.0)


@compiled()
def _chosen(model: Model) -> Array:
    """All the rows; or some at even steps of the cumulative weight, which stand in for them."""
    x, w, *_ = stop_gradient(model.cleaned())
    if len(w) <= _MOST_ROWS:
        return jnp.arange(len(w))
    # They are taken in the order of their hashes, which no pattern in the user's order can follow.
    order = jnp.argsort(label_rows(x))
    steps = (jnp.arange(_MOST_ROWS, dtype=w.dtype) + 0.5) / _MOST_ROWS
    return order[jnp.searchsorted(cumulative(w[order]), steps)]


@compiled()
def _from_logs(probs: Array, logs: Array, model: Model, copies: Copies, error: Array) -> Array:
    cleaned = model.cleaned(least_rows=2)
    w = cleaned.w if len(cleaned.w) == len(logs) else jnp.full_like(logs, 1 / len(logs))
    levels = _quantiles(probs, logs, w, _draw(copies, model, cleaned), model.d)
    return _finished(probs, levels - error, cleaned)


@compiled()
def _by_fft(probs: Array, model: Model, copies: Copies) -> tuple[Array, Array]:
    """The log levels, and whether the lattice could not give them.

    The lattice only finds the row at each level. The density there is then summed exactly.
    """
    cleaned = model.cleaned(least_rows=2)
    size = (_LATTICES[model.d],) * model.d
    fixed, (x, w, *_) = stop_gradient((model, cleaned))
    task = task_for(fixed, default_limits(model), np.array(size, np.int32), size)
    layout = nodes.lay_out(task, x.T, w)
    inside = ((x >= task.low[:, None]) & (x <= task.high[:, None])).all(0)
    # Rows off the lattice count as the least dense, which misplaces at most their own mass.
    lost = jnp.where(inside, 0, w).sum()
    usable = (layout.cell <= 1).all() & (lost <= jnp.minimum(0.002, (1 - probs.max()) / 10))

    def rough_logs() -> Array:
        sums = nodes.convolve(task, x.T, w, layout, jnp.where(inside[None], x, task.low[:, None]))
        own = jnp.multiply(*own_mass(copies, model, cleaned))
        others = sums - own * _own_height(model, cleaned)
        logs = jnp.where(inside & (others > 0), jnp.log(others), -jnp.inf)
        return logs - jnp.log1p(-own) + model.log_slope(x)

    def levels() -> tuple[Array, Array]:
        logs = stop_gradient(rough_logs())
        rough = _quantiles(probs, logs, w, _draw(copies, model, cleaned), model.d)
        chosen = ((logs[None] == rough[:, None]) & (w > 0)[None]).argmax(1)
        exact = log_held_out(chosen, copies, model, cleaned)
        return _finished(probs, exact, cleaned), ~(jnp.abs(exact - rough) < _AGREEMENT).all()

    return cond_any(usable, levels, (jnp.zeros(probs.shape, w.dtype), jnp.array(True)))


def _own_height(model: Model, cleaned: Cleaned) -> Array:
    """K_H(0)."""
    profile = model.kernel.height(jnp.zeros_like(cleaned.w[0]), model.d)
    return profile * jnp.exp(model.kernel.constants(model.d).log_height - log_det(cleaned.factor))


def _draw(copies: Copies, model: Model, cleaned: Cleaned) -> tuple[Array, Array]:
    """The mean weight of one independent draw, and of the copies in it."""
    w, counts = cleaned.w, model.sample.counts
    draw = (w * jnp.multiply(*own_mass(copies, model, cleaned))).sum()
    alone = (w**2 / (1 if counts is None else jnp.maximum(counts, 1))).sum()
    return stop_gradient((draw, jnp.maximum(draw - alone, 0)))


def _quantiles(probs: Array, logs: Array, w: Array, draw: tuple[Array, Array], d: int) -> Array:
    """The 1 − p quantiles of the logs, flat."""
    least, (one, copies), p = jnp.finfo(w.dtype).min, draw, stop_gradient(probs.ravel())
    # Copies make the quantile's steps coarse. One step down keeps the region from covering less.
    outside = jnp.append(jnp.clip(1 - p * (1 + copies), 1e-30, 1 - 1e-6), 0.5)
    finite = jnp.where(logs == -jnp.inf, least, logs)
    levels = quantiles(finite[None], w, outside)[:, 0]
    levels, median = levels[:-1], levels[-1]
    # A fresh row falls below the lowest of n with chance 1/(n + 1). For a smaller chance the level
    # goes on down, as a power of it: a spread from few rows gives tails like Student's.
    rarer = jnp.maximum(one / (1 + one) / jnp.maximum(1 - p, 1e-9), 1)
    depth = jnp.where((rarer > 1) & (levels > least), median - levels + d, 0)
    power = 1 / jnp.log1p(1 / one) + jnp.minimum(d * one, 1)
    return jnp.where(levels == least, -jnp.inf, levels - depth * (rarer**power - 1))


def _finished(probs: Array, levels: Array, cleaned: Cleaned) -> Array:
    flat = (probs * poison(cleaned.ok & (probs >= 0) & (probs <= 1), levels.dtype)).ravel()
    # Where the density is flat, or on an atom, rounding must not decide what is inside.
    rounding = jnp.finfo(levels.dtype).eps * (16 + 2 * jnp.abs(stop_gradient(levels)))
    levels = jnp.where(flat == 1, -jnp.inf, levels - rounding)
    return (levels + nan_where_missing(flat[None])).reshape(probs.shape)
