"""The normal reference: the least asymptotic MISE for normal data with the rows' robust covariance.

For N(0, S) and A = HS⁻¹, the bias term is proportional to 2 tr(A²) + tr(A)². Among all matrices the
minimum is a multiple of S. A diagonal or scalar H has to be narrower, to allow for correlation.
"""

import jax.numpy as jnp
from jax import Array

from jaxkde._numerics.factors import covariance, deviations, log_det, whiten
from jaxkde._numerics.linalg import diagonal
from jaxkde._selection.criteria.amise import Estimate, relative_amise, variance
from jaxkde._selection.descent import Method, local_minimum
from jaxkde._selection.plan import Plan, light_stage
from jaxkde._selection.problem import Problem
from jaxkde._selection.reference import normal_ratio
from jaxkde._selection.structure import Structure
from jaxkde._survey.spread import robust_root

# A column is taken as a function of the others if they leave under this share of its spread.
_COLLINEAR = 1e-3


def build(problem: Problem, plan: Plan) -> Estimate:
    return _build(problem, plan=plan.basic)


@light_stage
def _build(problem: Problem, *, plan: Plan) -> Estimate:
    structure, n = plan.structure, problem.n
    d = structure.d
    if structure.size == d * (d + 1) // 2:
        best = free = normal_ratio(n, d) * problem.root
    else:
        free = normal_ratio(n, d) * _full_root(problem)
        best = _best_within(structure, free)
    factor, widened = problem.limits.clip(best, structure)
    shape = whiten(free, factor)
    return Estimate(factor, variance(free, n) * relative_amise(shape, _bias(shape)), widened, best)


def _bias(shape: Array) -> Array:
    """The bias term, over that of the unrestricted minimum, from which `shape` is measured."""
    d, a = len(shape), covariance(shape)
    return (2 * (a**2).sum() + jnp.trace(a) ** 2) / (d * (d + 2))


def _full_root(problem: Problem) -> Array:
    """A singular covariance has no AMISE, so there the correlations are ignored."""
    rows = problem.sums.rows
    root = robust_root(rows.columns, rows.weights, rows.own, full=True)[1]
    regular = (diagonal(root) > _COLLINEAR * deviations(root)).all()
    return jnp.where(regular, root, problem.root)


def _best_within(structure: Structure, free: Array) -> Array:
    d = structure.d

    def loss(factor: Array, free: Array) -> Array:
        shape = whiten(free, factor)
        return (d + 4) / 4 * jnp.log(relative_amise(shape, _bias(shape)))

    # The best multiple of a matrix is in closed form. For a scalar bandwidth, that is the answer.
    if structure.name == "scalar":
        start = diagonal(free).min() * jnp.eye(d, dtype=free.dtype)
    else:
        start = structure.restrict(free)
    shape = whiten(free, start)
    start = jnp.exp(-(log_det(shape) + jnp.log(_bias(shape))) / (d + 4)) * start
    return (
        start if structure.name == "scalar" else local_minimum(loss, free, start, Method(structure))
    )
