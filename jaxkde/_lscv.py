"""The LSCV criterion as a public function, for users' own optimisers."""

from jax import Array

from jaxkde._arrays import ArrayLike
from jaxkde._density.model import Model, read_model
from jaxkde._kernels import GAUSSIAN
from jaxkde._sample import check_two_rows, read_sample
from jaxkde._selection.least_squares import CrossValidation
from jaxkde._sums.devices import compiled
from jaxkde._sums.engines import engine, uses_fft
from jaxkde._sums.folded import Mirrored


def lscv(
    data: ArrayLike,
    bandwidth: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    method: str = "exact",
) -> Array:
    """The least-squares cross-validation criterion for the Gaussian kernel.

        LSCV(H) = Σᵢⱼ wᵢwⱼ φ_2H(xᵢ − xⱼ) − 2 Σ_{i≠j} wᵢwⱼ φ_H(xᵢ − xⱼ) / (1 − Σw²)

    It is an unbiased estimate of the mean integrated squared error, less the constant ∫f².
    Arguments are as for `pdf`. On tied data it has no lower bound: `select_bandwidth` guards
    against that, and a loop of your own should too. `method` is "exact", "fft" (d ≤ 3, in time
    linear in n) or "auto", which chooses by n.

    >>> round(lscv([0.0, 1.0, 3.0], 1.0).item(), 4)
    -0.0277
    """
    sample, frame = read_sample(data, weights, bounds)
    check_two_rows(sample, "lscv")
    model = read_model(sample, frame, bandwidth, GAUSSIAN)
    fft = uses_fft(method, *sample.rows.shape, bounded=sample.bounds is not None)
    if model.needs_images and method == "fft":
        raise ValueError(
            "method='fft' needs each bounded column to be uncorrelated with the rest in the "
            "bandwidth; pass a vector bandwidth, or use method='exact'."
        )
    return _lscv(model, fft=fft)


@compiled("fft")
def _lscv(model: Model, *, fft: bool) -> Array:
    x, w, bounds, factor, _ = model.ready(least_rows=2)
    if bounds and model.needs_images:
        return CrossValidation.of(Mirrored(x, w, bounds)).value(factor)
    return CrossValidation.of(engine(x, w, bounds, fft=fft)).value(factor)
