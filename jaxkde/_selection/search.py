"""The compiled selector: from rows and weights to a `Selection`."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._arrays import Numeric, is_traced, poison
from jaxkde._bandwidth import as_matrix, is_valid, to_factor, whiten
from jaxkde._lanes import choose, when
from jaxkde._sample import Sample, clean, is_sound
from jaxkde._selection.criteria import make_criterion
from jaxkde._selection.cross_validation import cross_validate
from jaxkde._selection.guard import is_clustered, is_rejection
from jaxkde._selection.least_squares import CrossValidation
from jaxkde._selection.minimise import minimise
from jaxkde._selection.optimizer import DEFAULT_OPTIMIZER
from jaxkde._selection.plan import Plan
from jaxkde._selection.plugin import normal_reference, plug_in
from jaxkde._selection.result import Reason, Selection, Status, first_of
from jaxkde._selection.scales import Scales, describe
from jaxkde._sums.devices import compiled
from jaxkde._sums.engines import Engine, engine
from jaxkde._sums.pairs import Pairs

# These minimise an estimate of the asymptotic MISE in one go, so there is no descent to steer.
RULES = ("plugin", "normal")


def search(sample: Sample, init: Array | None, plan: Plan) -> Selection:
    own = callable(plan.criterion) or plan.method.optimizer is not DEFAULT_OPTIMIZER
    select, check_clusters, fall_back = (_recent_stages if own else _standing_stages)(plan)
    result, scales = select(sample, init)
    if not plan.guard or plan.criterion in RULES:
        return result
    checked = result
    if plan.criterion == "lscv":
        fine = _reason(result) == Reason.FINE_STRUCTURE
        checked = when(fine, lambda: check_clusters(sample, result), result)
    rejected = is_rejection(_reason(checked))
    if is_traced(rejected):  # Under vmap, a lane that needs no fallback must take no NaN from it.
        sample, scales = choose(rejected, (sample, scales), stop_gradient((sample, scales)))
    return when(rejected, lambda: fall_back(sample, checked, scales), checked)


def _stages(plan: Plan) -> list[Callable]:
    """Compiled apart, so that an eager call waits only for those it needs."""
    stages = _select, _check_clusters, _fall_back
    return [compiled()(functools.partial(stage, plan=plan)) for stage in stages]


_standing_stages = functools.cache(_stages)
# A loop may make a new criterion or optimiser for each call. Keeping every program would soon
# exhaust the process's memory maps.
_recent_stages = functools.lru_cache(maxsize=12)(_stages)


def _reason(result: Selection) -> Numeric:
    return result.reason if is_traced(result.reason) else np.asarray(result.reason)


def _select(sample: Sample, init: Array | None, *, plan: Plan) -> tuple[Selection, Scales]:
    rows = clean(sample, is_sound(sample, 2) & (init is None or is_valid(init)))
    sums = engine(*rows, fft=plan.fft)
    scales, ok = describe(*rows, plan.method.structure, guard=plan.guard)
    if plan.criterion == "lscv":
        found = cross_validate(sums, scales, init, plan)
    elif plan.criterion in RULES:
        found = _minimise_amise(sums, scales, plan)
    else:
        noise = stop_gradient(Pairs(*rows[:2])).gradient_noise
        found = minimise(make_criterion(sample, sums, scales, plan), scales, init, plan, noise)
    return _publish(found, sums, ok, plan), scales


def _check_clusters(sample: Sample, result: Selection, *, plan: Plan) -> Selection:
    sample, bandwidth = stop_gradient((sample, result.bandwidth))
    factor = as_matrix(to_factor(bandwidth, plan.method.structure.d)) / plan.kernel_ratio
    repeats = ~is_clustered(CrossValidation.of(engine(*clean(sample), fft=plan.fft)), factor)
    return dataclasses.replace(
        result,
        status=first_of((repeats, Status.FALLBACK), otherwise=result.status),
        reason=first_of((repeats, Reason.FEW_NEIGHBOURS), otherwise=result.reason),
    )


def _fall_back(sample: Sample, result: Selection, scales: Scales, *, plan: Plan) -> Selection:
    sums = engine(*clean(sample), fft=plan.fft)
    factor = plug_in(sums, scales, plan.method.structure).factor
    if plan.criterion == "lscv":
        value = CrossValidation.of(sums).value(factor)
    else:
        value = make_criterion(sample, sums, scales, plan).value(factor)
    found = dataclasses.replace(result, bandwidth=factor, value=value)
    return _publish(found, sums, jnp.array(True), plan)


def _publish(found: Selection, sums: Engine, ok: Array, plan: Plan) -> Selection:
    """`found`, with a bandwidth in place of its factor; or NaN and INVALID."""
    bandwidth = plan.bandwidth(found.bandwidth)
    ok &= _survives_rounding(bandwidth, plan.kernel_ratio * found.bandwidth) | (
        found.status == Status.COLLAPSED
    )
    # NaN has to come straight from the inputs, because the search hides them from the gradient.
    x, w = sums.columns, sums.weights
    nan = (jnp.where(ok, 0, x.sum(0) + w) * poison(ok, x.dtype)).sum()
    return dataclasses.replace(
        found,
        bandwidth=bandwidth + nan,
        value=found.value + nan,
        status=first_of((~ok, Status.INVALID), otherwise=found.status),
        reason=first_of((~ok, Reason.NONE), otherwise=found.reason),
    )


def _minimise_amise(sums: Engine, scales: Scales, plan: Plan) -> Selection:
    if plan.criterion == "normal":
        estimate = normal_reference(scales, plan.method.structure)
    else:
        estimate = plug_in(sums, scales, plan.method.structure)
    status = jnp.where(estimate.widened, Status.WIDENED, Status.CONVERGED)
    return Selection(estimate.factor, estimate.amise, jnp.int32(0), status, jnp.int32(0), None)


def _survives_rounding(bandwidth: Array, factor: Array) -> Array:
    """Whether the dtype can hold this bandwidth: in range, and not lost to a correlation of 1."""
    bandwidth, factor = stop_gradient((bandwidth, factor))
    recovered = to_factor(bandwidth, len(factor)).reshape(factor.shape)
    return (jnp.abs(jnp.diag(whiten(factor, recovered)) - 1) < 0.2).all()
