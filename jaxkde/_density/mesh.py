"""Nodes that show a density's true peak and regions, however narrow its kernel is beside its range.

A regular grid serves if it can be fine enough. Otherwise the nodes gather around the rows, and the
density is summed exactly at each. All are on the working scale, relative to the origin.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from jaxkde._density.evaluate import log_density
from jaxkde._density.extent import MARGIN, default_size
from jaxkde._density.grid import Grid
from jaxkde._density.kernels import kernels_of
from jaxkde._density.model import Model
from jaxkde._density.tabulate import make_grid, place_limits
from jaxkde._inputs.arrays import cast
from jaxkde._inputs.box import BoxLike
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.weights import draw_rows
from jaxkde._kernels import GAUSSIAN
from jaxkde._numerics.factors import FAR, widths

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


def curve(model: Model, limits: BoxLike) -> tuple[np.ndarray, np.ndarray]:
    """Nodes, and the density at each."""
    box = _view(model, limits, MARGIN)
    if size := _regular_size(model, box):
        grid = _grid(model, size, box)
        return np.asarray(grid.axes[0], float), np.asarray(grid.density)
    nodes = _gathered(model, 0, box, MARGIN, _budget(model))
    return nodes, np.exp(_logs(model, nodes[:, None]))


def thinned(model: Model, nodes: np.ndarray, most: int) -> np.ndarray:
    """About so many nodes at most, for one column."""
    return nodes if len(nodes) <= most else _gathered(model, 0, nodes[[0, -1], None], MARGIN, most)


def surface(model: Model, limits: BoxLike, log_levels: np.ndarray) -> Surface:
    """The density of two columns and its contours' levels; in logs, unless a grid can show them."""
    # A compact kernel can give a level of 0, whose contour is the edge of the support.
    lowest = log_levels.min(initial=np.inf, where=np.isfinite(log_levels))
    box = _view(model, limits, MARGIN)
    if size := _regular_size(model, box):
        grid = _grid(model, size, box)
        values = np.asarray(grid.density)
        axes = [np.asarray(axis, float) for axis in grid.axes]
        slope = _log_slope(model, axes)  # It magnifies the grid's errors too.
        floor = _DEEPEST * float((values * np.exp(np.minimum(slope.max() - slope, 700))).max())
        if np.finfo(values.dtype).tiny < floor < np.inf and lowest > math.log(floor):
            return Surface(axes, values, np.maximum(np.exp(log_levels), floor), in_logs=False)

    reach = _reach(model, box, lowest)
    box = _view(model, limits, reach)
    axes = [_gathered(model, k, box, reach, _budget(model)) for k in range(2)]
    logs = _logs(model, np.stack(np.meshgrid(*axes, indexing="ij"), -1))
    edge = min(lowest, logs.max() + math.log(_DEEPEST)) - 1
    logs = np.where(np.isfinite(logs), logs, edge - 1)
    return Surface(axes, logs, np.maximum(log_levels, edge), in_logs=True)


def around_region(model: Model, log_level: float) -> np.ndarray:
    """For one column, nodes that reach past the region above this level, and resolve its pieces."""
    box, reach = _whole(model, log_level)
    return _gathered(model, 0, box, reach, _budget(model))


def surface_of_region(model: Model, log_level: float) -> Surface:
    return surface(model, tuple(_whole(model, log_level)[0]), np.array([log_level]))


def _whole(model: Model, log_level: float) -> tuple[np.ndarray, float]:
    """Limits that take in every row's kernel down to this level; and its reach, in deviations."""
    x, _, _, sd = kernels_of(model)
    reach = _reach(model, np.stack([x.min(0), x.max(0)]), log_level)
    box = np.stack([(x - reach * sd).min(0), (x + reach * sd).max(0)])
    if model.blocks is not None:  # A deep level may be that of the wide parts.
        blocks = jax.device_get(model.blocks)
        H, middle = blocks.bandwidths(np)[-1].astype(float), blocks.centres[-1].astype(float)
        wide = widths(H, model.d)[1] * np.array([[-1], [1]])
        depth = float(_logs(model, middle[:1] + wide).max()) - log_level
        if depth > -0.5:
            wide = middle[0] + wide * math.sqrt(2 + 2 * min(depth, FAR))
            box = np.stack([np.minimum(box[0], wide[0]), np.maximum(box[1], wide[1])])
    if (bounds := jax.device_get(model.sample.bounds)) is None:
        return box, reach
    ends = np.array([bounds.low, bounds.high], float)
    return np.where(bounds.is_periodic, ends, np.clip(box, *ends)), reach


def _reach(model: Model, box: np.ndarray, log_level: float) -> float:
    """In deviations. A deep level lies many bandwidths from the rows that it surrounds."""
    if model.kernel != GAUSSIAN:
        return max(MARGIN, 1.01 * model.kernel.constants(model.d).reach)
    width = kernels_of(model).sections.min(0)
    log_peak = _log_slope(model, list(box.T)).max() - np.log(math.sqrt(2 * math.pi) * width).sum()
    return max(MARGIN, math.sqrt(2 * np.clip(log_peak - log_level, 0, FAR)))


def own_frame(model: Model) -> Frame:
    return Frame(np.zeros((2, model.d), model.bandwidth.dtype), (model.d,), None)


def _grid(model: Model, size: list[int], box: np.ndarray) -> Grid:
    return make_grid(model, own_frame(model), size, tuple(box))


def _logs(model: Model, points: np.ndarray) -> np.ndarray:
    return np.asarray(log_density(cast(points, model.bandwidth.dtype), model), float)


def _log_slope(model: Model, axes: list[np.ndarray]) -> np.ndarray:
    """The log Jacobian at the nodes on these axes."""
    if (jacobian := jax.device_get(model.jacobian)) is None:
        return np.zeros(())
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"))
    return jacobian.log_at(np, nodes.reshape(len(axes), -1)).reshape(nodes.shape[1:])


def _view(model: Model, limits: BoxLike, reach: float) -> np.ndarray:
    """A grid's limits. Those left to the default also take in any peak among the rows beyond."""
    box = place_limits(model, own_frame(model), limits, reach)
    rows, weights, _, sd = kernels_of(model)
    drawn = np.unique(draw_rows(len(rows), weights, _DRAWS // 4))
    x = rows[drawn]
    if ((x >= box[0]) & (x <= box[1])).all():
        return box
    logs = _logs(model, x)
    is_peak = logs > logs.max() + math.log(_PEAK)
    peaks = x[is_peak].astype(float)
    margin = reach * sd[drawn][is_peak].max(0)
    wider = np.stack(
        [np.fmin(box[0], peaks.min(0) - margin), np.fmax(box[1], peaks.max(0) + margin)]
    )
    if (bounds := model.sample.bounds) is not None:
        wider = np.clip(wider, *jax.device_get((bounds.low, bounds.high)))
    return np.where([[end is None for end in side] for side in limits], wider, box)


def _regular_size(model: Model, box: np.ndarray) -> list[int] | None:
    """The size of a grid that is fine enough, if it is not too large."""
    d = box.shape[1]
    width = kernels_of(model).sections.min(0)
    sizes = np.maximum(
        2 ** np.ceil(np.log2((box[1] - box[0]) / (_STEP[d] * width))), default_size(d)
    )
    return sizes.astype(int).tolist() if sizes.max() <= _MOST_NODES[d] else None


def _budget(model: Model) -> int:
    n, d = model.sample.rows.shape
    return int(np.clip((_PAIRS / n) ** (1 / d), _FEWEST_NODES[d], _MOST_NODES[d]))


def _gathered(model: Model, k: int, box: np.ndarray, reach: float, budget: int) -> np.ndarray:
    """Nodes for column k: some evenly spread, and the rest within `reach` bandwidths of rows."""
    (rows, weights, sections, sd), d, (low, high) = kernels_of(model), model.d, box[:, k]
    x, sections, sd = rows[:, k].astype(float), sections[:, k], sd[:, k]
    near = (x >= low - reach * sd) & (x <= high + reach * sd)
    even = np.linspace(low, high, budget // 4)
    if not near.any():
        return even
    drawn = draw_rows(near.sum(), None if weights is None else weights[near], _DRAWS)
    x, sections, sd = (a[near][drawn, None] for a in (x, sections, sd))
    width = sections.min()

    # Each row asks for the nodes of a fine lattice around it, and for a few further out.
    step, outer = _STEP[d] * width, np.geomspace(MARGIN, reach * 1.1, 4)
    offsets = np.r_[np.linspace(-MARGIN, MARGIN, round(2 * MARGIN / _STEP[d]) + 1), outer, -outer]
    stride = 2 ** np.floor(
        np.log2(sections / width)
    )  # So that kernels of all widths share their nodes.
    wanted = stride * np.round((x + offsets * sd) / (step * stride))
    nodes, asked = np.unique(wanted, return_counts=True)
    inside = (nodes * step > low) & (nodes * step < high)
    return np.union1d(even, step * nodes[inside][_most_wanted(asked[inside], budget - len(even))])


def _most_wanted(asked: np.ndarray, count: int) -> np.ndarray:
    """A mask of about `count` entries. Each has a chance that goes as the root of `asked`."""
    chance = np.sqrt(asked)
    for _ in range(8):  # What the sure entries cannot use is passed on to the others.
        chance = np.minimum(chance * count / max(chance.sum(), 1), 1)
    return np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0) > 0
