"""Tell counts from relative weights, which total one row or less and so cannot be counts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array

_ONE_ROW = 1.001  # with room for weights that were normalised in single precision


class WeightTotals(NamedTuple):
    """Mergeable sums of weights as they were given.

    They are in units of the largest, so that no square underflows and equal weights become 1.
    """

    largest: float
    total: float
    squares: float

    @classmethod
    def of(cls, weights: Float[Array, " n"]) -> WeightTotals:
        """Sum weights, of which some are positive."""
        largest = float(weights.max())
        relative = weights / largest
        return cls(largest, float(relative.sum()), float(relative @ relative))

    @classmethod
    def of_rows(cls, n_rows: float) -> WeightTotals:
        """Return the sums for rows that each count once."""
        return cls(1.0, float(n_rows), float(n_rows))

    def merge(self, other: WeightTotals) -> WeightTotals:
        """Return the sums of both sets of weights."""
        largest = max(self.largest, other.largest)
        own, its = self.largest / largest, other.largest / largest
        return WeightTotals(
            largest,
            total=own * self.total + its * other.total,
            squares=own**2 * self.squares + its**2 * other.squares,
        )

    def as_counts(self, weights: Array) -> Array:
        """Return the rows that some of the weights stand for.

        Relative weights are scaled to total Kish's effective sample size, ``sum(w)^2 / sum(w^2)``.
        """
        if self.largest * self.total > _ONE_ROW:
            return weights
        return weights / self.largest * (self.total / self.squares)

    def growth_from(self, part: WeightTotals) -> float:
        """Return what multiplies the counts of a `part` of the rows, now that there are more."""
        return self._count(part.largest) / part._count(part.largest)

    def _count(self, weight: float) -> float:
        return float(self.as_counts(np.array(weight)))
