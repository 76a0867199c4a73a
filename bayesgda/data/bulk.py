"""Where most of each column's cells lie, and which rows are far from there."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.trees import concatenate
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import Dataset

WILD = 100.0  # widths from the centre, which for Gaussian cells are 67 standard deviations
_SAMPLE = 200  # rows, whose medians are good to a tenth of a width


class WildCells(NamedTuple):
    """The furthest cell of each row that has one more than `WILD` widths out."""

    rows: Int[Array, " m"]
    columns: Int[Array, " m"]
    values: Float[Array, " m"]
    distances: Float[Array, " m"]
    runners_up: Float[Array, " m"]  # the distance of the row's next furthest cell


class Bulk(NamedTuple):
    """Each column's centre and width, which a minority of cells cannot move far.

    Attributes
    ----------
    widths
        Infinite for a column that shows no spread, so that none of its cells is wild.
    anchor
        An ordinary point that obeys any linear relation among the columns, as medians need not.
    """

    centres: Float[Array, " d"]
    widths: Float[Array, " d"]
    anchor: Float[Array, " d"]

    @classmethod
    def of(cls, data: Dataset) -> Bulk:
        """Take medians of a sample. A width passes over ties, so a rare flag has one too."""
        X = replace(data, labels=None).sample(_SAMPLE).X
        centres = _lower_medians(X)
        deviations = np.abs(X - centres)
        widths = _lower_medians(np.where(deviations > 0, deviations, np.nan))
        bulk = cls(centres, np.where(widths > 0, widths, np.inf), anchor=centres)
        return bulk._replace(anchor=X[bulk.distances(X).max(1).argmin()])

    def distances(self, X: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Return how many widths each cell is from its centre, or 0 if it is missing."""
        with np.errstate(over="ignore"):
            return np.fmax(np.abs(X - self.centres) / self.widths, 0.0)

    def wild_cells(self, data: Dataset) -> WildCells:
        """Find the wild rows, in one pass."""
        numbered = replace(data, labels=np.arange(data.n_rows))
        return concatenate(numbered.map(self._wild_cells))

    def _wild_cells(self, chunk: Chunk) -> WildCells:
        distances = self.distances(chunk.X)
        rows = np.flatnonzero(distances.max(1) > WILD)
        cells = rows, distances[rows].argmax(1)
        furthest, distances[cells] = distances[cells], 0.0
        runners_up = distances[rows].max(1)
        return WildCells(chunk.classes[rows], cells[1], chunk.X[cells], furthest, runners_up)

    def pulled_in(self, X: Float[Array, "n d"]) -> Float[Array, "n d"]:
        """Move wild rows straight towards the anchor, which makes and breaks no linear relation."""
        reach = self.distances(X).max(1, keepdims=True) / WILD
        return np.where(reach > 1, self.anchor + (X - self.anchor) / np.maximum(reach, 1), X)


def _lower_medians(X: Float[Array, "n d"]) -> Float[Array, " d"]:
    """Return a middle cell of each column, or NaN if it has none."""
    middles = np.maximum((~np.isnan(X)).sum(0) - 1, 0) // 2
    return np.take_along_axis(np.sort(X, axis=0), middles[None], axis=0)[0]
