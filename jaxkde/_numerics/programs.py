"""Compiling a function for eager calls, whose first run should not be long in coming."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxkde._numerics.interrupt import wait_for
from jaxkde._numerics.platforms import is_cpu
from jaxkde._numerics.tracing import is_staged, is_traced, is_transformed, promoting

# Each of these saves compile time: fewer and larger modules, and no costly passes.
_QUICK: dict[str, Any] = {
    "xla_cpu_parallel_codegen_split_count": 4,
    "xla_llvm_disable_expensive_passes": True,
}
# XLA's older CPU emitter compiles in about half the time. Only JAX 0.10 is known to have it.
if jax.__version_info__ < (0, 11):
    _QUICK["xla_cpu_use_fusion_emitters"] = False
# While no axis is longer than the first, those options halve a first call and add about a fifth to
# a later one. Under the second, work that is linear in its inputs needs no optimising at all.
_SHORT, _VERY_SHORT = 2**16, 2048


def compiled(
    *static: str, per_row: bool = False, heavy: bool = False, own: bool = False
) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for a function that may meet a mesh with explicit axes. `static` are keywords.

    Its results are replicated; with `per_row` they are sharded as the first argument's rows are.
    An eager call waits for them, so that Ctrl-C can end it. A `heavy` function runs long even on
    small inputs, and so is always optimised. One that is a user's `own` may close over tracers.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def run(*arrays: Any, **options: Any) -> Any:
            bound = functools.partial(function, **options)
            if not (explicit := jax.sharding.get_abstract_mesh().explicit_axes):
                return bound(*arrays)
            spec = (
                tuple(jax.typeof(jax.tree.leaves(arrays)[0]).sharding.spec)[:-1] if per_row else ()
            )
            out = PartitionSpec(*spec)
            return jax.sharding.auto_axes(bound, axes=explicit, out_sharding=out)(*arrays)

        program = Program(run, static)

        @functools.wraps(function)
        def call(*arrays: Any, **options: Any) -> Any:
            if heavy or (is_transformed() and (own or is_traced(arrays) or is_staged())):
                results = program.inline(*arrays, **options)
            else:
                results = program.for_arrays(jax.tree.leaves(arrays), light=False)(
                    *arrays, **options
                )
            return results if is_traced(results) else wait_for(results)

        return call

    return decorate


class Program:
    """A function under `jax.jit`, at each level of effort that the compiler can put into it."""

    def __init__(self, function: Callable[..., Any], static: tuple[str, ...] = ()) -> None:
        jit = functools.partial(jax.jit, promoting(function), static_argnames=static)
        self.inline = jit()  # Only this one can be called inside another program.
        self._quick, self._unoptimised = (
            jit(compiler_options={"xla_backend_optimization_level": level, **_QUICK})
            for level in (1, 0)
        )

    def for_arrays(self, arrays: Any, *, light: bool) -> Any:
        """The one for an eager call. A `light` function's work is linear in its inputs."""
        longest = longest_axis(arrays)
        if longest > _SHORT or not is_cpu():
            return self.inline
        return self._unoptimised if light and longest <= _VERY_SHORT else self._quick


def longest_axis(arrays: Any) -> int:
    return max((size for x in arrays for size in getattr(x, "shape", ())), default=1)
