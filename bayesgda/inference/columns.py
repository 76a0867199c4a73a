"""Find the columns that are constant, or exact combinations of earlier ones."""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import scipy.linalg

from bayesgda.core.arrays import Array
from bayesgda.inference.dataset import Chunk, Dataset


class Span(NamedTuple):
    """A mergeable summary of the affine space that rows span.

    It comes from QR of the rows, as a covariance matrix would lose half the digits.
    """

    count: float
    mean: Array
    root: Array  # R, with R'R the centred scatter
    fingerprints: Array  # of up to d + 2 distinct rows
    epsilon: float  # the relative precision the numbers were stored in

    @classmethod
    def of_rows(cls, X: Array, epsilon: float) -> "Span":
        """Summarise complete rows."""
        centred = X - X[0]
        offset = centred.sum(0) / len(X)
        centred -= offset
        mixed = (X * np.sqrt(np.arange(2, X.shape[1] + 2))).sum(1)
        fingerprints = np.unique(mixed)[: X.shape[1] + 2]
        return cls(len(X), X[0] + offset, _triangle(centred), fingerprints, epsilon)

    def merge(self, other: "Span") -> "Span":
        """Return the summary of both sets of rows."""
        count, gap = self.count + other.count, other.mean - self.mean
        between = np.sqrt(self.count * other.count / count) * gap
        return Span(
            count,
            self.mean + other.count / count * gap,
            _triangle(np.vstack([self.root, other.root, between])),
            np.union1d(self.fingerprints, other.fingerprints)[: len(gap) + 2],
            max(self.epsilon, other.epsilon),
        )

    def independent(self) -> Array:
        """Return the columns to keep. Sums count only with more distinct rows than d + 1."""
        lengths = np.sqrt((self.root**2).sum(0))
        # What storing a column's numbers may have added to it, and what QR may have.
        noise = (lengths + np.sqrt(self.count) * np.abs(self.mean)) * max(self.epsilon, 4e-15)
        noise += 1e-14 * lengths
        kept = np.flatnonzero(lengths > 1e-15 * np.sqrt(self.count) * np.abs(self.mean))
        if len(self.fingerprints) <= 2:
            return kept
        if len(self.fingerprints) <= len(kept) + 1:
            kept = _without_copies(self.root, kept, lengths, noise)
        while len(self.fingerprints) > len(kept) + 1 and len(kept) > 1:
            root = self.root if len(kept) == len(lengths) else _triangle(self.root[:, kept])
            # Column j of this inverse holds the combination that leaves j's residual.
            pivots = np.abs(root.diagonal())
            usable = len(pivots) if pivots.all() else int(pivots.argmin())
            inverse = scipy.linalg.lapack.dtrtri(root[:usable, :usable])[0]
            with np.errstate(all="ignore"):
                sound = noise[kept[:usable]] @ np.abs(inverse) < 1
            first = usable if sound.all() else max(int(sound.argmin()), 1)
            if first == len(kept):
                break
            kept = np.delete(kept, first)
        return kept


def _triangle(matrix: Array) -> Array:
    return np.triu(scipy.linalg.lapack.dgeqrf(matrix, 32 * matrix.shape[1])[0][: matrix.shape[1]])


def _without_copies(root: Array, kept: Array, lengths: Array, noise: Array) -> Array:
    units, slack = root[:, kept] / lengths[kept], noise[kept] / lengths[kept]
    cosines = np.triu(units.T @ units, 1)
    copies = [
        j
        for i, j in np.argwhere(np.abs(cosines) > 1 - 1e-6)
        if np.linalg.norm(units[:, j] - np.sign(cosines[i, j]) * units[:, i]) < slack[i] + slack[j]
    ]
    return np.delete(kept, copies)


def span_of(data: Dataset, epsilon: float) -> Span:
    """Summarise complete data. A sample of full rank settles it, so only the rest need a pass."""
    size = 2 * data.n_features + 500
    span = Span.of_rows(data.sample(size).X, epsilon)
    settled = len(span.fingerprints) > data.n_features + 1
    if data.n_rows <= size or (settled and len(span.independent()) == data.n_features):
        return span
    return reduce(Span.merge, data.map(partial(_chunk_span, epsilon)))


def _chunk_span(epsilon: float, chunk: Chunk) -> Span:
    return Span.of_rows(chunk.X, epsilon)


def independent_with_gaps(data: Dataset, epsilon: float) -> Array:
    """Return the columns to keep when cells are missing.

    The complete rows point to suspects. A suspect goes only if its relation also holds on every
    other row where it can be checked.
    """
    extremes = np.vstack(data.map(_extremes))
    kept = np.flatnonzero(np.fmax.reduce(extremes) > np.fmin.reduce(extremes))
    X = data.sample(100_000).X
    observed = ~np.isnan(X)

    def is_redundant(column: int, sources: Array) -> bool:
        group = np.append(sources, column)
        rows = X[observed[:, group].all(1)][:, group]
        # Among very few rows, an exact relation may be chance.
        if len(rows) < len(group) + 8:
            return False
        return len(sources) not in Span.of_rows(rows, epsilon).independent()

    for column in kept[1:].copy():
        earlier = kept[kept < column]
        # A sum or a copy is missing exactly when one of its sources is, unless its gaps came later.
        covering = earlier[observed[observed[:, column]][:, earlier].all(0)]
        for sources in covering, earlier:
            if len(sources) and is_redundant(column, sources):
                rows = X[observed[:, np.append(sources, column)].all(1)]
                if np.ptp(rows[:, column]) > 0:
                    kept = kept[kept != column]
                    break
    return kept


def _extremes(chunk: Chunk) -> Array:
    return np.stack([np.fmin.reduce(chunk.X), np.fmax.reduce(chunk.X)])
