"""Least-squares cross-validation: its value, and the loss that the optimiser sees."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._linalg import diagonal, divide, log
from jaxkde._sample import mass_of_others


class CrossValidation(NamedTuple):
    """LSCV on one sample, as a function of the factor L."""

    sums: Any  # An engine, or what its `near` returns.
    beta: Array  # 2 / (1 − Σw²)
    n: Array  # The effective sample size, 1 / Σw².

    @classmethod
    def of(cls, sums: Any) -> "CrossValidation":
        w = sums.weights
        return cls(sums, 2 / (w * mass_of_others(w)).sum(), 1 / (w**2).sum())

    def value(self, factor: Array) -> Array:
        return self.measure(factor)[0]

    def measure(self, factor: Array) -> Array:
        """LSCV, and −LSCV / V with V the i = j part: roughly, how many rows share a kernel."""
        return self.interpret(factor, *self.sums.overlap(factor, self.beta))

    def interpret(self, factor: Array, size: Array, scale: Array) -> Array:
        root = jnp.exp(-log(math.sqrt(4 * math.pi) * scale).sum() / 2)
        value = size * root * root  # The product may be in range when root² is not.
        ratio = jnp.prod(divide(diagonal(factor), scale))
        return jnp.stack([value, -self.n * size * ratio])

    def company(self, factor: Array) -> Array:
        """∫f̂² / V: the mean number of rows within reach of a row's kernel, itself included."""
        return -self._replace(beta=jnp.zeros_like(self.beta)).measure(factor)[1]


def lscv_loss(factor: Array, criterion: CrossValidation, reference: Array) -> tuple[Array, Array]:
    """An increasing function of LSCV that is free of units and of overflow; and its `measure`.

    It is ±log(1 + |LSCV| / V(reference)), scaled to have curvature 1 to 10 at the minimum.
    """
    n = jax.lax.stop_gradient(criterion.n)
    size, scale = criterion.sums.overlap(factor, criterion.beta)
    log_ratio = jnp.log(n * jnp.abs(size)) + log(divide(reference, scale)).sum()
    loss = jnp.sign(size) * jax.nn.softplus(log_ratio) * n ** (4 / (len(factor) + 4))
    return loss, criterion.interpret(factor, size, scale)


@jax.custom_jvp
def remembered(measured: Array, criterion: CrossValidation, factor: Array) -> Array:
    """`criterion.measure(factor)` where that is known: only its derivative costs a pass."""
    return measured


remembered.defjvp(
    lambda primals, tangents: jax.jvp(CrossValidation.measure, primals[1:], tangents[1:])
)
