"""The fitted density."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jaxkde._band import Band
from jaxkde._density import slices
from jaxkde._density.auto import Question
from jaxkde._density.band import confidence_band
from jaxkde._density.cdf import CDF, SF, quantile
from jaxkde._density.draw import draw
from jaxkde._density.evaluate import ask, check_method, density_by_fft, evaluate
from jaxkde._density.grid import Grid
from jaxkde._density.kernels import parts_of
from jaxkde._density.levels import hdr_levels, padded_copies
from jaxkde._density.model import Model
from jaxkde._density.pdf import DENSITY, LOG_DENSITY, SCORE
from jaxkde._density.tabulate import make_grid
from jaxkde._inputs.arrays import (
    ArrayLike,
    on_host,
    read_alpha,
    read_probabilities,
    read_shape,
    to_device,
)
from jaxkde._inputs.bounds import bounds_as_given
from jaxkde._inputs.box import BoxLike
from jaxkde._inputs.frame import Frame, check_single, read_points
from jaxkde._inputs.padding import draws
from jaxkde._inputs.sample import check_two_rows, shares
from jaxkde._kernels import BY_NAME, GAUSSIAN
from jaxkde._numerics.factors import deviations
from jaxkde._numerics.lanes import any_lane
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric, check_eager, holds_values, is_traced
from jaxkde._parts.split import Split, unfolded
from jaxkde._printing import describe
from jaxkde._questions.modes import Modes, find_modes
from jaxkde._questions.moments import is_plain, moments
from jaxkde._questions.probability import box_cost, box_probability, read_sides
from jaxkde._questions.region import Region
from jaxkde._selection.result import Selection
from jaxkde._stored.density import from_format_1, unpack
from jaxkde._survey.copies import Copies
from jaxkde._survey.survey import copies_of, survey

# The work for each row and point, as a multiple of the density's. It sets how far to pad.
_CDF_COST, _QUANTILE_COST, _BAND_COST = 4, 128, 128
_DRAW_COST = _SURVEY_COST = 128

T = TypeVar("T")


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KDE:
    """A kernel density estimate, made by `fit`. It is a pytree.

    Attributes:
        selection: How the bandwidth was selected; None where it was given.
    """

    selection: Selection | None
    _held: Model
    _frame: Frame
    _split: Split | None = None  # Where `fit` looked for parts,
    _copies: Copies | None = None  # and where it looked for copies.

    @property
    def bandwidth(self) -> Array:
        """The kernel's standard deviation (scalar or (d,)) or its (d, d) covariance.

        It is the one that was given or selected for all the rows. `parts` may each have another.
        """
        return self._held.bandwidth

    @property
    def scales(self) -> Array:
        """(n,): row i has the kernel scales[i]² H. They are ones unless `fit` was given them."""
        sample = self._held.sample
        ones = np.ones(sample.rows.shape[:-1], self.bandwidth.dtype)
        return to_device(ones) if sample.scales is None else sample.scales

    @property
    def data(self) -> Numeric:
        """The rows, in your units. They are NumPy's float64 if they were centred to keep digits."""
        return self._frame.read_back(self._held.sample.rows)

    @property
    def weights(self) -> Array:
        """(n,): each row's share of the mass, with any counts."""
        return shares(self._held.sample)

    @property
    def columns(self) -> tuple[Any, ...] | None:
        """The columns' names, if the data had any."""
        return self._frame.columns

    @property
    def bounds(self) -> tuple[Numeric, Numeric] | None:
        """(low, high), each like a row and infinite on an open side; None if there are none.

        A transform's own limits count, and the ends of a period do not.
        """
        return bounds_as_given(self._single().sample.bounds, self._frame)

    @property
    def centres(self) -> Numeric:
        """The `data`; or for an adaptive estimate pickled by 0.2.0, where it moved them to."""
        held = self._held
        if held.blocks is None or held.sample.scales is None:
            return self.data
        return self._frame.read_back(held.blocks.centres[..., 0, :, :])

    @property
    def parts(self) -> tuple[tuple[float, "KDE"], ...]:
        """(share, estimate) for each part, the heaviest first. Eager only.

        Each has one bandwidth, and this density is the sum of theirs, each times its share.

        >>> import jaxkde
        >>> kde = jaxkde.fit(jaxkde.datasets.faithful(), adaptive=True)
        >>> [round(share, 2) for share, _ in kde.parts]
        [0.64, 0.36, 0.0, 0.0]
        """
        check_eager(self, "parts")
        if self._single().blocks is None:
            return ((1.0, self),)
        return tuple((share, KDE(None, part, self._frame)) for share, part in parts_of(self._model))

    def pdf(self, points: ArrayLike, *, method: str = "auto") -> Array:
        """The density at `points`. See `jaxkde.pdf`."""
        y = read_points(points, self._frame)
        if method != "fft":
            return self._answer(DENSITY, y, method)
        check_method(method, self._held)
        return self._ask(lambda model: density_by_fft(y, model))

    def logpdf(self, points: ArrayLike, *, method: str = "auto") -> Array:
        """The log density at `points`. See `jaxkde.logpdf`."""
        return self._answer(LOG_DENSITY, read_points(points, self._frame), method)

    def score(self, points: ArrayLike, *, method: str = "auto") -> Array:
        """The gradient of `logpdf` at `points`, in their shape. It is 0 outside the support.

        >>> import jaxkde
        >>> jaxkde.fit([0.0], 2.0).score(1.0).item()
        -0.25
        """
        slope = self._answer(SCORE, read_points(points, self._frame), method, 4)
        return slope if self._frame.event_shape else to_device(on_host(slope)[..., 0])

    def probability(self, low: ArrayLike, high: ArrayLike) -> Array:
        """P(low ≤ X ≤ high). It is exact for a diagonal bandwidth, and within 1e-4 otherwise.

        Each side is a point, or points for several boxes, or one number for every column. None or
        ±inf leaves it open. In a periodic column the arc runs up from low, past the end if need be.

        >>> import jaxkde
        >>> round(jaxkde.fit([[0.0, 0.0]], [[1.0, 0.5], [0.5, 1.0]]).probability(0, None).item(), 4)
        0.3333
        """
        model = self._one()
        if model.kernel != GAUSSIAN and model.d > 1:
            raise model.kernel.cannot("probability for several columns")
        return self._at(box_probability, read_sides(low, high, self._frame), box_cost(model))

    def mean(self) -> Numeric:
        """E[X], like a row of `data`. A periodic column is first cut opposite its circular mean.

        So `conditional(...).mean()` is kernel regression.

        >>> import jaxkde
        >>> round(jaxkde.fit([0.0], 1.0, bounds=(0, None)).mean().item(), 3)
        0.798
        """
        mean = self._moments("mean")[0]
        if is_traced(mean):
            return self._in_data_units(mean)
        return self._frame.read_back(mean[None])[0]

    def covariance(self) -> Array:
        """Cov[X], which counts the kernels' own spread: (d, d), or a scalar for (n,) data."""
        return self._moments("covariance")[1].reshape(2 * self._frame.event_shape)

    def modes(self) -> Modes:
        """The local maxima, highest first, from climbs that start at the rows. Eager only.

        >>> import jaxkde
        >>> jaxkde.fit([0.0, 0.1, 5.0], 0.5).modes().locations.tolist()  # doctest: +NUMBER
        [0.05, 5.0]
        """
        check_eager(self, "modes")
        if self._single().kernel == BY_NAME["uniform"]:
            raise self._model.kernel.cannot("modes", "a kernel with a slope")
        return find_modes(self._model, self._frame)

    def region(self, prob: ArrayLike) -> Region:
        """The smallest `Region` that holds this probability of the truth, as for `hdr_levels`."""
        if np.ndim(prob):
            raise ValueError("prob must be one number; hdr_levels takes several.")
        return Region(self.hdr_levels(prob, log=True), self._model, self._frame)

    def cdf(self, points: ArrayLike, *, method: str = "auto") -> Array:
        """P(X ≤ x) for each of `points`, for one column. A period counts from its low end."""
        self._check_one_column("cdf")
        return self._answer(CDF, read_points(points, self._frame, wrap=False), method, _CDF_COST)

    def sf(self, points: ArrayLike, *, method: str = "auto") -> Array:
        """P(X > x), which keeps its digits in the upper tail where 1 − cdf would not."""
        self._check_one_column("sf")
        return self._answer(SF, read_points(points, self._frame, wrap=False), method, _CDF_COST)

    def quantile(self, p: ArrayLike) -> Array:
        """The inverse of `cdf`, for p of any shape. At 0 and 1, the ends of the support.

        >>> import jaxkde
        >>> round(jaxkde.fit([0.0], 1.0).quantile(0.975).item(), 3)
        1.96
        """
        self._check_one_column("quantile")
        level = read_probabilities(p, "p", self.bandwidth.dtype)[..., None]
        return self._at(lambda *args: self._in_data_units(quantile(*args)), level, _QUANTILE_COST)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Random draws, of shape `shape` and then a row's. Differentiable in data and bandwidth.

        >>> import jaxkde
        >>> jaxkde.fit([[0.0, 0.0]], 1.0).sample(jax.random.key(0), 5).shape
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
        check_single(self._frame)
        return self._marginal(slices.read_dims(dims, self._frame))

    def conditional(self, dims: slices.Dims, values: ArrayLike) -> "KDE":
        """The density of the other columns, where `dims` equal `values`. Gaussian kernel only.

        >>> import jaxkde
        >>> kde = jaxkde.fit([[0.0, 0.0]], [[1.0, 0.5], [0.5, 1.0]])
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
                With that default, the area under the grid is the mass within its limits, to 2%:
                kernels that are too narrow for that are widened to the step between nodes.
            limits: Written as `bounds` are, with None for the default. That takes in the data and
                four bandwidths more, but leaves out far outliers.

        >>> import jaxkde
        >>> jaxkde.fit([0.0], 1.0).grid(3, (-1, 1)).density.tolist()  # doctest: +NUMBER
        [0.242, 0.399, 0.242]
        """
        check_single(self._frame)
        grid = self._ask(lambda model: make_grid(model, self._frame, size, limits))
        return dataclasses.replace(grid, _pdf=self.pdf)

    def hdr_levels(self, probs: ArrayLike, log: bool = False) -> Array:
        """For each probability, the density level whose upper set holds that much of the truth.

        It is the weighted 1 − p quantile of the rows' leave-one-out densities. A row's copies are
        left out with it, as far as rounding or an atom does not explain them.

        With `log`, it is the level of `logpdf`. Without, a level that would underflow is an error.
        """
        model = self._one()
        check_two_rows(model.sample, "hdr_levels")
        p = read_probabilities(probs, "probs", model.bandwidth.dtype)
        copies = self._row_copies
        return self._ask(lambda model: hdr_levels(p, model, copies, log=log))

    def band(self, key: Array, points: ArrayLike, *, alpha: ArrayLike = 0.05) -> Band:
        """A band that holds the true density at all of `points` with probability about 1 − α.

        Its `estimate` is the debiased one, f̂ − ½ tr(H ∇²f̂), which may dip below zero. Its width
        follows the root of the density. Gaussian kernel only, and no bounds or periods.
        """
        model = self._one()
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
        copies, selected = self._row_copies, self.selection is not None

        def band(y: Array, model: Model) -> Band:
            return confidence_band(
                key, y, level, model, padded_copies(copies, model), selected=selected
            )

        return self._at(band, y, _BAND_COST, (key, level, copies))

    def __repr__(self) -> str:
        is_single = holds_values(self._held) and self._held.sample.rows.ndim == 2
        is_whole = is_single and (self._split is None or self._split.in_parts.dtype == bool)
        model = self._model if is_whole else self._held  # A gradient holds no flags.
        return describe(model, self._frame, self.selection)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Opens format 1, which names this class. Later ones go through `_stored.loader`."""
        self.__init__(*unpack(from_format_1(state)))  # type: ignore[misc]

    @property
    def _model(self) -> Model:
        """With its kernels laid out, unless it is known to have one H."""
        return self._kept("_laid_out", lambda: unfolded(self._held, self._split))

    @property
    def _row_copies(self) -> Copies:
        def look() -> Copies:
            sample, n = self._held.padded(_SURVEY_COST).sample, len(self._held.sample.rows)
            found = survey(sample, self._held.jacobian, copies=True, parts=False)
            return copies_of(found, n)

        return self._copies or self._kept("_surveyed", look)

    def _kept(self, name: str, compute: Callable[[], T]) -> T:
        """Computed once; but a traced result must not outlive its transform."""
        if name in vars(self):
            return vars(self)[name]
        result = jax.tree.map(to_device, compute())
        if not is_traced(result):
            vars(self)[name] = result
        return result

    def _ask(self, question: Callable[[Model], T]) -> T:
        """Under a transform too, an estimate with one H takes the routes for that."""
        if self._split is None or not is_traced(self._split.in_parts):
            return question(self._model)
        whole, needed = (
            dataclasses.replace(self._held, atoms=self._split.atoms),
            any_lane(self._split.in_parts),
        )
        if is_traced(needed):
            return jax.lax.cond(needed, lambda: question(self._model), lambda: question(whole))
        return question(self._model if needed else whole)

    def _marginal(self, kept: list[int]) -> "KDE":
        return KDE(None, *slices.marginal(self._model, self._frame, kept))

    def _single(self) -> Model:
        check_single(self._frame)
        return self._model

    def _one(self) -> Model:
        """`_single`, for a check that needs no kernels."""
        check_single(self._frame)
        return self._held

    def _at(
        self,
        function: Callable[[Array, Model], Any],
        points: Numeric,
        cost: float = 1,
        shared: Any = None,
    ) -> Any:
        return self._ask(lambda model: evaluate(function, points, model, cost, shared))

    def _answer(self, question: Question, points: Numeric, method: str, cost: float = 1) -> Array:
        check_method(method, self._held)
        return self._ask(lambda model: ask(question, points, model, method, cost))

    def _moments(self, name: str) -> tuple[Array, Array]:
        model = self._single()
        if model.kernel != GAUSSIAN and model.d > 1 and not is_plain(model):
            raise model.kernel.cannot(f"{name} for several columns, with bounds or a transform")
        return moments(model.padded(1 if is_plain(model) else 1024), self._frame)

    def _check_one_column(self, operation: str) -> None:
        if self._one().d > 1:
            raise ValueError(f"{operation} is for one column; take kde.marginal(k) first.")

    def _in_data_units(self, values: Array) -> Array:
        return self._frame.absolute(values, lambda: deviations(self._held.factor))
