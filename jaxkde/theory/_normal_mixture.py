"""`NormalMixture`: reads the user's arguments, and hands them to the compiled formulas."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxkde._engines.choice import choose_route
from jaxkde._inputs.arrays import ArrayLike, cast, check_choice, inspect, numeric, read_shape
from jaxkde._inputs.bandwidth import read_bandwidth
from jaxkde._inputs.frame import Frame, read_points
from jaxkde._inputs.labels import check_rows
from jaxkde._inputs.padding import at_points, draws, pad_rows
from jaxkde._inputs.precision import check_precision
from jaxkde._inputs.sample import read_sample
from jaxkde._numerics.tracing import Numeric
from jaxkde._selection.structure import STRUCTURES, Structure
from jaxkde.theory import _exact
from jaxkde.theory._exact import Components


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class NormalMixture:
    """The density f = Σ wₖ N(μₖ, Σₖ), and the errors of a Gaussian KDE of n draws from it.

    It is a pytree, and every method is differentiable in all of its numbers. Points, data and
    bandwidths are as for `jaxkde.pdf`, with the means in the role of the data.

    Args:
        weights: Shape (k,), non-negative, at any scale.
        means: Shape (k,) for scalar draws, or (k, d).
        covariances: Shape (k, d, d); or for one column, (k,) variances.

    >>> normal = NormalMixture([1.0], [0.0], [1.0])
    >>> h = normal.optimal_bandwidth(100)
    >>> round(h.item(), 3), round(normal.mise(100, h).item(), 5)
    (0.445, 0.00541)
    """

    weights: ArrayLike
    means: ArrayLike
    covariances: ArrayLike

    def __post_init__(self) -> None:
        check_rows(means=self.means, weights=self.weights, covariances=self.covariances)
        for name, value in vars(self).items():
            array = numeric(value, name)
            vars(self)[name] = array.astype(np.result_type(array.dtype, np.float32))
        self._read()

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (self.weights, self.means, self.covariances), None

    @classmethod
    def tree_unflatten(cls, _: None, leaves: Sequence[Any]) -> "NormalMixture":
        mixture = object.__new__(cls)  # Unchecked, since the leaves may be gradients or batches.
        vars(mixture).update(zip(("weights", "means", "covariances"), leaves, strict=True))
        return mixture

    def pdf(self, points: ArrayLike) -> Array:
        """f at `points`."""
        parts, frame = self._read()
        return _at(_exact.pdf, read_points(points, frame), parts)

    def sample(self, key: Array, shape: int | Sequence[int] = ()) -> Array:
        """Random draws, of shape `shape` and then a mean's. With no gradient in the weights."""
        parts, frame = self._read()

        def draw(count: int) -> Array:
            values = _exact.draw(key, parts, count=count)
            return frame.absolute(values, lambda: parts.covariances.diagonal(0, 1, 2).min(0) ** 0.5)

        return draws(draw, read_shape(shape, frame.origin.shape[1]), _cost(parts), (key, parts))

    def bias(self, points: ArrayLike, bandwidth: ArrayLike) -> Array:
        """E f̂ − f at `points`, for any n."""
        parts, frame = self._read()
        return _at(_exact.bias, read_points(points, frame), parts, read_bandwidth(bandwidth, frame))

    def variance(self, points: ArrayLike, n: ArrayLike, bandwidth: ArrayLike) -> Array:
        """Var f̂ at `points`."""
        parts, frame = self._read()
        arguments = parts, _read_size(n, frame), read_bandwidth(bandwidth, frame)
        return _at(_exact.variance, read_points(points, frame), *arguments)

    def ise(
        self,
        data: ArrayLike,
        bandwidth: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        method: str = "exact",
    ) -> Array:
        """∫(f̂ − f)², for the estimate from `data`. `method` is as for `jaxkde.lscv`.

        It has the signature of a criterion: `select_bandwidth(data, criterion=mixture.ise)` finds
        the bandwidth that knowing f would pick.
        """
        (parts, frame), (sample, own) = self._read(), read_sample(data, weights)
        n, d = sample.rows.shape
        if d != frame.origin.shape[1]:
            raise ValueError(f"data has {d} column(s), but the mixture {frame.origin.shape[1]}.")
        offset = (own.origin - frame.origin).sum(0)
        route = choose_route(method, n, d, bounded=False)
        bandwidth = read_bandwidth(bandwidth, own)
        bandwidth, _ = check_precision(sample, bandwidth)
        sample = pad_rows(sample, route.row_cost(n) + _cost(parts), (parts, bandwidth))
        return _exact.ise(sample, offset, parts, bandwidth, route=route)

    def mise(self, n: ArrayLike, bandwidth: ArrayLike) -> Array:
        """E ∫(f̂ − f)²."""
        parts, frame = self._read()
        return _exact.mise(parts, _read_size(n, frame), read_bandwidth(bandwidth, frame))

    def amise(self, n: ArrayLike, bandwidth: ArrayLike) -> Array:
        """The MISE's leading terms, (4π)^(−d/2) |H|^(−1/2) / n + ¼ ∫ tr(H ∇²f)²."""
        parts, frame = self._read()
        return _exact.amise(parts, _read_size(n, frame), read_bandwidth(bandwidth, frame))

    def optimal_bandwidth(self, n: ArrayLike, structure: str = "full") -> Array:
        """The bandwidth of least MISE, in the form that `select_bandwidth` returns."""
        check_choice("structure", structure, STRUCTURES)
        parts, frame = self._read()
        shape, scalar = Structure(structure, frame.origin.shape[1]), not frame.event_shape
        return _exact.optimum(parts, _read_size(n, frame), structure=shape, scalar=scalar)

    def _read(self) -> tuple[Components, Frame]:
        weights, means, covariances = self.weights, self.means, self.covariances
        k, d = weights.size, means.shape[-1] if means.ndim == 2 else 1
        if covariances.shape == (k,) and d == 1:
            covariances = covariances[:, None, None]
        if (
            not k
            or (weights.shape, covariances.shape) != ((k,), (k, d, d))
            or (means.shape not in ((k,), (k, d)))
        ):
            raise ValueError(
                "weights, means and covariances must have shapes (k,), (k, d) and (k, d, d), or "
                f"all (k,) for one column, not {weights.shape}, {means.shape} and "
                f"{self.covariances.shape}. A batch of mixtures works only under vmap."
            )
        if inspect(lambda xp, x: not xp.isfinite(x).all(), means):
            raise ValueError("means must be finite.")
        centres, frame = read_sample(means, weights)
        covariances = cast(covariances, centres.rows.dtype)
        if inspect(lambda xp, s: not _are_covariances(np.asarray(s)), covariances):
            raise ValueError(
                "covariances must be finite, symmetric and positive definite, "
                f"in {covariances.dtype}."
            )
        return Components(centres, covariances), frame


def _at(function: Callable[..., Array], points: Numeric, parts: Components, *rest: Any) -> Array:
    shape = points.shape[:-1]
    return at_points(
        lambda y: function(y, parts, *rest), points, shape, _cost(parts), (parts, rest)
    )


def _cost(parts: Components) -> int:
    """The work for one point, in the units of `padding`."""
    return 32 * parts.covariances.size


def _are_covariances(matrices: np.ndarray) -> bool:
    variances = matrices.diagonal(0, 1, 2).astype(float)
    if not (np.isfinite(matrices).all() and (variances > 0).all()):
        return False
    correlations = matrices / np.sqrt(variances[:, :, None] * variances[:, None])
    symmetric = np.allclose(correlations, correlations.mT, atol=1e-3)
    return symmetric and bool((np.linalg.eigvalsh(correlations) > 0).all())


def _read_size(n: ArrayLike, frame: Frame) -> Numeric:
    size = numeric(n, "n")
    if size.ndim or inspect(lambda xp, n: not 1 <= n < np.inf, size):
        raise ValueError(f"n must be one number, at least 1, not {n}; use vmap for several.")
    return cast(size, frame.origin.dtype)
