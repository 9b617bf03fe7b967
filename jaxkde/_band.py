"""The result type of a confidence band."""

import dataclasses

import jax
from jax import Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Band:
    """An estimate at some points, between limits that hold at all of them at once."""

    estimate: Array
    lower: Array
    upper: Array
