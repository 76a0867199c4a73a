"""How much of a posterior lies near a maximum or a chain, and so which of them matter."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.core.likelihood import log_likelihood
from bayesgda.mle.multistart import RIVAL_MARGIN
from bayesgda.posterior.target import Start
from bayesgda.priors.conjugate import Conjugate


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


def keep_rivals(prior: Conjugate | None, starts: list[Start]) -> list[Start]:
    """Return the start with the most mass, and then any others with nearly as much."""
    if len(starts) == 1:
        return starts
    masses = np.array([log_mass(prior, start) for start in starts])
    order = np.argsort(-masses, kind="stable")
    return [starts[i] for i in order if masses[i] >= masses.max() - RIVAL_MARGIN]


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
