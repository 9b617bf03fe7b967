"""The default route for sums: a lattice where that is faster, and exact sums where it is unsure.

Each route is compiled apart, so that an eager call waits only for those that it takes.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._density.model import Model
from jaxkde._kernels import GAUSSIAN
from jaxkde._lattice import windows
from jaxkde._lattice.gridding import design_for
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.loops import up_to
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import constant

# Exact sums of fewer pairs take a few milliseconds, and a lattice takes a second more to compile.
_FEWEST_PAIRS = 2**25
_BLOCK = 64  # Points that get exact sums at a time.


class Question(NamedTuple):
    """Two functions of (items, model, *more), whose items and answers lie along the first axis."""

    exact: Callable[..., Array]
    gridded: Callable[..., tuple[Array, Array]]  # Its answers, and which of them are unsure.


def lattice_pays(model: Model, m: int) -> bool:
    n, plain = len(model.sample.rows), model.kernel == GAUSSIAN and model.sample.scales is None
    if not (plain and model.suits_a_lattice and n * m > _FEWEST_PAIRS):
        return False
    # In parts, each of a few lattices does the work of one.
    lattices = (1 if model.blocks is None else 4) * 2 ** len(model.sample.bounded)
    return lattices * windows.cost(n, m, model.d, model.bandwidth.dtype) < model.pair_cost * n * m


def answer(question: Question, items: Array, model: Model, *more: Any) -> Array:
    """By the faster route."""
    if not lattice_pays(model, len(items)):
        return question.exact(items, model, *more)
    values, unsure, few, many = _attempt(items, model, more, question=question)
    values = cond_any(
        few, lambda: _mend(items, model, more, values, unsure, question=question), values
    )
    return cond_any(many, lambda: question.exact(items, model, *more), values)


def is_unsure(value: Array, error: Array) -> Array:
    return ~(error < design_for(value.dtype).tolerance * stop_gradient(value))


@compiled("question")
def _attempt(items: Array, model: Model, more: Any, *, question: Question) -> tuple[Array, ...]:
    values, unsure = question.gridded(items, model, *more)
    # Bad input has made them NaN, which exact sums would only confirm.
    unsure &= constant(model).is_ok()
    many = unsure.sum() > _most_mended(len(items))
    return values, unsure & ~many, unsure.any() & ~many, many


@compiled("question")
def _mend(
    items: Array, model: Model, more: Any, values: Array, unsure: Array, *, question: Question
) -> Array:
    m = len(items)
    (order,) = jnp.nonzero(unsure, size=_most_mended(m), fill_value=m)

    def block(number: Array) -> Array:
        chosen = jax.lax.dynamic_slice_in_dim(order, number * _BLOCK, _BLOCK)
        exact = question.exact(items[jnp.where(chosen < m, chosen, 0)], model, *more)
        return jnp.zeros_like(values).at[chosen].set(exact, mode="drop")

    mended = up_to(-(-unsure.sum() // _BLOCK), block)
    return jnp.where(unsure.reshape(m, *[1] * (values.ndim - 1)), mended, values)


def _most_mended(m: int) -> int:
    return _BLOCK * math.ceil(windows.MANY * m / _BLOCK)
