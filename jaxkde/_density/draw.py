"""Random draws: a row by its weight, plus a draw from its kernel, folded into any bounds."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._columns.bounds import fold
from jaxkde._density.model import Model
from jaxkde._numerics.linalg import dot
from jaxkde._numerics.order import cumulative
from jaxkde._numerics.programs import compiled


@compiled("count")
def draw(key: Array, model: Model, *, count: int) -> Array:
    """Draws of shape (count, d), relative to the origin. Asking for more only adds to them."""
    x, w, bounds, factor, _ = cleaned = model.cleaned()
    row_key, noise_key = jax.random.split(key)
    if model.sample.weights is None:
        row = jax.random.randint(row_key, (count,), 0, model.sample.count)
    else:
        level = 1 - jax.random.uniform(row_key, (count,), w.dtype)
        row = jnp.searchsorted(cumulative(jax.lax.stop_gradient(w)), level)
    noise = model.kernel.draw(noise_key, (count,), model.d, w.dtype).T
    if (scales := model.cleaned_scales(cleaned)) is not None:
        noise *= scales[row][None]
    y = x[:, row] + (dot(factor, noise) if factor.ndim == 2 else factor[:, None] * noise)
    return (y if bounds is None else fold(y, bounds)).T
