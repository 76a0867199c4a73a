"""Bayesian Gaussian mixtures, with a known or unknown number of components."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import betaln

from bayesgda.core.arrays import Array, require_memory, take
from bayesgda.estimators.bayesian import Bayesian
from bayesgda.estimators.clusterer import Clusterer
from bayesgda.estimators.options import require_count
from bayesgda.inference.bayes import ChosenPrior, fit_rows
from bayesgda.inference.dataset import Dataset
from bayesgda.inference.posterior import Posterior, spread_out
from bayesgda.inference.prediction import Predictor
from bayesgda.inference.sampling import Plan

_DEFAULT_LIMITS = 10, 20, 40


class BayesianGMM(Clusterer, Bayesian):
    """A Gaussian mixture with a posterior over its parameters and, if asked, its size.

    Chains start from separate EM runs. Their draws are relabelled on all parameters, and the
    components numbered by falling weight.

    Parameters
    ----------
    n_components : int or "auto", default 1
        With "auto" the number is sampled too. `score_samples`, `sample` and `co_clustering` then
        average over it; all else is conditional on the most probable number of occupied clusters.
    covariance_type, df
        As in `GDA`.
    prior, inference, n_draws, n_warmup, n_chains, random_state
        As in `BayesianGDA`. The default prior is weak, and takes its scale from the spread within
        the clusters that EM finds.
    n_components_prior : array-like or dict, optional
        With "auto", the prior odds of 1, 2, ... components, or a dict from number to odds. By
        default K - 1 is beta-negative-binomial(1, 4, 3), cut off at 10, 20 or 40: the first
        that leaves under 2% of the posterior at the limit.

    Attributes
    ----------
    weights_, means_, mixture_, kept_features_, prior_, inference_, diagnostics_, df_
        As in `BayesianGDA`.
    n_components_ : int
        The number of components summarised.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> bg.BayesianGMM(3, random_state=0).fit(load_iris().data).diagnostics_.r_hat < 1.01
    True
    """

    def __init__(
        self,
        n_components: int | str = 1,
        *,
        covariance_type: str = "VVV",
        prior: Any = None,
        n_components_prior: Any = None,
        df: float | str | None = None,
        inference: str = "auto",
        n_draws: int = 1000,
        n_warmup: int | None = None,
        n_chains: int = 4,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.prior = prior
        self.n_components_prior = n_components_prior
        self.df = df
        self.inference = inference
        self.n_draws = n_draws
        self.n_warmup = n_warmup
        self.n_chains = n_chains
        self.random_state = random_state

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        plan, data = self._plan(), self._read_training(X, y, sample_weight)
        if isinstance(self.n_components, str) and self.n_components == "auto":
            prior, posterior = self._fit_unknown_size(data, plan)
        elif self.n_components_prior is not None:
            raise ValueError("n_components_prior applies only with n_components='auto'.")
        else:
            K = require_count(self.n_components, "n_components, if not 'auto',")
            self._require_rows(data, K)
            prior, posterior = fit_rows(self._model(K), data, self.prior, plan)
        self.n_components_ = posterior.draws().n_components
        self._set_posterior(prior, posterior, np.arange(self.n_components_), data.total_weight)

    def _fit_unknown_size(self, data: Dataset, plan: Plan) -> tuple[ChosenPrior, Posterior]:
        """Every allowed component costs time, so the default prior is extended only if needed."""
        options = [np.exp(betaln(5, 3 + np.arange(most))) for most in _DEFAULT_LIMITS]
        for odds in options if self.n_components_prior is None else [self.n_components_prior]:
            self._log_size_prior_ = _read_size_prior(odds)
            most = len(self._log_size_prior_)
            self._require_size(most)
            model = self._model(most, log_size_prior=self._log_size_prior_)
            prior, posterior = fit_rows(model, data, self.prior, plan)
            if not _reaches(posterior, most):
                break
        return prior, posterior

    def _problems(self, n_rows: float) -> list[str]:
        problems, most = super()._problems(n_rows), _DEFAULT_LIMITS[-1]
        if self.n_components_prior is None and _reaches(self._posterior_, most):
            problems.append(
                f"The posterior reaches the default limit of {most} components; give a longer"
                " n_components_prior."
            )
        return problems

    @property
    def _density(self) -> Predictor:
        self._require_fitted()
        averaged = self._posterior_.averaged
        if averaged is None:
            return self._predictor_
        return Predictor(averaged, np.zeros(averaged.n_components, int))

    @property
    def n_components_posterior_(self) -> Any:
        """With "auto", a DataFrame of probabilities for each number from 1 up.

        Its columns are ``prior`` and ``components`` (in the population, whether or not any row
        came from them), and ``clusters`` (components that the rows occupy).
        """
        import pandas as pd

        self._require_fitted()
        if (sizes := self._posterior_.sizes) is None:
            raise AttributeError("n_components_posterior_ exists only with n_components='auto'.")
        numbers = pd.RangeIndex(1, len(self._log_size_prior_) + 1, name="number")
        components, clusters = (sizes[..., None] == numbers.to_numpy()).mean((1, 2))
        prior = np.exp(self._log_size_prior_)
        return pd.DataFrame(
            {"prior": prior, "components": components, "clusters": clusters}, numbers
        )

    def co_clustering(self, X: Any) -> Array:
        """Return the posterior probability that each two rows share a component, (n, n).

        It is ``E[sum_k p(k | x_i, theta) p(k | x_j, theta)]``, which needs no relabelling.
        """
        values = self._read_checked(X)
        require_memory("The co-clustering matrix", len(values), len(values))
        draws = spread_out(take(self._density.stacked, None), 400)
        together = np.zeros((len(values), len(values)))
        for s, weights in enumerate(draws.weights):
            proba = Predictor(take(take(draws, (s, weights > 0)), None)).proba(values)
            together += proba @ proba.T
        together /= len(draws.weights)
        np.fill_diagonal(together, 1.0)
        return together


def _reaches(posterior: Posterior, most: int) -> bool:
    return posterior.sizes is not None and (posterior.sizes[0] == most).mean() > 0.02


def _read_size_prior(prior: Any) -> Array:
    """Return the log-probabilities of 1, 2, ... components."""
    if isinstance(prior, Mapping):
        most = max(require_count(size, "A key of n_components_prior") for size in prior)
        prior = [prior.get(size, 0.0) for size in range(1, most + 1)]
    odds = np.asarray(prior, dtype=np.float64)
    if odds.ndim != 1 or not (np.isfinite(odds) & (odds >= 0)).all() or not odds.any():
        raise ValueError("n_components_prior must list non-negative odds for 1, 2, ... components.")
    with np.errstate(divide="ignore"):
        return np.log(np.trim_zeros(odds, "b") / odds.sum())
