"""What the experiments share: their options, tables, pictures and checks."""

import argparse
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike


class Study:
    """Use it in a `with` block, which fails at its end if any figure disagreed with the theory."""

    def __init__(self, description: str | None) -> None:
        parser = argparse.ArgumentParser(description=description)
        parser.add_argument("--quick", action="store_true", help="small sizes and few runs")
        parser.add_argument("--pictures", type=Path, default=".", help="the folder to save into")
        options = parser.parse_args()
        self.quick, self._folder, self._complaints = options.quick, options.pictures, []

    def __enter__(self) -> "Study":
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if self._complaints and not error:
            sys.exit("Not as expected: " + "; ".join(self._complaints))

    def expect(self, holds: ArrayLike, what: str) -> None:
        if not np.all(holds):
            self._complaints.append(what)

    def save(self, figure: Figure, name: str) -> None:
        figure.set_layout_engine("constrained")
        figure.savefig(path := self._folder / f"{name}.png", dpi=90)
        print(f"saved {path}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows)]
    print("", lines[0], "|---" * len(header) + "|", *lines[1:], "", sep="\n")


def mean_and_error(runs: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The mean over the last axis, and its standard error."""
    runs = np.asarray(runs)
    return runs.mean(-1), runs.std(-1, ddof=1) / np.sqrt(runs.shape[-1])


def slope(sizes: ArrayLike, values: ArrayLike, errors: ArrayLike = 0.0) -> tuple[float, float]:
    """The least-squares slope on log scales, and its standard error from those of the values."""
    x = np.log(sizes) - np.log(sizes).mean()
    share = x / (x @ x)
    return share @ np.log(values), float(np.linalg.norm(share * errors / np.asarray(values)))
