"""Two classic data sets from R 4.2.2. NOTICE.md, beside this file, has their credit and licence."""

from importlib import resources

import numpy as np
from numpy.typing import NDArray

__all__ = ["faithful", "quakes"]


def faithful() -> NDArray[np.float64]:
    """Eruptions of the Old Faithful geyser: duration and wait until the next, both in minutes.

    Supplied to R by W. Härdle (Smoothing Techniques with Implementation in S, 1991). See also
    Azzalini and Bowman (1990), Applied Statistics 39, 357-365.

    >>> faithful().shape
    (272, 2)
    """
    return _load("faithful.csv")


def quakes() -> NDArray[np.float64]:
    """Earthquakes near Fiji: latitude and longitude in degrees, and depth in km.

    From John Woodhouse (Geophysics, Harvard), through the Harvard PRIM-H project. R's table also
    has the magnitude and the number of stations, which are left out.

    >>> quakes().shape
    (1000, 3)
    """
    return _load("quakes.csv")


def _load(name: str) -> NDArray[np.float64]:
    with resources.files(__name__).joinpath(name).open() as file:
        return np.loadtxt(file, delimiter=",", skiprows=1)
