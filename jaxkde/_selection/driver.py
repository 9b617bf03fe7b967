"""The one driver: minimises any `Criterion` within its limits, and gives the result a derivative.

A descent holds only near where it starts, for two reasons. An FFT lattice resolves a range of
bandwidths; and a loss of unknown scale is divided by its curvature there, so that a small gradient
means a small error. So the driver descends again from wherever it ends outside that range.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._bandwidth import is_close
from jaxkde._lanes import lane_by_lane
from jaxkde._selection.descent import Descent, Report, at_minimum, begin, descend
from jaxkde._selection.limits import Limits
from jaxkde._selection.plan import Plan
from jaxkde._selection.result import Status, first_of
from jaxkde._sums.interface import Engine, View
from jaxkde._sums.pairs import Pairs

# With more weight than this wrapped around a lattice, a minimum counts only once another lattice
# agrees with it to within a factor, and there is a limit to how many are tried.
_HARMLESS_WEIGHT, _AGREEMENT, _MOST_LATTICES = 1e-3, 1.015, 8


class Criterion(NamedTuple):
    """Something to minimise over the factor L."""

    # (L, a view of the sums, args) → (an increasing function of the criterion, the criterion)
    loss: Callable[[Array, View, Any], tuple[Array, Array]]
    args: Any  # Every other array that the loss reads, so that the minimum has a derivative in it.
    start: Array
    value: Callable[[Array], Array]  # What to report, at any L.
    # A curvature so slight that it may be rounding error; or None, if the loss is already scaled to
    # a curvature of 1 to 10 at its minimum.
    flat: Array | float | None = 0.0
    uses_view: bool = False
    judge: Callable[[Array], Array] | None = None  # The `Reason` to reject a minimum, or NONE.


class Minimum(NamedTuple):
    factor: Array
    last: Array  # Where the descent ended. It has no derivative.
    steps: Array
    status: Array
    path: Array | None  # Factors, at the start and after each step.


class _Locale(NamedTuple):
    """What one descent holds fixed."""

    centre: Array
    lattice: Array
    unit: Array


class _State(NamedTuple):
    end: Descent
    locale: _Locale
    lattices: Array
    again: Array


def minimise(
    criterion: Criterion, sums: Engine, limits: Limits, start: Array, safe: Array, plan: Plan
) -> Minimum:
    """Under the guard, a descent that collapses gives the factor `safe`."""
    structure, method = plan.structure, plan.method
    rebins, rescales = plan.fft and criterion.uses_view, criterion.flat is not None
    # A kernel's height goes as h⁻ᵈ, so "near" is nearer in more dimensions.
    near = 1 + 1 / (structure.d + 3)
    fixed_sums, fixed_args, fixed_limits, flat = stop_gradient(
        (sums, criterion.args, limits, criterion.flat)
    )

    def loss(excess: Array, args: tuple[View, Any, Limits, Any]) -> tuple[Array, Report]:
        view, own, limits, unit = args
        factor, barrier = limits.apply(excess, structure)
        value, shown = criterion.loss(factor, view, own)
        allowed = limits.allows(factor) & (not rebins or view.resolves(factor))
        return value / unit + barrier, Report(shown, allowed, view.gradient_noise(factor))

    def factor_of(excess: Array) -> Array:
        return fixed_limits.apply(excess, structure)[0]

    def view_of(sums: Engine, centre: Array, lattice: Array) -> View:
        return sums.near(centre, lattice) if criterion.uses_view else Pairs(sums.rows)

    def curvature(factor: Array, view: View) -> Array:
        """The loss's largest slope a short way to either side, over that distance."""

        def probe(step: Array, at: Array) -> Array:
            at = structure.cap(structure.move(at, step), fixed_limits.widths)
            return criterion.loss(at, view, fixed_args)[0]

        zero, probes = jnp.zeros(structure.size, factor.dtype), [factor / near, factor * near]
        size = jnp.abs(jax.lax.map(lambda at: jax.grad(probe)(zero, at), jnp.stack(probes))).max()
        size = jnp.maximum(size / (near - 1), 0.0 if flat is None else flat)
        return jnp.where(size > 0, size, 1)

    def attempt(state: _State) -> _State:
        before, centre = state.end, factor_of(state.end.factor)
        view = view_of(fixed_sums, centre, state.lattices)
        unit = curvature(centre, view) if rescales else state.locale.unit

        end = descend(loss, (view, fixed_args, fixed_limits, unit), before, method)
        factor, moved = factor_of(end.factor), end.steps > before.steps
        again, lattices = jnp.array(False), state.lattices
        if rescales:
            rested = (end.status == Status.CONVERGED) | (end.status == Status.STALLED)
            again |= rested & moved & ~is_close(factor, centre, near)
        if rebins:
            left = (end.status == Status.COLLAPSED) & fixed_limits.allows(factor) & moved
            agrees = (before.status == Status.CONVERGED) & is_close(factor, centre, _AGREEMENT)
            unsure = (end.status == Status.CONVERGED) & (view.wrapped > _HARMLESS_WEIGHT) & ~agrees
            lattices += unsure
            spent = lattices >= _MOST_LATTICES
            end = end._replace(status=first_of((spent, Status.UNRESOLVED), otherwise=end.status))
            again = (again | left | unsure) & ~spent
        return _State(end, _Locale(centre, state.lattices, unit), lattices, again)

    first = begin(fixed_limits.excess(stop_gradient(start), structure), method)
    locale = _Locale(first.factor, jnp.int32(0), jnp.ones((), start.dtype))
    state = _State(first, locale, jnp.int32(0), jnp.array(True))
    if rebins or rescales:
        state = lane_by_lane(lambda: jax.lax.while_loop(lambda s: s.again, attempt, state))
    else:
        state = attempt(state)
    end, (centre, lattice, unit) = state[:2]

    last, status, found = factor_of(end.factor), end.status, jnp.array(True)
    if plan.guard:
        status = first_of((~plan.can_store(last), Status.COLLAPSED), otherwise=status)
        found = status != Status.COLLAPSED
    # A collapsed factor would turn 0·∞ into NaN in the derivative.
    excess, centre = (jnp.where(found, a, stop_gradient(safe)) for a in (end.factor, centre))
    args = view_of(sums, centre, lattice), criterion.args, limits, unit
    factor = limits.apply(at_minimum(loss, structure, excess, args, found), structure)[0]
    path = None
    if end.path is not None:
        taken = jnp.minimum(jnp.arange(method.max_steps + 1), end.steps)
        path = jax.vmap(factor_of)(end.path[taken])
    return Minimum(jnp.where(found, factor, safe), last, end.steps, status, path)
