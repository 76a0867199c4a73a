"""Clusters that are too rare for a sample to show: one pass over all the rows finds them."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import chdtri

from bayesgda.backend.arrays import Array
from bayesgda.backend.trees import concatenate
from bayesgda.core.density import Density
from bayesgda.core.mixture import Mixture
from bayesgda.core.scoring import map_blocks, score_rows
from bayesgda.data.chunk import Chunk
from bayesgda.data.dataset import rows_for_a_fair_covariance
from bayesgda.mle.problem import Problem
from bayesgda.mle.starts import Partition, Partitioner

_EXPECTED = 0.1  # unexplained rows in a whole table that does follow the mixture
_MOST_ROWS = 512  # a cluster of more need only be seeded
_FEWEST = 3  # rows that can seed a cluster
_MOST_GROUPS = 6  # into which unexplained rows are cut; merges and splits find any more


class RareRows(NamedTuple):
    """A problem whose sample ends with the rows that a fit to the old sample left unexplained."""

    problem: Problem
    is_rare: Bool[Array, " n"]

    @classmethod
    def find(cls, problem: Problem, mixture: Mixture) -> RareRows | None:
        """Look for rows far from every component that the sample shows well; None if too few."""
        sample, data = problem.sample, problem.data
        enough = rows_for_a_fair_covariance(mixture.n_features) / len(sample.X)
        is_common = mixture.weights >= min(enough, mixture.weights.max())
        density = mixture.select(np.flatnonzero(is_common)).density()
        limits = chdtri(np.arange(data.n_features + 1).clip(1), _EXPECTED / data.n_rows)
        excess = partial(_excess, density, limits)
        rare = _farthest(excess, concatenate(data.map(partial(_farthest, excess))))
        if len(rare.X) < _FEWEST:
            return None
        common = sample.select(excess(sample.X) < excess(rare.X).min())
        rare = rare.distinct()
        rare = rare._replace(weights=rare.counts * sample.counts.sum() / data.total_weight)
        both = concatenate([common, rare])
        return cls(problem.with_sample(both), np.arange(len(both.X)) >= len(common.X))

    def starts(self, size: int, rng: np.random.Generator) -> list[Partition]:
        """Return partitions in which groups of the rare rows have components of their own."""
        sample, partitions = self.problem.sample, list[Partition]()
        common = Partitioner(sample.select(~self.is_rare))
        for groups in self._groupings(size - 1):
            n_common = size - int(groups.max()) - 1
            for method in "hierarchical", "kmeans":
                partition = np.empty(len(sample.X), int)
                partition[~self.is_rare] = common.partition(n_common, 0, method, rng)
                partition[self.is_rare] = np.where(groups < 0, -1, n_common + groups)
                partitions.append(partition)
        return partitions

    def _groupings(self, most: int) -> list[Partition]:
        """Cut rare rows in ever more groups, and keep the `most` heaviest each time."""
        rows, groupings = self.problem.sample.select(self.is_rare), dict[bytes, Partition]()
        partitioner = Partitioner(rows)
        for n_groups in range(1, min(_MOST_GROUPS, len(rows.X)) + 1):
            labels = partitioner.partition(n_groups, 0, "hierarchical", np.random.default_rng(0))
            heaviest = np.argsort(-np.bincount(labels, rows.counts), kind="stable")
            is_seed = np.bincount(labels)[heaviest] >= min(_FEWEST, len(rows.X))
            kept = heaviest[is_seed][:most]
            if len(kept):
                numbers = np.full(len(heaviest), -1)
                numbers[kept] = np.arange(len(kept))
                groupings[numbers[labels].tobytes()] = numbers[labels]
        return list(groupings.values())


def _excess(density: Density, limits: Array, X: Float[Array, "n d"]) -> Float[Array, " n"]:
    """Return each row's least squared distance, over the limit for its number of cells."""

    def block(rows: slice) -> Array:
        scores = score_rows(density, X[rows])
        return scores.distances.min(0) / limits[np.asarray(scores.n_observed)]

    return map_blocks(block, len(X), density.means.size)


def _farthest(excess: partial[Array], rows: Chunk) -> Chunk:
    ratios = excess(rows.X) if len(rows.X) else np.zeros(0)
    beyond = np.flatnonzero(ratios > 1)
    return rows.select(beyond[np.argsort(-ratios[beyond])[:_MOST_ROWS]])
