"""Make every cell of a search worth publishing, once the race has found the leaders.

Each cell gets the starts of a direct fit. Then, while any improves, cells try what their
neighbours found: the same size under other structures, and one component more or fewer.
"""

from __future__ import annotations

from collections import defaultdict
from itertools import islice

import numpy as np

from bayesgda.backend.progress import progress_bar
from bayesgda.core.m_step import Frame
from bayesgda.mle.multistart import N_INIT, N_INVARIANT, SHORT
from bayesgda.mle.plans import TOL, Effort, Run, RunPlan, distinct_runs, is_same
from bayesgda.mle.starts import Partition, merges
from bayesgda.selection.cells import Candidate, Cells
from bayesgda.selection.race import N_FINISHED

_NEARLY = Effort(max_iter=500, tol=1e-6)  # which settles a ranking
_N_FINALISTS = 3  # of a cell's short runs, in each sweep
_MOST_SWEEPS = 4
_N_RIVALS, _N_SPLITS, _N_MERGES = 4, 3, 3
_WORTH_SHARING = 0.5  # a gain in log-likelihood that may come from another partition
_MOST_WORK = (
    2e8  # multiplications in one pass over every completed cell: about half a minute in all
)
_M_STEP = 10  # its cost, in units of d^3


def complete(cells: Cells, leaders_only: bool) -> set[Candidate]:
    """Search for the maxima of as many cells as is affordable, best first; return those cells."""
    ranked = sorted(cells.live, key=cells.board.cost)
    n_cells = 0 if leaders_only or cells.problem.is_large else _n_affordable(cells, ranked)
    todo = ranked[: max(n_cells, N_FINISHED)]
    cells.trials.forget()  # the race gave up on many starts early
    with progress_bar(2 + _MOST_SWEEPS, "Searching", "round") as bar:
        cells.carry_on([each for each in todo if each in cells.board.scores], _NEARLY)
        starts = {
            size: cells.trials.fresh(size, range(N_INIT))
            + cells.trials.fresh(size, range(N_INVARIANT), "invariant")
            for size in sorted({candidate.size for candidate in todo})
        }
        _contest(cells, {candidate: starts[candidate.size] for candidate in todo})
        bar.update()
        changed = set(cells.board.scores)
        for _ in range(_MOST_SWEEPS):
            changed = _contest(cells, _suggestions(cells, todo, changed))
            bar.update()
        if not cells.problem.is_large:
            cells.carry_on([each for each in todo if each in cells.board.scores], Effort())
            _restore_nesting(cells, todo)
    return set(todo)


def best_nested(cells: Cells, outer: Candidate) -> Run | None:
    """Return the best sound run of a model within `outer`, if it beats that of `outer` itself."""
    if outer not in cells.board.scores:
        return None
    fits = cells.board.fits
    to_pass = fits[outer].secure + TOL * fits[outer].moments.counts.sum()
    better = [
        fits[each]
        for each in cells.board.scores
        if each.is_within(outer) and fits[each].secure > to_pass
    ]
    return max(better, key=lambda run: run.secure, default=None)


def _n_affordable(cells: Cells, ranked: list[Candidate]) -> int:
    """Count the candidates that `_MOST_WORK` allows."""
    (n, d), work = cells.problem.sample.X.shape, []
    for structure, size in ranked:
        work.append(size * (n * d if structure.is_diagonal else (n + _M_STEP * d) * d**2))
    return int(np.searchsorted(np.cumsum(work), _MOST_WORK))


def _contest(cells: Cells, partitions: dict[Candidate, list[Partition]]) -> set[Candidate]:
    """Finish the best of each cell's short runs; return the cells that gain by it."""
    before = {candidate: cells.to_beat(candidate) for candidate in partitions}
    short = defaultdict(list)
    for run in cells.begin(partitions, SHORT, gives_up=False):
        short[Candidate.of(run)].append(run)
    finalists = []
    for candidate, runs in short.items():
        held = cells.board.fits[candidate] if candidate in cells.board.scores else None
        hopeful = [run for run in runs if run.flaw is None or not run.flaw.fatal]
        elsewhere = [run for run in hopeful if held is None or not is_same(run, held)]
        finalists += distinct_runs(sorted(elsewhere, key=cells.standing))[:_N_FINALISTS]
        if held is None:
            cells.offer([run for run in runs if run.flaw is not None])  # for the reason it gives
    cells.offer(cells.extend(finalists, _NEARLY, gives_up=True))
    return {each for each in partitions if cells.to_beat(each) > before[each] + _WORTH_SHARING}


def _suggestions(
    cells: Cells, todo: list[Candidate], changed: set[Candidate]
) -> dict[Candidate, list[Partition]]:
    """Return the partitions that each cell can borrow from neighbours that have `changed`."""
    suggestions = {}
    for candidate in todo:
        structure, size = candidate
        rivals = [each for each in cells.best_of_size(size) if each in changed]
        rivals.sort(key=lambda rival: rival.structure.distance(structure))
        own = [cells.partition_of(rival) for rival in rivals if rival != candidate][:_N_RIVALS]
        if (smaller := Candidate(structure, size - 1)) in changed & cells.board.scores.keys():
            own += cells.splits_of(smaller, _N_SPLITS)
        if (larger := Candidate(structure, size + 1)) in changed & cells.board.scores.keys():
            merged = merges(cells.partition_of(larger), cells.board.fits[larger].mixture)
            own += islice(merged, _N_MERGES)
        suggestions[candidate] = own
    return suggestions


def _restore_nesting(cells: Cells, todo: list[Candidate]) -> None:
    """Start each cell from any simpler structure that has done better, which EM can only raise."""
    for _ in range(_MOST_SWEEPS):
        plans = []
        for candidate in todo:
            inner = best_nested(cells, candidate)
            if inner is not None and Candidate.of(inner).size == candidate.size:
                plans.append(_from_inner(candidate, inner))
        if not plans:
            return
        cells.offer(cells.make(plans))


def _from_inner(candidate: Candidate, inner: Run) -> RunPlan:
    """Plan a run whose first M-step gives back the parameters of a simpler structure."""
    structure, mixture = candidate.structure, inner.mixture
    plan = inner.on_all_rows(Effort())
    axes = None
    if structure.axes == "common":
        axes = inner.structure.orientations(mixture.sigma, mixture.weights)[:1]
    return plan._replace(structure=structure, frame=Frame(mixture.sigma.volumes, axes))
