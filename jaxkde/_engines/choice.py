"""The choice between exact pair sums, the FFT, and sums over a subset of the pairs."""

from typing import NamedTuple

from jaxkde._engines.exact import Pairs
from jaxkde._engines.folded import Folded
from jaxkde._engines.interface import Engine, Rows
from jaxkde._engines.spectrum import MOST_DIMENSIONS, Binned
from jaxkde._engines.subset import draw_subset
from jaxkde._inputs.arrays import check_choice

# For each dimension, the number of rows above which a search on a CPU is faster by FFT.
_CROSSOVER = {1: 2048, 2: 2560, 3: 5632}
_BOUNDED_CROSSOVER = {1: 256, 2: 512, 3: 1024}
# Beyond this many rows, a subset keeps the number of pairs that these have. But it is never under
# this size, at which its noise adds a percent or two to the MISE at a million rows.
_MOST_EXACT_ROWS, _LEAST_SUBSET = 20_000, 4096


class Route(NamedTuple):
    """How to sum over pairs. Static."""

    fft: bool = False
    subsampled: bool = False

    @property
    def is_exact(self) -> bool:
        return not (self.fft or self.subsampled)

    def engine(self, rows: Rows) -> Engine:
        return Binned(rows) if self.fft else self.term_by_term(rows)

    def term_by_term(self, rows: Rows) -> Pairs:
        subset = None
        if self.subsampled:
            subset = draw_subset(rows.weights, _subset_size(len(rows.weights)), rows.importance)
        return (Pairs if rows.bounds is None else Folded)(rows, subset)

    def row_cost(self, n: int) -> int:
        """What one more row adds to a sum over pairs, in the units of `padding`."""
        return 128 if self.fft else 2 * _subset_size(n) if self.subsampled else n


EXACT = Route()


def choose_route(method: str, n: int, d: int, *, bounded: bool, grouped: bool = False) -> Route:
    check_choice("method", method, ("auto", "exact", "fft"))
    if method == "fft":
        check_fft(d)
        if grouped:
            raise ValueError("method='fft' cannot leave out groups; leave out method.")
    crossover = (_BOUNDED_CROSSOVER if bounded else _CROSSOVER).get(d, n)
    return Route(fft=method == "fft" or (method == "auto" and n > crossover and not grouped))


def is_too_many_for_exact(n: int) -> bool:
    return n > _MOST_EXACT_ROWS


def check_fft(d: int) -> None:
    if d > MOST_DIMENSIONS:
        raise ValueError(
            f"method='fft' takes at most {MOST_DIMENSIONS} columns, but data has {d}; "
            "use method='exact'."
        )


def _subset_size(n: int) -> int:
    return max(_MOST_EXACT_ROWS**2 // (2 * n), _LEAST_SUBSET)
