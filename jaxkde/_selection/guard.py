"""What a sound bandwidth looks like: above the data's resolution, and not an artefact of ties."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._arrays import Numeric
from jaxkde._bandwidth import is_wider, whiten
from jaxkde._lanes import when
from jaxkde._linalg import cholesky, dot, positive_part
from jaxkde._selection.least_squares import CrossValidation
from jaxkde._selection.result import Reason, first_of
from jaxkde._selection.structure import Structure

# A bandwidth this many times narrower than the oversmoothed one needs stronger evidence.
_FINE = 50


def oversmoothed(root: Array, n: Array) -> Array:
    """The widest factor that any density with covariance root·rootᵀ calls for."""
    d = len(root)
    constant = (d + 6) / 2 * math.log(d + 8) - d * math.log(2)
    constant -= math.log(16 * (d + 2)) + math.lgamma(d / 2 + 4)
    return jnp.exp((constant - jnp.log(n)) / (d + 4)) * root


def widen(factor: Array, floor: Array, structure: Structure) -> Array:
    """The factor, stretched only in the directions where it is narrower than diag(floor)."""
    if structure.name != "full" or structure.d == 1:
        least = floor.max() if structure.name == "scalar" else floor
        return jnp.diag(jnp.maximum(jnp.diag(factor), least))
    relative = whiten(factor, jnp.diag(floor))
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    excess = positive_part(dot(relative, relative.T) - identity)
    return dot(factor, cholesky(identity + excess))


def is_clustered(criterion: CrossValidation, factor: Array) -> Array:
    """Whether the groups that a fine bandwidth resolves are clusters, not repeat readings.

    A kernel three times as wide takes in most of a group, in any dimension.
    """
    return criterion.company(3 * factor) >= jnp.sqrt(criterion.n)


def is_rejection(reason: Numeric) -> Numeric:
    return (reason != Reason.NONE) & (reason != Reason.FINE_STRUCTURE)


def is_fine(factor: Array, widest: Array) -> Array:
    return ~is_wider(factor, widest / _FINE)


def judge(criterion: CrossValidation, factor: Array, neighbours: Array, widest: Array) -> Array:
    """The `Reason` to reject a local minimum of LSCV, or NONE to accept it.

    FINE_STRUCTURE accepts it only if it `is_clustered`.
    """
    d, n = len(factor), criterion.n

    def climbs_at(shrink: Array) -> Array:
        # Halving the bandwidth should raise LSCV by about as much as its i = j part rises.
        local = criterion._replace(sums=criterion.sums.near(factor / shrink))
        narrow, wide = jax.lax.map(local.measure, jnp.stack([factor, 2 * factor]) / shrink)[:, 1]
        return wide * 2.0**-d - narrow >= 0.6 * (1 - 2.0**-d)

    def try_scale(climbs: Array, shrink: Array) -> tuple[Array, None]:
        return when(~climbs, lambda: climbs_at(shrink), climbs), None

    # Copies of rows cancel that rise at every scale; real structure does not at a much finer one.
    climbs = jax.lax.scan(try_scale, jnp.array(False), jnp.array([2, 100], factor.dtype))[0]
    return first_of(
        (~climbs, Reason.REPEATED_ROWS),
        (~(neighbours >= n ** (1 / (d + 4))), Reason.FEW_NEIGHBOURS),
        (is_fine(factor, widest), Reason.FINE_STRUCTURE),
        otherwise=Reason.NONE,
    )
