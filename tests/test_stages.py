"""What eager searches compile, and what batches of them hold in memory."""

import gc
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same_bandwidth

import jaxkde


def compiled_by(call, caplog):
    caplog.clear()
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        call()
    return [message.split()[1] for message in caplog.messages if message.startswith("Compiling")]


def test_another_descent_compiles_nothing_else(rng, caplog):
    data = rng.normal(size=100)
    jaxkde.fit(data)
    assert compiled_by(lambda: jaxkde.fit(data, max_steps=778), caplog) == ["jit(_descend)"]


def test_an_eager_gradient_reuses_the_search_and_matches_jit(rng, caplog):
    data, slopes = np.float32(rng.normal(size=100).round(1)), []

    def bandwidth(x):
        return jaxkde.select_bandwidth(x).bandwidth

    bandwidth(data)
    names = compiled_by(lambda: slopes.append(jax.grad(bandwidth)(data)), caplog)
    assert not {"jit(_describe)", "jit(_descend)", "jit(_conclude)"} & set(names)
    assert_same_bandwidth(slopes[0] @ data, bandwidth(data), 2e-3)  # It scales with the data.
    h, pull_back = jax.vjp(bandwidth, data)
    np.testing.assert_allclose(jax.jit(pull_back)(h / h)[0], slopes[0], atol=1e-5)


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
