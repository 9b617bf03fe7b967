"""The flow of a search. Ordinary data need only the first `solve`; three things call for another.

1. The bandwidth resolves near copies of rows: solve again with them merged.
2. A criterion other than "auto" has no sound minimum: solve for "auto".
3. The data are too wide for an FFT lattice: solve again with exact sums.

Each program is compiled apart, so that an eager call waits only for those it needs.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._arrays import Numeric, is_staged, is_traced
from jaxkde._lanes import choose, repeat, when
from jaxkde._selection.criteria import recipe_for
from jaxkde._selection.descent import Method
from jaxkde._selection.optimizer import DEFAULT_OPTIMIZER
from jaxkde._selection.plan import Plan, Request
from jaxkde._selection.result import Reason, Selection, Status, first_of
from jaxkde._selection.solve import Found, find_near_copies, solve, value_at
from jaxkde._sums.devices import compiled

# With this much weight wrapped around a lattice, false pairs put a few percent into the gradient.
_TOO_MUCH_WRAPPED = 0.01
# An exact search of this many rows takes a few seconds on a CPU.
_MOST_EXACT_ROWS = 2**15


class _Programs(NamedTuple):
    solve: Callable[..., Found]
    find_near_copies: Callable[..., Array]
    value_at: Callable[..., Array]
    whole: Callable[[Request], Selection]


def search(request: Request, plan: Plan, *, traced: bool) -> Selection:
    return _programs(plan).whole(request) if traced else _search(request, plan=plan)


def _search(request: Request, *, plan: Plan) -> Selection:
    found = _with_fallback(request, plan)
    if plan.fft and len(request.sample.rows) <= _MOST_EXACT_ROWS:
        wrapped, status = _visible((found.wrapped, found.selection.status))
        unsure = (wrapped > _TOO_MUCH_WRAPPED) | (status == Status.UNRESOLVED)
        exact = plan._replace(fft=False)
        found = _redo(unsure, lambda request: _with_fallback(request, exact), request, found)
    return found.selection


def _with_fallback(request: Request, plan: Plan) -> Found:
    recipe, programs = recipe_for(plan.criterion), _programs(plan)
    if recipe.untie and plan.guard:
        found = _merging_near_copies(request, plan)
    else:
        found = programs.solve(request, None)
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
            value=programs.value_at(request, bandwidth),
            status=first_of((invalid, Status.INVALID), otherwise=found.selection.status),
            ties=ties,
        )
        return other._replace(selection=selection)

    status, reason = _visible((found.selection.status, found.selection.reason))
    return _redo(
        (status == Status.FALLBACK) | (reason == Reason.UNFINISHED), fall_back, request, found
    )


def _merging_near_copies(request: Request, plan: Plan) -> Found:
    programs = _programs(plan)
    if not (is_traced(request) or is_staged()):
        found = programs.solve(request, None)
        if found.fine and np.any(radius := programs.find_near_copies(request, found.last)):
            return programs.solve(request, radius)
        return found

    # The same as a loop, so that `solve` is compiled once.
    def turn(state: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        _, radius, _ = state
        found, first = programs.solve(request, radius), radius[0, 0] == 0
        look = functools.partial(programs.find_near_copies, request, found.last)
        radius = when(first & found.fine, look, radius)
        return found, radius, first & (radius[0, 0] > 0)

    none = jnp.zeros((plan.structure.d,) * 2, request.sample.rows.dtype)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(programs.solve, request, none))
    return repeat(turn, (blank, none, jnp.array(True)), lambda state: state[2], 2)[0]


def _reject_near_copies(request: Request, found: Found, default: Plan) -> Found:
    result = found.selection
    groups = _programs(default).find_near_copies(request, found.last)[0, 0] > 0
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
    return when(needed, lambda: run(request), found)


def _visible(arrays: Any) -> Any:
    """In NumPy if they are concrete, so that comparing them compiles nothing."""
    return arrays if is_traced(arrays) else jax.device_get(arrays)


def _programs(plan: Plan) -> _Programs:
    own = callable(plan.criterion) or plan.method.optimizer is not DEFAULT_OPTIMIZER
    return (_recent_programs if own else _standing_programs)(plan)


def _compile(plan: Plan) -> _Programs:
    stages = solve, find_near_copies, value_at, _search
    return _Programs(*(compiled()(functools.partial(stage, plan=plan)) for stage in stages))


_standing_programs = functools.cache(_compile)
# A loop may make a new criterion or optimiser for each call. Keeping every program would soon
# exhaust the process's memory maps.
_recent_programs = functools.lru_cache(maxsize=12)(_compile)
