"""Many devices and hosts. JAX fixes its devices at start-up, so each case is a process."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = [sys.executable, str(Path(__file__).with_name("sharded.py"))]


@pytest.mark.slow
def test_four_devices():
    subprocess.run([*SCRIPT, "explicit", "logpdf,lscv"], check=True, timeout=900)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axes", "calls"),
    [
        ("explicit", "pdf,odd points,loo_logpdf,lscv by fft,grid,adapt,lattice"),
        ("explicit", "select"),
        ("auto", "pdf,logpdf,lscv,grid"),
        ("auto", "select by fft"),
    ],
)
def test_every_call_on_four_devices(axes, calls):
    subprocess.run([*SCRIPT, axes, calls], check=True, timeout=1800)


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    command = [*SCRIPT, "explicit", "pdf,logpdf,lscv,grid,select", port]
    processes = [subprocess.Popen([*command, number]) for number in "01"]
    try:
        assert [process.wait(timeout=1800) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
