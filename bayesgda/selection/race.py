"""Choose a mixture's structure and number of components, as a race.

Every candidate gets short runs from two starts. Then, round by round, those within reach of the
leader try more: the partitions of their rivals, splits of their smaller neighbours, and fresh
starts. Only the closest are run to full precision.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from bayesgda.backend.progress import progress_bar
from bayesgda.core.prediction import Predictor
from bayesgda.core.structures import Structure
from bayesgda.data.chunk import Chunk
from bayesgda.mle.collapse import Flaw
from bayesgda.mle.enough_rows import RowsNeeded, falls_short
from bayesgda.mle.leaderboard import CRITERIA, Leaderboard, penalised
from bayesgda.mle.problem import Problem
from bayesgda.mle.runs import TOL, Effort, Run, RunPlan, make_runs
from bayesgda.mle.starts import Partition
from bayesgda.mle.trials import Trials


class Candidate(NamedTuple):
    """A structure and a number of components."""

    structure: Structure
    size: int

    def rows_needed(self, n_features: int) -> int:
        """Return the distinct rows that each of its components needs in order to win."""
        needed = RowsNeeded.of(self.structure, n_features)
        return needed.to_estimate if self.size == 1 else needed.to_win


class _Round(NamedTuple):
    n_leaders: int
    trial: Effort


_SHORT = Effort(max_iter=12, tol=1e-4)  # enough to tell a contender from the rest
# Fewer candidates lead each round, and their trials lengthen, to cross plateaus.
_ROUNDS = (
    _Round(20, _SHORT),
    _Round(10, _SHORT),
    _Round(6, Effort(25, 1e-5)),
    _Round(3, Effort(50, 1e-6)),
)
_BETWEEN_ROUNDS = Effort(tol=1e-6)  # for the better half of the leaders, so that ranks are real
_ON_ALL_ROWS = Effort(max_iter=12, tol=1e-5)  # for every candidate, after racing on a sample
_FIRST_STARTS, _STARTS_A_ROUND = 2, 3
_N_RIVALS, _N_SPLITS = 3, 2  # partitions borrowed from the same size, and from one smaller
_N_FRONT_RUNNERS = 2  # whose neighbouring sizes stay in the race, as a poor start may hide them
_N_FINISHED = 3  # candidates that are run to full precision


class Race:
    """The best run found so far for each candidate, in `board`."""

    def __init__(
        self,
        problem: Problem,
        candidates: list[Candidate],
        criterion: str,
        rng: np.random.Generator,
    ) -> None:
        self.problem, self.criterion = problem, criterion
        self.board: Leaderboard[Candidate, Run] = Leaderboard()
        self._trials = Trials(problem, [candidate.structure for candidate in candidates], rng)
        self._partitions: dict[Candidate, Partition] = {}
        self._on_sample = True
        self._live = []
        n, d = problem.sample.X.shape
        for candidate in candidates:
            if candidate.size * candidate.rows_needed(d) > n:
                self.board.exclude(candidate, "too few distinct rows for so many parameters")
            else:
                self._live.append(candidate)

    def run(self) -> list[Candidate]:
        """Fit the candidates; return the sound ones, best first."""
        with progress_bar(2 + len(_ROUNDS), "Searching", "round") as bar:
            self._first_round()
            bar.update()
            for number, round_ in enumerate(_ROUNDS):
                first = _FIRST_STARTS + _STARTS_A_ROUND * number
                self._next_round(round_, attempts=range(first, first + _STARTS_A_ROUND))
                bar.update()
            self._finish()
        for candidate in self._live:
            if candidate not in self.board:
                self.board.exclude(candidate, "no start filled every component")
        return self.board.ranking()

    def criteria(self, run: Run, names: tuple[str, ...] = CRITERIA) -> dict[str, float]:
        """Return a run's information criteria; lower is better."""
        sample, total = self.problem.sample, self.problem.data.total_weight
        # A sample's likelihood is scaled up, to be weighed against the penalty of the whole.
        scale = total / float(sample.counts.sum()) if self._on_sample else 1.0
        K, d = run.mixture.means.shape
        n_parameters = run.structure.n_parameters(K, d, self.problem.df)
        values = {
            name: penalised(name, scale * run.log_likelihood, n_parameters, total) for name in names
        }
        if "icl" in names:
            certainty = partial(_log_certainty, Predictor(run.mixture))
            parts = [certainty(sample)] if self._on_sample else self.problem.data.map(certainty)
            values["icl"] -= 2 * scale * sum(parts)
        return values

    def _first_round(self) -> None:
        sizes = sorted({candidate.size for candidate in self._live})
        starts = {size: self._trials.fresh(size, range(_FIRST_STARTS)) for size in sizes}
        for i in range(_FIRST_STARTS):  # in turn, so that the second has the first to beat
            self._try({candidate: [starts[candidate.size][i]] for candidate in self._live}, _SHORT)

    def _next_round(self, round_: _Round, attempts: range) -> None:
        leaders = self._contenders(round_.n_leaders)
        starts = {
            size: [*self._borrowed(size), *self._trials.fresh(size, attempts)]
            for size in sorted({candidate.size for candidate in leaders})
        }
        self._try({candidate: starts[candidate.size] for candidate in leaders}, round_.trial)
        self._carry_on(self.board.ranking()[: round_.n_leaders // 2], _BETWEEN_ROUNDS)

    def _finish(self) -> None:
        if self.problem.is_large:
            self._on_sample = False
            self._carry_on(self.board.ranking(), _ON_ALL_ROWS)
        finished: list[Candidate] = []
        while todo := [c for c in self.board.ranking()[:_N_FINISHED] if c not in finished]:
            self._carry_on(todo, Effort())
            finished += todo

    def _contenders(self, n_leaders: int) -> list[Candidate]:
        contenders = self.board.ranking()[:n_leaders] or list(self._live)
        for leader in contenders[:_N_FRONT_RUNNERS]:
            for size in leader.size - 1, leader.size + 1:
                neighbour = leader._replace(size=size)
                if neighbour in self._live and neighbour not in contenders:
                    contenders.append(neighbour)
        return contenders

    def _borrowed(self, size: int) -> Iterator[Partition]:
        """Yield the best rivals' partitions, and splits of the best that is one smaller."""
        for rival in self._best_of_size(size)[:_N_RIVALS]:
            yield self._partition_of(rival)
        for smaller in self._best_of_size(size - 1)[:1]:
            yield from islice(self._trials.splits(self._partition_of(smaller)), _N_SPLITS)

    def _best_of_size(self, size: int) -> list[Candidate]:
        return [candidate for candidate in self.board.ranking() if candidate.size == size]

    def _partition_of(self, candidate: Candidate) -> Partition:
        if candidate not in self._partitions:
            self._partitions[candidate] = self._trials.partition_of(self.board.fits[candidate])
        return self._partitions[candidate]

    def _try(self, partitions: dict[Candidate, list[Partition]], effort: Effort) -> None:
        """Make a short run from each partition that a candidate has not yet seen."""
        plans = []
        for candidate, starts in partitions.items():
            to_beat = -np.inf
            # ICL does not follow the likelihood, so there every trial is seen through.
            if candidate in self.board.scores and self.criterion != "icl":
                to_beat = self.board.fits[candidate].log_likelihood
            plans += self._trials.plan(candidate.structure, candidate.size, starts, effort, to_beat)
        for candidate, run in self._make(plans):
            best = self.board.fits.get(candidate)
            if best is None or self._standing(run) < self._standing(best):
                self._record(candidate, run)

    def _carry_on(self, candidates: list[Candidate], effort: Effort) -> None:
        plans = [self.board.fits[candidate].carried_on(effort) for candidate in candidates]
        for candidate, run in self._make(plans):
            self._record(candidate, run)

    def _make(self, plans: list[RunPlan]) -> Iterator[tuple[Candidate, Run]]:
        """Make runs, holding them to a search's stricter standards."""
        for plan, run in zip(plans, make_runs(self.problem, plans, self._on_sample), strict=True):
            candidate = Candidate(plan.structure, plan.n_components)
            needed = candidate.rows_needed(run.mixture.n_features)
            if run.flaw is None and falls_short(run.support.min(), needed):
                run = run._replace(flaw=Flaw(f"a component has fewer than {needed} distinct rows"))
            yield candidate, run._replace(converged=run.converged and plan.effort.tol <= TOL)

    def _standing(self, run: Run) -> tuple[int, float]:
        """Order a candidate's runs as `Run.rank` does, but sound ones by the criterion."""
        return run.rank() if run.flaw is not None else (0, self._score(run))

    def _score(self, run: Run) -> float:
        return self.criteria(run, (self.criterion,))[self.criterion]

    def _record(self, candidate: Candidate, run: Run) -> None:
        self._partitions.pop(candidate, None)
        if run.flaw is None:
            self.board.enter(candidate, run, self._score(run))
        else:
            self.board.exclude(candidate, run.flaw.reason, run)


def _log_certainty(predictor: Predictor, rows: Chunk) -> float:
    return float(rows.counts @ predictor.log_proba(rows.X).max(1))
