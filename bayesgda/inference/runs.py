"""Make EM runs, many to a call and on every core, and judge where they end."""

from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesgda.core.arrays import Array, take
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.core.rows import Rows
from bayesgda.core.structures import Frame, Rule, Structure
from bayesgda.core.threads import map_threads, n_cores
from bayesgda.inference import em
from bayesgda.inference.collapse import Flaw, explain_collapse, find_flaw
from bayesgda.inference.problem import Problem, Visit

TOL, MAX_ITER = 1e-8, 5000
BEATEN = Flaw("another start did better")


class Fit(NamedTuple):
    """Where one EM run stands."""

    structure: Structure
    mixture: Mixture
    log_likelihood: float
    n_iter: int
    converged: bool
    flaw: Flaw | None
    moments: Moments  # expected, under `mixture`
    log_df: Array
    frame: Frame
    support: Array

    def rank(self) -> tuple[int, float]:
        """Order fits best first: sound ones by likelihood, then doubtful, then collapsed."""
        return 0 if self.flaw is None else 1 + self.flaw.fatal, -self.log_likelihood


class Job(NamedTuple):
    """A run to make: from moments, or carrying on from a fit, for at most `max_iter` more passes.

    A `faithful` run extrapolates only near the end, so it finds plain EM's own maximum. With
    ``tol=0`` all steps are plain. A run that falls short of the log-likelihood `to_beat` stops
    early and is marked as `BEATEN`.
    """

    structure: Structure
    start: Moments | Fit
    max_iter: int = MAX_ITER
    tol: float = TOL
    to_beat: float = -np.inf
    frame: Frame | None = None
    faithful: bool = False

    @property
    def moments(self) -> Moments:
        """The input of the first M-step."""
        moments = self.start.moments if isinstance(self.start, Fit) else self.start
        return moments.as_diagonal(self.structure.is_diagonal)

    @property
    def n_components(self) -> int:
        """K."""
        return len(self.start.support if isinstance(self.start, Fit) else self.start.counts)


def run_jobs(problem: Problem, jobs: list[Job], on_sample: bool = False) -> list[Fit]:
    """Return the fit of each job, on all the rows or on the problem's sample."""
    source = problem.source(on_sample)
    if callable(source):
        return [_run_distributed(problem, job, source) for job in jobs]
    batches = _batches(problem, jobs)
    run = partial(_run_batch, problem, source, on_sample and problem.is_large)
    fits: dict[int, Fit] = {}
    for batch, made in zip(batches, map_threads(run, batches), strict=True):
        fits.update(zip(batch.jobs, made, strict=True))
    return [fits[place] for place in range(len(jobs))]


class _Batch(NamedTuple):
    """Jobs for one call, by their places in the list, and the shape of its program."""

    jobs: dict[int, Job]
    n_slots: int
    capacity: int


def _batches(problem: Problem, jobs: list[Job]) -> list[_Batch]:
    """Group jobs by program, largest first."""
    d, programs, batches = problem.data.n_features, defaultdict(list), []
    for place, job in enumerate(jobs):
        n_slots = next((n for n in problem.slots if n >= job.n_components), job.n_components)
        programs[n_slots, job.structure.axes].append((place, job))
    for (n_slots, axes), members in sorted(programs.items(), reverse=True):
        cells = n_slots * d * (1 if axes == "columns" else d)
        capacity = min(max(2**15 // cells, 1), 16)
        # Dear runs go singly, which keeps the cores evenly busy and Ctrl-C near.
        affordable = 1 + 2**21 // (cells * len(problem.sample.X))
        n = -(-len(members) // min(capacity, affordable, -(-len(jobs) // n_cores())))
        batches += [_Batch(dict(members[i::n]), n_slots, capacity) for i in range(n)]
    return batches


def _run_batch(
    problem: Problem, rows: tuple[Rows, ...], is_sample: bool, batch: _Batch
) -> list[Fit]:
    jobs, runs = batch.jobs.values(), _stacked(problem, batch, is_sample)
    outcomes = em.run_batch(rows, runs, np.int64(len(jobs)))
    ridges = runs.settings.ridge if is_sample else [None] * len(jobs)
    return [_judged(problem, job, outcomes, i, ridges[i]) for i, job in enumerate(jobs)]


def _run_distributed(problem: Problem, job: Job, visit: Visit) -> Fit:
    run = take(_stacked(problem, _Batch({0: job}, job.n_components, 1), False), 0)
    outcome = em.run_distributed(partial(visit, run.settings.owners), run)
    return _judged(problem, job, take(outcome, None), 0, None)


def _stacked(problem: Problem, batch: _Batch, is_sample: bool) -> em.Run:
    """Stack jobs for one program. Spare slots hold empty copies of a job's last component."""
    jobs, n_slots, capacity = list(batch.jobs.values()), batch.n_slots, batch.capacity
    d, structure = problem.data.n_features, jobs[0].structure
    counts, masses, volumes = np.zeros((3, capacity, n_slots))
    means, ridges = np.zeros((capacity, n_slots, d)), np.zeros((capacity, d))
    scatters = np.zeros(means.shape if structure.is_diagonal else (*means.shape, d))
    axes = np.zeros((capacity, 1, d, d)) if structure.axes == "common" else None
    df = 10.0 if problem.df == "auto" else problem.df
    log_df = None if df is None else np.full(capacity, np.log(float(df)))
    for i, job in enumerate(jobs):
        start, frame, K = job.moments, job.frame, job.n_components
        if isinstance(job.start, Fit):
            frame = job.start.frame
            if log_df is not None:
                log_df[i] = job.start.log_df
        frame = frame or Frame.start(structure, start)
        counts[i, :K], means[i, :K], scatters[i, :K], masses[i, :K] = start
        volumes[i, :K] = frame.volumes
        means[i, K:], volumes[i, K:] = means[i, K - 1], volumes[i, K - 1]
        if axes is not None:
            axes[i] = frame.axes
        if problem.ridge is not None or is_sample:  # a sound cluster may have few sampled rows
            ridges[i] = start.within() if problem.ridge is None else problem.ridge

    jobs = jobs + jobs[-1:] * (capacity - len(jobs))
    index = np.minimum(np.arange(n_slots), [[job.n_components - 1] for job in jobs])
    floor = problem.floors.conditional * (problem.ridge is None and not is_sample)
    settings = em.Settings(
        problem.owners(n_slots)[index],
        np.tile(floor, (capacity, 1)),
        ridges,
        take(problem.shrinkage, index),
        np.full(capacity, problem.df == "auto"),
        np.array([job.max_iter for job in jobs], np.int64),
        np.array([job.tol for job in jobs], float),
        np.array([job.tol and (1e-6 if job.faithful else np.inf) for job in jobs], float),
        np.array([job.to_beat for job in jobs], float),
    )
    rules = Rule(structure.axes, np.array([job.structure.flags for job in jobs]))
    starts = em.Point(Moments(counts, means, scatters, masses), log_df)
    return em.Run(rules, settings, starts, Frame(volumes, axes))


def _judged(problem: Problem, job: Job, outcomes: tuple, i: int, sample_ridge: Array) -> Fit:
    """Take run `i` out of a stack of outcomes, and find any flaw in it."""
    (mixture, frame, (moments, log_df), values, support), n_iter, status = outcomes
    own, value = (i, slice(job.n_components)), float(values[i])
    df = None if mixture.df is None else mixture.df[own]
    mixture = Mixture.from_factor(mixture.weights[own], mixture.means[own], mixture.factor[own], df)
    moments, support = Moments(*(part[own] for part in moments)), support[own]
    frame = Frame(frame.volumes[own], None if frame.axes is None else frame.axes[i])
    if sample_ridge is not None:
        moments = moments._replace(scatters=moments.scatters + moments.embed(sample_ridge))
        support = support * problem.data.n_rows / len(problem.sample.X)

    flaw = explain_collapse(moments, problem.floors) if status[i] == em.COLLAPSED else None
    if value < job.to_beat:
        flaw = BEATEN
    elif np.isfinite(value):
        credited = support
        if problem.shrinkage is not None:  # which makes up for missing rows
            credited = support + job.structure.rows_needed(mixture.n_features) * (support > 0.5)
        found = find_flaw(job.structure, mixture, credited, problem.floors)
        flaw = found if found and found.fatal else flaw or found
    n_before = job.start.n_iter if isinstance(job.start, Fit) else 0
    progress = value, n_before + int(n_iter[i]), bool(status[i] == em.CONVERGED)
    log_df = None if log_df is None else log_df[i]
    return Fit(job.structure, mixture, *progress, flaw, moments, log_df, frame, support)
