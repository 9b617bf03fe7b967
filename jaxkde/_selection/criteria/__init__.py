"""The criteria, a file each. To add one, write its `build` and list it here."""

from collections.abc import Callable
from typing import NamedTuple

from jaxkde._selection.criteria import auto, likelihood, lscv, mixture, normal, own, plugin, scv
from jaxkde._selection.criteria.amise import Estimate
from jaxkde._selection.driver import Criterion
from jaxkde._selection.plan import Plan, UsersCriterion
from jaxkde._selection.problem import Problem


class Recipe(NamedTuple):
    build: Callable[[Problem, Plan], Criterion | Estimate]
    untie: bool  # Whether it sees the rows with their ties dealt with, or as they were given.
    falls_back: bool  # To "auto", where it has no sound minimum.
    descends: bool = True  # Or else it gives an `Estimate` in one go.
    by_rows: bool = False  # Whether it reads single rows, and so has no use for counts or an FFT.


RECIPES = {
    "auto": Recipe(auto.build, untie=True, falls_back=False),
    "lscv": Recipe(lscv.build, untie=False, falls_back=True),
    "plugin": Recipe(plugin.build, untie=True, falls_back=False, descends=False),
    "normal": Recipe(normal.build, untie=False, falls_back=False, descends=False),
    "mixture": Recipe(mixture.build, untie=True, falls_back=True),
    "scv": Recipe(scv.build, untie=True, falls_back=True),
    "likelihood": Recipe(likelihood.build, untie=False, falls_back=True, by_rows=True),
}
_OWN = Recipe(own.build, untie=False, falls_back=True, by_rows=True)


def recipe_for(criterion: str | UsersCriterion) -> Recipe:
    return _OWN if callable(criterion) else RECIPES[criterion]
