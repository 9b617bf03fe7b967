"""A user's own criterion, f(data, bandwidth, weights)."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._engines.interface import View
from jaxkde._numerics.lanes import evaluate
from jaxkde._selection.driver import Criterion
from jaxkde._selection.plan import Plan
from jaxkde._selection.problem import Problem


def build(problem: Problem, plan: Plan) -> Criterion:
    function, gaussian, (x, w) = plan.criterion, plan._replace(kernel_ratio=1.0), problem.given[:2]
    assert callable(function)
    # An absent row is moved among the others, where the function is sure to be finite.
    data = jnp.where(w[None] == 0, problem.centre[:, None], x).T
    data = data[:, 0] if plan.scalar_result else data

    def call(factor: Array) -> Array:
        value = function(data, gaussian.bandwidth(factor), w)
        if not isinstance(value, Array) or value.shape or value.dtype.kind != "f":
            raise TypeError(f"the criterion must return one JAX float, not {value!r}.")
        return value.astype(factor.dtype)

    # Tracing it brings out what it closes over, so that gradients reach that too.
    program = jax.make_jaxpr(call)(problem.oversmoothed)
    jaxpr, constants = program.jaxpr, list(program.consts)

    def loss(factor: Array, _: View | None, constants: list[Array]) -> tuple[Array, Array]:
        (value,) = evaluate(jaxpr, constants, factor)
        return value, value

    return Criterion.of_rows(loss, constants, problem.oversmoothed)
