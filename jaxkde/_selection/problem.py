"""What a criterion is built from: the rows with their ties dealt with, their scale and limits."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._arrays import poison
from jaxkde._bandwidth import deviations, is_valid
from jaxkde._sample import clean, is_sound
from jaxkde._selection.copies import merge_copies
from jaxkde._selection.limits import Limits, add_floor
from jaxkde._selection.plan import Plan, Request
from jaxkde._selection.reference import normal_ratio, oversmoothed_ratio
from jaxkde._selection.result import Ties
from jaxkde._summary.spread import robust_root
from jaxkde._summary.tally import tally
from jaxkde._summary.ties import Rounding, find_atoms, find_rounding, on_atoms
from jaxkde._sums.engines import engine
from jaxkde._sums.interface import Engine, Rows

# Two rows of equal weight, allowing for rounding.
LEAST_SIZE = 2 - 1e-5
# Rows on atoms are left out only if this many remain for each column, enough to estimate a shape.
_ROWS_PER_COLUMN = 9.5
# Columns are collinear if one's spread, given the others, is under this many roundings of its own.
_COLLINEAR = 32
# No bandwidth under this many roundings of the spread can be told from 0. In float64, no data
# are so precise, and the fixed share ends a collapse sooner.
_RESOLVED, _FINEST = 8, 1e-9
# This share of the floor stands in for a spread of 0. It is too small to change any other.
_TRACE_OF_FLOOR = 1e-3


class Problem(NamedTuple):
    given: Rows  # As the user gave them.
    sums: Engine  # Of the rows that the criterion sees.
    centre: Array  # (d,), midway between their quartiles.
    root: Array  # Of their robust covariance, within the structure.
    step: Array  # (d,): the lattice that each column is rounded to, or 0.
    limits: Limits
    ties: Ties
    ok: Array  # Whether any bandwidth suits them.

    @property
    def n(self) -> Array:
        """The effective sample size."""
        return 1 / self.sums.rows.own

    @property
    def oversmoothed(self) -> Array:
        return oversmoothed_ratio(self.n, len(self.root)) * self.root


def pose(request: Request, radius: Array | None, plan: Plan, *, untie: bool) -> Problem:
    """With `untie`, atoms are left out, copies count once, and rounding sets a floor.

    Rows closer than the factor `radius` are copies too.
    """
    structure, floor = plan.structure, request.floor
    ok = is_sound(request.sample, 2) & (request.init is None or is_valid(request.init))
    ok &= floor is None or ((floor >= 0) & (floor < jnp.inf)).all()
    x, w, bounds = clean(request.sample, ok)
    counts, eps = request.sample.counts, float(jnp.finfo(x.dtype).eps)
    rows = given = Rows.of(x, w, bounds, counts)

    values = tally(x, w, counts)
    atoms = find_atoms(values)
    hit = on_atoms(x, atoms)
    kept, left_out = jnp.where(hit.any(0), 0, w), jnp.array(False)
    if untie:
        rest = Rows.of(x, stop_gradient(kept), None, counts)
        left_out = stop_gradient(kept).sum() ** 2 > _ROWS_PER_COLUMN * structure.d * rest.own
        kept = jnp.where(left_out, kept, w)
        rows = Rows.of(x, kept / kept.sum(), bounds, counts)

    centre, root = robust_root(x, rows.weights, rows.own, full=structure.name == "full")
    sd = deviations(root)
    step, regular = find_rounding(values, atoms, sd)
    step = step * _stretch(x, w) if plan.guard else jnp.zeros_like(step)
    least = max(_RESOLVED * eps, _FINEST) * sd
    floor = None if floor is None else floor / plan.kernel_ratio
    root, ok = _within_structure(root, step / 2, floor, plan)
    ok &= 1 / given.own >= LEAST_SIZE

    plain_own = rows.own
    if untie:
        least = jnp.where(regular, 0, least)  # There the floor stops any collapse.
        rows, distinct = merge_copies(
            rows, Rounding(step, regular), sd, least, radius, fft=plan.fft
        )
        # An atom that has to stay would draw its column's bandwidth down to nothing.
        stays = hit.any(1) & ~left_out
        held = jnp.maximum(step / 2, jnp.where(stays, normal_ratio(1 / rows.own, len(x)) * sd, 0))
        floor = held if floor is None else jnp.maximum(floor, held)
    else:
        least, distinct = jnp.maximum(least, step / 2), jnp.array(True)
    widths = jnp.maximum(bounds.width, 0 if floor is None else floor) if bounds else None

    ties = Ties(
        step=jnp.where(regular, step, 0),
        copies=jnp.where(distinct, 1, rows.own / plain_own),
        atom=jnp.where(hit.any(1), atoms[:, 0], 0),
        atom_share=jnp.where(x == atoms[:, :1], w[None], 0).sum(1),
        left_out=jnp.where(hit.any(0) & left_out, w, 0).sum(),
    )
    return Problem(
        given,
        engine(rows, fft=plan.fft),
        centre,
        root * poison(ok, x.dtype),
        jnp.where(regular, step, 0),
        Limits(floor, least, widths),
        stop_gradient(ties),
        ok,
    )


def _within_structure(
    root: Array, half_step: Array, floor: Array | None, plan: Plan
) -> tuple[Array, Array]:
    """The root in the plan's structure, and whether it has a spread in every direction."""
    structure, sd = plan.structure, deviations(root)
    # Leaving out atoms can make a rounded column constant.
    root = root + jnp.diag(jnp.where(sd > 0, 0, half_step))
    if floor is not None:
        root = add_floor(root, _TRACE_OF_FLOOR * floor, structure.unrestricted)
    root = structure.restrict(root)
    tolerance = _COLLINEAR * jnp.finfo(root.dtype).eps * sd if structure.name == "full" else 0
    floored = floor is not None and (floor > 0).all()
    return root, (jnp.diag(root) > jnp.where(floored, 0, tolerance)).all()


def _stretch(x: Array, w: Array) -> Array:
    """1 for each column, with the derivative of its scale: a rounding step stretches with it."""
    w = stop_gradient(w)[None]
    scale = (w * jnp.abs(x - (w * x).sum(1, keepdims=True))).sum(1)
    scale = jnp.where(scale > 0, scale, 1)
    return 1 + (scale - stop_gradient(scale)) / stop_gradient(scale)
