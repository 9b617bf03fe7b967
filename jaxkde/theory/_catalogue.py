"""The standard test densities, each written as rows of (weight, mean, standard deviation)."""

import numbers
from collections.abc import Iterable

import numpy as np

from jaxkde._inputs.arrays import check_choice
from jaxkde.theory._normal_mixture import NormalMixture

_Row = tuple[float, float, float]


def _bimodal(weight: float) -> list[_Row]:
    return [(weight, -1, 2 / 3), (weight, 1, 2 / 3)]


def _spikes(weight: float, means: Iterable[float], sd: float) -> list[_Row]:
    return [(weight, mean, sd) for mean in means]


_MARRON_WAND: list[list[_Row]] = [
    [(1, 0, 1)],
    [(1 / 5, 0, 1), (1 / 5, 1 / 2, 2 / 3), (3 / 5, 13 / 12, 5 / 9)],
    [(1 / 8, 3 * ((2 / 3) ** k - 1), (2 / 3) ** k) for k in range(8)],
    [(2 / 3, 0, 1), (1 / 3, 0, 1 / 10)],
    [(1 / 10, 0, 1), (9 / 10, 0, 1 / 10)],
    _bimodal(1 / 2),
    _spikes(1 / 2, [-3 / 2, 3 / 2], 1 / 2),
    [(3 / 4, 0, 1), (1 / 4, 3 / 2, 1 / 3)],
    [*_spikes(9 / 20, [-6 / 5, 6 / 5], 3 / 5), (1 / 10, 0, 1 / 4)],
    [(1 / 2, 0, 1), *_spikes(1 / 10, np.arange(-2, 3) / 2, 1 / 10)],
    _bimodal(49 / 100) + _spikes(1 / 350, np.arange(-3, 4) / 2, 1 / 100),
    [(1 / 2, 0, 1), *[(2 ** (1 - k) / 31, k + 1 / 2, 2**-k / 10) for k in range(-2, 3)]],
    _bimodal(46 / 100)
    + _spikes(1 / 300, [-1 / 2, -1, -3 / 2], 1 / 100)
    + _spikes(7 / 300, [1 / 2, 1, 3 / 2], 7 / 100),
    [(2 ** (5 - k) / 63, (65 - 96 / 2**k) / 21, 32 / 63 / 2**k) for k in range(6)],
    _spikes(2 / 7, [-15 / 7, -3 / 7, 9 / 7], 2 / 7)
    + _spikes(1 / 21, [16 / 7, 18 / 7, 20 / 7], 1 / 21),
]

# Here a mean and a deviation are pairs, and a correlation follows them.
_S, _T, _U = (2 / 3, 2 / 3), (3 / 5, 3 / 5), (3 / 5, 7 / 10)
_WAND_JONES: dict[str, list[tuple[float, tuple[float, float], tuple[float, float], float]]] = {
    "A": [(1, (0, 0), (1 / 2, 1), 0)],
    "B": [(1, (0, 0), (1, 1), 0.7)],
    "C": [(weight, (mean, mean), (sd, sd), 0) for weight, mean, sd in _MARRON_WAND[1]],
    "D": [(2 / 3, (0, 0), (1, 2), 0.5), (1 / 3, (0, 0), (2 / 3, 1 / 3), -0.5)],
    "E": [(1 / 2, (-1, 0), _S, 0), (1 / 2, (1, 0), _S, 0)],
    "F": [(1 / 2, (-3 / 2, 0), (1 / 4, 1), 0), (1 / 2, (3 / 2, 0), (1 / 4, 1), 0)],
    "G": [(1 / 2, (-1, 1), _S, 0.6), (1 / 2, (1, -1), _S, 0.6)],
    "H": [(1 / 2, (1, -1), _S, 0.7), (1 / 2, (-1, 1), _S, 0)],
    "I": [
        (9 / 20, (-6 / 5, 6 / 5), _T, 0.3),
        (9 / 20, (6 / 5, -6 / 5), _T, -0.6),
        (1 / 10, (0, 0), (1 / 4, 1 / 4), 0.2),
    ],
    "J": [(1 / 3, (-6 / 5, 0), _T, 0.7), (1 / 3, (6 / 5, 0), _T, 0.7), (1 / 3, (0, 0), _T, -0.7)],
    "K": [
        (3 / 7, (-1, 0), _U, 0.6),
        (3 / 7, (1, 2 / 3**0.5), _U, 0),
        (1 / 7, (1, -2 / 3**0.5), _U, 0),
    ],
    "L": [
        (1 / 8, (-1, 1), _S, 0.4),
        (3 / 8, (-1, -1), _S, 0.6),
        (1 / 8, (1, -1), _S, -0.7),
        (3 / 8, (1, 1), _S, -0.5),
    ],
}


def marron_wand(k: int) -> NormalMixture:
    """Density k of Marron and Wand (1992), Annals of Statistics 20. Its draws are scalars.

    1 Gaussian, 2 skewed unimodal, 3 strongly skewed, 4 kurtotic unimodal, 5 outlier, 6 bimodal,
    7 separated bimodal, 8 skewed bimodal, 9 trimodal, 10 claw, 11 double claw, 12 asymmetric claw,
    13 asymmetric double claw, 14 smooth comb, 15 discrete comb.

    >>> marron_wand(6).means.tolist()
    [-1.0, 1.0]
    """
    if not isinstance(k, numbers.Integral) or not 1 <= k <= len(_MARRON_WAND):
        raise ValueError(f"k must be an integer from 1 to {len(_MARRON_WAND)}, not {k!r}.")
    weights, means, sd = np.array(_MARRON_WAND[k - 1], float).T
    return NormalMixture(weights, means, sd**2)


def wand_jones(letter: str) -> NormalMixture:
    """The bivariate density with this letter in Wand and Jones (1993), JASA 88.

    A uncorrelated normal, B correlated normal, C skewed, D kurtotic, E to H bimodal, I to K
    trimodal, L quadrimodal.

    >>> wand_jones("B").covariances.tolist()
    [[[1.0, 0.7], [0.7, 1.0]]]
    """
    key = letter.upper() if isinstance(letter, str) else letter
    check_choice("letter", key, _WAND_JONES)
    weights, means, sd, rho = (np.array(x, float) for x in zip(*_WAND_JONES[key], strict=True))
    correlations = np.where(np.eye(2), 1, rho[:, None, None])
    return NormalMixture(weights, means, sd[:, :, None] * correlations * sd[:, None])
