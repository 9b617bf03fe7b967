"""A fitted density in words."""

import jax
import numpy as np

from jaxkde._density.model import Model
from jaxkde._inputs.bounds import show_bounds
from jaxkde._inputs.columns import show_columns
from jaxkde._inputs.frame import Frame
from jaxkde._numerics.tracing import holds_values
from jaxkde._selection.result import Selection, findings, has_outcome, outcome, show_bandwidth


def describe(model: Model, frame: Frame, selection: Selection | None) -> str:
    if not holds_values(model):
        return f"KDE(kernel={model.kernel.name!r}, bandwidth={model.bandwidth!r})"
    sample, bounds = model.sample, model.sample.bounds
    *batch, n, d = sample.rows.shape
    names = f" ({', '.join(map(str, frame.columns))})" if frame.columns else ""
    notes = [f"{model.kernel.name} kernel", f"{n:,} rows", f"{d} column{'s' * (d > 1)}{names}"]
    if sample.counts is not None:
        notes += ["with counts"]
    elif sample.weights is not None:
        notes += ["weighted"]
    notes += ["a scale for each row"] * (sample.scales is not None)
    notes += ["in groups"] * (sample.groups is not None)
    notes += ["bounded"] * bool(bounds and bounds.reflected)
    if batch:
        return f"KDE, batch of shape {tuple(batch)}: {', '.join(notes)}"
    lines = [f"KDE: {', '.join(notes)}", show_bandwidth(model.bandwidth)]
    lines += _show_parts(model) + _show_atoms(model, frame)
    lines += show_columns(frame)
    if bounds and bounds.reflected:
        lines += [show_bounds(bounds, frame)]
    if selection is not None and has_outcome(selection):
        lines += ["search: {}\n    {}".format(*outcome(selection))]
        lines += findings(selection, frame.columns)
    return "\n  ".join(lines)


def _show_parts(model: Model) -> list[str]:
    if (blocks := jax.device_get(model.blocks)) is None or blocks.row.dtype != np.int32:
        return []
    mass = np.where(blocks.row >= 0, np.exp(blocks.log_weights, dtype=float), 0).sum(1)
    shares = -np.sort(-np.bincount(blocks.part, mass)) / max(mass.sum(), np.finfo(float).tiny)
    listed = [f"{100 * share:.{2 if share < 0.995 else 3}g}%" for share in shares if share > 1e-9]
    if len(listed) < 2:
        return ["adaptive: 1 part; kde.parts has its kernels"]
    sizes = f"{', '.join(listed[:-1])} and {listed[-1]}"
    return [
        f"adaptive: {len(listed)} parts, with {sizes} of the rows",
        "  each has a bandwidth of its own in place of that one; kde.parts has them",
    ]


def _show_atoms(model: Model, frame: Frame) -> list[str]:
    if model.atoms is None or model.atoms.is_spike.dtype != bool:
        return []
    counts = np.isfinite(model.atoms.values).sum(1)
    listed = [
        f"{count} in {name}" for name, count in zip(frame.names, counts, strict=True) if count
    ]
    return [f"point masses: {', '.join(listed)}"] * bool(listed)
