"""Nodes that show a density's true peak and regions, however narrow its kernel is beside its range.

A regular grid serves if it can be fine enough. Otherwise the nodes gather around the rows, and the
density is summed exactly at each. Every `KDE` here is about its own origin.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxkde._density.extent import MARGIN, default_size
from jaxkde._density.tabulate import place_limits
from jaxkde._inputs.box import BoxLike
from jaxkde._inputs.weights import draw_rows
from jaxkde._kde import KDE
from jaxkde._numerics.factors import widths

# For one and two columns: the step between nodes that is wanted, in bandwidths; and the fewest and
# the most nodes on an axis.
_STEP, _FEWEST_NODES, _MOST_NODES = {1: 0.25, 2: 0.5}, {1: 4096, 2: 256}, {1: 2**16, 2: 1024}
_PAIRS = 2**31  # Between those, as many nodes as make this many exact terms.
# A grid's error is small only beside its peak, so it cannot draw a contour below this share of it.
_DEEPEST = 1e-4
_PEAK = 0.5  # A far cluster is shown if it has this share of the greatest density.
_DRAWS = 4096


class Surface(NamedTuple):
    axes: list[np.ndarray]
    values: np.ndarray
    levels: np.ndarray
    in_logs: bool


def curve(kde: KDE, limits: BoxLike) -> tuple[np.ndarray, np.ndarray]:
    """Nodes, and the density at each."""
    box = _view(kde, limits, MARGIN)
    if size := _regular_size(kde, box):
        grid = kde.grid(size, tuple(box))
        return np.asarray(grid.axes[0], float), np.asarray(grid.density)
    nodes = _gathered(kde, 0, box, MARGIN, _budget(kde))
    return nodes, np.asarray(kde.pdf(nodes.reshape(-1, *kde._frame.event_shape)))


def thinned(kde: KDE, nodes: np.ndarray, most: int) -> np.ndarray:
    """About so many nodes at most, for one column."""
    return nodes if len(nodes) <= most else _gathered(kde, 0, nodes[[0, -1], None], MARGIN, most)


def surface(kde: KDE, limits: BoxLike, log_levels: np.ndarray) -> Surface:
    """The density of two columns and its contours' levels; in logs, unless a grid can show them."""
    model = kde._model
    # A compact kernel can give a level of 0, whose contour is the edge of the support.
    lowest = log_levels.min(initial=np.inf, where=np.isfinite(log_levels))
    box = _view(kde, limits, MARGIN)
    if size := _regular_size(kde, box):
        grid = kde.grid(size, tuple(box))
        values = np.asarray(grid.density)
        axes = [np.asarray(axis, float) for axis in grid.axes]
        slope = _log_slope(kde, axes)  # It magnifies the grid's errors too.
        floor = _DEEPEST * float((values * np.exp(np.minimum(slope.max() - slope, 700))).max())
        if np.finfo(values.dtype).tiny < floor < np.inf and lowest > math.log(floor):
            return Surface(axes, values, np.maximum(np.exp(log_levels), floor), in_logs=False)

    # A deep contour lies many bandwidths from the rows that it surrounds.
    width, sd = widths(np.asarray(model.bandwidth, float), 2)
    log_peak = -math.log(2 * math.pi) - math.log(width[0]) - math.log(sd[1])
    log_peak += _log_slope(kde, list(box.T)).max() - 2 * math.log(_scales(kde).min())
    reach = max(MARGIN, math.sqrt(2 * max(log_peak - lowest, 0)))
    box = _view(kde, limits, reach)
    axes = [_gathered(kde, k, box, reach, _budget(kde)) for k in range(2)]
    logs = np.asarray(kde.logpdf(np.stack(np.meshgrid(*axes, indexing="ij"), -1)), float)
    edge = min(lowest, logs.max() + math.log(_DEEPEST)) - 1
    logs = np.where(np.isfinite(logs), logs, edge - 1)
    return Surface(axes, logs, np.maximum(log_levels, edge), in_logs=True)


def _log_slope(kde: KDE, axes: list[np.ndarray]) -> np.ndarray:
    """The log Jacobian at the nodes on these axes."""
    if (jacobian := jax.device_get(kde._model.jacobian)) is None:
        return np.zeros(())
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"))
    return jacobian.log_at(np, nodes.reshape(len(axes), -1)).reshape(nodes.shape[1:])


def _view(kde: KDE, limits: BoxLike, reach: float) -> np.ndarray:
    """A grid's limits. Those left to the default also take in any peak among the rows beyond."""
    model, box = kde._model, place_limits(kde._model, kde._frame, limits, reach)
    rows, weights = jax.device_get((model.sample.rows, model.sample.weights))
    drawn = np.unique(draw_rows(len(rows), weights, _DRAWS // 4))
    x = rows[drawn]
    if ((x >= box[0]) & (x <= box[1])).all():
        return box
    logs = np.asarray(kde.logpdf(x.reshape(-1, *kde._frame.event_shape)))
    is_peak = logs > logs.max() + math.log(_PEAK)
    peaks = x[is_peak].astype(float)
    sd = widths(np.asarray(model.bandwidth, float), model.d)[1]
    margin = reach * sd * _scales(kde)[drawn][is_peak].max()
    wider = np.stack(
        [np.fmin(box[0], peaks.min(0) - margin), np.fmax(box[1], peaks.max(0) + margin)]
    )
    if (bounds := model.sample.bounds) is not None:
        wider = np.clip(wider, *jax.device_get((bounds.low, bounds.high)))
    return np.where([[end is None for end in side] for side in limits], wider, box)


def _regular_size(kde: KDE, box: np.ndarray) -> list[int] | None:
    """The size of a grid that is fine enough, if it is not too large."""
    d = box.shape[1]
    width = widths(np.asarray(kde.bandwidth, float), d)[0] * _scales(kde).min()
    sizes = np.maximum(
        2 ** np.ceil(np.log2((box[1] - box[0]) / (_STEP[d] * width))), default_size(d)
    )
    most = _MOST_NODES[d] if kde._model.suits_a_lattice else _budget(kde)
    return sizes.astype(int).tolist() if sizes.max() <= most else None


def _scales(kde: KDE) -> np.ndarray:
    model = kde._model
    scales = 1.0 if model.scales is None else model.scales * model.typical_scale
    return np.broadcast_to(np.asarray(scales, float), len(model.sample.rows))


def _budget(kde: KDE) -> int:
    n, d = kde._model.sample.rows.shape
    return int(np.clip((_PAIRS / n) ** (1 / d), _FEWEST_NODES[d], _MOST_NODES[d]))


def _gathered(kde: KDE, k: int, box: np.ndarray, reach: float, budget: int) -> np.ndarray:
    """Nodes for column k: some evenly spread, and the rest within `reach` bandwidths of rows."""
    rows, weights = jax.device_get((kde._model.sample.rows, kde._model.sample.weights))
    d, (low, high) = rows.shape[1], box[:, k]
    width, sd = (part[k] for part in widths(np.asarray(kde.bandwidth, float), d))
    x, scales = rows[:, k].astype(float), _scales(kde)
    near = (x >= low - reach * sd * scales) & (x <= high + reach * sd * scales)
    near &= weights is None or weights > 0
    even = np.linspace(low, high, budget // 4)
    if not near.any():
        return even
    drawn = draw_rows(near.sum(), None if weights is None else weights[near], _DRAWS)
    x, scales = x[near][drawn, None], scales[near][drawn, None]

    # Each row asks for the nodes of a fine lattice around it, and for a few further out.
    step, outer = _STEP[d] * width, np.geomspace(MARGIN, reach * 1.1, 4)
    offsets = np.r_[np.linspace(-MARGIN, MARGIN, round(2 * MARGIN / _STEP[d]) + 1), outer, -outer]
    stride = 2 ** np.floor(np.log2(scales))  # So that rows of all scales share their nodes.
    wanted = stride * np.round((x + offsets * sd * scales) / (step * stride))
    nodes, asked = np.unique(wanted, return_counts=True)
    inside = (nodes * step > low) & (nodes * step < high)
    return np.union1d(even, step * nodes[inside][_most_wanted(asked[inside], budget - len(even))])


def _most_wanted(asked: np.ndarray, count: int) -> np.ndarray:
    """A mask of about `count` entries. Each has a chance that goes as the root of `asked`."""
    chance = np.sqrt(asked)
    for _ in range(8):  # What the sure entries cannot use is passed on to the others.
        chance = np.minimum(chance * count / max(chance.sum(), 1), 1)
    return np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0) > 0
