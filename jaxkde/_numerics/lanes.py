"""Control flow that stays cheap under `vmap`. A *lane* is one element of its batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun

from jaxkde._numerics.platforms import by_platform
from jaxkde._numerics.tracing import Numeric, is_traced, varying_like

T = TypeVar("T")


def cond_any(condition: Numeric, compute: Callable[[], T], otherwise: T) -> T:
    """`compute()` if `condition`, else `otherwise`. A batched `lax.cond` would always compute."""
    if not is_traced(condition):  # An eager call need not even compile what it skips.
        return compute() if condition else otherwise
    # Only inside a `shard_map` must the branches agree on the devices that they vary over.
    like = jax.sharding.get_abstract_mesh().manual_axes and (otherwise, jax.eval_shape(compute))
    result = jax.lax.cond(
        any_lane(condition),
        lambda: varying_like(compute(), (condition, like)),
        lambda: varying_like(otherwise, (condition, like)),
    )
    return choose(condition, result, otherwise)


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
    start = varying_like(state, state)
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, length=most)[0]


def lane_by_lane(compute: Callable[[], T], most: int | None = None) -> T:
    """`compute()`, with no derivative. Under `vmap` a CPU runs one lane after another.

    A batched loop keeps every lane busy until the slowest is done, and outgrows the cache. A GPU
    runs at `most` so many lanes at once.
    """
    program, shapes = jax.make_jaxpr(compute, return_shape=True)()
    results = _sequential(functools.partial(evaluate, program.jaxpr), most)(
        jax.lax.stop_gradient(list(program.consts))
    )
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def in_batches(lane: Callable[[Any], list[Array]], inputs: Any, most: int | None) -> list[Array]:
    """`vmap(lane)(inputs)`, with the memory of at `most` so many lanes."""
    count = len(jax.tree.leaves(inputs)[0])
    if most is None or count <= most:
        return jax.vmap(lane)(inputs)
    batches = -(-count // most)  # They are equal, since a remainder would be compiled apart.
    number = jnp.minimum(jnp.arange(count + -count % batches), count - 1).reshape(batches, -1)
    results = jax.lax.map(jax.vmap(lane), jax.tree.map(lambda x: x[number], inputs))
    return [jax.lax.collapse(x, 0, 2)[:count] for x in results]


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


def _sequential(run: Callable[[list[Array]], list[Array]], most: int | None) -> Any:
    function = jax.custom_batching.custom_vmap(run)

    @function.def_vmap
    def rule(size: int, batched: list[Any], inputs: list[Array]) -> tuple[list[Array], list[bool]]:
        lane, own = one_lane(lambda *inputs: function(list(inputs)), inputs, batched[0])
        plain, _ = one_lane(lambda *inputs: run(list(inputs)), inputs, batched[0])
        results = by_platform(
            cpu=lambda: jax.lax.map(lane, own), gpu=lambda: in_batches(plain, own, most)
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
