"""The density estimate f̂(x) = Σ wᵢ K_H(x − xᵢ), folded at any bounds."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.bounds import image_counts, locate, over_images
from jaxkde._density import gridded
from jaxkde._density.auto import Question, is_unsure
from jaxkde._density.mix import mix, of_kernels
from jaxkde._density.model import Cleaned, Model
from jaxkde._density.parts import Blocks
from jaxkde._inputs.groups import weight_of_group
from jaxkde._inputs.weights import mass_of_others, over_heaviest
from jaxkde._kernels import GAUSSIAN
from jaxkde._numerics.factors import FAR, log_det, log_peak, to_factor, whiten
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.rows import common_offset
from jaxkde._numerics.tracing import nan_where_missing, poison
from jaxkde._pairs.cross import radial_sum
from jaxkde._pairs.gaussian import gaussian_sum, log_gaussian_sum
from jaxkde._pairs.points import Points

# Under this, a weight that is divided by their sum has lost its digits, and is taken from its log.
_LEAST_WEIGHT = {4: 1e-35, 8: 1e-300}

# The points' and the rows'. A point leaves out the rows that have its label.
Labels = tuple[Array, Array] | None


@compiled("log", per_row=True)
def density(points: Array, model: Model, *, log: bool) -> Array:
    """f̂ or log f̂ at points of shape (..., d)."""
    cleaned = model.cleaned(points)
    if points.size == 0:
        return jnp.zeros(points.shape[:-1], cleaned.x.dtype)
    y, at, usable = _usable(points, model, cleaned)
    if model.jacobian is None:
        value = _sum_at(at, None, model, cleaned, log=log)
    else:  # A steep Jacobian can lift a sum that would underflow.
        value = _sum_at(at, None, model, cleaned, log=True) + model.log_slope(at)
        value = value if log else jnp.exp(value)
    value = jnp.where(usable, value, -jnp.inf if log else 0)
    return (value + nan_where_missing(y)).reshape(points.shape[:-1])


def _gridded_density(points: Array, model: Model, *, log: bool) -> tuple[Array, Array]:
    cleaned = model.cleaned(points)
    y, at, usable = _usable(points, model, cleaned)
    logs, unsure = gridded_log_sum(at, 0.0, model, cleaned)
    logs += model.log_slope(at)
    value = jnp.where(usable, logs, -jnp.inf) if log else jnp.where(usable, jnp.exp(logs), 0)
    return value + nan_where_missing(y), unsure & usable


def gridded_log_sum(
    y: Array, less: Array | float, model: Model, cleaned: Cleaned
) -> tuple[Array, Array]:
    """log(f̂ − less) on the working scale, with `less` in `log_unit`; and whether it is unsure."""
    sums, error = _gridded_sums(y, model, cleaned)
    unsure = is_unsure(sums - less, error)
    logs = jnp.log(jnp.where(unsure, 1, sums - less)) + gridded.log_unit(cleaned)
    return logs * poison(cleaned.ok, logs.dtype), unsure


def _gridded_sums(y: Array, model: Model, cleaned: Cleaned) -> tuple[Array, Array]:
    sums, error = gridded.densities(y, model, cleaned)
    if (wide := gridded.wide_parts(model)) is not None:
        sums += jnp.exp(_sum_at(y, None, wide, cleaned, log=True) - gridded.log_unit(cleaned))
    # The derivatives of a smaller sum's log would overflow.
    return sums, error + jnp.finfo(error.dtype).tiny ** 0.5


def gridded_picture(points: Array, model: Model) -> tuple[Array, Array]:
    """f̂ at points (m, d), and whether any error may be large beside the greatest value."""
    cleaned = model.cleaned(points)
    y, at, usable = _usable(points, model, cleaned)
    sums, error = _gridded_sums(at, model, cleaned)
    root = jnp.exp(gridded.log_unit(cleaned) / 2) * poison(cleaned.ok, sums.dtype)
    value = jnp.where(usable, model.in_users_units(sums * root * root, at), 0)
    return value + nan_where_missing(y), (is_unsure(sums.max(), error) & usable).any() & cleaned.ok


def _usable(points: Array, model: Model, cleaned: Cleaned) -> tuple[Array, Array, Array]:
    """The points as columns; where to take their sums; and whether the density may be above 0."""
    y = points.reshape(-1, model.d).T * poison(cleaned.ok, cleaned.x.dtype)
    # Unusable points are moved among the rows, so that they cannot reach any other gradient.
    centre = common_offset(cleaned.x, cleaned.w)
    usable = (jnp.abs(whiten(cleaned.factor, y - centre)) < FAR / model.d).all(0)
    if cleaned.bounds is not None:
        usable &= cleaned.bounds.contain(y)
    usable |= ~cleaned.ok
    at = jnp.where(usable[None], y, centre)
    return y, at if cleaned.bounds is None else cleaned.bounds.wrap(at), usable


def _question(*, log: bool) -> Question:
    return Question(
        functools.partial(density, log=log), functools.partial(_gridded_density, log=log)
    )


DENSITY, LOG_DENSITY = _question(log=False), _question(log=True)


def _about_slopes(form: Callable[[Array, Array, Array, Model], Array]) -> Question:
    """For `form(points, logs, slopes, model)`, where the slopes are on the working scale."""

    def exact(points: Array, model: Model) -> Array:
        logs, pull_back = jax.vjp(lambda y: density(y, model, log=True), points)
        return form(points, logs, pull_back(jnp.ones_like(logs))[0], model)

    def on_lattice(points: Array, model: Model) -> tuple[Array, Array]:
        log_f = functools.partial(_gridded_density, model=model, log=True)
        logs, pull_back, unsure = jax.vjp(log_f, points, has_aux=True)
        return form(points, logs, pull_back(jnp.ones_like(logs))[0], model), unsure

    return Question(compiled(per_row=True)(exact), on_lattice)


def _score(points: Array, _: Array, slopes: Array, model: Model) -> Array:
    """∇log f̂ in the user's units."""
    if model.jacobian is None:
        return slopes
    stretch = jnp.exp(model.jacobian.log_slopes(jnp, points.reshape(-1, model.d).T))
    return slopes * stretch.T.reshape(points.shape)


SCORE = _about_slopes(_score)
LOG_AND_SLOPE = _about_slopes(lambda _, logs, slopes, __: jnp.append(logs[..., None], slopes, -1))


def log_without_own(model: Model, cleaned: Cleaned, chosen: Array | slice = slice(None)) -> Array:
    """The log density at the `chosen` rows, each without itself and its group."""
    numbers = jnp.arange(len(cleaned.w)) if model.sample.groups is None else model.sample.groups
    y = cleaned.x[:, chosen]
    log_sum = log_from_others(y, (numbers[chosen], numbers), model, cleaned)
    return log_sum - log_mass_of_others(model, cleaned)[chosen] + model.log_slope(y)


def log_mass_of_others(model: Model, cleaned: Cleaned) -> Array:
    """log(1 − wᵢ), or the like for its group, even where every other weight has underflowed."""
    (w, scale), own = (
        scaled_weights(model, cleaned),
        weight_of_group(cleaned.w, model.sample.groups),
    )
    if scale is None:
        return jnp.log(mass_of_others(w, own))
    heavy = own > 0.75
    top = jnp.where(heavy | (w == 0), -jnp.inf, scale).max()
    rest = jnp.where(heavy, 0, w * jnp.exp(jnp.minimum(scale - top, 0))).sum()
    return jnp.log(jnp.where(heavy, rest, 1 - own)) + jnp.where(heavy, top, 0)


def scaled_weights(model: Model, cleaned: Cleaned) -> tuple[Array, Array | None]:
    """(v, s), where v·eˢ is a row's weight and v is in range. s has no derivative."""
    sample, w = model.sample, cleaned.w
    if sample.weights is None or sample.log_weights is None:
        return w, None
    faint = (sample.weights != 0) & (w < _LEAST_WEIGHT[w.dtype.itemsize])
    heaviest = stop_gradient(w.max())
    # log(wᵢ / heaviest). The last term is 0, but carries the derivative of Σw.
    logs = jnp.where(faint, sample.log_weights - stop_gradient(sample.log_weights.max()), 0)
    logs = logs - jnp.log(over_heaviest(sample.weights).sum() * heaviest)
    scale = stop_gradient(logs)
    return jnp.where(faint, heaviest * jnp.exp(logs - scale), w), jnp.where(faint, scale, 0)


def log_from_others(y: Array, labels: Labels, model: Model, cleaned: Cleaned) -> Array:
    """log Σ wⱼ K_H(y − xⱼ), over rows of another label."""
    return _sum_at(y, labels, model, cleaned, log=True)


def _sum_at(y: Array, labels: Labels, model: Model, cleaned: Cleaned, *, log: bool) -> Array:
    if (blocks := model.blocks) is None:
        return _sum_of_kernels(y, labels, model, cleaned, log=log)
    wide = stop_gradient(_log_widest(y, blocks)) if log else None

    def of_block(block: Model, k: Array | None) -> Array:
        own = labels and (labels[0], of_kernels(labels[1], model, k, -1))
        log_share = jax.nn.logsumexp(stop_gradient(jnp.asarray(blocks.log_weights)[k]))
        beside = None if wide is None else wide - log_share
        return _sum_of_kernels(y, own, block, block.cleaned(y), beside, log=log)

    return mix(of_block, model, log=log)


def _log_widest(y: Array, blocks: Blocks) -> Array:
    """The last block's first kernel, if it is a wide part's. The density is nowhere less."""
    factor, centre = to_factor(blocks.bandwidths()[-1], len(y)), blocks.centres[-1, 0, :, None]
    height = jnp.where(blocks.row[-1, 0] < 0, blocks.log_weights[-1, 0], -jnp.inf)
    return height + log_peak(factor) - (whiten(factor, y - centre) ** 2).sum(0) / 2


def _sum_of_kernels(
    y: Array,
    labels: Labels,
    model: Model,
    cleaned: Cleaned,
    beside: Array | None = None,
    *,
    log: bool,
) -> Array:
    own, theirs = labels or (None, None)
    x, w, bounds, factor, _ = cleaned
    centre, folded_at = common_offset(x, w), None if model.needs_images else bounds
    w, scale = scaled_weights(model, cleaned)
    widths = model.cleaned_scales(cleaned)
    rows = Points(*locate(x, centre, factor, folded_at, widths), theirs, scale, widths)
    log_height = model.kernel.constants(model.d).log_height - log_det(factor)

    def located(y: Array) -> Points:
        ones = None if widths is None else jnp.ones_like(y[0])
        return Points(*locate(y, centre, factor, folded_at, ones), own)

    def combined(term: Callable[[Points], Array], **how: Any) -> Array:
        if bounds is None or not model.needs_images:
            return term(located(y))
        counts = image_counts(bounds, model.reach(factor))
        return over_images(lambda image: term(located(image(y))), bounds, counts, **how)

    if model.kernel != GAUSSIAN:
        profile = functools.partial(model.kernel.height, d=model.d)
        total = combined(lambda at: radial_sum(profile, at, rows, w))
        if not log:
            return total * jnp.exp(log_height)
        return jnp.where(
            total == 0, -jnp.inf, jnp.log(jnp.where(total == 0, 1, total)) + log_height
        )
    if not log:
        return combined(lambda at: gaussian_sum(at, rows, w, log_height))
    if not model.needs_images:
        beside = None if beside is None else beside - log_height
        return log_gaussian_sum(located(y), rows, w, beside) + log_height
    top = combined(lambda at: log_gaussian_sum(at, rows, w), combine=jnp.maximum, start=-jnp.inf)
    top = stop_gradient(top)
    total = combined(lambda at: jnp.exp(jnp.minimum(log_gaussian_sum(at, rows, w) - top, 20)))
    return jnp.log(total) + top + log_height
