"""Some rows in memory, with their labels and weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, Index, safe_divide
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import DenseScatter, Scatter

_RADIUS_DECIMALS = 9  # distances that agree this far are tied, whatever order their sums ran in


class Chunk(NamedTuple):
    """Rows in float64, all of positive weight, with NaN in missing cells."""

    X: Float[np.ndarray, "n d"]
    labels: Int[Array, " n"] | None  # -1 where unknown; None if there are no classes
    weights: Float[Array, " n"] | None  # None if all are 1

    @property
    def classes(self) -> Int[Array, " n"]:
        """The labels; where there are no classes, all rows are of class 0."""
        return np.zeros(len(self.X), int) if self.labels is None else self.labels

    @property
    def counts(self) -> Float[Array, " n"]:
        """The weights, written out."""
        return np.ones(len(self.X)) if self.weights is None else self.weights

    def select(self, rows: Index) -> Chunk:
        """Return the given rows."""
        return Chunk(
            self.X[rows],
            None if self.labels is None else self.labels[rows],
            None if self.weights is None else self.weights[rows],
        )

    def distinct(self) -> Chunk:
        """Merge repeated rows into weights, in an order that depends only on the rows' values.

        Whatever starts from here is blind to row order, column order, units and repeats.
        """
        weights, missing = self.counts, np.isnan(self.X)
        z = standardise(fill_gaps(self.X, weights), weights)
        radius = (z**2).sum(1) + missing.sum(1)
        # Irrational multiples make it all but impossible for different rows to tie.
        multiples = np.sqrt(np.arange(2, z.shape[1] + 2))
        tiebreak = (np.where(missing, -np.pi, z) * multiples).sum(1)
        order = np.lexsort((self.classes, tiebreak, radius.round(_RADIUS_DECIMALS)))
        X, labels, missing = self.X[order], self.classes[order], missing[order]
        has_same_cells = ((X[1:] == X[:-1]) | (missing[1:] & missing[:-1])).all(1)
        is_repeat = has_same_cells & (np.diff(labels) == 0)
        firsts = np.flatnonzero(np.concatenate([[True], ~is_repeat]))
        return self.select(order[firsts])._replace(weights=np.add.reduceat(weights[order], firsts))

    def extremes(self, n_classes: int) -> Float[Array, "2 classes d"]:
        """Return the least and the greatest cells of each class, NaN where none is observed."""
        parts = [self.X]
        if self.labels is not None:
            parts = [self.X[self.labels == c] for c in range(n_classes)]
        least = [np.fmin.reduce(part, initial=np.nan) for part in parts]
        greatest = [np.fmax.reduce(part, initial=np.nan) for part in parts]
        return np.array([least, greatest])

    def moments(
        self,
        labels: Int[Array, " n"],
        n_components: int,
        layout: type[Scatter] = DenseScatter,
        pooled: bool = False,
    ) -> Moments:
        """Summarise a partition, with gaps at their groups' means: good enough for a start."""
        X = self._filled_by_group(labels, n_components) if np.isnan(self.X.sum()) else self.X
        return Moments.of_rows(X, labels, self.weights, n_components, layout, pooled)

    def _filled_by_group(self, labels: Int[Array, " n"], n_groups: int) -> Float[Array, "n d"]:
        X, weights = np.array(self.X), self.counts
        overall = fill_gaps(X, weights).copy()
        for k in range(n_groups):
            rows = labels == k
            is_never_seen = np.isnan(X[rows]).all(0)
            X[rows] = np.where(is_never_seen, overall[rows], fill_gaps(X[rows], weights[rows]))
        return X


def fill_gaps(X: Float[np.ndarray, "n d"], weights: Float[Array, " n"]) -> Float[np.ndarray, "n d"]:
    """Put each column's mean in its missing cells."""
    missing = np.isnan(X)
    if not missing.any():
        return X
    means = safe_divide(weights @ np.where(missing, 0.0, X), weights @ ~missing)
    return np.where(missing, means, X)


def standardise(X: Float[Array, "n d"], weights: Float[Array, " n"]) -> Float[Array, "n d"]:
    """Give each column mean 0 and, if it varies, variance 1."""
    centred = X - X[0]  # so that a constant column becomes exactly zero
    centred -= weights @ centred / weights.sum()
    return safe_divide(centred, np.sqrt(weights @ centred**2 / weights.sum()))
