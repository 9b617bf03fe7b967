"""What the search for one bandwidth takes from a survey: rows without copies, and the anchor.

The *anchor* is the covariance of the pilot f as a kernel sees it: A⁻¹ = 2 ∫∇f ∇fᵀ / ∫f². For a
normal that is its covariance, and for distant clusters it is the covariance within them.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxkde._inputs.sample import Sample
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.namespaces import factor_and_inverse, numpy_or_jax, totals, turns
from jaxkde._numerics.tracing import Numeric
from jaxkde._survey.columns import on_atoms
from jaxkde._survey.mixture import SPARE_ROWS, Normals, log_terms, log_widths, normalise
from jaxkde._survey.survey import Survey, observations, pilot_from, table_of

# A share of the anchor. It grows with few rows for each column, where the parts' shapes are noisy.
_SMOOTHING, _ENOUGH_ROWS = 0.1, 90


class Anchor(NamedTuple):
    root: Numeric  # (d, d)
    shortfall: Numeric  # How many times as wide the parts are.
    is_split: Numeric  # If not, there is one part but for a few outliers.


@numpy_or_jax
def weights_without_copies(xp: Any, sample: Sample, found: Survey) -> Numeric:
    """They go with the counts in `found.draws`."""
    w, copied = observations(xp, sample)[1], ~xp.isnan(found.keep)

    def merged() -> Numeric:
        whole = totals(xp, w, found.labels)[found.labels] * xp.where(copied, found.keep, 0)
        return xp.where(copied, whole, w)

    return cond_any(copied.any(), merged, w)


@numpy_or_jax
def find_anchor(xp: Any, sample: Sample, found: Survey) -> Anchor:
    """The pilot is first smoothed a little, so that a spike of a few rows has no say."""
    span = found.scale.span
    identity = xp.eye(len(span), dtype=span.dtype)

    def pooled() -> Anchor:
        x, data = table_of(xp, sample, found)
        pilot = pilot_from(xp, data, found.parts)
        off_atoms = ~on_atoms(x, found.scale.spikes).any(0)
        mass = normalise(xp, log_terms(xp, data.z, pilot))[0] @ (data.w * off_atoms)
        mass = mass + np.finfo(mass.dtype).eps * pilot.weights
        pilot = pilot._replace(weights=mass / mass.sum())
        n = data.counts.sum()
        smoothing = xp.clip(_SMOOTHING * _ENOUGH_ROWS * len(span) / n, _SMOOTHING, 1)

        def turn(anchor: Numeric) -> Numeric:
            smoothed = pilot.covariances + smoothing * anchor[None]
            return _as_seen(xp, pilot._replace(covariances=smoothed)) / (1 + smoothing)

        anchor = turns(xp, 4, turn, pilot.covariances[mass.argmax()])
        root = factor_and_inverse(xp, anchor[None])[0][0]
        is_split = (1 - pilot.weights.max()) * n > len(span) + SPARE_ROWS
        return Anchor(span[:, None] * root, _shortfall(xp, pilot, anchor, n), is_split)

    whole = Anchor(identity, xp.ones((), span.dtype), xp.zeros((), bool))
    return cond_any(found.parts.any(), pooled, whole)


def _shortfall(xp: Any, pilot: Normals, anchor: Numeric, n: Numeric) -> Numeric:
    """The anchor averages precisions, so it is narrower than parts that lie across each other.

    By about the determinant of their mean shape, to the power 1/d. A shape has unit volume.
    And a precision from m rows is too large by about (d + 2)/m, taken twice here because the pilot
    also picks those rows.
    """

    w, smoothed = pilot.weights, pilot.covariances + _SMOOTHING * anchor[None]
    sizes = log_widths(xp, smoothed)
    own = 2 * xp.log(xp.where(w > 0, w, 1)) - len(anchor) * sizes  # Each part's own term of ∫f².
    shares = normalise(xp, xp.where(w > 0, own, -np.inf))[0]
    shape = xp.einsum("k,kab->ab", shares * xp.exp(-2 * sizes), smoothed)
    bias = shares @ ((len(anchor) + 2) / xp.maximum(n * w, len(anchor) + 2))
    return xp.exp(2 * log_widths(xp, shape[None])[0]) * (1 + bias)


def _as_seen(xp: Any, normals: Normals) -> Numeric:
    """Both integrals are sums over pairs of normals, of the density at 0 of their difference."""
    (k, d), (w, means, covariances) = normals.means.shape, normals
    both = (covariances[:, None] + covariances[None]).reshape(k * k, d, d)
    roots, inverses = factor_and_inverse(xp, both)
    u = inverses @ (means[:, None] - means[None]).reshape(k * k, d, 1)
    pairs, log_det = (w[:, None] * w[None]).ravel(), xp.log(xp.diagonal(roots, axis1=1, axis2=2))
    logs = xp.log(xp.where(pairs > 0, pairs, 1)) - log_det.sum(1) - (u * u).sum((1, 2)) / 2
    shares = normalise(xp, xp.where((pairs > 0) & (xp.abs(u) < 30).all((1, 2)), logs, -np.inf))[0]
    slope = inverses.mT @ xp.clip(u, -30, 30)
    precision = 2 * xp.einsum("k,kab->ab", shares, inverses.mT @ inverses - slope @ slope.mT)
    slack = 1 + np.eye(d, dtype=w.dtype) * 2**-17  # As much as float32 needs to factor it.
    undo = factor_and_inverse(xp, (precision * slack)[None])[1][0]
    return undo.T @ undo * slack
