"""The one schedule for a reduction over pairs: its tiles, what it skips, and its shards.

It runs after every derivative and `vmap` has been applied, so its loops may have any length, and it
knows the platform and the number of lanes.

XLA's CPU backend vectorises along a tile's second axis only while that part stays fixed in the
innermost loop. So the loops run over `b` outside and `a` inside.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._numerics import chunks, devices
from jaxkde._numerics.platforms import tile_side
from jaxkde._pairs import skipping

_LEAST_SIDE = 16  # Of a tile, however many lanes of `vmap` it holds.
# A tile may be this many sides long where it is thin.
_LONGEST = 4


class Sums(NamedTuple):
    """What a tile function and the reduction return. Each is a pytree of arrays."""

    total: Any = None  # Over all pairs.
    to_a: Any = None  # For each item of `a`, over `b`.
    to_b: Any = None


class Options(NamedTuple):
    depth: int = 1  # How many numbers the tile function holds for each pair.
    # `a` and `b` are the same items, and a pair's term is the same both ways. Then one triangle
    # serves for both, and only `to_a` and `to_b` together have a meaning.
    symmetric: bool = False
    # With anything but a sum, the reduction has no derivative and only `to_b`.
    combine: Callable[[Array, Array], Array] = jnp.add
    start: float = 0.0
    enough: Callable[[Array], Array] | None = None  # Whether an item of `b` needs no more tiles.
    skips: bool = False  # The first arrays are a `skipping.Geometry`.


Tile = Callable[[list[Array], list[Array], list[Array]], Sums]
# For a block of `b`: how many tiles it meets, and for each in turn, (the leaves of `a`, a weight).
Partners = Callable[[Array], tuple[Array | int, Callable[[Array], tuple[Array, Array | None]]]]


def run(
    tile: Tile, a: list[Array], b: list[Array], shared: list[Array], options: Options, on_cpu: bool
) -> Sums:
    side = max(tile_side(on_cpu) >> math.ceil(math.log2(options.depth) / 2), _LEAST_SIDE)
    tile = jax.jit(tile, inline=True)
    if devices.count() == 1:
        return _on_one_device(tile, a, b, shared, options, side)
    pass_on, shards = devices.ring(), devices.count()

    def local(own: tuple[list[Array], list[Array]], shared: list[Array]) -> tuple[Any, Any]:
        """Each shard of `a` goes once around the ring, and carries its own sums with it."""

        def visit(_: Array, state: tuple[list[Array], Sums]) -> tuple[list[Array], Sums]:
            visitor, sums = state
            more = _on_one_device(tile, visitor, own[1], shared, options, side)
            sums = jax.tree.map(options.combine, sums, more)
            return pass_on(visitor), sums._replace(to_a=pass_on(sums.to_a))

        start = own[0], _blank(tile, *own, shared, options)
        total, *each = jax.lax.fori_loop(0, shards, visit, start)[1]
        return total, each

    total, (to_a, to_b) = devices.on_shards(local, (a, b), shared)
    return Sums(total, *([x[..., : _size(s)] for x in xs] for xs, s in ((to_a, a), (to_b, b))))


def _on_one_device(
    tile: Tile, a: list[Array], b: list[Array], shared: list[Array], options: Options, side: int
) -> Sums:
    n, m = _size(a), _size(b)
    if options.skips and skipping.pays(len(a[0]), n, m, side):
        return _skipping(tile, a, b, shared, options, side)
    if options.symmetric and n > side:
        # Tiles on the diagonal hold each pair twice, so several small ones waste less.
        across = down = -(-n // min(side, max(side // 4, n // 8)))
    else:
        across = -(-m // min(max(side, side**2 // n), _LONGEST * side))
        down = -(-n // min(side**2 // -(-m // across), _LONGEST * side))
    if across == down == 1:
        return tile(a, b, shared)

    def partners(block: Array) -> tuple[Array | int, Any]:
        if options.symmetric:
            return block + 1, lambda turn: (turn, jnp.where(turn == block, 1, 2))
        return down, lambda turn: (turn, None)

    leaves, blocks = chunks.split(a, down), chunks.split(b, across)
    total, to_a, to_b = _loop(tile, leaves, blocks, shared, partners, options)
    return Sums(total, chunks.join(to_a, n), chunks.join(to_b, m))


def _skipping(
    tile: Tile, a: list[Array], b: list[Array], shared: list[Array], options: Options, side: int
) -> Sums:
    plan = skipping.plan(skipping.Geometry(a[0], a[1], a[2], b[0]), side)

    def gathered(arrays: list[Array], index: Array) -> list[Array]:
        return [jnp.moveaxis(jnp.take(x, index, -1, fill_value=0), -2, 0) for x in arrays]

    def restored(sums: list[Array], index: Array, size: int) -> list[Array]:
        flat, places = chunks.join(sums, index.size), index.ravel()
        return [jnp.zeros_like(x[..., :size]).at[..., places].set(x, mode="drop") for x in flat]

    leaves, blocks = gathered(a, plan.leaves), gathered(b, plan.blocks)
    total, to_a, to_b = _loop(tile, leaves, blocks, shared, plan.partners, options)
    return Sums(total, restored(to_a, plan.leaves, _size(a)), restored(to_b, plan.blocks, _size(b)))


def _loop(
    tile: Tile,
    leaves: list[Array],
    blocks: list[Array],
    shared: list[Array],
    partners: Partners,
    options: Options,
) -> Sums:
    """Each block of `b` meets its partners. Both sides come split, with the pieces on axis 0.

    Each piece is fetched a turn early, so that XLA cannot fuse the slicing into the hot loop.
    """

    def fetch(pieces: list[Array], index: Array) -> list[Array]:
        found = [x.at[index].get(mode="clip", wrap_negative_indices=False) for x in pieces]
        return chunks.join(found, index.size * _size(pieces)) if index.ndim else found

    def add_to_leaves(sums: Array, more: Array, index: Array) -> Array:
        if index.ndim:
            return sums.at[index].add(
                jnp.moveaxis(more.reshape(*sums.shape[1:-1], len(index), -1), -2, 0)
            )
        return jax.lax.dynamic_update_index_in_dim(sums, sums[index] + more, index, 0)

    def meet(carry: Any, block: Array) -> tuple[Any, list[Array]]:
        total, to_a, b = carry
        count, partner = partners(block)

        def unfinished(state: tuple[Array, list[Array], Sums]) -> Array:
            turn, _, sums = state
            done = options.enough is not None and options.enough(*sums.to_b).all()
            return (turn < count) & jnp.logical_not(done)

        def step(state: tuple[Array, list[Array], Sums]) -> tuple[Array, list[Array], Sums]:
            turn, a, sums = state
            (index, weight), more = partner(turn), tile(a, b, shared)
            if weight is not None:
                more = jax.tree.map(lambda x: x * weight.astype(x.dtype), more)
            sums = Sums(
                jax.tree.map(jnp.add, sums.total, more.total),
                jax.tree.map(lambda x, y: add_to_leaves(x, y, index), sums.to_a, more.to_a),
                jax.tree.map(options.combine, sums.to_b, more.to_b),
            )
            return turn + 1, fetch(leaves, partner(turn + 1)[0]), sums

        start = zero, fetch(leaves, partner(zero)[0]), blank._replace(to_a=to_a)
        sums = jax.lax.while_loop(unfinished, step, start)[2]
        total = jax.tree.map(jnp.add, total, sums.total)  # In two levels, for float32's sake.
        return (total, sums.to_a, fetch(blocks, block + 1)), sums.to_b

    zero = jnp.int32(0)
    first = fetch(blocks, zero)
    like = jax.eval_shape(lambda: fetch(leaves, partners(zero)[1](zero)[0]))
    blank = _blank(tile, like, first, shared, options)
    to_a = [
        jnp.zeros_like(x, shape=(len(leaves[0]), *x.shape[:-1], _size(leaves))) for x in blank.to_a
    ]
    numbers = jnp.arange(len(blocks[0]), dtype=jnp.int32)
    (total, to_a, _), to_b = jax.lax.scan(meet, (blank.total, to_a, first), numbers)
    return Sums(total, to_a, to_b)


def _blank(tile: Tile, a: Any, b: Any, shared: Any, options: Options) -> Sums:
    return jax.tree.map(
        lambda x: jnp.full_like(x, options.start), jax.eval_shape(tile, a, b, shared)
    )


def _size(arrays: list[Array]) -> int:
    return arrays[0].shape[-1]
