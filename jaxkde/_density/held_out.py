"""The density at a row, as a fresh draw that landed there would find it.

The row's own kernels are left out, and so are those of its copies, as in a resample or a Metropolis
chain. But rounding and atoms tie rows that are distinct draws, and those still count.
"""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._density import gridded
from jaxkde._density.auto import Question
from jaxkde._density.mix import log_add
from jaxkde._density.model import Cleaned, Model
from jaxkde._density.pdf import gridded_log_sum, log_from_others, log_mass_of_others
from jaxkde._inputs.groups import weight_of_group
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.programs import compiled
from jaxkde._survey.copies import Copies


def own_mass(copies: Copies | None, model: Model, cleaned: Cleaned) -> tuple[Array, Array]:
    """For each row, its weight with its copies', and the share of that which is one draw."""
    w, counts = cleaned.w, model.sample.counts
    weight, draws = w, jnp.ones_like(w) if counts is None else counts
    if copies is not None:
        weight, draws = jnp.zeros_like(w).at[copies.labels].add(w)[copies.labels], copies.draws
    # A group is left out whole.
    return weight, 1 / jnp.maximum(draws, 1) if model.sample.groups is None else jnp.ones_like(w)


def log_held_out(
    chosen: Array | slice, copies: Copies | None, model: Model, cleaned: Cleaned
) -> Array:
    """At the `chosen` rows, in the user's units."""
    (x, w, *_), groups = cleaned, model.sample.groups
    labels = jnp.arange(len(w)) if copies is None else copies.labels
    labels = labels if groups is None else jnp.stack([labels, groups])
    logs = log_from_others(x[:, chosen], (labels[..., chosen], labels), model, cleaned)
    share = own_mass(copies, model, cleaned)[1]

    def with_other_draws() -> Array:
        own, whole = share[chosen], log_from_others(x[:, chosen], None, model, cleaned)
        both = log_add(logs + jnp.log(own), whole + jnp.log1p(-jnp.where(own < 1, own, 0)))
        return jnp.where(own < 1, both, logs)

    if groups is None and (copies is not None or model.sample.counts is not None):
        logs = cond_any((share < 1).any(), with_other_draws, logs)
    return _per_fresh_draw(logs, chosen, copies, model, cleaned)


def _gridded(chosen: Array, model: Model, copies: Copies) -> tuple[Array, Array]:
    """For rows without groups. A row's copies have the same kernels as it has."""
    cleaned = model.cleaned(least_rows=2)
    w, (weight, share) = cleaned.w, own_mass(copies, model, cleaned)
    own = gridded.own_densities(model, cleaned) * (weight * share / jnp.where(w > 0, w, 1))
    logs, unsure = gridded_log_sum(cleaned.x[:, chosen], own[chosen], model, cleaned)
    return _per_fresh_draw(logs, chosen, copies, model, cleaned), unsure & (w[chosen] > 0)


def _exact(chosen: Array, model: Model, copies: Copies) -> Array:
    return log_held_out(chosen, copies, model, model.cleaned(least_rows=2))


HELD_OUT = Question(compiled()(_exact), _gridded)


def _per_fresh_draw(
    logs: Array, chosen: Array | slice, copies: Copies | None, model: Model, cleaned: Cleaned
) -> Array:
    """From the log of the sum over the other draws."""
    (x, w, *_), groups = cleaned, model.sample.groups
    weight, share = own_mass(copies, model, cleaned)
    lone = (weight <= w) & (share == 1) if groups is None else weight <= weight_of_group(w, groups)
    rest = jnp.log1p(-jnp.where(lone, 0, weight * share))
    logs -= jnp.where(lone, log_mass_of_others(model, cleaned), rest)[chosen]
    if (blocks := model.blocks) is not None and blocks.optimism is not None:
        each = jnp.where(blocks.row < 0, 0, stop_gradient(blocks.optimism))
        logs -= jnp.zeros_like(w).at[blocks.row].max(each)[chosen]
    return logs + model.log_slope(x[:, chosen])
