"""The look that the plots share: colours, markers, and text that stays as it was typed."""

from typing import Any

import matplotlib.pyplot as plt
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.lines import Line2D

INK, GREY = "#222222", "#999999"
ALMOST_ALL = 0.99999  # the most probability that an ellipse or a bar can hold and stay finite
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}

# Both palettes were designed for colour-blind readers: Okabe and Ito's, and Petroff's ten.
_FEW = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"]
_MANY = [
    "#3f90da",
    "#ffa90e",
    "#bd1f01",
    "#94a4a2",
    "#832db6",
    "#a96b59",
    "#e76300",
    "#b9ac70",
    "#717581",
    "#92dadd",
]
_MARKERS = "os^DvP<X>p*"  # eleven, so that colour and marker recur together only after 110
_LEGEND_ROWS = 18

Entries = list[tuple[Artist, Any]]


def colours(n: int) -> list[str]:
    """Return a colour for each of `n` groups."""
    palette = _FEW if n <= len(_FEW) else _MANY
    return [palette[k % len(palette)] for k in range(n)]


def marker(k: int) -> str:
    """Return the marker of group `k`, which tells it apart without colour."""
    return _MARKERS[k % len(_MARKERS)]


def line_key(**style: Any) -> Line2D:
    """Return a line that exists only for a legend."""
    return Line2D([], [], **{"color": INK, **style})


def group_keys(names: list[Any]) -> Entries:
    """Return a legend entry for each class or component."""
    return [
        (line_key(color=colour, marker=marker(k), markersize=5.5, linestyle=""), name)
        for k, (name, colour) in enumerate(zip(names, colours(len(names)), strict=True))
    ]


def add_legend(owner: Axes | FigureBase, entries: Entries, **options: Any) -> None:
    """Add a legend that neither typesets its labels nor drops those that start with "_"."""
    defaults: Any = {
        "fontsize": "small",
        "frameon": False,
        "ncols": -(-len(entries) // _LEGEND_ROWS),
    }
    legend = owner.legend([key for key, _ in entries], [""] * len(entries), **defaults | options)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=str(label), **LITERAL)


class Panel:
    """The axes of one plot, new unless given, and the entries of its legend."""

    def __init__(self, ax: Axes | None, size: tuple[float, float] = (6.6, 4.2)) -> None:
        if ax is not None and not isinstance(ax, Axes):
            raise TypeError(f"ax must be one Matplotlib Axes; got {type(ax).__name__}.")
        self.is_own = ax is None
        self.ax = plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax
        self.entries: Entries = []

    def finish(self, xlabel: Any, ylabel: Any, *, inside: bool = False) -> Axes:
        """Label the axes and add the legend, which goes outside only in a figure of our own."""
        self.ax.set_xlabel(str(xlabel), **LITERAL)
        self.ax.set_ylabel(str(ylabel), **LITERAL)
        self.ax.spines[["top", "right"]].set_visible(False)
        if self.entries and self.is_own and not inside:
            add_legend(self.ax, self.entries, loc="upper left", bbox_to_anchor=(1, 1))
        elif self.entries:
            box = {"frameon": True, "edgecolor": "none", "framealpha": 0.8}
            add_legend(self.ax, self.entries, loc="best", ncols=-(-len(self.entries) // 8), **box)
        return self.ax
