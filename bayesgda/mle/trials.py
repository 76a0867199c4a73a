"""What every search over EM's maxima does: propose partitions, and try each one only once."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

import numpy as np
from jaxtyping import Bool

from bayesgda.backend.arrays import Array
from bayesgda.core.moments import Moments
from bayesgda.core.prediction import Predictor
from bayesgda.core.structures import Structure
from bayesgda.data.dataset import class_totals
from bayesgda.mle.plans import Effort, Run, RunPlan
from bayesgda.mle.problem import Problem
from bayesgda.mle.starts import ClassPartitioner, Partition, Partitioner

_N_IGNORING = 4  # Ward's method and k-means, each on two views


class Trials:
    """Partitions of one problem's sample, and which of them each model has tried."""

    def __init__(
        self, problem: Problem, structures: Iterable[Structure], rng: np.random.Generator
    ) -> None:
        self.problem, self._rng = problem, rng
        self._use_units = not all(structure.ignores_units for structure in structures)
        self._tried: dict[tuple[Structure, int], set[bytes]] = defaultdict(set)
        self._starts: dict[bytes, Moments] = {}

    @cached_property
    def _partitioner(self) -> Partitioner | ClassPartitioner:
        sample = self.problem.start_rows(self.problem.sample.classes)
        n_subclasses = self.problem.n_subclasses
        if n_subclasses is None:
            return Partitioner(sample, self._use_units)
        return ClassPartitioner(sample, n_subclasses, self._use_units)

    def fresh(self, size: int, attempts: range, method: str = "auto") -> list[Partition]:
        """Return partitions that owe nothing to any run."""
        return [self._partitioner.partition(size, n, method, self._rng) for n in attempts]

    def ignoring(self, is_ignored: Bool[Array, " d"], size: int) -> list[Partition]:
        """Return fresh partitions of unlabelled rows by some of their columns, if any are left."""
        if is_ignored.all() or self.problem.n_subclasses is not None:
            return []
        sample = self.problem.start_rows(self.problem.sample.classes)
        partitioner = Partitioner(sample._replace(X=sample.X[:, ~is_ignored]), self._use_units)
        return [partitioner.partition(size, n, "auto", self._rng) for n in range(_N_IGNORING)]

    def partition_of(self, run: Run) -> Partition:
        """Give each row to its most probable component."""
        return Predictor(run.mixture).best(self.problem.sample.X)

    def splits(self, partition: Partition) -> Iterator[Partition]:
        """Yield partitions of unlabelled rows with one group more."""
        assert isinstance(self._partitioner, Partitioner)
        return self._partitioner.splits(partition, self._rng)

    def forget(self) -> None:
        """Let every partition be tried again."""
        self._tried.clear()

    def plan(
        self,
        structure: Structure,
        size: int,
        partitions: Iterable[Partition],
        effort: Effort,
        to_beat: float = -np.inf,
    ) -> dict[bytes, RunPlan]:
        """Plan a run from each partition that fills `size` groups and is new to this model."""
        plans, tried = {}, self._tried[structure, size]
        for partition in partitions:
            key = partition.tobytes()
            if key in tried or not class_totals(partition, size).all():
                continue
            tried.add(key)
            if key not in self._starts:
                self._starts[key] = self.problem.start(partition, size)
            plans[key] = RunPlan(structure, self._starts[key], effort, to_beat)
        return plans
