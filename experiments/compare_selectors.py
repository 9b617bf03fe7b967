"""Every criterion and structure on the 27 test mixtures, as ISE over the best possible ISE."""

import itertools
import shutil
import subprocess
from collections.abc import Iterator

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from study import Study, table
from tqdm import tqdm

import jaxkde
from jaxkde.theory import NormalMixture, marron_wand, wand_jones

N, KS_RUNS = 500, 2
KINDS = ["continuous", "rounded", "resampled"]
CRITERIA = ["lscv", "plugin", "scv", "mixture", "likelihood", "normal"]
MIXTURES = {f"MW{k}": marron_wand(k) for k in range(1, 16)}
MIXTURES |= {f"WJ{letter}": wand_jones(letter) for letter in "ABCDEFGHIJKL"}
# Reads a sample of one or two columns, and prints three covariances, or NaN for each that fails.
KS = f"""
    x <- matrix(scan("stdin", quiet = TRUE), nrow = {N}, byrow = TRUE)
    one <- ncol(x) == 1
    for (f in if (one) c(ks::hlscv, ks::hpi, ks::hscv) else c(ks::Hlscv, ks::Hpi, ks::Hscv))
        cat(tryCatch(if (one) f(c(x))^2 else f(x), error = function(e) rep(NaN, ncol(x)^2)), "")
"""


def padded(truth: NormalMixture) -> NormalMixture:
    """With components of weight 0, so that all mixtures of one dimension share their programs."""
    weights, *rest = (np.resize(x, (9, *x.shape[1:])) for x in jax.tree.leaves(truth))
    return NormalMixture(weights * (np.arange(9) < len(truth.weights)), *rest)


def versions(x: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    step = x.std(0) / 4
    return dict(zip(KINDS, [x, np.round(x / step) * step, rng.choice(x, N)], strict=True))


@jax.jit
def least_ise(truth: NormalMixture, x: jax.Array, init: jax.Array) -> jax.Array:
    return jaxkde.select_bandwidth(x, criterion=truth.ise, init=init, guard=False).value


def by_ks(x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    text, d = " ".join(map(str, x.ravel().tolist())), x.size // N
    run = subprocess.run(
        ["Rscript", "-e", KS], input=text, capture_output=True, text=True, check=True
    )
    matrices = np.array(run.stdout.split(), float).reshape(3, d, d)
    return zip(["ks::Hlscv", "ks::Hpi", "ks::Hscv"], matrices, strict=True)


def trial(truth: NormalMixture, x: np.ndarray, structures: list[str], ks: bool) -> pd.DataFrame:
    choices = [(name, "full", H, False) for name, H in (by_ks(x) if ks else ())]
    for criterion, structure in itertools.product(CRITERIA, structures):
        result = jaxkde.select_bandwidth(x, criterion=criterion, structure=structure)
        fell_back = int(result.status) == jaxkde.Status.FALLBACK
        choices.append((criterion, structure, result.bandwidth, fell_back))
    frame = pd.DataFrame(choices, columns=["criterion", "structure", "H", "fallback"])
    # Under jit, a singular matrix from ks gives NaN and not an error.
    ise = np.array([jax.jit(NormalMixture.ise)(truth, x, H) for H in frame.H])
    start = np.asarray(frame.H[np.nanargmin(ise)])
    start = start if x.ndim == 2 else start.item() ** (0.5 if start.ndim else 1)
    return frame.assign(log_ratio=np.log(ise / least_ise(truth, x, np.float32(start))))


def summary(results: pd.DataFrame, d: int) -> None:
    """Geometric means. The mixtures are fixed, so only the spread within each is an error."""
    rows = []
    for labels, group in results[results.d == d].groupby(["criterion", "structure"], sort=False):
        rows.append([*labels[:d]])
        for kind in KINDS:
            logs = group[group.kind == kind].groupby("mixture").log_ratio
            mean, error = np.exp(logs.mean().mean()), np.linalg.norm(logs.sem()) / len(logs)
            tail, failed = np.exp(logs.obj.quantile(0.95)), logs.obj.isna().sum()
            cell = f"{mean:.2f} ± {mean * error:.2f} ({tail:.1f})" if mean < 100 else "over 100"
            rows[-1].append(cell + (f", and {failed} singular" if failed else ""))
    table([*[f"d = {d}", "structure"][:d], *KINDS], rows)


with Study(__doc__) as study:
    names, runs = (["WJE"], 2) if study.quick else (list(MIXTURES), 20)
    has_ks, frames = bool(shutil.which("Rscript")) and not study.quick, []
    for number, (name, run) in enumerate(tqdm(list(itertools.product(names, range(runs))))):
        truth = padded(MIXTURES[name])
        x = np.asarray(truth.sample(jax.random.key(number), N), float)
        structures = ["full"] if x.ndim == 1 or study.quick else ["full", "diagonal", "scalar"]
        for kind, data in versions(x, np.random.default_rng(number)).items():
            frame = trial(truth, data, structures, has_ks and run < KS_RUNS)
            frames.append(frame.assign(mixture=name, d=x.ndim, run=run, kind=kind))
    results = pd.concat(frames)
    ours = results[results.criterion.isin(CRITERIA)]
    study.expect(ours.log_ratio > -1e-3, "that every ISE is finite, and no less than the best")

    print("Geometric mean ± standard error (95th percentile) of the ISE over the best possible.")
    for d in results.d.unique():
        summary(ours, d)
    shares = ours[(ours.criterion == "lscv") & (ours.structure == "full")].groupby("kind").fallback
    print("LSCV fell back on", ", ".join(f"{shares.mean()[k]:.1%} of {k}" for k in KINDS))
    print(f"Beside ks, on {KS_RUNS} runs of each mixture:" if has_ks else "ks was not run.")
    shared = (results.run < KS_RUNS) & (results.structure == "full")
    for d in results.d.unique() if has_ks else ():
        summary(results[shared & ~results.criterion.isin(CRITERIA[3:])], d)

    figure, panels = plt.subplots(3, figsize=(13, 7.5), sharex=True)
    for ax, kind in zip(panels, KINDS, strict=True):
        chosen = ours[(ours.kind == kind) & (ours.structure == "full")]
        cells = np.exp(chosen.pivot_table("log_ratio", "criterion", "mixture").loc[CRITERIA, names])
        ax.imshow(cells, cmap="OrRd", norm="log", vmin=1, vmax=8, aspect="auto")
        for (i, j), value in np.ndenumerate(cells):
            ax.text(
                j,
                i,
                f"{value:.2f}"[:4].rstrip("."),
                ha="center",
                va="center",
                size=8,
                c="kw"[int(value > 4)],
            )
        ax.set_yticks(range(len(CRITERIA)), CRITERIA)
        ax.set_xticks(range(len(names)), names, size=8)
        ax.set_title(f"{kind} data: ISE over the best possible", size=10)
    study.save(figure, "selectors")
