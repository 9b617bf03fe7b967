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
