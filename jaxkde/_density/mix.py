"""Asks a question of each block of an estimate, and weighs the answers by the blocks' shares."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._density.model import Model
from jaxkde._inputs.sample import Sample
from jaxkde._numerics import chunks
from jaxkde._numerics.lanes import choose, cond_any
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import is_staged, is_traced, poison, varying_like

# Of a model with one bandwidth, and the number of its block; or None, if it is the whole estimate.
Question = Callable[[Model, Array | None], Any]


def each_block(question: Question, model: Model) -> tuple[Array, Any]:
    """The log of each block's share, and the stacked answers. An unused block's are zeros."""
    if model.blocks is None:
        answer = question(model, None)
        return jnp.zeros(1, model.bandwidth.dtype), jax.tree.map(lambda a: a[None], answer)
    blank = _blank(question, model)
    nothing = jnp.array(-jnp.inf, model.bandwidth.dtype), blank

    def ask(k: Array) -> tuple[Array, Any]:
        return _if_used(model, k, lambda share, block: (share, question(block, k)), nothing)

    return chunks.each(ask, jnp.arange(len(model.blocks.part)))


def mix(question: Question, model: Model, *, log: bool = False) -> Any:
    """Σ share · answer. With `log`, the answers and the result are logs."""
    if model.blocks is None:
        return question(model, None)

    def add(total: Any, k: Array) -> Any:
        def more(log_share: Array, block: Model) -> Any:
            answer = question(block, k)
            if log:
                return log_add(total, answer + log_share)
            return jax.tree.map(lambda t, a: t + jnp.exp(log_share) * a, total, answer)

        return _if_used(model, k, more, total)

    if is_traced(model) or is_staged():
        start = jax.tree.map(lambda a: a + (-jnp.inf if log else 0), _blank(question, model))
        blocks = jnp.arange(len(model.blocks.part))
        turn = jax.checkpoint(lambda total, k: (add(total, k), None), prevent_cse=False)
        return jax.lax.scan(turn, start, blocks)[0]
    # The question may then choose its route for each block, and compile only that.
    total: Any = np.array(-np.inf if log else 0, model.bandwidth.dtype)
    for k in np.flatnonzero(np.asarray(model.blocks.used)):
        total = add(total, np.int32(k))  # type: ignore[arg-type]
    return total


def of_kernels(values: Array, model: Model, k: Array | None, missing: Any) -> Array:
    """From an entry for each row, on the last axis, to one for each kernel of block k."""
    if model.blocks is None:
        return values
    row = jnp.asarray(model.blocks.row)[k]
    return jnp.where(row.reshape(*[1] * (values.ndim - 1), -1) < 0, missing, values[..., row])


def log_add(a: Array, b: Array) -> Array:
    """log(eᵃ + eᵇ), with no NaN in its derivatives where both are −inf."""
    top = stop_gradient(jnp.maximum(a, b))
    empty = top == -jnp.inf
    a, b = (jnp.where(empty, 0, x - jnp.where(empty, 0, top)) for x in (a, b))
    return top + jnp.log(jnp.exp(a) + jnp.exp(b))


def _if_used(model: Model, k: Array, compute: Callable[[Array, Model], Any], otherwise: Any) -> Any:
    assert model.blocks is not None
    if not is_traced(k):
        return compute(*_block(model, k))
    used = jnp.asarray(model.blocks.used)
    # Under `vmap` an unused block may still be computed, and must then be sound.
    sound = choose(used[k], k, used.argmax().astype(k.dtype))
    return cond_any(used[k], lambda: compute(*_block(model, sound)), otherwise)


def _blank(question: Question, model: Model) -> Any:
    first = jnp.zeros((), jnp.int32)
    shapes = jax.eval_shape(lambda: question(_block(model, first)[1], first))
    return varying_like(jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), shapes), shapes)


@compiled()
def _block(model: Model, k: Array) -> tuple[Array, Model]:
    """The log of its share, and the block as an estimate of its own."""
    blocks, sample = model.blocks, model.sample
    assert blocks is not None
    logs = blocks.log_weights[k]
    top = stop_gradient(logs.max())
    logs, absent = logs - top, logs == -jnp.inf
    w = jnp.where(absent, 0, jnp.maximum(jnp.exp(logs), jnp.finfo(logs.dtype).tiny))
    scales = None if sample.scales is None else of_kernels(sample.scales, model, k, 1)
    own = Sample(blocks.centres[k], w, sample.bounds, log_weights=logs, scales=scales)
    H = blocks.bandwidths()[k] * poison(~jnp.isnan(model.bandwidth).any(), w.dtype)
    return jnp.log(w.sum()) + top, dataclasses.replace(model, sample=own, bandwidth=H, blocks=None)
