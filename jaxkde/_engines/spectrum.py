"""The sums of `Pairs` by FFT, for d ≤ 3: bin the rows once, then sum over frequencies.

The lattice is laid out in the frame of a bandwidth, so its cells are always fine enough, at any
correlation and whatever the outliers. Rows beyond it wrap around. That creates false pairs, a
whole period apart, whose effect is a constant plus a noise that changes with the lattice's period
and its rotation.
"""

import itertools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.bounds import Bounds
from jaxkde._engines.interface import Rows
from jaxkde._lattice import binning
from jaxkde._numerics.factors import FAR, as_matrix, is_wider, log_det, whiten
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.linalg import diagonal, dot, fusible_dot
from jaxkde._numerics.rows import common_offset, extent, over_rows

MOST_DIMENSIONS = 3
_ORDER = 3  # Linear binning would make the gradient in the data jump from cell to cell.
# `Binned.overlap` widens its lattice by this factor, up to this many times.
_WIDENING, _LEVELS = 6.0, 10
_ANGLES = 0.608, 0.745, 0.961  # In each plane, for each attempt. No small multiple is square on.


class Design(NamedTuple):
    size: int  # Nodes on each axis.
    cells: float  # Cells to a standard deviation of the kernel, when the lattice is laid out,
    fewest: float  # and the fewest at which it is still accurate.


DESIGNS = {1: Design(2**16, 16, 4), 2: Design(768, 4, 2.4), 3: Design(128, 2.6, 1.6)}


class Spectrum(NamedTuple):
    """The rows' periodogram, which is the FFT engine's `View`."""

    power: Array  # The part of |Σ w exp(iω·x)|² from distinct pairs, at an `rfftn`'s frequencies,
    own: Array  # and the part from own pairs.
    frame: Array  # A cell's edges, as a factor.
    turn: Array  # The rotation of the lattice within that frame.
    centre: Array  # The factor that the lattice was laid out for.
    wrapped: Array  # The mass that lies beyond one period.

    def resolves(self, factor: Array) -> Array:
        fewest = DESIGNS[len(factor)].fewest
        return is_wider(factor, fewest * self.frame) & is_wider(4 * self.centre, factor)

    def overlap(self, factor: Array, beta: Array) -> tuple[Array, Array]:
        kernel = jnp.exp(-self._whitened(factor)[2] / 2)
        terms = kernel * (self.own * kernel + self.power * (kernel - beta))
        return (4 * math.pi) ** (len(factor) / 2) * self._integrate(terms), diagonal(self.frame)

    def affinity(self, factor: Array) -> Array:
        return self._integrate(self.power * self._gaussian(factor)[0])

    def laplacian_cubed(self, factor: Array) -> Array:
        kernel, _, radius = self._gaussian(factor)
        return -self._integrate((self.power + self.own) * kernel * radius**3)

    def curvature(self, factor: Array, entries: tuple[np.ndarray, np.ndarray]) -> Array:
        kernel, omega, _ = self._gaussian(factor)
        features = jnp.stack([omega[a] * omega[b] for a, b in zip(*entries, strict=True)])
        weighted = features * ((self.power + self.own) * kernel * self._measure())[None]
        return dot(weighted.reshape(len(features), -1), features.reshape(len(features), -1).T)

    def gradient_noise(self, factor: Array) -> float:
        return 0.0  # Rows are rounded once, when they are binned.

    def _whitened(self, factor: Array) -> tuple[Array, list[Array], Array]:
        """The factor M in cells, the coordinates of Mᵀω, and |Mᵀω|²."""
        shape, d = whiten(self.frame, as_matrix(factor)), len(factor)
        axes = binning.frequencies(d, DESIGNS[d].size, shape.dtype)
        turned = dot(self.turn, shape)
        omega = [sum((turned[b, a] * axes[b] for b in range(d)), 0 * self.power) for a in range(d)]
        return shape, omega, jax.tree.reduce(jnp.add, [o**2 for o in omega])

    def _gaussian(self, factor: Array) -> tuple[Array, list[Array], Array]:
        """The transform of exp(−|u|²/2), with Mᵀω and |Mᵀω|²."""
        shape, omega, radius = self._whitened(factor)
        volume = jnp.exp(log_det(math.sqrt(2 * math.pi) * shape))
        return volume * jnp.exp(-radius / 2), omega, radius

    def _measure(self) -> np.ndarray:
        d = self.power.ndim
        size = DESIGNS[d].size
        mirrored = np.r_[1, np.full(size // 2 - 1, 2), 1]  # An `rfftn` keeps one of each ±ω.
        return (mirrored / size**d).astype(self.power.dtype).reshape(*[1] * (d - 1), -1)

    def _integrate(self, terms: Array) -> Array:
        return (terms * self._measure()).sum()


class Binned(NamedTuple):
    """The FFT `Engine`. Each bounded column must be uncorrelated with the rest in H."""

    rows: Rows

    def near(self, factor: Array, attempt: Array | int = 0) -> Spectrum:
        x, w, bounds, own = self.rows[:4]
        d, size = len(x), DESIGNS[len(x)].size
        centre, attempt = stop_gradient(as_matrix(factor)), jnp.asarray(attempt, factor.dtype)
        stretch = 1.2 ** (attempt * 0.618034 % 1)  # The golden ratio spreads the attempts out.
        frame, origin = centre * stretch / DESIGNS[d].cells, common_offset(x, w)
        mean = origin + over_rows(lambda x, w, origin: dot(x - origin, w), x, w, origin)[:, None]
        half = jnp.full_like(mean, 0.47 * size)
        if bounds is not None:
            frame, mirror, mirrored = _fit_between(bounds, x, w, centre, frame, attempt)
            origin, mean = (
                jnp.where(mirrored[:, None], mirror[:, None], y) for y in (origin, mean)
            )
            half = jnp.where(mirrored[:, None], 0.501 * size, half)

        def chunk(x: Array, w: Array, shared: tuple[Array, ...]) -> tuple[Array, Array]:
            frame, turn, origin, middle, half = shared
            position = fusible_dot(turn, jnp.clip(whiten(frame, x - origin), -FAR, FAR))
            beyond = (jnp.abs(position - middle) > half).any(0)
            return binning.deposit(position, w, size, _ORDER), jnp.where(beyond, w, 0).sum()

        turn = _rotation(d, attempt * (bounds is None))  # A mirror must stay on an axis.
        shared = frame, turn, origin, dot(turn, whiten(frame, mean - origin)), half
        mass, wrapped = over_rows(chunk, x, w, shared, binning.overhead(d, size, _ORDER))
        mass, omega = binning.wrap(mass, size), binning.frequencies(d, size, x.dtype)
        for k in bounds.reflected if bounds else ():
            mass, echo = _reflect(mass, k, omega[k], mirrored[k])
            own *= 1 + echo
        transform = jnp.fft.rfftn(mass)
        # Binned, a row's pair with itself is the autocorrelation of the quadratic spline.
        itself = math.prod(jnp.asarray((33 + 26 * np.cos(o) + np.cos(2 * o)) / 60) for o in omega)
        power = transform.real**2 + transform.imag**2 - own * itself
        power /= binning.blur(omega, 2 * _ORDER)
        return Spectrum(power, own, frame, turn, centre, stop_gradient(wrapped))

    def overlap(self, factor: Array, beta: Array) -> tuple[Array, Array]:
        """False pairs add the same to the overlap at any bandwidth. So while they matter, a lattice
        gives only the change up to a wider bandwidth, and a wider lattice takes over from there.
        """
        d, scale = len(factor), stop_gradient(diagonal(factor))

        def widen(total: Array, level: Array) -> tuple[Array, Array]:
            here = _WIDENING**level * factor
            spectrum = self.near(here, level)
            both = jnp.stack([here, _WIDENING * here])
            sizes, unit = jax.lax.map(lambda factor: spectrum.overlap(factor, beta), both)
            to_scale = jnp.prod(scale / unit[0])
            false = 2 * spectrum.wrapped * (math.sqrt(4 * math.pi) / DESIGNS[d].size) ** d
            more = false * to_scale > 1e-5 * jnp.abs(total + sizes[0] * to_scale)
            return total + (sizes[0] - jnp.where(more, sizes[1], 0)) * to_scale, more

        def step(state: tuple[Array, Array], level: Array) -> tuple[tuple[Array, Array], None]:
            return cond_any(state[1], lambda: widen(state[0], level), state), None

        start, levels = (
            (jnp.zeros_like(beta), jnp.array(True)),
            jnp.arange(_LEVELS, dtype=beta.dtype),
        )
        return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), start, levels)[0][0], scale


def _rotation(d: int, attempt: Array) -> Array:
    """None at first. Heavy tails run along the axes, and would wrap onto themselves every time."""
    turn = jnp.eye(d, dtype=attempt.dtype)
    for (a, b), angle in zip(itertools.combinations(range(d), 2), _ANGLES, strict=False):
        cos, sin = jnp.cos(attempt * angle), jnp.sin(attempt * angle)
        turn = (
            turn.at[a].set(cos * turn[a] - sin * turn[b]).at[b].set(sin * turn[a] + cos * turn[b])
        )
    return turn


def _fit_between(
    bounds: Bounds, x: Array, w: Array, factor: Array, frame: Array, attempt: Array
) -> tuple[Array, Array, Array]:
    """The frame, a bound on each axis to reflect about, and whether any kernel reaches one.

    Between two bounds a period must divide twice the width, so that one reflection makes both. On
    a periodic axis it must divide the width, and the middle stands in for the bound.
    """
    least, most = extent(x, w)
    reach = 24 * diagonal(factor)
    low, high = least - bounds.low < reach, bounds.high - most < reach
    meet = (least - bounds.low) + (bounds.high - most) < reach
    low, high = (jnp.where(bounds.is_periodic, meet, side) for side in (low, high))
    period = DESIGNS[len(x)].size * diagonal(frame)
    double = 2 * jnp.where(low & high, bounds.diameter, period / 2)
    turns = jnp.ceil(stop_gradient(double / period) - 1e-4)
    turns = jnp.where(turns > 1, turns + attempt % 3, 1)
    mirror = jnp.where(low, bounds.low, jnp.where(high, bounds.high, 0))
    mirror += jnp.where(bounds.is_periodic & low, bounds.diameter, 0)
    return frame * (double / (turns * period))[:, None], mirror, low | high


def _reflect(mass: Array, axis: int, omega: np.ndarray, active: Array) -> tuple[Array, Array]:
    """The mass with its mirror image about position 0, and the mean of cos 2ωx along this axis.

    The latter is the transform of a row's pair with its own image.
    """
    size = len(mass)
    margin = mass.sum(tuple(k for k in range(mass.ndim) if k != axis))
    cosines = jnp.fft.fft(margin / margin.sum()).real
    doubled = np.rint(omega * size / np.pi).astype(int) % size
    echo = jnp.where(active & (np.abs(omega) < np.pi / 2), cosines[doubled], 0)
    both = (mass + jnp.roll(jnp.flip(mass, axis), 1, axis)) / math.sqrt(2)
    return jnp.where(active, both, mass), echo
