"""Maximum likelihood with anything latent: many short EM runs, then the best ones to the end."""

from collections.abc import Iterable

import numpy as np

from bayesgda.core.arrays import Array
from bayesgda.core.structures import Structure
from bayesgda.inference.problem import Problem
from bayesgda.inference.runs import MAX_ITER, TOL, Fit, Job, run_jobs

SHORT_TOL, SHORT_ITER = 1e-4, 20
_FINALISTS = 3


def unique_partitions(partitions: Iterable[Array], size: int, seen: set[bytes]) -> list[Array]:
    """Keep the partitions that use all `size` groups and are not in `seen`, and add them to it."""
    fresh = []
    for labels in partitions:
        key = labels.tobytes()
        if key not in seen and np.bincount(labels + 1, minlength=size + 1)[1:].all():
            seen.add(key)
            fresh.append(labels)
    return fresh


def explore(
    problem: Problem,
    structure: Structure,
    n_components: int,
    rng: np.random.Generator,
    *,
    n_init: int = 10,
    method: str = "auto",
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    n_finalists: int = _FINALISTS,
) -> list[Fit]:
    """Return finished runs, best first. More starts are tried while all of them collapse."""
    partition, seen = problem.partitioner(not structure.ignores_units), set[bytes]()
    short = min(SHORT_ITER, max_iter), tol and max(tol, SHORT_TOL)
    stop = tol and max(tol, 1e-6) if problem.is_large else tol
    finished: list[Fit] = []

    def finish(fits: list[Fit]) -> list[Fit]:
        jobs = [Job(structure, f, max_iter - f.n_iter, stop) for f in fits if f.n_iter < max_iter]
        spent = [f for f in fits if f.n_iter >= max_iter]
        spent = [f._replace(converged=f.converged and tol >= SHORT_TOL) for f in spent]
        return run_jobs(problem, jobs, on_sample=True) + spent

    for attempts in range(n_init), range(n_init, n_init + 10), range(n_init + 10, n_init + 40):
        partitions = (partition(n_components, attempt, method, rng) for attempt in attempts)
        starts = unique_partitions(partitions, n_components, seen)
        jobs = [Job(structure, problem.start(labels, n_components), *short) for labels in starts]
        runs = run_jobs(problem, jobs, on_sample=True)
        runs = _distinct(sorted(runs, key=Fit.rank))
        while runs and not any(fit.flaw is None for fit in finished):
            batch, runs = runs[:n_finalists], runs[n_finalists:]
            finished += finish(batch)
        if any(fit.flaw is None for fit in finished):
            break
    finished.sort(key=Fit.rank)
    if not problem.is_large:
        return finished
    # A component that is thin in the sample may be sound in the whole.
    finals = []
    for fit in finished[:_FINALISTS]:
        finals += run_jobs(problem, [Job(structure, fit._replace(n_iter=0), max_iter, tol)])
        if finals[-1].flaw is None:
            break
    return sorted(finals, key=Fit.rank)


def _distinct(runs: list[Fit]) -> list[Fit]:
    """Drop runs that have joined a better one, so that the finalists differ."""
    kept: list[Fit] = []
    for fit in runs:
        counts = np.sort(fit.moments.counts)
        if not any(
            abs(fit.log_likelihood - other.log_likelihood) < 1e-4 * counts.sum()
            and np.abs(counts - np.sort(other.moments.counts)).max() < 2e-3 * counts.sum()
            for other in kept
        ):
            kept.append(fit)
    return kept
