"""What eager searches compile, and what batches of them hold in memory."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bandwidth

import jaxkde


def test_another_descent_compiles_nothing_else(rng, compiled):
    data = rng.normal(size=100)
    jaxkde.fit(data)
    compiled()
    jaxkde.fit(data, max_steps=778)
    assert compiled() == ["jit(_descend)"]


def test_an_eager_gradient_reuses_the_search_and_matches_jit(rng, compiled):
    data = np.float32(rng.normal(size=100).round(1))

    def bandwidth(x):
        # An unusual max_steps, so that no other test has compiled this descent.
        return jaxkde.select_bandwidth(x, max_steps=779).bandwidth

    bandwidth(data)
    assert "jit(_descend)" in compiled()
    slope = jax.grad(bandwidth)(data)
    assert not {"jit(_describe)", "jit(_descend)", "jit(_conclude)"} & set(compiled())
    assert_same_bandwidth(slope @ data, bandwidth(data), 2e-3)  # It scales with the data.
    h, pull_back = jax.vjp(bandwidth, data)
    np.testing.assert_allclose(jax.jit(pull_back)(h / h)[0], slope, atol=1e-5)


@pytest.mark.slow
def test_a_thousand_selections_fit_in_four_gigabytes():
    """At this size they go by FFT, and exact sums are compiled beside it."""
    batch = jax.jit(jax.vmap(lambda x: jaxkde.select_bandwidth(x).bandwidth))
    program = batch.lower(jax.ShapeDtypeStruct((1000, 4000, 2), np.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4e9


def test_an_eager_gradient_reaches_what_a_criterion_closes_over(rng):
    data = rng.normal(size=40)

    def bandwidth(a):
        return jaxkde.fit(data, lambda x, h, w: (jnp.log(h) - a) ** 2).bandwidth

    np.testing.assert_allclose(jax.grad(bandwidth)(-1.0), np.exp(-1), rtol=1e-3)


def test_jaxs_debugging_modes_find_nothing(rng, request):
    x = jnp.asarray(rng.normal(size=41))
    with jax.debug_nans(True):
        assert np.isfinite(jax.grad(lambda x: jaxkde.logpdf(0.0, x, 0.3))(x)).all()
    gc.freeze()  # Or each check would search every object that earlier tests have left.
    request.addfinalizer(gc.unfreeze)
    with jax.check_tracer_leaks():
        for shape in (43, 2), (1031, 12):
            slope = jax.grad(lambda x: jaxkde.logpdf(x[0], x, 0.3) + jaxkde.ecdf(x[0], x))
            assert jax.eval_shape(slope, np.zeros(shape, "f")).shape == shape
