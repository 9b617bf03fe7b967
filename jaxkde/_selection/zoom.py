"""A descent on the FFT engine, which follows the bandwidth with fresh lattices."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._bandwidth import is_wider
from jaxkde._lanes import lane_by_lane
from jaxkde._selection.descent import Descent
from jaxkde._selection.result import Status, first_of
from jaxkde._sums.spectrum import Binned, Spectrum

# With more mass than this wrapped around, a minimum counts only when a second period confirms it.
_HARMLESS_MASS = 1e-3
_AGREEMENT = 1.015
_MOST_ATTEMPTS = 8


class _State(NamedTuple):
    end: Descent
    lattice: tuple[Array, Array]
    attempts: Array
    again: Array


def zoom(
    rows: Binned,
    start: Descent,
    descend_on: Callable[[Spectrum, Descent], Descent],
    allowed: Callable[[Array], Array],
) -> tuple[Descent, tuple[Array, Array]]:
    """The end of the descent, and the arguments of `rows.near` that give its last lattice.

    `descend_on(spectrum, start)` must stop as COLLAPSED on leaving what the spectrum resolves.
    """

    def attempt(state: _State) -> _State:
        before = state.end
        spectrum = rows.near(before.factor, state.attempts)
        end = descend_on(spectrum, before)
        left = (end.status == Status.COLLAPSED) & allowed(end.factor) & (end.steps > before.steps)
        agrees = (
            (before.status == Status.CONVERGED)
            & is_wider(_AGREEMENT * end.factor, before.factor)
            & is_wider(_AGREEMENT * before.factor, end.factor)
        )
        unsure = (end.status == Status.CONVERGED) & (spectrum.wrapped > _HARMLESS_MASS) & ~agrees
        attempts = state.attempts + unsure
        spent = attempts >= _MOST_ATTEMPTS
        end = end._replace(status=first_of((spent, Status.UNRESOLVED), otherwise=end.status))
        return _State(end, (before.factor, state.attempts), attempts, (left | unsure) & ~spent)

    state = _State(start, (start.factor, jnp.int32(0)), jnp.int32(0), jnp.array(True))
    return lane_by_lane(lambda: jax.lax.while_loop(lambda s: s.again, attempt, state)[:2])
