"""A bandwidth's three forms, and its unconstrained parameters."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._inputs.arrays import ArrayLike, cast, float_dtype, inspect, numeric, promote
from jaxkde._inputs.frame import Frame
from jaxkde._inputs.labels import check_columns, row_labels
from jaxkde._numerics.factors import (
    covariance,
    factor_from_params,
    is_symmetric,
    is_valid,
)
from jaxkde._numerics.linalg import cholesky
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.tracing import Numeric, is_staged, is_traced, poison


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


def rescale(bandwidth: Numeric, ratio: ArrayLike) -> Numeric:
    """The bandwidth with every width multiplied by `ratio`, which the user calls adjust."""
    array = numeric(ratio, "adjust")
    if array.ndim or inspect(lambda xp, r: not 0 < r < xp.inf, array):
        raise ValueError(f"adjust must be one positive number, such as 0.5 or 2, not {ratio}.")
    array = cast(array, bandwidth.dtype)
    if is_traced(array):
        array = array * poison(array > 0, array.dtype)
    return bandwidth * array if bandwidth.ndim < 2 else bandwidth * array * array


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
    elif not is_symmetric(value):
        raise ValueError(f"{name} is a covariance matrix and must be symmetric {hint}")
    else:
        with jax.ensure_compile_time_eval() if is_staged() else contextlib.nullcontext():
            definite = _is_valid(value)
        if not definite:
            raise ValueError(f"{name} is a covariance matrix and must be positive definite {hint}")


_is_valid = compiled()(is_valid)
