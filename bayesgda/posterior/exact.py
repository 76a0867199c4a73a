"""Posteriors that are mixtures of conjugate distributions, and so need no sampler."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from bayesgda.backend.arrays import Array
from bayesgda.backend.trees import stack, take
from bayesgda.core.covariance import Covariance
from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture
from bayesgda.posterior.target import Chains, require_draws
from bayesgda.priors.conjugate import Conjugate


class ConjugateMixture(NamedTuple):
    """Like conjugate distributions, stacked on a first axis, and their shares of a posterior."""

    conjugates: Conjugate
    shares: Float[Array, " S"]

    def predictive(self) -> Mixture:
        """Return the stack (S, K) of their predictives, each weighted by its share."""
        each = self.conjugates.predictive()
        return each.replace(weights=each.weights * self.shares[:, None])


def group_by_sharing(
    conjugates: list[Conjugate], shares: Float[Array, " candidates"]
) -> list[ConjugateMixture]:
    """Stack distributions, those with a shared covariance after the others."""
    groups = []
    for shared in False, True:
        members = [i for i, conjugate in enumerate(conjugates) if conjugate.shared == shared]
        if members:
            stacked = stack([conjugates[i] for i in members])
            groups.append(ConjugateMixture(stacked, shares[np.array(members)]))
    return groups


def ungroup(groups: list[ConjugateMixture], priors: list[Conjugate]) -> list[Conjugate]:
    """Undo `group_by_sharing`, for the posteriors of these `priors`."""
    grouped = [take(group.conjugates, i) for group in groups for i in range(len(group.shares))]
    places = np.argsort([prior.shared for prior in priors], kind="stable").argsort()
    return [grouped[place] for place in places]


def posterior_mean(groups: list[ConjugateMixture]) -> Mixture:
    """Return the mixture whose parameters are the means of an exact posterior."""
    if min(group.conjugates.tail_df.min() for group in groups) <= 2:
        raise ValueError(
            "The posterior covariance has no finite mean: for every class, the prior's df"
            " plus the class's rows must exceed d + 1."
        )
    weights, means, covariances = [], [], []
    for conjugates, shares in groups:
        weights.append(shares @ conjugates.expected_weights())
        means.append(np.tensordot(shares, conjugates.location.mean, 1))
        each = conjugates.expected_covariances()
        covariances.append(type(each)(np.tensordot(shares, each.values, 1)))
    sigma = Covariance.of(sum(covariances[1:], covariances[0]), len(weights[0]))
    return Mixture.of(np.sum(weights, 0), np.sum(means, 0), sigma)


def draw_independently(
    conjugates: list[Conjugate],
    shares: Float[Array, " candidates"],
    shape: tuple[int, int],
    rng: np.random.Generator,
) -> Chains:
    """Draw from a mixture of conjugate distributions, in the shape of chains."""
    require_draws(shape, max(max(c.scale.values.size, c.location.mean.size) for c in conjugates))
    picks = rng.choice(len(shares), shape, p=shares)
    counts = np.bincount(picks.ravel(), minlength=len(shares)).tolist()
    by_candidate = Draws.join([c.draw(rng, (n,)) for c, n in zip(conjugates, counts, strict=True)])
    positions = picks.ravel().argsort(kind="stable").argsort().reshape(shape)
    return Chains(take(by_candidate, positions), stats={"candidate": picks})
