"""The two-stage plug-in: minimises the asymptotic MISE, with Ψ estimated from the rows.

Ψ sums the fourth derivatives of a pilot Gaussian over all pairs. That pilot's width comes from a
sum of sixth derivatives, whose own pilot is a normal reference. Both have the anchor's shape.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._numerics.factors import covariance, whiten
from jaxkde._numerics.linalg import dot
from jaxkde._selection.criteria.amise import Estimate, relative_amise, variance
from jaxkde._selection.descent import Method, local_minimum
from jaxkde._selection.limits import add_floor
from jaxkde._selection.plan import Plan, heavy_stage
from jaxkde._selection.problem import Problem
from jaxkde._selection.structure import Structure

# The pilots take the anchor to be this much wider. Without that their own pairs make Ψ too large,
# and the error is three times the least in ten dimensions. With it, it is 5% more in one.
_INFLATION = math.sqrt(2)
# Between bounds a density can be flat. A pilot wider than this share of their width would see only
# rounding error, and this share of the own pairs' term keeps the sums from 0.
_WIDEST_PILOT, _SLIVER = 0.25, 1e-3


def build(problem: Problem, plan: Plan) -> Estimate:
    return _build(problem, plan=plan.basic)


@heavy_stage
def _build(problem: Problem, *, plan: Plan) -> Estimate:
    structure, sums, limits = plan.structure, problem.sums, problem.limits
    d, n, root = structure.d, problem.n, _INFLATION * problem.pooled
    if limits.floor is not None:
        root = add_floor(root, limits.floor, structure)
    widest = None if limits.widths is None else _WIDEST_PILOT * limits.widths
    sliver = 0.0 if limits.widths is None else _SLIVER / n
    # Each pilot width makes the own pairs cancel the leading bias of the sum it is used for.
    g6 = jnp.exp(((d / 2 + 5) * math.log(2) - jnp.log(n * (d + 6))) / (d + 8))
    pilot = structure.cap(g6 * root, widest)
    sixth = jnp.minimum(sums.near(pilot).laplacian_cubed(pilot), -sliver)
    pilot = structure.cap((2 * d * (d + 2) / (n * -sixth)) ** (1 / (d + 6)) * pilot, widest)
    psi = sums.near(pilot).curvature(pilot, structure.entries)
    psi += sliver * jnp.eye(len(psi), dtype=psi.dtype)

    # `start` is the best multiple of the pilot; the descent then finds the shape.
    identity = jnp.eye(d, dtype=pilot.dtype)
    roughness = _bias(identity, psi, structure)
    start = jnp.exp((jnp.log(d / (n * roughness)) - d / 2 * math.log(2)) / (d + 4)) * pilot
    psi = psi / roughness

    def loss(shape: Array, psi: Array) -> Array:
        return (d + 4) / 4 * jnp.log(relative_amise(shape, _bias(shape, psi, structure)))

    best = dot(start, local_minimum(loss, psi, identity, Method(structure)))
    factor, widened = limits.clip(best, structure)
    shape = whiten(start, factor)
    amise = variance(start, n) * relative_amise(shape, _bias(shape, psi, structure))
    return Estimate(factor, amise, widened, pilot)


def _bias(shape: Array, psi: Array, structure: Structure) -> Array:
    """Σ H_ab H_ce Ψ_abce, for H = shape·shapeᵀ."""
    a, b = structure.entries
    h = covariance(shape)[a, b] * np.where(a == b, 1, 2).astype(shape.dtype)
    return dot(h, dot(psi, h))
