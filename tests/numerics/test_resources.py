"""Memory, compilation and matrix-product precision, read from the compiled programs."""

import collections
import gc
import re
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import pytest

import jaxkde
from jaxkde._numerics.platforms import is_cpu

KEY, TRUTH = jax.random.key(0), jaxkde.theory.wand_jones("K")
# Each takes (points, data, bandwidth, weights) and gives a scalar.
FUNCTIONS = {
    "pdf": lambda p, x, H, w: jaxkde.pdf(p, x, H, weights=w).sum(),
    "logpdf": lambda p, x, H, w: jaxkde.logpdf(p, x, H, weights=w).sum(),
    "loo_logpdf": lambda p, x, H, w: jaxkde.loo_logpdf(x, H, weights=w).sum(),
    "lscv": lambda p, x, H, w: jaxkde.lscv(x, H, weights=w),
    "lscv_loss": lambda p, x, H, w: jaxkde.lscv_loss(x, H, weights=w),
    "lscv by fft": lambda p, x, H, w: jaxkde.lscv(x, H, weights=w, method="fft"),
    "grid": lambda p, x, H, w: jaxkde.fit(x, H, weights=w).grid().interpolate(p).sum(),
    "exact fit": lambda p, x, H, w: jaxkde.fit(x, weights=w, method="exact").logpdf(p).sum(),
    "fit": lambda p, x, H, w: jaxkde.fit(x, weights=w).logpdf(p).sum(),
    "bounded lscv": lambda p, x, H, w: jaxkde.lscv(x, H[0], weights=w, bounds=(0, 1)),
    "mirrored": lambda p, x, H, w: jaxkde.logpdf(p, x, H, weights=w, bounds=(0, 1)).sum(),
    "compact kernel": lambda p, x, H, w: jaxkde.pdf(p, x, H, weights=w, kernel="biweight").sum(),
    "quantile": lambda p, x, H, w: jaxkde.fit(x, H, weights=w).conditional(0, 0).quantile(p).sum(),
    "sample": lambda p, x, H, w: jaxkde.fit(x, H, weights=w).sample(KEY, N).sum(),
    "band": lambda p, x, H, w: jaxkde.fit(x, H, weights=w).band(KEY, p).upper.sum(),
    "hdr_levels": lambda p, x, H, w: jaxkde.fit(x, H, weights=w).hdr_levels(0.9),
    "ecdf": lambda p, x, H, w: jaxkde.ecdf(p, x, weights=w).sum(),
    "mixture": lambda p, x, H, w: jaxkde.fit(x, "mixture", weights=w, guard=False).bandwidth.sum(),
    "theory": lambda p, x, H, w: TRUTH.ise(x, H, w) + TRUTH.bias(p, H).sum() + TRUTH.amise(N, H),
    "params": lambda p, x, H, w: jaxkde.from_params(
        jaxkde.to_params(jnp.kron(jnp.eye(4), H))
    ).sum(),
}
QUICK = ("pdf", "logpdf", "loo_logpdf", "lscv")
NAMES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in FUNCTIONS]
N = 100_000
SHAPES = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(N, 2), (N, 2), (2, 2), (N,)]]
ALL = (0, 1, 2, 3)


def megabytes(function):
    return jax.jit(function).lower(*SHAPES).compile().memory_analysis().temp_size_in_bytes / 1e6


@pytest.mark.skipif(not is_cpu(), reason="a GPU's tiles are larger")
@pytest.mark.parametrize("name", NAMES)
def test_memory_is_linear(name):
    assert megabytes(FUNCTIONS[name]) < 256
    assert megabytes(jax.grad(FUNCTIONS[name], ALL)) < 256


@pytest.mark.skipif(not is_cpu(), reason="a GPU's tiles are larger")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["logpdf", "lscv"])
def test_memory_is_linear_at_second_order(name):
    assert megabytes(jax.grad(lambda *a: (jax.grad(FUNCTIONS[name], 1)(*a) ** 2).sum(), ALL)) < 256


@pytest.mark.skipif(not is_cpu(), reason="a GPU's tiles are larger")
@pytest.mark.slow
def test_the_gradient_of_an_exact_search_keeps_no_list_of_pairs_of_tiles():
    """Such a list is small at 100,000 rows, and takes gigabytes at a million."""
    slope = jax.grad(lambda x: jaxkde.select_bandwidth(x, method="exact", guard=False).bandwidth)
    program = jax.jit(slope).lower(jax.ShapeDtypeStruct((10**6,), jnp.float32)).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e9


@pytest.mark.parametrize("name", NAMES)
def test_every_product_is_pinned_for_cuda(name):
    traced = jax.jit(jax.value_and_grad(FUNCTIONS[name], ALL)).trace(*SHAPES)
    products = re.findall(r"dot_general.*", traced.lower(lowering_platforms=("cuda",)).as_text())
    assert products
    assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_a_full_matrix_in_a_hundred_dimensions_fits_in_memory():
    program = """
import numpy as np, jaxkde
H = jaxkde.fit(np.random.default_rng(0).normal(size=(1000, 100))).bandwidth
print(*np.linalg.eigvalsh(H)[[0, -1]] ** 0.5)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    output = subprocess.check_output([sys.executable, "-c", program], timeout=900)
    narrowest, widest, kilobytes = map(float, output.split())
    assert 0.5 < narrowest < widest < 2
    assert kilobytes < 1.5e6


@pytest.mark.slow
def test_samples_of_many_sizes_share_a_few_programs(rng, compiled):
    for n in range(100, 1001, 47):
        # An unusual max_steps, so that no other test has compiled these already.
        jaxkde.fit(rng.normal(size=n), max_steps=777)
    stages = collections.Counter(compiled())
    assert stages["jit(_descend)"] >= 1
    assert max(stages.values()) <= 5


@pytest.mark.slow
def test_searches_release_old_criteria():
    alive = weakref.WeakSet()
    for k in range(1, 15):

        def criterion(x, h, w, k=k):
            return (h - k) ** 2

        alive.add(criterion)
        jaxkde.select_bandwidth([0.0, 1.0, 3.0], criterion=criterion, guard=False)
    gc.collect()
    assert len(alive) <= 12
