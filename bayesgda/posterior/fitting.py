"""A Bayesian fit from start to end: first estimates, the prior, the method, and the posterior."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from jaxtyping import Bool, Float

from bayesgda.backend.arrays import Array
from bayesgda.backend.errors import require_memory
from bayesgda.backend.trees import merge_axes
from bayesgda.core.moments import Moments
from bayesgda.core.scatter import Scatter
from bayesgda.core.specification import Specification
from bayesgda.core.structures import Structure
from bayesgda.data.chunk import Chunk
from bayesgda.data.training import TrainingData
from bayesgda.mle.labelled import maximise
from bayesgda.mle.problem import Problem
from bayesgda.posterior import host_gibbs
from bayesgda.posterior.diagnostics import diagnose
from bayesgda.posterior.exact import ConjugateMixture, group_by_sharing
from bayesgda.posterior.posterior import N_AVERAGED, Posterior
from bayesgda.posterior.sampling import SamplerSettings, sample_posterior
from bayesgda.posterior.starts import as_start, maxima_of_best_sizes, rival_maxima
from bayesgda.posterior.target import Start, Target
from bayesgda.priors import defaults, mixtures
from bayesgda.priors.protocol import Prior, PriorModel
from bayesgda.priors.scales import PriorScales

_MOST_REPEATS = 2_000_000  # rows that whole weights may add, each with a label for Gibbs to draw


def scatters_needed(spec: Specification, prior: Prior | None) -> tuple[type[Scatter], bool]:
    """Return the layout of the moments that a fit needs, and whether they may be pooled."""
    structure = _starting_structure(spec, prior)
    may_pool = prior is None or not prior.sets_covariances
    return structure.layout, structure.is_pooled and may_pool


def fit_moments(
    moments: Moments,
    is_kept: Bool[Array, " columns"],
    spec: Specification,
    prior: Prior | None,
    settings: SamplerSettings,
    *,
    needs_draws: bool,
) -> Posterior:
    """Fit a classifier to complete, labelled, Gaussian rows, of which only `moments` matter.

    Unless the predictions `needs_draws`, those of the default prior wait until they are asked for.
    """
    moments = moments.in_layout(*scatters_needed(spec, prior))
    scales = PriorScales(spec.structure, moments, is_kept)
    default = defaults.classifier_prior(scales, must_be_conjugate=settings.method == "exact")
    posterior = _blank_posterior(spec, prior, default, scales, settings)
    prior_model, conjugates = posterior.candidates.models[0], posterior.conjugate_priors()
    posterior = replace(posterior, method=_choose_method(settings.method, prior_model, rows=None))
    if conjugates and posterior.prior.is_generative:
        posterior = replace(posterior, log_evidence=conjugates[0].log_evidence(moments))
    if posterior.method == "exact":
        exact = [conjugate.condition(moments) for conjugate in conjugates]
        groups = group_by_sharing(exact, posterior.candidates.shares)
        return replace(posterior, conjugate_mixtures=groups)
    if posterior.method == "gibbs" and prior_model.steps_on_host:
        n_warmup = host_gibbs.WARMUP if settings.n_warmup is None else settings.n_warmup
        sampler = host_gibbs.HostSampler(prior_model, moments, n_warmup, settings.seed)
        if prior is None and settings.method == "auto" and not needs_draws:
            return replace(posterior, deferred=sampler)
        return _sample_on_host(posterior, sampler)
    steadied = moments.steadied(scales.variances)
    estimate = maximise(_starting_structure(spec, prior), steadied).mixture(steadied)
    target = Target(prior_model, moments, spec.component_class)
    return sample_posterior(posterior, target, [Start(estimate, moments)], settings.n_warmup)


def fit_rows(
    training: TrainingData,
    spec: Specification,
    prior: Prior | None,
    settings: SamplerSettings,
    log_size_prior: Float[Array, " K"] | None = None,
) -> Posterior:
    """Fit a model with unknown labels, missing cells or Student-t components.

    With `log_size_prior`, the number of components is unknown, and `spec` has the most allowed.
    """
    data, size_is_known = training.rows, log_size_prior is None
    require_memory("Sampling keeps the rows in memory, and they", data.n_rows, data.n_features)
    starting = replace(spec, structure=_starting_structure(spec, prior))
    rng = np.random.default_rng([settings.seed, 1])
    problem = Problem.of(data, starting, rng)
    find_maxima = rival_maxima if size_is_known else maxima_of_best_sizes
    runs = find_maxima(problem, starting, rng, settings.n_chains)

    floor = mixtures.rounding_scatter(problem.steps, data.total_weight) if spec.is_mixture else None
    scales = PriorScales(spec.structure, runs[0].moments, training.schema.is_kept, floor)
    if spec.is_mixture:
        default = mixtures.mixture_prior(spec, scales, size_is_known)
    else:
        default = defaults.classifier_prior(scales, steps=problem.steps)
    posterior = _blank_posterior(spec, prior, default, scales, settings)
    prior_model = posterior.candidates.models[0]
    rows = data.load() if problem.is_large else problem.sample
    posterior = replace(posterior, method=_choose_method(settings.method, prior_model, rows))
    if not size_is_known:
        _require_unknown_size_possible(posterior.method, prior_model)

    first_df = runs[0].mixture.df
    target = Target(
        prior=prior_model,
        observed=problem.pack(_repeated(rows) if posterior.method == "gibbs" else rows),
        component_class=spec.component_class,
        df=None if first_df is None else np.float64(first_df[0]),
        log_size_prior=log_size_prior,
        estimates_df=spec.df == "auto",
    )
    starts = [as_start(run, spec.n_components) for run in runs]
    return sample_posterior(posterior, target, starts, settings.n_warmup)


def fit_unknown_size(
    training: TrainingData,
    spec: Specification,
    prior: Prior | None,
    settings: SamplerSettings,
    log_size_prior: Float[Array, " most"] | None,
) -> Posterior:
    """Fit a mixture of any size. The default prior on that is extended only if it is reached."""
    options = list(map(mixtures.default_size_prior, mixtures.SIZE_LIMITS))
    for log_prior in options if log_size_prior is None else [log_size_prior]:
        shape = spec.structure.layout.shape(training.rows.n_features)
        require_memory("The covariances", len(log_prior), *shape)
        largest = replace(spec, n_subclasses=(len(log_prior),))
        posterior = fit_rows(training, largest, prior, settings, log_prior)
        if posterior.size is not None and not posterior.size.reaches_limit:
            break
    return posterior


def _sample_on_host(blank: Posterior, sampler: host_gibbs.HostSampler) -> Posterior:
    """Fill in the draws, and the conjugate conditionals to predict from."""
    chains = sampler.sample(*blank.shape, n_conditionals=N_AVERAGED)
    assert chains.conditionals is not None
    conditionals = merge_axes(chains.conditionals)
    n = len(conditionals.df)
    return replace(
        blank,
        conjugate_mixtures=[ConjugateMixture(conditionals, np.full(n, 1 / n))],
        chains=chains._replace(conditionals=None),
        diagnostics=diagnose(chains),
    )


def _starting_structure(spec: Specification, prior: Prior | None) -> Structure:
    """Return the structure of the first estimates, with correlations if the prior may have any."""
    structure = spec.structure
    if prior is not None and prior.sets_covariances and structure.is_diagonal:
        return Structure(*("EEE" if structure.is_shared else "VVV"))
    return structure


def _blank_posterior(
    spec: Specification,
    prior: Prior | None,
    default: Prior,
    scales: PriorScales,
    settings: SamplerSettings,
) -> Posterior:
    """Return a posterior that so far has only its prior, filled in and built."""
    is_fixed = prior is not None and not prior.left_out()
    prior = (default if prior is None else prior).fill(scales)
    return Posterior(
        method=settings.method,
        prior=prior,
        candidates=prior.build_candidates(spec, scales.n_features),
        prior_is_fixed=is_fixed,
        shape=(settings.n_chains, settings.n_draws),
        seed=settings.seed,
        conjugate_mixtures=[],
    )


def _choose_method(asked: str, prior: PriorModel, rows: Chunk | None) -> str:
    """Return the cheapest right method; `rows` is None if nothing is latent."""
    obstacles = {}
    if rows is not None:
        obstacles["exact"] = "unknown labels, missing cells or Student-t components"
    elif prior.closed_form() is None:
        obstacles["exact"] = "this prior or covariance structure, which is not conjugate"
    if not prior.has_gibbs_step:
        obstacles["gibbs"] = "a prior written as a function, or any other with no Gibbs step"
    elif rows is not None and not _can_repeat(rows):
        obstacles["gibbs"] = "sample_weight that is fractional or adds up to millions"
    if asked == "auto":
        return next(method for method in ("exact", "gibbs", "nuts") if method not in obstacles)
    if asked in obstacles:
        raise ValueError(f"inference={asked!r} cannot handle {obstacles[asked]}; use 'auto'.")
    return asked


def _require_unknown_size_possible(method: str, prior: PriorModel) -> None:
    if method != "gibbs":
        raise ValueError(
            "An unknown number of components needs the Gibbs sampler, so a prior with a Gibbs step,"
            " as the built-in ones have, and whole-number sample_weight."
        )
    if not prior.is_exchangeable():
        raise ValueError("An unknown number of components needs one prior for them all.")


def _can_repeat(rows: Chunk) -> bool:
    weights = rows.counts
    return bool(
        (weights == weights.round()).all() and weights.sum() <= len(weights) + _MOST_REPEATS
    )


def _repeated(rows: Chunk) -> Chunk:
    """Write whole weights out as copies of the rows, so that each has a label of its own."""
    if rows.weights is None:
        return rows
    copies = np.arange(len(rows.X)).repeat(np.asarray(rows.weights, int))
    return rows.select(copies)._replace(weights=None)
