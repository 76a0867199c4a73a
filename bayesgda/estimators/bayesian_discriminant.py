"""Bayesian discriminant analysis."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd
from numpy.typing import ArrayLike

from bayesgda.backend.options import require_choice
from bayesgda.backend.random import Seed
from bayesgda.core.scatter import Scatter
from bayesgda.core.specification import Specification
from bayesgda.data.labels import ByClass, LabelsLike
from bayesgda.data.statistics import ClassStatistics
from bayesgda.data.tables import TableLike
from bayesgda.data.training import TrainingData, what_is_latent
from bayesgda.data.wild_rows import checked_for_gaussians
from bayesgda.estimators.bayesian import Bayesian
from bayesgda.estimators.cautions import with_cautions
from bayesgda.estimators.classifier import Classifier
from bayesgda.fitted.model import FittedModel
from bayesgda.mle.enough_rows import require_rows
from bayesgda.posterior.fitting import fit_moments, fit_rows, scatters_needed
from bayesgda.predictive.fitting import fit_stack, stack_of_moments
from bayesgda.priors.defaults import PriorOption, read_prior
from bayesgda.report.display import predictive_table


class BayesianGDA(Classifier, Bayesian):
    """Gaussian discriminant analysis with a posterior over the weights, means and covariances.

    The posterior is of the model named, under a weak prior. As real tables seldom follow that
    model, predictions by default come from a stack of tempered predictives, weighed on rows left
    out. Both exist with fewer rows than features.

    Parameters
    ----------
    covariance_type, n_subclasses, class_prior, df, unlabeled
        As in `GDA`. With ``df="auto"`` the degrees of freedom have a Gamma(2, 0.1) prior.
    prior : prior object or callable, optional
        A `HuangWandPrior`, `NormalInverseWishart`, `StructuredPrior` or `HierarchicalPrior`. The
        default is weak, and in the data's units. A callable ``prior(K, d)`` is a NumPyro model that
        returns a dict of ``means`` (K, d), ``covariances`` (K, d, d) or (d, d), and optionally
        ``weights`` (K,).
    predictive : {"auto", "stacked", "posterior"}, default "auto"
        "posterior" is ``p(k | x) ∝ E[pi_k N(x | mu_k, Sigma_k)]``. "stacked" averages
        ``p(k | x) ∝ pi_k p_k(x)^t`` over conjugate candidates that are more and less pooled and
        shrunk, and does not depend on the prior. "auto" stacks unless a `prior` is given.
    inference : {"auto", "exact", "gibbs", "nuts"}, default "auto"
        All target the same posterior; "auto" takes the first of the three that applies. With
        no `prior`, "exact" takes a `NormalInverseWishart`.
    n_draws : int, default 1000
        For each chain. If Gibbs chains mix slowly, they are thinned to reach it.
    n_warmup : int, optional
        For each chain: by default 500, or as few as 25 where there is little to tune.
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
    predictive_ : pandas.DataFrame
        The candidates behind `predict_proba`, with their weights and temperatures.
    inference_ : str
        The method behind the draws. By default on complete rows, LDA and QDA make theirs only when
        they are first asked for.
    diagnostics_
        The worst ``r_hat`` and ``ess``, and ``n_divergent``; None for an exact fit.
    log_evidence_ : float
        ``log p(X, y)`` over the kept columns, under one conjugate prior.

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
        predictive: str = "auto",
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
        self.predictive = predictive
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
        training = training.without_empty_rows(self._specification(training.schema))
        spec = self._specification(training.schema)
        if not what_is_latent(spec, training.rows):
            statistics = ClassStatistics.of(training, *self._scatters_needed(spec))
            training = checked_for_gaussians(training, X, statistics.moments)
            self.hold(with_cautions(self._fit_statistics(statistics, training, spec), training))
            return
        if spec.df is None:
            training = checked_for_gaussians(training, X)
        is_stacked = self._is_stacked()
        require_rows(training, spec)
        posterior = fit_rows(training, spec, read_prior(self.prior), self._settings())
        model = with_cautions(FittedModel.of_posterior(training.schema, spec, posterior), training)
        self._warn_about(model, training.rows.total_weight)
        self.hold(replace(model, stack=fit_stack(training, model.spec)) if is_stacked else model)

    def _fit_statistics(
        self,
        statistics: ClassStatistics,
        training: TrainingData,
        spec: Specification,
        earlier: FittedModel | None = None,
    ) -> FittedModel:
        schema, is_stacked = training.schema, self._is_stacked()
        moments, prior = statistics.kept_moments(schema), read_prior(self.prior)
        posterior = fit_moments(
            moments, schema.is_kept, spec, prior, self._settings(), needs_draws=not is_stacked
        )
        model = FittedModel.of_posterior(schema, spec, posterior, statistics)
        self._warn_about(model, float(moments.counts.sum()))
        if not is_stacked:
            return model
        before = None
        if earlier is not None and earlier.stack is not None and earlier.statistics is not None:
            growth = statistics.totals.growth_from(earlier.statistics.totals)
            before = earlier.stack.scores.times(growth)
        return replace(model, stack=stack_of_moments(moments, training.rows, model.spec, before))

    def _is_stacked(self) -> bool:
        asked = require_choice(self.predictive, "predictive", ("auto", "stacked", "posterior"))
        return self.prior is None if asked == "auto" else asked == "stacked"

    def _scatters_needed(self, spec: Specification) -> tuple[type[Scatter], bool]:
        return scatters_needed(spec, read_prior(self.prior))

    @property
    def predictive_(self) -> pd.DataFrame:
        """What `predict_proba` averages, a row each, weightiest first.

        The columns are ``weight``; ``temperature``, below 1 where the likelihood is overconfident;
        ``pooling``, from 0 (QDA) to 1 (LDA); uncorrelated ``pseudo_rows``; the ``df`` of Student-t
        tails, infinite for Gaussians; and ``log_loss`` on the rows left out. If some candidates
        set the unlabelled rows aside, ``labelled_only`` marks them. The posterior predictive is one
        row, with only a weight and a temperature of 1.
        """
        return predictive_table(self._model)

    @property
    def log_evidence_(self) -> float:
        """``log p(X, y)`` over the kept columns, under one conjugate prior."""
        if self._posterior.log_evidence is None:
            raise AttributeError("log_evidence_ needs a conjugate prior, as inference='exact' has.")
        return self._posterior.log_evidence


class _FixedStructure(BayesianGDA):
    n_subclasses = 1

    def __init__(
        self,
        *,
        prior: PriorOption = None,
        predictive: str = "auto",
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
        self.predictive = predictive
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

    Its default predictions learn how far to shrink the correlations, and how sure to be. The
    parameters and attributes are those of `BayesianGDA`.
    """

    covariance_type = "EEE"


class BayesianQDA(_FixedStructure):
    """Bayesian quadratic discriminant analysis: `BayesianGDA` with free covariances (VVV).

    Its posterior is QDA's. Its default predictions learn how far to pool the covariances, from QDA
    to LDA, how far to shrink, and how sure to be. The parameters and attributes are those of
    `BayesianGDA`.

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
