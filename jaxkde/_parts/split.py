"""What `fit` keeps of its parts, which is a few small matrices; and the kernels that they give.

Row i has a kernel in each part k that it has a share rₖᵢ in, of weight wᵢrₖᵢ and covariance Hₖ.
That is the filtered kernel estimator of Marchette, Priebe, Rogers and Solka, with a matrix for each
filter.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxkde._density.model import Model
from jaxkde._density.parts import WIDE_PARTS, Atoms, Blocks
from jaxkde._inputs.arrays import inspect
from jaxkde._inputs.bandwidth import rescale
from jaxkde._numerics.factors import in_units
from jaxkde._numerics.namespaces import numpy_or_jax, put
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric, constant, is_traced
from jaxkde._survey.growth import MOST_PARTS
from jaxkde._survey.mixture import PARTS_OF_A_ROW, Normals, shares_of, whitened
from jaxkde._survey.scale import Scale
from jaxkde._survey.survey import Survey, observations

_BLOCKS_OF_ROWS, _LEAST_BLOCK = 8, 128  # The rows alone would fill so many blocks.
# Unshrunk kernels take about this share of what the pilot gains at a row, and shrunk ones more.
_RELIANCE = 0.35


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """It has the same shapes whatever was found, as `jit` and `vmap` need."""

    in_parts: Numeric  # If not, the estimate has one H, and only the atoms matter.
    atoms: Atoms
    scale: Scale
    pilot: Normals  # Of MOST_PARTS.
    sizes: Numeric  # (MOST_PARTS,): the effective number of rows in each.
    means: Numeric  # (MOST_PARTS, d): of the parts, in the pilot's units,
    pull: Numeric  # and the share of the way there that their kernels move.
    bandwidths: Numeric  # (MOST_PARTS + WIDE_PARTS, d, d), in the pilot's units.
    widening: Numeric  # As for `Blocks`.
    middle: Numeric  # (d,): of the wide parts,
    wide_shares: Numeric  # and the share of each.
    always: bool = dataclasses.field(default=False, metadata={"static": True})  # If asked for.

    @classmethod
    def of_one_part(cls, found: Survey, dtype: np.dtype, *, always: bool) -> "Split":
        d, count = len(found.scale.span), MOST_PARTS + WIDE_PARTS
        zeros, identities = (
            np.zeros((count, d), dtype),
            np.tile(np.eye(d, dtype=dtype), (count, 1, 1)),
        )
        first = np.eye(1, MOST_PARTS, dtype=dtype)[0]
        return cls(
            in_parts=np.zeros((), bool),
            atoms=Atoms(found.columns.atoms, found.columns.is_spike),
            scale=found.scale,
            pilot=Normals(first, zeros[:MOST_PARTS], identities[:MOST_PARTS]),
            sizes=first,
            means=zeros[:MOST_PARTS],
            pull=zeros[:MOST_PARTS],
            bandwidths=identities,
            widening=zeros + 1,
            middle=zeros[0],
            wide_shares=np.zeros(WIDE_PARTS, dtype),
            always=always,
        )

    def widened(self, ratio: Numeric) -> "Split":
        return dataclasses.replace(self, bandwidths=rescale(self.bandwidths, ratio))


def unfolded(model: Model, split: Split | None) -> Model:
    """The model with as much of the split as it may need."""
    if split is None:
        return model
    if is_traced(split.in_parts) or inspect(lambda _, flag: flag.any(), split.in_parts):
        return in_parts(model, split)
    has_none = inspect(lambda xp, atoms: xp.isinf(atoms).all(), constant(split.atoms.values))
    return model if has_none else dataclasses.replace(model, atoms=split.atoms)


def in_parts(model: Model, split: Split) -> Model:
    """The model with its blocks of kernels."""
    return dataclasses.replace(
        model, blocks=_place(model, split), atoms=split.atoms, separable=True
    )


@numpy_or_jax
def _place(xp: Any, model: Model, split: Split) -> Blocks:
    (x, w, _), d, dtype = observations(xp, model.sample), model.d, model.bandwidth.dtype
    z = split.scale.standardise(xp, x)
    count = MOST_PARTS if xp is not np else np.flatnonzero(split.pilot.weights).max(initial=0) + 1
    pilot = Normals(*(a[:count] for a in split.pilot))
    shares = shares_of(xp, z, pilot)
    part, row = _pack(xp, (shares > 0) & (w > 0)[None])

    k, there = part[:, None], row >= 0
    # The wide parts take their weight from readings, so that an atom keeps its own.
    readings = 1 - split.atoms.hold(x, xp, spikes_only=True).astype(w.dtype).mean(0)
    wide = split.wide_shares[:, None] * (w @ readings)
    weights = (w * (1 - split.wide_shares.sum() * readings))[row] * shares[k, row]
    weights = xp.where(there, weights, 1)
    offsets = (z.T[row] - split.means[k]) * split.scale.span[None, None]
    centres = x.T[row] - xp.where(split.atoms.hold(x, xp).T[row], 0, split.pull[k] * offsets)
    optimism = _optimism(xp, z, shares, pilot, split) * split.in_parts

    # Each wide part is a block of one kernel.
    lone = (np.arange(row.shape[1]) == 0)[None] & (wide > 0)
    wide = xp.where(lone, xp.log(xp.where(lone, wide, 1)), -np.inf)
    part = xp.concatenate([part, MOST_PARTS + np.arange(WIDE_PARTS, dtype=np.int32)])
    row = xp.concatenate([row, np.full(lone.shape, -1, np.int32)])
    middle = xp.broadcast_to(split.middle[None, None], (*lone.shape, d))
    one = in_units(xp, model.bandwidth, split.scale.span)
    return Blocks(
        part=part,
        covariances=xp.where(split.in_parts, split.bandwidths[part], one[None]).astype(dtype),
        unit=split.scale.span.astype(dtype),
        row=row,
        centres=xp.concatenate([centres, middle]).astype(dtype),
        log_weights=xp.concatenate([xp.where(there, xp.log(weights), -np.inf), wide]).astype(dtype),
        widening=split.widening[part],
        optimism=optimism[row],
    )


def _pack(xp: Any, shared: Numeric) -> tuple[Numeric, Numeric]:
    """From which rows (K, n) each part has: each block's part, and its rows or −1."""
    n = shared.shape[1]
    size = max(-(-n // _BLOCKS_OF_ROWS), _LEAST_BLOCK)
    size += -size % 2 ** (size.bit_length() - 3)  # A round size shares its programs with others.
    count = PARTS_OF_A_ROW * _BLOCKS_OF_ROWS + MOST_PARTS
    places = xp.cumsum(shared, 1, dtype=np.int32)
    blocks = -(-places[:, -1] // size)
    ends = xp.cumsum(blocks, dtype=np.int32)
    places = xp.where(shared, ((ends - blocks) * size)[:, None] + places - 1, count * size)
    rows = xp.broadcast_to(xp.arange(n, dtype=np.int32)[None], shared.shape)
    row = put(xp, xp.full(count * size + 1, -1, np.int32), places, rows)[:-1]
    part = (xp.arange(count)[:, None] >= ends[None, :-1]).sum(1, dtype=np.int32)
    return part, row.reshape(count, size)


def _optimism(xp: Any, z: Numeric, shares: Numeric, pilot: Normals, split: Split) -> Numeric:
    """How much lower the log density at each row would be, had the pilot been fitted without it."""
    sizes, kept = split.sizes[: len(shares)], (1 - split.pull[: len(shares)]).mean(1, keepdims=True)
    reliance = 1 - (1 - _RELIANCE) * kept**2
    q, size = (whitened(xp, z, pilot)[0] ** 2).sum(1), xp.maximum(sizes, 1)[:, None]
    leverage = xp.minimum(shares * (1 + q) / (size + 1), 0.9)
    fall = q * leverage / (1 - leverage) + xp.log1p(-leverage) + shares * q / size
    return xp.where(shares > 0, reliance * shares * xp.maximum(fall, 0), 0).sum(0) / 2
