"""The ECDF's largest error falls as n^(-1/2), and the DKW band holds the true CDF."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.stats import norm
from scipy.stats import kstwo
from study import Study, mean_and_error, slope, table
from tqdm import tqdm

import jaxkde

rng = np.random.default_rng(0)


def covers(x: jax.Array) -> jax.Array:
    """The band is a step function, so the CDF can leave it only at a row or just before one."""
    points = jax.numpy.concatenate([x, x - 1e-6])
    band, truth = jaxkde.ecdf_band(points, x), norm.cdf(points)
    return ((band.lower <= truth) & (truth <= band.upper)).all()


with Study(__doc__) as study:
    sizes = 10 ** np.arange(1, 4 if study.quick else 6)
    largest = jax.vmap(lambda x: jaxkde.dkw_test(x, norm.cdf).statistic)
    mean, error = mean_and_error([largest(rng.normal(size=(200, n))) for n in tqdm(sizes)])
    exact = np.array([kstwo(n).expect(epsabs=1e-6, ub=min(1, 4 / n**0.5)) for n in sizes])
    fitted, spread = slope(sizes, mean, error)
    row = f"{fitted:.3f} ± {spread:.3f}", f"{slope(sizes, exact)[0]:.3f}", -0.5
    table(["simulated slope", "slope of the exact mean", "limit"], [row])
    study.expect(abs(mean - exact) < 4 * error, "the mean of the largest error")

    figure, (first, *panels) = plt.subplots(1, 5, figsize=(13, 2.8))
    first.loglog(sizes, mean, "o", label="simulated")
    first.loglog(sizes, np.sqrt(np.pi / 2 / sizes) * np.log(2), "k", lw=1, label="limit")
    first.set(xlabel="n", ylabel="mean of sup |F̂ − F|")
    first.legend()
    rows, axis = [], np.linspace(-3, 3, 200)
    for n, ax in zip(tqdm([10, 50, 100, 500]), panels, strict=True):
        samples = rng.normal(size=(500 if study.quick else 20_000, n))
        share, error = mean_and_error(jax.jit(jax.vmap(covers))(samples))
        exact = kstwo.cdf(np.sqrt(np.log(2 / 0.05) / (2 * n)), n)
        rows.append([n, f"{share:.2%} ± {error:.2%}", f"{exact:.2%}"])
        study.expect(abs(share - exact) < 4 * error, f"the coverage at n = {n}")
        jaxkde.plot.ecdf(samples[0], ax).plot(axis, norm.cdf(axis), "k", lw=1)
        ax.set(title=f"n = {n}", ylabel="")
    table(["n", "coverage of the 95% band", "exact"], rows)
    study.save(figure, "glivenko_cantelli")
