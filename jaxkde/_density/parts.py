"""An estimate in parts, laid out for sums: equal blocks of kernels, each with one bandwidth.

A part fills as many blocks as it needs, so the work follows the number of kernels, and one compiled
loop serves any number of parts.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxkde._inputs.arrays import on_host, to_device
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric
from jaxkde._survey.columns import on_atoms

# Normals over all the rows, for a fresh row that is far from any of them. They are the last blocks.
WIDE_PARTS = 2


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Blocks:
    part: Numeric  # (B,): whose kernels each block holds.
    covariances: Numeric  # (B, d, d): of its kernels,
    unit: Numeric  # with each column in this unit, which keeps them in range.
    row: Numeric  # (B, m): the row that each kernel is for, or −1.
    centres: Numeric  # (B, m, d)
    log_weights: Numeric  # (B, m): of each kernel's share of the mass, and −inf for none.
    # How much wider the kernels are than those that suit unmoved rows.
    widening: Numeric  # (B, d)
    # What a row's log density gains from its own pull on the pilot. Only a fit has it.
    optimism: Numeric | None = None  # (B, m)

    @property
    def used(self) -> Numeric:
        """(B,). A block of NaN counts, so that it spoils the result."""
        return (self.log_weights != -np.inf).any(-1)

    def bandwidths(self, xp: Any = jnp) -> Numeric:
        """(B, d, d) covariances; or for one column, (B,) deviations."""
        if len(self.unit) == 1:
            return xp.sqrt(self.covariances[:, 0, 0]) * self.unit
        return self.covariances * self.unit[None, :, None] * self.unit[None, None]

    def take(self, columns: list[int]) -> "Blocks":
        kept = np.array(columns)
        H, x, widening = map(on_host, (self.covariances, self.centres, self.widening))
        H, x, widening = map(to_device, (H[:, kept][:, :, kept], x[..., kept], widening[:, kept]))
        return Blocks(
            self.part,
            H,
            to_device(on_host(self.unit)[kept]),
            self.row,
            x,
            self.log_weights,
            widening,
        )


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Atoms:
    """A kernel centred on an atom is a point mass in that column, to all but the density."""

    values: Numeric  # (d, k), filled out with inf
    is_spike: Numeric  # (d, k): not just a heavy level of a discrete column.

    def hold(self, x: Numeric, xp: Any = jnp, *, spikes_only: bool = False) -> Numeric:
        """Whether each entry of the columns (d, n) is on one."""
        values = xp.where(self.is_spike, self.values, np.inf) if spikes_only else self.values
        return on_atoms(x, values) & xp.isfinite(x)

    def take(self, columns: list[int]) -> "Atoms":
        return Atoms(
            *(to_device(on_host(a)[np.array(columns)]) for a in (self.values, self.is_spike))
        )
