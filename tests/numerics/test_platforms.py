"""The GPU's branches, which JAXKDE_AS_GPU=1 runs on a CPU. CI runs more tests that way too."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxkde import pdf
from jaxkde._inputs import padding
from jaxkde._numerics import platforms
from jaxkde._numerics.lanes import in_batches
from jaxkde._pairs import skipping


def as_gpu(program):
    environment = os.environ | {"JAXKDE_AS_GPU": "1"}
    return subprocess.check_output([sys.executable, "-c", program], env=environment, timeout=900)


def test_the_switch_reaches_eager_calls_branches_and_tiles():
    program = """
import jax, numpy as np, jaxkde
from jaxkde._numerics.platforms import by_platform, is_cpu
x = np.zeros(8192, "f")
text = jax.jit(lambda x: jaxkde.pdf(x, x, 1.0, method="exact")).lower(x).as_text()
print(is_cpu(), jax.jit(lambda: by_platform(cpu=lambda: 1, gpu=lambda: 2))(), "8192x8192" in text)
"""
    assert as_gpu(program).split() == [b"False", b"2", b"True"]


@pytest.mark.parametrize("most", [None, 2, 3, 7])
def test_batches_of_lanes_are_a_vmap(most):
    x = np.arange(14.0).reshape(7, 2)
    assert_allclose(in_batches(lambda row: [row.cumsum()], x, most)[0], x.cumsum(1))


@pytest.mark.parametrize("gpu", [False, True])
def test_blocks_of_points_are_long_enough_to_skip_tiles(gpu, monkeypatch):
    monkeypatch.setattr(platforms, "_AS_GPU", gpu)
    n, sizes = 2 * 10**6, []
    padding.at_points(lambda y: sizes.append(len(y)) or y, np.zeros(n, "f"), (n,), cost=n)
    assert len(sizes) > 1
    assert skipping.pays(2, n, min(sizes), platforms.tile_side(platforms.is_cpu()))


def test_an_unknown_backend_takes_the_gpus_schedule(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    with jax.disable_jit():
        assert_allclose(pdf(0.0, [0.0], 1.0), (2 * np.pi) ** -0.5, rtol=1e-6)


@pytest.mark.slow
def test_thousands_of_searches_with_another_optimiser_fit_in_four_gigabytes():
    program = """
import jax, optax, jaxkde
batch = jax.vmap(lambda x: jaxkde.select_bandwidth(x, optimizer=optax.adam(0.05)).bandwidth)
program = jax.jit(batch).lower(jax.ShapeDtypeStruct((4096, 4000, 2), "float32")).compile()
print(program.memory_analysis().temp_size_in_bytes)
"""
    assert float(as_gpu(program)) < 4e9
