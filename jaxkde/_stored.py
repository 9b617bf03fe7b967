"""What a pickle of a `KDE` holds. It is plain data, so that the classes inside can change."""

from typing import Any

import jax
import numpy as np

from jaxkde._bounds import Bounds
from jaxkde._density.model import Model
from jaxkde._frame import Frame, split_origin
from jaxkde._sample import Sample
from jaxkde._selection.result import Selection

_FORMAT = 2


def pack(selection: Selection | None, model: Model, frame: Frame) -> dict[str, Any]:
    selection, model, frame = jax.device_get((selection, model, frame))
    bounds = model.sample.bounds
    return {
        "format": _FORMAT,
        "selection": selection,
        "rows": model.sample.rows,
        "weights": model.sample.weights,
        "counts": model.sample.counts,
        "bounds": bounds and (bounds.low, bounds.high, bounds.columns),
        "bandwidth": model.bandwidth,
        "kernel": model.kernel,
        "separable": model.separable,
        "origin": frame.origin,
        "event_shape": frame.event_shape,
        "columns": frame.columns,
    }


def unpack(state: dict[str, Any]) -> tuple[Selection | None, Model, Frame]:
    if state["format"] > _FORMAT:
        raise ValueError("this KDE was pickled by a later release of jaxkde; upgrade to load it.")
    if state["format"] == 1:
        state = state | {"counts": None}
    bounds = state["bounds"] and Bounds(*state["bounds"])
    sample = Sample(state["rows"], state["weights"], bounds, state["counts"])
    model = Model(sample, state["bandwidth"], state["kernel"], state["separable"])
    origin = state["origin"]
    if (dtype := jax.dtypes.canonicalize_dtype(origin.dtype)) != origin.dtype:  # x64 is now off.
        origin = np.moveaxis(split_origin(origin.sum(-2), dtype), 0, -2)
    frame = Frame(origin, state["event_shape"], state["columns"])
    return jax.device_put((state["selection"], model, frame))
