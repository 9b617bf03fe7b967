"""The criteria other than LSCV that a descent minimises."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._bandwidth import covariance, log_det, log_roughness, whiten
from jaxkde._density.model import Model, Ready
from jaxkde._density.pdf import log_without_own
from jaxkde._kernels import GAUSSIAN
from jaxkde._linalg import cholesky, dot
from jaxkde._sample import Sample
from jaxkde._selection.descent import Objective
from jaxkde._selection.em import fit_mixture
from jaxkde._selection.guard import oversmoothed
from jaxkde._selection.least_squares import CrossValidation
from jaxkde._selection.plan import Plan
from jaxkde._selection.plugin import plug_in
from jaxkde._selection.risk import Risk, survey
from jaxkde._selection.scales import Scales
from jaxkde._sums.engines import Engine


class Criterion(NamedTuple):
    """The objective gives an increasing function of the criterion, at any scale, and its value."""

    objective: Objective
    args: Any  # Every array that the objective reads, so that the minimum has a derivative in it.
    start: Array
    flat: Array | float = 0.0  # A curvature so slight that it may be rounding error.

    def value(self, factor: Array) -> Array:
        return self.objective(factor, self.args)[1][0]


def make_criterion(sample: Sample, sums: Engine, scales: Scales, plan: Plan) -> Criterion:
    if callable(plan.criterion):
        return _users_own(sample, sums, scales, plan)
    return BUILT_IN[plan.criterion](sample, sums, scales, plan)


def _mixture(sample: Sample, sums: Engine, scales: Scales, plan: Plan) -> Criterion:
    """The exact MISE of a normal mixture fitted to the rows."""

    def objective(factor: Array, risk: Risk) -> tuple[Array, Array]:
        log_mise = risk.mixture.log_mise(whiten(risk.root, factor), risk.n)
        return risk.loss(factor), jnp.exp(log_mise - log_det(risk.root))[None]

    pilot = fit_mixture(sums.columns, sums.weights, scales)
    return Criterion(objective, *survey(pilot, scales.n, scales.root, plan.method.structure))


def _smoothed_cross_validation(
    sample: Sample, sums: Engine, scales: Scales, plan: Plan
) -> Criterion:
    """V(H) + Σᵢⱼ wᵢwⱼ (φ_{2H+2G} − 2φ_{H+2G} + φ_2G)(xᵢ − xⱼ), where 2G is the plug-in's pilot."""

    def objective(factor: Array, args: tuple[CrossValidation, Array, Array]) -> tuple[Array, Array]:
        rows, pilot, constant = args
        shape = whiten(pilot, factor)  # Everything is in units of V(G).
        h, identity = covariance(shape), jnp.eye(len(shape), dtype=shape.dtype)

        def square(h: Array) -> Array:
            wider = cholesky(identity + h)
            return rows.company(dot(pilot, wider)) * jnp.exp(-log_det(wider))

        twice, once = jax.lax.map(square, jnp.stack([h, h / 2]))
        loss = jnp.exp(-log_det(shape)) + twice - 2 * once
        return loss, ((loss + constant) * jnp.exp(log_roughness(pilot)) / rows.n)[None]

    estimate = plug_in(sums, scales, plan.method.structure)
    pilot = estimate.pilot / math.sqrt(2)
    rows = CrossValidation.of(sums)._replace(sums=sums.near(pilot))
    return Criterion(objective, (rows, pilot, rows.company(pilot)), estimate.factor)


def _likelihood(sample: Sample, sums: Engine, scales: Scales, plan: Plan) -> Criterion:
    """−Σ wᵢ log f̂₋ᵢ(xᵢ)."""

    def objective(factor: Array, sample: Sample) -> tuple[Array, Array]:
        x, w = sample.rows.T, jnp.asarray(sample.weights)
        model = Model(sample, covariance(factor), GAUSSIAN, separable=True)
        logs = log_without_own(None, model, Ready(x, w, sample.bounds, factor, jnp.array(True)))
        value = -dot(w, jnp.where(w == 0, 0, logs))
        return value, value[None]

    cleaned = Sample(sums.columns.T, sums.weights, sample.bounds)
    return Criterion(objective, cleaned, oversmoothed(scales.root, scales.n), 1 / scales.n)


def _users_own(sample: Sample, sums: Engine, scales: Scales, plan: Plan) -> Criterion:
    function, gaussian = plan.criterion, plan._replace(kernel_ratio=1.0)
    assert callable(function)
    # An absent row is moved among the others, where the function is sure to be finite.
    data = jnp.where(sums.weights[None] == 0, scales.centre[:, None], sums.columns).T
    data, start = data[:, 0] if plan.scalar_result else data, oversmoothed(scales.root, scales.n)

    def call(factor: Array) -> Array:
        value = function(data, gaussian.bandwidth(factor), sums.weights)
        if not isinstance(value, Array) or value.shape or value.dtype.kind != "f":
            raise TypeError(f"the criterion must return one JAX float, not {value!r}.")
        return value.astype(factor.dtype)

    # Tracing it brings out what it closes over, so that gradients reach that too.
    program = jax.make_jaxpr(call)(start)

    def objective(factor: Array, constants: list[Array]) -> tuple[Array, Array]:
        (value,) = jax.core.eval_jaxpr(program.jaxpr, constants, factor)
        return value, value[None]

    return Criterion(objective, list(program.consts), start)


BUILT_IN = {"mixture": _mixture, "scv": _smoothed_cross_validation, "likelihood": _likelihood}
