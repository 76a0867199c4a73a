"""A search over mixtures, as a table of every candidate and the fit of the best."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from bayesgda.backend.errors import DegenerateFitError, require_memory
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure, layout_for
from bayesgda.data.training import TrainingData
from bayesgda.fitted.model import FittedModel
from bayesgda.mle.leaderboard import CRITERIA
from bayesgda.mle.mixture import by_falling_weight
from bayesgda.mle.problem import SLOTS, Problem
from bayesgda.selection.cells import Candidate, Cells
from bayesgda.selection.race import finish, race
from bayesgda.selection.table import best_nested, complete

_SLIGHT = 0.5  # a difference in log-likelihood that changes a criterion by 1
# The columns of a candidate that has no fit, in their order.
_EXCLUDED = dict.fromkeys((*CRITERIA, "log_likelihood", "n_parameters"), np.nan) | dict.fromkeys(
    ("converged", "upper_bound", "bounded_variances"), False
)


class SearchResult(NamedTuple):
    """The rows of ``results_``, best first, and the winner."""

    records: list[dict[str, Any]]
    best: FittedModel


def search_mixtures(
    training: TrainingData,
    names: dict[Structure, str],
    sizes: list[int],
    df: float | str | None,
    criterion: str,
    complete_table: bool,
    rng: np.random.Generator,
) -> SearchResult:
    """Fit every structure in `names` at every size."""
    d, layout = training.rows.n_features, layout_for(names)
    require_memory("The covariances", max(sizes), *layout.shape(d))
    listed = [Candidate(structure, size) for size in sizes for structure in names]
    stand_in = {candidate: _stand_in(candidate, names) for candidate in listed}
    problem = Problem(training.rows, layout, df=df, slots=SLOTS, rng=rng)
    cells = race(Cells(problem, list(dict.fromkeys(stand_in.values())), criterion, rng))
    completed = complete(cells, leaders_only=not complete_table)
    ranking, board = finish(cells), cells.board
    if not ranking:
        reasons = "; ".join(sorted(set(board.excluded.values())))
        raise DegenerateFitError(f"Every candidate was excluded: {reasons}.")
    winner = ranking[0]
    fitted = {each: _cell(cells, each, each in completed) for each in ranking}
    for candidate in _misleading(cells, fitted, winner):
        board.exclude(candidate, "it gains only from tied or rounded values")
        del fitted[candidate]

    def record(candidate: Candidate) -> dict[str, Any]:
        return {
            "covariance_type": names[candidate.structure],
            "n_components": candidate.size,
            **_EXCLUDED,
            "n_parameters": candidate.structure.n_parameters(candidate.size, d, df),
            **fitted.get(stand_in[candidate], {}),
            "excluded": board.excluded.get(stand_in[candidate]),
        }

    others = sorted(fitted.keys() - {winner}, key=lambda c: (fitted[c][criterion], listed.index(c)))
    places = {candidate: place for place, candidate in enumerate([winner, *others])}
    listed.sort(key=lambda candidate: places.get(stand_in[candidate], len(places)))
    spec = Specification(winner.structure, (winner.size,), df)
    run = board.fits[winner]._replace(starts=cells.tallies[winner].count(board.fits[winner]))
    estimate = by_falling_weight([run], spec, training.schema)
    best = FittedModel.of_estimate(training.schema, spec, estimate)
    return SearchResult(list(map(record, listed)), best)


def _cell(cells: Cells, candidate: Candidate, was_completed: bool) -> dict[str, Any]:
    """Describe a sound candidate. It can do no worse than a model within it."""
    inner = None if cells.criterion == "icl" else best_nested(cells, candidate)
    run = inner or cells.board.fits[candidate]
    converged = inner is None and run.converged
    is_settled = converged and (
        candidate.size == 1 or (was_completed and cells.tallies[candidate].count(run).n_reached > 1)
    )
    return {
        **cells.criteria(run, candidate=candidate),
        "log_likelihood": run.log_likelihood,
        "converged": converged,
        "upper_bound": not is_settled,
        "bounded_variances": bool(run.is_bounded.any()),
    }


def _misleading(
    cells: Cells, fitted: dict[Candidate, dict[str, Any]], winner: Candidate
) -> list[Candidate]:
    """List fits that seem to beat the winner, or a wider model, only before their charge."""
    misleading, criterion = [], cells.criterion
    for candidate, cell in fitted.items():
        if cells.board.fits[candidate].charge > 0 and candidate != winner:
            wider = [fitted[each] for each in fitted if candidate.is_within(each)]
            excess = max(cell["log_likelihood"] - each["log_likelihood"] for each in wider)
            if cell[criterion] < fitted[winner][criterion] or excess > _SLIGHT:
                misleading.append(candidate)
    return misleading


def _stand_in(candidate: Candidate, listed: Iterable[Structure]) -> Candidate:
    """With one component most structures coincide, so the first of a kind stands for all."""
    if candidate.size > 1:
        return candidate

    def kind(structure: Structure) -> tuple[bool, bool]:
        return structure.shape == "I", structure.is_diagonal

    first = next(structure for structure in listed if kind(structure) == kind(candidate.structure))
    return candidate._replace(structure=first)
