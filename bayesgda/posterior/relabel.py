"""Undo label switching, by matching components on all their parameters at once."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

from bayesgda.backend.arrays import Array
from bayesgda.backend.trees import take_components
from bayesgda.core.covariance import Covariance
from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture
from bayesgda.posterior.target import Chains

_MOST_ROUNDS = 10  # of matching to the average; two or three usually settle it


def relabel(chains: Chains, kinds: Int[Array, " K"]) -> Chains:
    """Return the chains with their components in one order, beginning from the likeliest draw.

    Only components of the same kind may trade places.
    """
    pivot = int(chains.stats["log_likelihood"].argmax())
    order = find_orders(chains.draws.pooled(), pivot, kinds)
    return reorder(chains, order.reshape(chains.draws.weights.shape))


def reorder(chains: Chains, order: Int[Array, "chain draw chosen"]) -> Chains:
    """Take each draw's components in its own order. The prior's own variables stay as they are."""
    return chains._replace(
        draws=chains.draws.select(order),
        conditionals=None if chains.conditionals is None else chains.conditionals.select(order),
        counts=take_components(chains.counts, order),
    )


def find_orders(draws: Draws, pivot: int, kinds: Int[Array, " K"]) -> Int[Array, "S K"]:
    """Match draws to draw `pivot`, then to their own average until nothing changes.

    Within each kind, the result is numbered by falling weight.
    """
    reference = draws[pivot]
    order: Array = np.zeros(draws.weights.shape, int)
    for _ in range(_MOST_ROUNDS):
        order, before = match(draws, reference, kinds), order
        if (order == before).all():
            break
        reference = _moment_match(draws.select(order))
    by_weight = np.empty(len(kinds), int)
    by_weight[np.argsort(kinds, kind="stable")] = np.lexsort((-reference.weights, kinds))
    return order[:, by_weight]


def match(draws: Mixture, reference: Mixture, kinds: Int[Array, " K"]) -> Int[Array, "S K"]:
    """Return the component of each of S draws that plays each of the reference's.

    The order minimises the Kullback-Leibler divergence between the two joint distributions of a
    row and its component, so an empty component has no say. Components keep their kinds.
    """
    return assign((draws.weights[..., None] * _expected_log_joint(draws, reference)).mT, kinds)


def align_sizes(chains: Chains, reference: Mixture) -> Draws:
    """Order draws of any size: the cluster most like each of the reference's, then the rest.

    The rest go by falling weight, and places that no draw uses are dropped.
    """
    draws, K = chains.draws.pooled(), reference.n_components
    is_occupied = np.reshape(np.asarray(chains.counts) > 0, draws.weights.shape)
    overlaps = draws.weights[..., None] * softmax(_expected_log_joint(draws, reference), axis=-1)
    # A component without rows only repeats the prior, so it is better to leave the place vacant.
    overlaps = np.where(is_occupied[..., None], overlaps, -draws.weights[..., None])
    places = K + (-draws.weights).argsort(1).argsort(1)
    for own, overlap in zip(places, overlaps, strict=True):
        own[linear_sum_assignment(overlap.T, maximize=True)[1]] = np.arange(K)
    order = np.argsort(np.asarray(places), 1)
    n_used = 1 + np.flatnonzero(np.take_along_axis(draws.weights, order, 1).any(0))[-1]
    return chains.draws.select(order[:, : max(n_used, K)].reshape(*chains.draws.shape, -1))


def _expected_log_joint(draws: Mixture, reference: Mixture) -> Float[Array, "S K named"]:
    """Return the mean of ``log p(x, k)`` under the reference, over x from each drawn component."""
    at_means = reference.replace(df=None).density().score(draws.flatten().means.T).log_joint
    traces = draws.sigma.scatter().traces_with(reference.sigma.precision())
    return at_means.T.reshape(*draws.weights.shape, -1) - traces / 2


def assign(affinity: Float[Array, "S K K"], kinds: Int[Array, " K"]) -> Int[Array, "S K"]:
    """Give each place k a component j of its kind, so as to maximise the sum of ``[k, j]``."""
    costs = np.where(kinds[:, None] == kinds, -affinity, np.inf)
    favourites = costs.argmin(1)
    order = favourites.argsort(1)
    # Only where two components want one place is there a problem to solve.
    for s in np.flatnonzero((np.sort(favourites) != np.arange(len(kinds))).any(1)):
        order[s] = linear_sum_assignment(costs[s])[1]
    return order


def _moment_match(aligned: Draws) -> Mixture:
    """Return the Gaussians nearest to each component's mixture over the draws."""
    shares = aligned.weights / aligned.weights.sum(0)
    means = np.einsum("sk,skd->kd", shares, aligned.means)
    gaps = (aligned.means - means).transpose(1, 2, 0)
    within = aligned.sigma.scatter().weighted_sum(shares)
    spread = within + within.cross(gaps * shares.T[:, None], gaps)
    return Mixture.of(aligned.weights.mean(0), means, Covariance.of(spread))
