"""A progress bar for an eager search. It fills as the gradient falls towards its tolerance."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import Array


@dataclasses.dataclass
class _Watch:
    bar: Any
    most_digits: float = 0.0


# A compiled search outlives any one bar, so it finds the current one here.
_OPEN: list[_Watch] = []


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[Array, Array], None]]:
    """Yields a function that shows the final count of steps and the criterion."""
    from tqdm import tqdm

    with tqdm(total=100, desc="bandwidth", bar_format="{l_bar}{bar}| {elapsed}{postfix}") as bar:
        bar.set_postfix_str("starting")
        _OPEN.append(_Watch(bar))
        try:
            yield _finish
        finally:
            _OPEN.pop()


def announce(steps: Array, value: Array, excess: Array) -> None:
    """Reports a step whose gradient is `excess` times the tolerance."""
    jax.debug.callback(_update, steps, value, excess)


def _finish(steps: Array, value: Array) -> None:
    jax.effects_barrier()
    _update(steps, value, 1.0)
    _OPEN[-1].bar.update(100 - _OPEN[-1].bar.n)


def _update(steps: Array, value: Array, excess: Array | float) -> None:
    for watch in _OPEN[-1:]:
        watch.bar.set_postfix_str(f"step {int(steps)}, criterion {float(value):.6g}", refresh=False)
        digits = math.log10(excess) if 1 < float(excess) < math.inf else 0
        watch.most_digits = max(watch.most_digits, digits, 1)
        watch.bar.update(max(0, int(99 * (1 - digits / watch.most_digits)) - watch.bar.n))
