"""How much of a posterior lies near a maximum or a chain, and so which of them matter."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int
from scipy.special import softmax

from bayesgda.backend.arrays import Array
from bayesgda.core.likelihood import log_likelihood
from bayesgda.mle.multistart import RIVAL_MARGIN
from bayesgda.posterior.target import Start
from bayesgda.priors.conjugate import Conjugate

_NEGLIGIBLE_SHARE = 0.05  # of a posterior: what a 90% interval leaves out at either end


def log_mass(prior: Conjugate | None, start: Start) -> float:
    """Estimate the log-evidence near a maximum, as Cheeseman and Stutz (1996) do.

    It is the evidence of the completed rows, plus the entropy of the completion. Without a
    conjugate prior, the log-likelihood stands in.
    """
    if prior is None:
        return start.log_likelihood
    entropy = start.log_likelihood - log_likelihood(start.mixture, start.moments)
    mass = float(prior.log_evidence(start.moments) + entropy)
    return mass if np.isfinite(mass) else -np.inf


def allot_chains(prior: Conjugate | None, starts: list[Start], n_chains: int) -> list[int]:
    """Name each chain's start, and after those any rival that is left without a chain.

    Chains seldom cross between modes, so the draws weigh each mode by its chains. These are shared
    in proportion to the modes' masses, by Sainte-Laguë's rule.
    """
    if len(starts) == 1:
        return [0] * n_chains
    masses = np.array([log_mass(prior, start) for start in starts])
    shares = softmax(np.maximum(masses, np.finfo(float).min / 2))
    chosen: list[int] = []
    for _ in range(n_chains):
        n_each = np.bincount(np.array(chosen, int), minlength=len(starts))
        chosen.append(int((shares / (2 * n_each + 1)).argmax()))
    rivals = np.argsort(-shares, kind="stable")[: (shares > _NEGLIGIBLE_SHARE).sum()].tolist()
    return chosen + [rival for rival in rivals if rival not in chosen]


def replace_stragglers(log_masses: Float[Array, "chain draw"]) -> Int[Array, " chain"]:
    """Name the chain from which each should go on: itself, unless its mode is no rival.

    Each draw gives a noisy estimate of the mass near its chain. A chain is given up only if its
    highest is far below the leader's average.
    """
    averages = log_masses.mean(1)
    sources = np.arange(len(log_masses))
    is_behind = log_masses.max(1) < averages.max() - RIVAL_MARGIN
    if is_behind.any():
        sources[is_behind] = np.resize(sources[~is_behind], is_behind.sum())
    return sources
