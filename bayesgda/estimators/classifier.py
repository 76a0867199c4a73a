"""What every classifier shares: classes, class priors, decisions, and fitting in pieces."""

from collections.abc import Sized
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin

from bayesgda.core.arrays import Array
from bayesgda.core.moments import Moments
from bayesgda.estimators.base import MixtureEstimator
from bayesgda.estimators.errors import DegenerateFitError
from bayesgda.estimators.labels import (
    as_labels,
    by_class,
    encode_labels,
    join_labels,
    positions,
    read_labels,
    read_numbers,
    read_weights,
)
from bayesgda.estimators.options import require_between, require_count
from bayesgda.estimators.tables import require_spread, row_index
from bayesgda.inference.columns import span_of
from bayesgda.inference.dataset import Dataset
from bayesgda.inference.prediction import Predictor


class Classifier(ClassifierMixin, MixtureEstimator):
    """A mixture whose components belong to observed classes."""

    class_prior: Any
    n_subclasses: Any
    unlabeled: Any
    classes_: Array
    _moments_: Moments  # by class, over all columns, when they are all that the fit depends on

    def _fit_moments(self, moments: Moments, data: Dataset) -> None:
        """Fit complete, labelled, Gaussian rows; `data` holds some or all of them."""
        raise NotImplementedError

    def _fit_rows(self, data: Dataset, n_subclasses: Array) -> None:
        """Fit a model in which something about the rows is unobserved."""
        raise NotImplementedError

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        data = self._read_training(X, y, sample_weight)
        self._require_classes()
        if data.has_gaps:
            self._require_observed(data)
        n_subclasses = self._checked_subclasses()
        self._require_size(n_subclasses.sum())
        if self._obstacle(data):
            return self._fit_rows(data, n_subclasses)
        whole = Dataset(data.X, data.labels, data.weights)
        self._moments_ = whole.moments(len(self.classes_), self._structure_.is_diagonal)
        return self._fit_moments(self._kept_moments(), data)

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Add rows to the fit, with the same result as one `fit` on all rows so far.

        A Bayesian fit gives that result under a fixed prior; a learned one is weighed on the
        latest rows. Classes may first appear in any call, and until the rows suffice for a fit,
        predicting says what is lacking. Rows must be complete, labelled and Gaussian.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.
        classes : array-like, optional
            If given, any other label is an error.
        """
        draft, earlier = self._draft(), vars(self)
        if "classes_" in earlier and not {"_moments_", "_span_"} <= set(earlier):
            raise ValueError("partial_fit cannot extend a fit in which anything was unobserved.")
        for name in {"n_features_in_", "feature_names_in_", "_names_"} & set(earlier):
            setattr(draft, name, earlier[name])
        data, epsilon = draft._read_rows(X, y, sample_weight)
        if obstacle := draft._obstacle(data):
            raise ValueError(f"partial_fit cannot handle {obstacle}; use fit.")
        if classes is not None:
            allowed = np.asarray(as_labels(classes))
            if (positions(draft.classes_, allowed) < 0).any():
                raise ValueError(f"y has labels outside classes={allowed.tolist()}.")
        draft._keep(np.arange(draft.n_features_in_))
        draft._span_, own = span_of(data, epsilon)[0], draft.classes_
        if "classes_" in earlier:
            draft._span_ = self._span_.merge(draft._span_)
            draft.classes_ = join_labels(self.classes_, own)
            data = Dataset(data.X, positions(own, draft.classes_)[data.labels], data.weights)
        draft._moments_ = data.moments(len(draft.classes_), draft._structure_.is_diagonal)
        if "classes_" in earlier:
            if (
                self._moments_.is_diagonal
                and not draft._moments_.is_diagonal
                and data.n_features > 1
            ):
                raise ValueError("partial_fit cannot go from a diagonal structure to a full one.")
            before = Moments.empty(
                len(draft.classes_), data.n_features, draft._moments_.is_diagonal
            )
            known = self._moments_.as_diagonal(before.is_diagonal)
            for padded, part in zip(before, known, strict=True):
                padded[positions(self.classes_, draft.classes_)] = part
            draft._moments_ = before.merge(draft._moments_)
        require_spread(draft._span_.spreads(), draft._column_names)
        fitted = draft._draft(keep_fit=True)
        try:
            fitted._require_classes()
            fitted._keep(fitted._span_.independent())
            fitted._fit_moments(fitted._kept_moments(), fitted._narrow(data))
        except DegenerateFitError as error:
            draft._unfinished_ = str(error)
            return self._commit(draft)
        return self._commit(fitted)

    def _obstacle(self, data: Dataset) -> str | None:
        """Name what keeps the class moments from being sufficient."""
        if data.has_gaps:
            return "missing cells"
        if (
            self.unlabeled is not None
            and (data.labels < 0)[slice(None) if data.weights is None else data.weights > 0].any()
        ):
            return "unlabelled rows"
        if self._checked_df() is not None:
            return "Student-t components"
        return "subclasses" if self._checked_subclasses().max(initial=1) > 1 else None

    def _kept_moments(self) -> Moments:
        moments = self._moments_
        if len(self.kept_features_) < self.n_features_in_:
            moments = moments.select(self.kept_features_)
        return moments.as_diagonal(self._structure_.is_diagonal)

    def _read_classes(self, y: Any, n_rows: int, weights: Array) -> Array:
        self.classes_, labels = read_labels(y, n_rows, self.unlabeled, weights)
        return labels

    def _require_classes(self) -> None:
        if len(self.classes_) < 2:
            raise DegenerateFitError(
                f"A classifier needs two classes or more; y has {len(self.classes_)} class,"
                f" {self.classes_.tolist()}."
            )
        self._checked_class_prior()

    def _require_observed(self, data: Dataset) -> None:
        for label, column in np.argwhere(np.isnan(data.extremes(len(self.classes_))[0])):
            raise DegenerateFitError(
                f"Column {self._column_names[self.kept_features_[column]]!r} is never observed in"
                f" class {self.classes_.tolist()[label]!r}."
            )

    def _checked_subclasses(self) -> Array:
        if np.isscalar(self.n_subclasses):
            return np.full(len(self.classes_), require_count(self.n_subclasses, "n_subclasses"))
        counts = by_class(self.n_subclasses, self.classes_, "n_subclasses")
        return np.array(
            [require_count(int(n) if n == int(n) else n, "n_subclasses") for n in counts]
        )

    def _require_subclass_rows(self, data: Dataset, n_subclasses: Array) -> None:
        labels = data.sample(100_000).distinct().labels
        sizes = np.bincount(labels + 1, minlength=len(n_subclasses) + 1)[1:]
        for c in np.flatnonzero(sizes < n_subclasses):
            raise DegenerateFitError(
                f"Class {self.classes_.tolist()[c]!r} has {sizes[c]} distinct rows, too few for"
                f" {n_subclasses[c]} subclasses."
            )

    def _checked_class_prior(self) -> Array:
        if self.class_prior is None:
            return None
        if isinstance(self.class_prior, str) and self.class_prior == "uniform":
            return np.full(len(self.classes_), 1 / len(self.classes_))
        if isinstance(self.class_prior, str):
            raise ValueError(f"class_prior must be 'uniform' or shares; got {self.class_prior!r}.")
        if isinstance(self.class_prior, Sized) and len(self.class_prior) > len(self.classes_):
            raise DegenerateFitError(  # under partial_fit, the others may be yet to come
                f"class_prior has {len(self.class_prior)} shares, but the classes are only"
                f" {self.classes_.tolist()}."
            )
        shares = by_class(self.class_prior, self.classes_, "class_prior")
        if (shares < 0).any() or abs(shares.sum() - 1) > 1e-6:
            raise ValueError(f"class_prior must be non-negative and sum to 1; got {shares}.")
        return shares

    @property
    def _labels(self) -> Array:
        return self.classes_

    @property
    def _rule(self) -> Predictor:
        return super()._rule.with_prior(self._checked_class_prior())

    def _encode(self, y: Any, n_rows: int) -> Array:
        return encode_labels(y, n_rows, self.classes_, self.unlabeled)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the labelled rows that are classified correctly."""
        predicted = np.asarray(self._apply(self._rule.best, X))
        present, codes = read_labels(y, len(predicted), self.unlabeled)
        weights = read_weights(1.0 if sample_weight is None else sample_weight, len(codes))
        if not (weights := weights * (codes >= 0)).any():
            raise ValueError("y has no labelled rows to score.")
        correct = positions(present, self.classes_)[codes] == predicted
        return float(np.average(correct, weights=weights))

    def decision_function(self, X: Any) -> Array:
        """Return the discriminant scores ``log(pi_k p_k(x))``, (n, K).

        Under one Gaussian covariance, the quadratic term that all classes share is left out. With
        two classes the result is the log-odds of the second, (n,).
        """
        scores = self._apply(partial(self._rule.log_joint, relative=True), X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def decide(self, X: Any, costs: Any = None, reject_cost: float | None = None) -> Any:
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
        import pandas as pd

        proba, K = np.asarray(self.predict_proba(X)), len(self.classes_)
        if isinstance(costs, pd.DataFrame):
            costs = costs.reindex(index=self.classes_, columns=self.classes_)
        costs = 1 - np.eye(K) if costs is None else read_numbers(costs, "costs")
        if costs.shape != (K, K) or not np.isfinite(costs).all():
            raise ValueError(
                f"costs needs a finite number for each pair of {self.classes_.tolist()}."
            )
        expected = proba @ costs
        choices = expected.argmin(1)
        if reject_cost is not None:
            choices[expected.min(1) > require_between(reject_cost, "reject_cost", -np.inf)] = -1
        decisions = pd.Categorical.from_codes(choices, self.classes_)
        return pd.Series(decisions, row_index(X, len(proba)), name="decision")

    def estimate_class_prior(self, X: Any) -> Any:
        """Estimate the class shares among unlabelled rows, whose prevalence may have shifted.

        The shares maximise ``sum_i log sum_k pi_k p(x_i | k)``, by EM (Saerens, Latinne and
        Decaestecker, 2002). Pass them to ``set_params(class_prior=...)``; no refit is needed.

        Returns
        -------
        pandas.Series
            Indexed by class.
        """
        import pandas as pd

        self._require_fitted()
        shares = np.full(len(self.classes_), 1 / len(self.classes_))
        likelihoods = np.asarray(self._apply(self._predictor_.with_prior(shares).proba, X))
        for _ in range(10_000):
            growth = (1 / (likelihoods @ shares)) @ likelihoods / len(likelihoods)
            shares = shares * growth
            if growth.max() < 1 + 1e-7:  # which bounds the log-likelihood left to gain, per row
                break
        return pd.Series(shares, self.classes_, name="class_prior")
