"""A maximum-likelihood fit and a posterior, side by side."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from bayesgda.core.arrays import Array
from bayesgda.estimators.bayesian import Bayesian
from bayesgda.estimators.display import Page, counted, title, to_resolution
from bayesgda.estimators.export import free_parameters, summarise
from bayesgda.estimators.options import require_between, require_count
from bayesgda.estimators.tables import row_index
from bayesgda.report.calibration import read_truth
from bayesgda.report.fits import align, read_fit
from bayesgda.report.scores import score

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
    parameters: pd.DataFrame
    predictions: pd.DataFrame | None = None
    calibration: pd.DataFrame | None = None
    disagreements: pd.DataFrame | None = None

    def plot(self, n_parameters: int = 15, *, ax: "Axes | None" = None) -> "Axes":
        """Draw the MLE against the posterior interval, for the parameters that differ most.

        Parameters
        ----------
        n_parameters : int, default 15
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.axes.Axes
        """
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
            f" {n_inside:,} of {len(table):,}"
        }
        written = largest.apply(lambda row: row.apply(to_resolution, spread=row["sd"]), axis=1)
        written["gap"] = largest["gap"].map("{:+.2f}".format)
        tables = {"Largest gaps, in posterior sds": written.rename_axis(None)}
        if self.predictions is not None and self.disagreements is not None:
            tables["Predictions"] = self.predictions.rename_axis(None)
            facts["Predictions"] = f"the fits disagree on {counted(len(self.disagreements), 'row')}"
            if n := len(self.disagreements):
                caption = "Disagreements" + f" (the first {_N_SHOWN})" * (n > _N_SHOWN)
                tables[caption] = self.disagreements.head(_N_SHOWN)
        return Page(" against ".join(self.names), facts, tables)

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()


def compare(mle: Any, bayes: Any, X: Any = None, y: Any = None, prob: float = 0.9) -> Comparison:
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
    mle, bayes = read_fit(mle, "mle"), read_fit(bayes, "bayes")
    prob = require_between(prob, "prob", 0, 1)
    if isinstance(mle, Bayesian) or not isinstance(bayes, Bayesian):
        raise TypeError(
            "compare takes a maximum-likelihood fit and then a Bayesian one; got"
            f" {type(mle).__name__} and {type(bayes).__name__}. To rank any fits, use rank_models."
        )
    if X is None and y is not None:
        raise ValueError("y was given without X.")
    estimate, order = align(mle, bayes)
    if (estimate.df is None) != (bayes.mixture_.df is None):
        raise ValueError(
            "Only one of the fits has Student-t components, whose scale matrices are not"
            " covariances. Set df on both or on neither, or use rank_models."
        )
    parameters = summarise(bayes, prob, diagnostics=False)
    named = free_parameters(bayes, estimate, is_diagonal=False)
    parameters.insert(0, "mle", [float(named[name]) for name in parameters.index])
    parameters["gap"] = (parameters["mle"] - parameters["mean"]) / parameters["sd"]
    tables = {} if X is None else _on_rows(mle, bayes, order, X, y)
    return Comparison((title(mle), title(bayes)), prob, parameters, **tables)


def _on_rows(mle: Any, bayes: Any, order: Array, X: Any, y: Any) -> dict[str, pd.DataFrame]:
    fits, is_classifier = {"mle": mle, "bayes": bayes}, hasattr(bayes, "classes_")
    names = [list(getattr(fit, "feature_names_in_", ())) for fit in fits.values()]
    if all(names) and names[0] != names[1] and bayes._match(X).names is None:
        raise ValueError("The fits have their columns in different orders, so X must name its own.")
    log_proba = {name: np.asarray(fit.predict_log_proba(X)) for name, fit in fits.items()}
    if not is_classifier:
        log_proba["mle"] = log_proba["mle"][:, order]
    n_rows, tables, truth = len(log_proba["mle"]), {}, None
    if is_classifier and y is not None:
        unlabeled = mle.unlabeled if bayes.unlabeled is None else bayes.unlabeled
        truth = read_truth(y, n_rows, bayes.classes_, unlabeled)
        bins, scores = {}, {}
        for name, values in log_proba.items():
            bins[name], scores[name] = score(values[truth >= 0], truth[truth >= 0])
        tables["calibration"] = pd.concat(bins, names=["fit"])
    else:
        scores = {
            name: {"log_density": np.mean(np.asarray(fit.score_samples(X)))}
            for name, fit in fits.items()
        }
    tables["predictions"] = pd.DataFrame(scores).T.rename_axis("fit")
    tables["disagreements"] = _disagreements(log_proba, bayes._labels, truth, row_index(X, n_rows))
    return tables


def _disagreements(
    log_proba: dict[str, Array], labels: Array, truth: Array, index: pd.Index
) -> pd.DataFrame:
    choices = {name: values.argmax(1) for name, values in log_proba.items()}
    rows = np.flatnonzero(choices["mle"] != choices["bayes"])
    table = {name: labels[choice[rows]] for name, choice in choices.items()}
    table |= {f"{name}_proba": np.exp(values[rows].max(1)) for name, values in log_proba.items()}
    if truth is not None:
        table["truth"] = pd.api.extensions.take(labels, truth[rows], allow_fill=True)
    return pd.DataFrame(table, index[rows])
