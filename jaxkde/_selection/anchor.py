"""The anchor: the covariance of the data as a kernel sees it, from pairs of nearby rows.

For normal data it is their covariance. For distant clusters it is the covariance within them.

Weight each difference between rows by a Gaussian pilot of covariance K, and let E be their
covariance in the pilot's units. Normal rows of covariance Σ give E = (I + K/2Σ)⁻¹, which is solved
for Σ. That sets the next pilot, and so on until the pilot stops moving.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._engines.interface import Engine
from jaxkde._numerics.factors import deviations, is_close, is_wider, log_det, whiten
from jaxkde._numerics.lanes import choose, cond_any, repeat
from jaxkde._numerics.linalg import cholesky, diagonal, dot
from jaxkde._numerics.tracing import constant
from jaxkde._selection.limits import add_floor
from jaxkde._selection.plan import Plan, heavy_stage, light_stage
from jaxkde._selection.problem import Problem
from jaxkde._selection.reference import normal_ratio, oversmoothed_ratio
from jaxkde._selection.structure import Structure

# The pilot is this many normal references wide, or wider if it would rest on too few pairs.
_PILOT = 1.5
# A steady pilot gives a normal row this many times √n effective neighbours, and each entry of a
# full matrix this many effective pairs. With fewer, it flattens onto chance alignments of rows.
_NEIGHBOURS, _PAIRS_PER_ENTRY, _MOST_PAIRS = 1.5, 60, 0.9
# In many dimensions a steady pilot is too wide to see clusters. So the first few turns explore with
# one of this many times √n neighbours, given enough rows to a column for clusters to have a shape.
_EXPLORING_NEIGHBOURS, _EXPLORING_TURNS, _ROWS_PER_COLUMN = 0.5, 6, 6
# The pilot has settled once it moves by less than this factor. Most data take two or three turns.
_SETTLED, _MOST_TURNS = 1.1, 14
# A pilot this many times wider takes in most of a group, in any dimension. Clusters hold √n rows.
_SPAN = 3
# From this many columns on, a small dense core can hold nearly all of the close pairs.
_MANY_DIMENSIONS = 4
# Keeps Σ definite in a column that is constant within the pilot, and finite in one that is flat.
# It is above the sums' rounding error, and still lets a turn shrink the pilot thirtyfold.
_RIDGE = 1e-3


class _Sharpness(NamedTuple):
    """The a in K = (2/a)Σ, for a steady pilot and for one that explores."""

    steady: Array
    sharp: Array


class _State(NamedTuple):
    root: Array
    turns: Array
    exploring: Array
    moving: Array


def anchor(problem: Problem, plan: Plan) -> Array:
    """A root of the anchor, within the structure. Its derivative is that of the turns taken."""
    plan = plan.basic
    sharpness, state = _start(problem, plan=plan)
    turn = functools.partial(_turn, problem, sharpness, plan=plan)
    state = repeat(turn, state, lambda state: state.moving, _MOST_TURNS)
    fixed = constant((problem, state.root, sharpness.steady))
    # Near copies draw the anchor into their groups, heavy tails into their dense core, and rows
    # that lie exactly on a plane into that.
    shrunk, solid = _inspect(*fixed, plan=plan)
    sound = cond_any(shrunk, lambda: _holds_clusters(*fixed, plan=plan), solid)
    return choose(sound, state.root, problem.root)


@light_stage
def _start(problem: Problem, *, plan: Plan) -> tuple[_Sharpness, _State]:
    d, n = plan.structure.d, problem.n

    def sharpness(share: Array) -> Array:
        """Of normal rows' pairs, a share ((1 + 2a) / (1 + a)²)^(d/2) are effective."""
        q = jnp.minimum(share, _MOST_PAIRS) ** (2 / d)
        return jnp.minimum((1 - q + jnp.sqrt(1 - q)) / q, 2 / (_PILOT * normal_ratio(n, d)) ** 2)

    needed = 2 * _PAIRS_PER_ENTRY * plan.structure.size / n**2
    steady = sharpness(jnp.maximum(_NEIGHBOURS / jnp.sqrt(n), needed))
    sharp = sharpness(_EXPLORING_NEIGHBOURS / jnp.sqrt(n))
    explore = (sharp > _SETTLED * steady) & (n >= _ROWS_PER_COLUMN * d - 0.5)
    # Sphering puts two clusters just two deviations apart, but many single columns can show them.
    first = jnp.where(explore, jnp.diag(deviations(problem.root)), problem.root)
    return _Sharpness(steady, sharp), _State(first, jnp.int32(0), explore, jnp.array(True))


@heavy_stage
def _turn(problem: Problem, sharpness: _Sharpness, state: _State, *, plan: Plan) -> _State:
    structure, limits, d = plan.structure, problem.limits, plan.structure.d
    a = jnp.where(state.exploring, sharpness.sharp, sharpness.steady)
    pilot_for = functools.partial(_pilot, a=a, problem=problem, structure=structure)
    pilot = pilot_for(state.root)
    root, room = _covariance_within(problem.sums, pilot, a, structure)
    usable = jnp.isfinite(root).all()
    root = jnp.where(usable, root, state.root)
    # Shrinking further would resolve single rows and their copies. Neighbours go with the
    # volume, but at worst as those of a normal cluster that lay wholly inside the pilot.
    shrinkage = jnp.minimum(log_det(pilot) - log_det(pilot_for(root)), d / 2 * jnp.log1p(a))
    root *= jnp.exp(jnp.where(usable, jnp.maximum(shrinkage - room, 0), 0) / d)
    root = structure.cap(root, None if limits.widths is None else limits.widths / 2)
    moved, turns = ~is_close(pilot_for(root), pilot, _SETTLED), state.turns + 1
    exploring = state.exploring & moved & (turns < _EXPLORING_TURNS)
    moving = usable & (moved | state.exploring)
    return _State(root, turns, exploring, moving)


@light_stage
def _inspect(problem: Problem, root: Array, a: Array, *, plan: Plan) -> tuple[Array, Array]:
    """Whether it is far narrower than the data, though not flat; and whether it is not flat."""
    pilot = _pilot(root, a, problem, plan.structure)
    flat = (diagonal(pilot) < 3 * jnp.finfo(pilot.dtype).eps ** 0.5 * deviations(pilot)).any()
    return ~is_wider(_SPAN * root, problem.root) & ~flat, ~flat


@heavy_stage
def _holds_clusters(problem: Problem, root: Array, a: Array, *, plan: Plan) -> Array:
    n, wide = problem.n, _SPAN * _pilot(root, a, problem, plan.structure)
    crowded = n * problem.sums.near(wide).affinity(wide) >= jnp.sqrt(n)
    if plan.structure.d < _MANY_DIMENSIONS:
        return crowded
    return crowded & (_gain_of_a_typical_row(problem, root, plan) > 0)


def _pilot(root: Array, a: Array, problem: Problem, structure: Structure) -> Array:
    # A pilot as wide as the rounding step does not see the lattice.
    pilot, floor = jnp.sqrt(2 / a) * root, problem.limits.floor
    return pilot if floor is None else add_floor(pilot, 2 * floor, structure)


def _gain_of_a_typical_row(problem: Problem, root: Array, plan: Plan) -> Array:
    """In leave-one-out log density, with a kernel made from this root over the data's own."""
    structure, floor = plan.structure, problem.limits.floor
    sums = plan.route.term_by_term(problem.sums.rows)

    def log_density(root: Array) -> tuple[Array, Array]:
        factor = oversmoothed_ratio(problem.n, structure.d) * root
        factor = factor if floor is None else add_floor(factor, floor, structure)
        logs, weights = sums.log_affinity_of_each(factor)
        return logs - log_det(factor), weights

    (narrow, wide), (w, _) = jax.lax.map(log_density, jnp.stack([root, problem.root]))
    # A far outlier loses without limit, and asinh keeps it from outvoting the rest.
    return (w * jnp.where(w > 0, jnp.arcsinh(narrow - wide), 0)).sum()


def _covariance_within(
    sums: Engine, pilot: Array, a: Array, structure: Structure
) -> tuple[Array, Array]:
    """A root of Σ, or NaN, from one pilot for which normal rows would have K = (2/a)Σ.

    Also how far the log of a row's neighbours can fall before they are under √n/2.
    """
    d, n, view = structure.d, 1 / sums.rows.own, sums.near(pilot)
    identity = jnp.eye(d, dtype=pilot.dtype)
    # The slope of Σ wᵢwⱼ exp(−|u|²/2) in the pilot is the same sum of uuᵀ.
    weight, slope = jax.value_and_grad(lambda step: view.affinity(structure.move(pilot, step)))(
        jnp.zeros(structure.size, pilot.dtype)
    )
    reaches = weight > 0
    neighbours, normal_neighbours = n * jnp.where(reaches, weight, 1), (n - 1) * (1 + a) ** (-d / 2)
    spread = structure.symmetric(slope) * n / neighbours

    # Σ ∝ E(I − E)⁻¹. Counting own pairs in the second E keeps I − E definite.
    gap = (1 + _RIDGE) * identity - spread * neighbours / (neighbours + 1)
    gap_root, definite = _root_if_definite(gap)
    undo = whiten(gap_root, identity)
    normal_spread = a / (1 + a)
    normal_gap = 1 - normal_spread * normal_neighbours / (normal_neighbours + 1)
    ratio = dot(spread, dot(undo.T, undo)) * normal_gap / normal_spread
    change, positive = _root_if_definite(ratio + _RIDGE * identity)

    root = jnp.where(reaches & definite & positive, jnp.sqrt(a / 2) * dot(pilot, change), jnp.nan)
    return root, jnp.log(2 * neighbours / jnp.minimum(normal_neighbours, jnp.sqrt(n)))


def _root_if_definite(matrix: Array) -> tuple[Array, Array]:
    """The Cholesky factor, or I, so that a failure leaves no NaN in a derivative; and which."""
    definite = cholesky(stop_gradient(matrix))[-1, -1] > 0
    return cholesky(jnp.where(definite, matrix, jnp.eye(len(matrix), dtype=matrix.dtype))), definite
