"""A highest-density region covers what it says, in any units, weights and order of rows."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxkde import fit

PROBS = np.array([0.25, 0.68, 0.95])


def coverage(kde, fresh):
    levels = np.asarray(kde.hdr_levels(PROBS, log=True))
    return (np.asarray(kde.logpdf(fresh))[:, None] >= levels).mean(0)


def assert_covers(kde, fresh, n):
    """To within four standard errors, for a region made from n independent rows."""
    error = np.sqrt(PROBS * (1 - PROBS) * (1 / n + 1 / len(fresh)))
    assert (np.abs(coverage(kde, fresh) - PROBS) < 4 * error).all()


@pytest.mark.parametrize("sd", [10, 1e-3], ids=["underflow", "overflow"])
def test_levels_beyond_the_range_of_float32(sd, rng):
    data, fresh = sd * rng.normal(size=(2, 1000, 30))
    kde = fit(data, 0.7 * sd)
    assert_covers(kde, fresh, 1000)
    with pytest.raises(ValueError, match="log=True"):
        kde.hdr_levels(0.95)
    assert np.isnan(jax.jit(lambda kde: kde.hdr_levels(0.95))(kde))


def test_log_levels_are_the_logs(rng):
    kde = fit(rng.normal(size=(1000, 2)), 0.3)
    assert_allclose(
        kde.hdr_levels([0.5, 1], log=True), [np.log(kde.hdr_levels(0.5)), -np.inf], 1e-6
    )


@pytest.mark.parametrize("h", [1e-4, 0.02, 0.3, 30])
@pytest.mark.parametrize("copies", [1, 4])
def test_any_bandwidth_with_and_without_copies(h, copies, rng):
    data = np.repeat(rng.normal(size=(1000 // copies, 2)), copies, 0)
    assert_covers(fit(data, h), rng.normal(size=(4000, 2)), 1000 // copies)


@pytest.mark.parametrize("h", [0.02, 0.3])
def test_copies_that_differ_in_their_last_digits(h, rng):
    data = np.repeat(rng.normal(size=(250, 2)), 4, 0) + 1e-7 * rng.normal(size=(1000, 2))
    assert_covers(fit(data, h), rng.normal(size=(4000, 2)), 250)


def test_a_density_too_flat_for_float32_errs_on_the_large_side(rng):
    kde = fit(rng.normal(size=(1000, 2)), 1e4)
    assert (coverage(kde, rng.normal(size=(4000, 2))) >= PROBS).all()


def test_importance_weights(rng):
    data = 1.5 * rng.normal(size=(1000, 2))
    w = np.exp(-(data**2).sum(1) * (1 - 1 / 1.5**2) / 2)
    kde = fit(data, 0.3, weights=1e-200 * w)
    assert_covers(kde, rng.normal(size=(4000, 2)), w.sum() ** 2 / (w**2).sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("d", "h", "units"), [(4, 0.5, 1), (2, 0.2, 1), (2, 0.2, 1e25), (2, 0.2, 1e-25), (3, 0.2, 1)]
)
@pytest.mark.optimised
def test_interleaved_rows(d, h, units, rng):
    data, fresh = units * rng.normal(size=(2, 32768, d))
    data[::2] *= 3
    fresh[::2] *= 3
    for rows in data, data[np.argsort(data[:, 0])]:
        assert_covers(fit(rows, h * units), fresh[:16384], 16384)


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 2, 3])
@pytest.mark.optimised
def test_the_lattice_does_not_cut_off_an_atom(d, rng):
    data = rng.normal(size=(40_000, d))
    data[::2] = 0.37
    kde = fit(data, 0.2)
    assert kde.pdf(data[0]) >= kde.hdr_levels(0.25) > 0.99 * kde.pdf(data[0])
