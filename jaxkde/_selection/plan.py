"""A request for a bandwidth: its arrays, and the static plan that each program is compiled for."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._bandwidth import as_matrix, covariance, to_factor, whiten
from jaxkde._sample import Sample
from jaxkde._selection.descent import Method
from jaxkde._selection.structure import Structure

UsersCriterion = Callable[[Array, Array, Array], Array]

# A stored bandwidth may differ this much, in any direction, from the one that was found.
_ROUNDING_ALLOWED = 0.2


class Request(NamedTuple):
    sample: Sample
    init: Array | None
    floor: Array | None  # (d,)


class Plan(NamedTuple):
    criterion: str | UsersCriterion
    fft: bool
    method: Method
    guard: bool
    kernel_ratio: float  # The kernel's bandwidth over the Gaussian's that is searched for.
    scalar_result: bool

    @property
    def structure(self) -> Structure:
        return self.method.structure

    def bandwidth(self, factor: Array) -> Array:
        """What the user gets for a Gaussian's factor."""
        factor = self.kernel_ratio * factor
        return factor[0, 0] if self.scalar_result else covariance(factor)

    def factor(self, bandwidth: Array) -> Array:
        """The inverse of `bandwidth`."""
        return as_matrix(to_factor(bandwidth, self.structure.d)) / self.kernel_ratio

    def can_store(self, factor: Array) -> Array:
        """Whether the dtype holds its bandwidth: in range, and not lost to a correlation of 1."""
        factor = stop_gradient(factor)
        recovered = whiten(factor, self.factor(self.bandwidth(factor)))
        return (jnp.abs(jnp.diag(recovered) - 1) < _ROUNDING_ALLOWED).all()
