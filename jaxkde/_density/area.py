"""Keeps a grid of the default size a true picture of the mass.

Nodes can miss a kernel that is narrower than their step, or land on its peak and count it many
times over. Where that spoils the area, such kernels are widened until the nodes resolve them.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._columns.bounds import fold
from jaxkde._density.mix import mix
from jaxkde._density.model import Model
from jaxkde._inputs.arrays import on_host
from jaxkde._numerics.factors import as_matrix, sections, to_factor
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.linalg import dot
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import Numeric, constant, is_traced, poison

_TOLERANCE = 0.015
# Nodes up to this many deviations apart sum a Gaussian to 0.1%, wherever it lies.
_SAFE_STEP = 1.5
# In steps: what is added to a narrow kernel's deviation, and to the limits to make room for that.
_BLUR, _ROOM = 0.6, 2
_DRAWS = 2**16


class Table(NamedTuple):
    values: Array
    box: Array  # Its limits, on the working scale,
    ends: Array  # and with the origin added.
    spacing: Numeric  # (d,): the step, in the deviations of the narrowest kernel.


def misses_the_mass(table: Table, model: Model, count: Numeric) -> Numeric:
    """Whether the area under the table differs from the mass within its limits."""
    table, model = constant((table, model))

    def measure() -> Numeric:
        return _misses(table.values, model, table.box, count)

    return cond_any(on_host(table.spacing).max() > _SAFE_STEP, measure, np.False_)


def unless_wrong(table: Table, wrong: Numeric) -> Table:
    if is_traced(wrong):
        return table._replace(values=table.values * poison(~wrong, table.values.dtype))
    if wrong:
        raise ValueError(
            "a grid of the default size is too coarse to show this density's mass within these "
            "limits; pass other limits, or a size for the density at each node."
        )
    return table


def blurred(model: Model, box: Array, sides: Array, count: Numeric) -> tuple[Model, Array]:
    """The model with no kernel too narrow for the grid; and limits that hold the wider kernels.

    `sides` are the limits that the user gave, and infinite where they are open.
    """
    widths, box = _blur(model, box, sides, count)
    if (scales := model.sample.scales) is not None:
        sample = dataclasses.replace(model.sample, scales=jnp.maximum(scales, widths))
        return dataclasses.replace(model, sample=sample), box
    if model.blocks is not None:
        blocks = dataclasses.replace(model.blocks, covariances=widths)
        return dataclasses.replace(model, blocks=blocks), box
    return dataclasses.replace(model, bandwidth=widths), box


@compiled()
def _blur(model: Model, box: Array, sides: Array, count: Array) -> tuple[Array, Array]:
    """The least scale, the blocks' covariances or the bandwidth; and the limits."""
    last = (count - 1).astype(box.dtype)
    room = _ROOM * (box[1] - box[0]) / jnp.maximum(last - 2 * _ROOM, 2 * _ROOM)
    wider = box + jnp.stack([-room, room])
    if (bounds := model.sample.bounds) is not None:
        wider = jnp.clip(wider, bounds.low[None], bounds.high[None])
    box = jnp.where(jnp.isinf(sides), wider, box)
    step = (box[1] - box[0]) / last

    def blur(bandwidth: Array) -> Array:
        narrow = step > _SAFE_STEP * sections(to_factor(bandwidth, model.d))
        return jnp.where(narrow, _BLUR * step, 0)

    if (scales := model.sample.scales) is not None:
        return (step / model.finest).max() / _SAFE_STEP * scales.min(), box
    if (blocks := model.blocks) is not None:
        more = jax.vmap(blur)(blocks.bandwidths()) / blocks.unit[None]
        return blocks.covariances + jax.vmap(jnp.diag)(more**2), box
    if (h := model.bandwidth).ndim == 2:
        return h + jnp.diag(blur(h) ** 2), box
    return jnp.hypot(jnp.broadcast_to(h, model.d), blur(h)), box


@compiled()
def _misses(values: Array, model: Model, box: Array, count: Array) -> Array:
    """The area is taken on the working scale, and the mass from random draws."""
    step = (box[1] - box[0]) / (count - 1).astype(box.dtype)
    index = jnp.indices(values.shape).reshape(model.d, -1)
    last = count[:, None] - 1
    # The trapezoid rule. Nodes beyond the last are padding.
    shares = jnp.where(index > last, 0, jnp.where((index == 0) | (index == last), 0.5, 1)).prod(0)
    nodes = box[0][:, None] + index.astype(box.dtype) * step[:, None]
    logs = jnp.log(values.ravel()) - model.log_slope(nodes) + jnp.log(step).sum()
    area = jnp.where((shares > 0) & (values.ravel() > 0), shares * jnp.exp(logs), 0).sum()

    mass, noise = mix(lambda block, _: _mass_within(box, block), model)
    return jnp.abs(area - mass) > _TOLERANCE * mass + 4 * noise


def _mass_within(box: Array, model: Model) -> tuple[Array, Array]:
    """And its standard error. Every kernel gets a few draws, so that sharded rows stay apart."""
    x, w, bounds, factor, _ = cleaned = model.cleaned()
    scales, count = model.cleaned_scales(cleaned), max(_DRAWS // len(w), 2)

    def inside(key: Array) -> Array:
        # Kernels are small beside so coarse a grid, so their shape does not matter.
        noise = dot(as_matrix(factor), jax.random.normal(key, x.shape, x.dtype))
        y = x + (noise if scales is None else noise * scales[None])
        y = y if bounds is None else fold(y, bounds)
        times = ((y >= box[0][:, None]) & (y <= box[1][:, None])).astype(x.dtype)
        if bounds is not None and bounds.periodic:
            turns = jnp.floor((box[..., None] - y[None]) / bounds.width[None, :, None])
            times = jnp.where(bounds.is_periodic[:, None], turns[1] - turns[0], times)
        return times.prod(0)

    draws = jax.vmap(inside)(jax.random.split(jax.random.key(0), count))
    variance = (w**2 * draws.var(0, ddof=1)).sum() / count
    return (w * draws.mean(0)).sum(), jnp.sqrt(variance + _DRAWS**-2)
