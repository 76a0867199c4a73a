"""What every classifier shares: classes, class priors, decisions, and fitting in pieces."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import DegenerateFitError
from bayesgda.backend.options import require_between, require_df
from bayesgda.core.scatter import Scatter
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.columns import span_of
from bayesgda.data.labels import (
    ByClass,
    LabelsLike,
    positions,
    read_class_prior,
    read_classes,
    read_counts,
    read_labels,
    read_numbers,
    read_subclasses,
    require_same_kind,
)
from bayesgda.data.schema import Schema
from bayesgda.data.statistics import ClassStatistics, with_more_classes
from bayesgda.data.tables import TableLike, require_spread, row_index
from bayesgda.data.training import Labels, TrainingData, require_classes, what_is_latent
from bayesgda.data.wild_rows import checked_batch, earlier_wild_row
from bayesgda.estimators.cautions import warn_of_wild_row
from bayesgda.estimators.predictions import MixtureEstimator
from bayesgda.fitted.decisions import least_cost, most_likely_shares
from bayesgda.fitted.model import FittedModel, UnfinishedFit


class Classifier(ClassifierMixin, MixtureEstimator):
    """A mixture whose components belong to observed classes."""

    class_prior: ByClass | str | None
    n_subclasses: ByClass
    unlabeled: object

    def _scatters_needed(self, spec: Specification) -> tuple[type[Scatter], bool]:
        """Return the layout of the class moments that a fit needs, and whether they are pooled."""
        raise NotImplementedError

    def _fit_statistics(
        self,
        statistics: ClassStatistics,
        training: TrainingData,
        spec: Specification,
        earlier: FittedModel | None = None,
    ) -> FittedModel:
        """Fit complete, labelled, Gaussian rows: those of `training`, and of any `earlier` fit."""
        raise NotImplementedError

    def _read_training(
        self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None
    ) -> TrainingData:
        labels = Labels(y, self.unlabeled)
        training = TrainingData.read(type(self).__name__, X, labels, sample_weight)
        self._checked_class_prior(training.schema)
        return training

    def _specification(self, schema: Schema) -> Specification:
        structure = Structure.parse_for(self.covariance_type, schema.n_columns, schema.n_features)
        n_subclasses = read_subclasses(self.n_subclasses, schema.known_classes)
        return Specification(structure, n_subclasses, require_df(self.df))

    def _checked_class_prior(self, schema: Schema) -> Float[Array, " classes"] | None:
        return read_class_prior(self.class_prior, schema.known_classes)

    def fitted_model(self) -> FittedModel:
        model = self._model
        if self.class_prior is None and self.unlabeled is None:
            return model
        return model.with_options(self._checked_class_prior(model.schema), self.unlabeled)

    @property
    def classes_(self) -> np.ndarray:
        """The labels, sorted, (K,)."""
        return self._schema.known_classes

    def partial_fit(
        self,
        X: TableLike,
        y: LabelsLike,
        classes: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Add rows to the fit, with the same result as one `fit` on all rows so far.

        A stacked predictive comes close to it: each row is scored when it arrives, and is not
        kept. Classes may first appear in any call, and until the rows suffice for a fit,
        predicting says what is lacking. Rows must be complete, labelled and Gaussian.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.
        classes : array-like, optional
            If given, any other label is an error, and all of these are in `classes_` from now on.
            Until a class has rows, maximum likelihood gives it probability zero, and a Bayesian
            fit what its prior implies.
        """
        batch, held = self._read_batch(X, y, classes, sample_weight), self.held()
        before = None if held is None or held.statistics is None else held.statistics.span
        span, kept = span_of(batch.rows, batch.precision, before)
        spreads = span.spreads()
        require_spread(spreads, batch.schema.identify())
        statistics = self._statistics_so_far(replace(batch, span=span))
        batch = checked_batch(batch, X, statistics.moments, before)
        warn_of_wild_row(batch)
        drops_a_column = len(kept) < np.count_nonzero(spreads)
        if drops_a_column and (reason := earlier_wild_row(batch, statistics.moments)):
            return self.hold(UnfinishedFit(batch.schema, statistics, reason))
        try:
            seen = batch.schema.known_classes[statistics.moments.counts > 0]
            require_classes(replace(batch.schema, classes=seen))
            self._checked_class_prior(batch.schema)
            training = batch.keeping(kept, span)
            earlier = self._model if self.__sklearn_is_fitted__() else None
            spec = self._specification(training.schema)
            model = self._fit_statistics(statistics, training, spec, earlier)
        except DegenerateFitError as error:
            reason = earlier_wild_row(batch, statistics.moments) or str(error)
            return self.hold(UnfinishedFit(batch.schema, statistics, reason))
        return self.hold(model)

    def _read_batch(
        self, X: TableLike, y: LabelsLike, classes: LabelsLike, sample_weight: ArrayLike | None
    ) -> TrainingData:
        """Read more rows, in all their columns, with their classes among all seen so far."""
        earlier = self.held()
        like, totals = None, None
        if earlier is not None:
            if earlier.statistics is None or earlier.statistics.span is None:
                raise ValueError(
                    "partial_fit cannot extend a fit in which anything was unobserved."
                )
            like, totals = earlier.schema, earlier.statistics.totals
        name, labels = type(self).__name__, Labels(y, self.unlabeled)
        batch = TrainingData.read_all_columns(name, X, labels, sample_weight, like, totals)
        if latent := what_is_latent(self._specification(batch.schema), batch.rows):
            raise ValueError(f"partial_fit cannot handle {latent}; use fit.")
        if classes is not None:
            allowed = read_classes(classes, self.unlabeled)
            if (positions(batch.schema.known_classes, allowed) < 0).any():
                raise ValueError(f"y has labels outside classes={allowed.tolist()}.")
            batch = with_more_classes(batch, allowed)
        return batch if like is None else with_more_classes(batch, like.known_classes)

    def _statistics_so_far(self, batch: TrainingData) -> ClassStatistics:
        own = ClassStatistics.of(batch, *self._scatters_needed(self._specification(batch.schema)))
        earlier = self.held()
        if earlier is None or earlier.statistics is None:
            return own
        return own.add_earlier(batch.schema, earlier.statistics, earlier.schema)

    def score(self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the share of the labelled rows that are classified correctly."""
        model = self.fitted_model()
        predicted = np.asarray(model.schema.apply(model.rule.best, X))
        present, codes = read_labels(y, len(predicted), self.unlabeled)
        weights = read_counts(sample_weight, len(codes)) * (codes >= 0)
        if not weights.any():
            raise ValueError("y has no labelled rows to score.")
        require_same_kind(present, self.classes_)
        correct = positions(present, self.classes_)[codes] == predicted
        return float(np.average(correct, weights=weights))

    def decision_function(self, X: TableLike) -> Array:
        """Return the discriminant scores ``log(pi_k p_k(x))``, (n, K).

        Under one Gaussian covariance, the quadratic term that all classes share is left out. With
        two classes the result is the log-odds of the second, (n,). A stacked predictive gives
        ``log p(k | x)``.
        """
        model = self.fitted_model()
        scores = model.schema.apply(partial(model.rule.log_joint, relative=True), X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def decide(
        self, X: TableLike, costs: ArrayLike | None = None, reject_cost: float | None = None
    ) -> pd.Series:
        """Choose, for each row, the j of least expected cost ``sum_i p(i | x) costs[i, j]``.

        Parameters
        ----------
        X : array-like or data frame of shape (n, d)
        costs : array-like or DataFrame of shape (K, K), default 1 for any mistake
            Rows are the truth and columns the decision, in the order of `classes_`, or labelled.
        reject_cost : float, optional
            The cost of abstaining, which is chosen when it is below that of every class.

        Returns
        -------
        pandas.Series
            Categorical, and missing where it abstains, so ``.isna()`` finds the abstentions.
        """
        proba, K = np.asarray(self.predict_proba(X)), len(self.classes_)
        if isinstance(costs, pd.DataFrame):
            costs = costs.reindex(index=self.classes_, columns=self.classes_)
        matrix = 1 - np.eye(K) if costs is None else read_numbers(costs, "costs")
        if matrix.shape != (K, K) or not np.isfinite(matrix).all():
            raise ValueError(
                f"costs needs a finite number for each pair of {self.classes_.tolist()}."
            )
        if reject_cost is not None:
            reject_cost = require_between(reject_cost, "reject_cost", -np.inf)
        choices = least_cost(proba, matrix, reject_cost)
        decisions = pd.Categorical.from_codes(choices, self.classes_)
        return pd.Series(decisions, row_index(X, len(proba)), name="decision")

    def estimate_class_prior(self, X: TableLike) -> pd.Series:
        """Estimate the class shares among unlabelled rows, whose prevalence may have shifted.

        The shares maximise ``sum_i log sum_k pi_k p(x_i | k)``, by EM (Saerens, Latinne and
        Decaestecker, 2002). Pass them to ``set_params(class_prior=...)``; no refit is needed.

        Returns
        -------
        pandas.Series
            Indexed by class.
        """
        model, K = self._model, len(self.classes_)
        impartial = model.with_options(np.full(K, 1 / K), unlabeled=None).rule
        shares = most_likely_shares(np.asarray(model.schema.apply(impartial.proba, X)))
        return pd.Series(shares, self.classes_, name="class_prior")
