"""A maximum-likelihood fit and a posterior, side by side."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.locks import IMPORT_LOCK
from bayesgda.backend.options import require_between, require_count
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike, row_index
from bayesgda.fitted.model import FittedModel
from bayesgda.report.calibration import read_truth
from bayesgda.report.display import describe_predictive
from bayesgda.report.fits import HoldsModel, align, read_fit, winner
from bayesgda.report.page import Page, counted, title, to_resolution
from bayesgda.report.scores import score
from bayesgda.report.summary import named_parameters, summarise

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_N_SHOWN = 6


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` found.

    Attributes
    ----------
    names : tuple of str
        The two estimators, each written on one line.
    prob : float
        The mass of the intervals.
    predictive : str
        Which predictive the Bayesian fit uses: a stacked one, or the posterior's.
    parameters : pandas.DataFrame
        For each row of the Bayesian fit's ``summary()``: ``mle``; the posterior's ``mean``, ``sd``,
        ``lower`` and ``upper``; and ``gap``, which is ``(mle - mean) / sd``.
    predictions : pandas.DataFrame or None
        Rows "mle" and "bayes". Given labels: ``error``, ``log_loss`` in nats, ``brier`` (summed
        over classes, so from 0 to 2) and ``calibration_error`` (the mean distance between
        confidence and accuracy in `calibration`). Otherwise, and for mixtures, ``log_density``,
        the mean of ``log p(x)``. None without X.
    calibration : pandas.DataFrame or None
        For each fit, and each tenth of the predicted class's probability that holds any rows: their
        mean ``confidence``, their ``accuracy``, and ``n_rows``. None without labels.
    disagreements : pandas.DataFrame or None
        The rows that the fits assign differently, under X's index: the choices ``mle`` and
        ``bayes``, the probability that each fit gives its own, and any ``truth``. Components are
        numbered as in the Bayesian fit. None without X.
    """

    names: tuple[str, str]
    prob: float
    predictive: str
    parameters: pd.DataFrame
    predictions: pd.DataFrame | None = None
    calibration: pd.DataFrame | None = None
    disagreements: pd.DataFrame | None = None

    def plot(self, n_parameters: int = 15, *, ax: Axes | None = None) -> Axes:
        """Draw the MLE against the posterior interval, for the parameters that differ most.

        Parameters
        ----------
        n_parameters : int, default 15
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.axes.Axes
        """
        with IMPORT_LOCK:
            from bayesgda.report.plot.curves import gaps

        return gaps(self._largest(require_count(n_parameters, "n_parameters")), self.prob, ax)

    def _largest(self, n: int) -> pd.DataFrame:
        # A covariance that the classes share would otherwise fill the list with its copies.
        distinct = self.parameters.drop_duplicates()
        return distinct.sort_values("gap", key=np.abs, ascending=False, kind="stable").head(n)

    def _page(self) -> Page:
        table, largest = self.parameters, self._largest(_N_SHOWN)
        n_inside = table["mle"].between(table["lower"], table["upper"]).sum()
        facts = {
            "Parameters": f"the MLE lies inside the {100 * self.prob:g}% interval for"
            f" {n_inside:,} of {len(table):,}",
            "Predictive": self.predictive,
        }
        written = largest.apply(lambda row: row.apply(to_resolution, spread=row["sd"]), axis=1)
        written["gap"] = largest["gap"].map("{:+.2f}".format)
        tables = {"Largest gaps, in posterior sds": written.rename_axis(None)}
        if self.predictions is not None and self.disagreements is not None:
            tables["Predictions"] = self.predictions.rename_axis(None)
            facts["Predictions"] = f"the fits disagree on {counted(len(self.disagreements), 'row')}"
            if n := len(self.disagreements):
                caption = (
                    "Disagreements" if n <= _N_SHOWN else f"Disagreements (the first {_N_SHOWN})"
                )
                tables[caption] = self.disagreements.head(_N_SHOWN)
        return Page(" against ".join(self.names), facts, tables)

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


def compare(
    mle: HoldsModel, bayes: HoldsModel, X: TableLike = None, y: LabelsLike = None, prob: float = 0.9
) -> Comparison:
    """Set a maximum-likelihood fit against a Bayesian one.

    Mixture components, and the subclasses of each class, are first matched on all their
    parameters. The two fits may have different covariance structures.

    Parameters
    ----------
    mle, bayes : fitted estimators
        Of the same features, and the same classes or number of components. A search stands for
        its winner.
    X : array-like or data frame of shape (n, d), optional
        Rows to predict, best held out from both fits.
    y : array-like of shape (n,), optional
        Their labels. Mixtures ignore it.
    prob : float, default 0.9
        The mass of the equal-tailed posterior intervals.

    Returns
    -------
    Comparison

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> result = bg.compare(bg.QDA().fit(X, y), bg.BayesianQDA(random_state=0).fit(X, y), X, y)
    >>> result.predictions.columns.tolist()
    ['error', 'log_loss', 'brier', 'calibration_error']
    """
    point, full = read_fit(mle, "mle"), read_fit(bayes, "bayes")
    prob = require_between(prob, "prob", 0, 1)
    if point.posterior is not None or full.posterior is None:
        raise TypeError(
            "compare takes a maximum-likelihood fit and then a Bayesian one; got"
            f" {point.schema.estimator} and {full.schema.estimator}. To rank any fits, use"
            " rank_models."
        )
    if X is None and y is not None:
        raise ValueError("y was given without X.")
    estimate, order = align(point, full)
    if (estimate.df is None) != (full.mixture.df is None):
        raise ValueError(
            "Only one of the fits has Student-t components, whose scale matrices are not"
            " covariances. Set df on both or on neither, or use rank_models."
        )
    parameters = summarise(full, prob, diagnostics=False)
    named = named_parameters(full, estimate, full.mixture.sigma.layout)
    parameters.insert(0, "mle", [float(named[name]) for name in parameters.index])
    parameters["gap"] = (parameters["mle"] - parameters["mean"]) / parameters["sd"]
    tables = {} if X is None else _on_rows(point, full, order, X, y)
    names = title(winner(mle)), title(bayes)
    return Comparison(names, prob, describe_predictive(full), parameters, **tables)


def _on_rows(
    mle: FittedModel, bayes: FittedModel, order: Int[Array, " K"], X: TableLike, y: LabelsLike
) -> dict[str, pd.DataFrame]:
    """Return the tables that set the two fits' predictions side by side."""
    fits, tables = {"mle": mle, "bayes": bayes}, {}
    are_named = mle.schema.has_text_names and bayes.schema.has_text_names
    if are_named and mle.schema.names != bayes.schema.names and bayes.schema.match(X).names is None:
        raise ValueError("The fits have their columns in different orders, so X must name its own.")
    log_proba: dict[str, Array] = {
        name: np.asarray(fit.schema.apply(fit.rule.log_proba, X)) for name, fit in fits.items()
    }
    if not bayes.spec.is_classifier:
        log_proba["mle"] = log_proba["mle"][:, order]
    n_rows, truth, scores = len(log_proba["mle"]), None, {}
    if bayes.spec.is_classifier and y is not None:
        unlabeled = mle.unlabeled if bayes.unlabeled is None else bayes.unlabeled
        truth, bins = read_truth(y, n_rows, bayes.labels, unlabeled), {}
        for name, values in log_proba.items():
            bins[name], scores[name] = score(values[truth >= 0], truth[truth >= 0])
        tables["calibration"] = pd.concat(bins, names=["fit"])
    else:
        for name, fit in fits.items():
            log_density = np.asarray(
                fit.schema.apply(fit.density.log_density, X, is_log_density=True)
            )
            scores[name] = {"log_density": log_density.mean()}
    tables["predictions"] = pd.DataFrame(scores).T.rename_axis("fit")
    tables["disagreements"] = _disagreements(log_proba, bayes.labels, truth, row_index(X, n_rows))
    return tables


def _disagreements(
    log_proba: dict[str, Array], labels: np.ndarray, truth: Array | None, index: pd.Index
) -> pd.DataFrame:
    choices = {name: values.argmax(1) for name, values in log_proba.items()}
    rows = np.flatnonzero(choices["mle"] != choices["bayes"])
    table = {name: labels[choice[rows]] for name, choice in choices.items()}
    table |= {f"{name}_proba": np.exp(values[rows].max(1)) for name, values in log_proba.items()}
    if truth is not None:
        table["truth"] = pd.api.extensions.take(labels, truth[rows], allow_fill=True)
    return pd.DataFrame(table, index[rows])
