"""Normal mixtures: against R, against quadrature and simulation, and under JAX's transforms."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import DATA, assert_derivatives, assert_same_bandwidth
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxkde
from jaxkde.theory import NormalMixture, marron_wand, wand_jones

MIXTURES = json.loads((DATA / "mixtures.json").read_text())
FIELDS = "weights", "means", "covariances"
KEY, H = jax.random.key(0), np.array([[0.2, 0.05], [0.05, 0.1]])


def catalogued(name):
    return marron_wand(int(name[2:])) if name.startswith("MW") else wand_jones(name[2:])


@pytest.mark.parametrize("name", [name for name in MIXTURES if name != "3-D"])
def test_catalogue_has_the_published_parameters(name):
    for field in FIELDS:
        actual, expected = getattr(catalogued(name), field), MIXTURES[name][field]
        assert_allclose(actual.ravel(), np.ravel(expected), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize("name", MIXTURES)
def test_errors_match_r(name, dtype):
    entry = MIXTURES[name]
    # Absent components let mixtures of one dimension share their programs.
    parts = [np.resize(entry[f], (9, *np.shape(entry[f])[1:])) for f in FIELDS]
    parts[0][len(entry["weights"]) :] = 0
    truth, rtol = NormalMixture(*parts), 1e-4 if dtype == np.float32 else 1e-10
    assert truth.mise(200, entry["H"]).dtype == dtype
    assert_allclose(truth.ise(entry["data"], entry["H"]), entry["ise"], rtol=rtol)
    assert_allclose(truth.mise(200, entry["H"]), entry["mise"], rtol=rtol)
    assert_allclose(truth.amise(200, entry["H"]), entry["amise"], rtol=rtol)


def test_bias_and_variance_match_quadrature(x64):
    truth, axis = wand_jones("K"), np.linspace(-7, 7, 141)
    nodes = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    f = sum(
        w * stats.multivariate_normal(mu, sigma).pdf(nodes)
        for w, mu, sigma in zip(*jax.tree.leaves(truth), strict=True)
    )
    assert_allclose(truth.pdf(nodes), f, rtol=1e-10)
    some = np.flatnonzero(np.abs(nodes).max(1) < 3)[::97]
    kernel = np.exp(oracle.log_kernel(nodes[some], nodes, H))
    mean, square = kernel @ f / 100, kernel**2 @ f / 100
    bias, variance = truth.bias(nodes, H), truth.variance(nodes, 50, H)
    assert_allclose(bias[some], mean - f[some], rtol=1e-8)
    assert_allclose(variance[some], (square - mean**2) / 50, rtol=1e-8)
    assert_allclose((bias**2 + variance).sum() / 100, truth.mise(50, H), rtol=1e-8)


def test_the_mean_ise_of_draws_is_the_mise():
    truth = wand_jones("D")
    errors = jax.vmap(lambda x: truth.ise(x, H))(truth.sample(KEY, (2000, 30)))
    assert abs(errors.mean() - truth.mise(30, H)) < 4 * errors.std() / np.sqrt(2000)


def test_float32_keeps_its_digits_at_a_small_bandwidth():
    normal, h = marron_wand(1), 0.01
    terms = np.array([1e-10 / h, (1 - 1e-10) / (1 + h**2) ** 0.5, -2 * (1 + h**2 / 2) ** -0.5, 1])
    assert_allclose(normal.mise(10**10, h), terms.sum() / np.sqrt(4 * np.pi), rtol=2e-3)
    assert_allclose(normal.bias(0.0, 1e-4), -1e-8 / 2 * stats.norm.pdf(0), rtol=1e-5)


@pytest.mark.slow
def test_units_and_offsets_change_nothing(rng):
    base, data = marron_wand(8), rng.normal(size=20)
    for unit, offset in (1e-15, 0), (1e15, 0), (60, 1.7e9):
        truth = NormalMixture(base.weights, base.means * unit + offset, base.covariances * unit**2)
        assert_allclose(truth.mise(99, 0.3 * unit) * unit, base.mise(99, 0.3), rtol=1e-4)
        moved = data * unit + offset
        assert_allclose(truth.ise(moved, 0.3 * unit) * unit, base.ise(data, 0.3), rtol=1e-3)
        assert_allclose(truth.pdf(moved) * unit, base.pdf(data), rtol=1e-4)
        assert_allclose(truth.optimal_bandwidth(99) / unit, base.optimal_bandwidth(99), rtol=1e-3)


@pytest.mark.slow
def test_ise_takes_weights_and_the_fft(rng, x64):
    truth, data = marron_wand(6), rng.normal(size=300)
    weighted = truth.ise(np.r_[data, np.nan], 0.2, np.r_[2, np.ones(299), 0], method="fft")
    assert_allclose(weighted, truth.ise(np.r_[data[0], data], 0.2), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["full", "diagonal", "scalar"])
def test_optimal_bandwidth_matches_nelder_mead(structure, x64):
    truth, size = wand_jones("H"), {"full": 3, "diagonal": 2, "scalar": 1}[structure]

    def matrix(p):
        root = np.array([[p[0], 0], [p[2] if size == 3 else 0, p[min(1, size - 1)]]])
        return root @ root.T

    best = optimize.minimize(
        lambda p: float(truth.mise(500, matrix(p))), [0.3] * size, method="Nelder-Mead", tol=1e-9
    )
    assert_same_bandwidth(truth.optimal_bandwidth(500, structure), matrix(best.x), 1e-5)


def test_optimal_bandwidth_is_the_global_minimum():
    """The claw's MISE has two minima, which change places at n = 54."""
    claw, widths = marron_wand(10), jnp.geomspace(0.03, 1, 2000)
    for n in 50, 53, 54, 60:
        best = widths[jax.vmap(claw.mise, (None, 0))(n, widths).argmin()]
        assert_allclose(claw.optimal_bandwidth(n), best, rtol=5e-3)


@pytest.mark.slow
def test_far_clusters_and_a_hundred_dimensions():
    apart = NormalMixture([1, 1], [0, 1e5], [1, 1])
    assert_allclose(apart.optimal_bandwidth(1000), marron_wand(1).optimal_bandwidth(500), rtol=0.01)
    d, h = 100, np.linspace(0.8, 1.6, 8001)
    risk = h**-d / 100 + 0.99 * (1 + h**2) ** (-d / 2) - 2 * (1 + h**2 / 2) ** (-d / 2)
    found = NormalMixture([1], np.zeros((1, d)), np.eye(d)[None]).optimal_bandwidth(100, "scalar")
    assert_allclose(found.diagonal() ** 0.5, h[risk.argmin()], rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["errors", "optimum"])
def test_derivatives(part, rng, x64):
    truth, data = wand_jones("I"), rng.normal(size=(5, 2))

    def total(w, means, scale, data, H, n):
        f = NormalMixture(w, means, scale[:, None, None] * truth.covariances)
        if part == "optimum":
            return f.optimal_bandwidth(n).sum()
        pointwise = f.pdf(data) + f.bias(data, H) + f.variance(data, n, H)
        return pointwise.sum() + f.ise(data, H) + f.mise(n, H) + f.amise(n, H)

    args = truth.weights, truth.means, np.ones(3), data, H, 20.0
    assert_derivatives(total, args, rng, rtol=1e-4)


def test_it_is_a_pytree_whose_bad_lanes_stay_apart():
    batch = jax.vmap(lambda v: NormalMixture([1.0], [0.0], [v]))(jnp.array([1.0, -1.0]))
    risk, slope = jax.vmap(jax.value_and_grad(lambda f: f.mise(100, 0.4)))(batch)
    assert_allclose(risk, [marron_wand(1).mise(100, 0.4), np.nan], rtol=1e-6)
    assert np.isnan(slope.covariances[:, 0]).tolist() == [False, True]
    with pytest.raises(ValueError, match="only under vmap"):
        batch.pdf(0.0)


def test_awkward_points():
    points = [[np.nan, 0], [np.inf, 0], [1e30, -1e30]]
    assert_allclose(wand_jones("b").pdf(points), [np.nan, 0, 0])
    assert_allclose(wand_jones("b").bias(points, 0.3), [np.nan, 0, 0])
    assert marron_wand(2).pdf([]).shape == (0,)
    assert marron_wand(2).sample(KEY, (3, 2)).shape == (3, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NormalMixture([1, 1], [0], [1]), "must have shapes"),
        (lambda: NormalMixture([1], [[0, 0]], [[1, 1]]), "must have shapes"),
        (lambda: NormalMixture([1, -1], [0, 1], [1, 1]), "negative"),
        (lambda: NormalMixture([1], [np.nan], [1]), "means must be finite"),
        (lambda: NormalMixture([1], [0], [0]), "positive definite"),
        (lambda: NormalMixture([1], [[0, 0]], [[[1, 2], [2, 1]]]), "positive definite"),
        (lambda: marron_wand(0), "from 1 to 15"),
        (lambda: wand_jones("M"), "choose from"),
        (lambda: marron_wand(1).mise(0, 0.3), "at least 1"),
        (lambda: marron_wand(1).mise(10, -0.3), "positive"),
        (lambda: marron_wand(1).ise(np.ones((5, 2)), 0.3), "2 column"),
        (lambda: marron_wand(1).optimal_bandwidth(10, "round"), "choose from"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.slow
def test_ise_serves_as_a_criterion(rng):
    truth, data = marron_wand(1), rng.normal(size=100)
    best = optimize.minimize_scalar(lambda h: float(truth.ise(data, h)), bounds=(0.1, 1))
    assert_allclose(jaxkde.select_bandwidth(data, criterion=truth.ise).bandwidth, best.x, rtol=0.01)
