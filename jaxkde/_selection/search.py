"""The flow of a search. Ordinary data need only the first `solve`; three things call for another.

1. The bandwidth resolves near copies of rows: solve again with them merged.
2. A criterion other than "auto" has no sound minimum: solve for "auto".
3. The data are too wide for an FFT lattice: solve again with exact sums.

The flow joins compiled stages. Where it can see their results, as in an eager call or its `grad`,
it runs in Python and compiles only the stages that it reaches. Otherwise it is one program.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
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
from jaxkde._selection.solve import Found, find_near_copies, solve, value_at

# With this much weight wrapped around a lattice, false pairs put a few percent into the gradient.
_TOO_MUCH_WRAPPED = 0.01
# An exact search of this many rows takes a few seconds on a CPU.
_MOST_EXACT_ROWS = 2**15


def search(request: Request, plan: Plan) -> Selection:
    if is_staged() or is_traced(constant(request)) or devices.has_mesh():
        run = functools.partial(
            (_recent_program if plan.is_own else _standing_program)(plan), request
        )
        return on_another_thread(run) if plan.method.progress else run()
    return _search(request, plan)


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
    if recipe.untie and plan.guard:
        found = _merging_near_copies(request, plan)
    else:
        found = solve(request, None, plan)
    if not (plan.guard and recipe.falls_back):
        return found
    default = plan._replace(criterion="auto", method=Method(plan.structure))
    plain = request._replace(init=None)
    if plan.criterion == "lscv":
        found = _redo(
            found.fine, lambda plain: _reject_near_copies(plain, found, default), plain, found
        )

    def fall_back(request: Request) -> Found:
        other = _merging_near_copies(request._replace(init=None), default)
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


def _merging_near_copies(request: Request, plan: Plan) -> Found:
    def radius_of(found: Found) -> Array:
        return find_near_copies(request, found.last, plan)

    if not is_staged():
        found = solve(request, None, plan)
        if not is_traced(found.fine):  # A user's optimiser may bring in lanes of its own.
            if found.fine and np.any(radius := radius_of(found)):
                return solve(request, radius, plan)
            return found

    # The same as a loop, so that `solve` is compiled once.
    def turn(radius: Array) -> tuple[Found, Array, Array]:
        found, first = solve(request, radius, plan), radius[0, 0] == 0
        radius = cond_any(first & found.fine, lambda: radius_of(found), radius)
        return found, radius, first & (radius[0, 0] > 0)

    def step(state: tuple[Found, Array, Array], _: None) -> tuple[Any, None]:
        return cond_any(state[2], lambda: turn(state[1]), state), None

    none = jnp.zeros((plan.structure.d,) * 2, request.sample.rows.dtype)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: solve(request, none, plan)))
    return jax.lax.scan(step, (blank, none, jnp.array(True)), length=2)[0][0]


def _reject_near_copies(request: Request, found: Found, default: Plan) -> Found:
    result = found.selection
    groups = find_near_copies(request, found.last, default)[0, 0] > 0
    groups &= result.status != Status.FALLBACK
    result = dataclasses.replace(
        result,
        status=first_of((groups, Status.FALLBACK), otherwise=result.status),
        reason=first_of((groups, Reason.FEW_NEIGHBOURS), otherwise=result.reason),
    )
    return found._replace(selection=result)


def _redo(
    needed: Numeric, run: Callable[[Request], Found], request: Request, found: Found
) -> Found:
    if is_traced(needed):  # Under vmap, a lane that does not need it must take no NaN from it.
        request = choose(needed, request, stop_gradient(request))
    return cond_any(needed, lambda: run(request), found)


def _visible(arrays: Any) -> Any:
    """In NumPy if they are concrete, so that comparing them compiles nothing."""
    return arrays if is_traced(arrays) else jax.device_get(arrays)


def _compile(plan: Plan) -> Callable[[Request], Selection]:
    return compiled()(functools.partial(_search, plan=plan))


_standing_program = functools.cache(_compile)
_recent_program = functools.lru_cache(maxsize=12)(_compile)  # As for `solve._own_program`.
