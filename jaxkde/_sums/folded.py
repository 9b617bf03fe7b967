"""The sums of `Pairs` for a Gaussian that is folded at bounds."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._bandwidth import covariance, deviations, log_det
from jaxkde._bounds import Bounds, Image, image_counts, over_images
from jaxkde._kernels import GAUSSIAN_REACH
from jaxkde._linalg import cholesky, diagonal, divide, dot
from jaxkde._sums.cross import Places, gaussian_sum
from jaxkde._sums.pairs import Pairs
from jaxkde._sums.rows import anchor
from jaxkde._sums.walls import locate, multiplier


class Folded(Pairs):
    """For an H in which each bounded column is uncorrelated with the rest."""

    def overlap(self, factor: Array, beta: Array) -> tuple[Array, Array]:
        # Two folded Gaussians convolve into one, as plain ones do.
        others = self._distinct(factor, len(factor) / 4 * math.log(2))
        return self._total(math.sqrt(2) * factor) - beta * others, diagonal(factor)

    def affinity(self, factor: Array) -> Array:
        return self._distinct(factor, 0.0)

    # By the heat equation, a Gaussian's second derivative in x is twice its derivative in H.

    def laplacian_cubed(self, factor: Array) -> Array:
        def heated(t: Array) -> Array:
            return self._total(jnp.sqrt(t) * factor) * t ** (-len(factor) / 2)

        return 8 * jax.jacfwd(jax.jacfwd(jax.jacfwd(heated)))(jnp.ones((), factor.dtype))

    def curvature(self, factor: Array, entries: tuple[np.ndarray, np.ndarray]) -> Array:
        def heated(change: Array) -> Array:
            lower = jnp.zeros_like(factor).at[entries].set(change)
            shape = cholesky(jnp.eye(len(factor), dtype=factor.dtype) + lower + lower.T)
            return self._total(dot(factor, shape)) * jnp.exp(-log_det(shape))

        return jax.jacfwd(jax.jacfwd(heated))(jnp.zeros(len(entries[0]), factor.dtype))

    def _total(self, factor: Array) -> Array:
        rows, w = self._places(factor, None), self.rows.weights
        return dot(gaussian_sum(rows, rows, w, 0.0), w)

    def _distinct(self, factor: Array, half_log_scale: float) -> Array:
        rows, w = self._places(factor, self.rows.numbers), self.rows.weights
        # A tie beside a bound meets its own mirror image too.
        itself = jax.vmap(lambda a: multiplier(a[..., None], a[..., None])[0, 0], -1)(rows.walls)
        ties = self.rows.ties * dot(itself, w**2) / dot(w, w) * math.exp(half_log_scale)
        others = dot(gaussian_sum(rows, rows, w, 2 * half_log_scale), w)
        return others + ties * math.exp(half_log_scale)

    def _places(self, factor: Array, numbers: Array | None) -> Places:
        x, w, bounds = self.rows[:3]
        return Places(*locate(x, anchor(x, w), factor, bounds), numbers)


class Mirrored(NamedTuple):
    """`overlap` for any H, as a sum over mirror images. Its cost is exponential in the bounds."""

    columns: Array
    weights: Array
    bounds: Bounds

    def overlap(self, factor: Array, beta: Array) -> tuple[Array, Array]:
        x, w, bounds = self
        centre, scale = anchor(x, w), diagonal(factor)

        def total(image: Image, root: Array, number: Array | None) -> Array:
            points, rows = (Places(*locate(y, centre, root, None), number) for y in (image(x), x))
            log_scale = jnp.log(divide(math.sqrt(2) * scale, diagonal(root))).sum()
            return dot(gaussian_sum(points, rows, w, log_scale), w)

        def term(image: Image) -> Array:
            # A kernel and its mirror image convolve into a Gaussian of covariance H + SHS.
            both = cholesky(covariance(factor) * (1 + image.sign * image.sign.T))
            return total(image, both, None) - beta * total(image, factor, jnp.arange(len(w)))

        counts = image_counts(bounds, math.sqrt(2) * GAUSSIAN_REACH * deviations(factor))
        return over_images(term, bounds, counts), scale
