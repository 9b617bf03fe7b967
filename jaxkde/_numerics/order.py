"""Order statistics, on unsigned integers that order as the floats do.

XLA's CPU backend sorts those four times faster than floats, and a search over them is exact.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._numerics.rows import over_rows
from jaxkde._numerics.tracing import varying_like

SORT_COST = 256  # For each item, in the units of `padding`.
_DIGIT = 16  # Bits. A histogram of so many bins pays for more rows than that.


def keys_of(x: Array) -> Array:
    unsigned = jnp.dtype(f"uint{8 * x.dtype.itemsize}")
    raw = jax.lax.bitcast_convert_type(stop_gradient(x), unsigned)
    top = _top_bit(raw)
    return jnp.where(raw > top, ~raw, raw | top)  # −0 is 0.


def _floats_of(keys: Array) -> Array:
    top = _top_bit(keys)
    raw = jnp.where(keys >= top, keys ^ top, ~keys)
    return jax.lax.bitcast_convert_type(raw, jnp.dtype(f"float{8 * keys.dtype.itemsize}"))


def _top_bit(keys: Array) -> Array:
    return keys.dtype.type(1 << (8 * keys.dtype.itemsize - 1))


@jax.custom_jvp
def sort(x: Array) -> Array:
    return _floats_of(jax.lax.sort(keys_of(x), is_stable=False))


@sort.defjvp
def _sort_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    order = jnp.argsort(keys_of(*primals))
    return primals[0][order], tangents[0][order]


def cumulative(w: Array) -> Array:
    """The running share of the weight: it never falls, is flat where w is 0, and ends at 1."""
    sums = jnp.cumsum(w)
    # XLA sums in a tree, so rounding could make neighbours step down.
    rising = jax.lax.cummax(stop_gradient(jnp.where(w > 0, sums, 0)))
    share = sums / sums[-1]
    return jnp.where(rising == rising[-1], 1, rising / rising[-1]) + (share - stop_gradient(share))


def least_float(holds: Callable[[Array], Array], like: Array, bits: int = 1) -> Array:
    """For each entry, the least x for which `holds(x)`, given that it then holds above x too.

    Each turn finds so many `bits`, from trials of shape (2^bits − 1, *like.shape).
    """
    zero, length = jnp.zeros_like(keys_of(like)), 8 * like.dtype.itemsize
    lowest, highest = keys_of(jnp.array([-jnp.inf, jnp.inf], like.dtype))
    digits = jnp.arange(1, 2**bits, dtype=zero.dtype).reshape(-1, *[1] * like.ndim)

    def refine(turn: Array, key: Array) -> Array:
        trials = key[None] | digits << jnp.asarray(length - bits * (turn + 1), key.dtype)
        held = holds(_floats_of(jnp.clip(trials - 1, lowest, highest)))
        return jnp.where(held, key[None], trials).max(0)

    key = jax.lax.fori_loop(0, length // bits, refine, zero)
    x = _floats_of(jnp.clip(key, lowest, highest))
    return jnp.where(jnp.abs(x) < jnp.finfo(x.dtype).tiny, 0, x)  # Subnormals compare as 0.


def quantiles(x: Array, w: Array, p: Array) -> Array:
    """Each column's quantiles, (len(p), d), by sums alone: no sort. The weights sum to 1."""

    def matching(x: Array, w: Array, value: Array) -> tuple[Array, Array]:
        hit = (x[None] == value[..., None]) & (w > 0)[None, None]
        return jnp.where(hit, (x - stop_gradient(x))[None], 0).sum(-1), hit.sum(-1, dtype=x.dtype)

    search = _by_digits if len(w) > 2**_DIGIT else _by_bisection
    value = search(*stop_gradient((x, w, p)))
    # This adds zero, with the derivative of the rows that hold the value.
    return value + jnp.divide(*over_rows(matching, x, w, value))


def _by_bisection(x: Array, w: Array, p: Array) -> Array:
    def mass_up_to(x: Array, w: Array, value: Array) -> Array:
        return jnp.where(x[None] <= value[..., None], w[None, None], 0).sum(-1)

    def reached(value: Array) -> Array:
        return (over_rows(mass_up_to, x, w, value[0]) >= p[:, None])[None]

    return least_float(reached, varying_like(jnp.zeros((len(p), len(x)), x.dtype), (x, w, p)))


def _by_digits(x: Array, w: Array, p: Array) -> Array:
    """Radix selection: a histogram of the keys gives each digit in turn, the highest first."""
    base, bits = 2**_DIGIT, 8 * x.dtype.itemsize
    count = jax.vmap(lambda digits, mass: jnp.zeros(base, w.dtype).at[digits].add(mass))

    def histogram(x: Array, w: Array, found: Array, shift: int) -> Array:
        keys = keys_of(x) >> shift
        mass = jnp.where((keys >> _DIGIT)[None] == found[..., None], w[None, None], 0)
        return jax.vmap(count, (None, 0))((keys % base).astype(jnp.int32), mass)

    # The digits so far. Until there is one, a single histogram serves every p.
    found, wanted = jnp.zeros((1, len(x)), f"uint{bits}"), p[:, None]
    for shift in range(bits - _DIGIT, -1, -_DIGIT):
        mass = over_rows(functools.partial(histogram, shift=shift), x, w, found)
        running, digits = jnp.cumsum(mass, -1), jnp.arange(base, dtype=found.dtype)[None, None]
        # Rounding may leave the total short of what is wanted. Then the last digit in use serves.
        last = jnp.where(mass > 0, digits, 0).max(-1, keepdims=True)
        digit = jnp.where((running >= wanted[..., None]) & (mass > 0), digits, last).min(-1)
        wanted = wanted - jnp.where(digits < digit[..., None], mass, 0).sum(-1)
        found = found << _DIGIT | digit
    return _floats_of(found)
