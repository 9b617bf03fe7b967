"""The density at a row, as a fresh draw that landed there would find it.

The row's own kernel is left out, and so are those of its copies, as in a resample or a Metropolis
chain. But rounding and atoms tie rows that are distinct draws, and those still count.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._density.model import Cleaned, Model
from jaxkde._density.pdf import log_mass_of_others
from jaxkde._engines.interface import Rows
from jaxkde._inputs.groups import weight_of_group
from jaxkde._inputs.sample import Sample, clean
from jaxkde._inputs.weights import mass_of_others
from jaxkde._numerics.factors import log_det, sections
from jaxkde._numerics.hashing import SKETCH_NOISE, label_rows, shared_weight
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import is_traced
from jaxkde._summary.spread import robust_root
from jaxkde._summary.tally import tally
from jaxkde._summary.ties import find_atoms, find_rounding, on_atoms

# Rows within about this share of a bandwidth are taken as equal.
_NEAR = 1 / 512


class Groups(NamedTuple):
    """Groups of equal rows. Each array has an entry for each row."""

    labels: Array
    weight: Array  # Of its group, itself included.
    own: Array  # The part of that which is itself, or shares the user's `groups` with it.
    recurs: Array  # Whether it is on an atom. Then it is a group by itself.
    log_cell: Array  # The log volume that rounding gathers onto one value; −inf if there is none.
    log_lift: Array  # The mean height of the equal rows' kernels, over that of a typical row's.


def find_groups(model: Model) -> Groups | None:
    """None where no rows are equal, if that can be seen."""
    tied = _has_ties(model)
    if not is_traced(tied):
        return _groups(model) if tied else None
    w = clean(model.sample, dtype=model.bandwidth.dtype)[1]
    single = Groups(
        jnp.arange(len(w), dtype=jnp.int32),
        w,
        w,
        w < 0,
        jnp.full_like(w, -jnp.inf),
        jnp.zeros_like(w),
    )
    return cond_any(tied, lambda: _groups(model), single)


def log_own_height(model: Model, cleaned: Cleaned) -> Array:
    """log K_H(0)."""
    profile = model.kernel.height(jnp.zeros_like(cleaned.w[0]), model.d)
    return jnp.log(profile) + model.kernel.constants(model.d).log_height - log_det(cleaned.factor)


def log_held_out(
    log_others: Array, chosen: Array | slice, groups: Groups | None, model: Model, cleaned: Cleaned
) -> tuple[Array, Array]:
    """At the `chosen` rows: the log density, and the weight of the copies that were left out.

    `log_others` is the log of the sum of wⱼ K_H over the rows in other groups.
    """
    w, sample = cleaned.w[chosen], model.sample
    if groups is None:
        return log_others - log_mass_of_others(model, cleaned)[chosen], jnp.zeros_like(w)
    others = mass_of_others(cleaned.w, weight_of_group(cleaned.w, sample.groups))[chosen]
    weight, own, height = groups.weight[chosen], groups.own[chosen], log_own_height(model, cleaned)
    height, equals = height + groups.log_lift[chosen], weight - own / _repeats(sample, chosen)
    # A rounded value gathers a cell's mass, and so gives this share of the density at it.
    share = jnp.exp(jnp.minimum(height + groups.log_cell[chosen], 0))
    all_count = groups.recurs[chosen] | (share >= 1)
    odds = share / jnp.where(share < 1, 1 - share, 1)
    explained = jnp.exp(jnp.minimum(log_others - height, 0)) * odds
    twins = jnp.where(all_count, equals, jnp.minimum(equals, explained))
    some = twins > jnp.finfo(w.dtype).eps * w
    with_twins = jnp.logaddexp(log_others, height + jnp.log(jnp.where(some, twins, 1)))
    logs = jnp.where(some, with_twins, log_others) - jnp.log(others - (weight - own) + twins)
    return logs, equals - twins


def _snapped(x: Array, model: Model, near: Array | float = _NEAR) -> Array:
    """The columns on a lattice so fine that the kernel cannot tell, but near copies coincide."""
    x, width = stop_gradient(x), sections(stop_gradient(model).factor)[:, None]
    step = jnp.ldexp(jnp.ones_like(width), jnp.frexp(near * width)[1] - 1)
    finer = (near > 0) & (jnp.abs(x) < step / jnp.finfo(x.dtype).eps)
    return jnp.where(finer, jnp.round(x / step) * step, x)


@compiled()
def _has_ties(model: Model) -> Array:
    x, w, _ = clean(stop_gradient(model.sample), dtype=model.bandwidth.dtype)
    own = Rows.of(x, w, None, model.sample.counts).own

    def excess(near: Array) -> Array:
        return shared_weight(label_rows(_snapped(x, model, near)), w) - own

    equal, close, wider = jax.lax.map(excess, jnp.array([0, _NEAR, 2 * _NEAR], w.dtype))
    # Rows that are close by chance grow with the distance, at least twofold. Copies do not.
    return (equal > SKETCH_NOISE * own) | ((close > SKETCH_NOISE * own) & (close > 0.75 * wider))


@compiled()
def _groups(model: Model) -> Groups:
    x, w, _ = clean(model.sample, dtype=model.bandwidth.dtype)
    x = _snapped(x, model)
    fixed = stop_gradient(Rows.of(x, w, None, model.sample.counts))
    values = tally(x, w, model.sample.counts)
    atoms = find_atoms(values)
    sd = jnp.diag(robust_root(fixed.columns, fixed.weights, fixed.own, full=False)[1])
    step, regular, given = find_rounding(values, atoms, sd, model.jacobian)
    log_cells = jnp.log(jnp.where(regular, step, 0))[:, None]
    if model.jacobian is not None:
        given = jnp.asarray(given)[:, None]
        slopes = model.jacobian.log_slopes(jnp, x)
        log_cells = stop_gradient(jnp.where(given > 0, jnp.log(given) + slopes, log_cells))

    number, user_groups = _numbered(label_rows(x)), model.sample.groups
    within = None if user_groups is None else _numbered(number, user_groups)
    weight, own = _totals(w, number), _totals(w, within)
    # A value that holds most of the weight is an atom, however few other values there are.
    recurs = on_atoms(x, atoms).any(0) | (weight > 0.5)
    lift = jnp.ones_like(w)
    if model.scales is not None:
        tall, repeats = w * model.scales**-model.d, _repeats(model.sample, slice(None))
        heights = _totals(tall, number) - _totals(tall, within) / repeats
        equals = weight - own / repeats
        some = (heights > 0) & (equals > 0)
        lift = jnp.where(some, heights, 1) / jnp.where(some, equals, 1)
        lift = jnp.where(recurs, model.scales**-model.d, lift)
    return Groups(
        jnp.where(recurs, -1 - jnp.arange(len(w), dtype=jnp.int32), number),
        jnp.where(recurs, w, weight),
        jnp.where(recurs, w, own),
        recurs,
        jnp.broadcast_to(log_cells.sum(0), w.shape),
        jnp.log(lift),
    )


def _repeats(sample: Sample, chosen: Array | slice) -> Array | int:
    """How many independent draws each row stands for."""
    if sample.counts is None or sample.groups is not None:
        return 1
    return jnp.maximum(sample.counts[chosen], 1)


def _numbered(*keys: Array) -> Array:
    """A number for each set of rows that agree in all of the keys."""
    rows = jnp.arange(len(keys[0]), dtype=jnp.int32)
    *ordered, order = jax.lax.sort((*keys, rows), num_keys=len(keys))
    stacked = jnp.stack(ordered)
    number = jnp.cumsum((jnp.diff(stacked, prepend=stacked[:, :1]) != 0).any(0), dtype=jnp.int32)
    return jnp.zeros_like(number).at[order].set(number)


def _totals(values: Array, number: Array | None) -> Array:
    """For each row, the sum over the rows of its number. With None, each row is alone."""
    return values if number is None else jnp.zeros_like(values).at[number].add(values)[number]
