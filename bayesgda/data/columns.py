"""Find the columns of complete rows that are constant, or exact combinations of earlier ones."""

from __future__ import annotations

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.linalg import lapack

from bayesgda.backend.arrays import Array, Scalar, safe_divide
from bayesgda.data.bulk import Bulk
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import Dataset

ROUNDING = 1e-15  # a spread that is this share of a column's size is a few rounding errors
_LEAST_STORAGE_ERROR = 4e-15  # relative: a stored number was probably computed in a few steps
_QR_ERROR = 1e-14  # what the factorisation adds to a column of length 1
_MOST_ERROR = 0.005  # however coarse a column is, one that is only roughly predicted is kept
_LAPACK_BLOCK = 32  # columns; QR is quick up to one block, and Cholesky pays beyond it
_CHOLESKY_CONDITION = 1e-5  # the least reciprocal condition at which Cholesky keeps six digits
_UNDERFLOW = 1e-100  # the squares of a shorter column may have lost digits
_SAMPLE_SURPLUS = 500  # rows beyond two a feature, among which a rare value is usually seen


class Span(NamedTuple):
    """A mergeable summary of the affine space that rows span.

    It comes from QR of the rows, as a covariance matrix would lose half the digits.

    Attributes
    ----------
    root
        R, with R'R the centred scatter.
    fingerprints
        Of up to d + 2 distinct rows.
    precision
        The relative precision that the numbers were stored in, for all columns or for each.
    """

    n_rows: float
    mean: Float[Array, " d"]
    root: Float[Array, "rank d"]
    fingerprints: Float[Array, " distinct"]
    precision: Scalar

    @classmethod
    def of_rows(cls, X: Float[Array, "n d"], precision: Scalar) -> Span:
        """Summarise complete rows."""
        centred = X - X[0]
        offset = centred.sum(0) / len(X)
        centred -= offset
        distinct = np.unique(fingerprints(X))[: X.shape[1] + 2]
        return cls(len(X), X[0] + offset, _root(centred), distinct, precision)

    def merge(self, other: Span) -> Span:
        """Return the summary of both sets of rows."""
        n_rows, gap = self.n_rows + other.n_rows, other.mean - self.mean
        between = np.sqrt(self.n_rows * other.n_rows / n_rows) * gap
        return Span(
            n_rows=n_rows,
            mean=self.mean + other.n_rows / n_rows * gap,
            root=_triangle(np.vstack([self.root, other.root, between])),
            fingerprints=np.union1d(self.fingerprints, other.fingerprints)[: len(gap) + 2],
            precision=np.maximum(self.precision, other.precision),
        )

    def spreads(self) -> Float[Array, " d"]:
        """Return each column's standard deviation, or 0 if that is only rounding error."""
        spreads = np.hypot.reduce(self.root, initial=0.0) / np.sqrt(self.n_rows)
        return spreads * (spreads > ROUNDING * np.abs(self.mean))

    def units(self) -> tuple[Float[Array, "rank d"], Float[Array, " d"]]:
        """Return the root with columns of length 1, and the error that each of them may have."""
        spreads = self.spreads()
        size = 1 + safe_divide(np.abs(self.mean), spreads)
        noise = size * np.maximum(self.precision, _LEAST_STORAGE_ERROR) + _QR_ERROR
        units = safe_divide(self.root, spreads * np.sqrt(self.n_rows))
        return units, np.minimum(noise, _MOST_ERROR)

    def independent(self, n_distinct: int | None = None) -> Int[Array, " kept"]:
        """Return the columns to keep. Sums count only with more distinct rows than d + 1."""
        n_distinct, spreads = n_distinct or len(self.fingerprints), self.spreads()
        kept = spreads.nonzero()[0]
        if n_distinct <= 2 or len(kept) < 2:
            return kept
        units, noise = self.units()
        if n_distinct <= len(kept) + 1:
            kept = kept[originals(units[:, kept], noise[kept]) == np.arange(len(kept))]
        while n_distinct > len(kept) + 1 and len(kept) > 1:
            root = units if len(kept) == len(spreads) else _triangle(units[:, kept])
            first = _first_dependent(root, noise[kept])
            if first == len(kept):
                break
            kept = np.delete(kept, first)
        return kept


def span_of(
    data: Dataset, precision: Scalar, earlier: Span | None = None
) -> tuple[Span, Int[Array, " kept"]]:
    """Summarise complete data with any `earlier` rows, and return the columns to keep too.

    Beside a wild row all others are rounding error, and every column looks like a copy. So before
    a column that varies is given up, wild rows are pulled in.
    """
    span, kept = _span_of(data, precision, earlier, bulk=None)
    if len(kept) == data.n_features or len(kept) == np.count_nonzero(span.spreads()):
        return span, kept
    bulk = bulk_of(data, earlier)
    if not len(bulk.wild_cells(data).rows):
        return span, kept
    tamed, more = _span_of(data, precision, earlier, bulk)
    return (tamed, more) if len(more) >= len(kept) else (span, kept)


def bulk_of(data: Dataset, earlier: Span | None) -> Bulk:
    """Return the bulk of some rows or, if there were as many before them, of those."""
    if earlier is None or data.n_rows > earlier.n_rows:
        return Bulk.of(data)
    spreads = earlier.spreads()
    return Bulk(earlier.mean, np.where(spreads > 0, spreads, np.inf), anchor=earlier.mean)


def _span_of(
    data: Dataset, precision: Scalar, earlier: Span | None, bulk: Bulk | None
) -> tuple[Span, Int[Array, " kept"]]:
    """A sample of full rank settles it, so only the rest need a pass."""
    size, summarise = 2 * data.n_features + _SAMPLE_SURPLUS, partial(_chunk_span, precision, bulk)
    before = [] if earlier is None else [earlier]
    span = reduce(Span.merge, [*before, summarise(replace(data, labels=None).sample(size))])
    kept = span.independent()
    has_full_rank = len(kept) == data.n_features and len(span.fingerprints) > len(kept) + 1
    if data.n_rows <= size or has_full_rank:
        return span, kept
    span = reduce(Span.merge, [*before, *data.map(summarise)])
    return span, span.independent()


def fingerprints(X: Float[Array, "n d"]) -> Float[Array, " n"]:
    """Hash each row's bits to a float, so that no column drowns another whatever their units."""
    bits = np.asarray(X + 0.0).view(np.uint64)  # adding makes -0 into 0
    bits ^= bits >> 31  # round numbers differ only in their high bits
    odd_multipliers = _arbitrary(X.shape[1]).view(np.uint64) | 1
    return (np.einsum("ij,j->i", bits, odd_multipliers) >> 11).astype(np.float64)  # 53 bits fit


def _arbitrary(n: int) -> np.ndarray:
    """Return fixed numbers with no pattern that data could share."""
    return np.sin(np.arange(1.0, n + 1))


def _chunk_span(precision: Scalar, bulk: Bulk | None, chunk: Chunk) -> Span:
    return Span.of_rows(chunk.X if bulk is None else bulk.pulled_in(chunk.X), precision)


def _first_dependent(root: Float[Array, "rank d"], noise: Float[Array, " d"]) -> int:
    """Return the first unit column that those before it give to within their noise, or else d."""
    is_nonzero = root.diagonal() != 0
    n_usable = len(is_nonzero) if is_nonzero.all() else int(is_nonzero.argmin())
    # Column j of this inverse holds the combination that leaves j's residual.
    inverse = lapack.dtrtri(root[:n_usable, :n_usable])[0]
    with np.errstate(all="ignore"):
        is_sound = noise[:n_usable] @ np.abs(inverse) < 1
    return n_usable if is_sound.all() else int(is_sound.argmin())


def _root(centred: Float[Array, "n d"]) -> Float[Array, "rank d"]:
    """Return QR's R. Where the columns are far from dependent, Cholesky gives it much sooner."""
    if len(centred) > centred.shape[1] > _LAPACK_BLOCK:
        root, failed = lapack.dpotrf((centred.T @ centred).T, overwrite_a=True)
        lengths = np.sqrt(np.einsum("ij,ij->j", root, root))
        is_accurate = not failed and lengths.min() > _UNDERFLOW
        if is_accurate and lapack.dtrcon(root / lengths)[0] > _CHOLESKY_CONDITION:
            return root
    return _triangle(centred)


def _triangle(matrix: Float[Array, "n d"]) -> Float[Array, "rank d"]:
    factored = lapack.dgeqrt(min(_LAPACK_BLOCK, *matrix.shape), matrix)[0]
    return np.triu(factored[: matrix.shape[1]])


def originals(units: Float[Array, "rank d"], noise: Float[Array, " d"]) -> Int[Array, " d"]:
    """Return the first unit column that each one repeats, which may be itself.

    Sorting a projection spares comparing d^2 pairs.
    """
    direction = _arbitrary(len(units))
    keys = np.abs(direction @ units) / np.linalg.norm(direction)
    order = keys.argsort()
    lows = keys[order].searchsorted(keys - noise - noise.max())
    highs = keys[order].searchsorted(keys + noise + noise.max())
    firsts = np.arange(len(keys))
    for j in np.flatnonzero(highs - lows > 1):
        if firsts[j] == j:
            near = order[lows[j] : highs[j]]
            near = near[near > j]
            gaps = units[:, near] * np.sign(units[:, j] @ units[:, near]) - units[:, j, None]
            copies = near[np.linalg.norm(gaps, axis=0) < noise[near] + noise[j]]
            firsts[copies] = np.minimum(firsts[copies], j)
    return firsts
