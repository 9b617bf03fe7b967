"""What the data say about a bandwidth before any search: its scale, and its limits."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxkde._arrays import poison
from jaxkde._bandwidth import deviations
from jaxkde._bounds import Bounds
from jaxkde._selection.spread import robust_root, rounding_step
from jaxkde._selection.structure import Structure

# Two rows of equal weight, allowing for rounding.
LEAST_SIZE = 2 - 1e-5


class Scales(NamedTuple):
    n: Array  # The effective sample size.
    centre: Array  # (d,), midway between the quartiles.
    root: Array  # Of the robust covariance, within the structure.
    floor: Array  # (d,): the narrowest kernel that the data can support,
    widths: Array | None  # (d,): and the widest that any bounds allow.


def describe(
    x: Array, w: Array, bounds: Bounds | None, structure: Structure, *, guard: bool
) -> tuple[Scales, Array]:
    """The scales, and whether any bandwidth suits the data."""
    n, eps = 1 / (w**2).sum(), float(jnp.finfo(x.dtype).eps)
    centre, root = robust_root(x, w, full=structure.name == "full")
    sd, root = deviations(root), structure.restrict(root)
    independent = structure.name != "full" or (jnp.diag(root) > 32 * eps * sd).all()
    ok = (n >= LEAST_SIZE) & (sd > 0).all() & independent
    floor = max(8 * eps, 1e-9) * sd
    if guard:
        floor = jnp.maximum(floor, rounding_step(x, w, sd) / 2)
    widths = bounds.width if bounds else None
    return Scales(n, centre, root * poison(ok, x.dtype), floor, widths), ok


def normal_ratio(n: Array, d: int) -> Array:
    """The best bandwidth for normal data, asymptotically, in their standard deviations."""
    return (4 / (n * (d + 2))) ** (1 / (d + 4))
