"""A `KDE`, and what is made from one, as plain data, so that the classes inside them can change."""

from typing import Any

import jax
import numpy as np

from jaxkde._columns.axes import BY_NAME
from jaxkde._columns.bounds import Bounds
from jaxkde._density.grid import Grid
from jaxkde._density.model import Model
from jaxkde._density.parts import Atoms, Blocks
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.origin import split_origin
from jaxkde._inputs.sample import Sample
from jaxkde._parts.split import Split
from jaxkde._questions.modes import Modes
from jaxkde._questions.region import Region
from jaxkde._selection.result import Selection
from jaxkde._survey.copies import Copies
from jaxkde._survey.mixture import Normals
from jaxkde._survey.scale import Scale

FORMAT = 6
_PARTS = "blocks", "atoms", "split", "copies"
# By the name of the field that holds each. Their own fields' names are part of the format.
_CLASSES: dict[str, Any] = {
    "blocks": Blocks,
    "atoms": Atoms,
    "split": Split,
    "copies": Copies,
    "scale": Scale,
    "pilot": Normals,
}


def pack(
    selection: Selection | None,
    model: Model,
    frame: Frame,
    split: Split | None = None,
    copies: Copies | None = None,
) -> dict[str, Any]:
    model, split, copies = jax.device_get((model, split, copies))
    bounds = model.sample.bounds
    return {
        "selection": selection,
        "rows": model.sample.rows,
        "weights": model.sample.weights,
        "log_weights": model.sample.log_weights,
        "counts": model.sample.counts,
        "groups": model.sample.groups,
        "scales": model.sample.scales,
        "blocks": _plain(model.blocks),
        "atoms": _plain(model.atoms),
        "split": _plain(split),
        "copies": _plain(copies),
        "bounds": bounds and (bounds.low, bounds.high, bounds.columns, bounds.periodic),
        "bandwidth": model.bandwidth,
        "kernel": model.kernel,
        "separable": model.separable,
        **_pack_frame(frame),
    }


def unpack(
    state: dict[str, Any],
) -> tuple[Selection | None, Model, Frame, Split | None, Copies | None]:
    bounds = state["bounds"] and Bounds(*state["bounds"])
    per_row = {name: state[name] for name in ("counts", "log_weights", "groups", "scales")}
    sample, frame = Sample(state["rows"], state["weights"], bounds, **per_row), _unpack_frame(state)
    blocks, atoms, split, copies = (_rebuilt(name, state[name]) for name in _PARTS)
    kernels = state["bandwidth"], state["kernel"], state["separable"]
    model = Model(sample, *kernels, frame.jacobian, blocks, atoms)
    selection, model, split, copies = jax.device_put((state["selection"], model, split, copies))
    return selection, model, frame, split, copies


def _plain(item: Any) -> Any:
    """With a dict in place of each of the `_CLASSES`."""
    if not isinstance(item, tuple(_CLASSES.values())):
        return item
    fields = item._asdict() if hasattr(item, "_asdict") else vars(item)
    return {name: _plain(value) for name, value in fields.items()}


def _rebuilt(name: str, fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return _CLASSES[name](**{key: _rebuilt(key, value) for key, value in fields.items()})


def from_format_5(state: dict[str, Any]) -> dict[str, Any]:
    """An adaptive estimate had a centre and a scale for each row. That is one block."""
    state = state | dict.fromkeys(_PARTS)
    if state["observed"] is None:
        return state
    centres, h, logs = state["rows"], state["bandwidth"], state["log_weights"]
    state = state | {"rows": state["observed"]}
    if state["adapted"] is not None and not state["adapted"].any():
        return state | {"scales": None}
    (*batch, n, d), dtype = centres.shape, centres.dtype
    logs = np.zeros((*batch, n), dtype) if logs is None else logs
    H, unit = h, np.ones((*batch, d), dtype)
    if h.ndim < len(batch) + 2:
        H, unit = np.tile(np.eye(d, dtype=dtype), (*batch, 1, 1)), unit * h.reshape(*batch, -1)
    blocks = {
        "part": np.zeros((*batch, 1), np.int32),
        "covariances": H[..., None, :, :],
        "unit": unit,
        "row": np.broadcast_to(np.arange(n, dtype=np.int32), (*batch, 1, n)),
        "centres": centres[..., None, :, :],
        "log_weights": (logs - np.log(np.exp(logs).sum(-1, keepdims=True)))[..., None, :],
        "widening": np.ones((*batch, 1, d), dtype),
    }
    return state | {"blocks": blocks}


def from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    with np.errstate(divide="ignore"):
        logs = jax.tree.map(np.log, state["weights"])
    lacking = "counts", "groups", "scales", "strays", "column_kinds", *_PARTS
    return state | dict.fromkeys(lacking) | {"log_weights": logs}


def pack_grid(grid: Grid) -> dict[str, Any]:
    arrays = {"axes": grid.axes, "density": grid.density, "limits": grid._limits}
    return jax.device_get(arrays | {"spacing": grid._spacing}) | _pack_frame(grid._frame)


def unpack_grid(state: dict[str, Any]) -> Grid:
    axes, values, limits, spacing = jax.device_put(
        [state[name] for name in ("axes", "density", "limits", "spacing")]
    )
    return Grid(axes, values, limits, _unpack_frame(state), spacing)


def pack_region(region: Region) -> dict[str, Any]:
    level = {"log_level": jax.device_get(region.log_level)}
    return level | pack(None, region._model, region._frame)


def unpack_region(state: dict[str, Any]) -> Region:
    return Region(jax.device_put(state["log_level"]), *unpack(state)[1:3])


def pack_modes(modes: Modes) -> dict[str, Any]:
    arrays = jax.device_get({"locations": modes.locations, "density": modes.density})
    return arrays | {"on_host": isinstance(modes.locations, np.ndarray)}


def unpack_modes(state: dict[str, Any]) -> Modes:
    locations = state["locations"] if state["on_host"] else jax.device_put(state["locations"])
    return Modes(locations, jax.device_put(state["density"]))


def _pack_frame(frame: Frame) -> dict[str, Any]:
    return {
        "origin": jax.device_get(frame.origin),
        "event_shape": frame.event_shape,
        "columns": frame.columns,
        "strays": frame.strays,
        "column_kinds": frame.axes and [(axis.name, axis.low, axis.high) for axis in frame.axes],
    }


def _unpack_frame(state: dict[str, Any]) -> Frame:
    origin = state["origin"]
    if (dtype := jax.dtypes.canonicalize_dtype(origin.dtype)) != origin.dtype:  # x64 is now off.
        origin = np.moveaxis(split_origin(origin.sum(-2), dtype), 0, -2)
    kinds = state["column_kinds"]
    axes = kinds and tuple(BY_NAME[name](*ends) for name, *ends in kinds)
    labels = state["event_shape"], state["columns"]
    return Frame(jax.device_put(origin), *labels, state["strays"], axes)
