"""Lattices of a fixed size, called *windows*, placed where the points are.

One holds most data. Distant clusters and long tails get more, for as long as a window costs less
than exact sums at the points that it serves.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._lattice import gridding
from jaxkde._numerics import chunks
from jaxkde._numerics.factors import as_matrix, whiten
from jaxkde._numerics.linalg import dot
from jaxkde._numerics.loops import up_to
from jaxkde._numerics.rows import extent
from jaxkde._numerics.tracing import varying_like

# Once this share of the points need exact sums, it is as quick to give them to all.
MANY = 1 / 8
_MOST_WINDOWS, _CANDIDATES = 16, 256
# In bandwidths: a point this far inside a window is out of reach of the rows beyond it.
_MARGIN = 10.0
# In steps: a node further from zero has no exact place in float32.
_FURTHEST = 2**20
# The sides that a window may have, in nodes.
_SIZES = {1: (4096,), 2: (256, 384, 512), 3: (96, 128, 192)}
# In pairs: the work to spread onto a node, and to read one; for a row or a point; and for each node
# of a window.
_SPREAD_COST, _READ_COST, _ITEM_COST, _NODE_COST = 7, 2.5, 150, 200
# Exact sums that skip tiles take about this share of the time of all pairs. Windows must take less.
_SKIPPING = 1 / 4

Read = Callable[
    [Array], Array
]  # From points (d, m) to (2, m): the sums, and bounds on their errors.


class _Plan(NamedTuple):
    origins: Array  # (windows, d)
    count: Array  # type: ignore[assignment]
    window: Array  # (m,): the one that serves each point.
    unserved: Array  # (m,)
    done: Array


def cost(n: int, m: int, d: int, dtype: Any) -> float:
    """Of one window, in pairs."""
    return _stencil_cost(n, m, d, dtype) + _NODE_COST * _size(n, m, d, dtype) ** d


def over_windows(
    u: Array,
    w: Array,
    v: Array,
    factor: Array,
    ask: Callable[[Read], Array],
    *,
    whole: bool,
    cumulative: bool = False,
) -> Array:
    """`ask(read)` for the rows (u, w), with each of the points v taken from its own window.

    Its result has the points on its last axis. It may read elsewhere, such as at mirror images.
    If these are the `whole` of the rows and `MANY` points get no window, it is all zeros.
    Rows and points have been whitened by `factor`.
    """
    (d, n), m, (least, most) = u.shape, v.shape[1], extent(u, w)
    size, fewest = _size(n, m, d, u.dtype), cost(n, m, d, u.dtype) / n
    plan = _place(least, most, stop_gradient(v), size, fewest)
    in_vain = plan.unserved.sum() > max(MANY * m, fewest)
    window, count = (
        jnp.where(in_vain, 0, plan.window),
        jnp.where(in_vain, int(not whole), plan.count),
    )

    def answer(k: Array) -> Array:
        # A change of bandwidth sweeps a far window's rows across its nodes, which would magnify
        # the error in their slopes. So the window moves with them. This is 0, with that derivative.
        middle = (plan.origins[k, :, None] + size / 2) * gridding.design_for(u.dtype).step
        drift = whiten(factor, dot(as_matrix(stop_gradient(factor)), middle))
        drift -= stop_gradient(drift)
        lattice = gridding.smooth(u - drift, w, plan.origins[k], size, cumulative=cumulative)

        def read(v: Array) -> Array:
            sums, error = gridding.read(lattice, v - drift)
            # Far beyond every row, the lattice is not needed to tell that a sum is small.
            beyond = jnp.maximum(jnp.maximum(least[:, None] - v, v - most[:, None]), 0)
            most_sum = stop_gradient(lattice.mass * jnp.exp(-(beyond**2).sum(0) / 2))
            return jnp.stack([sums, jnp.where(sums == 0, jnp.minimum(error, most_sum), error)])

        return jnp.where((window == k)[None], ask(read), 0)

    return up_to(count, answer)


def _place(least: Array, most: Array, v: Array, size: int, fewest: float) -> _Plan:
    """The first window serves any point that no other does. Another needs the `fewest` points."""
    design, m = gridding.design_for(v.dtype), v.shape[1]
    t, least, most = (x / design.step for x in (v, least[:, None], most[:, None]))
    margin, allowed = _MARGIN / design.step, min(_SKIPPING * m / fewest, _MOST_WINDOWS)

    def add(plan: _Plan) -> _Plan:
        seed, share = _busiest(t, plan.unserved, size / 2)
        near = plan.unserved & (jnp.abs(t - seed) < size).all(0)
        low, high = (end[:, None] for end in extent(t, near))
        mean = seed + jnp.where(near[None], t - seed, 0).mean(1, keepdims=True, where=near[None])
        crowded = jnp.clip(mean - size / 2, low - margin, high + margin - size)
        origin = jnp.where(high - low + design.width < size, (low + high - size) / 2, crowded)
        origin = jnp.clip(jnp.nan_to_num(jnp.floor(origin)), -_FURTHEST, _FURTHEST)
        # A side with no rows beyond it needs no margin.
        above = (t > origin + margin) | (least > origin + design.width / 2)
        below = (t < origin + size - margin) | (most < origin + size - design.width / 2)
        pays = (plan.count == 0) | (share > fewest)
        served = plan.unserved & (above & below).all(0) & pays
        unserved, count = plan.unserved & ~served, plan.count + pays
        done = ~served.any() | (unserved.sum() <= fewest) | (count >= allowed)
        origins = plan.origins.at[plan.count].set(origin[:, 0])
        return _Plan(origins, count, jnp.where(served, plan.count, plan.window), unserved, done)

    in_reach = ((t > least - margin) & (t < most + margin)).all(0)
    origins, zero = jnp.zeros((_MOST_WINDOWS, len(v)), v.dtype), jnp.zeros((), jnp.int32)
    plan = _Plan(origins, zero, jnp.zeros(m, jnp.int32), in_reach, jnp.array(False))
    return jax.lax.while_loop(lambda plan: ~plan.done, add, varying_like(plan, in_reach))


def _busiest(t: Array, unserved: Array, radius: float) -> tuple[Array, Array]:
    """An unserved point (d, 1) that has many others within this radius, and about how many."""
    stripes = chunks.split(unserved, min(_CANDIDATES, len(unserved)))
    counts, length = stripes.sum(1, dtype=t.dtype), stripes.shape[1]
    # One point stands for the unserved ones in its stripe.
    places = jnp.arange(length, dtype=jnp.int32)[None]
    chosen = length * jnp.arange(len(stripes)) + jnp.where(stripes, places, 0).max(1)
    picks = jnp.take(t, chosen, 1, mode="clip")
    close = (jnp.abs(picks[:, :, None] - picks[:, None]) < radius).all(0)
    around = jnp.where(counts > 0, jnp.where(close, counts[None], 0).sum(1), 0)
    return picks[:, around.argmax(), None], around.max()


def _stencil_cost(n: int, m: int, d: int, dtype: Any) -> float:
    nodes = gridding.design_for(dtype).width ** d
    return nodes * (_SPREAD_COST * n + _READ_COST * m) + _ITEM_COST * (n + m)


def _size(n: int, m: int, d: int, dtype: Any) -> int:
    """The largest whose smoothing costs at most half of what its stencils do."""
    work = _stencil_cost(n, m, d, dtype)
    return max((s for s in _SIZES[d] if _NODE_COST * s**d <= work / 2), default=_SIZES[d][0])
