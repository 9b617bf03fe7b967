"""The one rule for ties: no value counts more often than the pilot and the rounding explain.

The surplus are *copies*, as in a resample, a Metropolis chain or a heap. The rest are *draws*.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxkde._columns.axes import Jacobian
from jaxkde._numerics.namespaces import slots
from jaxkde._numerics.pytrees import exportable
from jaxkde._numerics.tracing import Numeric
from jaxkde._survey.columns import Columns, on_atoms
from jaxkde._survey.mixture import Normals, log_terms, normalise
from jaxkde._survey.scale import Scale
from jaxkde._survey.values import Table, Values

# The pilot may be this many times too low at a value, and its count so many Poisson errors high.
_SLACK = 3
# A value with copies weighs at most this many times what is usual for one, so that a resample
# keeps most of its weights but a heap does not.
_MOST_COPIES = 2


@exportable
class Copies(NamedTuple):
    labels: Numeric  # (n,): a row shares its number with its copies, and with no other row.
    draws: Numeric  # (n,): the independent observations among them.


class Recording(NamedTuple):
    """How the rows were recorded, and how many there are."""

    columns: Columns
    scale: Scale
    jacobian: Jacobian | None
    total: Numeric


def count_draws(xp: Any, x: Numeric, seen: Numeric, pilot: Normals, how: Recording) -> Numeric:
    """For values (d, m) that were each `seen` so often."""
    log_density = normalise(xp, log_terms(xp, how.scale.standardise(xp, x), pilot))[1]
    expected = how.total * xp.exp(log_density + _log_cell(xp, x, how.columns, how.jacobian))
    most = xp.floor(1 + _SLACK * (expected + xp.sqrt(expected)))
    draws = xp.where(on_atoms(x, how.columns.atoms).all(0), seen, xp.minimum(seen, most))
    # A value that is allowed once recurs by chance with a probability of `expected`.
    by_chance = xp.where(seen > 0, seen * xp.where(most < 2, expected, 0.005), 0).sum()
    return xp.where((seen - draws).sum() > 2 * by_chance, draws, seen)


def kept_share(xp: Any, seen: Numeric, draws: Numeric) -> Numeric:
    """Of each value's weight."""
    most = _MOST_COPIES * seen.sum() / draws.sum() * draws
    return xp.where(seen > most, most / seen, 1)


def find_copies(
    xp: Any,
    x: Numeric,
    counts: Numeric,
    values: Values,
    table: Table,
    pilot: Normals,
    how: Recording,
) -> tuple[Numeric, ...]:
    """`draws`, `keep`, `counts` and `trim` for a `Survey`. One row of a value takes its copies."""
    seen = values.count[: slots(xp, (values.count > 0).sum(), len(counts))]
    draws = count_draws(xp, x[:, values.row[: len(seen)]], seen, pilot, how)
    labels, trim = xp.minimum(values.labels, len(seen) - 1), kept_share(xp, seen, draws)
    copied = (draws < seen)[labels] & (counts > 0)
    first = values.row[labels] == xp.arange(len(labels))
    keep = xp.where(copied, xp.where(first, trim[labels], 0), np.nan)
    each = xp.where(copied, xp.where(first, draws[labels], 0), counts)
    value = xp.minimum(table.value, len(draws) - 1)
    return each, keep, xp.where(table.factor > 0, draws[value], 0), trim[value]


def _log_cell(xp: Any, x: Numeric, columns: Columns, jacobian: Jacobian | None) -> Numeric:
    """The volume, in spans, that recording gathers onto each of the columns (d, n)."""
    step = columns.cell[:, None]
    if jacobian is not None:
        given = columns.users_step[:, None]
        step = xp.where(given > 0, given * xp.exp(jacobian.log_slopes(xp, x)), step)
    step = xp.where(on_atoms(x, columns.spikes), columns.resolution[:, None], step)
    single = (x.astype(np.float32) == x).all(1, keepdims=True)  # Whatever the dtype is now.
    eps = xp.where(single, np.finfo(np.float32).eps, np.finfo(x.dtype).eps).astype(x.dtype)
    step = xp.maximum(step, eps * xp.abs(x))
    return xp.log(step / columns.span[:, None]).sum(0)
