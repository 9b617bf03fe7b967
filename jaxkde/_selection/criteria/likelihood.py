"""Likelihood cross-validation: −Σ wᵢ log f̂₋ᵢ(xᵢ)."""

import jax.numpy as jnp
from jax import Array

from jaxkde._bandwidth import covariance
from jaxkde._density.model import Model, Ready
from jaxkde._density.pdf import log_without_own
from jaxkde._kernels import GAUSSIAN
from jaxkde._linalg import dot
from jaxkde._sample import Sample
from jaxkde._selection.driver import Criterion
from jaxkde._selection.plan import Plan
from jaxkde._selection.problem import Problem
from jaxkde._sums.interface import Rows, View


def build(problem: Problem, plan: Plan) -> Criterion:
    rows = problem.given
    return Criterion(
        _loss, rows, problem.oversmoothed, lambda factor: _loss(factor, None, rows)[1], rows.own
    )


def _loss(factor: Array, _: View | None, rows: Rows) -> tuple[Array, Array]:
    x, w, bounds = rows[:3]
    model = Model(Sample(x.T, w, bounds), covariance(factor), GAUSSIAN, separable=True)
    logs = log_without_own(model, Ready(x, w, bounds, factor, jnp.array(True)))
    value = -dot(w, jnp.where(w == 0, 0, logs))
    return value, value
