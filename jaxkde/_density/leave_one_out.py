"""Each row's log density without that row: log Σ_{j≠i} wⱼ K_H(xᵢ − xⱼ) / (1 − wᵢ)."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._density import gridded
from jaxkde._density.auto import Question, answer, lattice_pays
from jaxkde._density.model import Cleaned, Model
from jaxkde._density.pdf import gridded_log_sum, log_mass_of_others, log_without_own
from jaxkde._density.tabulate import FAST_COST
from jaxkde._inputs.padding import trim
from jaxkde._numerics.programs import compiled


def leave_one_out(model: Model, method: str) -> Array:
    """Or the like by groups; and 0 for an absent row."""
    n = len(model.sample.rows)
    # A lattice cannot tell what a whole group adds.
    if method == "exact" or model.sample.groups is not None or not lattice_pays(model, n):
        return trim(_exactly(model.padded(2 * n)), (n,))
    model = model.padded(FAST_COST)
    return trim(answer(_QUESTION, np.arange(len(model.sample.rows), dtype=np.int32), model), (n,))


@compiled(per_row=True)
def _exactly(model: Model) -> Array:
    return _at(slice(None), model)


def _at(chosen: Array | slice, model: Model) -> Array:
    cleaned = model.cleaned(least_rows=2)
    return jnp.where(_counts(model, cleaned)[chosen], log_without_own(model, cleaned, chosen), 0)


def _gridded(_: Array, model: Model) -> tuple[Array, Array]:
    cleaned = model.cleaned(least_rows=2)
    logs, unsure = gridded_log_sum(cleaned.x, gridded.own_densities(model, cleaned), model, cleaned)
    logs += model.log_slope(cleaned.x) - log_mass_of_others(model, cleaned)
    counts = _counts(model, cleaned)
    return jnp.where(counts, logs, 0), unsure & counts


def _counts(model: Model, cleaned: Cleaned) -> Array:
    present = model.sample.present
    return jnp.ones(len(cleaned.w), bool) if present is None else present | ~cleaned.ok


_QUESTION = Question(compiled()(_at), _gridded)
