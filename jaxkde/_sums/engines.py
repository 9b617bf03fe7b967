"""The choice between exact pair sums and the FFT."""

from jaxkde._arrays import check_choice
from jaxkde._sums.folded import Folded
from jaxkde._sums.interface import Engine, Rows
from jaxkde._sums.pairs import Pairs
from jaxkde._sums.spectrum import MOST_DIMENSIONS, Binned

# For each dimension, the number of rows above which a search on a CPU is faster by FFT.
_CROSSOVER = {1: 2048, 2: 2560, 3: 5632}
_BOUNDED_CROSSOVER = {1: 256, 2: 512, 3: 1024}


def uses_fft(method: str, n: int, d: int, *, bounded: bool) -> bool:
    check_choice("method", method, ("auto", "exact", "fft"))
    if method == "fft" and d > MOST_DIMENSIONS:
        raise ValueError(
            f"method='fft' takes at most {MOST_DIMENSIONS} columns, but data has {d}; "
            "use method='exact'."
        )
    crossover = (_BOUNDED_CROSSOVER if bounded else _CROSSOVER).get(d, n)
    return method == "fft" or (method == "auto" and n > crossover)


def row_cost(n: int, *, fft: bool) -> int:
    """What one more row adds to a sum over pairs, in the units of `_padding`."""
    return 128 if fft else n


def engine(rows: Rows, *, fft: bool) -> Engine:
    if fft:
        return Binned(rows)
    return Pairs(rows) if rows.bounds is None else Folded(rows)
