"""How fast the MISE falls with n at the best bandwidth, for standard normal data."""

import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy import optimize, stats
from study import Study, mean_and_error, slope, table
from tqdm import tqdm

import jaxkde

jax.config.update("jax_enable_x64", True)
rng, normal, phi = np.random.default_rng(0), jaxkde.theory.marron_wand(1), stats.norm.pdf
axis, dx = np.linspace(-8, 8, 161, retstep=True)
Outcome = tuple[float, float, np.ndarray]  # The best bandwidth, its exact MISE, and each run's ISE.


def histogram(n: int, runs: int) -> Outcome:
    def chances(b: float) -> np.ndarray:
        return np.diff(stats.norm.cdf(b * np.arange(-100, 101)))

    def mise(b: float) -> float:
        return (1 - (n + 1) * (chances(b) ** 2).sum()) / (n * b) + phi(0, scale=2**0.5)

    b = optimize.minimize_scalar(mise, bounds=(0.05, 2)).x
    shares = rng.multinomial(n, chances(b), runs) / n
    return b, mise(b), (shares * (shares - 2 * chances(b))).sum(1) / b + phi(0, scale=2**0.5)


def kde(d: int, n: int, runs: int) -> Outcome:
    truth = jaxkde.theory.NormalMixture([1], np.zeros((1, d)), np.eye(d)[None])
    H = truth.optimal_bandwidth(n, "scalar")
    errors = [truth.ise(rng.normal(size=(n, d)), H) for _ in range(runs)]
    return H[0, 0] ** 0.5, truth.mise(n, H), np.array(errors)


def fourth_order(n: int, runs: int) -> Outcome:
    def mise(h: float) -> float:
        bias = 2 * normal.bias(axis, h) - normal.bias(axis, 2**0.5 * h)
        roughness = phi(0, scale=h * np.sqrt([2, 3, 4])) @ [4, -4, 1]
        return float((bias**2 - (phi(axis) + bias) ** 2 / n).sum() * dx + roughness / n)

    def ise(x: np.ndarray) -> float:
        estimate = 2 * jaxkde.pdf(axis, x, h) - jaxkde.pdf(axis, x, 2**0.5 * h)
        return ((np.asarray(estimate) - phi(axis)) ** 2).sum() * dx

    h = optimize.minimize_scalar(mise, bounds=(0.1, 2)).x
    return h, mise(h), np.array([ise(x) for x in rng.normal(size=(runs, n))])


with Study(__doc__) as study:
    sizes, runs = ([100, 400], 50) if study.quick else ([100, 300, 1000, 3000, 10_000], 200)
    # Each with the order of its kernel, and its dimension.
    estimators = {"histogram": (histogram, 1, 1), "fourth-order kernel": (fourth_order, 4, 1)}
    for d in [2] if study.quick else [1, 2, 3, 5]:
        estimators[f"KDE, d = {d}"] = functools.partial(kde, d), 2, d

    rows, (figure, ax) = [], plt.subplots(figsize=(6.5, 4.2))
    for name, (estimator, order, d) in tqdm(estimators.items()):
        widths, exact, errors = map(
            np.array, zip(*(estimator(n, runs) for n in sizes), strict=True)
        )
        mean, error = mean_and_error(errors)
        (fitted, spread), rate = slope(sizes, mean, error), -1 / (2 * order + d)
        theory = slope(sizes, exact)[0], 2 * order * rate, slope(sizes, widths)[0], rate
        rows.append([name, f"{fitted:.3f} ± {spread:.3f}", *(f"{x:.3f}" for x in theory)])
        study.expect(abs(mean - exact) < 4 * error, f"the mean ISE of the {name}")
        (line,) = ax.loglog(sizes, exact / exact[0], label=name)
        ax.loglog(sizes, mean / exact[0], "o", color=line.get_color())
    table(["estimator", "simulated", "exact MISE", "limit", "best bandwidth", "its limit"], rows)
    ax.set(xlabel="n", ylabel="MISE over that at n = 100", title="exact (lines) and simulated")
    ax.legend()
    study.save(figure, "rates")
