"""One source for NumPy and JAX, for work on a few thousand rows that is not worth compiling.

Such a function takes the array namespace `xp` first. The helpers here cover what the two spell
differently.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from threadpoolctl import ThreadpoolController

from jaxkde._numerics import linalg
from jaxkde._numerics.devices import has_mesh
from jaxkde._numerics.factors import whiten
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.stages import stage
from jaxkde._numerics.tracing import Numeric, is_traced

_LANES = 64  # Of a `vmap`, at once on a GPU.
_THREADS = ThreadpoolController()


def is_on_hand(arrays: Any) -> bool:
    """Whether NumPy can read them: they are concrete, and not spread over devices."""
    if is_traced(arrays) or has_mesh():
        return False
    return all(len(x.devices()) == 1 for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array))


def numpy_or_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls it with NumPy where it can, and else as a compiled stage. Its keywords are static."""
    signature = inspect.signature(function)

    def traced(*arrays: Any, **options: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(jnp, *arrays, **options)

    traced.__name__ = function.__name__
    traced.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])  # type: ignore[attr-defined]
    static = inspect.getfullargspec(function).kwonlyargs
    staged = stage(lanes=lambda **_: _LANES)(traced)
    on_mesh = compiled(*static)(staged)

    @functools.wraps(function)
    def call(*arrays: Any, **options: Any) -> Any:
        if not is_on_hand(arrays):
            return (on_mesh if has_mesh() else staged)(*arrays, **options)
        # As in JAX, a `where` may discard what is not finite. And on a busy machine, threads
        # make products of this size a hundred times slower.
        with np.errstate(all="ignore"), _THREADS.limit(limits=1, user_api="blas"):
            return function(np, *jax.tree.map(np.asarray, arrays), **options)

    return call


def slots(xp: Any, used: Numeric, most: int) -> int:
    """How long an axis must be. NumPy need not hold the unused entries that come last."""
    return max(int(used), 1) if xp is np else most


def turns(xp: Any, count: int, turn: Callable[[Any], Any], state: Any) -> Any:
    if xp is np:
        return functools.reduce(lambda state, _: turn(state), range(count), state)
    return jax.lax.scan(lambda state, _: (turn(state), None), state, length=count)[0]


def each(xp: Any, function: Callable[..., Any], *arrays: Any) -> Any:
    """`function` on each entry of the arrays' first axis, stacked."""
    if xp is not np:
        return jax.lax.map(lambda entry: function(*entry), arrays)
    leaves, tree = jax.tree.flatten(arrays)
    results = [function(*jax.tree.unflatten(tree, entry)) for entry in zip(*leaves, strict=True)]
    stack = jnp.stack if is_traced(results) else np.stack
    return jax.tree.map(lambda *parts: stack(parts), *results)


def put(xp: Any, array: Numeric, index: Numeric, values: Numeric) -> Numeric:
    """A copy with these entries set. In NumPy, it grows to hold them."""
    if xp is not np:
        return array.at[index].set(values)
    grown = np.empty((max(len(array), int(np.max(index)) + 1), *array.shape[1:]), array.dtype)
    grown[: len(array)], grown[index] = array, values
    return grown


def totals(xp: Any, values: Numeric, labels: Numeric) -> Numeric:
    """The sum of the values with each label, from 0 to their number less 1."""
    if xp is np:
        return np.bincount(labels, values, len(values)).astype(values.dtype)
    return jnp.zeros_like(values).at[labels].add(values)


def largest(xp: Any, values: Numeric, count: int) -> Numeric:
    """The indices of the `count` largest values, largest first."""
    if xp is not np:
        return jax.lax.top_k(values, count)[1]
    index = np.argpartition(-values, count - 1)[:count]
    return index[np.argsort(-values[index], kind="stable")]


def smallest(xp: Any, values: Numeric, count: int) -> Numeric:
    """The `count` least along the last axis, in order. A whole sort is slow in XLA."""
    return np.sort(values)[..., :count] if xp is np else -jax.lax.top_k(-values, count)[0]


def order_of(xp: Any, values: Numeric) -> Numeric:
    """A stable `argsort`."""
    if xp is not np or values.dtype != np.float32:
        return xp.argsort(values, stable=True)
    # NumPy sorts integers many times faster than it finds an order, so each carries its index.
    bits = values.view(np.int32)
    packed = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32 | np.arange(len(values))
    packed.sort()
    return packed & 0xFFFFFFFF


def running_max(xp: Any, values: Numeric) -> Numeric:
    return np.maximum.accumulate(values) if xp is np else jax.lax.cummax(values)


def fixed(xp: Any, tree: Any) -> Any:
    """With no derivative."""
    return tree if xp is np else jax.lax.stop_gradient(tree)


def factor_and_inverse(xp: Any, matrices: Numeric) -> tuple[Numeric, Numeric]:
    """The Cholesky factors of a stack of matrices, and their inverses."""
    if xp is np:
        roots = np.linalg.cholesky(matrices)
        return roots, np.linalg.inv(roots)
    factors, identity = jax.vmap(linalg.cholesky)(matrices), np.eye(matrices.shape[-1])
    return factors, jax.vmap(lambda root: whiten(root, identity.astype(root.dtype)))(factors)
