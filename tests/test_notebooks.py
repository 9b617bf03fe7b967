"""Printing, progress, moving and exporting."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxkde

FRAME = pd.DataFrame(jaxkde.datasets.faithful(), columns=["eruption", "wait"])
POINTS, KEY = np.float32(FRAME[:5]), jax.random.key(0)


def test_printing():
    kde = jaxkde.fit(FRAME)
    lines = repr(kde).splitlines()
    assert lines[0] == "KDE: gaussian kernel, 272 rows, 2 columns (eruption, wait)"
    assert lines[1].startswith(f"  bandwidth (covariance H): [[{kde.bandwidth[0, 0]:.4f}")
    assert lines[5].startswith("  rounded: eruption to 0.0167, wait to 1;")
    assert lines[3] == f"  search: CONVERGED after {kde.selection.steps} steps"
    assert "(standard deviation h): 0.5" in repr(jaxkde.fit(FRAME.wait, 0.5))
    assert len(repr(jaxkde.fit(np.ones((1, 100)), np.eye(100))).splitlines()) < 8
    batch = jax.vmap(lambda x: jaxkde.fit(x, 1.0))(np.ones((3, 5)))
    assert repr(batch) == "KDE, batch of shape (3,): gaussian kernel, 5 rows, 1 column"
    for other in jax.eval_shape(lambda: kde), jax.tree.map(lambda _: None, kde):
        assert repr(other).startswith("KDE(kernel='gaussian'")


def test_progress_shows_a_bar_and_changes_nothing(capsys):
    quiet = jaxkde.select_bandwidth(FRAME)
    assert capsys.readouterr().err == ""
    watched = jaxkde.fit(FRAME, progress=True).selection
    last = capsys.readouterr().err.split("\r")[-1]
    assert "100%" in last
    shown = last.split(f"step {quiet.steps}, criterion ")[1]
    assert_allclose(float(shown), quiet.value, rtol=1e-5)
    assert_allclose(watched.bandwidth, quiet.bandwidth, rtol=1e-4)


@pytest.mark.slow
def test_a_search_with_a_bar_keeps_the_callers_precision(x64):
    assert jaxkde.fit(FRAME.wait, "normal", progress=True).bandwidth.dtype == np.float64


def test_a_traced_search_has_no_bar(capsys):
    def search():
        return jaxkde.select_bandwidth(FRAME, progress=True, guard=False)

    # A jaxpr would hide a callback inside a stage, but the lowered program cannot.
    assert "callback" in jax.jit(lambda: jax.debug.callback(print)).lower().as_text()
    assert "callback" not in jax.jit(search).lower().as_text()
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "move",
    [
        lambda kde: pickle.loads(pickle.dumps(kde)),
        lambda kde: jax.device_put(kde, jax.devices()[0]),
    ],
    ids=["pickle", "device_put"],
)
def test_a_kde_survives(move):
    options = {"weights": FRAME.wait, "kernel": "biweight", "bounds": (0, np.inf)}
    for kde, shift in (jaxkde.fit(FRAME + 1e9), 1e9), (jaxkde.fit(FRAME, [0.3, 4], **options), 0):
        moved = move(kde)
        assert jax.tree.structure(moved) == jax.tree.structure(kde)
        jax.tree.map(assert_array_equal, moved, kde)
        assert repr(moved) == repr(kde)
        assert_array_equal(moved.pdf(FRAME[:5] + shift), kde.pdf(FRAME[:5] + shift))


def exported(function, *args):
    blob = jax.export.export(jax.jit(function))(*args).serialize()
    return jax.export.deserialize(blob).call(*args)


def test_export_of_a_method_for_two_platforms_with_its_gradient():
    kde = jaxkde.fit(FRAME)
    program = jax.export.export(jax.jit(kde.logpdf), platforms=("cpu", "cuda"))(POINTS)
    loaded = jax.export.deserialize(program.serialize(vjp_order=1))
    assert_allclose(loaded.call(POINTS), kde.logpdf(POINTS), rtol=1e-5)
    slopes = [jax.grad(lambda y, f=f: f(y).sum())(POINTS) for f in (loaded.call, kde.logpdf)]
    assert_allclose(*slopes, rtol=1e-4)


@pytest.mark.slow
def test_export_of_every_method_with_the_kde_as_an_argument():
    def everything(kde, points):
        wait = kde.conditional("eruption", points[0, 0])
        tails = wait.cdf(points), wait.sf(points), wait.quantile(0.3)
        wholes = kde.grid(8), kde.band(KEY, points), kde.marginal(0), kde.hdr_levels(0.5)
        return kde.pdf(points), kde.sample(KEY, 3), tails, wholes

    args = jaxkde.fit(FRAME), POINTS
    actual, expected = exported(everything, *args), jax.jit(everything)(*args)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), actual, expected)
