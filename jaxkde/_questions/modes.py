"""The local maxima of a density, by gradient ascent from the rows. It runs eagerly, on the host."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxkde._density.auto import tolerance
from jaxkde._density.evaluate import ask
from jaxkde._density.kernels import kernels_of
from jaxkde._density.model import Model
from jaxkde._density.pdf import LOG_AND_SLOPE
from jaxkde._inputs.arrays import cast, to_device
from jaxkde._inputs.frame import Frame
from jaxkde._numerics.factors import widths
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric

_MOST_STARTS, _MOST_STEPS = 4096, 500
# In widths of the kernel that a climb starts from: the side of the cells that share a start; the
# longest step, which must not cross a valley; one that ends a climb; and a gap that joins two.
_CELL, _LONGEST, _SHORTEST, _JOINED = 0.25, 0.25, 1e-4, 1 / 32
# Where a valley is looked for, as shares of the way to a higher peak.
_ALONG = (0.01, 0.03, 0.07, 0.15, 0.3, 0.5, 0.7, 0.85)
_FREE_PAIRS = 2**22


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Modes:
    """The peaks of a density, highest first.

    Attributes:
        locations: Shape (k,) for (n,) data, and (k, d) for (n, d) data.
        density: The density at each, shape (k,).
    """

    locations: Numeric
    density: Array


class _Landscape:
    """The log density over whitened points (m, d), in float64."""

    def __init__(self, model: Model) -> None:
        H = np.asarray(model.bandwidth, float)
        self.root = np.linalg.cholesky(H) if H.ndim == 2 else np.diag(np.broadcast_to(H, model.d))
        self.model, self.inverse = model, np.linalg.inv(self.root)
        bounds = jax.device_get(model.sample.bounds)
        self.periods = np.zeros(model.d)
        self.low, self.high = self.periods - np.inf, self.periods + np.inf
        if bounds is not None:
            circular = bounds.is_periodic
            self.periods = np.where(circular, bounds.high.astype(float) - bounds.low, 0)
            self.low = np.where(circular, -np.inf, bounds.low)
            self.high = np.where(circular, np.inf, bounds.high)

    def place(self, u: np.ndarray) -> np.ndarray:
        return np.clip(u @ self.root.T, self.low, self.high)

    def whiten(self, x: np.ndarray) -> np.ndarray:
        return x @ self.inverse.T

    def shorter_way(self, gap: np.ndarray) -> np.ndarray:
        if not self.periods.any():
            return gap
        x = gap @ self.root.T
        return self.whiten(x - self.periods * np.round(x / np.where(self.periods, self.periods, 1)))

    def at(self, u: np.ndarray, method: str = "exact") -> tuple[np.ndarray, np.ndarray]:
        # The number of points falls as climbs end. A few sizes keep that from compiling each time.
        least = min(_FREE_PAIRS // len(self.model.sample.rows), _MOST_STARTS // 4)
        size = 4 ** math.ceil(math.log(max(len(u), least, 2), 4))
        points = cast(np.resize(self.place(u), (size, u.shape[1])), self.model.bandwidth.dtype)
        both = np.array(ask(LOG_AND_SLOPE, points, self.model, method), float)[: len(u)]
        return both[:, 0], both[:, 1:] @ self.root


def find_modes(model: Model, frame: Frame) -> Modes:
    land = _Landscape(model)
    u, scales = _starts(land)
    # Most climbs join others on the way up. A lattice takes them that far, but is too rough to end.
    if error := tolerance(model, len(u)):
        u, _, scales = _climb(land, u, scales, error)
    u, logs, _ = _climb(land, u, scales)
    order = np.argsort(-logs, kind="stable")
    u, logs = u[order], logs[order]
    peaks = _stand_apart(land, u, logs)
    x = land.place(u[peaks])
    if (bounds := model.sample.bounds) is not None:
        low = np.where(land.periods, np.asarray(bounds.low), 0)
        x = np.where(land.periods, low + (x - low) % np.where(land.periods, land.periods, 1), x)
    dtype = model.bandwidth.dtype
    return Modes(frame.read_back(cast(x, dtype)), to_device(cast(np.exp(logs[peaks]), dtype)))


def _starts(land: _Landscape) -> tuple[np.ndarray, np.ndarray]:
    """A centre from each of the heaviest cells, and its kernel's width over the one H's."""
    x, w, sections, _ = kernels_of(land.model)
    one = widths(np.asarray(land.model.bandwidth, float), land.model.d)[0]
    u, scales = land.whiten(x.astype(float)), (sections / one).min(1)
    first, cell = _cells(u, scales, _CELL)
    heaviest = first[np.argsort(-np.bincount(cell, w), kind="stable")[:_MOST_STARTS]]
    # A row may lie exactly in a valley or on a saddle, where there is no slope to climb.
    nudge = _JOINED * np.random.default_rng(0).uniform(-1, 1, (len(heaviest), u.shape[1]))
    return land.whiten(land.place(u[heaviest] + scales[heaviest, None] * nudge)), scales[heaviest]


def _cells(u: np.ndarray, scales: np.ndarray, side: float) -> Any:
    """A point in each occupied cell, and each point's cell. Cells grow with the scale."""
    octave = np.floor(np.log2(scales))[:, None]
    keys = np.ascontiguousarray(np.c_[octave, np.floor(u / (side * 2**octave))] + 0.0)  # −0 is 0.
    return np.unique(keys.view(f"V{keys[0].nbytes}")[:, 0], True, True)[1:]


def _climb(
    land: _Landscape, u: np.ndarray, scales: np.ndarray, error: float = 0.0
) -> tuple[np.ndarray, ...]:
    """The first step is mean shift's. Later ones get their length from a secant of the slope.

    With an `error`, it takes sums from a lattice, and stops once that is no longer faster.
    """
    method = "auto" if error else "exact"
    (logs, slope), rate = land.at(u, method), scales**2
    climbing, joined = np.isfinite(logs), np.zeros(len(u), bool)
    noise = 8 * float(np.finfo(land.model.bandwidth.dtype).eps)
    for _ in range(_MOST_STEPS):
        if len(k := np.flatnonzero(climbing)) == 0 or (error and not tolerance(land.model, len(k))):
            break
        steepness = np.maximum(np.linalg.norm(slope[k], axis=1), 1e-100)
        rate[k] = np.minimum(rate[k], _LONGEST * scales[k] / steepness)
        trial = land.whiten(land.place(u[k] + rate[k, None] * slope[k]))
        step, (new_logs, new_slope) = trial - u[k], land.at(trial, method)
        squared, bend = (step**2).sum(1), (step * (slope[k] - new_slope)).sum(1)
        better = new_logs >= logs[k] - noise * (1 + np.abs(logs[k])) - error
        secant = np.minimum(squared / np.maximum(bend, 1e-100), 4 * rate[k])
        rate[k] = np.where(better, secant, rate[k] / 4)
        moved = k[better]
        u[moved], logs[moved], slope[moved] = trial[better], new_logs[better], new_slope[better]
        # A wide kernel's climb may reach a narrow peak.
        scales[k] = np.where(better, scales[k], np.minimum(scales[k], np.sqrt(squared)))
        climbing[k] = np.sqrt(squared) > _SHORTEST * scales[k]
        others = np.delete(k, _cells(u[k], scales[k], _JOINED)[0])
        climbing[others], joined[others] = False, True
    found = ~joined & np.isfinite(logs)
    return u[found], logs[found], scales[found]


def _stand_apart(land: _Landscape, u: np.ndarray, logs: np.ndarray) -> np.ndarray:
    """Which of these points, highest first, have a valley between them and the nearest higher."""
    ways = np.zeros_like(u)
    for k in range(1, len(u)):
        gaps = land.shorter_way(u[:k] - u[k])
        ways[k] = gaps[(gaps**2).sum(1).argmin()]
    path = u[:, None] + np.array(_ALONG)[None, :, None] * ways[:, None]
    lowest = land.at(path.reshape(-1, u.shape[1]))[0].reshape(len(u), -1).min(1)
    noise = 32 * float(np.finfo(land.model.bandwidth.dtype).eps) * (1 + np.abs(logs))
    return (lowest < logs - noise) | (np.arange(len(u)) == 0)
