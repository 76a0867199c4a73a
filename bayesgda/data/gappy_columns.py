"""Find the constant and redundant columns of a table with missing cells."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from bayesgda.backend.arrays import Array, Scalar, safe_divide
from bayesgda.backend.errors import require_memory
from bayesgda.data.bulk import Bulk
from bayesgda.data.columns import ROUNDING, Span, fingerprints
from bayesgda.data.combinations import Combination, combinations
from bayesgda.data.dataset import Dataset

_SAMPLE = 100_000  # rows that clear nearly all columns, so that few tables need a whole pass
_SPARE_ROWS = 8  # among fewer rows than this beyond its terms, an exact relation may be chance
_SCREEN_SURPLUS = 100  # rows beyond two a feature, on which a relation is tried first
_SCREENS_SEARCHED = 50  # that many times as many rows show which columns are seen together
_TWIN_R_SQUARED = 0.999  # loose, as it only picks the pairs to test exactly


def ranges(data: Dataset) -> tuple[Float[Array, " d"], Float[Array, " d"]]:
    """Return each column's least cell, and half its range or 0 if that is only rounding error.

    Both are NaN if it is empty.
    """
    (low,), (high,) = replace(data, labels=None).extremes(1)
    halves = (high - low) / 2
    return low, halves * (halves > ROUNDING * np.abs(high))


def redundant_with_gaps(
    data: Dataset, varying: Int[Array, " m"], precision: Scalar
) -> list[Combination]:
    """Return which of the `varying` columns to set aside, and what they follow from.

    A column goes if it follows from earlier ones on every row where that can be checked.
    """
    require_memory("With missing cells, the pairs of columns", len(varying), len(varying))
    found = _redundant(data, varying, precision, _SAMPLE)
    if found and data.n_rows > _SAMPLE:  # a sample can only clear columns
        found = _redundant(data, varying, precision, data.n_rows)
    return [combination.among(varying) for combination in found]


def _redundant(data: Dataset, varying: Array, precision: Scalar, n_rows: int) -> list[Combination]:
    X = data.sample(n_rows).X[:, varying]
    X = X[np.unique(fingerprints(X), return_index=True)[1]]
    table = _GappyTable(X, ~np.isnan(X), np.broadcast_to(precision, data.n_features)[varying])
    complete = X[table.observed.all(1)][: table.n_screened]
    is_tall = len(complete) > len(varying) + 1
    if is_tall and len(Span.of_rows(complete, table.precision).independent()) == len(varying):
        return []
    twins, is_kept, found = table.twins(), np.ones(len(varying), bool), []
    for column in range(1, len(varying)):
        earlier = np.flatnonzero(is_kept[:column])
        suspects: list[Array] = [np.array([twin]) for twin in earlier[twins[column, earlier]]]
        suspects.append(table.companions(column, earlier))
        for sources in suspects:
            if combination := table.combination(column, sources):
                found.append(combination)
                is_kept[column] = False
                break
    return found


class _GappyTable(NamedTuple):
    """Distinct rows with missing cells, in no particular order."""

    X: Float[Array, "n d"]
    observed: Bool[Array, "n d"]
    precision: Float[Array, " d"]

    @property
    def n_screened(self) -> int:
        """The rows that suffice to clear most columns."""
        return 2 * self.X.shape[1] + _SCREEN_SURPLUS

    def twins(self) -> Bool[Array, "d d"]:
        """Mark the pairs of columns that are nearly proportional where both are seen."""
        shifted = np.where(self.observed, self.X - np.fmin.reduce(self.X), 0.0)
        z, seen = safe_divide(shifted, shifted.max(0, initial=0.0)), self.observed.astype(float)
        counts, sums = seen.T @ seen, z.T @ seen
        squares = counts * ((z**2).T @ seen) - sums**2
        products = counts * (z.T @ z) - sums * sums.T
        return (counts > 2) & (products**2 > _TWIN_R_SQUARED * squares * squares.T)

    def companions(self, column: int, earlier: Array) -> Array:
        """Return the most columns of `earlier` that enough rows show together with `column`."""
        rows = np.flatnonzero(self.observed[:, column])[: _SCREENS_SEARCHED * self.n_screened]
        seen = self.observed[np.ix_(rows, earlier)]
        order = np.argsort(-seen.sum(0), kind="stable")
        n_together = np.logical_and.accumulate(seen[:, order], axis=1).sum(0)
        n_terms = np.arange(1, len(order) + 1)
        is_enough = (n_together > n_terms + _SPARE_ROWS) | (n_together == len(rows))
        return np.sort(earlier[order[is_enough]])

    def combination(self, column: int, sources: Array) -> Combination | None:
        """Express `column` in `sources`, if that holds wherever those that it needs are seen."""
        if self._regress(column, sources, self.n_screened) is None:
            return None
        found = self._regress(column, sources, None)
        return None if found is None else self._regress(column, found.sources, None)

    def _regress(self, column: int, sources: Array, most_rows: int | None) -> Combination | None:
        """Do so on the rows that have all of `sources`."""
        group = np.append(sources, column)
        rows = np.flatnonzero(self.observed[:, group].all(1))
        n_needed = min(len(group) + _SPARE_ROWS, int(self.observed[:, column].sum()))
        if len(rows) < n_needed or len(rows) <= 2:  # any two rows lie on a line
            return None
        X = self.X[np.ix_(rows[:most_rows], group)]
        span = Span.of_rows(X, self.precision[group])
        basis = span.independent(len(rows))
        if len(sources) in basis or not span.spreads()[-1]:
            return None
        # Beside a wild row, the others are rounding error.
        span = Span.of_rows(Bulk.of(Dataset(X)).pulled_in(X), self.precision[group])
        basis = span.independent(len(rows))
        if len(sources) in basis or not span.spreads()[-1]:
            return None
        return max(combinations(span, basis), key=lambda found: found.column).among(group)
