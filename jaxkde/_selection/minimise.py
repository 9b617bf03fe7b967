"""The descent on a criterion whose scale is not known, guarded by the floor alone."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._arrays import poison
from jaxkde._bandwidth import is_wider
from jaxkde._lanes import lane_by_lane
from jaxkde._selection.criteria import Criterion
from jaxkde._selection.descent import Descent, at_minimum, begin, descend
from jaxkde._selection.plan import Plan
from jaxkde._selection.result import Reason, Selection, Status, first_of
from jaxkde._selection.scales import Scales


class _State(NamedTuple):
    end: Descent
    unit: Array
    again: Array


def minimise(
    criterion: Criterion,
    scales: Scales,
    init: Array | None,
    plan: Plan,
    noise: Callable[[Array], Array],
) -> Selection:
    """The outcome before any fallback, with a factor in place of the bandwidth.

    A gradient is small only beside the curvature. So each descent divides the criterion by the
    curvature where it starts, and is followed by another if it ends far from there.
    """
    structure = plan.method.structure
    # A kernel's height goes as h⁻ᵈ, so "near" is nearer in more dimensions.
    near = 1 + 1 / (structure.d + 3)
    fixed, flat, floor, widths = stop_gradient(
        (criterion.args, criterion.flat, scales.floor, scales.widths)
    )

    def loss(factor: Array, args: tuple[Any, Array | None, Any]) -> tuple[Array, Array]:
        own, widths, unit = args
        value, report = criterion.objective(structure.cap(factor, widths), own)
        return value / unit, report

    def allowed(factor: Array) -> Array:
        return is_wider(factor, jnp.diag(floor))

    def curvature(factor: Array) -> Array:
        """Or the slope, where that is larger."""
        slope = jax.grad(lambda step, at: loss(structure.move(at, step), (fixed, widths, 1))[0])
        zero, probes = jnp.zeros(structure.size, factor.dtype), [factor / near, factor * near]
        size = jnp.abs(jax.lax.map(lambda at: slope(zero, at), jnp.stack(probes))).max()
        size = jnp.maximum(size / (near - 1), flat)
        return jnp.where(size > 0, size, 1)

    def attempt(state: _State) -> _State:
        before, unit = state.end.factor, curvature(state.end.factor)
        end = descend(loss, (fixed, widths, unit), state.end, plan.method, allowed, noise)
        end = end._replace(factor=structure.cap(end.factor, widths))
        close = is_wider(near * end.factor, before) & is_wider(near * before, end.factor)
        rested = (end.status == Status.CONVERGED) | (end.status == Status.STALLED)
        return _State(end, unit, rested & ~close & (end.steps > state.end.steps))

    start = begin(plan.start(init, criterion.start, widths), plan.method)
    state = _State(start, jnp.ones_like(floor[0]), jnp.array(True))
    end, unit, _ = lane_by_lane(lambda: jax.lax.while_loop(lambda s: s.again, attempt, state))

    collapsed, converged = end.status == Status.COLLAPSED, end.status == Status.CONVERGED
    found = converged | (not plan.guard)
    factor = jnp.where(found, end.factor, stop_gradient(criterion.start))  # Until the fallback.
    factor = at_minimum(loss, structure, factor, (criterion.args, scales.widths, unit), found)
    factor = structure.cap(factor, scales.widths)
    status, reason, too_fine = end.status, jnp.int32(Reason.NONE), ~allowed(end.factor)
    if plan.guard:
        status = first_of((collapsed, Status.FALLBACK), otherwise=status)
        reason = first_of(
            (converged, Reason.NONE),
            (too_fine, Reason.BELOW_RESOLUTION),
            otherwise=Reason.UNFINISHED,
        )
    # A criterion that is not finite even at the start is broken, and no fallback should hide that.
    broken = collapsed & (end.steps == 0) & ~too_fine
    status = first_of((broken, Status.INVALID), otherwise=status)
    value, trace = criterion.value(factor), plan.trace(end, widths)
    return Selection(factor * poison(~broken, unit.dtype), value, end.steps, status, reason, trace)
