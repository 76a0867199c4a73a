"""A fit and its rows as the plots see them: a few columns, a few draws, and a colour a group."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from sklearn.base import BaseEstimator

from bayesgda.backend.arrays import Array
from bayesgda.backend.trees import take
from bayesgda.core.mixture import Mixture
from bayesgda.core.prediction import Predictor
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.fitted.model import FittedModel
from bayesgda.predictive.rule import StackedRule
from bayesgda.report.plot.style import GREY, colours, marker

_MOST_POINTS, _FEWEST_IN_CLASS = 3000, 30
_MOST_COMPONENTS = 600  # in a predictive that is evaluated on a grid
_FEWEST_MIXTURES = 50  # of its stack, however many components each has
_MOST_FEATURES = 4  # that a plot takes unasked
_MARGIN = 0.05  # of the range, on either side
_MOST_BINS = 100


class Rows(NamedTuple):
    """Rows in the kept columns, and the group of each, -1 if it is unlabelled."""

    values: Float[Array, "n d"]
    groups: Int[Array, " n"]
    shares: Float[Array, " n"]  # of all the rows, which each stands for

    def select(self, columns: list[int]) -> Rows:
        """Keep some columns."""
        return self._replace(values=self.values[:, columns])


def read_rows(model: FittedModel, X: TableLike, y: LabelsLike) -> Rows | None:
    """Return as many rows as a plot can show, grouped by label or else by prediction."""
    if X is None:
        if y is not None:
            raise ValueError("y was given without X.")
        return None
    if isinstance(X, BaseEstimator):
        raise TypeError("X is an estimator. To show two fits, pass them as one list.")
    values = model.schema.read(X)
    groups = model.encode(y, len(values))
    chance = np.full(len(values), _MOST_POINTS / len(values))
    if groups is not None:  # so that a rare class is still seen
        chance = np.maximum(chance, _FEWEST_IN_CLASS / np.bincount(groups + 1)[groups + 1])
    shown = np.random.default_rng(0).random(len(values)) < chance
    shares = 1 / np.minimum(chance[shown], 1) / len(values)
    groups = thin(model.rule).best(values[shown]) if groups is None else groups[shown]
    return Rows(values[shown], groups, shares)


def read_features(model: FittedModel, features: Any, count: int | None = None) -> list[int]:
    """Return the positions among the kept columns of features given by name or by position in X."""
    kept = model.schema.kept.tolist()
    if len(kept) < (count or 1):
        raise ValueError(f"This plot needs {count} features, but the fit has one; use density.")
    if features is None:
        return list(range(min(len(kept), count or _MOST_FEATURES)))
    names = model.schema.column_names
    columns = []
    for feature in [features] if np.isscalar(features) else features:
        if feature in names:
            position = names.index(feature)
        elif isinstance(feature, int | np.integer) and -len(names) <= feature < len(names):
            position = int(feature) % len(names)
        else:
            raise ValueError(f"There is no feature {feature!r}; the fit has {names}.")
        if position not in kept:
            raise ValueError(f"Feature {feature!r} was set aside as constant or redundant.")
        columns.append(kept.index(position))
    if not 0 < len(columns) == len(set(columns)) == (count or len(columns)):
        raise ValueError(f"Expected {count or 'some'} distinct features; got {features!r}.")
    return columns


def group_names(model: FittedModel) -> list[Hashable]:
    """Return the names of the classes or components."""
    labels = model.labels.tolist()
    return labels if model.spec.is_classifier else [f"Component {k}" for k in labels]


def posterior_draws(model: FittedModel, n: int) -> Mixture | None:
    """Return `n` draws on one leading axis, if there is a posterior and any are asked for."""
    return model.posterior.few_draws(n) if n and model.posterior is not None else None


def thin(
    predictor: Predictor | StackedRule, columns: list[int] | None = None
) -> Predictor | StackedRule:
    """Return a rule quick enough for a grid, with all but `columns` integrated out."""
    if isinstance(predictor, StackedRule):  # which has only a few members
        return predictor if columns is None else predictor.marginal(columns)
    stacked = predictor.stacked
    shares = stacked.weights.sum(1)
    n = max(_MOST_COMPONENTS // stacked.n_components, _FEWEST_MIXTURES)
    if len(shares) > n:
        levels = (np.arange(n) + 0.5) / n
        picks, counts = np.unique(shares.cumsum().searchsorted(levels), return_counts=True)
        stacked = take(stacked, picks)
        stacked = stacked.replace(weights=stacked.weights * (counts / n / shares[picks])[:, None])
    return Predictor(stacked if columns is None else stacked.marginal(columns), predictor.groups)


def limits(
    mixture: Mixture, values: Float[Array, "n d"] | None, reach: float = 3.0
) -> Float[Array, "d 2"]:
    """Return ranges that hold any `values`, and `reach` sds around each mean."""
    margin = reach * np.sqrt(mixture.variances)
    ends = [mixture.means - margin, mixture.means + margin]
    points = np.vstack(ends if values is None else [*ends, values])
    low, high = np.nanmin(points, 0), np.nanmax(points, 0)
    return np.column_stack([low - _MARGIN * (high - low), high + _MARGIN * (high - low)])


def draw_points(ax: Axes, rows: Rows | None, n_groups: int, size: float = 26) -> None:
    """Scatter two columns, in smaller and fainter marks the more rows there are."""
    if rows is None:
        return
    crowding = float(np.clip(200 / len(rows.values), 0.2, 1))
    palette = [*colours(n_groups), GREY]
    for k in np.unique(rows.groups):
        across, up = rows.values[rows.groups == k].T
        ax.scatter(
            across,
            up,
            s=size * crowding**0.7,
            color=palette[k],
            marker=marker(k) if k >= 0 else ".",
            edgecolors="white",
            linewidths=0.3 * crowding,
            alpha=0.6 + 0.3 * crowding,
            zorder=2.5,
        )


def draw_ellipses(ax: Axes, mixture: Mixture, groups: Array, prob: float, **style: Any) -> None:
    """Outline the region that holds `prob` of each two-dimensional component, of any draws."""
    flat, angles = mixture.flatten(), np.linspace(0, 2 * np.pi, 121)
    squared_radius = np.full(flat.n_components, -2 * np.log1p(-prob))
    if flat.df is not None:
        squared_radius = flat.df * np.expm1(squared_radius / flat.df)
    circles = np.sqrt(squared_radius)[:, None, None] * np.stack([np.cos(angles), np.sin(angles)])
    outlines = flat.means[:, None] + (flat.cholesky @ circles).mT
    palette = colours(int(groups[-1]) + 1)
    ax.add_collection(LineCollection(outlines, colors=[palette[k] for k in groups], **style))
    ax.autoscale_view()


def draw_histogram(ax: Axes, values: Array, area: float, spread: float, **style: Any) -> None:
    """Draw a histogram with the given area, in bins that resolve features of sd `spread`."""
    values = values[~np.isnan(values)]
    if len(distinct := np.unique(values)) < 2:
        return
    # Bins that are not whole multiples of the recording step would make a comb of rounded values.
    width = max(2.5 * spread * len(values) ** (-1 / 3), np.ptp(values) / _MOST_BINS)
    step = max(np.diff(distinct).min(), width / 1e6)
    width = step * np.ceil(width / step)
    edges = values.min() - step / 2 + width * np.arange((np.ptp(values) + step / 2) // width + 2)
    ax.stairs(area * np.histogram(values, edges, density=True)[0], edges, **style)
