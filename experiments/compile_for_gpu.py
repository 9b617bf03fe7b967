"""Compiles jaxkde for an H100 on a machine with no GPU, and checks its memory and its kernels.

It needs `pip install jax-cuda13-plugin` at jaxlib's version, and none of NVIDIA's libraries.
Nothing runs, so there are no timings. It exits with an error if a program is over its limit.
"""

import argparse
import functools
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.experimental import topologies

import jaxkde

# XLA's description of the target, with the figures of an H100 SXM.
DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 1024,
    "shared_memory_per_block_optin": 227 * 1024,
    "shared_memory_per_core": 228 * 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 85 * 10**9,
    "memory_bandwidth": 3352 * 10**9,
    "cuda_compute_capability": "{ major: 9 }",
}
Row = tuple[str, float, float]  # What was measured, its value, and its limit.


@functools.cache
def h100() -> jax.sharding.Sharding:
    jax.devices()  # Loads the plugin.
    fields = " ".join(f"{name}: {value}" for name, value in DEVICE.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "H100" gpu_device_info {{ {fields} }} '
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 22 }"
    )
    machine = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return jax.sharding.SingleDeviceSharding(machine.devices[0])


def build(function: Callable[..., Any], *shapes: tuple[int, ...]) -> jax.stages.Compiled:
    arguments = [jax.ShapeDtypeStruct(shape, "float32", sharding=h100()) for shape in shapes]
    # Autotuning would need the device.
    return jax.jit(function).lower(*arguments).compile({"xla_gpu_autotune_level": "0"})


def computations(program: jax.stages.Compiled) -> dict[str, str]:
    return dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*?\{$(.*?)^\}", program.as_text(), re.M | re.S))


def tiles_written(program: jax.stages.Compiled, least: int) -> int:
    """How many arrays of at least this size its kernels write to memory."""
    fused = set(re.findall(r"calls=%([\w.-]+)", program.as_text()))
    text = "".join(body for name, body in computations(program).items() if name not in fused)
    results = " ".join(re.findall(r" = (.*?) (?:fusion|custom-call)\(", text))
    shapes = re.findall(r"\b(?:f32|pred|s32)\[([\d,]+)\]", results)
    return sum(math.prod(map(int, shape.split(","))) >= least for shape in shapes)


def kernels(bodies: dict[str, str], name: str) -> int:
    """In a computation, and once for each loop and branch within it."""
    body = bodies[name]
    branches = re.findall(r"branch_computations=\{(.*?)\}", body)
    inner = re.findall(r"(?:body|condition|true_computation|false_computation)=%([\w.-]+)", body)
    inner += re.findall(r"%([\w.-]+)", " ".join(branches))
    own = len(re.findall(r" (?:fusion|custom-call|copy|sort)\(", body))
    return own + sum(kernels(bodies, callee) for callee in inner)


def select(x: jax.Array, **options: Any) -> jax.Array:
    return jaxkde.select_bandwidth(x, **options).bandwidth


def batches() -> Iterator[Row]:
    for n in 2048, 4000:
        program = build(jax.vmap(select), (1000, n, 2))
        gigabytes = program.memory_analysis().temp_size_in_bytes / 1e9
        yield f"GB for 1,000 selections of {n:,} × 2 rows", gigabytes, 4


def tiles() -> Iterator[Row]:
    sums = {
        "pdf": lambda y, x, H: jaxkde.pdf(y, x, H, method="exact").sum(),
        "logpdf": lambda y, x, H: jaxkde.logpdf(y, x, H, method="exact").sum(),
        "lscv": lambda y, x, H: jaxkde.lscv(x, H),
    }
    for n, d in (12_000, 2), (30_000, 8):  # XLA decides by the size of a tile, too.
        for name, function in sums.items():
            shapes = (n, d), (n, d), (d, d)
            value, slope = build(function, *shapes), build(jax.grad(function, (0, 1, 2)), *shapes)
            yield f"tiles written by `{name}`, d = {d}", tiles_written(value, 100 * n), 0
            yield f"tiles written by its gradient, d = {d}", tiles_written(slope, 100 * n), 1


def steps() -> Iterator[Row]:
    program = build(functools.partial(select, max_steps=777), (2048, 2))
    bodies = computations(program)
    loops = re.findall(r"body=%([\w.-]+)", program.as_text())
    # The optimiser's loop is the one that compares its count with max_steps.
    (loop,) = (name for name in loops if "777" in _with_fusions(bodies, name))
    yield "kernels in an optimiser step, d = 2", kernels(bodies, loop), 50


def binning() -> Iterator[Row]:
    for d in 1, 2:
        program = build(lambda x: jaxkde.fit(x, 0.1).grid().density, (2**22, d))
        scatters = re.findall(r"= (\w+)\[.* scatter\(", program.as_text())
        # A GPU adds floats atomically, but a complex number by a loop of compare-and-swap.
        slow = sum(kind.startswith("c") for kind in scatters) if scatters else math.inf
        yield f"scatters without native atomic adds in a grid, d = {d}", slow, 0


def lattices() -> Iterator[Row]:
    for d in 1, 2, 3:
        slope = jax.grad(lambda y, x: jaxkde.logpdf(y, x, 0.1).sum(), (0, 1))
        gigabytes = build(slope, (10**6, d), (10**6, d)).memory_analysis().temp_size_in_bytes / 1e9
        yield f"GB for the gradient of `logpdf` at a million rows and points, d = {d}", gigabytes, 4


def _with_fusions(bodies: dict[str, str], name: str) -> str:
    called = re.findall(r"calls=%([\w.-]+)", bodies[name])
    text = bodies[name] + "".join(bodies[callee] for callee in called)
    return " ".join(re.findall(r"constant\((\d+)\)", text))


CHECKS = {check.__name__: check for check in (batches, tiles, steps, binning, lattices)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    jax.config.update("jax_platforms", "cpu")
    print("| measurement | value | limit |\n|---|---|---|")
    failed = False
    for name in parser.parse_args().only:
        for what, value, limit in CHECKS[name]():
            print(f"| {what} | {value:.3g} | {limit} |", flush=True)
            failed |= value > limit
    sys.exit(failed)


if __name__ == "__main__":
    main()
