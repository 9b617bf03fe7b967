"""Pictures of a fitted density."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxkde._columns.axes import Log
from jaxkde._density import mesh
from jaxkde._density.kernels import without_spikes
from jaxkde._density.model import Model
from jaxkde._density.tabulate import read_limits
from jaxkde._inputs.box import BoxLike
from jaxkde._inputs.frame import check_single
from jaxkde._inputs.labels import check_columns
from jaxkde._inputs.weights import draw_rows
from jaxkde._kde import KDE
from jaxkde._kernels import GAUSSIAN
from jaxkde.plot._axes import SHADE, alpha_for, current_axes, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Estimates = KDE | Sequence[KDE] | Mapping[str, KDE]

FOUR_REGIONS, TWO_REGIONS = (0.25, 0.5, 0.75, 0.95), (0.68, 0.95)
_MOST_MARKS, _MOST_BAND_NODES = 2000, 2048
# Beyond this a band takes seconds to compute, and is hardly wider than the line.
_MOST_BAND_ROWS = 100_000
_VISIBLE, _MARGIN = 1e-3, 0.05  # Shares of the peak, and of the range.


def density(
    kde: Estimates,
    ax: "Axes | None" = None,
    *,
    labels: Sequence[str] | None = None,
    band: bool | None = None,
    level: float = 0.95,
    probs: Sequence[float] | None = None,
    rug: bool | None = None,
    limits: BoxLike = None,
    **style: Any,
) -> "Axes":
    """For one column, the density and its band. For two, its highest-density contours.

    Args:
        kde: From `jaxkde.fit`. Several overlay: pass a list, or a dict of them by label.
        ax: Where to draw.
        labels: One for each estimate, for the legend.
        band: Whether to shade `kde.band`, which is centred on the debiased estimate. By default,
            for a lone estimate that has one, of up to 100,000 rows and with no transform.
        level: The band's coverage.
        probs: The probability inside each contour. `ax.legend()` lists them. By default 25, 50, 75
            and 95% for a lone estimate, and 68 and 95% for several.
        rug: Whether to mark the rows, or at most 2,000 of them. By default, for a lone estimate.
        limits: As for `KDE.grid`.
        **style: For `Axes.plot` or `Axes.contour`. With several, `colors` has one for each.
    """
    layers = read_layers(kde, labels, style)
    if (d := layers[0][0]._model.d) > 2:
        raise ValueError(
            f"density draws one or two columns, not {d}; use plot.corner, or take a marginal."
        )
    alone, ax = len(layers) == 1, current_axes(ax)
    probs = (FOUR_REGIONS if alone else TWO_REGIONS) if probs is None else probs
    for one, own in layers:
        shaded = d == 1 and (alone and _has_band(one) if band is None else band)
        draw(one, ax, shaded, level, probs, alone if rug is None else rug, limits, own)
    if (shaded or not alone or labels is not None) and ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)
    return ax


def read_layers(
    kdes: Estimates, labels: Sequence[str] | None, style: dict[str, Any]
) -> list[tuple[KDE, dict[str, Any]]]:
    """Each estimate, with its own style."""
    if isinstance(kdes, Mapping):
        labels = list(kdes.keys()) if labels is None else labels
        kdes = list(kdes.values())
    kdes = list(kdes) if isinstance(kdes, list | tuple) and kdes else [kdes]  # type: ignore[list-item]
    for kde in kdes:
        if not isinstance(kde, KDE):
            raise TypeError(f"kde must come from jaxkde.fit(data), not be a {type(kde).__name__}.")
        check_single(kde._frame)
        if kde._model.d != kdes[0]._model.d:
            raise ValueError("estimates must have the same columns to overlay; take marginals.")
        if kde._model.d > 1:
            check_columns(kde.columns, kdes[0].columns, "an overlaid estimate's columns")
    each = {"label": labels}
    if len(kdes) > 1:
        style = dict(style)
        each["color"] = style.pop("colors", None)
    each = {key: values for key, values in each.items() if values is not None}
    for key, values in each.items():
        if isinstance(values, str) or len(values) != len(kdes):  # type: ignore[arg-type]
            raise ValueError(
                f"{key}s must be a list with one for each of the {len(kdes)} estimates."
            )
    return [
        (kde, style | {key: v[k] for key, v in each.items() if v is not None})
        for k, kde in enumerate(kdes)
    ]


def draw(
    kde: KDE,
    ax: "Axes",
    band: bool,
    level: float,
    probs: Sequence[float],
    rug: bool,
    limits: BoxLike,
    style: dict[str, Any],
) -> None:
    """One estimate of one or two columns."""
    if np.size(probs) == 0:
        raise ValueError("probs must hold at least one probability, such as 0.95.")
    model, frame, style = kde._model, kde._frame, dict(style)
    # Nodes are relative to the origin, which is added in float64 so that Unix times can be drawn.
    origin = np.asarray(frame.origin).sum(0, np.float64)
    box = open_sides(read_limits(limits, model, frame)[0])
    for set_scale, axis in zip((ax.set_xscale, ax.set_yscale), frame.axes or (), strict=False):
        if isinstance(axis, Log):
            set_scale("log")
    if model.d == 1:
        model, spikes = without_spikes(model)
        nodes, values = mesh.curve(model, box)
        values = values * (1 - sum(spikes.values()))
        span = _cropped(model, [nodes], values > _VISIBLE * values.max(), box)
        nodes, values = nodes[span], values[span]
        axes = [frame.along(0, nodes + origin)]
        colour = ax.plot(*axes, values, **style)[0].get_color()
        ax.update_datalim([(axes[0][0], 0)])  # Or a flat density would look like a wave.
        for place, share in spikes.items():
            _stem(ax, float(frame.along(0, place + origin)[0]), share, axes[0], colour)
        if band:
            nodes = mesh.thinned(model, nodes, _MOST_BAND_NODES)
            centred = dataclasses.replace(kde, _frame=mesh.own_frame(model))
            shade = centred.band(jax.random.key(0), nodes[:, None], alpha=alpha_for(level))
            name = ", ".join(filter(None, [str(style.get("label", "")), f"{100 * level:g}% band"]))
            x, lower = frame.along(0, nodes + origin), np.maximum(shade.lower, 0)
            ax.fill_between(x, lower, shade.upper, color=colour, label=name, **SHADE)
    else:
        names = [None if "label" in style else f"{100 * p:g}%" for p in np.ravel(probs)]
        surface = mesh.surface(model, box, np.ravel(kde.hdr_levels(probs, log=True)))
        span = _cropped(model, surface.axes, surface.values >= surface.levels.min(), box)
        axes = [frame.along(k, surface.axes[k][span[k]] + origin[k]) for k in range(2)]
        if surface.in_logs and np.ndim(style.get("levels", 0)):
            style["levels"] = np.log(style["levels"])
        named = dict(zip(surface.levels.tolist(), names, strict=True))
        colour = _regions(ax, axes, surface.values[span].T, named, style)
    if rug:
        _rug(ax, kde, origin, axes, colour)
    label(ax, *(frame.columns or [None] * model.d), "density")


def _stem(ax: "Axes", place: float, share: float, curve: np.ndarray, colour: Any) -> None:
    """An atom, as tall a share of the axes as it has. A far one stands at the curve's end."""
    low, high = curve[0], curve[-1]
    is_near = 2 * low - high <= place <= 2 * high - low
    x, text = place, f"{100 * share:.2g}%"
    if not is_near:
        x, text = np.clip(place, low, high), f"{text} at {place:.7g}"
    line = {"color": colour, "linestyle": "-" if is_near else ":", "marker": "o", "markevery": [1]}
    ax.plot([x, x], [0, share], transform=ax.get_xaxis_transform(), scaley=False, **line)
    side = 1 if x < (low + high) / 2 else -1
    beside: dict[str, Any] = {
        "xytext": (6 * side, 0),
        "textcoords": "offset points",
        "ha": "left" if side > 0 else "right",
    }
    ax.annotate(text, (x, share), xycoords=ax.get_xaxis_transform(), va="center", **beside)


def open_sides(box: np.ndarray) -> BoxLike:
    return tuple([end if np.isfinite(end) else None for end in side] for side in box)


def _has_band(kde: KDE) -> bool:
    """Under a transform, the Jacobian can make a band swamp the curve."""
    model = kde._model
    plain = model.kernel == GAUSSIAN and model.sample.bounds is None and model.jacobian is None
    return plain and not without_spikes(model)[1] and len(model.sample.rows) <= _MOST_BAND_ROWS


def _cropped(
    model: Model, axes: list[np.ndarray], shown: np.ndarray, box: BoxLike
) -> tuple[slice, ...]:
    """The nodes around the rows and what is `shown`. Wide kernels reach far beyond both."""
    if (model.sample.scales is None and model.blocks is None) or not shown.any():
        return (slice(None),) * len(axes)
    rows, spans = _marked(model), []
    for nodes, x, at, low, high in zip(axes, rows.T, np.nonzero(shown), *box, strict=True):
        wanted = np.r_[nodes[at], x[(x >= nodes[0]) & (x <= nodes[-1])]]
        margin = _MARGIN * np.ptp(wanted)
        first, last = np.searchsorted(nodes, [wanted.min() - margin, wanted.max() + margin])
        spans += [
            slice(max(first - 1, 0) if low is None else 0, last + 1 if high is None else None)
        ]
    return tuple(spans)


def _regions(
    ax: "Axes", axes: list, values: np.ndarray, named: dict[float, Any], style: dict[str, Any]
) -> Any:
    """Outlines and shades the region above each level, and returns the colour."""
    from matplotlib.cbook import normalize_kwargs
    from matplotlib.colors import to_rgba_array
    from matplotlib.lines import Line2D

    # The spellings for a line work too, so that one style serves a whole corner plot.
    style = normalize_kwargs(style, Line2D)
    for key in {"color", "linewidth", "linestyle"} & set(style):
        style[f"{key}s"] = [style.pop(key)]
    given = to_rgba_array(style["colors"])[0] if "colors" in style else None
    colour = ax.plot([], [], color=given, label=style.pop("label", None))[0].get_color()
    levels = sorted(named)
    defaults: dict[str, Any] = {
        "levels": levels,
        "linewidths": 0.8,
        "negative_linestyles": "solid",
        "colors": None if "cmap" in style else [colour],
    }
    ax.contour(*axes, values, **defaults | style)
    depths = np.linspace(
        0.36 / len(levels) + 0.04, 0.7 - 0.4 / len(levels), len(levels)
    ) * style.get("alpha", 1)
    if "cmap" not in style:
        top = max(values.max(), levels[-1] + (abs(levels[-1]) or 1))
        ax.contourf(*axes, values, [*levels, top], colors=[(colour, depth) for depth in depths])
        for level, depth in zip(levels, depths, strict=True):  # For `ax.legend()`.
            ax.fill([], [], color=(colour, depth), linewidth=0, label=named[level])
    return colour


def _marked(model: Model) -> np.ndarray:
    """Rows drawn by weight, so that light rows are mostly left out."""
    rows, weights = jax.device_get((model.sample.rows, model.sample.weights))
    return rows[np.unique(draw_rows(len(rows), weights, _MOST_MARKS))]


def _rug(ax: "Axes", kde: KDE, origin: np.ndarray, axes: list, colour: Any) -> None:
    marks = kde._frame.from_working(_marked(kde._model) + origin)
    low, high = np.array([axis[[0, -1]] for axis in axes]).T
    periods = kde._frame.periods
    marks = np.where(periods > 0, low + (marks - low) % np.where(periods > 0, periods, 1), marks)
    marks = marks[((marks >= low) & (marks <= high)).all(1)].T
    look = {"color": colour, "linestyle": "none", "alpha": 0.4, "scalex": False, "scaley": False}
    if len(marks) == 1:
        bottom = ax.get_xaxis_transform()
        ax.plot(*marks, np.zeros_like(marks[0]), marker=2, markersize=7, transform=bottom, **look)
    else:
        ax.plot(*marks, marker=".", markersize=3, markeredgewidth=0, zorder=1, **look)
