"""A fitted posterior, in the one shape that predictions and reports read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool

from bayesgda.backend.arrays import Array
from bayesgda.backend.trees import evenly_spaced, take
from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture
from bayesgda.posterior.diagnostics import Diagnostics, diagnose
from bayesgda.posterior.exact import ConjugateMixture, draw_independently, posterior_mean, ungroup
from bayesgda.posterior.host_gibbs import HostSampler
from bayesgda.posterior.size_posterior import SizePosterior
from bayesgda.posterior.target import Chains
from bayesgda.priors.conjugate import Conjugate
from bayesgda.priors.protocol import Candidates, Prior

N_AVERAGED = 1000  # draws behind a sampled fit's predictions
_OFTEN = 0.05  # of a chain's draws


@dataclass(frozen=True, eq=False)
class Posterior:
    """The posterior over one model's parameters.

    Attributes
    ----------
    method : {"exact", "gibbs", "nuts"}
    prior, candidates
        As the user sees it, filled in, and as the samplers took it.
    prior_is_fixed
        Whether the prior took nothing from these data.
    shape
        The numbers of chains, and of draws in each.
    conjugate_mixtures
        The posterior as a mixture of conjugate ones: exactly, or by a Gibbs sampler's
        conditionals. Empty where predictions come from the draws themselves.
    chains : optional
        What a sampler drew. An exact posterior draws from `seed` when it is asked.
    size : optional
        If the number of components was sampled. All else is then conditional on the commonest
        number of clusters.
    deferred : optional
        Where no prediction needs draws: the sampler that makes them when they are asked for.
    """

    method: str
    prior: Prior
    candidates: Candidates
    prior_is_fixed: bool
    shape: tuple[int, int]
    seed: int
    conjugate_mixtures: list[ConjugateMixture]
    chains: Chains | None = None
    diagnostics: Diagnostics | None = None
    size: SizePosterior | None = None
    log_evidence: float | None = None
    deferred: HostSampler | None = None

    def conjugate_priors(self) -> list[Conjugate]:
        """Return the candidate priors if they are conjugate, and otherwise none."""
        forms = [model.closed_form() for model in self.candidates.models]
        return [form for form in forms if form is not None]

    def predictive(self) -> Mixture:
        """Return the distribution of a new row: a stack (S, K) whose weights sum to 1 overall."""
        if self.conjugate_mixtures:
            return Mixture.join([group.predictive() for group in self.conjugate_mixtures])
        return average(evenly_spaced(self.draws(), N_AVERAGED))

    def mean(self) -> Mixture:
        """Return the mixture whose parameters are the posterior means."""
        if self.deferred is not None:
            return self._deferred_mean
        if self.chains is None:
            return posterior_mean(self.conjugate_mixtures)
        return self.chains.draws.parameter_means()

    def sampled(self, shape: tuple[int, int] | None = None) -> Chains:
        """Return the chains. Any that a fit did not need are drawn now, the same every time."""
        if self.chains is not None:
            return self.chains
        if self.deferred is not None:
            return self._deferred_chains if shape is None else self.deferred.sample(*shape)
        posteriors = ungroup(self.conjugate_mixtures, self.conjugate_priors())
        rng = np.random.default_rng(self.seed)
        return draw_independently(posteriors, self.candidates.shares, shape or self.shape, rng)

    @cached_property
    def _deferred_mean(self) -> Mixture:
        assert self.deferred is not None
        return self.deferred.mean()

    @cached_property
    def _deferred_chains(self) -> Chains:
        assert self.deferred is not None
        return self.deferred.sample(*self.shape)

    @cached_property
    def checks(self) -> Diagnostics | None:
        """The `diagnostics`, for which a deferred sampler runs now."""
        return self.diagnostics if self.deferred is None else diagnose(self.sampled())

    def draws(self) -> Draws:
        """Return the parameters' draws, with leading axes (chain, draw)."""
        return self.sampled().draws

    def few_draws(self, n: int) -> Draws:
        """Return `n` draws on one leading axis, without making all of them."""
        draws = evenly_spaced(self.sampled((1, n)).draws, n)
        return take(draws, np.arange(n) % len(draws.weights))

    def often_empty(self, n_rows: float) -> Bool[Array, " K"]:
        """Mark the components that some chain keeps finding without rows."""
        chains = self.sampled()
        if chains.counts is not None:
            return ((chains.counts.round() == 0).mean(1) > _OFTEN).any(0)
        # With the labels summed out, the weights less their prior pseudo-rows tell the same.
        pseudo_rows = self.candidates.models[0].concentration
        counts = chains.draws.weights.mean(1) * (n_rows + pseudo_rows.sum()) - pseudo_rows
        return (counts < 1).any(0)


def average(stacked: Mixture) -> Mixture:
    """Rescale the weights of a stack of mixtures to sum to 1 overall."""
    return Mixture.of(
        stacked.weights / stacked.weights.sum(), stacked.means, stacked.sigma, stacked.df
    )
