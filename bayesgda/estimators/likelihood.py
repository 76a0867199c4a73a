"""What the maximum-likelihood estimators share: information criteria, and reporting on EM."""

from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from bayesgda.core.arrays import Array
from bayesgda.core.mixture import Mixture
from bayesgda.estimators.base import MixtureEstimator
from bayesgda.estimators.errors import DegenerateFitError, warn
from bayesgda.estimators.labels import read_weights
from bayesgda.inference.prediction import Predictor
from bayesgda.inference.runs import Fit
from bayesgda.inference.search import penalised


class MaximumLikelihood(MixtureEstimator):
    """An estimator that maximises a likelihood."""

    def _set_estimate(
        self, mixture: Mixture, owners: Array, log_likelihood: float, n_iter: int, converged: bool
    ) -> None:
        self._set_mixture(mixture, owners, None)
        self.log_likelihood_, self.n_iter_, self.converged_ = (
            float(log_likelihood),
            n_iter,
            converged,
        )
        K, d = mixture.means.shape
        self.n_parameters_ = self._structure_.n_parameters(K, d, self.df)

    def _adopt(self, fits: list[Fit], owners: Array, remedy: str, tol: float) -> None:
        """Store the best EM run, or say why there is none."""
        flaw = fits[0].flaw if fits else None
        if not fits or (flaw and flaw.fatal):
            reason = flaw.reason if flaw else "no start gave every component a row"
            if flaw and flaw.column is not None:
                reason += f" in column {self._column_names[self.kept_features_[flaw.column]]!r}"
            if flaw and flaw.component is not None and hasattr(self, "classes_"):
                reason += f" (class {self.classes_.tolist()[owners[flaw.component]]!r})"
            raise DegenerateFitError(f"EM collapsed from every start: {reason}. {remedy}")
        fit = fits[0]
        if flaw:
            message = f"In the only fit found, {flaw.reason}, perhaps by chance. {remedy}"
            warn(message, ConvergenceWarning)
        elif not fit.converged and tol > 0:
            message = f"EM had not converged after {fit.n_iter} passes; raise max_iter."
            warn(message, ConvergenceWarning)
        self._set_estimate(fit.mixture, owners, fit.log_likelihood, fit.n_iter, fit.converged)

    def bic(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return ``-2 log L + p log n``; lower is better. Given `y`, L is that of x and y."""
        return self._criterion("bic", self._log_likelihoods(X, y), sample_weight)

    def aic(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return ``-2 log L + 2 p``; lower is better. Given `y`, L is that of x and y."""
        return self._criterion("aic", self._log_likelihoods(X, y), sample_weight)

    def icl(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the BIC with each row in its most probable component, which penalises overlap."""
        self._require_fitted()
        joint = np.asarray(self._apply(Predictor(self._predictor_.stacked).log_joint, X))
        if y is not None and (labels := self._encode(y, len(joint))) is not None:
            joint[(labels[:, None] >= 0) & (labels[:, None] != self._owners)] = -np.inf
        return self._criterion("icl", joint.max(1), sample_weight)

    def _criterion(self, name: str, values: Array, sample_weight: Any) -> float:
        weights = read_weights(1.0 if sample_weight is None else sample_weight, len(values))
        return penalised(name, weights @ values, self.n_parameters_, weights.sum())
