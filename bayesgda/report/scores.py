"""Score classifiers' probabilities on held-out rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.report.calibration import Outcomes, calibration_error, read_truth


def score_models(models: Mapping[Any, Any], X: TableLike, y: LabelsLike) -> pd.DataFrame:
    """Tabulate how well fitted classifiers predict rows that they have not seen.

    Parameters
    ----------
    models : dict from name to fitted classifier
        Any with ``classes_`` and ``predict_log_proba``, scikit-learn's included.
    X : array-like or data frame of shape (n, d)
    y : array-like of shape (n,)

    Returns
    -------
    pandas.DataFrame
        One row a model: ``error``, ``log_loss`` (``-mean log p(y | x)``, never clipped), ``brier``
        and ``calibration_error`` (over ten bins of confidence). Lower is better.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bg.score_models({"lda": bg.LDA().fit(X[::2], y[::2])}, X[1::2], y[1::2])["error"].item()
    0.04
    """
    rows = []
    for model in models.values():
        with np.errstate(divide="ignore"):  # others take the log of a probability rounded to 0
            log_proba = np.asarray(model.predict_log_proba(X))
        truth = read_truth(y, len(log_proba), model.classes_, getattr(model, "unlabeled", None))
        rows.append(score(log_proba[truth >= 0], truth[truth >= 0])[1])
    return pd.DataFrame(rows, pd.Index(list(models), name="model", tupleize_cols=False))


def score(
    log_proba: Float[Array, "n K"], truth: Int[Array, " n"]
) -> tuple[pd.DataFrame, dict[str, float]]:
    """Return the calibration table and the scores of log-probabilities."""
    proba, is_true = np.exp(log_proba), truth[:, None] == np.arange(log_proba.shape[1])
    outcomes = Outcomes.of(proba, truth)
    bins = outcomes.calibration()
    return bins, {
        "error": np.mean(~outcomes.is_right),
        "log_loss": -log_proba[is_true].mean(),
        "brier": ((proba - is_true) ** 2).sum(1).mean(),
        "calibration_error": calibration_error(bins),
    }
