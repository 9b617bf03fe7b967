"""The one place that asks what the hardware is. Anything but a CPU takes the GPU's branches.

With JAXKDE_AS_GPU=1 in its environment a CPU takes them too, so that they can be tested anywhere.
"""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkde._numerics.tracing import promoting

T = TypeVar("T")

_AS_GPU = os.environ.get("JAXKDE_AS_GPU") == "1"
# The side of a tile of pairs that fits a CPU's cache, and of one that fills a GPU.
_CPU_SIDE, _GPU_SIDE = 1024, 8192


def is_cpu() -> bool:
    """For an eager call. A traced program does not yet know where it will run."""
    return not _AS_GPU and jax.default_backend() == "cpu"


def by_platform(*arrays: Any, cpu: Callable[..., T], gpu: Callable[..., T]) -> T:
    """One of two functions with the same results. Only that one is compiled."""
    return gpu(*arrays) if _AS_GPU else jax.lax.platform_dependent(*arrays, cpu=cpu, default=gpu)


def implement(primitive: Primitive, run: Callable[..., Any]) -> None:
    """Runs and lowers a primitive by a JAX function, which also gets the keyword `on_cpu`."""
    run = promoting(run)
    primitive.def_impl(lambda *arrays, **params: run(*arrays, **params, on_cpu=is_cpu()))
    for platform, on_cpu in ("cpu", not _AS_GPU), (None, False):
        rule = mlir.lower_fun(functools.partial(run, on_cpu=on_cpu))
        mlir.register_lowering(primitive, rule, platform)


def tile_side(on_cpu: bool) -> int:
    return _CPU_SIDE if on_cpu else _GPU_SIDE
