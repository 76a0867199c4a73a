"""The fitted distribution over the data, in one or two dimensions at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_between, require_count
from bayesgda.core.fisher import fisher_directions
from bayesgda.core.mixture import Mixture
from bayesgda.core.prediction import Predictor
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.report.fits import HoldsModel, align, read_fit
from bayesgda.report.plot import view
from bayesgda.report.plot.style import (
    ALMOST_ALL,
    INK,
    Panel,
    add_legend,
    colours,
    group_keys,
    line_key,
)

_N_BAND_DRAWS = 400
_LEAST_PROB = 0.001  # under which an ellipse would be a dot


def ellipses(
    model: HoldsModel | Sequence[HoldsModel],
    X: TableLike = None,
    y: LabelsLike = None,
    *,
    features: Any = None,
    prob: float = 0.9,
    n_draws: int = 30,
    ax: Axes | None = None,
) -> Axes:
    """Outline each component in two features: the MLE dashed, the posterior mean solid.

    Parameters
    ----------
    model : fitted estimator, or the pair ``[mle, bayes]``
        A pair's components are matched, as in `compare`.
    X, y, features
        As in `decision_regions`.
    prob : float, default 0.9
        The share of a component that its ellipse holds.
    n_draws : int, default 30
        For a Bayesian fit, the posterior draws that are outlined faintly.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    fits = [read_fit(each) for each in (model if isinstance(model, list | tuple) else [model])]
    fits.sort(key=lambda fit: fit.posterior is not None)
    if len(fits) != 1 and [fit.posterior is not None for fit in fits] != [False, True]:
        raise ValueError("Give one fit, or a maximum-likelihood fit and a Bayesian one.")
    fit, prob = fits[-1], _read_prob(prob)
    columns, rows = view.read_features(fit, features, 2), view.read_rows(fit, X, y)
    layers: list[tuple[str, Mixture, dict[str, Any]]] = []
    if fits[0].posterior is None:
        dashes = {"linewidth": 1.5, "linestyle": (0, (3, 1.5)), "zorder": 3}
        layers.append(("MLE", align(fits[0], fit)[0], dashes))
    if fit.posterior is not None:
        layers.append(("Posterior mean", fit.mixture, {"linewidth": 1.5, "zorder": 3}))
    if (draws := view.posterior_draws(fit, require_count(n_draws, "n_draws", 0))) is not None:
        layers.append(("Posterior draws", draws, {"linewidth": 0.5, "alpha": 0.25}))

    names, panel = view.group_names(fit), Panel(ax)
    panel.entries += group_keys(names)
    view.draw_points(panel.ax, None if rows is None else rows.select(columns), len(names), 18)
    for label, mixture, style in layers:
        view.draw_ellipses(panel.ax, mixture.marginal(columns), fit.groups, prob, **style)
        panel.entries.append((line_key(**style), label))
    return panel.finish(*(fit.schema.feature_names[j] for j in columns))


def pairs(
    model: HoldsModel,
    X: TableLike = None,
    y: LabelsLike = None,
    *,
    features: Any = None,
    prob: float = 0.9,
    ax: Any = None,
) -> Any:
    """Draw the fit in every pair of some features, with each one's density on the diagonal.

    Parameters
    ----------
    model : fitted estimator
        A Bayesian fit is shown at its posterior mean.
    X, y
        As in `decision_regions`.
    features : list of m names or positions, default the first four
    prob : float, default 0.9
        The share of a component that its ellipse holds.
    ax : array of Axes of shape (m, m), optional

    Returns
    -------
    ndarray of Axes of shape (m, m)
        Those above the diagonal are left blank, and the corner holds the legend.
    """
    fit, prob = read_fit(model), _read_prob(prob)
    columns, rows = view.read_features(fit, features), view.read_rows(fit, X, y)
    mixture, names, m = fit.mixture.marginal(columns), view.group_names(fit), len(columns)
    rows = None if rows is None else rows.select(columns)
    if ax is None:
        side = max(1.7 * m + 0.4, 5)
        ax = plt.subplots(m, m, figsize=(side, side), layout="constrained")[1]
    if np.size(ax) != m * m:
        raise ValueError(f"ax must hold {m} x {m} axes for {m} features; got {np.shape(ax)}.")
    grid = np.reshape(ax, (m, m))
    spans = view.limits(
        mixture, None if rows is None else rows.values, max(np.sqrt(-2 * np.log1p(-prob)), 2.5)
    )
    labels = [fit.schema.feature_names[j] for j in columns]
    for (i, j), cell in np.ndenumerate(grid):
        if j > i:
            cell.set_axis_off()
            continue
        shown = [j] if i == j else [j, i]
        part, points = mixture.marginal(shown), None if rows is None else rows.select(shown)
        if i == j:
            _draw_groups(cell, part, fit.groups, points, spans[j])
            cell.set_yticks([])
            cell.spines["left"].set_visible(False)
        else:
            view.draw_points(cell, points, len(names), 12 if m > 2 else 24)
            view.draw_ellipses(cell, part, fit.groups, prob, linewidth=1.1, zorder=3)
            cell.set(xlim=spans[j], ylim=spans[i])
            cell.locator_params(axis="y", nbins=4)
        cell.locator_params(axis="x", nbins=4)
        cell.tick_params(labelbottom=i == m - 1, labelleft=j == 0, labelsize="small")
        Panel(cell).finish(labels[j] if i == m - 1 else "", labels[i] if j == 0 < i else "")
    add_legend(grid[0, -1], group_keys(names), loc="upper right")
    grid[0, -1].get_legend().set_in_layout(False)
    return grid


def projection(
    model: HoldsModel,
    X: TableLike = None,
    y: LabelsLike = None,
    *,
    prob: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Draw the fit on Fisher's first two directions, or on the only one that two groups have.

    The directions separate the component means best, and have unit variance within components.
    Each axis gives its share of the variance between them.

    Parameters
    ----------
    model : fitted estimator
        Of any covariance structure. A Bayesian fit is shown at its posterior mean.
    X, y
        As in `decision_regions`. Missing cells take their conditional means.
    prob : float, default 0.9
        The share of a component that its ellipse holds.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    fit, prob = read_fit(model), _read_prob(prob)
    mixture, rows = fit.mixture, view.read_rows(fit, X, y)
    n = min(mixture.n_components - 1, mixture.n_features, 2)
    if not n:
        raise ValueError("One component has no discriminant direction; use pairs or density.")
    directions, shares = fisher_directions(mixture)
    projected = (mixture - mixture.mean).affine(directions[:, :n].T)
    if rows is not None:
        values = Predictor(mixture).impute(rows.values)
        rows = rows._replace(values=(values - mixture.mean) @ directions[:, :n])
    names, panel = view.group_names(fit), Panel(ax)
    panel.entries += group_keys(names)
    labels = [f"Discriminant {j + 1} ({share:.1%})" for j, share in enumerate(shares[:n])]
    if n == 1:
        span = view.limits(projected, None if rows is None else rows.values)[0]
        _draw_groups(panel.ax, projected, fit.groups, rows, span)
        return panel.finish("Discriminant", "Density")
    view.draw_points(panel.ax, rows, len(names))
    view.draw_ellipses(panel.ax, projected, fit.groups, prob, linewidth=1.3, zorder=3)
    panel.ax.set_aspect("equal", adjustable="datalim")
    return panel.finish(*labels)


def density(
    model: HoldsModel,
    X: TableLike = None,
    *,
    feature: Any = None,
    prob: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Draw the density of one feature and each group's part, with a band if there is a posterior.

    Parameters
    ----------
    model : fitted estimator
        A Bayesian fit is shown by its predictive. If it sampled the number of components, the
        total averages over that number, and the parts and the band are for the most probable one.
    X : array-like or data frame of shape (n, d), optional
        Rows for a histogram, with all the fitted columns.
    feature : name or position, default the first
    prob : float, default 0.9
        The mass of the pointwise, equal-tailed credible band.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes
    """
    fit, prob = read_fit(model), _read_prob(prob)
    columns = view.read_features(fit, feature, 1)
    values = None if X is None else fit.schema.read(X)[:, columns]
    mixture = fit.mixture.marginal(columns)
    names, panel, span = view.group_names(fit), Panel(ax), view.limits(mixture, values)[0]
    grid = _grid(mixture, span)
    if values is not None:
        outline: dict[str, Any] = {"fill": True, "fc": "#f2f2f2", "ec": "#bbbbbb", "lw": 0.7}
        spread = float(mixture.weights @ np.sqrt(mixture.variances[:, 0]))
        view.draw_histogram(panel.ax, values[:, 0], 1.0, 1.5 * spread, **outline)
    if len(names) > 1:
        _draw_parts(panel.ax, fit.predictor.marginal(columns), grid, linewidth=1.1, zorder=3)
        panel.entries += [
            (line_key(color=colour, linewidth=1.5), name)
            for name, colour in zip(names, colours(len(names)), strict=True)
        ]
    total = np.exp(fit.density.marginal(columns).log_density(grid[:, None]))
    (line,) = panel.ax.plot(grid, total, color=INK, linewidth=2)
    panel.entries.append((line, "Total" if fit.posterior is None else "Predictive"))
    if fit.posterior is not None:
        curves = np.exp(fit.posterior.few_draws(_N_BAND_DRAWS).marginal(columns).log_prob(grid))
        lower, upper = np.quantile(curves, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        shade: dict[str, Any] = {"color": "#44597a", "alpha": 0.25, "linewidth": 0}
        panel.ax.fill_between(grid, lower, upper, **shade)
        panel.entries.append((Patch(**shade), f"{100 * prob:g}% credible band"))
    panel.ax.set(xlim=span, ylim=(0, None))
    return panel.finish(fit.schema.feature_names[columns[0]], "Density")


def _read_prob(prob: float) -> float:
    return require_between(prob, "prob", _LEAST_PROB, ALMOST_ALL)


def _grid(mixture: Mixture, span: Array) -> Array:
    """Return points across `span`, with more around each component, however narrow it is."""
    near = mixture.means + np.sqrt(mixture.variances) * np.linspace(-4, 4, 33)
    return np.unique(np.append(np.linspace(span[0], span[1], 200), near).clip(*span))


def _draw_parts(ax: Axes, predictor: Predictor, grid: Array, **style: Any) -> None:
    parts = np.exp(predictor.log_joint(grid[:, None])).T
    for part, colour in zip(parts, colours(len(parts)), strict=True):
        # Flat tails would only overprint one another along the axis.
        ax.plot(grid, np.where(part > 2e-3 * part.max(), part, np.nan), color=colour, **style)


def _draw_groups(
    ax: Axes, mixture: Mixture, groups: Array, rows: view.Rows | None, span: Array
) -> None:
    if rows is not None:
        labelled_share = rows.shares[rows.groups >= 0].sum()
        for k, colour in enumerate(colours(int(groups[-1]) + 1)):
            values = rows.values[rows.groups == k, 0]
            area = float(rows.shares[rows.groups == k].sum() / (labelled_share or 1))
            spread = float(np.sqrt(mixture.variances[groups == k].mean()))
            view.draw_histogram(ax, values, area, spread, fill=True, color=colour, alpha=0.25, lw=0)
    _draw_parts(ax, Predictor(mixture, groups), _grid(mixture, span), linewidth=1.3)
    ax.set(xlim=span, ylim=(0, None))
