"""From the bandwidths that the searches found to those of the estimate.

A part may be *shrunk*: its kernels are widened, and then the whole part is scaled about its mean to
take back the variance that they add. That removes most of the bias where the part is nearly normal.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkde._density.model import Model
from jaxkde._kernels import GAUSSIAN
from jaxkde._numerics.factors import in_units
from jaxkde._numerics.namespaces import factor_and_inverse, numpy_or_jax
from jaxkde._numerics.tracing import Numeric
from jaxkde._parts.sharing import Shared
from jaxkde._parts.split import Split
from jaxkde._selection.structure import Structure
from jaxkde._survey.growth import MOST_PARTS
from jaxkde._survey.mixture import Data, Normals, maximise

# The wide parts: twice the data's covariance, and this many deviations along each column.
_WIDEST = 5
# They weigh as so many rows, of at least the number below. More would show in the moments.
# It is a tuple because JAX remembers an array's first conversion, even when x64 is switched.
_WIDE_ROWS, _FEW_ROWS = (0.5, 0.03), 100
# A kernel of deviation σ on a log scale multiplies its row's square by exp(2σ²).
_WIDEST_IN_LOGS = 0.3
_PEAK = 8  # A part so many times narrower than the one H is a true peak, or an atom.


class Searched(NamedTuple):
    shared: Shared
    bandwidths: Numeric  # (K, d, d), in spans, for Gaussians on the rows that stood for the parts,
    sizes: Numeric  # whose effective sizes were these.
    floor: Numeric  # (d,)


class Setting(NamedTuple):
    widening: Numeric
    shrinking: Numeric  # The share of the kernels' variance that is taken back.


@numpy_or_jax
def settle(
    xp: Any,
    blank: Split,
    model: Model,
    searched: Searched,
    setting: Setting,
    thinning: Numeric,
    *,
    structure: Structure,
) -> Split:
    """Of `model`, it reads the one H, the kernel and the kinds of column.

    `thinning` is the share of the rows that the estimate is for.
    """
    shared = searched.shared
    table, pilot, moments, parts = shared.table, shared.pilot, shared.moments, shared.parts
    d, span = model.d, blank.scale.span
    ratio = model.kernel.canonical_ratio(d)
    floor = xp.diag((ratio * searched.floor / span) ** 2)[None]
    # A bandwidth shrinks at the usual rate, from the rows that were searched to all of them.
    rate = (parts.size / xp.maximum(thinning * parts.full_size, 1)) ** (2 / (d + 4))
    excess = (ratio**2 * searched.bandwidths - floor) * xp.minimum(rate, 1)[:, None, None]

    # Where a part cannot shrink, its kernels are only widened, and by less.
    free = can_shrink(model)
    inverse = factor_and_inverse(xp, moments.covariances)[1]
    added = (((inverse @ excess) * inverse).sum((1, 2)) / d)[:, None]
    kept = xp.where(free[None], 1 / xp.sqrt(1 + setting.shrinking * setting.widening**2 * added), 1)
    widening = xp.where(free[None], setting.widening * kept, xp.sqrt(setting.widening))
    own = floor + _scaled(excess, widening)
    if model.sample.bounds is not None:
        own = _widened_at_bounds(xp, own, moments.covariances, model, span)

    whole = _of_readings(xp, table, blank.atoms.hold(shared.x, xp, spikes_only=True))
    spread = whole.covariances + floor
    coupled = np.eye(d, dtype=bool)
    coupled[structure.entries] = coupled[structure.entries[::-1]] = True
    wide = xp.concatenate(
        [2 * spread * coupled[None], _WIDEST**2 * spread * np.eye(d, dtype=bool)[None]]
    )
    headroom = xp.where(table.w[None] > 0, table.z, -np.inf).max(1) - whole.means[0]

    def filled(new: Numeric, old: Numeric) -> Numeric:
        return xp.concatenate([new, old[len(new) : MOST_PARTS]]).astype(old.dtype)

    log_span = xp.where(np.isin(np.arange(d), model.curved), span, 1)
    own = _capped(xp, own, model, span, (_WIDEST_IN_LOGS / log_span) ** 2)
    wide = _capped(xp, wide, model, span, headroom / 2 / log_span)
    sizes = searched.sizes / parts.size * parts.full_size * (pilot.weights > 0)
    size = (sizes * thinning).sum()
    middle = blank.scale.centre + span * whole.means[0]
    return dataclasses.replace(
        blank,
        in_parts=xp.ones((), bool),
        pilot=jax.tree.map(filled, pilot, blank.pilot),
        sizes=filled(xp.minimum(sizes, table.counts.sum() * pilot.weights), blank.sizes),
        means=filled(moments.means, blank.means),
        pull=filled(1 - kept, blank.pull),
        bandwidths=xp.concatenate([filled(own, blank.bandwidths), wide.astype(span.dtype)]),
        widening=xp.concatenate([filled(widening, blank.widening), blank.widening[MOST_PARTS:]]),
        middle=_within(xp, middle, model).astype(span.dtype),
        wide_shares=(np.array(_WIDE_ROWS) / xp.maximum(size, _FEW_ROWS)).astype(span.dtype),
    )


def can_shrink(model: Model) -> np.ndarray:
    """For each column. It would open a gap at a bound, and change the mean of a log column."""
    return ~np.isin(np.arange(model.d), [*model.sample.bounded, *model.curved])


def _widened_at_bounds(
    xp: Any, bandwidths: Numeric, covariances: Numeric, model: Model, span: Numeric
) -> Numeric:
    """The pilot draws an edge with narrow parts. Reflection needs none, so they get the one H."""
    assert model.sample.bounds is not None
    one = xp.diagonal(in_units(xp, model.bandwidth, span))[None]
    own, spread = (xp.diagonal(a, axis1=1, axis2=2) for a in (bandwidths, covariances))
    reflected = np.isin(np.arange(model.d), model.sample.bounds.reflected)[None]
    widened = reflected & (own < one) & (_PEAK**2 * spread > one)
    return _scaled(bandwidths, xp.where(widened, xp.sqrt(one / own), 1))


def _of_readings(xp: Any, table: Data, on_spikes: Numeric) -> Normals:
    """One normal for all the rows, with a code in a column taken as the mean of its readings."""
    w = xp.where(on_spikes, 0, table.w[None])
    share = xp.maximum(w.sum(1, keepdims=True), np.finfo(w.dtype).eps)
    mean = (w * table.z).sum(1, keepdims=True) / share
    z = mean + xp.where(on_spikes, 0, table.z - mean) / xp.sqrt(share)
    return maximise(xp, table._replace(z=z), xp.ones_like(table.w)[None])


def _scaled(matrices: Numeric, by: Numeric) -> Numeric:
    return matrices * by[:, :, None] * by[:, None]


def _capped(xp: Any, bandwidths: Numeric, model: Model, span: Numeric, in_logs: Numeric) -> Numeric:
    """With variances of at most `in_logs` under a transform; but none is held below the one H's."""
    bounds, h = model.sample.bounds, model.bandwidth
    most = xp.where(np.isin(np.arange(model.d), model.curved), in_logs, np.inf)
    if bounds is not None:  # A wider kernel is flat there, or needs more mirror images.
        reach = 1 if model.kernel == GAUSSIAN else model.kernel.constants(model.d).reach
        width = xp.where(xp.isfinite(bounds.high - bounds.low), bounds.high - bounds.low, 0)
        most = xp.minimum(most, xp.where(width > 0, (width / span / reach) ** 2, np.inf))
    most = xp.maximum(most, xp.diagonal(in_units(xp, h, span)))[None]
    variances = xp.diagonal(bandwidths, axis1=1, axis2=2)
    return _scaled(bandwidths, xp.sqrt(xp.minimum(most, variances) / variances))


def _within(xp: Any, point: Numeric, model: Model) -> Numeric:
    if (bounds := model.sample.bounds) is None:
        return point
    beyond = bounds.is_periodic & (point >= bounds.high)
    point = point - xp.where(beyond, bounds.high - bounds.low, 0)
    return xp.clip(point, bounds.low, bounds.high)
