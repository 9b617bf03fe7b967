"""Splitting rows over the mesh that `jax.set_mesh` has set.

Everything linear in n is left to XLA's partitioner. The sums run under `shard_map`, where the
shards of rows take turns to visit every device, so that none holds more than two at a time.
With no mesh, each function here is a plain call.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxkde._arrays import is_traced
from jaxkde._interrupt import wait_for
from jaxkde._sums import tiles


def count() -> int:
    """The number of devices that share the rows."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in _axes())


def compiled(*static: str, per_row: bool = False) -> Callable[[Callable[..., Any]], Any]:
    """`jax.jit` for a function that may meet a mesh with explicit axes. `static` are keywords.

    Its results are replicated; with `per_row` they are sharded as the first argument's rows are.
    An eager call waits for them, so that Ctrl-C can end it.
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

        program = jax.jit(run, static_argnames=static)

        @functools.wraps(function)
        def call(*arrays: Any, **options: Any) -> Any:
            results = program(*arrays, **options)
            return results if is_traced(results) else wait_for(results)

        return call

    return decorate


def on_shards(function: Callable[..., tuple[Any, Any]], rows: Any, shared: Any = None) -> Any:
    """Runs `function(rows, shared)` = (totals, per-row results) on each device's part of `rows`.

    Arrays in `rows` and in the per-row results have rows on their last axis. They are padded with
    zeros to divide evenly, and the results keep that padding. The totals are summed over devices.
    """
    if count() == 1:
        return function(rows, shared)
    axes, shards = _axes(), count()

    def local(rows: Any, shared: Any) -> tuple[Any, Any]:
        totals, per_row = function(_move_rows(rows, 0, -1), shared)
        return jax.lax.psum(totals, axes), _move_rows(per_row, -1, 0)

    def pad(x: Array) -> Array:
        return tiles.extend(x, -x.shape[-1] % shards)

    split, whole = PartitionSpec(axes), PartitionSpec()
    totals, per_row = jax.shard_map(
        local,
        in_specs=(split, whole),
        out_specs=(whole, split),
        axis_names=set(axes),
        check_vma=False,
    )(_move_rows(jax.tree.map(pad, rows), -1, 0), shared)
    return totals, _move_rows(per_row, 0, -1)


class Visits:
    """Create it outside `on_shards`, and use it inside to meet every device's rows in turn."""

    def __init__(self) -> None:
        self.axes, self.count = _axes(), count()

    def total(self, term: Callable[[Any, Callable[[Any], Any]], Any], own: Any) -> Any:
        """Σ term(visitor, send_back). `send_back` sums a result onto the visitor's own device."""
        if self.count == 1:
            return term(own, lambda result: result)

        def visit(source: Array) -> Any:
            def send_back(result: Any) -> Any:
                return self._only_on(source, jax.lax.psum(result, self.axes))

            return term(self._from(source, own), send_back)

        return tiles.total(visit, jnp.arange(self.count))

    def fold(self, step: Callable[[Any, Any], Any], state: Any, own: Any) -> Any:
        """`state = step(state, visitor)` for each visitor. Not for use under reverse mode."""
        if self.count == 1:
            return step(state, own)
        return jax.lax.fori_loop(0, self.count, lambda i, s: step(s, self._from(i, own)), state)

    def _from(self, source: Array, own: Any) -> Any:
        # A broadcast rather than a ring: the backward pass of a ring would store every shard.
        return jax.lax.psum(self._only_on(source, own), self.axes)

    def _only_on(self, device: Array, tree: Any) -> Any:
        here = jax.lax.axis_index(self.axes) == device
        return jax.tree.map(lambda x: jnp.where(here, x, 0), tree)


def _axes() -> tuple[str, ...]:
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)


def _move_rows(tree: Any, source: int, destination: int) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), tree)
