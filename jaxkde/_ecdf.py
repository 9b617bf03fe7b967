"""The empirical distribution function, and the Dvoretzky-Kiefer-Wolfowitz band and test."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._band import Band
from jaxkde._inputs.arrays import ArrayLike, cast, inspect, numeric, promote, read_alpha, to_device
from jaxkde._inputs.frame import Frame, points_as_given
from jaxkde._inputs.labels import check_rows
from jaxkde._inputs.padding import at_points, pad, pad_rows
from jaxkde._inputs.ranks import as_ranks, share_up_to, to_common_precision
from jaxkde._inputs.sample import Sample, clean, is_sound, read_sample
from jaxkde._numerics.order import SORT_COST, cumulative, keys_of, sort
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric, is_traced, nan_where_missing, poison
from jaxkde._pairs.cross import weighted_sum
from jaxkde._pairs.points import Points


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class DKWTest:
    """The result of `dkw_test`.

    Attributes:
        statistic: sup |F̂ − F|, the Kolmogorov-Smirnov statistic D.
        pvalue: The DKW bound, min(1, 2·exp(−2nD²)).
    """

    statistic: Array
    pvalue: Array


def ecdf(points: ArrayLike, data: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """F̂(x) = Σ wᵢ [xᵢ ≤ x], with the weights normalised. For (n, d) data, ≤ in every column.

    Arguments are as for `pdf`, but rows may be infinite. float64 and int64 are compared
    exactly, even with x64 off. It takes O((n + m) log n) time for one column
    and O(nm) for more, and is differentiable in the weights.

    >>> ecdf([0.0, 2.0, 5.0], [1.0, 2.0, 2.0, 5.0]).tolist()
    [0.0, 0.75, 1.0]
    """
    return _evaluate(points, *read_sample(data, weights, by_order=True))


def ecdf_band(
    points: ArrayLike, data: ArrayLike, *, alpha: ArrayLike = 0.05, mask: ArrayLike | None = None
) -> Band:
    """F̂ ± √(log(2/α) / 2n), within [0, 1]. It holds the whole CDF with probability ≥ 1 − α.

    Args:
        points: Any shape, which the results share.
        data: Shape (n,).
        alpha: The chance that the CDF leaves the band somewhere.
        mask: Booleans, true for the rows that count. There are no weights, because the
            inequality fails with them.

    >>> round(ecdf_band(0.0, range(-49, 51)).upper.item(), 3)
    0.636
    """
    sample, frame = read_sample(data, _read_mask(mask, data), by_order=True)
    _check_one_column(sample)
    shared, estimate = (_count(sample), read_alpha(alpha)), _evaluate(points, sample, frame)
    return at_points(lambda value: _band(value, *shared), estimate, estimate.shape, 16, shared)


def dkw_test(
    data: ArrayLike, cdf: Callable[[Numeric], ArrayLike], *, mask: ArrayLike | None = None
) -> DKWTest:
    """Tests that `data` come from a continuous `cdf`.

    The p-value is under α exactly when `cdf` leaves `ecdf_band` at that α.

    Args:
        data: Shape (n,).
        cdf: Applied elementwise to the data, as given: a NumPy array keeps its precision.
        mask: As for `ecdf_band`.

    >>> dkw_test([0.25, 0.5], lambda x: x).statistic.item()
    0.5
    """
    if not callable(cdf):
        raise TypeError(
            f"cdf must be a function such as scipy.stats.norm.cdf, not a {type(cdf).__name__}; "
            "to compare two samples, use scipy.stats.ks_2samp."
        )
    weights = _read_mask(mask, data)
    sample, _ = read_sample(data, weights, by_order=True)
    _check_one_column(sample)
    values = numeric(data, "data").reshape(-1)
    xp = np if isinstance(values, np.ndarray) and not is_traced(weights) else jnp
    if weights is not None:  # A masked row may hold anything, so `cdf` sees another in its place.
        values = xp.where(weights, values, xp.asarray(values)[xp.argmax(weights)])
    if isinstance(data, Array):
        values = to_device(values)
    levels = numeric(cdf(values if values.dtype.kind == "f" else values + 0.0), "the result of cdf")
    if levels.shape != values.shape or inspect(
        lambda xp, u: not ((u >= 0) & (u <= 1)).all(), levels
    ):
        raise ValueError("cdf must return one probability, between 0 and 1, for each row.")
    sample = pad_rows(sample, SORT_COST, levels)
    return _test(pad(cast(levels, sample.rows.dtype), (len(sample.rows),)), sample)


def _evaluate(points: ArrayLike, sample: Sample, frame: Frame) -> Array:
    y, x, weights = points_as_given(points, frame), sample.given, sample.weights
    dtype, shape, (n, d) = promote(sample.rows.dtype, points, y), y.shape[:-1], sample.rows.shape
    y, x = to_common_precision(y, x, dtype)
    if d == 1 and all(isinstance(array, np.ndarray | None) for array in (y, x, weights)):
        return to_device(share_up_to(y[..., 0], x[:, 0], weights).astype(dtype))
    y, x = as_ranks(y, x, dtype)
    row_cost = SORT_COST if d == 1 else d * (math.prod(shape) + SORT_COST)
    sample = pad_rows(dataclasses.replace(sample, rows=x), row_cost, y)
    return at_points(lambda y: _ecdf(y, sample), y, shape, SORT_COST if d == 1 else d * n, sample)


@compiled(per_row=True)
def _ecdf(points: Array, sample: Sample) -> Array:
    ok, present = is_sound(sample, 1, by_order=True), sample.present
    w = clean(sample, ok, points.dtype)[1]
    if points.size == 0:
        return jnp.zeros(points.shape[:-1], w.dtype)
    columns = points.reshape(-1, points.shape[-1]).T
    # Integer keys, because XLA would compare subnormal floats as 0.
    y, x = keys_of(columns), keys_of(sample.rows.T)
    if len(x) > 1:
        below = weighted_sum(functools.partial(_all_below, w.dtype), Points(y), Points(x), w)
    elif sample.weights is None:  # Counting in integers is exact at any n. Padding sorts last.
        ranks = jnp.searchsorted(jax.lax.sort(x[0]), y[0], side="right")
        below = ranks.astype(w.dtype) / jnp.asarray(sample.count, w.dtype)
    else:
        keys, mass = jax.lax.sort((x[0], w), num_keys=1, is_stable=False)
        steps = jnp.concatenate([jnp.zeros_like(w[:1]), cumulative(mass)])
        below = steps[jnp.searchsorted(keys, y[0], side="right")]
    greatest = (x if present is None else jnp.where(present[None], x, 0)).max(1, keepdims=True)
    value = jnp.where((y >= greatest).all(0) & ok, 1, below)
    return (value * poison(ok, w.dtype) + nan_where_missing(columns)).reshape(points.shape[:-1])


def _all_below(dtype: np.dtype, a: Array, b: Array) -> Array:
    each = [x[:, None] <= y[None] for x, y in zip(a, b, strict=True)]
    return jax.tree.reduce(jnp.logical_and, each).astype(dtype)


@compiled()
def _band(estimate: Array, n: Array, alpha: Array) -> Band:
    alpha = alpha * poison((alpha > 0) & (alpha < 1), estimate.dtype)
    margin = jnp.sqrt(jnp.log(2 / alpha) / (2 * n)).astype(estimate.dtype)
    return Band(estimate, jnp.maximum(estimate - margin, 0), jnp.minimum(estimate + margin, 1))


@compiled()
def _test(levels: Array, sample: Sample) -> DKWTest:
    ok = is_sound(sample, 1, by_order=True) & ((levels >= 0) & (levels <= 1)).all()
    levels, n = levels * poison(ok, levels.dtype), _count(sample)
    if (present := sample.present) is not None:
        levels = jnp.where(present, levels, 2)  # Sorts after every row that counts.
    ranks, levels = jnp.arange(len(levels), dtype=levels.dtype), sort(levels)
    gaps = jnp.maximum((ranks + 1) / n - levels, levels - ranks / n)
    statistic = jnp.where(ranks < n, gaps, 0).max() * poison(ok, levels.dtype)
    return DKWTest(statistic, jnp.minimum(2 * jnp.exp(-2 * n * statistic**2), 1))


def _count(sample: Sample) -> Array:
    return jnp.asarray(sample.count, sample.rows.dtype)


def _read_mask(mask: ArrayLike | None, data: ArrayLike) -> Numeric | None:
    if mask is None:
        return None
    array = numeric(mask, "mask")
    if array.dtype != bool:
        raise TypeError(f"mask must be booleans, not {array.dtype}; DKW does not hold for weights.")
    if array.shape != numeric(data, "data").shape[:1]:
        raise ValueError(f"mask must have one entry for each row, not shape {array.shape}.")
    check_rows(data=data, mask=mask)
    if inspect(lambda xp, m: not m.any(), array):
        raise ValueError("mask leaves no rows; at least one entry must be true.")
    return array


def _check_one_column(sample: Sample) -> None:
    if sample.rows.shape[1] > 1:
        raise ValueError("the DKW inequality is for one column; pass the columns one at a time.")
