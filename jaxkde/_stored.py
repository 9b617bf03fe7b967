"""What a pickle of a `KDE` holds. It is plain data, so that the classes inside can change."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxkde._bounds import Bounds
from jaxkde._density.model import Model
from jaxkde._frame import Frame, split_origin
from jaxkde._sample import Sample
from jaxkde._selection.result import Selection

_FORMAT = 3


def pack(selection: Selection | None, model: Model, frame: Frame) -> dict[str, Any]:
    strays = frame.strays
    selection, model, frame = jax.device_get((selection, model, frame))
    bounds = model.sample.bounds
    return {
        "format": _FORMAT,
        "selection": selection,
        "rows": model.sample.rows,
        "weights": model.sample.weights,
        "log_weights": model.sample.log_weights,
        "counts": model.sample.counts,
        "bounds": bounds and (bounds.low, bounds.high, bounds.columns),
        "bandwidth": model.bandwidth,
        "kernel": model.kernel,
        "separable": model.separable,
        "origin": frame.origin,
        "event_shape": frame.event_shape,
        "columns": frame.columns,
        "strays": strays,
    }


def unpack(state: dict[str, Any]) -> tuple[Selection | None, Model, Frame]:
    if state["format"] > _FORMAT:
        raise ValueError("this KDE was pickled by a later release of jaxkde; upgrade to load it.")
    if state["format"] == 1:
        state = state | {"counts": None}
    if state["format"] <= 2:
        with np.errstate(divide="ignore"):
            state = state | {"log_weights": jax.tree.map(np.log, state["weights"]), "strays": None}
    bounds = state["bounds"] and Bounds(*state["bounds"])
    sample = Sample(state["rows"], state["weights"], bounds, state["counts"], state["log_weights"])
    model = Model(sample, state["bandwidth"], state["kernel"], state["separable"])
    origin = state["origin"]
    if (dtype := jax.dtypes.canonicalize_dtype(origin.dtype)) != origin.dtype:  # x64 is now off.
        origin = np.moveaxis(split_origin(origin.sum(-2), dtype), 0, -2)
    frame = Frame(origin, state["event_shape"], state["columns"])
    selection, model, frame = jax.device_put((state["selection"], model, frame))
    return selection, model, dataclasses.replace(frame, strays=state["strays"])
