"""The FFT engine, against the exact one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bandwidth, random_covariance, widths
from numpy.testing import assert_allclose

from jaxkde import Status, lscv, select_bandwidth
from jaxkde.theory import wand_jones

pytestmark = pytest.mark.optimised
N, METHODS = 10_240, ("fft", "exact")
ALTERNATE = (np.arange(N) % 2)[:, None]
SHAPES = {
    "mixture": lambda x, rng: x * (1 - 0.7 * ALTERNATE) + 2 * ALTERNATE,
    "outlier": lambda x, rng: np.r_[x[1:], 1e6 + x[:1]],
    "cauchy": lambda x, rng: rng.standard_cauchy(x.shape),
    "correlated": lambda x, rng: x @ np.linalg.cholesky(0.999 + 0.001 * np.eye(x.shape[1])).T,
    "distant clusters": lambda x, rng: x + 1000 * ALTERNATE,
    "uniform": lambda x, rng: rng.random(x.shape),
}


@pytest.mark.parametrize("d", [1, *(pytest.param(d, marks=pytest.mark.slow) for d in (2, 3))])
@pytest.mark.parametrize("shape", SHAPES)
def test_auto_agrees_with_exact(shape, d, rng):
    data, w = SHAPES[shape](rng.normal(size=(N, d)), rng), 0.5 + rng.random(N)
    fft = select_bandwidth(data, weights=w)
    exact = select_bandwidth(data, weights=w, method="exact", init=fft.bandwidth)
    assert exact.converged
    assert fft.converged
    wraps = shape in ("cauchy", "distant clusters")  # There two lattices must agree to 1.5%.
    assert_same_bandwidth(
        fft.bandwidth, exact.bandwidth, 0.02 if d == 3 else 0.015 if wraps else 0.005
    )


@pytest.mark.parametrize("d", [1, 2, 3])
def test_lscv_agrees_with_exact(d, rng):
    data, w, H = rng.normal(size=(2000, d)), rng.random(2000), random_covariance(rng, d) / 4
    assert_allclose(lscv(data, H, weights=w, method="fft"), lscv(data, H, weights=w), rtol=2e-5)


def test_lscv_of_data_far_wider_than_the_lattice(rng):
    data = rng.normal(size=(N, 2))
    for h in 0.003, 0.01:
        # False pairs leave a noise of √(2 / kernels in a period) = 2.6% of the i = j part.
        noise = 0.026 / (N * 4 * np.pi * h**2)
        assert_allclose(lscv(data, h, method="fft"), lscv(data, h), rtol=2e-5, atol=noise)


def test_lscv_of_data_within_one_cell(rng):
    data = rng.normal(size=(N, 2))
    assert_allclose(lscv(data, 10.0, method="fft"), lscv(data, 10.0), rtol=1e-4)


@pytest.mark.slow
def test_lscv_gradients_agree_with_exact(rng):
    args = rng.normal(size=(2000, 2)), random_covariance(rng, 2) / 8, 0.5 + rng.random(2000)
    fft, exact = (
        jax.grad(lambda x, H, w, method=method: lscv(x, H, weights=w, method=method), (0, 1, 2))(
            *args
        )
        for method in ("fft", "exact")
    )
    for a, b in zip(fft, exact, strict=True):
        assert np.linalg.norm(a - b) < 0.02 * np.linalg.norm(b)


@pytest.mark.slow
def test_bandwidth_gradients_agree_with_exact(rng):
    args = rng.normal(size=(3000, 2)), 0.5 + rng.random(3000)

    def size(x, w, method):
        return select_bandwidth(x, weights=w, method=method).bandwidth.trace()

    fft, exact = (jax.grad(size, (0, 1))(*args, method) for method in ("fft", "exact"))
    for a, b in zip(fft, exact, strict=True):
        assert np.linalg.norm(a - b) < 0.05 * np.linalg.norm(b)


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 2])
def test_both_engines_deal_alike_with_ties(d, rng):
    x, w = rng.normal(size=(N, d)), np.ones(N)
    visits = np.repeat(x[: N // 5], 5, 0) + 1e-6 * x
    for data in rng.choice(x, N), np.round(2 * x) / 2, visits:
        fft = select_bandwidth(data, weights=w)
        exact = select_bandwidth(data, weights=w, method="exact", init=fft.bandwidth)
        assert fft.converged & exact.converged
        assert_same_bandwidth(fft.bandwidth, exact.bandwidth, 0.05)
        assert_same_bandwidth(fft.bandwidth, (N / 4) ** (-2 / (d + 4)) * np.eye(d), 0.6)
        textbook = select_bandwidth(data, weights=w, criterion="lscv")
        assert textbook.status == Status.FALLBACK
        assert_same_bandwidth(textbook.bandwidth, fft.bandwidth, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 2])
def test_the_plug_in(d, rng):
    x, w = rng.normal(size=(N, d)), np.ones(N)
    for data in x, rng.choice(x, N), np.round(2 * x) / 2:
        fft, exact = (
            select_bandwidth(data, weights=w, criterion="plugin", method=m) for m in METHODS
        )
        assert_same_bandwidth(fft.bandwidth, exact.bandwidth, 0.005)


@pytest.mark.slow
def test_heavy_tails_get_the_exact_bandwidth():
    data = np.exp(2.5 * np.random.default_rng(2).normal(size=(6144, 3)))
    auto, exact = (select_bandwidth(data, method=m) for m in ("auto", "exact"))
    assert auto.converged
    assert_same_bandwidth(auto.bandwidth, exact.bandwidth, 0.02)


@pytest.mark.slow
def test_gradients_of_data_too_wide_for_the_lattice(rng):
    def slope(method):
        def log_det(x):
            return jnp.linalg.slogdet(select_bandwidth(x, method=method).bandwidth)[1]

        return jax.grad(log_det)

    auto, exact, z = jax.jit(slope("auto")), slope("exact"), rng.normal(size=(3072, 2))
    for data in np.exp(2 * z), z + 1000 * ALTERNATE[:3072]:
        # det H goes as the fourth power of the data's scale.
        assert_allclose((data * auto(data)).sum(), 4, rtol=0.05)
        assert np.linalg.norm(auto(data) - exact(data)) < 0.05 * np.linalg.norm(exact(data))


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 2])
def test_continuous_data_do_not_fall_back(d, rng):
    samples = rng.normal(size=(20, N, d))
    assert all(select_bandwidth(x, weights=np.ones(N), criterion="lscv").converged for x in samples)


@pytest.mark.slow
def test_under_jit_and_vmap_with_a_trace(rng):
    x = rng.normal(size=(N, 1))
    data = np.stack([*(shape(x, rng) for shape in SHAPES.values()), rng.choice(x, N), np.nan * x])
    batch = jax.jit(jax.vmap(lambda x: select_bandwidth(x, trace=True, max_steps=100)))(data)
    assert batch.status.tolist() == [Status.CONVERGED] * 7 + [Status.INVALID]
    for lane in range(7):
        assert_same_bandwidth(batch.bandwidth[lane], select_bandwidth(data[lane]).bandwidth, 0.015)
    assert_allclose(batch.trace.bandwidth[:6, -1], batch.bandwidth[:6], rtol=1e-5)


@pytest.mark.slow
def test_ten_million_rows_in_float32(rng):
    data = rng.normal(size=10**7).astype(np.float32)
    single = select_bandwidth(data)
    with jax.enable_x64():
        double = select_bandwidth(data.astype(float))
    assert single.converged
    assert_same_bandwidth(single.bandwidth, double.bandwidth, 0.005)
    assert 0.6 < widths(single.bandwidth, 1.06 * 1e-7**0.2) < 1.4


@pytest.mark.slow
def test_the_default_tends_to_the_best_shape_where_the_anchor_has_another():
    with jax.enable_x64():
        truth, n = wand_jones("E"), 10**6
        samples = np.float32(truth.sample(jax.random.key(0), (8, n)))
        errors = [truth.mise(n, select_bandwidth(x).bandwidth.astype(float)) for x in samples]
        assert np.mean(errors) < 1.015 * truth.mise(n, truth.optimal_bandwidth(n))


def test_fft_refuses_four_columns(rng):
    with pytest.raises(ValueError, match="at most 3 columns"):
        lscv(rng.normal(size=(9, 4)), 1.0, method="fft")
    with pytest.raises(ValueError, match="'auto', 'exact', 'fft'"):
        select_bandwidth([0, 1], method="binned")


@pytest.mark.slow
def test_heavy_tails_are_resolved_beyond_the_size_for_exact_sums(rng):
    """They run along the axes, where a square lattice wraps them onto themselves."""
    data = rng.lognormal(0, 2, (40_000, 2))
    fft = select_bandwidth(data)
    exact = select_bandwidth(data, method="exact", init=fft.bandwidth)
    assert fft.converged
    assert_same_bandwidth(fft.bandwidth, exact.bandwidth, 0.05)
    assert all(select_bandwidth(x).converged for x in rng.pareto(0.7, (3, 40_000, 2)))
