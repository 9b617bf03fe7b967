"""Times jaxkde and its peers side by side, in float32, and checks that their results agree.

Run it with nothing else running. It exits with an error if any results disagree.
"""

import argparse
import contextlib
import functools
import importlib.util
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import first_calls
import jax
import numpy as np
import peers
import warm_calls
from timing import Call, Report, difference, in_new_process, once, race, seconds, width_difference
from warm_calls import normal, two_parts, worker

import jaxkde
from jaxkde._engines import spectrum

Size = Callable[[int], int]  # The number of rows to use for a nominal size.


def sphered(n: int, d: int) -> np.ndarray:
    """Data with a sample covariance of I, so that every peer can be given the same bandwidth."""
    x = normal(n, d)
    return (x @ np.linalg.inv(np.linalg.cholesky(np.cov(x.T))).T).astype(np.float32)


def density(report: Report, size: Size) -> None:
    n = size(16_384)
    for d in 2, 8:
        args = normal(n, d, 1), sphered(n, d), n ** (-1 / (d + 4))
        rivals = {
            "jax.scipy": lambda *a: peers.jitted(
                lambda y, x: peers.jax_scipy(y, x, a[2], "pdf"), *a[:2]
            ),
            "dense jit, unrolled": lambda *a: peers.jitted(peers.dense_pdf, *a),
            "KeOps": peers.keops_pdf,
            "torch.compile": peers.torch_pdf,
        }
        if d == 2:
            rivals["SciPy"] = peers.scipy_pdf
            rivals["scikit-learn"] = peers.sklearn_pdf
            rivals["statsmodels"] = peers.statsmodels_pdf
        builders = {name: functools.partial(build, *args) for name, build in rivals.items()}
        report.race(f"`pdf`, n = m = {n:,}, d = {d}", peers.jitted(jaxkde.pdf, *args), builders)


def log_density(report: Report, size: Size) -> None:
    n = size(16_384)
    y, x, h = normal(n, 2, 1), sphered(n, 2), n ** (-1 / 6)
    report.race(
        f"`logpdf`, n = m = {n:,}, d = 2",
        peers.jitted(jaxkde.logpdf, y, x, h),
        {"jax.scipy": lambda: peers.jitted(lambda y, x: peers.jax_scipy(y, x, h, "logpdf"), y, x)},
    )

    def slope(logpdf: Callable[..., jax.Array]) -> Callable[[], jax.Array]:
        return peers.jitted(jax.grad(lambda x, y: logpdf(y, x, h).sum()), x, y)

    def ours(y: jax.Array, x: jax.Array, h: float) -> jax.Array:
        # jax.scipy's bandwidth follows the data's covariance, so ours does too.
        return jaxkde.logpdf(y, x, h**2 * jax.numpy.cov(x.T))

    rival = {"jax.scipy": lambda: slope(functools.partial(peers.jax_scipy, method="logpdf"))}
    report.race("its gradient in the data", slope(ours), rival)


def lanes(report: Report, size: Size) -> None:
    n = size(2000)
    y, x = normal(n, 8, 1), normal(n, 8)

    def logpdf(y: jax.Array, x: jax.Array) -> jax.Array:
        return jaxkde.logpdf(y, x, 0.5)

    work = {
        "`vmap(logpdf)`": (logpdf, logpdf),
        "`vmap(grad(logpdf))`": (jax.grad(logpdf), jax.grad(lambda y, x: logpdf(y, x).sum())),
    }
    for name, (one, batch) in work.items():
        report.race(
            f"{name} over points, n = m = {n:,}, d = 8",
            peers.jitted(jax.vmap(one, (0, None)), y, x),
            {"jaxkde, as one batch": functools.partial(peers.jitted, batch, y, x)},
        )


def many_dimensions(report: Report, size: Size) -> None:
    n = size(4096)
    for d in 16, 64, 256:
        args = normal(n, d, 1), normal(n, d), 1.0
        rival = functools.partial(peers.jitted, peers.product_logpdf, *args)
        work = f"`logpdf`, n = m = {n:,}, d = {d}"
        report.race(work, peers.jitted(jaxkde.logpdf, *args), {"dense product": rival})

        def slope(logpdf: Callable[..., jax.Array], args: tuple = args) -> Call:
            return peers.jitted(jax.grad(lambda *a: logpdf(*a).sum(), 1), *args)

        rival = functools.partial(slope, peers.product_logpdf)
        report.race("its gradient in the data", slope(jaxkde.logpdf), {"dense product": rival})

    y, x = (a + 3000 * (np.arange(n) % 2)[:, None].astype("f") for a in args[:2])
    ours = race({"ours": peers.jitted(jaxkde.logpdf, y, x, 1.0)}, rounds=3)["ours"]
    exact = [peers.product_logpdf(y[k::2] - 3000 * k, x[k::2] - 3000 * k, 1.0) for k in (0, 1)]
    error = difference(ours.result, np.stack(exact, 1).ravel() - np.log(2))
    report.require(error < 1e-5, f"logpdf of distant clusters is off by {error:.2g}")
    report.fact(
        f"that `logpdf` at d = {d}, for clusters 3,000 bandwidths apart", seconds(ours.warm)
    )


def scattered(report: Report, size: Size) -> None:
    n = max(size(10**6), 8192)
    for d, nodes in (1, 1024), (2, 256), (3, 128):
        y, x, h = normal(n, d, 1), normal(n, d), n ** (-1 / (d + 4))
        calls = {m: functools.partial(jaxkde.pdf, y, x, h, method=m) for m in ("auto", "fft")}
        rivals = {
            'jaxkde, `method="fft"`': lambda calls=calls: calls["fft"],
            "KDEpy, interpolated": functools.partial(peers.kdepy_pdf, y, x, h, nodes),
        }
        timings = report.race(f"`pdf`, n = m = {n:,}, d = {d}", calls["auto"], rivals, 0.05)
        exact = jaxkde.pdf(y[:2000], x, h, method="exact")
        results = {name: np.asarray(timing.result[:2000]) for name, timing in timings.items()}
        errors = {name: np.abs(values / exact - 1).max() for name, values in results.items()}
        fft = results['jaxkde, `method="fft"`']
        report.require(errors["jaxkde"] < 1e-4, f"pdf is off by {errors['jaxkde']:.2g}")
        report.require(difference(fft, exact) < 1e-3, "pdf by FFT is off by over 0.1% of the peak")
        shown = "; ".join(f"{name} {error:.0e}" for name, error in errors.items())
        report.fact(f"that `pdf`'s largest relative error at 2,000 points, d = {d}", shown)
    sizes = {k: peers.jitted(jaxkde.pdf, normal(k, 2, 1), normal(k, 2), 0.1) for k in (n // 10, n)}
    small, large = race(sizes).values()
    report.fact(
        f"`pdf` at n = m = {n:,} over a tenth of that, d = 2", f"{large.warm / small.warm:.1f}×"
    )


def criterion(report: Report, size: Size) -> None:
    n = size(8192)
    for d in 2, 5:
        args = normal(n, d), np.eye(d, dtype=np.float32) / 2

        def timed(lscv: Callable[..., jax.Array], args: tuple = args, **options: bool) -> Call:
            return peers.jitted(jax.value_and_grad(functools.partial(lscv, **options), 1), *args)

        rivals = {
            "dense jit": lambda: timed(peers.dense_lscv, tuned=False),
            "dense jit, unrolled": lambda: timed(peers.dense_lscv, tuned=True),
        }
        report.race(f"`lscv` and its gradient in H, n = {n:,}, d = {d}", timed(jaxkde.lscv), rivals)


def first_selection(library: str, n: int) -> float:
    data = normal(n, 2)
    jax.block_until_ready(jax.numpy.zeros(1))  # Start JAX outside the timed call.
    if library == "kerneljax":
        return once(peers.kerneljax_lscv(data)).seconds
    return once(lambda: jaxkde.select_bandwidth(data, method="exact")).seconds


def selection(report: Report, size: Size) -> None:
    n = size(2000)
    data = normal(n, 2)

    def compare(_: np.ndarray, theirs: np.ndarray) -> float:
        """The default is timed, but the peers minimise the textbook criterion."""
        structure = "diagonal" if theirs[0, 1] == 0 else "full"
        ours = jaxkde.select_bandwidth(data, criterion="lscv", method="exact", structure=structure)
        return width_difference(np.asarray(ours.bandwidth), theirs)

    report.race(
        f"full-H selection, exact, n = {n:,}, d = 2",
        lambda: jaxkde.select_bandwidth(data, method="exact").bandwidth,
        {
            "`ks::Hlscv`": lambda: peers.ks_lscv(data, binned=False),
            "kerneljax (diagonal)": lambda: peers.kerneljax_lscv(data),
        },
        tolerance=0.05,
        compare=compare,
    )
    libraries = ["jaxkde"] + ["kerneljax"] * bool(importlib.util.find_spec("kerneljax"))
    times = [[in_new_process(first_selection, name, n) for name in libraries] for _ in range(3)]
    medians = [
        f"{name} {seconds(t)}" for name, t in zip(libraries, np.median(times, 0), strict=True)
    ]
    report.fact("that selection's first call in a new process, median of 3", ", ".join(medians))


def batches(report: Report, size: Size) -> None:
    data = jax.device_put(normal(size(200) * 200, 2).reshape(-1, 200, 2))
    select, lanes = jax.jit(lambda x: jaxkde.select_bandwidth(x).bandwidth), list(data)
    report.race(
        f"{len(data)} selections under `vmap`, n = 200, d = 2",
        peers.jitted(jax.vmap(select), data),
        {"a loop over `jit`": lambda: lambda: [select(x) for x in lanes]},
        tolerance=0.01,
        compare=lambda ours, theirs: max(map(width_difference, ours, theirs)),
    )

    events: list[str] = []
    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    for n in np.linspace(100, 1000, 20, dtype=int):
        jaxkde.fit(normal(n, 2, n))
    count = sum(event.endswith("backend_compile_duration") for event in events)
    report.fact("compilations in 20 eager fits, n = 100 to 1,000", str(count))


def fft_accuracy(report: Report, size: Size) -> None:
    n = size(20_000)
    for d, tolerance in (1, 0.005), (2, 0.005), (3, 0.02):
        data = two_parts(n, d)

        def select(method: str, data: np.ndarray = data) -> Callable[[], jax.Array]:
            return lambda: jaxkde.select_bandwidth(data, method=method).bandwidth

        rival = {"jaxkde, exact": functools.partial(select, "exact")}
        report.race(
            f"FFT selection, n = {n:,}, d = {d}", select("fft"), rival, tolerance, width_difference
        )


def five_columns(report: Report, size: Size) -> None:
    """The default search, on a mixture with a tenth of its mass in a narrow component."""
    covariances = [np.eye(5), 0.02 * (np.eye(5) + 1)]
    truth = jaxkde.theory.NormalMixture([0.9, 0.1], [np.zeros(5), np.ones(5)], covariances)
    for n in map(size, (20_000, 100_000, 10**6)):
        data = truth.sample(jax.random.key(0), n)
        H, time = once(lambda data=data: jaxkde.select_bandwidth(data).bandwidth)
        ratio = truth.mise(n, H) / truth.mise(n, truth.optimal_bandwidth(n))
        what = f"first default search, n = {n:,}, d = 5, and its MISE over the least"
        report.fact(what, f"{seconds(time)}, {ratio:.3f}×")


@contextlib.contextmanager
def revisions(baseline: str | None) -> Iterator[list[Path]]:
    """The folders that hold this `jaxkde`, and any baseline's."""
    with tempfile.TemporaryDirectory() as folder:
        if baseline:
            git = ["git", "-C", first_calls.ROOT, "archive", baseline, "jaxkde"]
            subprocess.run(["tar", "-xC", folder], input=subprocess.check_output(git), check=True)
        yield [first_calls.ROOT] + [Path(folder)] * bool(baseline)


def warm_revisions(report: Report, size: Size, baseline: str | None = None) -> None:
    """The machine's speed drifts, so only turns taken in one run can show a change in ours."""
    if not baseline:
        return
    with revisions(baseline) as (new, old), worker(new) as ours, worker(old) as theirs:
        for name in warm_calls.WORK:
            rival = {baseline: lambda name=name: functools.partial(theirs, name)}
            report.race(name, functools.partial(ours, name), rival, warm_calls.TOLERANCE)


def new_processes(report: Report, size: Size, baseline: str | None = None) -> None:
    with revisions(baseline) as sources:
        for name, (_, tolerance) in first_calls.WORK.items():
            runs = [[first_calls.in_new_process(name, s) for s in sources] for _ in range(3)]
            times = np.median([[timed.seconds for timed in run] for run in runs], 0)
            shown = seconds(times[0])
            if baseline:
                error = difference(*(timed.result for timed in runs[0]))
                report.require(error < tolerance, f"{name}: {baseline} differs by {error:.2g}")
                shown += f", {times[0] / times[1]:.2f}× the time of {baseline}; {error:.0e} apart"
            report.fact(name, shown)
    for name in "first `fit`, Old Faithful", "the README's Python example":
        with tempfile.TemporaryDirectory() as cache:
            runs = [first_calls.in_new_process(name, cache=cache) for _ in range(2)]
        shown = ", then ".join(seconds(timed.seconds) for timed in runs)
        report.fact(f"{name}, in two processes that share a persistent cache", shown)


def extra_megabytes(n: int) -> float:
    """Linux only. `getrusage` would report the parent process's peak."""

    def kilobytes(field: str) -> int:
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    data = jax.block_until_ready(jax.device_put(normal(n, 2)))
    before = kilobytes("VmRSS")
    jax.block_until_ready(jaxkde.select_bandwidth(data, method="fft"))
    return (kilobytes("VmHWM") - before) * 1024 / 1e6


def fft_scale(report: Report, size: Size) -> None:
    n, many = size(10**6), size(10**7)
    data = normal(n, 2)

    def select(x: np.ndarray) -> Callable[[], jax.Array]:
        rows = jax.device_put(x)
        return lambda: jaxkde.select_bandwidth(rows, method="fft").bandwidth

    # ks's binning is biased at this n, so its answer is reported and ours is checked below.
    rival = {"`ks::Hlscv`, binned": lambda: peers.ks_lscv(data, binned=True)}
    work = f"full-H selection, FFT, n = {n:,}, d = 2"
    ours = report.race(work, select(data), rival, np.inf, width_difference)["jaxkde"].result
    with jax.enable_x64(), mock.patch.dict(spectrum.DESIGNS, {2: spectrum.Design(2048, 10, 6)}):
        error = width_difference(ours, select(data.astype(float))())
    report.fact("that bandwidth against float64 on cells 2.5× finer", f"{error:.2%} apart")
    report.require(error < 0.02, f"{work}: float64 differs by {error:.2g}")

    small, large = race({"small": select(data), "large": select(normal(many, 2))}).values()
    report.fact(
        f"the same at n = {many:,}",
        f"{seconds(large.warm)}, {large.warm / small.warm:.1f}× the time",
    )
    if sys.platform == "linux":
        peak = in_new_process(extra_megabytes, many)
        report.fact("its peak host memory beyond the data, with compilation", f"{peak:.0f} MB")


def grid(report: Report, size: Size) -> None:
    n = size(10**7)
    for d, nodes in (1, 1024), (2, 256):
        data, h = normal(n, d), n ** (-1 / (d + 4))
        kde = jaxkde.fit(data, h)
        axes = kde.grid(nodes, (-6, 6)).axes
        timings = report.race(
            f"`grid`, n = {n:,}, {' × '.join([str(nodes)] * d)} nodes",
            lambda kde=kde, nodes=nodes: kde.grid(nodes, (-6, 6)).density,
            {"KDEpy": functools.partial(peers.kdepy_grid, data, h, axes)},
            tolerance=0.01,
        )
        some = (slice(nodes // 4, -nodes // 4, 2 ** (d + 1)),) * d
        with jax.enable_x64():
            points = np.stack(np.meshgrid(*[np.linspace(-6, 6, nodes)] * d, indexing="ij"), -1)
            exact = np.asarray(jaxkde.pdf(points[some], data.astype(float), h, method="exact"))
        errors = [f"{name} {difference(t.result[some], exact):.1e}" for name, t in timings.items()]
        report.fact(f"that {d}-D grid's largest error, over the peak density", ", ".join(errors))


def distribution(report: Report, size: Size) -> None:
    n = size(10**6)
    points, data = normal(n, 1, 1)[:, 0], normal(n, 1)[:, 0]
    rival = {"SciPy": lambda: peers.scipy_ecdf(points, data)}
    report.race(f"`ecdf`, n = m = {n:,}", peers.jitted(jaxkde.ecdf, points, data), rival, 1e-6)
    calls = {
        f"d = {d}": functools.partial(
            jaxkde.fit(normal(n, d), n ** (-1 / (d + 4))).hdr_levels, [0.68, 0.95]
        )
        for d in (1, 2, 3)
    }
    times = [f"{name}: {seconds(timing.warm)}" for name, timing in race(calls, rounds=3).items()]
    report.fact(f"`hdr_levels`, n = {n:,}", ", ".join(times))


def parts(report: Report, size: Size) -> None:
    """What an estimate in parts costs beside one H, and what the default's look for parts does."""
    for d in 1, 2, 5:
        fits, sums, looks = [], [], []
        for n in size(2000), size(10**5 if d < 5 else 10**4):
            x, points = np.exp(normal(n, d)), np.exp(normal(2000, d))
            one, split = race(fits_of(x), rounds=5).values()
            report.require(len(split.result.parts) > 1, f"{n:,} lognormal rows kept one H")
            fits += [f"{split.warm / one.warm:.1f}×"]
            kdes = {"one": one.result, "split": split.result}
            calls = {name: functools.partial(kde.logpdf, points) for name, kde in kdes.items()}
            one, split = race(calls, rounds=5).values()
            sums += [f"{split.warm / one.warm:.1f}×"]
            one, auto = race(fits_of(normal(n, d)), rounds=5).values()
            report.require(len(auto.result.parts) == 1, f"{n:,} normal rows were split")
            looks += [f"{auto.warm / one.warm:.2f}×"]
        sizes = f"over one H, d = {d}, at 2,000 and {'100,000' if d < 5 else '10,000'} rows"
        report.fact(f"`fit` of lognormal rows in parts, {sizes}", ", ".join(fits))
        report.fact(f"its `logpdf` at 2,000 points, {sizes}", ", ".join(sums))
        report.fact(
            f"the default `fit` of normal rows, which keeps one H, {sizes}", ", ".join(looks)
        )
    for n in size(10**5), size(10**6):
        x = np.exp(normal(n, 2))
        kde = jaxkde.fit(x)
        calls = {
            "`fit`": functools.partial(jaxkde.fit, x),
            "`grid`": kde.grid,
            "`hdr_levels`": functools.partial(kde.hdr_levels, 0.95),
        }
        times = [f"{name} {seconds(timing.warm)}" for name, timing in race(calls, rounds=1).items()]
        report.fact(f"{n:,} lognormal rows in parts, d = 2", ", ".join(times))


def fits_of(x: np.ndarray) -> dict[str, Callable[[], jaxkde.KDE]]:
    return {str(a): functools.partial(jaxkde.fit, x, adaptive=a) for a in (False, "auto")}


def padding(report: Report, size: Size) -> None:
    """Eager calls at sizes that are padded the most, and the same under jit, which is not."""
    n, many = size(23_424), size(749_568)  # 4.9% under a standard size.
    kde, line = jaxkde.fit(normal(n, 2), 0.1), jaxkde.fit(normal(n // 8, 1)[:, 0], 0.1)
    large, p = jaxkde.fit(normal(8 * many, 2), 0.1), np.linspace(0.1, 0.9, n // 8, dtype="f")
    work = {
        "`pdf`": (jaxkde.KDE.pdf, kde, normal(n, 2, 1)),
        "`pdf` at many points": (jaxkde.KDE.pdf, jaxkde.fit(normal(488, 2), 0.1), normal(many, 2)),
        "`quantile`": (jaxkde.KDE.quantile, line, p),
        "`lscv`": (jaxkde.lscv, normal(n, 2), 0.1),
        "`grid`": (lambda kde: kde.grid().density, large),
    }
    ratios = []
    for name, (function, *args) in work.items():
        calls = {"eager": functools.partial(function, *args), "jit": peers.jitted(function, *args)}
        eager, exact = race(calls, rounds=15).values()
        report.require(difference(eager.result, exact.result) < 1e-3, f"padding changes {name}")
        ratios += [f"{name} {eager.warm / exact.warm:.2f}×"]
    report.fact("a large eager call at the worst size for padding, over `jit`", ", ".join(ratios))


def accelerator(report: Report, size: Size) -> None:
    """Sizes that only a GPU can finish, and that no dense peer can hold."""
    n, many = size(10**6), size(10**8)
    x = normal(n, 2)
    calls = {
        "pdf": peers.jitted(functools.partial(jaxkde.pdf, method="exact"), normal(n, 2, 1), x, 0.1),
        "lscv": peers.jitted(
            jax.value_and_grad(jaxkde.lscv, 1), x, np.eye(2, dtype=np.float32) / 100
        ),
        "select": peers.jitted(
            functools.partial(jaxkde.select_bandwidth, method="fft"), normal(many, 2)
        ),
    }
    pdf, lscv, select = race(calls, rounds=3).values()
    report.fact(f"exact `pdf`, n = m = {n:,}, d = 2", f"{float(n) ** 2 / pdf.warm:.2e} pairs/s")
    report.fact(f"exact `lscv` and its gradient, n = {n:,}", seconds(lscv.warm))
    report.fact(f"full-H FFT selection, n = {many:,}", seconds(select.warm))
    error = difference(lscv.result[0], jaxkde.lscv(x, 0.1, method="fft"))
    report.require(error < 1e-3, f"exact and FFT lscv differ by {error:.2g}")
    report.require(bool(select.result.converged), f"the search on {many:,} rows did not converge")


SECTIONS = {
    section.__name__: section
    for section in (
        density,
        log_density,
        lanes,
        many_dimensions,
        scattered,
        criterion,
        selection,
        batches,
        fft_accuracy,
        fft_scale,
        five_columns,
        grid,
        distribution,
        parts,
        padding,
        new_processes,
        warm_revisions,
        accelerator,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, help="the sections to run")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, to check that it runs")
    parser.add_argument("--output", type=Path, help="a file for the Markdown table")
    parser.add_argument("--baseline", help="a git revision to time beside this one")
    options = parser.parse_args()
    for section in new_processes, warm_revisions:
        SECTIONS[section.__name__] = functools.partial(section, baseline=options.baseline)
    # The peers and the child processes need room on the GPU too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    device, report = jax.devices()[0], Report()
    usual = [name for name in SECTIONS if name != "accelerator" or device.platform != "cpu"]
    for name in options.only or usual:
        SECTIONS[name](report, (lambda n: min(n // 8, 4000)) if options.quick else int)
    machine = f"{device.device_kind}, {os.cpu_count()} cores, {platform.machine()}"
    table = f"{machine}; JAX {jax.__version__}\n\n{report.markdown()}"
    print(f"\n{table}")
    if options.output:
        options.output.write_text(table, encoding="utf-8")
    if report.disagreements:
        sys.exit("Results disagree:\n" + "\n".join(report.disagreements))


if __name__ == "__main__":
    main()
