"""`select_bandwidth`: checks a request, and hands it to the compiled selector."""

import dataclasses
import numbers
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax

from jaxkde._engines.choice import EXACT, Route, choose_route, is_too_many_for_exact
from jaxkde._inputs.arrays import (
    ArrayLike,
    cast,
    check_choice,
    check_fits,
    inspect,
    numeric,
    on_host,
    to_device,
)
from jaxkde._inputs.bandwidth import read_bandwidth
from jaxkde._inputs.box import BoxLike
from jaxkde._inputs.columns import TransformLike
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.groups import check_balance
from jaxkde._inputs.precision import check_clusters, check_precision
from jaxkde._inputs.sample import Sample, read_sample
from jaxkde._kernels import Kernel, read_kernel
from jaxkde._numerics import devices
from jaxkde._numerics.tracing import Numeric, is_staged, is_traced
from jaxkde._selection.criteria import RECIPES, recipe_for
from jaxkde._selection.degenerate import check_shape, explain
from jaxkde._selection.descent import MAX_STEPS, Method
from jaxkde._selection.optimizer import DEFAULT_OPTIMIZER
from jaxkde._selection.plan import Plan, Request, UsersCriterion
from jaxkde._selection.prepare import as_given, padded
from jaxkde._selection.progress import progress_bar
from jaxkde._selection.result import Selection, Status, first_of
from jaxkde._selection.search import search
from jaxkde._selection.solve import survey_for
from jaxkde._selection.structure import STRUCTURES, Structure

# A trace has an entry for every step that may be taken, and each costs time even if it is not.
_MOST_TRACED_STEPS = 10**6
_MATRICES_HELD = 32  # By a search, mostly in the optimiser's memory.


class Options(NamedTuple):
    """The keywords that `fit` passes on to `select_bandwidth`."""

    criterion: str | UsersCriterion = "auto"
    structure: str = "full"
    method: str = "auto"
    floor: ArrayLike | None = None
    optimizer: optax.GradientTransformation | None = None
    init: ArrayLike | None = None
    max_steps: int = MAX_STEPS
    guard: bool = True
    trace: bool = False
    progress: bool = False


def select_bandwidth(
    data: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    kernel: str | Kernel = "gaussian",
    bounds: BoxLike = None,
    periodic: BoxLike = None,
    transform: TransformLike = None,
    groups: ArrayLike | None = None,
    criterion: str | UsersCriterion = "auto",
    structure: str = "full",
    method: str = "auto",
    floor: ArrayLike | None = None,
    optimizer: optax.GradientTransformation | None = None,
    init: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
    guard: bool = True,
    trace: bool = False,
    progress: bool = False,
) -> Selection:
    """Chooses a bandwidth: by default, a minimum of LSCV that is steadied against its own noise.

    The result is differentiable in `data` and `weights`. Data that no bandwidth suits, such as a
    constant column, raise an error; under a JAX transform they give NaN and `Status.INVALID`.

    Args:
        data: Shape (n,) or (n, d).
        weights: Non-negative sampling weights, shape (n,). A row of weight 0 is absent.
        counts: Whole numbers, shape (n,). The result is that of repeating each row so often.
        kernel: As for `pdf`. The search is for a Gaussian, whose bandwidth is then converted.
        bounds: As for `pdf`. A bounded column gets no covariance with the others, and a
            bandwidth no greater than its width.
        periodic: As for `pdf`. Such a column also gets no covariance with the others.
        transform: As for `pdf`. The bandwidth, `floor` and `init` are on its scale.
        groups: A label for each row, shape (n,). Rows of one group never predict each other.
        criterion: "auto", "lscv" (the textbook criterion), "plugin", "normal" (the normal reference
            on a robust scale), "mixture" (the exact MISE of a fitted normal mixture), "scv"
            (smoothed cross-validation), "likelihood" (leave-one-out), or a JAX function
            f(data, bandwidth, weights) to minimise. That gets the data and the bandwidth in your
            units, and weights that sum to 1.
        structure: "full", "diagonal", or "scalar" for H = h²I.
        method: "exact", "fft" (d ≤ 3, in time linear in n), or "auto" for the faster. For d > 3
            and n > 20,000, that sums the default criterion over a subset of the pairs.
        floor: The least deviation of the kernel, a scalar or (d,). With a positive one, constant
            and collinear columns are fine.
        optimizer: Any optax optimiser. None is L-BFGS with a bounded step.
        init: A bandwidth to start from.
        max_steps: The most optimiser steps to take.
        guard: Allow for ties, and fall back to "auto" where another criterion has no sound
            minimum. False gives the raw descent, which may collapse; for "auto", that of "lscv".
        trace: Record the bandwidth and the criterion at each step.
        progress: Show a tqdm bar. Under a JAX transform there is none.

    >>> from jaxkde.datasets import faithful
    >>> result = select_bandwidth(faithful()[:, 0], criterion="lscv")
    >>> round(result.bandwidth.item(), 3), result.converged.item()
    (0.103, True)
    """
    options = Options(
        criterion, structure, method, floor, optimizer, init, max_steps, guard, trace, progress
    )
    sample, frame = read_sample(
        data, weights, bounds, counts, groups=groups, periodic=periodic, transform=transform
    )
    return select(sample, frame, *prepare(sample, frame, read_kernel(kernel), options))


def prepare(
    sample: Sample, frame: Frame, kernel: Kernel, options: Options, *, parts: bool = False
) -> tuple[Request, Plan]:
    """Checks the options, and surveys the rows; with their `parts`, if those are wanted."""
    _check(options, sample)
    criterion, structure, method, floor, optimizer, init, max_steps, guard, trace, progress = (
        options
    )
    d = sample.rows.shape[1]
    shape = Structure(structure, d, sample.bounded)
    check_fits((_MATRICES_HELD, d, d), f"a search in {d:,} columns", "give a bandwidth")
    if init is not None:
        init = cast(read_bandwidth(init, frame, "init"), sample.rows.dtype)
    if floor is not None:
        floor = _read_floor(floor, frame, sample.rows.dtype)
    if criterion == "auto" and not guard:
        criterion = "lscv"

    route, ratio = _route(sample, criterion, method), kernel.canonical_ratio(d)
    rows = as_given(sample, frame) if callable(criterion) else padded(sample, route)
    jacobian = frame.jacobian
    if jacobian is not None and callable(criterion):
        jacobian = dataclasses.replace(jacobian, origin=0 * jacobian.origin)
    traced = is_traced((rows, init, floor, jacobian)) or is_staged()
    progress = bool(progress) and not traced
    max_steps = min(int(max_steps), np.iinfo(np.int32).max)
    descent = Method(
        shape, optimizer or DEFAULT_OPTIMIZER, max_steps, bool(guard), bool(trace), progress
    )
    plan = Plan(criterion, route, descent, bool(guard), ratio, not frame.event_shape)
    found = survey_for(rows, jacobian, plan, parts=parts)
    return Request(rows, found, init, None if floor is None else floor / ratio, jacobian), plan


def select(sample: Sample, frame: Frame, request: Request, plan: Plan) -> Selection:
    criterion, shape = plan.criterion, plan.structure
    check_shape(sample, shape, floored=request.floor is not None)
    if sample.groups is not None:
        check_balance(sample.groups, sample.weights)
    if plan.guard and criterion != "normal":
        check_clusters(sample, frame)
    if plan.method.progress:
        with progress_bar() as finish:
            result = search(request, plan)
            finish(result.steps, result.value)
    else:
        result = search(request, plan)
    if not is_traced(result) and int(result.status) == Status.INVALID:
        explain(sample, frame, shape, own=callable(criterion))
    if plan.guard:
        result = _if_resolved(result, sample)
    return result if callable(criterion) else _with_atoms_in_users_units(result, frame)


def _route(sample: Sample, criterion: str | UsersCriterion, method: str) -> Route:
    (n, d), counts = sample.rows.shape, sample.counts
    # The FFT keeps more digits than exact sums do for a table of very many observations.
    total = n if counts is None else max(n, int(inspect(lambda xp, c: c.sum(), counts) or 0))
    route = choose_route(
        method, total, d, bounded=sample.bounds is not None, grouped=sample.groups is not None
    )
    if recipe_for(criterion).by_rows:
        return EXACT
    # Only the default is steadied against the noise of a subset. Drawing one would gather shards.
    if route.is_exact and method == criterion == "auto" and devices.count() == 1:
        return Route(subsampled=is_too_many_for_exact(n))
    return route


def _if_resolved(result: Selection, sample: Sample) -> Selection:
    bandwidth, _ = check_precision(sample, result.bandwidth)
    if not is_traced(bandwidth):
        return result
    status = first_of((jnp.isnan(bandwidth).any(), Status.INVALID), otherwise=result.status)
    return dataclasses.replace(result, bandwidth=bandwidth, status=status)


def _with_atoms_in_users_units(result: Selection, frame: Frame) -> Selection:
    ties, (leading, trailing) = result.ties, frame.origin
    if ties is None or not (is_traced(leading) or np.any(leading) or frame.axes):
        return result
    atom, share = on_host(ties.atom) + trailing + leading, on_host(ties.atom_share)
    xp = np if isinstance(atom, np.ndarray) else jnp
    # Far from the origin, a code of 0 has been rounded.
    known = abs(atom) > np.finfo(atom.dtype).eps * abs(leading)
    atom = to_device(xp.where(share > 0, frame.from_working(xp.where(known, atom, 0)), 0))
    return dataclasses.replace(result, ties=dataclasses.replace(ties, atom=atom))


def _read_floor(floor: ArrayLike, frame: Frame, dtype: np.dtype) -> Numeric:
    array, d = cast(numeric(floor, "floor"), dtype), frame.origin.shape[1]
    if array.shape not in ((), (d,)):
        raise ValueError(f"floor must be a scalar or {d} deviation(s), not shape {array.shape}.")
    if inspect(lambda xp, f: not (xp.isfinite(f) & (f >= 0)).all(), array):
        raise ValueError(f"floor must be finite and >= 0, not {array.tolist()}.")
    frame.check_columns(floor, "floor")
    return (np if isinstance(array, np.ndarray) else jnp).broadcast_to(array, (d,))


def _check(options: Options, sample: Sample) -> None:
    criterion, structure, method, _, optimizer, init, max_steps, _, trace, _ = options
    if isinstance(criterion, str) and criterion.lower() in ("scott", "silverman"):
        raise ValueError(
            f"there is no criterion {criterion!r}; 'normal' is Silverman's rule on a robust scale, "
            "and Scott's is the bandwidth np.cov(data.T) * n ** (-2 / (d + 4)), or its root for "
            "one column."
        )
    if not callable(criterion):
        check_choice("criterion", criterion, RECIPES)
    recipe = recipe_for(criterion)
    check_choice("structure", structure, STRUCTURES)
    if not isinstance(max_steps, numbers.Integral) or max_steps < 0:
        raise ValueError(f"max_steps must be a Python integer >= 0, not {max_steps!r}.")
    if trace:
        instead = "pass a smaller max_steps, or leave out trace"
        if max_steps > _MOST_TRACED_STEPS:
            raise ValueError(f"a trace holds at most {_MOST_TRACED_STEPS:,} steps; {instead}.")
        check_fits((max_steps + 1, sample.rows.shape[1] ** 2), "the trace", instead)
    if optimizer is not None and not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be like optax.adam(0.05), or None, not {optimizer!r}.")
    if not recipe.descends and (optimizer is not None or init is not None or trace):
        raise ValueError(
            f"criterion={criterion!r} runs no search, so leave out optimizer, init and trace."
        )
    if method == "fft" and recipe.by_rows:
        raise ValueError("this criterion has no FFT route; leave out method.")
    if sample.counts is not None and recipe.by_rows:
        raise ValueError("this criterion does not support counts; repeat the rows, or use 'auto'.")
    if sample.groups is not None and callable(criterion):
        raise ValueError("your own criterion does not get groups; let it close over them instead.")
    if criterion == "mixture" and sample.bounds is not None:
        raise ValueError(
            "criterion='mixture' does not support bounds or periods, because a normal mixture has "
            "no edge; use 'auto', 'scv' or 'plugin'."
        )
