"""Training rows, wherever they are: in memory, in a mapped file, or in a Dask array."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeAlias, TypeVar

import numpy as np
from jaxtyping import Bool, Float, Int

from bayesgda.backend.arrays import Array, Index
from bayesgda.backend.threads import map_threads, n_cores
from bayesgda.backend.trees import concatenate
from bayesgda.core.moments import Moments
from bayesgda.core.rows import SMALL
from bayesgda.core.scatter import DenseScatter, Scatter
from bayesgda.data.chunk import Chunk
from bayesgda.data.relations import Relations

T = TypeVar("T")
Matrix: TypeAlias = Any  # (n, d) numbers of any dtype: a NumPy array, a mapped file or a Dask array

_CHUNK_CELLS = 2**19  # which stay in a core's cache
_FEWEST_CHUNK_ROWS = 4096  # for which a matrix product runs at full speed
_CHUNK_OVER_SUMMARY = 8  # a chunk must dwarf its summary, or merging would be most of the work
_WITNESSES = 20  # rows a chunk adds to a sample, to show that a column varies


def is_lazy(X: object) -> bool:
    """Whether X is a Dask collection."""
    return hasattr(X, "__dask_graph__")


def rows_for_a_fair_covariance(n_features: int) -> int:
    """Return the rows of a rare class that a sample keeps: five a feature, and twenty more."""
    return 5 * n_features + 20


@dataclass(frozen=True)
class Dataset:
    """Rows with their labels and weights, converted and narrowed to `columns` a chunk at a time."""

    X: Matrix
    labels: Int[Array, " n"] | None = None
    weights: Float[Array, " n"] | None = None
    columns: Int[Array, " d"] | None = None  # None for all
    has_gaps: bool = False
    stand_ins: Relations | None = None  # which fill gaps from the other columns of X

    @property
    def n_rows(self) -> int:
        """The number of rows, whatever their weights."""
        return self.X.shape[0]

    @property
    def n_features(self) -> int:
        """The number of columns in use."""
        return self.X.shape[1] if self.columns is None else len(self.columns)

    @property
    def classes(self) -> Int[Array, " n"]:
        """The labels; where there are no classes, all rows are of class 0."""
        return np.zeros(self.n_rows, np.int8) if self.labels is None else self.labels

    @property
    def counts(self) -> Float[Array, " n"]:
        """The weights, written out."""
        return np.ones(self.n_rows) if self.weights is None else self.weights

    @property
    def total_weight(self) -> float:
        """The sample size n."""
        return float(self.n_rows if self.weights is None else self.weights.sum())

    @property
    def has_unlabelled_rows(self) -> bool:
        """Whether any row that counts lacks its class."""
        if self.labels is None or self.labels.min() >= 0:
            return False
        return bool((self.counts[self.labels < 0] > 0).any())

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
        apply = partial(_apply, function, self.columns, self.stand_ins)
        if is_lazy(self.X):
            import dask

            X = self.X.rechunk({1: -1})
            blocks, spans = X.to_delayed().ravel(), _spans(np.cumsum((0, *X.chunks[0])))
            results = dask.compute(*map(dask.delayed(apply), blocks, map(self._marks, spans)))
        else:
            n_chunks = math.ceil(self.n_rows / max(cells // self.X.shape[1], _FEWEST_CHUNK_ROWS))
            if n_chunks == 1 and self.n_rows <= SMALL:
                return [function(self.load())]
            n_chunks += -n_chunks % (n_threads or n_cores())  # an equal number for each thread
            spans = _spans(np.linspace(0, self.n_rows, n_chunks + 1).astype(int))
            results = map_threads(lambda rows: apply(self.X[rows], self._marks(rows)), spans)
        return [result for result in results if result is not None]

    def load(self, rows: Index = slice(None)) -> Chunk:
        """Bring some or all rows into memory."""
        return _chunk(self.columns, self.stand_ins, self.X[rows], self._marks(rows))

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
        return self.load(self._with_every_class(rows))

    def _with_every_class(self, rows: Int[Array, " m"]) -> Int[Array, " more"]:
        if self.labels is not None:
            enough = rows_for_a_fair_covariance(self.n_features)
            n_seen = class_totals(self.labels[rows], int(self.labels.max()) + 1)
            for rare in np.flatnonzero(n_seen < enough):
                members = np.flatnonzero(self.labels == rare)
                if self.weights is not None:
                    members = members[self.weights[members] > 0]
                rows = np.union1d(rows, members[:enough])
        return np.sort(rows)

    def _fair_sample(self, size: int, rng: np.random.Generator) -> Chunk:
        """Sample by priority (Duffield, Lund and Thorup, 2007), so that no heavy row is missed.

        The new weights add up to about those of `size` average rows.
        """
        if self.weights is None:
            return self.load(self._with_every_class(rng.choice(self.n_rows, size, replace=False)))
        priorities = self.weights / (1 - rng.random(self.n_rows))
        order = np.argpartition(-priorities, size)
        sample = self.load(self._with_every_class(order[:size]))
        share = min(size / np.count_nonzero(self.weights), 1)
        return sample._replace(weights=share * np.maximum(sample.counts, priorities[order[size]]))

    def varied_sample(self, size: int, n_classes: int, rng: np.random.Generator | None) -> Chunk:
        """Return a fair sample in which a column varies within a class if it does in all rows."""
        if self.n_rows <= size:
            return self.load()
        sample = self._fair_sample(size, rng or np.random.default_rng(0))
        low, high = sample.extremes(n_classes)
        varies = high > low
        if varies.all():
            return sample
        return concatenate([sample, *self.map(partial(_rows_unlike, low, ~varies))])

    def extremes(self, n_classes: int) -> tuple[Array, Array]:
        """Return the least and greatest cells by class, as `Chunk.extremes` does."""
        parts = np.array(self.map(partial(Chunk.extremes, n_classes=n_classes)))
        return np.fmin.reduce(parts[:, 0]), np.fmax.reduce(parts[:, 1])

    def moments(
        self, n_classes: int, layout: type[Scatter] = DenseScatter, pooled: bool = False
    ) -> Moments:
        """Summarise the rows by class, as `Chunk.moments` does."""
        cells = _CHUNK_CELLS
        if not layout.is_diagonal:
            summary = (1 if pooled else n_classes) * self.n_features**2
            cells = max(cells, _CHUNK_OVER_SUMMARY * summary)
        parts = self.map(partial(_class_moments, n_classes, layout, pooled), cells)
        return reduce(Moments.merge, parts)

    def without(self, rows: Int[Array, " m"]) -> Dataset:
        """Take one unit of weight, or all that they have, from each of `rows`."""
        return replace(self, weights=one_fewer(self.counts, rows))

    def _marks(self, rows: Index) -> tuple[Array | None, Array | None]:
        labels = None if self.labels is None else self.labels[rows]
        return labels, None if self.weights is None else self.weights[rows]


def one_fewer(weights: Float[Array, " n"], rows: Int[Array, " m"]) -> Float[Array, " n"]:
    """Return the weights with one unit, or all that they have, taken from each of `rows`."""
    fewer = np.array(weights)
    fewer[rows] = np.maximum(fewer[rows] - 1, 0)
    return fewer


def class_totals(
    labels: Int[Array, " n"], n_classes: int, weights: Float[Array, " n"] | None = None
) -> Array:
    """Count or weigh the rows of each class, passing over those labelled -1."""
    return np.bincount(labels + 1, weights, n_classes + 1)[1:]


# Dask sends these to its workers, so they are not closures.


def _spans(edges: Array) -> list[slice]:
    return list(map(slice, edges[:-1], edges[1:]))


def _chunk(columns: Array | None, stand_ins: Relations | None, X: Matrix, marks: tuple) -> Chunk:
    if stand_ins is not None:
        X = stand_ins.filled(np.asarray(X))
    chunk = Chunk(np.asarray(X if columns is None else X[:, columns], dtype=np.float64), *marks)
    if chunk.weights is None or chunk.weights.all():
        return chunk
    return chunk.select(chunk.weights > 0)


def _apply(
    function: Callable[[Chunk], T],
    columns: Array | None,
    stand_ins: Relations | None,
    X: Matrix,
    marks: tuple,
) -> T | None:
    chunk = _chunk(columns, stand_ins, X, marks)
    return function(chunk) if len(chunk.X) else None


def _rows_unlike(
    values: Float[Array, "classes d"], wanted: Bool[Array, "classes d"], chunk: Chunk
) -> Chunk:
    """Return a few rows for each `wanted` (class, column), observed and different from `values`."""
    rows = [np.zeros(0, int)]
    for label, column in np.argwhere(wanted):
        cells = chunk.X[:, column]
        is_unlike = ~np.isnan(cells) & (cells != values[label, column])
        rows.append(np.flatnonzero(is_unlike & (chunk.classes == label))[:_WITNESSES])
    return chunk.select(np.unique(np.concatenate(rows)))


def _class_moments(n_classes: int, layout: type[Scatter], pooled: bool, chunk: Chunk) -> Moments:
    return chunk.moments(chunk.classes, n_classes, layout, pooled)
