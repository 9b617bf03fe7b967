"""A bandwidth's three forms, its factor L (with H = LLᵀ), and its unconstrained parameters."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._arrays import (
    ArrayLike,
    Numeric,
    cast,
    float_dtype,
    inspect,
    is_traced,
    numeric,
    poison,
    promote,
)
from jaxkde._frame import Frame
from jaxkde._labels import check_columns, row_labels
from jaxkde._linalg import cholesky, diagonal, divide, dot, is_contraction, log, norm, unit_inverse

# Rounding leaves a computed covariance slightly asymmetric; this is on the scale of a correlation.
_ASYMMETRY = 1e-3


def to_params(bandwidth: ArrayLike) -> Array:
    """Unconstrained parameters of a bandwidth, in the bandwidth's own shape.

    A scalar or a vector gives its logs. A matrix H = LLᵀ with L = diag(eˢ)·T, and T unit
    lower-triangular, gives s on the diagonal and T below it. A change of units only shifts s,
    so one learning rate suits any data.

    >>> to_params([[1.0, 0.5], [0.5, 1.25]]).tolist()
    [[0.0, 0.0], [0.5, 0.0]]
    """
    array = _read_form(bandwidth, "bandwidth")
    array = cast(array, float_dtype(array))
    _check_values(array, "bandwidth")
    return _to_params(array)


def from_params(params: ArrayLike) -> Array:
    """The bandwidth with these parameters: the inverse of `to_params`.

    Entries above a matrix's diagonal are ignored.

    >>> from_params([[0.0, 0.0], [0.5, 0.0]]).tolist()
    [[1.0, 0.5], [0.5, 1.25]]
    """
    array = _read_form(params, "params")
    return _from_params(cast(array, float_dtype(array)))


def read_bandwidth(bandwidth: ArrayLike, frame: Frame, name: str = "bandwidth") -> Numeric:
    array = _read_form(bandwidth, name)
    d = frame.origin.shape[1]
    if array.shape not in ((), (d,), (d, d)):
        raise ValueError(
            f"{name} must be a scalar, {d} standard deviation(s) or a ({d}, {d}) covariance "
            f"to match the data, not shape {array.shape}."
        )
    frame.check_columns(bandwidth, name)
    if array.ndim == 2:
        check_columns(row_labels(bandwidth), frame.columns, f"the rows of {name}")
    array = cast(array, promote(frame.origin.dtype, bandwidth, array))
    _check_values(array, name)
    return array


def is_separable(bandwidth: Numeric, columns: tuple[int, ...]) -> bool:
    """Whether each of these columns is known to be uncorrelated with the rest."""
    if bandwidth.ndim < 2 or len(bandwidth) == 1 or not columns:
        return True
    if is_traced(bandwidth):
        return False
    return bool(np.count_nonzero(np.asarray(bandwidth)[list(columns)]) == len(columns))


def is_valid(bandwidth: Array) -> Array:
    bandwidth = jax.lax.stop_gradient(bandwidth)
    if bandwidth.ndim < 2:
        return (jnp.isfinite(bandwidth) & (bandwidth > 0)).all()
    return _is_symmetric(bandwidth) & is_valid(jnp.diag(cholesky(bandwidth)))


def to_factor(bandwidth: Array, d: int) -> Array:
    """L, as a lower-triangular matrix or, where that is diagonal, as a (d,) vector."""
    if bandwidth.ndim == 2:
        return cholesky(bandwidth)
    return jnp.broadcast_to(bandwidth, (d,))


def factor_from_params(params: Array) -> Array:
    """diag(eˢ)·T."""
    unit = jnp.tril(params, -1) + jnp.eye(len(params), dtype=params.dtype)
    return jnp.exp(diagonal(params))[:, None] * unit


def covariance(factor: Array) -> Array:
    """LLᵀ, exactly symmetric."""
    product = dot(factor, factor.T)
    return jnp.tril(product) + jnp.tril(product, -1).T


def whiten(factor: Array, columns: Array) -> Array:
    """L⁻¹x for each x in `columns`, which has shape (d, n)."""
    if factor.ndim == 1:
        return divide(columns, factor[:, None])
    # Inverting only the unit-free T keeps every derivative in range, whatever the units.
    scale = diagonal(factor)[:, None]
    return dot(unit_inverse(divide(factor, scale)), divide(columns, scale))


def is_wider(factor: Array, other: Array) -> Array:
    """Whether the first factor's bandwidth is the wider in every direction."""
    return is_contraction(whiten(*jax.lax.stop_gradient((factor, other))))


def is_close(factor: Array, other: Array, ratio: float) -> Array:
    """Whether the two widths are within this ratio of each other in every direction."""
    relative = whiten(*jax.lax.stop_gradient((factor, other)))
    middle, half = (ratio**2 + ratio**-2) / 2, (ratio**2 - ratio**-2) / 2
    identity = jnp.eye(len(factor), dtype=factor.dtype)
    return is_contraction((dot(relative, relative.T) - middle * identity) / half)


def rescale(bandwidth: Numeric, ratio: ArrayLike) -> Numeric:
    """The bandwidth with every width multiplied by `ratio`, which the user calls adjust."""
    array = numeric(ratio, "adjust")
    if array.ndim or inspect(lambda xp, r: not 0 < r < xp.inf, array):
        raise ValueError(f"adjust must be one positive number, such as 0.5 or 2, not {ratio}.")
    array = cast(array, bandwidth.dtype)
    if is_traced(array):
        array = array * poison(array > 0, array.dtype)
    return bandwidth * array if bandwidth.ndim < 2 else bandwidth * array * array


def as_matrix(factor: Array) -> Array:
    return factor if factor.ndim == 2 else jnp.diag(factor)


def deviations(factor: Array) -> Array:
    """The kernel's standard deviation along each axis."""
    return factor if factor.ndim == 1 else norm(factor)


def sections(factor: Array) -> Array:
    """Its standard deviation along each axis with the others held fixed: 1 / √diag(H⁻¹)."""
    if factor.ndim == 1:
        return factor
    return 1 / norm(whiten(factor, jnp.eye(len(factor), dtype=factor.dtype)).T)


def widths(bandwidth: np.ndarray, d: int) -> tuple[np.ndarray, np.ndarray]:
    """`sections` and `deviations` of a concrete bandwidth, with nothing to compile."""
    if bandwidth.ndim < 2:
        return np.broadcast_to(bandwidth, d), np.broadcast_to(bandwidth, d)
    sd = np.sqrt(bandwidth.diagonal())
    return sd / np.sqrt(np.abs(np.linalg.inv(bandwidth / np.outer(sd, sd)).diagonal())), sd


def log_peak(factor: Array) -> Array:
    """log φ_H(0)."""
    return -len(factor) / 2 * math.log(2 * math.pi) - log_det(factor)


def log_roughness(factor: Array) -> Array:
    """log ∫φ_H². Over n, the integral is V(H), the leading term of the integrated variance."""
    return log_peak(math.sqrt(2) * factor)


def log_det(factor: Array) -> Array:
    """log |L|."""
    return log(diagonal(factor)).sum()


@jax.jit
def _to_params(bandwidth: Array) -> Array:
    bandwidth = bandwidth * poison(is_valid(bandwidth), bandwidth.dtype)
    if bandwidth.ndim < 2:
        return jnp.log(bandwidth)
    factor = cholesky(bandwidth)
    scale = jnp.diag(factor)
    return jnp.tril(factor / scale[:, None], -1) + jnp.diag(jnp.log(scale))


@jax.jit
def _from_params(params: Array) -> Array:
    return jnp.exp(params) if params.ndim < 2 else covariance(factor_from_params(params))


def _read_form(value: ArrayLike, name: str) -> Numeric:
    array = numeric(value, name)
    if array.ndim > 2 or len(set(array.shape)) > 1:
        raise ValueError(
            f"{name} must be a scalar, a vector or a square matrix, not shape {array.shape}."
        )
    return array


def _is_symmetric(matrix: Numeric) -> Numeric:
    scale = abs(matrix.diagonal()) ** 0.5
    return (abs(matrix - matrix.T) <= _ASYMMETRY * scale[:, None] * scale[None]).all()


def _check_values(bandwidth: Numeric, name: str) -> None:
    if is_traced(bandwidth):
        return
    value = np.asarray(bandwidth)
    hint = f"in {value.dtype}, but is {value.tolist()}; select_bandwidth(data) can choose one."
    if not np.isfinite(value).all():
        raise ValueError(f"{name} must be finite {hint}")
    if value.ndim < 2:
        if (value < np.finfo(value.dtype).tiny).any():
            raise ValueError(f"{name} must be positive {hint}")
    elif not _is_symmetric(value):
        raise ValueError(f"{name} is a covariance matrix and must be symmetric {hint}")
    else:
        with jax.ensure_compile_time_eval():
            definite = _is_valid(value)
        if not definite:
            raise ValueError(f"{name} is a covariance matrix and must be positive definite {hint}")


_is_valid = jax.jit(is_valid)
