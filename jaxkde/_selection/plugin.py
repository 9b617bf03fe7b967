"""Bandwidths that minimise an estimate of the asymptotic MISE, V(H) + ¼ Σ H_ab H_ce Ψ_abce."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._bandwidth import covariance, is_wider, log_det, log_roughness, whiten
from jaxkde._lanes import choose, when
from jaxkde._linalg import dot
from jaxkde._selection.descent import Method, local_minimum
from jaxkde._selection.guard import is_clustered, widen
from jaxkde._selection.least_squares import CrossValidation
from jaxkde._selection.scales import Scales, normal_ratio
from jaxkde._selection.structure import Structure
from jaxkde._sums.engines import Engine

_MOST_PASSES = 32


class Estimate(NamedTuple):
    factor: Array
    amise: Array
    widened: Array  # The floor held it back from the minimum.
    pilot: Array  # The factor of the Gaussian that the curvature was measured with.


def normal_reference(scales: Scales, structure: Structure) -> Estimate:
    """The best bandwidth for normal data with covariance root·rootᵀ."""
    d, n = structure.d, scales.n
    best = normal_ratio(n, d) * scales.root
    factor, widened = _limited(best, scales, structure)
    shape = whiten(best, factor)
    h = covariance(shape)
    bias = (2 * (h**2).sum() + jnp.trace(h) ** 2) / (d * (d + 2))
    return Estimate(factor, _variance(best, n) * _relative_amise(shape, bias), widened, best)


class _Passes(NamedTuple):
    first: Estimate
    second: Estimate
    last: Estimate
    pilot: Array
    shrinking: Array
    atoms: Array  # Only the floor is holding the last pass up.


def plug_in(sums: Engine, scales: Scales, structure: Structure) -> Estimate:
    """A two-stage plug-in, run again with pilots scaled to its own answer.

    The second pass suits most data. If that one is still shrinking fast the passes go on, to learn
    why. Tight clusters far apart let them settle, and the last pass is right. Atoms never do, and
    then the first pass, which they have pulled down least, is best.
    """
    n, root = scales.n, scales.root
    inflate = math.sqrt(2) / normal_ratio(n, structure.d)

    def again(state: _Passes, number: Array) -> _Passes:
        estimate, best = _two_stage(sums, scales._replace(root=state.pilot), structure)
        before = state.last.factor
        steady = is_wider(estimate.factor, jnp.where(number == 1, 0.8, 0.95) * before)
        return _Passes(
            first=choose(number == 0, estimate, state.first),
            second=choose(number <= 1, estimate, state.second),
            last=estimate,
            pilot=inflate * estimate.factor,
            shrinking=(number == 0) | ~steady,
            atoms=~is_wider(best, before / 2),
        )

    def step(state: _Passes, number: Array) -> tuple[_Passes, None]:
        return when(state.shrinking, lambda: again(state, number), state), None

    blank, yes = Estimate(root, jnp.zeros_like(n), jnp.array(False), root), jnp.array(True)
    start = _Passes(blank, blank, blank, root, yes, yes)
    end = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, jnp.arange(_MOST_PASSES))[0]

    deeper = ~is_wider(end.last.factor, end.second.factor / 3)
    atoms = deeper & (end.shrinking | end.atoms)
    fixed = jax.lax.stop_gradient((CrossValidation.of(sums), end.last.factor))
    clusters = when(deeper & ~atoms, lambda: is_clustered(*fixed), ~yes)
    return choose(atoms, end.first, choose(clusters, end.last, end.second))


def _two_stage(sums: Engine, scales: Scales, structure: Structure) -> tuple[Estimate, Array]:
    """The estimate with pilots shaped like `scales.root`, and its factor before widening."""
    d, n = structure.d, scales.n
    # Between bounds a density can be flat. A wider pilot than this would see only rounding error,
    # and a sliver of the i = j term keeps the sums from 0.
    widest, sliver = (None, 0.0) if scales.widths is None else (scales.widths / 4, 1e-3 / n)
    # Each pilot width makes the i = j terms cancel the leading bias of the sum it is used for.
    g6 = jnp.exp(((d / 2 + 5) * math.log(2) - jnp.log(n * (d + 6))) / (d + 8))
    pilot = structure.cap(g6 * scales.root, widest)
    sixth = jnp.minimum(sums.laplacian_cubed(pilot), -sliver)
    pilot = structure.cap((2 * d * (d + 2) / (n * -sixth)) ** (1 / (d + 6)) * pilot, widest)
    psi = sums.curvature(pilot, structure.entries)
    psi += sliver * jnp.eye(len(psi), dtype=psi.dtype)

    # `start` is the best multiple of the pilot; the descent then finds the shape.
    identity = jnp.eye(d, dtype=pilot.dtype)
    roughness = _bias(identity, psi, structure)
    start = jnp.exp((jnp.log(d / (n * roughness)) - d / 2 * math.log(2)) / (d + 4)) * pilot
    psi = psi / roughness

    def loss(shape: Array, psi: Array) -> Array:
        return (d + 4) / 4 * jnp.log(_relative_amise(shape, _bias(shape, psi, structure)))

    best = dot(start, local_minimum(loss, psi, identity, Method(structure)))
    factor, widened = _limited(best, scales, structure)
    shape = whiten(start, factor)
    amise = _variance(start, n) * _relative_amise(shape, _bias(shape, psi, structure))
    return Estimate(factor, amise, widened, pilot), best


def _bias(shape: Array, psi: Array, structure: Structure) -> Array:
    """Σ H_ab H_ce Ψ_abce, for H = shape·shapeᵀ."""
    a, b = structure.entries
    h = covariance(shape)[a, b] * np.where(a == b, 1, 2).astype(shape.dtype)
    return dot(h, dot(psi, h))


def _relative_amise(shape: Array, bias: Array) -> Array:
    """AMISE(start·shape) / V(start), where `start` is best among its multiples and has bias 1."""
    return jnp.exp(-log_det(shape)) + len(shape) / 4 * bias


def _variance(factor: Array, n: Array) -> Array:
    """V(H) = (4π)^(−d/2) |H|^(−1/2) / n."""
    return jnp.exp(log_roughness(factor) - jnp.log(n))


def _limited(best: Array, scales: Scales, structure: Structure) -> tuple[Array, Array]:
    """The factor within its floor and cap, and whether the floor moved it."""
    widened = ~is_wider(best, jnp.diag(scales.floor))
    factor = jnp.where(widened, widen(best, scales.floor, structure), best)
    return structure.cap(factor, scales.widths), widened
