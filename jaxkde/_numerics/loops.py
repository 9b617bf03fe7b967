"""A sum with a traced number of terms. Unlike a `while_loop`, it has a reverse mode.

It is a primitive, and its derivative is the sum of its terms' derivatives. So it takes only the
turns that it needs, and a backward pass stores nothing for each.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching

from jaxkde._numerics.lanes import any_lane, evaluate
from jaxkde._numerics.platforms import implement
from jaxkde._numerics.primitives import Call, primitive
from jaxkde._numerics.tracing import varying_like

_UP_TO = primitive("up_to")


def up_to(
    count: Array,
    term: Callable[[Array], Array],
    combine: Callable[[Array, Array], Array] = jnp.add,
    start: float = 0.0,
) -> Array:
    """Σ term(i) for i < count. With another way to `combine` them, it has no derivative."""
    count = jnp.asarray(count, jnp.int32)
    zero = varying_like(jnp.int32(0), count)
    # Under `vmap` every lane takes as many turns as the longest.
    program = jax.make_jaxpr(lambda i: jnp.where(i < count, term(i), start))(zero)
    inputs = [jnp.asarray(array) for array in program.consts]
    inputs = inputs if combine is jnp.add else jax.lax.stop_gradient(inputs)
    jaxpr = program.jaxpr
    turn = jax.jit(lambda i, *inputs: evaluate(jaxpr, list(inputs), i))
    call = Call(turn, (None,) * (1 + len(inputs)), (None,), (combine, start))
    return _UP_TO.bind(any_lane(count), *inputs, call=call)[0]


def _run(count: Array, *inputs: Array, call: Call, on_cpu: bool) -> list[Array]:
    (combine, start), turn = call.options, jax.jit(call.function)

    def add(i: Array, totals: list[Array]) -> list[Array]:
        return list(map(combine, totals, turn(i, *inputs)))

    types = jax.make_jaxpr(turn)(count, *inputs).out_avals
    blank = [ad.zeros_like_aval(kind) + start for kind in types]
    return jax.lax.fori_loop(jnp.zeros_like(count), count, add, blank)


def _batch(operands: Any, axes: Any, *, call: Call) -> tuple[list[Array], list[int]]:
    call = call._replace(function=jax.vmap(call.function, tuple(axes)))
    return _UP_TO.bind(*operands, call=call), [0] * len(call.outputs)


batching.primitive_batchers[_UP_TO] = _batch
implement(_UP_TO, _run)
