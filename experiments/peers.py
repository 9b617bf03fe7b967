"""Other libraries, set up to compute what jaxkde computes.

Each function returns the call to time, or raises ImportError if its library is missing. The
density peers take data whose sample covariance is the identity, and a scalar bandwidth h.
"""

import math
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from timing import Call, Timed


def jitted(function: Callable[..., Any], *args: Any) -> Call:
    compiled, arrays = jax.jit(function), jax.device_put(args)
    return lambda: compiled(*arrays)


def jax_scipy(points: Array, data: Array, h: float, method: str) -> Array:
    return getattr(jax.scipy.stats.gaussian_kde(data.T, h), method)(points.T)


def _squared_distances(a: Any, b: Any) -> Any:
    # One coordinate at a time: several times faster than broadcasting to (m, n, d).
    return sum((a[:, k, None] - b[None, :, k]) ** 2 for k in range(a.shape[1]))


def _peak(h: float, d: int) -> float:
    return (2 * math.pi * h**2) ** (-d / 2)


def dense_pdf(points: Array, data: Array, h: float) -> Array:
    return jnp.exp(-_squared_distances(points / h, data / h) / 2).mean(1) * _peak(h, data.shape[1])


def product_logpdf(points: Array, data: Array, h: float) -> Array:
    """With |x − y|² expanded, which is the usual dense form in many dimensions."""
    y, x = points / h, data / h
    r2 = (y**2).sum(1)[:, None] + (x**2).sum(1)[None] - 2 * jnp.matmul(y, x.T, precision="highest")
    log_peak = -x.shape[1] / 2 * jnp.log(2 * math.pi * h**2)
    return jax.nn.logsumexp(-r2 / 2, 1) - math.log(len(x)) + log_peak


def _broadcast_distances(a: Array, b: Array) -> Array:
    return ((a[:, None] - b[None]) ** 2).sum(-1)


def dense_lscv(data: Array, H: Array, *, tuned: bool) -> Array:
    distances = _squared_distances if tuned else _broadcast_distances
    (n, d), root = data.shape, jnp.linalg.cholesky(H)
    u = jax.scipy.linalg.solve_triangular(root, data.T, lower=True).T
    e, weight = jnp.exp(-distances(u, u) / 4), 2 ** (1 + d / 2) / (n * (n - 1.0))
    total = (e / float(n) ** 2 - weight * e * e).sum() + weight * n
    return total / ((4 * math.pi) ** (d / 2) * jnp.diag(root).prod())


def torch_pdf(points: np.ndarray, data: np.ndarray, h: float) -> Call:
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise ImportError("this build of torch has no CUDA")
    y, x = (torch.tensor(a / h, device=device) for a in (points, data))
    mean = torch.compile(lambda y, x: torch.exp(-_squared_distances(y, x) / 2).mean(1))
    return lambda: mean(y, x).cpu().numpy() * _peak(h, data.shape[1])


def scipy_pdf(points: np.ndarray, data: np.ndarray, h: float) -> Call:
    from scipy.stats import gaussian_kde

    return lambda: gaussian_kde(data.T, h)(points.T)


def scipy_ecdf(points: np.ndarray, data: np.ndarray) -> Call:
    from scipy.stats import ecdf

    return lambda: ecdf(data).cdf.evaluate(points)


def sklearn_pdf(points: np.ndarray, data: np.ndarray, h: float) -> Call:
    from sklearn.neighbors import KernelDensity

    return lambda: np.exp(KernelDensity(bandwidth=h, rtol=1e-5).fit(data).score_samples(points))


def statsmodels_pdf(points: np.ndarray, data: np.ndarray, h: float) -> Call:
    from statsmodels.nonparametric.kernel_density import KDEMultivariate

    d = data.shape[1]
    return lambda: KDEMultivariate(data, "c" * d, [h] * d, rng=0).pdf(points)


def keops_pdf(points: np.ndarray, data: np.ndarray, h: float) -> Call:
    from pykeops.numpy import LazyTensor

    y, x = LazyTensor(points[:, None] / h), LazyTensor(data[None] / h)
    scale = _peak(h, data.shape[1]) / len(data)
    return lambda: (-y.sqdist(x) / 2).exp().sum(1)[:, 0] * scale


def kdepy_grid(data: np.ndarray, h: float, axes: tuple[Array, ...]) -> Call:
    from KDEpy import FFTKDE

    even = [np.linspace(float(axis[0]), float(axis[-1]), len(axis)) for axis in axes]
    nodes = np.stack(np.meshgrid(*even, indexing="ij"), -1)
    kde = FFTKDE(bw=h).fit(data.astype(float))
    return lambda: kde.evaluate(nodes.reshape(-1, len(axes))).reshape(nodes.shape[:-1])


def kdepy_pdf(points: np.ndarray, data: np.ndarray, h: float, nodes: int) -> Call:
    from KDEpy import FFTKDE
    from scipy.ndimage import map_coordinates

    def call() -> np.ndarray:
        d = data.shape[1]
        grid, values = FFTKDE(bw=h).fit(data).evaluate((nodes,) * d if d > 1 else nodes)
        low, high = grid[0], grid[-1]
        position = (points - low) / (high - low) * (nodes - 1)
        return map_coordinates(values.reshape((nodes,) * d), position.T, order=1)

    return call


def kerneljax_lscv(data: np.ndarray) -> Call:
    import kerneljax

    x = jnp.asarray(data)
    return lambda: np.diag(
        np.square(kerneljax.select_bandwidth(x, kerneljax.cv_ls_density).bandwidth.h)
    )


def ks_lscv(data: np.ndarray, *, binned: bool) -> Call:
    rscript = shutil.which("Rscript")
    if (
        not rscript
        or subprocess.run([rscript, "-e", "library(ks)"], capture_output=True).returncode
    ):
        raise ImportError("R's ks")
    n, d = data.shape
    program = f"""
        library(ks)
        x <- matrix(readBin(commandArgs(TRUE)[1], "double", {n * d}), ncol = {d}, byrow = TRUE)
        time <- system.time(H <- Hlscv(x, binned = {str(binned).upper()}))
        cat(time[["elapsed"]], H)
    """

    def call() -> Timed:
        with tempfile.TemporaryDirectory() as folder:
            data.astype(float).tofile(path := Path(folder, "data"))
            Path(folder, "run.R").write_text(program)
            output = subprocess.check_output([rscript, Path(folder, "run.R"), path], text=True)
        elapsed, *H = map(float, output.split())
        return Timed(np.reshape(H, (d, d)), elapsed)

    return call
