"""A density estimate in the form that the compiled functions take.

Its rows and its points are on the working scale, and its densities are in the user's units.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._columns.axes import Jacobian
from jaxkde._columns.bounds import MOST_IMAGES, Bounds, image_counts, too_many
from jaxkde._density.parts import Atoms, Blocks
from jaxkde._engines.spectrum import MOST_DIMENSIONS
from jaxkde._inputs.arrays import ArrayLike
from jaxkde._inputs.bandwidth import is_separable, read_bandwidth, rescale
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.padding import pad_rows
from jaxkde._inputs.precision import check_precision
from jaxkde._inputs.sample import Sample, clean, is_sound
from jaxkde._kernels import GAUSSIAN, Kernel
from jaxkde._numerics.factors import deviations, is_valid, sections, to_factor
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric, is_traced, poison

# Checking and whitening a row costs about as much as this many pairs.
_ROW_COST = 32
FEW_PAIRS = 2**24
_KERNELS_OF_A_ROW = 3  # In the blocks of an estimate in parts, roughly.
_LADDER_COST = {1: 4, 2: 32, 3: 256}  # Scales or parts need many lattices.


class Cleaned(NamedTuple):
    """Checked arrays of one dtype. One bad input has turned them all to NaN."""

    x: Array  # (d, n)
    w: Array  # (n,), summing to 1
    bounds: Bounds | None
    factor: Array
    ok: Array


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    sample: Sample
    bandwidth: Numeric
    kernel: Kernel = dataclasses.field(metadata={"static": True})
    # Whether each bounded column is known to be uncorrelated with the rest in H.
    separable: bool = dataclasses.field(metadata={"static": True})
    jacobian: Jacobian | None = None
    blocks: Blocks | None = None  # The kernels of an estimate in parts, in place of the rows' own.
    atoms: Atoms | None = None

    @property
    def d(self) -> int:
        return self.sample.rows.shape[-1]

    @property
    def needs_images(self) -> bool:
        """Whether bounds have to be met by a sum over mirror images."""
        return self.sample.bounds is not None and not (self.kernel == GAUSSIAN and self.separable)

    @property
    def curved(self) -> list[int]:
        """The columns that have a transform."""
        return [] if self.jacobian is None else np.flatnonzero(self.jacobian.is_curved).tolist()

    @property
    def typical_scale(self) -> Array | float:
        """The geometric mean of the rows' scales. It has no derivative."""
        scales, present = self.sample.scales, self.sample.present
        if scales is None:
            return 1.0
        return jnp.exp(jnp.mean(jnp.log(jax.lax.stop_gradient(scales)), where=present))

    @property
    def scales(self) -> Array | None:
        """Each row's scale over the typical one, so that its powers stay in range."""
        scales, present = self.sample.scales, self.sample.present
        if scales is None:
            return None
        typical = self.typical_scale
        return (scales if present is None else jnp.where(present, scales, typical)) / typical

    @property
    def factor(self) -> Array:
        """That of a typical row's kernel."""
        return self.typical_scale * to_factor(self.bandwidth, self.d)

    @property
    def finest(self) -> Array:
        """The least deviation of any kernel along each axis, with the others held fixed."""
        if (blocks := self.blocks) is None:
            own = sections(self.factor)
        else:
            each = jax.vmap(lambda H: sections(self.typical_scale * to_factor(H, self.d)))
            own = jnp.where(blocks.used[:, None], each(blocks.bandwidths()), jnp.inf).min(0)
        return own * (1.0 if (scales := self.scales) is None else scales.min())

    @property
    def row_deviations(self) -> Array | None:
        """(d, n): the deviations of each row's widest kernel; None if all rows have the same."""
        scales, sd = self.scales, deviations(self.factor)[:, None]
        if (blocks := self.blocks) is None:
            return None if scales is None else sd * scales[None]
        each = self.typical_scale * jax.vmap(lambda H: deviations(to_factor(H, self.d)))(
            blocks.bandwidths()
        )
        each = jnp.where(blocks.row[..., None] < 0, 0, each[:, None])
        sd = jnp.zeros_like(self.sample.rows).at[blocks.row].max(each).T
        return sd if scales is None else sd * scales[None]

    @property
    def suits_a_lattice(self) -> bool:
        return self.d <= MOST_DIMENSIONS

    @property
    def few_pairs(self) -> int:
        """Up to this many pairs of a row and a point, an exact sum is as quick as a lattice."""
        plain = self.sample.scales is None and self.blocks is None
        return FEW_PAIRS * (1 if plain else _LADDER_COST.get(self.d, 1))

    @property
    def pair_cost(self) -> float:
        """The work of one term of a sum, in the units of `padding`."""
        kernels = 1 if self.blocks is None else _KERNELS_OF_A_ROW
        return kernels * (self.d + 8) / 10 * (1 + 2 * len(self.sample.bounded))

    def padded(self, terms: float, others: Any = None) -> "Model":
        """With rows at a standard size, for a call that sums so many terms for each row."""
        cost = self.pair_cost * (terms + _ROW_COST)
        sample = pad_rows(self.sample, cost, (self.bandwidth, others))
        return dataclasses.replace(self, sample=sample)

    def is_ok(self, least_rows: int = 1) -> Array:
        return is_sound(self.sample, least_rows) & is_valid(self.bandwidth)

    def cleaned(self, like: Array | None = None, least_rows: int = 1) -> Cleaned:
        dtype = jnp.result_type(self.bandwidth, self.bandwidth if like is None else like)
        ok = self.is_ok(least_rows)
        factor = self.typical_scale * to_factor(self.bandwidth * poison(ok, dtype), self.d)
        return Cleaned(*clean(self.sample, ok, dtype), factor, ok)

    def reach(self, factor: Array) -> Array:
        """How far the widest kernel extends along each axis."""
        widest = 1.0 if (scales := self.scales) is None else scales.max()
        return self.kernel.constants(self.d).reach * deviations(factor) * widest

    def on_atoms(self, x: Array) -> Array:
        """Whether each entry of the columns (d, n) is on an atom."""
        return jnp.zeros(x.shape, bool) if self.atoms is None else self.atoms.hold(x)

    def cleaned_scales(self, cleaned: Cleaned) -> Array | None:
        scales = self.scales
        return None if scales is None else scales * poison(cleaned.ok, cleaned.x.dtype)

    def log_slope(self, y: Array) -> Array | float:
        """What to add to a log density on the working scale, at the columns (d, m)."""
        return 0.0 if self.jacobian is None else self.jacobian.log_at(jnp, y)

    def in_users_units(self, values: Array, y: Array) -> Array:
        """The same for densities."""
        if self.jacobian is None:
            return values
        # In two halves, since the product may be in range when the slope is not.
        half = jnp.exp(jnp.minimum(self.log_slope(y) / 2, math.log(jnp.finfo(y.dtype).max) - 1))
        return values * half * jnp.where(jnp.isinf(y).any(0), 0, half)

    def widened(self, ratio: ArrayLike) -> "Model":
        """With every kernel so many times as wide."""
        blocks = self.blocks and dataclasses.replace(
            self.blocks, covariances=rescale(self.blocks.covariances, ratio)
        )
        return dataclasses.replace(self, bandwidth=rescale(self.bandwidth, ratio), blocks=blocks)

    def check_images(self) -> None:
        bounds = self.sample.bounds
        if bounds is None or not self.needs_images or is_traced((bounds, self.bandwidth)):
            return
        with jax.ensure_compile_time_eval():
            refused = too_many(image_counts(bounds, self.reach(self.factor)))
        if not is_traced(refused) and refused:
            raise ValueError(
                f"folding this kernel at the bounds takes over {MOST_IMAGES:,} mirror images; "
                "use the Gaussian kernel with a diagonal bandwidth, which needs none."
            )


def resolved(model: Model, frame: Frame) -> tuple[Model, Frame]:
    """After a check that the dtype resolves the bandwidth. A traced one is NaN if it does not."""
    bandwidth, strays = check_precision(model.sample, model.bandwidth)
    return dataclasses.replace(model, bandwidth=bandwidth), dataclasses.replace(
        frame, strays=strays
    )


def read_model(sample: Sample, frame: Frame, bandwidth: ArrayLike, kernel: Kernel) -> Model:
    array = read_bandwidth(bandwidth, frame)
    return Model(sample, array, kernel, is_separable(array, sample.bounded), frame.jacobian)
