"""How well fits do: calibration, error against rejection, criteria, and gaps to the MLE."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.special import ndtri
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils.validation import check_is_fitted

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_between, require_choice, require_count
from bayesgda.core.structures import CODES
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.mle.leaderboard import CRITERIA
from bayesgda.report.calibration import N_BINS, Outcomes, read_truth
from bayesgda.report.fits import winner
from bayesgda.report.plot.style import (
    ALMOST_ALL,
    GREY,
    INK,
    LITERAL,
    Panel,
    colours,
    line_key,
    marker,
)

_DASHES = "-", "--", "-.", ":"
_BOUND: Any = {"marker": "1", "s": 45, "linewidths": 1}
_MOST_STEPS = 2000  # of a curve, which is more than a figure has pixels


def reliability(
    models: Any,
    X: TableLike,
    y: LabelsLike,
    *,
    n_bins: int = N_BINS,
    prob: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Plot how often the predicted class is right against the probability that it was given.

    Points below the diagonal are overconfident. A marker's area grows with the rows in its bin.

    Parameters
    ----------
    models : fitted classifier, or a list or a dict of them by name
        Any with `predict_proba` will do, pipelines and other libraries' included.
    X, y : array-like
        Labelled rows, best held out from the fits.
    n_bins : int, default 10
        Bins of equal width from 0 to 1.
    prob : float, default 0.9
        The coverage of the bars, which are Wilson intervals for each bin's accuracy.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    n_bins = require_count(n_bins, "n_bins")
    z = ndtri((1 + require_between(prob, "prob", 0, ALMOST_ALL)) / 2)
    judged, panel, least = _judge(models, X, y), Panel(ax, (4.8, 4.2)), 1.0
    for k, ((name, outcomes), colour) in enumerate(zip(judged, colours(len(judged)), strict=True)):
        confidence, accuracy, n = outcomes.calibration(n_bins).to_numpy().T
        centre = (n * accuracy + z**2 / 2) / (n + z**2)
        half = z * np.sqrt(n * accuracy * (1 - accuracy) + z**2 / 4) / (n + z**2)
        panel.ax.vlines(confidence, centre - half, centre + half, colour, linewidth=1, alpha=0.5)
        panel.ax.plot(confidence, accuracy, color=colour, linewidth=1.2)
        sizes = 14 + 70 * np.sqrt(n / n.sum())
        panel.ax.scatter(
            confidence, accuracy, sizes, colour, marker=marker(k), ec="white", lw=0.5, zorder=3
        )
        panel.entries.append((line_key(color=colour, marker=marker(k), markersize=5), name))
        least = min(least, confidence.min())
    least, lowest = min(least, 0.5) - 0.04, panel.ax.dataLim.y0 - 0.03
    diagonal = panel.ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=1, zorder=1)
    panel.entries.append((diagonal[0], "Calibrated"))
    panel.ax.set(xlim=(least, 1.02), ylim=(min(least, lowest), 1.03))
    return panel.finish("Probability of the predicted class", "Share correct", inside=True)


def rejection(models: Any, X: TableLike, y: LabelsLike, *, ax: Axes | None = None) -> Axes:
    """Plot the error on the rows that remain as the least certain are rejected.

    Parameters
    ----------
    models, X, y
        As in `reliability`. Rows of equal certainty are rejected together.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    judged, panel = _judge(models, X, y), Panel(ax, (5.2, 3.8))
    for k, ((name, outcomes), colour) in enumerate(zip(judged, colours(len(judged)), strict=True)):
        style: Any = {"color": colour, "linestyle": _DASHES[k % len(_DASHES)], "linewidth": 1.6}
        rejected, error = _error_curve(outcomes)
        (line,) = panel.ax.step(rejected, error, where="post", zorder=3, **style)
        panel.entries.append((line, name))
    top = max(panel.ax.dataLim.y1 * 1.05, 0.01)
    panel.ax.set(xlim=(0, 1), ylim=(-0.01 * top, top))  # so that no error still shows as a line
    panel.ax.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    panel.ax.xaxis.set_major_formatter(PercentFormatter(1))
    panel.ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    return panel.finish("Rows rejected", "Error on the rest", inside=True)


def _error_curve(outcomes: Outcomes) -> tuple[Array, Array]:
    levels = np.unique(-outcomes.confidence, return_inverse=True)[1]
    kept, wrong = np.bincount(levels).cumsum(), np.bincount(levels, ~outcomes.is_right).cumsum()
    steps = np.linspace(len(kept) - 1, 0, min(len(kept), _MOST_STEPS)).round().astype(int)
    error = (wrong / kept)[steps]
    return np.append(1 - kept[steps] / kept[-1], 1), np.append(error, error[-1])


def _judge(models: Any, X: TableLike, y: LabelsLike) -> list[tuple[Any, Outcomes]]:
    """Return the name and the outcomes of each of one or more classifiers."""
    if isinstance(X, BaseEstimator):
        raise TypeError("X is an estimator. To show several fits, pass them as one list or dict.")
    if isinstance(models, Mapping):
        names, models = list(models), list(models.values())
    else:
        models = list(models) if isinstance(models, list | tuple) else [models]
        names = [type(model).__name__ for model in models]
        names = names if len(set(names)) == len(names) else list(map(repr, models))
    if not models:
        raise ValueError("models is empty.")
    judged = []
    for name, model in zip(names, models, strict=True):
        if not (isinstance(model, BaseEstimator) and is_classifier(model)):
            raise TypeError(f"This plot needs classifiers; got {type(model).__name__}.")
        proba = np.asarray(model.predict_proba(X))
        unlabeled = getattr(winner(model), "unlabeled", None)
        judged.append(
            (name, Outcomes.of(proba, read_truth(y, len(proba), model.classes_, unlabeled)))
        )
    return judged


def bic_curves(search: Any, *, criterion: str | None = None, ax: Axes | None = None) -> Axes:
    """Plot each covariance structure's criterion against the number of components.

    A colour stands for a shape and orientation; its curve is dashed if the volumes are equal.
    Excluded candidates leave gaps, and the best is ringed. A criterion that is only an upper bound
    has a thin three-pointed marker.

    Parameters
    ----------
    search : fitted GMMSearch, or its ``results_``
    criterion : {"bic", "icl", "aic"}, default the search's own, or "bic" for a table
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    if hasattr(search, "criterion"):
        check_is_fitted(search, "results_")
        search, criterion = search.results_, criterion or search.criterion
    if not isinstance(search, pd.DataFrame) or "n_components" not in search:
        raise TypeError("bic_curves takes a fitted GMMSearch, or its results_.")
    criterion = require_choice(criterion or "bic", "criterion", CRITERIA)
    table = search.pivot(index="n_components", columns="covariance_type", values=criterion)
    marked = search.assign(upper_bound=search.get("upper_bound", False))
    bounds = marked.pivot(index="n_components", columns="covariance_type", values="upper_bound")
    bounds = bounds.eq(True)
    panel, codes = Panel(ax), [code for code in (*CODES, "E", "V") if code in table]
    families = list(dict.fromkeys(code[1:] for code in codes))
    for code in codes:
        k, is_equal = families.index(code[1:]), code[0] == "E"
        colour, is_bound = colours(len(families))[k], bounds[code].to_numpy()
        (line,) = panel.ax.plot(
            table[code],
            markevery=~is_bound,
            color=colour,
            linestyle="--" if is_equal else "-",
            linewidth=1,
            marker=marker(k),
            markersize=4.5,
            markerfacecolor="white" if is_equal else None,
        )
        panel.ax.scatter(table.index[is_bound], table[code][is_bound], color=colour, **_BOUND)
        panel.entries.append((line, code))
    if bounds.any(axis=None):
        key = line_key(color=GREY, marker=_BOUND["marker"], markersize=7, linestyle="")
        panel.entries.append((key, "Upper bound"))
    size, code = table.stack().dropna().idxmin()
    ring: Any = {
        "color": INK,
        "marker": "o",
        "markersize": 11,
        "fillstyle": "none",
        "linestyle": "",
    }
    (best,) = panel.ax.plot(size, table.loc[size, code], **ring)
    panel.entries.append((best, f"Best: {code}, {size}"))
    panel.ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return panel.finish("Number of components", f"{criterion.upper()} (lower is better)")


def gaps(parameters: pd.DataFrame, prob: float, ax: Axes | None) -> Axes:
    """Draw rows of `Comparison.parameters`, each measured in its own posterior sds."""
    width = 5 + 0.07 * max(map(len, parameters.index), default=0)  # long names need room
    panel, places = Panel(ax, (width, 1.2 + 0.22 * len(parameters))), np.arange(len(parameters))
    lower, upper = (
        (parameters[end] - parameters["mean"]) / parameters["sd"] for end in ("lower", "upper")
    )
    bar, dot = colours(2)
    panel.ax.axvline(0, color=GREY, linewidth=0.8, zorder=1)
    intervals = panel.ax.hlines(places, lower, upper, bar, linewidth=4, alpha=0.45)
    (points,) = panel.ax.plot(parameters["gap"], places, "D", color=dot, mec=INK, mew=0.5, ms=5.5)
    panel.entries += [(points, "MLE"), (intervals, f"{100 * prob:g}% interval")]
    panel.ax.set_yticks(places, parameters.index, fontsize="small", **LITERAL)
    panel.ax.tick_params(axis="y", length=0)
    panel.ax.set_ylim(len(places) - 0.4, -0.6 if panel.is_own else -2.4)  # room for a legend inside
    return panel.finish("Distance from the posterior mean (sds)", "")
