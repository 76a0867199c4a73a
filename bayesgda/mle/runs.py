"""Make EM runs, many to a call and on every core."""

from __future__ import annotations

import math
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np

from bayesgda.backend.threads import map_threads, n_cores
from bayesgda.backend.trees import take
from bayesgda.core.m_step import Frame, Rule
from bayesgda.core.moments import Moments
from bayesgda.core.rows import Rows
from bayesgda.mle import em
from bayesgda.mle.collapse import COLLAPSE, Flaw
from bayesgda.mle.expectations import Expectations
from bayesgda.mle.plans import Run, RunPlan
from bayesgda.mle.problem import Pass, Problem
from bayesgda.mle.ties import Bound
from bayesgda.mle.verdict import bound_for, judged

BEATEN = Flaw("another start did better")
_FIRST_DF = 10.0  # where an estimate of the degrees of freedom starts: neither extreme
_MOST_RUNS = 16  # to a call, which then costs about as much as its runs
_BATCH_CELLS = 2**15  # numbers in a batch's scatters, past which copying unused runs shows
_BATCH_WORK = 2**21  # scatters' numbers times rows in a batch, which keeps Ctrl-C near


def make_runs(problem: Problem, plans: list[RunPlan], on_sample: bool = False) -> list[Run]:
    """Return the run of each plan, on all the rows or on the problem's sample.

    One that ties bring down is made again with its variances bounded.
    """
    runs, again = _run_all(problem, plans, on_sample), {}
    for place, plan in enumerate(plans):
        run = runs[place]
        is_beaten = run.log_likelihood < plan.to_beat
        if not is_beaten or run.flaw is not None:  # one that collapsed may yet win under a bound
            run = judged(problem, _standing_for_all(problem, run) if on_sample else run)
            if (bound := bound_for(problem, run)) is not None:
                again[place] = plan._replace(bound=bound)
        runs[place] = run._replace(flaw=BEATEN) if is_beaten else run
    if again:
        remade = make_runs(problem, list(again.values()), on_sample)
        for place, run in zip(again, remade, strict=True):
            runs[place] = run
    return runs


def _run_all(problem: Problem, plans: list[RunPlan], on_sample: bool) -> list[Run]:
    source = problem.source(on_sample)
    if callable(source):
        return [_run_distributed(problem, plan, source) for plan in plans]
    batches = _batches(problem, plans)
    run_batch = partial(_run_batch, problem, source, on_sample and problem.is_large)
    runs: dict[int, Run] = {}
    for batch, made in zip(batches, map_threads(run_batch, batches), strict=True):
        runs.update(zip(batch.plans, made, strict=True))
    return [runs[place] for place in range(len(plans))]


class _Batch(NamedTuple):
    """Plans for one call, by their places in the list, and the shape of its program."""

    plans: dict[int, RunPlan]
    n_slots: int
    capacity: int


def _batches(problem: Problem, plans: list[RunPlan]) -> list[_Batch]:
    """Group plans by program, largest first, into enough batches to keep every core busy."""
    programs = defaultdict(list)
    for place, plan in enumerate(plans):
        n_slots = min(
            (n for n in problem.slots if n >= plan.n_components), default=plan.n_components
        )
        programs[n_slots, plan.structure.axes].append((place, plan))
    batches = []
    for (n_slots, _), members in sorted(programs.items(), reverse=True):
        layout = members[0][1].structure.layout
        cells = n_slots * math.prod(layout.shape(problem.data.n_features))
        capacity = min(max(_BATCH_CELLS // cells, 1), _MOST_RUNS)
        affordable = 1 + _BATCH_WORK // (cells * len(problem.sample.X))
        size = min(capacity, affordable, math.ceil(len(plans) / n_cores()))
        n_batches = math.ceil(len(members) / size)
        for i in range(n_batches):
            batches.append(_Batch(dict(members[i::n_batches]), n_slots, capacity))
    return batches


def _run_batch(
    problem: Problem, rows: tuple[Rows, ...], is_sample: bool, batch: _Batch
) -> list[Run]:
    plans, settings = batch.plans.values(), _settings(problem, batch, is_sample)
    results = em.run_batch(rows, settings, np.int64(len(plans)))
    return [_unpadded(plan, results, i) for i, plan in enumerate(plans)]


def _run_distributed(problem: Problem, plan: RunPlan, make_pass: Pass) -> Run:
    batch = _Batch({0: plan}, n_slots=plan.n_components, capacity=1)
    settings = take(_settings(problem, batch, is_sample=False), 0)
    result = em.run_distributed(partial(make_pass, settings.component_class), settings)
    return _unpadded(plan, take(result, None), 0)


def _settings(problem: Problem, batch: _Batch, is_sample: bool) -> em.Settings:
    """Stack plans for one program, repeating the last to fill the batch."""
    plans, capacity = list(batch.plans.values()), batch.capacity
    start, frame = _padded_starts(problem, batch)
    layout, d = plans[0].structure.layout, problem.data.n_features
    pseudo_row, floor = np.zeros((capacity, 1, *layout.shape(d))), np.zeros((capacity, d))
    if problem.pseudo_row is not None:
        pseudo_row[:] = layout.convert(problem.pseudo_row).values
    elif is_sample:  # in which a sound cluster may have too few rows
        variances = np.array([plan.start.within() for plan in plans])
        pseudo_row[: len(plans), 0] = layout.of_diagonal(variances).values
    else:
        floor[:] = problem.floors.conditional
    bound = Bound(least=np.zeros((capacity, d)), ridge=np.zeros((capacity, batch.n_slots, d)))
    for i, plan in enumerate(plans):
        if plan.bound is not None:
            bound.least[i], bound.ridge[i, : plan.n_components] = plan.bound
    flags = np.zeros((capacity, 3), bool)
    flags[: len(plans)] = [Rule.of(plan.structure).flags for plan in plans]
    plans += plans[-1:] * (capacity - len(plans))
    last = np.array([plan.n_components - 1 for plan in plans])
    components = np.minimum(np.arange(batch.n_slots), last[:, None])
    return em.Settings(
        rule=Rule(flags, plans[0].structure.axes),
        start=start,
        frame=frame,
        component_class=problem.component_class(batch.n_slots)[components],
        floor=floor,
        bound=bound,
        pseudo_row=layout(pseudo_row),
        shrinkage=take(problem.shrinkage, components),
        estimates_df=np.full(capacity, problem.df == "auto"),
        max_iter=np.array([plan.effort.max_iter for plan in plans], np.int64),
        tol=np.array([plan.effort.tol for plan in plans], float),
        extrapolate_below=np.array([plan.extrapolate_below for plan in plans], float),
        to_beat=np.array([plan.to_beat for plan in plans], float),
    )


def _padded_starts(problem: Problem, batch: _Batch) -> tuple[Expectations, Frame]:
    """Stack the plans' starts. Spare slots hold empty copies of a start's last component."""
    plans, d = list(batch.plans.values()), problem.data.n_features
    structure, shape = plans[0].structure, (batch.capacity, batch.n_slots)
    counts, masses, volumes = np.zeros((3, *shape))
    means, scatters = np.zeros((*shape, d)), np.zeros((*shape, *structure.layout.shape(d)))
    axes = np.zeros((batch.capacity, 1, d, d)) if structure.axes == "common" else None
    log_df = None
    if problem.df is not None:
        first_df = _FIRST_DF if isinstance(problem.df, str) else problem.df
        log_df = np.full(batch.capacity, np.log(first_df))
    for i, plan in enumerate(plans):
        start, K = plan.start.in_layout(structure.layout), plan.n_components
        frame = plan.frame or Frame.start(structure, start)
        counts[i, :K], masses[i, :K] = start.counts, start.masses
        scatters[i, :K] = start.scatters.values
        means[i, :K], means[i, K:] = start.means, start.means[-1]
        volumes[i, :K], volumes[i, K:] = frame.volumes, frame.volumes[-1]
        if axes is not None:
            axes[i] = frame.axes
        if log_df is not None and plan.log_df is not None:
            log_df[i] = plan.log_df
    moments = Moments(counts, means, structure.layout(scatters), masses)
    return Expectations(moments, log_df), Frame(volumes, axes)


def _unpadded(plan: RunPlan, results: em.Progress, i: int) -> Run:
    """Take run `i` out of a stack of results, without its spare slots."""
    iterate, used = results.iterate, (i, slice(plan.n_components))
    outcome = iterate.log_likelihood, results.n_iter, results.status
    log_likelihood, n_iter, status = take(outcome, i)
    mixture, moments = take((iterate.mixture, iterate.expectations.moments), used)
    log_df, axes = iterate.expectations.log_df, iterate.frame.axes
    return Run(
        structure=plan.structure,
        mixture=mixture,
        log_likelihood=float(log_likelihood),
        n_iter=plan.n_iter + int(n_iter),
        converged=bool(status == em.CONVERGED),
        flaw=COLLAPSE if status == em.COLLAPSED else None,
        support=iterate.support[used],
        moments=moments,
        log_df=None if log_df is None else log_df[i],
        frame=Frame(iterate.frame.volumes[used], None if axes is None else axes[i]),
        bound=plan.bound,
    )


def _standing_for_all(problem: Problem, run: Run) -> Run:
    """Count the rows of the whole table that a run on the sample stands for."""
    if not problem.is_large:
        return run
    return run._replace(support=run.support * problem.data.n_rows / len(problem.sample.X))
