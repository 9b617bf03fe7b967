"""What a bandwidth search returns."""

import dataclasses
import enum

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._arrays import holds_values
from jaxkde._pytrees import pytree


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
    """What the guard saw."""

    NONE = 0
    FINE_STRUCTURE = 1
    BELOW_RESOLUTION = 2
    FEW_NEIGHBOURS = 3
    REPEATED_ROWS = 4
    UNFINISHED = 5


def first_of(*cases: tuple[Array, int], otherwise: Array | int) -> Array:
    """The code of the first case that holds."""
    code = jnp.asarray(otherwise, jnp.int32)
    for holds, value in reversed(cases):
        code = jnp.where(holds, jnp.int32(value), code)
    return code


_OUTCOMES = {
    Status.CONVERGED: "the bandwidth is a local minimum of the criterion",
    Status.FALLBACK: "the criterion has no sound minimum here, so this is the plug-in bandwidth",
    Status.MAX_STEPS: "the search ran out of steps before it converged",
    Status.INVALID: "the input is invalid or degenerate; an eager call would say why",
    Status.COLLAPSED: "the descent collapsed or diverged, so do not use this bandwidth",
    Status.STALLED: "the search stopped making progress before it converged",
    Status.UNRESOLVED: "the FFT could not resolve the bandwidth to 1.5%; method='exact' can",
    Status.WIDENED: "the minimum is finer than the data's rounding, so it was widened to match",
}
_REASONS = {
    Reason.FINE_STRUCTURE: "the structure found is far finer than the data's spread",
    Reason.BELOW_RESOLUTION: "the criterion kept falling past the data's resolution",
    Reason.FEW_NEIGHBOURS: "the minimum found rests on too few neighbouring rows",
    Reason.REPEATED_ROWS: "the minimum found comes from repeated rows",
    Reason.UNFINISHED: "this is the plug-in bandwidth instead",
}


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The path of a descent. Entry 0 is the start; entries after `steps` repeat the last."""

    bandwidth: Array
    value: Array


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """A selected bandwidth, and how the search for it ended.

    Attributes:
        bandwidth: A scalar h for (n,) data, and a (d, d) covariance H for (n, d) data.
        value: The criterion at `bandwidth`. For "plugin" and "normal", the estimated AMISE.
        steps: The number of optimiser steps taken on the criterion.
        status: Compares with the members of `Status`.
        reason: Compares with the members of `Reason`.
        trace: The path of the descent, if it was asked for.
    """

    bandwidth: Array
    value: Array
    steps: Array
    status: Array
    reason: Array
    trace: Trace | None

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
        lines = [f"Selection: {ending}", words, show_bandwidth(self.bandwidth)]
        return "\n  ".join([*lines, f"criterion: {float(self.value):.6g}"])


def has_outcome(result: Selection) -> bool:
    return holds_values(result) and np.asarray(result.status).dtype == np.int32


def outcome(result: Selection) -> tuple[str, str]:
    """How one search ended: in brief, and in words."""
    status, reason, steps = Status(int(result.status)), Reason(int(result.reason)), result.steps
    ending = f"{status.name} after {steps} step{'s' * int(steps != 1)}" if steps else status.name
    return ending, "; ".join(filter(None, [_OUTCOMES[status], _REASONS.get(reason)]))


def show_bandwidth(bandwidth: Array) -> str:
    name = f"bandwidth ({'covariance H' if bandwidth.ndim == 2 else 'standard deviation h'}): "
    with np.printoptions(precision=4, threshold=36, edgeitems=2, linewidth=100):
        return name + np.array2string(np.asarray(bandwidth), prefix=f"  {name}")
