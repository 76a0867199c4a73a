"""Bayesian Gaussian mixtures, with a known or unknown number of components."""

from __future__ import annotations

from collections.abc import Mapping

import pandas as pd
from jaxtyping import Float
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import Array
from bayesgda.backend.options import require_count
from bayesgda.backend.random import Seed
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.estimators.bayesian import Bayesian
from bayesgda.estimators.cautions import with_cautions
from bayesgda.estimators.clusterer import Clusterer
from bayesgda.fitted.clustering import co_clustering
from bayesgda.fitted.model import FittedModel
from bayesgda.mle.enough_rows import require_rows
from bayesgda.posterior.fitting import fit_rows, fit_unknown_size
from bayesgda.priors.defaults import PriorOption, read_prior
from bayesgda.priors.mixtures import read_size_prior
from bayesgda.report.display import size_table


class BayesianGMM(Clusterer, Bayesian):
    """A Gaussian mixture with a posterior over its parameters and, if asked, its size.

    Chains start from every rival mode that EM finds. Their draws are relabelled on all parameters,
    and the components numbered by falling weight, unless the prior tells them apart and so names
    them.

    Parameters
    ----------
    n_components : int or "auto", default 1
        With "auto" the number is sampled too. `score_samples`, `sample` and `co_clustering` then
        average over it, and `to_arviz` exports every draw with its ``n_components`` and
        ``n_clusters``. All else is conditional on the most probable number of occupied clusters.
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
        prior: PriorOption = None,
        n_components_prior: ArrayLike | Mapping[int, float] | None = None,
        df: float | str | None = None,
        inference: str = "auto",
        n_draws: int = 1000,
        n_warmup: int | None = None,
        n_chains: int = 4,
        random_state: Seed = None,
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

    def _fit(self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None) -> None:
        settings, prior = self._settings(), read_prior(self.prior)
        training, cautions = self._read_training(X, sample_weight), []
        if isinstance(self.n_components, str) and self.n_components == "auto":
            spec, odds = self._specification(training.schema, 1), self.n_components_prior
            size_prior = None if odds is None else read_size_prior(odds)
            posterior = fit_unknown_size(training, spec, prior, settings, size_prior)
            if odds is None and posterior.size is not None and posterior.size.reaches_limit:
                cautions.append(
                    f"The posterior reaches the default limit of {len(posterior.size.log_prior)}"
                    " components; give a longer n_components_prior."
                )
        elif self.n_components_prior is not None:
            raise ValueError("n_components_prior applies only with n_components='auto'.")
        else:
            n_components = require_count(self.n_components, "n_components, if not 'auto',")
            spec = self._specification(training.schema, n_components)
            require_rows(training, spec)
            posterior = fit_rows(training, spec, prior, settings)
        model = FittedModel.of_posterior(training.schema, spec, posterior)
        self._warn_about(model, training.rows.total_weight, cautions)
        self.hold(with_cautions(model, training))

    @property
    def n_components_(self) -> int:
        """The number of components summarised."""
        return self._model.spec.n_components

    @property
    def n_components_posterior_(self) -> pd.DataFrame:
        """With "auto", a DataFrame of probabilities for each number from 1 up.

        Its columns are ``prior`` and ``components`` (in the population, whether or not any row
        came from them), and ``clusters`` (components that the rows occupy).
        """
        if self._posterior.size is None:
            raise AttributeError("n_components_posterior_ exists only with n_components='auto'.")
        return size_table(self._posterior.size)

    def co_clustering(self, X: TableLike) -> Float[Array, "n n"]:
        """Return the posterior probability that each two rows share a component, (n, n).

        It is ``E[sum_k p(k | x_i, theta) p(k | x_j, theta)]``, which needs no relabelling.
        """
        return co_clustering(self._model, self._schema.read(X))
