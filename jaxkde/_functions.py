"""The density as plain functions of the data. Each is shorthand for `fit` and a method."""

from jax import Array

from jaxkde._density.evaluate import check_method
from jaxkde._density.leave_one_out import leave_one_out
from jaxkde._fit import fit
from jaxkde._inputs.arrays import ArrayLike
from jaxkde._inputs.box import BoxLike
from jaxkde._inputs.columns import TransformLike
from jaxkde._inputs.sample import check_two_rows
from jaxkde._kernels import Kernel


def pdf(
    points: ArrayLike,
    data: ArrayLike,
    bandwidth: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    scales: ArrayLike | None = None,
    kernel: str | Kernel = "gaussian",
    bounds: BoxLike = None,
    periodic: BoxLike = None,
    transform: TransformLike = None,
    method: str = "auto",
) -> Array:
    """The kernel density estimate f̂(x) = Σ wᵢ K_H(x − xᵢ), with the weights normalised.

    Bad input raises an error where it is concrete, and gives NaN where it is traced.

    Args:
        points: For (n,) data any shape, which the result shares. For (n, d) data, shape (..., d),
            and the result has shape (...). A NaN point gives NaN, and an infinite one 0.
        data: Shape (n,) or (n, d), a row per observation.
        bandwidth: The kernel's standard deviation (scalar or (d,)) or its (d, d) covariance H.
        weights: Non-negative, shape (n,), at any scale. A row of weight 0 is absent.
        scales: Positive, shape (n,). Row i then has the kernel scales[i]² H, and keeps its mass.
        kernel: "gaussian", "epanechnikov", "biweight", "triweight", "uniform", or a `Kernel`.
        bounds: (low, high), each a scalar or (d,); or a dict of (low, high) by column name or
            position. None or ±inf is an open side. The density is 0 outside, and the mass that
            would fall there is folded back in.
        periodic: The two ends of a period, such as (0, 24), written as `bounds` are. The kernel is
            wrapped around it, and so are any rows and points beyond it.
        transform: "log", or "logit" between the column's bounds; or a dict of them by column. The
            kernels and the bandwidth are on that scale, and the density is in your units.
        method: "auto" takes a lattice where that is faster, for d ≤ 3. At every point it is within
            a relative 1e-4 of "exact", or 1e-9 in float64. "fft", for d ≤ 3, takes linear time with
            any kernel. Its error is small beside the peak of the density, not beside each value.

    >>> round(pdf(0.0, [-1.0, 1.0], 1.0).item(), 4)
    0.242
    """
    columns = {"bounds": bounds, "periodic": periodic, "transform": transform}
    kde = fit(data, bandwidth, weights=weights, scales=scales, kernel=kernel, **columns)
    return kde.pdf(points, method=method)


def logpdf(
    points: ArrayLike,
    data: ArrayLike,
    bandwidth: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    scales: ArrayLike | None = None,
    kernel: str | Kernel = "gaussian",
    bounds: BoxLike = None,
    periodic: BoxLike = None,
    transform: TransformLike = None,
    method: str = "auto",
) -> Array:
    """log f̂(x), finite far into the tails. Arguments are as for `pdf`, but "fft" is "auto".

    >>> round(logpdf(100.0, [0.0, 1.0], 1.0).item(), 2)
    -4902.11
    """
    columns = {"bounds": bounds, "periodic": periodic, "transform": transform}
    return fit(data, bandwidth, weights=weights, scales=scales, kernel=kernel, **columns).logpdf(
        points, method=method
    )


def cdf(
    points: ArrayLike,
    data: ArrayLike,
    bandwidth: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    scales: ArrayLike | None = None,
    kernel: str | Kernel = "gaussian",
    bounds: BoxLike = None,
    periodic: BoxLike = None,
    transform: TransformLike = None,
    method: str = "auto",
) -> Array:
    """The integral of f̂ up to each point, for one column. Arguments are as for `pdf`.

    >>> round(cdf(1.0, [0.0], 1.0).item(), 4)
    0.8413
    """
    columns = {"bounds": bounds, "periodic": periodic, "transform": transform}
    return fit(data, bandwidth, weights=weights, scales=scales, kernel=kernel, **columns).cdf(
        points, method=method
    )


def loo_logpdf(
    data: ArrayLike,
    bandwidth: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    scales: ArrayLike | None = None,
    kernel: str | Kernel = "gaussian",
    bounds: BoxLike = None,
    periodic: BoxLike = None,
    transform: TransformLike = None,
    groups: ArrayLike | None = None,
    method: str = "auto",
) -> Array:
    """Each row's log density without that row: log Σ_{j≠i} wⱼ K_H(xᵢ − xⱼ) / (1 − wᵢ).

    Arguments are as for `pdf`. The result has shape (n,), with 0 for a row of weight 0. With
    `groups`, a label for each row, the row's whole group is left out.

    >>> [round(value, 3) for value in loo_logpdf([0.0, 2.0], 1.0).tolist()]
    [-2.919, -2.919]
    """
    columns = {"bounds": bounds, "periodic": periodic, "transform": transform}
    model = fit(
        data, bandwidth, weights=weights, scales=scales, kernel=kernel, groups=groups, **columns
    )._model
    check_two_rows(model.sample, "loo_logpdf")
    check_method(method, model)
    return leave_one_out(model, method)
