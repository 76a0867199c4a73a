"""What every search over models keeps: each candidate's fit and score, or why it is excluded."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Generic, TypeVar

import numpy as np

Candidate = TypeVar("Candidate", bound=Hashable)
Fit = TypeVar("Fit")

CRITERIA = "bic", "aic", "icl"
BIC_DECIMALS = 6  # criteria that agree this far differ only by rounding error


def penalised(criterion: str, log_likelihood: float, n_parameters: int, n: float) -> float:
    """Return ``-2 log L + p log n`` or, for AIC, ``-2 log L + 2 p``."""
    penalty = 2 if criterion == "aic" else np.log(n)
    return float(n_parameters * penalty - 2 * log_likelihood)


class Leaderboard(Generic[Candidate, Fit]):
    """Candidates by score, lowest first. Of those that tie to `decimals`, the first listed wins."""

    def __init__(self, decimals: int = BIC_DECIMALS) -> None:
        self.fits: dict[Candidate, Fit] = {}
        self.scores: dict[Candidate, float] = {}
        self.excluded: dict[Candidate, str] = {}
        self._decimals = decimals

    def enter(self, candidate: Candidate, fit: Fit, score: float) -> None:
        """Record a sound fit, in place of any earlier verdict."""
        self.fits[candidate], self.scores[candidate] = fit, score
        self.excluded.pop(candidate, None)

    def exclude(self, candidate: Candidate, reason: str, fit: Fit | None = None) -> None:
        """Record why a candidate cannot win, with any fit that shows it."""
        self.excluded[candidate] = reason
        self.scores.pop(candidate, None)
        if fit is not None:
            self.fits[candidate] = fit

    def __contains__(self, candidate: Candidate) -> bool:
        return candidate in self.scores or candidate in self.excluded

    def cost(self, candidate: Candidate) -> float:
        """Return the score by which to sort, which is infinite for an excluded candidate."""
        return round(self.scores.get(candidate, np.inf), self._decimals)

    def ranking(self) -> list[Candidate]:
        """Return the sound candidates, best first."""
        return sorted(self.scores, key=self.cost)
