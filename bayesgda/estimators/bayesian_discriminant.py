"""Bayesian discriminant analysis."""

from __future__ import annotations

from numpy.typing import ArrayLike

from bayesgda.backend.random import Seed
from bayesgda.core.scatter import Scatter
from bayesgda.core.specification import Specification
from bayesgda.data.labels import ByClass, LabelsLike
from bayesgda.data.statistics import ClassStatistics
from bayesgda.data.tables import TableLike
from bayesgda.data.training import TrainingData, what_is_latent
from bayesgda.estimators.bayesian import Bayesian
from bayesgda.estimators.classifier import Classifier
from bayesgda.fitted.model import FittedModel
from bayesgda.mle.enough_rows import require_rows
from bayesgda.posterior.fitting import fit_moments, fit_rows, scatters_needed
from bayesgda.priors.defaults import PriorOption, read_prior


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
        n_subclasses: ByClass = 1,
        prior: PriorOption = None,
        class_prior: ByClass | str | None = None,
        df: float | str | None = None,
        unlabeled: object = None,
        inference: str = "auto",
        n_draws: int = 1000,
        n_warmup: int | None = None,
        n_chains: int = 4,
        random_state: Seed = None,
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

    def _fit(self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None) -> None:
        training = self._read_training(X, y, sample_weight)
        training.require_observed()
        spec = self._specification(training.schema)
        if what_is_latent(spec, training.rows):
            require_rows(training, spec)
            posterior = fit_rows(training, spec, read_prior(self.prior), self._settings())
            model = FittedModel.of_posterior(training.schema, spec, posterior)
            self._warn_about(model, training.rows.total_weight)
        else:
            statistics = ClassStatistics.of(training, *self._scatters_needed(spec))
            model = self._fit_statistics(statistics, training, spec)
        self.hold(model)

    def _fit_statistics(
        self, statistics: ClassStatistics, training: TrainingData, spec: Specification
    ) -> FittedModel:
        moments = statistics.kept_moments(training.schema)
        posterior = fit_moments(moments, training, spec, read_prior(self.prior), self._settings())
        model = FittedModel.of_posterior(training.schema, spec, posterior, statistics)
        self._warn_about(model, float(moments.counts.sum()))
        return model

    def _scatters_needed(self, spec: Specification) -> tuple[type[Scatter], bool]:
        return scatters_needed(spec, read_prior(self.prior))

    @property
    def log_evidence_(self) -> float:
        """``log p(X, y)`` over the kept columns, under a conjugate prior that was not learned."""
        if self._posterior.log_evidence is None:
            raise AttributeError("log_evidence_ needs a conjugate prior that was not learned.")
        return self._posterior.log_evidence


class _FixedStructure(BayesianGDA):
    n_subclasses = 1

    def __init__(
        self,
        *,
        prior: PriorOption = None,
        class_prior: ByClass | str | None = None,
        df: float | str | None = None,
        unlabeled: object = None,
        inference: str = "auto",
        n_draws: int = 1000,
        n_warmup: int | None = None,
        n_chains: int = 4,
        random_state: Seed = None,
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
