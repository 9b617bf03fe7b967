"""Work that is timed in a new process with no compilation cache, for this or another revision.

`benchmark.py` calls this file. Each piece of work uses only calls that version 0.1.0 has.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from timing import Timed, once

import jaxkde

ROOT = Path(__file__).parents[1]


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


def large_pdf() -> Timed:
    """The one warm figure. The bandwidth is the one that `fit` selects for these rows."""
    x, y = normal(2, 100_000, 2)
    kde = jaxkde.fit(x, 0.14)
    return min((once(lambda: kde.pdf(y)) for _ in range(4)), key=lambda t: t.seconds)


# Each has the relative difference allowed between revisions, whose default bandwidths may differ.
WORK: dict[str, tuple[Callable[[], Timed], float]] = {
    "first `pdf`, 300 rows, d = 2": (first_pdf, 1e-4),
    "first `fit`, 300 rows, d = 1": (lambda: first_fit(normal(300)), 0.5),
    "first `fit`, 300 rows, d = 2": (lambda: first_fit(normal(300, 2)), 0.5),
    "first `fit`, 300 rounded rows, d = 1": (lambda: first_fit(np.round(3 * normal(300))), 0.5),
    "first `fit`, 300 rounded rows, d = 2": (lambda: first_fit(np.round(3 * normal(300, 2))), 0.5),
    "12 groups of 40 to 1,000 rows: `fit`, `pdf`, `quantile` and `grid`": (groups, 0.5),
    "the README's Python example": (readme, 0.5),
    "warm `pdf`, n = m = 100,000, d = 2": (large_pdf, 1e-4),
}


def in_new_process(name: str, source: Path = ROOT) -> Timed:
    """`source` is the folder that holds the `jaxkde` to time."""
    environment = os.environ | {"PYTHONPATH": str(source), "JAX_ENABLE_COMPILATION_CACHE": "false"}
    output = subprocess.check_output([sys.executable, __file__, name], env=environment, text=True)
    result, seconds = json.loads(output.splitlines()[-1])
    return Timed(np.array(result), seconds)


if __name__ == "__main__":
    jax.block_until_ready(jax.numpy.zeros(1))  # Starts JAX outside the timed call.
    timed = WORK[sys.argv[1]][0]()
    print(json.dumps([np.asarray(timed.result).tolist(), timed.seconds]))
