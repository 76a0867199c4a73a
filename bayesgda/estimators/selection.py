"""Keep the variables that carry class or cluster information."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from jaxtyping import Bool
from numpy.typing import ArrayLike
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_counts
from bayesgda.backend.progress import progress_bar
from bayesgda.backend.random import Seed, new_seed
from bayesgda.core.structures import parse_structures
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.data.training import Labels, TrainingData
from bayesgda.data.wild_rows import checked_for_gaussians
from bayesgda.estimators.base import Estimator
from bayesgda.estimators.cautions import warn_of_wild_row
from bayesgda.selection.stepwise import Best, Step, Stepwise, best_classifier, best_clustering

_DEFAULT_SIZES = range(2, 7)
_FORCED_FOR_CLUSTERS = 2  # columns, as clusters may show only in a pair


class VariableSelector(SelectorMixin, Estimator):
    """Select columns by stepwise BIC: for classes if `y` is given, and otherwise for clusters.

    With S the columns chosen so far, a column j is worth having if ::

        BIC_mixture(S and j) < BIC_mixture(S) + BIC_regression(j on the best subset of S)

    So noise stays out, and so does a column that only repeats the chosen ones. Columns are added,
    removed and swapped until no step helps. If none carries information, none is kept. Nor is one
    that is constant, an exact combination of earlier ones, or constant within every class.

    With missing cells, each comparison uses the rows that are complete in its own columns.

    Parameters
    ----------
    covariance_types : str or iterable of str, default ("EEI", "VVI", "EEE", "VVV")
        Each mixture takes the best of these. Under the default, the columns' units do not matter.
    n_components : int or iterable of int, default 2 to 6
        The numbers of clusters to try, without `y`.
    unlabeled : optional
        The value in `y` that marks a row without a label. Such rows are not used.
    random_state : int or Generator, optional
        Seeds the starts of EM, without `y`.

    Attributes
    ----------
    support_ : ndarray of bool, of shape (d,)
    best_params_ : dict
        The ``covariance_type`` and, without `y`, the ``n_components`` for the selected columns.
    steps_ : pandas.DataFrame
        The best proposal at each step: the column ``added``, ``removed`` or both; the ``gain``, by
        which the BIC would fall; whether it was ``accepted``; the ``regressors`` of the column
        left out of the mixture; and the ``covariance_type`` and ``n_components`` it would lead to.
        Without `y` the first two are accepted regardless, as clusters may show only in a pair.

    Examples
    --------
    >>> import bayesgda as bg, numpy as np
    >>> rng = np.random.default_rng(0)
    >>> y = np.repeat([0, 1], 100)
    >>> signal = rng.normal(3 * y)
    >>> X = np.column_stack([rng.normal(size=200), signal, rng.normal(signal)])
    >>> bg.VariableSelector().fit(X, y).get_support()
    array([False,  True, False])
    """

    def __init__(
        self,
        covariance_types: str | Iterable[str] | None = ("EEI", "VVI", "EEE", "VVV"),
        *,
        n_components: int | Iterable[int] | None = None,
        unlabeled: object = None,
        random_state: Seed = None,
    ) -> None:
        self.covariance_types = covariance_types
        self.n_components = n_components
        self.unlabeled = unlabeled
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(
        self, X: TableLike, y: LabelsLike = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Choose the columns.

        Parameters
        ----------
        X : array-like or data frame of shape (n, d)
        y : array-like of shape (n,), optional
            Class labels of any type. Without them, the columns are chosen for clustering.
        sample_weight : array-like of shape (n,), optional
            A weight of 3 is the same as three copies of the row. Weights that total 1 or less are
            relative, and are scaled to their effective sample size.
        """
        return super().fit(X, y, sample_weight)

    def _fit(self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None) -> None:
        labels = None if y is None else Labels(y, self.unlabeled)
        training = TrainingData.read(type(self).__name__, X, labels, sample_weight)
        training = checked_for_gaussians(training, X)
        schema, search, records = training.schema, self._stepwise(training), []
        with progress_bar(None, "Selecting", "step") as bar:
            for step in search.run(n_forced=_FORCED_FOR_CLUSTERS if y is None else 0):
                records.append(_describe(step, schema.feature_names))
                bar.update()
        steps = pd.DataFrame(records, dtype=object).astype({"gain": float, "accepted": bool})
        best_params = _parameters(search.model(search.chosen))
        if y is not None:
            del best_params["n_components"]
        chosen = replace(schema, kept=schema.kept[np.array(sorted(search.chosen), int)])
        names = np.array(schema.names, dtype=object) if schema.has_text_names else None
        warn_of_wild_row(training)
        self.hold(chosen.is_kept, names, steps.rename_axis("step"), best_params)

    def hold(
        self,
        support: Bool[Array, " columns"],
        names: np.ndarray | None,
        steps: pd.DataFrame,
        best_params: dict[str, Any],
    ) -> Self:
        """Take on a selection: a new one, or one from a file."""
        self.support_, self.steps_, self.best_params_ = support, steps, best_params
        self.n_features_in_ = len(support)
        if names is not None:
            self.feature_names_in_ = names
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    def _stepwise(self, training: TrainingData) -> Stepwise:
        """Set up the search: for classes if the rows have any, and otherwise for clusters."""
        rows, schema = training.rows.load(), training.schema
        structures = parse_structures(self.covariance_types, schema.n_columns, schema.n_columns)
        codes = [structure.code for structure in structures]
        if schema.classes is not None:
            fit = partial(best_classifier, codes, len(schema.classes))
            return Stepwise(rows.select(rows.classes >= 0), fit)
        asked = _DEFAULT_SIZES if self.n_components is None else self.n_components
        sizes = [n for n in require_counts(asked, "n_components") if n > 1]
        if not sizes:
            raise ValueError("n_components must allow two clusters or more.")
        return Stepwise(rows, partial(best_clustering, codes, sizes, new_seed(self.random_state)))

    def _get_support_mask(self) -> Array:
        check_is_fitted(self, "support_")
        return self.support_

    def transform(self, X: TableLike) -> TableLike:
        """Return the selected columns of X, (n, selected). A data frame's are found by name."""
        check_is_fitted(self, "support_")
        if hasattr(self, "feature_names_in_") and nw.dependencies.is_into_dataframe(X):
            frame, names = nw.from_native(X, eager_only=True), self.feature_names_in_.tolist()
            if set(names) <= set(frame.columns):
                X = frame.select(names).to_native()
        return super().transform(X)


def _parameters(model: Best) -> dict[str, Any]:
    return {"covariance_type": model.code, "n_components": model.n_components}


def _describe(step: Step, names: list[Hashable]) -> dict[str, Any]:
    return {
        "added": None if step.added is None else names[step.added],
        "removed": None if step.removed is None else names[step.removed],
        "gain": step.gain,
        "accepted": step.accepted,
        "regressors": tuple(names[j] for j in sorted(step.regressors)),
        **_parameters(step.model),
    }
