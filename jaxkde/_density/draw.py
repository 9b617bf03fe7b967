"""Random draws: a kernel by its weight, and then a draw from it, folded into any bounds."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxkde._columns.bounds import fold
from jaxkde._density.mix import each_block
from jaxkde._density.model import Model
from jaxkde._numerics.linalg import dot
from jaxkde._numerics.order import cumulative
from jaxkde._numerics.programs import compiled


@compiled("count")
def draw(key: Array, model: Model, *, count: int) -> Array:
    """Draws of shape (count, d), relative to the origin. Asking for more only adds to them."""
    cleaned, (row_key, noise_key) = model.cleaned(), jax.random.split(key)
    log_shares, (x, w, factors, scales) = each_block(lambda block, _: _kernels(block), model)
    if model.sample.weights is None and model.blocks is None:
        number = jax.random.randint(row_key, (count,), 0, model.sample.count)
    else:
        level = 1 - jax.random.uniform(row_key, (count,), w.dtype)
        mass = jax.lax.stop_gradient(jnp.exp(log_shares)[:, None] * w).ravel()
        number = jnp.searchsorted(cumulative(mass), level)
    block, kernel = jnp.divmod(number, w.shape[1])
    noise = model.kernel.draw(noise_key, (count,), model.d, w.dtype).T * scales[block, kernel][None]

    def shaped(total: Array, k: Array) -> tuple[Array, None]:
        own = dot(factors[k], noise) if factors.ndim == 3 else factors[k][:, None] * noise
        return jnp.where((block == k)[None], own, total), None

    centres = x[block, :, kernel].T
    y = centres + jax.lax.scan(shaped, noise, jnp.arange(len(w)))[0]
    y = y if cleaned.bounds is None else fold(y, cleaned.bounds)
    return jnp.where(model.on_atoms(centres), centres, y).T


def _kernels(model: Model) -> tuple[Array, Array, Array, Array]:
    x, w, _, factor, _ = cleaned = model.cleaned()
    scales = model.cleaned_scales(cleaned)
    return x, w, factor, jnp.ones_like(w) if scales is None else scales
