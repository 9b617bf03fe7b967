"""Least-squares cross-validation (LSCV): its value, and a form of it that has no units.

V is the own pairs' part of LSCV, (4π)^(−d/2) |H|^(−1/2) / n.
"""

import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._engines.interface import Rows
from jaxkde._numerics.linalg import diagonal, divide, log


class _Overlaps(Protocol):
    def overlap(self, factor: Array, beta: Array) -> tuple[Array, Array]: ...


class Scaled(NamedTuple):
    """The number size / Π(√(4π)·scale), kept in parts because it can be out of range."""

    size: Array
    scale: Array  # (d,)

    @property
    def value(self) -> Array:
        root = jnp.exp(-log(math.sqrt(4 * math.pi) * self.scale).sum() / 2)
        return self.size * root * root  # The product may be in range when root² is not.


class CrossValidation(NamedTuple):
    """LSCV on one sample, as a function of the factor L."""

    beta: Array  # 2 over the weight of the distinct pairs.
    own: Array  # The weight of the own pairs, 1/n.

    @classmethod
    def of(cls, rows: Rows) -> "CrossValidation":
        return cls(2 / rows.across, rows.own)

    def scaled(self, sums: _Overlaps, factor: Array) -> Scaled:
        return Scaled(*sums.overlap(factor, self.beta))

    def value(self, sums: _Overlaps, factor: Array) -> Array:
        return self.scaled(sums, factor).value

    def variance(self, factor: Array, like: Scaled) -> Array:
        """V, as a size on the scale of `like`."""
        return self.own * jnp.prod(divide(like.scale, diagonal(factor)))

    def over_variance(self, sums: _Overlaps, factor: Array) -> Array:
        """LSCV / V. Less than 0 by about the number of rows that share a kernel."""
        criterion = self.scaled(sums, factor)
        return criterion.size / self.variance(factor, criterion)

    def loss(self, criterion: Scaled, oversmoothed: Array) -> Array:
        """±log(1 + |criterion| / V(2·oversmoothed)), scaled to a curvature of 1 to 10 at a minimum.

        It increases with the criterion, has no units, and cannot overflow. `oversmoothed` is the
        diagonal of a factor.
        """
        size, scale = criterion
        log_ratio = jnp.log(jnp.abs(size) / self.own) + log(divide(2 * oversmoothed, scale)).sum()
        return jnp.sign(size) * jax.nn.softplus(log_ratio) * self.own ** (-4 / (len(scale) + 4))
