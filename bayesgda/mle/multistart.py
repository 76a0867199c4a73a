"""The best maximum of one model: many short EM runs, then the best ones to the end."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from bayesgda.core.structures import Structure
from bayesgda.mle.neighbours import neighbours
from bayesgda.mle.plans import Effort, Run, Starts, distinct_runs, is_same
from bayesgda.mle.problem import Problem
from bayesgda.mle.rare import RareRows
from bayesgda.mle.runs import make_runs
from bayesgda.mle.starts import Partition, merges
from bayesgda.mle.tally import Tally
from bayesgda.mle.ties import Bound
from bayesgda.mle.trials import Trials

RIVAL_MARGIN = 5.0  # a maximum within this log-likelihood of the best is a rival: odds of 150 to 1
SHORT = Effort(max_iter=20, tol=1e-4)  # enough to tell which maximum a start is heading for
_TRIAL = Effort(max_iter=2, tol=0)  # on all rows, which shows what only fitted a sample
_SAMPLE_TOL = 1e-6  # on a sample, whose maximum is only a start for the whole
N_INIT = 10
N_INVARIANT = 4  # further starts: Ward's method, k-means where kurtosis is least, k-means twice
_N_FINALISTS = 3
_MORE_STARTS = 10, 30  # tried in turn, while every run so far has collapsed
_CONFIRMED = 3  # runs at one maximum: a start, its continuation, and another start
_N_MERGES = _N_SPLITS = 3  # tried in each round, of which the best
_N_MOVES_FINISHED = 2  # go on to the end
_N_NEIGHBOURS = 6  # tried around each rival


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
    n_init: int = N_INIT
    method: str = "auto"
    n_finalists: int = _N_FINALISTS
    n_rounds: int = 0
    n_invariant: int = 0

    def __post_init__(self) -> None:
        self._trials = Trials(self.problem, [self.structure], self.rng)
        self._short_runs: list[Run] = []
        self._run_from: dict[bytes, Run] = {}
        self._tally = Tally()
        self._gives_up = True

    def run(self) -> list[Run]:
        """Return finished runs, best first."""
        finished = self._from_starts()
        if finished and finished[0].flaw is None and len(self._short_runs) > 1:
            finished = self._merge_and_split(finished)
        if not finished:
            return finished
        if self.problem.is_large:
            return self._on_all_rows(self._with_rare_clusters(finished[0]), finished)
        return [finished[0]._replace(starts=self._tally.count(finished[0])), *finished[1:]]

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
            rare = self._with_rare_clusters(found[0]) if found else []
            plans = [run.on_all_rows(self.effort) for run in rare + found[:_N_FINALISTS]]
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
            made = [self._run_from.get(each.tobytes()) for each in partitions]
            self._tally.starts += [run for run in made if run is not None]  # repeats count too
            while runs and not _is_settled(finished, runs[0]):
                finished += self._finish(runs[: self.n_finalists])
                runs = runs[self.n_finalists :]
            if any(run.flaw is None for run in finished):
                break
        if finished and (best := min(finished, key=Run.rank)).is_bounded.any():
            finished += self._despite_ties(best)
        return sorted(finished, key=Run.rank)

    def _despite_ties(self, best: Run) -> list[Run]:
        """Start from the other columns, as a tied one may have drawn every start to itself."""
        partitions = self._trials.ignoring(best.is_bounded.sum(0) > 0, self.n_components)
        bound = Bound.of(self.problem.steps, self.n_components)
        runs = self._begin(partitions, bound)
        self._tally.starts += runs
        return self._finish(runs[: self.n_finalists])

    def _merge_and_split(self, finished: list[Run]) -> list[Run]:
        """Put in front of `finished` any higher maxima that are a merge and a split away."""
        for _ in range(self.n_rounds):
            best = finished[0]
            if _is_confirmed(best, self._short_runs + finished):
                break
            partitions: list[Partition] = []
            for merged in islice(merges(self._trials.partition_of(best), best.mixture), _N_MERGES):
                partitions += islice(self._trials.splits(merged), _N_SPLITS)
            elsewhere = [run for run in self._begin(partitions) if not is_same(run, best)]
            winner = min([best, *self._finish(elsewhere[:_N_MOVES_FINISHED])], key=Run.rank)
            if is_same(winner, best):
                break
            finished = [winner, *finished]
        return finished

    def _with_rare_clusters(self, best: Run) -> list[Run]:
        """Return a maximum with components for rows that the sample lacks, if one rivals `best`."""
        if self.n_components == 1 or self.problem.n_subclasses is not None:
            return []
        has_parameters = np.isfinite(best.log_likelihood)
        if not has_parameters or (rare := RareRows.find(self.problem, best.mixture)) is None:
            return []
        wider = replace(self, problem=rare.problem)
        runs = wider._begin(rare.starts(self.n_components, self.rng))
        runs = [run for run in runs if run.flaw is None]
        if not runs:
            return []
        (best,) = wider._finish([best._replace(n_iter=0)])
        # A spare component can gain this much from the sample's noise, so all rows must decide.
        noise = self.structure.n_parameters(1, self.problem.data.n_features) + RIVAL_MARGIN
        moved = wider._merge_and_split(wider._finish(runs[:1]))[0]
        sound = distinct_runs([run for run in (best, *runs, moved) if run.flaw is None])
        least = max(run.merit for run in sound) - noise
        close = [run for run in sound if run.merit > least]
        if len(close) > 1:
            trials = make_runs(self.problem, [run.on_all_rows(_TRIAL) for run in close])
            close = [close[min(range(len(close)), key=lambda i: trials[i].rank())]]
        starts = Starts(len(self._tally.starts), n_reached=0)
        return [run._replace(starts=starts) for run in close if run is not best]

    def _on_all_rows(self, rare: list[Run], finished: list[Run]) -> list[Run]:
        """Carry on from any `rare` run, then from the sample's best maximum that stays sound."""
        finals = [self._carried_to_all(run, -np.inf) for run in rare]
        to_beat = max((run.secure for run in finals if run.flaw is None), default=-np.inf)
        for run in finished[:_N_FINALISTS]:
            finals.append(self._carried_to_all(run, to_beat))
            if any(final.flaw is None for final in finals):
                break
        return sorted(finals, key=Run.rank)

    def _carried_to_all(self, run: Run, to_beat: float) -> Run:
        (final,) = make_runs(self.problem, [run.on_all_rows(self.effort, to_beat)])
        return final._replace(starts=run.starts or self._tally.count(run))

    def _begin(self, partitions: Iterable[Partition], bound: Bound | None = None) -> list[Run]:
        """Return the distinct short runs from new partitions, best first."""
        short = Effort(min(SHORT.max_iter, self.effort.max_iter), self._tol_at_least(SHORT.tol))
        plans = self._trials.plan(self.structure, self.n_components, partitions, short)
        runs = make_runs(
            self.problem, [plan._replace(bound=bound) for plan in plans.values()], on_sample=True
        )
        self._run_from.update(zip(plans, runs, strict=True))
        self._short_runs += runs
        return distinct_runs(sorted(runs, key=Run.rank))

    def _finish(self, runs: list[Run]) -> list[Run]:
        """Carry short runs on to the end."""
        max_iter = self.effort.max_iter
        tol = self._tol_at_least(_SAMPLE_TOL) if self.problem.is_large else self.effort.tol
        # Once several starts agree on the best maximum, a run far behind need not be seen through.
        leader, to_beat = min(self._short_runs, key=Run.rank), -np.inf
        if self._gives_up and leader.flaw is None and _is_confirmed(leader, self._short_runs):
            to_beat = leader.secure - RIVAL_MARGIN
        going, spent = [], []
        for run in runs:
            if run.n_iter < max_iter:
                going.append(run)
            else:  # it may have met a short run's tolerance, but not a tighter one
                spent.append(run._replace(converged=run.converged and self.effort.tol >= SHORT.tol))
        plans = [run.carried_on(Effort(max_iter - run.n_iter, tol), to_beat) for run in going]
        finished = make_runs(self.problem, plans, on_sample=True)
        self._tally.steps += zip(going, finished, strict=True)
        return finished + spent

    def _tol_at_least(self, tol: float) -> float:
        if self.effort.tol == 0:  # which asks for plain steps throughout
            return 0.0
        return max(self.effort.tol, tol)


def _ranked(runs: list[Run], score: Callable[[Run], float]) -> list[Run]:
    """Return the distinct runs among the soundest, by falling score."""
    soundness = min((run.rank()[0] for run in runs), default=0)
    soundest = distinct_runs([run for run in runs if run.rank()[0] == soundness])
    return sorted(soundest, key=score, reverse=True)


def _is_settled(finished: list[Run], waiting: Run) -> bool:
    """Whether a finished run is sound, and ahead of where the best waiting one already is."""
    return any(run.flaw is None and run.rank() <= waiting.rank() for run in finished)


def _is_confirmed(best: Run, runs: list[Run]) -> bool:
    return sum(is_same(best, run) for run in runs) >= _CONFIRMED
