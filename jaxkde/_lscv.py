"""The LSCV criterion as public functions: its value, and a loss for users' own optimisers."""

import jax.numpy as jnp
from jax import Array

from jaxkde._density.model import Model, read_model, resolved
from jaxkde._engines.choice import EXACT, Route, choose_route
from jaxkde._engines.folded import Mirrored
from jaxkde._engines.interface import Rows
from jaxkde._inputs.arrays import ArrayLike
from jaxkde._inputs.box import BoxLike
from jaxkde._inputs.columns import TransformLike
from jaxkde._inputs.sample import check_two_rows, read_sample
from jaxkde._kernels import GAUSSIAN
from jaxkde._numerics.programs import compiled
from jaxkde._selection.cross_validation import CrossValidation
from jaxkde._selection.reference import oversmoothed_ratio
from jaxkde._survey.spread import robust_root


def lscv(
    data: ArrayLike,
    bandwidth: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    bounds: BoxLike = None,
    periodic: BoxLike = None,
    transform: TransformLike = None,
    groups: ArrayLike | None = None,
    method: str = "exact",
) -> Array:
    """The least-squares cross-validation criterion for the Gaussian kernel.

        LSCV(H) = Σᵢⱼ wᵢwⱼ φ_2H(xᵢ − xⱼ) − 2 Σ_{i≠j} wᵢwⱼ φ_H(xᵢ − xⱼ) / (1 − Σw²)

    It is an unbiased estimate of the mean integrated squared error, less the constant ∫f².
    Arguments are as for `loo_logpdf`: with `groups`, the second sum is over pairs from different
    groups. Under a transform it is on that scale. On tied data it has no lower bound. To minimise
    it in a loop of your own, use `lscv_loss`. `method` is "exact", "fft" (d ≤ 3, in time linear in
    n) or "auto", which chooses by n.

    >>> round(lscv([0.0, 1.0, 3.0], 1.0).item(), 4)
    -0.0277
    """
    sample, frame = read_sample(
        data, weights, bounds, groups=groups, periodic=periodic, transform=transform
    )
    check_two_rows(sample, "lscv")
    model, _ = resolved(read_model(sample, frame, bandwidth, GAUSSIAN), frame)
    model.check_images()
    bounded, grouped = sample.bounds is not None, groups is not None
    route = choose_route(method, *sample.rows.shape, bounded=bounded, grouped=grouped)
    if model.needs_images and method == "fft":
        raise ValueError(
            "method='fft' needs each bounded column to be uncorrelated with the rest in the "
            "bandwidth; pass a vector bandwidth, or use method='exact'."
        )
    return _lscv(model.padded(route.row_cost(len(sample.rows))), route=route)


def lscv_loss(data: ArrayLike, bandwidth: ArrayLike, *, weights: ArrayLike | None = None) -> Array:
    """An increasing function of `lscv`, for an optimiser: n^(4/(d+4)) · ±log(1 + |LSCV| / V₀).

    V₀ is the i = j part of LSCV at a wide bandwidth that follows the data's scale. So the loss has
    no units, stays in range in any dimension, and has a curvature of about 1 to 10 at its minimum
    in `to_params`. `lscv` itself goes as h⁻ᵈ, and its gradient is soon too small to move anything.

    >>> import numpy as np
    >>> x = np.array([0.0, 1.0, 3.0])
    >>> bool(np.isclose(lscv_loss(x, 1.0), lscv_loss(1e9 * x, 1e9)))
    True
    """
    sample, frame = read_sample(data, weights)
    check_two_rows(sample, "lscv_loss")
    model, _ = resolved(read_model(sample, frame, bandwidth, GAUSSIAN), frame)
    return _lscv_loss(model.padded(EXACT.row_cost(len(sample.rows))))


@compiled("route")
def _lscv(model: Model, *, route: Route) -> Array:
    x, w, bounds, factor, _ = model.cleaned(least_rows=2)
    rows = Rows.of(x, w, bounds)._replace(groups=model.sample.groups)
    sums = (
        Mirrored(x, w, bounds, rows.apart) if bounds and model.needs_images else route.engine(rows)
    )
    return CrossValidation.of(rows).value(sums, factor)


@compiled()
def _lscv_loss(model: Model) -> Array:
    x, w, _, factor, _ = model.cleaned(least_rows=2)
    rows = Rows.of(x, w, None)
    sd = jnp.diag(robust_root(x, w, rows.own, full=False)[1])
    # A constant column has no scale of its own, and borrows one.
    sd = jnp.where(sd == 0, jnp.where(sd.max() == 0, 1, sd.max()), sd)
    criterion = CrossValidation.of(rows)
    wide = oversmoothed_ratio(1 / rows.own, model.d) * sd
    return criterion.loss(criterion.scaled(EXACT.engine(rows), factor), wide)
