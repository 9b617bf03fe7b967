"""The default limits of a grid: the mass by weight, less outliers that would coarsen it."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._density.model import Model
from jaxkde._inputs.draws import draw_indices
from jaxkde._inputs.sample import Sample, clean
from jaxkde._inputs.weights import over_heaviest
from jaxkde._kernels import GAUSSIAN
from jaxkde._numerics import devices
from jaxkde._numerics.factors import deviations, sections
from jaxkde._numerics.order import quantiles
from jaxkde._numerics.rows import extent

# The bulk lies between these quantiles, which move inward to keep clear of one row in a small
# sample. A fence stands this share of their range beyond them.
_BULK_TAIL, _FENCE = 0.02, 0.75
# Beyond the fence, a tail is taken in as far as this quantile, while nodes are a bandwidth apart.
_FAR_TAIL = 0.001
MARGIN = 4.0  # In the kernel's deviations.
# The quantiles of a larger sample are those of this many draws from it.
_DRAWS = 2**14
_CHUNK = 2**16  # Rows whose mask stays in the cache.


def default_size(d: int) -> int:
    return {1: 1024, 2: 256}.get(d, max(2, round(2 ** (18 / d))))


def default_limits(model: Model, reach: Array | float = MARGIN) -> Array:
    """(2, d): the extent of the rows within the fences, and of their kernels up to `reach`."""
    model = stop_gradient(model)
    sample, factor = model.sample, model.factor
    if model.kernel != GAUSSIAN:
        reach = jnp.minimum(reach, model.kernel.constants(model.d).reach)
    margin = reach * deviations(factor)

    n = _effective_size(sample)
    p = jnp.clip(1.5 / n, _BULK_TAIL, 0.25)
    levels = jnp.stack([_FAR_TAIL, p, 1 - p, 1 - _FAR_TAIL])
    lowest, lower, upper, highest = quantiles(*_draws(sample), levels)
    # A handful of rows, or of values, have no bulk to tell outliers from.
    beyond = jnp.where((upper > lower) & (n >= 6), _FENCE * (upper - lower), jnp.inf)
    needed = upper - lower + 2 * (beyond + margin)
    resolved = (default_size(model.d) - 1) * sections(factor)
    spare = jnp.maximum(resolved - needed, 0) / 2
    low = (jnp.maximum(lowest, lower - spare) - beyond)[:, None]
    high = (jnp.minimum(highest, upper + spare) + beyond)[:, None]

    if (sd := model.row_deviations) is None:
        least, most = _extent_within(sample, low, high)
        box = jnp.stack([least - margin, most + margin])
    else:
        # A few very wide kernels are outliers too.
        usual = quantiles(sd, clean(sample)[1], levels[2:3]).T
        x, own, present = sample.rows.T, reach * jnp.minimum(sd, MARGIN * usual), sample.present
        within = (x >= low) & (x <= high) & (present is None or present[None])
        box = jnp.stack([extent(x - own, within)[0], extent(x + own, within)[1]])
    bounds = sample.bounds
    if bounds is None:
        return box
    # A period is shown whole, if the nodes can then resolve the kernel.
    whole = bounds.is_periodic & (bounds.width < resolved)
    return bounds.clip(box.at[0].set(jnp.where(whole, -jnp.inf, box[0])))


def _extent_within(sample: Sample, low: Array, high: Array) -> tuple[Array, Array]:
    """Of each column's values between `low` and `high`. Padding is NaN, and so is not."""

    def of(rows: Array, weights: Array | None) -> tuple[Array, Array]:
        x = rows.T
        return extent(x, (x >= low) & (x <= high) & (weights is None or weights[None] > 0))

    arrays, n = (sample.rows, sample.weights), len(sample.rows)
    if n <= _CHUNK or devices.count() > 1:
        return of(*arrays)

    def chunk(start: Array) -> tuple[Array, Array]:  # The last one overlaps, which does no harm.
        return of(*jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, start, _CHUNK), arrays))

    least, most = jax.lax.map(chunk, jnp.arange(0, n, _CHUNK))
    return least.min(0), most.max(0)


def _effective_size(sample: Sample) -> Array:
    if sample.weights is None:
        return jnp.asarray(sample.count, sample.rows.dtype)
    w = over_heaviest(sample.weights)
    repeats = 1 if sample.counts is None else jnp.maximum(sample.counts, 1)
    return w.sum() ** 2 / (w**2 / repeats).sum()


def _draws(sample: Sample) -> tuple[Array, Array]:
    """Columns and weights that stand in for the sample."""
    dtype = sample.rows.dtype
    if len(sample.rows) <= _DRAWS or devices.count() > 1:  # Picking sharded rows would gather them.
        return clean(sample)[:2]
    return sample.rows[draw_indices(sample, _DRAWS)].T, jnp.full(_DRAWS, 1 / _DRAWS, dtype)
