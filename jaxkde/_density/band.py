"""A simultaneous confidence band, from the debiased estimate and a multiplier bootstrap.

The estimate at a point is like a Poisson count, in steps of about one row's kernel. So its variance
follows its mean, and that of its square root does not. The band is even on that scale.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._band import Band
from jaxkde._columns.bounds import locate
from jaxkde._density.held_out import own_mass
from jaxkde._density.mix import mix, of_kernels
from jaxkde._density.model import Model
from jaxkde._inputs.groups import weight_across_groups
from jaxkde._numerics import chunks
from jaxkde._numerics.factors import FAR, log_peak
from jaxkde._numerics.linalg import divide, dot
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.rows import common_offset
from jaxkde._numerics.tracing import nan_where_missing, poison
from jaxkde._pairs import tiles
from jaxkde._pairs.cross import weighted_sum
from jaxkde._pairs.points import Points
from jaxkde._pairs.reduction import reduce_pairs
from jaxkde._pairs.schedule import Sums
from jaxkde._survey.copies import Copies

_REPLICATES = 1024
# In rows. Added under the root, as in Anscombe's transform, it steadies the noise of small counts.
_OFFSET = 3.0


@compiled("selected")
def confidence_band(
    key: Array, points: Array, alpha: Array, model: Model, copies: Copies, *, selected: bool
) -> Band:
    model = _undersmoothed(model)
    x, w, _, factor, ok = cleaned = model.cleaned(points)
    if points.size == 0:
        return Band(*[jnp.zeros(points.shape[:-1], w.dtype)] * 3)
    y, centre = points.reshape(-1, model.d).T * poison(ok, w.dtype), common_offset(x, w)
    usable = jnp.isfinite(y).all(0) | ~ok
    at, d = jnp.where(usable[None], y, centre), model.d
    weight, share = own_mass(copies, model, cleaned)
    debiased = functools.partial(_debiased, d)

    def frame(block: Model, at: Array) -> tuple[Array, Array, Array, Array]:
        """Its kernels and the points in its units, its weights, and its peak over the one H's."""
        own = block.cleaned(points)
        u, v = (locate(z, centre, own.factor, None)[0] for z in (own.x, at))
        if (scales := block.cleaned_scales(own)) is not None:
            u = jnp.concatenate([u, 1 / scales[None]])
        return u, v, own.w, jnp.exp(log_peak(own.factor) - log_peak(factor))

    def sums(block: Model, k: Array | None) -> tuple[Array, ...]:
        u, v, mass, peak = frame(block, at)
        heights = (
            peak * of_kernels(weight * share, model, k, w.max()) * (u[d] ** d if len(u) > d else 1)
        )
        terms: list[tuple[Any, Any]] = [(debiased, 1), (functools.partial(_gaussian, d), 1)]
        terms += [(functools.partial(_nearby, d), a) for a in (heights / w.max(), 1)]
        return tuple(peak * weighted_sum(f, Points(v), Points(u), mass * a) for f, a in terms)

    estimate, plain, tall, near = mix(sums, model)
    # The variance over the mean: ∫K² times the mean height of the kernels nearby.
    roughness, tiny = 2 ** (-d / 2) * (1 + d / 2 + d * (d + 2) / 16), jnp.finfo(w.dtype).tiny ** 0.5
    step = roughness * w.max() * jnp.maximum(divide(tall, jnp.maximum(near, tiny)), tiny)
    noise_scale = step * jnp.sqrt(plain / step + _OFFSET)
    # Copies share a sign, and the signs of c independent draws add up to about √c of one.
    noise, number = jnp.sqrt(share), copies.labels
    if (groups := model.sample.groups) is not None:
        # So does a group. The root is Bessel's correction, for few groups.
        noise, number = share / jnp.sqrt(weight_across_groups(w, groups)), groups
    # The key passes through the reduction as plain numbers.
    words, kind = jax.random.key_data(key), jax.random.key_impl(key)

    def deviations(a: tuple[Array, ...], b: tuple[Array, ...], words: Array) -> Sums:
        (u, w, number), (v, mean) = a, b
        signs = _signs(jax.random.wrap_key_data(words, impl=kind), number, w.dtype)
        return Sums(to_b=dot(signs.T, w[:, None] * (debiased(u, v) - mean[None])))

    def largest_deviation(some: tuple[Array, Array, Array]) -> Array:
        def of_block(block: Model, k: Array | None) -> Array:
            u, v, mass, peak = frame(block, some[0])
            rows = u, mass * of_kernels(noise, model, k, 0), of_kernels(number, model, k, 0)
            return peak * reduce_pairs(deviations, rows, (v, some[1] / peak), words, depth=4).to_b

        return (jnp.abs(mix(of_block, model)) * some[2][None]).max(1)

    pieces = chunks.split((at, estimate, usable / noise_scale), -(-len(estimate) // 1024))
    largest = chunks.each(largest_deviation, pieces).max(0)
    alpha = alpha * poison((alpha > 0) & (alpha < 1), w.dtype)
    peak = jnp.exp(log_peak(factor))
    half = jnp.quantile(largest, 1 - alpha) * poison(~jnp.isnan(alpha), w.dtype) / 2

    def moved(centre: Array, by: Array) -> Array:
        root = jnp.sqrt(jnp.maximum(centre / step, 0) + _OFFSET)
        return step * (jnp.maximum(root + by, 0) ** 2 - _OFFSET)

    # Debiasing deepens a chance gap, so the upper limit starts from the higher curve. It also lifts
    # a chance clump, and the more so if the bandwidth was chosen in view of that.
    lower = moved(estimate - selected / 2 * jnp.maximum(estimate - plain, 0), -half)
    upper = moved(jnp.maximum(estimate, plain), half)
    limits = estimate, jnp.minimum(jnp.maximum(lower, 0), estimate), upper
    curves = (jnp.where(usable, peak * curve, 0) + nan_where_missing(y) for curve in limits)
    return Band(*(model.in_users_units(curve, y).reshape(points.shape[:-1]) for curve in curves))


def _undersmoothed(model: Model) -> Model:
    """Without the shrinking of any parts, or the widening that it allowed."""
    if (blocks := model.blocks) is None:
        return model
    centres = jnp.where(blocks.row[..., None] < 0, blocks.centres, model.sample.rows[blocks.row])
    H = blocks.covariances / (blocks.widening[:, :, None] * blocks.widening[:, None])
    return dataclasses.replace(
        model, blocks=dataclasses.replace(blocks, centres=centres, covariances=H)
    )


def _nearby(d: int, a: Array, b: Array) -> Array:
    """It has a long tail, so that a point in a gap takes after the rows that it is nearest."""
    sharpness, r2 = _scaled_distance(d, a, b, FAR)
    return sharpness**d * (1 + r2 / (d + 4)) ** (-(d + 4) / 2)


def _scaled_distance(d: int, a: Array, b: Array, most: float = 1e4) -> tuple[Array | int, Array]:
    """One over each row's scale, which `a` may have after its d coordinates; and r² in that."""
    sharpness = a[d][:, None] if len(a) > d else 1
    return sharpness, jnp.minimum(sharpness**2 * tiles.squared_distance(a[:d], b), most)


def _gaussian(d: int, a: Array, b: Array) -> Array:
    sharpness, r2 = _scaled_distance(d, a, b)
    return sharpness**d * jnp.exp(-r2 / 2)


def _debiased(d: int, a: Array, b: Array) -> Array:
    """The kernel of f̂ − ½ tr(H ∇²f̂), whose bias is of a smaller order than its noise."""
    return _gaussian(d, a, b) * (1 + (d - _scaled_distance(d, a, b)[1]) / 2)


def _signs(key: Array, number: Array, dtype: jnp.dtype) -> Array:
    """±1 for each row and replicate. A row's signs depend only on its number."""
    shape = (_REPLICATES // 32, 1)
    words = jax.vmap(lambda i: jax.random.bits(jax.random.fold_in(key, i), shape, jnp.uint32))(
        number
    )
    bits = (words >> jnp.arange(32, dtype=jnp.uint32)[None, None]) & 1
    return 2 * bits.reshape(len(number), -1).astype(dtype) - 1
