"""Stages: the separately compiled parts of a long computation, such as a bandwidth search.

Eager code can choose between stages, and so compiles only those that its data need. A stage is a
primitive, which gives it two more properties.

- Its derivative is another stage, which starts again from the inputs. So an eager `grad` reuses the
  programs of a plain call, and a backward pass stores nothing from inside a stage.
- Under `vmap` it runs a few lanes at a time, so its memory does not grow with their number.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching, mlir

from jaxkde._numerics.devices import has_mesh
from jaxkde._numerics.interrupt import wait_for
from jaxkde._numerics.lanes import in_batches, one_lane
from jaxkde._numerics.platforms import by_platform
from jaxkde._numerics.primitives import Call, Flat, primitive
from jaxkde._numerics.programs import Program, longest_axis
from jaxkde._numerics.tracing import is_staged, is_traced, promoting

_STAGE = primitive("stage")
_FEW_ROWS = 512


class _Options(NamedTuple):
    light: bool
    lanes: int
    primals: int  # The inputs after these are tangents or cotangents.


def stage(*, lanes: Callable[..., int], light: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """Makes a stage of a function that reads no traced value but its arguments.

    Its keyword-only arguments are static. Programs are kept for every value that they ever take.

    Args:
        lanes: From its keywords, how many lanes of `vmap` a GPU should run at once.
        light: Whether its work is linear in its inputs, with a small factor.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        program = Program(function, tuple(inspect.getfullargspec(function).kwonlyargs))

        @functools.wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            arrays, tree = jax.tree.flatten(arguments)
            if not (is_traced(arrays) or is_staged()):
                return wait_for(program.for_arrays(arrays, light=light)(*arguments, **options))
            if has_mesh():  # Lanes may be what is sharded.
                return program.inline(*arguments, **options)
            shapes, results = jax.tree.flatten(program.inline.eval_shape(*arguments, **options))
            whole = Call(
                _Flattened(program, tree, tuple(options.items())),
                (None,) * len(arrays),
                (None,) * len(shapes),
                _Options(light, lanes(**options), len(arrays)),
            )
            return jax.tree.unflatten(results, _STAGE.bind(*arrays, call=whole))

        return call

    return decorate


@dataclasses.dataclass(frozen=True)
class _Flattened:
    program: Program
    tree: Any
    options: tuple[tuple[str, Any], ...]

    def __call__(self, *arrays: Array, function: Any = None) -> list[Array]:
        arguments = jax.tree.unflatten(self.tree, arrays)
        return jax.tree.leaves((function or self.program.inline)(*arguments, **dict(self.options)))


@dataclasses.dataclass(frozen=True)
class _Batched:
    """A function of inputs of which some have lanes on axis 0."""

    function: Flat
    batched: tuple[bool, ...]
    lanes: int | None  # As for `stage`, or None for all at once on any platform.

    def __call__(self, *arrays: Array) -> list[Array]:
        lane, own = one_lane(self.function, arrays, self.batched)
        if self.lanes is None:
            return jax.vmap(lane)(own)
        lane = jax.checkpoint(lane, prevent_cse=False)
        return by_platform(
            cpu=lambda: jax.lax.map(lane, own), gpu=lambda: in_batches(lane, own, self.lanes)
        )


def _batch(operands: Any, axes: Any, *, call: Call) -> tuple[list[Array], list[int]]:
    arrays = [
        x if k is None else jnp.moveaxis(x, k, 0) for x, k in zip(operands, axes, strict=True)
    ]
    batched = tuple(axis is not None for axis in axes)
    # The lanes of a Jacobian differ only in their tangents, and so share most of the work.
    lanes = call.options.lanes if any(batched[: call.options.primals]) else None
    call = call._replace(function=_Batched(call.function, batched, lanes))
    return _STAGE.bind(*arrays, call=call), [0] * len(call.outputs)


def _run(*arrays: Array, call: Call) -> list[Array]:
    function, light = call.function, call.options.light
    if isinstance(function, _Flattened):
        return function(*arrays, function=function.program.for_arrays(arrays, light=light))
    # A derivative makes only a few passes over the pairs, where the stage itself may make dozens.
    light |= not isinstance(function, _Batched) and longest_axis(arrays) <= _FEW_ROWS
    return _derived_program(function).for_arrays(arrays, light=light)(*arrays)


_derived_program = functools.cache(Program)
batching.primitive_batchers[_STAGE] = _batch
_STAGE.def_impl(_run)
mlir.register_lowering(_STAGE, mlir.lower_fun(promoting(lambda *x, call: call.function(*x))))
