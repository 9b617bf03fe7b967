"""The compiled methods of `NormalMixture`. One bad traced input turns a result to NaN."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._engines.choice import Route
from jaxkde._engines.interface import Rows
from jaxkde._inputs.sample import Sample, clean, is_sound
from jaxkde._numerics.factors import as_matrix, covariance, is_valid, to_factor
from jaxkde._numerics.linalg import cholesky, dot
from jaxkde._numerics.mixture import Mixture
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.rows import over_rows
from jaxkde._numerics.tracing import Numeric, nan_where_missing, poison
from jaxkde._selection.criteria.risk import least_risk
from jaxkde._selection.cross_validation import CrossValidation
from jaxkde._selection.structure import Structure


class Components(NamedTuple):
    centres: Sample  # The means and their weights.
    covariances: Numeric  # (k, d, d)


class _Ready(NamedTuple):
    mixture: Mixture
    n: Array
    factor: Array
    spoil: Array  # 1, or NaN


def _ready(
    parts: Components, n: Any = 1.0, bandwidth: Any = 1.0, ok: Array | bool = True
) -> _Ready:
    bandwidth = jnp.asarray(bandwidth)
    ok &= is_sound(parts.centres, 1) & jax.vmap(is_valid)(parts.covariances).all()
    ok &= (n >= 1) & is_valid(bandwidth)
    spoil = poison(ok, jnp.result_type(parts.covariances, bandwidth))
    means, weights, _ = clean(parts.centres, ok, spoil.dtype)
    factor = as_matrix(to_factor(bandwidth * spoil, len(means)))
    return _Ready(Mixture(weights, means.T, parts.covariances * spoil), n * spoil, factor, spoil)


def _at(points: Array, cleaned: _Ready, function: Callable[[Array], Array]) -> Array:
    """`function` of the points as columns: 0 at an infinite one, and NaN at a missing one."""
    y = points.reshape(-1, points.shape[-1]).T * cleaned.spoil
    usable = jnp.isfinite(y).all(0) | jnp.isnan(cleaned.spoil)
    values = jnp.where(usable, function(jnp.where(usable[None], y, 0)), 0)
    return (values + nan_where_missing(y)).reshape(points.shape[:-1])


@compiled(per_row=True)
def pdf(points: Array, parts: Components) -> Array:
    cleaned = _ready(parts)
    return _at(points, cleaned, cleaned.mixture.pdf)


@compiled(per_row=True)
def bias(points: Array, parts: Components, bandwidth: Array) -> Array:
    cleaned = _ready(parts, bandwidth=bandwidth)
    return _at(points, cleaned, lambda y: cleaned.mixture.bias(y, cleaned.factor))


@compiled(per_row=True)
def variance(points: Array, parts: Components, n: Array, bandwidth: Array) -> Array:
    cleaned = _ready(parts, n, bandwidth)
    return _at(points, cleaned, lambda y: cleaned.mixture.variance(y, cleaned.factor, cleaned.n))


@compiled("count")
def draw(key: Array, parts: Components, *, count: int) -> Array:
    weights, means, covariances = _ready(parts).mixture
    d, (which_key, noise_key) = means.shape[1], jax.random.split(key)
    which = jax.random.choice(which_key, len(weights), (count,), p=jax.lax.stop_gradient(weights))
    noise = jax.random.normal(noise_key, (count, 1, d), means.dtype)
    return means[which] + (jax.vmap(cholesky)(covariances)[which] * noise).sum(-1)


@compiled("route")
def ise(
    sample: Sample, offset: Array, parts: Components, bandwidth: Array, *, route: Route
) -> Array:
    """∫f̂² − 2∫f̂f + ∫f², where the rows' origin is `offset` from the means'."""
    mixture, _, factor, spoil = _ready(parts, bandwidth=bandwidth, ok=is_sound(sample, 1))
    x, w, _ = clean(sample, spoil == 1, jnp.result_type(spoil, sample.rows))
    sums = route.engine(Rows.of(x, w, None))
    square = CrossValidation(jnp.zeros_like(w[0]), sums.rows.own).value(sums, factor)
    smoothed = mixture._replace(means=mixture.means - offset[None]).smoothed(factor)
    cross = over_rows(lambda x, w, smoothed: dot(smoothed.pdf(x), w), x, w, smoothed)
    return square - 2 * cross + mixture.roughness()


@compiled()
def mise(parts: Components, n: Array, bandwidth: Array) -> Array:
    mixture, n, factor, _ = _ready(parts, n, bandwidth)
    return jnp.exp(mixture.log_mise(factor, n))


@compiled()
def amise(parts: Components, n: Array, bandwidth: Array) -> Array:
    mixture, n, factor, _ = _ready(parts, n, bandwidth)
    return mixture.amise(factor, n)


@compiled("structure", "scalar")
def optimum(parts: Components, n: Array, *, structure: Structure, scalar: bool) -> Array:
    mixture, n, _, _ = _ready(parts, n)
    factor = least_risk(mixture, n, structure)
    return factor[0, 0] if scalar else covariance(factor)
