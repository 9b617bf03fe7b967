"""The survey of a sample. It is made once, and serves the search, the parts, levels and bands."""

from typing import Any, NamedTuple

import numpy as np

from jaxkde._columns.axes import Jacobian
from jaxkde._inputs.arrays import to_device
from jaxkde._inputs.padding import trim
from jaxkde._inputs.sample import Sample
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.namespaces import fixed, numpy_or_jax, slots, totals
from jaxkde._numerics.tracing import Numeric, constant
from jaxkde._survey.columns import Columns, describe_columns, on_atoms
from jaxkde._survey.copies import Copies, Recording, count_draws, find_copies, kept_share
from jaxkde._survey.growth import MOST_PARTS, find_parts
from jaxkde._survey.mixture import Data, Normals, improve, maximise
from jaxkde._survey.scale import Scale, find_scale
from jaxkde._survey.subsample import thinned_counts, tickets
from jaxkde._survey.values import find_values

_FINEST = 1e-4  # In spans: the least deviation of a part.
_TURNS = 3  # Of EM, from the hard labels. They give the pilot its derivative.


class Survey(NamedTuple):
    """It has no derivative. What is computed from the rows with its help has one."""

    columns: Columns
    scale: Scale
    labels: Numeric  # (n,): equal rows share one.
    draws: Numeric  # (n,): the independent observations in each row. A copy has none.
    keep: Numeric  # (n,): the share of its value's weight that a row with copies takes, or NaN.
    rows: Numeric  # The table: a row for each value, or for a subsample of them;
    factor: Numeric  # how many values each stands for;
    counts: Numeric  # its independent observations;
    trim: Numeric  # the share of its weight that is no heap;
    parts: Numeric  # and its likeliest part.


def survey(sample: Sample, jacobian: Jacobian | None, *, copies: bool, parts: bool) -> Survey:
    """It always describes the columns. `copies` need the parts too, if any rows are tied."""
    return _survey(*constant((sample, jacobian)), copies=copies, parts=parts)


@numpy_or_jax
def _survey(
    xp: Any, sample: Sample, jacobian: Jacobian | None, *, copies: bool, parts: bool
) -> Survey:
    x, w, counts = observations(xp, sample)
    values, table = find_values(xp, x, w, counts)
    rows, seen = values.row[table.value], xp.where(table.factor > 0, values.count[table.value], 0)
    at, mass = x[:, rows], values.weight[table.value] * table.factor
    mass = mass / mass.sum()
    columns = describe_columns(xp, at, mass, seen, jacobian)
    scale = find_scale(xp, columns, at, mass, sample.bounds)
    data = _data(xp, columns, scale.standardise(xp, at), mass, seen, table.value)
    tied, how = (
        copies and (values.count > 1).any(),
        Recording(columns, scale, jacobian, counts.sum()),
    )

    # One normal is pilot enough to keep heaps and copies from passing for parts.
    one = maximise(xp, data, xp.ones_like(mass)[None])
    draws = cond_any(tied, lambda: count_draws(xp, at, seen, one, how), seen)
    data = data._replace(counts=thinned_counts(xp, draws, table.factor))
    trimmed = mass * kept_share(xp, seen, draws)
    plain = data._replace(
        w=trimmed / trimmed.sum(), counts=data.counts * _independence(xp, sample, w)
    )
    likeliest = cond_any(
        parts or tied,
        lambda: find_parts(xp, plain, on_atoms(at, scale.spikes)),
        xp.zeros(len(rows), np.int32),
    )

    # If the table's ties are all explained, so are the rest.
    draws, keep, seen, trim = cond_any(
        tied & ((draws < seen).any() | (seen <= 1).all()) if copies else False,
        lambda: find_copies(xp, x, counts, values, table, pilot_from(xp, data, likeliest), how),
        (counts, xp.full_like(w, np.nan), seen, xp.ones_like(seen)),
    )
    labels, factor = values.labels, table.factor
    return Survey(columns, scale, labels, draws, keep, rows, factor, seen, trim, likeliest)


def copies_of(found: Survey, n: int) -> Copies:
    """For the first n rows, which are those before any padding."""
    return Copies(*(to_device(trim(array, (n,))) for array in _copies_of(found)))


@numpy_or_jax
def _copies_of(xp: Any, found: Survey) -> Copies:
    copied, number = ~xp.isnan(found.keep), xp.arange(len(found.keep), dtype=np.int32)

    def merged() -> Copies:
        first = totals(xp, xp.where(found.keep > 0, number, 0), found.labels)[found.labels]
        labels = xp.where(copied, first, number)
        return Copies(labels, found.draws[labels])

    return cond_any(copied.any(), merged, Copies(number, found.draws))


def observations(xp: Any, sample: Sample) -> tuple[Numeric, Numeric, Numeric]:
    """Columns (d, n), weights that sum to 1, and counts. All are 0 for an absent row."""
    x, w, n = sample.rows.T, sample.weights, len(sample.rows)
    if w is None:
        w = (xp.arange(n) < (n if sample.size is None else sample.size)).astype(x.dtype)
    present = w > 0
    counts = xp.where(present, 1 if sample.counts is None else sample.counts, 0).astype(x.dtype)
    w = xp.where(present, w / w.max(), 0).astype(x.dtype)
    return xp.where(present[None], x, 0).copy(), w / w.sum(), counts


def table_of(xp: Any, sample: Sample, found: Survey) -> tuple[Numeric, Data]:
    """The table's columns, and the table as the pilot sees it. Both have derivatives."""
    x, w, _ = observations(xp, sample)
    values = found.labels[found.rows]
    x, mass = x[:, found.rows], totals(xp, w, found.labels)[values] * found.factor
    counts = thinned_counts(xp, found.counts, found.factor)
    data = _data(
        xp, found.columns, found.scale.standardise(xp, x), mass / mass.sum(), counts, values
    )
    at_ends = (x[:, None] == found.columns.ends[..., None]) & (mass > 0)[None, None]
    moves = xp.where(at_ends, (x - fixed(xp, x))[:, None], 0).sum(2)
    low, high = (moves / xp.maximum(at_ends.sum(2), 1).astype(x.dtype)).T
    across = xp.diff(found.columns.ends)[:, 0]
    return x, data._replace(unit=1 + (high - low) / xp.where(across > 0, across, np.inf))


def pilot_from(xp: Any, data: Data, labels: Numeric) -> Normals:
    parts = xp.arange(slots(xp, labels.max() + 1, MOST_PARTS))
    shares = (parts[:, None] == labels[None]).astype(data.w.dtype)
    return improve(xp, data, maximise(xp, data, shares), _TURNS)


def _independence(xp: Any, sample: Sample, w: Numeric) -> Numeric:
    """What a row is worth. The effective size lies between the numbers of groups and of rows."""
    if sample.groups is None:
        return 1
    return xp.sqrt((w @ w) / (totals(xp, w, sample.groups) ** 2).sum())


def _data(
    xp: Any, columns: Columns, z: Numeric, w: Numeric, counts: Numeric, values: Numeric
) -> Data:
    floor = xp.maximum(columns.resolution / 2 / columns.span, _FINEST) ** 2
    return Data(z, w, counts, tickets(xp, values, 1), floor, xp.ones_like(floor))
