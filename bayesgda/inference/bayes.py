"""Set a Bayesian fit up: first estimates by EM, the prior they suggest, and the evidence."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from bayesgda.core.arrays import Array, require_memory, take
from bayesgda.core.moments import Moments
from bayesgda.core.structures import Structure
from bayesgda.inference import learned
from bayesgda.inference.conjugate import Conjugate
from bayesgda.inference.context import Context
from bayesgda.inference.dataset import Chunk, Dataset
from bayesgda.inference.fitting import RIVAL_MARGIN, Explorer
from bayesgda.inference.posterior import Posterior
from bayesgda.inference.priors import (
    HierarchicalPrior,
    LearnedPrior,
    NormalInverseWishart,
    StructuredPrior,
    UserPrior,
)
from bayesgda.inference.problem import SLOTS, Problem, slots_for
from bayesgda.inference.runs import Fit
from bayesgda.inference.sampling import Plan, infer, is_exchangeable
from bayesgda.inference.supervised import maximise
from bayesgda.inference.target import Prior, Start, Target

_SCORED_ROWS = 1000  # rows on which the learned prior's candidates are compared
_MAX_REPEATS = 2_000_000


@dataclass(frozen=True)
class Model:
    """Everything about a Bayesian model but its prior.

    `n_subclasses` (classes,) is None without labels. With `log_size_prior`, `n_components` is the
    largest number allowed. `kept` marks the user's columns that are modelled.
    """

    structure: Structure
    n_components: int
    kept: Array
    n_subclasses: Array = None
    df: float | str | None = None
    log_size_prior: Array = None

    @property
    def is_plain_classifier(self) -> bool:
        """Whether each class is one component."""
        return self.n_subclasses is not None and len(self.n_subclasses) == self.n_components

    def context(self, moments: Moments, floor: Array = 0.0) -> Context:
        """Return what default priors are derived from."""
        floor = floor * np.ones(moments.means.shape[1])
        return Context(self.structure, moments, self.n_components, self.kept, floor)


class ChosenPrior(NamedTuple):
    """A prior as the user sees it, and as the weighted candidates that the samplers take."""

    public: Any
    candidates: list[Prior]
    shares: Array


def choose_prior(prior: Any, model: Model, context: Context, rows: Chunk | None) -> ChosenPrior:
    """Fill in the user's prior, or the default. `rows` are needed only to learn one."""
    structure, (K, d) = model.structure, (model.n_components, len(context.floor))
    if prior is None and not model.is_plain_classifier and model.log_size_prior is None:
        prior = _mixture_default(model, context)
    if prior is None and structure.is_conjugate:
        prior = NormalInverseWishart()
        if model.is_plain_classifier and (not structure.is_diagonal or d == 1) and rows is not None:
            prior = _learn(rows, context)
    prior = StructuredPrior() if prior is None else prior
    if isinstance(prior, LearnedPrior):
        if not model.is_plain_classifier or prior.candidates[0].mean.shape != (K, d):
            raise ValueError("This LearnedPrior was learned for other classes or features.")
        candidates = prior.candidates
        if structure.is_diagonal and d > 1:
            raise ValueError(f"A LearnedPrior is for EEE or VVV, not {structure.code}.")
        if structure.is_diagonal:
            candidates = [replace(c, scale=c.scale[..., 0], form="scalar") for c in candidates]
        return ChosenPrior(prior, candidates, prior.recipe.weights)
    if isinstance(prior, NormalInverseWishart | StructuredPrior | HierarchicalPrior):
        filled = prior.fill(context)
        return ChosenPrior(filled, [filled.build(context)], np.ones(1))
    prior = UserPrior(prior, K, d) if callable(prior) else prior
    if not isinstance(prior, UserPrior):
        raise ValueError(
            "prior must be None, a NormalInverseWishart, StructuredPrior or HierarchicalPrior, or a"
            f" NumPyro function; got {prior!r}."
        )
    return ChosenPrior(prior, [prior], np.ones(1))


def _mixture_default(model: Model, context: Context) -> Any:
    """For a given number of components, of which a vaguer prior would leave real ones empty."""
    strength = 0.2 * float((context.variances / context.moments.overall()[1]).min())
    family = NormalInverseWishart if model.structure.is_conjugate else StructuredPrior
    return family(mean_strength=strength, concentration=2.0)


def _learn(rows: Chunk, context: Context) -> LearnedPrior:
    moments = scored = context.moments.as_diagonal(False)
    is_latent = rows.labels.min() < 0 or np.isnan(rows.X).any()
    if is_latent or not np.array_equal(moments.masses, moments.counts):
        # Candidates are compared on the labelled rows, and then built from what EM expects of all.
        rows = rows.select(rows.labels >= 0)
        rows = rows._replace(X=np.where(np.isnan(rows.X), moments.means[rows.labels], rows.X))
        scored = rows.moments(rows.labels, len(moments.counts))
    weights = np.ones(len(rows.X)) if rows.weights is None else rows.weights
    variances = context._replace(moments=scored).variances
    shared = context.structure.is_shared
    recipe = learned.learn(rows.X, rows.labels, weights, scored, variances, shared=shared)
    return LearnedPrior(recipe, recipe.priors(moments, context.variances))


def scored_rows(data: Dataset) -> Chunk:
    """Return the rows to learn a prior on: all, or a sample that ignores their order if it can."""
    if data.n_rows > 20 * _SCORED_ROWS or data.n_rows <= _SCORED_ROWS:
        return data.sample(_SCORED_ROWS)
    return Dataset(*data.load().distinct()).sample(_SCORED_ROWS)


def fit_moments(
    model: Model, moments: Moments, prior: Any, plan: Plan, rows: Chunk | None
) -> tuple[ChosenPrior, Posterior]:
    """Fit a classifier to complete, labelled, Gaussian rows, of which only `moments` matter."""
    context = model.context(moments)
    chosen = choose_prior(prior, model, context, rows)
    first = chosen.candidates[0]
    plan = plan._replace(method=_choose_method(plan.method, first, None))
    starts = []
    if plan.method != "exact":
        ridge = moments.embed(context.variances)
        steadied = moments._replace(counts=moments.counts + 1, scatters=moments.scatters + ridge)
        estimate = maximise(model.structure, steadied.as_diagonal(model.structure.is_diagonal))
        starts = [Start(estimate.mixture, moments)]
    target = Target(first, moments, np.arange(model.n_components))
    return chosen, infer(target, chosen.candidates, chosen.shares, starts, plan)


def fit_rows(model: Model, data: Dataset, prior: Any, plan: Plan) -> tuple[ChosenPrior, Posterior]:
    """Fit a model with unknown labels, missing cells or Student-t components."""
    require_memory("Sampling keeps the rows in memory, and they", data.n_rows, data.n_features)
    problem, fits = _first_fits(model, data, np.random.default_rng([plan.seed, 1]), plan.n_chains)
    # With this much scatter in the prior, a spike on a quarter of the rows is as wide as rounding.
    floor = 0.0 if model.is_plain_classifier else data.total_weight * problem.steps**2 / 48
    context = model.context(fits[0].moments, floor)
    if not model.is_plain_classifier and (prior is None or isinstance(prior, StructuredPrior)):
        conjugate = prior is None and model.structure.is_conjugate
        context = context if conjugate else context._replace(floor=floor + context.variances / 4)
    may_learn = prior is None and model.is_plain_classifier
    chosen = choose_prior(prior, model, context, scored_rows(data) if may_learn else None)
    first = chosen.candidates[0]

    rows = data.load() if problem.is_large else problem.sample
    weights = np.ones(1) if rows.weights is None else rows.weights
    is_whole = (weights == weights.round()).all() and weights.sum() <= _MAX_REPEATS + len(rows.X)
    plan = plan._replace(method=_choose_method(plan.method, first, bool(is_whole)))
    if model.log_size_prior is not None:
        if plan.method != "gibbs":
            raise ValueError(
                "An unknown number of components needs the Gibbs sampler, so a built-in prior and"
                " whole-number sample_weight."
            )
        if not is_exchangeable(first):
            raise ValueError("An unknown number of components needs one prior for them all.")
    if plan.method == "gibbs" and rows.weights is not None:  # each repeat has a label of its own
        rows = rows.select(np.repeat(np.arange(len(rows.X)), weights.astype(int)))
        rows = rows._replace(weights=None)
    target = Target(
        first,
        problem.pack(rows),
        problem.owners(model.n_components),
        None if model.df is None else np.float64(fits[0].mixture.df[0]),
        model.log_size_prior,
        model.df == "auto",
    )
    starts = [_as_start(fit, first, model) for fit in fits]
    return chosen, infer(target, chosen.candidates, chosen.shares, starts, plan)


def _choose_method(asked: str, prior: Prior, has_whole_weights: bool | None) -> str:
    """Return the cheapest right method; `has_whole_weights` is None if nothing is latent."""
    obstacles = {"exact": "", "gibbs": "", "nuts": ""}
    if has_whole_weights is not None:
        obstacles["exact"] = "unknown labels, missing cells or Student-t components"
    elif not isinstance(prior, Conjugate):
        obstacles["exact"] = "this prior or covariance structure, which is not conjugate"
    if isinstance(prior, UserPrior):
        obstacles["gibbs"] = "a prior written as a function"
    elif has_whole_weights is not None and not has_whole_weights:
        obstacles["gibbs"] = "sample_weight that is fractional or adds up to millions"
    if asked == "auto":
        return next(method for method, obstacle in obstacles.items() if not obstacle)
    if obstacles[asked]:
        raise ValueError(f"inference={asked!r} cannot handle {obstacles[asked]}; use 'auto'.")
    return asked


def _first_fits(
    model: Model, data: Dataset, rng: np.random.Generator, n_chains: int
) -> tuple[Problem, list[Fit]]:
    """Run EM with one pseudo-row in each component, so that an estimate always exists."""
    structure, sizes = model.structure, [model.n_components]
    problem = Problem(data, structure.is_diagonal, model.n_subclasses, model.df)
    if model.log_size_prior is not None:
        most = min(model.n_components, len(problem.sample.X))
        sizes = [size for size in (*range(1, 10), 12, 16, 24, 32) if size <= most]
        problem.slots = SLOTS[1:]
    elif not model.is_plain_classifier:
        problem.slots = slots_for(data)
    partition = problem.partitioner(False)
    trials = [partition(sizes[-1], attempt, "auto", rng) for attempt in range(4)]
    spreads = [model.context(problem.sample.moments(t, sizes[-1], True)).variances for t in trials]
    problem.ridge = np.maximum(np.min(spreads, axis=0), problem.floors.marginal)
    by_size = [
        Explorer(problem, structure, size, rng, tol=1e-6, n_finalists=n_chains).run()
        for size in sizes
    ]
    if model.log_size_prior is None:
        best = by_size[0][0]
        margin = best.log_likelihood - RIVAL_MARGIN
        return problem, [
            f for f in by_size[0] if f.rank()[0] == best.rank()[0] and f.log_likelihood > margin
        ]

    def cost(fit: Fit) -> tuple[int, float]:
        n_parameters = structure.n_parameters(fit.mixture.n_components, data.n_features)
        return fit.rank()[0], n_parameters * np.log(data.total_weight) - 2 * fit.log_likelihood

    ranked = sorted((fits[0] for fits in by_size if fits), key=cost)
    # Clusters empty far more readily than they form, so no chain starts with fewer than the best.
    least = ranked[0].mixture.n_components
    usable = [fit for fit in ranked if fit.mixture.n_components >= least and fit.flaw is None]
    return problem, usable[:n_chains] or ranked[:1]


def _as_start(fit: Fit, prior: Prior, model: Model) -> Start:
    mixture, K = fit.mixture.replace(df=None), fit.mixture.n_components
    order = np.minimum(np.arange(model.n_components), K - 1)
    centres = getattr(getattr(prior, "base", prior), "mean", None)
    if model.n_subclasses is None and centres is not None and np.ptp(centres, axis=0).any():
        from scipy.optimize import linear_sum_assignment

        # The prior names the components, so each must start in the cluster meant for it.
        order = linear_sum_assignment(mixture.density().score(centres.T).distances.T)[1]
    mixture, moments = take((mixture, fit.moments), order)
    mixture = mixture.replace(weights=mixture.weights * (np.arange(len(order)) < K))
    return Start(mixture, moments)
