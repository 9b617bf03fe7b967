"""Copies of rows, as in a resample, a Metropolis chain or repeat readings of a site.

Cross-validation lets a row's copies predict it, and so favours a kernel of no width. The cure is
to count the pairs within a group of copies as own pairs. Rounding ties rows too, but those are
distinct. The two are told apart by the *nugget*, as geostatistics calls it: the weight of the
pairs at distance 0, beyond what the pairs a little further apart would lead one to expect.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._engines.choice import Route
from jaxkde._engines.interface import Engine, Rows
from jaxkde._numerics.factors import FAR, whiten
from jaxkde._numerics.hashing import SKETCH_NOISE, label_rows
from jaxkde._numerics.lanes import choose, cond_any
from jaxkde._numerics.linalg import triangular_root
from jaxkde._numerics.rows import common_offset
from jaxkde._pairs.cross import label_neighbourhoods
from jaxkde._selection.dependence import keep_together
from jaxkde._summary.ties import Rounding

# Smoothing changes a smooth density by a series in the kernel's variance. This combination of
# three variances cancels the first two terms, and leaves what is concentrated at a point.
_VARIANCES, _CONTRAST = np.array([1.0, 2.0, 4.0]), np.array([2.0, -3.0, 1.0])
# A nugget within this share of the tied pairs' weight accounts for them all.
_ACCOUNTED = 0.2
# A nugget under this share of the own pairs' weight may be noise.
_NEGLIGIBLE = 0.25
# Beyond isolated groups the nugget stays level when the kernel doubles. Along a curve it doubles.
LEVEL = 1.4
# On a lattice that test allows for more noise, and asks for this many groups of copies.
_ROUGHLY_LEVEL, _FEWEST_GROUPS = 2.5, 20
# A lattice is coarse with fewer steps than this to a standard deviation.
_COARSE = 7


def merge_copies(
    rows: Rows, rounding: Rounding, sd: Array, least: Array, radius: Array | None, route: Route
) -> tuple[Rows, Array]:
    """The rows with copies as own pairs, and whether rounding explains most of their ties.

    Rows are copies if they are equal; or, if the factor `radius` is not 0, about that close.
    `sd` and `least` are each column's spread, and the narrowest kernel that its dtype resolves.
    """
    step = jnp.maximum(rounding.step, least)
    x, w, groups, rows = rows.columns, rows.weights, rows.groups, rows._replace(groups=None)
    labels, kernel, near = label_rows(x), jnp.diag(step), jnp.array(False)
    kernel = jnp.where(kernel > 0, kernel, jnp.diag(step.max() * (step == 0)))
    if radius is not None:
        near = radius[0, 0] > 0
        kernel = triangular_root(jnp.concatenate([kernel, radius], 1))
    if radius is not None and route.is_exact:
        u = stop_gradient(whiten(2 * kernel, x - common_offset(x, w)))
        fixed = jnp.clip(u, -FAR, FAR), stop_gradient(w)
        labels = cond_any(near, lambda: label_neighbourhoods(*fixed), labels)

    tied = route.engine(rows._replace(labels=labels)).labelled_weight() - rows.own
    # A single pair of copies can outweigh all the others in many dimensions.
    noise = 16 * jnp.finfo(w.dtype).eps if route.is_exact else SKETCH_NOISE
    tied = jnp.where(tied > noise * rows.own, tied, 0)
    none, off_lattice = jnp.zeros(2, w.dtype), ~rounding.regular.all()
    suspect = near | (tied > 0) | ((rounding.step > 0) & ~rounding.regular).any()
    excess, wide = cond_any(suspect, lambda: nuggets(route.engine(rows), kernel), none)
    # Noise in the last few digits leaves only some of the copies equal.
    near |= off_lattice & (excess > 2 * tied) & (wide < LEVEL * excess)
    copied = jnp.where(near, excess, jnp.minimum(excess, tied))
    accounted = (tied > 0) & (jnp.abs(copied - tied) < _ACCOUNTED * tied)
    # On a lattice, narrow peaks of the density pass for a nugget. But theirs changes with the
    # kernel, or comes from a few places, or is a small part of the ties on a coarse lattice.
    level = (wide < _ROUGHLY_LEVEL * excess) & (excess < _ROUGHLY_LEVEL * wide)
    credible = level & (excess < 1 / _FEWEST_GROUPS) & (accounted | (_COARSE * step < sd).any())
    genuine = near | off_lattice | credible
    excess = jnp.where(genuine, copied, 0)

    # Skipping pairs by label is exact, where taking their weight away again would cancel.
    by_label = genuine & accounted
    excess = jnp.where(excess > _NEGLIGIBLE * rows.own, excess, 0)
    own, ties, labels = choose(
        by_label,
        (rows.own + tied, jnp.zeros_like(tied), labels),
        (rows.own + excess, rows.ties - excess, rows.numbers),
    )
    if groups is not None:  # A chain may stand still from one block into the next.
        groups = jnp.where(by_label, keep_together(groups, labels, w), groups)
    rows = rows._replace(own=own, ties=ties, labels=labels, groups=groups)
    return rows, ~(by_label | near) & (2 * excess <= tied)


def nuggets(sums: Engine, kernel: Array) -> Array:
    """The nugget among distinct pairs, as seen by this kernel, and by one twice as wide."""
    d, view = len(kernel), sums.near(kernel)
    variances = (2.0 ** np.arange(5)).astype(kernel.dtype)
    weights = jax.lax.map(lambda variance: view.affinity(jnp.sqrt(variance) * kernel), variances)
    contrast = (_CONTRAST * _VARIANCES ** (-d / 2)).astype(kernel.dtype)
    return (jnp.stack([weights[:3], weights[2:]]) * contrast[None]).sum(1) / contrast.sum()
