"""Arithmetic that stay accurate in float32, on any platform."""

import jax
import jax.numpy as jnp
from jax import Array


def dot(a: Array, b: Array) -> Array:
    """A matrix product at full precision: recent GPUs would otherwise keep only 10 bits."""
    return jnp.matmul(a, b, precision="highest")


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


def norm(x: Array) -> Array:
    """The length along the last axis, without squaring anything that has units."""
    unit = jax.lax.stop_gradient(jnp.abs(x).max(-1))
    return unit * jnp.sqrt(((x / unit[..., None]) ** 2).sum(-1))


def is_contraction(matrix: Array) -> Array:
    """Whether `matrix` shortens every vector. False for NaN."""
    gap = jnp.eye(len(matrix), dtype=matrix.dtype) - dot(matrix, matrix.T)
    return ~jnp.isnan(jnp.linalg.cholesky(gap, symmetrize_input=False)).any()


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
