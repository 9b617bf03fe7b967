"""On normal mixtures, every criterion and the adaptive estimate: ISE and held-out likelihood."""

import itertools
import shutil
import subprocess
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import smooth_densities
from mixtures import MIXTURES
from scipy.spatial import distance
from study import Study, table
from tqdm import tqdm

import jaxkde
from jaxkde.theory import NormalMixture

N, FEW, FRESH, KS_RUNS = 500, 100, 2000, 2
KINDS = ["continuous", "rounded", "resampled"]
CRITERIA = ["auto", "lscv", "plugin", "scv", "mixture", "likelihood", "normal"]
MAIN = 3  # The first few criteria are also run on fewer rows, and in more dimensions.
FITS = {"default": {}, "adaptive=True": {"adaptive": True}}  # Estimates that may be in parts.
MOST_ADAPTIVE = 5  # Columns.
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


@jax.jit
def scores(truth: NormalMixture, x: jax.Array, H: jax.Array, fresh: jax.Array) -> tuple:
    """The ISE and the held-out log-likelihood. Under jit, a singular H from ks gives NaN."""
    return truth.ise(x, H), jaxkde.logpdf(fresh, x, H).mean()


class Normals(NamedTuple):
    """A weighted sum of normal densities that share one covariance."""

    weights: np.ndarray  # (k,)
    means: np.ndarray  # (k, d)
    covariance: np.ndarray  # (d, d)


def inner_product(first: list[Normals], second: list[Normals]) -> float:
    """∫ f g, from ∫ φ(x − a; A) φ(x − b; B) dx = φ(a − b; A + B)."""
    total = 0.0
    for a, b in itertools.product(first, second):
        factor = np.linalg.cholesky(a.covariance + b.covariance)
        whiten = np.linalg.inv(factor).T
        squared = distance.cdist(a.means @ whiten, b.means @ whiten, "sqeuclidean")
        volume = np.prod(np.sqrt(2 * np.pi) * np.diag(factor))
        total += a.weights @ np.exp(-squared / 2) @ b.weights / volume
    return total


def adaptive_scores(
    truth: NormalMixture, x: np.ndarray, fresh: jax.Array, **options: bool
) -> tuple[float, float]:
    """The same for `fit`. Each of its parts is a normal mixture, so the ISE is exact too."""
    kde, d = jaxkde.fit(x, **options), x[0].size
    estimate = [
        Normals(
            float(share) * np.asarray(part.weights, float),
            np.asarray(part.data, float).reshape(-1, d),
            np.asarray(part.bandwidth, float).reshape(d, d) ** (1 if x.ndim == 2 else 2),
        )
        for share, part in kde.parts
    ]
    components = zip(*(np.asarray(a, float) for a in jax.tree.leaves(truth)), strict=True)
    f = [
        Normals(weight.reshape(1), mean.reshape(1, d), covariance.reshape(d, d))
        for weight, mean, covariance in components
    ]
    ise = inner_product(estimate, estimate) - 2 * inner_product(estimate, f) + inner_product(f, f)
    return ise, float(kde.logpdf(fresh).mean())


def by_ks(x: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    text, d = " ".join(map(str, x.ravel().tolist())), x.size // N
    run = subprocess.run(
        ["Rscript", "-e", KS], input=text, capture_output=True, text=True, check=True
    )
    matrices = np.array(run.stdout.split(), float).reshape(3, d, d)
    return zip(["ks::Hlscv", "ks::Hpi", "ks::Hscv"], matrices, strict=True)


def trial(
    truth: NormalMixture, x: np.ndarray, fresh: jax.Array, searches: list[tuple[str, str]], ks: bool
) -> pd.DataFrame:
    choices = [(name, "full", H, False) for name, H in (by_ks(x) if ks else ())]
    for criterion, structure in searches:
        result = jaxkde.select_bandwidth(x, criterion=criterion, structure=structure)
        fell_back = int(result.status) == jaxkde.Status.FALLBACK
        choices.append((criterion, structure, result.bandwidth, fell_back))
    frame = pd.DataFrame(choices, columns=["criterion", "structure", "H", "fallback"])
    ise, held_out = np.transpose([scores(truth, x, H, fresh) for H in frame.H])
    scott = np.atleast_2d(np.cov(x.T)) * len(x) ** (-2 / (x[0].size + 4))
    start = np.asarray(frame.H[np.nanargmin(ise)])
    start = start if x.ndim == 2 else start.item() ** (0.5 if start.ndim else 1)
    if len(x) == N and x[0].size <= MOST_ADAPTIVE:
        for name, options in FITS.items():
            frame.loc[len(frame)] = [name, "full", None, False]
            ise, held_out = np.c_[[ise, held_out], adaptive_scores(truth, x, fresh, **options)]
    return frame.assign(
        log_ratio=np.log(ise / least_ise(truth, x, np.float32(start))),
        gain=held_out - float(scores(truth, x, scott, fresh)[1]),
    )


def compare(names: list[str], runs: int, criteria: list[str], ks: bool) -> Iterator[pd.DataFrame]:
    full, last_d = [(criterion, "full") for criterion in criteria], 1
    # Structures are compared in two dimensions, for the default.
    restricted = [("auto", "diagonal"), ("auto", "scalar")] * (criteria == CRITERIA)
    for number, (name, run) in enumerate(tqdm(list(itertools.product(names, range(runs))))):
        truth, key = padded(MIXTURES[name]), jax.random.key(number)
        x = np.asarray(truth.sample(key, N), float)
        d, fresh = x[0].size, truth.sample(jax.random.fold_in(key, 1), FRESH)
        if d != last_d:  # Each program holds memory maps, and a process has only so many.
            jax.clear_caches()
        last_d = d
        samples = versions(x, np.random.default_rng(number)) if d <= 2 else {"continuous": x}
        labels = {"mixture": name, "d": d, "run": run}
        for kind, data in samples.items():
            searches = full[:1] + restricted * (d == 2) + full[1 : None if d <= 2 else MAIN]
            frame = trial(truth, data, fresh, searches, ks and d <= 2 and run < KS_RUNS)
            yield frame.assign(n=N, kind=kind, **labels)
        yield trial(truth, x[:FEW], fresh, full[:MAIN], False).assign(
            n=FEW, kind="continuous", **labels
        )


def geometric_mean(group: pd.DataFrame) -> str:
    """The mixtures are fixed, so only the spread within each is an error."""
    logs = group.groupby("mixture").log_ratio
    mean, error = np.exp(logs.mean().mean()), np.linalg.norm(logs.sem()) / len(logs)
    tail, failed = np.exp(group.log_ratio.quantile(0.95)), group.log_ratio.isna().sum()
    cell = f"{mean:.2f} ± {mean * error:.2f} ({tail:.1f})" if mean < 100 else "over 100"
    return cell + (f", and {failed} singular" if failed else "")


def median_gain(group: pd.DataFrame) -> str:
    return f"{group.gain.median():+.2f} ({(group.gain < -0.5).mean():.0%})"


def show(corner: str, results: pd.DataFrame, by: str, cell: Callable[[pd.DataFrame], str]) -> None:
    """A row for each search, and a column for each value of `by`."""
    rows = [
        [criterion if structure == "full" else f"{criterion}, {structure}"]
        + [cell(group) for _, group in search.groupby(by, sort=False)]
        for (criterion, structure), search in results.groupby(
            ["criterion", "structure"], sort=False
        )
    ]
    table([corner, *(f"d = {v}" if by == "d" else v for v in results[by].unique())], rows)


with Study(__doc__) as study:
    names, runs = (["WJE"], 2) if study.quick else (list(MIXTURES), 20)
    criteria = CRITERIA[:MAIN] if study.quick else CRITERIA
    has_ks = bool(shutil.which("Rscript")) and not study.quick
    results = pd.concat(compare(names, runs, criteria, has_ks))
    ours = results[results.criterion.isin(CRITERIA)]
    study.expect(ours.log_ratio > -1e-3, "that every ISE is finite, and no less than the best")
    default = ours[ours.criterion == "auto"]
    study.expect(~default.fallback, "that the default needs no fallback")

    print("Geometric mean ± standard error (95th percentile) of the ISE over the best possible.")
    tied = results[(results.n == N) & (results.d <= 2)]
    for d, group in tied[tied.criterion.isin([*CRITERIA, *FITS])].groupby("d"):
        show(f"d = {d}", group, "kind", geometric_mean)
    plain = ours[(ours.kind == "continuous") & (ours.structure == "full")]
    plain = plain[plain.criterion.isin(CRITERIA[:MAIN])]
    for n, group in plain.groupby("n", sort=False):
        show(f"n = {n}", group[(group.d > 2) | (n == FEW) | study.quick], "d", geometric_mean)
    adaptive = results[results.criterion.isin(list(FITS)) & (results.kind == "continuous")]
    show(f"n = {N}", adaptive, "d", geometric_mean)
    print("Median held-out gain on Scott's rule, in nats a point (runs that lose over half a nat).")
    for n, group in plain.groupby("n", sort=False):
        show(f"n = {n}", group, "d", median_gain)
    shares = tied[tied.criterion == "lscv"].groupby("kind").fallback.mean()
    print("LSCV fell back on", ", ".join(f"{shares[kind]:.1%} of {kind}" for kind in KINDS))
    print(f"Beside ks, on {KS_RUNS} runs of each mixture:" if has_ks else "ks was not run.")
    shared = (
        (tied.run < KS_RUNS)
        & (tied.structure == "full")
        & ~tied.criterion.isin([*CRITERIA[4:], *FITS])
    )
    for d, group in tied[shared].groupby("d") if has_ks else ():
        show(f"d = {d}", group, "kind", geometric_mean)

    figure, panels = plt.subplots(3, figsize=(13, 8.5), sharex=True)
    for ax, kind in zip(panels, KINDS, strict=True):
        chosen = tied[(tied.kind == kind) & (tied.structure == "full")]
        names = list(chosen.mixture.unique())
        cells = np.exp(chosen.pivot_table("log_ratio", "criterion", "mixture").loc[criteria, names])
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
        ax.set_yticks(range(len(criteria)), criteria)
        ax.set_xticks(range(len(names)), names, size=8)
        ax.set_title(f"{kind} data: ISE over the best possible", size=10)
    study.save(figure, "selectors")

    jax.clear_caches()
    smooth_densities.report(study)
