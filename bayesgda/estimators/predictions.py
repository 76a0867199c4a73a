"""What every fitted classifier and mixture can say about new rows."""

from __future__ import annotations

from functools import partial

import numpy as np
from jaxtyping import Float
from sklearn.utils import Tags

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_count
from bayesgda.backend.random import Seed
from bayesgda.core.prediction import Predictor
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.estimators.holder import ModelHolder
from bayesgda.fitted import simulation
from bayesgda.predictive.rule import StackedRule


class MixtureEstimator(ModelHolder):
    """An estimator whose fit is a `Mixture` over the kept columns."""

    covariance_type: str
    df: float | str | None
    random_state: Seed

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def predict(self, X: TableLike) -> Array:
        """Return the most probable class or component of each row, (n,)."""
        model = self.fitted_model()
        return model.schema.apply(partial(_best_label, model.rule, model.labels), X)

    def predict_proba(self, X: TableLike) -> Array:
        """Return ``p(k | x) = pi_k p_k(x) / sum_j pi_j p_j(x)``, (n, K).

        A Bayesian fit puts the posterior means of ``pi_k p_k(x)`` into this rule, or averages it
        over the tempered candidates of a stacked predictive. Missing cells are integrated out.
        """
        model = self.fitted_model()
        return model.schema.apply(model.rule.proba, X)

    def predict_log_proba(self, X: TableLike) -> Array:
        """Return the log of `predict_proba`, accurate where that would underflow, (n, K)."""
        model = self.fitted_model()
        return model.schema.apply(model.rule.log_proba, X)

    def score_samples(self, X: TableLike) -> Array:
        """Return ``log p(x)`` over `kept_features_`, (n,); predictive, for a Bayesian fit.

        A row in which a column set aside is no longer the same constant, copy or sum scores 708
        lower, under any model: its density is multiplied by the least positive float.
        """
        model = self._model
        return model.schema.apply(model.density.log_density, X, is_log_density=True)

    def sample(
        self, n_samples: int = 1, random_state: Seed = None
    ) -> tuple[Float[Array, "n d"], np.ndarray]:
        """Draw new rows (n, d), over `kept_features_`, and their labels (n,), in random order."""
        n_samples = require_count(n_samples, "n_samples", 0)
        return simulation.sample(self._model, n_samples, np.random.default_rng(random_state))

    def impute(
        self,
        X: TableLike,
        y: LabelsLike = None,
        *,
        n_draws: int | None = None,
        random_state: Seed = None,
    ) -> Array:
        """Fill the missing cells of X.

        Parameters
        ----------
        X : array-like or data frame of shape (n, d)
        y : array-like of shape (n,), optional
            For classifiers, labels to condition on as well.
        n_draws : int, optional
            Make this many random completions, each under its own posterior draw if the fit is
            Bayesian. By default cells get their conditional means.
        random_state : int or Generator, optional

        Returns
        -------
        ndarray of shape (n, d), or (n_draws, n, d)
            In the column order of the fit. Constants, copies and sums are filled as such.
        """
        model = self.fitted_model()
        if n_draws is None:
            return simulation.impute_means(model, X, y)
        rng = np.random.default_rng(random_state)
        return simulation.impute_draws(model, X, y, require_count(n_draws, "n_draws"), rng)


def _best_label(rule: Predictor | StackedRule, labels: np.ndarray, X: Array) -> Array:
    return labels[rule.best(X)]
