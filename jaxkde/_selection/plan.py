"""The static part of a request for a bandwidth."""

from typing import NamedTuple

from jax import Array

from jaxkde._bandwidth import (
    covariance,
)
from jaxkde._selection.descent import Method


class Plan(NamedTuple):
    criterion: str
    fft: bool
    method: Method
    guard: bool
    kernel_ratio: float  # The kernel's bandwidth over the Gaussian's that is searched for.
    scalar_result: bool

    def bandwidth(self, factor: Array) -> Array:
        """What the user gets for a Gaussian's factor."""
        factor = self.kernel_ratio * factor
        return factor[0, 0] if self.scalar_result else covariance(factor)
