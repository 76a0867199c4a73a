"""What the Bayesian estimators share: running inference, warning about it, and reporting it."""

from typing import Any

import numpy as np
from scipy.special import entr

from bayesgda.core.arrays import Array
from bayesgda.core.mixture import Mixture
from bayesgda.estimators.base import MixtureEstimator
from bayesgda.estimators.errors import SamplingWarning, warn
from bayesgda.estimators.options import require_between, require_choice, require_count
from bayesgda.estimators.tables import row_index
from bayesgda.inference.bayes import ChosenPrior, Model
from bayesgda.inference.diagnostics import MAX_R_HAT, MIN_ESS
from bayesgda.inference.posterior import Posterior
from bayesgda.inference.sampling import Plan, sample_prior
from bayesgda.inference.target import DF_RATE, DF_SHAPE
from bayesgda.inference.uncertainty import probability_spread, typicality


class Bayesian(MixtureEstimator):
    """An estimator whose fit is a posterior."""

    prior: Any
    inference: str
    n_chains: int
    n_draws: int
    n_warmup: int | None
    _posterior_: Posterior

    def _plan(self) -> Plan:
        return Plan(
            require_choice(self.inference, "inference", ("auto", "exact", "gibbs", "nuts")),
            require_count(self.n_chains, "n_chains"),
            require_count(self.n_draws, "n_draws"),
            None if self.n_warmup is None else require_count(self.n_warmup, "n_warmup", 0),
            int(np.random.default_rng(self.random_state).integers(2**62)),
        )

    def _model(self, n_components: int, **details: Any) -> Model:
        kept = np.zeros(self.n_features_in_, bool)
        kept[self.kept_features_] = True
        return Model(self._structure_, n_components, kept, df=self._checked_df(), **details)

    def _set_posterior(
        self, prior: ChosenPrior, posterior: Posterior, owners: Array, n_rows: float
    ) -> None:
        self.prior_, self._posterior_, self.inference_ = prior.public, posterior, posterior.method
        self.diagnostics_ = posterior.diagnostics
        self._set_mixture(posterior.mean(), owners, posterior.predictive())
        if problems := self._problems(n_rows):
            warn(" ".join(problems), SamplingWarning)

    def _problems(self, n_rows: float) -> list[str]:
        """Say, in words, each reason not to trust the draws and what to do about it."""
        checks, chains = self._posterior_.diagnostics, self._posterior_.chains
        problems: list[str] = []
        if checks is None or chains is None:
            return problems
        if checks.separate_modes:
            problems.append(
                f"The chains settled in different modes (R-hat {checks.r_hat:.2f}), so the"
                " summaries blend rival solutions and more draws will not help. Compare them in"
                " to_arviz(), and try another number of components or a simpler covariance_type."
            )
        elif not checks.is_mixed:
            problems.append(
                f"The chains have not mixed: R-hat is {checks.r_hat:.3f} (it should be under"
                f" {MAX_R_HAT}) and the effective sample size {checks.ess:.0f} (over {MIN_ESS})."
                " Raise n_draws, or simplify the model: fewer components, or another structure."
            )
        if checks.n_divergent:
            problems.append(
                f"NUTS diverged {checks.n_divergent} times, so it may have missed part of the"
                " posterior. Raise n_warmup, tighten the prior, or write it in non-centred form."
            )
        if not self._posterior_.is_exact and self._posterior_.sizes is None:
            is_latent = np.bincount(self._owners)[self._owners] > 1
            is_latent |= not hasattr(self, "classes_")
            if (empty := np.flatnonzero(self._posterior_.often_empty(n_rows) & is_latent)).size:
                problems.append(
                    f"Components {[self._component_names[k] for k in empty]} are often empty, and"
                    " then only repeat the prior. Use fewer, or let BayesianGMM('auto') count them."
                )
        return problems

    def _checked_class_prior(self) -> Array:
        return None

    def _few_draws(self, n: int) -> Mixture:
        return self._posterior_.few_draws(n)

    @property
    def draws_(self) -> Mixture:
        """The posterior draws, as a `Mixture` whose arrays have leading axes (chain, draw)."""
        self._require_fitted()
        return self._posterior_.draws()

    def sample_prior(self, n_draws: int = 100, random_state: Any = None) -> Mixture:
        """Draw parameters from `prior_`, as a `Mixture` with leading axes (1, n_draws)."""
        self._require_fitted()
        rng = np.random.default_rng(random_state)
        draws = sample_prior(self._posterior_, require_count(n_draws, "n_draws"), rng)
        if self.df is None:
            return draws
        df = rng.gamma(DF_SHAPE, 1 / DF_RATE, (1, n_draws, 1)) if self.df == "auto" else self.df
        return draws.replace(df=df * np.ones_like(draws.weights))

    def summary(self, prob: float = 0.9) -> Any:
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
        from bayesgda.estimators.export import summarise

        return summarise(self, require_between(prob, "prob", 0, 1))

    def to_arviz(
        self,
        X: Any = None,
        y: Any = None,
        sample_weight: Any = None,
        *,
        component_dim: str = "component",
    ) -> Any:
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
            ``log_likelihood`` (of x and y jointly), ``posterior_predictive``, ``prior``,
            ``prior_predictive`` and ``log_prior`` (a term for each of the prior's variables).
        """
        from bayesgda.estimators.export import to_datatree

        return to_datatree(self, X, y, sample_weight, component_dim)

    def predict_uncertainty(self, X: Any, prob: float = 0.9) -> Any:
        """Return each row's probabilities with how well they are known.

        The probabilities ``p(k | x, theta)`` vary over the posterior given the data and the new x,
        under which their mean is `predict_proba`.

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
        import xarray as xr

        values, prob = self._read_checked(X), require_between(prob, "prob", 0, 1)
        proba, posterior = np.asarray(self.predict_proba(X)), self._posterior_
        spread = probability_spread(
            posterior, values, self._owners, self._checked_class_prior(), prob
        )
        entropy = entr(proba).sum(1)
        epistemic = np.clip(spread.information, 0, entropy)
        per_label = {"proba": proba, "lower": spread.lower, "upper": spread.upper}
        per_row = {
            "entropy": entropy,
            "aleatoric": entropy - epistemic,
            "epistemic": epistemic,
            "typicality": typicality(self._density.stacked, values, posterior.seed),
            "effective_size": spread.effective_size,
        }
        variables: dict[str, Any] = {name: (("row", "label"), v) for name, v in per_label.items()}
        variables |= {name: ("row", value) for name, value in per_row.items()}
        coords = {"row": row_index(X, len(values)).to_numpy(), "label": self._labels}
        return xr.Dataset(variables, coords, {"prob": prob})
