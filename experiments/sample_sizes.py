"""Silverman's table: the n for a relative mean squared error of 0.1 at a standard normal's mode."""

import math

import jax
import matplotlib.pyplot as plt
import numpy as np
from study import Study, table
from tqdm import tqdm

import jaxkde

jax.config.update("jax_enable_x64", True)
PUBLISHED = [4, 19, 67, 223, 768, 2790, 10_700, 43_700, 187_000, 842_000]


def least_n(d: int) -> int:
    normal, mode = jaxkde.theory.NormalMixture([1], np.zeros((1, d)), np.eye(d)[None]), np.zeros(d)

    def needed(h: jax.Array) -> jax.Array:
        room = 0.1 * normal.pdf(mode) ** 2 - normal.bias(mode, h) ** 2
        return jax.numpy.where(room > 0, normal.variance(mode, 1, h) / room, np.inf)

    return math.ceil(jax.jit(jax.vmap(needed))(np.geomspace(0.1, 1.5, 5000)).min())


with Study(__doc__) as study:
    dimensions = np.array([1, 10] if study.quick else range(1, 11))
    computed, published = [least_n(d) for d in tqdm(dimensions)], np.take(PUBLISHED, dimensions - 1)
    rows = {"computed": computed, "Silverman": published}
    table(["d", *dimensions], ([name, *(f"{n:,}" for n in row)] for name, row in rows.items()))
    study.expect([float(f"{n:.3g}") for n in computed] == published, "the table, to three figures")

    figure, ax = plt.subplots(figsize=(5, 3))
    ax.semilogy(dimensions, published, "k", lw=1, label="Silverman")
    ax.semilogy(dimensions, computed, "o", label="computed")
    ax.set(xlabel="dimension", ylabel="rows needed")
    ax.legend()
    study.save(figure, "sample_sizes")
