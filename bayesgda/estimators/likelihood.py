"""What the maximum-likelihood estimators share: their attributes, warnings and criteria."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array, read_only
from bayesgda.backend.errors import warn
from bayesgda.core.bayes_rule import log_sum
from bayesgda.core.classes import restrict
from bayesgda.core.prediction import Predictor
from bayesgda.data.labels import LabelsLike, read_counts
from bayesgda.data.tables import TableLike
from bayesgda.estimators.predictions import MixtureEstimator
from bayesgda.fitted.model import FittedModel
from bayesgda.mle.estimate import Estimate, remedy
from bayesgda.mle.leaderboard import penalised
from bayesgda.mle.plans import Starts


class MaximumLikelihood(MixtureEstimator):
    """An estimator that maximises a likelihood."""

    @property
    def _estimate(self) -> Estimate:
        estimate = self._model.estimate
        assert estimate is not None
        return estimate

    @property
    def log_likelihood_(self) -> float:
        """The total over the training rows; for a classifier, of x and y jointly."""
        return self._estimate.log_likelihood

    @property
    def n_parameters_(self) -> int:
        """The number of free parameters."""
        return self._model.spec.n_parameters(self._schema.n_features)

    @property
    def n_iter_(self) -> int:
        """The winning run's passes over the data, or the cycles of its M-step."""
        return self._estimate.n_iter

    @property
    def converged_(self) -> bool:
        """Whether that run met its tolerance."""
        return self._estimate.converged

    @property
    def n_starts_(self) -> int:
        """The starts that EM made."""
        return self._starts.n_made

    @property
    def n_starts_at_maximum_(self) -> int:
        """Those of them that were seen to reach this maximum. Under two, there may be a higher."""
        return self._starts.n_reached

    @property
    def _starts(self) -> Starts:
        if self._estimate.starts is None:
            raise AttributeError("Starts are counted only in a fit that EM made.")
        return self._estimate.starts

    @property
    def bounded_variances_(self) -> Bool[Array, "K d"]:
        """Marks where ties leave a variance of `mixture_` at its column's resolution, (K, d)."""
        is_bounded = self._estimate.is_bounded
        if is_bounded is None:
            is_bounded = np.zeros(self._model.mixture.means.shape, bool)
        return read_only(is_bounded)

    def bic(
        self, X: TableLike, y: LabelsLike = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return ``-2 log L + p log n``; lower is better. Given `y`, L is that of x and y."""
        return self._criterion("bic", log_sum(self._log_joint(X, y)), sample_weight)

    def aic(
        self, X: TableLike, y: LabelsLike = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return ``-2 log L + 2 p``; lower is better. Given `y`, L is that of x and y."""
        return self._criterion("aic", log_sum(self._log_joint(X, y)), sample_weight)

    def icl(
        self, X: TableLike, y: LabelsLike = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the BIC with each row in its most probable component, which penalises overlap."""
        return self._criterion("icl", self._log_joint(X, y).max(0), sample_weight)

    def _log_joint(self, X: TableLike, y: LabelsLike) -> Float[Array, "K n"]:
        """Return ``log p(x, k)`` for each component that a row's label allows."""
        model = self.fitted_model()
        score = Predictor(model.mixture).log_joint
        log_joint = np.asarray(model.schema.apply(score, X, is_log_density=True))
        return restrict(log_joint.T, model.encode(y, len(log_joint)), model.spec.component_class)

    def _criterion(
        self, name: str, values: Float[Array, " n"], sample_weight: ArrayLike | None
    ) -> float:
        weights = read_counts(sample_weight, len(values))
        return penalised(name, float(weights @ values), self.n_parameters_, float(weights.sum()))


def warn_about_estimate(model: FittedModel, expects_convergence: bool = True) -> None:
    """Warn if a maximum may be chance, or was not reached."""
    estimate = model.estimate
    assert estimate is not None
    if estimate.doubt is not None:
        advice = remedy(model.spec, model.schema)
        warn(f"In the only fit found, {estimate.doubt}, perhaps by chance. {advice}")
    elif expects_convergence and not estimate.converged:
        warn(f"EM had not converged after {estimate.n_iter} passes; raise max_iter.")
