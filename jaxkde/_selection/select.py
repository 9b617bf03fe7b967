"""`select_bandwidth`: checks a request, and hands it to the compiled selector."""

import contextlib
import numbers
from typing import NamedTuple

import jax.numpy as jnp
import optax

from jaxkde._arrays import ArrayLike, cast, check_choice, is_traced
from jaxkde._bandwidth import read_bandwidth
from jaxkde._frame import Frame
from jaxkde._kernels import Kernel, read_kernel
from jaxkde._sample import Sample, read_sample
from jaxkde._selection.criteria import BUILT_IN
from jaxkde._selection.degenerate import check_shape, explain
from jaxkde._selection.descent import Method
from jaxkde._selection.optimizer import DEFAULT_OPTIMIZER
from jaxkde._selection.plan import Plan, UsersCriterion
from jaxkde._selection.prepare import as_given, padded
from jaxkde._selection.progress import progress_bar
from jaxkde._selection.result import Selection, Status
from jaxkde._selection.search import RULES, search
from jaxkde._selection.structure import STRUCTURES, Structure
from jaxkde._sums.engines import uses_fft

CRITERIA = ("lscv", *RULES, *BUILT_IN)
_MAX_STEPS = 1000


class Options(NamedTuple):
    """The keywords that `fit` shares with `select_bandwidth`."""

    criterion: str | UsersCriterion = "lscv"
    structure: str = "full"
    method: str = "auto"
    optimizer: optax.GradientTransformation | None = None
    init: ArrayLike | None = None
    max_steps: int = _MAX_STEPS
    guard: bool = True
    trace: bool = False
    progress: bool = False


def select_bandwidth(
    data: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    kernel: str | Kernel = "gaussian",
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    criterion: str | UsersCriterion = "lscv",
    structure: str = "full",
    method: str = "auto",
    optimizer: optax.GradientTransformation | None = None,
    init: ArrayLike | None = None,
    max_steps: int = _MAX_STEPS,
    guard: bool = True,
    trace: bool = False,
    progress: bool = False,
) -> Selection:
    """Chooses a bandwidth: by default, the local minimum of LSCV below an oversmoothed start.

    The result is differentiable in `data` and `weights`. Data that no bandwidth suits, such as a
    constant column, raise an error; under a JAX transform they give NaN and `Status.INVALID`.

    Args:
        data: Shape (n,) or (n, d).
        weights: Non-negative sampling weights, shape (n,). A row of weight 0 is absent.
        kernel: As for `pdf`. The search is for a Gaussian, whose bandwidth is then converted.
        bounds: As for `pdf`. A bounded column gets no covariance with the others, and a
            bandwidth no greater than its width.
        criterion: "lscv", "plugin", "normal" (the normal reference on a robust scale), "mixture"
            (the exact MISE of a fitted normal mixture), "scv" (smoothed cross-validation),
            "likelihood" (leave-one-out), or a JAX function f(data, bandwidth, weights) to
            minimise. That gets the data and the bandwidth in your units, and weights that sum to 1.
        structure: "full", "diagonal", or "scalar" for H = h²I.
        method: "exact", "fft" (d ≤ 3, in time linear in n), or "auto" for the faster.
        optimizer: Any optax optimiser. None is L-BFGS with a bounded step.
        init: A bandwidth to start from.
        max_steps: The most optimiser steps to take.
        guard: Return the plug-in bandwidth where the criterion has no sound minimum, as on
            tied data. False gives the raw descent, which may collapse.
        trace: Record the bandwidth and the criterion at each step.
        progress: Show a tqdm bar. Under a JAX transform there is none.

    >>> from jaxkde.datasets import faithful
    >>> result = select_bandwidth(faithful()[:, 0])
    >>> round(result.bandwidth.item(), 3), result.converged.item()
    (0.103, True)
    """
    options = Options(
        criterion, structure, method, optimizer, init, max_steps, guard, trace, progress
    )
    return select(*read_sample(data, weights, bounds), read_kernel(kernel), options)


def select(sample: Sample, frame: Frame, kernel: Kernel, options: Options) -> Selection:
    _check(options, sample)
    criterion, structure, method, optimizer, init, max_steps, guard, trace, progress = options
    shape = Structure(structure, sample.rows.shape[1], sample.bounded)
    check_shape(sample, shape)
    if init is not None:
        init = cast(read_bandwidth(init, frame, "init"), sample.rows.dtype)

    fft = uses_fft(method, *sample.rows.shape, bounded=sample.bounds is not None)
    # Under `jit` with constant data, only a new operation shows that this is a trace.
    progress = bool(progress) and not is_traced((sample, init, jnp.negative(0.0)))
    descent = Method(
        shape, optimizer or DEFAULT_OPTIMIZER, int(max_steps), bool(guard), bool(trace), progress
    )
    ratio = kernel.canonical_ratio(shape.d)
    plan = Plan(criterion, fft, descent, bool(guard), ratio, scalar_result=not frame.event_shape)
    rows = as_given(sample, frame) if callable(criterion) else padded(sample)
    with progress_bar() if progress else contextlib.nullcontext():
        result = search(rows, init, plan)
    if not is_traced(result) and int(result.status) == Status.INVALID:
        explain(sample, frame, shape, own=callable(criterion))
    return result


def _check(options: Options, sample: Sample) -> None:
    criterion, structure, method, optimizer, init, max_steps, _, trace, _ = options
    if not callable(criterion):
        check_choice("criterion", criterion, CRITERIA)
    check_choice("structure", structure, STRUCTURES)
    if not isinstance(max_steps, numbers.Integral) or max_steps < 0:
        raise ValueError(f"max_steps must be a Python integer >= 0, not {max_steps!r}.")
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(f"optimizer must be like optax.adam(0.05), or None, not {optimizer!r}.")
    if criterion in RULES and (optimizer is not None or init is not None or trace):
        raise ValueError(
            f"criterion={criterion!r} runs no search, so leave out optimizer, init and trace."
        )
    if method == "fft" and (callable(criterion) or criterion == "likelihood"):
        raise ValueError("this criterion has no FFT route; leave out method.")
    if criterion == "mixture" and sample.bounds is not None:
        raise ValueError(
            "criterion='mixture' does not support bounds, because a normal mixture has no edge; "
            "use 'lscv', 'scv' or 'plugin'."
        )
