"""Plug-in functionals: what a statistic is when the empirical distribution stands in for the truth.

`data` and `weights` are as for `jaxkde.pdf`. For (n, d) data, all but `expectation` work on each
column alone.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._arrays import ArrayLike, is_traced, numeric, poison, read_probabilities
from jaxkde._frame import Frame
from jaxkde._linalg import norm
from jaxkde._sample import Sample, clean, is_sound, read_sample
from jaxkde._sums.devices import compiled
from jaxkde._sums.order import cumulative, keys_of, sort
from jaxkde._sums.rows import anchor

__all__ = ["expectation", "mean", "median", "quantile", "variance"]


def expectation(
    fn: Callable[[Array], Any], data: ArrayLike, *, weights: ArrayLike | None = None
) -> Any:
    """Σ wᵢ fn(xᵢ). `fn` takes one row and may return any pytree of arrays.

    >>> expectation(lambda x: x**2, [1.0, 3.0]).item()
    5.0
    """
    sample, frame = read_sample(data, weights)
    rows, w = _present_rows(sample)
    values = jax.vmap(fn)(_in_data_units(rows, sample, frame))
    return jax.tree.map(lambda v: (v * w.reshape(-1, *[1] * (v.ndim - 1))).sum(0), values)


def mean(data: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """Σ wᵢxᵢ.

    >>> mean([0.0, 4.0], weights=[3, 1]).item()
    1.0
    """
    sample, frame = read_sample(data, weights)
    return _in_data_units(_moments(sample)[0], sample, frame)


def variance(data: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """Σ wᵢ(xᵢ − mean)², which divides by n and not by n − 1.

    >>> variance([0.0, 4.0]).item()
    4.0
    """
    sample, frame = read_sample(data, weights)
    return _moments(sample)[1].reshape(frame.event_shape)


def quantile(p: ArrayLike, data: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """inf{y : F̂(y) ≥ p}, which NumPy calls "inverted_cdf". The shape is p's, then a row's.

    >>> quantile([0, 0.5, 0.51], [4.0, 1.0, 2.0, 3.0]).tolist()
    [1.0, 2.0, 3.0]
    """
    sample, frame = read_sample(data, weights)
    level, rank = read_probabilities(p, "p", sample.rows.dtype), None
    if weights is None and not is_traced(level):
        # In float32, p·n could land on either side of a whole number.
        exact = np.asarray(numeric(p, "p")) * len(sample.rows)
        rank = np.maximum(np.ceil(exact).astype(int) - 1, 0)
    return _in_data_units(_quantile(level, rank, sample), sample, frame)


def median(data: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """`quantile(0.5, data)`: for an even n, the lower of the two middle values.

    >>> median([4.0, 1.0, 2.0, 3.0]).item()
    2.0
    """
    return quantile(0.5, data, weights=weights)


def _in_data_units(values: Array, sample: Sample, frame: Frame) -> Array:
    return frame.absolute(values, lambda: _moments(sample)[2])


@jax.jit
def _present_rows(sample: Sample) -> tuple[Array, Array]:
    """Rows (n, d), with a real row in place of each absent one so that any function suits it."""
    x, w, _ = clean(sample, is_sound(sample, 1))
    return jnp.where((w == 0)[:, None], x[:, w.argmax()][None], x.T), w


@compiled()
def _moments(sample: Sample) -> tuple[Array, Array, Array]:
    """Each column's mean, variance, and standard deviation (which overflows later)."""
    x, w, _ = clean(sample, is_sound(sample, 1))
    origin = anchor(x, w)
    mean = ((x - origin) * w[None]).sum(1, keepdims=True)
    deviation = jnp.where((w == 0)[None], 0, x - origin - mean)
    sd = jax.lax.stop_gradient(jnp.nan_to_num(norm(deviation * jnp.sqrt(w)[None])))
    return (mean + origin)[:, 0], (deviation * w[None] * deviation).sum(1), sd


@compiled()
def _quantile(p: Array, rank: Array | None, sample: Sample) -> Array:
    ok = is_sound(sample, 1)
    x, w, _ = clean(sample, ok)
    # F̂ and p are both rounded, so a near tie between them is a tie.
    level = jnp.maximum(p * (1 - 2 * jnp.finfo(w.dtype).eps), jnp.finfo(w.dtype).tiny)

    def of_column(column: Array) -> Array:
        if sample.weights is None:
            index = jnp.where(p == 1, len(w), jnp.ceil(level * len(w)).astype(int)) - 1
            return sort(column)[index if rank is None else rank]
        _, column, mass = jax.lax.sort(
            (keys_of(column), column, jax.lax.stop_gradient(w)), num_keys=1
        )
        last = jnp.where(mass > 0, jnp.arange(len(w)), 0).max()
        return column[jnp.where(p == 1, last, jnp.searchsorted(cumulative(mass), level))]

    values = jax.vmap(of_column, out_axes=-1)(x)
    return values * jnp.broadcast_to(
        poison(ok & (p >= 0) & (p <= 1), w.dtype)[..., None], values.shape
    )
