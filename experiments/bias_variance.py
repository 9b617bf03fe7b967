"""Integrated squared bias and variance against h, for 100 draws from a bimodal density."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from study import Study, mean_and_error, table
from tqdm import tqdm

import jaxkde

truth, n = jaxkde.theory.marron_wand(6), 100
axis, dx = np.linspace(-10, 10, 801, retstep=True)
f = np.asarray(truth.pdf(axis))
estimates = jax.jit(jax.vmap(lambda x, h: jaxkde.pdf(axis, x, h), (0, None)))


def simulated(samples: jax.Array, h: float) -> list[float]:
    runs = np.asarray(estimates(samples, h), float)
    variance = runs.var(0, ddof=1).sum() * dx
    # The mean of the runs has a variance of its own, which would pass for bias.
    return [((runs.mean(0) - f) ** 2).sum() * dx - variance / len(runs), variance]


def exact(h: float) -> list[float]:
    return [(truth.bias(axis, h) ** 2).sum() * dx, truth.variance(axis, n, h).sum() * dx]


def asymptotic(h: float) -> list[float]:
    variance = 1 / (2 * np.sqrt(np.pi) * n * h)
    return [truth.amise(n, h) - variance, variance]


with Study(__doc__) as study:
    batches = truth.sample(jax.random.key(0), (20, 20 if study.quick else 500, n))
    best = float(truth.optimal_bandwidth(n))
    widths = best * 2.0 ** np.linspace(-2, 2, 13)
    runs = [np.transpose([simulated(x, h) for x in batches]) for h in tqdm(widths)]
    mean, error = mean_and_error(runs)
    theory, limit = np.array([exact(h) for h in widths]), np.array([asymptotic(h) for h in widths])
    study.expect(abs(mean - theory) < 4 * error, "the simulated bias and variance")
    rows = [
        [name, f"{widths[i]:.3f}", *(f"{1e3 * x[i, k]:.3g}" for x in (mean, theory, limit))]
        for k, name in enumerate(["squared bias", "variance"])
        for i in (0, 6, 12)
    ]
    table(["integral, × 1,000", "h", "Monte Carlo", "exact", "asymptotic"], rows)

    figure, (ax, *panels) = plt.subplots(1, 4, figsize=(13, 3))
    for k, name in enumerate(["squared bias", "variance"]):
        ax.loglog(widths, theory[:, k], f"C{k}", label=name)
        ax.loglog(widths, mean[:, k], f"C{k}.", widths, limit[:, k], f"C{k}:")
    ax.set(xlabel="h", title="exact, simulated (·), asymptotic (┈)")
    ax.legend()
    for ax, h, name in zip(panels, widths[::6], ["under", "well", "over"], strict=True):
        jaxkde.plot.density(jaxkde.fit(batches[0, 0], h), ax, band=False, limits=(-4, 4))
        ax.plot(axis, f, "k", lw=1)
        ax.set(title=f"{name}-smoothed, h = {h:.2f}", xlim=(-4, 4), ylim=(-0.03, 0.55))
    study.save(figure, "bias_variance")
