import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_derivatives
from numpy.testing import assert_allclose

import jaxkde
from jaxkde import Status, select_bandwidth


def test_the_default_bandwidths_gradient_matches_a_difference(rng, x64):
    data, direction = rng.normal(size=(2, 64))
    run = jax.jit(jax.value_and_grad(lambda x: select_bandwidth(x).bandwidth))
    h, slope = run(data)
    difference = (run(data + 1e-4 * direction)[0] - run(data - 1e-4 * direction)[0]) / 2e-4
    assert_allclose(slope @ direction, difference, rtol=2e-3)
    # A shift leaves the bandwidth as it is, and a stretch stretches it.
    assert_allclose([slope.sum(), slope @ data], [0, h], atol=1e-3 * h)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"guard": False},
        {"criterion": "plugin", "structure": "diagonal"},
        {"criterion": "normal"},
        {"criterion": "normal", "structure": "diagonal"},
    ],
    ids=str,
)
def test_derivatives_of_the_bandwidth_and_the_value(options, rng, x64):
    data = rng.normal(size=(60, 2))
    data[0] = 15  # So that the robust scale has something to pull in.

    def summary(data, w):
        result = select_bandwidth(data, weights=w, **options)
        return result.bandwidth.sum() + result.value

    assert_derivatives(summary, (data, 0.5 + rng.random(60)), rng, step=1e-3, rtol=2e-3)


@pytest.mark.slow
def test_gradient_of_a_whole_fit_on_each_route(rng, x64):
    """One lane is continuous, one has copies, one rests on the floor, and one is invalid."""
    base = rng.normal(size=(4, 80, 2))
    base[1], base[2, :, 0], base[3, :, 0] = base[1, rng.integers(40, size=80)], base[2, :, 0] > 0, 1
    w = np.r_[0.5 + rng.random(78), 0, 0]
    base[:, -1] = np.nan
    tilt = rng.normal(size=80)

    def loss(t, data):
        kde = jaxkde.fit(data + t[0] * jnp.nan_to_num(data), weights=w * jnp.exp(t[1] * tilt))
        return kde.logpdf(jnp.array([0.3, 0.2])), kde.selection.status

    run = jax.jit(lambda t: jax.vmap(jax.value_and_grad(loss, has_aux=True), (None, 0))(t, base))
    (_, status), slope = run(np.zeros(2))
    assert status.tolist() == [Status.CONVERGED] * 3 + [Status.INVALID]
    differences = np.transpose([(run(e)[0][0] - run(-e)[0][0]) / 2e-4 for e in 1e-4 * np.eye(2)])
    assert np.isfinite(differences[:3]).all()
    assert_allclose(slope, differences, rtol=1e-3)


@pytest.mark.slow
def test_gradient_is_right_in_any_units_and_finite_beside_absent_rows(rng):
    data, w = np.r_[rng.normal(size=99), np.nan], np.r_[np.ones(99), 0]
    slope = jax.jit(jax.grad(lambda x, w: select_bandwidth(x, weights=w).bandwidth, (0, 1)))
    in_data, in_weights = slope(data, w)
    assert in_data[-1] == in_weights[-1] == 0
    # The bandwidth is homogeneous of degree 1 in the data.
    assert_allclose(in_data[:-1] @ data[:-1], select_bandwidth(data[:-1]).bandwidth, rtol=1e-3)
    for unit in 1e-15, 1e15:
        assert_allclose(slope(unit * data, w)[0], in_data, atol=1e-3 * np.abs(in_data).max())
    for bad in np.r_[np.inf, data[1:]], np.ones(100):
        assert all(np.isnan(part[:-1]).all() for part in slope(bad, w))


@pytest.mark.slow
def test_gradient_after_a_fallback_is_the_defaults(rng):
    data = np.repeat(rng.normal(size=20), 5)

    def slope(criterion):
        def bandwidth(x):
            result = select_bandwidth(x, criterion=criterion)
            return result.bandwidth, result.status

        return jax.jit(jax.grad(bandwidth, has_aux=True))(data)

    (fallen, status), (default, _) = slope("lscv"), slope("auto")
    assert status == Status.FALLBACK
    assert_allclose(fallen, default, atol=1e-3 * np.abs(default).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("d", "options"),
    [
        (16, {"structure": "scalar"}),
        (4, {"floor": 0.05}),
        (4, {"floor": 0.05, "structure": "diagonal"}),
    ],
    ids=str,
)
def test_a_dead_unit_does_not_end_a_training_run(d, options, rng):
    def size(inputs):
        activations = jax.nn.relu(inputs).at[:, 3].set(0)
        H = select_bandwidth(activations, **options).bandwidth
        return jnp.linalg.slogdet(H)[1], H

    slope, H = jax.jit(jax.grad(size, has_aux=True))(rng.normal(size=(256, d)))
    assert ((np.diag(H) ** 0.5 >= 0.05) & (np.diag(H) < 1)).all()
    assert np.isfinite(slope).all()
    assert np.abs(slope).max() > 0
