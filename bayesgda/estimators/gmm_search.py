"""Choose a mixture's structure and size."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import warn
from bayesgda.backend.options import require_choice, require_counts, require_df
from bayesgda.backend.random import Seed
from bayesgda.core.structures import parse_structures
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.data.training import TrainingData
from bayesgda.data.wild_rows import checked_for_gaussians
from bayesgda.estimators.cautions import with_cautions
from bayesgda.estimators.gmm import GMM
from bayesgda.estimators.likelihood import warn_about_estimate
from bayesgda.estimators.search import ModelSearch
from bayesgda.mle.leaderboard import CRITERIA
from bayesgda.selection.mixtures import search_mixtures

_DEFAULT_SIZES = range(1, 10)


class GMMSearch(ModelSearch):
    """Search mixtures of every structure and size, and predict as the best one does.

    A race of short EM runs finds the leaders. Then every candidate gets the starts of a `GMM`, and
    tries what its neighbours found, until none improves. On a large table only the leaders do. A
    fit with a collapsed component, or one that rests on a handful of rows, is excluded.

    Parameters
    ----------
    n_components : int or iterable of int, default 1 to 9
    covariance_types : str or iterable of str, default all 14
    criterion : {"bic", "icl", "aic"}, default "bic"
        Lower is better.
    complete_table : bool, default True
        With False, only the leaders are searched fully. That is about six times as fast.
    df : float or "auto", optional
        As in `GMM`.
    random_state : int or Generator, optional

    Attributes
    ----------
    best_estimator_ : GMM
        Its attributes and methods are available on the search too.
    best_params_ : dict
    best_score_ : float
        The winner's criterion.
    results_ : pandas.DataFrame
        One row a candidate, best first: ``covariance_type``, ``n_components``, the three criteria,
        ``log_likelihood``, ``n_parameters``, ``converged``, ``upper_bound``,
        ``bounded_variances``, and ``excluded`` with any reason. A criterion is an ``upper_bound``
        unless the candidate was searched fully, converged, and had two starts reach its maximum.

    Examples
    --------
    >>> import bayesgda as bg
    >>> from sklearn.datasets import load_iris
    >>> bg.GMMSearch(random_state=0).fit(load_iris().data).best_params_
    {'covariance_type': 'VEV', 'n_components': 2}
    """

    def __init__(
        self,
        n_components: int | Iterable[int] | None = None,
        *,
        covariance_types: str | Iterable[str] | None = None,
        criterion: str = "bic",
        complete_table: bool = True,
        df: float | str | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_types = covariance_types
        self.criterion = criterion
        self.complete_table = complete_table
        self.df = df
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        return GMM().__sklearn_tags__()

    def fit_predict(
        self, X: TableLike, y: LabelsLike = None, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Search, and return the winner's most probable component for each row, (n,)."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def _search_facts(self) -> dict[str, str]:
        sizes, best = self.results_["n_components"], self.best_params_["n_components"]
        if sizes.nunique() == 1 or best == 1 or sizes.min() < best < sizes.max():
            return {}
        end = "most" if best == sizes.max() else "fewest"
        return {"Edge of grid": f"{best} components are the {end} tried; widen n_components"}

    def _fit(self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None) -> None:
        criterion = require_choice(self.criterion, "criterion", CRITERIA)
        asked = _DEFAULT_SIZES if self.n_components is None else self.n_components
        sizes, df = require_counts(asked, "n_components"), require_df(self.df)
        training = TrainingData.read(GMM.__name__, X, None, sample_weight)
        if df is None:
            training = checked_for_gaussians(training, X)
        schema, rng = training.schema, np.random.default_rng(self.random_state)
        names = parse_structures(self.covariance_types, schema.n_columns, schema.n_features)
        result = search_mixtures(
            training, names, sizes, df, criterion, bool(self.complete_table), rng
        )
        warn_about_estimate(result.best)
        if self.n_components is None and result.best.spec.n_components == sizes[-1]:
            warn(f"The best model has {sizes[-1]} components, the most tried; widen n_components.")
        result = result._replace(best=with_cautions(result.best, training))
        winner = GMM(df=self.df, random_state=self.random_state)
        self._adopt(result, winner, criterion, ("covariance_type", "n_components"))
