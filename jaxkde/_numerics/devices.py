"""Splitting rows over the mesh that `jax.set_mesh` has set.

Everything linear in n is left to XLA's partitioner. The sums run under `shard_map`.
With no mesh, each function here is a plain call.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxkde._numerics import chunks


def count() -> int:
    """The number of devices that share the rows."""
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in _axes())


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
        return chunks.extend(x, -x.shape[-1] % shards)

    split, whole = PartitionSpec(axes), PartitionSpec()
    totals, per_row = jax.shard_map(
        local,
        in_specs=(split, whole),
        out_specs=(whole, split),
        axis_names=set(axes),
        check_vma=False,
    )(_move_rows(jax.tree.map(pad, rows), -1, 0), shared)
    return totals, _move_rows(per_row, 0, -1)


def has_mesh() -> bool:
    return bool(jax.sharding.get_abstract_mesh().axis_names)


def ring() -> Callable[[Any], Any]:
    """Call it outside `on_shards`. Inside, what it returns passes arrays on to the next device."""
    axes, size = _axes(), count()
    return lambda tree: jax.lax.ppermute(tree, axes, [(k, (k + 1) % size) for k in range(size)])


def _axes() -> tuple[str, ...]:
    mesh = jax.sharding.get_abstract_mesh()
    return tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)


def _move_rows(tree: Any, source: int, destination: int) -> Any:
    return jax.tree.map(lambda x: jnp.moveaxis(x, source, destination), tree)
