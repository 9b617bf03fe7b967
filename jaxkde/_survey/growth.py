"""Finds the parts of a sample, by growing a normal mixture one greedy cut at a time."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkde._numerics.lanes import choose, repeat
from jaxkde._numerics.namespaces import each, largest, put, slots, smallest, turns
from jaxkde._numerics.tracing import Numeric
from jaxkde._survey.mixture import Data, Normals, improve, log_terms, maximise, normalise, whitened
from jaxkde._survey.subsample import subsample

MOST_PARTS = 8
PART_ROWS = 512  # So many rows stand for a part.
# A part must pay its price under BIC, and gain this many nats a row. Slighter ones draw spikes.
_LEAST_GAIN = 0.01
_TRIAL_TURNS, _TURNS = 3, 10  # Of EM: on each cut of a part, and then on the whole mixture.
_CUT_COLUMNS = 8  # The least normal columns, by which a part may be cut.


class _Cut(NamedTuple):
    gain: Numeric  # In log-likelihood.
    halves: Normals  # Their weights sum to 1.


class _Growth(NamedTuple):
    normals: Normals
    cuts: _Cut  # The best for each part.
    count: Numeric
    fresh: Numeric  # (2,): the parts whose cuts are yet to be tried.
    labels: Numeric  # Of the best mixture so far,
    score: Numeric  # which has this penalised likelihood,
    misses: Numeric  # and was so many cuts ago.


def find_parts(xp: Any, data: Data, on_atoms: Numeric) -> Numeric:
    """Each row's likeliest part. It has no derivative. `on_atoms` marks entries of the columns."""
    n = slots(xp, (data.w > 0).sum(), len(data.w))
    unused = xp.zeros(len(data.w) - n, np.int32)
    data, on_atoms = (
        data._replace(
            z=data.z[:, :n], w=data.w[:n], counts=data.counts[:n], tickets=data.tickets[:n]
        ),
        on_atoms[:, :n],
    )
    d, w = len(data.z), data.w
    size, parameters = 1 / (w**2 / xp.where(w > 0, data.counts, 1)).sum(), (d + 1) * (d + 2) / 2
    bic = xp.log(size) / 2 * parameters / size
    aic = parameters / size
    # In dozens of columns BIC asks for several nats a row, more than distant clusters gain.
    price = xp.maximum(xp.minimum(bic, 1.5 * aic + 1), _LEAST_GAIN + aic)

    def grow(state: _Growth) -> _Growth:
        normals, cuts, count, fresh = state[:4]
        shares = normalise(xp, log_terms(xp, data.z, normals))[0]
        fresh = fresh[: slots(xp, count, 2)]
        tried = each(xp, lambda k: _best_cut(xp, data, shares[k], on_atoms), fresh)
        cuts = jax.tree.map(lambda old, new: put(xp, old, fresh, new), cuts, tried)

        k = cuts.gain.argmax().astype(np.int32)
        pair, halves = xp.stack([k, count]), jax.tree.map(lambda a: a[k], cuts.halves)
        halves = halves._replace(weights=halves.weights * normals.weights[k])
        normals = jax.tree.map(lambda old, new: put(xp, old, pair, new), normals, halves)
        normals = improve(xp, data, normals, _TURNS)

        terms = log_terms(xp, data.z, normals)
        # A narrow part could be in many places, and some chance clump would fill one of them.
        places = xp.maximum(whitened(xp, data.z[:, :1], normals)[1] - whole_peak, 0)
        places = xp.where(xp.arange(len(places)) <= count, places, 0).sum()
        score = normalise(xp, terms)[1] @ w - price * count.astype(w.dtype) - places / size
        better = terms.argmax(0).astype(np.int32), score, 0 * count
        best = choose(score > state.score, better, (state.labels, state.score, state.misses + 1))
        return _Growth(normals, cuts, count + 1, pair, *best)

    room, one = slots(xp, 1, MOST_PARTS), xp.ones((), np.int32)
    normals = maximise(xp, data, xp.eye(room, 1, dtype=w.dtype) * xp.ones_like(w)[None])
    whole_peak = whitened(xp, data.z[:, :1], normals)[1][0]
    halves = jax.tree.map(lambda a: xp.stack([a, a], 1), normals)
    cuts = _Cut(xp.full(room, -np.inf, w.dtype), halves)
    score = log_terms(xp, data.z, normals)[0] @ w
    start = _Growth(
        normals, cuts, one, xp.zeros(2, np.int32), xp.zeros(n, np.int32), score, 0 * one
    )
    enough = size > d + 1
    end = repeat(grow, start, lambda state: enough & (state.misses < 2), MOST_PARTS - 1)
    return xp.concatenate([end.labels, unused])


def _best_cut(xp: Any, data: Data, share: Numeric, on_atoms: Numeric) -> _Cut:
    whole = maximise(xp, data, share[None])
    (u,), _ = whitened(xp, data.z, whole)
    chances = xp.where(share > 0.02, share * data.w * (len(u) + (u**2).sum(0)), 0)
    rows, factor = subsample(xp, chances, data.tickets, min(PART_ROWS, len(share)))
    used = slice(slots(xp, (factor > 0).sum(), len(rows)))
    rows, factor = rows[used], factor[used]
    mass = (share * data.w)[rows] * factor
    total, counts = mass.sum(), xp.where(factor > 0, (share * data.counts)[rows], 0)
    part = data._replace(z=data.z[:, rows], w=mass / xp.where(total > 0, total, 1), counts=counts)

    first = _cuts(xp, part, u[:, rows], on_atoms[:, rows]).astype(mass.dtype)
    shape = (2, *first.shape)

    def turn(state: tuple[Numeric, Numeric, Normals]) -> tuple[Numeric, Numeric, Normals]:
        halves = maximise(xp, part, state[0].reshape(-1, len(rows)))
        return *normalise(xp, log_terms(xp, part.z, halves).reshape(shape)), halves

    blank = jax.tree.map(lambda a: xp.repeat(a, 2 * len(first), 0), whole)
    _, logs, halves = turns(xp, _TRIAL_TURNS, turn, (xp.stack([first, 1 - first]), first, blank))
    uncut = log_terms(xp, part.z, maximise(xp, part, xp.ones_like(first[:1])))
    gains = xp.nan_to_num((logs - uncut) @ mass, nan=-np.inf)
    best = gains.argmax()
    return _Cut(gains[best], jax.tree.map(lambda a: a[xp.stack([best, best + len(first)])], halves))


def _cuts(xp: Any, part: Data, u: Numeric, on_atoms: Numeric) -> Numeric:
    """(cuts, n): by a column, by the long axis, core from tails, at atoms, at the densest spot."""
    (d, n), w = u.shape, part.w
    centred = part.z - (part.z @ w)[:, None]
    z = centred / xp.sqrt((centred * centred) @ w + part.floor)[:, None]
    square = z * z
    misfit = ((square * z) @ w) ** 2 + ((square * square) @ w - 3) ** 2 / 4  # Jarque and Bera's.
    columns = z[largest(xp, misfit, _CUT_COLUMNS)] if d > _CUT_COLUMNS else z
    found = [*(columns > 0), (u * u).sum(0) > d]
    if d > 1:
        found += [turns(xp, 8, lambda t: _unit(xp, (z @ (t * w)) @ z), columns[0]) > 0]
    stake = on_atoms.astype(w.dtype) @ w
    found += [on_atoms[(stake * (1 - stake)).argmax()]]

    # Rows that are drawn first are spread over the part, so a few serve as trial centres.
    gaps: Numeric = sum((row[: PART_ROWS // 8, None] - row[None]) ** 2 for row in u[:_CUT_COLUMNS])
    gaps = xp.where((w > 0)[None] & (w > 0)[: len(gaps), None], gaps, np.inf)
    few, most = (min(max(2 * d + 6, count // 40), n - 1) for count in (0, n))
    reach = smallest(xp, gaps, most + 1)[:, xp.clip((w > 0).sum() // 40, few, most)]
    return xp.stack([*found, gaps[reach.argmin()] <= reach.min()])


def _unit(xp: Any, t: Numeric) -> Numeric:
    return t / xp.abs(t).max()
