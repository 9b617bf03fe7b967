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
from jaxkde._inputs.padding import trim
from jaxkde._inputs.sample import Sample, read_sample
from jaxkde._kde import KDE
from jaxkde._kernels import Kernel, read_kernel
from jaxkde._parts.choice import choose_parts
from jaxkde._selection.select import Options, prepare, select
from jaxkde._survey.survey import copies_in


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
        return _fit(sample, frame, kernel, Options(**options), adaptive, adjust)
    if options:
        raise TypeError(f"the bandwidth is given, so leave out {', '.join(options)}.")
    return _fit(sample, frame, kernel, bandwidth, adaptive, adjust)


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
    return _fit(sample, frame, held.kernel, Options(), adaptive, adjust)


def _fit(
    sample: Sample,
    frame: Frame,
    kernel: Kernel,
    bandwidth: Options | ArrayLike,
    adaptive: bool | str,
    adjust: ArrayLike,
) -> KDE:
    selection = split = copies = request = None
    options = bandwidth if isinstance(bandwidth, Options) else None
    is_default = options is not None and options.criterion == "auto" and options.guard
    if options is None:
        model = read_model(sample, frame, bandwidth, kernel)
    else:
        request, plan = prepare(sample, frame, kernel, options, parts=is_default and bool(adaptive))
        selection = select(sample, frame, request, plan)
        model = Model(sample, selection.bandwidth, kernel, True, frame.jacobian)
    if adaptive:
        if request is None or not is_default:
            shape = (
                {} if options is None else {"structure": options.structure, "floor": options.floor}
            )
            request, plan = prepare(sample, frame, kernel, Options(**shape), parts=True)
        split = choose_parts(model, request, plan, always=adaptive != "auto", given=not is_default)
    if request is not None and (is_default or adaptive):
        copies = jax.tree.map(lambda a: trim(a, (len(sample.rows),)), copies_in(request.survey))

    if not (isinstance(adjust, float) and adjust == 1):
        model, split = model.widened(adjust), split and split.widened(adjust)
    if options is None or options.guard:  # A raw descent may collapse, and says so in its status.
        model, frame = resolved(model, frame)
    model.check_images()
    model, split, copies = jax.tree.map(to_device, (model, split, copies))
    return KDE(selection, model, frame, split, copies)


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
