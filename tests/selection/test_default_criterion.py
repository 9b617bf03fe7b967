"""The default criterion on ordinary data, and the options `floor`, `counts` and `adjust`."""

import jax
import numpy as np
import oracle
import pytest
from helpers import REFERENCE, anchor_of, assert_same_bandwidth, real_data, scott, widths
from numpy.testing import assert_allclose
from scipy import optimize

import jaxkde
from jaxkde import Reason, Status, fit, select_bandwidth


def loss_to_scott(data, H, fresh):
    """In nats a point."""
    return (jaxkde.logpdf(fresh, data, scott(data)) - jaxkde.logpdf(fresh, data, H)).mean()


@pytest.mark.slow
def test_it_minimises_the_documented_criterion(rng, x64):
    data, w = rng.normal(size=(150, 2)) + 3 * rng.integers(2, size=(150, 1)), 0.5 + rng.random(150)
    result, anchor = select_bandwidth(data, weights=w), anchor_of(data, w)

    def matrix(p):
        root = np.array([[np.exp(p[0]), 0], [p[1], np.exp(p[2])]])
        return root @ root.T

    def criterion(p):
        return oracle.steadied_lscv(data, matrix(p), anchor, w)

    best = optimize.minimize(criterion, [-0.5, 0, -0.5], jac="3-point", tol=1e-9)
    assert_same_bandwidth(result.bandwidth, matrix(best.x), 1e-5)
    assert_allclose(result.value, oracle.lscv(data, np.asarray(result.bandwidth), w), rtol=1e-9)


def test_an_ordinary_fit_reports_nothing_amiss(rng):
    result = select_bandwidth(rng.normal(size=(300, 2)))
    assert (result.status, result.reason) == (Status.CONVERGED, Reason.NONE)
    assert not any(word in repr(result) for word in ("rounded", "atom", "copies", "fall"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["faithful", "galaxies", "iris", "precip", "quakes", "unicef"])
def test_real_data_converge_between_lscv_and_rs_plug_in(name):
    result, reference = select_bandwidth(real_data(name)), REFERENCE[name]
    assert result.converged
    assert widths(result.bandwidth, reference["H"]).max() < 2
    # On iris LSCV has no minimum, and the values are recorded to 0.1.
    narrow = reference["minima"]["full"] or 0.1**2 * np.eye(4)
    assert widths(result.bandwidth, narrow).min() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "n", "d"), [(28, 100, 5), (52, 100, 2), (176, 256, 5)])
def test_samples_where_lscv_finds_a_needle(seed, n, d, rng):
    data = np.random.default_rng(seed).normal(size=(n, d))
    H = select_bandwidth(data).bandwidth
    axes = widths(H, np.eye(d))
    assert axes.max() / axes.min() < 2
    assert loss_to_scott(data, H, rng.normal(size=(2000, d))) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("d", "n"), [(2, 100), (3, 100), (5, 100), (5, 256), (10, 250)])
def test_it_is_seldom_much_worse_than_scotts_rule_on_normal_data(d, n, rng):
    samples, fresh = rng.normal(size=(200, n, d)), rng.normal(size=(2000, d))
    results = [select_bandwidth(x) for x in samples]
    assert all(result.converged for result in results)
    losses = [loss_to_scott(x, r.bandwidth, fresh) for x, r in zip(samples, results, strict=True)]
    assert np.mean(~(np.array(losses) < 0.5)) <= 0.01


@pytest.mark.parametrize("criterion", ["auto", pytest.param("plugin", marks=pytest.mark.slow)])
def test_a_floor_holds_only_where_it_is_needed(criterion, rng):
    data = rng.normal(size=(300, 2))
    free = select_bandwidth(data, criterion=criterion).bandwidth
    low = select_bandwidth(data, criterion=criterion, floor=0.01).bandwidth
    assert_same_bandwidth(low, free, 0.01)
    H = select_bandwidth(data, criterion=criterion, floor=[1.0, 0.01]).bandwidth
    assert_allclose(widths(H, np.diag([1.0, 1e-4])).min(), 1, atol=0.01)
    assert H[1, 1] < 0.6**2


def test_a_floor_admits_constant_and_collinear_columns(rng):
    x = rng.normal(size=300)
    for data, across in (np.c_[x, 0 * x], [0, 1]), (np.c_[x, x], np.sqrt(0.5) * np.array([1, -1])):
        result = select_bandwidth(data, floor=0.01)
        assert (result.status, result.reason) == (Status.CONVERGED, Reason.AT_FLOOR)
        H = np.asarray(result.bandwidth, float)
        assert_allclose(np.sqrt(across @ H @ across), 0.01, rtol=0.02)
        assert 0.15 < H[0, 0] ** 0.5 < 0.6


def test_a_column_of_flags_leaves_the_other_its_bandwidth(rng):
    H = select_bandwidth(np.c_[rng.normal(size=500), rng.random(500) < 0.5]).bandwidth
    assert 0.2 < H[0, 0] ** 0.5 < 0.5
    assert_allclose(H[1, 1] ** 0.5, 0.5, rtol=0.02)


@pytest.mark.slow
def test_a_floor_is_in_the_kernels_own_deviations(rng):
    result = select_bandwidth(rng.normal(size=100), kernel="uniform", floor=3.0)
    assert 3 <= result.bandwidth < 3.03


@pytest.mark.slow
def test_a_table_of_a_million_counts(rng):
    data = np.round(rng.normal(size=10**6), 2)
    values, counts = np.unique(data, return_counts=True)
    table = select_bandwidth(values, counts=counts)
    assert_same_bandwidth(table.bandwidth, select_bandwidth(data).bandwidth, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("criterion", ["auto", "lscv", "plugin", "normal"])
def test_counts_act_as_repeated_rows(criterion, rng):
    rows = np.round(rng.normal(size=(200, 2)), 1)
    counts, w = rng.integers(3, size=200), 0.5 + rng.random(200)
    table = fit(rows, criterion, counts=counts, weights=w)
    repeated = fit(np.repeat(rows, counts, 0), criterion, weights=np.repeat(w, counts))
    assert_same_bandwidth(table.bandwidth, repeated.bandwidth, 2e-3)
    assert_allclose(table.selection.value, repeated.selection.value, rtol=2e-3)
    assert_allclose(table.pdf(rows), repeated.pdf(rows), rtol=0.01)
    assert_allclose(table.hdr_levels([0.5, 0.9]), repeated.hdr_levels([0.5, 0.9]), rtol=0.01)


def test_adjust_multiplies_the_widths(rng):
    data = rng.normal(size=(300, 2))
    kde = fit(data, adjust=2)
    assert_allclose(kde.bandwidth, 4 * select_bandwidth(data).bandwidth, rtol=1e-6)
    assert_allclose(kde.bandwidth, 4 * kde.selection.bandwidth, rtol=1e-6)
    assert_allclose(jax.grad(lambda a: fit(data[:, 0], 0.3, adjust=a).bandwidth)(2.0), 0.3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"floor": -1.0}, "floor must be finite and >= 0"),
        ({"floor": [1.0, 1.0]}, "floor must be a scalar or 1"),
        ({"counts": [1, 0.5, 2]}, "counts"),
        ({"counts": [1, -1, 2]}, "counts"),
        ({"counts": [1, 2]}, "counts"),
        ({"counts": [1, 2, 1], "criterion": "likelihood"}, "does not support counts"),
        ({"adjust": 0, "bandwidth": 1.0}, "adjust must be one positive number"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit([0, 1, 3], **options)
