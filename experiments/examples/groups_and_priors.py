"""Earthquake depths: a density for each band of latitude in one `vmap`, and one as a numpyro prior.

Usage: python experiments/examples/groups_and_priors.py [picture.png]
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
from numpyro import distributions
from numpyro.infer import MCMC, NUTS

import jaxkde

latitude, _, depth = jaxkde.datasets.quakes().T
edges, axis = [-40, -27, -22, -17, -10], np.linspace(0, 750, 376)
groups = [depth[np.digitize(latitude, edges) == k] for k in range(1, len(edges))]

# Pad the groups to one length. A row of weight 0 is absent, whatever it holds.
padded = np.full((len(groups), max(map(len, groups))), np.nan)
for row, group in zip(padded, groups, strict=True):
    row[: len(group)] = group
kdes = jax.vmap(lambda x, w: jaxkde.fit(x, weights=w, bounds=(0, np.inf)))(
    padded, ~np.isnan(padded)
)
densities = jax.vmap(lambda kde: kde.pdf(axis))(kdes)
print(kdes.selection, f"rows: {[len(g) for g in groups]}", f"h: {kdes.bandwidth} km", sep="\n")


class Fitted(distributions.Distribution):
    support = distributions.constraints.positive
    pytree_data_fields = ("kde",)

    def __init__(self, kde: jaxkde.KDE) -> None:
        self.kde = kde
        super().__init__()

    def log_prob(self, value: jax.Array) -> jax.Array:
        return self.kde.logpdf(value)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...] = ()) -> jax.Array:
        return self.kde.sample(key, sample_shape)


prior, reading, error = jax.tree.map(lambda x: x[2], kdes), 480.0, 70.0


def model() -> None:
    """A new earthquake in the third band, whose depth has been read only roughly."""
    true_depth = numpyro.sample("depth", Fitted(prior))
    numpyro.sample("reading", distributions.Normal(true_depth, error), obs=reading)


start = numpyro.infer.init_to_value(values={"depth": reading})
mcmc = MCMC(NUTS(model, init_strategy=start), num_warmup=500, num_samples=8000, progress_bar=False)
mcmc.run(jax.random.key(0))
draws = np.asarray(mcmc.get_samples()["depth"])
posterior = densities[2] * np.exp(-(((axis - reading) / error) ** 2) / 2)
posterior /= np.trapezoid(posterior, axis)
exact = np.trapezoid(axis * posterior, axis)
noise = draws.std() / numpyro.diagnostics.effective_sample_size(draws[None]) ** 0.5
print(f"posterior mean: {draws.mean():.1f} ± {noise:.1f} km by NUTS, {exact:.1f} by quadrature")
assert abs(draws.mean() - exact) < 4 * noise

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.5), layout="constrained")
for south, north, group, density in zip(edges, edges[1:], groups, densities, strict=False):
    left.plot(axis, density, label=f"{-north}° to {-south}° S, {len(group)} rows")
jaxkde.plot.density(prior, right, color="C2", label="prior")
right.hist(draws, 60, density=True, color="0.8", label="NUTS")
right.plot(axis, posterior, "k", lw=1, label="quadrature")
for ax in left, right:
    ax.set(xlabel="depth (km)", ylabel="density")
    ax.legend()
figure.savefig(sys.argv[1] if len(sys.argv) > 1 else "groups_and_priors.png", dpi=90)
