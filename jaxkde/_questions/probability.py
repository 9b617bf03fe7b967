"""The probability of a box: for each row, a product of masses along the axes.

Correlated columns are first made independent by Genz's separation of variables, which leaves a
smooth integral over a unit cube. That is done by quasi-Monte Carlo.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jax.scipy.special import ndtri

from jaxkde._columns.bounds import Bounds, Image, image_counts, over_images
from jaxkde._density.mix import mix
from jaxkde._density.model import Model
from jaxkde._inputs.arrays import ArrayLike, inspect, numeric
from jaxkde._inputs.frame import Frame, read_points
from jaxkde._kernels import GAUSSIAN, Kernel
from jaxkde._numerics import chunks
from jaxkde._numerics.factors import FAR, deviations
from jaxkde._numerics.linalg import diagonal, divide, dot, strictly_lower, triangular_root
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import Numeric, is_traced, poison

# Each row gets this many points of the cube, and a share by its weight of 4ᵈ times the first
# number, or at most of the second.
_POINTS_PER_ROW, _SHARED_POINTS, _MOST_SHARED = 32, 2**13, 2**22
_CHUNK = 2**15
_TAIL = 40.0  # In deviations. Beyond it a Gaussian has no mass, even in float64.
# A Gaussian this many times as wide as its bounds is flat. So many images each way hold its mass.
_FLAT, _IMAGES = 2.0, 14


class _Kernels(NamedTuple):
    x: Array
    w: Array
    scales: Array
    factor: Array
    on_atoms: Array
    shared: int  # Points of the cube.


def read_sides(low: ArrayLike, high: ArrayLike, frame: Frame) -> Numeric:
    """Boxes (..., 2·d), on the working scale and relative to the origin."""

    def read(side: ArrayLike, open_end: float) -> Numeric:
        if isinstance(side, list | tuple):
            side = [open_end if end is None else end for end in side]
        array = numeric(np.float32(open_end) if side is None else side, "a side of the box")
        if array.ndim == 0 and frame.event_shape:
            side = (jnp if is_traced(array) else np).broadcast_to(array, frame.event_shape)
        return read_points(array if side is None else side, frame, wrap=False)

    sides = read(low, -np.inf), read(high, np.inf)
    xp = np if all(isinstance(side, np.ndarray) for side in sides) else jnp
    low, high = xp.broadcast_arrays(*sides)
    straight = frame.periods == 0
    if inspect(lambda _, a, b: (a > b)[..., straight].any(), low, high):
        raise ValueError("a box needs low <= high in each column that is not periodic.")
    return xp.concatenate([low, high], -1)


def box_cost(model: Model) -> float:
    """The work for one row and one box, in pairs."""
    points = _POINTS_PER_ROW + _shared_points(model) / len(model.sample.rows)
    return 32 * (points if model.bandwidth.ndim == 2 and model.d > 1 else 1)


@compiled(heavy=True)
def box_probability(boxes: Array, model: Model) -> Array:
    if boxes.size == 0:
        return jnp.zeros(boxes.shape[:-1], jnp.result_type(boxes, model.bandwidth))
    shared = _shared_points(model)
    masses = mix(lambda block, _: _of_kernels(boxes.reshape(-1, 2 * model.d), block, shared), model)
    # Rounding may carry it past an end, where it still has its derivative.
    return (masses + stop_gradient(jnp.clip(masses, 0, 1) - masses)).reshape(boxes.shape[:-1])


def _of_kernels(boxes: Array, model: Model, shared: int) -> Array:
    x, w, bounds, factor, ok = cleaned = model.cleaned(boxes)
    scales, on_atoms = model.cleaned_scales(cleaned), model.on_atoms(x)
    scales = jnp.ones_like(w) if scales is None else scales
    unfolded = functools.partial(_unfolded, _Kernels(x, w, scales, factor, on_atoms, shared))
    periodic = np.zeros(model.d, bool) if bounds is None else bounds.is_periodic

    def of_box(box: Array) -> Array:
        sides = box.reshape(2, model.d).astype(x.dtype)
        valid = ok & ~jnp.isnan(sides).any() & (periodic | (sides[0] <= sides[1])).all()
        inside = (x >= sides[0][:, None]) & (x <= sides[1][:, None])
        sides = sides if bounds is None else _within(sides, bounds)
        if bounds is not None and bounds.periodic:
            turn = jnp.where(
                x < sides[0][:, None], jnp.where(periodic, bounds.width, 0)[:, None], 0
            )
            inside = jnp.where(periodic[:, None], x + turn <= sides[1][:, None], inside)
        kept = (inside | ~on_atoms).all(0).astype(x.dtype)
        spoil = poison(valid, x.dtype)
        sides = jnp.clip(sides, -(FAR**2), FAR**2) * spoil
        if bounds is None:
            return unfolded(sides, model.kernel, kept) * spoil
        if not model.needs_images:
            # The bounded columns are independent of the rest, and so only reweight the rows.
            closed = np.isin(np.arange(model.d), bounds.columns)
            masses = _folded(sides, x, deviations(factor)[:, None] * scales[None], bounds)
            kept *= jnp.where(closed[:, None] & ~on_atoms, masses, 1).prod(0)
            rest = jnp.where(closed[None], np.array([[-1], [1]], x.dtype) * FAR**2, sides)
            return unfolded(rest, GAUSSIAN, kept) * spoil

        def of_image(image: Image) -> Array:
            # A point mass has no mirror image.
            once = ~(on_atoms & ((image.sign < 0) | (image.shift != 0))).any(0)
            return unfolded(jnp.sort(image(sides.T).T, 0), model.kernel, kept * once)

        reach = model.reach(factor) + jnp.where(periodic, bounds.width, 0)
        return over_images(of_image, bounds, image_counts(bounds, reach)) * spoil

    return chunks.each(of_box, boxes)


def _within(sides: Array, bounds: Bounds) -> Array:
    """The part inside the bounds. An arc starts within its period, and runs up from there."""
    ends = jnp.stack([bounds.low, bounds.high])
    clipped = jnp.clip(sides, ends[:1], ends[1:])
    if not bounds.periodic:
        return clipped
    circular = bounds.is_periodic
    low, high = jnp.where(circular[None], jnp.where(jnp.isinf(sides), ends, sides), 0)
    period = jnp.where(circular, bounds.width, 1)
    length = jnp.where(high < low, (high - low) % period, high - low)
    start = bounds.wrap(low[:, None])[:, 0]
    arc = jnp.stack([start, start + jnp.where(length > period, period, length)])
    return jnp.where(circular[None], arc, clipped)


def _standard(gap: Array, sd: Array) -> Array:
    far = jnp.abs(gap) > _TAIL * sd
    return jnp.where(far, jnp.sign(gap) * _TAIL, divide(jnp.where(far, 0, gap), sd))


def _folded(sides: Array, x: Array, sd: Array, bounds: Bounds) -> Array:
    """(d, n): the mass of each row's folded Gaussian, between the sides of each column."""
    sd = jnp.minimum(sd, _FLAT * bounds.width[:, None])
    below, above = image_counts(
        bounds, _IMAGES * jnp.where(jnp.isinf(bounds.width), 1, bounds.width)
    )

    def of_image(number: Array) -> Array:
        j = jnp.full((len(x), 1), number, x.dtype)
        image = Image(*bounds.each_column(lambda column: column.image(j)))
        a, b = (_standard(end[:, None] - x, sd) for end in image(sides.T).T)
        exists = (j >= -below[:, None]) & (j <= above[:, None])
        return jnp.where(exists, image.sign * GAUSSIAN.between(a, b), 0)

    return chunks.total(of_image, jnp.arange(-_IMAGES, _IMAGES + 1))


def _unfolded(kernels: _Kernels, sides: Array, kernel: Kernel, kept: Array) -> Array:
    """Σ wᵢ keptᵢ P(box), for kernels on the whole line. On an atom, the box is taken as open."""
    x, w, scales, factor, on_atoms, shared = kernels
    sd = deviations(factor)
    a, b = (_standard(side[:, None] - x, sd[:, None] * scales[None]) for side in sides)
    a, b = jnp.where(on_atoms, -_TAIL, a), jnp.where(on_atoms, _TAIL, b)
    if factor.ndim == 1 or len(x) == 1:
        return (w * kept * kernel.between(a, b).prod(0)).sum()
    # The tightest sides go first, so that the points fall where a small probability is decided.
    order = jnp.argsort(stop_gradient(dot(GAUSSIAN.between(a, b), w)))
    a, b, root = a[order], b[order], triangular_root(divide(factor, sd[:, None])[order])
    # Rounding down by a little keeps equal weights from straddling a whole number.
    counts = jnp.floor(0.999 * shared * jnp.nan_to_num(stop_gradient(w))).astype(jnp.int32)
    counts = jnp.where(w == 0, 0, counts + _POINTS_PER_ROW)
    ends, mass = jnp.cumsum(counts), w * kept / jnp.maximum(counts, 1).astype(w.dtype)

    def of_chunk(first: Array) -> Array:
        number = first + jnp.arange(_CHUNK, dtype=jnp.int32)
        row = jnp.minimum(jnp.searchsorted(ends, number, side="right"), len(w) - 1)
        values = _separated(a[:, row], b[:, row], root, _cube(number, len(x), w.dtype))
        return jnp.where(number < ends[-1], mass[row] * values, 0).sum()

    total = shared + _POINTS_PER_ROW * len(w)
    return chunks.total(of_chunk, jnp.arange(0, total, _CHUNK, dtype=jnp.int32))


def _separated(a: Array, b: Array, root: Array, cube: Array) -> Array:
    """Genz's integrand for P(a < root·Z < b): each Z is drawn within what the earlier allow."""
    limits = jnp.finfo(a.dtype)

    def axis(state: tuple[Array, Array], inputs: Any) -> tuple[tuple[Array, Array], None]:
        (product, shift), (k, a, b, u, sd, column) = state, inputs
        a, b = (a - shift[k]) / sd, (b - shift[k]) / sd
        mass, flip = GAUSSIAN.between(a, b), jnp.where(a + b < 0, -1, 1)
        beyond = GAUSSIAN.tail(flip * a) - flip * u * mass
        z = -flip * ndtri(jnp.clip(beyond, math.sqrt(limits.tiny), 1 - limits.eps))
        return (product * mass, shift + column[:, None] * z[None]), None

    axes = jnp.arange(len(a)), a, b, cube, diagonal(root), strictly_lower(root).T
    return jax.lax.scan(axis, (jnp.ones_like(a[0]), jnp.zeros_like(a)), axes)[0][0]


def _cube(number: Array, d: int, dtype: np.dtype) -> Array:
    """Points (d, m) of Richtmyer's sequence, frac(k·√prime), folded so that the integrand wraps."""
    primes = [p for p in range(2, 16 * d) if all(p % q for q in range(2, math.isqrt(p) + 1))][:d]
    steps = (np.sqrt(primes) % 1 * 2**32).astype(np.uint32) | 1
    turns = ((number.astype(jnp.uint32)[None] + 1) * steps[:, None]).astype(dtype) / 2.0**32
    return jnp.abs(2 * turns - 1)


def _shared_points(model: Model) -> int:
    """For each block. Their errors are independent, so several blocks need fewer each."""
    return min(_SHARED_POINTS * 4**model.d, _MOST_SHARED) // (1 if model.blocks is None else 8)
