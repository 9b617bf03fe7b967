"""The test densities: the standard ones for d = 1 and 2, and five each for d = 3, 5 and 10."""

import numpy as np

from jaxkde.theory import NormalMixture, marron_wand, wand_jones


def shapes(d: int) -> dict[str, NormalMixture]:
    identity, ones = np.eye(d), np.ones(d)
    correlated = 0.6 ** abs(np.subtract.outer(range(d), range(d)))
    arms = [np.diag(np.where(np.arange(d) % 2 == k, 1, 0.3**2)) for k in (0, 1)]
    angles, shrinking = np.linspace(0, np.pi, 7), np.array([1, 2 / 3, 5 / 9])
    arc = 2 * (np.outer(np.cos(angles), identity[0]) + np.outer(np.sin(angles), identity[1]))
    return {
        "normal": NormalMixture([1], [0 * ones], [correlated]),
        "two clusters": NormalMixture([0.5, 0.5], [0 * ones, 5 * identity[0]], [correlated] * 2),
        "cross": NormalMixture([0.5, 0.5], [0 * ones] * 2, arms),
        "skewed": NormalMixture(
            [0.2, 0.2, 0.6],
            np.outer([0, 1 / 2, 13 / 12], ones),
            shrinking[:, None, None] ** 2 * identity[None],
        ),
        "arc": NormalMixture(np.full(7, 1 / 7), arc, [0.5**2 * identity] * 7),
    }


MIXTURES = {f"MW{k}": marron_wand(k) for k in range(1, 16)}
MIXTURES |= {f"WJ{letter}": wand_jones(letter) for letter in "ABCDEFGHIJKL"}
MIXTURES |= {f"{name}, d = {d}": truth for d in (3, 5, 10) for name, truth in shapes(d).items()}
