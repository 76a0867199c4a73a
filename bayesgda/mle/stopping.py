"""When EM has nothing left to gain, or nothing worth gaining."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from bayesgda.backend.arrays import Array, Scalar
from bayesgda.core.mixture import Mixture
from bayesgda.mle.acceleration import CYCLE

_MEMORY = 0.8  # an extrapolation hides the slowest direction for a few cycles, so it is remembered
# A run stops between checks, as one component does after a step, only if it would have met the
# default tolerance at this slowness.
_TIGHT_TOL, _VERY_SLOW = 1e-8, 1e4
_ROUNDING = 1e-16  # of a row's log-density, for each sd that its component lies from the centre
_HORIZON = 100  # passes over which a run's present pace is projected
_OPTIMISM = 2  # and by how much that pace may yet quicken


class Aitken(NamedTuple):
    """Aitken's rule: steps that shrink at a rate r leave ``gain / (1 - r)`` still to come."""

    slowness: Scalar  # ``1 / (1 - r)`` for the slowest direction seen lately
    checkpoint: Scalar  # the log-likelihood a cycle ago

    @classmethod
    def start(cls) -> Aitken:
        """Know nothing yet."""
        return cls(slowness=np.float64(1), checkpoint=np.float64(-np.inf))

    def advance(self, log_likelihood: Scalar, slowness: Scalar) -> Aitken:
        """Return the state after one more cycle."""
        return Aitken(jnp.maximum(slowness, _MEMORY * self.slowness), checkpoint=log_likelihood)

    def remaining(self, earlier: Aitken, gain: Scalar) -> Array:
        """Estimate the gain to come, as no less than that of the last cycle."""
        last_cycle = jnp.abs(self.checkpoint - earlier.checkpoint)
        return jnp.maximum(self.slowness * jnp.abs(gain), last_cycle)

    def best_case(self, earlier: Aitken, passes_left: Scalar) -> Array:
        """Return a log-likelihood that the run is unlikely to pass."""
        pace = (self.checkpoint - earlier.checkpoint) / CYCLE
        return self.checkpoint + _OPTIMISM * pace * jnp.minimum(passes_left, _HORIZON)


def stands_still(mixture: Mixture, gain_per_row: Scalar, tol: Scalar) -> Array:
    """Whether a plain step gained too little to matter at any rate, or only rounding error."""
    negligible = jnp.minimum(tol, _TIGHT_TOL) / _VERY_SLOW
    reach = mixture.weights @ (jnp.abs(mixture.means - mixture.mean) / mixture.sigma.pivots).sum(-1)
    return (tol > 0) & (jnp.abs(gain_per_row) < jnp.maximum(negligible, _ROUNDING * reach))
