"""The flow of a search. Ordinary data need one `solve`; two things call for another.

1. A criterion other than "auto" has no sound minimum: solve for "auto".
2. The data are too wide for an FFT lattice: solve again with exact sums.

The flow joins compiled stages. Where it can see their results, as in an eager call or its `grad`,
it runs in Python and compiles only the stages that it reaches. Otherwise it is one program.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.lax import stop_gradient

from jaxkde._engines.choice import EXACT
from jaxkde._numerics import devices
from jaxkde._numerics.interrupt import on_another_thread
from jaxkde._numerics.lanes import choose, cond_any
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import Numeric, constant, is_staged, is_traced
from jaxkde._selection.criteria import recipe_for
from jaxkde._selection.descent import Method
from jaxkde._selection.plan import Plan, Request
from jaxkde._selection.result import Reason, Selection, Status, first_of
from jaxkde._selection.solve import Found, solve, survey_for, value_at

# With this much weight wrapped around a lattice, false pairs put a few percent into the gradient.
_TOO_MUCH_WRAPPED = 0.01
# An exact search of this many rows takes a few seconds on a CPU.
_MOST_EXACT_ROWS = 2**15


def search(request: Request, plan: Plan) -> Selection:
    return run_flow(_search, request, plan=plan)


def run_flow(flow: Callable[..., Any], *arrays: Any, plan: Plan, **options: Any) -> Any:
    """In Python where the arrays can be seen, and else as one program. Keywords are static."""
    if not (is_staged() or is_traced(constant(arrays)) or devices.has_mesh()):
        return flow(*arrays, plan=plan, **options)
    program = (_recent_program if plan.is_own else _standing_program)(flow, plan=plan, **options)
    run = functools.partial(program, *arrays)
    return on_another_thread(run) if plan.method.progress else run()


def _search(request: Request, plan: Plan) -> Selection:
    found = _with_fallback(request, plan)
    if plan.route.fft and len(request.sample.rows) <= _MOST_EXACT_ROWS:
        wrapped, status = _visible((found.wrapped, found.selection.status))
        unsure = (wrapped > _TOO_MUCH_WRAPPED) | (status == Status.UNRESOLVED)
        exact = plan._replace(route=EXACT)
        found = _redo(unsure, lambda request: _with_fallback(request, exact), request, found)
    return found.selection


def _with_fallback(request: Request, plan: Plan) -> Found:
    recipe = recipe_for(plan.criterion)
    found = solve(request, plan)
    if not (plan.guard and recipe.falls_back):
        return found
    default = plan._replace(criterion="auto", method=Method(plan.structure))

    def fall_back(request: Request) -> Found:
        plain = request._replace(init=None)
        if not recipe.untie:
            plain = plain._replace(survey=survey_for(request.sample, request.jacobian, default))
        other = solve(plain, default)
        bandwidth, ties = other.selection.bandwidth, other.selection.ties
        invalid = other.selection.status == Status.INVALID
        selection = dataclasses.replace(
            found.selection,
            bandwidth=bandwidth,
            value=value_at(request, bandwidth, plan),
            status=first_of((invalid, Status.INVALID), otherwise=found.selection.status),
            ties=ties,
        )
        return other._replace(selection=selection)

    status, reason = _visible((found.selection.status, found.selection.reason))
    return _redo(
        (status == Status.FALLBACK) | (reason == Reason.UNFINISHED), fall_back, request, found
    )


def _redo(
    needed: Numeric, run: Callable[[Request], Found], request: Request, found: Found
) -> Found:
    if is_traced(needed):  # Under vmap, a lane that does not need it must take no NaN from it.
        request = choose(needed, request, stop_gradient(request))
    return cond_any(needed, lambda: run(request), found)


def _visible(arrays: Any) -> Any:
    """In NumPy if they are concrete, so that comparing them compiles nothing."""
    return arrays if is_traced(arrays) else jax.device_get(arrays)


def _compile(flow: Callable[..., Any], *, plan: Plan, **static: Any) -> Callable[..., Any]:
    return compiled(own=plan.is_own)(functools.partial(flow, plan=plan, **static))


_standing_program = functools.cache(_compile)
_recent_program = functools.lru_cache(maxsize=12)(_compile)  # As for `solve._own_program`.
