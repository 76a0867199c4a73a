"""First partitions of the rows, of several kinds, none of which depends on units."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations
from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array, safe_divide
from bayesgda.core.mixture import Mixture
from bayesgda.data.chunk import Chunk, fill_gaps, standardise
from bayesgda.mle.kmeans import adaptive_lloyd, kmeans, lloyd, nearest

Partition: TypeAlias = Int[Array, " n"]  # the group of each row, or -1 if it has none yet

METHODS = "hierarchical", "kmeans", "divisive", "quantiles", "random"
# "auto" takes these in turn: a method, and the view of the rows that it works on.
_ROTA = (
    ("hierarchical", "standard"),
    ("kmeans", "standard"),
    ("kmeans", "raw"),
    ("hierarchical", "softened"),
    ("divisive", "standard"),
    ("quantiles", "standard"),
    ("outlying", "standard"),
    ("kmeans", "standard"),
    ("random", "standard"),
    ("kmeans", "softened"),
)
_REPEATS_ITSELF = "hierarchical", "quantiles", "outlying"  # so later turns are random instead
_POWERS = {"softened": 0.25, "sphered": 0.5}  # of each principal variance, divided out of a view
_LEAST_VARIANCE = 1e-8  # of a principal component of standardised columns, worth scaling up
_LINKAGE_ROWS = 320  # a tree costs the square of its rows
SPLITTABLE = 4  # rows, so that each half may have two


class Partitioner:
    """Partitions of one set of distinct rows, sharing the work that they have in common.

    With `use_units`, for structures that depend on units anyway, some use the raw distances.
    """

    def __init__(self, rows: Chunk, use_units: bool = False) -> None:
        self._weights, self._use_units = rows.counts, use_units
        self._X = fill_gaps(rows.X, self._weights)
        self._views = {"standard": standardise(self._X, self._weights)}
        self._trees: dict[str, tuple[Array, Array]] = {}

    def partition(
        self, size: int, attempt: int, method: str, rng: np.random.Generator
    ) -> Partition:
        """Return a label per row. Successive attempts vary the method or its random seeds."""
        if size == 1:
            return np.zeros(len(self._X), int)
        if method == "invariant":
            return canonical(self._invariant(size, attempt, rng))
        view = "standard"
        if method == "auto":
            method, view = _ROTA[attempt % len(_ROTA)]
            if attempt >= len(_ROTA) and method in _REPEATS_ITSELF:
                method = "random"
        return canonical(self._partition(size, method, view, rng))

    def splits(self, labels: Partition, rng: np.random.Generator) -> Iterator[Partition]:
        """Yield the partition with one group divided, taking the groups in random order."""
        for group in rng.permutation(np.flatnonzero(np.bincount(labels) >= SPLITTABLE)):
            yield canonical(self._split(labels, int(group), rng))

    def complete(self, labels: Partition) -> Partition:
        """Give the rows labelled -1 to groups by k-means, leaving the others where they are."""
        return lloyd(self._view("standard"), self._weights, labels, movable=labels < 0)

    def _partition(self, size: int, method: str, view: str, rng: np.random.Generator) -> Partition:
        z = self._view(view)
        if method == "hierarchical":
            return self._cut_tree(view, size)
        if method == "quantiles":
            return _equal_shares(z @ self._principal[1][:, -1], self._weights, size)
        if method == "divisive":
            return self._divide(size, rng)
        if method == "outlying":
            return self._with_outlier(size, rng)
        if method == "random":
            return nearest(z, z[rng.choice(len(z), size, replace=False)])
        return kmeans(z, self._weights, size, rng)

    def _invariant(self, size: int, attempt: int, rng: np.random.Generator) -> Partition:
        """Return a partition that no linear map of the columns would change."""
        z = self._view("sphered")
        if attempt == 0:
            labels = self._cut_tree("sphered", size)
        elif attempt == 1:
            # Clusters of like size lie along the axes of least kurtosis (Peña et al., 2010).
            _, axes = np.linalg.eigh((z.T * (self._weights * (z**2).sum(1))) @ z)
            labels = kmeans(z @ axes[:, : size - 1], self._weights, size, rng)
        else:
            labels = kmeans(z, self._weights, size, rng)
        return adaptive_lloyd(z, self._weights, labels)

    def _divide(self, size: int, rng: np.random.Generator) -> Partition:
        """Split groups one at a time, more often the larger ones."""
        labels: Array = np.zeros(len(self._X), int)
        for n_groups in range(1, size):
            odds = np.bincount(labels) - 1.0
            labels = self._split(labels, int(rng.choice(n_groups, p=odds / odds.sum())), rng)
        return labels

    def _split(self, labels: Partition, group: int, rng: np.random.Generator) -> Partition:
        """Divide one group in two, in its own units."""
        rows, split = np.flatnonzero(labels == group), np.array(labels)
        weights = self._weights[rows]
        halves = kmeans(standardise(self._X[rows], weights), weights, 2, rng)
        split[rows[halves == 1]] = labels.max() + 1
        return split

    def _with_outlier(self, size: int, rng: np.random.Generator) -> Partition:
        """Give the last group to a small, distant cluster, which the other methods pass over."""
        z = self._view("standard")
        labels = self.partition(size - 1, 0, "kmeans", rng)
        members = (labels == np.arange(size - 1)[:, None]) * self._weights
        centres = safe_divide(members @ z, members.sum(1, keepdims=True))
        distances = ((z - centres[labels]) ** 2).sum(1)
        farthest = z[distances.argmax()]
        return nearest(z, np.vstack([centres, farthest]))

    def _cut_tree(self, view: str, size: int) -> Partition:
        """Cut Ward's tree of some of the rows, and give the others to the nearest group."""
        from scipy.cluster import hierarchy

        z = self._view(view)
        if view not in self._trees:
            n_linked = min(len(z), max(_LINKAGE_ROWS, size))
            linked = np.linspace(0, len(z) - 1, n_linked).astype(int)
            self._trees[view] = linked, hierarchy.ward(z[linked])
        rows, tree = self._trees[view]
        labels = np.full(len(z), -1)
        # Cutting by rank, not height, gives `size` groups even where merges tie.
        ranks = np.arange(len(tree), dtype=float)
        labels[rows] = hierarchy.fcluster(tree, size, "maxclust_monocrit", monocrit=ranks) - 1
        if len(rows) == len(z):
            return labels
        return lloyd(z, self._weights, labels, movable=labels < 0, n_steps=1)

    @cached_property
    def _principal(self) -> tuple[Float[Array, " m"], Float[Array, "d m"]]:
        """The variances and axes of the standardised rows' principal components, smallest first."""
        z = self._view("standard")
        shares = self._weights / self._weights.sum()
        if len(z) < z.shape[1]:  # wide rows have no more components than rows
            _, roots, axes = np.linalg.svd(np.sqrt(shares)[:, None] * z, full_matrices=False)
            return np.maximum(roots[::-1] ** 2, _LEAST_VARIANCE), axes[::-1].T
        variances, axes = np.linalg.eigh((z.T * shares) @ z)
        return np.maximum(variances, _LEAST_VARIANCE), axes

    def _view(self, name: str) -> Float[Array, "n m"]:
        if name == "raw":
            return self._X - self._X.mean(0) if self._use_units else self._views["standard"]
        if name not in self._views:
            variances, axes = self._principal
            self._views[name] = self._views["standard"] @ (axes / variances ** _POWERS[name])
        return self._views[name]


class ClassPartitioner:
    """Partitions of labelled rows into subclasses, which keep each row in its class."""

    def __init__(self, rows: Chunk, n_subclasses: tuple[int, ...], use_units: bool) -> None:
        self._labels, self._n_subclasses = rows.classes, n_subclasses
        self._members = [np.flatnonzero(self._labels == c) for c in range(len(n_subclasses))]
        self._within = [Partitioner(rows.select(own), use_units) for own in self._members]
        self._whole = Partitioner(rows, use_units)

    def partition(
        self, size: int, attempt: int, method: str, rng: np.random.Generator
    ) -> Partition:
        """Partition each class. On every other attempt, unlabelled rows join by k-means."""
        components = np.full(len(self._labels), -1)
        firsts = np.cumsum(self._n_subclasses) - self._n_subclasses
        # Classes draw from `rng` in the order of their rows, so that their names do not matter.
        for c in np.argsort([own[0] for own in self._members]):
            groups = self._within[c].partition(self._n_subclasses[c], attempt, method, rng)
            components[self._members[c]] = firsts[c] + groups
        if attempt % 2 == 0 and self._labels.min() < 0:
            return self._whole.complete(components)
        return components


def merges(labels: Partition, mixture: Mixture) -> Iterator[Partition]:
    """Yield a mixture's partition with two groups made one, the most overlapping pair first."""
    distances = mixture.density().distances(mixture.means.T)
    distances = np.minimum(distances, distances.T)
    pairs = combinations(range(labels.max() + 1), 2)
    for i, j in sorted(pairs, key=lambda pair: distances[pair]):
        yield canonical(np.where(labels == j, i, labels))


def canonical(labels: Partition) -> Partition:
    """Number the groups in order of first appearance, so that equal partitions are equal."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]


def _equal_shares(scores: Float[Array, " n"], weights: Float[Array, " n"], size: int) -> Partition:
    """Cut the rows into groups of equal weight along a score, whose sign is arbitrary."""
    order = np.argsort(scores * np.sign(scores**3 @ weights))
    midpoints = (weights[order].cumsum() - weights[order] / 2) / weights.sum()
    labels = np.empty(len(scores), int)
    labels[order] = midpoints * size
    return labels
