"""Array-likes in, numeric arrays out; and the two ways to refuse a value."""

import numbers
import operator
from collections.abc import Callable, Collection, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

ArrayLike: TypeAlias = Any  # Also lists and data frames, which jax.typing.ArrayLike leaves out.
Numeric: TypeAlias = Any  # A NumPy array at full precision, or a JAX array, concrete or traced.


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def holds_values(tree: Any) -> bool:
    """Whether it can be printed. JAX also builds pytrees of tracers, shapes and cotangents."""
    leaves = jax.tree.leaves(tree)
    arrays = all(isinstance(x, Array | np.ndarray | np.generic) for x in leaves)
    return bool(leaves) and arrays and not is_traced(leaves)


def poison(ok: Array | bool, dtype: Any) -> Array:
    """1 or NaN. Multiplying by it spoils gradients too, where `jnp.where` would leave them 0."""
    return jnp.where(ok, 1, jnp.nan).astype(dtype)


def nan_where_missing(y: Array) -> Array:
    """0 for each of the columns (d, m), or NaN, in its gradient too, for one that holds a NaN."""
    return (jnp.where(jnp.isnan(y), y, 0) * poison(~jnp.isnan(y), y.dtype)).sum(0)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(repr, choices))}.")


def inspect(question: Callable[..., Any], *arrays: Numeric) -> Any:
    """`question(xp, *arrays)`, answered where the arrays live. None if any is traced."""
    if is_traced(arrays):
        return None
    if all(isinstance(array, np.ndarray) for array in arrays):
        return question(np, *arrays)
    with jax.ensure_compile_time_eval():
        return jax.device_get(question(jnp, *arrays))


def numeric(value: ArrayLike, name: str) -> Numeric:
    """The real numbers in `value`. What is not a JAX array stays in NumPy, at full precision."""
    if isinstance(value, jax.Array):
        array: Numeric = value
    elif isinstance(value, list | tuple) and is_traced(value):
        array = jnp.asarray(value)
    elif np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; drop them, or fill them and weight them 0.")
    elif (columns := column_names(value)) and len(set(columns)) == len(columns):
        # Column by column, since a frame would turn its dates into numbers to suit the rest.
        return np.stack([numeric(value[c], f"{name} column {c!r}") for c in columns]).T
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} is ragged; give every row the same length.") from error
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


def read_shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    sizes = tuple(map(operator.index, np.ravel(shape)))
    if any(size < 0 for size in sizes):
        raise ValueError(f"shape must not be negative, but is {shape}.")
    return sizes


def column_names(value: ArrayLike) -> tuple[Any, ...] | None:
    """The column names of a pandas or polars DataFrame."""
    return tuple(value.columns) if hasattr(value, "columns") and hasattr(value, "dtypes") else None


def float_dtype(array: Numeric) -> np.dtype:
    """The float that JAX would compute `array` in."""
    floating = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize == 4
    return jax.dtypes.canonicalize_dtype(np.float32 if floating else np.float64)


def promote(dtype: np.dtype, value: ArrayLike, array: Numeric) -> np.dtype:
    """`dtype` widened by `array`, unless that is whole numbers or `value` is plain Python."""
    weak = type(value) in (int, float, list, tuple) or getattr(value, "weak_type", False)
    if weak or array.dtype.kind != "f":
        return dtype
    return np.promote_types(dtype, float_dtype(array))


def cast(array: Numeric, dtype: np.dtype) -> Numeric:
    with np.errstate(over="ignore"):  # Callers deal with infinities.
        return array.astype(dtype, copy=False)


def _real(item: object, name: str) -> float:
    if item is None or type(item).__name__ == "NAType":
        return np.nan
    if isinstance(item, numbers.Real | Decimal | np.bool_):
        return float(item)
    raise TypeError(f"{name} must be real numbers, but holds {item!r}; convert it first.")
