"""Gaussian mixtures by EM."""

from __future__ import annotations

from numpy.typing import ArrayLike

from bayesgda.backend.options import require_between, require_choice, require_count
from bayesgda.backend.random import Seed
from bayesgda.core.mixture import Mixture
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.estimators.cautions import with_cautions
from bayesgda.estimators.clusterer import Clusterer
from bayesgda.estimators.likelihood import MaximumLikelihood, warn_about_estimate
from bayesgda.fitted.model import FittedModel
from bayesgda.mle.mixture import fit_mixture, fit_mixture_from
from bayesgda.mle.plans import MAX_ITER, TOL, Effort
from bayesgda.mle.starts import METHODS


class GMM(Clusterer, MaximumLikelihood):
    """A Gaussian mixture, ``p(x) = sum_k pi_k N(x | mu_k, Sigma_k)``, fitted by EM.

    Nothing is added to the covariances, unless a cluster is tied in a column. Its variance there
    is then that of rounding error, and the summary says so. A run that collapses on to a few rows,
    or on to a heap of values within another component, is discarded. Components are numbered by
    falling weight, unless `init` numbers them.

    Parameters
    ----------
    n_components : int, default 1
    covariance_type : str, default "VVV"
        As in `GDA`.
    n_init : int, default 10
        Starts that get a short run; the best three go on to the end. If, under ``init="auto"``,
        no second start confirms the best maximum, merges and splits look for a higher one.
    init : str, array-like of shape (n,) or Mixture, default "auto"
        "hierarchical", "kmeans", "divisive", "quantiles" or "random", or "auto" for all in turn.
        A label for each row, or a mixture, gives a single start.
    max_iter : int, default 5000
        The most steps in one run, each of which is a pass over the data.
    tol : float, default 1e-8
        Stop when the log-likelihood per row has about this much left to gain. With 0, take
        exactly `max_iter` plain EM steps.
    df : float or "auto", optional
        Makes the components Student-t, which resists outliers; "auto" estimates it.
    random_state : int or Generator, optional

    Attributes
    ----------
    weights_, means_, mixture_, kept_features_, n_parameters_, df_
        As in `GDA`.
    log_likelihood_ : float
        The total, at the parameters returned.
    n_iter_ : int
        The winning run's passes over the data.
    converged_ : bool
    n_starts_, n_starts_at_maximum_ : int
        The starts made, and those that were seen to reach this maximum.
    bounded_variances_ : ndarray of bool, shape (K, d)
        Where a variance rests on its column's resolution.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> round(bg.GMM(3, random_state=0).fit(load_iris().data).log_likelihood_, 2)
    -180.19
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "VVV",
        n_init: int = 10,
        init: str | Mixture | LabelsLike = "auto",
        max_iter: int = MAX_ITER,
        tol: float = TOL,
        df: float | str | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.n_init = n_init
        self.init = init
        self.max_iter = max_iter
        self.tol = tol
        self.df = df
        self.random_state = random_state

    def _fit(self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None) -> None:
        n_components = require_count(self.n_components, "n_components")
        n_init = require_count(self.n_init, "n_init")
        effort = Effort(
            require_count(self.max_iter, "max_iter"), require_between(self.tol, "tol", 0)
        )
        training = self._read_training(X, sample_weight)
        spec = self._specification(training.schema, n_components)
        if isinstance(self.init, str):
            method = require_choice(self.init, "init", ("auto", *METHODS))
            estimate = fit_mixture(training, spec, effort, n_init, method, self.random_state)
        else:
            estimate = fit_mixture_from(training, spec, effort, self.init)
        model = FittedModel.of_estimate(training.schema, spec, estimate)
        warn_about_estimate(model, expects_convergence=effort.tol > 0)
        self.hold(with_cautions(model, training))
