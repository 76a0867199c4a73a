"""The posterior of a mixture whose number of components was sampled."""

from __future__ import annotations

from typing import NamedTuple

from jaxtyping import Float, Int

from bayesgda.backend.arrays import Array
from bayesgda.core.draws import Draws
from bayesgda.core.mixture import Mixture

_AT_THE_LIMIT = 0.02  # of the posterior of K, past which cutting its prior off there matters


class SizePosterior(NamedTuple):
    """What is known of the number of components, where it was sampled."""

    log_prior: Float[Array, " most"]  # of 1, 2, ... components
    n_components: Int[Array, "chain draw"]
    n_clusters: Int[Array, "chain draw"]  # the components that rows occupy
    predictive: Mixture  # a stack that averages over all their numbers
    # Every draw, where a component that it lacks has no weight. Older saved fits have none.
    draws: Draws | None = None

    @property
    def reaches_limit(self) -> bool:
        """Whether the posterior presses against the largest number that the prior allows."""
        return bool((self.n_components == len(self.log_prior)).mean() > _AT_THE_LIMIT)
