"""What the model searches share: listing structures, and standing in for the winner."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from bayesgda.core.arrays import Array
from bayesgda.core.structures import CODES, Structure
from bayesgda.estimators.base import Transactional
from bayesgda.estimators.display import Display
from bayesgda.estimators.options import require_count


class ModelSearch(Display, Transactional):
    """A search that, once fitted, has the methods and fitted attributes of its winner."""

    best_estimator_: Any

    def __getattr__(self, name: str) -> Any:
        best = vars(self).get("best_estimator_")
        if name == "_best":  # its NotFittedError is an AttributeError, which Python sends here
            check_is_fitted(self, "best_estimator_")
        if best is None or name.startswith("_") or not (name.endswith("_") or name in _DELEGATED):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._best, name)

    @property
    def _best(self) -> Any:
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_

    def predict(self, X: Any) -> Array:
        """Return the winner's `predict`, (n,)."""
        return self._best.predict(X)

    def predict_proba(self, X: Any) -> Array:
        """Return the winner's `predict_proba`, (n, K)."""
        return self._best.predict_proba(X)

    def predict_log_proba(self, X: Any) -> Array:
        """Return the winner's `predict_log_proba`, (n, K)."""
        return self._best.predict_log_proba(X)

    def score_samples(self, X: Any) -> Array:
        """Return the winner's ``log p(x)``, (n,)."""
        return self._best.score_samples(X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the winner's `score`."""
        return self._best.score(X, y, sample_weight)


_DELEGATED = "sample", "impute", "bic", "aic", "icl", "decide", "estimate_class_prior"


def read_sizes(asked: Any, name: str) -> list[int]:
    """Return the distinct counts in a number or an iterable of them, in rising order."""
    listed = asked if np.iterable(asked) else [asked]
    if not (sizes := sorted({require_count(n, name) for n in listed})):
        raise ValueError(f"{name} is empty.")
    return sizes


def read_structures(
    names: str | Iterable[str] | None, n_columns: int, n_kept: int
) -> dict[Structure, str]:
    """Return the distinct structures that `names` stand for, each with its code."""
    names = CODES if names is None else [names] if isinstance(names, str) else list(names)
    if not names:
        raise ValueError("covariance_types is empty.")
    structures = [Structure.parse(Structure.parse(name, n_columns).code, n_kept) for name in names]
    return {s: s.volume if n_columns == 1 else s.code for s in structures}
