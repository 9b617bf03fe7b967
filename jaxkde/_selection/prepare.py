"""The rows that a search is given."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._arrays import Numeric, is_traced
from jaxkde._frame import Frame
from jaxkde._sample import Sample, clean
from jaxkde._selection.reference import normal_ratio
from jaxkde._summary.spread import robust_root
from jaxkde._sums import devices


def as_given(sample: Sample, frame: Frame) -> Sample:
    """The sample at its own origin, as a user's criterion expects it."""

    def detail() -> Array:
        x, w, _ = clean(sample)
        own = (w**2).sum()
        return normal_ratio(1 / own, len(x)) * jnp.diag(robust_root(x, w, own, full=False)[1])

    rows = frame.absolute(sample.rows, detail).reshape(sample.rows.shape)
    origin, bounds = frame.origin.sum(0), sample.bounds
    if bounds is not None:
        bounds = dataclasses.replace(bounds, low=bounds.low + origin, high=bounds.high + origin)
    return Sample(rows, sample.weights, bounds)


def padded(sample: Sample) -> Sample:
    """The sample, with absent rows added so that samples of like size compile once."""
    rows, weights = sample.rows, sample.weights
    n = len(rows)
    if is_traced(sample) or n > 2**16 or devices.count() > 1:
        return sample
    # Up to 1,024 rows a search takes milliseconds, so those sizes share just three programs.
    step = 256 if n <= 512 else max(512, 2 ** (n.bit_length() - 4))
    if weights is None:
        weights = np.ones(n, rows.dtype)

    def pad(array: Numeric) -> Numeric:
        xp = np if isinstance(array, np.ndarray) else jnp
        return xp.pad(array, [(0, -n % step)] + [(0, 0)] * (array.ndim - 1))

    return Sample(pad(rows), pad(weights), sample.bounds, jax.tree.map(pad, sample.counts))
