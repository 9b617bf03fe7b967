"""The smoothed distribution function of one column, and its inverse."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.bounds import Image, image_counts, over_images
from jaxkde._density import gridded
from jaxkde._density.auto import Question, answer, is_unsure, lattice_pays
from jaxkde._density.mix import each_block, mix
from jaxkde._density.model import FEW_PAIRS, Model
from jaxkde._kernels import GAUSSIAN
from jaxkde._numerics.factors import FAR, deviations
from jaxkde._numerics.linalg import divide
from jaxkde._numerics.order import least_float
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.rows import common_offset, extent
from jaxkde._numerics.tracing import nan_where_missing, poison
from jaxkde._pairs import tiles
from jaxkde._pairs.cross import weighted_sum
from jaxkde._pairs.points import Points

# Given points (m,), which are `upper`, and a model: the mass off atoms, and whether it is unsure.
_Mass = Callable[[Array, Array, Model], tuple[Array, Array | bool]]
# Points are cheap on a lattice, so there a quantile is narrowed by up to so many bits at a time.
_MOST_BITS = 8
_TAIL_COST = 16  # In pairs: a kernel's tail, at each of the trials that a bisection would add.


def _probability(points: Array, model: Model, upper: bool, mass: _Mass) -> tuple[Array, Array]:
    """P(X ≤ x), or P(X > x) if `upper`, at points of shape (..., 1); and whether it is unsure."""
    cleaned = model.cleaned(points)
    y = points.reshape(1, -1) * poison(cleaned.ok, cleaned.x.dtype)
    low, high = _support(model)
    below, above = y[0] <= low, y[0] >= high
    known = below | above | (jnp.isnan(y[0]) & cleaned.ok)
    inner = jnp.where(known, common_offset(cleaned.x, cleaned.w)[0], y[0])
    (value, unsure), whole = mass(inner, jnp.full(len(inner), upper), model), _atom_masses(model)
    value = jnp.where(below | above, (below if upper else above) * (1 - whole.sum()), value)
    value += _on_atoms(y[0], jnp.full(len(inner), upper), whole, model)
    value = jnp.where(value > 1, 1, value)
    return (value + nan_where_missing(y)).reshape(points.shape[:-1]), unsure & ~known


def _question(*, upper: bool) -> Question:
    def exact(points: Array, model: Model) -> Array:
        if points.size == 0:
            return jnp.zeros(points.shape[:-1], jnp.result_type(points, model.bandwidth))
        return _probability(points, model, upper, lambda *args: (_mass(*args), False))[0]

    def mass(y: Array, _: Array, model: Model) -> tuple[Array, Array]:
        value, error = _gridded_mass(y, model, upper=upper)
        return value, is_unsure(value, error)

    on_lattice = functools.partial(_probability, upper=upper, mass=mass)
    return Question(compiled(per_row=True)(exact), on_lattice)


CDF, SF = _question(upper=False), _question(upper=True)


@compiled()
def quantile(p: Array, model: Model) -> Array:
    """The least x with P(X ≤ x) ≥ p, relative to the origin."""
    cleaned = model.cleaned(p)
    dtype = cleaned.x.dtype
    if p.size == 0:
        return jnp.zeros(p.shape, dtype)
    valid = ((p >= 0) & (p <= 1)).ravel()
    level = p.ravel() * poison(valid & cleaned.ok, dtype)
    low, high = _support(model)
    end = (level == 0) | (level == 1)
    inner = jnp.where(end | ~valid, 0.5, level)
    upper = inner > 0.5  # 1 − p is exact there, and the upper tail keeps its digits.
    whole = _atom_masses(model)

    tail = jnp.where(upper, 1 - inner, inner)
    bits = _bits(model, len(tail))

    def excess(x: Array, model: Model = model, tail: Array = tail, whole: Array = whole) -> Array:
        """For x of shape (..., len(tail))."""
        y, sides, tails = (jnp.broadcast_to(a, x.shape).ravel() for a in (x, upper, tail))
        trials = jnp.stack([y, jnp.where(sides, 1, 0), stop_gradient(tails)], 1)
        over = answer(_TRIAL, trials, model) + _on_atoms(y, sides, whole, model) - tails
        return jnp.where(sides, -over, over).reshape(x.shape)

    def solve(_: object, start: Array) -> Array:
        fixed, (least, most) = stop_gradient(((model, tail, whole), (low, high)))
        root = least_float(lambda x: ~(excess(jnp.clip(x, least, most), *fixed) < 0), start, bits)
        return jnp.clip(root, least, most)

    def divide_by_density(linear: Callable[[Array], Array], change: Array) -> Array:
        slope = linear(jnp.ones_like(change))
        return change / jnp.where(slope == 0, jnp.inf, slope)  # Flat between compact kernels.

    x = jax.lax.custom_root(excess, jnp.zeros_like(inner), solve, divide_by_density)
    x = jnp.where(model.on_atoms(x[None])[0], stop_gradient(x), x)
    x = jnp.where(end, jnp.where(level == 0, low, high), x)
    return (x + nan_where_missing(level[None])).reshape(p.shape)


def _bits(model: Model, levels: int) -> int:
    """As many as leave fewer trial points than rows, if they go on a lattice."""
    bits = _MOST_BITS
    while bits > 1 and levels << bits > len(model.sample.rows):
        bits //= 2
    worthwhile = _TAIL_COST * levels * len(model.sample.rows) > FEW_PAIRS
    return bits if worthwhile and lattice_pays(model, levels * (2**bits - 1)) else 1


def _gridded_trial(trials: Array, model: Model) -> tuple[Array, Array]:
    """It need only be sure beside the tail's mass that it is compared with."""
    y, upper, tail = trials.T
    below, above = (_gridded_mass(y, model, upper=side) for side in (False, True))
    value, error = jnp.where(upper[None] > 0, above, below)
    return value, is_unsure(jnp.maximum(value, tail), error) & ~(value - error > tail)


_TRIAL = Question(
    lambda trials, model: _mass(trials[:, 0], trials[:, 1] > 0, model), _gridded_trial
)


def _gridded_mass(y: Array, model: Model, *, upper: bool) -> Array:
    cleaned = model.cleaned(y)
    masses = gridded.masses(y, model, cleaned, upper=upper) * poison(cleaned.ok, y.dtype)
    if (wide := gridded.wide_parts(model)) is None:
        return masses
    return masses.at[0].add(_mass(y, jnp.full(len(y), upper), wide))


def _atom_masses(model: Model) -> Array:
    def masses(block: Model, _: Array | None) -> Array:
        (x, w), atoms = block.cleaned()[:2], model.atoms
        assert atoms is not None
        return jnp.where(x == atoms.values.T, w[None], 0).sum(1)

    return jnp.zeros(0, model.bandwidth.dtype) if model.atoms is None else mix(masses, model)


def _on_atoms(y: Array, upper: Array, masses: Array, model: Model) -> Array | float:
    """The point masses at or below each y, or above it where `upper`."""
    if model.atoms is None:
        return 0.0
    return jnp.where((y[None] >= model.atoms.values.T) != upper[None], masses[:, None], 0).sum(0)


def _support(model: Model) -> tuple[Array, Array]:
    log_shares, (low, high) = each_block(lambda block, _: _support_of_kernels(block), model)
    used = log_shares != -jnp.inf
    return jnp.where(used, low, jnp.inf).min(), jnp.where(used, high, -jnp.inf).max()


def _support_of_kernels(model: Model) -> tuple[Array, Array]:
    cleaned = model.cleaned()
    reach = jnp.inf if model.kernel == GAUSSIAN else model.reach(cleaned.factor)
    least, most = extent(cleaned.x, cleaned.w)
    low, high = least - reach, most + reach
    if model.kernel != GAUSSIAN and (scales := model.cleaned_scales(cleaned)) is not None:
        own = (reach * scales / scales.max())[None]
        low, high = extent(cleaned.x - own, cleaned.w)[0], extent(cleaned.x + own, cleaned.w)[1]
    if cleaned.bounds is not None:
        low, high = cleaned.bounds.clip(jnp.stack([low, high]))
    return low[0], high[0]


def _mass(y: Array, upper: Array, model: Model) -> Array:
    """The mass off atoms below each y, or above it where `upper`. Each y lies within any bounds."""
    return mix(lambda block, _: _mass_of_kernels(y, upper, block), model)


def _mass_of_kernels(y: Array, upper: Array, model: Model) -> Array:
    x, w, bounds, factor, _ = cleaned = model.cleaned(y)
    centre, h, tail = common_offset(x, w)[0], deviations(factor), model.kernel.tail
    side = jnp.where(upper, 1, -1).astype(y.dtype)

    def standard(x: Array) -> Array:
        far = jnp.abs(x - centre) > FAR * h
        return jnp.where(far, jnp.sign(x) * FAR, divide(jnp.where(far, 0, x - centre), h))

    scales, w = model.cleaned_scales(cleaned), jnp.where(model.on_atoms(x)[0], 0, w)
    rows = Points(
        standard(x[0])[None] if scales is None else jnp.stack([standard(x[0]), 1 / scales])
    )

    def gap(a: Array, b: Array) -> Array:
        """From each row to each point, in the row's own deviations."""
        return -tiles.difference(a[0], b) * (1 if scales is None else a[1][:, None])

    if bounds is None:

        def beyond(a: Array, b: Array) -> Array:
            return tail(gap(a, b[0]) * b[1][None])

        return weighted_sum(beyond, Points(jnp.stack([standard(y), side])), rows, w)

    def between(a: Array, b: Array) -> Array:
        return model.kernel.between(gap(a, b[0]), gap(a, b[1])) * b[2][None]

    def of_image(image: Image) -> Array:
        near, far = image(jnp.stack([y, jnp.where(upper, bounds.high, bounds.low)]))
        at = jnp.stack([standard(near), standard(far), side * image.sign[0]])
        return weighted_sum(between, Points(at), rows, w)

    # One image further than the density needs keeps the far tail's relative accuracy.
    return over_images(of_image, bounds, image_counts(bounds, 1.5 * model.reach(factor)))
