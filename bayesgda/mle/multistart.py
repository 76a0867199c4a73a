"""The best maximum of one model: many short EM runs, then the best ones to the end."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from bayesgda.core.structures import Structure
from bayesgda.mle.neighbours import neighbours
from bayesgda.mle.problem import Problem
from bayesgda.mle.runs import Effort, Run, make_runs
from bayesgda.mle.starts import Partition, merges
from bayesgda.mle.trials import Trials

RIVAL_MARGIN = 5.0  # a maximum within this log-likelihood of the best is a rival: odds of 150 to 1
_SHORT = Effort(max_iter=20, tol=1e-4)  # enough to tell which maximum a start is heading for
_SAMPLE_TOL = 1e-6  # on a sample, whose maximum is only a start for the whole
_N_FINALISTS = 3
_MORE_STARTS = 10, 30  # tried in turn, while every run so far has collapsed
_CONFIRMED = 3  # runs at one maximum: a start, its continuation, and another start
_N_MERGES = _N_SPLITS = 3  # tried in each round, of which the best
_N_MOVES_FINISHED = 2  # go on to the end
_N_NEIGHBOURS = 6  # tried around each rival
# Two runs are at one maximum if they agree this well, for each row, in log-likelihood and in size.
_SAME_LIKELIHOOD, _SAME_SIZE = 1e-4, 2e-3


@dataclass
class MultiStart:
    """A search for the best maximum of one mixture's likelihood.

    Attributes
    ----------
    n_rounds : int
        If only one start found the best maximum, there may be better ones near it. Then, this many
        times or until it fails, two of its components merge and one splits (Ueda et al., 2000).
    n_invariant : int
        Further starts, which no linear map of the columns would change.
    """

    problem: Problem
    structure: Structure
    n_components: int
    rng: np.random.Generator
    effort: Effort = field(default_factory=Effort)
    n_init: int = 10
    method: str = "auto"
    n_finalists: int = _N_FINALISTS
    n_rounds: int = 0
    n_invariant: int = 0

    def __post_init__(self) -> None:
        self._trials = Trials(self.problem, [self.structure], self.rng)
        self._short_runs: list[Run] = []
        self._gives_up = True

    def run(self) -> list[Run]:
        """Return finished runs, best first."""
        finished = self._from_starts()
        if finished and finished[0].flaw is None and len(self._short_runs) > 1:
            finished = self._merge_and_split(finished)
        return self._on_all_rows(finished) if self.problem.is_large else finished

    def maxima(self, score: Callable[[Run], float], n_explored: int) -> list[Run]:
        """Return every maximum found that is as sound as any, those of highest `score` first.

        All starts may lead to one of several rivals, so up to `n_explored` rivals are each
        searched for neighbours.
        """
        self._gives_up = False  # a low likelihood may yet have a high score
        found, explored = _ranked(self._from_starts(), score), list[Run]()
        for _ in range(n_explored):
            fresh = [run for run in found if not any(run is other for other in explored)]
            if not fresh or fresh[0].flaw or score(fresh[0]) < score(found[0]) - RIVAL_MARGIN:
                break
            explored.append(fresh[0])
            nearby = neighbours(self.problem, fresh[0].mixture, self.rng)[:_N_NEIGHBOURS]
            found = _ranked(found + self._finish(self._begin(nearby)), score)
        if self.problem.is_large:
            plans = [run.carried_on(self.effort) for run in found[:_N_FINALISTS]]
            found = _ranked(make_runs(self.problem, plans), score)
        return found

    def _from_starts(self) -> list[Run]:
        """Finish the best of the short runs. More are tried while all of them collapse."""
        finished: list[Run] = []
        n_tried = 0
        for n_starts in self.n_init, *_MORE_STARTS:
            attempts = range(n_tried, n_tried + n_starts)
            partitions = self._trials.fresh(self.n_components, attempts, self.method)
            if not n_tried:
                partitions += self._trials.fresh(
                    self.n_components, range(self.n_invariant), "invariant"
                )
            n_tried += n_starts
            runs = self._begin(partitions)
            for first in range(0, len(runs), self.n_finalists):
                finished += self._finish(runs[first : first + self.n_finalists])
                if any(run.flaw is None for run in finished):
                    return sorted(finished, key=Run.rank)
        return sorted(finished, key=Run.rank)

    def _merge_and_split(self, finished: list[Run]) -> list[Run]:
        """Put in front of `finished` any higher maxima that are a merge and a split away."""
        for _ in range(self.n_rounds):
            best = finished[0]
            if _is_confirmed(best, self._short_runs + finished):
                break
            partitions: list[Partition] = []
            for merged in islice(merges(self._trials.partition_of(best), best.mixture), _N_MERGES):
                partitions += islice(self._trials.splits(merged), _N_SPLITS)
            elsewhere = [run for run in self._begin(partitions) if not _is_same(run, best)]
            winner = min([best, *self._finish(elsewhere[:_N_MOVES_FINISHED])], key=Run.rank)
            if _is_same(winner, best):
                break
            finished = [winner, *finished]
        return finished

    def _on_all_rows(self, finished: list[Run]) -> list[Run]:
        """Carry on from the sample's maxima, best first, until one is sound in the whole."""
        finals: list[Run] = []
        for run in finished[:_N_FINALISTS]:
            finals += make_runs(self.problem, [run._replace(n_iter=0).carried_on(self.effort)])
            if finals[-1].flaw is None:
                break
        return sorted(finals, key=Run.rank)

    def _begin(self, partitions: Iterable[Partition]) -> list[Run]:
        """Return the distinct short runs from new partitions, best first."""
        short = Effort(min(_SHORT.max_iter, self.effort.max_iter), self._tol_at_least(_SHORT.tol))
        plans = self._trials.plan(self.structure, self.n_components, partitions, short)
        runs = make_runs(self.problem, plans, on_sample=True)
        self._short_runs += runs
        return _distinct(sorted(runs, key=Run.rank))

    def _finish(self, runs: list[Run]) -> list[Run]:
        """Carry short runs on to the end."""
        max_iter = self.effort.max_iter
        tol = self._tol_at_least(_SAMPLE_TOL) if self.problem.is_large else self.effort.tol
        # Once several starts agree on the best maximum, a run far behind need not be seen through.
        leader, to_beat = min(self._short_runs, key=Run.rank), -np.inf
        if self._gives_up and leader.flaw is None and _is_confirmed(leader, self._short_runs):
            to_beat = leader.log_likelihood - RIVAL_MARGIN
        plans, spent = [], []
        for run in runs:
            if run.n_iter < max_iter:
                plans.append(run.carried_on(Effort(max_iter - run.n_iter, tol), to_beat))
            else:  # it may have met a short run's tolerance, but not a tighter one
                spent.append(
                    run._replace(converged=run.converged and self.effort.tol >= _SHORT.tol)
                )
        return make_runs(self.problem, plans, on_sample=True) + spent

    def _tol_at_least(self, tol: float) -> float:
        if self.effort.tol == 0:  # which asks for plain steps throughout
            return 0.0
        return max(self.effort.tol, tol)


def _ranked(runs: list[Run], score: Callable[[Run], float]) -> list[Run]:
    """Return the distinct runs among the soundest, by falling score."""
    soundness = min((run.rank()[0] for run in runs), default=0)
    soundest = _distinct([run for run in runs if run.rank()[0] == soundness])
    return sorted(soundest, key=score, reverse=True)


def _distinct(runs: list[Run]) -> list[Run]:
    distinct: list[Run] = []
    for run in runs:
        if not any(_is_same(run, other) for other in distinct):
            distinct.append(run)
    return distinct


def _is_confirmed(best: Run, runs: list[Run]) -> bool:
    return sum(_is_same(best, run) for run in runs) >= _CONFIRMED


def _is_same(one: Run, other: Run) -> bool:
    n = one.moments.counts.sum()
    if not abs(one.log_likelihood - other.log_likelihood) < _SAME_LIKELIHOOD * n:
        return False
    gaps = np.sort(one.moments.counts) - np.sort(other.moments.counts)
    if not np.abs(gaps).max() < _SAME_SIZE * n:
        return False
    # Mirror images tie in both, so each mean must also be within an sd of one of the other's.
    squares = (one.moments.means[:, None] - other.moments.means) ** 2
    return bool((squares <= one.mixture.variances[:, None]).all(-1).any(-1).all())
