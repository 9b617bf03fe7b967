"""Likelihood cross-validation: −Σ wᵢ log f̂₋ᵢ(xᵢ)."""

import jax.numpy as jnp
from jax import Array

from jaxkde._density.model import Cleaned, Model
from jaxkde._density.pdf import log_without_own
from jaxkde._engines.interface import Rows, View
from jaxkde._inputs.sample import Sample
from jaxkde._kernels import GAUSSIAN
from jaxkde._numerics.factors import covariance
from jaxkde._numerics.linalg import dot
from jaxkde._selection.driver import Criterion
from jaxkde._selection.plan import Plan
from jaxkde._selection.problem import Problem


def build(problem: Problem, plan: Plan) -> Criterion:
    return Criterion.of_rows(_loss, problem.given, problem.oversmoothed, problem.given.own)


def _loss(factor: Array, _: View | None, rows: Rows) -> tuple[Array, Array]:
    x, w, bounds = rows[:3]
    model = Model(
        Sample(x.T, w, bounds, groups=rows.groups), covariance(factor), GAUSSIAN, separable=True
    )
    logs = log_without_own(model, Cleaned(x, w, bounds, factor, jnp.array(True)))
    value = -dot(w, jnp.where(w == 0, 0, logs))
    return value, value
