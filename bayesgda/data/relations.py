"""How the columns set aside follow from the kept ones: to fill gaps, and to check new rows."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from bayesgda.backend.arrays import Array


@dataclass(frozen=True, eq=False)
class Relations:
    """``x[columns[r]] = intercepts[r] + sum(slope * x[source])``, over the terms of relation r.

    A constant has no terms, and a copy has one. Positions are among all the columns of the table.

    Attributes
    ----------
    tolerances, relative_tolerance
        A relation may miss by the first, plus the second times the sizes of its terms.
    term_relations, term_sources, term_slopes
        For each term: the relation that it is in, its kept column, and its slope.
    term_is_precise
        Whether the term is so far above the relation's rounding that its cell can be solved for.
    """

    n_columns: int
    columns: Int[Array, " m"]
    intercepts: Float[Array, " m"]
    tolerances: Float[Array, " m"]
    relative_tolerance: float
    term_relations: Int[Array, " terms"]
    term_sources: Int[Array, " terms"]
    term_slopes: Float[Array, " terms"]
    term_is_precise: Bool[Array, " terms"]

    @cached_property
    def _matrix(self) -> csr_array:
        """A, such that ``A x + intercepts = 0``."""
        return self._sparse(self.term_slopes, own=-1.0)

    @cached_property
    def _sizes(self) -> csr_array:
        return abs(self._matrix)

    @cached_property
    def _solvable(self) -> csr_array:
        """One more than the position of each column that a relation can be solved for."""
        marks = self._sparse(self.term_is_precise, own=1.0)
        return csr_array(marks * (1 + np.arange(self.n_columns)))

    def _sparse(self, of_terms: Array, own: float) -> csr_array:
        m = len(self.columns)
        values = np.concatenate([of_terms, np.full(m, own)])
        rows = np.concatenate([self.term_relations, np.arange(m)])
        columns = np.concatenate([self.term_sources, self.columns])
        return csr_array((values, (rows, columns)), shape=(m, self.n_columns))

    def filled(self, X: Float[Array, "n columns"]) -> Float[Array, "n columns"]:
        """Fill each gap that is the only one in a relation. X is copied if it has any gap."""
        rows = np.flatnonzero(np.isnan(X).any(1))
        if not len(rows):
            return X
        X, matrix = np.array(X, dtype=np.float64), self._matrix
        members = self._sizes.sign()
        while len(rows):  # a cell filled may leave another relation with one gap
            missing = np.isnan(X[rows].T)
            gaps = self._solvable @ missing
            solvable = relations, places = np.nonzero((members @ missing == 1) & (gaps > 0))
            rest = (matrix @ np.where(missing, 0.0, X[rows].T))[solvable]
            values = -(rest + self.intercepts[relations]) / (matrix @ missing)[solvable]
            X[rows[places], gaps[solvable].astype(int) - 1] = values + 0.0  # adding makes -0 into 0
            rows = rows[np.unique(places)]
        return X

    def broken(self, X: Float[Array, "n columns"]) -> Bool[Array, " n"]:
        """Mark the rows that contradict a relation of which they have every cell."""
        x = np.asarray(X.T, dtype=np.float64)
        misses = np.abs(self._matrix @ x + self.intercepts[:, None])
        allowed = self.relative_tolerance * (self._sizes @ np.abs(x))
        return (misses > allowed + self.tolerances[:, None]).any(0)
