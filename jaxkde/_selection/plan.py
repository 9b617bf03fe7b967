"""A request for a bandwidth: its arrays, and the static plan that each program is compiled for."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.axes import Jacobian
from jaxkde._engines.choice import Route
from jaxkde._engines.spectrum import DESIGNS
from jaxkde._inputs.sample import Sample
from jaxkde._numerics.factors import as_matrix, covariance, to_factor, whiten
from jaxkde._numerics.stages import stage
from jaxkde._selection.descent import Method
from jaxkde._selection.optimizer import DEFAULT_OPTIMIZER
from jaxkde._selection.structure import Structure
from jaxkde._survey.survey import Survey

UsersCriterion = Callable[[Array, Array, Array], Array]

# A stored bandwidth may differ this much, in any direction, from the one that was found.
_ROUNDING_ALLOWED = 0.2
# A GPU runs this many lanes of `vmap` at once; or by FFT, as many as have this many nodes in all.
_MOST_LANES, _MOST_NODES = 1024, 2**24


class Request(NamedTuple):
    sample: Sample
    survey: Survey
    init: Array | None
    floor: Array | None  # (d,), for the Gaussian that is searched for.
    jacobian: Jacobian | None = None


class Plan(NamedTuple):
    criterion: str | UsersCriterion
    route: Route
    method: Method
    guard: bool
    kernel_ratio: float  # The kernel's bandwidth over the Gaussian's that is searched for.
    scalar_result: bool

    @property
    def structure(self) -> Structure:
        return self.method.structure

    @property
    def is_own(self) -> bool:
        """Whether it holds a user's function."""
        return callable(self.criterion) or self.method.optimizer is not DEFAULT_OPTIMIZER

    # A stage is compiled for each plan that it is given. These two leave out what it does not read.

    @property
    def standard(self) -> "Plan":
        """Without the user's functions, or the options of the descent."""
        name = self.criterion if isinstance(self.criterion, str) else "likelihood"  # Its like.
        return self._replace(criterion=name, method=Method(self.structure))

    @property
    def basic(self) -> "Plan":
        """With only the structure, the route and the guard."""
        return Plan("auto", self.route, Method(self.structure), self.guard, 1.0, False)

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


def lanes_at_once(plan: Plan, **_: object) -> int:
    d = plan.structure.d
    return min(_MOST_NODES // DESIGNS[d].size ** d, _MOST_LANES) if plan.route.fft else _MOST_LANES


# Each takes the keyword `plan`. A heavy one sums over pairs.
heavy_stage = stage(lanes=lanes_at_once)
light_stage = stage(lanes=lanes_at_once, light=True)
