"""Checks sharded calls against unsharded ones, in a process whose devices it sets up itself.

Usage: sharded.py AXES CALLS [PORT PROCESS]. With a port, this is one of two processes.
"""

import re
import sys

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxkde

N = 1204  # 1,201 rows, padded with absent ones to divide by four.
H = np.array([[0.2, 0.05], [0.05, 0.1]], np.float32)
CALLS = {
    "pdf": lambda x, w, p: jaxkde.pdf(p, x, H, weights=w),
    "logpdf": lambda x, w, p: jaxkde.logpdf(10 * p, x, H, weights=w),
    "odd points": lambda x, w, p: jaxkde.logpdf(np.ones((3, 2)), x, H, weights=w),
    "loo_logpdf": lambda x, w, p: jaxkde.loo_logpdf(x, H, weights=w),
    "lscv": lambda x, w, p: jaxkde.lscv(x, H, weights=w),
    "lscv by fft": lambda x, w, p: jaxkde.lscv(x, H, weights=w, method="fft"),
    "grid": lambda x, w, p: jaxkde.fit(x, H, weights=w).grid().interpolate(p),
    "select": lambda x, w, p: jaxkde.select_bandwidth(x, weights=w).bandwidth,
    "select by fft": lambda x, w, p: jaxkde.select_bandwidth(x, weights=w, method="fft").bandwidth,
}


def assert_shards_match(sharded, whole):
    for shard in sharded.addressable_shards:
        expected = np.asarray(whole)[shard.index]
        np.testing.assert_allclose(shard.data, expected, atol=2e-3 * np.abs(whole).max())


def check(call, mesh, samples, surveys):
    """Each sample is a list of arrays. They have the same shapes, and so share the programs."""

    def both(*arrays):
        value, pull_back = jax.vjp(call, *arrays)
        return value, pull_back(value)

    def placed(arrays):
        rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        return [jax.make_array_from_callback(a.shape, rows, a.__getitem__) for a in arrays]

    expected = [jax.device_get(both(*arrays)) for arrays in samples]
    with jax.set_mesh(mesh):
        program = jax.jit(both).lower(*placed(samples[0])).compile()
        for arrays, (value, slopes) in zip(map(placed, samples), expected, strict=True):
            assert_shards_match(call(*arrays), value)
            jax.tree.map(assert_shards_match, program(*arrays), (value, slopes))
    # Each device's program works on a quarter of the rows, and only a survey on all of them.
    assert re.search(rf"[\[,]{N // 4}[\],]", program.as_text())
    assert surveys or not re.search(rf"f32\[[\d,]*\b{N}\b", program.as_text())


def check_adaptive(mesh, x, p):
    """It gathers the rows, so only its values are checked."""
    expected = jaxkde.fit(x, H, adaptive=True).logpdf(p)
    with jax.set_mesh(mesh):
        rows = jax.device_put(x, PartitionSpec(mesh.axis_names))
        assert_shards_match(jaxkde.fit(rows, H, adaptive=True).logpdf(p), expected)


def check_lattice(mesh, rng):
    """So many rows and points that their sums go on a lattice, and a few far points do not."""
    x, p = np.float32(rng.normal(size=(2, 8192, 2)))
    p[:10] *= 10

    def both(x, p, method):
        return jax.value_and_grad(lambda x: jaxkde.logpdf(p, x, H, method=method).mean())(x)

    expected = jaxkde.logpdf(p, x, H, method="exact"), both(x, p, "exact")
    with jax.set_mesh(mesh):
        x, p = jax.device_put((x, p), PartitionSpec(mesh.axis_names))
        np.testing.assert_allclose(jaxkde.logpdf(p, x, H), expected[0], atol=1e-4, rtol=1e-6)
        jax.tree.map(
            assert_shards_match, jax.jit(both, static_argnums=2)(x, p, "auto"), expected[1]
        )


def main(axes, calls, port=None, process=None):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_disable_most_optimizations", True)  # It compiles three times faster.
    jax.config.update("jax_num_cpu_devices", 2 if port else 4)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(process),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    mesh = {
        "explicit": lambda: jax.make_mesh((4,), ("rows",), (AxisType.Explicit,)),
        "auto": lambda: jax.make_mesh((2, 2), ("hosts", "chips"), (AxisType.Auto,) * 2),
    }[axes]()
    rng = np.random.default_rng(0)
    x, w, p = rng.normal(size=(N, 2)), 0.5 + rng.random(N), rng.normal(size=(52, 2))
    w[-3:] = 0
    for name in calls.split(","):
        if name == "lattice":
            check_lattice(mesh, rng)
            continue
        if name == "adapt":
            check_adaptive(mesh, np.float32(np.exp(x)), np.float32(p))
            continue
        rows = [x, (2 * x).round()] if name == "select" else [x]
        check(
            CALLS[name], mesh, [[np.float32(a) for a in (x, w, p)] for x in rows], "select" in name
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
