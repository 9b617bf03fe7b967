#!/usr/bin/env bash
# Runs the tests and then the benchmark on a GPU, and writes the table to gpu-benchmark.md.
set -euo pipefail
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false
python -c 'import jax, sys; sys.exit(0 if jax.default_backend() == "gpu" else "JAX sees no GPU.")'
python -m pytest -n 4 -m ""
python experiments/benchmark.py --output gpu-benchmark.md
