"""Choose a mixture's structure and size."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import Tags

from bayesgda.backend.arrays import Array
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

    Every candidate gets short EM runs. The leaders then try one another's partitions, splits
    and fresh starts, and the closest are run to convergence. So far from the winner, a
    criterion in `results_` is an upper bound. A fit with a collapsed component, or one that rests
    on a handful of rows, is excluded.

    Parameters
    ----------
    n_components : int or iterable of int, default 1 to 9
    covariance_types : str or iterable of str, default all 14
    criterion : {"bic", "icl", "aic"}, default "bic"
        Lower is better.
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
        ``log_likelihood``, ``n_parameters``, ``converged``, and ``excluded`` with any reason.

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
        df: float | str | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_types = covariance_types
        self.criterion = criterion
        self.df = df
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        return GMM().__sklearn_tags__()

    def fit_predict(
        self, X: TableLike, y: LabelsLike = None, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Search, and return the winner's most probable component for each row, (n,)."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def _fit(self, X: TableLike, y: LabelsLike, sample_weight: ArrayLike | None) -> None:
        criterion = require_choice(self.criterion, "criterion", CRITERIA)
        asked = _DEFAULT_SIZES if self.n_components is None else self.n_components
        sizes, df = require_counts(asked, "n_components"), require_df(self.df)
        training = TrainingData.read(GMM.__name__, X, None, sample_weight)
        if df is None:
            training = checked_for_gaussians(training, X)
        schema, rng = training.schema, np.random.default_rng(self.random_state)
        names = parse_structures(self.covariance_types, schema.n_columns, schema.n_features)
        result = search_mixtures(training, names, sizes, df, criterion, rng)
        warn_about_estimate(result.best)
        result = result._replace(best=with_cautions(result.best, training))
        winner = GMM(df=self.df, random_state=self.random_state)
        self._adopt(result, winner, criterion, ("covariance_type", "n_components"))
