"""Normal mixtures fitted by expectation-maximisation (EM), to columns (d, n) of about unit span."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxkde._numerics.namespaces import factor_and_inverse, fixed, turns
from jaxkde._numerics.pytrees import exportable
from jaxkde._numerics.tracing import Numeric

# A part of under d + this many rows is made up to that with imagined rows of a usual spread, so
# that a lone outlier is a part but no spike.
SPARE_ROWS = 3
# A row is shared among at most so many parts, and none gets less than this.
PARTS_OF_A_ROW, _SLIGHT = 3, 0.01
NORMAL_SPAN = 3  # The span of a normal column, in deviations.


class Data(NamedTuple):
    z: Numeric  # (d, n)
    w: Numeric  # (n,)
    counts: Numeric  # (n,): the independent observations in each row.
    tickets: Numeric  # (n,), for a subsample.
    floor: Numeric  # (d,): a variance that every part has at least.
    unit: Numeric  # (d,): ones, with the derivative of each column's span.


@exportable
class Normals(NamedTuple):
    """K weighted normals. One that is not in use has a weight of 0."""

    weights: Numeric  # (K,)
    means: Numeric  # (K, d)
    covariances: Numeric  # (K, d, d)


def maximise(xp: Any, data: Data, shares: Numeric) -> Normals:
    """The M step, from each part's share (K, n) of each row."""
    z, w, counts, _, floor, unit = data
    d, mass, rows = len(z), shares * w[None], (shares @ counts)[:, None, None]
    weights = mass.sum(1)
    mass = mass / xp.maximum(weights, np.finfo(w.dtype).eps ** 2)[:, None]
    means = mass @ z.T
    centred = z[None] - means[:, :, None]
    scatter = (centred * mass[:, None]) @ centred.mT
    identity = np.eye(d, dtype=z.dtype)[None]
    imagined = xp.maximum(1 - rows / (d + SPARE_ROWS), 0) ** 2 / NORMAL_SPAN**2
    # A thin relation is kept, as far as float32 can factor it.
    slack = 1 + identity * (0.02 / (rows + 1) + 2**-17)
    return Normals(
        weights,
        means,
        scatter * slack + identity * (imagined + floor[None, None]) * unit[None, None] ** 2,
    )


def whitened(xp: Any, z: Numeric, normals: Normals) -> tuple[Numeric, Numeric]:
    """The columns in each normal's own units, (K, d, n); and the log of each one's peak."""
    roots, inverses = factor_and_inverse(xp, normals.covariances)
    log_det = xp.log(xp.diagonal(roots, axis1=1, axis2=2)).sum(1)
    log_peak = -len(z) / 2 * math.log(2 * math.pi) - log_det
    return inverses @ (z[None] - normals.means[:, :, None]), log_peak


def log_widths(xp: Any, covariances: Numeric) -> Numeric:
    """The log of each one's deviation, as a mean over directions."""
    roots = factor_and_inverse(xp, covariances)[0]
    return xp.log(xp.diagonal(roots, axis1=1, axis2=2)).mean(1)


def log_terms(xp: Any, z: Numeric, normals: Normals) -> Numeric:
    """(K, n): the log of each weighted normal's density."""
    (u, log_peak), used = whitened(xp, z, normals), normals.weights > np.finfo(z.dtype).eps ** 2
    level = xp.where(used, xp.log(xp.where(used, normals.weights, 1)) + log_peak, -np.inf)
    return level[:, None] - xp.einsum("kdn,kdn->kn", u, u) / 2


def normalise(xp: Any, terms: Numeric) -> tuple[Numeric, Numeric]:
    """The E step: the shares of exp(terms) along the first axis, and the log of their sum."""
    top = fixed(xp, terms.max(0))
    odds = xp.exp(xp.maximum(terms - top[None], -80))  # Subnormal floats are slow.
    total = odds.sum(0)
    return odds / total[None], xp.log(total) + top


def shares_of(xp: Any, z: Numeric, normals: Normals) -> Numeric:
    """(K, n): each part's share of each row. Slight ones are dropped, so that sums stay short."""
    shares = rest = normalise(xp, log_terms(xp, z, normals))[0]
    parts = xp.arange(len(shares))[:, None]
    likeliest = parts == shares.argmax(0)[None]
    if len(shares) > PARTS_OF_A_ROW:
        for _ in range(PARTS_OF_A_ROW):
            rest = xp.where(parts == rest.argmax(0)[None], 0, rest)
    least = xp.maximum(rest.max(0) * (rest is not shares), _SLIGHT)
    # Taking the same from each keeps them continuous in the rows.
    shares = xp.where(shares > least[None], shares - least[None], 0)
    shares = shares + likeliest.astype(z.dtype) * _SLIGHT
    return shares / shares.sum(0)[None]


def improve(xp: Any, data: Data, normals: Normals, count: int) -> Normals:
    def turn(normals: Normals) -> Normals:
        return maximise(xp, data, normalise(xp, log_terms(xp, data.z, normals))[0])

    return turns(xp, count, turn, normals)
