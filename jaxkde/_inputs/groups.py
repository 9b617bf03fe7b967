"""Reading `groups`: rows that depend on each other, and so must not predict each other."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._inputs.arrays import ArrayLike, is_missing, on_host
from jaxkde._inputs.weights import mass_of_others
from jaxkde._numerics import devices
from jaxkde._numerics.tracing import Numeric, is_traced


def read_groups(groups: ArrayLike, n: int, weights: Numeric | None) -> Numeric:
    """Each row's group, as a number from 0 to n − 1."""
    labels = on_host(groups) if isinstance(groups, Array) else np.asarray(groups)
    if labels.shape != (n,):
        raise ValueError(f"groups must have shape ({n},), a label per row, not {labels.shape}.")
    if devices.count() > 1:
        raise ValueError("groups cannot be split over a mesh; call this outside jax.set_mesh.")
    if not isinstance(labels, np.ndarray):
        return jnp.unique(labels, return_inverse=True, size=n)[1].astype(np.int32)
    missing = np.vectorize(is_missing)(labels) if labels.dtype == object else labels != labels
    if not is_traced(weights) and (
        count := (missing & (weights is None or np.asarray(weights) > 0)).sum()
    ):
        raise ValueError(f"groups has no label for {count} of the {n} rows; give each one.")
    text = labels.astype(str) if labels.dtype == object else labels
    return np.unique(text, return_inverse=True)[1].astype(np.int32)


def weight_of_group(w: Array, groups: Array | None) -> Array:
    """For each row, the weight of its whole group."""
    if groups is None:
        return w

    def total(x: Array) -> Array:
        return jnp.zeros_like(x).at[groups].add(x)[groups]

    # Adding many equal floats in turn drifts. A second pass, about their mean, takes that out.
    present = w > 0
    count = total(present.astype(jnp.int32)).astype(w.dtype)
    mean = stop_gradient(total(w) / jnp.maximum(count, 1))
    return count * mean + total(w - jnp.where(present, mean, 0))


def weight_across_groups(w: Array, groups: Array | None) -> Array:
    """Σ wᵢwⱼ over the pairs from different groups."""
    return (w * mass_of_others(w, weight_of_group(w, groups))).sum()
