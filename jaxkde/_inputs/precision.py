"""Whether the working precision resolves a bandwidth.

A row at x is rounded by about ε·|x|, where x is measured from the origin. In bandwidths, that is
its *blur*. Blur is harmless in a sparse tail, whose density is nothing beside the peak. It is also
harmless at a *stray*, such as an outlier or a code for "missing", which has no neighbour to be
merged with; unless a point asks for the density close to it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxkde._inputs.arrays import widest
from jaxkde._inputs.frame import Frame, Strays, unresolved
from jaxkde._inputs.padding import pad_rows
from jaxkde._inputs.ranks import DUST
from jaxkde._inputs.sample import Sample
from jaxkde._inputs.weights import draw_rows
from jaxkde._numerics.factors import sections, to_factor, widths
from jaxkde._numerics.programs import compiled
from jaxkde._numerics.rows import extent
from jaxkde._numerics.tracing import Numeric, is_traced, poison

# This much blur puts an error of up to a few percent into the density there.
_MOST_BLUR = 1 / 16
# More blur is harmless where the density times the blur (up to 1) is under this share of the peak.
_MOST_HARM = 1 / 32
# Even with x64, a search takes values that differ by less than this share as equal.
_FINEST = 2.0**-30
_MOST_STRAYS, _MOST_CODES, _DRAWS = 256, 8, 4096
_REACH = 5  # In the kernel's deviations.


def check_precision(sample: Sample, bandwidth: Numeric) -> tuple[Numeric, Strays | None]:
    """The bandwidth and any strays. If rounding spoils the density: an error, or NaN if traced.

    Only rows on the host are searched for strays and for small blurred clusters.
    """
    if isinstance(sample.given, np.ndarray) and not is_traced((sample, bandwidth)):
        return bandwidth, _strays(sample, np.asarray(bandwidth, float))
    ok = _is_resolved(pad_rows(sample, 16, bandwidth), bandwidth, _least_width(sample))
    if is_traced(ok):
        return bandwidth * poison(ok, bandwidth.dtype), None
    if not ok:
        raise unresolved(sample.rows.dtype, "most rows")
    return bandwidth, None


def check_clusters(sample: Sample, frame: Frame) -> None:
    """Refuses rows with clusters that rounding turns into ties, which would mislead a search.

    As in the search, a cluster has at least √n rows. A smaller group is taken for repeat readings.
    """
    given, dtype, w = sample.given, sample.rows.dtype, sample.weights
    if is_traced(sample) or not isinstance(given, np.ndarray) or given.dtype == dtype:
        return
    drawn = np.unique(draw_rows(len(given), None if w is None else np.asarray(w), _DRAWS // 4))
    n = len(given) if w is None else np.count_nonzero(np.asarray(w))
    mantissa, exponent = np.frexp(frame.relative(given[drawn], np.dtype(float)))

    def equal_pairs(precision: float) -> np.ndarray:
        values = np.ldexp(np.round(mantissa / precision) * precision, exponent)
        return np.array([(np.unique(x, return_counts=True)[1] ** 2).sum() for x in values.T])

    finest = 2 * float(np.finfo(dtype).eps) / _MOST_BLUR
    merged, wider = (equal_pairs(k * finest) - equal_pairs(_FINEST) for k in (1, 2))
    # A cluster that is wider than that has twice the pairs at twice the distance.
    if (hit := (merged > len(drawn) ** 2 / np.sqrt(n)) & (merged > 0.75 * wider)).any():
        names = frame.columns or range(len(hit))
        raise unresolved(dtype, f"the tight clusters in column {names[hit.argmax()]!r}")


@compiled()
def _is_resolved(sample: Sample, bandwidth: Array, least_width: Array) -> Array:
    """Whether most rows are. A column's extremes are left out, since a code is one of them."""
    sample, bandwidth = jax.lax.stop_gradient((sample, bandwidth))
    x, present = sample.rows.T, sample.present
    least, most = (end[:, None] for end in extent(x, present))
    width = sections(to_factor(bandwidth, len(x)))[:, None]
    own = width if sample.scales is None else width * sample.scales[None]
    far = jnp.finfo(x.dtype).eps * jnp.abs(x - jnp.clip(0, least, most)) > _MOST_BLUR * own
    inner = (x > least) & (x < most) & (present is None or present[None])
    majority = jnp.where(inner, jnp.where(far, -1, 1), 0).sum(1) >= 0
    return (majority & (width[:, 0] >= least_width)).all()


def _least_width(sample: Sample) -> np.ndarray:
    """For a traced bandwidth: the narrowest that resolves the dense parts of each column."""
    given, w, dtype = sample.given, sample.weights, sample.rows.dtype
    if not isinstance(given, np.ndarray) or given.dtype == dtype or is_traced(w):
        return np.zeros(sample.rows.shape[1], dtype)
    drawn = np.unique(draw_rows(len(given), None if w is None else np.asarray(w), _DRAWS // 4))
    order, run = np.argsort(given[drawn], 0), max(2, len(drawn) // 64)
    exact, x = (np.take_along_axis(a[drawn], order, 0) for a in (given, sample.rows))
    # Each run of sorted rows has the same weight, so its density goes as one over its span.
    rounding = float(np.finfo(dtype).eps) * np.abs(x[run:], dtype=float)
    span = (exact[run:] - exact[:-run]).astype(float)
    span = np.where(span > DUST * np.abs(x[run:]), span, np.inf)
    dense = (span < np.inf) & (_MOST_HARM * span <= span.min(0, initial=np.inf))
    return (np.where(dense, rounding, 0).max(0, initial=0) / _MOST_BLUR).astype(dtype)


def _strays(sample: Sample, bandwidth: np.ndarray) -> Strays | None:
    x, given, dtype = sample.rows, sample.given, sample.rows.dtype
    eps, (width, sd) = float(np.finfo(dtype).eps), widths(bandwidth, x.shape[1])
    limit = _MOST_BLUR * width / eps
    scales = np.ones(1) if sample.scales is None else np.asarray(sample.scales, float)
    if max(np.fmax.reduce(x, None), -np.fmin.reduce(x, None)) <= limit.min() * np.nanmin(scales):
        return None
    w, scales = np.ones(len(x), dtype), np.broadcast_to(scales, len(x))
    if sample.weights is not None:
        w = np.asarray(sample.weights)
        x, given, scales, w = (array[w > 0] for array in (x, given, scales, w))
    # Sums subtract the point of the bounding box nearest zero, but a cast has been made by then.
    anchor = np.array([np.clip(0, c.min(), c.max()) for c in x.T]) * (given.dtype == dtype)
    rows = np.flatnonzero((np.abs(x - anchor) > limit * scales[:, None]).any(1))
    if len(rows) == 0:
        return None
    width, sd = width * scales[rows].min(), sd * scales[rows].max()

    first, cell = _with_codes_apart(*_cells(x[rows], width), given[rows], x[rows])
    mass = np.bincount(cell, w[rows]) / w.sum(dtype=float)
    drawn = draw_rows(len(x), None if sample.weights is None else w, _DRAWS)
    peak = max(mass.max(), np.bincount(_cells(x[drawn], width)[1]).max() / len(drawn))
    rounding = eps * np.abs(x[rows[first]].astype(float) - anchor)
    harm = np.minimum((rounding / width).max(1), 1) * mass / peak

    values = given[rows].astype(np.result_type(widest(given, width), float))
    apart = (np.abs(values - values[first][cell]) > _MOST_BLUR * width).any(1)
    crowded = np.bincount(cell, apart) > 0
    if (harm[crowded] > _MOST_HARM).any() or (~crowded).sum() > len(x) - len(rows):
        raise unresolved(dtype, f"rows such as {given[rows[first[harm.argmax()]]].tolist()}")
    worst = np.argsort(-harm)[: min(_MOST_STRAYS, (harm > _MOST_HARM).sum())]
    if len(worst) == 0:
        return None
    same = np.where(rounding[worst] > _MOST_BLUR * width, _MOST_BLUR * width, np.inf)
    return values[first[worst]], same, _REACH * sd + rounding[worst]


def _with_codes_apart(
    first: np.ndarray, cell: np.ndarray, given: np.ndarray, rounded: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """With a cell for each value, where one has a few repeated values that stay distinct."""
    (own, value), (kept, _) = _equal_rows(given), _equal_rows(rounded)
    values, rows = np.bincount(cell[own]), np.bincount(cell)
    codes = (values <= _MOST_CODES) & (rows >= 2 * values) & (np.bincount(cell[kept]) == values)
    return np.unique(np.where(codes[cell], len(first) + value, cell), True, True)[1:]


def _cells(x: np.ndarray, width: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For cells two bandwidths across: a row in each that is occupied, and each row's cell."""
    with np.errstate(over="ignore"):
        return _equal_rows(np.floor(x / (2 * width)))


def _equal_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    x = np.ascontiguousarray(x + 0.0, float)  # −0 is 0.
    return np.unique(x.view(f"V{x[0].nbytes}")[:, 0], return_index=True, return_inverse=True)[1:]
