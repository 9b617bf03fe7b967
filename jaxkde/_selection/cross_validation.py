"""The descent on LSCV, on either engine, and the guard's verdict on where it ended."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._bandwidth import is_wider
from jaxkde._lanes import when
from jaxkde._selection.descent import Descent, at_minimum, begin, descend
from jaxkde._selection.guard import is_fine, is_rejection, judge, oversmoothed
from jaxkde._selection.least_squares import CrossValidation, lscv_loss, remembered
from jaxkde._selection.plan import Plan
from jaxkde._selection.result import Reason, Selection, Status, first_of
from jaxkde._selection.scales import Scales
from jaxkde._selection.zoom import zoom
from jaxkde._sums.engines import Engine
from jaxkde._sums.spectrum import Binned


def cross_validate(sums: Engine, scales: Scales, init: Array | None, plan: Plan) -> Selection:
    """The outcome before any fallback, with a factor in place of the bandwidth."""
    structure, criterion = plan.method.structure, CrossValidation.of(sums)
    fixed, floor, widths = stop_gradient((criterion, scales.floor, scales.widths))
    widest = stop_gradient(oversmoothed(scales.root, scales.n))
    start = begin(plan.start(init, widest, widths), plan.method, reports=2)
    reference = 2 * jnp.diag(widest)

    def loss(factor: Array, args: tuple[CrossValidation, Array, Any]) -> tuple[Array, Array]:
        criterion, reference, widths = args
        return lscv_loss(structure.cap(factor, widths), criterion, reference)

    def allowed(factor: Array) -> Array:
        return is_wider(factor, jnp.diag(floor))

    def descend_on(view: Any, start: Descent) -> Descent:
        def within(factor: Array) -> Array:
            return allowed(factor) & view.resolves(structure.cap(factor, widths))

        args = fixed._replace(sums=view), reference, widths
        end = descend(loss, args, start, plan.method, within, view.gradient_noise)
        return end._replace(factor=structure.cap(end.factor, widths))

    if isinstance(sums, Binned):
        end, lattice = zoom(fixed.sums, start, descend_on, allowed)
        local = criterion._replace(sums=sums.near(*lattice))
    else:
        end, local = descend_on(fixed.sums, start), criterion
    found = _at_rest(end) | (not plan.guard)
    # A placeholder until the fallback: a collapsed factor would turn 0·∞ into NaN.
    factor = jnp.where(found, end.factor, jnp.diag(jnp.diag(widest)))
    factor = at_minimum(loss, structure, factor, (local, reference, scales.widths), found)
    factor = structure.cap(factor, scales.widths)
    # One lattice's view of the criterion may be off by the constant that false pairs add.
    value, neighbours = (
        criterion.measure(factor) if plan.fft else remembered(end.report, criterion, factor)
    )
    status, reason = end.status, jnp.int32(Reason.NONE)
    if plan.guard:
        status, reason = _verdict(end, fixed, stop_gradient(neighbours), widest)
    return Selection(factor, value, end.steps, status, reason, plan.trace(end, widths))


def _at_rest(end: Descent) -> Array:
    """Whether the descent ended at a minimum, if only of one lattice's view of the criterion."""
    return (end.status == Status.CONVERGED) | (end.status == Status.UNRESOLVED)


def _verdict(
    end: Descent, criterion: CrossValidation, neighbours: Array, widest: Array
) -> tuple[Array, Array]:
    """The guard's status and reason for the end of a descent."""
    # A descent that stalls so far down is lost in the rounding of nearly equal rows.
    stalled = (end.status == Status.STALLED) & is_fine(end.factor, widest)
    collapsed, converged = stalled | (end.status == Status.COLLAPSED), _at_rest(end)
    reason = first_of((collapsed, Reason.BELOW_RESOLUTION), otherwise=Reason.UNFINISHED)
    reason = when(converged, lambda: judge(criterion, end.factor, neighbours, widest), reason)
    unsound = is_rejection(reason) & (collapsed | converged)
    return first_of((unsound, Status.FALLBACK), otherwise=end.status), reason
