"""An estimate with a scale for each row, as a sum of estimates of one width, for the fast routes.

The widths form a *ladder*. Each row is shared between the two rungs around its own width, so that
its kernel keeps its mass and its variance.
"""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._density.mix import mix
from jaxkde._density.model import Model
from jaxkde._inputs.bandwidth import rescale
from jaxkde._inputs.sample import clean
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.loops import up_to
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import is_traced, poison

# Rung k has the log variance k·(_STEP + _GROWTH·k). A wide kernel is low, and so can be coarser.
_STEP, _GROWTH = 0.25, 0.01
# Just below the narrowest row, since a share of 0 would have no derivative.
_FIRST_RUNG = 0.999


def over_rungs(function: Callable[[Model], Array], model: Model, shape: tuple[int, ...]) -> Array:
    """`function(model)`, a density of this shape, from its values for models of one width."""
    return mix(lambda block, _: _of_block(function, block, shape), model)


def _of_block(function: Callable[[Model], Array], model: Model, shape: tuple[int, ...]) -> Array:
    if model.sample.scales is None:
        return function(model)

    def term(k: Array | int) -> Array:
        rung, mass, used = _rung(model, k)
        return cond_any(used, lambda: mass * function(rung), jnp.zeros(shape, mass.dtype))

    count = _count(model)
    if is_traced(count):
        return up_to(count, term)
    return sum(map(term, range(1, int(count))), term(0))


def _variances(model: Model) -> tuple[Array, Array]:
    """The first rung's scale, and each row's log variance above it."""
    scales = model.scales
    assert scales is not None
    first = _FIRST_RUNG * stop_gradient(scales.min())
    return first * model.typical_scale, 2 * jnp.log(scales / first)


def _height(k: Array) -> Array:
    return k * (_STEP + _GROWTH * k)


def _below(log_variance: Array) -> Array:
    """The number of the rung below."""
    return jnp.floor((jnp.sqrt(_STEP**2 + 4 * _GROWTH * log_variance) - _STEP) / (2 * _GROWTH))


@compiled()
def _count(model: Model) -> Array:
    highest = _below(stop_gradient(_variances(model)[1]).max())
    return jnp.where(jnp.isfinite(highest), highest + 2, 1).astype(jnp.int32)


@compiled()
def _rung(model: Model, k: Array) -> tuple[Model, Array, Array]:
    """The model on rung k, its share of the weight, and whether it has any."""
    (first, log_variance), ok = _variances(model), model.is_ok()
    w, k = clean(model.sample, ok)[1], jnp.asarray(k, log_variance.dtype)
    below = _below(stop_gradient(log_variance))
    low, high = _height(below), _height(below + 1)
    upper = jnp.clip(jnp.expm1(log_variance - low) / jnp.expm1(high - low), 0, 1)
    part = w * jnp.where(below == k, 1 - upper, jnp.where(below + 1 == k, upper, 0))
    used = part.sum() != 0
    # Under `vmap` an empty rung may still be computed, and must then be sound.
    sample = dataclasses.replace(
        model.sample,
        weights=jnp.where(used, part, w),
        **dict.fromkeys(("counts", "log_weights", "size", "groups", "scales")),
    )
    bandwidth = rescale(model.bandwidth, first * jnp.exp(_height(k) / 2) * poison(ok, k.dtype))
    return dataclasses.replace(model, sample=sample, bandwidth=bandwidth), part.sum(), used
