"""Plug-in functionals: what a statistic is when the empirical distribution stands in for the truth.

`data` and `weights` are as for `jaxkde.pdf`. For (n, d) data, all but `expectation` work on each
column alone. `expectation`, `quantile` and `median` admit infinite rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._inputs.arrays import ArrayLike, numeric, read_probabilities
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.padding import at_points, pad_rows
from jaxkde._inputs.sample import Sample, clean, is_sound, read_sample
from jaxkde._numerics.linalg import norm
from jaxkde._numerics.order import SORT_COST, cumulative, keys_of, sort
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.rows import common_offset
from jaxkde._numerics.tracing import Numeric, is_traced, poison

__all__ = ["expectation", "mean", "median", "quantile", "variance"]


def expectation(
    fn: Callable[[Array], Any], data: ArrayLike, *, weights: ArrayLike | None = None
) -> Any:
    """Σ wᵢ fn(xᵢ). `fn` takes one row and may return any pytree of arrays.

    >>> expectation(lambda x: x**2, [1.0, 3.0]).item()
    5.0
    """
    sample, frame = read_sample(data, weights, by_order=True)
    rows, w = _present_rows(_padded(sample))
    rows = _unless_lost(rows, _lost_values(sample, underflow=False))

    def average(values: Array) -> Array:
        weight = w.reshape(-1, *[1] * (values.ndim - 1))
        return (jnp.where(weight == 0, 0, values) * weight).sum(0)

    return jax.tree.map(average, jax.vmap(fn)(_in_users_shape(rows, frame)))


def mean(data: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """Σ wᵢxᵢ.

    >>> mean([0.0, 4.0], weights=[3, 1]).item()
    1.0
    """
    sample, frame = read_sample(data, weights)
    centre, _, sd = _moments(_padded(sample))
    return frame.absolute(centre, lambda: sd)


def variance(data: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """Σ wᵢ(xᵢ − mean)², which divides by n and not by n − 1.

    >>> variance([0.0, 4.0]).item()
    4.0
    """
    sample, frame = read_sample(data, weights)
    return _moments(_padded(sample))[1].reshape(frame.event_shape)


def quantile(p: ArrayLike, data: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """inf{y : F̂(y) ≥ p}, which NumPy calls "inverted_cdf". The shape is p's, then a row's.

    >>> quantile([0, 0.5, 0.51], [4.0, 1.0, 2.0, 3.0]).tolist()
    [1.0, 2.0, 3.0]
    """
    sample, frame = read_sample(data, weights, by_order=True)
    level, rank = read_probabilities(p, "p", sample.rows.dtype), None
    if weights is None and not is_traced(level):
        # In float32, p·n could land on either side of a whole number.
        exact = np.asarray(numeric(p, "p")) * len(sample.rows)
        rank = np.asarray(np.maximum(np.ceil(exact) - 1, 0), np.int32)
    padded, lost = _padded(sample, level), _lost_values(sample, underflow=True)

    def values(given: tuple[Array, Array | None]) -> Array:
        # Rounding keeps the order, so the quantile of the rounded rows is the rounded quantile.
        return _in_users_shape(_unless_lost(_quantile(*given, padded), lost), frame)

    return at_points(values, (level, rank), level.shape, SORT_COST, padded, together=True)


def median(data: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """`quantile(0.5, data)`: for an even n, the lower of the two middle values.

    >>> median([4.0, 1.0, 2.0, 3.0]).item()
    2.0
    """
    return quantile(0.5, data, weights=weights)


def _padded(sample: Sample, others: Any = None) -> Sample:
    return pad_rows(sample, SORT_COST * sample.rows.shape[1], others)


def _in_users_shape(values: Array, frame: Frame) -> Array:
    return values if frame.event_shape else values[..., 0]


def _lost_values(sample: Sample, *, underflow: bool) -> list[Numeric]:
    """For each column, what rows became where rounding has spoilt them.

    That is, moved them by over 1/64 of the column's deviation, or to infinity; or, with
    `underflow`, to 0.
    """
    x, rounded, w = sample.given, sample.rows, sample.weights
    if not isinstance(x, np.ndarray) or x.dtype == rounded.dtype:
        return []
    if w is not None and not is_traced(w):
        x, rounded = x[np.asarray(w) > 0], rounded[np.asarray(w) > 0]

    def of_column(x: np.ndarray, rounded: np.ndarray) -> np.ndarray:
        x, rounded = x[np.isfinite(x)].astype(float), rounded[np.isfinite(x)]
        with np.errstate(over="ignore", invalid="ignore"):
            sd = x.std() if len(x) and x.min() < x.max() else np.inf
        vanished = underflow & (x != 0) & (np.abs(rounded) < np.finfo(rounded.dtype).tiny)
        return np.unique(rounded[(np.abs(x - rounded) > sd / 64) | vanished | np.isinf(rounded)])

    return [of_column(*pair) for pair in zip(x.T, rounded.T, strict=True)]


def _unless_lost(values: Array, lost: list[Numeric]) -> Array:
    """Values (..., d) that were picked from the rows."""
    if not any(map(len, lost)):
        return values
    hit = jnp.stack([jnp.isin(values[..., k], x, method="sort") for k, x in enumerate(lost)], -1)
    if not is_traced(hit) and hit.any():
        raise ValueError(
            f"{values.dtype} cannot resolve the data near {values[hit][0]}; centre or rescale "
            "them, or enable jax_enable_x64."
        )
    return values * poison(~hit, values.dtype)


@compiled()
def _present_rows(sample: Sample) -> tuple[Array, Array]:
    """Rows (n, d), with a real row in place of each absent one so that any function suits it."""
    x, w, _ = clean(sample, is_sound(sample, 1, by_order=True))
    return jnp.where((w == 0)[:, None], x[:, w.argmax()][None], x.T), w


@compiled()
def _moments(sample: Sample) -> tuple[Array, Array, Array]:
    """Each column's mean, variance, and standard deviation (which overflows later)."""
    x, w, _ = clean(sample, is_sound(sample, 1))
    origin = common_offset(x, w)
    mean = ((x - origin) * w[None]).sum(1, keepdims=True)
    deviation = jnp.where((w == 0)[None], 0, x - origin - mean)
    sd = jax.lax.stop_gradient(jnp.nan_to_num(norm(deviation * jnp.sqrt(w)[None])))
    return (mean + origin)[:, 0], (deviation * w[None] * deviation).sum(1), sd


@compiled()
def _quantile(p: Array, rank: Array | None, sample: Sample) -> Array:
    ok, n = is_sound(sample, 1, by_order=True), sample.count
    x, w, _ = clean(sample, ok)
    # F̂ and p are both rounded, so a near tie between them is a tie.
    level = jnp.maximum(p * (1 - 2 * jnp.finfo(w.dtype).eps), jnp.finfo(w.dtype).tiny)

    def of_column(column: Array) -> Array:
        if sample.weights is None:
            index = jnp.where(p == 1, n, jnp.ceil(level * n).astype(int)) - 1
            if sample.size is not None:
                column = jnp.where(w == 0, jnp.inf, column)  # Padding sorts last.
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
