"""A matrix bandwidth is factored by formula or by LAPACK, according to its size."""

import jax
import numpy as np
import oracle
import pytest
from helpers import random_covariance
from numpy.testing import assert_allclose

import jaxkde


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 3, 4])
def test_a_batch_of_bandwidths_and_their_gradients(d, rng, x64):
    point, matrices = rng.normal(size=d), np.array([random_covariance(rng, d) for _ in range(3)])
    row = np.zeros((1, d))
    each = jax.value_and_grad(lambda H: jaxkde.logpdf(point, row, H))
    values, slopes = jax.jit(jax.vmap(each))(matrices)
    for H, value, slope in zip(matrices, values, slopes, strict=True):
        pull = np.linalg.solve(H, point)
        assert_allclose(value, oracle.logpdf(point[None], row, H)[0], rtol=1e-12)
        assert_allclose(slope, (np.outer(pull, pull) - np.linalg.inv(H)) / 2, rtol=1e-10)
