"""The search on sound data: where it ends, and how it behaves under JAX's transforms."""

import functools

import jax
import numpy as np
import optax
import oracle
import pytest
from helpers import REFERENCE, anchor_of, assert_same_bandwidth, real_data, widths
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

import jaxkde
from jaxkde import Reason, Status, select_bandwidth
from jaxkde.theory import NormalMixture

FAITHFUL = real_data("faithful")


@pytest.mark.parametrize(
    ("name", "structure"),
    [(name, s) for name, entry in REFERENCE.items() for s, H in entry["minima"].items() if H],
)
def test_finds_the_reference_minimum(name, structure, dtype):
    data = real_data(name)
    result = select_bandwidth(data, criterion="lscv", structure=structure)
    assert result.converged
    assert result.bandwidth.dtype == dtype
    expected = np.array(REFERENCE[name]["minima"][structure])
    assert_same_bandwidth(result.bandwidth, expected, 1e-3 if dtype == np.float32 else 1e-5)
    assert_allclose(result.value, oracle.lscv(data, expected), rtol=1e-5)


@pytest.mark.slow
def test_scalar_structure_is_in_the_datas_units(rng):
    data, w = rng.normal(size=(200, 2)) * [1, 3], rng.random(200)
    best = optimize.minimize_scalar(
        lambda h: oracle.lscv(data, h**2 * np.eye(2), w), bounds=(0.2, 3)
    )
    result = select_bandwidth(data, weights=w, criterion="lscv", structure="scalar")
    assert_allclose(result.bandwidth, best.x**2 * np.eye(2), rtol=2e-3)


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.lbfgs()], ids=["adam", "lbfgs"])
def test_other_optimisers_find_it_too(optimizer, dtype):
    result = select_bandwidth(FAITHFUL, optimizer=optimizer)
    assert result.converged
    expected = select_bandwidth(FAITHFUL).bandwidth
    assert_same_bandwidth(result.bandwidth, expected, 1e-2 if dtype == np.float32 else 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.adam(0.05), 2),
        optax.adam(optax.cosine_decay_schedule(0.05, 100)),
    ],
    ids=["MultiSteps", "cosine"],
)
def test_wrapped_and_scheduled_optimisers(optimizer):
    result = select_bandwidth(FAITHFUL, optimizer=optimizer)
    assert result.converged
    assert_same_bandwidth(result.bandwidth, select_bandwidth(FAITHFUL).bandwidth, 1e-2)


@pytest.mark.slow
def test_vmap_over_learning_rates():
    def search(rate):
        return select_bandwidth(FAITHFUL[:, 0], optimizer=optax.sgd(rate), guard=False).status

    statuses = jax.vmap(search)(np.array([0.05, 1e-12]))
    assert_array_equal(statuses, [Status.CONVERGED, Status.STALLED])


@pytest.mark.slow
def test_init_and_trace():
    result = select_bandwidth(FAITHFUL, init=[0.3, 6.0], trace=True, max_steps=40)
    path, steps = result.trace, int(result.steps)
    assert path.bandwidth.shape == (41, 2, 2)
    assert_allclose(path.bandwidth[0], np.diag([0.09, 36]), rtol=1e-6, atol=1e-7)
    assert_allclose(
        path.value, [oracle.lscv(FAITHFUL, np.asarray(H)) for H in path.bandwidth], 1e-4
    )
    assert_allclose(path.bandwidth[steps:], np.tile(result.bandwidth, (41 - steps, 1, 1)), 1e-6)
    warm = select_bandwidth(FAITHFUL, init=result.bandwidth)
    assert warm.converged
    assert warm.steps <= 1


@pytest.mark.slow
def test_a_start_where_lscv_is_positive(rng):
    data = rng.normal(size=(200, 2))
    assert jaxkde.lscv(data, 0.01) > 0
    result = select_bandwidth(data, init=0.01, guard=False)
    assert result.converged
    assert result.value < 0


@pytest.mark.slow
def test_running_out_of_steps_says_so():
    result = select_bandwidth(FAITHFUL, max_steps=2, guard=False)
    assert (result.status, result.steps, result.converged) == (Status.MAX_STEPS, 2, False)
    assert "ran out of steps" in repr(result)


@pytest.mark.slow
def test_an_unfinished_search_for_lscv_gives_the_default():
    guarded = select_bandwidth(FAITHFUL[:, 0], criterion="lscv", max_steps=2)
    assert (guarded.status, guarded.reason) == (Status.MAX_STEPS, Reason.UNFINISHED)
    assert_allclose(guarded.bandwidth, select_bandwidth(FAITHFUL[:, 0]).bandwidth)


def test_the_default_without_its_guard_is_lscv():
    raw = select_bandwidth(FAITHFUL, guard=False)
    assert_same_bandwidth(raw.bandwidth, REFERENCE["faithful"]["minima"]["full"], 1e-3)


@pytest.mark.parametrize("name", ["faithful", "precip", "quakes"])
def test_normal_reference_matches_r(name):
    result = select_bandwidth(real_data(name), criterion="normal")
    assert_same_bandwidth(result.bandwidth, REFERENCE[name]["normal"], 1e-5)


def test_diagonal_normal_reference_matches_r():
    H = select_bandwidth(FAITHFUL, criterion="normal", structure="diagonal").bandwidth
    assert_same_bandwidth(H, np.diag([0.0446887635, 6.3401747645]), 1e-4)  # ks::Hns.diag


@pytest.mark.parametrize(
    "options",
    [{"structure": "diagonal"}, {"structure": "scalar"}, {"bounds": {0: (-99, None)}}],
    ids=str,
)
def test_normal_reference_has_the_least_amise_in_its_structure(options, rng):
    S = np.array([[1, 0.9, 0.3], [0.9, 1, 0.1], [0.3, 0.1, 4]])
    data = rng.multivariate_normal(np.zeros(3), S, 200)
    result = select_bandwidth(data, criterion="normal", **options)
    H, normal = np.asarray(result.bandwidth), NormalMixture([1], [[0, 0, 0]], [np.cov(data.T)])
    assert_allclose(result.value, normal.amise(200, H), rtol=1e-4)
    for k in range(3):
        for change in 0.98, 1.02:
            scale = np.where((np.arange(3) == k) | ("scalar" in options.values()), change, 1)
            assert normal.amise(200, H * np.outer(scale, scale)) > result.value


def test_diagonal_normal_reference_of_collinear_columns(rng):
    x = rng.normal(size=200)
    H = select_bandwidth(np.c_[x, 2 * x], criterion="normal", structure="diagonal").bandwidth
    assert_same_bandwidth(H, np.diag([1, 4]) * x.var(ddof=1) / 200 ** (1 / 3), 1e-4)


def test_normal_reference_ignores_an_outlier(rng):
    data = rng.normal(size=1000)
    clean = select_bandwidth(data, criterion="normal").bandwidth
    data[0] = 1e6
    assert_same_bandwidth(select_bandwidth(data, criterion="normal").bandwidth, clean, 0.03)


@pytest.mark.slow
@pytest.mark.parametrize("d", [1, 3])
def test_plug_in_matches_oracle(d, rng, x64):
    data, w = rng.normal(size=(120, d)) + 3 * rng.integers(2, size=(120, 1)), 0.5 + rng.random(120)
    result = select_bandwidth(data, weights=w, criterion="plugin")
    assert result.converged
    expected = oracle.plug_in(data, anchor_of(data, w, pooled=True), w)[0]
    assert_same_bandwidth(result.bandwidth, expected, 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["galaxies", "precip", "unicef"])
def test_plug_in_is_near_rs(name):
    ratio = widths(
        select_bandwidth(real_data(name), criterion="plugin").bandwidth, REFERENCE[name]["H"]
    )
    assert (np.abs(np.log(ratio)) < np.log(1.5)).all()


@pytest.mark.slow
def test_plug_in_suits_parts_that_cross_in_ten_dimensions():
    arms = [np.diag(np.where(np.arange(10) % 2 == k, 1, 0.3**2)) for k in (0, 1)]
    truth = jaxkde.theory.NormalMixture([0.5, 0.5], np.zeros((2, 10)), arms)
    x = truth.sample(jax.random.key(0), 200)
    H = select_bandwidth(x, criterion="plugin").bandwidth
    assert truth.mise(200, H) < 1.15 * truth.mise(200, truth.optimal_bandwidth(200))


@pytest.mark.slow
def test_plug_in_suits_the_two_clusters_of_old_faithful():
    """R's spheres the data as a whole, and so is twice as wide along the line between them."""
    parts = [FAITHFUL[(FAITHFUL[:, 0] > 3) == long] for long in (False, True)]
    moments = [(len(x) / len(FAITHFUL), x.mean(0), np.cov(x.T)) for x in parts]
    truth = jaxkde.theory.NormalMixture(*map(np.array, zip(*moments, strict=True)))
    H = select_bandwidth(FAITHFUL, criterion="plugin").bandwidth
    assert (np.abs(np.log(widths(H, truth.optimal_bandwidth(len(FAITHFUL))))) < np.log(1.5)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "criterion", ["auto", "lscv", "plugin", "normal", "mixture", "scv", "likelihood"]
)
def test_bandwidth_follows_units_and_ignores_order_and_absent_rows(criterion, rng):
    data, w = rng.standard_t(2, size=(200, 2)), rng.random(200)
    expected = np.asarray(select_bandwidth(data, weights=w, criterion=criterion).bandwidth)
    order = rng.permutation(210)
    for units in np.array([[1e-15, 1e-15], [1e15, 1e15], [-1e-3, 1e6]]):
        moved = np.vstack([(data + 1e6) * units, np.full((10, 2), np.nan)])[order]
        result = select_bandwidth(moved, weights=np.r_[w, np.zeros(10)][order], criterion=criterion)
        assert_same_bandwidth(np.asarray(result.bandwidth) / np.outer(units, units), expected, 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("structure", ["scalar", "diagonal"])
def test_a_hundred_dimensions(structure, rng):
    result = select_bandwidth(rng.normal(size=(200, 100)), structure=structure)
    h = np.sqrt(np.diag(result.bandwidth))
    assert ((h > 0.7) & (h < 2)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("criterion", "on_ties"), [("auto", Status.CONVERGED), ("lscv", Status.FALLBACK)]
)
def test_vmap_matches_a_loop_and_keeps_lanes_apart(criterion, on_ties, rng):
    search = functools.partial(select_bandwidth, criterion=criterion)
    data = rng.normal(size=(4, 100))
    data[1], data[2], data[3, 0] = np.round(2 * data[1]), 0.1, np.nan
    batch = jax.vmap(search)(data)
    assert_array_equal(batch.status, [Status.CONVERGED, on_ties, *[Status.INVALID] * 2])
    expected = [search(x).bandwidth for x in data[:2]]
    assert_allclose(batch.bandwidth, [*expected, np.nan, np.nan], rtol=1e-3)
    assert "2 INVALID" in repr(batch)


def test_fit_uses_the_selected_bandwidth():
    kde = jaxkde.fit(FAITHFUL, structure="diagonal", adaptive=False)
    assert_array_equal(kde.bandwidth, select_bandwidth(FAITHFUL, structure="diagonal").bandwidth)
    assert_array_equal(kde.pdf(FAITHFUL), jaxkde.pdf(FAITHFUL, FAITHFUL, kde.bandwidth))
    assert "CONVERGED" in repr(kde.selection)
    assert jaxkde.fit(FAITHFUL, 1.0).selection is None
