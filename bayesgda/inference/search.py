"""Choose a structure and a number of components, as a race.

Every candidate gets short runs from two starts. Then, round by round, those within reach of the
leader try more: the partitions of their rivals, splits and merges of their neighbours, and fresh
starts. Only the closest are run to full precision.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from bayesgda.core.arrays import Array, take
from bayesgda.core.moments import Moments
from bayesgda.core.structures import Structure
from bayesgda.inference.collapse import Flaw
from bayesgda.inference.dataset import Chunk
from bayesgda.inference.fitting import unique_partitions
from bayesgda.inference.prediction import Predictor
from bayesgda.inference.problem import Problem
from bayesgda.inference.progress import progress_bar
from bayesgda.inference.runs import MAX_ITER, TOL, Fit, Job, run_jobs
from bayesgda.inference.starts import Partitioner, canonical, merges

Candidate = tuple[Structure, int]
CRITERIA = "bic", "aic", "icl"

_SHORT = 12, 1e-4  # the passes and tolerance of a trial
# How many candidates lead each round, and their trials: longer at the end, to cross plateaus.
_ROUNDS = (20, *_SHORT), (10, *_SHORT), (6, 25, 1e-5), (3, 50, 1e-6)


def penalised(criterion: str, log_likelihood: float, n_parameters: int, n: float) -> float:
    """Return ``-2 log L + p log n`` or, for AIC, ``-2 log L + 2 p``."""
    return float(n_parameters * (2 if criterion == "aic" else np.log(n)) - 2 * log_likelihood)


class Search:
    """The best fit found so far for each candidate."""

    def __init__(self, problem: Problem, criterion: str, rng: np.random.Generator) -> None:
        self.problem, self.criterion, self.rng = problem, criterion, rng
        self.fits: dict[Candidate, Fit] = {}
        self.excluded: dict[Candidate, str] = {}
        self._costs: dict[Candidate, float] = {}
        self._seen: dict[Candidate, set[bytes]] = {}
        self._labels: dict[Candidate, Array] = {}
        self._moments: dict[bytes, Moments] = {}
        self._on_sample = True

    def run(self, candidates: list[Candidate]) -> list[Candidate]:
        """Fit the candidates; return the sound ones, best first."""
        sample = self.problem.sample
        for structure, size in candidates:
            if size * least_rows(structure, size, sample.X.shape[1]) > len(sample.X):
                self.excluded[structure, size] = "too few distinct rows for so many parameters"
        live = [candidate for candidate in candidates if candidate not in self.excluded]
        self._partitioner = Partitioner(sample, not all(s.ignores_units for s, _ in candidates))
        with progress_bar(2 + len(_ROUNDS), "Searching", "round") as bar:
            first = {
                size: self._fresh(size, range(2)) for size in sorted({size for _, size in live})
            }
            for i in range(2):
                self._try({candidate: [first[candidate[1]][i]] for candidate in live}, *_SHORT)
            bar.update()
            for round_, (n, max_iter, tol) in enumerate(_ROUNDS):
                leaders = self._contenders(n, live)
                attempts = range(2 + 3 * round_, 5 + 3 * round_)
                sizes = sorted({size for _, size in leaders})
                pools = {k: [*self._borrowed(k), *self._fresh(k, attempts)] for k in sizes}
                self._try({candidate: pools[candidate[1]] for candidate in leaders}, max_iter, tol)
                self._finish(self.ranking()[: n // 2], 1e-6)
                bar.update()
            if self.problem.is_large:
                self._on_sample = False
                self._finish(self.ranking(), 1e-5, _SHORT[0])
            finished: set[Candidate] = set()
            while todo := [c for c in self.ranking()[:3] if c not in finished]:
                self._finish(todo, TOL)
                finished.update(todo)
        for candidate in live:
            if candidate not in self._costs:
                flaw = self.fits[candidate].flaw if candidate in self.fits else None
                self.excluded[candidate] = (
                    flaw.reason if flaw else "no start filled every component"
                )
        return self.ranking()

    def ranking(self) -> list[Candidate]:
        """Return the sound candidates, best first; of equals, the one listed first."""
        return sorted(self._costs, key=lambda candidate: round(self._costs[candidate], 6))

    def criteria(self, fit: Fit, names: tuple[str, ...] = CRITERIA) -> dict[str, float]:
        """Return a fit's information criteria; lower is better."""
        sample, total = self.problem.sample, self.problem.data.total_weight
        n = sample.weights.sum() if self._on_sample else total
        K, d = fit.mixture.means.shape
        n_parameters = fit.structure.n_parameters(K, d, self.problem.df)
        # A sample's likelihood is scaled up, to be weighed against the penalty of the whole.
        value = fit.log_likelihood * total / n
        values = {name: penalised(name, value, n_parameters, total) for name in names}
        if "icl" in names:
            certainty = partial(_log_certainty, Predictor(take(fit.mixture, None)))
            parts = [certainty(sample)] if self._on_sample else self.problem.data.map(certainty)
            values["icl"] -= 2 * sum(parts) * total / n
        return values

    def _contenders(self, n: int, live: list[Candidate]) -> list[Candidate]:
        """Return the `n` leaders, and the first two's neighbours, which a poor start may hide."""
        leaders = self.ranking()[:n] or live
        beside = [(structure, size + step) for structure, size in leaders[:2] for step in (-1, 1)]
        return list(
            dict.fromkeys(leaders + [candidate for candidate in beside if candidate in live])
        )

    def _fresh(self, size: int, attempts: range) -> list[Array]:
        return [canonical(self._partitioner.partition(size, a, "auto", self.rng)) for a in attempts]

    def _borrowed(self, size: int) -> Iterator[Array]:
        """Yield the best rivals' partitions, and the neighbouring sizes' split or merged."""
        ranking = self.ranking()
        for other, n_taken in (size, 3), (size - 1, 1), (size + 1, 1):
            for candidate in [c for c in ranking if c[1] == other][:n_taken]:
                labels = self._partition_of(candidate)
                if other == size:
                    yield labels
                elif other < size:
                    yield from islice(self._partitioner.splits(labels, self.rng), 2)
                else:
                    yield from islice(merges(labels, self.fits[candidate].mixture), 2)

    def _partition_of(self, candidate: Candidate) -> Array:
        if candidate not in self._labels:
            mixture = take(self.fits[candidate].mixture, None)
            self._labels[candidate] = Predictor(mixture).best(self.problem.sample.X)
        return self._labels[candidate]

    def _try(self, partitions: dict[Candidate, list[Array]], max_iter: int, tol: float) -> None:
        """Make a short run from each partition that a candidate has not yet seen."""
        jobs = []
        for (structure, size), options in partitions.items():
            seen, to_beat = self._seen.setdefault((structure, size), set()), -np.inf
            # ICL does not follow the likelihood, so there every trial is seen through.
            if (structure, size) in self._costs and self.criterion != "icl":
                to_beat = self.fits[structure, size].log_likelihood
            for labels in unique_partitions(options, size, seen):
                if (key := labels.tobytes()) not in self._moments:
                    self._moments[key] = self.problem.start(labels, size)
                jobs.append(Job(structure, self._moments[key], max_iter, tol, to_beat))
        for candidate, fit in self._run(jobs):
            old = self.fits.get(candidate)
            if old is None or self._standing(fit) < self._standing(old):
                self._record(candidate, fit)

    def _finish(self, candidates: list[Candidate], tol: float, max_iter: int = MAX_ITER) -> None:
        jobs = [Job(s, self.fits[s, size], max_iter, tol) for s, size in candidates]
        for candidate, fit in self._run(jobs):
            self._record(candidate, fit)

    def _run(self, jobs: list[Job]) -> Iterator[tuple[Candidate, Fit]]:
        for job, fit in zip(jobs, run_jobs(self.problem, jobs, self._on_sample), strict=True):
            least = least_rows(job.structure, *fit.mixture.means.shape)
            if fit.flaw is None and fit.support.min() < least - 0.5:
                fit = fit._replace(flaw=Flaw(f"a component has fewer than {least} distinct rows"))
            converged = fit.converged and job.tol <= TOL
            yield (job.structure, job.n_components), fit._replace(converged=converged)

    def _standing(self, fit: Fit) -> tuple[int, float]:
        if fit.flaw is not None:
            return fit.rank()
        return 0, self.criteria(fit, (self.criterion,))[self.criterion]

    def _record(self, candidate: Candidate, fit: Fit) -> None:
        self.fits[candidate] = fit
        self._labels.pop(candidate, None)
        if fit.flaw is None:
            self._costs[candidate] = self._standing(fit)[1]
        else:
            self._costs.pop(candidate, None)


def _log_certainty(predictor: Predictor, rows: Chunk) -> float:
    values = predictor.log_proba(rows.X).max(1)
    return float(values.sum() if rows.weights is None else rows.weights @ values)


def least_rows(structure: Structure, size: int, n_features: int) -> int:
    """To win, a cluster needs one row more than its parameters do, and never fewer than three."""
    needed = structure.rows_needed(n_features)
    return needed if size == 1 else max(needed + 1, 3)
