"""Sums over pairs of rows, term by term: all of the pairs, or those that a subset is part of."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._engines.interface import Rows
from jaxkde._engines.subset import Subset
from jaxkde._numerics.factors import FAR, whiten
from jaxkde._numerics.linalg import diagonal, dot, fusible_dot
from jaxkde._numerics.rows import common_offset
from jaxkde._pairs import tiles
from jaxkde._pairs.points import without_own
from jaxkde._pairs.reduction import reduce_pairs
from jaxkde._pairs.schedule import Sums


class _Side(NamedTuple):
    u: Array
    w: Array
    label: Array
    group: Array | None


class Pairs(NamedTuple):
    """The exact `Engine`, which is also its own `View`.

    With a `subset`, each sum is an unbiased estimate, from the pairs of those rows with all rows.
    """

    rows: Rows
    subset: Subset | None = None

    @property
    def wrapped(self) -> float:
        return 0.0

    def near(self, factor: Array, attempt: Array | int = 0) -> "Pairs":
        return self

    def resolves(self, factor: Array) -> bool:
        return True

    def overlap(self, factor: Array, beta: Array) -> tuple[Array, Array]:
        rows, peak = self.rows, 2 ** (len(factor) / 4)
        others = _overlap(1.0, self.subset is None, *self._sides(self._whitened(factor)), beta)
        tied = rows.own + rows.ties - rows.distinct_ties * peak * beta * peak
        return tied + others, diagonal(factor)

    def affinity(self, factor: Array) -> Array:
        rows = self.rows
        sides = self._sides(math.sqrt(2) * self._whitened(factor), rows.apart)
        apart = _overlap(0.0, self.subset is None, *sides, jnp.zeros_like(rows.own))
        return (apart + rows.distinct_ties) * rows.to_all_pairs

    def laplacian_cubed(self, factor: Array) -> Array:
        d = len(factor)

        def tile(a: _Side, b: _Side) -> Array:
            r = jnp.minimum(tiles.squared_distance(a.u, b.u), 1e4)  # Keeps r³·0 from being NaN.
            laguerre = ((r - 3 * (d + 4)) * r + 3 * (d + 2) * (d + 4)) * r - d * (d + 2) * (d + 4)
            return dot(tiles.contract(a.w, laguerre * jnp.exp(-r / 2)), b.w)

        return self._reduce(tile, self._whitened(factor))

    def curvature(self, factor: Array, entries: tuple[np.ndarray, np.ndarray]) -> Array:
        a_, b_ = entries

        def tile(a: _Side, b: _Side) -> Array:
            u = jnp.clip(tiles.difference(a.u, b.u), -100, 100).reshape(len(a.u), -1)
            k = (a.w[:, None] * b.w[None] * jnp.exp(-tiles.squared_distance(a.u, b.u) / 2)).ravel()
            features = jnp.concatenate([u[a_] * u[b_], jnp.ones_like(u[:1])])
            return dot(features * k[None], features.T)

        moments = self._reduce(tile, self._whitened(factor), depth=4 * (len(a_) + len(factor)))
        return _hermite(moments, entries, len(factor))

    def gradient_noise(self, factor: Array) -> Array:
        u = self._whitened_once(jax.lax.stop_gradient(factor))
        reach = (jnp.abs(u).max(0) * self.rows.weights).sum()
        cancelling = self.rows.own ** (-4 / (len(factor) + 4))
        return jnp.minimum(4 * jnp.finfo(factor.dtype).eps * (reach + cancelling), 0.1)

    def _reduce(self, tile: Callable[[_Side, _Side], Array], u: Array, depth: int = 1) -> Array:
        (a, b), symmetric = self._sides(u), self.subset is None
        return reduce_pairs(
            lambda a, b, _: Sums(tile(a, b)), a, b, depth=depth, symmetric=symmetric
        ).total

    def _sides(self, u: Array, labels: Array | None = None) -> tuple[_Side, _Side]:
        rows, subset = self.rows, self.subset
        every = _Side(u, rows.weights, rows.numbers if labels is None else labels, rows.groups)
        if subset is None:
            return every, every
        return every, jax.tree.map(lambda x: x[..., subset.rows], every)._replace(w=subset.weights)

    def _whitened(self, factor: Array) -> Array:
        if factor.ndim < 2 or len(factor) == 1:
            return self._whitened_once(factor)
        # The slope in a thin, slanted factor would cancel row by row. So it goes through a second
        # factor, of value I, and is summed over the rows in whitened units.
        fixed = jax.lax.stop_gradient(factor)
        second = np.eye(len(factor), dtype=factor.dtype) + whiten(fixed, factor - fixed)
        return whiten(second, self._whitened_once(fixed), fusible_dot)

    def _whitened_once(self, factor: Array) -> Array:
        x, w = self.rows[:2]
        return jnp.clip(whiten(factor, x - common_offset(x, w), fusible_dot), -FAR, FAR)


def _overlap_terms(lift: float, a: _Side, b: _Side) -> tuple[Array, Array, float]:
    """(k, k′, α) with αk = exp(−|u|²/4) and kk′ = 2^(lift·d/2) exp(−|u|²/2), from one `exp`.

    k′ is k, or 0 within a group.
    """
    log_alpha = -lift * len(a.u) / 4 * math.log(2)
    exponent = -log_alpha - tiles.squared_distance(a.u, b.u) / 4
    k = jnp.exp(without_own(exponent, a.label, b.label, -jnp.inf))
    return k, without_own(k, a.group, b.group, 0), math.exp(log_alpha)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _overlap(lift: float, symmetric: bool, a: _Side, b: _Side, beta: Array) -> Array:
    """Σ wᵢwⱼ (αk − βkk′), over the pairs whose labels differ."""

    def tile(a: _Side, b: _Side, beta: Array) -> Sums:
        k, apart, alpha = _overlap_terms(lift, a, b)
        return Sums(dot(tiles.contract(a.w, k * (alpha - beta * apart)), b.w))

    return reduce_pairs(tile, a, b, beta, symmetric=symmetric).total


@_overlap.defjvp
def _overlap_jvp(lift: float, symmetric: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The whole gradient comes from the pass that finds the value, so there is no backward pass.
    (a, b, beta), (da, db, d_beta) = primals, tangents

    def tile(a: _Side, b: _Side, beta: Array) -> Sums:
        k, apart, alpha = _overlap_terms(lift, a, b)
        term = k * (alpha - beta * apart)

        def along(x: Array, y: Array) -> tuple[Array, Array]:
            pull = k * (alpha - 2 * beta * apart) * tiles.difference(x, y)
            return -tiles.contract(pull, b.w), tiles.contract(a.w, pull)

        pull_a, pull_b = tiles.each_coordinate(along, a.u, b.u)
        term_a, term_b = tiles.contract(term, b.w), tiles.contract(a.w, term)
        totals = dot(term_b, b.w), dot(tiles.contract(a.w, k * apart), b.w)
        return Sums(totals, (term_a, pull_a), (term_b, pull_b))

    def change(side: _Side, moved: _Side, term: Array, pull: Array) -> Array:
        return (side.w * (pull * moved.u).sum(0) / 2 + term * moved.w).sum()

    (value, squares), to_a, to_b = reduce_pairs(tile, a, b, beta, symmetric=symmetric)
    if symmetric:
        return value, change(a, da, *jax.tree.map(jnp.add, to_a, to_b)) - squares * d_beta
    return value, change(a, da, *to_a) + change(b, db, *to_b) - squares * d_beta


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
