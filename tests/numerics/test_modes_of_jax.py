"""JAX's own settings and transforms change no result."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkde
from jaxkde import fit

slow = pytest.mark.slow
X = np.float32(np.random.default_rng(0).lognormal(size=60))
CALLS = {
    "logpdf": lambda x: jaxkde.logpdf(x[:3], x, 0.3, weights=x),
    "quantile": lambda x: fit(x, 0.3).quantile(0.3),
    "grid": lambda x: fit(x, 0.3).grid(16).density,
    "default grid": lambda x: fit(x, 0.3).grid().density,
    "region": lambda x: fit(x, 0.3).region(0.9).volume,
    "lattice": lambda x: jaxkde.logpdf(x.repeat(120), x.repeat(120), 0.3),
    "fit": lambda x: fit(x).logpdf(x[:3]),
}
NAMES = [pytest.param(name, marks=() if name in ("logpdf", "grid") else slow) for name in CALLS]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "mode", [jax.disable_jit, lambda: jax.numpy_dtype_promotion("strict")], ids=["no jit", "strict"]
)
def test_settings(mode, name):
    expected = CALLS[name](X)
    with mode():
        actual = CALLS[name](X)
    assert_allclose(actual, expected, rtol=1e-3, atol=1e-6)


@slow
@pytest.mark.parametrize("name", ["logpdf", "quantile", "default grid", "region", "fit"])
def test_gradients_under_strict_promotion(name):
    slope = jax.grad(lambda x: CALLS[name](x).sum())
    with jax.numpy_dtype_promotion("strict"):
        assert jax.jit(slope).lower(X).out_info.dtype == X.dtype


@pytest.mark.parametrize("name", NAMES)
def test_inside_a_users_shard_map(name):
    mesh, rows = jax.make_mesh((1,), ("lanes",), (jax.sharding.AxisType.Auto,)), jax.P("lanes")
    each = jax.shard_map(
        lambda x: CALLS[name](x[0])[None], mesh=mesh, in_specs=rows, out_specs=rows
    )
    assert_allclose(jax.jit(each)(X[None])[0], CALLS[name](X), rtol=1e-3, atol=1e-6)
