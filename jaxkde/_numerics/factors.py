"""Algebra on a bandwidth's factor L, where H = LLᵀ. A diagonal L may be held as a vector."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._numerics.linalg import (
    cholesky,
    diagonal,
    divide,
    dot,
    is_contraction,
    log,
    norm,
    strictly_lower,
    unit_inverse,
)
from jaxkde._numerics.tracing import Numeric

# Whitened coordinates are clipped here, so that a difference and its square stay finite.
FAR = 1e18
# Rounding leaves a computed covariance slightly asymmetric; this is on the scale of a correlation.
_ASYMMETRY = 1e-3


@jax.jit
def is_valid(bandwidth: Array) -> Array:
    bandwidth = jax.lax.stop_gradient(bandwidth)
    if bandwidth.ndim < 2:
        return (jnp.isfinite(bandwidth) & (bandwidth > 0)).all()
    return is_symmetric(bandwidth) & is_valid(jnp.diag(cholesky(bandwidth)))


def to_factor(bandwidth: Array, d: int) -> Array:
    """L, as a lower-triangular matrix or, where that is diagonal, as a (d,) vector."""
    if bandwidth.ndim == 2:
        return cholesky(bandwidth)
    return jnp.broadcast_to(bandwidth, (d,))


def in_units(xp: Any, bandwidth: Numeric, unit: Numeric) -> Numeric:
    """Its covariance, with each column in this unit. A deviation's square may be out of range."""
    if bandwidth.ndim == 2:
        return bandwidth / unit[:, None] / unit[None]
    return xp.diag((bandwidth / unit) ** 2)


def factor_from_params(params: Array) -> Array:
    """diag(eˢ)·T."""
    unit = strictly_lower(params) + np.eye(len(params), dtype=params.dtype)
    return jnp.exp(diagonal(params))[:, None] * unit


def covariance(factor: Array) -> Array:
    """LLᵀ, exactly symmetric."""
    product = dot(factor, factor.T)
    return jnp.tril(product) + jnp.tril(product, -1).T


@functools.partial(jax.jit, static_argnums=2)
def whiten(factor: Array, columns: Array, product: Callable[..., Array] = dot) -> Array:
    """L⁻¹x for each x in `columns`, which has shape (d, n)."""
    if factor.ndim == 1:
        return divide(columns, factor[:, None])
    # Inverting only the unit-free T keeps every derivative in range, whatever the units.
    scale = diagonal(factor)[:, None]
    return product(unit_inverse(divide(factor, scale)), divide(columns, scale))


def is_wider(factor: Array, other: Array) -> Array:
    """Whether the first factor's bandwidth is the wider in every direction."""
    return is_contraction(whiten(*jax.lax.stop_gradient((factor, other))))


def is_close(factor: Array, other: Array, ratio: float) -> Array:
    """Whether the two widths are within this ratio of each other in every direction."""
    relative = whiten(*jax.lax.stop_gradient((factor, other)))
    middle, half = (ratio**2 + ratio**-2) / 2, (ratio**2 - ratio**-2) / 2
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    return is_contraction((dot(relative, relative.T) - middle * identity) / half)


def as_matrix(factor: Array) -> Array:
    return factor if factor.ndim == 2 else jnp.diag(factor)


def deviations(factor: Array) -> Array:
    """The kernel's standard deviation along each axis."""
    return factor if factor.ndim == 1 else norm(factor)


def sections(factor: Array) -> Array:
    """Its standard deviation along each axis with the others held fixed: 1 / √diag(H⁻¹)."""
    if factor.ndim == 1:
        return factor
    return 1 / norm(whiten(factor, jnp.eye(len(factor), dtype=factor.dtype)).T)


def widths(bandwidth: np.ndarray, d: int) -> tuple[np.ndarray, np.ndarray]:
    """`sections` and `deviations` of a concrete bandwidth, with nothing to compile."""
    if bandwidth.ndim < 2:
        return np.broadcast_to(bandwidth, d), np.broadcast_to(bandwidth, d)
    sd = np.sqrt(bandwidth.diagonal())
    return sd / np.sqrt(np.abs(np.linalg.inv(bandwidth / np.outer(sd, sd)).diagonal())), sd


def log_peak(factor: Array) -> Array:
    """log φ_H(0)."""
    return -len(factor) / 2 * math.log(2 * math.pi) - log_det(factor)


def log_roughness(factor: Array) -> Array:
    """log ∫φ_H². Over n, the integral is V(H), the leading term of the integrated variance."""
    return log_peak(math.sqrt(2) * factor)


@jax.jit
def log_det(factor: Array) -> Array:
    """log |L|."""
    return log(diagonal(factor)).sum()


def is_symmetric(matrix: Numeric) -> Numeric:
    scale = abs(matrix.diagonal()) ** 0.5
    return (abs(matrix - matrix.T) <= _ASYMMETRY * scale[:, None] * scale[None]).all()
