"""The result type of a confidence band."""

import dataclasses

from jax import Array

from jaxkde._numerics.pytrees import pytree


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Band:
    """An estimate at some points, between limits that hold at all of them at once."""

    estimate: Array
    lower: Array
    upper: Array
