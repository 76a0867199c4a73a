"""What the model searches share: standing in for the winner."""

from __future__ import annotations

from typing import Any

import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from bayesgda.backend.arrays import Array
from bayesgda.data.labels import LabelsLike
from bayesgda.data.tables import TableLike
from bayesgda.estimators.base import Estimator
from bayesgda.fitted.model import FittedModel
from bayesgda.report.display import describe
from bayesgda.report.page import Page
from bayesgda.selection.mixtures import SearchResult

_DELEGATED = "sample", "impute", "bic", "aic", "icl", "decide", "estimate_class_prior"


class ModelSearch(Estimator):
    """A search that, once fitted, has the methods and fitted attributes of its winner."""

    best_estimator_: Any
    best_params_: dict[str, Any]
    best_score_: float
    results_: pd.DataFrame

    def _adopt(
        self, result: SearchResult, winner: Any, criterion: str, parameters: tuple[str, ...]
    ) -> None:
        """Store a search's table, and give its best fit and `parameters` to `winner`."""
        best_params = {name: result.records[0][name] for name in parameters}
        results = pd.DataFrame(result.records)
        self.best_estimator_ = winner.set_params(**best_params).hold(result.best)
        self.best_params_, self.results_ = best_params, results
        self.best_score_ = result.records[0][criterion]

    def fitted_model(self) -> FittedModel:
        """Return the winner's fit, as reports take it."""
        return self._best.fitted_model()

    def _page(self) -> Page | None:
        if "best_estimator_" not in vars(self):
            return None
        page = describe(self, self.best_estimator_.held())
        chosen = f"{self.best_estimator_!r}, of {len(self.results_)} candidates"
        return page._replace(facts={"Chosen": chosen} | self._search_facts() | page.facts)

    def _search_facts(self) -> dict[str, str]:
        """Return what the display should add about the choice."""
        return {}

    def __getattr__(self, name: str) -> Any:
        if name == "_best":  # its NotFittedError is an AttributeError, which Python sends here
            check_is_fitted(self, "best_estimator_")
        is_delegated = name in _DELEGATED or (name.endswith("_") and not name.startswith("_"))
        if not is_delegated or "best_estimator_" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._best, name)

    def __setattr__(self, name: str, value: object) -> None:
        # An attribute of the search would hide the winner's, and change nothing else.
        winner = type(vars(self).get("best_estimator_"))
        if name.endswith("_") and isinstance(getattr(winner, name, None), property):
            raise AttributeError(f"{name} is the winner's, and cannot be set.")
        super().__setattr__(name, value)

    @property
    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def predict(self, X: TableLike) -> Array:
        """Return the winner's `predict`, (n,)."""
        return self._best.predict(X)

    def predict_proba(self, X: TableLike) -> Array:
        """Return the winner's `predict_proba`, (n, K)."""
        return self._best.predict_proba(X)

    def predict_log_proba(self, X: TableLike) -> Array:
        """Return the winner's `predict_log_proba`, (n, K)."""
        return self._best.predict_log_proba(X)

    def score_samples(self, X: TableLike) -> Array:
        """Return the winner's ``log p(x)``, (n,)."""
        return self._best.score_samples(X)

    def score(
        self, X: TableLike, y: LabelsLike = None, sample_weight: ArrayLike | None = None
    ) -> float:
        """Return the winner's `score`."""
        return self._best.score(X, y, sample_weight)
