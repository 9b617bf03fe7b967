"""The choice between exact pair sums and the FFT."""

from typing import TypeAlias

from jax import Array

from jaxkde._arrays import check_choice
from jaxkde._bounds import Bounds
from jaxkde._sums.folded import Folded
from jaxkde._sums.pairs import Pairs
from jaxkde._sums.spectrum import MOST_DIMENSIONS, Binned

Engine: TypeAlias = Pairs | Folded | Binned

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


def engine(x: Array, w: Array, bounds: Bounds | None, *, fft: bool) -> Engine:
    if fft:
        return Binned(x, w, bounds)
    return Pairs(x, w) if bounds is None else Folded(x, w, bounds)
