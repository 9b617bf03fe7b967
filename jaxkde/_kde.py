"""The fitted density, and `fit`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxkde._band import Band
from jaxkde._density import slices
from jaxkde._density.band import confidence_band
from jaxkde._density.binned import binned_density
from jaxkde._density.cdf import probability, quantile
from jaxkde._density.draw import draw
from jaxkde._density.grid import Grid
from jaxkde._density.levels import hdr_levels
from jaxkde._density.model import Model, read_model, resolved
from jaxkde._density.pdf import density
from jaxkde._density.tabulate import FAST_COST, FEW_PAIRS, make_grid
from jaxkde._engines.choice import check_fft
from jaxkde._inputs.arrays import (
    ArrayLike,
    check_choice,
    read_alpha,
    read_probabilities,
    read_shape,
    to_device,
)
from jaxkde._inputs.bandwidth import rescale
from jaxkde._inputs.bounds import show_bounds
from jaxkde._inputs.box import BoxLike
from jaxkde._inputs.columns import TransformLike, show_columns
from jaxkde._inputs.frame import Frame, check_single, read_points
from jaxkde._inputs.padding import at_points, draws
from jaxkde._inputs.sample import check_two_rows, read_sample
from jaxkde._kernels import GAUSSIAN, Kernel, read_kernel
from jaxkde._numerics.factors import deviations
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric, holds_values
from jaxkde._selection.result import Selection, findings, has_outcome, outcome, show_bandwidth
from jaxkde._selection.select import Options, select
from jaxkde._stored.density import unpack, upgrade

# The work for each row and point, as a multiple of the density's. It sets how far to pad.
_CDF_COST, _QUANTILE_COST, _BAND_COST = 4, 128, 128
_DRAW_COST = 128


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KDE:
    """A kernel density estimate, made by `fit`. It is a pytree.

    Attributes:
        selection: How the bandwidth was selected; None where it was given.
    """

    selection: Selection | None
    _model: Model
    _frame: Frame

    @property
    def bandwidth(self) -> Array:
        """The kernel's standard deviation (scalar or (d,)) or its (d, d) covariance."""
        return self._model.bandwidth

    @property
    def scales(self) -> Array:
        """(n,): row i has the kernel scales[i]² H. They are ones unless they were given."""
        sample = self._model.sample
        ones = np.ones(sample.rows.shape[:-1], self.bandwidth.dtype)
        return to_device(ones) if sample.scales is None else sample.scales

    def pdf(self, points: ArrayLike, *, method: str = "exact") -> Array:
        """The density at `points`. See `jaxkde.pdf`."""
        check_choice("method", method, ("exact", "fft"))
        y = read_points(points, self._frame)
        if method == "fft":
            check_fft(self._model.d)
            if self._model.sample.scales is not None:
                raise ValueError("method='fft' needs one width for all rows; leave out method.")
        if method == "exact" or len(self._model.sample.rows) * math.prod(y.shape[:-1]) <= FEW_PAIRS:
            return self._at(functools.partial(density, log=False), y)
        model = self._model.padded(FAST_COST, y)
        return at_points(
            lambda y: binned_density(y, model), y, y.shape[:-1], FAST_COST, model, together=True
        )

    def logpdf(self, points: ArrayLike) -> Array:
        """The log density at `points`. See `jaxkde.logpdf`."""
        return self._at(functools.partial(density, log=True), read_points(points, self._frame))

    def cdf(self, points: ArrayLike) -> Array:
        """P(X ≤ x) for each of `points`, for one column. A period counts from its low end."""
        self._check_one_column("cdf")
        below = functools.partial(probability, upper=False)
        return self._at(below, read_points(points, self._frame, wrap=False), _CDF_COST)

    def sf(self, points: ArrayLike) -> Array:
        """P(X > x), which keeps its digits in the upper tail where 1 − cdf would not."""
        self._check_one_column("sf")
        above = functools.partial(probability, upper=True)
        return self._at(above, read_points(points, self._frame, wrap=False), _CDF_COST)

    def quantile(self, p: ArrayLike) -> Array:
        """The inverse of `cdf`, for p of any shape. At 0 and 1, the ends of the support.

        >>> round(fit([0.0], 1.0).quantile(0.975).item(), 3)
        1.96
        """
        self._check_one_column("quantile")
        level = read_probabilities(p, "p", self.bandwidth.dtype)[..., None]
        return self._at(lambda *args: self._in_data_units(quantile(*args)), level, _QUANTILE_COST)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Random draws, of shape `shape` and then a row's. Differentiable in data and bandwidth.

        >>> fit([[0.0, 0.0]], 1.0).sample(jax.random.key(0), 5).shape
        (5, 2)
        """
        model = self._single().padded(1, key)
        return draws(
            lambda count: self._in_data_units(draw(key, model, count=count)),
            read_shape(shape, model.d),
            _DRAW_COST * model.d,
            (key, model),
        )

    def marginal(self, dims: slices.Dims) -> "KDE":
        """The density of the columns `dims`, by position or by name. Gaussian kernel only."""
        model, frame = self._single(), self._frame
        return KDE(None, *slices.marginal(model, frame, slices.read_dims(dims, frame)))

    def conditional(self, dims: slices.Dims, values: ArrayLike) -> "KDE":
        """The density of the other columns, where `dims` equal `values`. Gaussian kernel only.

        >>> kde = fit([[0.0, 0.0]], [[1.0, 0.5], [0.5, 1.0]])
        >>> round(kde.conditional(0, 2.0).quantile(0.5).item(), 3)
        1.0
        """
        return KDE(None, *slices.conditional(self._single(), self._frame, dims, values))

    def grid(
        self,
        size: int | Sequence[int] | None = None,
        limits: BoxLike = None,
    ) -> Grid:
        """The density on a regular grid; for d ≤ 3, in time linear in n.

        Rows outside the limits still contribute their tails. The error is small beside the peak
        of the density, not beside each value: use `logpdf` in the tails.

        Args:
            size: The number of nodes on every axis, or on each. 1,024, 256 and 64 for d = 1 to 3.
            limits: Written as `bounds` are, with None for the default. That takes in the data and
                four bandwidths more, but leaves out far outliers.

        >>> fit([0.0], 1.0).grid(3, (-1, 1)).density.tolist()  # doctest: +NUMBER
        [0.242, 0.399, 0.242]
        """
        grid = make_grid(self._single(), self._frame, size, limits)
        return dataclasses.replace(grid, _pdf=self.pdf)

    def hdr_levels(self, probs: ArrayLike, log: bool = False) -> Array:
        """For each probability, the density level whose upper set holds that much of the truth.

        It is the weighted 1 − p quantile of the rows' leave-one-out densities. A row's copies are
        left out with it, as far as rounding or an atom does not explain them.

        With `log`, it is the level of `logpdf`. Without, a level that would underflow is an error.
        """
        model = self._single()
        check_two_rows(model.sample, "hdr_levels")
        return hdr_levels(read_probabilities(probs, "probs", model.bandwidth.dtype), model, log=log)

    def band(self, key: Array, points: ArrayLike, *, alpha: ArrayLike = 0.05) -> Band:
        """A band that holds the true density at all of `points` with probability about 1 − α.

        Its `estimate` is the debiased one, f̂ − ½ tr(H ∇²f̂), which may dip below zero.
        Gaussian kernel only, and no bounds or periods.
        """
        model = self._single()
        if model.kernel != GAUSSIAN:
            raise model.kernel.cannot("band")
        if (bounds := model.sample.bounds) is not None and not bounds.reflected:
            raise ValueError("band does not support periodic columns.")
        if bounds is not None:
            raise ValueError(
                "band does not support bounds, because the bias at an edge is too large to "
                "remove; fit with transform='log' or 'logit', which leave no edge."
            )
        if model.sample.groups is not None:
            check_two_rows(model.sample, "band")
        y, level = read_points(points, self._frame), read_alpha(alpha)
        return self._at(
            lambda y, model: confidence_band(key, y, level, model), y, _BAND_COST, (key, level)
        )

    def __repr__(self) -> str:
        model, frame = self._model, self._frame
        if not holds_values(model):
            return f"KDE(kernel={model.kernel.name!r}, bandwidth={self.bandwidth!r})"
        *batch, n, d = model.sample.rows.shape
        names = f" ({', '.join(map(str, frame.columns))})" if frame.columns else ""
        notes = [f"{model.kernel.name} kernel", f"{n:,} rows", f"{d} column{'s' * (d > 1)}{names}"]
        if model.sample.counts is not None:
            notes += ["with counts"]
        elif model.sample.weights is not None:
            notes += ["weighted"]
        bounds = model.sample.bounds
        notes += ["a scale for each row"] * (model.sample.scales is not None)
        notes += ["in groups"] * (model.sample.groups is not None)
        notes += ["bounded"] * bool(bounds and bounds.reflected)
        if batch:
            return f"KDE, batch of shape {tuple(batch)}: {', '.join(notes)}"
        lines = [f"KDE: {', '.join(notes)}", show_bandwidth(self.bandwidth), *show_columns(frame)]
        if bounds and bounds.reflected:
            lines += [show_bounds(bounds, frame)]
        if self.selection is not None and has_outcome(self.selection):
            lines += ["search: {}\n    {}".format(*outcome(self.selection))]
            lines += findings(self.selection, frame.columns)
        return "\n  ".join(lines)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Opens formats 1 and 2, which name this class. Later ones go through `_stored.loader`."""
        self.__init__(*unpack(upgrade(state)))  # type: ignore[misc]

    def _single(self) -> Model:
        check_single(self._frame)
        return self._model

    def _at(
        self,
        function: Callable[[Array, Model], Any],
        points: Numeric,
        cost: float = 1,
        shared: Any = None,
    ) -> Any:
        """`function(points, model)` at standard sizes, for points (..., d).

        It sees all the points at once if it has other `shared` inputs.
        """
        shape = points.shape[:-1]
        model = self._model.padded(cost * math.prod(shape), (points, shared))
        cost *= model.pair_cost * len(model.sample.rows)
        others, together = (model, shared), shared is not None
        return at_points(
            lambda y: function(y, model), points, shape, cost, others, together=together
        )

    def _check_one_column(self, operation: str) -> None:
        if self._single().d > 1:
            raise ValueError(f"{operation} is for one column; take kde.marginal(k) first.")

    def _in_data_units(self, values: Array) -> Array:
        return self._frame.absolute(values, lambda: deviations(self._model.factor))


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
        adjust: Multiplies the kernel's widths. `selection` keeps the bandwidth as it was selected.
        **options: The other keywords of `select_bandwidth`.

    >>> from jaxkde.datasets import faithful
    >>> round(fit(faithful()).pdf([4.4, 80.0]).item(), 3)
    0.04
    """
    if unknown := ", ".join(options.keys() - set(Options._fields)):
        raise TypeError(f"fit has no keyword {unknown}; it passes on {', '.join(Options._fields)}.")
    kernel = read_kernel(kernel)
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
        selection = select(sample, frame, kernel, Options(**{"criterion": bandwidth, **options}))
        model = Model(sample, selection.bandwidth, kernel, separable=True, jacobian=frame.jacobian)
    elif options:
        raise TypeError(f"the bandwidth is given, so leave out {', '.join(options)}.")
    else:
        selection, model = None, read_model(sample, frame, bandwidth, kernel)
    if not (isinstance(adjust, float) and adjust == 1):
        model = dataclasses.replace(model, bandwidth=rescale(model.bandwidth, adjust))
    if options.get("guard", True):  # A raw descent may collapse, and says so in its status.
        model, frame = resolved(model, frame)
    model.check_images()
    return KDE(selection, jax.tree.map(to_device, model), frame)
