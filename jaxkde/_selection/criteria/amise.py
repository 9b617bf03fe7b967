"""The asymptotic MISE, V(H) + ¼ Σ H_ab H_ce Ψ_abce, which "normal" and "plugin" both minimise."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxkde._numerics.factors import log_det, log_roughness


class Estimate(NamedTuple):
    factor: Array
    amise: Array
    widened: Array  # The floor held it back from the minimum.
    pilot: Array  # The factor of the Gaussian that Ψ was measured with.


def relative_amise(shape: Array, bias: Array) -> Array:
    """AMISE(start·shape) / V(start), where `start` is best among its multiples and has bias 1."""
    return jnp.exp(-log_det(shape)) + len(shape) / 4 * bias


def variance(factor: Array, n: Array) -> Array:
    """V(H) = (4π)^(−d/2) |H|^(−1/2) / n."""
    return jnp.exp(log_roughness(factor) - jnp.log(n))
