"""What every picture does with its axes."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

SHADE: dict[str, Any] = {"alpha": 0.2, "linewidth": 0}


def current_axes(ax: "Axes | None") -> "Axes":
    import matplotlib.pyplot as plt

    return plt.gca() if ax is None else ax


def alpha_for(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level}.")
    return 1 - level


def set_label(axis: "Axis", text: Any) -> None:
    """A column's name stays text, though matplotlib would read what is between two $ as maths."""
    plain: dict[str, Any] = {"parse_math": False, "usetex": False} if "$" in str(text) else {}
    axis.set_label_text(str(text), **plain)


def label(ax: "Axes", x: Any, y: Any, *_: Any) -> None:
    """Labels the axes that have no label yet."""
    for axis, text in (ax.xaxis, x), (ax.yaxis, y):
        if text is not None and not axis.get_label_text():
            set_label(axis, text)
