"""Reading weights and counts, and the arithmetic that keeps them in range."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._inputs.arrays import cast, inspect
from jaxkde._numerics.tracing import Numeric, is_traced, poison

# Only a weight this far below the heaviest can underflow when it is divided by their sum.
_FAINT = 1e-20


class Weights(NamedTuple):
    values: Numeric  # A positive one is never rounded to 0,
    logs: Numeric  # and its log is right even where it is out of the dtype's range.


def check_weights(weights: Numeric, n: int) -> None:
    if weights.shape != (n,):
        raise ValueError(f"weights must have shape ({n},), one per row, not {weights.shape}.")
    if count := inspect(lambda xp, w: xp.sum(~xp.isfinite(w) | (w < 0)), weights):
        raise ValueError(f"weights must be finite and >= 0, but {count} are negative, NaN or inf.")
    if inspect(lambda xp, w: xp.all(w == 0), weights):
        raise ValueError("weights are all zero; give at least one row a positive weight.")


def count_present(
    is_bad: Callable[[Any, Numeric], Numeric], values: Numeric, weights: Numeric | None
) -> int | None:
    """How many rows of positive weight `is_bad(xp, values)` marks. None if traced."""
    if weights is None:
        return inspect(lambda xp, x: is_bad(xp, x).sum(), values)
    return inspect(lambda xp, x, w: (is_bad(xp, x) & (w > 0)).sum(), values, weights)


def read_counts(counts: Numeric, n: int, dtype: np.dtype) -> Numeric:
    if counts.shape != (n,):
        raise ValueError(f"counts must have shape ({n},), one per row, not {counts.shape}.")

    def is_whole(xp: Any, counts: Numeric) -> Numeric:
        return xp.isfinite(counts) & (counts >= 0) & (counts == xp.floor(counts))

    if is_traced(counts):
        return cast(counts, dtype) * poison(is_whole(jnp, counts), dtype)
    if bad := inspect(lambda xp, c: xp.sum(~is_whole(xp, c)), counts):
        raise ValueError(
            f"counts must be whole numbers >= 0, but {bad} are not; pass fractions as weights."
        )
    if inspect(lambda xp, c: xp.all(c == 0), counts):
        raise ValueError("counts are all zero; give at least one row a positive count.")
    return cast(counts, dtype)


def in_range(weights: Numeric, dtype: np.dtype) -> Weights:
    """The weights over the heaviest, in `dtype`."""
    if not isinstance(weights, np.ndarray):
        return _in_range(cast(weights, dtype))
    weights = cast(weights, np.promote_types(weights.dtype, np.float64))
    with np.errstate(divide="ignore"):
        logs = np.log(weights) - np.log(weights.max())
    values = np.maximum(weights / weights.max(), np.finfo(dtype).tiny * (weights > 0))
    return Weights(cast(values, dtype), cast(logs, dtype))


def over_heaviest(w: Array) -> Array:
    """w / max w, with the maximum held fixed, and no derivative in a weight of 0."""
    return _scaled(jnp.where(w == 0, 0, w))


def mass_of_others(weights: Array, own: Array | None = None) -> Array:
    """1 − w, summed afresh for the one row that may be heavy enough for it to cancel.

    With `own`, the weight of each row's group, it is 1 less that.
    """
    own = weights if own is None else own
    heavy = own > 0.75
    return jnp.where(heavy, jnp.where(heavy, 0, weights).sum(), 1 - own)


def draw_rows(n: int, weights: np.ndarray | None, count: int) -> np.ndarray:
    """Indices that stand in for n rows: one at random from each of `count` equal shares of weight.

    Unlike a stride, this misses no heavy row, and no pattern in the rows' order can follow it.
    """
    if weights is None and n <= count:
        return np.arange(n)
    levels = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    if weights is None:
        return (levels * n).astype(int)
    running = np.cumsum(weights, dtype=np.float64)
    return np.searchsorted(running, levels * running[-1])


def _scaled(w: Array) -> Array:
    heaviest = jax.lax.stop_gradient(jnp.abs(w).max())
    # XLA multiplies by the reciprocal, which underflows for the largest floats.
    shrink = jnp.where(heaviest > 1, 2.0**-8, 1).astype(w.dtype)
    return jax.lax.optimization_barrier(w * shrink) / (heaviest * shrink)


@jax.jit
def _in_range(w: Array) -> Weights:
    values = _scaled(w)
    faint = (w > 0) & (values < _FAINT)
    # Only a faint weight's log needs a derivative. The others' could overflow.
    logs = jnp.log(jnp.where(faint, w, 1)) + jax.lax.stop_gradient(jnp.log(jnp.where(faint, 1, w)))
    values = jnp.where(faint, jnp.maximum(values, jnp.finfo(w.dtype).tiny), values)
    return Weights(values, logs - jax.lax.stop_gradient(logs.max()))
