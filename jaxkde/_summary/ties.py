"""Why values in a column are tied: rounding, or an atom.

An atom is one value that holds far more rows than those beside it, such as exact zeros, a
detection limit or a no-data code.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxkde._columns.axes import Jacobian
from jaxkde._numerics.order import quantiles
from jaxkde._summary.tally import Tally

# An atom holds this many times the rows of either neighbour. Smooth counts step by far less.
_SPIKE = 5
# A gap this many times the usual one parts codes from the readings.
_DETACHED = 1.5
# A heap is a value of a coarser rounding that only some rows have, as in ages that end in 0 or 5.
# It holds this many times the rows of either neighbour, and this many Poisson errors more.
_HEAP, _HEAP_ERRORS = 1.5, 2.5
# So many spikes in one column are heaps, and not atoms.
_FEWEST_HEAPS = 5
# A column with fewer other values is discrete, and its commonest value is one of its levels.
_FEWEST_OTHERS = 10
# A column is tied if a typical row's value occurs this often. Floats collide more rarely.
_TIED = 1.02
# Gaps that agree this well are one step, as are seconds written in minutes to three places.
_SAME_STEP = 0.1
# Values lie on a lattice if this share of their gaps are one step. Off one, about 1 in 20 are.
_EVEN = 0.25
# A transform stretches some steps more than others. This share of the rows may have a coarser one.
_COARSEST = 0.05


class Rounding(NamedTuple):
    step: Array  # (d,): the typical gap between tied values, or 0 for a column without ties.
    regular: Array  # (d,): whether the values lie on a lattice with that step.
    # (d,): for a transformed column, the step of a lattice that is even in the user's units, or 0.
    # Then `step` is one of its coarser gaps on the working scale.
    given: Array | float = 0.0


def find_atoms(tally: Tally) -> Array:
    """Each column's atoms, largest first, as a (d, k) array filled out with inf."""

    def one(values: Array, counts: Array) -> Array:
        spike = (counts > _SPIKE * _larger_neighbour(counts)) | _detached_runs(values, counts)
        # The other counts' scatter is n for independent rows, and more for a resample or a chain.
        # A spike matters to the bandwidth once its square exceeds that.
        scatter = (jnp.diff(jnp.where(spike, 0, counts)) ** 2).sum() / 2
        atom = spike & (counts**2 > jnp.maximum(scatter, counts.sum()))
        atom &= (atom.sum() < _FEWEST_HEAPS) & ((counts > 0).sum() - atom.sum() >= _FEWEST_OTHERS)
        sizes, places = jax.lax.top_k(
            jnp.where(atom, counts, 0), min(_FEWEST_HEAPS - 1, len(counts))
        )
        return jnp.where(sizes > 0, values[places], jnp.inf)

    return jax.vmap(one)(*tally)


def on_atoms(x: Array, atoms: Array) -> Array:
    """For each entry of the columns (d, n), whether it is one of its column's atoms."""
    return jax.tree.reduce(jnp.logical_or, [x == atom[:, None] for atom in atoms.T])


def find_rounding(
    tally: Tally, atoms: Array, sd: Array, jacobian: Jacobian | None = None
) -> Rounding:
    """The lower quartile of the gaps between each column's commoner values.

    Rare values are passed over, so that a few finely recorded rows do not hide a coarse step.
    """
    # Values this close are one value that arithmetic has blurred.
    blur = max(8 * float(jnp.finfo(sd.dtype).eps), 5e-8) * stop_gradient(sd)
    counts = jnp.where(on_atoms(tally.values, atoms), 0, tally.counts)
    step, evenness = jax.vmap(_rounding)(Tally(tally.values, counts), blur)
    regular = evenness >= _EVEN
    if jacobian is None:
        return Rounding(step, regular)
    gap, given, own_evenness = _in_users_units(Tally(tally.values, counts), stop_gradient(jacobian))
    # A series of doublings is the more even on the working scale.
    even = jacobian.is_curved & (step > 0) & (own_evenness >= jnp.maximum(evenness, _EVEN))
    return Rounding(jnp.where(even, gap, step), regular | even, jnp.where(even, given, 0))


def _in_users_units(tally: Tally, jacobian: Jacobian) -> tuple[Array, Array, Array]:
    """One of the coarser gaps on the working scale; and `_rounding` of the values as given."""
    straight, counts = jacobian.straighten(tally.values), tally.counts
    given, evenness = jax.vmap(_rounding, (0, None))(Tally(straight, counts), 0.0)
    slopes, shares = jacobian.log_slopes(jnp, tally.values), counts / counts.sum(1, keepdims=True)
    level = jnp.full(1, 1 - _COARSEST, counts.dtype)
    steep = jax.vmap(lambda slopes, w: quantiles(slopes[None], w, level)[0, 0])(slopes, shares)
    # The way back has rounding of its own, which must not pass for the user's.
    size = jnp.where(counts > 1, shares * jnp.abs(straight), 0).sum(1)
    real = given > 16 * jnp.finfo(counts.dtype).eps * size * (1 + jnp.abs(jacobian.origin))
    return jnp.logaddexp(0, jnp.log(given) + steep), given, jnp.where(real, evenness, 0)


def _detached_runs(values: Array, counts: Array) -> Array:
    """Which values are a spike only together, as codes such as −9 and −8 are: each hides the other.

    A narrow peak of a rounded density is such a run too, but no wide gap parts it from the rest.
    """
    most, n = _FEWEST_HEAPS - 1, len(values)
    gaps = jnp.diff(values, prepend=-jnp.inf)
    known = jnp.isfinite(gaps)
    usual = jnp.exp(jnp.where(known, jnp.log(gaps), 0).sum() / known.sum())
    wide, counts = (
        jnp.pad(~(gaps < _DETACHED * usual), most, constant_values=True),
        jnp.pad(counts, most),
    )

    def at(array: Array, offset: int) -> Array:
        return array[most + offset : most + offset + n]

    found, least = jnp.zeros(n, bool), at(counts, 0)
    for size in range(2, most + 1):
        least = jnp.minimum(least, at(counts, size - 1))
        beside = jnp.maximum(at(counts, -1), at(counts, size))
        starts = jnp.pad((least > _SPIKE * beside) & at(wide, 0) & at(wide, size), most)
        found = functools.reduce(jnp.logical_or, (at(starts, -k) for k in range(size)), found)
    return found


def _heaps(counts: Array, beside: Array) -> Array:
    """Which values are heaps. None are, unless there are enough of them."""
    heaps = (counts > _HEAP * beside) & (counts - beside > _HEAP_ERRORS * jnp.sqrt(counts))
    # Among thousands of values some pass by chance, but with too few pairs to matter.
    weighty = (jnp.where(heaps, counts - beside, 0) ** 2).sum() > counts.sum() / 2
    return heaps & (heaps.sum() >= _FEWEST_HEAPS) & weighty


def _larger_neighbour(counts: Array) -> Array:
    padded = jnp.pad(counts, 1)
    return jnp.maximum(padded[:-2], padded[2:])


def _rounding(tally: Tally, blur: Array | float) -> tuple[Array, Array]:
    """A column's step, and the share of its gaps that are one step."""
    values = tally.values
    starts = jnp.where(jnp.diff(values, prepend=-jnp.inf) > blur, values, -jnp.inf)
    run = jnp.where(values < jnp.inf, values - jax.lax.cummax(starts), 0).max()
    # Tiny gaps that add up to several blurs in a row are a dense cluster instead.
    values, counts = tally.merged(jnp.where(run > 4 * blur, 0, blur))

    typical = jnp.exp((counts * jnp.log(jnp.maximum(counts, 1))).sum() / counts.sum())
    runner_up = jnp.where(jnp.arange(len(counts)) == counts.argmax(), 0, counts).max()
    common = (counts > 0) & (counts >= jnp.minimum(typical / 2, runner_up))
    heaps = _heaps(counts, _larger_neighbour(counts))
    # Heaps may be heaped in turn, as incomes are at thousands and again at five thousands.
    number, sizes = jnp.cumsum(heaps) - 1, jnp.where(heaps, counts, 0)
    coarser = _heaps(sizes, _larger_neighbour(jnp.zeros_like(sizes).at[number].add(sizes))[number])
    common = jnp.where(coarser.any(), coarser, jnp.where(heaps.any(), heaps, common))
    gaps = values[1:] - jax.lax.cummax(jnp.where(common, values, -jnp.inf))[:-1]
    gaps = jnp.where(common[1:], gaps, jnp.inf)
    number = (gaps < jnp.inf).sum()
    quartile = jnp.sort(gaps)[jnp.maximum(number - 1, 0) // 4]
    alike = jnp.abs(gaps - quartile) <= _SAME_STEP * quartile
    tied = (typical > _TIED) & (number > 0)
    step = jnp.where(alike, gaps, 0).sum() / alike.sum(dtype=gaps.dtype)
    return jnp.where(tied, step, 0), jnp.where(tied, alike.sum() / number, 0)
