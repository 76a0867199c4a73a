"""Where chains begin, when something is latent: at the maxima that EM finds."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import numpy as np

from bayesgda.core.specification import Specification
from bayesgda.mle.leaderboard import penalised
from bayesgda.mle.multistart import N_INIT, N_INVARIANT, RIVAL_MARGIN, MultiStart
from bayesgda.mle.plans import Effort, Run
from bayesgda.mle.problem import SLOTS, Problem
from bayesgda.mle.trials import Trials
from bayesgda.posterior.pseudo_row import guess_pseudo_row, narrow_pseudo_row
from bayesgda.posterior.rivals import log_mass
from bayesgda.posterior.target import Start
from bayesgda.priors.mixtures import mixture_prior, rounding_scatter
from bayesgda.priors.scales import PriorScales

_ROUGH = Effort(max_iter=500, tol=1e-6)  # a chain soon forgets where it began
_ROUGHER = _ROUGH._replace(max_iter=60)  # for trying sizes, as too large a one converges slowly
_N_PARTITIONS = 4  # of different kinds, the tightest of which is a first guess at the pseudo-row
_N_EXPLORED = 8  # rivals, around each of which more are sought
_SIZES = (*range(1, 10), 12, 16, 24, 32)  # tried when the number of components is unknown


def rival_maxima(
    problem: Problem, spec: Specification, rng: np.random.Generator, n_chains: int
) -> list[Run]:
    """Return the maxima that chains might start from, best first.

    There may be more than `n_chains`. Which of them are rivals depends on the prior, which in
    turn takes its scales from the first.
    """
    _add_pseudo_row(problem, spec.n_components, rng)
    runs = _search(problem, spec, rng, size_is_known=True)
    if narrow_pseudo_row(problem, runs[0], _ROUGH):
        runs = _search(problem, spec, rng, size_is_known=True)
    return runs


def maxima_of_best_sizes(
    problem: Problem, spec: Specification, rng: np.random.Generator, n_chains: int
) -> list[Run]:
    """Return the best maximum with up to `spec`'s components, any rivals, and some larger ones."""
    sizes = [size for size in _SIZES if size <= min(spec.n_components, len(problem.sample.X))]
    problem.slots = SLOTS[1:]  # one program serves the first nine
    _add_pseudo_row(problem, sizes[-1], rng)
    specs = [replace(spec, n_subclasses=(size,)) for size in sizes]
    runs = _best_sizes(problem, specs, rng, n_chains)
    if narrow_pseudo_row(problem, runs[0], _ROUGH):
        runs = _best_sizes(problem, specs, rng, n_chains)
    return runs


def as_start(run: Run, n_components: int) -> Start:
    """Turn a run into a chain's start, with empty components added up to `n_components`."""
    mixture, K = run.mixture.replace(df=None), run.mixture.n_components
    if run.structure.is_shared:
        mixture = mixture.replace(sigma=mixture.sigma.shared())
    places = np.arange(n_components)
    start = Start(mixture, run.moments, run.merit).select(np.minimum(places, K - 1))
    weights = start.mixture.weights * (places < K)
    return start._replace(mixture=start.mixture.replace(weights=weights))


def _best_sizes(
    problem: Problem, specs: list[Specification], rng: np.random.Generator, n_chains: int
) -> list[Run]:
    by_size = [(spec, _search(problem, spec, rng, size_is_known=False)) for spec in specs]
    scored = [
        (_score(problem, spec, False, run), run, place)
        for spec, runs in by_size
        for place, run in enumerate(runs)
        if run.flaw is None
    ]
    if not scored:
        return by_size[0][1][:1]
    scored.sort(key=lambda entry: -entry[0])
    least, best_size = scored[0][0] - RIVAL_MARGIN, scored[0][1].mixture.n_components
    rivals = [run for score, run, _ in scored if score >= least]
    # Scores are rough, and clusters empty far more readily than they form.
    larger = [
        run
        for score, run, place in scored
        if score < least and place == 0 and run.mixture.n_components > best_size
    ]
    return rivals + larger[: max(n_chains - len(rivals), 0)]


def _add_pseudo_row(problem: Problem, size: int, rng: np.random.Generator) -> None:
    """Have EM add one row to each component, so that an estimate always exists."""
    guess_pseudo_row(problem, Trials(problem, [], rng).fresh(size, range(_N_PARTITIONS)), size)


def _search(
    problem: Problem, spec: Specification, rng: np.random.Generator, size_is_known: bool
) -> list[Run]:
    n_invariant = N_INVARIANT if spec.is_mixture and not spec.structure.is_diagonal else 0
    search = MultiStart(
        problem,
        spec.structure,
        spec.n_components,
        rng,
        effort=_ROUGH if size_is_known else _ROUGHER,
        n_finalists=N_INIT + n_invariant,
        n_invariant=n_invariant,
    )
    n_explored = _N_EXPLORED if size_is_known and spec.is_mixture else 0
    return search.maxima(partial(_score, problem, spec, size_is_known), n_explored)


def _score(problem: Problem, spec: Specification, size_is_known: bool, run: Run) -> float:
    """Estimate the log-evidence near a maximum, under the default prior that it would give.

    The likelihood alone favours narrow components on few rows, which hold little of a posterior.
    """
    n, d = problem.data.total_weight, problem.data.n_features
    if not np.isfinite(run.log_likelihood):
        return -np.inf
    if run.flaw or not (spec.is_mixture and spec.structure.is_conjugate):
        return -penalised("bic", run.merit, spec.n_parameters(d), n) / 2
    floor = rounding_scatter(problem.steps, n)
    scales = PriorScales(spec.structure, run.moments, np.ones(d, bool), floor)
    prior = mixture_prior(spec, scales, size_is_known).fill(scales).build(spec, d)
    log_orders = math.lgamma(spec.n_components + 1)  # each order of the components has that mass
    return log_mass(prior.closed_form(), as_start(run, spec.n_components)) + log_orders
