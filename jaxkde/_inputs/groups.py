"""Reading `groups`: rows that depend on each other, and so must not predict each other."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._inputs.arrays import ArrayLike, is_missing, on_host
from jaxkde._inputs.weights import mass_of_others
from jaxkde._numerics import devices
from jaxkde._numerics.tracing import Numeric, is_traced

# With more of the weight in one group, so few pairs are left that LSCV is mostly noise.
LARGEST_SHARE = 0.76


def read_groups(groups: ArrayLike, n: int, weights: Numeric | None) -> Numeric:
    """Each row's group, as a number from 0 to n − 1."""
    if np.ma.is_masked(groups):
        raise ValueError("groups has masked entries; give each row a label.")
    # NumPy would turn a NaN among a list's strings into one more string.
    kind = object if isinstance(groups, list | tuple) else None
    labels = on_host(groups) if isinstance(groups, Array) else np.asarray(groups, kind)
    if labels.shape != (n,):
        raise ValueError(f"groups must have shape ({n},), a label per row, not {labels.shape}.")
    if devices.count() > 1:
        raise ValueError("groups cannot be split over a mesh; call this outside jax.set_mesh.")
    if not isinstance(labels, np.ndarray):
        return jnp.unique(labels, return_inverse=True, size=n)[1].astype(np.int32)
    if labels.dtype == object:
        labels = _numbered(labels)
    if not is_traced(weights):
        missing = (labels != labels) & (weights is None or np.asarray(weights) > 0)
        if count := missing.sum():
            raise ValueError(f"groups has no label for {count} of the {n} rows; give each one.")
    return np.unique(labels, return_inverse=True)[1].astype(np.int32)


def check_balance(groups: Numeric, weights: Numeric | None) -> None:
    if is_traced((groups, weights)):
        return
    mass = np.bincount(np.asarray(groups), None if weights is None else np.asarray(weights))
    if (share := mass.max() / mass.sum()) > LARGEST_SHARE:
        raise ValueError(
            f"one group holds {share:.0%} of the weight, and the rest is too little to judge a "
            "bandwidth by; cut it into blocks, as in groups=np.arange(n) // 100."
        )


def is_balanced(w: Array, groups: Array) -> Array:
    """The traced counterpart of `check_balance`."""
    return weight_of_group(stop_gradient(w), groups).max() <= LARGEST_SHARE * w.sum()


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


def _numbered(labels: np.ndarray) -> np.ndarray:
    """A float for each object, and NaN for a missing one. Objects may have no order to sort by."""
    seen: dict[object, int] = {}
    return np.array(
        [np.nan if is_missing(x) or x != x else seen.setdefault(x, len(seen)) for x in labels]
    )
