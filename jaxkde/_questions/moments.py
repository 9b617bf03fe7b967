"""The mean and the covariance of an estimate, in the user's units.

On the real line they have a closed form. A bound, a period or a transform maps each column by its
own function g, and each row's E g(Z) is then a quadrature. For two columns of correlation ρ,
Mehler's formula gives Cov(g(Z), g'(Z')) = Σ ρᵐ aₘ a'ₘ, from the Hermite coefficients of each.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.bounds import Bounds, fold
from jaxkde._density.mix import each_block
from jaxkde._density.model import Model
from jaxkde._inputs.frame import Frame
from jaxkde._kernels import GAUSSIAN, Kernel
from jaxkde._numerics import chunks
from jaxkde._numerics.factors import as_matrix, covariance, deviations
from jaxkde._numerics.linalg import divide, dot
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.rows import common_offset

# The nodes span this many deviations each way, which serves a log column's kernel of up to 3.
_NODES, _SPAN, _ORDER = 512, 10.0, 24
_CHUNK = 2**20  # Nodes, for all the rows and columns of a chunk.


def is_plain(model: Model) -> bool:
    return model.sample.bounds is None and model.jacobian is None


@compiled()
def moments(model: Model, frame: Frame) -> tuple[Array, Array]:
    """The mean, on the working scale and relative to the origin; and the covariance."""
    x, w, bounds, *_ = model.cleaned()
    # A period is cut opposite the data, so that a peak at its ends stays in one piece.
    turned = bounds.turned_to(x, w) if bounds is not None and bounds.periodic else bounds
    log_shares, (means, within) = each_block(lambda b, _: _of_kernels(b, turned, frame), model)
    shares = jnp.exp(log_shares)
    mean, between = _of_rows(means.T, shares)
    if model.curved:
        curved, origin = (
            np.isin(np.arange(model.d), model.curved),
            stop_gradient(frame.origin).sum(0),
        )
        working = frame.to_working(jnp.where(curved, mean, 1), wrap=False) - origin
        mean = jnp.where(curved, working, mean)
    mean = mean if bounds is None else bounds.wrap(mean[:, None])[:, 0]
    return mean, between + (shares[:, None, None] * within).sum(0)


def _of_kernels(model: Model, turned: Bounds | None, frame: Frame) -> tuple[Array, Array]:
    """For one bandwidth. The mean of a transformed column is in the user's units."""
    x, w, _, factor, _ = cleaned = model.cleaned()
    scales = model.cleaned_scales(cleaned)
    scales = jnp.where(model.on_atoms(x), 0, jnp.ones_like(x) if scales is None else scales[None])
    if is_plain(model):
        mean, between = _of_rows(x, w)
        return mean, between + dot(scales * w[None], scales.T) * covariance(as_matrix(factor))

    origin, sd = stop_gradient(frame.origin).sum(0), deviations(factor)
    curved = np.isin(np.arange(model.d), model.curved)
    nodes, mass, hermite = (jnp.asarray(part, x.dtype) for part in _quadrature(model.kernel))

    def of_chunk(rows: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, w, scales = rows
        z = x[..., None] + sd[:, None, None] * scales[..., None] * nodes[None, None]
        z = z.reshape(model.d, -1)
        z = z if turned is None else fold(z, turned)
        if curved.any():
            z = jnp.where(curved[:, None], frame.from_working((z + origin[:, None]).T).T, z)
        g = jnp.where(w[None, :, None] == 0, 0, z.reshape(*x.shape, -1))
        means = dot(g, mass)
        g -= means[..., None]
        a = jnp.moveaxis(dot(g, hermite), -1, 0)  # (order, d, rows)
        return means, dot(dot(g**2, mass), w), dot(a * w[None, None], a.swapaxes(1, 2))

    count = -(-len(w) * model.d * _NODES // _CHUNK)
    means, variances, products = chunks.each(of_chunk, chunks.split((x, w, scales), count))
    mean, between = _of_rows(chunks.join(means, len(w)), w)
    rho = covariance(divide(as_matrix(factor), sd[:, None]))
    within = jnp.polyval(products.sum(0)[::-1], rho) * rho
    within = jnp.where(np.eye(model.d, dtype=bool), variances.sum(0)[None], within)
    return mean, between + within


def _of_rows(x: Array, w: Array) -> tuple[Array, Array]:
    offset = common_offset(x, w)
    x = jnp.where(w[None] == 0, 0, x - offset)
    mean = (x * w[None]).sum(1, keepdims=True)
    spread = dot((x - mean) * w[None], (x - mean).T)
    return (mean + offset)[:, 0], (spread + spread.T) / 2


def _quadrature(kernel: Kernel) -> tuple[np.ndarray, Array, Array]:
    """The midpoint rule: nodes, masses, and those times each normalised Hermite polynomial."""
    span = _SPAN if kernel == GAUSSIAN else kernel.constants(1).reach
    nodes = span * (2 * np.arange(_NODES) + 1 - _NODES) / _NODES
    height = kernel.height(jnp.asarray(nodes**2), 1)
    norms = [math.sqrt(math.factorial(m)) for m in range(1, _ORDER + 1)]
    polynomials = np.polynomial.hermite_e.hermevander(nodes, _ORDER)[:, 1:] / np.array([norms])
    mass = height / height.sum()
    return nodes, mass, mass[:, None] * polynomials
