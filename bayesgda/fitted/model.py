"""A finished fit: everything that predictions, reports and saved files need, and nothing else."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.core.classes import sum_by_class
from bayesgda.core.mixture import Mixture
from bayesgda.core.prediction import Predictor
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.labels import LabelsLike
from bayesgda.data.pairs import UnseenPairs
from bayesgda.data.schema import Schema
from bayesgda.data.statistics import ClassStatistics
from bayesgda.mle.estimate import Estimate
from bayesgda.posterior.posterior import Posterior
from bayesgda.predictive.rule import StackedRule
from bayesgda.predictive.stack import Stack


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A mixture over the kept columns of a table, with how it was reached.

    Attributes
    ----------
    point : optional
        The `mixture`, unless finding it can wait.
    estimate, posterior
        One of the two is set.
    stack : optional
        What a Bayesian classifier predicts from, if not from its posterior.
    statistics : optional
        Where the classes' moments are all that the fit depends on, so that rows can be added.
    class_prior, unlabeled : optional
        The two options that are read at prediction, and so may change without a new fit.
    unseen_pairs : optional
        Columns that no training row showed together.
    """

    schema: Schema
    spec: Specification
    point: Mixture | None
    estimate: Estimate | None = None
    posterior: Posterior | None = None
    stack: Stack | None = None
    statistics: ClassStatistics | None = None
    class_prior: Float[Array, " classes"] | None = None
    unlabeled: object = None
    unseen_pairs: UnseenPairs | None = None

    @classmethod
    def of_estimate(
        cls,
        schema: Schema,
        spec: Specification,
        estimate: Estimate,
        statistics: ClassStatistics | None = None,
    ) -> FittedModel:
        """Return a maximum-likelihood fit."""
        return cls(schema, spec, estimate.mixture, estimate=estimate, statistics=statistics)

    @classmethod
    def of_posterior(
        cls,
        schema: Schema,
        spec: Specification,
        posterior: Posterior,
        statistics: ClassStatistics | None = None,
    ) -> FittedModel:
        """Return a Bayesian fit, with any part of `spec` that the posterior decided."""
        if posterior.deferred is not None:
            return cls(schema, spec, None, posterior=posterior, statistics=statistics)
        mixture = posterior.mean()
        if posterior.size is not None:
            spec = replace(spec, n_subclasses=(mixture.n_components,))
        if posterior.prior.sets_covariances:
            spec = replace(spec, structure=_structure_of(mixture))
        return cls(schema, spec, mixture, posterior=posterior, statistics=statistics)

    def with_options(self, class_prior: Array | None, unlabeled: object) -> FittedModel:
        """Return the same fit under other options for prediction."""
        other = replace(self, class_prior=class_prior, unlabeled=unlabeled)
        vars(other)["predictor"] = self.predictor  # which is costly, and does not depend on them
        return other

    @property
    def mixture(self) -> Mixture:
        """The maximum-likelihood estimate, or the posterior mean."""
        return self.known_posterior.mean() if self.point is None else self.point

    @property
    def known_posterior(self) -> Posterior:
        """The `posterior` of a Bayesian fit."""
        assert self.posterior is not None
        return self.posterior

    @property
    def has_closed_form(self) -> bool:
        """Whether there is a conjugate posterior, whichever method was asked to find it."""
        if self.posterior is None or self.statistics is None:
            return False
        return bool(self.posterior.conjugate_priors())

    # Groups: the classes of a classifier, or the components of a mixture

    @cached_property
    def groups(self) -> Int[Array, " K"]:
        """The position in `labels` that each component counts towards."""
        if self.spec.is_classifier:
            return self.spec.component_class
        return np.arange(self.spec.n_components)

    @property
    def labels(self) -> np.ndarray:
        """What a prediction chooses among."""
        classes = self.schema.classes
        return np.arange(self.spec.n_components) if classes is None else classes

    @property
    def has_subclasses(self) -> bool:
        """Whether some group has several components."""
        return len(self.labels) < self.spec.n_components

    @property
    def component_names(self) -> list[Hashable]:
        """The labels or, for subclasses, names such as "setosa/0"."""
        labels = self.labels.tolist()
        if not self.has_subclasses:
            return labels
        counts = self.spec.n_subclasses
        return [f"{label}/{i}" for label, n in zip(labels, counts, strict=True) for i in range(n)]

    @property
    def group_weights(self) -> Float[Array, " groups"]:
        """The share of each group."""
        return sum_by_class(self.mixture.weights, self.groups)

    @property
    def group_means(self) -> Float[Array, "groups d"]:
        """The mean of each group."""
        if not self.has_subclasses:
            return self.mixture.means
        return np.stack([part.mean for part in self._class_mixtures()])

    @property
    def group_covariances(self) -> Float[Array, "groups d d"]:
        """The covariance of each group, taking Student-t scales for covariances."""
        if not self.has_subclasses:
            return self.mixture.covariances
        return np.stack([part.covariance for part in self._class_mixtures()])

    def _class_mixtures(self) -> list[Mixture]:
        members = [np.flatnonzero(self.groups == c) for c in range(len(self.labels))]
        parts = [self.mixture.select(components) for components in members]
        return [part.replace(weights=part.weights / part.weights.sum(), df=None) for part in parts]

    # Predictions

    @cached_property
    def predictor(self) -> Predictor:
        """``p(x, group)``: under the estimate, the untempered stack, or the posterior."""
        if self.stack is not None:
            return self.stack.predictor
        mixture = self.mixture if self.posterior is None else self.posterior.predictive()
        return Predictor(mixture, self.groups)

    @property
    def rule(self) -> Predictor | StackedRule:
        """What applies Bayes' rule, under any `class_prior`."""
        rule = self.predictor if self.stack is None else self.stack.rule
        return rule.with_class_prior(self.class_prior)

    @cached_property
    def density(self) -> Predictor:
        """The predictor behind ``p(x)``, which averages over any unknown number of components."""
        if self.posterior is None or self.posterior.size is None:
            return self.predictor
        predictive = self.posterior.size.predictive
        return Predictor(predictive, np.zeros(predictive.n_components, int))

    def encode(self, y: LabelsLike, n_rows: int) -> Int[Array, " n"] | None:
        """Return each row's class number, or -1 if it is unlabelled; None without y or classes."""
        return self.schema.encode(y, n_rows, self.unlabeled)


class UnfinishedFit(NamedTuple):
    """The rows that `partial_fit` has seen, while they do not yet suffice, and why not."""

    schema: Schema
    statistics: ClassStatistics
    reason: str


def _structure_of(mixture: Mixture) -> Structure:
    """Name covariances that a prior formed in its own way: equal or not, diagonal or not."""
    rule = "E" if mixture.sigma.is_constant() else "V"
    rows, columns, values = mixture.sigma.scatter().entries()
    is_diagonal = not values[..., rows != columns].any()
    return Structure.parse(rule + rule + ("I" if is_diagonal else rule), mixture.n_features)
