"""Bayesian discriminant analysis."""

from typing import Any

import numpy as np

from bayesgda.core.arrays import Array
from bayesgda.core.moments import Moments
from bayesgda.estimators.bayesian import Bayesian
from bayesgda.estimators.classifier import Classifier
from bayesgda.inference.bayes import fit_moments, fit_rows, scored_rows
from bayesgda.inference.dataset import Dataset
from bayesgda.inference.priors import LearnedPrior


class BayesianGDA(Classifier, Bayesian):
    """Gaussian discriminant analysis with a posterior over the weights, means and covariances.

    Predictions use the posterior predictive, ``p(k | x) ∝ E[pi_k N(x | mu_k, Sigma_k)]``, which
    exists with fewer rows than features. Under a conjugate prior it is an exact Student-t.

    Parameters
    ----------
    covariance_type, n_subclasses, class_prior, df, unlabeled
        As in `GDA`. With ``df="auto"`` the degrees of freedom have a Gamma(2, 0.1) prior.
    prior : NormalInverseWishart, StructuredPrior, HierarchicalPrior or callable, optional
        By default EEE and VVV learn how much to pool and shrink (see `LearnedPrior`), and the other
        structures take a weak prior in the data's units. A callable ``prior(K, d)`` is a NumPyro
        model that returns a dict of ``means`` (K, d), ``covariances`` (K, d, d) or (d, d), and
        optionally ``weights`` (K,).
    inference : {"auto", "exact", "gibbs", "nuts"}, default "auto"
        All target the same posterior; "auto" takes the first of the three that applies.
    n_draws : int, default 1000
        For each chain. If Gibbs chains mix slowly, they are thinned to reach it.
    n_warmup : int, optional
        For each chain: by default 500, or 150 for a conjugate posterior or a learned prior's
        candidates, where there is little to tune.
    n_chains : int, default 4
    random_state : int or Generator, optional

    Attributes
    ----------
    classes_, kept_features_, df_
        As in `GDA`.
    weights_, means_, mixture_
        Posterior means, so `mixture_` is a plug-in estimate and not the predictive.
    prior_
        The prior, with everything taken from the data written out.
    inference_ : str
        The method that ran.
    diagnostics_
        The worst ``r_hat`` and ``ess``, and ``n_divergent``; None for an exact fit.
    log_evidence_ : float
        ``log p(X, y)`` over the kept columns, under a conjugate prior that was not learned.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> bg.BayesianGDA("VVI").fit(X, y).inference_
    'exact'
    """

    def __init__(
        self,
        covariance_type: str = "VVV",
        *,
        n_subclasses: Any = 1,
        prior: Any = None,
        class_prior: Any = None,
        df: float | str | None = None,
        unlabeled: Any = None,
        inference: str = "auto",
        n_draws: int = 1000,
        n_warmup: int | None = None,
        n_chains: int = 4,
        random_state: Any = None,
    ) -> None:
        self.covariance_type = covariance_type
        self.n_subclasses = n_subclasses
        self.prior = prior
        self.class_prior = class_prior
        self.df = df
        self.unlabeled = unlabeled
        self.inference = inference
        self.n_draws = n_draws
        self.n_warmup = n_warmup
        self.n_chains = n_chains
        self.random_state = random_state

    def _fit_moments(self, moments: Moments, data: Dataset) -> None:
        K = len(self.classes_)
        model = self._model(K, n_subclasses=np.ones(K, int))
        rows = scored_rows(data) if self.prior is None else None
        prior, posterior = fit_moments(model, moments, self.prior, self._plan(), rows)
        if posterior.is_exact and not isinstance(prior.public, LearnedPrior):
            self.log_evidence_ = prior.candidates[0].log_evidence(moments)
        self._set_posterior(prior, posterior, np.arange(K), moments.counts.sum())

    def _fit_rows(self, data: Dataset, n_subclasses: Array) -> None:
        self._require_subclass_rows(data, n_subclasses)
        model = self._model(int(n_subclasses.sum()), n_subclasses=n_subclasses)
        owners = np.repeat(np.arange(len(n_subclasses)), n_subclasses)
        self._set_posterior(
            *fit_rows(model, data, self.prior, self._plan()), owners, data.total_weight
        )


class _FixedStructure(BayesianGDA):
    n_subclasses = 1

    def __init__(
        self,
        *,
        prior: Any = None,
        class_prior: Any = None,
        df: float | str | None = None,
        unlabeled: Any = None,
        inference: str = "auto",
        n_draws: int = 1000,
        n_warmup: int | None = None,
        n_chains: int = 4,
        random_state: Any = None,
    ) -> None:
        self.prior = prior
        self.class_prior = class_prior
        self.df = df
        self.unlabeled = unlabeled
        self.inference = inference
        self.n_draws = n_draws
        self.n_warmup = n_warmup
        self.n_chains = n_chains
        self.random_state = random_state


class BayesianLDA(_FixedStructure):
    """Bayesian linear discriminant analysis: `BayesianGDA` with one covariance (EEE).

    The default prior learns how far to shrink the correlations and the class means. The parameters
    and attributes are those of `BayesianGDA`.
    """

    covariance_type = "EEE"


class BayesianQDA(_FixedStructure):
    """Bayesian quadratic discriminant analysis: `BayesianGDA` with free covariances (VVV).

    The default prior learns how far to pool the classes' covariances, from QDA to LDA, and how far
    to shrink. The parameters and attributes are those of `BayesianGDA`.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> model = bg.BayesianQDA(random_state=0).fit(X[::10], y[::10])  # 18 rows, 13 features
    >>> model.score(X, y) > 0.9
    True
    """

    covariance_type = "VVV"
