"""Telling traced values from concrete ones, and marking a traced value as bad."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state

Numeric: TypeAlias = Any  # A NumPy array at full precision, or a JAX array, concrete or traced.

# Our formulas multiply floats by masks and counts, whatever rule the caller has set for theirs.
promoting = jax.numpy_dtype_promotion("standard")

_NOTHING = np.zeros(0, np.float32)
with jax.ensure_compile_time_eval():
    _UNTRANSFORMED = get_opaque_trace_state()


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def check_eager(tree: Any, name: str) -> None:
    if is_traced(tree) or is_staged():
        raise TypeError(
            f"the size of {name} depends on the data, so it cannot be traced; call it outside "
            "jit, vmap and grad."
        )


def is_transformed() -> bool:
    """Whether this is under any of JAX's transforms."""
    return get_opaque_trace_state() != _UNTRANSFORMED


def is_staged() -> bool:
    """Whether this is under `jit`. With constant inputs, only a new operation shows it."""
    return is_transformed() and is_traced(jax.device_put(_NOTHING))


def constant(tree: Any) -> Any:
    """`stop_gradient`, without its cost for each leaf where none is traced."""
    return jax.lax.stop_gradient(tree) if is_traced(tree) else tree


def varying_like(tree: Any, like: Any) -> Any:
    """Inside a `shard_map`, a loop's start or a branch must say that it differs between devices."""

    def axes(tree: Any) -> set[Any]:
        return {name for x in jax.tree.leaves(tree) for name in jax.typeof(x).mat.varying}

    if not (wanted := axes(like)):
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(wanted - axes(x)), to="varying"), tree)


def holds_values(tree: Any) -> bool:
    """Whether it can be printed. JAX also builds pytrees of tracers, shapes and cotangents."""
    leaves = jax.tree.leaves(tree)
    arrays = all(isinstance(x, Array | np.ndarray | np.generic) for x in leaves)
    return bool(leaves) and arrays and not is_traced(leaves)


def poison(ok: Array | bool, dtype: Any) -> Array:
    """1 or NaN. Multiplying by it spoils gradients too, where `jnp.where` would leave them 0."""
    return jnp.where(ok, 1, jnp.nan).astype(dtype)


def nan_where_missing(y: Array) -> Array:
    """0 for each of the columns (d, m), or NaN, in its gradient too, for one that holds a NaN."""
    return (jnp.where(jnp.isnan(y), y, 0) * poison(~jnp.isnan(y), y.dtype)).sum(0)
