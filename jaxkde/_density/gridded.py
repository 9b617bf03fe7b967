"""An estimate's sums on a lattice, each with a bound on its error.

Sums and bounds both add up, over parts and over mirror images. So a point that is far out for one
part can still be sure of its total.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.bounds import Bounds, Image, image_counts, locate, over_images
from jaxkde._density.model import Cleaned, Model
from jaxkde._density.parts import WIDE_PARTS
from jaxkde._lattice.windows import Read, over_windows
from jaxkde._numerics.factors import deviations, log_peak, to_factor
from jaxkde._numerics.loops import up_to
from jaxkde._numerics.rows import common_offset, extent

# In deviations: mirror images are summed this far out, and the rest counts as error.
_REACH = 8.25
_FAR = 1e9  # In deviations.


@dataclasses.dataclass(frozen=True)
class _Part:
    """Kernels of one bandwidth."""

    x: Array  # (d, k)
    w: Array  # Their shares of the whole estimate.
    row: Array | None  # The row that each is for; None if they are the rows.
    factor: Array
    bounds: Bounds | None
    centre: Array

    def whiten(self, y: Array) -> Array:
        return locate(y, self.centre, self.factor, None)[0]

    def folded(self, term: Callable[[Image], Array]) -> Array:
        """Σ term(image)."""
        if self.bounds is None:
            return term(Image(jnp.ones_like(self.centre), jnp.zeros_like(self.centre)))
        return over_images(term, self.bounds, self._image_counts)

    @property
    def unfolded(self) -> Array | float:
        """A bound on what the images that `folded` leaves out would add to a sum."""
        if self.bounds is None:
            return 0.0
        counts, sd = jnp.maximum(jnp.maximum(*self._image_counts), 1), deviations(self.factor)
        return stop_gradient(
            2 * self.w.sum() * jnp.exp(-((counts * self.bounds.width / sd) ** 2) / 2).sum()
        )

    @property
    def _image_counts(self) -> tuple[Array, Array]:
        assert self.bounds is not None
        return image_counts(self.bounds, _REACH * deviations(self.factor))


def log_unit(cleaned: Cleaned) -> Array:
    """Of the densities here, which keeps them in range: the peak of a kernel with the one H."""
    return stop_gradient(log_peak(cleaned.factor))


def densities(y: Array, model: Model, cleaned: Cleaned) -> Array:
    """(2, m): the density at the columns y, less `wide_parts`; and a bound on its error."""

    def of_part(part: _Part) -> Array:
        def ask(read: Read) -> Array:
            return part.folded(lambda image: read(part.whiten(image(y)))).at[1].add(part.unfolded)

        sums = over_windows(
            part.whiten(part.x), part.w, part.whiten(y), part.factor, ask, whole=part.row is None
        )
        return sums * jnp.exp(log_peak(part.factor) - log_unit(cleaned))

    return _over_parts(of_part, model, cleaned)


def own_densities(model: Model, cleaned: Cleaned) -> Array:
    """(n,): what each row's own kernels add to `densities` at that row."""

    def of_part(part: _Part) -> Array:
        y, u = cleaned.x if part.row is None else cleaned.x[:, part.row], part.whiten(part.x)
        terms = part.folded(lambda image: jnp.exp(-((part.whiten(image(y)) - u) ** 2).sum(0) / 2))
        terms *= part.w * jnp.exp(log_peak(part.factor) - log_unit(cleaned))
        return terms if part.row is None else jnp.zeros_like(cleaned.w).at[part.row].add(terms)

    return _over_parts(of_part, model, cleaned)


def masses(y: Array, model: Model, cleaned: Cleaned, *, upper: bool) -> Array:
    """(2, m): the mass off atoms below each y or above it, and a bound on its error."""

    def of_part(part: _Part) -> Array:
        w, at, bounds = jnp.where(model.on_atoms(part.x)[0], 0, part.w), y[None], part.bounds
        if bounds is not None:  # The mass is measured from an end, which is one more point.
            at = jnp.append(at, (bounds.high if upper else bounds.low)[None], 1)
        # An open end is merely far away, so that it has a derivative.
        far = stop_gradient(_FAR * deviations(part.factor)[:, None])
        least, most = (end[:, None] for end in extent(part.x, part.w))
        at = jnp.where(at < least - far, least - far, jnp.where(at > most + far, most + far, at))

        def tails(*, above: bool) -> Array:
            """An image beyond a bound takes that side's tail, where little cancels."""
            side = -1 if above else 1

            def of_image(read: Read, image: Image) -> Array:
                sums, error = read(side * part.whiten(image(at)))
                if bounds is None:
                    return jnp.stack([sums, error])
                unmoved = (image.sign > 0) & (image.shift == 0)
                beyond = image.shift > jnp.where(image.sign < 0, 2 * bounds.low[None], 0)
                is_above = jnp.where(unmoved, upper, beyond)
                mass = image.sign[0] * (1 if above == upper else -1) * (sums - sums[-1])
                return jnp.where(is_above == above, jnp.stack([mass, error + error[-1]]), 0)

            def ask(read: Read) -> Array:
                return part.folded(functools.partial(of_image, read)).at[1].add(part.unfolded)

            u, v = (side * part.whiten(x) for x in (part.x, at))
            return over_windows(u, w, v, part.factor, ask, whole=False, cumulative=True)

        if bounds is None:
            return tails(above=upper)
        return (tails(above=False) + tails(above=True))[:, :-1]

    return _over_parts(of_part, model, cleaned)


def wide_parts(model: Model) -> Model | None:
    """They are a kernel each, and so need no lattice."""
    if (blocks := model.blocks) is None:
        return None
    each = {
        name: getattr(blocks, name)[-WIDE_PARTS:] for name in ("part", "covariances", "widening")
    }
    one = {
        name: getattr(blocks, name)[-WIDE_PARTS:, :1] for name in ("row", "centres", "log_weights")
    }
    return dataclasses.replace(
        model, blocks=dataclasses.replace(blocks, **each, **one, optimism=None)
    )


def _over_parts(function: Callable[[_Part], Array], model: Model, cleaned: Cleaned) -> Array:
    x, w, bounds, factor, _ = cleaned
    if (blocks := model.blocks) is None:
        return function(_Part(x, w, None, factor, bounds, common_offset(x, w)))
    blocks, count = jax.tree.map(jnp.asarray, blocks), len(blocks.part) - WIDE_PARTS
    parts = jnp.where(blocks.used, blocks.part, -1)[:count]
    leads = (parts >= 0) & ~jnp.tril(parts[:, None] == parts[None], -1).any(1)
    # A part has each row at most once.
    most = -(-len(w) // blocks.row.shape[1])

    def term(k: Array) -> Array:
        lead = jnp.nonzero(leads, size=count, fill_value=leads.argmax())[0][k]
        own = parts == parts[lead]
        (chosen,) = jnp.nonzero(own, size=most)
        there = (jnp.arange(most) < own.sum())[:, None] & (blocks.log_weights[chosen] != -jnp.inf)
        shares = jnp.maximum(jnp.exp(blocks.log_weights[chosen]), jnp.finfo(w.dtype).tiny)
        shares = jnp.where(there, shares, 0).ravel().astype(w.dtype)
        centres = jnp.where(there[..., None], blocks.centres[chosen], 0).reshape(-1, model.d).T
        centres, factor = centres.astype(w.dtype), to_factor(blocks.bandwidths()[lead], model.d)
        row, centre = blocks.row[chosen].ravel(), common_offset(centres, shares)
        return function(_Part(centres, shares, row, factor.astype(w.dtype), bounds, centre))

    return up_to(leads.sum(), term)
