"""The one optimiser loop, and the derivative of the minimum that it finds."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxkde._numerics.lanes import choose, lane_by_lane
from jaxkde._numerics.linalg import dot, inverse
from jaxkde._numerics.tracing import varying_like
from jaxkde._selection.optimizer import DEFAULT_OPTIMIZER, shorten
from jaxkde._selection.progress import announce
from jaxkde._selection.result import Status, first_of
from jaxkde._selection.structure import Structure


class Report(NamedTuple):
    """What an objective says of a point, beside its loss."""

    value: Array  # The criterion, for a progress bar.
    allowed: Array | bool = True  # A descent that leaves what is allowed ends as COLLAPSED.
    noise: Array | float = 0.0  # How far rounding can move the gradient.


# (factor, args) → (loss, report). The loss has curvature 1 to 10 at its minimum, so that its
# gradient bounds the relative error of the bandwidth.
Objective = Callable[[Array, Any], tuple[Array, Report]]

_RUNNING = -1
# Steps without a new least loss or slope, after which a descent is only chasing rounding errors.
_PATIENCE = 60
# By a float's size: the gradient to aim for, near the root of its precision, and one to settle for
# after this many steps in which the gradient has not shrunk.
_TOLERANCES, _SETTLE_AFTER = {4: (2e-4, 3e-3), 8: (1e-8, 1e-5)}, 3
# A descent that can go no further has arrived if its gradient is under this: it is within 1%.
_ARRIVED = 1e-2
MAX_STEPS = 1000


class Method(NamedTuple):
    """How to descend. Static."""

    structure: Structure
    optimizer: optax.GradientTransformation = DEFAULT_OPTIMIZER
    max_steps: int = MAX_STEPS
    bounded: bool = True
    trace: bool = False
    progress: bool = False


class Descent(NamedTuple):
    factor: Array
    steps: Array
    status: Array  # CONVERGED, COLLAPSED (out of bounds, or not finite), STALLED or MAX_STEPS.
    path: Array | None  # Factors, at the start and after each step.


class _State(NamedTuple):
    result: Descent
    params: Array
    memory: Any
    least: tuple[Array, Array]  # The least loss and the least slope so far,
    idle: tuple[Array, Array]  # and the steps since each last fell.


def begin(factor: Array, method: Method) -> Descent:
    """A descent that has yet to take a step."""
    slots = (method.max_steps + 1, *factor.shape)
    path = jnp.zeros_like(factor, shape=slots) if method.trace else None
    return Descent(jax.lax.stop_gradient(factor), jnp.int32(0), jnp.int32(_RUNNING), path)


def descend(objective: Objective, args: Any, start: Descent, method: Method) -> Descent:
    """Carries on from `start`. Not differentiable: see `at_minimum`.

    It aims for a gradient near the square root of the dtype's precision. It settles for a larger
    one, plus the reported noise, once the gradient has stopped shrinking.
    """
    args, start = jax.lax.stop_gradient((args, start))
    optimizer = optax.with_extra_args_support(method.optimizer)
    move, dtype = method.structure.move, start.factor.dtype
    aim, enough = _TOLERANCES[dtype.itemsize]

    def iterate(state: _State) -> _State:
        factor, steps, _, path = state.result

        def loss(params: Array) -> tuple[Array, Report]:
            return objective(move(factor, params - state.params), args)

        (value, report), grad = jax.value_and_grad(loss, has_aux=True)(state.params)
        if path is not None:
            path = path.at[steps].set(factor)
        slope = jnp.abs(grad).max()
        if method.progress:
            announce(steps, report.value, slope / aim)
        now = value, slope
        idle = jax.tree.map(
            lambda x, y, n: jnp.where(x < y, 0, n + 1), now, state.least, state.idle
        )
        last = steps >= method.max_steps
        settled = ((idle[1] >= _SETTLE_AFTER) | last) & (slope < enough + report.noise)
        stuck = jnp.minimum(*idle) >= _PATIENCE
        status = first_of(
            (~(report.allowed & jnp.isfinite(value) & jnp.isfinite(slope)), Status.COLLAPSED),
            ((slope < aim) | settled | (stuck & (slope < _ARRIVED)), Status.CONVERGED),
            (last, Status.MAX_STEPS),
            (stuck, Status.STALLED),
            otherwise=_RUNNING,
        )

        extra = {"value": value, "grad": grad, "value_fn": lambda params: loss(params)[0]}
        step, memory = optimizer.update(grad, state.memory, state.params, **extra)
        # The last step is computed and dropped, since a branch would make a GPU wait for the host.
        running = status == _RUNNING
        step = jnp.where(running, shorten(step) if method.bounded else step, 0).astype(grad.dtype)
        result = Descent(move(factor, step), steps + running, status, path)
        least = jax.tree.map(jnp.minimum, now, state.least)
        return _State(result, state.params + step, memory, least, idle)

    def run() -> Descent:
        params = jnp.zeros(method.structure.size, dtype)
        state = _State(
            result=start._replace(status=jnp.int32(_RUNNING)),
            params=params,
            memory=optimizer.init(params),
            least=(jnp.array(jnp.inf, dtype),) * 2,
            idle=(jnp.int32(0),) * 2,
        )
        state = varying_like(state, args)
        return jax.lax.while_loop(lambda s: s.result.status == _RUNNING, iterate, state).result

    return lane_by_lane(run)


def local_minimum(
    loss: Callable[[Array, Any], Array], args: Any, start: Array, method: Method
) -> Array:
    """The factor that minimises a well-behaved loss, with its derivative in `args`."""

    def objective(factor: Array, args: Any) -> tuple[Array, Report]:
        value = loss(factor, args)
        return value, Report(value)

    end = descend(objective, args, begin(start, method), method)
    return at_minimum(objective, method.structure, end.factor, args, jnp.array(True))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def at_minimum(
    objective: Objective, structure: Structure, factor: Array, args: Any, found: Array
) -> Array:
    """`factor`, with the derivative in `args` that keeps the objective's gradient at zero.

    Where not `found`, the derivative is 0.
    """
    return factor


@at_minimum.defjvp
def _at_minimum_jvp(
    objective: Objective, structure: Structure, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    _, args, found = primals
    factor = at_minimum(objective, structure, *primals)  # So that higher derivatives are right.
    zero = jnp.zeros(structure.size, factor.dtype)
    identity = jnp.eye(structure.size, dtype=factor.dtype)

    @jax.jit  # So that it is traced once, for its two derivatives.
    def slope_at(factor: Array, step: Array, args: Any) -> Array:
        return jax.grad(lambda step: objective(structure.move(factor, step), args)[0])(step)

    slope = functools.partial(slope_at, factor)

    def column(direction: Array) -> Array:
        return jax.jvp(lambda step: slope(step, args), (zero,), (direction,))[1]

    hessian = jax.lax.map(jax.checkpoint(column, prevent_cse=False), identity)
    push = jax.jvp(lambda args: slope(zero, args), (args,), (tangents[1],))[1]
    hessian, push = choose(found, (hessian, push), (identity, zero))
    hessian += jnp.diag(jnp.diag(hessian) == 0)  # A parameter at its cap does not move.
    step = -dot(inverse(hessian), push)
    return factor, jax.jvp(lambda step: structure.move(factor, step), (zero,), (step,))[1]
