"""From priors and evidence to a `Posterior`: choose the method, run it, relabel and check."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np

from bayesgda.core.arrays import Array, take
from bayesgda.core.mixture import Mixture
from bayesgda.core.moments import Moments
from bayesgda.inference import gibbs
from bayesgda.inference.conjugate import Conjugate
from bayesgda.inference.diagnostics import diagnose
from bayesgda.inference.hierarchical import Hierarchical
from bayesgda.inference.posterior import (
    N_AVERAGED,
    Atoms,
    Posterior,
    average,
    draw_candidates,
    exact_atoms,
    pool_chains,
    require_draws,
    spread_out,
)
from bayesgda.inference.priors import UserPrior
from bayesgda.inference.relabel import find_orders, permute
from bayesgda.inference.target import Chains, Prior, Start, Target

_PATIENCE = 40.0  # estimated processor seconds that a slowly mixing Gibbs sampler may go on for


class Plan(NamedTuple):
    """How to draw."""

    method: str  # "exact", "gibbs" or "nuts"
    n_chains: int
    n_draws: int
    n_warmup: int | None
    seed: int


def infer(
    target: Target, priors: list[Prior], shares: Array, starts: list[Start], plan: Plan
) -> Posterior:
    """Return the mixture, with weights `shares`, of the posteriors under each of `priors`."""
    shape, evidence = (plan.n_chains, plan.n_draws), target.evidence
    atoms = []
    if isinstance(evidence, Moments) and isinstance(priors[0], Conjugate):
        atoms = exact_atoms([prior.condition(evidence) for prior in priors], shares)
    posterior = Posterior(plan.method, priors, shares, atoms, bool(atoms), shape, plan.seed)
    if plan.method == "exact":
        return posterior

    require_draws(shape, *starts[0].moments.means.shape)
    rng, thin = np.random.default_rng(plan.seed), 1
    if target.log_size_prior is not None:
        # Only the draws at the modal number of clusters are summarised, so more are made.
        K, d = starts[0].moments.means.shape
        surplus = 4 if plan.n_chains * plan.n_draws * K * d**2 < 2**22 else 1
        plan, thin = plan._replace(n_draws=surplus * plan.n_draws), 4 // surplus
    picks = rng.choice(len(shares), (plan.n_chains, plan.n_draws), p=shares)
    sampler = _Sampler(target, starts, plan, rng)
    while True:
        runs = {c: sampler.run(c, priors, picks, thin) for c in map(int, np.unique(picks))}
        fitted = _conclude(posterior, target, runs, picks)
        if not sampler.may_go_on(fitted, thin):
            return fitted
        thin *= 4


class _Sampler:
    """Runs each candidate's chains, and carries Gibbs chains on where they stopped."""

    def __init__(
        self, target: Target, starts: list[Start], plan: Plan, rng: np.random.Generator
    ) -> None:
        self.target, self.plan, self.rng = target, plan, rng
        self.starts = [starts[chain % len(starts)] for chain in range(plan.n_chains)]
        self.states: dict[int, list[gibbs.State]] = {}

    def run(self, candidate: int, priors: list[Prior], picks: Array, thin: int) -> Chains:
        plan, target = self.plan, replace(self.target, prior=priors[candidate])
        n_draws = int((picks == candidate).sum(1).max())
        is_exact = isinstance(target.evidence, Moments) and isinstance(target.prior, Conjugate)
        n_warmup = plan.n_warmup
        if n_warmup is None:
            n_warmup = 150 if is_exact or len(priors) > 1 else 500
        seeds = self.rng.integers(2**62, size=plan.n_chains)
        if plan.method == "nuts":
            from bayesgda.inference import nuts

            return nuts.sample(target, self.starts, seeds, n_warmup, n_draws)
        states = self.states.get(candidate)
        if states is None:
            pairs = zip(self.starts, seeds, strict=True)
            states = [gibbs.begin(target, start, int(seed)) for start, seed in pairs]
        else:
            n_warmup = 0
        self.states[candidate], chains = gibbs.sample(target, states, n_warmup, n_draws, thin)
        return chains

    def may_go_on(self, posterior: Posterior, thin: int) -> bool:
        """Whether more sweeps between draws are needed, would help, and are affordable."""
        checks, n_kept = posterior.diagnostics, self.plan.n_chains * self.plan.n_draws
        if not self.states or checks is None or checks.is_mixed or n_kept < 2000:
            return False
        cost = gibbs.sweep_cost(self.target, next(iter(self.states.values()))[0])
        return 4 * thin * n_kept * cost < _PATIENCE and not (checks.r_hat > 1.2 and thin > 1)


def _conclude(base: Posterior, target: Target, runs: dict[int, Chains], picks: Array) -> Posterior:
    """Interleave the candidates' chains, undo label switching, and judge the result."""
    extra = {}
    if target.log_size_prior is not None:
        whole = runs[0]
        extra = {
            name: whole.stats[name].astype(float) for name in ("n_components", "log_likelihood")
        }
        base = replace(
            base,
            averaged=average(_predictive(spread_out(whole, N_AVERAGED))),
            sizes=np.stack([whole.stats["n_components"], (whole.counts > 0).sum(-1)]),
        )
        runs = {0: _at_modal_size(whole, base.shape[1])}
        picks = np.zeros(runs[0].counts.shape[:2], int)
        target = replace(target, owners=np.zeros(runs[0].counts.shape[2], int))
    if len(set(target.owners)) < len(target.owners) and is_exchangeable(base.priors[0]):
        runs = {0: _relabel(runs[0], target.owners)}

    atoms = base.atoms
    if not base.is_exact and next(iter(runs.values())).conditionals is not None:
        atoms = []
        for c, run in runs.items():
            some: Array = spread_out(run.conditionals, max(1, round(N_AVERAGED * base.shares[c])))
            share = base.shares[c] / base.shares[list(runs)].sum()
            atoms.append(Atoms(some, np.full(len(some.df), share / len(some.df))))
    chains = _interleave({c: run._replace(conditionals=None) for c, run in runs.items()}, picks)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(chains.draws)):
        raise FloatingPointError(
            "The sampler drew parameters that are not finite: the columns' scales differ too much"
            " for this structure, or the prior is far too wide or narrow for these data."
        )
    diagnostics = diagnose(chains, extra)
    return replace(base, atoms=atoms, shape=picks.shape, chains=chains, diagnostics=diagnostics)


def _interleave(runs: dict[int, Chains], picks: Array) -> Chains:
    """Fill each chain by taking, for every draw, the next one from the candidate picked for it."""
    position, offset = np.zeros_like(picks), 0
    for candidate, run in runs.items():
        position += (picks == candidate) * (offset + (picks == candidate).cumsum(1) - 1)
        offset += run.draws.weights.shape[1]
    joined = jax.tree.map(lambda *parts: np.concatenate(parts, axis=1), *runs.values())
    chains = take(joined, (np.arange(len(picks))[:, None], position))
    return chains._replace(stats={**chains.stats, "candidate": picks})


def is_exchangeable(prior: Prior) -> bool:
    """Whether the prior treats components alike; if not, it is the prior that names them."""
    if isinstance(prior, UserPrior):
        return True
    prior = prior.base if isinstance(prior, Hierarchical) else prior
    names = ["concentration", "mean", "strength"] + ["df", "scale"] * isinstance(prior, Conjugate)
    return all((getattr(prior, name) == getattr(prior, name)[0]).all() for name in names)


def _relabel(chains: Chains, owners: Array) -> Chains:
    pivot = int(chains.stats["log_likelihood"].argmax())
    order = find_orders(pool_chains(chains.draws), pivot, owners)
    return _reorder(chains, order.reshape(chains.draws.weights.shape))


def _reorder(chains: Chains, order: Array) -> Chains:
    draws, conditionals, counts = permute(chains[:3], order)
    return chains._replace(draws=draws, conditionals=conditionals, counts=counts)


def _predictive(chains: Chains) -> Mixture:
    return chains.draws if chains.conditionals is None else chains.conditionals.predictive()


def _at_modal_size(chains: Chains, n_draws: int) -> Chains:
    """Keep the occupied components of the draws with the commonest number of them."""
    n_clusters = (chains.counts > 0).sum(-1)
    mode = np.bincount(n_clusters.ravel()).argmax()
    where: Array = np.flatnonzero(n_clusters == mode)
    n_chains = min(len(n_clusters), len(where))
    n_kept = n_chains * min(n_draws, len(where) // n_chains)
    where = where[np.arange(n_kept) * len(where) // n_kept].reshape(n_chains, -1)
    kept = take(pool_chains(chains._replace(sites=None)), where)
    kept = _reorder(kept, np.argsort(kept.counts == 0, axis=-1, kind="stable")[..., :mode])
    weights = kept.draws.weights
    return kept._replace(draws=kept.draws.replace(weights=weights / weights.sum(-1, keepdims=True)))


def sample_prior(posterior: Posterior, n: int, rng: np.random.Generator) -> Mixture:
    """Draw `n` sets of Gaussian parameters from the prior, with leading axes (1, n)."""
    prior, seed = posterior.priors[0], int(rng.integers(2**62))
    if isinstance(prior, Conjugate):
        return draw_candidates(posterior.priors, posterior.shares, (1, n), rng).draws
    if isinstance(prior, UserPrior):
        from bayesgda.inference.models import sample_user_prior

        return take(sample_user_prior(prior, n, seed), None)
    # Concentrated orientations and floors have no direct sampler, but Gibbs with no rows has.
    K = len(prior.concentration)
    start = posterior.mean()
    start = take(start.replace(df=None), np.arange(K) % start.n_components)
    start = start.replace(factor=np.sqrt(start.variances)) if prior.is_diagonal else start
    nothing = Moments.empty(K, start.n_features, prior.is_diagonal)
    target = Target(prior, nothing, np.arange(K))
    return gibbs.sample(target, [gibbs.begin(target, Start(start, nothing), seed)], 50, n, 10)[
        1
    ].draws
