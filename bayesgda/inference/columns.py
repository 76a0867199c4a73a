"""Find the columns that are constant, or exact combinations of earlier ones."""

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import scipy.linalg

from bayesgda.core.arrays import Array, safe_divide
from bayesgda.inference.dataset import Chunk, Dataset

_SPARE_ROWS = 8  # among fewer rows than this beyond its terms, an exact relation may be chance


class Span(NamedTuple):
    """A mergeable summary of the affine space that rows span.

    It comes from QR of the rows, as a covariance matrix would lose half the digits.
    """

    count: float  # type: ignore[assignment]
    mean: Array
    root: Array  # R, with R'R the centred scatter
    fingerprints: Array  # of up to d + 2 distinct rows
    epsilon: Array  # the relative precision the numbers were stored in, for all columns or each

    @classmethod
    def of_rows(cls, X: Array, epsilon: Array) -> "Span":
        """Summarise complete rows."""
        centred = X - X[0]
        offset = centred.sum(0) / len(X)
        centred -= offset
        fingerprints = np.unique(_fingerprints(X))[: X.shape[1] + 2]
        return cls(len(X), X[0] + offset, _root(centred), fingerprints, epsilon)

    def merge(self, other: "Span") -> "Span":
        """Return the summary of both sets of rows."""
        count, gap = self.count + other.count, other.mean - self.mean
        between = np.sqrt(self.count * other.count / count) * gap
        return Span(
            count,
            self.mean + other.count / count * gap,
            _triangle(np.vstack([self.root, other.root, between])),
            np.union1d(self.fingerprints, other.fingerprints)[: len(gap) + 2],
            np.maximum(self.epsilon, other.epsilon),
        )

    def spreads(self) -> Array:
        """Return each column's standard deviation, or 0 if that is only rounding error."""
        spreads = np.hypot.reduce(self.root, initial=0.0) / np.sqrt(self.count)
        return spreads * (spreads > 1e-15 * np.abs(self.mean))

    def independent(self, n_distinct: int | None = None) -> Array:
        """Return the columns to keep. Sums count only with more distinct rows than d + 1."""
        n_distinct, spreads = n_distinct or len(self.fingerprints), self.spreads()
        kept = spreads.nonzero()[0]
        if n_distinct <= 2 or len(kept) < 2:
            return kept
        units = safe_divide(self.root, spreads * np.sqrt(self.count))
        # What storing a column's numbers may have added to it, and what QR may have. However
        # coarsely it was stored, a column that the others only roughly predict is not redundant.
        noise = (1 + safe_divide(np.abs(self.mean), spreads)) * np.maximum(self.epsilon, 4e-15)
        noise = np.minimum(noise + 1e-14, 0.005)
        if n_distinct <= len(kept) + 1:
            kept = np.delete(kept, _copies(units[:, kept], noise[kept]))
        while n_distinct > len(kept) + 1 and len(kept) > 1:
            root = units if len(kept) == len(spreads) else _triangle(units[:, kept])
            # Column j of this inverse holds the combination that leaves j's residual.
            pivots = np.abs(root.diagonal())
            usable = len(pivots) if pivots.all() else int(pivots.argmin())
            inverse = scipy.linalg.lapack.dtrtri(root[:usable, :usable])[0]
            with np.errstate(all="ignore"):
                sound = noise[kept[:usable]] @ np.abs(inverse) < 1
            first = usable if sound.all() else int(sound.argmin())
            if first == len(kept):
                break
            kept = np.delete(kept, first)
        return kept


def _fingerprints(X: Array) -> Array:
    """Hash each row's bits to a float, so that no column drowns another whatever their units."""
    bits = (X + 0.0).view(np.uint64)  # adding makes -0 into 0
    bits ^= bits >> 31
    odd = np.sin(np.arange(1.0, X.shape[1] + 1)).view(np.uint64) | 1
    return (np.einsum("ij,j->i", bits, odd) >> 11).astype(np.float64)


def _root(centred: Array) -> Array:
    """Return QR's R. Where the columns are far from dependent, Cholesky gives it much sooner."""
    if len(centred) > centred.shape[1] > 32:
        root, failed = scipy.linalg.lapack.dpotrf((centred.T @ centred).T, overwrite_a=True)
        lengths = np.sqrt(np.einsum("ij,ij->j", root, root))
        is_accurate = not failed and lengths.min() > 1e-100  # squares may have underflowed
        if is_accurate and scipy.linalg.lapack.dtrcon(root / lengths)[0] > 1e-5:
            return root
    return _triangle(centred)


def _triangle(matrix: Array) -> Array:
    return np.triu(scipy.linalg.lapack.dgeqrt(min(32, *matrix.shape), matrix)[0][: matrix.shape[1]])


def _copies(units: Array, noise: Array) -> Array:
    """Mark the unit columns that repeat an earlier one. Sorting a projection spares d^2 pairs."""
    direction = np.sin(np.arange(1.0, len(units) + 1))
    keys = np.abs(direction @ units) / np.linalg.norm(direction)
    order = keys.argsort()
    lows = keys[order].searchsorted(keys - noise - noise.max())
    highs = keys[order].searchsorted(keys + noise + noise.max())
    copies = np.zeros(len(keys), bool)
    for j in np.flatnonzero(highs - lows > 1):
        if not copies[j]:
            near = order[lows[j] : highs[j]]
            near = near[near > j]
            gaps = units[:, near] * np.sign(units[:, j] @ units[:, near]) - units[:, j, None]
            copies[near] |= np.linalg.norm(gaps, axis=0) < noise[near] + noise[j]
    return copies


def span_of(data: Dataset, epsilon: Array) -> tuple[Span, Array]:
    """Summarise complete data, and return the columns to keep too.

    A sample of full rank settles it, so only the rest need a pass.
    """
    size = 2 * data.n_features + 500
    span = Span.of_rows(replace(data, labels=None).sample(size).X, epsilon)
    kept = span.independent()
    if data.n_rows <= size or len(span.fingerprints) - 1 > len(kept) == data.n_features:
        return span, kept
    span = reduce(Span.merge, data.map(partial(_chunk_span, epsilon)))
    return span, span.independent()


def _chunk_span(epsilon: Array, chunk: Chunk) -> Span:
    return Span.of_rows(chunk.X, epsilon)


def spreads_with_gaps(data: Dataset) -> Array:
    """Return half of each column's range, or 0 if that is only rounding error."""
    (low,), (high,) = replace(data, labels=None).extremes(1)
    return (high - low) / 2 * (high - low > 2e-15 * np.abs(high))


def independent_with_gaps(data: Dataset, varying: Array, epsilon: Array) -> Array:
    """Return which of the `varying` columns to keep when cells are missing.

    A column goes if it follows from earlier ones on every row where that can be checked.
    """
    kept = _independent(data, varying, epsilon, 100_000)
    if len(kept) < len(varying) and data.n_rows > 100_000:  # a sample can only clear columns
        return _independent(data, varying, epsilon, data.n_rows)
    return kept


def _independent(data: Dataset, varying: Array, epsilon: Array, n_rows: int) -> Array:
    X = data.sample(n_rows).X[:, varying]
    X = X[np.unique(_fingerprints(X), return_index=True)[1]]
    table = _Gapped(X, ~np.isnan(X), np.broadcast_to(epsilon, data.n_features)[varying])
    kept = np.ones(len(varying), bool)
    complete = X[table.observed.all(1)][: table.n_screened]
    is_tall = len(complete) > len(kept) + 1
    if is_tall and len(Span.of_rows(complete, table.epsilon).independent()) == len(kept):
        return varying
    twins = table.twins()
    for column in range(1, len(kept)):
        earlier = np.flatnonzero(kept[:column])
        suspects = [*earlier[twins[column, earlier], None], table.companions(column, earlier)]
        kept[column] = not any(table.follows(column, sources) for sources in suspects)
    return varying[kept]


class _Gapped(NamedTuple):
    """Distinct rows with missing cells, in no particular order."""

    X: Array
    observed: Array
    epsilon: Array

    @property
    def n_screened(self) -> int:
        """The rows that suffice to clear most columns."""
        return 2 * self.X.shape[1] + 100

    def twins(self) -> Array:
        """Mark the pairs of columns, (d, d), that are nearly proportional where both are seen."""
        z = np.where(self.observed, self.X - np.fmin.reduce(self.X), 0.0)
        z, seen = safe_divide(z, z.max(0, initial=0.0)), self.observed.astype(float)
        counts, sums = seen.T @ seen, z.T @ seen
        squares, products = counts * ((z**2).T @ seen) - sums**2, counts * (z.T @ z) - sums * sums.T
        return (counts > 2) & (products**2 > 0.999 * squares * squares.T)

    def companions(self, column: int, earlier: Array) -> Array:
        """Return the most columns of `earlier` that enough rows show together with `column`."""
        rows = np.flatnonzero(self.observed[:, column])[: 50 * self.n_screened]
        seen = self.observed[np.ix_(rows, earlier)]
        order = np.argsort(-seen.sum(0), kind="stable")
        together = np.logical_and.accumulate(seen[:, order], axis=1).sum(0)
        enough = (together > np.arange(len(order)) + 1 + _SPARE_ROWS) | (together == len(rows))
        return np.sort(earlier[order[enough]])

    def follows(self, column: int, sources: Array) -> bool:
        """Whether `column` is a combination of `sources`, wherever those that it needs are seen."""
        if self._terms(column, sources, self.n_screened) is None:
            return False
        terms = self._terms(column, sources, None)
        return terms is not None and self._terms(column, terms, None) is not None

    def _terms(self, column: int, sources: Array, most_rows: int | None) -> Array:
        """Return the `sources` that add up to `column`, or None if none do."""
        group = np.append(sources, column)
        rows = np.flatnonzero(self.observed[:, group].all(1))
        n_needed = min(len(group) + _SPARE_ROWS, self.observed[:, column].sum())
        if len(rows) < max(n_needed, 3):
            return None
        span = Span.of_rows(self.X[np.ix_(rows[:most_rows], group)], self.epsilon[group])
        basis, spreads = span.independent(len(rows)), span.spreads()
        if len(sources) in basis or not spreads[-1]:
            return None
        units = safe_divide(span.root, spreads)
        slopes = np.linalg.lstsq(units[:, basis], units[:, -1])[0]
        residual = np.linalg.norm(units[:, basis] @ slopes - units[:, -1])
        return sources[basis[np.abs(slopes) > max(residual / np.sqrt(span.count), 1e-12)]]
