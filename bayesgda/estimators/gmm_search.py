"""Choose a mixture's structure and size."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.utils import Tags

from bayesgda.core.arrays import Array
from bayesgda.core.structures import Structure
from bayesgda.estimators.errors import DegenerateFitError
from bayesgda.estimators.gmm import GMM
from bayesgda.estimators.options import require_choice
from bayesgda.estimators.search import ModelSearch, read_sizes, read_structures
from bayesgda.inference.problem import SLOTS, Problem
from bayesgda.inference.search import CRITERIA, Search


class GMMSearch(ModelSearch):
    """Search mixtures of every structure and size, and predict as the best one does.

    Every candidate gets short EM runs. The leaders then try one another's partitions, splits,
    merges and fresh starts, and the closest are run to convergence. So far from the winner, a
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
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_types = covariance_types
        self.criterion = criterion
        self.df = df
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        return GMM().__sklearn_tags__()

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> Array:
        """Search, and return the winner's most probable component for each row, (n,)."""
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def _fit(self, X: Any, y: Any, sample_weight: Any) -> None:
        import pandas as pd

        criterion = require_choice(self.criterion, "criterion", CRITERIA)
        asked: Any = range(1, 10) if self.n_components is None else self.n_components
        sizes = read_sizes(asked, "n_components")
        best = GMM(df=self.df, random_state=self.random_state)
        data = best._read_training(X, y, sample_weight)
        best._require_size(sizes[-1])
        names = read_structures(self.covariance_types, best.n_features_in_, data.n_features)
        is_diagonal = all(structure.is_diagonal for structure in names)
        problem = Problem(data, is_diagonal, df=best._checked_df(), slots=SLOTS)
        search = Search(problem, criterion, np.random.default_rng(self.random_state))
        # With one component most structures coincide, so one of each kind is fitted for them all.
        listed = {(s, k): (_alone(s, names) if k == 1 else s, k) for k in sizes for s in names}
        ranking = search.run(list(dict.fromkeys(listed.values())))
        if not ranking:
            reasons = "; ".join(sorted(set(search.excluded.values())))
            raise DegenerateFitError(f"Every candidate was excluded: {reasons}.")

        records, places = [], {candidate: place for place, candidate in enumerate(ranking)}
        for (structure, size), fitted in sorted(
            listed.items(), key=lambda c: places.get(c[1], np.inf)
        ):
            record = {"covariance_type": names[structure], "n_components": size}
            record |= dict.fromkeys((*CRITERIA, "log_likelihood"), np.nan)
            fit = search.fits[fitted] if fitted in places else None
            if fit is not None:
                record |= {**search.criteria(fit), "log_likelihood": fit.log_likelihood}
            record["n_parameters"] = structure.n_parameters(size, data.n_features, self.df)
            record["converged"] = fit is not None and fit.converged
            records.append({**record, "excluded": search.excluded.get(fitted)})
        self.results_ = pd.DataFrame(records)
        self.best_params_ = {key: records[0][key] for key in ("covariance_type", "n_components")}
        best.set_params(**self.best_params_)._keep(best.kept_features_)
        best._adopt_sorted([search.fits[ranking[0]]])
        self.best_estimator_, self.best_score_ = best, records[0][criterion]


def _alone(structure: Structure, listed: Iterable[Structure]) -> Structure:
    """Return the first listed structure that is the same model for one component."""
    kind = structure.shape == "I", structure.is_diagonal
    return next(other for other in listed if (other.shape == "I", other.is_diagonal) == kind)
