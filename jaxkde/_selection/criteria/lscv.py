"""Textbook LSCV: its first local minimum below an oversmoothed start, if that is sound."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._lanes import when
from jaxkde._linalg import diagonal
from jaxkde._selection.cross_validation import CrossValidation
from jaxkde._selection.driver import Criterion
from jaxkde._selection.plan import Plan
from jaxkde._selection.problem import Problem
from jaxkde._selection.result import Reason, first_of
from jaxkde._sums.interface import Engine, View

# Halving a sound bandwidth raises LSCV by at least this share of the rise in V. Copies of rows
# cancel that rise.
_CLIMB = 0.6
# They do so at every scale, but real structure does not at one this many times finer.
_MUCH_FINER = 50


def build(problem: Problem, plan: Plan) -> Criterion:
    sums, lscv = problem.sums, CrossValidation.of(problem.sums.rows)
    return Criterion(
        _loss,
        (lscv, stop_gradient(diagonal(problem.oversmoothed))),
        problem.oversmoothed,
        value=lambda factor: lscv.value(sums, factor),
        flat=None,
        uses_view=True,
        judge=lambda factor: _judge(*stop_gradient((lscv, sums)), factor),
    )


def _loss(factor: Array, view: View, args: tuple[CrossValidation, Array]) -> tuple[Array, Array]:
    lscv, oversmoothed = args
    criterion = lscv.scaled(view, factor)
    return lscv.loss(criterion, oversmoothed), criterion.value


def _judge(lscv: CrossValidation, sums: Engine, factor: Array) -> Array:
    d = len(factor)

    def measure(state: tuple[Array, Array], shrink: Array) -> tuple[tuple[Array, Array], Array]:
        def halve() -> tuple[Array, Array]:
            view, both = sums.near(factor / (2 * shrink)), jnp.stack([factor / 2, factor]) / shrink
            narrow, wide = jax.lax.map(lambda at: lscv.over_variance(view, at), both)
            return narrow - wide * 2.0**-d >= _CLIMB * (1 - 2.0**-d), -wide

        state = when(~state[0], halve, state)
        return state, state[1]

    start, shrinks = (jnp.array(False), 0 * lscv.own), jnp.array([1, _MUCH_FINER], factor.dtype)
    (climbs, _), (neighbours, _) = jax.lax.scan(measure, start, shrinks)
    # A smooth density's kernel holds about n^(4/(d+4)) rows. The fourth root of that is too few.
    few = ~(neighbours >= lscv.own ** (-1 / (d + 4)))
    return first_of(
        (~climbs, Reason.REPEATED_ROWS), (few, Reason.FEW_NEIGHBOURS), otherwise=Reason.NONE
    )
