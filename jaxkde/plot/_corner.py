"""The corner plot: every column, and every pair of columns."""

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxkde._density.tabulate import read_limits
from jaxkde._fit import refit
from jaxkde._inputs.box import BoxLike
from jaxkde._kde import KDE
from jaxkde.plot._axes import set_label
from jaxkde.plot._density import TWO_REGIONS, Estimates, draw, open_sides, read_layers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANEL = 2.0  # Inches.
_UNSEEN = 0.001  # The share of a column's mass that may lie beyond each end of its axis.
_MARGIN, _PEAK = 0.04, 0.02  # Shares of the range, and of the greatest density.


def corner(
    kde: Estimates,
    ax: Any = None,
    *,
    labels: Sequence[str] | None = None,
    band: bool = False,
    level: float = 0.95,
    probs: Sequence[float] = TWO_REGIONS,
    rug: bool = False,
    limits: BoxLike = None,
    **style: Any,
) -> np.ndarray:
    """Each column's density on the diagonal, and each pair's contours below it.

    Where an estimate's bandwidth was selected, each panel selects its own, since a width that suits
    all the columns together can be far too narrow for one. Otherwise panels are its marginals.

    `ax` and the result are a (d, d) array of axes; by default they fill a new figure. Other
    keywords are as for `density`.
    """
    layers = read_layers(kde, labels, style)
    names = layers[0][0]._frame.names
    d = len(names)
    ax = _new_axes(d) if ax is None else ax
    if np.shape(ax) != (d, d):
        raise ValueError(f"ax must be a ({d}, {d}) array of axes, not shape {np.shape(ax)}.")
    ax, lower = np.asarray(ax), list(zip(*np.tril_indices(d), strict=True))
    for one, own in layers:
        box = _in_users_units(limits, one)
        for row, column in lower:
            dims = sorted({int(column), int(row)})
            part, sides = _panel(one, dims), open_sides(box[:, dims])
            draw(part, ax[row, column], band and row == column, level, probs, rug, sides, own)
    views = [_view(ax[k, k], box[:, k]) for k in range(d)]
    for (row, column), panel in np.ndenumerate(ax):
        if column > row:
            panel.set_axis_off()
            continue
        panel.set_xlim(views[column])
        panel.set_ylim(*(0, None) if row == column else views[row], auto=row == column)
        set_label(panel.xaxis, names[column] if row == d - 1 else "")
        set_label(panel.yaxis, "" if column else names[row] if row else "density")
    entries = {
        text: handle
        for panel in ax[:2, 0]
        for handle, text in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    if entries:
        place = "center" if d > 1 else "best"
        ax[0, min(d - 1, 1)].legend(entries.values(), entries.keys(), loc=place, frameon=False)
    return ax


def _new_axes(d: int) -> np.ndarray:
    import matplotlib.pyplot as plt
    from matplotlib.ticker import MaxNLocator

    figure = plt.figure(figsize=(0.8 + _PANEL * d, 0.6 + _PANEL * d), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.02, h_pad=0.02, wspace=0, hspace=0)  # type: ignore[union-attr, call-arg]
    ax = figure.subplots(d, d, sharex="col", squeeze=False)
    for (row, column), panel in np.ndenumerate(ax):
        panel.tick_params(which="both", direction="in", labelleft=column == 0 and row > 0)
        panel.tick_params(which="both", left=row > column)
        for axis in panel.xaxis, panel.yaxis:  # Few enough that neighbours' labels cannot meet.
            axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], prune="both"))
    return ax


def _panel(kde: KDE, dims: list[int]) -> KDE:
    if len(dims) == kde._model.d:
        return kde
    if kde.selection is not None:
        # A constant or collinear panel has no bandwidth without the fit's own floor or structure.
        with contextlib.suppress(ValueError):
            return refit(kde, dims)
    return kde._marginal(dims)


def _in_users_units(limits: BoxLike, kde: KDE) -> np.ndarray:
    """(2, d), with ±inf for a side that is left open."""
    sides = read_limits(limits, kde._model, kde._frame)[0]
    return np.where(np.isfinite(sides), kde._frame.in_float64(sides), sides)


def _view(diagonal: "Axes", given: np.ndarray) -> tuple[float, float]:
    """The range that holds nearly all of the mass under each of the panel's curves."""
    scale, ends = diagonal.xaxis.get_transform(), []
    for line in diagonal.lines:
        x, y = np.asarray(line.get_data(), float)
        if len(x) == 2:  # An atom's stem.
            ends += [*scale.transform(x[:1])]
        elif (mass := np.r_[0, np.cumsum(np.diff(x) * (y[1:] + y[:-1]))])[-1] > 0:  # Not a rug.
            z, levels = scale.transform(x), [_UNSEEN, 0.025, 0.975, 1 - _UNSEEN]
            low, lower, upper, high = np.interp(levels, mass / mass[-1], z)
            # A heavy tail would leave the bulk a needle. A far peak is still shown.
            fence, visible, first, last = (upper - lower) / 2, z[y > _PEAK * y.max()], z[0], z[-1]
            low = max(low, min(lower - fence, visible[0]))
            high = min(high, max(upper + fence, visible[-1]))
            ends += [
                max(low - _MARGIN * (high - low), first),
                min(high + _MARGIN * (high - low), last),
            ]
    default = (
        scale.inverted().transform(np.array([min(ends), max(ends)]))
        if ends
        else diagonal.get_xlim()
    )
    low, high = np.where(np.isfinite(given), given, default)
    return low, high
