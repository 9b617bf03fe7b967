"""Control flow that stays cheap under `vmap`. A *lane* is one element of its batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jaxkde._numerics.tracing import Numeric, is_traced

T = TypeVar("T")


def cond_any(condition: Numeric, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `condition`, else `otherwise`. A batched `lax.cond` would always compute."""
    if not is_traced(condition):  # An eager call need not even compile what it skips.
        return compute() if condition else otherwise
    return choose(
        condition, jax.lax.cond(any_lane(condition), compute, lambda: otherwise), otherwise
    )


def repeat(turn: Callable[[T], T], state: T, more: Callable[[T], Array], most: int) -> T:
    """`state = turn(state)` while `more(state)`, at most so often. It has a reverse mode."""

    def step(state: T, _: None) -> tuple[T, None]:
        return cond_any(more(state), lambda: turn(state), state), None

    while most and not is_traced(more(state)):
        if not more(state):
            return state
        state, most = turn(state), most - 1
    if most == 0:
        return state
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), state, length=most)[0]


def lane_by_lane(compute: Callable[[], T]) -> T:
    """`compute()`, with no derivative. Under `vmap` a CPU runs one lane after another.

    A batched loop keeps every lane busy until the slowest is done, and outgrows the cache.
    """
    program, shapes = jax.make_jaxpr(compute, return_shape=True)()
    results = _sequential(functools.partial(evaluate, program.jaxpr))(
        jax.lax.stop_gradient(list(program.consts))
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def evaluate(program: Jaxpr, constants: list[Array], *arguments: Array) -> list[Array]:
    """A traced program, with other values for what it closed over."""
    return jaxpr_as_fun(ClosedJaxpr(program, constants))(*arguments)


def one_lane(
    function: Callable[..., Sequence[Array]], inputs: Sequence[Array], batched: Sequence[bool]
) -> tuple[Callable[[Any], list[Array]], Any]:
    """The function of one lane's part of the `batched` inputs; and those inputs, to map it over."""

    def lane(own: list[Array | None]) -> list[Array]:
        return list(function(*(x if y is None else y for x, y in zip(inputs, own, strict=True))))

    return lane, [x if is_own else None for x, is_own in zip(inputs, batched, strict=True)]


def _sequential(run: Callable[[list[Array]], list[Array]]) -> Any:
    function = jax.custom_batching.custom_vmap(run)

    @function.def_vmap
    def rule(size: int, batched: list[Any], inputs: list[Array]) -> tuple[list[Array], list[bool]]:
        lane, own = one_lane(lambda *inputs: function(list(inputs)), inputs, batched[0])
        results = jax.lax.platform_dependent(
            cpu=lambda: jax.lax.map(lane, own),
            default=lambda: jax.vmap(run, ([0 if b else None for b in batched[0]],))(inputs),
        )
        return results, [True] * len(results)

    return function


def choose(condition: Array, a: T, b: T) -> T:
    """`jnp.where` over pytrees."""
    if not is_traced(condition):
        return a if condition else b
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


@jax.custom_batching.custom_vmap
def any_lane(condition: Array) -> Array:
    """The condition; or under `vmap`, whether it holds in any lane. Of a count, the greatest."""
    return condition


@any_lane.def_vmap
def _reduce_lanes(size: int, batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return any_lane(condition.max(initial=0)), False
