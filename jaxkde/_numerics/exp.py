"""The exponential, which is most of the cost of a pair."""

import math

import jax
import jax.numpy as jnp
from jax import Array

# Minimax for 2^f on [0, 1], highest power first, exact at 0. Relative error under 1e-7.
_POLYNOMIAL = (0.00186713045, 0.00901702952, 0.0557999137, 0.24016445, 0.693151312, 1.0)


def short_exp(x: Array) -> Array:
    """eˣ, for a CPU. In float32 it is off by up to (2 + |x|) ulp, no more than rounding x costs.

    Use it only where the result is read once: XLA thinks it cheap, and recomputes it per reader.
    """
    if x.dtype != jnp.float32:
        return jnp.exp(x)
    # 2^whole · 2^fraction, in fewer instructions than XLA's `exp`.
    power = x * math.log2(math.e)
    # The ends give 0 and inf. JAX 0.12 would turn `clip` into an op that it cannot vectorise.
    power = jnp.minimum(jnp.where(power < -127, -127, power), 128)
    whole = jnp.floor(power)
    fraction, mantissa = power - whole, jnp.full_like(x, _POLYNOMIAL[0])
    for coefficient in _POLYNOMIAL[1:]:
        mantissa = mantissa * fraction + coefficient
    bits = (whole.astype(jnp.int32) + 127) << 23
    return mantissa * jax.lax.bitcast_convert_type(bits, jnp.float32)
