"""The rows that a search is given."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._engines.choice import Route
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.padding import pad_rows
from jaxkde._inputs.sample import Sample, clean
from jaxkde._numerics import devices
from jaxkde._numerics.tracing import constant, is_staged, is_traced
from jaxkde._selection.reference import normal_ratio
from jaxkde._survey.spread import robust_root

_SMALL = 2**16
# A search takes more sums than this. Counting fewer pads further, since it is slow to compile.
_SUMS = 16


def as_given(sample: Sample, frame: Frame) -> Sample:
    """The sample at its own origin, as a user's criterion expects it."""

    def detail() -> Array:
        x, w, _ = clean(sample)
        own = (w**2).sum()
        return normal_ratio(1 / own, len(x)) * jnp.diag(robust_root(x, w, own, full=False)[1])

    rows = frame.with_origin(sample.rows, detail)
    origin, bounds = frame.origin.sum(0), sample.bounds
    if bounds is not None:
        bounds = dataclasses.replace(bounds, low=bounds.low + origin, high=bounds.high + origin)
    return Sample(rows, sample.weights, bounds)


def padded(sample: Sample, route: Route) -> Sample:
    """The sample at a standard size. A small one always has weights, so as to share a program."""
    n, weights = len(sample.rows), sample.weights
    if (
        weights is None
        and n <= _SMALL
        and not (is_traced(constant(sample)) or is_staged() or devices.count() > 1)
    ):
        weights = np.ones(n, sample.rows.dtype)
    plain = dataclasses.replace(sample, weights=weights, log_weights=None)
    return pad_rows(plain, _SUMS * route.row_cost(n))
