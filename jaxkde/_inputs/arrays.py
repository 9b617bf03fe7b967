"""Array-likes in, numeric arrays out; and the ways to refuse a value."""

import math
import numbers
import operator
import os
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._inputs.labels import is_table
from jaxkde._numerics.platforms import is_cpu
from jaxkde._numerics.tracing import Numeric, is_traced

ArrayLike: TypeAlias = Any  # Also lists and data frames, which jax.typing.ArrayLike leaves out.

# A GPU's array of up to this many entries crosses to the host and back in a few milliseconds.
_MOST_FETCHED = 2**22


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}.")


def inspect(question: Callable[..., Any], *arrays: Numeric) -> Any:
    """`question(xp, *arrays)`, answered where the arrays live. None if any is traced."""
    if is_traced(arrays):
        return None
    arrays = tuple(map(on_host, arrays))
    if all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        return question(np, *arrays)
    with jax.ensure_compile_time_eval():
        return jax.device_get(question(jnp, *arrays))


def check_fits(shape: Sequence[int], what: str, instead: str) -> None:
    """Refuses an array that, with a few temporaries like it, is larger than the device's memory."""
    needed = 16 * math.prod(shape)
    if needed > 2**30 and needed > (memory := _memory()):
        raise ValueError(
            f"{what} would need about {needed / 1e9:,.0f} GB, and the device has "
            f"{memory / 1e9:,.0f}; {instead}."
        )


def on_host(array: Numeric) -> Numeric:
    """In NumPy, which compiles nothing, if that is cheap and `to_device` would put it back."""
    if not isinstance(array, Array) or is_traced(array):
        return array
    is_home = not array.committed or array.devices() == {jax.local_devices()[0]}
    return np.asarray(array) if is_home and (is_cpu() or array.size <= _MOST_FETCHED) else array


def would_round(array: Numeric, dtype: np.dtype) -> bool:
    """Whether it is a JAX array of integers with more digits than this float has."""
    is_whole = isinstance(array, Array) and array.dtype.kind in "iu"
    return is_whole and array.dtype.itemsize >= dtype.itemsize


def to_device(array: Numeric) -> Numeric:
    """A NumPy array as a JAX one, which later changes to the original cannot reach."""
    if not isinstance(array, np.ndarray):
        return array
    with jax.ensure_compile_time_eval():
        return jax.device_put(grown_copy(array, array.shape))


def grown_copy(array: np.ndarray, shape: tuple[int, ...], fill: Any = 0) -> np.ndarray:
    # A CPU adopts memory that is aligned to 64 bytes, and copies any other ten times more slowly.
    memory = np.empty(math.prod(shape) * array.itemsize + 64, np.uint8)
    start = -memory.ctypes.data % 64
    copy = memory[start : start - 64].view(array.dtype).reshape(shape)
    copy[tuple(map(slice, array.shape))] = array
    for axis in range(array.ndim):
        if shape[axis] > array.shape[axis]:
            copy.swapaxes(0, axis)[array.shape[axis] :] = fill
    return copy


def widest(*arrays: np.ndarray) -> np.dtype:
    """A dtype that holds them all exactly. Nanosecond timestamps have more digits than float64."""
    dtype = np.result_type(*arrays)
    whole = [array for array in arrays if array.dtype.kind in "iu" and array.size]
    long = any(array.max() > 2**53 or array.min() < -(2**53) for array in whole)
    return np.dtype(np.longdouble) if long and dtype.kind == "f" else dtype


def numeric(value: ArrayLike, name: str) -> Numeric:
    """The real numbers in `value`. What is not a JAX array stays in NumPy, at full precision."""
    if isinstance(value, jax.Array):
        array: Numeric = on_host(value)
        readable = not is_traced(value) and value.is_fully_addressable
        if readable and would_round(value, np.dtype(np.float32)):  # They need NumPy's digits.
            array = np.asarray(value)
    elif isinstance(value, list | tuple) and is_traced(value):
        array = jnp.asarray(value)
    elif np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; drop them, or fill them and weight them 0.")
    elif is_table(value) and value.shape[1]:
        # Column by column, since a table would convert its dates and integers to suit the rest.
        cells: Any = getattr(value, "iloc", value)
        columns = [
            numeric(cells[:, k], f"{name} column {c!r}") for k, c in enumerate(value.columns)
        ]
        return np.stack(columns, dtype=widest(*columns)).T
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is ragged; give every row the same length.") from error
        if isinstance(value, list | tuple) and array.dtype == float and (abs(array) > 2**53).any():
            array = np.asarray(value, np.longdouble)  # It may have held long integers.
    if array.dtype == object:
        return np.array([_real(item, name) for item in array.flat]).reshape(array.shape)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array.astype(np.float32) if array.dtype.itemsize < 4 else array
    if array.dtype.kind not in "biu":
        raise TypeError(f"{name} must be real numbers, not {array.dtype}; convert it first.")
    return array


def read_probabilities(value: ArrayLike, name: str, dtype: np.dtype) -> Numeric:
    array = numeric(value, name)
    if inspect(lambda xp, p: not ((p >= 0) & (p <= 1)).all(), array):
        raise ValueError(f"{name} must lie between 0 and 1, as a fraction and not a percentage.")
    return cast(array, promote(dtype, value, array))


def read_alpha(value: ArrayLike) -> Numeric:
    array = numeric(value, "alpha")
    if array.ndim or inspect(lambda xp, alpha: not 0 < alpha < 1, array):
        raise ValueError(f"alpha must be one number between 0 and 1, such as 0.05, not {value}.")
    return array


def read_shape(shape: int | Sequence[int], d: int) -> tuple[int, ...]:
    """The shape of a request for draws in d dimensions."""
    sizes = tuple(map(operator.index, np.ravel(shape)))
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must not be negative, but is {shape}.")
    check_fits((*sizes, d), f"draws of shape {sizes}", "draw them in batches")
    return sizes


def float_dtype(array: Numeric) -> np.dtype:
    """The float that JAX would compute `array` in."""
    floating = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize == 4
    return jax.dtypes.canonicalize_dtype(np.float32 if floating else np.float64)


def promote(dtype: np.dtype, value: ArrayLike, array: Numeric) -> np.dtype:
    """`dtype` widened by `array`, unless that is whole numbers or `value` is plain Python."""
    weak = type(value) in (int, float, list, tuple) or (
        isinstance(value, Array) and value.weak_type
    )
    if weak or array.dtype.kind != "f":
        return dtype
    return np.promote_types(dtype, float_dtype(array))


def cast(array: Numeric, dtype: np.dtype) -> Numeric:
    with np.errstate(over="ignore"):  # Callers deal with infinities.
        return array.astype(dtype, copy=False)


def _memory() -> float:
    """The default device's memory, in bytes. A CPU has the host's, which Windows does not tell."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats.get("bytes_limit", math.inf)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else 2**40


def is_missing(item: object) -> bool:
    """For an entry of an array of objects."""
    return item is None or type(item).__name__ == "NAType"


def _real(item: object, name: str) -> float | np.longdouble:
    if is_missing(item):
        return np.nan
    if isinstance(item, numbers.Integral) and abs(int(item)) > 2**53:
        return np.longdouble(int(item))
    if isinstance(item, numbers.Real | Decimal | np.bool_):
        return float(item)
    raise TypeError(f"{name} must be real numbers, but holds {item!r}; convert it first.")
