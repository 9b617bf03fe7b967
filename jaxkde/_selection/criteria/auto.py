"""The default criterion: LSCV, steadied against its own noise.

    J(H) = loss(LSCV(H) + SE(H)) + b·D(H) + P(H)

SE is LSCV's standard error, so a gain that rests on a few pairs counts for little. D is how far the
shape of H is from the anchor's, so a kernel becomes a needle only on strong evidence. P is 0
unless H is larger than any density calls for, as SE would make it for a few dozen rows. SE and b
fade as n grows, so the minimum tends to LSCV's.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jaxkde._engines.interface import View
from jaxkde._numerics.factors import deviations, log_det, whiten
from jaxkde._numerics.linalg import diagonal
from jaxkde._numerics.rows import extent
from jaxkde._selection.cross_validation import CrossValidation
from jaxkde._selection.driver import Criterion
from jaxkde._selection.limits import add_floor
from jaxkde._selection.plan import Plan, light_stage
from jaxkde._selection.problem import Problem
from jaxkde._selection.reference import oversmoothed_ratio
from jaxkde._selection.structure import Structure

# b, and what it gains for each free parameter of H. With less, LSCV bends the kernel along a few
# close pairs: at b = 5 it lost 20 nats a point in 20 dimensions. Twice as much changes little.
_STIFFNESS, _STIFFNESS_PER_PARAMETER = 5.0, 0.2
# Beyond this many rows, b falls as the variance of LSCV's minimum does, which is as n^(−d/(d+4)).
_MANY_ROWS = 2000
# P is this many times d·s², for a kernel eˢ times as wide as the oversmoothed one. It is several
# times the loss's own curvature, and no more, so that one learning rate still suits any data.
_CEILING_STIFFNESS = 6.0


class _Args(NamedTuple):
    lscv: CrossValidation
    anchored: Array  # The oversmoothed factor for the anchor, above the floor.
    spread: Array  # (d,)
    ceiling: Array  # The log determinant of the data's own oversmoothed factor.
    stiffness: Array | float  # b


def build(problem: Problem, plan: Plan) -> Criterion:
    return _build(problem, plan=plan.basic)


@light_stage
def _build(problem: Problem, *, plan: Plan) -> Criterion:
    # With one parameter there is no shape to hold, and the descent finds clusters by itself.
    root = problem.root if plan.structure.size == 1 else problem.anchor
    structure, floor = plan.structure, problem.limits.floor
    assert floor is not None
    anchored = add_floor(oversmoothed_ratio(problem.n, structure.d) * root, floor, structure)
    # Two rows that are each spread evenly over a step δ differ by a variance of δ²/6 more.
    spread = problem.step / math.sqrt(6)
    ceiling = _ceiling(problem, add_floor(problem.oversmoothed, floor, structure))
    lscv = CrossValidation.of(problem.sums.rows)
    args = _Args(lscv, anchored, spread, ceiling, _stiffness(problem.n, plan))
    given = CrossValidation.of(problem.given), plan.route.engine(problem.given)
    value = Partial(CrossValidation.value, *given)
    return Criterion(Partial(_loss, structure), args, anchored, value, flat=None, uses_view=True)


def _stiffness(n: Array, plan: Plan) -> Array | float:
    d, b = plan.structure.d, _STIFFNESS + _STIFFNESS_PER_PARAMETER * plan.structure.size
    if plan.route.subsampled:  # The noise of a subset does not fall with n.
        return b
    return b * jnp.minimum(_MANY_ROWS / n, 1) ** (d / (d + 4))


def _ceiling(problem: Problem, widest: Array) -> Array:
    x, w, bounds = problem.sums.rows[:3]
    if bounds is None:
        return log_det(widest)
    # Against a bound a density can be flat, and then no kernel is too wide.
    (least, most), reach = extent(x, w), deviations(widest)
    touches = ((least - bounds.low < reach) | (bounds.high - most < reach)).any()
    return jnp.where(touches, jnp.inf, log_det(widest))


def _loss(structure: Structure, factor: Array, view: View, args: _Args) -> tuple[Array, Array]:
    (lscv, anchored, spread, ceiling, stiffness), d = args, len(factor)
    # Distinct pairs are spread over the rounding, so that they do not reward a kernel that
    # resolves the lattice. A row's own pair is not.
    wider = add_floor(factor, spread, structure.unrestricted)
    criterion = lscv.scaled(view, wider)
    variance = lscv.variance(factor, criterion)
    criterion = criterion._replace(
        size=criterion.size + (variance - lscv.variance(wider, criterion))
    )
    # For pair terms t = φ_2H − 2φ_H, SE² = 2 ∫t² ∫f² / n². Here ∫t² = c·nV, and ∫f² is about
    # V times the number of rows that share a kernel.
    c = 2 ** (-d / 2) - 4 * (2 / 3) ** (d / 2) + 4
    sharing = 1 + jnp.maximum(1 - criterion.size / variance, 0)
    error = variance * jnp.sqrt(2 * c * sharing * lscv.own)
    loss = lscv.loss(criterion._replace(size=criterion.size + error), diagonal(anchored))
    loss += stiffness * _distortion(whiten(anchored, factor))
    loss += _CEILING_STIFFNESS / d * jnp.maximum(log_det(factor) - ceiling, 0) ** 2
    return loss, criterion.value


def _distortion(shape: Array) -> Array:
    """D = d log(tr S / d) − log det S, for S = shape·shapeᵀ. It is 0 where S is a multiple of I."""
    return len(shape) * jnp.log((shape**2).sum() / len(shape)) - 2 * log_det(shape)
