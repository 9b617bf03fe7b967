"""Errors for data that no bandwidth suits, naming the columns at fault."""

from typing import NoReturn

import jax
import numpy as np
from jax import Array

from jaxkde._engines.choice import Route
from jaxkde._engines.interface import Rows
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.sample import Sample, clean
from jaxkde._numerics.programs import compiled
from jaxkde._selection.prepare import padded
from jaxkde._selection.problem import LEAST_SIZE
from jaxkde._selection.structure import Structure
from jaxkde._survey.spread import robust_root


def check_shape(sample: Sample, structure: Structure, *, floored: bool) -> None:
    n, d = sample.rows.shape
    least = 2 if floored else max(2, d + (structure.name == "full"))
    if n < least:
        transpose = " If each column is an observation, pass the transpose." if d > n else ""
        raise ValueError(
            f"selecting a bandwidth for {d} column(s) needs at least {least} rows, but data has "
            f"{n}; add rows or give a bandwidth.{transpose}"
        )


def explain(sample: Sample, frame: Frame, structure: Structure, *, own: bool) -> NoReturn:
    """Raises the reason why a search on concrete, checked input came back INVALID.

    `own` says whether the criterion was the user's.
    """
    size, root = jax.device_get(_summary(padded(sample, Route(fft=True))))
    root = np.nan_to_num(root.astype(np.float64))
    dtype = sample.rows.dtype

    def named(mask: np.ndarray) -> str:
        names = frame.columns or range(len(mask))
        return f"column(s) {[name for name, hit in zip(names, mask, strict=True) if hit]}"

    if size < LEAST_SIZE:
        raise ValueError(
            f"the weights give an effective sample size of {size:.3g}, and selecting a bandwidth "
            "needs 2; spread the weights or give a bandwidth."
        )
    sd = np.linalg.norm(root, axis=1)
    if (sd == 0).all() if structure.name == "scalar" else (sd == 0).any():
        raise ValueError(
            f"data is constant in {named(sd == 0)}, so no bandwidth suits it; "
            "drop what is constant, pass a positive floor, or give a bandwidth."
        )
    directions, lengths, _ = np.linalg.svd(root / np.where(sd > 0, sd, 1)[:, None])
    flat = lengths < 100 * np.finfo(dtype).eps ** 0.5
    if structure.name == "full" and flat.any():
        involved = np.abs(directions[:, flat]).max(1) > 0.01
        raise ValueError(
            f"{named(involved)} are collinear, as far as a {dtype} "
            "matrix can tell, so no full bandwidth suits them; drop one, pass a positive "
            "floor, or pass structure='diagonal'."
        )
    if own:
        raise ValueError(
            "the criterion or its gradient is not finite where the search starts; check it on "
            "this data, or pass another init."
        )
    raise ValueError(
        f"the bandwidth for columns with standard deviations {sd.tolist()} does not fit in "
        f"{dtype}; rescale the data or enable jax_enable_x64."
    )


@compiled()
def _summary(sample: Sample) -> tuple[Array, Array]:
    x, w, _, own = Rows.of(*clean(sample), sample.counts)[:4]
    return 1 / own, robust_root(x, w, own, full=True)[1]
