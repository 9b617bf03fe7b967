"""LSCV is unbiased for MISE − ∫f², and its ISE approaches the best possible (Stone's theorem)."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy import optimize
from study import Study, mean_and_error, slope, table
from tqdm import tqdm

import jaxkde

jax.config.update("jax_enable_x64", True)  # At a million rows, the ISE is 10⁻⁵ of its terms.
truth, (first_key, second_key) = jaxkde.theory.marron_wand(6), jax.random.split(jax.random.key(0))
axis, dx = np.linspace(-8, 8, 401, retstep=True)


def inefficiency(x: jax.Array) -> float:
    def ise(h: float) -> float:
        return float(truth.ise(x, float(h), method="auto"))

    h = float(truth.optimal_bandwidth(len(x)))
    best = optimize.minimize_scalar(ise, bounds=(h / 3, 3 * h), options={"xatol": h / 200})
    return ise(jaxkde.select_bandwidth(x, criterion="lscv").bandwidth) / best.fun


with Study(__doc__) as study:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.5))
    samples = truth.sample(first_key, (200 if study.quick else 20_000, 100))
    widths, each = np.geomspace(0.1, 1.6, 13), jax.jit(jax.vmap(jaxkde.lscv, (0, None)))
    curves = np.array([each(samples, h) for h in tqdm(widths)])
    exact = np.array([truth.mise(100, h) for h in widths]) - (truth.pdf(axis) ** 2).sum() * dx
    mean, error = mean_and_error(curves)
    rows = [
        [f"{h:.1f}", f"{m:.4f} ± {e:.4f}", f"{x:.4f}"]
        for h, m, e, x in zip(widths, mean, error, exact, strict=True)
    ]
    table(["h", "mean LSCV at n = 100", "MISE − ∫f²"], rows[::3])
    study.expect(abs(mean - exact) < 4 * error, "the mean of LSCV")
    left.semilogx(widths, curves[:, :20], "0.8", lw=0.7)
    left.semilogx(widths, exact, "k", label="MISE − ∫f²")
    left.semilogx(widths, mean, "o", label="mean LSCV")
    left.set(xlabel="h", title="n = 100; single samples in grey")
    left.legend()

    sizes, runs = ([100, 30_000], 30) if study.quick else (10 ** np.arange(2, 7), 100)
    keys = jax.random.split(second_key, (len(sizes), runs))
    ratios = np.array(
        [
            [inefficiency(truth.sample(key, n)) for key in tqdm(row, desc=f"n = {n:,}")]
            for n, row in zip(sizes, keys, strict=True)
        ]
    )
    (mean, error), (median, tail) = mean_and_error(ratios), np.quantile(ratios, [0.5, 0.9], 1)
    rows = [
        [f"{n:,}", f"{m:.3f} ± {e:.3f}", f"{a:.3f}", f"{b:.2f}", 1]
        for n, m, e, a, b in zip(sizes, mean, error, median, tail, strict=True)
    ]
    table(["n", "mean ISE over the best", "median", "90th percentile", "limit"], rows)
    print(
        "The excess has slope {:.2f} ± {:.2f}; its limit is -0.2.".format(
            *slope(sizes, mean - 1, error)
        )
    )
    study.expect(mean[-1] < mean[0], "the fall of the ratio")
    right.errorbar(sizes, mean, error, fmt="o-", label="mean")
    right.semilogx(sizes, median, "s-", label="median")
    right.axhline(1, color="k", lw=1)
    right.set(xlabel="n", ylabel="ISE over the best possible")
    right.legend()
    study.save(figure, "cross_validation")
