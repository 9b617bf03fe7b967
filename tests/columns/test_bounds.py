import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import assert_derivatives, assert_same_bandwidth
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, optimize, stats

from jaxkde import Status, fit, loo_logpdf, lscv, pdf, select_bandwidth

KEY = jax.random.key(0)
BOX = np.array([0.0, 0.0]), np.array([1.0, 2.0])
CORRELATED = np.array([[1, 0.8], [0.8, 1]])


def folded_kernel(points, data, H, high=BOX[1], turns=12):
    """The sum over images, for a box from 0 to `high`."""
    d = len(H)
    return sum(
        np.exp(oracle.log_kernel(points * signs + 2 * high * shifts, data, H))
        for signs in itertools.product([1, -1], repeat=d)
        for shifts in itertools.product(range(-turns, turns + 1), repeat=d)
    )


def quadrature(order=40):
    t, weights = np.polynomial.legendre.leggauss(order)
    points = np.stack(np.meshgrid((t + 1) / 2, t + 1), -1).reshape(-1, 2)
    return points, np.outer(weights, weights).ravel() / 2


@pytest.mark.parametrize("shape", [np.eye(2), CORRELATED], ids=["diagonal", "correlated"])
@pytest.mark.parametrize("h", [0.1, 0.33, 0.5, 3.0])
def test_density_and_lscv_match_the_sum_over_images(h, shape, rng):
    data, w, H = (
        np.r_[rng.random((9, 2)) * BOX[1], [[0, 0]]],
        rng.dirichlet(np.ones(10)),
        h**2 * shape,
    )
    (points, area), kde = quadrature(), fit(data, H, weights=w, bounds=BOX)
    expected = folded_kernel(points, data, H) @ w
    assert_allclose(kde.logpdf(points), np.log(expected), rtol=1e-4, atol=1e-4)
    assert_allclose(kde.pdf(points) @ area, 1, rtol=1e-4)
    assert_array_equal(kde.pdf([[-1e-6, 1], [0.5, 2.001]]), 0)
    others = (folded_kernel(data, data, H) * (1 - np.eye(10))) @ w
    assert_allclose(
        loo_logpdf(data, H, weights=w, bounds=BOX), np.log(others / (1 - w)), 1e-4, 1e-4
    )
    criterion = expected**2 @ area - 2 * others @ w / (1 - w @ w)
    assert_allclose(lscv(data, H, weights=w, bounds=BOX), criterion, rtol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["gaussian", "epanechnikov"])
@pytest.mark.parametrize("bounds", [(0, 1), (0, np.inf), (-np.inf, 1)], ids=str)
@pytest.mark.optimised
def test_one_column_agrees_with_itself(bounds, kernel, rng):
    data, x = rng.beta(1, 3, 30), np.linspace(max(bounds[0], -15), min(bounds[1], 15), 30_001)
    for h in 0.05, 2.0:
        kde = fit(data, h, kernel=kernel, bounds=bounds)
        integral = integrate.cumulative_trapezoid(np.asarray(kde.pdf(x), float), x, initial=0)
        assert_allclose(kde.cdf(x), integral, atol=1e-4)
        assert_allclose(kde.sf(x), 1 - integral, atol=1e-4)
        assert_allclose(kde.cdf(kde.quantile([0.01, 0.5, 0.99])), [0.01, 0.5, 0.99], atol=1e-5)
        draws = np.asarray(kde.sample(KEY, 5000))
        assert bounds[0] <= draws.min() <= draws.max() <= bounds[1]
        assert stats.kstest(draws, kde.cdf).pvalue > 1e-4
    assert_array_equal(kde.cdf(np.add(bounds, [-1, 1])), [0, 1])


def test_the_edge_is_not_halved(rng):
    assert_allclose(pdf([0, 1], rng.random(20_000), 0.1, bounds=(0, 1)), 1, atol=0.06)
    assert_array_equal(fit([0.5], 1.0, bounds=(0, 1)).quantile([0, 1]), [0, 1])


@pytest.mark.slow
def test_many_bounded_columns(rng):
    data = rng.random((50, 12))
    assert_allclose(pdf(data, data, 5.0, bounds=(0, 1)), 1, rtol=1e-4)
    with pytest.raises(ValueError, match="mirror images"):
        fit(data, 5.0, bounds=(0, 1), kernel="uniform")


@pytest.mark.slow
@pytest.mark.parametrize(
    "bandwidth", [0.005, 0.1, [0.05, 3.0], 0.01 * CORRELATED, 1e-5 * CORRELATED], ids=range(5)
)
@pytest.mark.optimised
def test_grid(bandwidth, rng):
    kde = fit(rng.beta(1, 2, (20_000, 2)) * BOX[1], bandwidth, bounds=BOX)
    for limits in None, (-0.26, 1):
        grid = kde.grid(41, limits)
        exact = kde.pdf(np.stack(np.meshgrid(*grid.axes, indexing="ij"), -1))
        assert_allclose(grid.density, exact, atol=1e-3 * exact.max())
    assert kde.grid(41).axes[0][0] == 0


@pytest.mark.slow
def test_marginal_and_conditional(rng):
    data, x = rng.random((20, 2)) * BOX[1], np.linspace(0, 2, 2001)
    line = np.c_[np.full_like(x, 0.1), x]
    for bandwidth in 0.2 * CORRELATED, [0.2, 0.3], [0.6, 0.3]:
        kde = fit(data, bandwidth, bounds=BOX)
        marginal = kde.marginal(0).pdf(0.1)
        assert_allclose(marginal, np.trapezoid(kde.pdf(line), x), rtol=1e-4)
        if np.ndim(bandwidth) == 1:
            assert_allclose(kde.conditional(0, 0.1).pdf(x), kde.pdf(line) / marginal, rtol=1e-4)
    with pytest.raises(ValueError, match="within any bounds"):
        kde.conditional(0, -1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "bandwidth", [np.array([0.2, 0.9]), 0.1 * CORRELATED], ids=["vector", "matrix"]
)
def test_derivatives(bandwidth, rng, x64):
    def total(data, bandwidth, high):
        kde = fit(data, bandwidth, bounds=(0, high))
        return kde.logpdf(data[:2]).sum() + kde.marginal(0).quantile(0.3)

    assert_derivatives(total, (0.1 + 0.8 * rng.random((10, 2)), bandwidth, BOX[1]), rng, step=1e-5)


def test_bad_bounds():
    for bounds, message in [
        ((0, 1), "1 of the 2 rows"),
        ((3, 0), "low < high"),
        ((0, np.nan), "None for an open side"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit([0.5, 2], 1.0, bounds=bounds)
    lanes = jax.vmap(lambda high: pdf(0.5, [0.5, 2], 1.0, bounds=(0, high)))(np.r_[1.0, 3])
    assert_array_equal(np.isnan(lanes), [True, False])
    assert pdf(0.1, np.float32([0, 0.1]), 1.0, bounds=(0, 0.1)) > 0  # float32(0.1) > 0.1
    assert_allclose(pdf(1.7e9, [1.7e9 + 1], 9.0, bounds=(1.7e9, 1.7e9 + 2)), 0.5, rtol=1e-5)


@pytest.mark.slow
def test_selection_minimises_the_bounded_criterion(rng):
    data = rng.exponential(size=200)
    best = optimize.minimize_scalar(
        lambda h: float(lscv(data, h, bounds=(0, np.inf))),
        bounds=(0.03, 0.6),
        options={"xatol": 1e-4},
    )
    result = select_bandwidth(data, bounds=(0, np.inf), criterion="lscv")
    assert result.converged
    assert_allclose(result.bandwidth, best.x, rtol=0.01)


@pytest.mark.slow
def test_uniform_data_reach_the_cap():
    result = select_bandwidth((np.arange(200) + 0.5) / 100, bounds=(0, 2))
    assert (result.status, result.bandwidth) == (Status.CONVERGED, 2)


@pytest.mark.slow
def test_lscv_by_fft_agrees_with_exact(rng):
    data = rng.beta(1, 2, (2000, 2)) * BOX[1]
    for bounds in BOX, (0, np.inf), (-np.inf, BOX[1]):
        for h in [0.02, 0.1], [1.0, 0.1]:
            fft, exact = (lscv(data, h, bounds=bounds, method=m) for m in ("fft", "exact"))
            assert_allclose(fft, exact, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
def test_a_large_uniform_sample_gets_a_wide_bandwidth(rng):
    result = select_bandwidth(rng.random((100_000, 2)), bounds=(0, 1))
    assert result.converged
    assert np.linalg.det(result.bandwidth) > 0.03**4


@pytest.mark.slow
def test_tied_and_perfectly_flat_data_get_a_wide_bandwidth():
    result = select_bandwidth(np.repeat(np.arange(10) + 0.5, 20), bounds=(0, 10))
    assert result.converged
    assert 1 < result.bandwidth <= 10


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["auto", "lscv", "plugin"])
@pytest.mark.parametrize("d", [1, 3])
def test_both_engines_select_alike(d, criterion, rng):
    free = rng.multivariate_normal([0, 0], CORRELATED, 1500)
    data = np.c_[rng.beta(1, 2, 1500), free][:, :d]
    options = {
        "bounds": ([0, -np.inf, -np.inf][:d], [1, np.inf, np.inf][:d]),
        "criterion": criterion,
    }
    exact, fft = (select_bandwidth(data, method=m, **options) for m in ("exact", "fft"))
    assert exact.converged & fft.converged
    assert_same_bandwidth(fft.bandwidth, exact.bandwidth, 0.02)
    assert not exact.bandwidth[0, 1:].any()
    assert d == 1 or exact.bandwidth[1, 2] > 0


@pytest.mark.slow
def test_distant_bounds_change_no_selection(rng):
    data = rng.normal(size=(300, 2)) * [1, 3] + 500
    for criterion in "auto", "lscv", "plugin":
        free = select_bandwidth(data, criterion=criterion, structure="diagonal")
        walled = select_bandwidth(data, criterion=criterion, bounds=(0, np.inf))
        assert_same_bandwidth(walled.bandwidth, free.bandwidth, 2e-3)


@pytest.mark.slow
def test_gradient_of_a_bounded_selection(rng, x64):
    lanes = np.stack(
        [rng.beta(1, 3, 100), (np.arange(100) + 0.5) / 100, rng.choice(rng.beta(1, 3, 40), 100)]
    )

    def bandwidth(scale, data):
        result = select_bandwidth(scale * data, bounds=(0, scale))
        return result.bandwidth, result

    slope, result = jax.jit(jax.vmap(jax.grad(bandwidth, has_aux=True), (None, 0)))(
        1.0, jnp.array(lanes)
    )
    assert result.status.tolist() == [Status.CONVERGED] * 3
    assert_allclose(slope, result.bandwidth, rtol=1e-5)  # It is homogeneous of degree 1.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("truth", "bounds"),
    [(stats.expon(), (0, np.inf)), (stats.uniform(), (0, 1))],
    ids=["exponential", "uniform"],
)
def test_bounds_cut_the_error_to_a_quarter(truth, bounds, rng):
    x = np.arange(-1, min(bounds[1] + 1, 12), 0.002) + 0.001
    errors = [
        [((fit(data, bounds=b).pdf(x) - truth.pdf(x)) ** 2).sum() for b in (bounds, None)]
        for data in truth.rvs((100, 1000), random_state=rng)
    ]
    bounded, free = np.mean(errors, 0)
    assert bounded <= free / 4
