"""The log of a Gaussian sum in many dimensions, with a tile's exponents as one matrix product.

Expanding |x − y|² costs each exponent an error of about ε·|y|², where y is measured from the rows'
mean. Differences would cost ε·|x − y|². In many dimensions the two are usually alike, but not for
clusters far apart. So the result comes with a check of its own accuracy.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._numerics.linalg import dot
from jaxkde._pairs import tiles
from jaxkde._pairs.points import Points, precision, split_weights, without_own
from jaxkde._pairs.reduction import reduce_pairs
from jaxkde._pairs.schedule import Sums

# Under these sizes, differences are as fast, or the time is too short to matter.
_LEAST_DIMENSIONS, _LEAST_ROWS = 12, 1024
# |y|² may be this large, which puts about 1e-4 into a log in float32; or this many times the log.
_HARMLESS, _HARMLESS_RATIO = 1024, 16
_FAR = 1e15  # Keeps every product finite.


class _Lifted(NamedTuple):
    """Columns with two more entries, such that a row's product with a point is its exponent."""

    x: Array
    label: Array | None


def suit(rows: Points) -> bool:
    d, n = rows.x.shape
    return d >= _LEAST_DIMENSIONS and n >= _LEAST_ROWS and not rows.foldings


def log_sum(points: Points, rows: Points, weights: Array) -> tuple[Array, Callable[[], Array]]:
    """Whether the logs are accurate at every point, and a function that gives them."""
    centre = stop_gradient(dot(rows.x, weights / weights.sum()))[:, None]
    x, y = (jnp.clip(side.x - centre, -_FAR, _FAR) for side in (rows, points))
    (level, unit), present, sharpness = split_weights(rows, weights), weights != 0, precision(rows)
    level = jnp.where(present, level + jnp.log(jnp.where(present, unit, 1)), 0)
    p = jnp.where(present, 1 if sharpness is None else sharpness, 0).astype(x.dtype)[None]
    x2, y2 = (x**2).sum(0, keepdims=True), (y**2).sum(0, keepdims=True)
    a = _Lifted(jnp.concatenate([p * x, level[None] - p * x2 / 2, p]), rows.label)
    b = _Lifted(jnp.concatenate([y, jnp.ones_like(y2), -y2 / 2]), points.label)

    def tile(a: _Lifted, b: _Lifted, _: None) -> Sums:
        exponent = _exponent(a, b)
        top = jnp.maximum(exponent.max(0), jnp.finfo(exponent.dtype).min)
        return Sums(
            to_b=jnp.log(tiles.contract(_is_present(a), jnp.exp(exponent - top[None]))) + top
        )

    logs = reduce_pairs(tile, *stop_gradient((a, b)), combine=jnp.logaddexp, start=-jnp.inf).to_b
    error = p.max() * y2[0]
    accurate = jnp.isfinite(logs) & (error <= jnp.maximum(_HARMLESS, -_HARMLESS_RATIO * logs))
    return accurate.all(), lambda: _with_slope(logs, a, b)


def _exponent(a: _Lifted, b: _Lifted) -> Array:
    exponent = jnp.where(a.x[-1, :, None] > 0, tiles.contract(a.x.T, b.x), -jnp.inf)
    return without_own(exponent, a.label, b.label, -jnp.inf)


def _is_present(a: _Lifted) -> Array:
    return (a.x[-1] > 0).astype(a.x.dtype)


@jax.custom_jvp
def _with_slope(logs: Array, a: _Lifted, b: _Lifted) -> Array:
    """The logs of the sums, which are known already, as a function of the two sides."""
    return logs


@_with_slope.defjvp
def _with_slope_jvp(
    primals: tuple[Array, _Lifted, _Lifted], tangents: tuple[Array, _Lifted, _Lifted]
) -> tuple[Array, Array]:
    logs = _with_slope(*primals)  # So that higher derivatives are right.

    def tile(a: _Lifted, b: tuple[_Lifted, Array], _: None) -> Sums:
        return Sums(to_b=tiles.contract(_is_present(a), jnp.exp(_exponent(a, b[0]) - b[1][None])))

    def shares(x: Array, y: Array) -> Array:
        return reduce_pairs(tile, a._replace(x=x), (b._replace(x=y), logs)).to_b

    (_, a, b), (_, da, db) = primals, tangents
    return logs, jax.jvp(shares, (a.x, b.x), (da.x, db.x))[1]
