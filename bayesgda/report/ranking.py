"""Rank models by how well they predict rows left out of the fit."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone, is_classifier

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_count
from bayesgda.backend.threads import serial_blas
from bayesgda.core.structures import Structure
from bayesgda.data.dataset import Dataset
from bayesgda.data.labels import LabelsLike, read_counts
from bayesgda.data.tables import TableLike
from bayesgda.data.training import TrainingData
from bayesgda.fitted.model import FittedModel
from bayesgda.predictive.fitting import fit_stack
from bayesgda.report.fits import HoldsModel, winner
from bayesgda.selection.leave_one_out import LeaveOneOut, total_and_error, was_fitted_to


def rank_models(
    models: Mapping[Any, Any],
    X: TableLike,
    y: LabelsLike = None,
    sample_weight: ArrayLike | None = None,
    *,
    max_refits: int | None = None,
) -> pd.DataFrame:
    """Rank models by their leave-one-out log score, with paired standard errors.

    Classifiers score ``sum_i log p(y_i | x_i, other rows)``, under their `class_prior`, and
    mixtures ``sum_i log p(x_i | other rows)``. Unlabelled rows are fitted but not scored, and nor
    is the only row of a class.

    Parameters
    ----------
    models : dict from name to estimator
        All classifiers or all mixtures, fitted or not. They are not changed: one that was not
        fitted to these data is copied and fitted. A search stands for its winner, whose choice
        did see every row.
    X : array-like or data frame of shape (n, d)
    y : array-like of shape (n,)
        Mixtures ignore it.
    sample_weight : array-like of shape (n,), optional
        A weight of 3 is the same as three copies of the row, left out one at a time. Weights that
        total 1 or less are first scaled to their effective sample size.
    max_refits : int, optional
        If more rows than this need a refit, they are left out in this many folds. By default up
        to 300 rows are refitted singly and more in 20 folds; a sampler is rerun at most 10 times.

    Returns
    -------
    pandas.DataFrame
        One row a model, best first: ``elpd`` (higher is better; ``-inf`` if without some row there
        is no fit) and its ``se``; the ``difference`` from the best and its paired
        ``difference_se``; the ``method``; and the number of ``refits``.

    Notes
    -----
    - ``"exact"``: each row is subtracted from the moments. This serves complete data under maximum
      likelihood or a fully specified conjugate prior.
    - ``"refit"``: the model is fitted again, so neither a stacked predictive nor a prior taken from
      the data ever sees the row.
    - ``"EM"``: EM runs again from the full fit, and so stays near the same maximum.
    - ``"PSIS"``: the draws are reweighted by ``1 / p(x_i, y_i | theta)``, and rows with a high
      Pareto k refitted. A weak prior keeps the units that it took from all rows. An unknown
      number of components is refitted instead.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bg.rank_models({"naive": bg.GDA("VVI"), "lda": bg.LDA()}, X, y).index.tolist()
    ['lda', 'naive']
    """
    _require_comparable(models)
    if max_refits is not None:
        require_count(max_refits, "max_refits", 2)
    runs: dict[Hashable, LeaveOneOut] = {}
    for name, model in models.items():
        try:
            run = _prepare(model, X, y, sample_weight, max_refits)
            if any(not np.array_equal(run.rows, other.rows) for other in runs.values()):
                raise ValueError("The models must agree on `unlabeled`, to score the same rows.")
            run.run()
            runs[name] = run
        except Exception as error:
            error.add_note(f"This came from the model {name!r}.")
            raise

    totals = {name: total_and_error(run.scores, run.weights) for name, run in runs.items()}
    names = sorted(runs, key=lambda name: -totals[name][0])
    records = []
    for name in names:
        run = runs[name]
        with np.errstate(invalid="ignore"):  # both may be -inf
            paired = total_and_error(run.scores - runs[names[0]].scores, run.weights)
        records.append((*totals[name], *paired, ", ".join(run.methods), run.n_refits))
    columns = ["elpd", "se", "difference", "difference_se", "method", "refits"]
    return pd.DataFrame(records, pd.Index(names, name="model", tupleize_cols=False), columns)


def _require_comparable(models: Mapping[Any, Any]) -> None:
    if not isinstance(models, Mapping) or not models:
        raise ValueError("models must be a dict from name to estimator, with at least one entry.")
    for name, model in models.items():
        if not isinstance(model, HoldsModel):
            raise TypeError(f"The model {name!r} is not a bayesgda classifier or mixture.")
    if len({is_classifier(model) for model in models.values()}) > 1:
        raise ValueError(
            "Classifiers are scored on p(y | x) and mixtures on p(x), so rank them separately."
        )


def _prepare(
    estimator: Any,
    X: TableLike,
    y: LabelsLike,
    sample_weight: ArrayLike | None,
    max_refits: int | None,
) -> LeaveOneOut:
    """Set up leave-one-out for the estimator's own fit if it is to these data, or for a new one."""
    is_reusable = False
    with suppress(ValueError):  # it is not fitted, or has other columns or classes
        model = estimator.fitted_model()
        is_reusable = was_fitted_to(model, _read(model, X, y, sample_weight))
    if not is_reusable:
        estimator = clone(estimator).fit(X, y, sample_weight)
    model, template = estimator.fitted_model(), clone(winner(estimator))
    if model.has_closed_form:
        template.set_params(inference="auto")  # the same posterior, without any sampling
    matched, data = model.schema.match(X), _read(model, X, y, sample_weight)
    table = np.asarray(matched.values)

    def refit(weights: Array) -> FittedModel:
        if model.stack is None:
            return clone(template).fit(table, y, weights).fitted_model()
        # Only the predictions are scored, and they need no posterior.
        whole = TrainingData(model.schema, Dataset(table, data.labels), matched.precision)
        training = whole.reweighted(weights)
        training.require_observed()
        structure = Structure.parse(model.spec.structure.code, training.schema.n_features)
        spec = replace(model.spec, structure=structure)
        with serial_blas():
            stack = fit_stack(training.without_empty_rows(spec), spec)
        return replace(model, schema=training.schema, stack=stack)

    return LeaveOneOut(model, table, data, refit, max_refits)


def _read(
    model: FittedModel, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None
) -> Dataset:
    values = model.schema.read(X)
    labels, weights = model.encode(y, len(values)), read_counts(sample_weight, len(values))
    return Dataset(values, labels, weights, has_gaps=bool(np.isnan(values).any()))
