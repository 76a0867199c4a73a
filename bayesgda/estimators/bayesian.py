"""What the Bayesian estimators share: running inference, warning about it, and reporting it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayesgda.backend.arrays import read_only
from bayesgda.backend.errors import SamplingWarning, warn
from bayesgda.backend.locks import IMPORT_LOCK
from bayesgda.backend.options import require_between, require_choice, require_count
from bayesgda.backend.random import Seed, new_seed
from bayesgda.core.draws import Draws
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.estimators.predictions import MixtureEstimator
from bayesgda.fitted.model import FittedModel
from bayesgda.posterior.diagnostics import Diagnostics
from bayesgda.posterior.posterior import Posterior
from bayesgda.posterior.prior_draws import sample_prior
from bayesgda.posterior.sampling import SamplerSettings
from bayesgda.priors.defaults import PriorOption
from bayesgda.priors.protocol import Prior
from bayesgda.report.trust import reasons_for_doubt

if TYPE_CHECKING:
    import xarray as xr


class Bayesian(MixtureEstimator):
    """An estimator whose fit is a posterior."""

    prior: PriorOption
    inference: str
    n_chains: int
    n_draws: int
    n_warmup: int | None

    def _settings(self) -> SamplerSettings:
        return SamplerSettings(
            method=require_choice(self.inference, "inference", ("auto", "exact", "gibbs", "nuts")),
            n_chains=require_count(self.n_chains, "n_chains"),
            n_draws=require_count(self.n_draws, "n_draws"),
            n_warmup=None if self.n_warmup is None else require_count(self.n_warmup, "n_warmup", 0),
            seed=new_seed(self.random_state),
        )

    def _warn_about(self, model: FittedModel, n_rows: float, others: Iterable[str] = ()) -> None:
        """Give one warning, with every reason not to trust the draws."""
        if reasons := [*reasons_for_doubt(model, n_rows), *others]:
            warn(" ".join(reasons), SamplingWarning)

    @property
    def _posterior(self) -> Posterior:
        return self._model.known_posterior

    @property
    def prior_(self) -> Prior:
        """The prior, with everything taken from the data written out."""
        return self._posterior.prior

    @property
    def inference_(self) -> str:
        """The method that ran."""
        return self._posterior.method

    @property
    def diagnostics_(self) -> Diagnostics | None:
        """The worst ``r_hat`` and ``ess``, and ``n_divergent``; None for an exact fit."""
        return self._posterior.checks

    @property
    def draws_(self) -> Draws:
        """The posterior draws: a `Mixture` for each, with leading axes (chain, draw)."""
        return jax.tree.map(read_only, self._posterior.draws())

    def sample_prior(self, n_draws: int = 100, random_state: Seed = None) -> Draws:
        """Draw parameters from `prior_`, as `Draws` with leading axes (1, n_draws).

        A prior function that uses ``numpyro.factor``, or an improper distribution, is refused.
        """
        n_draws, rng = require_count(n_draws, "n_draws"), np.random.default_rng(random_state)
        return sample_prior(self._posterior, self._model.mixture, self._model.spec.df, n_draws, rng)

    def summary(self, prob: float = 0.9) -> pd.DataFrame:
        """Tabulate the posterior of every free weight, mean and covariance entry.

        Parameters
        ----------
        prob : float, default 0.9
            The mass of the equal-tailed interval.

        Returns
        -------
        pandas.DataFrame
            Columns ``mean``, ``sd``, ``lower``, ``upper``, ``ess_bulk``, ``ess_tail``, ``r_hat``
            and ``mcse_mean``, with one row such as ``means[setosa, petal width]`` a parameter.
        """
        with IMPORT_LOCK:
            from bayesgda.report.summary import summarise

        model = self._model
        table = summarise(model, require_between(prob, "prob", 0, 1))
        if model.known_posterior.deferred is not None:  # so `fit` could not judge the draws
            judged = replace(model.known_posterior, diagnostics=model.known_posterior.checks)
            self._warn_about(replace(model, posterior=judged), n_rows=np.inf)
        return table

    def to_arviz(
        self,
        X: TableLike = None,
        y: LabelsLike = None,
        sample_weight: ArrayLike | None = None,
        *,
        component_dim: str = "component",
    ) -> xr.DataTree:
        """Export the fit for ArviZ.

        Parameters
        ----------
        X, y, sample_weight : optional
            The training data, which the estimator does not keep.
        component_dim : str, default "component"
            The name of that dimension. ArviZ's ``psense_summary`` has a "component" of its own, so
            it needs another, such as "group".

        Returns
        -------
        xarray.DataTree
            ``posterior`` holds ``weights``, ``means`` and ``covariances`` over ``component``,
            ``feature`` and ``feature_bis``. Given data, there are also ``observed_data``,
            ``constant_data`` (x and y as given), ``log_likelihood`` (of x and y jointly),
            ``posterior_predictive``, ``prior``, ``prior_predictive`` and ``log_prior`` (a term for
            each of the prior's variables). The last three are there as far as the prior can be
            simulated and evaluated. Observed and predicted rows have a variable for each feature,
            and in ``observed_data`` one random imputation fills any missing cells.
        """
        with IMPORT_LOCK:
            from bayesgda.report.arviz import to_datatree

        return to_datatree(self.fitted_model(), X, y, sample_weight, component_dim)

    def predict_uncertainty(self, X: TableLike, prob: float = 0.9) -> xr.Dataset:
        """Return each row's probabilities with how well they are known.

        The probabilities ``p(k | x, theta)`` vary over the posterior given the data and the new x,
        under which their mean is `predict_proba`. For a stacked predictive they vary over its
        candidates too, and are tempered as those are.

        Parameters
        ----------
        X : array-like or data frame of shape (n, d)
        prob : float, default 0.9
            The mass of the equal-tailed interval.

        Returns
        -------
        xarray.Dataset
            Over ``(row, label)``: ``proba``, ``lower`` and ``upper``. Over ``row``: ``entropy`` in
            nats; its parts ``aleatoric`` (overlap of the classes) and ``epistemic`` (what more
            data would remove); ``typicality``, the chance that a row from the model is less
            probable than this one; and ``effective_size``, the draws' worth behind the interval.
        """
        with IMPORT_LOCK:
            from bayesgda.report.uncertainty import uncertainty_table

        return uncertainty_table(self.fitted_model(), X, require_between(prob, "prob", 0, 1))
