"""The normal reference: the best bandwidth for normal data with the rows' robust covariance."""

import jax.numpy as jnp

from jaxkde._bandwidth import covariance, whiten
from jaxkde._selection.criteria.amise import Estimate, relative_amise, variance
from jaxkde._selection.plan import Plan
from jaxkde._selection.problem import Problem
from jaxkde._selection.reference import normal_ratio


def build(problem: Problem, plan: Plan) -> Estimate:
    d, n = plan.structure.d, problem.n
    best = normal_ratio(n, d) * problem.root
    factor, widened = problem.limits.clip(best, plan.structure)
    shape = whiten(best, factor)
    h = covariance(shape)
    bias = (2 * (h**2).sum() + jnp.trace(h) ** 2) / (d * (d + 2))
    return Estimate(factor, variance(best, n) * relative_amise(shape, bias), widened, best)
