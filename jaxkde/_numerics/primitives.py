"""JAX primitives that stand for a whole function, and whose derivatives are the same primitive.

JAX differentiates and batches a loop by rewriting it, which fixes its length and multiplies its
memory. A primitive hides its loops until it is lowered. Its derivative in either mode is a call of
another function, so the rules here serve at any order.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxkde._numerics.tracing import promoting

Flat = Callable[..., Sequence[Array]]


class Call(NamedTuple):
    """A function of arrays, to a list of arrays.

    Each input and output has a *side*. Arrays of one side share their last axis, and the function
    may be given any part of it. An array whose side is None is always given whole.
    """

    function: Flat
    inputs: tuple[Hashable, ...]
    outputs: tuple[Hashable, ...]
    options: Any


def primitive(name: str) -> Primitive:
    """One that takes a `call`. It still needs rules to run, to lower and to batch."""
    new = Primitive(name)
    new.multiple_results = True
    new.def_abstract_eval(
        promoting(lambda *types, call: jax.make_jaxpr(call.function)(*types).out_avals)
    )

    def jvp(primals: Any, tangents: Any, *, call: Call) -> tuple[list[Array], list[Any]]:
        results = new.bind(*primals, call=call)
        moving = _where(type(tangent) is not ad.Zero for tangent in tangents)
        floats = _where(jnp.issubdtype(result.dtype, jnp.floating) for result in results)
        linear = Call(
            _Tangent(call.function, moving, floats),
            (*call.inputs, *_take(call.inputs, moving)),
            _take(call.outputs, floats),
            call.options,
        )
        changes = new.bind(*primals, *_take(tangents, moving), call=linear)
        zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        return results, _put(zeros, floats, changes)

    def transpose(cotangents: Any, *operands: Any, call: Call) -> list[Array | None]:
        linear = _where(map(ad.is_undefined_primal, operands))
        fixed = _where(k not in linear for k in range(len(operands)))
        used = _where(type(cotangent) is not ad.Zero for cotangent in cotangents)
        if not used:
            return [None] * len(operands)
        types = tuple(operands[k].aval for k in linear)
        pull_back = Call(
            _Transpose(call, linear, fixed, used, types),
            (*_take(call.inputs, fixed), *_take(call.outputs, used)),
            _take(call.inputs, linear),
            call.options,
        )
        pulled = new.bind(*_take(operands, fixed), *_take(cotangents, used), call=pull_back)
        return _put([None] * len(operands), linear, pulled)

    ad.primitive_jvps[new], ad.primitive_transposes[new] = jvp, transpose
    return new


# These are dataclasses and not closures, so that equal ones find the same compiled program.


@dataclasses.dataclass(frozen=True)
class _Tangent:
    """(inputs, tangents of the `moving` ones) → tangents of the outputs that are `floats`."""

    function: Flat
    moving: tuple[int, ...]
    floats: tuple[int, ...]

    def __call__(self, *arrays: Array) -> list[Array]:
        primals, tangents = arrays[: -len(self.moving)], arrays[-len(self.moving) :]

        def moved(*values: Array) -> list[Array]:
            return list(_take(self.function(*_put(primals, self.moving, values)), self.floats))

        return jax.jvp(moved, _take(primals, self.moving), tangents)[1]


@dataclasses.dataclass(frozen=True)
class _Transpose:
    """(the `fixed` inputs, cotangents of the `used` outputs) → cotangents of the `linear` ones."""

    call: Call
    linear: tuple[int, ...]
    fixed: tuple[int, ...]
    used: tuple[int, ...]
    types: tuple[Any, ...]  # Of the linear inputs, whole.

    def __call__(self, *arrays: Array) -> list[Array]:
        call, known, cotangents = self.call, arrays[: len(self.fixed)], arrays[len(self.fixed) :]
        sides = *_take(call.inputs, self.fixed), *_take(call.outputs, self.used)
        length = {side: x.shape[-1] for side, x in zip(sides, arrays, strict=True) if side}

        mesh = jax.typeof(arrays[0]).sharding.update(
            spec=jax.P()
        )  # Not that of `types`, for a shard.

        def blank(whole: Any, side: Hashable) -> Array:
            shape = (*whole.shape[:-1], length[side]) if side else whole.shape
            return ad.zeros_like_aval(whole.update(shape=shape, sharding=mesh))

        def linear(*values: Array) -> tuple[Array, ...]:
            inputs = _put(call.inputs, self.fixed + self.linear, known + values)
            return _take(call.function(*inputs), self.used)

        like = map(blank, self.types, _take(call.inputs, self.linear))
        return list(jax.linear_transpose(linear, *like)(cotangents))


def _where(flags: Any) -> tuple[int, ...]:
    return tuple(k for k, flag in enumerate(flags) if flag)


def _take(items: Sequence[Any], places: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple(items[k] for k in places)


def _put(items: Sequence[Any], places: tuple[int, ...], values: Sequence[Any]) -> list[Any]:
    new = dict(zip(places, values, strict=True))
    return [new.get(k, item) for k, item in enumerate(items)]
