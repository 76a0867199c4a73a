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
from bayesgda.selection.race import Candidate, Race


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
    rng: np.random.Generator,
) -> SearchResult:
    """Race every structure in `names` at every size."""
    d, layout = training.rows.n_features, layout_for(names)
    require_memory("The covariances", max(sizes), *layout.shape(d))
    listed = [Candidate(structure, size) for size in sizes for structure in names]
    stand_in = {candidate: _stand_in(candidate, names) for candidate in listed}
    problem = Problem(training.rows, layout, df=df, slots=SLOTS)
    race = Race(problem, list(dict.fromkeys(stand_in.values())), criterion, rng)
    ranking, board = race.run(), race.board
    if not ranking:
        reasons = "; ".join(sorted(set(board.excluded.values())))
        raise DegenerateFitError(f"Every candidate was excluded: {reasons}.")

    def record(candidate: Candidate) -> dict[str, Any]:
        reason = board.excluded.get(stand_in[candidate])
        run = None if reason else board.fits[stand_in[candidate]]
        return {
            "covariance_type": names[candidate.structure],
            "n_components": candidate.size,
            **(dict.fromkeys(CRITERIA, np.nan) if run is None else race.criteria(run)),
            "log_likelihood": np.nan if run is None else run.log_likelihood,
            "n_parameters": candidate.structure.n_parameters(candidate.size, d, df),
            "converged": run is not None and run.converged,
            "excluded": reason,
        }

    places = {candidate: place for place, candidate in enumerate(ranking)}
    listed.sort(key=lambda candidate: places.get(stand_in[candidate], len(ranking)))
    winner = ranking[0]
    spec = Specification(winner.structure, (winner.size,), df)
    estimate = by_falling_weight([board.fits[winner]], spec, training.schema)
    best = FittedModel.of_estimate(training.schema, spec, estimate)
    return SearchResult(list(map(record, listed)), best)


def _stand_in(candidate: Candidate, listed: Iterable[Structure]) -> Candidate:
    """With one component most structures coincide, so the first of a kind stands for all."""
    if candidate.size > 1:
        return candidate

    def kind(structure: Structure) -> tuple[bool, bool]:
        return structure.shape == "I", structure.is_diagonal

    first = next(structure for structure in listed if kind(structure) == kind(candidate.structure))
    return candidate._replace(structure=first)
