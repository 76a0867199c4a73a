"""The cells of a search over mixtures: each candidate's best run so far, and ways to better it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from bayesgda.core.prediction import Predictor
from bayesgda.core.structures import Structure
from bayesgda.data.chunk import Chunk
from bayesgda.mle.collapse import Flaw
from bayesgda.mle.enough_rows import RowsNeeded, falls_short
from bayesgda.mle.leaderboard import CRITERIA, Leaderboard, penalised
from bayesgda.mle.plans import TOL, Effort, Run, RunPlan
from bayesgda.mle.problem import Problem
from bayesgda.mle.runs import make_runs
from bayesgda.mle.starts import Partition
from bayesgda.mle.tally import Tally
from bayesgda.mle.trials import Trials


class Candidate(NamedTuple):
    """A structure and a number of components."""

    structure: Structure
    size: int

    @classmethod
    def of(cls, run: Run) -> Candidate:
        """Return the model of a run."""
        return cls(run.structure, run.mixture.n_components)

    def is_within(self, other: Candidate) -> bool:
        """Whether every mixture of this kind is also one of the other's."""
        return self.size <= other.size and self.structure.is_within(other.structure)

    def rows_needed(self, n_features: int) -> int:
        """Return the distinct rows that each of its components needs in order to win."""
        needed = RowsNeeded.of(self.structure, n_features)
        return needed.to_estimate if self.size == 1 else needed.to_win


class Cells:
    """The best run found so far for each candidate, in `board`.

    Attributes
    ----------
    live
        The candidates for which there are rows enough.
    on_sample
        Whether runs are still made on the problem's sample.
    """

    def __init__(
        self,
        problem: Problem,
        candidates: list[Candidate],
        criterion: str,
        rng: np.random.Generator,
    ) -> None:
        self.problem, self.criterion, self.rng = problem, criterion, rng
        self.candidates, self.on_sample = candidates, True
        self.board: Leaderboard[Candidate, Run] = Leaderboard()
        self.trials = Trials(problem, [candidate.structure for candidate in candidates], rng)
        self.tallies: dict[Candidate, Tally] = defaultdict(Tally)
        self._partitions: dict[Candidate, Partition] = {}
        self.live = []
        n, d = problem.sample.X.shape
        n_rows = problem.sample.counts.sum() / problem.recording.unit  # copies may be a cluster
        for candidate in candidates:
            if candidate.size > n or candidate.size * candidate.rows_needed(d) > max(n, n_rows):
                self.board.exclude(candidate, "too few distinct rows for so many parameters")
            else:
                self.live.append(candidate)

    def criteria(
        self, run: Run, names: tuple[str, ...] = CRITERIA, candidate: Candidate | None = None
    ) -> dict[str, float]:
        """Return a run's information criteria, as a fit of its own model or of a wider one."""
        structure, size = candidate or Candidate.of(run)
        n_parameters = structure.n_parameters(size, run.mixture.n_features, self.problem.df)
        scale, total = self._scale, self.problem.data.total_weight
        values = {
            name: penalised(name, scale * run.log_likelihood, n_parameters, total) for name in names
        }
        if "icl" in names:
            certainty, sample = partial(_log_certainty, Predictor(run.mixture)), self.problem.sample
            parts = [certainty(sample)] if self.on_sample else self.problem.data.map(certainty)
            values["icl"] -= 2 * scale * sum(parts)
        return values

    @property
    def _scale(self) -> float:
        """What makes a sample's likelihood fit to be weighed against the penalty of the whole."""
        if not self.on_sample:
            return 1.0
        return self.problem.data.total_weight / float(self.problem.sample.counts.sum())

    # Partitions that the fits suggest

    def best_of_size(self, size: int) -> list[Candidate]:
        """Return the sound candidates with so many components, best first."""
        sized = [candidate for candidate in self.board.scores if candidate.size == size]
        return sorted(sized, key=self.board.cost)

    def partition_of(self, candidate: Candidate) -> Partition:
        """Give each row to its most probable component under a candidate's fit."""
        if candidate not in self._partitions:
            self._partitions[candidate] = self.trials.partition_of(self.board.fits[candidate])
        return self._partitions[candidate]

    def splits_of(self, candidate: Candidate, n: int) -> Iterator[Partition]:
        """Yield up to `n` partitions with one of a fit's groups divided."""
        return islice(self.trials.splits(self.partition_of(candidate)), n)

    # Runs

    def begin(
        self, partitions: dict[Candidate, list[Partition]], effort: Effort, gives_up: bool
    ) -> list[Run]:
        """Make a run from each partition that a candidate has not yet seen."""
        plans: list[RunPlan] = []
        for candidate, starts in partitions.items():
            to_beat = self.to_beat(candidate) if gives_up else -np.inf
            plans += self.trials.plan(*candidate, starts, effort, to_beat).values()
        runs = self.make(plans)
        for run in runs:
            self.tallies[Candidate.of(run)].starts.append(run)
        return runs

    def to_beat(self, candidate: Candidate) -> float:
        """Return the log-likelihood under which a run is of no use to a candidate."""
        # ICL does not follow the likelihood, so there every trial is seen through.
        if candidate not in self.board.scores or self.criterion == "icl":
            return -np.inf
        return self.board.fits[candidate].secure

    def extend(self, runs: list[Run], effort: Effort, gives_up: bool = False) -> list[Run]:
        """Carry runs on."""
        plans = [
            run.carried_on(effort, self.to_beat(Candidate.of(run)) if gives_up else -np.inf)
            for run in runs
        ]
        ends = self.make(plans)
        for run, end in zip(runs, ends, strict=True):
            self.tallies[Candidate.of(run)].steps.append((run, end))
        return ends

    def carry_on(self, candidates: list[Candidate], effort: Effort) -> None:
        """Carry the candidates' best runs on, whatever comes of them."""
        for run in self.extend([self.board.fits[candidate] for candidate in candidates], effort):
            self._record(run)

    def move_to_all_rows(self, effort: Effort) -> None:
        """Carry every sound run over from the sample."""
        runs, self.on_sample = [self.board.fits[each] for each in self.board.ranking()], False
        for run, end in zip(
            runs, self.make([run.on_all_rows(effort) for run in runs]), strict=True
        ):
            self.tallies[Candidate.of(run)].steps.append((run, end))
            self._record(end)

    def make(self, plans: list[RunPlan]) -> list[Run]:
        """Make runs, holding them to a search's stricter standards."""
        runs = []
        for plan, run in zip(plans, make_runs(self.problem, plans, self.on_sample), strict=True):
            needed = Candidate.of(run).rows_needed(run.mixture.n_features)
            if run.flaw is None and falls_short(run.support.min(), needed):
                run = run._replace(flaw=Flaw(f"a component has fewer than {needed} distinct rows"))
            runs.append(run._replace(converged=run.converged and plan.effort.tol <= TOL))
        return runs

    def offer(self, runs: list[Run]) -> None:
        """Keep each run that is the best that its candidate has had."""
        for run in runs:
            best = self.board.fits.get(Candidate.of(run))
            if best is None or self.standing(run) < self.standing(best):
                self._record(run)

    def standing(self, run: Run) -> tuple[int, float]:
        """Order a candidate's runs as `Run.rank` does, but sound ones by the criterion."""
        if run.flaw is not None or self.criterion != "icl":
            return run.rank()
        return 0, self._score(run)

    def _score(self, run: Run) -> float:
        charge = 2 * self._scale * (run.log_likelihood - run.secure)
        return self.criteria(run, (self.criterion,))[self.criterion] + charge

    def _record(self, run: Run) -> None:
        candidate = Candidate.of(run)
        self._partitions.pop(candidate, None)
        if run.flaw is None:
            self.board.enter(candidate, run, self._score(run))
        else:
            self.board.exclude(candidate, run.flaw.reason, run)


def _log_certainty(predictor: Predictor, rows: Chunk) -> float:
    return float(rows.counts @ predictor.log_proba(rows.X).max(1))
