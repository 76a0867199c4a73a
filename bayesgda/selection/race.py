"""Find the best of many mixtures quickly, as a race.

Every candidate gets short runs from two starts. Then, round by round, those within reach of the
leader try more: the partitions of their rivals, splits of their smaller neighbours, and fresh
starts. Only the closest are run to full precision.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from bayesgda.mle.plans import Effort
from bayesgda.mle.rare import RareRows
from bayesgda.mle.starts import Partition
from bayesgda.selection.cells import Candidate, Cells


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
N_FINISHED = 3  # candidates that are run to full precision


def race(cells: Cells) -> Cells:
    """Run the rounds on the sample. If that lacks rare rows, return new cells that have them."""
    _first_round(cells)
    problem, leaders = cells.problem, cells.board.ranking()
    if problem.is_large and leaders:
        rare = RareRows.find(problem, cells.board.fits[leaders[0]].mixture)
        if rare is not None:
            cells = Cells(rare.problem, cells.candidates, cells.criterion, cells.rng)
            _first_round(cells)
            starts = {size: rare.starts(size, cells.rng) for size in _sizes(cells.live)}
            _try(cells, cells.live, starts, _SHORT)
    for number, round_ in enumerate(_ROUNDS):
        first = _FIRST_STARTS + _STARTS_A_ROUND * number
        _next_round(cells, round_, attempts=range(first, first + _STARTS_A_ROUND))
    return cells


def finish(cells: Cells) -> list[Candidate]:
    """Run the leaders to full precision on all rows; return the sound candidates, best first."""
    if cells.problem.is_large:
        cells.move_to_all_rows(_ON_ALL_ROWS)
    finished: list[Candidate] = []
    while todo := [c for c in cells.board.ranking()[:N_FINISHED] if c not in finished]:
        cells.carry_on([c for c in todo if not cells.board.fits[c].converged], Effort())
        finished += todo
    for candidate in cells.live:
        if candidate not in cells.board:
            cells.board.exclude(candidate, "no start filled every component")
    return cells.board.ranking()


def _first_round(cells: Cells) -> None:
    for attempt in range(_FIRST_STARTS):  # in turn, so that the second has the first to beat
        attempts = range(attempt, attempt + 1)
        starts = {size: cells.trials.fresh(size, attempts) for size in _sizes(cells.live)}
        _try(cells, cells.live, starts, _SHORT)


def _next_round(cells: Cells, round_: _Round, attempts: range) -> None:
    leaders = _contenders(cells, round_.n_leaders)
    starts = {
        size: [*_borrowed(cells, size), *cells.trials.fresh(size, attempts)]
        for size in _sizes(leaders)
    }
    _try(cells, leaders, starts, round_.trial)
    cells.carry_on(cells.board.ranking()[: round_.n_leaders // 2], _BETWEEN_ROUNDS)


def _contenders(cells: Cells, n_leaders: int) -> list[Candidate]:
    contenders = cells.board.ranking()[:n_leaders] or list(cells.live)
    for leader in contenders[:_N_FRONT_RUNNERS]:
        for size in leader.size - 1, leader.size + 1:
            neighbour = leader._replace(size=size)
            if neighbour in cells.live and neighbour not in contenders:
                contenders.append(neighbour)
    return contenders


def _borrowed(cells: Cells, size: int) -> Iterator[Partition]:
    """Yield the best rivals' partitions, and splits of the best that is one smaller."""
    for rival in cells.best_of_size(size)[:_N_RIVALS]:
        yield cells.partition_of(rival)
    for smaller in cells.best_of_size(size - 1)[:1]:
        yield from cells.splits_of(smaller, _N_SPLITS)


def _try(
    cells: Cells, candidates: list[Candidate], by_size: dict[int, list[Partition]], effort: Effort
) -> None:
    partitions = {candidate: by_size[candidate.size] for candidate in candidates}
    cells.offer(cells.begin(partitions, effort, gives_up=True))


def _sizes(candidates: list[Candidate]) -> list[int]:
    return sorted({candidate.size for candidate in candidates})
