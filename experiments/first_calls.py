"""Work that is timed in a new process with no compilation cache, for this or another revision.

`benchmark.py` calls this file. Each piece of work uses only calls that version 0.2.0 has.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from timing import Timed, once

import jaxkde

ROOT = Path(__file__).parents[1]
GROUPS = 1500, 5000, 12_000, 14_000, 20_000


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape)


def first_pdf() -> Timed:
    return once(lambda: jaxkde.pdf(normal(100, 2), normal(300, 2), 0.3))


def first_fit(data: np.ndarray) -> Timed:
    kde, seconds = once(lambda: jaxkde.fit(data))
    return Timed(kde.pdf(data), seconds)


def groups() -> Timed:
    def summary(n: int) -> jax.Array:
        kde = jaxkde.fit(normal(n))
        jax.block_until_ready((kde.pdf(np.linspace(-3, 3, 200)), kde.grid()))
        return kde.quantile([0.1, 0.5, 0.9])

    return once(lambda: [summary(n) for n in np.geomspace(40, 1000, 12, dtype=int)])


def readme() -> Timed:
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    names: dict = {}
    seconds = once(lambda: exec(code, names) or names["influence"]).seconds
    return Timed(names["kde"].pdf([[2.0, 55.0], [4.5, 80.0]]), seconds)


def questions() -> Timed:
    kde = jaxkde.fit(jaxkde.datasets.faithful())

    def ask() -> jax.Array:
        jax.block_until_ready((kde.pdf([2.0, 55.0]), kde.grid(), kde.marginal(0).quantile(0.5)))
        return kde.region(0.9).volume

    return once(ask)


def pictures(draw: str, *samples: np.ndarray) -> Timed:
    import matplotlib.pyplot  # noqa: F401  Its import is not timed.

    def fit_and_draw() -> list[jaxkde.KDE]:
        kdes = [jaxkde.fit(x) for x in samples]
        getattr(jaxkde.plot, draw)(kdes)
        return kdes

    kdes, seconds = once(fit_and_draw)
    return Timed(kdes[0].logpdf(samples[0][:500]).mean(), seconds)


def under_jit(transform: Callable[..., Any]) -> Timed:
    def mean_log(x: jax.Array) -> jax.Array:
        return jaxkde.fit(x).logpdf(x).mean()

    results, seconds = once(lambda: jax.jit(transform(mean_log))(jaxkde.datasets.faithful()))
    return Timed(jax.tree.leaves(results)[0], seconds)


# Each has the relative difference allowed between revisions, whose default bandwidths may differ.
WORK: dict[str, tuple[Callable[[], Timed], float]] = {
    "first `pdf`, 300 rows, d = 2": (first_pdf, 1e-4),
    "first `fit`, 300 rows, d = 1": (lambda: first_fit(normal(300)), 0.5),
    "first `fit`, Old Faithful": (lambda: first_fit(jaxkde.datasets.faithful()), 0.5),
    "first `fit`, quakes": (lambda: first_fit(jaxkde.datasets.quakes()), 0.9),
    "first `pdf`, `grid`, `quantile` and volume of a region, Old Faithful": (questions, 0.5),
    "first fit and corner plot, quakes": (
        lambda: pictures("corner", jaxkde.datasets.quakes()),
        0.1,
    ),
    "first fit and plot, five groups of 1,500 to 20,000 lognormal rows": (
        lambda: pictures("density", *(np.exp(normal(n)) for n in GROUPS)),
        0.1,
    ),
    "first fit and plot, 50,000 lognormal rows, d = 2": (
        lambda: pictures("density", np.exp(normal(50_000, 2))),
        0.1,
    ),
    "first `jit` of `fit` and `logpdf`, Old Faithful": (lambda: under_jit(lambda f: f), 0.1),
    "first `jit` of the gradient of `fit` and `logpdf`, Old Faithful": (
        lambda: under_jit(jax.value_and_grad),
        0.1,
    ),
    "12 groups of 40 to 1,000 rows: `fit`, `pdf`, `quantile` and `grid`": (groups, 0.5),
    "the README's Python example": (readme, 0.5),
}


def in_new_process(name: str, source: Path = ROOT, cache: str = "") -> Timed:
    """`source` is the folder that holds the `jaxkde` to time, and `cache` any for its programs."""
    environment = os.environ | {
        "PYTHONPATH": str(source),
        "JAX_ENABLE_COMPILATION_CACHE": str(bool(cache)),
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    output = subprocess.check_output([sys.executable, __file__, name], env=environment, text=True)
    result, seconds = json.loads(output.splitlines()[-1])
    return Timed(np.array(result), seconds)


if __name__ == "__main__":
    jax.block_until_ready(jax.numpy.zeros(1))  # Starts JAX outside the timed call.
    timed = WORK[sys.argv[1]][0]()
    print(json.dumps([np.asarray(timed.result).tolist(), timed.seconds]))
