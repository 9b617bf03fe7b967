import gc
import logging
import os
from pathlib import Path

# Most of the time goes on compiling. JAX reads these on import, in the tests' child processes too.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")

import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")
flags = ["--xla_backend_optimization_level=1"]
if jax.__version_info__ < (0, 11):  # The older CPU emitter, with one module for each program.
    flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
os.environ.setdefault("XLA_FLAGS", " ".join(flags))
gc.set_threshold(100_000)  # Tracing makes millions of objects that stay alive.


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    """Runs a test with x64 off and with it on."""
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture
def compiled(caplog):
    """A function that gives the names of the programs compiled since it was last called."""

    def names():
        found = [m.split()[1] for m in caplog.messages if m.startswith("Compiling")]
        caplog.clear()
        return found

    def probe(x):
        return x

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        # A test that finds no name must not be one that could find none.
        jax.jit(probe).lower(0.0)
        assert names() == ["jit(probe)"]
        yield names


@pytest.fixture(autouse=True)
def _optimise_only_where_it_pays(request):
    """A CPU compiles small problems in a third of the time without LLVM's optimisations."""
    skip = jax.default_backend() == "cpu" and not request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", skip)


@pytest.fixture(autouse=True)
def _release_compiled_programs():
    """Each holds memory maps, and Linux allows a process 65,530 of those."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
