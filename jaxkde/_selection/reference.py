"""Bandwidths that follow from a covariance and a sample size alone, in standard deviations."""

import math

import jax.numpy as jnp
from jax import Array


def normal_ratio(n: Array, d: int) -> Array:
    """The best bandwidth for normal data, asymptotically."""
    return (4 / (n * (d + 2))) ** (1 / (d + 4))


def oversmoothed_ratio(n: Array, d: int) -> Array:
    """The widest bandwidth that any density with that covariance calls for."""
    constant = (d + 6) / 2 * math.log(d + 8) - d * math.log(2)
    constant -= math.log(16 * (d + 2)) + math.lgamma(d / 2 + 4)
    return jnp.exp((constant - jnp.log(n)) / (d + 4))
