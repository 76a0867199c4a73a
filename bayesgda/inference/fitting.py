"""Maximum likelihood with anything latent: many short EM runs, then the best ones to the end."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from bayesgda.core.arrays import Array, take
from bayesgda.core.structures import Structure
from bayesgda.inference.prediction import Predictor
from bayesgda.inference.problem import Problem
from bayesgda.inference.runs import MAX_ITER, TOL, Fit, Job, run_jobs
from bayesgda.inference.starts import Partitioner, merges

_SHORT_TOL, _SHORT_ITER = 1e-4, 20
_FINALISTS = 3
RIVAL_MARGIN = 5.0  # a mode within this log-likelihood of the best gets a chain of its own


def unique_partitions(partitions: Iterable[Array], size: int, seen: set[bytes]) -> list[Array]:
    """Keep the partitions that use all `size` groups and are not in `seen`, and add them to it."""
    fresh = []
    for labels in partitions:
        key = labels.tobytes()
        if key not in seen and np.bincount(labels + 1, minlength=size + 1)[1:].all():
            seen.add(key)
            fresh.append(labels)
    return fresh


@dataclass
class Explorer:
    """A search for the best maximum of one mixture's likelihood.

    Attributes
    ----------
    n_rounds : int
        If only one start found the best maximum, there may be better ones near it. Then, this many
        times or until it fails, two of its components merge and one splits (Ueda et al., 2000).
    """

    problem: Problem
    structure: Structure
    n_components: int
    rng: np.random.Generator
    n_init: int = 10
    method: str = "auto"
    max_iter: int = MAX_ITER
    tol: float = TOL
    n_finalists: int = _FINALISTS
    n_rounds: int = 0
    _seen: set[bytes] = field(default_factory=set)
    _trials: list[Fit] = field(default_factory=list)

    def run(self) -> list[Fit]:
        """Return finished runs, best first."""
        finished = self._from_starts()
        is_sound = finished and finished[0].flaw is None
        for _ in range(self.n_rounds if is_sound and len(self._trials) > 1 else 0):
            if sum(_is_same(finished[0], fit) for fit in self._trials + finished) > 2:
                break
            if (better := self._improve(finished[0])) is None:
                break
            finished.insert(0, better)
        if not self.problem.is_large:
            return finished
        # A component that is thin in the sample may be sound in the whole.
        finals = []
        for fit in finished[:_FINALISTS]:
            job = Job(self.structure, fit._replace(n_iter=0), self.max_iter, self.tol)
            finals += run_jobs(self.problem, [job])
            if finals[-1].flaw is None:
                break
        return sorted(finals, key=Fit.rank)

    def _from_starts(self) -> list[Fit]:
        """Finish the best of the short runs. More are tried while all of them collapse."""
        partition, n = self.problem.partitioner(not self.structure.ignores_units), self.n_init
        finished: list[Fit] = []
        for attempts in range(n), range(n, n + 10), range(n + 10, n + 40):
            runs = self._begin(
                partition(self.n_components, attempt, self.method, self.rng) for attempt in attempts
            )
            for first in range(0, len(runs), self.n_finalists):
                finished += self._finish(runs[first : first + self.n_finalists])
                if any(fit.flaw is None for fit in finished):
                    return sorted(finished, key=Fit.rank)
        return sorted(finished, key=Fit.rank)

    def _improve(self, best: Fit) -> Fit | None:
        """Return a higher maximum that is one merge and one split away, if any is found."""
        partitioner = Partitioner(self.problem.sample)
        labels = Predictor(take(best.mixture, None)).best(self.problem.sample.X)
        runs = self._begin(
            moved
            for merged in islice(merges(labels, best.mixture), 3)
            for moved in islice(partitioner.splits(merged, self.rng), 3)
        )
        runs = [fit for fit in runs if not _is_same(fit, best)][:2]
        fit = min([best, *self._finish(runs)], key=Fit.rank)
        return None if _is_same(fit, best) else fit

    def _begin(self, partitions: Iterable[Array]) -> list[Fit]:
        """Return the distinct short runs from new partitions, best first."""
        K, short = self.n_components, min(_SHORT_ITER, self.max_iter)
        jobs = [
            Job(self.structure, self.problem.start(labels, K), short, self._at_least(_SHORT_TOL))
            for labels in unique_partitions(partitions, K, self._seen)
        ]
        runs, distinct = run_jobs(self.problem, jobs, on_sample=True), list[Fit]()
        self._trials += runs
        for fit in sorted(runs, key=Fit.rank):
            if not any(_is_same(fit, other) for other in distinct):
                distinct.append(fit)
        return distinct

    def _finish(self, fits: list[Fit]) -> list[Fit]:
        most, tol = self.max_iter, self._at_least(1e-6 if self.problem.is_large else 0)
        # Once several starts agree on the best maximum, a run far behind need not be seen through.
        leader = min(self._trials, key=Fit.rank)
        is_settled = leader.flaw is None and sum(_is_same(leader, f) for f in self._trials) > 2
        bar = leader.log_likelihood - RIVAL_MARGIN if is_settled else -np.inf
        jobs = [Job(self.structure, f, most - f.n_iter, tol, bar) for f in fits if f.n_iter < most]
        spent = [f for f in fits if f.n_iter >= most]
        spent = [f._replace(converged=f.converged and self.tol >= _SHORT_TOL) for f in spent]
        return run_jobs(self.problem, jobs, on_sample=True) + spent

    def _at_least(self, tol: float) -> float:
        return self.tol and max(self.tol, tol)  # zero asks for plain steps throughout


def _is_same(one: Fit, other: Fit) -> bool:
    counts = one.moments.counts
    return (
        abs(one.log_likelihood - other.log_likelihood) < 1e-4 * counts.sum()
        and np.abs(np.sort(counts) - np.sort(other.moments.counts)).max() < 2e-3 * counts.sum()
    )
