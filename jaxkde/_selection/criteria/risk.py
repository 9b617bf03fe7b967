"""The bandwidth that minimises a normal mixture's exact MISE."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._numerics.factors import log_roughness, whiten
from jaxkde._numerics.linalg import cholesky, dot, inverse
from jaxkde._numerics.mixture import Mixture
from jaxkde._selection.descent import Method, local_minimum
from jaxkde._selection.reference import normal_ratio
from jaxkde._selection.structure import Structure

_TRIALS = 192


class Risk(NamedTuple):
    """The MISE for a mixture of rows that `root` has sphered."""

    mixture: Mixture
    n: Array
    root: Array
    log_unit: Array  # log V near the minimum.
    near_ceiling: Array  # Even there, the estimate is little better than 0 everywhere.

    def loss(self, factor: Array) -> Array:
        """An increasing function of the MISE, with curvature 1 to 10 at the minimum."""
        mixture, n, shape = self.mixture, self.n, whiten(self.root, factor)
        low = (len(shape) + 4) / 4 * mixture.log_mise(shape, n)
        return jnp.where(self.near_ceiling, -mixture.gain(shape, n, self.log_unit), low)


def least_risk(mixture: Mixture, n: Array, structure: Structure) -> Array:
    risk, start = survey(mixture, n, jnp.eye(structure.d, dtype=n.dtype), structure)
    return local_minimum(lambda factor, risk: risk.loss(factor), risk, start, Method(structure))


def survey(mixture: Mixture, n: Array, root: Array, structure: Structure) -> tuple[Risk, Array]:
    """The risk, and a start in the deepest of its basins.

    It tries multiples of the mixture's covariance, and of the harmonic mean of its components'.
    """
    given = mixture, n, root
    mixture, n, root = jax.lax.stop_gradient(given)
    precision = mixture._replace(covariances=jax.vmap(inverse)(mixture.covariances)).within()
    spreads = jnp.stack([mixture.within() + mixture.between(), inverse(precision)])
    shapes = jax.vmap(lambda s: structure.restrict(dot(root, cholesky(s))))(spreads)
    sizes = normal_ratio(n, structure.d) * jnp.geomspace(1 / 16, 4, _TRIALS, dtype=n.dtype)

    def trial(number: Array) -> Array:
        return shapes[number % 2] * sizes[number // 2]

    def logs(number: Array) -> tuple[Array, Array, Array]:
        shape = whiten(root, trial(number))
        unit = log_roughness(shape) - jnp.log(n)
        return mixture.log_mise(shape, n), jnp.log(mixture.gain(shape, n, unit)) + unit, unit

    mise, gain, unit = jax.lax.map(logs, jnp.arange(2 * _TRIALS))
    near_ceiling = jnp.nanmin(mise) > jnp.nanmax(gain)
    best = jnp.nanargmin(jnp.where(near_ceiling, -gain, mise))
    return Risk(*given, unit[best], near_ceiling), trial(best)
