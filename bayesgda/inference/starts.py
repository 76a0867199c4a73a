"""First partitions of the rows, of several kinds, none of which depends on units."""

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations

import numpy as np

from bayesgda.core.arrays import Array, safe_divide
from bayesgda.core.mixture import Mixture
from bayesgda.inference.dataset import Chunk, fill_gaps, standardise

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
    ("kmeans", "sphered"),
    ("random", "standard"),
    ("kmeans", "softened"),
)
_LINKAGE_ROWS = 320  # a tree costs the square of its rows


class Partitioner:
    """Partitions of one set of distinct rows, sharing the work that they have in common.

    With `use_units`, for structures that depend on units anyway, some use the raw distances.
    """

    def __init__(self, rows: Chunk, use_units: bool = False) -> None:
        self.weights = rows.weights
        self._X, self._use_units = fill_gaps(rows.X, rows.weights), use_units
        self._views = {"standard": standardise(self._X, self.weights)}
        self._trees: dict[str, tuple[Array, Array]] = {}

    def partition(self, size: int, attempt: int, method: str, rng: np.random.Generator) -> Array:
        """Return a label per row. Successive attempts vary the method or its random seeds."""
        if size == 1:
            return np.zeros(len(self._X), int)
        view, is_repeat = "standard", attempt > 0
        if method == "auto":
            (method, view), is_repeat = _ROTA[attempt % len(_ROTA)], attempt >= len(_ROTA)
            method = (
                "random"
                if is_repeat and method in ("hierarchical", "quantiles", "outlying")
                else method
            )
        z = self._view(view)
        if method == "hierarchical":
            return self._cut(view, size)
        if method == "quantiles":
            return _quantiles(z @ self._principal[1][:, -1], self.weights, size)
        if method == "divisive":
            labels = np.zeros(len(z), int)
            for new in range(1, size):
                sizes = np.bincount(labels) - 1.0
                labels = self.split(labels, rng.choice(new, p=sizes / sizes.sum()), rng)
            return labels
        if method == "outlying":  # a small, distant cluster, which the other methods pass over
            labels = self.partition(size - 1, attempt, "kmeans", rng)
            members = (labels == np.arange(size - 1)[:, None]) * self.weights
            centres = safe_divide(members @ z, members.sum(1, keepdims=True))
            farthest = z[((z - centres[labels]) ** 2).sum(1).argmax()]
            return nearest(z, np.vstack([centres, farthest]))
        if method == "random":
            return nearest(z, z[rng.choice(len(z), size, replace=False)])
        return lloyd(z, self.weights, nearest(z, _spread_seeds(z, self.weights, size, rng)))

    def split(self, labels: Array, group: int, rng: np.random.Generator) -> Array:
        """Divide one group in two, in its own units."""
        rows, labels = np.flatnonzero(labels == group), labels.copy()
        weights = self.weights[rows]
        z = standardise(self._X[rows], weights)
        halves = lloyd(z, weights, nearest(z, _spread_seeds(z, weights, 2, rng)))
        labels[rows[halves == 1]] = labels.max() + 1
        return labels

    def splits(self, labels: Array, rng: np.random.Generator) -> Iterator[Array]:
        """Yield the partition with one group divided, taking the groups in random order."""
        for group in rng.permutation(np.flatnonzero(np.bincount(labels) > 3)):
            yield canonical(self.split(labels, int(group), rng))

    def complete(self, labels: Array) -> Array:
        """Give the rows labelled -1 to groups by k-means, leaving the others where they are."""
        return lloyd(self._view("standard"), self.weights, labels, movable=labels < 0)

    @cached_property
    def _principal(self) -> tuple[Array, Array]:
        z = self._view("standard")
        values, vectors = np.linalg.eigh((z.T * self.weights) @ z / self.weights.sum())
        return np.maximum(values, 1e-8), vectors

    def _view(self, name: str) -> Array:
        if name == "raw" and self._use_units:
            return self._X - self._X.mean(0)
        if name in ("sphered", "softened") and name not in self._views:
            values, vectors = self._principal
            power = 0.5 if name == "sphered" else 0.25
            self._views[name] = self._views["standard"] @ (vectors / values**power)
        return self._views.get(name, self._views["standard"])

    def _cut(self, view: str, size: int) -> Array:
        from scipy.cluster import hierarchy

        z = self._view(view)
        if view not in self._trees:
            rows = np.linspace(0, len(z) - 1, min(len(z), max(_LINKAGE_ROWS, size))).astype(int)
            self._trees[view] = rows, hierarchy.ward(z[rows])
        rows, tree = self._trees[view]
        labels = np.full(len(z), -1)
        # Cutting by rank, not height, gives `size` groups even where merges tie.
        ranks = np.arange(len(tree), dtype=float)
        labels[rows] = hierarchy.fcluster(tree, size, "maxclust_monocrit", monocrit=ranks) - 1
        return labels if len(rows) == len(z) else lloyd(z, self.weights, labels, labels < 0, 1)


def merges(labels: Array, mixture: Mixture) -> Iterator[Array]:
    """Yield a mixture's partition with two groups made one, the most overlapping pair first."""
    distances = mixture.density().distances(mixture.means.T)
    distances = np.minimum(distances, distances.T)
    for i, j in sorted(combinations(range(labels.max() + 1), 2), key=lambda pair: distances[pair]):
        yield canonical(np.where(labels == j, i, labels))


def nearest(z: Array, centres: Array) -> Array:
    """Return the nearest centre of each row."""
    return (z @ centres.T - (centres**2).sum(1) / 2).argmax(1)


def lloyd(z: Array, weights: Array, labels: Array, movable: Array = True, steps: int = 8) -> Array:
    """Take a few k-means steps; EM does the rest."""
    groups = np.arange(labels.max() + 1)[:, None]
    for _ in range(steps):
        members = (labels == groups) * weights
        totals = members.sum(1, keepdims=True)
        if not totals.all():
            break
        labels, before = np.where(movable, nearest(z, members @ z / totals), labels), labels
        if (labels == before).all():
            break
    return labels


def _spread_seeds(z: Array, weights: Array, size: int, rng: np.random.Generator) -> Array:
    """Choose centres by greedy k-means++ (Arthur and Vassilvitskii, 2007)."""
    norms, gaps, chosen = (z**2).sum(1), np.full(len(z), np.inf), []
    for k in range(size):
        odds = (weights * gaps if k else weights).cumsum()
        tries = odds.searchsorted(odds[-1] * rng.random(2 + int(np.log(size)) if k else 1))
        options = np.clip(norms[tries, None] + norms - 2 * z[tries] @ z.T, 0, gaps)
        best = (options @ weights).argmin()
        gaps = options[best]
        chosen.append(tries[best])
    return z[chosen]


def _quantiles(scores: Array, weights: Array, size: int) -> Array:
    order, labels = np.argsort(scores * np.sign((scores**3) @ weights)), np.empty(len(scores), int)
    labels[order] = (weights[order].cumsum() - weights[order] / 2) / weights.sum() * size
    return labels


def canonical(labels: Array) -> Array:
    """Number the groups in order of first appearance, so that equal partitions are equal."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first.argsort().argsort()[inverse]
