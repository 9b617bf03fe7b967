"""A simultaneous confidence band, from the debiased estimate and a multiplier bootstrap."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._arrays import nan_where_missing, poison
from jaxkde._band import Band
from jaxkde._bandwidth import log_peak
from jaxkde._density.model import Model
from jaxkde._linalg import dot
from jaxkde._sums import tiles
from jaxkde._sums.cross import Places, weighted_sum
from jaxkde._sums.devices import compiled
from jaxkde._sums.rows import anchor
from jaxkde._sums.walls import locate

_REPLICATES = 1024


@compiled()
def confidence_band(key: Array, points: Array, alpha: Array, model: Model) -> Band:
    x, w, _, factor, ok = model.ready(points)
    if points.size == 0:
        return Band(*[jnp.zeros(points.shape[:-1], w.dtype)] * 3)
    y, centre = points.reshape(-1, model.d).T * poison(ok, w.dtype), anchor(x, w)
    usable = jnp.isfinite(y).all(0) | ~ok
    u, v = (locate(z, centre, factor, None)[0] for z in (x, jnp.where(usable[None], y, centre)))

    def debiased(a: Array, b: Array) -> Array:
        """The kernel of f̂ − ½ tr(H ∇²f̂), whose bias is of a smaller order than its noise."""
        r2 = jnp.minimum(tiles.squared_distance(a, b), 1e4)
        return jnp.exp(-r2 / 2) * (1 + (model.d - r2) / 2)

    estimate = weighted_sum(debiased, Places(v), Places(u), w)
    # The signs of c observations add up to about √c of one.
    noise = w if (c := model.sample.counts) is None else w / jnp.sqrt(jnp.maximum(c, 1))
    rows = tiles.split((u, noise, jnp.arange(len(w))), -(-len(w) // 1024))

    def largest_deviation(block: tuple[Array, Array, Array]) -> Array:
        v, mean, usable = block

        def deviation(tile: tuple[Array, Array, Array]) -> Array:
            u, w, number = tile
            return dot(_signs(key, number, w.dtype).T, w[:, None] * (debiased(u, v) - mean[None]))

        return jnp.where(usable[None], jnp.abs(tiles.total(deviation, rows)), 0).max(1)

    blocks = tiles.split((v, estimate, usable), -(-len(estimate) // 1024))
    largest = tiles.each(largest_deviation, blocks).max(0)
    alpha = alpha * poison((alpha > 0) & (alpha < 1), w.dtype)
    peak = jnp.exp(log_peak(factor))
    margin = peak * jnp.quantile(largest, 1 - alpha) * poison(~jnp.isnan(alpha), w.dtype)
    estimate = (jnp.where(usable, peak * estimate, 0) + nan_where_missing(y)).reshape(
        points.shape[:-1]
    )
    return Band(estimate, estimate - margin, estimate + margin)


def _signs(key: Array, number: Array, dtype: jnp.dtype) -> Array:
    """±1 for each row and replicate. A row's signs depend only on its number."""
    shape = (_REPLICATES // 32, 1)
    words = jax.vmap(lambda i: jax.random.bits(jax.random.fold_in(key, i), shape, jnp.uint32))(
        number
    )
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
    return 2 * bits.reshape(len(number), -1).astype(dtype) - 1
