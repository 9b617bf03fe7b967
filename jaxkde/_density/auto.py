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
from jaxkde._numerics.devices import has_mesh
from jaxkde._numerics.lanes import cond_any
from jaxkde._numerics.loops import up_to
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import Numeric, constant

# Exact sums of fewer pairs take a few milliseconds, and a lattice takes a second more to compile.
_FEWEST_PAIRS = 2**25
# What is asked for once, such as a picture, had better take a tenth of a second than compile more.
_WORK_ONCE = 2**28
_BLOCK = 64  # The fewest points that get exact sums at a time.


class Question(NamedTuple):
    """Two functions of (items, model, *more), whose items and answers lie along the first axis."""

    exact: Callable[..., Array]
    gridded: Callable[..., tuple[Array, Array]]  # Its answers, and which of them are unsure.


class Attempt(NamedTuple):
    values: Array
    unsure: Array
    few: Array  # Whether some are unsure, but not `many`.
    many: Array

    @classmethod
    def of(cls, values: Array, unsure: Array) -> "Attempt":
        many = unsure.sum() > _most_mended(len(values))
        return cls(values, unsure, unsure.any() & ~many, many)


def lattice_pays(model: Model, m: int, *, once: bool = False) -> bool:
    n, plain = len(model.sample.rows), model.kernel == GAUSSIAN and model.sample.scales is None
    if not (plain and model.suits_a_lattice and n * m > _FEWEST_PAIRS):
        return False
    if once and model.pair_cost * n * m <= _WORK_ONCE:
        return False
    lattices, images = 1 if model.blocks is None else 4, 2 ** len(model.sample.bounded)
    work = lattices * windows.cost(n, images * m, model.d, model.bandwidth.dtype)
    # An exact sum is several times slower in float64.
    return work < model.pair_cost * (model.bandwidth.dtype.itemsize / 4) ** 2 * n * m


def tolerance(model: Model, m: int) -> float:
    """The relative error that the route may add to a sum at m points."""
    return design_for(model.bandwidth.dtype).tolerance if lattice_pays(model, m) else 0.0


def answer(
    question: Question, items: Numeric, model: Model, *more: Any, once: bool = False
) -> Array:
    """By the faster route."""
    if not lattice_pays(model, len(items), once=once):
        return question.exact(items, model, *more)
    # On a mesh it is one program, whose answers are sharded as the items are.
    run = _on_mesh if has_mesh() else _on_lattice
    return run(items, model, more, question=question)


def _on_lattice(items: Numeric, model: Model, more: Any, *, question: Question) -> Array:
    attempt = _attempt(items, model, more, question=question)
    return complete(attempt, question.exact, items, model, *more)


_on_mesh = compiled("question", per_row=True)(_on_lattice)


def complete(
    attempt: Attempt, exact: Callable[..., Array], items: Array, model: Model, *more: Any
) -> Array:
    """Its values, with `exact` ones for those that are unsure."""
    arrays = items, model, more, attempt
    values = cond_any(attempt.few, lambda: _mend(*arrays, exact=exact), attempt.values)
    return cond_any(attempt.many, lambda: _redo(items, model, more, exact=exact), values)


def is_unsure(value: Array, error: Array) -> Array:
    return ~(error < design_for(value.dtype).tolerance * stop_gradient(value))


@compiled("question")
def _attempt(items: Array, model: Model, more: Any, *, question: Question) -> Attempt:
    values, unsure = question.gridded(items, model, *more)
    # Bad input has made them NaN, which exact sums would only confirm.
    return Attempt.of(values, unsure & constant(model).is_ok())


@compiled("exact")
def _mend(
    items: Array, model: Model, more: Any, attempt: Attempt, *, exact: Callable[..., Array]
) -> Array:
    m, values, unsure = len(items), attempt.values, attempt.unsure & attempt.few
    # Each turn also adds up all the answers, which must be a small part of its work.
    most = _most_mended(m)
    size = min(_BLOCK * max(m // len(model.sample.rows), 1), most)
    (order,) = jnp.nonzero(unsure, size=most + -most % size, fill_value=m)
    chosen = items[jnp.where(order < m, order, 0)]

    def block(number: Array) -> Array:
        sums = exact(jax.lax.dynamic_slice_in_dim(chosen, number * size, size), model, *more)
        blank = jnp.zeros_like(sums, shape=(len(order), *sums.shape[1:]))
        return jax.lax.dynamic_update_slice_in_dim(blank, sums, number * size, 0)

    mended = (
        jnp.zeros_like(values).at[order].add(up_to(-(-unsure.sum() // size), block), mode="drop")
    )
    return jnp.where(unsure.reshape(m, *[1] * (values.ndim - 1)), mended, values)


@compiled("exact")
def _redo(items: Array, model: Model, more: Any, *, exact: Callable[..., Array]) -> Array:
    return exact(items, model, *more)


def _most_mended(m: int) -> int:
    return _BLOCK * math.ceil(windows.MANY * m / _BLOCK)
