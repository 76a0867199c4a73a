"""Training rows, wherever they are: in memory, in a mapped file, or in a Dask array."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple, TypeVar

import numpy as np

from bayesgda.core.arrays import Array
from bayesgda.core.moments import Moments
from bayesgda.core.threads import map_threads, n_cores

T = TypeVar("T")

_CHUNK_CELLS = 2**19


def is_lazy(X: object) -> bool:
    """Whether X is a Dask collection."""
    return hasattr(X, "__dask_graph__")


class Chunk(NamedTuple):
    """Some rows in memory, in float64, all of positive weight."""

    X: Array
    labels: Array  # class numbers, -1 where unknown; None if there are no classes
    weights: Array  # None if all are 1

    def select(self, rows: Array) -> "Chunk":
        """Return the given rows."""
        return Chunk(*(None if column is None else column[rows] for column in self))

    def distinct(self) -> "Chunk":
        """Merge repeated rows into weights, in an order that depends only on the rows' values.

        Whatever starts from here is blind to row order, column order, units and repeats.
        """
        weights = np.ones(len(self.X)) if self.weights is None else self.weights
        labels = np.zeros(len(self.X), int) if self.labels is None else self.labels
        missing = np.isnan(self.X)
        z = standardise(fill_gaps(self.X, weights), weights)
        radius = (z**2).sum(1) + missing.sum(1)
        tiebreak = (np.where(missing, -np.pi, z) * np.sqrt(np.arange(2, z.shape[1] + 2))).sum(1)
        order = np.lexsort((labels, tiebreak, radius.round(9)))
        X, labels, missing = self.X[order], labels[order], missing[order]
        same = ((X[1:] == X[:-1]) | (missing[1:] & missing[:-1])).all(1) & (np.diff(labels) == 0)
        first = np.flatnonzero(np.concatenate([[True], ~same]))
        return self.select(order[first])._replace(weights=np.add.reduceat(weights[order], first))

    def extremes(self, n_classes: int) -> Array:
        """Return the least and greatest cells, (2, classes, d), NaN where none is observed."""
        parts = (
            [self.X]
            if self.labels is None
            else [self.X[self.labels == c] for c in range(n_classes)]
        )
        return np.array(
            [[f.reduce(part, initial=np.nan) for part in parts] for f in (np.fmin, np.fmax)]
        )

    def moments(self, labels: Array, n_components: int, is_diagonal: bool = False) -> Moments:
        """Summarise a partition, with gaps at their groups' means: good enough for a start."""
        X = self.X
        if np.isnan(X.sum()):
            weights = np.ones(len(X)) if self.weights is None else self.weights
            X, overall = X.copy(), fill_gaps(X, weights)
            for k in range(n_components):
                if (rows := labels == k).any():
                    filled = fill_gaps(X[rows], weights[rows])
                    X[rows] = np.where(np.isnan(X[rows]).all(0), overall[rows], filled)
        return Moments.of_rows(X, labels, self.weights, n_components, is_diagonal)


def fill_gaps(X: Array, weights: Array) -> Array:
    """Put each column's mean in its missing cells."""
    missing = np.isnan(X)
    if not missing.any():
        return X
    means = weights @ np.where(missing, 0.0, X) / np.maximum(weights @ ~missing, 1e-300)
    return np.where(missing, means, X)


def standardise(X: Array, weights: Array) -> Array:
    """Give each column mean 0 and, if it varies, variance 1."""
    centred = X - X[0]
    centred -= weights @ centred / weights.sum()
    spread = np.sqrt(weights @ centred**2 / weights.sum())
    return centred / np.where(spread > 0, spread, 1.0)


@dataclass(frozen=True)
class Dataset:
    """Rows with their labels and weights, converted and narrowed to `columns` a chunk at a time."""

    X: Array
    labels: Array = None
    weights: Array = None
    columns: Array = None  # None for all
    has_gaps: bool = False

    @property
    def n_rows(self) -> int:
        """The number of rows, whatever their weights."""
        return self.X.shape[0]

    @property
    def n_features(self) -> int:
        """The number of columns in use."""
        return self.X.shape[1] if self.columns is None else len(self.columns)

    @property
    def total_weight(self) -> float:
        """The sample size n."""
        return float(self.n_rows if self.weights is None else self.weights.sum())

    @property
    def in_memory(self) -> bool:
        """Whether a second copy of the rows may be kept."""
        return not (is_lazy(self.X) or isinstance(self.X, np.memmap))

    def map(
        self,
        function: Callable[[Chunk], T],
        cells: int = _CHUNK_CELLS,
        n_threads: int | None = None,
    ) -> list[T]:
        """Apply `function` to chunks of at most about `cells`, in threads or on Dask workers."""
        if is_lazy(self.X):
            import dask

            X = self.X.rechunk({1: -1})
            blocks, edges = X.to_delayed().ravel(), np.cumsum((0, *X.chunks[0]))
        else:
            n_chunks = -(-self.n_rows // max(cells // self.X.shape[1], 4096))
            if n_chunks == 1 and self.n_rows <= 8192:
                return [function(self.load())]
            n_chunks += -n_chunks % (n_threads or n_cores())
            edges = np.linspace(0, self.n_rows, n_chunks + 1).astype(int)
        spans = list(map(slice, edges[:-1], edges[1:]))
        apply = partial(_apply, function, self.columns)
        if is_lazy(self.X):
            task = dask.delayed(apply)
            results = dask.compute(*map(task, blocks, map(self._marks, spans)))
        else:
            results = map_threads(lambda rows: apply(self.X[rows], self._marks(rows)), spans)
        return [result for result in results if result is not None]

    def load(self, rows: Array = slice(None)) -> Chunk:
        """Bring some or all rows into memory."""
        return _chunk(self.columns, self.X[rows], self._marks(rows))

    def sample(self, size: int) -> Chunk:
        """Return all rows or, of more than `size`, a fixed random share with every class in it."""
        if self.n_rows <= size:
            return self.load()
        rng = np.random.default_rng(0)
        if self.weights is None:
            rows = rng.choice(self.n_rows, size, replace=False)
        else:
            live = np.flatnonzero(self.weights)
            rows = rng.choice(live, min(size, len(live)), replace=False)
        if self.labels is not None:
            seen = np.bincount(self.labels[rows] + 1, minlength=self.labels.max() + 2)[1:]
            enough = 5 * self.n_features + 20
            for rare in np.flatnonzero(seen < enough):
                members = (self.labels == rare) & (
                    True if self.weights is None else self.weights > 0
                )
                rows = np.union1d(rows, np.flatnonzero(members)[:enough])
        return self.load(np.sort(rows))

    def varied_sample(self, size: int, n_classes: int) -> Chunk:
        """Return a `sample` in which a column varies within a class if it does among all rows."""
        sample = self.sample(size)
        low, high = sample.extremes(n_classes)
        if self.n_rows <= size or (high > low).all():
            return sample
        parts = [sample, *self.map(partial(_unlike, low, ~(high > low)))]
        return Chunk(
            *(None if p[0] is None else np.concatenate(p) for p in zip(*parts, strict=True))
        )

    def extremes(self, n_classes: int) -> tuple[Array, Array]:
        """Return the least and greatest cells by class, as `Chunk.extremes` does."""
        parts = np.array(self.map(partial(Chunk.extremes, n_classes=n_classes)))
        return np.fmin.reduce(parts[:, 0]), np.fmax.reduce(parts[:, 1])

    def moments(self, n_components: int, is_diagonal: bool = False) -> Moments:
        """Summarise the rows by label, as `Chunk.moments` does."""
        # A chunk must be much larger than its summary, or merging would be most of the work.
        cells = max(_CHUNK_CELLS, 0 if is_diagonal else 8 * n_components * self.n_features**2)
        parts = self.map(partial(_labelled_moments, n_components, is_diagonal), cells)
        return reduce(Moments.merge, parts)

    def without(self, rows: Array) -> "Dataset":
        """Take one unit of weight, or all that they have, from each of `rows`."""
        weights = np.ones(self.n_rows) if self.weights is None else self.weights.copy()
        weights[rows] = np.maximum(weights[rows] - 1, 0)
        return replace(self, weights=weights)

    def _marks(self, rows: Array) -> tuple[Array, ...]:
        return tuple(None if mark is None else mark[rows] for mark in (self.labels, self.weights))


def _chunk(columns: Array, X: Array, marks: tuple[Array, ...]) -> Chunk:
    chunk = Chunk(np.asarray(X if columns is None else X[:, columns], dtype=np.float64), *marks)
    return (
        chunk if chunk.weights is None or chunk.weights.all() else chunk.select(chunk.weights > 0)
    )


def _apply(function: Callable[[Chunk], T], columns: Array, X: Array, marks: tuple) -> T | None:
    chunk = _chunk(columns, X, marks)
    return function(chunk) if len(chunk.X) else None


def _unlike(values: Array, wanted: Array, chunk: Chunk) -> Chunk:
    """Return a few rows for each `wanted` (class, column), observed and different from `values`."""
    rows = [np.zeros(0, int)]
    for label, column in np.argwhere(wanted):
        cells = chunk.X[:, column]
        found = ~np.isnan(cells) & (cells != values[label, column])
        rows.append(
            np.flatnonzero(found if chunk.labels is None else found & (chunk.labels == label))[:20]
        )
    return chunk.select(np.unique(np.concatenate(rows)))


def _labelled_moments(n_components: int, is_diagonal: bool, chunk: Chunk) -> Moments:
    return chunk.moments(chunk.labels, n_components, is_diagonal)
