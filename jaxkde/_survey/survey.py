"""The survey of a sample. It is made once, and serves the search, the parts, levels and bands.

Ties follow one rule: no value counts as more observations than the pilot mixture and the rounding
explain. The surplus are *copies*, as in a resample, a Metropolis chain or a heap.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxkde._columns.axes import Jacobian
from jaxkde._columns.bounds import Bounds
from jaxkde._inputs.sample import Sample
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.namespaces import numpy_or_jax, slots, totals
from jaxkde._numerics.pytrees import exportable
from jaxkde._numerics.tracing import Numeric, constant
from jaxkde._survey.columns import Columns, describe_columns, on_atoms
from jaxkde._survey.growth import MOST_PARTS, find_parts
from jaxkde._survey.mixture import Data, Normals, improve, log_terms, maximise, normalise
from jaxkde._survey.subsample import thinned_counts
from jaxkde._survey.values import Table, Values, find_values

_FAR = 1e9  # In spans. A row beyond is drawn in to here, so that its square stays in range.
_FINEST = 1e-4  # In spans: the least deviation of a part.
# The pilot may be this many times too low at a value, and its count so many Poisson errors high.
_SLACK = 3
# A value with copies weighs at most this many times what is usual for one, so that a resample
# keeps its weights but a heap does not.
_MOST_COPIES = 5
_TURNS = 3  # Of EM, from the hard labels. They give the pilot its derivative.


@exportable
class Scale(NamedTuple):
    """Where the pilot sees the rows: centred, in spans, and with a column's spikes as one."""

    centre: Numeric  # (d,)
    span: Numeric  # (d,)
    spikes: Numeric  # (d, k), filled out with inf
    cut: Numeric  # (d,): where each period starts
    period: Numeric  # (d,), or 0

    def standardise(self, xp: Any, x: Numeric) -> Numeric:
        """For columns (d, n)."""
        x = self.merge_spikes(xp, x)
        x = x + xp.where(x < self.cut[:, None], self.period[:, None], 0)
        return xp.clip((x - self.centre[:, None]) / self.span[:, None], -_FAR, _FAR)

    def merge_spikes(self, xp: Any, x: Numeric) -> Numeric:
        last = xp.where(self.spikes < np.inf, self.spikes, -np.inf).max(1, keepdims=True)
        return xp.where(on_atoms(x, self.spikes), last, x)


@exportable
class Copies(NamedTuple):
    labels: Numeric  # (n,): a row shares its number with its copies, and with no other row.
    draws: Numeric  # (n,): the independent observations among them.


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
    mass = values.weight[table.value] * table.factor
    mass = mass / mass.sum()
    columns = describe_columns(xp, x[:, rows], mass, seen, jacobian)
    scale = _scale(xp, columns, x[:, rows], mass, sample.bounds)
    data = _data(xp, columns, scale.standardise(xp, x[:, rows]), mass, seen)
    tied = copies and (values.count > 1).any()

    def explained(at: Numeric, count: Numeric, pilot: Normals) -> Numeric:
        """How many of these values' observations are independent."""
        log_density = normalise(xp, log_terms(xp, scale.standardise(xp, at), pilot))[1]
        expected = counts.sum() * xp.exp(log_density + _log_cell(xp, at, columns, jacobian))
        most = xp.floor(1 + _SLACK * (expected + xp.sqrt(expected)))
        return xp.where(on_atoms(at, columns.atoms).all(0), count, xp.minimum(count, most))

    # One normal is pilot enough to keep heaps and copies from passing for parts.
    one = maximise(xp, data, xp.ones_like(mass)[None])
    draws = cond_any(tied, lambda: explained(x[:, rows], seen, one), seen)
    trim = _trim(xp, seen, draws)
    data = data._replace(
        w=mass * trim / (mass @ trim), counts=thinned_counts(xp, draws, table.factor)
    )
    used = slice(slots(xp, (mass > 0).sum(), len(rows)))
    some = Data(data.z[:, used], data.w[used], data.counts[used], data.floor)
    spiked = on_atoms(x[:, rows[used]], columns.spikes)
    none = xp.zeros(len(some.w), np.int32)
    labels = cond_any(parts or tied, lambda: find_parts(xp, some, spiked), none)
    labels = xp.concatenate([labels, xp.zeros(len(rows) - len(labels), np.int32)])

    def judge_ties() -> tuple[Numeric, ...]:
        pilot = pilot_from(xp, data._replace(w=mass), labels)
        some = slice(slots(xp, (values.count > 0).sum(), len(w)))
        draws = explained(x[:, values.row[some]], values.count[some], pilot)
        return _copies(xp, values, table, draws, counts)

    plain = counts, xp.full_like(w, np.nan), seen, xp.ones_like(seen)
    draws, keep, seen, trim = cond_any(tied, judge_ties, plain)
    factor = table.factor
    return Survey(columns, scale, values.labels, draws, keep, rows, factor, seen, trim, labels)


@numpy_or_jax
def copies_in(xp: Any, found: Survey) -> Copies:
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
    x, mass = x[:, found.rows], totals(xp, w, found.labels)[found.labels[found.rows]] * found.factor
    z = found.scale.standardise(xp, x)
    return x, _data(
        xp, found.columns, z, mass / mass.sum(), thinned_counts(xp, found.counts, found.factor)
    )


def pilot_from(xp: Any, data: Data, labels: Numeric) -> Normals:
    parts = xp.arange(slots(xp, labels.max() + 1, MOST_PARTS))
    shares = (parts[:, None] == labels[None]).astype(data.w.dtype)
    return improve(xp, data, maximise(xp, data, shares), _TURNS)


def _scale(xp: Any, columns: Columns, x: Numeric, w: Numeric, bounds: Bounds | None) -> Scale:
    cut, period = xp.full_like(columns.span, -np.inf), xp.zeros_like(columns.span)
    if bounds is not None and bounds.periodic:  # A period is cut opposite the circular mean.
        low = xp.where(bounds.is_periodic, bounds.low, 0)
        period = xp.where(bounds.is_periodic, bounds.high - low, 0)
        angle = 2 * np.pi * (x - low[:, None]) / xp.where(period > 0, period, 1)[:, None]
        turn = xp.arctan2(xp.sin(angle) @ w, xp.cos(angle) @ w) / (2 * np.pi)
        cut = xp.where(period > 0, low + period * ((turn + 0.5) % 1), cut)
    return Scale(columns.centre, columns.span, columns.spikes, cut, period)


def _data(xp: Any, columns: Columns, z: Numeric, w: Numeric, counts: Numeric) -> Data:
    floor = xp.maximum(columns.resolution / 2 / columns.span, _FINEST) ** 2
    return Data(z, w, counts, floor)


def _log_cell(xp: Any, x: Numeric, columns: Columns, jacobian: Jacobian | None) -> Numeric:
    """The volume, in spans, that recording gathers onto each of the columns (d, n)."""
    step = columns.cell[:, None]
    if jacobian is not None:
        given = columns.users_step[:, None]
        step = xp.where(given > 0, given * xp.exp(jacobian.log_slopes(xp, x)), step)
    step = xp.where(on_atoms(x, columns.spikes), columns.resolution[:, None], step)
    step = xp.maximum(step, np.finfo(x.dtype).eps * xp.abs(x))
    return xp.log(step / columns.span[:, None]).sum(0)


def _trim(xp: Any, counts: Numeric, draws: Numeric) -> Numeric:
    most = _MOST_COPIES * counts.sum() / draws.sum() * draws
    return xp.where(counts > most, most / counts, 1)


def _copies(
    xp: Any, values: Values, table: Table, draws: Numeric, counts: Numeric
) -> tuple[Numeric, ...]:
    """`draws`, `keep`, `counts` and `trim` for a `Survey`. One row of a value takes its copies."""
    seen, labels = values.count[: len(draws)], xp.minimum(values.labels, len(draws) - 1)
    trim, copied = _trim(xp, seen, draws), (draws < seen)[labels] & (counts > 0)
    first = values.row[labels] == xp.arange(len(labels))
    keep = xp.where(copied, xp.where(first, trim[labels], 0), np.nan)
    each = xp.where(copied, xp.where(first, draws[labels], 0), counts)
    value = xp.minimum(table.value, len(draws) - 1)
    return each, keep, xp.where(table.factor > 0, draws[value], 0), trim[value]
