"""Each part's bandwidth, by the same steadied LSCV and the same descent as for one H."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.bounds import Bounds
from jaxkde._engines.choice import EXACT
from jaxkde._engines.interface import Rows
from jaxkde._inputs.groups import LARGEST_SHARE
from jaxkde._numerics.factors import covariance, deviations
from jaxkde._numerics.lanes import choose, cond_any
from jaxkde._numerics.linalg import divide
from jaxkde._numerics.namespaces import each, is_on_hand
from jaxkde._numerics.tracing import constant, is_staged
from jaxkde._parts.sharing import PartSample
from jaxkde._selection.plan import Plan, Request, light_stage
from jaxkde._selection.problem import Problem, allow_for_groups, least_width, limits_above
from jaxkde._selection.reference import normal_ratio
from jaxkde._selection.result import Ties
from jaxkde._selection.solve import optimise
from jaxkde._survey.columns import Columns


def search_parts(parts: PartSample, request: Request, plan: Plan) -> tuple[Array, Array]:
    """Each part's H in the pilot's units, for a Gaussian on its rows; and their effective size."""
    plan = plan._replace(route=EXACT)
    shared = request.sample.bounds, request.survey.columns, request.floor

    def search(part: PartSample) -> tuple[Array, Array]:
        problem, reference, enough = _pose(part, *shared, plan=plan.basic)

        def descend() -> tuple[Array, Array]:
            # Under `vmap`, a lane that has too few rows must take no NaN from the search.
            posed = allow_for_groups(choose(enough, problem, constant(problem)), plan)
            return optimise(posed, None, plan).factor, posed.sums.rows.own

        found = cond_any(enough, descend, (reference, problem.sums.rows.own))
        return _finish(*found, request.survey.columns.span, plan=plan.basic)

    if is_on_hand(constant((parts, shared))) and not is_staged():
        return each(np, search, parts)
    return jax.lax.map(search, parts)


@light_stage
def _pose(
    part: PartSample, bounds: Bounds | None, columns: Columns, floor: Array | None, *, plan: Plan
) -> tuple[Problem, Array, Array]:
    """The problem; the normal reference; and whether there are rows enough for a search."""
    structure, d = plan.structure, plan.structure.d
    w = jnp.where(part.w.sum() > 0, part.w, jnp.arange(len(part.w)) == 0)
    x = jnp.where((w > 0)[None], part.x, 0)
    rows = Rows.of(x, w, bounds, part.counts)._replace(groups=part.groups)
    root, floor = structure.restrict(part.root), part_floor(columns, floor)
    limits = limits_above(floor, stop_gradient(least_width(deviations(root))), rows)
    zeros, step = jnp.zeros(d, x.dtype), jnp.where(columns.regular, columns.step, 0)
    ties = Ties(zeros, zeros, zeros, zeros[0], zeros[0])
    problem = Problem(
        rows, EXACT.engine(rows), zeros, root, root, root, step, limits, ties, jnp.array(True)
    )
    reference = limits.apply(normal_ratio(problem.n, d) * root, structure)[0]
    return problem, reference, (problem.n > 2 * (d + 2)) & (rows.across > 1 - LARGEST_SHARE**2)


@light_stage
def _finish(factor: Array, own: Array, span: Array, *, plan: Plan) -> tuple[Array, Array]:
    return covariance(divide(factor, span[:, None])), 1 / own


def part_floor(columns: Columns, floor: Array | None) -> Array:
    """The least deviation of any part's kernel."""
    half = columns.resolution / 2
    return half if floor is None else half.__array_namespace__().maximum(half, floor)
