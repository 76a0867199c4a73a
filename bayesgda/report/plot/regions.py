"""Where each class wins, and how firmly."""

from __future__ import annotations

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_count
from bayesgda.backend.trees import take
from bayesgda.core.prediction import Predictor
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.predictive.rule import StackedRule
from bayesgda.report.fits import HoldsModel, read_fit
from bayesgda.report.plot import view
from bayesgda.report.plot.style import INK, Panel, colours, group_keys, line_key

_GRID = 161  # points a side; the fainter draws use every second one


def decision_regions(
    model: HoldsModel,
    X: TableLike = None,
    y: LabelsLike = None,
    *,
    features: Any = None,
    n_draws: int = 20,
    ax: Axes | None = None,
) -> Axes:
    """Colour the plane of two features by the most probable class or component.

    The colour fades to white as the two most probable classes draw level. Any other features are
    integrated out, so this is the rule for a row of which only these two are known. A sampled
    fit's predictive is averaged over a selection of its draws, which keeps the plot quick.

    Parameters
    ----------
    model : fitted estimator
    X : array-like or data frame of shape (n, d), optional
        Rows to scatter, with all the fitted columns. Of many rows, about 3,000 are shown.
    y : array-like of shape (n,), optional
        Their labels; otherwise, and for mixtures, they are coloured as predicted from all features.
    features : pair of names or positions, default the first two
    n_draws : int, default 20
        For a Bayesian fit, the posterior draws whose boundaries are drawn faintly.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    fit = read_fit(model)
    columns, rows = view.read_features(fit, features, 2), view.read_rows(fit, X, y)
    rows = None if rows is None else rows.select(columns)
    draws = view.posterior_draws(fit, require_count(n_draws, "n_draws", 0))
    spans = view.limits(
        fit.mixture.marginal(columns),
        None if rows is None else rows.values,
        3.0 if rows is None else 1.0,
    )
    grid = np.stack(np.meshgrid(*np.linspace(spans[:, 0], spans[:, 1], _GRID).T), axis=-1)
    names, panel = view.group_names(fit), Panel(ax)

    scores = _scores(view.thin(fit.rule, columns), grid)
    half_cell = np.diff(spans) / (_GRID - 1) / 2 * [-1, 1]
    panel.ax.imshow(
        _shade(scores),
        extent=tuple((spans + half_cell).ravel()),
        origin="lower",
        aspect="auto",
        interpolation="bilinear",
    )
    panel.entries += group_keys(names)
    if len(names) > 1:
        _draw_boundaries(panel.ax, grid, scores, linewidths=1.2, zorder=2.2)
        panel.entries.append((line_key(linewidth=1.2), "Boundary"))
    if len(names) > 1 and draws is not None:
        draws = draws.marginal(columns)
        # With three classes or more, each stretch of boundary is traced from both sides.
        coarse, alpha = grid[::2, ::2], 0.25 if len(names) == 2 else 0.11
        for s in range(n_draws):
            scores = _scores(
                Predictor(take(draws, s), fit.groups).with_class_prior(fit.class_prior), coarse
            )
            _draw_boundaries(panel.ax, coarse, scores, linewidths=0.5, alpha=alpha)
        panel.entries.append((line_key(linewidth=0.5, alpha=0.5), "Posterior draws"))
    panel.entries.append((Patch(facecolor="white", edgecolor="#cccccc"), "Uncertain"))
    view.draw_points(panel.ax, rows, len(names))
    panel.ax.set(xlim=spans[0], ylim=spans[1])
    return panel.finish(*(fit.schema.feature_names[j] for j in columns))


def _scores(predictor: Predictor | StackedRule, grid: Array) -> Array:
    """Return log-probabilities (classes, y, x), finite even for a class whose prior is zero."""
    scores = predictor.log_proba(grid.reshape(-1, 2)).T.reshape(-1, *grid.shape[:2])
    return np.maximum(scores, -1e100)


def _shade(scores: Array) -> Array:
    """Return an RGB image of the leading class's colour, in proportion to its lead."""
    proba = np.sort(np.exp(scores), axis=0)
    lead = proba[-1] - proba[-2:-1].sum(0)
    tints = to_rgba_array(colours(len(scores)))[scores.argmax(0), :3]
    return 1 - 0.27 * lead[..., None] * (1 - tints)


def _draw_boundaries(ax: Axes, grid: Array, scores: Array, **style: Any) -> None:
    """Trace where each class's lead in log-probability is zero, which is smooth on any grid."""
    second, first = np.sort(scores, axis=0)[-2:]
    for own in np.asarray(scores)[: 1 if len(scores) == 2 else None]:
        lead = own - np.where(own == first, second, first)
        if lead.min() < 0 < lead.max():
            ax.contour(grid[..., 0], grid[..., 1], lead, [0], colors=INK, **style)
