"""Optimisers of LSCV over a full H, on two correlated clusters of 500 rows in d = 2 to 8."""

import time
from typing import Any, NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from scipy import optimize
from study import Study, table
from tqdm import tqdm

import jaxkde

MOST_EVALUATIONS = 5000
line_searches: list[int] = []


class Outcome(NamedTuple):
    value: float  # NaN unless the search converged.
    evaluations: int
    seconds: float
    path: np.ndarray


def counted_lbfgs() -> optax.GradientTransformationExtraArgs:
    """Its line search evaluates the criterion too."""
    lbfgs = optax.lbfgs()

    def update(*args: Any, **extra: Any) -> tuple[jax.Array, optax.OptState]:
        step, state = lbfgs.update(*args, **extra)
        jax.debug.callback(line_searches.append, optax.tree.get(state, "num_linesearch_steps"))
        return step, state

    return optax.GradientTransformationExtraArgs(lbfgs.init, update)


# SGD's rate is the largest that is stable up to d = 8. Adam does alike from 0.05 to 0.2.
OPTIMISERS = {
    "default": None,
    "SGD": optax.sgd(0.1),
    "Adam": optax.adam(0.1),
    "L-BFGS": counted_lbfgs(),
}


def by_gradient(x: np.ndarray, init: np.ndarray, optimizer: Any) -> Outcome:
    for _ in range(2):  # The first call may compile.
        line_searches.clear()
        start = time.perf_counter()
        result = jax.device_get(
            jaxkde.select_bandwidth(x, criterion="lscv", init=init, optimizer=optimizer, trace=True)
        )
        seconds = time.perf_counter() - start
    jax.effects_barrier()
    evaluations, path = result.steps + 1 + sum(line_searches), result.trace.bandwidth
    return Outcome(
        result.value if result.converged else np.nan, evaluations, seconds, path[: result.steps + 1]
    )


@jax.jit
def lscv_at(entries: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    d = x.shape[1]
    H = jaxkde.from_params(jax.numpy.zeros((d, d)).at[np.tril_indices(d)].set(entries))
    return jaxkde.lscv(x, H), H


def by_nelder_mead(x: np.ndarray, init: np.ndarray) -> Outcome:
    path = [np.asarray(jaxkde.to_params(init), float)[np.tril_indices(len(init))]]
    simplex = path[0] + 0.25 * np.eye(len(path[0]) + 1, len(path[0]), -1)
    options = {
        "initial_simplex": simplex,
        "adaptive": True,
        "xatol": 3e-3,
        "maxfev": MOST_EVALUATIONS,
    }
    jax.block_until_ready(lscv_at(path[0], x))
    start = time.perf_counter()
    result = optimize.minimize(
        lambda p: float(lscv_at(p, x)[0]),
        path[0],
        method="Nelder-Mead",
        options=options,
        callback=path.append,
    )
    seconds = time.perf_counter() - start
    matrices = np.array([lscv_at(p, x)[1] for p in path[:60]])
    return Outcome(result.fun if result.success else np.nan, result.nfev, seconds, matrices)


def trial(d: int, rng: np.random.Generator) -> dict[str, Outcome]:
    mixing = np.linalg.cholesky(0.6 ** abs(np.subtract.outer(range(d), range(d))))
    x = rng.normal(size=(1000, d)) @ mixing.T
    x[::2, 0] += 3
    x = x.astype(np.float32)
    init = 2 * np.asarray(jaxkde.select_bandwidth(x, criterion="normal").bandwidth)
    outcomes = {name: by_gradient(x, init, optimizer) for name, optimizer in OPTIMISERS.items()}
    return outcomes | {"Nelder-Mead": by_nelder_mead(x, init)}


with Study(__doc__) as study:
    dimensions, runs = ([2], 1) if study.quick else (range(2, 9), 8)
    rng, rows = np.random.default_rng(0), []
    trials = {d: [trial(d, rng) for _ in tqdm(range(runs), f"d = {d}")] for d in dimensions}
    for d, outcomes in trials.items():
        values, counts, seconds = np.transpose([[o[:3] for o in run.values()] for run in outcomes])
        best = np.fmin.reduce(values)
        failures = (~(values <= best + 1e-4 * abs(best))).sum(1)
        cells = zip(np.median(counts, 1), np.median(seconds / seconds[0], 1), failures, strict=True)
        rows.append(
            [d, *(f"{count:.0f}, {ratio:.1f}×, {failed}" for count, ratio, failed in cells)]
        )
        study.expect(d > 2 or not failures.any(), "that all find the same minimum in 2-D")
    print(f"Median evaluations, median time over the default's, and failures in {runs} runs.")
    table(["d", *trials[2][0]], rows)

    figure, panels = plt.subplots(1, 5, figsize=(13, 2.9), sharex=True, sharey=True)
    angles = np.linspace(0, 2 * np.pi, 100)
    for ax, (name, outcome) in zip(panels, trials[2][0].items(), strict=True):
        ellipses = np.linalg.cholesky(outcome.path) @ [np.cos(angles), np.sin(angles)]
        for step, ellipse in enumerate(ellipses):
            ax.plot(*ellipse, color=plt.cm.viridis(min(step / 30, 1.0)), lw=0.8)
        ax.plot(*ellipses[-1], "r")
        ax.set(title=f"{name}: {outcome.evaluations} evaluations", aspect="equal")
    study.save(figure, "optimisers")
