"""Fits a normal mixture as a pilot: split a component, run EM, and keep the size that BIC favours.

Nothing is random and every EM run has the same length. So the fit does not depend on the order of
the rows, and its derivative is that of the steps taken.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._numerics.factors import covariance, whiten
from jaxkde._numerics.lanes import choose, cond_any
from jaxkde._numerics.linalg import cholesky, dot
from jaxkde._numerics.mixture import Mixture
from jaxkde._numerics.rows import over_rows
from jaxkde._selection.problem import Problem
from jaxkde._selection.reference import normal_ratio

_MOST_COMPONENTS = 8
_ITERATIONS = 40
_PATIENCE = 2  # Splits in a row that BIC may reject.
_OUTLIER = 20.0  # Rows more robust deviations out than this are left out.


class _Rows(NamedTuple):
    z: Array  # (d, n), sphered
    w: Array
    n: Array
    floor: Array  # (d, d), added to every covariance, so that none fits a spike to rounded values.


class _Growth(NamedTuple):
    latest: Mixture
    best: Mixture
    bic: Array
    rejected: Array


def fit_mixture(problem: Problem) -> Mixture:
    """The mixture, for the rows sphered by `problem.root`. Unused components weigh 0."""
    rows = _sphered(problem)
    d, w = len(rows.z), rows.w
    least_rows = 2 * (d + 2)  # To a component. With fewer, they would shrink onto single rows.

    def grow(state: _Growth, slot: Array) -> _Growth:
        start = choose(slot == 0, state.latest, _split(state.latest, rows, slot))
        iterate = jax.checkpoint(lambda mixture, _: _iterate(mixture, rows), prevent_cse=False)
        fitted, likelihoods = jax.lax.scan(iterate, start, length=_ITERATIONS)
        penalty = slot.astype(w.dtype) * (d + 1) * (d + 2) / 2 * jnp.log(rows.n)
        bic = penalty - 2 * rows.n * likelihoods[-1]
        better = _Growth(fitted, fitted, bic, jnp.int32(0))
        worse = state._replace(latest=fitted, rejected=state.rejected + 1)
        return choose(bic < state.bic, better, worse)

    def step(state: _Growth, slot: Array) -> tuple[_Growth, None]:
        enough = (slot == 0) | (rows.n >= least_rows * (slot + 1))
        return cond_any(
            enough & (state.rejected < _PATIENCE), lambda: grow(state, slot), state
        ), None

    slots = jnp.arange(min(max(len(w) // least_rows, 1), _MOST_COMPONENTS))
    one = Mixture(
        (slots == 0).astype(w.dtype),
        jnp.zeros((len(slots), d), w.dtype),
        jnp.tile(jnp.eye(d, dtype=w.dtype), (len(slots), 1, 1)),
    )
    start = _Growth(one, one, jnp.array(jnp.inf, w.dtype), jnp.int32(0))
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, slots)[0].best


def _sphered(problem: Problem) -> _Rows:
    x, w = problem.sums.rows[:2]
    z = whiten(problem.root, x - problem.centre[:, None])
    near = (jnp.abs(z) < _OUTLIER).all(0)
    w = jnp.where(near, w, 0)
    floor = covariance(whiten(problem.root, jnp.diag(problem.limits.narrowest)))
    return _Rows(jnp.where(near[None], z, 0), w / w.sum(), problem.n * w.sum(), floor)


def _shares(z: Array, w: Array, mixture: Mixture) -> tuple[Array, Array]:
    """How each row's weight divides among the components, and the log-likelihood."""
    alive = mixture.weights > 1e-10
    prior = jnp.where(alive, jnp.log(jnp.where(alive, mixture.weights, 1)), -jnp.inf)
    joint = prior[:, None] + mixture.log_components(z)
    top = jax.lax.stop_gradient(joint.max(0))
    odds = jnp.exp(joint - top[None])
    total = odds.sum(0)
    return odds * (w / total)[None], dot(w, jnp.log(total) + top)


def _iterate(mixture: Mixture, rows: _Rows) -> tuple[Mixture, Array]:
    def moments(z: Array, w: Array, mixture: Mixture) -> tuple[Array, ...]:
        share, likelihood = _shares(z, w, mixture)
        offset = z[None] - mixture.means[..., None]
        weighted = share[:, None] * offset
        return likelihood, share.sum(1), weighted.sum(2), dot(weighted, offset.mT)

    likelihood, mass, first, second = over_rows(moments, rows.z, rows.w, mixture)
    n, d, eps = rows.n, len(rows.z), jnp.finfo(mass.dtype).eps
    shift = first / (mass[:, None] + 1e-3 / n)
    slack = 1 + 16 * eps * jnp.eye(d, dtype=mass.dtype)[None]  # Keeps the difference definite.
    scatter = slack * second - first[:, :, None] * shift[:, None]
    # A few imagined rows of typical spread keep a component from collapsing onto repeated rows.
    imagined, typical = d * normal_ratio(n, d) ** 2, jnp.diag(mixture.within())
    prior = imagined * jnp.diag(2 * typical / (1 + typical))
    covariances = (n * scatter + prior[None]) / (n * mass[:, None, None] + imagined)
    return Mixture(mass, mixture.means + shift, covariances + rows.floor[None]), likelihood


def _split(mixture: Mixture, rows: _Rows, slot: Array) -> Mixture:
    """Halves the component that is least normal, along the direction in which it is."""
    d = len(rows.z)
    identity = jnp.eye(d, dtype=rows.w.dtype)

    def hermite(z: Array, w: Array, mixture: Mixture) -> tuple[Array, Array]:
        share, u = _shares(z, w, mixture)[0][:, None], mixture.whitened(z)[1]
        third = share * ((u**2).sum(1, keepdims=True) - d - 2)
        fourth = dot((third - 2 * share) * u, u.mT) - third.sum(2, keepdims=True) * identity[None]
        return (third * u).sum(2), fourth

    skew, kurtosis = over_rows(hermite, rows.z, rows.w, mixture)
    # Over the weight, the trace is Jarque and Bera's statistic.
    misfit = skew[:, :, None] * skew[:, None] + dot(kurtosis, kurtosis) / 4
    worst = jnp.argmax(jnp.trace(misfit, axis1=1, axis2=2) / (mixture.weights + 1 / rows.n))
    v = _leading(misfit[worst])
    weight, mean, sigma = (part[worst] for part in mixture)
    axis = dot(cholesky(sigma), jnp.where(dot(skew[worst], v) < 0, -v, v))
    # Light tails call for two modes; heavy ones for a narrow part and a wide one.
    modes, narrowed = dot(v, dot(kurtosis[worst], v)) < 0, sigma - 0.64 * jnp.outer(axis, axis)
    offset = jnp.where(modes, 0.8, 0.2) * axis
    halves = Mixture(
        jnp.stack([weight, weight]) / 2,
        jnp.stack([mean - offset, mean + offset]),
        jnp.where(modes, narrowed[None], jnp.stack([0.4 * sigma, 1.6 * sigma])),
    )
    return jax.tree.map(lambda old, new: old.at[jnp.stack([worst, slot])].set(new), mixture, halves)


def _leading(matrix: Array) -> Array:
    """The leading eigenvector, by squaring: `eigh` has no derivative where eigenvalues repeat."""

    def square(_: int, matrix: Array) -> Array:
        matrix /= jnp.trace(matrix)
        return dot(matrix, matrix)

    matrix = jax.lax.fori_loop(
        0, 6, square, matrix + 1e-12 * jnp.eye(len(matrix), dtype=matrix.dtype)
    )
    column = matrix[jnp.argmax(jnp.diag(matrix))]
    return column / jnp.sqrt((column**2).sum())
