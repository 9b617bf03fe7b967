import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from helpers import REFERENCE, assert_derivatives, random_covariance, real_data
from numpy.testing import assert_allclose, assert_array_equal

import jaxkde
from jaxkde._numerics.exp import short_exp


def tolerance(dtype):
    return 1e-4 if dtype == np.float32 else 1e-10


@pytest.mark.parametrize("name", REFERENCE)
def test_density_matches_r(name, dtype):
    reference = REFERENCE[name]
    density = jaxkde.pdf(reference["points"], real_data(name), reference["H"])
    assert density.dtype == dtype
    assert_allclose(density, reference["density"], rtol=tolerance(dtype))


# Several tiles each way, an uneven last tile, a lone point, and more coordinates than are unrolled.
@pytest.mark.parametrize(("n", "m", "d"), [(1100, 1030, 2), (600, 1, 3), (40, 7, 19)])
def test_density_matches_oracle(n, m, d, rng, dtype):
    data, points, w = rng.normal(size=(n, d)), 2 * rng.normal(size=(m, d)), rng.random(n)
    H = random_covariance(rng, d)
    expected = oracle.logpdf(points, data, H, w)
    assert_allclose(jaxkde.logpdf(points, data, H, weights=w), expected, atol=tolerance(dtype))
    assert_allclose(
        jaxkde.pdf(points, data, H, weights=w), np.exp(expected), tolerance(dtype), atol=1e-30
    )


@pytest.mark.parametrize("bandwidth", [0.5, [0.5, 2.0]])
def test_scalars_and_vectors_are_standard_deviations(bandwidth, rng):
    data = rng.normal(size=(30, 2))
    expected = oracle.logpdf(data, data, oracle.as_matrix(bandwidth, 2))
    assert_allclose(jaxkde.logpdf(data, data, bandwidth), expected, atol=1e-5)


def test_leave_one_out_matches_oracle(rng, dtype):
    data, w, H = rng.normal(size=(1030, 2)), rng.random(1030), random_covariance(rng, 2)
    data[1], data[2], w[3] = data[0], 50, 1e12  # A copy, an outlier, and a row with all the mass.
    expected = oracle.loo_logpdf(data, H, w)
    assert_allclose(jaxkde.loo_logpdf(data, H, weights=w), expected, rtol=tolerance(dtype))


def test_density_integrates_to_one(rng):
    axis = np.linspace(-9, 9, 91)
    grid = np.stack(np.meshgrid(axis, axis), -1)
    kde = jaxkde.fit(rng.normal(size=(30, 2)), random_covariance(rng, 2), weights=rng.random(30))
    assert_allclose(kde.pdf(grid).sum() * 0.2**2, 1, rtol=1e-5)


def test_row_order_and_absent_rows_change_nothing(rng):
    data, w = rng.normal(size=(30, 2)), rng.random(30)
    order = rng.permutation(33)
    padded = np.vstack([data, [[np.nan, 0], [np.inf, 1], [0, 0]]])[order]
    weights = np.r_[w, 0, 0, 0][order]
    assert_allclose(
        jaxkde.logpdf(data, padded, 0.5, weights=weights),
        jaxkde.logpdf(data, data, 0.5, weights=w),
        rtol=1e-5,
    )
    expected = np.r_[jaxkde.loo_logpdf(data, 0.5, weights=w), 0, 0, 0][order]
    assert_allclose(jaxkde.loo_logpdf(padded, 0.5, weights=weights), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "d"),
    [(jaxkde.pdf, 2), (jaxkde.logpdf, 2), pytest.param(jaxkde.logpdf, 17, marks=pytest.mark.slow)],
)
def test_derivatives(function, d, rng, x64):
    args = 2 * rng.normal(size=(5, d)), rng.normal(size=(30, d)), random_covariance(rng, d)

    def total(points, data, H, w):
        return function(points, data, H, weights=w).sum()

    assert_derivatives(total, (*args, rng.random(30)), rng)


@pytest.mark.slow
def test_leave_one_out_derivatives(rng, x64):
    args = rng.normal(size=(30, 2)), np.array([0.4, 0.7]), rng.random(30)
    assert_derivatives(lambda x, h, w: jaxkde.loo_logpdf(x, h, weights=w).sum(), args, rng)


def test_bandwidth_gradient_survives_distant_clusters(rng):
    data = (rng.normal(size=400) + 1000 * (np.arange(400) % 2)).astype(np.float32)
    exact = data[:, None].astype(float)
    up, down = (oracle.logpdf(exact, exact, np.array([[h**2]])).sum() for h in (0.3001, 0.2999))
    slope = jax.grad(lambda h: jaxkde.logpdf(data, data, h).sum())(0.3)
    assert_allclose(slope, (up - down) / 2e-4, rtol=5e-3)


def test_vmap_matches_a_loop(rng):
    points, data, h = rng.normal(size=(3, 5)), rng.normal(size=(3, 30)), 0.2 + rng.random(3)
    expected = [jaxkde.logpdf(*lane) for lane in zip(points, data, h, strict=True)]
    assert_allclose(jax.vmap(jaxkde.logpdf)(points, data, h), expected, rtol=1e-5)


def test_a_batch_of_estimates_works_only_under_vmap(rng):
    data = rng.normal(size=(3, 30))
    kdes = jax.vmap(lambda x: jaxkde.fit(x, 0.5))(data)
    expected = [jaxkde.pdf(0.0, x, 0.5) for x in data]
    assert_allclose(jax.vmap(lambda kde: kde.pdf(0.0))(kdes), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="under vmap"):
        kdes.pdf(0.0)


@pytest.mark.parametrize(
    ("data", "points", "result"),
    [((4,), (), ()), ((4,), (2, 3), (2, 3)), ((4, 2), (2,), ()), ((4, 1), (5, 3, 1), (5, 3))],
)
def test_shapes(data, points, result):
    assert jaxkde.pdf(np.zeros(points), np.zeros(data), 1.0).shape == result


@pytest.mark.parametrize(
    ("data", "point", "expected"),
    [([0, 1, 3], 0.5, [0.4526, 0, -0.4526]), ([20, 0, 21], 0.0, [0.5, 0, -0.5])],
)
def test_gradient_in_a_zero_weight_is_zero(data, point, expected):
    slope = jax.grad(lambda w: jaxkde.logpdf(point, data, 1.0, weights=w))(jnp.array([1.0, 0, 1]))
    assert_allclose(slope, expected, atol=1e-4)


@pytest.mark.parametrize("point", [100.0, 1e4, 1e7, 1e12])
def test_far_tails(point):
    value, slope = jax.value_and_grad(jaxkde.logpdf)(
        jnp.array([point, point]), [[0, 0], [1, 1]], 0.7
    )
    assert_allclose(value, -((point - 1) ** 2) / 0.49 - np.log(4 * np.pi * 0.49), rtol=1e-5)
    assert_allclose(slope, -(point - 1) / 0.49, rtol=1e-4)


def test_tiny_weights_count_in_the_tails():
    def f(log_w):
        return jaxkde.logpdf(30.0, [0.0, 30.0], 1.0, weights=jnp.exp(jnp.array([0, log_w])))

    assert_allclose(f(-80.0), -80 - np.log(2 * np.pi) / 2, rtol=1e-6)
    assert_allclose(jax.grad(f)(-80.0), 1, rtol=1e-5)


def test_a_density_in_range_whose_terms_are_not(rng):
    data, points = 450 * rng.normal(size=(1000, 11)), 135 * rng.normal(size=(8, 11))
    expected = np.exp(oracle.logpdf(points, data, 450**2 * np.eye(11)))
    assert_allclose(jaxkde.pdf(points, data, 450.0), expected, rtol=1e-4)


def test_a_point_on_a_row_has_a_hessian():
    hessian = jax.hessian(jaxkde.logpdf)(jnp.ones(2), np.ones((1, 2)), 0.5)
    assert_allclose(hessian, -4 * np.eye(2), atol=1e-5)


def test_two_hundred_dimensions(rng):
    data = rng.normal(size=(6, 200))
    points = data + 0.5 * rng.normal(size=data.shape)
    expected = oracle.logpdf(points, data, 1e-4 * np.eye(200))
    assert_allclose(jaxkde.logpdf(points, data, 0.01), expected, rtol=1e-5)


def test_short_exp():
    x = np.linspace(-87, 88, 100_001, dtype=np.float32)
    error = np.abs(np.asarray(short_exp(jnp.asarray(x))) / np.exp(x.astype(float)) - 1)
    assert (error <= (2 + np.abs(x)) * np.finfo(np.float32).eps).all()
    ends = short_exp(jnp.array([-np.inf, -200, 0, 200, np.inf, np.nan]))
    assert_array_equal(ends, [0, 0, 1, np.inf, np.inf, np.nan])
