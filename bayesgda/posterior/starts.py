"""Where chains begin, when something is latent: at the maxima that EM finds."""

from __future__ import annotations

import numpy as np

from bayesgda.core.specification import Specification
from bayesgda.mle.leaderboard import Leaderboard, penalised
from bayesgda.mle.multistart import RIVAL_MARGIN, MultiStart
from bayesgda.mle.problem import SLOTS, Problem
from bayesgda.mle.runs import Effort, Run
from bayesgda.mle.trials import Trials
from bayesgda.posterior.pseudo_row import guess_pseudo_row, narrow_pseudo_row
from bayesgda.posterior.target import Start

_ROUGH = Effort(tol=1e-6)  # a chain soon forgets where it began
_N_PARTITIONS = 4  # of different kinds, the tightest of which is a first guess at the pseudo-row
_SIZES = (*range(1, 10), 12, 16, 24, 32)  # tried when the number of components is unknown


def rival_maxima(
    problem: Problem, spec: Specification, rng: np.random.Generator, n_chains: int
) -> list[Run]:
    """Return the best maximum, and any others that are nearly as high."""
    _add_pseudo_row(problem, spec.n_components, rng)
    runs = _search(problem, spec, spec.n_components, rng, n_chains)
    if narrow_pseudo_row(problem, runs[0], _ROUGH):
        runs = _search(problem, spec, spec.n_components, rng, n_chains)
    (soundness, _), least = runs[0].rank(), runs[0].log_likelihood - RIVAL_MARGIN
    return [run for run in runs if run.rank()[0] == soundness and run.log_likelihood > least]


def maxima_of_best_sizes(
    problem: Problem, spec: Specification, rng: np.random.Generator, n_chains: int
) -> list[Run]:
    """Return a maximum for each of the numbers of components, up to `spec`'s, of best BIC."""
    sizes = [size for size in _SIZES if size <= min(spec.n_components, len(problem.sample.X))]
    problem.slots = SLOTS[1:]  # one program serves the first nine
    _add_pseudo_row(problem, sizes[-1], rng)
    runs = _best_sizes(problem, spec, sizes, rng, n_chains)
    if narrow_pseudo_row(problem, runs[0], _ROUGH):
        runs = _best_sizes(problem, spec, sizes, rng, n_chains)
    return runs


def _best_sizes(
    problem: Problem, spec: Specification, sizes: list[int], rng: np.random.Generator, n_chains: int
) -> list[Run]:
    board: Leaderboard[int, Run] = Leaderboard()
    for size in sizes:
        for run in _search(problem, spec, size, rng, n_chains)[:1]:
            n_parameters = spec.structure.n_parameters(size, problem.data.n_features)
            bic = penalised("bic", run.log_likelihood, n_parameters, problem.data.total_weight)
            if run.flaw is None:
                board.enter(size, run, bic)
            else:
                board.exclude(size, run.flaw.reason, run)
    ranking = board.ranking() or [1]
    # Clusters empty far more readily than they form, so no chain starts with fewer than the best.
    return [board.fits[size] for size in ranking if size >= ranking[0]][:n_chains]


def as_start(run: Run, n_components: int) -> Start:
    """Turn a run into a chain's start, with empty components added up to `n_components`."""
    mixture, K = run.mixture.replace(df=None), run.mixture.n_components
    if run.structure.is_shared:
        mixture = mixture.replace(sigma=mixture.sigma.shared())
    places = np.arange(n_components)
    mixture, moments = Start(mixture, run.moments).select(np.minimum(places, K - 1))
    return Start(mixture.replace(weights=mixture.weights * (places < K)), moments)


def _add_pseudo_row(problem: Problem, size: int, rng: np.random.Generator) -> None:
    """Have EM add one row to each component, so that an estimate always exists."""
    partitions = Trials(problem, [], rng).fresh(size, range(_N_PARTITIONS))
    guess_pseudo_row(problem, partitions, size)


def _search(
    problem: Problem, spec: Specification, size: int, rng: np.random.Generator, n_chains: int
) -> list[Run]:
    return MultiStart(problem, spec.structure, size, rng, _ROUGH, n_finalists=n_chains).run()
