"""Test densities whose estimation errors are known exactly, for judging a bandwidth."""

from jaxkde.theory._catalogue import marron_wand, wand_jones
from jaxkde.theory._normal_mixture import NormalMixture

__all__ = ["NormalMixture", "marron_wand", "wand_jones"]
