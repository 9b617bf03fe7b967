"""Waiting for compiled work in a way that Ctrl-C can end. XLA cannot cancel the work itself."""

import concurrent.futures
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import jax

T = TypeVar("T")


def wait_for(results: T) -> T:
    """Unlike reading the values, this wait can be interrupted."""
    try:
        return jax.block_until_ready(results)
    except KeyboardInterrupt:
        # At exit JAX would wait for the work, unless a daemon thread still holds its results.
        threading.Thread(target=_hold, args=(results,), daemon=True).start()
        raise


def _hold(results: object) -> None:
    while not all(array.is_ready() for array in jax.tree.leaves(results)):
        time.sleep(1)


def on_another_thread(work: Callable[[], T]) -> T:
    """For a program with callbacks, which JAX runs to the end on the thread that calls it."""
    outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
    # JAX keeps these settings for each thread.
    x64, device = jax.enable_x64.value, jax.default_device.value
    mesh = jax.sharding.get_mesh()

    def run() -> None:
        try:
            with jax.enable_x64(x64), jax.default_device(device), jax.set_mesh(mesh):
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome.result()
