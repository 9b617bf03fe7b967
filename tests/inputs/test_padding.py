"""Eager calls share a few programs, stop on Ctrl-C, and refuse what cannot fit."""

import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxkde
from jaxkde import empirical, fit
from jaxkde._inputs import padding

KEY, TRUTH = jax.random.key(0), jaxkde.theory.marron_wand(6)
# Each takes (probabilities, data, weights), of any lengths.
CALLS = {
    "logpdf": lambda p, x, w: jaxkde.logpdf(p, x, 0.3, weights=w),
    "cdf": lambda p, x, w: jaxkde.cdf(p, x, 0.3, weights=w),
    "quantile": lambda p, x, w: fit(x, 0.3, weights=w).quantile(p),
    "loo_logpdf": lambda p, x, w: jaxkde.loo_logpdf(x, 0.3, weights=w),
    "lscv": lambda p, x, w: jaxkde.lscv(x, 0.3, weights=w),
    "lscv_loss": lambda p, x, w: jaxkde.lscv_loss(x, 0.3, weights=w),
    "sample": lambda p, x, w: fit(x, 0.3, weights=w).sample(KEY, len(p)),
    "compact": lambda p, x, w: fit(x, 0.3, weights=w, kernel="biweight").sample(KEY, len(p)),
    "grid": lambda p, x, w: fit(x, 0.3, weights=w).grid(len(p)).density,
    "interpolate": lambda p, x, w: fit(x, 0.3, weights=w).grid(len(x)).interpolate(p),
    "hdr_levels": lambda p, x, w: fit(x, 0.3, weights=w).hdr_levels(p),
    "band": lambda p, x, w: fit(x, 0.3, weights=w).band(KEY, p).upper,
    "conditional": lambda p, x, w: fit(two(x), 0.3, weights=w).conditional(0, 0.5).pdf(p),
    "marginal": lambda p, x, w: fit(two(x), 0.3, weights=w).marginal(1).pdf(p),
    "ecdf": lambda p, x, w: jaxkde.ecdf(p, x, weights=w),
    "joint ecdf": lambda p, x, w: jaxkde.ecdf(two(p), two(x), weights=w),
    "ecdf_band": lambda p, x, w: jaxkde.ecdf_band(p, x, mask=mask(w)).upper,
    "dkw_test": lambda p, x, w: jaxkde.dkw_test(abs(x), lambda t: t / (1 + t), mask=mask(w)).pvalue,
    "empirical quantile": lambda p, x, w: empirical.quantile(p, x, weights=w),
    "variance": lambda p, x, w: empirical.variance(x, weights=w),
    "expectation": lambda p, x, w: empirical.expectation(jnp.cos, x, weights=w),
    "theory": lambda p, x, w: [TRUTH.pdf(p), TRUTH.sample(KEY, len(p)), TRUTH.ise(x, 0.3, w)],
}
QUICK = ("logpdf", "sample", "grid", "ecdf", "joint ecdf")


def two(x):
    return x[:, None] ** np.array([[1, 2]])


def mask(w):
    return None if w is None else w > 0.3


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CALLS]
)
def test_padding_changes_no_result_and_a_new_size_compiles_nothing(name, weighted, rng, compiled):
    def inputs(m, n):
        p, x, w = np.float32(rng.random(m)), np.float32(rng.normal(size=n)), rng.random(n)
        return p, x, np.float32(w) if weighted else None

    args = inputs(21, 150)
    unpadded = jax.jit(CALLS[name])(*args)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 2e-4, 1e-6), CALLS[name](*args), unpadded)
    compiled()
    CALLS[name](*inputs(37, 201))
    assert not compiled()


def test_jax_arrays_and_any_shape_of_points_share_the_programs(rng, compiled):
    def run(n, shape):
        x, points = jax.device_put((rng.normal(size=n), rng.normal(size=shape)))
        assert fit(x, 0.31).pdf(points).shape == shape

    run(100, (40,))
    compiled()
    run(120, (3, 11))
    assert not compiled()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.optimised
def test_two_thousand_sizes(rng, compiled):
    def maps():
        return len(Path("/proc/self/maps").read_text().splitlines())

    jax.clear_caches()
    x, p, start = rng.normal(size=2001), rng.random(2001), maps()
    kde = fit(x[:200], 0.3)
    for size in range(2, 2002):
        kde.pdf(x[:size]), kde.quantile(p[:size]), kde.grid(size), jaxkde.ecdf(x[:size], x[:size])
        own = fit(x[:size], 0.3)
        own.pdf(x[:size]), own.quantile(0.5), own.grid()
    assert len(compiled()) <= 60
    assert maps() - start < 6000


def test_padding_adds_at_most_15_percent_to_the_pairs_of_a_large_call(rng):
    for n, m in np.exp(rng.uniform(np.log(30), np.log(1e7), (500, 2))).astype(int).tolist():
        if n * m > 2**28:
            rows = padding.standard_size(n, m, None, least=512)
            assert n * m <= rows * padding.standard_size(m, rows, None) <= 1.15 * n * m


def test_long_work_goes_in_blocks(rng, monkeypatch):
    kde, points = fit(rng.normal(size=100), 0.3), rng.normal(size=(7, 101))
    expected = kde.pdf(points)
    monkeypatch.setattr(padding, "_BLOCK_WORK", 2**15)
    monkeypatch.setattr(padding, "tile_side", lambda on_cpu: 1)
    assert_allclose(kde.pdf(points), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda: fit([0.0, 1, 3], max_steps=2 * 10**9, trace=True),
        lambda: fit([0.0], 1.0).sample(KEY, (10**6, 10**6)),
        lambda: TRUTH.sample(KEY, 10**12),
        lambda: fit([0.0], 1.0).pdf(np.broadcast_to(0.0, 10**12)),
        lambda: fit(np.broadcast_to(0.0, 10**12), 1.0),
        lambda: fit(np.eye(3, 10**6), floor=0.1),
    ],
)
def test_what_cannot_fit_is_refused(call):
    with pytest.raises(ValueError, match=r"would need about|holds at most"):
        call()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
@pytest.mark.parametrize(
    "call", ["fit(x, method='exact')", "fit(x, guard=False, progress=True)", "loo_logpdf(x, 0.1)"]
)
def test_ctrl_c_ends_hours_of_work(call):
    program = f"""
import os, signal, threading, jax, numpy as np, jaxkde
signal.signal(signal.SIGINT, signal.default_int_handler)

long = "jit(_without_copies)", "jit(_descend)", "jit(_exactly)"

def once_compiled(event, seconds, **details):
    if event.endswith("backend_compile_duration") and details["fun_name"] in long:
        print("started", flush=True)
        threading.Timer(2, os.kill, (os.getpid(), signal.SIGINT)).start()

jax.monitoring.register_event_duration_secs_listener(once_compiled)
x = np.random.default_rng(0).normal(size=(2_000_000, 4))
jaxkde.{call}
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=180)
    assert b"KeyboardInterrupt" in ended.stderr
    assert b"started" in ended.stdout
    assert ended.returncode == -signal.SIGINT
