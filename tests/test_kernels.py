import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_derivatives, random_covariance
from numpy.testing import assert_allclose
from scipy import integrate, special

from jaxkde import Kernel, fit, logpdf, loo_logpdf, pdf, select_bandwidth

BUILT_IN = ["gaussian", "epanechnikov", "biweight", "triweight", "uniform"]
TRIANGLE = Kernel(lambda r2: 7 * (2 - jnp.sqrt(r2)), support=2.0, name="triangle")
LAPLACE = Kernel(lambda r2: jnp.exp(-jnp.sqrt(r2)), name="laplace")


@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.parametrize(
    "kernel", [*BUILT_IN, TRIANGLE, LAPLACE], ids=lambda k: getattr(k, "name", k)
)
def test_unit_mass_and_variance(kernel, d, rng):
    r, direction = (np.arange(200_000) + 0.5) * 1e-4, rng.normal(size=d)
    points = r[:, None] * direction / np.linalg.norm(direction)
    sphere = 2 * np.pi ** (d / 2) / special.gamma(d / 2) * r ** (d - 1)
    mass = np.asarray(pdf(points, np.zeros((1, d)), 1.0, kernel=kernel)) * sphere * 1e-4
    assert_allclose([mass.sum(), mass @ r**2 / d], 1, rtol=2e-4)


def test_a_compact_kernel_against_its_formula(rng):
    data, w, H = rng.normal(size=(40, 2)), rng.random(40), random_covariance(rng, 2)
    data[0] = 20
    u = (data[:, None] - data) @ np.linalg.inv(np.linalg.cholesky(6 * H)).T
    k = np.maximum(1 - (u**2).sum(-1), 0) * 2 / (np.pi * np.sqrt(np.linalg.det(6 * H)))
    options = {"weights": w, "kernel": "epanechnikov"}
    assert_allclose(logpdf(data, data, H, **options), np.log(k @ w / w.sum()), atol=1e-5)
    others = (k - np.diag(np.diag(k))) @ w / (w.sum() - w)
    assert_allclose(np.exp(loo_logpdf(data, H, **options)), others, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["triweight", LAPLACE], ids=["triweight", "laplace"])
def test_derivatives(kernel, rng, x64):
    def total(data, H, w):
        return logpdf(data[:5], data, H, weights=w, kernel=kernel).sum()  # Points on rows.

    assert_derivatives(
        total, (rng.normal(size=(20, 2)), random_covariance(rng, 2), rng.random(20)), rng, step=1e-5
    )


@pytest.mark.parametrize("kernel", BUILT_IN)
def test_cdf_and_draws(kernel):
    kde, x = fit([0.0], 1.0, kernel=kernel), np.linspace(-6, 6, 120_001)
    integral = integrate.cumulative_trapezoid(np.asarray(kde.pdf(x), float), x, initial=0)
    assert_allclose(kde.cdf(x), integral, atol=5e-5)
    draws = np.asarray(fit(np.zeros((1, 3)), 1.0, kernel=kernel).sample(jax.random.key(0), 50_000))
    assert_allclose(np.cov(draws.T), np.eye(3), atol=0.025)
    # The mean density at its own draws is ∫K², which tells the kernels apart.
    r = x[60_000:]
    along = np.asarray(pdf(r[:, None] * [1, 0, 0], np.zeros((1, 3)), 1.0, kernel=kernel))
    at_draws = pdf(draws, np.zeros((1, 3)), 1.0, kernel=kernel).mean()
    assert_allclose(at_draws, np.trapezoid(4 * np.pi * r**2 * along**2, r), rtol=0.015)


@pytest.mark.slow
def test_selection_uses_the_canonical_ratio(rng):
    data = rng.normal(size=200)
    gaussian, other = (select_bandwidth(data, kernel=k) for k in ("gaussian", "epanechnikov"))
    ratio = (3 / (5 * np.sqrt(5)) * 2 * np.sqrt(np.pi)) ** 0.2
    assert_allclose(other.bandwidth, ratio * gaussian.bandwidth, rtol=1e-5)
    assert_allclose(other.value, gaussian.value, rtol=1e-6)
    own = Kernel(lambda r2: 1 - r2, support=1.0)
    assert_allclose(own.canonical_ratio(1), ratio, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "h"), [(20_000, 0.02), (200_000, 0.4)], ids=["stamp", "fft"])
@pytest.mark.optimised
def test_grid_of_a_compact_kernel(n, h, rng):
    kde = fit(rng.normal(size=(n, 2)), h, kernel="epanechnikov")
    grid = kde.grid(40)
    exact = kde.pdf(np.stack(np.meshgrid(*grid.axes, indexing="ij"), -1))
    assert_allclose(grid.density, exact, atol=1e-3 * exact.max())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit([0.0], 1.0, kernel=TRIANGLE).cdf(0), "triangle kernel does not support cdf"),
        (lambda: fit([0.0], 1.0, kernel=TRIANGLE).sample(jax.random.key(0)), "support sample"),
        (lambda: fit(np.eye(2), 1.0, kernel="uniform").marginal(0), "support marginal"),
        (lambda: fit(np.eye(2), 1.0, kernel="uniform").conditional(0, 0), "support conditional"),
        (lambda: fit([0.0], 1.0, kernel="uniform").band(jax.random.key(0), 0), "support band"),
        (lambda: pdf(0, [0], 1, kernel=Kernel(lambda r2: 1 / (1 + r2))), "no finite variance"),
        (lambda: pdf(0, [0], 1, kernel=Kernel(lambda r2: 1 - r2)), "must be finite and >= 0"),
    ],
)
def test_what_a_kernel_cannot_do(call, message):
    with pytest.raises(ValueError, match=message):
        call()
