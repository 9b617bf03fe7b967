"""On densities that are not normal mixtures: the ISE by quadrature, and the number of modes."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats
from study import Study, table
from tqdm import tqdm

import jaxkde

N, RUNS = 500, 8
CELLS = {1: 4800, 2: 240}  # Along each axis, by dimension. Every jump falls on a cell's edge.
LOWEST_MODE = 0.05  # As a share of the peak.
BASELINE = "adaptive=False"
FITS = {"default": {}, "adaptive=True": {"adaptive": True}, BASELINE: {"adaptive": False}}


class Density(NamedTuple):
    draw: Callable[[np.random.Generator], np.ndarray]  # N rows, of shape (N, d).
    pdf: Callable[[np.ndarray], np.ndarray]  # From (m, d) to (m,).
    box: list[tuple[float, float]]  # The limits of the quadrature in each column.
    unimodal: bool = True


def independent(d: int, law: Any, limits: tuple[float, float], unimodal: bool = True) -> Density:
    """d independent columns, each from this SciPy distribution."""
    return Density(
        lambda rng: law.rvs((N, d), random_state=rng),
        lambda x: law.pdf(x).prod(1),
        [limits] * d,
        unimodal,
    )


def banana(spread: float = 0.5) -> Density:
    """X is standard normal, and Y is normal about X² / 2."""

    def draw(rng: np.random.Generator) -> np.ndarray:
        x = rng.normal(size=N)
        return np.c_[x, rng.normal(x**2 / 2, spread)]

    def pdf(points: np.ndarray) -> np.ndarray:
        x, y = points.T
        return stats.norm.pdf(x) * stats.norm.pdf(y, x**2 / 2, spread)

    return Density(draw, pdf, [(-5, 5), (-3, 11)])


def ring(spread: float = 0.15) -> Density:
    """A uniform point on the unit circle, plus normal noise."""

    def draw(rng: np.random.Generator) -> np.ndarray:
        angle = rng.uniform(0, 2 * np.pi, N)
        return rng.normal(np.c_[np.cos(angle), np.sin(angle)], spread)

    def pdf(points: np.ndarray) -> np.ndarray:
        r, variance = np.linalg.norm(points, axis=1), spread**2
        across = np.exp(-((r - 1) ** 2) / (2 * variance))
        return across * special.i0e(r / variance) / (2 * np.pi * variance)

    return Density(draw, pdf, [(-2, 2)] * 2, unimodal=False)


LAWS = {
    "gamma(3)": (stats.gamma(3), (-3, 17)),
    "lognormal(0, 0.75)": (stats.lognorm(0.75), (-2, 10)),
    "t(3)": (stats.t(3), (-12, 12)),
    "Laplace": (stats.laplace(), (-9, 9)),
    "uniform": (stats.uniform(), (-0.5, 1.5), False),  # A flat top has no single mode.
    "beta(2, 5)": (stats.beta(2, 5), (-0.25, 1.25)),
    "exponential": (stats.expon(), (-2, 10)),
    "triangle": (stats.triang(0.5), (-0.25, 1.25)),
}
DENSITIES = {
    **{name: independent(1, *law) for name, law in LAWS.items()},
    **{f"{name}, 2-D": independent(2, *law) for name, law in LAWS.items()},
    "banana": banana(),
    "ring": ring(),
}


def midpoints(box: list[tuple[float, float]]) -> tuple[np.ndarray, float]:
    """The centres of a grid's cells, of shape (m, d), and the volume of one cell."""
    cells = CELLS[len(box)]
    axes = [low + (high - low) * (np.arange(cells) + 0.5) / cells for low, high in box]
    points = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(box))
    return points, float(np.prod(np.ptp(box, axis=1) / cells))


def trial(name: str, run: int) -> pd.DataFrame:
    """A row for each of `FITS`, on one sample that depends only on the name and the run."""
    density = DENSITIES[name]
    x = density.draw(np.random.default_rng([run, *name.encode()]))
    points, volume = midpoints(density.box)
    truth, rows = density.pdf(points), []
    for fit, options in FITS.items():
        kde = jaxkde.fit(x, **options)
        ise = volume * ((np.asarray(kde.pdf(points), float) - truth) ** 2).sum()
        heights = np.asarray(kde.modes().density)
        modes = (heights > LOWEST_MODE * heights.max()).sum()
        rows.append((name, len(density.box), density.unimodal, run, fit, ise, modes))
    return pd.DataFrame(rows, columns=["density", "d", "unimodal", "run", "fit", "ise", "modes"])


def measure(names: Iterable[str] = DENSITIES, runs: int = RUNS) -> pd.DataFrame:
    """A row for each density, run and fit."""
    trials = list(itertools.product(names, range(runs)))
    return pd.concat([trial(name, run) for name, run in tqdm(trials)], ignore_index=True)


def summary(results: pd.DataFrame) -> list[str]:
    """A cell for each of `FITS`: the ISE over the baseline's, the ISE, and the number of modes."""
    ise = np.exp(np.log(results.ise).groupby(results.fit).mean())
    modes = results[results.unimodal].groupby("fit").modes.mean()
    return [
        f"{ise[fit] / ise[BASELINE]:.2f} ({ise[fit]:.2e})"
        + (f", {modes[fit]:.2f}" if fit in modes else "")
        for fit in FITS
    ]


def show(results: pd.DataFrame) -> None:
    print(
        f"Geometric mean of the ISE over that of {BASELINE} (and of the ISE itself), at n = {N}.",
        f"Then, if the truth has one mode, the mean number over {LOWEST_MODE:.0%} of the peak.",
    )
    each = [[name, *summary(group)] for name, group in results.groupby("density", sort=False)]
    pooled = [[f"all, d = {d}", *summary(group)] for d, group in results.groupby("d")]
    table(["density", *FITS], each + pooled)


def report(study: Study) -> None:
    results = measure(["gamma(3)"], 2) if study.quick else measure()
    show(results)
    study.expect(np.isfinite(results.ise), "that every ISE on a smooth density is finite")


if __name__ == "__main__":
    with Study(__doc__) as study:
        report(study)
