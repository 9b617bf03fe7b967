import json
from pathlib import Path

import jax
import numpy as np
from scipy import linalg

import jaxkde
from jaxkde._inputs.sample import read_sample
from jaxkde._kernels import GAUSSIAN
from jaxkde._selection.problem import pose
from jaxkde._selection.select import Options, prepare

DATA = Path(__file__).parent / "data"
REFERENCE = json.loads((DATA / "reference.json").read_text())


def real_data(name):
    """A data set of shape (n, d)."""
    if name == "faithful_eruptions":
        return jaxkde.datasets.faithful()[:, :1]
    if name in jaxkde.datasets.__all__:
        return getattr(jaxkde.datasets, name)()
    return np.loadtxt(DATA / f"{name}.csv", delimiter=",", skiprows=1, ndmin=2)


def widths(H, other):
    """The least to the greatest ratio, over directions, of two bandwidths' standard deviations."""
    H, other = np.asarray(H, float), np.asarray(other, float)
    return np.sqrt(linalg.eigvalsh(H, other)) if H.ndim == 2 else np.atleast_1d(H / other)


def assert_same_bandwidth(H, other, tolerance):
    np.testing.assert_allclose(widths(H, other), 1, atol=tolerance, rtol=0)


def scott(data):
    n, d = data.shape
    return np.cov(data.T).reshape(d, d) * n ** (-2 / (d + 4))


def metropolis(steps, rng):
    """A chain on the standard normal, with these (n, d) proposed steps."""
    chain = np.zeros_like(steps)
    for i in range(1, len(steps)):
        proposal = chain[i - 1] + steps[i]
        accept = 2 * np.log(rng.random()) < (chain[i - 1] ** 2 - proposal**2).sum()
        chain[i] = proposal if accept else chain[i - 1]
    return chain


def anchor_of(data, weights=None, *, pooled=False):
    """The covariance that shapes the default's bandwidth; or, `pooled`, the plug-in's pilots."""
    request, plan = prepare(*read_sample(data, weights), GAUSSIAN, Options(), parts=True)
    problem = pose(request, plan, untie=True)
    root = np.asarray(problem.pooled if pooled else problem.anchor, float)
    return root @ root.T


def random_covariance(rng, d):
    root = rng.normal(size=(d, d)) / np.sqrt(d)
    return 0.2 * (root @ root.T + np.eye(d))


def assert_derivatives(f, args, rng, *, step=1e-4, rtol=1e-5):
    """Checks a scalar f along a random line: forward and reverse, first and second order."""

    def direction(arg):
        v = rng.normal(size=np.shape(arg))
        is_matrix = v.ndim == 2 and v.shape[0] == v.shape[1]
        return (v + v.T) / 10 if is_matrix else v * np.minimum(np.abs(arg), 1)

    directions = [direction(arg) for arg in args]

    def along(t):
        return f(*(arg + t * v for arg, v in zip(args, directions, strict=True)))

    value = jax.jit(along)
    # One program gives the reverse slope, and the forward derivatives of the value and the slope.
    forward = jax.jit(lambda t: jax.jvp(jax.value_and_grad(along), (t,), (1.0,)))
    (_, slope), (forward_first, forward_second) = forward(0.0)
    first = (value(step) - value(-step)) / (2 * step)
    second = (forward(step)[0][1] - forward(-step)[0][1]) / (2 * step)
    assert first != 0
    np.testing.assert_allclose([slope, forward_first], first, rtol=rtol)
    np.testing.assert_allclose(forward_second, second, rtol=rtol)
    np.testing.assert_allclose(jax.jit(jax.grad(jax.grad(along)))(0.0), second, rtol=rtol)
