"""What a bandwidth search may ask of an engine: sums of a Gaussian over pairs of rows.

Throughout, L is a bandwidth's factor, u = L⁻¹(xᵢ − xⱼ), and the weights sum to 1. A row's pair with
itself is its *own* pair, and all others are *distinct*.
"""

from typing import NamedTuple, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._columns.bounds import Bounds
from jaxkde._inputs.groups import weight_across_groups


class Rows(NamedTuple):
    """A sample, and which of its pairs are own pairs.

    Plainly, those are the pairs i = j. But a row with a count stands for many distinct rows. Exact
    engines therefore skip the pairs i = j, and then add `ties`. The FFT engine sums over all pairs,
    and takes `own` away.

    With `groups`, only the pairs from different groups are distinct. The FFT engine has no groups.
    """

    columns: Array  # (d, n)
    weights: Array  # (n,)
    bounds: Bounds | None
    own: Array  # Σ wᵢwⱼ over own pairs. One over it is the effective sample size.
    ties: Array  # Σ wᵢwⱼ over the pairs i = j, less `own`.
    importance: Array | None = None  # (n,): how much to favour each row in a `Subset`.
    groups: Array | None = None  # (n,), from 0 to n − 1

    @classmethod
    def of(cls, x: Array, w: Array, bounds: Bounds | None, counts: Array | None = None) -> "Rows":
        if counts is None:
            return cls(x, w, bounds, (w**2).sum(), jnp.zeros((), w.dtype))
        share = 1 / jnp.maximum(counts, 1).astype(w.dtype)
        return cls(x, w, bounds, (w**2 * share).sum(), (w**2 * (1 - share)).sum())

    @property
    def numbers(self) -> Array:
        return jnp.arange(len(self.weights), dtype=jnp.int32)

    @property
    def apart(self) -> Array:
        """Labels that differ for a distinct pair."""
        return self.numbers if self.groups is None else self.groups

    @property
    def distinct_ties(self) -> Array | float:
        """What to add to a sum over the pairs that are `apart`."""
        return self.ties if self.groups is None else 0.0

    @property
    def across(self) -> Array:
        """Σ wᵢwⱼ over the distinct pairs."""
        w = self.weights
        apart = weight_across_groups(w, self.groups)
        return apart + ((w**2).sum() - self.own) if self.groups is None else apart

    @property
    def to_all_pairs(self) -> Array | float:
        """What makes up for the pairs within groups, in a sum over the distinct ones."""
        return 1.0 if self.groups is None else (1 - self.own) / self.across


class View(Protocol):
    """Sums that are cheap to evaluate, and accurate for any factor that the view `resolves`."""

    @property
    def wrapped(self) -> Array | float:
        """The weight of the rows that may pair falsely, because a lattice is too small for them."""

    def resolves(self, factor: Array) -> Array | bool: ...

    def overlap(self, factor: Array, beta: Array) -> tuple[Array, Array]:
        """Σ_all wᵢwⱼ φ_2H − β Σ_distinct wᵢwⱼ φ_H, as (size, scale): size / Π(√(4π)·scale)."""

    def affinity(self, factor: Array) -> Array:
        """Σ_distinct wᵢwⱼ exp(−|u|²/2), times `Rows.to_all_pairs`."""

    def laplacian_cubed(self, factor: Array) -> Array:
        """Σ_all wᵢwⱼ Δ³ exp(−|u|²/2)."""

    def curvature(self, factor: Array, entries: tuple[np.ndarray, np.ndarray]) -> Array:
        """Σ_all wᵢwⱼ ∂ₐ∂_b∂_c∂_e exp(−|u|²/2), as a matrix over (a, b) and (c, e) in `entries`."""

    def gradient_noise(self, factor: Array) -> Array | float:
        """How far rounding can move the gradient of `overlap`, relative to its own pairs' part."""


class Engine(Protocol):
    """A way to sum over the pairs of `rows`."""

    @property
    def rows(self) -> Rows: ...

    def near(self, factor: Array, attempt: Array | int = 0) -> View:
        """A view for bandwidths like this one. Each attempt wraps the rows in another way."""

    def overlap(self, factor: Array, beta: Array) -> tuple[Array, Array]:
        """As for a view, but for any factor, and free of the constant that false pairs add."""
