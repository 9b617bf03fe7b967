"""What a criterion is built from: the rows with their ties dealt with, their scale and limits."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._engines.interface import Engine, Rows
from jaxkde._engines.subset import measure_importance
from jaxkde._inputs.groups import is_balanced
from jaxkde._inputs.sample import Sample, clean, is_sound
from jaxkde._numerics.factors import deviations, is_valid
from jaxkde._numerics.tracing import constant, poison
from jaxkde._selection.dependence import with_effective_size
from jaxkde._selection.limits import Limits, add_floor
from jaxkde._selection.plan import Plan, Request, heavy_stage, light_stage
from jaxkde._selection.reference import normal_ratio, oversmoothed_ratio
from jaxkde._selection.result import Ties
from jaxkde._survey.anchor import Anchor, find_anchor, weights_without_copies
from jaxkde._survey.columns import Columns, on_atoms
from jaxkde._survey.spread import robust_root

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
    anchor: Array  # The same within their parts,
    pooled: Array  # and that, widened to the parts' own size.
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


class _Untied(NamedTuple):
    weights: Array
    counts: Array
    anchor: Anchor


def pose(request: Request, plan: Plan, *, untie: bool) -> Problem:
    """With `untie`, atoms are left out, copies count once, and rounding sets a floor."""
    sample, found, untied = request.sample, request.survey, None
    ok = np.True_ if request.init is None else is_valid(constant(request.init))
    if untie:
        weights = weights_without_copies(sample, found)
        untied = _Untied(weights, found.draws, find_anchor(sample, found))
    problem = _describe(sample, found.columns, untied, request.floor, ok, plan=plan.basic)
    # The tests of a textbook minimum are for the own pairs as they are.
    return allow_for_groups(problem, plan) if plan.criterion != "lscv" else problem


def allow_for_groups(problem: Problem, plan: Plan) -> Problem:
    return problem if problem.given.groups is None else _resized(problem, plan=plan.basic)


def least_width(sd: Array) -> Array:
    return max(_RESOLVED * float(jnp.finfo(sd.dtype).eps), _FINEST) * sd


def limits_above(floor: Array | None, least: Array, rows: Rows) -> Limits:
    if rows.bounds is None:
        return Limits(floor, least, None)
    return Limits(floor, least, jnp.maximum(rows.bounds.diameter, 0 if floor is None else floor))


@light_stage
def _describe(
    sample: Sample,
    columns: Columns,
    untied: _Untied | None,
    floor: Array | None,
    ok: Array,
    *,
    plan: Plan,
) -> Problem:
    structure, groups = plan.structure, sample.groups
    ok &= is_sound(sample, 2) & (floor is None or ((floor >= 0) & (floor < jnp.inf)).all())
    x, w, bounds = clean(sample, ok)
    rows = given = Rows.of(x, w, bounds, sample.counts)._replace(groups=groups)
    hit, left_out, copies = on_atoms(x, columns.spikes), jnp.array(False), jnp.ones_like(w[0])
    if untied is not None:
        rows, left_out = _without_atoms(given, untied, hit.any(0))
        copies = (
            (w > 0).sum() if sample.counts is None else jnp.where(w > 0, sample.counts, 0).sum()
        )
        copies = copies.astype(w.dtype) / untied.counts.sum()
    if bounds is not None and bounds.periodic:
        bounds = bounds.turned_to(x, w)
        rows = rows._replace(columns=bounds.wrap(x), bounds=bounds)

    centre, root = robust_root(rows.columns, rows.weights, rows.own, full=structure.name == "full")
    sd = deviations(root)
    step = columns.step * _stretch(rows.columns, w) * plan.guard
    least = least_width(sd)
    root, spread = _within_structure(root, step / 2, floor, plan)
    ok = spread & (1 / given.own >= LEAST_SIZE) & (groups is None or is_balanced(w, groups))
    anchor = pooled = root = root * poison(ok, x.dtype)

    if untied is None:
        limits = limits_above(floor, jnp.maximum(least, step / 2), rows)
    else:
        anchor = jnp.where(untied.anchor.is_split, structure.restrict(untied.anchor.root), root)
        pooled = anchor * jnp.where(untied.anchor.is_split, untied.anchor.shortfall, 1)
        # An atom that has to stay would draw its column's bandwidth down to nothing.
        held = jnp.where(hit.any(1) & ~left_out, normal_ratio(1 / rows.own, len(x)) * sd, 0)
        floor = jnp.maximum(jnp.maximum(step / 2, held), 0 if floor is None else floor)
        # On a lattice the floor stops any collapse.
        limits = limits_above(floor, jnp.where(columns.regular, 0, least), rows)

    lattice, largest = jnp.where(columns.regular, step, 0), columns.spikes[:, :1]
    for spike in columns.spikes.T[1:]:
        largest = jnp.where(jnp.isinf(largest), spike[:, None], largest)
    ties = Ties(
        step=jnp.where((columns.users_step > 0) & plan.guard, columns.users_step, lattice),
        copies=copies,
        atom=jnp.where(hit.any(1), largest[:, 0], 0),
        atom_share=jnp.where(x == largest, w[None], 0).sum(1),
        left_out=jnp.where(hit.any(0) & left_out, w, 0).sum(),
    )
    if plan.route.subsampled:
        importance = measure_importance(rows, root)
        given, rows = (part._replace(importance=importance) for part in (given, rows))
    sums = plan.route.engine(rows)
    ties = stop_gradient(ties)
    return Problem(given, sums, centre, root, anchor, pooled, lattice, limits, ties, ok)


def _without_atoms(given: Rows, untied: _Untied, on_an_atom: Array) -> tuple[Rows, Array]:
    """The rows without their copies; and whether enough remain for atoms to be left out too."""
    (x, w, bounds), groups = given[:3], given.groups
    w = untied.weights.astype(w.dtype) + 0 * stop_gradient(w)  # Bad input has made w NaN.
    kept = jnp.where(on_an_atom, 0, w)
    rest = Rows.of(x, stop_gradient(kept), None, untied.counts)
    left_out = rest.weights.sum() ** 2 > _ROWS_PER_COLUMN * len(x) * rest.own
    if groups is not None:
        left_out &= is_balanced(kept, groups)
    kept = jnp.where(left_out, kept, w)
    return Rows.of(x, kept / kept.sum(), bounds, untied.counts)._replace(groups=groups), left_out


@heavy_stage
def _resized(problem: Problem, *, plan: Plan) -> Problem:
    return problem._replace(sums=plan.route.engine(with_effective_size(problem.sums, problem.root)))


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
