"""Exact sums over all pairs of rows, visiting each pair once."""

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
from jaxkde._sums.rows import anchor


class Pairs(NamedTuple):
    """Sums over pairs of rows, in terms of u = L⁻¹(xᵢ − xⱼ) and k = wᵢwⱼ exp(−|u|²/2)."""

    columns: Array  # (d, n)
    weights: Array  # (n,)

    def near(self, factor: Array) -> "Pairs":
        """Sums for bandwidths like this one, whose differences are accurate. These always are."""
        return self

    def resolves(self, factor: Array) -> bool:
        return True

    def overlap(self, factor: Array, beta: Array) -> tuple[Array, Array]:
        """Σᵢⱼ wᵢwⱼ φ_2H − β Σ_{i≠j} wᵢwⱼ φ_H, as (s, scale) with value s / Π(√(4π)·scale)."""
        others = _overlap(self._whitened(factor), self.weights, beta)
        return (self.weights**2).sum() + others, diagonal(factor)

    def laplacian_cubed(self, factor: Array) -> Array:
        """Σ wᵢwⱼ Δ³ exp(−|u|²/2)."""
        d = len(self.columns)

        def tile(a: _Tile, b: _Tile, _: None) -> tuple[Array, None, None]:
            r = jnp.minimum(tiles.squared_distance(a.u, b.u), 1e4)  # Keeps r³·0 from being NaN.
            laguerre = ((r - 3 * (d + 4)) * r + 3 * (d + 2) * (d + 4)) * r - d * (d + 2) * (d + 4)
            return dot(tiles.contract(a.w, laguerre * jnp.exp(-r / 2)), b.w), None, None

        return _over_pairs(tile, self._whitened(factor), self.weights)[0]

    def curvature(self, factor: Array, entries: tuple[np.ndarray, np.ndarray]) -> Array:
        """Σ wᵢwⱼ ∂ₐ∂_b∂_c∂_e exp(−|u|²/2), as a matrix over (a, b) and (c, e) in `entries`."""
        a_, b_ = entries

        def tile(a: _Tile, b: _Tile, _: None) -> tuple[Array, None, None]:
            u = jnp.clip(tiles.difference(a.u, b.u), -100, 100).reshape(len(a.u), -1)
            k = (a.w[:, None] * b.w[None] * jnp.exp(-tiles.squared_distance(a.u, b.u) / 2)).ravel()
            features = jnp.concatenate([u[a_] * u[b_], jnp.ones_like(u[:1])])
            return dot(features * k[None], features.T), None, None

        depth = 4 * (len(a_) + len(self.columns))
        moments = _over_pairs(tile, self._whitened(factor), self.weights, depth=depth)[0]
        return _hermite(moments, entries, len(self.columns))

    def gradient_noise(self, factor: Array) -> Array:
        """How far rounding can move the gradient of `overlap`, relative to its i = j part."""
        reach = (jnp.abs(self._whitened(factor)).max(0) * self.weights).sum()
        cancelling = (self.weights**2).sum() ** (-4 / (len(factor) + 4))
        return jnp.minimum(4 * jnp.finfo(factor.dtype).eps * (reach + cancelling), 0.1)

    def _whitened(self, factor: Array) -> Array:
        centred = self.columns - anchor(self.columns, self.weights)
        return jnp.clip(whiten(factor, centred), -tiles.FAR, tiles.FAR)


class _Tile(NamedTuple):
    u: Array
    w: Array
    number: Array


_TileSums = Callable[[_Tile, _Tile, Any], tuple[Any, Any, Any]]


def _over_pairs(
    tile: _TileSums, u: Array, w: Array, shared: Any = None, depth: int = 1
) -> tuple[Any, Any]:
    """Sums over ordered pairs, from `tile(a, b, shared)` = (its total, a's row sums, b's).

    `depth` is how many numbers `tile` holds for each pair.
    """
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

    totals, by_row = devices.on_shards(local, _Tile(u, w, jnp.arange(len(w))), shared)
    return totals, jax.tree.map(lambda x: x[..., : len(w)], by_row)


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

    totals, *by_row = tiles.total(meet, jnp.arange(count))
    return totals, *tiles.join(by_row, n)


def _overlap_terms(a: _Tile, b: _Tile) -> tuple[Array, float]:
    """(k, α) with αk = exp(−|u|²/4) and k² = 2^(d/2) exp(−|u|²/2): one `exp` serves both."""
    log_alpha = -len(a.u) / 4 * math.log(2)
    exponent = -log_alpha - tiles.squared_distance(a.u, b.u) / 4
    own = a.number[:, None] == b.number[None]
    return jnp.exp(jnp.where(own, -jnp.inf, exponent)), math.exp(log_alpha)


@jax.custom_jvp
def _overlap(u: Array, w: Array, beta: Array) -> Array:
    """Σ_{i≠j} wᵢwⱼ (αk − βk²)."""

    def tile(a: _Tile, b: _Tile, beta: Array) -> tuple[Array, None, None]:
        k, alpha = _overlap_terms(a, b)
        return dot(tiles.contract(a.w, k * (alpha - beta * k)), b.w), None, None

    return _over_pairs(tile, u, w, beta)[0]


@_overlap.defjvp
def _overlap_jvp(
    primals: tuple[Array, Array, Array], tangents: tuple[Array, Array, Array]
) -> tuple[Array, Array]:
    # The whole gradient comes from the pass that finds the value, so there is no backward pass.
    (u, w, beta), (du, dw, d_beta) = primals, tangents

    def tile(a: _Tile, b: _Tile, beta: Array) -> tuple[Any, Any, Any]:
        k, alpha = _overlap_terms(a, b)
        term = k * (alpha - beta * k)

        def along(x: Array, y: Array) -> tuple[Array, Array]:
            pull = k * (alpha - 2 * beta * k) * tiles.difference(x, y)
            return -tiles.contract(pull, b.w), tiles.contract(a.w, pull)

        pull_a, pull_b = tiles.each_coordinate(along, a.u, b.u)
        term_a, term_b = tiles.contract(term, b.w), tiles.contract(a.w, term)
        totals = dot(term_b, b.w), dot(tiles.contract(a.w, k * k), b.w)
        return totals, (term_a, pull_a), (term_b, pull_b)

    (value, squares), (term, pull) = _over_pairs(tile, u, w, beta)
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
