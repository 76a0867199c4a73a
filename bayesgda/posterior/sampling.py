"""Run a sampler under each candidate prior, relabel its draws, and go on until they mix."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from bayesgda.backend.arrays import Array
from bayesgda.backend.locks import IMPORT_LOCK
from bayesgda.backend.random import new_seeds
from bayesgda.backend.trees import concatenate, evenly_spaced, merge_axes, take
from bayesgda.posterior import gibbs
from bayesgda.posterior.diagnostics import Diagnostics, diagnose
from bayesgda.posterior.exact import ConjugateMixture
from bayesgda.posterior.naming import name_components
from bayesgda.posterior.posterior import N_AVERAGED, Posterior, average
from bayesgda.posterior.relabel import align_sizes, relabel, reorder
from bayesgda.posterior.rivals import allot_chains, replace_stragglers
from bayesgda.posterior.size import can_split
from bayesgda.posterior.size_posterior import SizePosterior
from bayesgda.posterior.target import Chains, Start, Target, n_cells, require_draws

_WARMUP = 500
_SHORT_WARMUP = 150  # for a conjugate posterior or many candidates, where there is little to tune
_THINNING = 4  # the factor by which sweeps between draws grow, while chains have not mixed
_PATIENCE = 40.0  # estimated processor seconds that a slowly mixing Gibbs sampler may go on for
_WORTH_THINNING = 2000  # with fewer draws than this, the user did not ask for a mixed result
_HOPELESS_R_HAT = 1.2  # after thinning once, this means separate modes, not slow mixing
_SURPLUS_CELLS = 2**22  # in the draws' covariances or likelihoods; up to it, more draws are kept


class SamplerSettings(NamedTuple):
    """How to draw; `method` is "auto", "exact", "gibbs" or "nuts"."""

    method: str
    n_chains: int
    n_draws: int
    n_warmup: int | None
    seed: int


def sample_posterior(
    blank: Posterior, target: Target, starts: list[Start], n_warmup: int | None
) -> Posterior:
    """Fill in the draws of a posterior that has its method, priors, shape and seed."""
    (n_chains, n_draws), shares = blank.shape, blank.candidates.shares
    require_draws(blank.shape, n_cells(starts[0].mixture))
    starts, kinds = _choose_starts(target, starts, n_chains)
    rng, thin = np.random.default_rng(blank.seed), 1
    if target.log_size_prior is not None:
        # Only the draws at the commonest number of clusters are summarised, so more are made.
        K, d = starts[0].mixture.means.shape
        n_rows = sum(int(rows.n_places) for rows in target.rows)
        if n_chains * n_draws * max(K * d**2, n_rows) < _SURPLUS_CELLS:
            n_draws *= _THINNING
        else:
            thin = _THINNING
    if n_warmup is None:
        n_warmup = _SHORT_WARMUP if target.has_closed_form or len(shares) > 1 else _WARMUP
    picks = rng.choice(len(shares), (n_chains, n_draws), p=shares)
    sampler = _Sampler(blank, target, starts, picks, n_warmup, rng)
    while True:
        by_candidate = sampler.run(thin)
        posterior = _conclude(blank, target, by_candidate, picks, kinds)
        checks = posterior.diagnostics
        assert checks is not None
        if not sampler.should_go_on(checks, thin):
            break
        thin *= _THINNING
    if len(starts) > n_chains and not checks.separate_modes:
        # Rivals that got no chain are each given one, only to learn whether the others missed them.
        joined, all_picks = sampler.with_more_chains(by_candidate, starts[n_chains:], thin)
        wider = _conclude(blank, target, joined, all_picks, kinds).diagnostics
        if wider is not None and wider.separate_modes:
            checks = checks._replace(r_hat=wider.r_hat, separate_modes=True)
    size = posterior.size
    if size is not None:
        size = size._replace(draws=align_sizes(by_candidate[0], posterior.mean()))
    return replace(posterior, diagnostics=checks, size=size)


def _choose_starts(
    target: Target, starts: list[Start], n_chains: int
) -> tuple[list[Start], Int[Array, " K"]]:
    """Return each chain's start and any further rivals, with a kind for each component.

    Their components are in the order that the prior prefers.
    """
    prior = target.prior.closed_form()
    if target.log_size_prior is not None:  # sizes were compared before the starts were padded
        return name_components(target, starts)
    if prior is None:  # naming may be costly, and does not change the likelihood
        needed, places = np.unique(allot_chains(None, starts, n_chains), return_inverse=True)
        starts, kinds = name_components(target, [starts[i] for i in needed])
        return [starts[i] for i in places], kinds
    starts, kinds = name_components(target, starts)
    return [starts[i] for i in allot_chains(prior, starts, n_chains)], kinds


class _Sampler:
    """Runs chains for each candidate that `picks` uses, and carries Gibbs chains on."""

    def __init__(
        self,
        blank: Posterior,
        target: Target,
        starts: list[Start],
        picks: Int[Array, "chain draw"],
        n_warmup: int,
        rng: np.random.Generator,
    ) -> None:
        self.blank, self.target, self.picks = blank, target, picks
        self.n_warmup, self.rng = n_warmup, rng
        self.starts = [starts[chain % len(starts)] for chain in range(len(picks))]
        self.states: dict[int, list[gibbs.GibbsState]] = {}
        self.earlier: Chains | None = None  # the latest draws, where moves learn from them

    def run(self, thin: int) -> dict[int, Chains]:
        """Return new chains for each candidate."""
        return {c: self._run_candidate(c, thin) for c in np.unique(self.picks).tolist()}

    def with_more_chains(
        self, by_candidate: dict[int, Chains], starts: list[Start], thin: int
    ) -> tuple[dict[int, Chains], Int[Array, "chain draw"]]:
        """Add a chain from each start to the commonest candidate's; also return their picks."""
        candidate = int(np.bincount(self.picks.ravel()).argmax())
        n_chains, n_draws = by_candidate[candidate].draws.shape
        picks = np.full((n_chains + len(starts), n_draws), candidate)
        more = _Sampler(self.blank, self.target, starts, picks[n_chains:], self.n_warmup, self.rng)
        more.earlier = self.earlier
        return {candidate: concatenate([by_candidate[candidate], more.run(thin)[candidate]])}, picks

    def _run_candidate(self, candidate: int, thin: int) -> Chains:
        target = replace(self.target, prior=self.blank.candidates.models[candidate])
        n_draws, n_warmup = int((self.picks == candidate).sum(1).max()), self.n_warmup
        seeds = new_seeds(self.rng, len(self.starts))
        if self.blank.method == "nuts":
            with IMPORT_LOCK:
                from bayesgda.posterior import nuts

            return nuts.sample(target, self.starts, seeds, n_warmup, n_draws)
        if candidate in self.states:
            states, n_warmup = self.states[candidate], 0
        else:
            pairs = zip(self.starts, seeds.tolist(), strict=True)
            states = [gibbs.GibbsState.begin(target, start, seed) for start, seed in pairs]
            if can_split(target) and n_warmup >= _SHORT_WARMUP:
                states, trial, n_warmup = _without_stragglers(target, states, n_warmup)
                self.earlier = self.earlier or trial
        self.states[candidate], chains = gibbs.sample(
            target, states, n_warmup, n_draws, thin, self.earlier
        )
        chains.stats.pop("log_mass", None)
        self.earlier = chains if can_split(target) else None
        return chains

    def should_go_on(self, checks: Diagnostics, thin: int) -> bool:
        """Whether more sweeps between draws are needed, would help, and are affordable."""
        if self.blank.method != "gibbs" or checks.is_mixed or self.picks.size < _WORTH_THINNING:
            return False
        if thin > 1 and checks.r_hat > _HOPELESS_R_HAT:
            return False
        seconds = gibbs.sweep_seconds(self.target, *self.starts[0].mixture.means.shape)
        return _THINNING * thin * self.picks.size * seconds < _PATIENCE


def _without_stragglers(
    target: Target, states: list[gibbs.GibbsState], n_warmup: int
) -> tuple[list[gibbs.GibbsState], Chains, int]:
    """Warm chains up, and move any that is trapped in a negligible mode.

    Also return some of their draws, and the number of sweeps of the warm-up that are left.
    """
    quarter = n_warmup // 4
    states, trial = gibbs.sample(target, states, n_warmup - 2 * quarter, quarter)
    sources = replace_stragglers(trial.stats["log_mass"])
    pairs = zip(sources, states, strict=True)
    return [states[source]._replace(seed=own.seed) for source, own in pairs], trial, quarter


def _conclude(
    blank: Posterior,
    target: Target,
    by_candidate: dict[int, Chains],
    picks: Int[Array, "chain draw"],
    kinds: Int[Array, " K"],
) -> Posterior:
    """Interleave the candidates' chains, undo label switching, and judge the result."""
    size, other_traces = None, []
    if target.log_size_prior is not None:
        whole = by_candidate[0]
        size = _size_posterior(whole, target.log_size_prior)
        other_traces = [size.n_components.astype(float), whole.stats["log_likelihood"]]
        modal = _at_modal_size(whole, size.n_clusters, blank.shape[1])
        by_candidate, picks = {0: modal}, np.zeros(modal.draws.shape, int)
        kinds = kinds[: modal.draws.n_components]
    if len(np.unique(kinds)) < len(kinds):
        by_candidate = {c: relabel(chains, kinds) for c, chains in by_candidate.items()}
    chains = _interleave(by_candidate, picks)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(chains.draws)):
        raise FloatingPointError(
            "The sampler drew parameters that are not finite: the columns' scales differ too much"
            " for this structure, or the prior is far too wide or narrow for these data."
        )
    return replace(
        blank,
        shape=(picks.shape[0], picks.shape[1]),
        conjugate_mixtures=_conditionals(by_candidate, blank.candidates.shares),
        chains=chains,
        diagnostics=diagnose(chains, other_traces),
        size=size,
    )


def _conditionals(by_candidate: dict[int, Chains], shares: Array) -> list[ConjugateMixture]:
    """Keep some of each candidate's conjugate conditionals, if it has any, to predict from."""
    mixtures, total = [], sum(shares[c] for c in by_candidate)
    for c, chains in by_candidate.items():
        if chains.conditionals is not None:
            some = evenly_spaced(chains.conditionals, max(1, round(N_AVERAGED * float(shares[c]))))
            n = len(some.df)
            mixtures.append(ConjugateMixture(some, np.full(n, shares[c] / total / n)))
    return mixtures


def _interleave(by_candidate: dict[int, Chains], picks: Int[Array, "chain draw"]) -> Chains:
    """Fill each chain by taking, for every draw, the next one from the candidate picked for it."""
    parts = [chains._replace(conditionals=None) for chains in by_candidate.values()]
    if len({part.draws.sigma.repeats for part in parts}) > 1:  # only some share a covariance
        parts = [part._replace(draws=part.draws.unshared()) for part in parts]
    positions, offset = np.zeros_like(picks), 0
    for candidate, part in zip(by_candidate, parts, strict=True):
        is_picked = picks == candidate
        positions += is_picked * (offset + is_picked.cumsum(1) - 1)
        offset += part.draws.shape[1]
    chains = take(concatenate(parts, axis=1), (np.arange(len(picks))[:, None], positions))
    return chains._replace(stats=chains.stats | {"candidate": picks})


def _size_posterior(chains: Chains, log_prior: Array) -> SizePosterior:
    assert chains.counts is not None
    some = evenly_spaced(chains, N_AVERAGED)
    predictive = some.draws if some.conditionals is None else some.conditionals.predictive()
    n_clusters = (chains.counts > 0).sum(-1)
    return SizePosterior(log_prior, chains.stats["n_components"], n_clusters, average(predictive))


def _at_modal_size(chains: Chains, n_clusters: Int[Array, "chain draw"], n_draws: int) -> Chains:
    """Keep the occupied components of the draws with the commonest number of them."""
    mode = np.bincount(n_clusters.ravel()).argmax()
    places = np.flatnonzero(n_clusters == mode)
    n_chains = min(len(n_clusters), len(places))
    n_kept = n_chains * min(n_draws, len(places) // n_chains)
    evenly = places[np.arange(n_kept) * len(places) // n_kept].reshape(n_chains, -1)
    kept = take(merge_axes(chains._replace(sites=None)), evenly)
    occupied_first = np.argsort(np.asarray(kept.counts) == 0, axis=-1, kind="stable")
    kept = reorder(kept, occupied_first[..., :mode])
    weights = kept.draws.weights
    return kept._replace(draws=kept.draws.replace(weights=weights / weights.sum(-1, keepdims=True)))
