"""The anchor: the covariance of the data as a kernel sees it, from pairs of nearby rows.

For normal data it is their covariance. For distant clusters it is the covariance within them.

Weight each difference between rows by a Gaussian pilot of covariance K, and let E be their
covariance in the pilot's units. Normal rows of covariance Σ give E = (I + K/2Σ)⁻¹, which is solved
for Σ. That sets the next pilot, and so on until the pilot stops moving.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._bandwidth import deviations, is_close, is_wider, log_det, whiten
from jaxkde._lanes import repeat, when
from jaxkde._linalg import cholesky, diagonal, dot
from jaxkde._selection.limits import add_floor
from jaxkde._selection.problem import Problem
from jaxkde._selection.reference import normal_ratio, oversmoothed_ratio
from jaxkde._selection.structure import Structure
from jaxkde._sums.interface import Engine
from jaxkde._sums.pairs import Pairs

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


class _State(NamedTuple):
    root: Array
    turns: Array
    exploring: Array
    moving: Array


def anchor(problem: Problem, structure: Structure) -> Array:
    """A root of the anchor, within the structure. Its derivative is that of the turns taken."""
    d, n, limits = structure.d, problem.n, problem.limits

    def sharpness(share: Array) -> Array:
        """The a in K = (2/a)Σ. Of normal rows' pairs, ((1 + 2a) / (1 + a)²)^(d/2) are effective."""
        q = jnp.minimum(share, _MOST_PAIRS) ** (2 / d)
        return jnp.minimum((1 - q + jnp.sqrt(1 - q)) / q, 2 / (_PILOT * normal_ratio(n, d)) ** 2)

    def pilot_for(root: Array, a: Array) -> Array:
        # A pilot as wide as the rounding step does not see the lattice.
        pilot = jnp.sqrt(2 / a) * root
        return pilot if limits.floor is None else add_floor(pilot, 2 * limits.floor, structure)

    needed = 2 * _PAIRS_PER_ENTRY * structure.size / n**2
    steady = sharpness(jnp.maximum(_NEIGHBOURS / jnp.sqrt(n), needed))
    sharp = sharpness(_EXPLORING_NEIGHBOURS / jnp.sqrt(n))

    def turn(state: _State) -> _State:
        a = jnp.where(state.exploring, sharp, steady)
        pilot = pilot_for(state.root, a)
        root, room = _covariance_within(problem.sums, pilot, a, structure)
        usable = jnp.isfinite(root).all()
        root = jnp.where(usable, root, state.root)
        # Shrinking further would resolve single rows and their copies. Neighbours go with the
        # volume, but at worst as those of a normal cluster that lay wholly inside the pilot.
        shrinkage = jnp.minimum(log_det(pilot) - log_det(pilot_for(root, a)), d / 2 * jnp.log1p(a))
        root *= jnp.exp(jnp.where(usable, jnp.maximum(shrinkage - room, 0), 0) / d)
        root = structure.cap(root, None if limits.widths is None else limits.widths / 2)
        moved, turns = ~is_close(pilot_for(root, a), pilot, _SETTLED), state.turns + 1
        exploring = state.exploring & moved & (turns < _EXPLORING_TURNS)
        return _State(root, turns, exploring, usable & (moved | state.exploring))

    explore = (sharp > _SETTLED * steady) & (n >= _ROWS_PER_COLUMN * d - 0.5)
    # Sphering puts two clusters just two deviations apart, but many single columns can show them.
    first = jnp.where(explore, jnp.diag(deviations(problem.root)), problem.root)
    start = _State(first, jnp.int32(0), explore, jnp.array(True))
    root = repeat(turn, start, lambda state: state.moving, _MOST_TURNS).root
    pilot = pilot_for(root, steady)

    def holds_clusters() -> Array:
        sums, wide = stop_gradient((problem.sums, _SPAN * pilot))
        crowded = n * sums.near(wide).affinity(wide) >= jnp.sqrt(n)
        if d < _MANY_DIMENSIONS:
            return crowded
        return crowded & (_gain_of_a_typical_row(*stop_gradient((problem, root)), structure) > 0)

    # Near copies draw the anchor into their groups, heavy tails into their dense core, and rows
    # that lie exactly on a plane into that.
    shrunk = ~is_wider(_SPAN * root, problem.root)
    flat = (diagonal(pilot) < 3 * jnp.finfo(root.dtype).eps ** 0.5 * deviations(pilot)).any()
    return jnp.where(when(shrunk, holds_clusters, jnp.array(True)) & ~flat, root, problem.root)


def _gain_of_a_typical_row(problem: Problem, root: Array, structure: Structure) -> Array:
    """In leave-one-out log density, with a kernel made from this root over the data's own."""
    rows, floor = problem.sums.rows, problem.limits.floor

    def log_density(root: Array) -> Array:
        factor = oversmoothed_ratio(problem.n, structure.d) * root
        factor = factor if floor is None else add_floor(factor, floor, structure)
        return Pairs(rows).log_affinity_of_each(factor) - log_det(factor)

    narrow, wide = jax.lax.map(log_density, jnp.stack([root, problem.root]))
    # A far outlier loses without limit, and asinh keeps it from outvoting the rest.
    return (rows.weights * jnp.where(rows.weights > 0, jnp.arcsinh(narrow - wide), 0)).sum()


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
