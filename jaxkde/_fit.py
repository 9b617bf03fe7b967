"""`fit`: reads the data, surveys them, selects one H, and then one for each part."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxkde._density.model import Model, read_model, resolved
from jaxkde._inputs.arrays import ArrayLike, to_device
from jaxkde._inputs.box import BoxLike
from jaxkde._inputs.columns import TransformLike
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.sample import Sample, read_sample
from jaxkde._kde import KDE
from jaxkde._kernels import Kernel, read_kernel
from jaxkde._parts.choice import choose_parts
from jaxkde._parts.split import Split
from jaxkde._selection.select import Options, prepare, select
from jaxkde._survey.survey import copies_of


def fit(
    data: ArrayLike,
    bandwidth: ArrayLike | str = "auto",
    *,
    weights: ArrayLike | None = None,
    counts: ArrayLike | None = None,
    scales: ArrayLike | None = None,
    kernel: str | Kernel = "gaussian",
    bounds: BoxLike = None,
    periodic: BoxLike = None,
    transform: TransformLike = None,
    groups: ArrayLike | None = None,
    adaptive: bool | str = "auto",
    adjust: ArrayLike = 1.0,
    **options: Any,
) -> KDE:
    """A kernel density estimate of `data`, differentiable through the choice of bandwidth.

    Args:
        data: Shape (n,) or (n, d).
        bandwidth: A bandwidth as for `pdf`, or a criterion to select one by.
        weights: Non-negative sampling weights, shape (n,). A row of weight 0 is absent.
        counts: Whole numbers, shape (n,). The result is that of repeating each row so often.
        scales, kernel: As for `pdf`. With scales, give the bandwidth.
        bounds, periodic, transform: As for `pdf`.
        groups: A label for each row, shape (n,), such as its block of a chain or a track. Rows of
            one group never predict each other, in the search, `hdr_levels` or `band`.
        adaptive: Whether to share the rows among a few parts, each with its own bandwidth, and take
            atoms as point masses. With "auto", only where the bandwidth is "auto" too, and the
            parts predict held-out rows better.
        adjust: Multiplies the kernel's widths. `selection` keeps the bandwidth as it was selected.
        **options: The other keywords of `select_bandwidth`.

    >>> from jaxkde.datasets import faithful
    >>> round(fit(faithful()).pdf([4.4, 80.0]).item(), 3)
    0.04
    """
    if unknown := ", ".join(options.keys() - set(Options._fields)):
        raise TypeError(f"fit has no keyword {unknown}; it passes on {', '.join(Options._fields)}.")
    kernel, adaptive = read_kernel(kernel), _read_adaptive(adaptive, bandwidth, scales, options)
    sample, frame = read_sample(
        data,
        weights,
        bounds,
        counts,
        groups=groups,
        scales=scales,
        periodic=periodic,
        transform=transform,
    )
    if isinstance(bandwidth, str) or callable(bandwidth):
        if bandwidth != "auto" and options.get("criterion", bandwidth) != bandwidth:
            raise TypeError("name the criterion once, as bandwidth or as criterion.")
        if scales is not None:
            raise ValueError(
                "scales multiply a given bandwidth; pass one, such as fit(data).bandwidth."
            )
        options = {"criterion": bandwidth, **options}
        return _select(sample, frame, kernel, Options(**options), adaptive, adjust)
    if options:
        raise TypeError(f"the bandwidth is given, so leave out {', '.join(options)}.")
    model = read_model(sample, frame, bandwidth, kernel)
    split = _split_like(model, frame, Options()) if adaptive else None
    return _finish(KDE(None, model, frame, split), adjust)


def refit(kde: KDE, columns: list[int]) -> KDE:
    """An estimate of these columns alone, with the default bandwidth for them.

    It keeps all else that `kde`, which has a selection, was fitted with.
    """
    assert kde.selection is not None
    held, frame = kde._held, kde._frame.take(columns)
    sample = dataclasses.replace(held.sample, scales=None).take(columns)
    adaptive: bool | str = held.blocks is not None and "auto"
    if kde._split is not None:
        adaptive = kde._split.always or "auto"
    ratio = np.ravel(kde.bandwidth)[0] / np.ravel(kde.selection.bandwidth)[0]
    adjust = float(ratio) ** (0.5 if kde.bandwidth.ndim == 2 else 1)
    return _select(sample, frame, held.kernel, Options(), adaptive, adjust)


def _select(
    sample: Sample,
    frame: Frame,
    kernel: Kernel,
    options: Options,
    adaptive: bool | str,
    adjust: ArrayLike,
) -> KDE:
    is_default = options.criterion == "auto" and options.guard
    request, plan = prepare(sample, frame, kernel, options, parts=is_default and bool(adaptive))
    selection = select(sample, frame, request, plan)
    model = Model(sample, selection.bandwidth, kernel, True, frame.jacobian)
    split = copies = None
    if is_default:
        copies = copies_of(request.survey, len(sample.rows))
    if adaptive and is_default:
        split = choose_parts(model, request, plan, always=adaptive != "auto", given=False)
    elif adaptive:
        split = _split_like(model, frame, Options(structure=options.structure, floor=options.floor))
    # A raw descent may collapse, and says so in its status.
    return _finish(KDE(selection, model, frame, split, copies), adjust, check=options.guard)


def _split_like(model: Model, frame: Frame, options: Options) -> Split:
    """Parts whose kernels are, on average, as large as the model's."""
    request, plan = prepare(model.sample, frame, model.kernel, options, parts=True)
    return choose_parts(model, request, plan, always=True, given=True)


def _finish(kde: KDE, adjust: ArrayLike, *, check: bool = True) -> KDE:
    model, frame, split = kde._held, kde._frame, kde._split
    if not (isinstance(adjust, float) and adjust == 1):
        model, split = model.widened(adjust), split and split.widened(adjust)
    if check:
        model, frame = resolved(model, frame)
    model.check_images()
    model, split = jax.tree.map(to_device, (model, split))
    return KDE(kde.selection, model, frame, split, kde._copies)


def _read_adaptive(
    adaptive: bool | str, bandwidth: Any, scales: ArrayLike | None, options: dict[str, Any]
) -> bool | str:
    """False in place of "auto", unless the bandwidth is left to the default too."""
    if isinstance(adaptive, bool | np.bool_):
        if adaptive and scales is not None:
            raise ValueError("adaptive=True chooses the widths; leave out scales, or adaptive.")
        return bool(adaptive)
    if not isinstance(adaptive, str) or adaptive != "auto":
        raise ValueError(f"adaptive must be True, False or 'auto', not {adaptive!r}.")
    named = bandwidth, options.get("criterion", "auto")
    is_default = all(isinstance(name, str) and name == "auto" for name in named)
    return "auto" if is_default and options.get("guard", True) else False
