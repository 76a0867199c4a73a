"""From probabilities to decisions, and to the class shares of a new population."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array

ABSTAIN = -1
_SHARES_TOL = 1e-7  # which bounds the log-likelihood left to gain, for each row
_MOST_STEPS = 10_000  # each of which is two passes over the probabilities


def least_cost(
    proba: Float[Array, "n K"], costs: Float[Array, "K K"], reject_cost: float | None
) -> Int[Array, " n"]:
    """Return the j of least ``sum_i proba_i costs[i, j]``, or `ABSTAIN` if that costs less."""
    expected = proba @ costs
    choices = expected.argmin(1)
    if reject_cost is None:
        return choices
    return np.where(expected.min(1) > reject_cost, ABSTAIN, choices)


def most_likely_shares(likelihoods: Float[Array, "n K"]) -> Float[Array, " K"]:
    """Maximise ``sum_i log sum_k pi_k likelihoods[i, k]`` over the shares pi, by EM."""
    n, K = likelihoods.shape
    shares: Array = np.full(K, 1 / K)
    for _ in range(_MOST_STEPS):
        growth = (1 / (likelihoods @ shares)) @ likelihoods / n
        shares = shares * growth
        if growth.max() < 1 + _SHARES_TOL:
            break
    return shares
