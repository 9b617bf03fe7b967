"""Arithmetic that stays accurate in float32, on any platform.

Small functions that a search calls many times are under `jax.jit`, so that each is traced once.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxkde._numerics.lanes import lane_by_lane

# Two batched LAPACK calls at once can deadlock jaxlib's CPU threads. So matrices up to this size
# are factored by formula, and larger ones a lane at a time.
_BY_FORMULA = 3


def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision: recent GPUs would otherwise keep only 10 bits."""
    # Not for 1 × 1, where XLA would go on to regroup the scalars, and overflow in extreme units.
    if a.ndim == b.ndim == 2 and 1 < max(*a.shape, *b.shape) <= 2 * _BY_FORMULA:
        return fusible_dot(a, b)
    return jnp.matmul(a, b, precision="highest")


def fusible_dot(a: Array, b: Array) -> Array:
    """`dot` of matrices, where the first is small. XLA gives a real product a kernel of its own."""
    if a.shape[1] > 2 * _BY_FORMULA:
        return dot(a, b)
    return (a[:, :, None] * b[None]).sum(1)


@jax.custom_jvp
def divide(a: Array, b: Array) -> Array:
    """a / b. JAX's own derivatives form b⁻² and b⁻³, which overflow in very small units."""
    return a / b


@divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    ratio = divide(a, b)
    return ratio, (da - ratio * db) * divide(jnp.ones_like(b), b)


@jax.custom_jvp
def log(a: Array) -> Array:
    """log a, with derivatives that stay in range as those of `divide` do."""
    return jnp.log(a)


log.defjvps(lambda da, _, a: da * divide(jnp.ones_like(a), a))


@jax.jit
def norm(x: Array) -> Array:
    """The length along the last axis, without squaring anything that has units."""
    unit = jax.lax.stop_gradient(jnp.abs(x).max(-1))
    return unit * sqrt(((x / jnp.where(unit == 0, 1, unit)[..., None]) ** 2).sum(-1))


def sqrt(a: Array) -> Array:
    """√a, with a derivative of 0 at 0, where JAX's is infinite."""
    return jnp.where(a == 0, 0, jnp.sqrt(jnp.where(a == 0, 1, a)))


@jax.custom_jvp
def cholesky(matrix: Array) -> Array:
    """The lower factor of a symmetric matrix. Its last entry is NaN unless that is definite."""
    d = len(matrix)
    if d > _BY_FORMULA:
        return lane_by_lane(lambda: jnp.linalg.cholesky(matrix))
    rest, factor, index = matrix / 2 + matrix.T / 2, jnp.zeros_like(matrix), np.arange(d)
    for k in range(d):
        column = rest[:, k] / jnp.sqrt(rest[k, k])
        factor = jnp.where((index[:, None] >= k) & (index[None] == k), column[:, None], factor)
        rest = rest - column[:, None] * column[None]
    return factor


@cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = cholesky(*primals)
    scale = diagonal(factor)
    undo = divide(unit_inverse(divide(factor, scale[:, None])), scale[None])
    change = dot(dot(undo, tangents[0]), undo.T)
    return factor, dot(factor, _lower_half(change) / 2)


@jax.custom_jvp
def triangular_root(wide: Array) -> Array:
    """The lower factor of AAᵀ, for A of shape (d, m) and rank d.

    It is by modified Gram-Schmidt, since forming AAᵀ would lose half of the digits.
    """
    d, scale = len(wide), jnp.abs(wide).max(1, keepdims=True)

    def eliminate(rest: Array, k: Array | int) -> tuple[Array, Array]:
        products = (rest * rest[k][None]).sum(1)
        length = jnp.sqrt(products[k])
        column = jnp.where(np.arange(d) >= k, products / length, 0)
        return rest - column[:, None] * (rest[k] / length)[None], column

    if d > _BY_FORMULA:
        return scale * jax.lax.scan(eliminate, wide / scale, jnp.arange(d))[1].T
    rest, factor = wide / scale, jnp.zeros((d, d), wide.dtype)
    for k in range(d):
        rest, column = eliminate(rest, k)
        factor = jnp.where(np.arange(d)[None] == k, column[:, None], factor)
    return scale * factor


@triangular_root.defjvp
def _triangular_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = triangular_root(*primals)
    scale = diagonal(factor)[:, None]
    undo = unit_inverse(divide(factor, scale))
    wide, change = (dot(undo, divide(a, scale)) for a in (*primals, *tangents))
    return factor, dot(factor, _lower_half(dot(change, wide.T)))


def _lower_half(matrix: Array) -> Array:
    """The lower-triangular X with X + Xᵀ = matrix + matrixᵀ."""
    d = len(matrix)
    return (np.tri(d) - np.eye(d) / 2).astype(matrix.dtype) * (matrix + matrix.T)


@jax.custom_jvp
def unit_inverse(matrix: Array) -> Array:
    """The inverse of a lower-triangular matrix with ones on its diagonal."""
    d = len(matrix)
    identity = np.eye(d, dtype=matrix.dtype)
    if d > _BY_FORMULA:
        return lane_by_lane(lambda: solve_triangular(matrix, identity, lower=True))
    below = strictly_lower(matrix)
    result = identity - below
    for _ in range(d - 2):  # A geometric series, which ends because below^d = 0.
        result = identity - dot(below, result)
    return result


@jax.custom_jvp
def inverse(matrix: Array) -> Array:
    return lane_by_lane(lambda: jnp.linalg.inv(matrix))


unit_inverse.defjvps(lambda change, undo, _: -dot(dot(undo, strictly_lower(change)), undo))
inverse.defjvps(lambda change, undo, _: -dot(dot(undo, change), undo))


@jax.jit
def diagonal(factor: Array) -> Array:
    """Of a matrix, or of a diagonal one that is held as a vector."""
    if factor.ndim == 1:
        return factor
    if len(factor) <= _BY_FORMULA:  # Masks and broadcasts fuse with anything.
        index = np.arange(len(factor))
        return jax.tree.reduce(
            jnp.add, [jnp.where(index == k, factor[k], 0) for k in index.tolist()]
        )
    # Not `jnp.diag`, whose gather and its transpose each compile to kernels of their own.
    return jnp.where(np.eye(len(factor), dtype=bool), factor, 0).sum(1)


def strictly_lower(matrix: Array) -> Array:
    return jnp.where(np.tri(len(matrix), k=-1, dtype=bool), matrix, 0)


@jax.jit
def is_contraction(matrix: Array) -> Array:
    """Whether `matrix` shortens every vector. False for NaN."""
    gap = np.eye(len(matrix), dtype=matrix.dtype) - dot(matrix, matrix.T)
    return ~jnp.isnan(cholesky(gap)[-1, -1])


def positive_part(matrix: Array) -> Array:
    """A symmetric matrix with its negative eigenvalues set to 0.

    By the Newton-Schulz iteration for the matrix sign, since `eigh` has no derivative where
    eigenvalues repeat.
    """

    def sharpen(_: int, sign: Array) -> Array:
        sign = 1.5 * sign - 0.5 * dot(sign, dot(sign, sign))
        return (sign + sign.T) / 2

    size = jax.lax.stop_gradient(jnp.abs(matrix).sum()) + 1
    sign = jax.lax.fori_loop(0, 64, sharpen, matrix / size)
    return (matrix + dot(sign, matrix)) / 2
