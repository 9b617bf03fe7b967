"""Textbook LSCV: its first local minimum below an oversmoothed start, if that is sound."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.tree_util import Partial

from jaxkde._engines.interface import Engine, View
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.linalg import diagonal
from jaxkde._selection.cross_validation import CrossValidation
from jaxkde._selection.driver import Criterion
from jaxkde._selection.plan import Plan, light_stage
from jaxkde._selection.problem import Problem
from jaxkde._selection.result import Reason, first_of

# Halving a sound bandwidth raises LSCV by at least this share of the rise in V. Copies of rows
# cancel that rise.
_CLIMB = 0.6
# Copies of rows look the same to a kernel this many times narrower. Real structure does not.
_MUCH_FINER = 50


def build(problem: Problem, plan: Plan) -> Criterion:
    return _build(problem, plan=plan.basic)


@light_stage
def _build(problem: Problem, *, plan: Plan) -> Criterion:
    sums, lscv = problem.sums, CrossValidation.of(problem.sums.rows)
    return Criterion(
        Partial(_loss),
        (lscv, diagonal(problem.oversmoothed)),
        problem.oversmoothed,
        value=Partial(CrossValidation.value, lscv, sums),
        flat=None,
        uses_view=True,
        diagnose=Partial(_diagnose, lscv, sums),
    )


def _loss(factor: Array, view: View, args: tuple[CrossValidation, Array]) -> tuple[Array, Array]:
    lscv, oversmoothed = args
    criterion = lscv.scaled(view, factor)
    return lscv.loss(criterion, stop_gradient(oversmoothed)), criterion.value


def _diagnose(lscv: CrossValidation, sums: Engine, factor: Array) -> Array:
    d = len(factor)

    def measure(state: tuple[Array, Array], shrink: Array) -> tuple[tuple[Array, Array], Array]:
        def halve() -> tuple[Array, Array]:
            view, both = sums.near(factor / (2 * shrink)), jnp.stack([factor / 2, factor]) / shrink
            narrow, wide = jax.lax.map(lambda at: lscv.over_variance(view, at), both)
            return narrow - wide * 2.0**-d >= _CLIMB * (1 - 2.0**-d), -wide

        state = cond_any(~state[0], halve, state)
        return state, state[1]

    start, shrinks = (jnp.array(False), 0 * lscv.own), jnp.array([1, _MUCH_FINER], factor.dtype)
    (climbs, _), (neighbours, _) = jax.lax.scan(measure, start, shrinks)
    # The fourth root of n^(4/(d+4)), which is about how many rows a sound kernel holds.
    few = ~(neighbours >= lscv.own ** (-1 / (d + 4)))
    return first_of(
        (~climbs, Reason.REPEATED_ROWS), (few, Reason.FEW_NEIGHBOURS), otherwise=Reason.NONE
    )
