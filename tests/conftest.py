import os
from pathlib import Path

# Most of the time goes on compiling. JAX reads these on import, in the tests' child processes too.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".jax_cache"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
# With a size limit JAX locks the folder, so that no worker reads what another is still writing.
os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**31))

import jax
import numpy as np
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")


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


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each holds memory maps, and Linux allows a process 65,530 of those."""
    yield
    jax.clear_caches()
