"""The one driver: minimises any `Criterion` within its limits, and gives the result a derivative.

A descent holds only near where it starts, for two reasons. An FFT lattice resolves a range of
bandwidths; and a loss of unknown scale is divided by its curvature there, so that a small gradient
means a small error. So the driver descends again from wherever it ends outside that range.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient
from jax.tree_util import Partial

from jaxkde._engines.exact import Pairs
from jaxkde._engines.interface import Engine, View
from jaxkde._numerics.factors import is_close, whiten
from jaxkde._numerics.lanes import choose, lane_by_lane
from jaxkde._numerics.tracing import varying_like
from jaxkde._selection.descent import Descent, Objective, Report, at_minimum, begin, descend
from jaxkde._selection.limits import Limits
from jaxkde._selection.plan import Plan, lanes_at_once
from jaxkde._selection.result import Status, first_of

# With more weight than this wrapped around a lattice, a minimum counts only once another lattice
# agrees with it to within a factor. If none do, the mean of their minima counts, if its standard
# error is small. An error of 5% in the width adds under 1% to the MISE.
_HARMLESS_WEIGHT, _AGREEMENT, _MOST_LATTICES, _STANDARD_ERROR = 1e-3, 1.015, 12, 0.05


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Criterion:
    """Something to minimise over the factor L. Its functions are `jax.tree_util.Partial`s."""

    # (L, a view of the sums, args) → (an increasing function of the criterion, the criterion)
    loss: Callable[[Array, View, Any], tuple[Array, Array]]
    args: Any  # Every other array that the loss reads, so that the minimum has a derivative in it.
    start: Array
    value: Callable[[Array], Array]  # What to report, at any L.
    # A curvature so slight that it may be rounding error; or None, if the loss is already scaled to
    # a curvature of 1 to 10 at its minimum.
    flat: Array | float | None = 0.0
    uses_view: bool = dataclasses.field(default=False, metadata={"static": True})
    diagnose: Callable[[Array], Array] | None = None  # The `Reason` to reject a minimum, or NONE.

    @classmethod
    def of_rows(
        cls, loss: Callable[..., Any], args: Any, start: Array, flat: Any = 0.0
    ) -> "Criterion":
        """For a loss that reads no view, and so can give the value anywhere."""
        return cls(Partial(loss), args, start, Partial(_shown, Partial(loss), args), flat)


def _shown(loss: Callable[..., Any], args: Any, factor: Array) -> Array:
    return loss(factor, None, args)[1]


class _Fixed(NamedTuple):
    """What one descent holds fixed."""

    centre: Array  # The factor that its view is for.
    lattice: Array
    unit: Array  # Of the loss.


class Minimum(NamedTuple):
    """Where a descent ended. It has no derivative."""

    excess: Array  # As `Limits` defines it.
    last: Array  # The factor.
    fixed: _Fixed
    steps: Array
    status: Array
    rested: Array  # Whether it is a minimum.


class _State(NamedTuple):
    end: Descent
    fixed: _Fixed
    lattices: Array
    minima: Array  # The excess on each lattice that no other has confirmed.
    again: Array


def minimise(
    criterion: Criterion, sums: Engine, limits: Limits, start: Array, plan: Plan
) -> tuple[Minimum, Array | None]:
    """The end of the descent; and for a trace, the factors at the start and after each step."""
    structure, method = plan.structure, plan.method
    rebins, rescales = _rebins(criterion, plan), criterion.flat is not None
    # A kernel's height goes as h⁻ᵈ, so "near" is nearer in more dimensions.
    near = 1 + 1 / (structure.d + 3)

    def factor_of(excess: Array) -> Array:
        return limits.apply(excess, structure)[0]

    def curvature(factor: Array, view: View) -> Array:
        """The loss's largest slope a short way to either side, over that distance."""

        def probe(step: Array, at: Array) -> Array:
            at = structure.cap(structure.move(at, step), limits.widths)
            return criterion.loss(at, view, criterion.args)[0]

        zero, probes = jnp.zeros(structure.size, factor.dtype), [factor / near, factor * near]
        size = jnp.abs(jax.lax.map(lambda at: jax.grad(probe)(zero, at), jnp.stack(probes))).max()
        size = jnp.maximum(size / (near - 1), 0.0 if criterion.flat is None else criterion.flat)
        return jnp.where(size > 0, size, 1)

    def attempt(state: _State) -> _State:
        before, centre = state.end, factor_of(state.end.factor)
        view = _view(criterion, sums, centre, state.lattices)
        unit = curvature(centre, view) if rescales else state.fixed.unit

        args = view, criterion.args, limits, unit
        end = descend(_objective(criterion, plan), args, before, method)
        factor, moved = factor_of(end.factor), end.steps > before.steps
        again, lattices, minima = jnp.array(False), state.lattices, state.minima
        if rescales:
            rested = (end.status == Status.CONVERGED) | (end.status == Status.STALLED)
            again |= rested & moved & ~is_close(factor, centre, near)
        if rebins:
            left = (end.status == Status.COLLAPSED) & limits.allows(factor) & moved
            agrees = (before.status == Status.CONVERGED) & is_close(factor, centre, _AGREEMENT)
            unsure = (end.status == Status.CONVERGED) & (view.wrapped > _HARMLESS_WEIGHT) & ~agrees
            minima, lattices = minima.at[lattices].set(end.factor), lattices + unsure
            spent = lattices >= _MOST_LATTICES
            # The first lattice is square to the axes, and so may have a bias.
            end = choose(spent, _at_mean(end, minima[1:], factor_of), end)
            again = (again | left | unsure) & ~spent
        return _State(end, _Fixed(centre, state.lattices, unit), lattices, minima, again)

    first = begin(limits.excess(start, structure), method)
    fixed = _Fixed(first.factor, jnp.int32(0), jnp.ones((), start.dtype))
    minima = jnp.broadcast_to(first.factor, (_MOST_LATTICES, *first.factor.shape))
    state = varying_like(_State(first, fixed, jnp.int32(0), minima, jnp.array(True)), sums)
    if rebins or rescales:
        attempts = functools.partial(jax.lax.while_loop, lambda s: s.again, attempt, state)
        end, fixed = lane_by_lane(attempts, lanes_at_once(plan))[:2]
    else:  # The view is the same at any centre.
        end = attempt(state).end

    last, status, path = factor_of(end.factor), end.status, None
    if plan.guard:
        status = first_of((~plan.can_store(last), Status.COLLAPSED), otherwise=status)
    if end.path is not None:
        taken = jnp.minimum(jnp.arange(method.max_steps + 1), end.steps)
        path = jax.vmap(factor_of)(end.path[taken])
    rested = (status == Status.CONVERGED) | (status == Status.UNRESOLVED)
    return Minimum(end.factor, last, fixed, end.steps, status, rested), path


def differentiable(
    minimum: Minimum, criterion: Criterion, sums: Engine, limits: Limits, safe: Array, plan: Plan
) -> Array:
    """The minimum's factor, with its derivative. Under the guard, a collapse gives `safe`."""
    minimum, structure = stop_gradient(minimum), plan.structure
    found = (minimum.status != Status.COLLAPSED) | (not plan.guard)
    centre, lattice, unit = minimum.fixed
    # A collapsed factor would turn 0·∞ into NaN in the derivative.
    excess, centre = (jnp.where(found, a, stop_gradient(safe)) for a in (minimum.excess, centre))
    args = _view(criterion, sums, centre, lattice), criterion.args, limits, unit
    excess = at_minimum(_objective(criterion, plan), structure, excess, args, found)
    return jnp.where(found, limits.apply(excess, structure)[0], safe)


def _at_mean(end: Descent, minima: Array, factor_of: Callable[[Array], Array]) -> Descent:
    mean, count = minima.mean(0), len(minima)
    centre = factor_of(mean)
    errors = jax.vmap(lambda excess: whiten(centre, factor_of(excess) - centre))(minima)
    variance = (errors**2).sum() / (len(mean) * count * (count - 1))
    status = first_of((variance > _STANDARD_ERROR**2, Status.UNRESOLVED), otherwise=end.status)
    return end._replace(factor=mean, status=status)


def _objective(criterion: Criterion, plan: Plan) -> Objective:
    """The loss as a function of the excess. It closes over no array."""
    loss, rebins = criterion.loss, _rebins(criterion, plan)

    def objective(excess: Array, args: tuple[View, Any, Limits, Any]) -> tuple[Array, Report]:
        view, own, limits, unit = args
        factor, barrier = limits.apply(excess, plan.structure)
        value, shown = loss(factor, view, own)
        allowed = limits.allows(factor) & (not rebins or view.resolves(factor))
        return value / unit + barrier, Report(shown, allowed, view.gradient_noise(factor))

    return objective


def _view(criterion: Criterion, sums: Engine, centre: Array, lattice: Array) -> View:
    return sums.near(centre, lattice) if criterion.uses_view else Pairs(sums.rows)


def _rebins(criterion: Criterion, plan: Plan) -> bool:
    return plan.route.fft and criterion.uses_view
