"""The shapes a bandwidth may take, and coordinates for moving within each.

Inside the selector every factor is a (d, d) lower-triangular matrix, whatever its structure.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._numerics.factors import deviations, factor_from_params
from jaxkde._numerics.linalg import dot, norm, triangular_root

STRUCTURES = ("full", "diagonal", "scalar")
_FEW_COLUMNS = 3  # Up to this many, a mask is quicker than a scatter to compile and to run.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Structure:
    name: str
    d: int
    bounded: tuple[int, ...] = ()  # These columns have no covariance with any other.

    @property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """Indices of the entries on and below the diagonal that may be non-zero."""
        if self.name == "full":
            below, across = np.tril_indices(self.d)
            free = (below == across) | ~np.isin([below, across], self.bounded).any(0)
            return below[free], across[free]
        return np.arange(self.d), np.arange(self.d)

    @property
    def is_diagonal(self) -> bool:
        return len(self.entries[0]) == self.d

    @property
    def unrestricted(self) -> "Structure":
        """The structure of the data's own covariance, as far as this one needs it."""
        return Structure("full" if self.name == "full" else "diagonal", self.d)

    @property
    def size(self) -> int:
        """The number of free parameters."""
        return 1 if self.name == "scalar" else len(self.entries[0])

    def move(self, factor: Array, step: Array) -> Array:
        """The factor times the one whose log-Cholesky parameters are `step`.

        Measuring a step from the current factor makes it mean the same in any units and at any
        correlation. For a scalar or diagonal bandwidth it is a plain step in log h.
        """
        return dot(factor, factor_from_params(self._lower(step)))

    def symmetric(self, slope: Array) -> Array:
        """The symmetric S in this structure for which `slope` is that of tr(S·move(I, ·))."""
        slope = slope / self.d if self.name == "scalar" else slope
        lower = self._lower(slope)
        return lower + jnp.tril(lower, -1).T

    def restrict(self, factor: Array) -> Array:
        """The factor in this structure with the same variances (for a scalar, the same mean)."""
        if self.name == "full":
            return self._uncouple(factor)
        if self.name == "diagonal":
            return jnp.diag(deviations(factor))
        return norm(factor.ravel()) / math.sqrt(self.d) * jnp.eye(self.d, dtype=factor.dtype)

    def cap(self, factor: Array, widths: Array | None) -> Array:
        """The factor, no wider than `widths` on any bounded axis. At the cap it has no slope."""
        if widths is None:
            return factor
        limit = widths.max() if self.name == "scalar" else widths
        capped = jnp.diag(jnp.diag(factor) >= limit)
        return jnp.where(capped, jnp.diag(jnp.broadcast_to(limit, widths.shape)), factor)

    def _lower(self, values: Array) -> Array:
        """The matrix with these values, or this one value, at `entries`."""
        if self.d > _FEW_COLUMNS:
            return jnp.zeros((self.d, self.d), values.dtype).at[self.entries].set(values)
        places = np.zeros((len(self.entries[0]), self.d, self.d), bool)
        places[np.arange(len(places)), *self.entries] = True
        return jnp.where(places, values[:, None, None], 0).sum(0)

    def _uncouple(self, factor: Array) -> Array:
        free = np.setdiff1d(np.arange(self.d), self.bounded)
        if len(free) == self.d:
            return factor
        root = jnp.diag(deviations(factor))
        if len(free) < 2:
            return root
        return root.at[np.ix_(free, free)].set(triangular_root(factor[free]))
