"""One criterion on one engine, as a compiled program: pose the problem, minimise, and report."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._arrays import poison
from jaxkde._bandwidth import is_wider
from jaxkde._lanes import when
from jaxkde._selection.criteria import recipe_for
from jaxkde._selection.criteria.amise import Estimate, variance
from jaxkde._selection.cross_validation import too_few_neighbours
from jaxkde._selection.driver import Criterion, Minimum, minimise
from jaxkde._selection.near_copies import deepest, group_radius, may_resolve_groups
from jaxkde._selection.plan import Plan, Request
from jaxkde._selection.problem import Problem, pose
from jaxkde._selection.reference import normal_ratio
from jaxkde._selection.result import Reason, Selection, Status, Trace, first_of

# A bandwidth this many times narrower than the oversmoothed one is worth a word to the user.
_REMARKABLE = 50


class Found(NamedTuple):
    selection: Selection
    last: Array  # The factor where the search ended, even if it collapsed; or a finer and better.
    fine: Array  # Whether that is narrow enough to be resolving near copies.
    wrapped: Array  # The weight that an FFT lattice for the bandwidth cannot hold.


def solve(request: Request, radius: Array | None, *, plan: Plan) -> Found:
    """`radius` is as for `pose`."""
    recipe = recipe_for(plan.criterion)
    untie = recipe.untie and plan.guard
    problem = pose(request, radius, plan, untie=untie)
    criterion, ok, trace = recipe.build(problem, plan), problem.ok, None
    if isinstance(criterion, Estimate):
        factor, value, steps = criterion.factor, criterion.amise, jnp.int32(0)
        status = first_of((criterion.widened, Status.WIDENED), otherwise=Status.CONVERGED)
        last, reason = stop_gradient(factor), jnp.int32(Reason.NONE)
    else:
        end = _descend(criterion, problem, request.init, plan)
        factor, last, steps, value = end.factor, end.last, end.steps, criterion.value(end.factor)
        status, reason = _verdict(end, criterion, problem, plan)
        trace = _trace(end, criterion, plan)
        # A criterion that is not finite even at the start is broken. No fallback should hide that.
        ok &= ~((end.status == Status.COLLAPSED) & (steps == 0) & problem.limits.allows(last))
    ok &= plan.can_store(factor) | (status == Status.COLLAPSED)

    # NaN has to come straight from the inputs, because the search hides them from the gradient.
    x, w = problem.given[:2]
    nan = (jnp.where(ok, 0, x.sum(0) + w) * poison(ok, x.dtype)).sum()
    status = first_of((~ok, Status.INVALID), otherwise=status)
    reason = first_of((~ok, Reason.NONE), otherwise=reason)
    bandwidth = plan.bandwidth(factor) + nan
    selection = Selection(bandwidth, value + nan, steps, status, reason, trace, problem.ties)

    problem, factor, value = stop_gradient((problem, factor, value))
    # The value of "auto" is LSCV, and −LSCV / V counts the rows that share a kernel.
    neighbours = -value / variance(factor, problem.n)
    sparse = plan.criterion == "auto" and neighbours < too_few_neighbours(problem.n, len(x))
    if untie:
        last = deepest(problem, last)
    wrapped = jnp.where(ok, problem.sums.near(factor).wrapped, 0).astype(x.dtype)
    return Found(selection, last, ok & may_resolve_groups(problem, last, sparse), wrapped)


def find_near_copies(request: Request, last: Array, *, plan: Plan) -> Array:
    """The radius of the near copies that the factor `last` resolves, or 0."""
    problem = pose(stop_gradient(request), None, plan, untie=True)
    return group_radius(problem, last)


def value_at(request: Request, bandwidth: Array, *, plan: Plan) -> Array:
    """The plan's criterion, at a bandwidth that another has chosen."""
    recipe = recipe_for(plan.criterion)
    criterion = recipe.build(pose(request, None, plan, untie=recipe.untie), plan)
    assert isinstance(criterion, Criterion)
    return criterion.value(plan.factor(bandwidth))


def _descend(criterion: Criterion, problem: Problem, init: Array | None, plan: Plan) -> Minimum:
    structure, limits = plan.structure, problem.limits
    start = criterion.start if init is None else structure.restrict(plan.factor(init))
    safe = limits.apply(normal_ratio(problem.n, structure.d) * problem.root, structure)[0]
    return minimise(criterion, problem.sums, limits, start, safe, plan)


def _verdict(
    end: Minimum, criterion: Criterion, problem: Problem, plan: Plan
) -> tuple[Array, Array]:
    """The status, and the reason for it."""
    if not plan.guard:
        return end.status, jnp.int32(Reason.NONE)
    rested = (end.status == Status.CONVERGED) | (end.status == Status.UNRESOLVED)
    fault, judge = jnp.int32(Reason.NONE), criterion.judge
    if judge is not None:
        fault = when(rested, lambda: judge(end.last), fault)
    fault = first_of((end.status == Status.COLLAPSED, Reason.BELOW_RESOLUTION), otherwise=fault)
    remark = first_of(
        (~rested, Reason.UNFINISHED if recipe_for(plan.criterion).falls_back else Reason.NONE),
        (problem.limits.binds(end.last), Reason.AT_FLOOR),
        (~is_wider(end.last, problem.oversmoothed / _REMARKABLE), Reason.FINE_STRUCTURE),
        otherwise=Reason.NONE,
    )
    unsound = fault != Reason.NONE
    return first_of((unsound, Status.FALLBACK), otherwise=end.status), jnp.where(
        unsound, fault, remark
    )


def _trace(end: Minimum, criterion: Criterion, plan: Plan) -> Trace | None:
    if end.path is None:
        return None

    def visit(value: Array, entry: tuple[Array, Array]) -> tuple[Array, Array]:
        value = when(entry[0] <= end.steps, lambda: stop_gradient(criterion.value(entry[1])), value)
        return value, value

    entries = jnp.arange(len(end.path)), end.path
    values = jax.lax.scan(visit, jnp.zeros((), end.path.dtype), entries)[1]
    return Trace(jax.vmap(plan.bandwidth)(end.path), values)
