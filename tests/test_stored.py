"""Pickles: those that earlier versions wrote, and those of every public class now."""

import copy
import copyreg
import inspect
import pickle
import pickletools

import jax
import numpy as np
import pandas as pd
import pytest
from helpers import DATA
from numpy.testing import assert_allclose, assert_array_equal
from profiles import tricube
from scipy.stats import norm

import jaxkde

FRAME = pd.DataFrame(jaxkde.datasets.faithful(), columns=["eruption", "wait"])
FIXTURES = ["classes-0.1.0.pickle", "classes-0.2.0.pickle"]


def stored(name):
    return pickle.loads((DATA / name).read_bytes())


@pytest.mark.parametrize("name", FIXTURES)
def test_every_public_class_opens_whole(name):
    old, rows, kernel = stored(name), FRAME[:60], jaxkde.Kernel(tricube, 1.0, "tricube")
    assert all(type(item).__name__ == kind for kind, item in old.items())
    assert (old["Kernel"], old["Status"].name, old["Reason"].name) == (
        kernel,
        "WIDENED",
        "REPEATED_ROWS",
    )
    assert "tricube kernel, 60 rows, 2 columns (eruption, wait)" in repr(old["KDE"])
    assert_allclose(old["KDE"].pdf(rows), jaxkde.pdf(rows, rows, [0.3, 4], kernel=kernel), 1e-5)
    expected = jaxkde.pdf(rows, rows, [0.5, 6])
    assert_allclose(old["Grid"].interpolate(rows + 1e5), expected, atol=0.03 * expected.max())
    selection = jaxkde.select_bandwidth(rows.eruption, guard=False)
    assert old["Selection"].converged
    assert_allclose(old["Selection"].bandwidth, selection.bandwidth, 1e-3)
    assert_array_equal(old["Trace"].value, old["Selection"].trace.value)
    assert old["Trace"].bandwidth[-1] == old["Selection"].bandwidth
    again = {
        "Band": jaxkde.ecdf_band([55.0, 80.0], rows.wait),
        "DKWTest": jaxkde.dkw_test(rows.wait, norm(70, 14).cdf),
        "NormalMixture": jaxkde.theory.wand_jones("K"),
    }
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-5), {k: old[k] for k in again}, again)


def test_every_public_class_pickles_through_the_one_loader():
    items = stored(FIXTURES[-1]) | stored("classes-format-5.pickle")
    public = [getattr(m, name) for m in (jaxkde, jaxkde.theory) for name in m.__all__]
    assert set(map(type, items.values())) == set(filter(inspect.isclass, public))
    items["built-in"] = jaxkde.fit([0.0], 1.0, kernel="biweight")
    blob = pickle.dumps(items)
    words = {word for _, word, _ in pickletools.genops(blob) if isinstance(word, str)}
    assert {word for word in words if word.startswith("jax")} == {"jaxkde._stored.loader"}
    jax.tree.map(assert_array_equal, pickle.loads(blob), items)


def test_the_first_pickle_format_loads(dtype):
    kde = pickle.loads((DATA / "kde-format-1.pickle").read_bytes())
    times = 1.7e9 + 60 * FRAME.eruption[:40]
    options = {"weights": FRAME.wait[:40], "bounds": (1.7e9, np.inf), "kernel": "triweight"}
    assert kde.bandwidth.dtype == dtype
    assert kde.selection.converged
    assert kde.selection.trace.bandwidth[-1] == kde.bandwidth
    assert "(eruption)" in repr(kde)
    assert_allclose(kde.pdf(times), jaxkde.pdf(times, times, kde.bandwidth, **options), rtol=1e-4)


def test_a_selection_from_the_first_format_loads():
    kde, selection = pickle.loads((DATA / "fallback-format-1.pickle").read_bytes())
    for result in kde.selection, selection:
        assert (result.status, result.ties) == (jaxkde.Status.FALLBACK, None)
        assert "FALLBACK" in repr(result)
        assert_allclose(jax.jit(lambda r: r)(result).bandwidth, kde.bandwidth)
    assert_allclose(kde.pdf(70), jaxkde.pdf(70, FRAME.wait // 5 * 5, kde.bandwidth), rtol=1e-5)


def test_counts_and_ties_are_stored():
    kde = stored("options-format-5.pickle")["counts"]
    assert "with counts" in repr(kde)
    assert kde.selection.ties.step == 1
    repeated = jaxkde.fit(FRAME.wait, kde.bandwidth)
    assert_allclose(kde.pdf(FRAME.wait), repeated.pdf(FRAME.wait), rtol=1e-5)
    assert_allclose(kde.hdr_levels(0.9), repeated.hdr_levels(0.9), rtol=1e-4)


def test_strays_and_faint_weights_are_stored():
    kde = stored("options-format-5.pickle")["strays"]
    again = jaxkde.fit([0, 1, 2, 100, 1e9], 1.0, weights=[1, 1, 1, 1e-60, 1])
    assert_allclose(kde.logpdf([0, 100, 1e9]), again.logpdf([0, 100, 1e9]), rtol=1e-6)
    with pytest.raises(ValueError, match="beside"):
        kde.pdf(1e9 + 1)


def test_groups_scales_periods_and_transforms_are_stored():
    x = np.c_[FRAME[:40], np.linspace(0.1, 0.9, 40)]
    columns = {"periodic": {0: (0, 5)}, "transform": {1: "log", 2: "logit"}, "bounds": {2: (0, 1)}}
    again = jaxkde.fit(x, [1, 0.3, 1], groups=np.arange(40) // 4, scales=1 + x[:, 2], **columns)
    old = stored("options-format-5.pickle")["columns"]
    for kde, grid in old, pickle.loads(pickle.dumps((again, None))):
        assert repr(kde) == repr(again)
        assert_allclose(kde.pdf(x), again.pdf(x), rtol=1e-5)
        assert_allclose(kde.hdr_levels(0.5), again.hdr_levels(0.5), rtol=1e-5)
        if grid is not None:
            assert_allclose(grid.interpolate(x[:, 1]), again.marginal(1).pdf(x[:, 1]), rtol=0.01)


def test_the_fifth_format_keeps_an_adaptive_estimate_and_its_answers():
    old, x = stored("classes-format-5.pickle"), np.geomspace(1, 1000, 40) ** 2
    kde = old["KDE"]
    assert "adaptive" in repr(kde)
    assert_allclose(kde.data, x, rtol=1e-6)
    assert_allclose(kde.pdf(x), jaxkde.pdf(x, kde.centres, kde.bandwidth, scales=kde.scales), 1e-5)
    assert_array_equal(old["Region"].contains(x), kde.logpdf(x) >= old["Region"].log_level)
    assert_allclose(old["Modes"].locations, [1.7e9 + 0.5], rtol=0, atol=0.01)
    assert_allclose(old["TwoSampleTest"].pvalue, 0.001)


def test_a_grid_from_the_first_release_loads():
    grid = pickle.loads((DATA / "grid-format-1.pickle").read_bytes())
    expected = jaxkde.pdf([55, 80], FRAME.wait, 4.0)
    for again in grid, jax.jit(lambda grid: grid)(grid):
        assert_allclose(again.interpolate([55, 80]), expected, rtol=0.01)


def test_a_later_pickle_format_is_refused():
    load, (name, number, state) = copyreg.dispatch_table[jaxkde.KDE](jaxkde.fit([0.0], 1.0))
    with pytest.raises(ValueError, match="later release"):
        load(name, number + 1, state)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_coarse_grid_keeps_its_rows(duplicate):
    kde = jaxkde.fit(FRAME.wait, 0.1)
    assert_allclose(duplicate(kde.grid(16)).interpolate(70), duplicate(kde).pdf(70), rtol=1e-6)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        *(
            ("adaptive-format-5", k)
            for k in ("skewed", "bounded", "log", "one width", "conditional")
        ),
        *(("parts-format-6", k) for k in ("fit", "conditional")),
    ],
)
def test_adaptive_estimates_give_the_answers_that_they_were_stored_with(file, name):
    old = stored(f"{file}.pickle")[name]
    for kde in old["kde"], pickle.loads(pickle.dumps(old["kde"])):
        assert ("adaptive" in repr(kde)) == (name != "one width")
        assert_allclose(kde.logpdf(old["points"]), old["logpdf"], rtol=1e-5)
        assert_allclose(kde.mean(), old["mean"], rtol=1e-5)
        assert_allclose(kde.hdr_levels(0.8, log=True), old["level"], rtol=1e-4)
