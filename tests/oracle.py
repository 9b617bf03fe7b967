"""Every formula, written naively in float64 NumPy. Data are (n, d) and bandwidths (d, d)."""

import itertools

import numpy as np
from scipy import linalg, optimize, special


def normalised(weights, n):
    return np.full(n, 1 / n) if weights is None else weights / np.sum(weights)


def as_matrix(bandwidth, d):
    bandwidth = np.asarray(bandwidth, float)
    return bandwidth if bandwidth.ndim == 2 else np.eye(d) * bandwidth**2


def log_kernel(a, b, H):
    u = a[:, None] - b[None]
    distance = np.einsum("ijk,kl,ijl->ij", u, np.linalg.inv(H), u)
    return -distance / 2 - np.linalg.slogdet(2 * np.pi * H)[1] / 2


def logpdf(points, data, H, weights=None):
    return special.logsumexp(log_kernel(points, data, H), 1, b=normalised(weights, len(data)))


def loo_logpdf(data, H, weights=None):
    w = normalised(weights, len(data))
    rows = range(len(data))
    return np.array([logpdf(data[[i]], np.delete(data, i, 0), H, np.delete(w, i))[0] for i in rows])


def lscv(data, H, weights=None):
    w = normalised(weights, len(data))
    others = np.outer(w, w) - np.diag(w**2)
    square = w @ np.exp(log_kernel(data, data, 2 * H)) @ w
    return square - 2 * (others * np.exp(log_kernel(data, data, H))).sum() / others.sum()


def steadied_lscv(data, H, anchor, weights=None):
    """The default criterion J, for data without ties, LSCV + SE < 0 and H not oversmoothed."""
    w, d = normalised(weights, len(data)), data.shape[1]
    n, value = 1 / (w @ w), lscv(data, H, w)

    def variance(H):
        return np.linalg.det(4 * np.pi * H) ** -0.5 / n

    def product(a, b):
        return np.linalg.det(2 * np.pi * (a + b) * H) ** -0.5

    # SE² = 2 ∫t² ∫f² / n², with t = φ_2H − 2φ_H and ∫f² ≈ 2V − LSCV.
    squared_term = product(2, 2) - 4 * product(2, 1) + 4 * product(1, 1)
    error = np.sqrt(2 * squared_term * (2 * variance(H) - value)) / n
    widest = (d + 8) ** (d / 2 + 3) / (2**d * 16 * (d + 2) * special.gamma(d / 2 + 4) * n)
    unit = variance(4 * widest ** (2 / (d + 4)) * anchor)
    shape = np.linalg.solve(anchor, H)
    distortion = d * np.log(np.trace(shape) / d) - np.linalg.slogdet(shape)[1]
    stiffness = 5 + 0.2 * d * (d + 1) / 2
    return -(n ** (4 / (d + 4))) * np.log1p(-(value + error) / unit) + stiffness * distortion


def plug_in(data, anchor, weights=None):
    """The two-stage plug-in's full H for data without ties, and its last pilot's covariance."""
    w, scale = normalised(weights, len(data)), 2 * anchor
    n, d, root = 1 / (w @ w), data.shape[1], np.linalg.cholesky(scale)
    z = np.linalg.solve(root, data.T).T

    def psi(axes, g):
        u, value = (z[:, None] - z[None]) / g, np.outer(w, w)
        for k in range(d):
            gaussian = np.exp(-(u[..., k] ** 2) / 2) / np.sqrt(2 * np.pi)
            value = value * special.eval_hermitenorm(axes.count(k), u[..., k]) * gaussian
        return value.sum() / g ** (d + len(axes))

    def at_zero(r):
        return (-1) ** r * (2 * np.pi) ** (-d / 2) * np.prod(d + 2 * np.arange(r))

    g6 = (-2 * at_zero(3) / (n * 2 ** (-d / 2 - 4) * at_zero(4))) ** (1 / (d + 8))
    theta = sum(psi(axes * 2, g6) for axes in itertools.product(range(d), repeat=3))
    g4 = (-2 * at_zero(2) / (n * theta)) ** (1 / (d + 6))
    tensor = np.reshape([psi(axes, g4) for axes in itertools.product(range(d), repeat=4)], [d] * 4)

    def matrix(params):
        return linalg.expm(params.reshape(d, d) + params.reshape(d, d).T)

    def log_amise(params):
        H = matrix(params)
        variance = np.linalg.det(4 * np.pi * H) ** -0.5 / n
        return np.log(variance + np.einsum("ab,ce,abce", H, H, tensor) / 4)

    best = optimize.minimize(log_amise, -np.eye(d).ravel(), jac="3-point", tol=1e-9)
    return root @ matrix(best.x) @ root.T, g4**2 * scale


def smoothed_cross_validation(data, H, G, weights=None):
    w = normalised(weights, len(data))
    twice, once, none = (w @ np.exp(log_kernel(data, data, k * H + 2 * G)) @ w for k in (2, 1, 0))
    return (w @ w) / np.sqrt(np.linalg.det(4 * np.pi * H)) + twice - 2 * once + none
