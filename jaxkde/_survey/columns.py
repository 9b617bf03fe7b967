"""What each column shows alone: its scale, the step that it is rounded to, and its atoms.

An *atom* is one value that holds far more rows than a density explains, such as exact zeros, a
detection limit or a no-data code.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxkde._columns.axes import Jacobian
from jaxkde._numerics.lanes import choose, cond_any
from jaxkde._numerics.namespaces import each, largest, running_max, totals
from jaxkde._numerics.tracing import Numeric

MOST_ATOMS = 8  # In a column.
# An atom holds this many times the rows of the values that it is compared with.
_SPIKE = 5
# A value with this share of the weight is a point mass in any case: a kernel would misplace half.
# Among a few dozen uneven levels, where the kernel is wider, half of this share is enough.
_HEAVY = 0.15
# A column with fewer other values is discrete, and its commonest values are its levels.
_FEWEST_OTHERS = 10
# A heap is a value of a coarser rounding that only some rows have, as in ages that end in 0 or 5.
# It holds this many times the rows of either neighbour, and this many Poisson errors more.
_HEAP, _HEAP_ERRORS = 1.5, 2.5
# Counts that go up and down by this share need a kernel for a step so many times as coarse.
_RIPPLE, _RIPPLE_STEPS = 0.15, 3
# A column is tied if a typical row's value occurs this often. Floats collide more rarely.
_TIED = 1.02
# Gaps that agree this well are one step, as are seconds written in minutes to three places.
_SAME_STEP = 0.1
# An atom is spread over this share of its column's span, unless the column has a coarser step.
_RESOLUTION = 1 / 500


class Columns(NamedTuple):
    """Each array has an entry for each column, on the working scale."""

    centre: Numeric  # The median.
    span: Numeric  # The range that the values would have at their usual density. It is positive.
    ends: Numeric  # (d, 2): the two values whose distance it is a multiple of.
    step: Numeric  # The usual gap between tied values, or 0 for a column without ties.
    regular: Numeric  # Whether the commoner values lie on a lattice,
    cell: Numeric  # and the step of one that nearly all rows lie on, or 0.
    # For a transformed column, the step of a lattice that is even in the user's units, or 0.
    users_step: Numeric
    atoms: Numeric  # (d, MOST_ATOMS), heaviest first, and then inf.
    is_spike: Numeric  # (d, MOST_ATOMS): not just a heavy level of a discrete column.

    @property
    def spikes(self) -> Numeric:
        return self.atoms.__array_namespace__().where(self.is_spike, self.atoms, np.inf)

    @property
    def resolution(self) -> Numeric:
        """The width that a tied value is spread over."""
        xp = self.step.__array_namespace__()
        return xp.maximum(self.step, xp.where(self.is_spike.any(1), _RESOLUTION * self.span, 0))


class _Tally(NamedTuple):
    """One column's distinct values in order. Unused entries come last, as inf and zeros."""

    values: Numeric
    counts: Numeric
    weights: Numeric


def on_atoms(x: Numeric, atoms: Numeric) -> Numeric:
    """For each entry of the columns (d, n), whether it is one of its column's atoms."""
    hit = x == atoms[:, :1]
    for atom in atoms.T[1:]:
        if isinstance(atom, np.ndarray) and np.isinf(atom).all():
            continue
        hit = hit | (x == atom[:, None])
    return hit


def describe_columns(
    xp: Any, x: Numeric, w: Numeric, counts: Numeric, jacobian: Jacobian | None
) -> Columns:
    """For columns (d, n), weights that sum to 1, and the number of observations in each row."""

    def describe(column: Numeric) -> tuple[Columns, _Tally]:
        tally = _tally(xp, column, counts, w)
        centre = tally.values[(xp.cumsum(tally.weights) < 0.5).sum()]
        (span, ends), zero = _span(xp, tally.values), xp.zeros((), x.dtype)
        no_atoms = xp.full(MOST_ATOMS, np.inf, x.dtype), xp.zeros(MOST_ATOMS, bool)
        untied = Columns(centre, span, ends, zero, zero > 0, zero, zero, *no_atoms), tally
        return cond_any((tally.counts > 1).any(), lambda: _with_ties(xp, *untied), untied)

    columns, tallies = each(xp, describe, x)
    return columns if jacobian is None else _in_users_units(xp, columns, tallies, jacobian)


def _with_ties(xp: Any, column: Columns, tally: _Tally) -> tuple[Columns, _Tally]:
    """And the tally without its spikes."""
    values, counts, weights = tally
    spike = _spikes(xp, values, counts, column.span)
    rest = xp.where(spike, 0, counts)
    step, evenness, cell = _rounding(xp, values, rest)
    uneven = (cell == 0) & ((counts > 0).sum() <= 4 * _FEWEST_OTHERS)
    heavy = weights > xp.where(uneven, _HEAVY / 2, _HEAVY) * xp.where(spike, 0, weights).sum()
    heavy &= (counts**2 > rest.sum()) & (counts >= _SPIKE)
    sizes = xp.concatenate(
        [xp.where(spike | heavy, weights, 0), xp.zeros(MOST_ATOMS, weights.dtype)]
    )
    first = largest(xp, sizes, MOST_ATOMS)
    found, first = sizes[first] > 0, xp.minimum(first, len(values) - 1)
    return column._replace(
        step=step,
        regular=evenness > 0,
        cell=cell,
        atoms=xp.where(found, values[first], np.inf),
        is_spike=found & spike[first],
    ), tally._replace(counts=rest)


def _tally(xp: Any, column: Numeric, counts: Numeric, w: Numeric) -> _Tally:
    column = xp.where(w > 0, column, np.inf)
    order = xp.argsort(column)
    x, counts, w = column[order], counts[order], w[order]
    # Arithmetic blurs a reading's last digits, but not those of a far code.
    usual = _quantile(xp, xp.where(x == 0, np.inf, xp.abs(x)), 4)
    blur = 8 * np.finfo(x.dtype).eps * xp.minimum(xp.abs(x[:-1]), 16 * usual)
    is_new = xp.concatenate([xp.ones(1, bool), x[1:] > x[:-1] + blur])
    # float64 may carry float32's blur. Runs of close values are merged if all of them are narrow.
    low, high = x[(x < np.inf).sum() * np.array([1, 3], np.int32) // 4]
    blur = np.finfo(np.float32).eps * xp.minimum(high - low, 16 * usual)
    apart = xp.concatenate([xp.ones(1, bool), x[1:] > x[:-1] + blur])
    is_new &= apart | (x > running_max(xp, xp.where(apart, x, -np.inf)) + blur).any()
    number = xp.cumsum(is_new) - 1
    values, counts, w = (totals(xp, a, number) for a in (xp.where(is_new, x, 0), counts, w))
    return _Tally(xp.where(w > 0, values, np.inf), counts, w)


def _span(xp: Any, values: Numeric) -> tuple[Numeric, Numeric]:
    """From the median distance across an eighth of the values. Far clusters do not stretch it."""
    count, place = (values < np.inf).sum(), xp.arange(len(values))
    few = xp.maximum(count // 8, 1)
    ends = xp.stack([values, values[xp.minimum(place + few, count - 1)]], 1)
    across = xp.where(place + few < count, ends[:, 1] - ends[:, 0], np.inf)
    ends = ends[xp.argsort(across)[(count - few) // 2]]
    span = (ends[1] - ends[0]) * count.astype(values.dtype) / few.astype(values.dtype)
    return xp.where(count > 1, span, xp.where(values[0] == 0, 1, xp.abs(values[0]))), ends


def _spikes(xp: Any, values: Numeric, counts: Numeric, span: Numeric) -> Numeric:
    """A value that towers over its neighbours, or a detached run of common ones, such as codes."""
    used = counts > 0
    tower = counts > _SPIKE * _larger_neighbour(xp, counts)
    gaps = xp.where(used, xp.diff(values, prepend=values[:1]), np.inf)
    rare = _quantile(xp, xp.where(used, counts, np.inf), 10)
    beside = xp.concatenate(
        [xp.full(2, np.inf, gaps.dtype), gaps[1:], xp.full(1, np.inf, gaps.dtype)]
    )
    run = xp.cumsum(
        (gaps > xp.maximum(1.9 * xp.minimum(beside[:-2], beside[2:]), span / 16)) | ~used
    )
    sizes, has_rare = (totals(xp, a, run)[run] for a in (counts, 1.0 * (counts <= _SPIKE * rare)))
    code = has_rare == 0
    # The other counts' scatter is n for independent rows, and more for a resample or a chain.
    # A spike matters to the bandwidth once its square exceeds that.
    scatter = xp.maximum((xp.diff(xp.where(tower | code, 0, counts)) ** 2).sum() / 2, counts.sum())
    code &= sizes**2 > scatter
    # Several towers of like height are heaps.
    heights = xp.concatenate([xp.where(tower & ~code, counts, 0), xp.zeros(_SPIKE, counts.dtype)])
    tower &= (counts**2 > scatter) & (counts > _SPIKE * xp.sort(heights)[-_SPIKE])
    spike = tower | (code & (code.sum() <= MOST_ATOMS))
    return spike & ((used & ~spike).sum() >= _FEWEST_OTHERS)


def _rounding(xp: Any, values: Numeric, counts: Numeric) -> tuple[Numeric, Numeric, Numeric]:
    """The usual gap between the commoner values; how many gaps are like it, if enough; and `cell`.

    Rare values are passed over, so that a few finely recorded rows do not hide a coarse step.
    """
    typical = xp.exp((counts * xp.log(xp.maximum(counts, 1))).sum() / counts.sum())
    runner_up = xp.where(xp.arange(len(counts)) == counts.argmax(), 0, counts).max()
    common = (counts > 0) & (counts >= xp.minimum(typical / 2, runner_up))
    step, alike, number = _usual_gap(xp, values, common)
    cell = choose(_is_on_lattice(xp, values, counts, step), step, _finest_step(xp, values, counts))
    twice = _is_even(alike, number) & _ripples(xp, values, counts)
    step = xp.where(twice, _RIPPLE_STEPS * step, step)
    for _ in range(2):  # Heaps may be heaped in turn, as incomes are at 1,000s and at 5,000s.
        heaps = _heaps(xp, counts)
        coarser, counts = _usual_gap(xp, values, heaps), xp.where(heaps, counts, 0)
        # Uneven heaps are peaks of the density, or copies.
        step, alike, number = choose(2 * coarser[1] > coarser[2], coarser, (step, alike, number))
    tied = (typical > _TIED) & (number > 0)
    regular = tied & _is_even(alike, number)
    return xp.where(tied, step, 0), xp.where(regular, alike, 0), xp.where(regular, cell, 0)


def _is_even(alike: Numeric, number: Numeric) -> Numeric:
    """Off a lattice, about one gap in twenty is like the usual one."""
    return 4 * alike >= number


def _is_on_lattice(xp: Any, values: Numeric, counts: Numeric, step: Numeric) -> Numeric:
    """Whether few rows lie between the values that are a step apart."""
    between = xp.diff(values) < (1 - _SAME_STEP) * step
    return 5 * xp.where(between, xp.minimum(counts[1:], counts[:-1]), 0).sum() < counts.sum()


def _finest_step(xp: Any, values: Numeric, counts: Numeric) -> Numeric:
    step, alike, number = _usual_gap(xp, values, counts > 0)
    return xp.where(_is_even(alike, number), step, 0)


def _ripples(xp: Any, values: Numeric, counts: Numeric) -> Numeric:
    """Whether the column was rounded twice, as whole inches are when given in whole centimetres.

    The rows for each unit of length then go up and down from value to value, by up to twofold.
    """
    gaps = xp.diff(values, prepend=-np.inf)
    five = xp.stack([xp.roll(counts / gaps, k) for k in range(-2, 3)])
    well_seen = xp.stack([xp.roll(counts, k) for k in range(-2, 3)]).min(0) >= _SPIKE
    mass = xp.where(well_seen, counts, 0)
    # A contrast that is 0 on any cubic. Poisson noise gives its square a mean of 2 / count.
    contrast = np.array([1, -4, 6, -4, 1], counts.dtype) @ five / (6 * five.mean(0))
    power = xp.where(well_seen, mass * contrast**2, 0).sum()
    jumps = 50 * xp.where(five[2] > 4 * xp.minimum(five[1], five[3]), mass, 0).sum() > mass.sum()
    strong = (power > _RIPPLE**2 * mass.sum()) & (power > 4 * well_seen.sum()) & ~jumps
    # Among a few even values it may be the density's own shape.
    uneven = (
        10 * xp.where(xp.abs(xp.roll(gaps, -1) / gaps - 1) > _SAME_STEP, mass, 0).sum() > mass.sum()
    )
    return strong & (uneven | (counts.sum() ** 2 > 1.5 * _FEWEST_OTHERS * (counts**2).sum()))


def _usual_gap(xp: Any, values: Numeric, chosen: Numeric) -> tuple[Numeric, Numeric, Numeric]:
    """Between the chosen values; and how many of how many gaps are like it."""
    gaps = values[1:] - running_max(xp, xp.where(chosen, values, -np.inf))[:-1]
    gaps = xp.where(chosen[1:], gaps, np.inf)
    quartile = _quantile(xp, gaps, 4)
    alike = xp.abs(gaps - quartile) <= _SAME_STEP * quartile
    step = xp.where(alike, gaps, 0).sum() / alike.sum(dtype=gaps.dtype)
    return step, alike.sum(), (gaps < np.inf).sum()


def _heaps(xp: Any, counts: Numeric) -> Numeric:
    """Which of the values that have a count are heaps. None are, unless several are."""
    number = xp.maximum(xp.cumsum(counts > 0) - 1, 0)
    beside = _larger_neighbour(xp, totals(xp, counts, number))[number]
    heaps = (counts > _HEAP * beside) & (counts - beside > _HEAP_ERRORS * xp.sqrt(counts))
    # Among thousands of values some pass by chance, but with too few pairs to matter.
    weighty = (xp.where(heaps, counts - beside, 0) ** 2).sum() > counts.sum() / 2
    return heaps & (heaps.sum() >= _SPIKE) & weighty


def _in_users_units(xp: Any, columns: Columns, tally: _Tally, jacobian: Jacobian) -> Columns:
    """Where a lattice is more even before the transform, `step` is one of its coarser gaps."""
    values, counts, _ = tally
    straight, slopes = jacobian.straighten(xp, values), jacobian.log_slopes(xp, values)

    def compare(values: Numeric, straight: Numeric, counts: Numeric, slopes: Numeric) -> Any:
        (step, even, _), order = _rounding(xp, straight, counts), xp.argsort(-slopes)
        steep = slopes[order][(20 * xp.cumsum(counts[order]) < counts.sum()).sum()]
        # The way back has rounding of its own, which must not pass for the user's.
        size = xp.where(counts > 1, counts * xp.abs(straight), 0).sum() / counts.sum()
        better = even >= xp.maximum(_rounding(xp, values, counts)[1], 1)
        return step, xp.logaddexp(0, xp.log(step) + steep), size, better

    step, gap, size, better = each(xp, compare, values, straight, counts, slopes)
    real = step > 16 * np.finfo(step.dtype).eps * size * (1 + xp.abs(jacobian.origin))
    even = jacobian.is_curved & (columns.step > 0) & better & real
    return columns._replace(
        step=xp.where(even, gap, columns.step),
        regular=columns.regular | even,
        cell=xp.where(even, gap, columns.cell),
        users_step=xp.where(even, step, 0),
    )


def _larger_neighbour(xp: Any, counts: Numeric) -> Numeric:
    padded = xp.concatenate([0 * counts[:1], counts, 0 * counts[:1]])
    return xp.maximum(padded[:-2], padded[2:])


def _quantile(xp: Any, values: Numeric, parts: int) -> Numeric:
    """The first of the cuts that divide the finite values into so many parts."""
    return xp.sort(values)[xp.maximum((values < np.inf).sum() - 1, 0) // parts]
