"""Finds the parts' bandwidths, and lets held-out rows choose how far to shrink them, or one H."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._density.held_out import log_held_out
from jaxkde._density.model import Model
from jaxkde._inputs.sample import Sample
from jaxkde._kernels import GAUSSIAN
from jaxkde._numerics.factors import in_units
from jaxkde._numerics.lanes import choose, cond_any
from jaxkde._numerics.namespaces import each, is_on_hand, numpy_or_jax
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import Numeric, constant, is_staged, is_traced
from jaxkde._parts.search import part_floor, search_parts
from jaxkde._parts.sharing import Shared, share_out
from jaxkde._parts.split import Split, in_parts
from jaxkde._parts.widths import Searched, Setting, can_shrink, settle
from jaxkde._selection.plan import Plan, Request
from jaxkde._selection.search import run_flow
from jaxkde._survey.growth import MOST_PARTS, PART_ROWS
from jaxkde._survey.mixture import NORMAL_SPAN, log_widths
from jaxkde._survey.subsample import subsample

# The settings that are tried. The last all but gives the pilot itself.
_SETTINGS = Setting(np.array([1, 1.3, 1.7, 3.5]), np.array([0, 0.5, 1, 1]))
# In nats a row, what parts must gain on one H for each column, since they put shoulders on a smooth
# density. But they may lose a little where the pilot all but fits, or where one H draws ripples:
_LEAST_GAIN, _MOST_LOSS = 0.03, 0.005
# that is, where this share of the rows want a kernel over twice as wide.
_RIPPLING = 0.05
# So few rows cannot show the far ones that one H would lose most at, and the pilot's word counts.
_FEW_ROWS = 10


def choose_parts(model: Model, request: Request, plan: Plan, *, always: bool, given: bool) -> Split:
    """`model` has the one H. If that was `given`, the parts' kernels are as large on average."""
    no_rows = Sample(np.zeros((0, model.d), request.sample.rows.dtype), None, request.sample.bounds)
    bare = dataclasses.replace(model, sample=no_rows)  # So that no program depends on their number.
    plan = plan._replace(method=plan.method._replace(trace=False, progress=False))
    return run_flow(_split, bare, request, plan=plan, always=always, given=given)


def _split(model: Model, request: Request, *, plan: Plan, always: bool, given: bool) -> Split:
    found, dtype = request.survey, request.sample.rows.dtype
    blank = Split.of_one_part(found, dtype, always=always)
    settings = Setting(*(array.astype(dtype) for array in _SETTINGS))

    def search(request: Request) -> Searched:
        shared, floor = share_out(request.sample, found), part_floor(found.columns, request.floor)
        return Searched(shared, *search_parts(shared.parts, request, plan), floor)

    def settled(searched: Searched, setting: Setting) -> Split:
        whole = np.ones((), dtype)
        return settle(blank, model, searched, setting, whole, structure=plan.structure)

    def split() -> Split:
        if given:
            first = Setting(*(a[0] for a in settings))
            return _as_large_as(settled(search(request), first), model.bandwidth)
        # An eager `grad` chooses by the values alone, and differentiates only parts that it keeps.
        twice = is_traced(request) and is_on_hand(constant(request)) and not is_staged()
        searched = search(constant(request) if twice else request)
        setting, worthwhile = _choose(blank, constant(model), constant(searched), settings, plan)
        return cond_any(
            always or worthwhile,
            lambda: settled(search(request) if twice else searched, setting),
            blank,
        )

    return cond_any(always or found.parts.any(), split, blank)


def _choose(
    blank: Split, model: Model, searched: Searched, settings: Setting, plan: Plan
) -> tuple[Setting, Numeric]:
    """The best of the settings, and whether it is worth having in place of one H."""
    xp = np if is_on_hand((blank, model, searched)) and not is_staged() else jnp
    trial, thinning, rows, w = _on_the_table(model, searched.shared)

    def score(setting: Setting, split_up: Numeric) -> Numeric:
        split = settle(blank, trial, searched, setting, thinning, structure=plan.structure)
        return _likelihood(in_parts(trial, choose(split_up, split, blank)), rows, w)

    number = np.arange(-1, len(settings.widening))  # The first is for one H.
    scores = each(xp, score, Setting(*(a[number] for a in settings)), number >= 0)
    return _verdict(scores, settings, trial, searched, blank)


@numpy_or_jax
def _verdict(
    xp: Any, scores: Numeric, settings: Setting, model: Model, searched: Searched, blank: Split
) -> tuple[Setting, Numeric]:
    H = in_units(xp, model.bandwidth, blank.scale.span)
    best, sizes = scores[1:].argmax(), _log_ratios(xp, H, searched.bandwidths)
    rippling = searched.shared.pilot.weights @ (sizes > np.log(2)).astype(H.dtype) > _RIPPLING
    pilot_fits = (best == len(scores) - 2) & can_shrink(model).all()
    needed = xp.where(rippling | pilot_fits, -_MOST_LOSS, _LEAST_GAIN * model.d)
    needed -= (_FEW_ROWS / searched.sizes.sum()) ** 2
    worthwhile = (scores[1 + best] > scores[0] + needed) | blank.atoms.is_spike.any()
    return Setting(*(a[best] for a in settings)), worthwhile


@numpy_or_jax
def _on_the_table(xp: Any, model: Model, shared: Shared) -> tuple[Any, ...]:
    """The one H's estimate of the table alone; its share of the rows; and some to hold out."""
    table, parts, d, h = shared.table, shared.parts, model.d, model.bandwidth
    counts = xp.maximum(table.counts, 1)
    used = shared.pilot.weights > 0
    whole = 1 / xp.where(used, shared.pilot.weights**2 / parts.full_size, 0).sum()
    thinning = xp.where(shared.is_whole, 1, xp.minimum(1 / (table.w**2 / counts).sum() / whole, 1))
    ratio = thinning ** (-1 / (d + 4)) / model.kernel.canonical_ratio(d)
    H = (h * ratio ** max(h.ndim, 1)).astype(h.dtype)
    sample = Sample(shared.x.T, table.w, model.sample.bounds, counts, groups=shared.groups)
    # Far rows are where one H loses most.
    reach = xp.minimum(xp.abs(table.z).max(0), len(counts))
    rows, factor = subsample(
        xp, table.w * (1 + (NORMAL_SPAN * reach) ** 2), table.tickets, min(PART_ROWS, len(counts))
    )
    trial = dataclasses.replace(model, sample=sample, bandwidth=H, kernel=GAUSSIAN)
    return trial, thinning.astype(H.dtype), rows.astype(np.int32), table.w[rows] * factor


@compiled()
def _likelihood(model: Model, rows: Array, w: Array) -> Array:
    """The mean log density of these rows, each held out."""
    logs = log_held_out(rows, None, model, model.cleaned())
    return jnp.where(w > 0, w * logs, 0).sum() / w.sum()


@numpy_or_jax
def _as_large_as(xp: Any, split: Split, bandwidth: Numeric) -> Split:
    """With the parts' kernels scaled alike, to the volume of this one as a mean over the rows."""
    own, wide = split.bandwidths[:MOST_PARTS], split.bandwidths[MOST_PARTS:]
    sizes = _log_ratios(xp, in_units(xp, bandwidth, split.scale.span).astype(own.dtype), own)
    own = own * xp.exp(-2 * split.pilot.weights @ sizes)
    return dataclasses.replace(split, bandwidths=xp.concatenate([own, wide]))


def _log_ratios(xp: Any, H: Numeric, bandwidths: Numeric) -> Numeric:
    """The log of each bandwidth's width over that of H, as a mean over directions."""
    sizes = log_widths(xp, xp.concatenate([H[None], bandwidths]))
    return sizes[1:] - sizes[0]
