"""What the search for one bandwidth takes from a survey: rows without copies, and the anchor.

The *anchor* is the covariance within the parts. For distant clusters it is their own shape.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxkde._inputs.sample import Sample
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.namespaces import factor_and_inverse, numpy_or_jax, totals, turns
from jaxkde._numerics.tracing import Numeric
from jaxkde._survey.columns import on_atoms
from jaxkde._survey.mixture import log_terms, normalise
from jaxkde._survey.survey import Survey, observations, pilot_from, table_of


class Anchor(NamedTuple):
    root: Numeric  # (d, d)
    is_split: Numeric  # If not, there is one part, and the root means nothing.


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
    """Tyler's mean of the parts' covariances, in which no part's size can outvote the others."""
    span = found.scale.span
    identity = xp.eye(len(span), dtype=span.dtype)

    def pooled() -> Anchor:
        x, data = table_of(xp, sample, found)
        pilot = pilot_from(xp, data, found.parts)
        off_atoms = ~on_atoms(x, found.scale.spikes).any(0)
        mass = normalise(xp, log_terms(xp, data.z, pilot))[0] @ (data.w * off_atoms)
        mass = mass + np.finfo(mass.dtype).eps * pilot.weights
        mass, covariances = mass / mass.sum(), pilot.covariances

        def turn(mean: Numeric) -> Numeric:
            inverse = factor_and_inverse(xp, mean[None])[1]
            sizes = ((inverse @ covariances) * inverse).sum((1, 2)) / len(span)
            return xp.einsum("k,kab->ab", mass / sizes, covariances) * xp.exp(mass @ xp.log(sizes))

        mean = turns(xp, 8, turn, covariances[mass.argmax()])
        root = span[:, None] * factor_and_inverse(xp, mean[None])[0][0]
        return Anchor(root, mass.max() < 1 - 1 / len(data.w))

    return cond_any(found.parts.any(), pooled, Anchor(identity, xp.zeros((), bool)))
