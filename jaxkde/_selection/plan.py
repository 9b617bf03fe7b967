"""The static part of a request for a bandwidth, and its conversions to and from the user's form."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._bandwidth import as_matrix, covariance, to_factor
from jaxkde._selection.descent import Descent, Method
from jaxkde._selection.result import Trace

UsersCriterion = Callable[[Array, Array, Array], Array]


class Plan(NamedTuple):
    criterion: str | UsersCriterion
    fft: bool
    method: Method
    guard: bool
    kernel_ratio: float  # The kernel's bandwidth over the Gaussian's that is searched for.
    scalar_result: bool

    def bandwidth(self, factor: Array) -> Array:
        """What the user gets for a Gaussian's factor."""
        factor = self.kernel_ratio * factor
        return factor[0, 0] if self.scalar_result else covariance(factor)

    def start(self, init: Array | None, default: Array, widths: Array | None) -> Array:
        structure = self.method.structure
        if init is None:
            return structure.cap(default, widths)
        factor = structure.restrict(as_matrix(to_factor(init, structure.d))) / self.kernel_ratio
        return structure.cap(factor, widths)

    def trace(self, end: Descent, widths: Array | None) -> Trace | None:
        if end.trace is None:
            return None
        taken = jnp.minimum(jnp.arange(self.method.max_steps + 1), end.steps)
        factors, values = (path[taken] for path in end.trace)
        capped = jax.vmap(self.method.structure.cap, (0, None))(factors, widths)
        return Trace(jax.vmap(self.bandwidth)(capped), values)
