"""The one reduction over pairs, with its rules for derivatives and for `vmap`.

Two sets of items, `a` and `b`, lie along the last axis of their arrays. A *tile function* sums over
the pairs between part of one and part of the other. The reduction adds up those sums over all such
tiles, in an order that `schedule` chooses.

The derivative of such a sum is another, of the differentiated tile function. So a backward pass
stores nothing for each pair, and no loop is ever differentiated.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching

from jaxkde._numerics.platforms import implement
from jaxkde._numerics.primitives import Call, primitive
from jaxkde._pairs import schedule
from jaxkde._pairs.schedule import Options, Sums
from jaxkde._pairs.skipping import GEOMETRY_SIDES, Geometry

_PAIRS = primitive("reduce_pairs")


def reduce_pairs(
    tile: Callable[[Any, Any, Any], Sums],
    a: Any,
    b: Any,
    shared: Any = None,
    *,
    geometry: Geometry | None = None,
    **options: Any,
) -> Sums:
    """Σ tile(part of a, part of b, shared), in memory linear in the number of items.

    Args:
        tile: It must read no traced value but its arguments. Parts are padded with zeros, and an
            item of zeros must add nothing to the sums of the others.
        a, b: Pytrees of arrays, with items on their last axis.
        shared: A pytree that every tile sees whole.
        geometry: For a sum of Gaussians on each of `b`: lets negligible tiles be skipped.
        **options: The fields of `schedule.Options`.
    """
    tile = jax.jit(tile, inline=True)  # So that it is traced once for each shape.
    results, bounds = jax.eval_shape(tile, a, b, shared), jax.lax.stop_gradient(geometry or ())
    (arrays, tree), first = jax.tree.flatten((a, b, shared)), len(bounds)

    def flat(*operands: Array) -> list[Array]:
        return jax.tree.leaves(tile(*jax.tree.unflatten(tree, operands[first:])))

    def sides(**trees: Any) -> tuple[str | None, ...]:
        names = [name for name, tree in trees.items() for _ in jax.tree.leaves(tree)]
        return tuple(None if name == "whole" else name for name in names)

    call = Call(
        flat,
        (*GEOMETRY_SIDES[:first], *sides(a=a, b=b, whole=shared)),
        sides(whole=results.total, a=results.to_a, b=results.to_b),
        Options(skips=bool(bounds), **options),
    )
    sums = _PAIRS.bind(*bounds, *map(jnp.asarray, arrays), call=call)
    return jax.tree.unflatten(jax.tree.structure(results), sums)


def _batch(operands: Any, axes: Any, *, call: Call) -> tuple[list[Array], list[int]]:
    sides = {side for side, axis in zip(call.inputs, axes, strict=True) if axis is not None}
    lanes = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    if sides == {"b"} == set(call.outputs) and lanes and not call.options.symmetric:
        return _as_more_items(operands, axes, lanes, call)
    # Each tile now holds every lane, so the schedule makes it smaller by as much.
    arrays = [
        x if k is None else jnp.moveaxis(x, k, 0) for x, k in zip(operands, axes, strict=True)
    ]
    skips = call.options.skips and all(axis is None for axis in axes[: len(GEOMETRY_SIDES)])
    call = call._replace(
        function=jax.vmap(call.function, [None if axis is None else 0 for axis in axes]),
        options=call.options._replace(depth=call.options.depth * max(lanes, 1), skips=skips),
    )
    return _PAIRS.bind(*arrays, call=call), [0] * len(call.outputs)


def _as_more_items(operands: Any, axes: Any, lanes: int, call: Call) -> tuple[list[Array], Any]:
    """Lanes that differ only in `b`, and sum onto it, are one reduction with a longer `b`."""

    def merged(x: Array, axis: int | None) -> Array:
        if axis is None:
            x, axis = jnp.broadcast_to(x, (lanes, *x.shape)), 0
        return jax.lax.collapse(jnp.moveaxis(x, axis, -2), x.ndim - 2)

    entries = zip(operands, axes, call.inputs, strict=True)
    sums = _PAIRS.bind(*(merged(x, k) if side == "b" else x for x, k, side in entries), call=call)
    return [x.reshape(*x.shape[:-1], lanes, -1) for x in sums], [x.ndim - 1 for x in sums]


def _run(*operands: Array, call: Call, on_cpu: bool) -> list[Array]:
    def by_side(sides: tuple[Any, ...], arrays: Any, order: tuple[Any, ...]) -> list[list[Array]]:
        return [[x for x, s in zip(arrays, sides, strict=True) if s == side] for side in order]

    def in_order(sides: tuple[Any, ...], groups: Any, order: tuple[Any, ...]) -> list[Array]:
        queues = dict(zip(order, map(iter, groups), strict=True))
        return [next(queues[side]) for side in sides]

    def tile(*groups: list[Array]) -> Sums:
        results = call.function(*in_order(call.inputs, groups, ("a", "b", None)))
        return Sums(*by_side(call.outputs, results, (None, "a", "b")))

    a, b, shared = by_side(call.inputs, operands, ("a", "b", None))
    sums = schedule.run(tile, a, b, shared, call.options, on_cpu)
    return in_order(call.outputs, sums, (None, "a", "b"))


batching.primitive_batchers[_PAIRS] = _batch
implement(_PAIRS, _run)
