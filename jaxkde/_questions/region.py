"""A highest-density region: the set where the density is at least some level."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.axes import Axis, Logit
from jaxkde._density import mesh
from jaxkde._density.auto import answer, tolerance
from jaxkde._density.draw import draw
from jaxkde._density.evaluate import log_density
from jaxkde._density.model import Model
from jaxkde._density.pdf import LOG_DENSITY
from jaxkde._engines.spectrum import MOST_DIMENSIONS
from jaxkde._inputs.arrays import ArrayLike, cast, on_host, to_device
from jaxkde._inputs.frame import Frame, check_single, read_points
from jaxkde._kernels import GAUSSIAN
from jaxkde._numerics.factors import log_peak
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.pytrees import pytree
from jaxkde._numerics.tracing import Numeric, check_eager

# A volume takes as many draws as make this many pairs with the rows, within these limits.
_PAIRS, _FEWEST_DRAWS, _MOST_DRAWS = 2**30, 2**14, 2**17
_SOFTNESS = 0.03  # In nats: the width of the edge over which a volume's derivative is averaged.
_BISECTIONS = 24

Polygon = tuple[np.ndarray, list[np.ndarray]]


@pytree
@dataclasses.dataclass(frozen=True, eq=False)
class Region:
    """Where a density is at least a level, made by `KDE.region`.

    Attributes:
        log_level: The least `logpdf` inside.
    """

    log_level: Array
    _model: Model = dataclasses.field(repr=False)
    _frame: Frame = dataclasses.field(repr=False)

    def contains(self, points: ArrayLike) -> Array:
        """Whether each point is inside. A NaN point is not."""
        y = read_points(points, self._frame)
        logs = on_host(log_density(y, self._model))
        # Where the density is flat, or on an atom, a lattice's error must not decide.
        level = on_host(self.log_level) - tolerance(self._model, math.prod(y.shape[:-1]))
        inside = (logs >= level) & (logs > -np.inf)
        return to_device(np.asarray(inside) if isinstance(inside, np.generic) else inside)

    @property
    def volume(self) -> Array:
        """Its length, area or volume in your units, to 1 or 2%. For up to three columns."""
        check_single(self._frame)
        if self._model.d > MOST_DIMENSIONS:
            raise ValueError(f"volume takes at most {MOST_DIMENSIONS} columns; take a marginal.")
        count = 2 ** round(math.log2(_PAIRS / len(self._model.sample.rows)))
        count = min(max(count, _FEWEST_DRAWS), _MOST_DRAWS)
        return _volume(self._model.padded(2 * count, self.log_level), self.log_level, count=count)

    @functools.cached_property
    def intervals(self) -> np.ndarray:
        """For one column, (k, 2): the ends of each piece, in float64. Eager only."""
        self._check("intervals", 1)
        level, dtype = float(self.log_level), self._model.bandwidth.dtype

        def holds(x: np.ndarray) -> np.ndarray:
            logs = np.asarray(log_density(cast(x[:, None], dtype), self._model))
            return (logs >= level) & (logs > -np.inf)

        nodes = mesh.around_region(self._model, level)
        changes = np.flatnonzero(np.diff(holds(nodes), prepend=False, append=False))
        low, high = nodes[np.maximum(changes - 1, 0)], nodes[np.minimum(changes, len(nodes) - 1)]
        enters = np.arange(len(changes)) % 2 == 0
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            past = holds(middle) == enters
            low, high = np.where(past, low, middle), np.where(past, middle, high)
        return self._frame.in_float64(np.where(enters, high, low)[:, None]).reshape(-1, 2)

    @functools.cached_property
    def polygons(self) -> list[Polygon]:
        """For two columns, a (shell, holes) for each piece. Eager only.

        Each ring is a closed (m, 2) array in float64. `shapely.MultiPolygon` takes the list as is.
        """
        from contourpy import contour_generator

        self._check("polygons", 2)
        surface = mesh.surface_of_region(self._model, float(self.log_level))
        x, y = surface.axes
        contours = contour_generator(x, y, surface.values.T, fill_type="OuterOffset")
        pieces = zip(*contours.filled(surface.levels[0], np.inf), strict=True)
        rings = (np.split(self._frame.in_float64(points), ends[1:-1]) for points, ends in pieces)
        return [(shell, holes) for shell, *holes in rings]

    def _check(self, name: str, d: int) -> None:
        check_eager(self, name)
        check_single(self._frame)
        if self._model.d != d:
            wanted = "one column" if d == 1 else "two columns"
            raise ValueError(f"{name} is for {wanted}, not {self._model.d}; take a marginal first.")
        if self.log_level == -np.inf and _is_endless(self._model):
            raise ValueError(f"this region is the whole support, so it has no {name}; lower prob.")


def _is_endless(model: Model) -> Array | bool:
    bounds = model.sample.bounds
    names = [Axis.name] * model.d if model.jacobian is None else model.jacobian.names
    finite: Numeric = np.array(names) == Logit.name
    finite = finite if bounds is None else finite | jnp.isfinite(bounds.width)
    return math.isinf(model.kernel.support) & ~finite.all()


@compiled("count")
def _volume(model: Model, log_level: Array, *, count: int) -> Array:
    """E[1{f̂(X) ≥ level} / g(X)] for X ~ g, a Gaussian estimate on the same rows.

    Unlike a grid, its draws find every piece of the region, on whatever scale.
    """
    fixed = stop_gradient(model)
    x, w, _, factor, _ = fixed.cleaned()
    # Around a lone row, a deep level lies this many bandwidths out. The draws must get there.
    lone = log_peak(factor) + jnp.log((w**2).sum()) + (w * fixed.log_slope(x)).sum()
    if model.blocks is not None:  # Its wide parts reach that far.
        lone = stop_gradient(log_level)
    depth = jnp.where(log_level > -jnp.inf, lone - stop_gradient(log_level), 0)
    widening = jnp.sqrt(jnp.maximum(depth / 2, 1)) if model.kernel == GAUSSIAN else 1.2
    wider = dataclasses.replace(fixed.widened(widening), kernel=GAUSSIAN, atoms=None)
    draws = draw(jax.random.key(0), wider, count=count)
    logs, proposed = (answer(LOG_DENSITY, draws, m, once=True) for m in (model, wider))
    above = jnp.where(logs == -jnp.inf, -jnp.inf, logs - log_level)
    soft = jax.nn.sigmoid(jnp.clip(above / _SOFTNESS, -30, 30))
    inside = (above >= 0) + (soft - stop_gradient(soft))
    volume = (inside * jnp.exp(jnp.where(above < -30 * _SOFTNESS, -jnp.inf, -proposed))).mean()
    return jnp.where((log_level == -jnp.inf) & _is_endless(model), jnp.inf, volume)
