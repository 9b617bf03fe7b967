"""One criterion on one engine: pose the problem, minimise, and report."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.axes import Jacobian
from jaxkde._inputs.sample import Sample
from jaxkde._numerics.factors import is_wider
from jaxkde._numerics.interrupt import on_another_thread
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import constant, is_staged, poison
from jaxkde._selection import driver
from jaxkde._selection.criteria import recipe_for
from jaxkde._selection.criteria.amise import Estimate
from jaxkde._selection.driver import Criterion, Minimum
from jaxkde._selection.plan import Plan, Request, heavy_stage, light_stage
from jaxkde._selection.problem import Problem, pose
from jaxkde._selection.reference import normal_ratio
from jaxkde._selection.result import Reason, Selection, Status, Trace, first_of
from jaxkde._survey.survey import Survey, survey

# A bandwidth this many times narrower than the oversmoothed one is worth a word to the user.
_REMARKABLE = 50


class Found(NamedTuple):
    selection: Selection
    wrapped: Array  # The weight that an FFT lattice for the bandwidth cannot hold.


class _Outcome(NamedTuple):
    """Of a descent, or of an `Estimate`."""

    factor: Array
    value: Array
    minimum: Minimum | None
    fault: Array  # The `Reason` to reject it, or NONE.
    widened: Array | bool = False
    trace: Trace | None = None


def survey_for(
    sample: Sample, jacobian: Jacobian | None, plan: Plan, *, parts: bool = False
) -> Survey:
    """With as much as the plan's criterion needs, and the `parts` if they are wanted anyway."""
    untie = recipe_for(plan.criterion).untie and plan.guard
    # With one parameter there is no shape to hold, and the descent finds clusters by itself.
    anchored = plan.structure.size > 1 or plan.criterion != "auto"
    return survey(sample, jacobian, copies=untie or parts, parts=(untie and anchored) or parts)


def solve(request: Request, plan: Plan) -> Found:
    problem = pose(request, plan, untie=recipe_for(plan.criterion).untie and plan.guard)
    outcome = optimise(problem, request.init, plan)
    selection, ok = _report(problem, outcome, plan=plan.standard)
    if not plan.route.fft:
        return Found(selection, jnp.float32(0))
    return Found(selection, _wrapped(*constant((problem, outcome.factor)), ok, plan=plan.basic))


def optimise(problem: Problem, init: Array | None, plan: Plan) -> _Outcome:
    return (_own_program(_optimise, plan) if plan.is_own else _optimise)(problem, init, plan=plan)


def value_at(request: Request, bandwidth: Array, plan: Plan) -> Array:
    """The plan's criterion, at a bandwidth that another has chosen."""
    problem = pose(request, plan, untie=recipe_for(plan.criterion).untie)
    value = _own_program(_value_at, plan) if plan.is_own else _value_at
    return value(problem, bandwidth, plan=plan)


def _optimise(problem: Problem, init: Array | None, *, plan: Plan) -> _Outcome:
    criterion, fault = recipe_for(plan.criterion).build(problem, plan), jnp.int32(Reason.NONE)
    if isinstance(criterion, Estimate):
        return _Outcome(criterion.factor, criterion.amise, None, fault, criterion.widened)
    descend, conclude = _interruptible(_descend, plan), _conclude
    if plan.is_own:
        descend = _descend.__wrapped__
    if callable(plan.criterion):
        conclude = _conclude.__wrapped__
    minimum, trace = descend(
        *constant((criterion, problem, init)), plan=plan._replace(criterion="auto")
    )
    factor, value = conclude(criterion, problem, minimum, plan=plan.basic)
    if plan.guard and criterion.diagnose is not None:
        inputs = constant((criterion.diagnose, minimum.last))
        fault = cond_any(minimum.rested, lambda: _apply(*inputs, plan=plan.basic), fault)
    return _Outcome(factor, value, minimum, fault, trace=trace)


def _value_at(problem: Problem, bandwidth: Array, *, plan: Plan) -> Array:
    criterion = recipe_for(plan.criterion).build(problem, plan)
    assert isinstance(criterion, Criterion)
    if plan.is_own:
        return criterion.value(plan.factor(bandwidth))
    return _apply(criterion.value, _factor(bandwidth, plan=plan.standard), plan=plan.basic)


# A user's criterion or optimiser may close over traced values, which a stage must not. And a loop
# may make a new one for each call, whose programs would soon exhaust the process's memory maps.
@functools.lru_cache(maxsize=12)
def _own_program(function: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    program = compiled(own=True)(functools.partial(function, plan=plan))
    return _interruptible(lambda *arrays, plan: program(*arrays), plan)


def _interruptible(program: Callable[..., Any], plan: Plan) -> Callable[..., Any]:
    """A descent that reports its progress has callbacks, and so would hold the calling thread."""

    def call(*arrays: Any, plan: Plan) -> Any:
        run = functools.partial(program, *arrays, plan=plan)
        return run() if is_staged() else on_another_thread(run)

    return call if plan.method.progress else program


@heavy_stage
def _descend(
    criterion: Criterion, problem: Problem, init: Array | None, *, plan: Plan
) -> tuple[Minimum, Trace | None]:
    start = criterion.start if init is None else plan.structure.restrict(plan.factor(init))
    minimum, path = driver.minimise(criterion, problem.sums, problem.limits, start, plan)
    if path is None:
        return minimum, None

    def visit(value: Array, entry: tuple[Array, Array]) -> tuple[Array, Array]:
        value = cond_any(entry[0] <= minimum.steps, lambda: criterion.value(entry[1]), value)
        return value, value

    values = jax.lax.scan(visit, jnp.zeros((), path.dtype), (jnp.arange(len(path)), path))[1]
    return minimum, Trace(jax.vmap(plan.bandwidth)(path), values)


@heavy_stage
def _conclude(
    criterion: Criterion, problem: Problem, minimum: Minimum, *, plan: Plan
) -> tuple[Array, Array]:
    """The factor and the criterion there, with their derivatives."""
    structure, limits = plan.structure, problem.limits
    safe = limits.apply(normal_ratio(problem.n, structure.d) * problem.root, structure)[0]
    factor = driver.differentiable(minimum, criterion, problem.sums, limits, safe, plan)
    return factor, criterion.value(factor)


@heavy_stage
def _apply(function: Callable[[Array], Array], factor: Array, *, plan: Plan) -> Array:
    return function(factor)


@light_stage
def _factor(bandwidth: Array, *, plan: Plan) -> Array:
    return plan.factor(bandwidth)


@light_stage
def _wrapped(problem: Problem, factor: Array, ok: Array, *, plan: Plan) -> Array:
    return jnp.where(ok, problem.sums.near(factor).wrapped, 0).astype(jnp.float32)


@light_stage
def _report(problem: Problem, outcome: _Outcome, *, plan: Plan) -> tuple[Selection, Array]:
    """And whether it is valid."""
    factor, value, minimum = outcome[:3]
    ok, last, steps = problem.ok, stop_gradient(factor), jnp.int32(0)
    if minimum is None:
        status = first_of((outcome.widened, Status.WIDENED), otherwise=Status.CONVERGED)
        reason = jnp.int32(Reason.NONE)
    else:
        last, steps = stop_gradient(minimum.last), minimum.steps
        status, reason = _verdict(minimum, outcome.fault, problem, plan)
        # A criterion that is not finite even at the start is broken. No fallback should hide that.
        ok &= ~((minimum.status == Status.COLLAPSED) & (steps == 0) & problem.limits.allows(last))
    ok &= plan.can_store(factor) | (status == Status.COLLAPSED)

    # NaN has to come straight from the inputs, because the search hides them from the gradient.
    x, w = problem.given[:2]
    nan = jnp.where(ok, 0, x.sum() + w.sum()) * poison(ok, x.dtype)
    status = first_of((~ok, Status.INVALID), otherwise=status)
    reason = first_of((~ok, Reason.NONE), otherwise=reason)
    bandwidth = plan.bandwidth(factor) + nan
    trace, ties = stop_gradient(outcome.trace), problem.ties
    return Selection(bandwidth, value + nan, steps, status, reason, trace, ties), ok


def _verdict(end: Minimum, fault: Array, problem: Problem, plan: Plan) -> tuple[Array, Array]:
    """The status, and the reason for it."""
    if not plan.guard:
        return end.status, jnp.int32(Reason.NONE)
    fault = first_of((end.status == Status.COLLAPSED, Reason.BELOW_RESOLUTION), otherwise=fault)
    remark = first_of(
        (~end.rested, Reason.UNFINISHED if recipe_for(plan.criterion).falls_back else Reason.NONE),
        (problem.limits.binds(end.last), Reason.AT_FLOOR),
        (~is_wider(end.last, problem.oversmoothed / _REMARKABLE), Reason.FINE_STRUCTURE),
        otherwise=Reason.NONE,
    )
    unsound = fault != Reason.NONE
    status = first_of((unsound, Status.FALLBACK), otherwise=end.status)
    return status, jnp.where(unsound, fault, remark)
