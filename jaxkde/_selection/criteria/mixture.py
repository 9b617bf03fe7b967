"""The exact MISE of a normal mixture that is fitted to the rows."""

import jax.numpy as jnp
from jax import Array

from jaxkde._bandwidth import log_det, whiten
from jaxkde._selection.criteria.em import fit_mixture
from jaxkde._selection.criteria.risk import Risk, survey
from jaxkde._selection.driver import Criterion
from jaxkde._selection.plan import Plan
from jaxkde._selection.problem import Problem
from jaxkde._sums.interface import View


def build(problem: Problem, plan: Plan) -> Criterion:
    risk, start = survey(fit_mixture(problem), problem.n, problem.root, plan.structure)
    return Criterion(_loss, risk, start, lambda factor: _loss(factor, None, risk)[1])


def _loss(factor: Array, _: View | None, risk: Risk) -> tuple[Array, Array]:
    log_mise = risk.mixture.log_mise(whiten(risk.root, factor), risk.n)
    return risk.loss(factor), jnp.exp(log_mise - log_det(risk.root))
