"""How a column's values map onto the *working scale*, on which the kernels are placed.

A density there is brought back to the user's units by the map's slope, its Jacobian. Each method
takes `xp`, which is NumPy for concrete values, so that they keep their digits and compile nothing.
"""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np

from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric, constant


@dataclasses.dataclass(frozen=True)
class Axis:
    """The identity. The others override what they change."""

    name: ClassVar[str] = "linear"
    low: float = -math.inf
    high: float = math.inf

    def wrap(self, xp: Any, x: Numeric) -> Numeric:
        """The usual one among the values that mean the same as x."""
        return x

    def forward(self, xp: Any, x: Numeric) -> Numeric:
        """x on the working scale, and ∓inf beyond the ends of that."""
        return x

    def inverse(self, xp: Any, z: Numeric) -> Numeric:
        return z

    @staticmethod
    def log_slope(xp: Any, z: Numeric) -> Numeric:
        """log dz/dx, but for the constant `log_unit`."""
        return xp.zeros_like(z)

    @staticmethod
    def straighten(xp: Any, z: Numeric) -> Numeric:
        """x, but for a shift and that constant."""
        return z

    @property
    def log_unit(self) -> float:
        return 0.0


class Circle(Axis):
    name = "periodic"

    def wrap(self, xp: Any, x: Numeric) -> Numeric:
        outside = xp.isfinite(x) & ((x < self.low) | (x >= self.high))
        return xp.where(outside, self.low + (_wide(x) - self.low) % (self.high - self.low), x)


class Log(Axis):
    """z = log x. Its `low` and `high` are the column's bounds, and at least 0."""

    name = "log"

    def forward(self, xp: Any, x: Numeric) -> Numeric:
        z = _log(xp, _wide(x))
        low, high = (math.log(end) if end > 0 else -math.inf for end in (self.low, self.high))
        # Rounding must not carry a value across a bound.
        z = xp.where((x >= self.low) & (z < low), low, z)
        return xp.where((x <= self.high) & (z > high), high, z)

    def inverse(self, xp: Any, z: Numeric) -> Numeric:
        least = max(self.low, float(np.finfo(z.dtype).tiny))
        return xp.where(z == -math.inf, 0, xp.clip(xp.exp(z), least, self.high))

    @staticmethod
    def log_slope(xp: Any, z: Numeric) -> Numeric:
        return -z

    @staticmethod
    def straighten(xp: Any, z: Numeric) -> Numeric:
        return xp.exp(z)


class Logit(Axis):
    """z = log((x − low) / (high − x))."""

    name = "logit"

    def forward(self, xp: Any, x: Numeric) -> Numeric:
        return _log(xp, _wide(x) - self.low) - _log(xp, self.high - _wide(x))

    def inverse(self, xp: Any, z: Numeric) -> Numeric:
        odds = xp.exp(xp.where(z < 0, z, -z))
        gap = (self.high - self.low) * odds / (1 + odds)  # To the nearer end.
        x = xp.where(z < 0, self.low + gap, self.high - gap)
        # The density on an end is 0, so a draw must not be rounded onto one.
        ends = np.array([self.low, self.high], z.dtype)
        step = np.maximum(np.spacing(np.abs(ends)), np.finfo(z.dtype).tiny)
        return xp.where(xp.isinf(z), x, xp.clip(x, ends[0] + step[0], ends[1] - step[1]))

    @staticmethod
    def log_slope(xp: Any, z: Numeric) -> Numeric:
        return 2 * xp.logaddexp(z / 2, -z / 2)

    @staticmethod
    def straighten(xp: Any, z: Numeric) -> Numeric:
        return 1 / (1 + xp.exp(-z))

    @property
    def log_unit(self) -> float:
        return -math.log(self.high - self.low)


BY_NAME = {kind.name: kind for kind in (Axis, Circle, Log, Logit)}


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Jacobian:
    """The slope of all the columns' maps together, in the form that compiled functions take."""

    origin: Numeric  # (d,), on the working scale
    log_unit: Numeric  # (d,)
    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    def log_at(self, xp: Any, y: Numeric) -> Numeric:
        """Its log at the columns (d, m), which are relative to the origin."""
        return self.log_slopes(xp, y).sum(0)

    def log_slopes(self, xp: Any, y: Numeric) -> Numeric:
        """log dz/dx for each entry."""
        z = xp.where(xp.isfinite(y), y, 0) + constant(self.origin)[:, None]
        slopes = [BY_NAME[name].log_slope(xp, z[k]) for k, name in enumerate(self.names)]
        return xp.stack(slopes) + constant(self.log_unit)[:, None]

    def straighten(self, xp: Any, y: Numeric) -> Numeric:
        """The columns in the user's units, but for a shift."""
        z = y + constant(self.origin)[:, None]
        x = xp.stack([BY_NAME[name].straighten(xp, z[k]) for k, name in enumerate(self.names)])
        return xp.where(xp.isinf(y), y, x * xp.exp(-constant(self.log_unit))[:, None])

    @property
    def is_curved(self) -> np.ndarray:
        return np.isin(self.names, [Log.name, Logit.name])


def _wide(x: Numeric) -> Numeric:
    return x.astype(np.promote_types(x.dtype, float)) if isinstance(x, np.ndarray) else x


def _log(xp: Any, x: Numeric) -> Numeric:
    """−inf where x ≤ 0. Neither that nor an absent row's NaN spoils a gradient."""
    return xp.where(x > 0, xp.log(xp.where(x > 0, x, 1)), xp.where(x <= 0, -math.inf, x))
