"""Shares the survey's table among the pilot's parts, as a small weighted sample for each."""

from typing import Any, NamedTuple

import numpy as np

from jaxkde._inputs.sample import Sample
from jaxkde._numerics.namespaces import each, factor_and_inverse, numpy_or_jax
from jaxkde._numerics.tracing import Numeric
from jaxkde._survey.growth import PART_ROWS
from jaxkde._survey.mixture import Data, Normals, maximise, shares_of
from jaxkde._survey.subsample import subsample, thinned_counts
from jaxkde._survey.survey import Survey, pilot_from, table_of


class PartSample(NamedTuple):
    """The rows that stand for a part. Arrays may have a first axis for the parts."""

    x: Numeric  # (d, m)
    w: Numeric  # (m,), summing to 1
    counts: Numeric
    groups: Numeric | None
    root: Numeric  # Of the part's covariance.
    size: Numeric  # The effective size of these rows,
    full_size: Numeric  # and of the whole part.


class Shared(NamedTuple):
    table: Data
    x: Numeric  # Its columns, as they are in the sample,
    groups: Numeric | None  # their groups,
    is_whole: Numeric  # and whether it has every value.
    pilot: Normals
    moments: Normals  # Of the parts that it shares the rows among.
    parts: PartSample


@numpy_or_jax
def share_out(xp: Any, sample: Sample, found: Survey) -> Shared:
    x, table = table_of(xp, sample, found)
    pilot, span = pilot_from(xp, table, found.parts), found.scale.span
    groups = None if sample.groups is None else _renumbered(xp, sample.groups[found.rows])
    merged, counts = found.scale.merge_spikes(xp, x), xp.maximum(table.counts, 1)
    stood_for = xp.maximum(found.counts, 1) * xp.maximum(found.factor, 1)

    def draw(share: Numeric, root: Numeric) -> PartSample:
        mass = share * table.w * found.trim
        mass = mass / xp.where(mass.sum() > 0, mass.sum(), 1)
        entry, factor = subsample(xp, mass, table.tickets, min(PART_ROWS, len(mass)))
        w = mass[entry] * factor
        w = w / xp.where(w.sum() > 0, w.sum(), 1)
        own_counts = thinned_counts(xp, counts[entry], factor)
        owns = (w**2 / own_counts).sum(), (mass**2 / stood_for).sum()
        sizes = (1 / xp.where(own > 0, own, 1) for own in owns)
        own_groups = None if groups is None else _renumbered(xp, groups[entry])
        return PartSample(merged[:, entry], w, own_counts, own_groups, root, *sizes)

    shares = shares_of(xp, table.z, pilot)
    moments = maximise(xp, table, shares)
    roots = span[None, :, None] * factor_and_inverse(xp, moments.covariances)[0]
    parts = each(xp, draw, shares, roots)
    return Shared(table, x, groups, (found.factor <= 1).all(), pilot, moments, parts)


def _renumbered(xp: Any, groups: Numeric) -> Numeric:
    """From 0 to their number less 1, as sums over groups need."""
    return xp.searchsorted(xp.sort(groups), groups).astype(np.int32)
