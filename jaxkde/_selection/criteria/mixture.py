"""The exact MISE of a normal mixture that is fitted to the rows."""

import jax.numpy as jnp
from jax import Array

from jaxkde._engines.interface import View
from jaxkde._numerics.factors import log_det, whiten
from jaxkde._selection.criteria.em import fit_mixture
from jaxkde._selection.criteria.risk import Risk, survey
from jaxkde._selection.driver import Criterion
from jaxkde._selection.plan import Plan, heavy_stage
from jaxkde._selection.problem import Problem


def build(problem: Problem, plan: Plan) -> Criterion:
    return _build(problem, plan=plan.basic)


@heavy_stage
def _build(problem: Problem, *, plan: Plan) -> Criterion:
    risk, start = survey(fit_mixture(problem), problem.n, problem.root, plan.structure)
    return Criterion.of_rows(_loss, risk, start)


def _loss(factor: Array, _: View | None, risk: Risk) -> tuple[Array, Array]:
    log_mise = risk.mixture.log_mise(whiten(risk.root, factor), risk.n)
    return risk.loss(factor), jnp.exp(log_mise - log_det(risk.root))
