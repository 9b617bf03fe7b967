"""Two routes that are linear in n: `pdf` by FFT, and the search on a subset of the pairs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkde
from jaxkde._engines.exact import Pairs
from jaxkde._engines.folded import Folded
from jaxkde._engines.interface import Rows
from jaxkde._engines.subset import draw_subset, measure_importance
from jaxkde._inputs.sample import read_sample
from jaxkde.theory import NormalMixture

pytestmark = pytest.mark.optimised
N = 8192
THIRDS = (np.arange(N) % 3)[:, None]
SHAPES = {
    "normal": lambda x, rng: x,
    "outliers": lambda x, rng: np.r_[x[2:], 1e6 * x[:2]],
    "cauchy": lambda x, rng: rng.standard_cauchy(x.shape),
    "distant clusters": lambda x, rng: x + 1000 * THIRDS,
    "tied": lambda x, rng: x.round(),
    "sparse": lambda x, rng: 300 * x,
}


def assert_near_exact(kde, points):
    exact = kde.pdf(points, method="exact")
    assert_allclose(kde.pdf(points, method="fft"), exact, atol=1e-3 * np.nanmax(exact), rtol=0)


@pytest.mark.parametrize("d", [1, *(pytest.param(d, marks=pytest.mark.slow) for d in (2, 3))])
@pytest.mark.parametrize("shape", SHAPES)
def test_pdf_by_fft_is_near_the_exact_one(shape, d, rng):
    data = SHAPES[shape](rng.normal(size=(N, d)), rng)
    kde = jaxkde.fit(data, 0.01 * (0.2 * np.eye(d) + 0.8), weights=rng.random(N))
    points = data + 0.1 * rng.normal(size=(N, d))
    points[-2:], points[:3] = data[-2:], np.array([[np.nan], [np.inf], [-1e20]])
    assert_near_exact(kde, points)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"bandwidth": [0.05, 2], "bounds": (0, [np.inf, 1])},
        {"bandwidth": [[0.02, 0.01], [0.01, 0.02]], "bounds": (0, [np.inf, 1])},
        {"bandwidth": 0.1, "kernel": "biweight"},
    ],
    ids=["bounds", "correlated bounds", "biweight"],
)
def test_pdf_by_fft_with_bounds_and_kernels(options, rng):
    data = np.c_[rng.exponential(size=N), rng.random(N)]
    assert_near_exact(jaxkde.fit(data, **options), (data - 0.05).reshape(2, -1, 2))


@pytest.mark.slow
def test_pdf_by_fft_under_transforms(rng):
    x, y = np.float32(rng.normal(size=(2, 2, N)) + 1000 * THIRDS[:, 0])
    y[:, 0], x[1, 0] = -50, np.nan

    def run(method):
        def total(y, x, h):
            return (jaxkde.pdf(y, x, h, method=method) ** 2).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(total, (0, 1, 2)), (0, 0, None)))(y, x, 0.2)

    for fft, exact in zip(*map(jax.tree.leaves, map(run, ("fft", "exact"))), strict=True):
        assert np.linalg.norm(fft[0] - exact[0]) < 0.05 * np.linalg.norm(exact[0])
        assert np.isnan(fft[1]).all()


def test_pdf_refuses_other_methods():
    with pytest.raises(ValueError, match="at most 3 columns"):
        jaxkde.pdf(np.zeros(4), np.zeros((1, 4)), 1.0, method="fft")
    with pytest.raises(ValueError, match="'exact', 'fft'"):
        jaxkde.pdf(0.0, [0.0], 1.0, method="tree")


@pytest.mark.parametrize("bounds", [None, (0, None)], ids=["plain", "bounded"])
def test_a_subset_estimates_the_sums_even_with_very_unequal_weights(bounds, rng):
    sample, _ = read_sample(rng.exponential(size=(N, 4)), None, bounds)

    @jax.jit
    def ratio(w):
        rows, engine = (
            Rows.of(sample.rows.T, w / w.sum(), sample.bounds),
            Folded if bounds else Pairs,
        )
        part, whole = engine(rows, draw_subset(rows.weights, 1024)), engine(rows)
        return part.affinity(jnp.eye(4) / 2) / whole.affinity(jnp.eye(4) / 2)

    # A row's own sum varies by about its mean, so 1,024 of them have an error of 3%.
    assert_allclose(ratio(np.ones(N)), 1, atol=0.1)
    assert_allclose(ratio(np.exp(4 * rng.normal(size=N))), 1, atol=0.01)
    assert_allclose(ratio(1.0 * (np.arange(N) < 1000)), 1, atol=1e-5)


def test_a_subset_favours_dense_rows_and_still_weighs_them_fairly(rng):
    dense = np.arange(N) < N // 10
    x = np.where(dense, 1 + 0.1 * rng.normal(size=(5, N)), rng.normal(size=(5, N)))
    w = np.r_[np.full(N - 1, 1 / (N - 1)), 0].astype(np.float32)

    @jax.jit
    def draw(x, w):
        return draw_subset(w, 1024, measure_importance(Rows.of(x, w, None), jnp.eye(5)))

    rows, weights = jax.device_get(draw(x, w))
    assert dense[rows].mean() > 0.2
    assert_allclose(weights @ dense[rows], 0.1, atol=0.02)
    assert N - 1 not in rows


@pytest.mark.slow
def test_a_search_on_a_subset_finds_a_narrow_component():
    shape, n = (np.eye(5) + 1) / 2, 40_000
    truth = NormalMixture([0.9, 0.1], [np.zeros(5), np.ones(5)], [np.eye(5), 0.04 * shape])
    result = jaxkde.select_bandwidth(truth.sample(jax.random.key(0), n))
    assert result.converged
    assert truth.mise(n, result.bandwidth) < 1.05 * truth.mise(n, truth.optimal_bandwidth(n))
