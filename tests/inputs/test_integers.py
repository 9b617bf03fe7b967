"""JAX's int32 has more digits than its float32. They are kept on any device, and when traced."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkde

START = 1_700_000_000
SECONDS, AT = np.random.default_rng(0).integers(600, size=200), np.array([100, 200, 300])
TIMES, POINTS = np.int32(START + SECONDS), np.int32(START + AT)
CALLS = {
    "ecdf": jaxkde.ecdf,
    "joint ecdf": lambda p, x: jaxkde.ecdf(p[:, None].repeat(2, 1), x.reshape(-1, 2)),
    "pdf": lambda p, x: jaxkde.pdf(p, x, 15.0),
    "cdf": lambda p, x: jaxkde.fit(x, 15.0).cdf(p),
    "select": lambda p, x: jaxkde.select_bandwidth(x).bandwidth,
}


@pytest.mark.parametrize(
    "name", [pytest.param(k, marks=pytest.mark.slow if k == "select" else ()) for k in CALLS]
)
def test_traced_unix_times(name):
    call = CALLS[name]
    expected = call(AT, SECONDS)
    assert_allclose(jax.jit(call)(POINTS, TIMES), expected, rtol=1e-3)
    if name != "select":
        assert_allclose(jax.jit(lambda p: call(p, TIMES + 0.0))(POINTS), expected, rtol=1e-5)
        assert_allclose(jax.jit(lambda x: call(POINTS + 0.0, x))(TIMES), expected, rtol=1e-5)


@pytest.mark.parametrize("kind", [np.int32, np.uint32])
def test_the_ecdf_of_traced_integers_at_any_float(kind):
    points = np.array([-np.inf, -1e30, 2.5, 3, 1e30, np.inf, np.nan])
    expected, rows = [0, 0, 0.5, 0.75, 1, 1, np.nan], kind([0, 2, 3, 2**30])
    assert_allclose(jax.jit(jaxkde.ecdf)(points, rows), expected)
    assert_allclose(jax.jit(lambda x: jaxkde.ecdf(points, x))(rows), expected)
    assert_allclose(jax.jit(jaxkde.ecdf)(np.int32([-1, 0]), rows), [0, 0.25])


def test_unix_times_on_another_device():
    program = f"""
import jax, numpy as np, jaxkde
jax.config.update("jax_num_cpu_devices", 2)
times, points = np.int32({TIMES.tolist()}), np.int32({POINTS.tolist()})

def answers(p, x):
    kde = jaxkde.fit(x, 15.0, groups=x)
    return np.r_[jaxkde.ecdf(p, x), kde.pdf(p), kde.hdr_levels([0.5])]

elsewhere = jax.device_put((points, times), jax.devices("cpu")[1])
np.testing.assert_array_equal(answers(*elsewhere), answers(points, times))
assert jaxkde.pdf(1.0, elsewhere[1] * 0.0, 1.0).devices() == elsewhere[1].devices()
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=300)
