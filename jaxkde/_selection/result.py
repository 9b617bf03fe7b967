"""What a bandwidth search returns."""

import dataclasses
import enum
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import holds_values


class Status(enum.IntEnum):
    """How a search ended."""

    CONVERGED = 0
    FALLBACK = 1
    MAX_STEPS = 2
    INVALID = 3
    COLLAPSED = 4
    STALLED = 5
    WIDENED = 6
    UNRESOLVED = 7


class Reason(enum.IntEnum):
    """Why it ended so, or what else is worth knowing about the bandwidth."""

    NONE = 0
    FINE_STRUCTURE = 1
    BELOW_RESOLUTION = 2
    FEW_NEIGHBOURS = 3
    REPEATED_ROWS = 4
    UNFINISHED = 5
    AT_FLOOR = 6


def first_of(*cases: tuple[Array | bool, int], otherwise: Array | int) -> Array:
    """The code of the first case that holds."""
    code = jnp.asarray(otherwise, jnp.int32)
    for holds, value in reversed(cases):
        code = jnp.where(holds, jnp.int32(value), code)
    return code


_OUTCOMES = {
    Status.CONVERGED: "the bandwidth is a local minimum of the criterion",
    Status.FALLBACK: "the criterion has no sound minimum here, so this is the fallback's bandwidth",
    Status.MAX_STEPS: "the search ran out of steps before it converged",
    Status.INVALID: "the input is invalid or degenerate; an eager call would say why",
    Status.COLLAPSED: "the descent collapsed or diverged, so do not use this bandwidth",
    Status.STALLED: "the search stopped making progress before it converged",
    Status.UNRESOLVED: "the FFT could not resolve the bandwidth to 5%; method='exact' can",
    Status.WIDENED: "the minimum is finer than the floor, so it was widened to match",
}
_REASONS = {
    Reason.FINE_STRUCTURE: "the structure found is far finer than the data's spread",
    Reason.BELOW_RESOLUTION: "the criterion kept falling past the data's resolution",
    Reason.FEW_NEIGHBOURS: "the minimum found rests on too few neighbouring rows",
    Reason.REPEATED_ROWS: "the minimum found comes from repeated rows",
    Reason.UNFINISHED: "this is the fallback's bandwidth instead",
    Reason.AT_FLOOR: "it is as narrow as the floor allows",
}
_MOST_COLUMNS_NAMED = 4
NOTABLE_COPIES = 1.02  # Fewer are chance collisions of floats.


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The path of a descent. Entry 0 is the start; entries after `steps` repeat the last."""

    bandwidth: Array
    value: Array


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Ties:
    """The ties that a search found in the data. An atom is a value that many rows share exactly.

    Attributes:
        step: For each column, the step that it is rounded to, or 0.
        atom: For each column, its largest atom, or 0.
        atom_share: For each column, the share of the weight on that atom, or 0.
        left_out: The share of the weight that the search left out for being on an atom.
        copies: The mean number of copies of a row, itself included, that counted as one.
    """

    step: Array
    atom: Array
    atom_share: Array
    left_out: Array
    copies: Array


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """A selected bandwidth, and how the search for it ended.

    Attributes:
        bandwidth: A scalar h for (n,) data, and a (d, d) covariance H for (n, d) data.
        value: The criterion at `bandwidth`. For "auto", that is `lscv`; for "plugin" and
            "normal", the estimated AMISE.
        steps: The number of optimiser steps taken on the criterion.
        status: Compares with the members of `Status`.
        reason: Compares with the members of `Reason`.
        trace: The path of the descent, if it was asked for.
        ties: What was found of rounding, atoms and copies. None in a pickle from version 0.1.
    """

    bandwidth: Array
    value: Array
    steps: Array
    status: Array
    reason: Array
    trace: Trace | None
    ties: Ties | None = None

    @property
    def converged(self) -> Array:
        """Whether `bandwidth` is a local minimum of the criterion that was asked for."""
        return self.status == Status.CONVERGED

    def __repr__(self) -> str:
        status = self.status
        if not has_outcome(self):
            return f"Selection(bandwidth={self.bandwidth!r}, status={status!r})"
        if status.ndim:
            codes, counts = np.unique(status, return_counts=True)
            tally = ", ".join(f"{n} {Status(c).name}" for c, n in zip(codes, counts, strict=True))
            return f"Selection, batch of shape {status.shape}: {tally}"
        ending, words = outcome(self)
        lines = [f"Selection: {ending}", words, *findings(self), show_bandwidth(self.bandwidth)]
        return "\n  ".join([*lines, f"criterion: {float(self.value):.6g}"])


def has_outcome(result: Selection) -> bool:
    return holds_values(result) and np.asarray(result.status).dtype == np.int32


def outcome(result: Selection) -> tuple[str, str]:
    """How one search ended: in brief, and in words."""
    status, reason, steps = Status(int(result.status)), Reason(int(result.reason)), result.steps
    ending = f"{status.name} after {steps} step{'s' * int(steps != 1)}" if steps else status.name
    return ending, "; ".join(filter(None, [_OUTCOMES[status], _REASONS.get(reason)]))


def findings(result: Selection, names: Sequence[object] | None = None) -> list[str]:
    """What one search found in the data and did about it, a line for each kind of tie."""
    if result.ties is None or int(result.status) == Status.INVALID:
        return []
    ties = jax.device_get(result.ties)
    names = names or [f"column {k}" for k in range(len(ties.step))]

    def listed(where: Array, describe: Callable[[int], str]) -> str:
        parts = [describe(k) for k in np.flatnonzero(where).tolist()]
        more = len(parts) - _MOST_COLUMNS_NAMED
        return ", ".join(parts[:_MOST_COLUMNS_NAMED] + [f"and {more} more"] * (more > 0))

    lines = []
    if steps := listed(ties.step, lambda k: f"{names[k]} to {ties.step[k]:.3g}"):
        lines += [f"rounded: {steps}; the kernel's deviation is kept above half a step"]
    share, value = ties.atom_share, ties.atom
    if atoms := listed(share, lambda k: f"{names[k]} is {value[k]:.7g} in {share[k]:.0%} of rows"):
        rest = f"; the bandwidth is for the {1 - ties.left_out:.0%} that are on no atom"
        lines += [f"atom: {atoms}{rest if ties.left_out else ''}"]
    if ties.copies > NOTABLE_COPIES:
        lines += [f"copies: a row occurs {ties.copies:.3g} times on average; copies counted as one"]
    return lines


def show_bandwidth(bandwidth: Array) -> str:
    name = f"bandwidth ({'covariance H' if bandwidth.ndim == 2 else 'standard deviation h'}): "
    with np.printoptions(precision=4, threshold=36, edgeitems=2, linewidth=100):
        return name + np.array2string(np.asarray(bandwidth), prefix=f"  {name}")
