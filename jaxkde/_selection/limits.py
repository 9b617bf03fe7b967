"""How narrow and how wide a bandwidth may be."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._numerics.factors import covariance, is_wider, log_det, whiten
from jaxkde._numerics.linalg import cholesky, diagonal, dot, norm, positive_part, triangular_root
from jaxkde._selection.structure import Structure

# The weight of a log barrier that keeps a minimum strictly above the floor, so that it has a
# derivative. It moves a bandwidth by about this much at the floor, and by far less above it.
_BARRIER = 0.005
# A bandwidth within this factor of the floor rests on it.
_RESTING = 1.02


class Limits(NamedTuple):
    """Each is a kernel's deviation along every axis, with shape (d,).

    A descent moves the *excess* E, and the bandwidth is H = EEᵀ + diag(floor)². So it can follow
    the floor without a kink.
    """

    floor: Array | None
    least: Array  # A descent that passes below this has collapsed.
    widths: Array | None  # Of any bounds.

    @property
    def narrowest(self) -> Array:
        return self.least if self.floor is None else jnp.maximum(self.least, self.floor)

    def apply(self, excess: Array, structure: Structure) -> tuple[Array, Array | float]:
        """The factor of H, and the barrier to add to a loss."""
        if self.floor is None:
            return structure.cap(excess, self.widths), 0.0
        factor = add_floor(excess, self.floor, structure)
        return structure.cap(factor, self.widths), _BARRIER * (log_det(factor) - log_det(excess))

    def excess(self, factor: Array, structure: Structure) -> Array:
        """An excess that gives this factor; or, where that is not above the floor, a wider one."""
        factor = structure.cap(factor, self.widths)
        if self.floor is None:
            return factor
        share = covariance(whiten(factor, jnp.diag(_within(self.floor, structure))))
        rest = cholesky(jnp.eye(len(factor), dtype=factor.dtype) - share)
        return jnp.where(jnp.isnan(rest[-1, -1]), factor, dot(factor, rest))

    def allows(self, factor: Array) -> Array:
        return is_wider(factor, jnp.diag(self.least))

    def binds(self, factor: Array) -> Array | bool:
        """Whether the factor rests on the floor."""
        return self.floor is not None and ~is_wider(factor, _RESTING * jnp.diag(self.floor))

    def clip(self, factor: Array, structure: Structure) -> tuple[Array, Array]:
        """The nearest factor within the limits, and whether it had to be widened."""
        floor = self.narrowest
        widened = ~is_wider(factor, jnp.diag(floor))
        factor = jnp.where(widened, widen(factor, floor, structure), factor)
        return structure.cap(factor, self.widths), widened


@jax.jit
def add_floor(factor: Array, floor: Array, structure: Structure) -> Array:
    """The factor of LLᵀ + diag(floor)², within the structure."""
    floor = _within(floor, structure)
    if structure.is_diagonal:
        return jnp.diag(norm(jnp.stack([diagonal(factor), floor], 1)))
    return triangular_root(jnp.concatenate([factor, jnp.diag(floor)], 1))


def widen(factor: Array, floor: Array, structure: Structure) -> Array:
    """The factor, stretched only in the directions where it is narrower than diag(floor)."""
    if structure.is_diagonal:
        return jnp.diag(jnp.maximum(jnp.diag(factor), _within(floor, structure)))
    relative = whiten(factor, jnp.diag(floor))
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    excess = positive_part(dot(relative, relative.T) - identity)
    return dot(factor, cholesky(identity + excess))


def _within(floor: Array, structure: Structure) -> Array:
    return jnp.broadcast_to(floor.max(), floor.shape) if structure.name == "scalar" else floor
