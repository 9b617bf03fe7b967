"""Side-by-side timing, and the Markdown table that reports it."""

import concurrent.futures
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

Call = Callable[[], Any]


class Timed(NamedTuple):
    """What a call returns when it has timed itself, to leave out the start of another process."""

    result: Any
    seconds: float


class Timing(NamedTuple):
    result: Any
    first: float
    warm: float


def once(call: Call) -> Timed:
    time.sleep(0.25)  # Thread pools spin for a while after a call, and would slow the next.
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result if isinstance(result, Timed) else Timed(result, time.perf_counter() - start)


def race(calls: dict[str, Call], rounds: int = 9, budget: float = 6.0) -> dict[str, Timing]:
    """Each call's first time and its median warm time. They take turns, so they share the noise.

    A call drops out once its warm runs have used `budget` seconds.
    """
    first = {name: once(call) for name, call in calls.items()}
    warm: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if sum(warm[name]) < budget:
                warm[name].append(once(call).seconds)
    return {name: Timing(*first[name], statistics.median(warm[name])) for name in calls}


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(function, *args).result()


def difference(a: Any, b: Any) -> float:
    """The largest difference between two results, relative to the size of each of their arrays."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return max(np.abs(np.asarray(x) - np.asarray(y)).max() / np.abs(y).max() for x, y in pairs)


def width_difference(a: Any, b: Any) -> float:
    """The largest relative difference between two bandwidths' widths, over all directions."""
    ratios = np.linalg.eigvals(np.linalg.solve(np.asarray(b, float), np.asarray(a, float)))
    return np.abs(np.sqrt(ratios.real) - 1).max()


def seconds(value: float) -> str:
    return f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.3g} s"


class Report:
    """Collects rows, and remembers whether any results disagreed."""

    def __init__(self) -> None:
        self.races: list[str] = []
        self.facts: list[str] = []
        self.disagreements: list[str] = []

    def race(
        self,
        work: str,
        ours: Call,
        peers: dict[str, Callable[[], Call]],
        tolerance: float = 1e-3,
        compare: Callable[[Any, Any], float] = difference,
    ) -> dict[str, Timing]:
        """Races `ours` against each peer that its factory can build."""
        calls = {"jaxkde": ours}
        for name, build in peers.items():
            try:
                calls[name] = build()
            except ImportError:
                self._add(self.races, work, name, "skipped: not installed", "", "", "")
        timings = race(calls)
        own = timings["jaxkde"]
        for name, timing in timings.items():
            lead = gap = ""
            if timing is not own:
                error = compare(own.result, timing.result)
                lead, gap = f"{timing.warm / own.warm:.1f}×", f"{error:.0e}"
                self.require(error <= tolerance, f"{work}: {name} differs by {error:.2g}")
            self._add(
                self.races, work, name, seconds(timing.first), seconds(timing.warm), lead, gap
            )
        return timings

    def fact(self, what: str, value: str) -> None:
        self._add(self.facts, what, value)

    def require(self, holds: bool, complaint: str) -> None:
        if not holds:
            self.disagreements.append(complaint)

    def markdown(self) -> str:
        races = ["| work | library | first call | warm | our lead | difference |", "|---" * 6 + "|"]
        facts = ["| measurement | result |", "|---|---|"]
        return "\n".join([*races, *self.races, "", *facts, *self.facts, ""])

    def _add(self, table: list[str], *cells: str) -> None:
        table.append(f"| {' | '.join(cells)} |")
        print(table[-1], flush=True)
