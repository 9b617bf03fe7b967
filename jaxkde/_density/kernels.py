"""An estimate's kernels as NumPy arrays, for eager work such as placing a picture's nodes."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxkde._density.model import Model
from jaxkde._inputs.arrays import to_device
from jaxkde._inputs.sample import Sample
from jaxkde._numerics.factors import widths


class Kernels(NamedTuple):
    """Those that have any weight."""

    centres: np.ndarray  # (k, d)
    weights: np.ndarray | None  # None if they are equal.
    sections: np.ndarray  # (k, d): each one's deviation along an axis, with the others held fixed,
    deviations: np.ndarray  # and with them free.


def kernels_of(model: Model) -> Kernels:
    """Without the wide parts, which are there only for what lies beyond the rows."""
    sample, blocks = jax.device_get((model.sample, model.blocks))
    if blocks is None:
        row = slice(None) if sample.weights is None else sample.weights > 0
        x, w = sample.rows[row], None if sample.weights is None else sample.weights[row]
        sizes = np.array(widths(np.asarray(model.bandwidth, float), model.d))[:, None]
    else:
        block, _ = there = np.nonzero((blocks.log_weights > -np.inf) & (blocks.row >= 0))
        logs, row, x = (
            blocks.log_weights[there].astype(float),
            blocks.row[there],
            blocks.centres[there],
        )
        w = np.maximum(np.exp(logs - logs.max()), np.finfo(float).tiny)
        sizes = np.stack([widths(H.astype(float), model.d) for H in blocks.bandwidths(np)], 1)[
            :, block
        ]
    sizes = sizes if sample.scales is None else sizes * sample.scales[row][:, None]
    return Kernels(x, w, *np.broadcast_to(sizes, (2, *x.shape)))


def parts_of(model: Model) -> list[tuple[float, Model]]:
    """Each part's share, and the part as an estimate of its own; the heaviest first."""
    sample, blocks = jax.device_get((model.sample, model.blocks))
    if blocks is None:
        return [(1.0, model)]
    found = []
    for part in np.unique(blocks.part[blocks.used]):
        there = (blocks.part == part)[:, None] & (blocks.log_weights > -np.inf)
        logs, H = blocks.log_weights[there], blocks.bandwidths(np)[there.any(1).argmax()]
        share, logs = float(np.exp(logs, dtype=float).sum()), logs - logs.max()
        w = np.maximum(np.exp(logs), np.finfo(logs.dtype).tiny)
        scales = None if sample.scales is None else sample.scales[blocks.row[there]]
        rows = Sample(blocks.centres[there], w, sample.bounds, log_weights=logs, scales=scales)
        H = np.asarray(np.square(H).reshape(1, 1) if H.ndim < model.bandwidth.ndim == 2 else H)
        own = dataclasses.replace(model, sample=rows, bandwidth=H, blocks=None)
        found.append((share, jax.tree.map(to_device, own)))
    total = sum(share for share, _ in found)
    return sorted(((share / total, own) for share, own in found), key=lambda pair: -pair[0])


def without_spikes(model: Model) -> tuple[Model, dict[float, float]]:
    """For one column: the rest, which then has all the mass; and the share of each spike."""
    if model.atoms is None or model.blocks is None:
        return model, {}
    atoms, blocks = jax.device_get((model.atoms, model.blocks))
    x, w = blocks.centres[..., 0], np.exp(blocks.log_weights, dtype=float)
    shares = {float(atom): w[x == atom].sum() for atom in atoms.values[atoms.is_spike]}
    shares, hit = {k: v for k, v in shares.items() if v > 0}, np.isin(x, list(shares))
    if not shares or not w[~hit & (blocks.row >= 0)].any():
        return model, {}
    logs = np.where(hit, -np.inf, blocks.log_weights - np.log(w[~hit].sum())).astype(x.dtype)
    rows = np.asarray(model.sample.rows)[:, 0]
    weights = np.ones_like(rows) if model.sample.weights is None else model.sample.weights
    sample = dataclasses.replace(
        model.sample, weights=np.where(np.isin(rows, list(shares)), 0, weights), log_weights=None
    )
    blocks = dataclasses.replace(blocks, log_weights=logs)
    return jax.tree.map(to_device, dataclasses.replace(model, sample=sample, blocks=blocks)), shares
