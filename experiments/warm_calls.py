"""Warm calls that this revision and another take turns at, each in a process of its own.

`benchmark.py` calls this file. Each piece of work uses only calls that version 0.1.0 has.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from peers import jitted
from timing import Call, Timed, once

import jaxkde


def normal(n: int, d: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((n, d), np.float32)


def two_parts(n: int, d: int) -> np.ndarray:
    data = normal(n, d)
    data[::2] = 2 + 0.5 * data[::2]
    return data


def sums(function: Callable[..., Any], d: int, n: int = 16_384) -> Call:
    return jitted(function, normal(n, d, 1), normal(n, d), n ** (-1 / (d + 4)))


SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normal": lambda x: x,
    "lognormal": np.exp,
    "distant clusters": lambda x: x + np.float32(440) * (np.arange(len(x)) % 2 == 0)[:, None],
}


def at_every_row(d: int, shape: str, *, left_out: bool, n: int = 100_000) -> Call:
    """The clusters are 3,000 bandwidths apart."""
    y, x = (SHAPES[shape](normal(n, d, seed)) for seed in (1, 0))
    h = 0.05 if shape == "lognormal" else n ** (-1 / (d + 4))
    return lambda: jaxkde.loo_logpdf(x, h) if left_out else jaxkde.logpdf(y, x, h)


def lscv(d: int) -> Call:
    return jitted(jax.value_and_grad(jaxkde.lscv, 1), normal(8192, d), np.eye(d, dtype="f") / 2)


def selection(data: np.ndarray, method: str) -> Call:
    rows = jax.device_put(data)
    return lambda: jaxkde.select_bandwidth(rows, method=method).value


def batch() -> Call:
    select = jax.vmap(lambda x: jaxkde.select_bandwidth(x).value)
    return jitted(lambda x: select(x).mean(), normal(200 * 200, 2).reshape(200, 200, 2))


def fitted(n: int, d: int, question: Callable[[jaxkde.KDE], Any]) -> Call:
    return functools.partial(question, jaxkde.fit(normal(n, d), n ** (-1 / (d + 4))))


def grid(d: int, nodes: int) -> Call:
    return fitted(10**7, d, lambda kde: kde.grid(nodes, (-6, 6)).density)


def levels(d: int) -> Call:
    return fitted(10**6, d, lambda kde: kde.hdr_levels([0.68, 0.95]))


# The default bandwidths of two revisions may differ, so searches are compared by the LSCV there.
TOLERANCE = 0.02
WORK: dict[str, Callable[[], Call]] = {
    "`pdf`, d = 2": lambda: sums(jaxkde.pdf, 2),
    "`pdf`, d = 8": lambda: sums(jaxkde.pdf, 8),
    "`logpdf`": lambda: sums(jaxkde.logpdf, 2),
    "its gradient": lambda: sums(jax.grad(lambda *a: jaxkde.logpdf(*a).sum(), 1), 2),
    **{
        f"`{name}`, n = 100,000, d = {d}, {shape}": functools.partial(
            at_every_row, d, shape, left_out=name == "loo_logpdf"
        )
        for d, shape in [(1, "normal"), (3, "normal"), *((2, shape) for shape in SHAPES)]
        for name in ("logpdf", "loo_logpdf")
    },
    "`quantile`, n = 1,000,000, 100 levels": lambda: fitted(
        10**6, 1, lambda kde: kde.quantile(np.linspace(0.005, 0.995, 100))
    ),
    "`lscv`, d = 2": lambda: lscv(2),
    "`lscv`, d = 5": lambda: lscv(5),
    "exact selection, n = 2,000": lambda: selection(normal(2000, 2), "exact"),
    "200 selections": batch,
    "FFT selection, n = 20,000, d = 1": lambda: selection(two_parts(20_000, 1), "fft"),
    "FFT selection, n = 20,000, d = 2": lambda: selection(two_parts(20_000, 2), "fft"),
    "FFT selection, n = 20,000, d = 3": lambda: selection(two_parts(20_000, 3), "fft"),
    "FFT selection, n = 1,000,000": lambda: selection(normal(10**6, 2), "fft"),
    "FFT selection, n = 10,000,000": lambda: selection(normal(10**7, 2), "fft"),
    "`grid`, d = 1": lambda: grid(1, 1024),
    "`grid`, d = 2": lambda: grid(2, 256),
    "`ecdf`": lambda: jitted(jaxkde.ecdf, *(normal(10**6, 1, k)[:, 0] for k in (0, 1))),
    "`hdr_levels`, d = 1": lambda: levels(1),
    "`hdr_levels`, d = 2": lambda: levels(2),
    "`hdr_levels`, d = 3": lambda: levels(3),
}


@contextlib.contextmanager
def worker(source: Path) -> Iterator[Callable[[str], Timed]]:
    """A function that runs a piece of work once, with the `jaxkde` in the folder `source`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | {"PYTHONPATH": str(source)}
    with subprocess.Popen([sys.executable, __file__], env=environment, **pipes) as process:

        def run(name: str) -> Timed:
            print(name, file=process.stdin, flush=True)
            result, seconds = json.loads(process.stdout.readline())
            return Timed(np.array(result), seconds)

        yield run


if __name__ == "__main__":
    prepared = functools.lru_cache(maxsize=1)(lambda name: WORK[name]())
    for line in sys.stdin:
        result, seconds = once(prepared(line.rstrip()))
        values = np.concatenate([np.ravel(x) for x in jax.tree.leaves(result)])
        print(json.dumps([values[:: 1 + len(values) // 1000].tolist(), seconds]), flush=True)
