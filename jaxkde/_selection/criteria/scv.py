"""Smoothed cross-validation, where 2G is the plug-in's pilot:

SCV(H) = V(H) + Σᵢⱼ wᵢwⱼ (φ_{2H+2G} − 2φ_{H+2G} + φ_2G)(xᵢ − xⱼ)
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._engines.interface import View
from jaxkde._numerics.factors import covariance, log_det, log_roughness, whiten
from jaxkde._numerics.linalg import cholesky, dot
from jaxkde._selection.criteria import plugin
from jaxkde._selection.criteria.amise import Estimate
from jaxkde._selection.cross_validation import CrossValidation
from jaxkde._selection.driver import Criterion
from jaxkde._selection.plan import Plan, heavy_stage
from jaxkde._selection.problem import Problem


class _Args(NamedTuple):
    view: View  # Every kernel here is wider than the pilot, so one view serves them all.
    square: CrossValidation  # With β = 0, it is ∫f̂².
    pilot: Array
    constant: Array


def build(problem: Problem, plan: Plan) -> Criterion:
    return _build(problem, plugin.build(problem, plan), plan=plan.basic)


@heavy_stage
def _build(problem: Problem, estimate: Estimate, *, plan: Plan) -> Criterion:
    own = problem.sums.rows.own
    pilot, square = estimate.pilot / math.sqrt(2), CrossValidation(jnp.zeros_like(own), own)
    view = problem.sums.near(pilot)
    args = _Args(view, square, pilot, square.over_variance(view, pilot))
    return Criterion.of_rows(_loss, args, estimate.factor)


def _loss(factor: Array, _: View | None, args: _Args) -> tuple[Array, Array]:
    view, square, pilot, constant = args
    shape = whiten(pilot, factor)  # Everything is in units of V(G).
    h, identity = covariance(shape), jnp.eye(len(shape), dtype=shape.dtype)

    def smoothed(h: Array) -> Array:
        wider = cholesky(identity + h)
        return square.over_variance(view, dot(pilot, wider)) * jnp.exp(-log_det(wider))

    twice, once = jax.lax.map(smoothed, jnp.stack([h, h / 2]))
    loss = jnp.exp(-log_det(shape)) + twice - 2 * once
    return loss, (loss + constant) * jnp.exp(log_roughness(pilot)) * square.own
