"""Gaussian mixtures by EM."""

from typing import Any

import numpy as np

from bayesgda.core.arrays import take
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.estimators.clusterer import Clusterer
from bayesgda.estimators.errors import DegenerateFitError
from bayesgda.estimators.likelihood import MaximumLikelihood
from bayesgda.estimators.options import require_between, require_choice, require_count
from bayesgda.inference.dataset import Dataset
from bayesgda.inference.fitting import Explorer
from bayesgda.inference.problem import Problem, slots_for
from bayesgda.inference.runs import MAX_ITER, TOL, Fit, Job, run_jobs
from bayesgda.inference.starts import METHODS
from bayesgda.inference.supervised import find_deficiency, maximise

_REMEDY = "Try fewer components, a simpler covariance_type, or BayesianGMM."


class GMM(Clusterer, MaximumLikelihood):
    """A Gaussian mixture, ``p(x) = sum_k pi_k N(x | mu_k, Sigma_k)``, fitted by EM.

    Nothing is added to the covariances. A run in which a component collapses on to a few rows, or
    on to tied or rounded values, is discarded. Components are numbered by falling weight, unless
    `init` numbers them.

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
        The most passes over the data in one run.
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
        init: Any = "auto",
        max_iter: int = MAX_ITER,
        tol: float = TOL,
        df: float | str | None = None,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.n_init = n_init
        self.init = init
        self.max_iter = max_iter
        self.tol = tol
        self.df = df
        self.random_state = random_state

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        K, n_init = (
            require_count(self.n_components, "n_components"),
            require_count(self.n_init, "n_init"),
        )
        max_iter, tol = (
            require_count(self.max_iter, "max_iter"),
            require_between(self.tol, "tol", 0),
        )
        data = self._read_training(X, y, sample_weight)
        self._require_rows(data, K)
        structure, problem = self._structure_, self._problem(data)
        needed = structure.rows_needed(data.n_features)
        if not problem.is_large and len(problem.sample.X) < K * (needed - 0.5):
            raise DegenerateFitError(
                f"X has {len(problem.sample.X)} distinct rows, and each {structure.code} component"
                f" needs {needed} for {data.n_features} features. {_REMEDY}"
            )
        if not isinstance(self.init, str):
            start, frame = self._given_start(data), None
            if not structure.is_closed_form and not find_deficiency(structure, start):
                frame = maximise(structure, start).frame
            job = Job(structure, start, max_iter, tol, frame=frame, faithful=True)
            return self._adopt(run_jobs(problem, [job]), np.arange(K), _REMEDY, tol)
        method = require_choice(self.init, "init", ("auto", *METHODS))
        rng = np.random.default_rng(self.random_state)
        explorer = Explorer(problem, structure, K, rng, n_init, method, max_iter, tol)
        explorer.n_rounds = 5 if method == "auto" and K > 2 else 0
        fits = explorer.run()
        if not fits or (fits[0].flaw and fits[0].flaw.fatal):
            self._require_full_rank(problem.groups)
        return self._adopt_sorted(fits)

    def _require_full_rank(self, moments: Moments) -> None:
        """Blame a collapse on columns that are all but redundant, if there are any."""
        if deficiency := find_deficiency(self._structure_, moments):
            names = [self._column_names[j] for j in self.kept_features_[deficiency.columns]]
            raise DegenerateFitError(
                f"EM collapsed from every start: the columns {names[:12]} are nearly collinear."
                " Drop one, or use a diagonal covariance_type or BayesianGMM."
            )

    def _problem(self, data: Dataset) -> Problem:
        """Set EM up for these rows."""
        slots = slots_for(data)
        return Problem(data, self._structure_.is_diagonal, df=self._checked_df(), slots=slots)

    def _adopt_sorted(self, fits: list[Fit]) -> None:
        fits = [
            f._replace(mixture=take(f.mixture, np.argsort(-f.mixture.weights))) for f in fits[:1]
        ]
        self._adopt(fits, np.arange(self.n_components), _REMEDY, self.tol)

    def _given_start(self, data: Dataset) -> Moments:
        K, is_diagonal, init = self.n_components, self._structure_.is_diagonal, self.init
        if not isinstance(init, Mixture):
            n_groups, labelled = self._read_partition(init, data)
            if n_groups != K:
                raise ValueError(f"init has {n_groups} distinct labels, but n_components is {K}.")
            return labelled.moments(K, is_diagonal)
        if init.n_features == self.n_features_in_:
            init = init.marginal(self.kept_features_)
        if init.means.shape != (K, data.n_features):
            raise ValueError(f"init is {init}, but needs {K} components and d={data.n_features}.")
        counts = data.total_weight * init.weights
        covariances = init.variances if is_diagonal else init.covariances
        start = Moments(counts, init.means, covariances, counts)
        return start._replace(scatters=start.expand(counts) * covariances)
