"""The density at points by each method, with rows and points at standard sizes for eager calls."""

import math
from collections.abc import Callable
from typing import Any

from jax import Array

from jaxkde._density.auto import Question, answer, lattice_pays
from jaxkde._density.binned import binned_density
from jaxkde._density.model import Model
from jaxkde._density.pdf import DENSITY, LOG_DENSITY
from jaxkde._density.tabulate import FAST_COST
from jaxkde._engines.choice import check_fft
from jaxkde._inputs.arrays import check_choice
from jaxkde._inputs.padding import at_points
from jaxkde._numerics.tracing import Numeric


def check_method(method: str, model: Model) -> None:
    check_choice("method", method, ("auto", "exact", "fft"))
    if method == "fft":
        check_fft(model.d)


def evaluate(
    function: Callable[[Array, Model], Any],
    points: Numeric,
    model: Model,
    cost: float = 1,
    shared: Any = None,
) -> Any:
    """`function(points, model)` for points (..., d), whose work is `cost` times the density's.

    It sees all the points at once if it has other `shared` inputs.
    """
    shape = points.shape[:-1]
    model = model.padded(cost * math.prod(shape), (points, shared))
    cost *= model.pair_cost * len(model.sample.rows)
    others, together = (model, shared), shared is not None
    return at_points(lambda y: function(y, model), points, shape, cost, others, together=together)


def ask(
    question: Question, points: Numeric, model: Model, method: str = "auto", cost: float = 1
) -> Array:
    """Its answers at points (..., d), where exact ones are `cost` times the density's work."""
    if method == "exact" or not lattice_pays(model, math.prod(points.shape[:-1])):
        return evaluate(question.exact, points, model, cost)

    def flat(y: Array, model: Model) -> Array:
        values = answer(question, y.reshape(-1, model.d), model)
        return values if y.ndim == 2 else values.reshape(*y.shape[:-1], *values.shape[1:])

    return _in_linear_time(flat, points, model)


def log_density(points: Numeric, model: Model) -> Array:
    return ask(LOG_DENSITY, points, model)


def density_by_fft(points: Numeric, model: Model) -> Array:
    """Unless there are so few pairs that exact sums are as quick."""
    if len(model.sample.rows) * math.prod(points.shape[:-1]) <= model.few_pairs:
        return evaluate(DENSITY.exact, points, model)
    return _in_linear_time(binned_density, points, model)


def _in_linear_time(
    function: Callable[[Array, Model], Array], points: Numeric, model: Model
) -> Array:
    model = model.padded(FAST_COST, points)
    shape = points.shape[:-1]
    return at_points(lambda y: function(y, model), points, shape, FAST_COST, model, together=True)
