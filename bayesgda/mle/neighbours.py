"""Partitions that are one split and one merge from a maximum, where its rivals usually lie."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from bayesgda.core.classes import restrict
from bayesgda.core.covariance import Covariance
from bayesgda.core.mixture import Mixture
from bayesgda.core.scoring import score_rows
from bayesgda.mle.problem import Problem
from bayesgda.mle.starts import SPLITTABLE, Partition, Partitioner

_N_MERGES = 3  # tried after each split: the pairs that overlap most


def neighbours(problem: Problem, mixture: Mixture, rng: np.random.Generator) -> list[Partition]:
    """Return partitions of the sample, those that fit best first.

    The split comes first, so that either half may join another group.
    """
    K, sample = mixture.n_components, problem.sample
    classes = problem.component_class(K)
    log_joint = score_rows(mixture.density(), sample.X).log_joint
    labels = restrict(log_joint, sample.labels, classes).argmax(0)
    if len(np.unique(labels)) < K:
        return []
    found = []
    for group in np.flatnonzero(problem.is_latent(K)).tolist():
        kin = [*np.flatnonzero(classes == classes[group]), K]
        for split in _splits(problem, labels, group, rng):
            halved = _fitted(problem, split)
            distances = halved.density().distances(halved.means.T)
            distances = np.minimum(distances, distances.T)
            pairs = [pair for pair in combinations(kin, 2) if pair != (group, K)]
            for i, j in sorted(pairs, key=lambda pair: distances[pair])[:_N_MERGES]:
                merged = np.where(split == j, i, split)
                found.append(np.where(merged == K, j, merged))
    return sorted(found, key=lambda partition: _cost(_fitted(problem, partition)))


def _splits(
    problem: Problem, labels: Partition, group: int, rng: np.random.Generator
) -> Iterator[Partition]:
    """Yield the partition with part of one group under a new, last label."""
    rows = np.flatnonzero(labels == group)
    if len(rows) < SPLITTABLE:
        return
    partitioner = Partitioner(problem.start_rows(labels).select(rows))
    for method in ["kmeans"] if problem.layout.is_diagonal else ["kmeans", "invariant"]:
        is_moved = partitioner.partition(2, 0, method, rng) == 1
        if is_moved.any():
            split = np.array(labels)
            split[rows[is_moved]] = labels.max() + 1
            yield split


def _fitted(problem: Problem, partition: Partition) -> Mixture:
    counts, means, scatters, _ = problem.start(partition, int(partition.max()) + 1)
    return Mixture.of(counts / counts.sum(), means, Covariance.of(scatters.over(counts)))


def _cost(fitted: Mixture) -> float:
    """Return minus the log-likelihood of a row and its label, up to a constant."""
    return float(fitted.weights @ (fitted.sigma.log_determinants / 2 - np.log(fitted.weights)))
