"""The default optimiser: L-BFGS with a bounded step in place of a line search.

A line search compares values, and near a minimum float32 cannot tell them apart. It can also leap
over the minimum that we want, into the collapse beyond it.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax import Array

from jaxkde._numerics.linalg import dot

# No parameter moves further than this in one step.
LONGEST_STEP = 0.25
# The first step assumes a steep loss. Optax's would overshoot a good start, and waste three steps.
_FIRST_CURVATURE = 16
_FEW_PARAMETERS = 6


def shorten(step: Array, longest: Array | float = LONGEST_STEP) -> Array:
    return step * (longest / jnp.maximum(jnp.abs(step).max(), longest))


class _Curvature(NamedTuple):
    """As for `optax.scale_by_lbfgs`, but its memory is the inverse Hessian γ·prior + learnt."""

    count: Array  # type: ignore[assignment]
    params: Array
    updates: Array
    prior: Array
    learnt: Array


def _dense_lbfgs() -> optax.GradientTransformation:
    """L-BFGS that forgets nothing. For few parameters, two matrices replace its two loops."""

    def init(params: Array) -> _Curvature:
        identity = jnp.eye(params.size, dtype=params.dtype)
        return _Curvature(jnp.int32(0), params, jnp.zeros_like(params), identity, 0 * identity)

    def update(grad: Array, state: _Curvature, params: Array) -> tuple[Array, _Curvature]:
        s, y = params - state.params, grad - state.updates
        sy, yy = (s * y).sum(), (y * y).sum()
        rho, gamma = jnp.where(sy == 0, 0, 1 / sy), jnp.where(yy > 0, sy / yy, 1)
        v = jnp.eye(len(s), dtype=s.dtype) - rho * jnp.outer(y, s)
        prior, learnt = (dot(v.T, dot(matrix, v)) for matrix in (state.prior, state.learnt))
        learnt += rho * jnp.outer(s, s)
        direction = ((gamma * prior + learnt) * grad[None]).sum(1)
        return direction, _Curvature(state.count + 1, params, grad, prior, learnt)

    return optax.GradientTransformation(init, update)


def _damped_lbfgs() -> optax.GradientTransformation:
    """L-BFGS, kept positive definite on the concave slopes far from a minimum."""

    def lbfgs(params: Array) -> optax.GradientTransformation:
        if params.size <= _FEW_PARAMETERS:
            return _dense_lbfgs()
        return optax.scale_by_lbfgs(memory_size=min(max(params.size, 12), 36))

    def update(grad: Array, state: Any, params: Array) -> tuple[Array, Any]:
        step = params - state.params
        curvature = (step * (grad - state.updates)).sum()
        # Enough curvature that the model's next move along `step` is of the longest length.
        needed = jnp.abs((step * grad).sum()) * jnp.abs(step).max() / LONGEST_STEP
        extra = jnp.maximum(jnp.abs(curvature), needed) - curvature
        length = jnp.maximum((step**2).sum(), jnp.finfo(step.dtype).tiny)
        damped = state._replace(updates=state.updates - extra / length * step)
        direction, following = lbfgs(params).update(grad, damped, params)
        return jnp.where(state.count == 0, grad / _FIRST_CURVATURE, direction), following

    return optax.GradientTransformation(lambda params: lbfgs(params).init(params), update)


class _Trust(NamedTuple):
    value: Array
    radius: Array


def _trust_region() -> optax.GradientTransformationExtraArgs:
    """Bounds each step: more tightly after one that went uphill by more than rounding."""

    def init(params: Array) -> _Trust:
        return _Trust(jnp.array(jnp.inf, params.dtype), jnp.array(LONGEST_STEP, params.dtype))

    def update(
        step: Array, state: _Trust, params: Array, *, value: Array, **_: Any
    ) -> tuple[Array, _Trust]:
        uphill = value > state.value + 16 * jnp.finfo(step.dtype).eps * jnp.abs(value)
        radius = jnp.where(uphill, state.radius / 3, jnp.minimum(1.5 * state.radius, LONGEST_STEP))
        return shorten(step, radius), _Trust(value, radius)

    return optax.GradientTransformationExtraArgs(init, update)


DEFAULT_OPTIMIZER = optax.chain(_damped_lbfgs(), optax.scale(-1.0), _trust_region())
