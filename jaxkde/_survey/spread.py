"""How wide the data are, whatever their outliers.

Nothing here sorts or gathers the rows: each statistic is a few reductions over them, so it is
linear in n, does not depend on their order, and works on sharded data.
"""

import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._numerics.factors import whiten
from jaxkde._numerics.linalg import cholesky, diagonal, divide, dot, sqrt
from jaxkde._numerics.order import quantiles
from jaxkde._numerics.rows import extent, over_rows

# Just inside the quartiles, so that equal weights do not balance exactly on a step of the ECDF.
_LOWER_QUARTILE = 0.25 + 3e-5
_OUTLIER_IQRS = 5.0


def robust_root(x: Array, w: Array, own: Array, *, full: bool) -> tuple[Array, Array]:
    """A centre, and a lower-triangular root of the covariance S with outliers pulled in to 5 IQRs.

    Each outlier moves along its own ray, which keeps any linear relation between the columns.
    Unless `full`, the root is diagonal. A constant column gives a row of zeros. `own` is
    one over the effective sample size.
    """
    low, high = quantiles(x, w, jnp.array([_LOWER_QUARTILE, 1 - _LOWER_QUARTILE], x.dtype))
    centre, (least, most) = low / 2 + high / 2, extent(x, w)
    reach = stop_gradient(jnp.maximum(most - centre, centre - least))
    unit = jnp.where(high > low, high - low, jnp.where(reach > 0, reach, 1))

    def pulled(x: Array, w: Array, centre: Array, unit: Array) -> tuple[Array, Array]:
        z = divide(jnp.where((w > 0)[None], x - centre[:, None], 0), unit[:, None])
        return z, _OUTLIER_IQRS / jnp.maximum(jnp.abs(z).max(0), _OUTLIER_IQRS)

    def first_moment(x: Array, w: Array, scale: tuple[Array, Array]) -> tuple[Array, Array]:
        z, pull = pulled(x, w, *scale)
        return dot(z, pull * pull * w), (pull * pull * w).sum()

    def second_moment(x: Array, w: Array, shared: tuple[Array, ...]) -> Array:
        z, pull = pulled(x, w, *shared[:2])
        z = whiten(shared[3], (z - shared[2][:, None]) * pull[None])
        return dot(z * w[None], z.T) if full else jnp.diag(dot(z**2, w))

    def covariance_in(frame: Array) -> Array:
        return over_rows(second_moment, x, w, (centre, unit, mean, frame)) / (1 - own)

    mean = jnp.divide(*over_rows(first_moment, x, w, (centre, unit)))
    gram = covariance_in(jnp.ones_like(unit))
    sd = sqrt(diagonal(gram))
    if not full:
        return centre, jnp.diag(unit * sd)
    # One Cholesky factorisation cannot see a correlation within eps of 1. A second one can, on
    # data that a rough first has already sphered.
    identity, eps = jnp.eye(len(x), dtype=x.dtype), jnp.finfo(x.dtype).eps
    rough = cholesky(gram + jnp.diag(jnp.where(sd > 0, 1e-3 * sd**2, 1)))
    gram = covariance_in(rough)
    fine = cholesky(gram + identity * (4 * eps * gram + eps**2))
    return centre, jnp.where(sd > 0, unit, 0)[:, None] * dot(rough, fine)
