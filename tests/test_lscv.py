import jax
import numpy as np
import optax
import oracle
import pytest
from helpers import (
    REFERENCE,
    assert_derivatives,
    assert_same_bandwidth,
    random_covariance,
    real_data,
)
from numpy.testing import assert_allclose

import jaxkde


@pytest.mark.parametrize("name", REFERENCE)
def test_lscv_matches_reference(name, dtype):
    for H, expected in REFERENCE[name]["lscv"]:
        value = jaxkde.lscv(real_data(name), H)
        assert_allclose(value, expected, rtol=1e-4 if dtype == np.float32 else 1e-10)


@pytest.mark.parametrize(("n", "d"), [(2, 1), (1300, 2), (40, 19)])
def test_weighted_lscv_matches_oracle(n, d, rng, x64):
    data, w, H = rng.normal(size=(n, d)), rng.random(n), random_covariance(rng, d)
    assert_allclose(jaxkde.lscv(data, H, weights=w), oracle.lscv(data, H, w), rtol=1e-10)


def test_one_heavy_weight_does_not_cancel(rng):
    data, w = rng.normal(size=(20, 1)), np.r_[1e9, np.ones(19)]
    assert_allclose(jaxkde.lscv(data, 0.5, weights=w), oracle.lscv(data, np.eye(1) / 4, w), 1e-4)


@pytest.mark.parametrize(("n", "d"), [(300, 2), pytest.param(30, 17, marks=pytest.mark.slow)])
def test_derivatives(n, d, rng, x64):
    args = rng.normal(size=(n, d)), 5 * random_covariance(rng, d), rng.random(n)
    assert_derivatives(lambda x, H, w: jaxkde.lscv(x, H, weights=w), args, rng)


@pytest.mark.parametrize("shape", [(), (3,), (3, 3)])
def test_params_round_trip(shape, rng, x64):
    params = rng.normal(size=shape)
    params = np.tril(params) if len(shape) == 2 else params
    assert_allclose(jaxkde.to_params(jaxkde.from_params(params)), params, atol=1e-12)


def test_units_only_shift_the_diagonal_params(rng, x64):
    H, units = random_covariance(rng, 3), np.array([1e-6, 1, 1e9])
    shift = jaxkde.to_params(H * np.outer(units, units)) - jaxkde.to_params(H)
    assert_allclose(shift, np.diag(np.log(units)), atol=1e-12)


def descend_on_the_loss(data, start):
    optimizer, params = optax.adam(0.05), jaxkde.to_params(start)
    slope = jax.jit(jax.grad(lambda p: jaxkde.lscv_loss(data, jaxkde.from_params(p))))
    state = optimizer.init(params)
    for _ in range(300):
        updates, state = optimizer.update(slope(params), state)
        params = optax.apply_updates(params, updates)
    return jaxkde.from_params(params)


def test_a_users_own_loop_finds_the_minimum():
    data = real_data("faithful")
    H = descend_on_the_loss(data, np.cov(data.T) / 5)
    assert_same_bandwidth(H, REFERENCE["faithful"]["minima"]["full"], 0.01)


@pytest.mark.slow
def test_a_users_own_loop_moves_where_lscv_is_tiny(rng):
    data = 10 * rng.normal(size=(500, 10))
    assert abs(jaxkde.lscv(data, 12.0)) < 1e-15
    expected = jaxkde.select_bandwidth(data, criterion="lscv", structure="diagonal", guard=False)
    h = descend_on_the_loss(data, np.full(10, 12.0))
    assert_same_bandwidth(np.diag(h**2), expected.bandwidth, 0.01)


def test_the_loss_increases_with_lscv_and_has_no_units(rng):
    data, w, widths = rng.normal(size=(100, 2)), rng.random(100), np.geomspace(0.01, 10, 12)
    values = [oracle.lscv(data, h**2 * np.eye(2), w) for h in widths]
    assert min(values) < 0 < max(values)
    losses = [jaxkde.lscv_loss(data, [h, h], weights=w) for h in widths]
    assert np.argsort(losses).tolist() == np.argsort(values).tolist()
    units = np.array([1e-12, 1e15])
    scaled = [jaxkde.lscv_loss(data * units, h * units, weights=w) for h in widths]
    assert_allclose(scaled, losses, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.optimised
def test_the_loss_is_in_range_in_many_dimensions(rng):
    data = 1000 * rng.normal(size=(50, 200))
    for h in 100.0, 1000.0, 3000.0:
        value, slope = jax.value_and_grad(jaxkde.lscv_loss, 1)(data, h)
        assert np.isfinite([value, slope]).all()
    assert jax.grad(jaxkde.lscv_loss, 1)(data, 100.0) * 100 < -1
