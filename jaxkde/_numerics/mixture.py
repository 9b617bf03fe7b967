"""Normal mixtures, for which a Gaussian estimate's bias, variance and risk have closed forms.

Smoothing a mixture by φ_H adds H to each covariance. The integral of a product of two smoothed
copies is the density at 0 of the difference of two draws, which is again a mixture.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._numerics.factors import covariance, log_peak, log_roughness, whiten
from jaxkde._numerics.linalg import cholesky, dot

_FAR = 1e9  # Standard deviations. Any density has vanished long before; no product overflows.


class Mixture(NamedTuple):
    """Points have shape (d, m), and the bandwidth is a (d, d) factor."""

    weights: Array  # (k,), summing to 1
    means: Array  # (k, d)
    covariances: Array  # (k, d, d)

    def whitened(self, x: Array) -> tuple[Array, Array]:
        """Each component's factor, and the points in its frame, with shape (k, d, m)."""
        roots = jax.vmap(cholesky)(self.covariances)
        u = jax.vmap(whiten)(roots, x[None] - self.means[..., None])
        return roots, jnp.clip(u, -_FAR, _FAR)

    def log_components(self, x: Array) -> Array:
        roots, u = self.whitened(x)
        return jax.vmap(log_peak)(roots)[:, None] - (u**2).sum(1) / 2

    def pdf(self, x: Array, log_unit: Array | float = 0.0) -> Array:
        return dot(self.weights, jnp.exp(self.log_components(x) - log_unit))

    def smoothed(self, factor: Array) -> "Mixture":
        """The mean of the estimate."""
        return self._replace(covariances=self.covariances + covariance(factor)[None])

    def bias(self, x: Array, factor: Array) -> Array:
        """`smoothed(factor).pdf(x) − pdf(x)`, without the cancellation at a small bandwidth."""
        return self._sum(_change, x, factor, 0.0)

    def variance(self, x: Array, factor: Array, n: Array) -> Array:
        square = self.smoothed(factor / math.sqrt(2)).pdf(x, -log_roughness(factor))
        return (square - self.smoothed(factor).pdf(x) ** 2) / n

    def roughness(self) -> Array:
        """∫f²."""
        return self._differences().pdf(self._zero())[0]

    def log_mise(self, factor: Array, n: Array) -> Array:
        pairs, zero, own = self._differences(), self._zero(), log_roughness(factor) - jnp.log(n)
        unit = jax.lax.stop_gradient(jnp.maximum(own, pairs.log_components(zero).max()))
        both = jnp.stack([factor, math.sqrt(2) * factor])
        once, twice = jax.vmap(lambda factor: pairs._sum(_change, zero, factor, unit)[0])(both)
        variance = jnp.exp(own - unit) - (pairs.pdf(zero, unit)[0] + twice) / n
        return jnp.log(variance + (twice - 2 * once)) + unit

    def gain(self, factor: Array, n: Array, log_unit: Array) -> Array:
        """∫f² − MISE, which keeps its digits in many dimensions, where the two nearly agree."""
        pairs, both = self._differences(), jnp.stack([factor, math.sqrt(2) * factor])
        once, twice = jax.vmap(lambda f: pairs.smoothed(f).pdf(self._zero(), log_unit)[0])(both)
        return 2 * once - (1 - 1 / n) * twice - jnp.exp(log_roughness(factor) - log_unit) / n

    def amise(self, factor: Array, n: Array) -> Array:
        """V(H) + ¼ ∫ tr(H ∇²f)². By the heat equation, the integrand is a derivative in H."""
        squared_bias = self._differences()._sum(_bend, self._zero(), factor, 0.0)[0]
        return jnp.exp(log_roughness(factor)) / n + squared_bias

    def within(self) -> Array:
        """The mean covariance of the components."""
        return (self.weights[:, None, None] * self.covariances).sum(0)

    def between(self) -> Array:
        """The covariance of the means."""
        offsets = self.means - dot(self.weights, self.means)[None]
        return dot(offsets.T, self.weights[:, None] * offsets)

    def _sum(self, term: Callable[..., Array], x: Array, factor: Array, log_unit: Any) -> Array:
        def one(root: Array, u: Array) -> Array:
            return term(covariance(whiten(root, factor)), u, log_peak(root) - log_unit)

        return dot(self.weights, jax.vmap(one)(*self.whitened(x)))

    def _differences(self) -> "Mixture":
        w, mu, sigma = self
        parts = w[:, None] * w[None], mu[:, None] - mu[None], sigma[:, None] + sigma[None]
        return Mixture(*(jax.lax.collapse(part, 0, 2) for part in parts))

    def _zero(self) -> Array:
        return jnp.zeros_like(self.means[:1].T)


# These work in the frame of one component, where it is exp(peak − |u|²/2) and H is h.


def _change(h: Array, u: Array, peak: Array) -> Array:
    """What smoothing adds to the component, from the log of the ratio."""
    wider = cholesky(jnp.eye(len(h), dtype=h.dtype) + h)
    v = whiten(wider, u)
    log_growth = jnp.log1p(jnp.diag(h) - (jnp.tril(wider, -1) ** 2).sum(1)).sum()  # log |I + h|
    ratio = ((v * whiten(wider, dot(h, u))).sum(0) - log_growth) / 2
    rises = ratio > 0
    larger = peak - jnp.where(rises, (v**2).sum(0) + log_growth, (u**2).sum(0)) / 2
    sign = jnp.where(rises, -1, 1)
    return sign * jnp.exp(larger) * jnp.expm1(sign * ratio)


def _bend(h: Array, u: Array, peak: Array) -> Array:
    """The second derivative, at t = 0, of the component smoothed by th."""
    hu = dot(h, u)
    slope, curve = ((u * hu).sum(0) - jnp.trace(h)) / 2, (h**2).sum() / 2 - (hu**2).sum(0)
    return jnp.exp(peak - (u**2).sum(0) / 2) * (slope**2 + curve)
