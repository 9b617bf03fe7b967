"""Exact sums over all pairs of rows, visiting each pair once."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._bandwidth import whiten
from jaxkde._linalg import diagonal, dot
from jaxkde._sums import devices, tiles
from jaxkde._sums.cross import Places, log_gaussian_sum
from jaxkde._sums.interface import Rows
from jaxkde._sums.rows import anchor

# Up to this many numbers, visiting each pair twice costs less than compiling the loops.
_ONE_TILE = 512**2


class Pairs(NamedTuple):
    """The exact `Engine`, which is also its own `View`."""

    rows: Rows

    @property
    def wrapped(self) -> float:
        return 0.0

    def near(self, factor: Array, attempt: Array | int = 0) -> "Pairs":
        return self

    def resolves(self, factor: Array) -> bool:
        return True

    def overlap(self, factor: Array, beta: Array) -> tuple[Array, Array]:
        rows, peak = self.rows, 2 ** (len(factor) / 4)
        others = _overlap(1.0, self._whitened(factor), rows.weights, beta, rows.numbers)
        return rows.own + rows.ties - rows.ties * peak * beta * peak + others, diagonal(factor)

    def affinity(self, factor: Array) -> Array:
        rows, u = self.rows, math.sqrt(2) * self._whitened(factor)
        return _overlap(0.0, u, rows.weights, jnp.zeros_like(rows.own), rows.numbers) + rows.ties

    def log_affinity_of_each(self, factor: Array) -> Array:
        """For each row, log Σ wⱼ exp(−|u|²/2) over the rows of another label."""
        places = Places(self._whitened(factor), None, self.rows.numbers)
        return log_gaussian_sum(places, places, self.rows.weights)

    def labelled_weight(self) -> Array:
        def tile(a: _Tile, b: _Tile, _: None) -> tuple[Array, None, None]:
            same = (a.number[:, None] == b.number[None]).astype(a.w.dtype)
            return dot(tiles.contract(a.w, same), b.w), None, None

        return _over_pairs(tile, _Tile(self.rows.columns, self.rows.weights, self.rows.numbers))[0]

    def laplacian_cubed(self, factor: Array) -> Array:
        d = len(factor)

        def tile(a: _Tile, b: _Tile, _: None) -> tuple[Array, None, None]:
            r = jnp.minimum(tiles.squared_distance(a.u, b.u), 1e4)  # Keeps r³·0 from being NaN.
            laguerre = ((r - 3 * (d + 4)) * r + 3 * (d + 2) * (d + 4)) * r - d * (d + 2) * (d + 4)
            return dot(tiles.contract(a.w, laguerre * jnp.exp(-r / 2)), b.w), None, None

        return _over_pairs(tile, self._tile(factor))[0]

    def curvature(self, factor: Array, entries: tuple[np.ndarray, np.ndarray]) -> Array:
        a_, b_ = entries

        def tile(a: _Tile, b: _Tile, _: None) -> tuple[Array, None, None]:
            u = jnp.clip(tiles.difference(a.u, b.u), -100, 100).reshape(len(a.u), -1)
            k = (a.w[:, None] * b.w[None] * jnp.exp(-tiles.squared_distance(a.u, b.u) / 2)).ravel()
            features = jnp.concatenate([u[a_] * u[b_], jnp.ones_like(u[:1])])
            return dot(features * k[None], features.T), None, None

        moments = _over_pairs(tile, self._tile(factor), depth=4 * (len(a_) + len(factor)))[0]
        return _hermite(moments, entries, len(factor))

    def gradient_noise(self, factor: Array) -> Array:
        reach = (jnp.abs(self._whitened(factor)).max(0) * self.rows.weights).sum()
        cancelling = self.rows.own ** (-4 / (len(factor) + 4))
        return jnp.minimum(4 * jnp.finfo(factor.dtype).eps * (reach + cancelling), 0.1)

    def _tile(self, factor: Array) -> "_Tile":
        return _Tile(self._whitened(factor), self.rows.weights, self.rows.numbers)

    def _whitened(self, factor: Array) -> Array:
        x, w = self.rows[:2]
        if factor.ndim < 2 or len(factor) == 1:
            return jnp.clip(whiten(factor, x - anchor(x, w)), -tiles.FAR, tiles.FAR)
        # The slope in a thin, slanted factor would cancel row by row. So it goes through a second
        # factor, of value I, and is summed over the rows in whitened units.
        fixed = jax.lax.stop_gradient(factor)
        u = jnp.clip(whiten(fixed, x - anchor(x, w)), -tiles.FAR, tiles.FAR)
        return whiten(jnp.eye(len(x), dtype=u.dtype) + whiten(fixed, factor - fixed), u)


class _Tile(NamedTuple):
    u: Array
    w: Array
    number: Array


_TileSums = Callable[[_Tile, _Tile, Any], tuple[Any, Any, Any]]


def _over_pairs(
    tile: _TileSums, rows: _Tile, shared: Any = None, depth: int = 1
) -> tuple[Any, Any]:
    """Sums over ordered pairs, from `tile(a, b, shared)` = (its total, a's row sums, b's).

    `depth` is how many numbers `tile` holds for each pair.
    """
    if len(rows.w) ** 2 * depth <= _ONE_TILE and devices.count() == 1:
        totals, to_a, to_b = tile(rows, rows, shared)
        return totals, jax.tree.map(lambda a, b: (a + b) / 2, to_a, to_b)
    visits = devices.Visits()

    def local(own: _Tile, shared: Any) -> tuple[Any, Any]:
        def meet(visitor: _Tile, send_back: Callable[[Any], Any]) -> tuple[Any, Any]:
            totals, to_visitor, to_own = tiles.by_platform(
                lambda side: _round_robin(
                    lambda a, b: tile(a, b, shared), visitor, own, side, depth
                )
            )
            return totals, jax.tree.map(jnp.add, to_own, send_back(to_visitor))

        return visits.total(meet, own)

    totals, by_row = devices.on_shards(local, rows, shared)
    return totals, jax.tree.map(lambda x: x[..., : len(rows.w)], by_row)


def _round_robin(
    tile: Callable[[_Tile, _Tile], Any], visitor: _Tile, own: _Tile, side: int, depth: int
) -> tuple[Any, Any, Any]:
    """Tiles stand in a circle of odd length, and each meets its like and the half that follows.

    The other half meet it when their turn comes. That covers every pair once with loops of fixed
    length, as reverse mode requires, whether or not the visiting rows are our own.
    """
    n = len(own.w)
    # Like tiles meet twice, so several small ones waste less than one large one.
    size = min(max(16, side // math.isqrt(depth)), max(side // 4, n // 6))
    count = -(-n // size) | 1
    visitor, own = tiles.split((visitor, own), count)
    steps = np.arange(count // 2 + 1, dtype=np.int32)
    share = np.where(steps == 0, 0.5, 1).astype(own.w.dtype)

    def meet(start: Array) -> tuple[Any, Any, Any]:
        partners = (start + steps) % count
        b, others = (
            jax.tree.map(lambda x: x[start], own),
            jax.tree.map(lambda x: x[partners], visitor),
        )
        totals, to_a, to_b = jax.tree.map(
            lambda x: x * share.reshape(-1, *[1] * (x.ndim - 1)),
            tiles.each(lambda a: tile(a, b), others),
        )

        def place(where: Array, x: Array) -> Array:
            return jnp.zeros_like(x, shape=(count, *x.shape[1:])).at[where].add(x)

        return (
            jax.tree.map(lambda x: 2 * x.sum(0), totals),
            jax.tree.map(lambda x: place(partners, x), to_a),
            jax.tree.map(lambda x: place(start[None], x.sum(0)[None]), to_b),
        )

    # A gradient strips one checkpoint. Without another, its derivative keeps every tile's partners.
    totals, *by_row = tiles.total(jax.checkpoint(meet, prevent_cse=False), jnp.arange(count))
    return totals, *tiles.join(by_row, n)


def _overlap_terms(lift: float, a: _Tile, b: _Tile) -> tuple[Array, float]:
    """(k, α) with αk = exp(−|u|²/4) and k² = 2^(lift·d/2) exp(−|u|²/2): one `exp` serves both."""
    log_alpha = -lift * len(a.u) / 4 * math.log(2)
    exponent = -log_alpha - tiles.squared_distance(a.u, b.u) / 4
    own = a.number[:, None] == b.number[None]
    return jnp.exp(jnp.where(own, -jnp.inf, exponent)), math.exp(log_alpha)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _overlap(lift: float, u: Array, w: Array, beta: Array, labels: Array) -> Array:
    """Σ wᵢwⱼ (αk − βk²), over the pairs whose labels differ."""

    def tile(a: _Tile, b: _Tile, beta: Array) -> tuple[Array, None, None]:
        k, alpha = _overlap_terms(lift, a, b)
        return dot(tiles.contract(a.w, k * (alpha - beta * k)), b.w), None, None

    return _over_pairs(tile, _Tile(u, w, labels), beta)[0]


@_overlap.defjvp
def _overlap_jvp(
    lift: float, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    # The whole gradient comes from the pass that finds the value, so there is no backward pass.
    (u, w, beta, labels), (du, dw, d_beta, _) = primals, tangents

    def tile(a: _Tile, b: _Tile, beta: Array) -> tuple[Any, Any, Any]:
        k, alpha = _overlap_terms(lift, a, b)
        term = k * (alpha - beta * k)

        def along(x: Array, y: Array) -> tuple[Array, Array]:
            pull = k * (alpha - 2 * beta * k) * tiles.difference(x, y)
            return -tiles.contract(pull, b.w), tiles.contract(a.w, pull)

        pull_a, pull_b = tiles.each_coordinate(along, a.u, b.u)
        term_a, term_b = tiles.contract(term, b.w), tiles.contract(a.w, term)
        totals = dot(term_b, b.w), dot(tiles.contract(a.w, k * k), b.w)
        return totals, (term_a, pull_a), (term_b, pull_b)

    (value, squares), (term, pull) = _over_pairs(tile, _Tile(u, w, labels), beta)
    return value, (w * (pull * du).sum(0) + 2 * term * dw).sum() - squares * d_beta


def _hermite(moments: Array, entries: tuple[np.ndarray, np.ndarray], d: int) -> Array:
    """Fourth derivatives of the Gaussian from the Gram matrix of (uₐu_b, 1) under k."""
    a, b = entries
    fourth, mass = moments[:-1, :-1], moments[-1, -1]
    second = jnp.zeros_like(moments, shape=(d, d)).at[a, b].set(moments[-1, :-1])
    second = second + jnp.tril(second, -1).T
    delta = np.eye(d, dtype=moments.dtype)
    a, b, c, e = a[:, None], b[:, None], a[None], b[None]
    for p, q in ((a, b), (c, e)), ((a, c), (b, e)), ((a, e), (b, c)):
        fourth += mass * delta[p] * delta[q] - second[p] * delta[q] - delta[p] * second[q]
    return fourth
